"""What this machine offers, and the choice of device. Asking for cores and GPUs imports no torch."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from histovault.errors import MachineError, unknown_name

if TYPE_CHECKING:
    import torch

DEVICES = ("auto", "cpu", "cuda")
USE_THE_CPU = (
    "To work on the CPU, give --device cpu (to `train`: --set device=cpu), or set CUDA_VISIBLE_DEVICES=-1."
)


def core_count() -> int:
    """The cores that this process may use, which a container or a scheduler may limit."""
    from dask.system import cpu_count

    return cpu_count()


def gpu_ids() -> list[str]:
    """A value of `CUDA_VISIBLE_DEVICES` for each GPU that this process may use."""
    if not shutil.which("nvidia-smi"):
        return []
    listed = subprocess.run(
        ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"],
        capture_output=True,
        text=True,
        check=False,
    )
    present = listed.stdout.split() if listed.returncode == 0 else []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not present:
        return present
    return [name.strip() for name in visible.split(",") if name.strip() not in ("", "-1")]


def choose_device(asked: str, number: int = 0, *, tf32: bool = False) -> torch.device:
    """The CPU, or the GPUs in turn by `number`. A GPU that does not work is an error, also for `auto`."""
    import torch

    if asked not in DEVICES:
        raise unknown_name("device", asked, DEVICES)
    if asked == "cpu" or not (torch.cuda.is_available() or gpu_ids()):
        if asked == "cuda":
            raise MachineError(f"The device cuda was asked for, and torch sees no GPU here. {USE_THE_CPU}")
        return torch.device("cpu")
    device = torch.device("cuda", number % max(1, torch.cuda.device_count()))
    try:  # only use tells of an old driver, or of a GPU for which torch has no kernels
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError) as error:  # a torch without CUDA asserts
        raise MachineError(
            f"This machine has a GPU that torch cannot use ({_first_sentence(error)}). Update the NVIDIA "
            f"driver, or install a torch that is built for this driver and GPU. {USE_THE_CPU}"
        ) from None
    if not tf32:
        disable_tf32()
    return device


@contextmanager
def gpu_faults() -> Iterator[None]:
    """Turn the failure of a GPU into one message."""
    import torch

    try:
        yield
    except torch.AcceleratorError as error:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        raise MachineError(
            f"The GPU failed ({_first_sentence(error)}). Check it with nvidia-smi, "
            f"or leave it out of CUDA_VISIBLE_DEVICES{f' (here: {visible})' if visible else ''}."
        ) from None


def _first_sentence(error: Exception) -> str:
    """CUDA's errors go on with advice for its own developers."""
    return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")


def device_name(device: torch.device) -> str:
    """`cpu`, or `cuda` with the GPU's model."""
    import torch

    return f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type


def disable_tf32() -> None:
    """Make float32 exact in this process. By default, recent GPUs convolve with 10 of its 23 bits."""
    import torch

    # torch has an older and a newer switch, and raises where they disagree.
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.fp32_precision = "ieee"
    torch.set_float32_matmul_precision("highest")


def cpu_has(*features: str) -> bool:
    """Whether the processor has any of these features, by torch's names."""
    import torch

    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(feature) for feature in features)


def cpu_has_bfloat16() -> bool:
    """Whether bfloat16 runs in hardware. Emulated, it is slower than float32."""
    return cpu_has("avx512_bf16", "amx_bf16", "bf16")
