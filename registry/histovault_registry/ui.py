"""MLflow's own pages, served to this machine only."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from http.client import HTTPConnection
from typing import Self

from histovault_registry.errors import RegistryError
from histovault_registry.local import LocalBackend
from histovault_registry.session import NO_TELEMETRY

HOST = "127.0.0.1"
USUAL_PORT = 5000
START_TIMEOUT_S = 300
STOP_TIMEOUT_S = 30
SETTINGS = {
    **NO_TELEMETRY,
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # several idle processes, for features that we lack
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "MLFLOW_MODEL_CATALOG_URI": "",  # else it fetches a list of language models from the internet
    # Its chat assistant would run commands for any user of this machine, and its start would clean up in
    # Docker. So confine the assistant to Docker, and let the server find no Docker.
    "MLFLOW_ENABLE_ASSISTANT_SANDBOX": "true",
    "DOCKER_HOST": f"unix://{os.devnull}",
    "PATH": "",
}


class Ui:
    """MLflow's pages at `url`. Use it in a `with`, or call `stop`."""

    def __init__(self, url: str, process: subprocess.Popen[bytes] | None = None) -> None:
        self.url, self._process = url, process

    def __repr__(self) -> str:
        return f"<MLflow at {self.url}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def wait(self) -> None:
        """Block while the server runs. A team's server is not ours to wait for."""
        if self._process and self._process.wait():
            raise RegistryError("MLflow's server stopped by itself. Run `histovault ui` again.")

    def stop(self) -> None:
        """Stop the server, if it was started here."""
        if self._process:
            self._process.terminate()
            try:
                self._process.wait(STOP_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                self._process.kill()


def serve(backend: LocalBackend, port: int | None) -> Ui:
    """Start MLflow's server on a project's registry, and return once it answers."""
    if not backend.database.exists():
        raise RegistryError(f"There is no registry at {backend.folder}. Check --project, or train a model.")
    backend.read("")  # follows a move of the folder
    port = _free_port(port)
    command = [
        *(sys.executable, "-m", "mlflow", "server", "--host", HOST, "--port", str(port), "--workers", "1"),
        *("--backend-store-uri", backend.uri, "--no-serve-artifacts"),
        *("--default-artifact-root", backend.artifacts.as_uri(), "--uvicorn-opts", "--log-level error"),
    ]
    # The user's own MLflow variables could point it at another store, or switch its protections off.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("MLFLOW_")}
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command, env=environment | SETTINGS, cwd=backend.folder, stdout=log, stderr=subprocess.STDOUT
        )
        ui = Ui(f"http://{HOST}:{port}", process)
        try:
            deadline_s = time.monotonic() + START_TIMEOUT_S
            while not _answers(port):
                if process.poll() is not None or time.monotonic() > deadline_s:
                    log.seek(0)
                    said = log.read().decode(errors="replace").strip()[-600:]
                    raise RegistryError(f"MLflow's server did not start. It said: {said}")
                time.sleep(0.1)
        except BaseException:
            ui.stop()
            raise
    return ui


def _free_port(wanted: int | None) -> int:
    for port in (USUAL_PORT, 0) if wanted is None else (wanted,):
        try:
            with socket.create_server((HOST, port)) as listener:
                return int(listener.getsockname()[1])
        except (OSError, OverflowError):
            continue
    raise RegistryError(f"Port {wanted} cannot be used. Choose another with --port, or leave it out.")


def _answers(port: int) -> bool:
    connection = HTTPConnection(HOST, port, timeout=5)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()
