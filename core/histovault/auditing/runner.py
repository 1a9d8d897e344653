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
from histovault.auditing.cases import cases_of, overall_auroc
from histovault.auditing.choosing import Planned
from histovault.auditing.verdict import judge
from histovault.plugin.analysis import VERDICTS, AnalysisSpec, Case, Evidence, Target

DECIDING = ("strata", "dependence", "adjusted", "signal")
OTHERS_SHARE_OF_ALPHA = 0.2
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
    family: str = ""
    opinions: list[tuple[str, Evidence]] = field(default_factory=list)
    upheld: list[tuple[str, Evidence]] = field(default_factory=list)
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

    def __init__(self, target: Target, analyses: Sequence[AnalysisSpec], planned: Sequence[Planned]) -> None:
        """The correction counts all that is `planned`, whether `test` is called for it or not."""
        self.target, self.analyses, self._untested = target, analyses, list(planned)
        self._classes = len(np.unique(target.labels)) if target.task == "multiclass" else 1
        families = {one.family for one in planned}
        others = OTHERS_SHARE_OF_ALPHA if families >= {"likely", "other"} else 0
        # Near-synonyms are bound to be significant, and would make the others' q-values smaller.
        self._shares = {"likely": 1 - others, "other": others or 1, "synonym": 1}
        self._strata = {family: self._left(family)[1] for family in families}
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

    def test(self, planned: Planned) -> None:
        """Run the analyses of every class by one variable."""
        variable, family = planned
        self._untested.remove(planned)
        least_p = self.target.audit.stratum_alpha * self._shares[family] / max(self._strata[family], 1)
        for name, case in cases_of(self.target, variable, least_p):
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
                    "decides": family != "synonym",
                    "failed": False,
                    "n": len(case.scores),
                    "positives": int(case.labels.sum()),
                    "missing": len(variable.levels) - len(case.scores),
                    "levels": len(case.level_names),
                    "within_folds": bool(case.within_folds),
                    "held_out": bool(case.held_out),
                    "technical": case.technical,
                    "auroc": stats.rank_within(case.scores, case.labels, times=case.times).average(),
                },
                [
                    {**key, "level": level, "n": size, "positives": count}
                    for level, size, count in zip(
                        case.level_names, sizes.tolist(), positives.tolist(), strict=True
                    )
                ],
                family,
            )
            if len(case.scores):
                self._run(finding, case)
            self._findings.append(finding)

    def conclude(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """The rows of the findings and of the strata, with q-values and verdicts."""
        for name, share in self._shares.items():
            family = [finding for finding in self._findings if finding.family == name]
            more_cases, more_strata = self._left(name)
            _add_q_values([finding.row for finding in family], share, more_cases)
            _add_q_values([stratum for finding in family for stratum in finding.strata], share, more_strata)
            self._uphold_opinions(family, share)
        _add_q_values([self._whole.row])
        self._uphold_opinions([self._whole], 1)
        for finding in self._findings:
            opinions = [judge(finding.row, finding.strata, self.target.task, self.target.audit)]
            opinions += [(str(said.verdict), [_reason(name, said)]) for name, said in finding.upheld]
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
            for name, said in self._whole.upheld
        ]
        strata = [stratum for finding in self._findings for stratum in finding.strata]
        return [finding.row for finding in self._findings] + overall, strata

    def _left(self, family: str) -> tuple[int, int]:
        """The cases and strata of a family that have not been tested."""
        levels = [len(one.variable.level_names) for one in self._untested if one.family == family]
        return self._classes * len(levels), self._classes * sum(levels)

    def _overall(self) -> dict[str, Any]:
        target, many = self.target, self.target.task == "multiclass"
        area = overall_auroc(target)
        return {
            "target": target.name,
            "task": target.task,
            "positive": target.classes[1] if target.task == "binary" else None,
            "n": len(target.labels),
            "positives": None if many else int(target.labels.sum()),
            "auroc": area.value,
            "auroc_low": area.low,
            "auroc_high": area.high,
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

    def _uphold_opinions(self, family: Collection[_Finding], share: float) -> None:
        """Make clear the verdicts whose p-values do not survive correction."""
        tests = defaultdict(list)
        for finding in family:
            finding.upheld = list(finding.opinions)
            for index, (name, evidence) in enumerate(finding.opinions):
                if evidence.p is not None:
                    tests[name].append((finding, index, evidence))
        for name, said in tests.items():
            q_values = stats.benjamini_hochberg(np.array([evidence.p for *_, evidence in said])) / share
            for (finding, index, evidence), q in zip(said, q_values, strict=True):
                if q >= self.target.audit.alpha:
                    finding.upheld[index] = name, Evidence(verdict="clear")
                elif np.isnan(q) and evidence.verdict == "confounded":
                    undefined = Evidence(verdict="inconclusive", reason="Its test is undefined.")
                    finding.upheld[index] = name, undefined


def _reason(analysis: str, evidence: Evidence) -> str:
    return f"{evidence.reason or f'It says {evidence.verdict}.'} (Analysis '{analysis}'.)"


def _merge(row: dict[str, Any], values: Mapping[str, Any], analysis: str) -> None:
    """Add an analysis's values. It cannot overwrite another's, nor set a q-value."""
    for name, value in values.items():
        if name == "q" or name.startswith("q_"):
            row[f"{analysis}_{name}"] = value
        else:
            row[f"{name}_{analysis}" if name in row else name] = value


def _add_q_values(rows: Sequence[dict[str, Any]], share: float = 1, more_tests: int = 0) -> None:
    for name in dict.fromkeys(name for row in rows for name in row if _P_VALUE.match(name)):
        q_values = stats.benjamini_hochberg([row.get(name, np.nan) for row in rows], more_tests)
        for row, q in zip(rows, np.minimum(q_values / share, 1).tolist(), strict=True):
            row[f"q{name[1:]}"] = q
