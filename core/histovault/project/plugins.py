"""Listing, checking and starting plugins."""

import os
import runpy
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from histovault.errors import InputError, unknown_name
from histovault.plugin.catalogue import Catalogue, specs_of, why_unloaded
from histovault.plugin.checks.runner import CheckReport, run_checks
from histovault.plugin.checks.trial import CheckOptions
from histovault.plugin.encoder import EncoderFamily
from histovault.plugin.listing import PluginList, list_plugins
from histovault.plugin.scaffold import write_package
from histovault.plugin.spec import Spec
from histovault.project.workspace import Workspace


class PluginVerbs(Workspace):
    """Listing, checking and starting plugins."""

    def plugins(self) -> PluginList:
        """The plugins with their kind, package, version and licence, and those that did not load."""
        return list_plugins(self.catalogue)

    def check_plugin(
        self,
        plugin: str | os.PathLike[str] | Spec,
        *,
        settings: Mapping[str, Any] | None = None,
        weights: str | os.PathLike[str] | None = None,
        trust_remote_code: bool = False,
    ) -> CheckReport:
        """Test a plugin against the contract.

        Args:
            plugin: A spec or its name; or a package's name or a Python file, for all their plugins.
            settings: Values for its settings, in place of the defaults.
            weights: An encoder's local weights.
            trust_remote_code: Agree to run code that the plugin's publisher ships.

        Returns:
            The outcome of each check. It is true if all passed, and says what to change if not.
        """
        specs, reasons = (
            ([plugin], []) if isinstance(plugin, Spec) else _find(self.catalogue, os.fspath(plugin))
        )
        file = Path(weights).expanduser().absolute() if weights else None
        report = run_checks(specs, CheckOptions(settings or {}, file, trust_remote_code, self.scheduler))
        unloaded = {"plugin": str(plugin), "kind": "plugin", "check": "loading", "status": "failed"}
        return CheckReport([{**unloaded, "message": reason} for reason in reasons] + report.checks)

    def new_plugin(self, folder: str | os.PathLike[str], kind: str) -> dict[str, str]:
        """Write a small working plugin package with its own tests.

        Args:
            folder: A new or empty folder. The package and the plugin are named after it.
            kind: `encoder`, `aggregator`, `analysis` or `tissue`.

        Returns:
            Its `folder`, `kind`, `package`, `module` and plugin `name`.
        """
        path = Path(folder).expanduser().resolve()
        return {"folder": str(path), **write_package(path, kind, self.catalogue)}


def _find(catalogue: Catalogue, name: str) -> tuple[list[Spec], list[str]]:
    """The specs that a name stands for, and why any of its own did not load."""
    if name.endswith(".py"):
        return _in_file(Path(name).expanduser())
    if ":" in name:
        return [catalogue.encoder(name)], []
    wanted, entries = _spelt(name), catalogue.entries.values()
    specs = [entry.spec for entry in entries if _spelt(entry.spec.name) == wanted] or [
        entry.spec
        for entry in entries
        if _spelt(entry.origin.package) == wanted and not isinstance(entry.spec, EncoderFamily)
    ]
    reasons = [
        problem.reason
        for problem in catalogue.problems
        if wanted in (_spelt(problem.plugin), _spelt(problem.origin.package))
    ]
    if not specs and not reasons:
        known = [entry.spec.name for entry in entries] + [problem.plugin for problem in catalogue.problems]
        raise InputError(f"{unknown_name('plugin', name, known)} A new package needs `pip install -e` first.")
    return specs, reasons


def _in_file(file: Path) -> tuple[list[Spec], list[str]]:
    if not file.is_file():
        raise InputError(f"There is no file {file}. Name a plugin, its package, or its Python file.")
    try:
        with redirect_stdout(sys.stderr):
            return specs_of(SimpleNamespace(**runpy.run_path(str(file)))), []
    except (Exception, SystemExit) as error:
        return [], [why_unloaded(error)]


def _spelt(name: str) -> str:
    return name.casefold().replace("_", "-")
