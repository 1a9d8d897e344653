"""The checks of an analysis, through the function that an audit calls it with."""

import copy
from dataclasses import fields, replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from histovault.auditing.runner import checked_evidence
from histovault.auditing.samples import sample_inputs
from histovault.plugin.analysis import AnalysisSpec, Case, Evidence, Target, Variable
from histovault.plugin.checks.trial import Trial, alike, check, require

NOT_APPLICABLE = "Return None, or NaN for a single value, where the analysis does not apply."
_samples = cache(sample_inputs)


class AnalysisTrial(Trial[AnalysisSpec]):
    """Runs an analysis on made-up patients."""

    def answer(self) -> dict[str, Any]:
        evidence = self._run(self._usual())
        answer = {**evidence.values, **evidence.strata, "verdict": evidence.verdict, "p": evidence.p}
        for title, table in evidence.tables.items():
            answer |= {f"{title}: {name}": column for name, column in table.items()}
        arrays = {name: np.asarray(value) for name, value in answer.items()}
        return {name: each if each.dtype.kind == "f" else each.astype(str) for name, each in arrays.items()}

    @check("result", "`run` takes one Case, or one Target if its scope is 'target', and returns Evidence.")
    def gives_evidence(self) -> None:
        require(self.spec.scope in ("case", "target"), "Set `scope` to 'case' or 'target'.")
        self._run(self._usual())

    @check("determinism", "It must run twice in one process.")
    def repeats(self) -> None:
        require(
            alike(self.answer(), self.answer()),
            "Two runs differ. Draw random numbers from np.random.default_rng(case.audit.seed).",
        )

    @check("unchanged input", "Work on copies of the arrays and tables.")
    def changes_nothing(self) -> None:
        self._run(subject := self._usual())
        for part in fields(subject):
            now, before = getattr(subject, part.name), getattr(self._usual(), part.name)
            require(
                _same(now, before), f"It changed `{part.name}`, which other analyses share. Work on a copy."
            )

    @check(
        "every task and small strata",
        f"Targets may have classes or `times`, and a stratum one patient or one class. {NOT_APPLICABLE}",
    )
    def takes_every_task(self) -> None:
        for subject in copy.deepcopy(_samples(self.spec.scope)):
            self._run(subject)

    @check("tied scores", f"A model may give every patient the same score. {NOT_APPLICABLE}")
    def takes_tied_scores(self) -> None:
        subject = self._usual()
        self._run(replace(subject, scores=np.full_like(subject.scores, 0.5)))

    @check("figures", "Each figure is a function that draws on the matplotlib Axes that it is given.")
    def draws(self) -> None:
        from matplotlib.figure import Figure

        for title, draw in self._run(self._usual()).figures.items():
            draw((figure := Figure()).subplots())
            require(
                any(axes.has_data() or axes.texts for axes in figure.axes),
                f"The figure '{title}' stays blank. Draw on the Axes given, not through pyplot.",
            )

    def _usual(self) -> Case | Target:
        """A binary target; as a case, the one whose smallest stratum is largest."""
        binary = [each for each in _samples(self.spec.scope) if each.times is None and each.scores.ndim == 1]
        subject = max(
            binary, key=lambda each: np.bincount(each.levels).min() if isinstance(each, Case) else 0
        )
        return copy.deepcopy(subject)

    def _run(self, subject: Case | Target) -> Evidence:
        evidence = checked_evidence(replace(self.spec, settings=self.settings), subject)
        require(evidence.verdict in (None, "clear") or evidence.reason, "Give the verdict a `reason`.")
        require(evidence.p is None or not (evidence.p < 0 or evidence.p > 1), "Keep `p` between 0 and 1.")
        return evidence


def _same(now: Any, before: Any) -> bool:
    if isinstance(now, Variable):
        return np.array_equal(now.levels, before.levels) and _same(now.values, before.values)
    if isinstance(now, tuple):
        return all(map(_same, now, before))
    return now.equals(before) if isinstance(now, pd.DataFrame) else np.array_equal(now, before)
