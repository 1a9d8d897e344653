"""Runs the conformance checks, for pytest and for `plugins check`."""

from __future__ import annotations

import html
import sys
import traceback
from collections.abc import Iterable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from histovault.errors import InputError
from histovault.plugin.aggregator import AggregatorSpec
from histovault.plugin.catalogue import kind_of
from histovault.plugin.checks.trial import CheckFailed, CheckOptions, Trial
from histovault.plugin.encoder import EncoderFamily, EncoderSpec
from histovault.plugin.spec import Spec
from histovault.plugin.tissue import TissueFinderSpec
from histovault.progress import progress

LIBRARY_FOLDERS = ("torch", "numpy", "pandas", "scipy", "sklearn", "distributed", "cloudpickle")


@dataclass(frozen=True)
class Check:
    """One check of one plugin. Calling it raises an `AssertionError` that says what to change."""

    trial: Trial
    method: Any

    def __str__(self) -> str:
        return self.method.check_name

    def __call__(self) -> None:
        __tracebackhide__ = True
        try:
            self.method(self.trial)
        except CheckFailed:
            raise
        except InputError as error:
            raise CheckFailed(str(error)) from error
        except Exception as error:
            cause = " ".join(str(error).split()).rstrip(".")
            raise CheckFailed(
                f"{type(error).__name__}: {cause}{_place(error)}. {self.method.advice}"
            ) from error


@dataclass(frozen=True, repr=False)
class CheckReport:
    """How plugins fared.

    Attributes:
        checks: For each check, the plugin, its kind, the check, its status (`passed`, `failed`, or `skipped`
            after an essential one failed) and a message that says what to change.
    """

    checks: list[dict[str, str]]

    @property
    def passed(self) -> bool:
        """Whether every check passed."""
        return all(row["status"] == "passed" for row in self.checks)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        lines, plugin = [], None
        for row in self.checks:
            if plugin != (plugin := f"{row['plugin']} ({row['kind']})"):
                lines.append(plugin)
            lines.append(f"  {row['status']:<8} {row['check']}" + (row["message"] and f": {row['message']}"))
        passed = sum(row["status"] == "passed" for row in self.checks)
        return "\n".join([*lines, f"{passed} of {len(self.checks)} checks passed."])

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(repr(self))}</pre>'


def conformance_checks(spec: Spec, options: CheckOptions | None = None) -> list[Check]:
    """The checks that a plugin has to pass, to parametrise a pytest test with.

    Args:
        spec: An encoder, aggregator, analysis or tissue finder.
        options: Its settings and weights, where the defaults do not do.
    """
    trial = _trial_type(spec)(spec, options or CheckOptions())
    return [
        Check(trial, method)
        for owner in type(trial).__mro__
        for method in vars(owner).values()
        if hasattr(method, "check_name")
    ]


def run_checks(specs: Iterable[Spec], options: CheckOptions) -> CheckReport:
    """Run every check of each plugin."""
    plans = [(spec, conformance_checks(spec, options)) for spec in specs]
    rows = []
    total = sum(len(checks) for _, checks in plans)
    with progress("Checking", total, "checks") as advance, redirect_stdout(sys.stderr):
        while plans:
            # Taken off the list, so that one plugin's weights are gone before the next are loaded.
            spec, checks = plans.pop(0)
            runnable = True
            for check in checks:
                status, message = _outcome(check) if runnable else ("skipped", "")
                runnable &= status == "passed" or check is not checks[0]
                about = {"plugin": spec.name, "kind": kind_of(spec), "check": str(check)}
                rows.append({**about, "status": status, "message": message})
                advance(note=spec.name)
    return CheckReport(rows)


def _outcome(check: Check) -> tuple[str, str]:
    try:
        check()
    except CheckFailed as failure:
        return "failed", str(failure)
    return "passed", ""


def _trial_type(spec: Spec) -> type[Trial]:
    kind_of(spec)
    if isinstance(spec, EncoderFamily):
        raise InputError(f"'{spec.name}' is a family of encoders. Check one of them, as {spec.name}:NAME.")
    if isinstance(spec, EncoderSpec):
        from histovault.plugin.checks.encoder import EncoderTrial

        return EncoderTrial
    if isinstance(spec, TissueFinderSpec):
        from histovault.plugin.checks.tissue import TissueTrial

        return TissueTrial
    if isinstance(spec, AggregatorSpec):
        from histovault.plugin.checks import aggregator, fitted

        if spec.slide_encoder:
            return fitted.SlideEncoderTrial
        if spec.build:
            return aggregator.ModuleTrial
        return fitted.EstimatorTrial if spec.estimator else fitted.LinearTrial
    from histovault.plugin.checks.analysis import AnalysisTrial

    return AnalysisTrial


def _place(error: Exception) -> str:
    """The deepest line that is likely the plugin's own."""
    ours = Path(__file__).parents[2]
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = Path(frame.filename)
        if not (file.is_relative_to(ours) or _in_library(file)):
            return f" ({file.name}, line {frame.lineno})"
    return ""


def _in_library(file: Path) -> bool:
    standard = file.is_relative_to(Path(traceback.__file__).parent) and "site-packages" not in file.parts
    return standard or any(folder in file.parts for folder in LIBRARY_FOLDERS)
