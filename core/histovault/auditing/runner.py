"""Runs every analysis on one target, corrects for multiple tests, and gives the verdicts."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from histovault import stats
from histovault.auditing.cases import against_the_rest, cases_of
from histovault.auditing.variables import Variable
from histovault.auditing.verdict import judge
from histovault.plugin.analysis import VERDICTS, AnalysisSpec, Case, Evidence, Target

DECIDING = ("strata", "dependence", "adjusted")
_P_VALUE = re.compile(r"p($|_)")
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Exhibit:
    """An analysis's tables and figures, and what they are about."""

    analysis: str
    target: str
    tables: Mapping[str, pd.DataFrame]
    figures: Mapping[str, Callable[[Any], object]] = field(default_factory=dict)
    by: str | None = None
    label: str | None = None


@dataclass
class _Finding:
    row: dict[str, Any]
    strata: list[dict[str, Any]] = field(default_factory=list)
    opinions: list[tuple[str, Evidence]] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def checked_evidence(spec: AnalysisSpec, subject: Case | Target) -> Evidence:
    """Run an analysis, and hold what it returns to the contract."""
    evidence = spec.run(replace(subject, settings=spec.settings))
    if evidence is None:
        return Evidence()
    if not isinstance(evidence, Evidence):
        raise TypeError(f"it returned a {type(evidence).__name__}. Return an Evidence, or None")
    if evidence.verdict not in (None, *VERDICTS):
        raise ValueError(f"its verdict is {evidence.verdict!r}. Give one of {', '.join(VERDICTS)}, or None")
    if not all(isinstance(table, pd.DataFrame) for table in evidence.tables.values()):
        raise TypeError("one of its tables is no DataFrame. Wrap it in pandas.DataFrame")
    if not all(map(callable, evidence.figures.values())):
        raise TypeError("one of its figures is no function. Give a function that draws on a matplotlib Axes")
    levels = len(subject.level_names) if isinstance(subject, Case) else 0
    for name, column in evidence.strata.items():
        if np.shape(column) != (levels,):
            raise ValueError(f"its strata column '{name}' needs one entry for each of the {levels} levels")
    values = {str(name): _cells(name, [value])[0] for name, value in evidence.values.items()}
    strata = {str(name): _cells(name, column) for name, column in evidence.strata.items()}
    return replace(
        evidence, values=values, strata=strata, p=None if evidence.p is None else float(evidence.p)
    )


def _cells(name: str, values: Any) -> list[Any]:
    """Plain numbers and text, as tables and JSON hold them."""
    cells = np.asarray(values, float if _P_VALUE.match(str(name)) else None).tolist()
    if not all(cell is None or isinstance(cell, str | int | float) for cell in cells):
        raise TypeError(f"its value '{name}' is neither a number nor text. Put larger things in tables")
    return cells


class TargetAudit:
    """The rows, exhibits and cautions that the analyses give for one target."""

    def __init__(self, target: Target, analyses: Sequence[AnalysisSpec]) -> None:
        self.target, self.analyses = target, analyses
        self.exhibits: list[Exhibit] = []
        self.cautions: list[str] = []
        self.failures: list[str] = []
        self._findings: list[_Finding] = []
        self._whole = _Finding(self._overall())
        present = {spec.name for spec in analyses}
        for name in DECIDING:
            if name not in present:
                self._fail(self._whole, f"The built-in analysis '{name}' did not load. Reinstall histovault.")
        self._run(self._whole, target)

    @property
    def metrics(self) -> dict[str, Any]:
        """The target's row of metrics."""
        return self._whole.row

    def test(self, variable: Variable, decides: bool = True) -> None:
        """Run the analyses of every class by one variable."""
        for name, case in cases_of(self.target, variable):
            key = {
                "target": self.target.name,
                "class": name,
                "by": variable.name,
                "cut": variable.cut or None,
            }
            sizes, positives = np.bincount(case.levels), np.bincount(case.levels, case.labels).astype(int)
            finding = _Finding(
                {
                    **key,
                    "verdict": None,
                    "reason": "",
                    "decides": decides,
                    "failed": False,
                    "n": len(case.scores),
                    "positives": int(case.labels.sum()),
                    "missing": len(variable.levels) - len(case.scores),
                    "levels": len(case.level_names),
                    "within_folds": bool(case.within_folds),
                    "auroc": stats.rank_within(case.scores, case.labels, times=case.times).average(),
                },
                [
                    {**key, "level": level, "n": size, "positives": count}
                    for level, size, count in zip(
                        case.level_names, sizes.tolist(), positives.tolist(), strict=True
                    )
                ],
            )
            if len(case.scores):
                self._run(finding, case)
            self._findings.append(finding)

    def conclude(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """The rows of the findings and of the strata, with q-values and verdicts."""
        # Near-synonyms are bound to be significant, and would make the others' q-values smaller.
        for decides in (True, False):
            family = [finding for finding in self._findings if finding.row["decides"] == decides]
            _add_q_values([finding.row for finding in family])
            _add_q_values([stratum for finding in family for stratum in finding.strata])
            self._drop_chance_opinions(family)
        _add_q_values([self._whole.row])
        self._drop_chance_opinions([self._whole])
        for finding in self._findings:
            opinions = [judge(finding.row, finding.strata, self.target.task, self.target.audit)]
            opinions += [(str(said.verdict), [_reason(name, said)]) for name, said in finding.opinions]
            if failures := finding.failures + self._whole.failures:
                opinions.insert(0, ("inconclusive", failures))
            verdict = max((verdict for verdict, _ in opinions), key=VERDICTS.index)
            reasons = [reason for own, texts in opinions if own == verdict != "clear" for reason in texts]
            finding.row.update(verdict=verdict, reason=" ".join(reasons), failed=bool(failures))
        own = {key: self.metrics[key] for key in ("target", "n", "positives", "auroc")}
        overall = [
            {
                **own,
                "by": name,
                "verdict": said.verdict,
                "reason": _reason(name, said),
                "decides": True,
                "failed": False,
                "levels": 0,
            }
            for name, said in self._whole.opinions
        ]
        strata = [stratum for finding in self._findings for stratum in finding.strata]
        return [finding.row for finding in self._findings] + overall, strata

    def _overall(self) -> dict[str, Any]:
        target = self.target
        areas = [
            stats.auroc_interval(scores, labels, target.times)
            for _, scores, labels in against_the_rest(target)
        ]
        many = target.task == "multiclass"
        return {
            "target": target.name,
            "task": target.task,
            "positive": target.classes[1] if target.task == "binary" else None,
            "n": len(target.labels),
            "positives": None if many else int(target.labels.sum()),
            "auroc": float(np.mean([area.value for area in areas])),
            "auroc_low": np.nan if many else areas[0].low,
            "auroc_high": np.nan if many else areas[0].high,
        }

    def _run(self, finding: _Finding, subject: Case | Target) -> None:
        scope, by = ("case", subject.by) if isinstance(subject, Case) else ("target", None)
        for spec in (spec for spec in self.analyses if spec.scope == scope):
            try:
                evidence = checked_evidence(spec, subject)
            except (Exception, SystemExit) as error:
                logger.debug("The analysis '%s' failed.", spec.name, exc_info=True)
                self._fail(finding, f"The analysis '{spec.name}' failed: {type(error).__name__}: {error}.")
                continue
            _merge(finding.row, evidence.values, spec.name)
            for index, stratum in enumerate(finding.strata if evidence.strata else ()):
                _merge(stratum, {name: column[index] for name, column in evidence.strata.items()}, spec.name)
            if evidence.verdict:
                finding.opinions.append((spec.name, evidence))
            elif evidence.reason:
                self.cautions.append(f"{self.target.name}{f' by {by}' if by else ''}: {evidence.reason}")
            if evidence.tables or evidence.figures:
                shown = evidence.tables, evidence.figures
                self.exhibits.append(
                    Exhibit(spec.name, self.target.name, *shown, by, finding.row.get("class"))
                )

    def _fail(self, finding: _Finding, sentence: str) -> None:
        finding.failures.append(sentence)
        if sentence not in self.failures:
            self.failures.append(sentence)

    def _drop_chance_opinions(self, family: Collection[_Finding]) -> None:
        """Make clear the verdicts whose p-values do not survive correction."""
        tests = defaultdict(list)
        for finding in family:
            for index, (name, evidence) in enumerate(finding.opinions):
                if evidence.p is not None:
                    tests[name].append((finding, index, evidence))
        for name, said in tests.items():
            q_values = stats.benjamini_hochberg(np.array([evidence.p for *_, evidence in said]))
            for (finding, index, evidence), q in zip(said, q_values, strict=True):
                if q >= self.target.audit.alpha:
                    finding.opinions[index] = name, Evidence(verdict="clear")
                elif np.isnan(q) and evidence.verdict == "confounded":
                    finding.opinions[index] = (
                        name,
                        Evidence(verdict="inconclusive", reason="Its test is undefined."),
                    )


def _reason(analysis: str, evidence: Evidence) -> str:
    return f"{evidence.reason or f'It says {evidence.verdict}.'} (Analysis '{analysis}'.)"


def _merge(row: dict[str, Any], values: Mapping[str, Any], analysis: str) -> None:
    """Add an analysis's values. It cannot overwrite another's, nor set a q-value."""
    for name, value in values.items():
        if name == "q" or name.startswith("q_"):
            row[f"{analysis}_{name}"] = value
        else:
            row[f"{name}_{analysis}" if name in row else name] = value


def _add_q_values(rows: Sequence[dict[str, Any]]) -> None:
    for name in dict.fromkeys(name for row in rows for name in row if _P_VALUE.match(name)):
        q_values = stats.benjamini_hochberg([row.get(name, np.nan) for row in rows])
        for row, q in zip(rows, q_values.tolist(), strict=True):
            row[f"q{name[1:]}"] = q
