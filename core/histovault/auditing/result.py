"""What an audit gives back."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from histovault.auditing import wording
from histovault.auditing.runner import Exhibit
from histovault.auditing.subject import Subject
from histovault.auditing.variables import Variable
from histovault.plugin.analysis import AuditSettings

MOST_PRINTED_LINES = 12
MOST_PRINTED_CAUTIONS = 4
FINDING_COLUMNS = (
    "target class by verdict auroc adjusted_auroc q gap gap_low gap_high shift baseline_auroc gain q_gain "
    "worst_stratum worst_auroc n positives missing reason cut decides failed levels unjudged_strata "
    "within_folds adjusted_low adjusted_high gain_low gain_high overlap p p_gain"
)
STRATUM_COLUMNS = (
    "target class by level n positives auroc auroc_low auroc_high q q_published too_small observed expected "
    "slope brier detectable_drop patients_needed p p_published cut"
)


@dataclass(kw_only=True, eq=False, repr=False)
class AuditResult:
    """The verdict of an audit and its evidence. For survival, each AUROC is a concordance.

    Attributes:
        findings: One row for each target (or class) and variable.
        strata: One row for each level of those.
        metrics: One row for each target.
        cautions: What readers should know, though it decides nothing.
        failures: The analyses that raised or did not load.
        settings: The draws and thresholds.
        report: The HTML file, once one is written.
        version: The model version, as `NAME@NUMBER`, if one was audited.
        version_verdict: That version's verdict over all its audits, which can be worse than this one's.
        version_summary: The same in words, with its warnings.
    """

    subject: Subject
    analyses: dict[str, dict[str, Any]]
    variables: dict[tuple[str, str, str], Variable]
    exhibits: list[Exhibit]
    findings: pd.DataFrame
    strata: pd.DataFrame
    metrics: pd.DataFrame
    cautions: list[str]
    failures: list[str]
    settings: AuditSettings
    report: Path | None = None
    version: str | None = None
    version_verdict: str | None = None
    version_summary: list[str] = field(default_factory=list)

    @cached_property
    def target_verdicts(self) -> dict[str, str]:
        """Each target's verdict: the worst of its findings, and never clear without a variable to test."""
        deciding = self.findings[self.findings["decides"].astype(bool)]
        verdicts = {}
        for target in self.metrics["target"]:
            own = deciding[deciding["target"] == target]
            verdicts[target] = wording.worst(
                [*own["verdict"], *([] if own["levels"].any() else ["inconclusive"])]
            )
        return verdicts

    @property
    def verdict(self) -> str:
        """`confounded`, `inconclusive`, or `clear` of the variables that were tested."""
        return wording.worst(list(self.target_verdicts.values()))

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The analyses' other tables by title, such as `Confusion matrix`, each led by `target` and `by`."""
        pieces: dict[str, list[pd.DataFrame]] = {}
        for exhibit in self.exhibits:
            about = {"target": exhibit.target, "class": exhibit.label, "by": exhibit.by}
            about = {key: value for key, value in about.items() if value}
            for title, table in exhibit.tables.items():
                lead = pd.DataFrame(about, table.index).drop(columns=table.columns, errors="ignore")
                whole = pd.concat([lead, table], axis=1)
                pieces.setdefault(str(title), []).append(whole.loc[:, ~whole.columns.duplicated()])
        return {title: pd.concat(tables, ignore_index=True) for title, tables in pieces.items()}

    @cached_property
    def lines(self) -> dict[str, list[wording.Line]]:
        """Each target's findings in words."""
        tasks = dict(zip(self.metrics["target"], self.metrics["task"], strict=True))
        lines = wording.lines_of(self.findings, self.strata, tasks, self.settings)
        return {target: [line for line in lines if line.target == target] for target in tasks}

    @property
    def sentences(self) -> list[str]:
        """The audit in words. A long list of variables is cut to the gravest."""
        said, most = [], max(1, MOST_PRINTED_LINES // len(self.metrics))
        for metrics in self.metrics.to_dict("records"):
            lines = self.lines[metrics["target"]]
            said += [f"{wording.overall_sentence(metrics)} {wording.verdict_sentence(lines)}"]
            said += map(str, lines[:most])
        more = len(self.cautions) - MOST_PRINTED_CAUTIONS
        cautions = self.cautions[:MOST_PRINTED_CAUTIONS] + [f"There are {more} more cautions."] * (more > 0)
        return [*said, *self.subject.remarks, *cautions, *self.failures]

    def write_report(self, path: str | os.PathLike[str]) -> Path:
        """Write the HTML report, with its tables as CSV and its figures as SVG.

        Args:
            path: A folder, which gets `report.html`; or `NAME.html`, with the rest in `NAME_files`.

        Returns:
            The HTML file. It needs none of the others.
        """
        from histovault.reports.audit import write_audit

        self.report = write_audit(self, path)
        return self.report

    def __repr__(self) -> str:
        summary = "\n".join(self.version_summary)
        version = [f"{self.version}, over all its audits: {summary}"] if self.version else []
        report = [f"Report: {self.report}"] if self.report else []
        text = [f"Verdict: {self.verdict}", *self.sentences, *version, *report]
        return "\n".join("".join(letter if letter.isprintable() else " " for letter in line) for line in text)

    def _repr_html_(self) -> str:
        from histovault.reports.page import render

        columns = [
            "target",
            "class",
            "by",
            "verdict",
            "auroc",
            "adjusted_auroc",
            "baseline_auroc",
            "shift",
            "q",
        ]
        table = self.findings[columns].dropna(axis=1, how="all")
        return render(
            "notebook.html", heading=f"Verdict: {self.verdict}", sentences=self.sentences, table=table
        )
