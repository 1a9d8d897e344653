"""The checks of an analysis."""

from collections.abc import Mapping
from dataclasses import fields
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from histovault.plugin.analysis import VERDICTS, AnalysisSpec, AuditSettings, Case, Evidence, Target
from histovault.plugin.checks.trial import Trial, alike, check, require

PATIENTS = 240
AUDIT = AuditSettings(permutations=200, resamples=100)
NOT_APPLICABLE = "Return None, or NaN for a single value, where the analysis does not apply."


class AnalysisTrial(Trial[AnalysisSpec]):
    """Runs an analysis on made-up patients."""

    def answer(self) -> dict[str, Any]:
        evidence = self._run(self._subject())
        answer = {**evidence.values, **evidence.strata, "verdict": evidence.verdict, "p": evidence.p}
        for title, table in evidence.tables.items():
            answer |= {f"{title}: {name}": column for name, column in table.items()}
        return {name: _comparable(value) for name, value in answer.items()}

    @check("result", "`run` takes one Case, or one Target if its scope is 'target', and returns Evidence.")
    def gives_evidence(self) -> None:
        require(self.spec.scope in ("case", "target"), "Set `scope` to 'case' or 'target'.")
        self._run(self._subject())

    @check("determinism", "It must run twice in one process.")
    def repeats(self) -> None:
        require(
            alike(self.answer(), self.answer()),
            "Two runs differ. Draw random numbers from np.random.default_rng(case.audit.seed).",
        )

    @check("leaves its input alone", "It must run twice in one process.")
    def changes_nothing(self) -> None:
        subject = self._subject()
        self._run(subject)
        for part in fields(subject):
            now, before = getattr(subject, part.name), getattr(self._subject(), part.name)
            same = now.equals(before) if isinstance(now, pd.DataFrame) else np.array_equal(now, before)
            require(same, f"It changed `{part.name}`, which other analyses share. Work on a copy.")

    @check("survival and several classes", f"Look at `times`, and at a target's `task`. {NOT_APPLICABLE}")
    def takes_every_task(self) -> None:
        self._run(self._subject(task="survival"))
        self._run(self._subject(task="multiclass"))

    @check("small strata", f"A stratum may hold one patient, or one class. {NOT_APPLICABLE}")
    def takes_small_strata(self) -> None:
        self._run(self._subject(lopsided=True))

    @check("tied scores", f"A model may give every patient the same score. {NOT_APPLICABLE}")
    def takes_tied_scores(self) -> None:
        self._run(self._subject(tied=True))

    @check("figures", "Each figure is a function that draws on the matplotlib Axes that it is given.")
    def draws(self) -> None:
        from matplotlib.figure import Figure

        for title, draw in self._run(self._subject()).figures.items():
            axes = Figure().subplots()
            draw(axes)
            require(
                any(part.has_data() or part.texts for part in axes.figure.axes),
                f"The figure '{title}' stays blank. Draw on the Axes given, not through pyplot.",
            )

    def _subject(self, task: Any = "binary", lopsided: bool = False, tied: bool = False) -> Case | Target:
        random = np.random.default_rng(0)
        levels = np.arange(PATIENTS) % 3
        labels = random.random(PATIENTS) < 0.3 + 0.2 * levels
        if lopsided:
            levels = np.r_[2, [1] * 7, [0] * (PATIENTS - 8)]
            labels[:8] = True
        scores = 1 / (1 + np.exp(1 - labels - levels / 3 + random.normal(size=PATIENTS)))
        shared: dict[str, Any] = {
            "scores": np.full(PATIENTS, 0.5) if tied else scores,
            "labels": labels,
            "times": random.exponential(40, PATIENTS) if task == "survival" else None,
            "folds": np.arange(PATIENTS) % 4,
            "audit": AUDIT,
            "settings": dict(self.settings),
        }
        names = ("G1", "G2", "G3")
        if self.spec.scope == "case":
            strata = {"levels": levels, "level_names": names, "blocks": labels.astype(int)}
            return Case(target="ER", by="grade", probabilities=task != "survival", **(strata | shared))
        classes = {"binary": ("negative", "positive"), "multiclass": ("a", "b", "c"), "survival": ()}[task]
        if task == "multiclass":
            shared |= {"scores": random.dirichlet(np.ones(3), PATIENTS), "labels": levels}
        columns = {"grade": np.array(names)[levels], "age": random.integers(30, 90, PATIENTS).astype(str)}
        return Target(name="ER", task=task, classes=classes, covariates=pd.DataFrame(columns), **shared)

    def _run(self, subject: Case | Target) -> Evidence:
        evidence = self.spec.run(subject)
        if evidence is None:
            return Evidence()
        require(
            isinstance(evidence, Evidence), f"It gave a {type(evidence).__name__}. Return Evidence or None."
        )
        for part in ("values", "strata", "tables", "figures"):
            require(isinstance(getattr(evidence, part), Mapping), f"Give `{part}` as a dict, by name.")
        for name, value in evidence.values.items():
            single = value is None or isinstance(value, Number | str | np.generic)
            require(single, f"The value '{name}' is not one number or text. Put longer results in `tables`.")
        for name, column in evidence.strata.items():
            fits = isinstance(subject, Case) and np.shape(column) == (len(subject.level_names),)
            require(fits, f"Give the stratum column '{name}' one entry for each of a case's `level_names`.")
        for title, table in evidence.tables.items():
            require(isinstance(table, pd.DataFrame), f"Make the table '{title}' a pandas DataFrame.")
        require(evidence.verdict in (None, *VERDICTS), f"Make the verdict one of {', '.join(VERDICTS)}.")
        require(evidence.verdict in (None, "clear") or evidence.reason, "Give the verdict a `reason`.")
        require(evidence.p is None or not (evidence.p < 0 or evidence.p > 1), "Keep `p` between 0 and 1.")
        return evidence


def _comparable(value: Any) -> np.ndarray:
    values = np.asarray(value)
    return values if values.dtype.kind == "f" else values.astype(str)
