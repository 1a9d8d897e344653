"""What an audit gives back."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from histovault.auditing import wording
from histovault.auditing.runner import Exhibit
from histovault.auditing.subject import Subject
from histovault.errors import printable
from histovault.plugin.analysis import AuditSettings, Variable
from histovault_registry.records import Joint, Statements
from histovault_registry.verdict import headline, worst_signal
from histovault_registry.version import Version

TOO_THIN = "unrelated to the label, and the data are too thin to say more"
MOST_PRINTED_LINES = 12
MOST_PRINTED_CAUTIONS = 4
FINDING_COLUMNS = (
    "target class by verdict auroc adjusted_auroc q gap gap_low gap_high shift baseline_auroc gain q_gain "
    "worst_stratum worst_auroc n positives missing reason cut decides failed levels unjudged_strata "
    "within_folds adjusted_low adjusted_high gain_low gain_high overlap p p_gain p_within q_within "
    "held_out technical scores_highest scores_lowest worst_unjudged worst_unjudged_auroc"
)
STRATUM_COLUMNS = (
    "target class by level n positives auroc auroc_low auroc_high q q_published too_small observed expected "
    "slope brier detectable_drop patients_needed p p_published cut"
)


@dataclass(frozen=True)
class Coverage:
    """What became of the columns, for one target.

    Attributes:
        joint: What the joint test held fixed.
        sites: The variables that are sites.
        screened: Those in which a rank test found nothing, and which got no other analysis.
        passed_over: Why each other column has no finding.
        required: What the standard audit of this cohort covers.
        missing: What keeps the target from being clear whatever the findings, in sentences.
    """

    joint: list[str]
    sites: list[str]
    screened: list[str]
    passed_over: dict[str, str]
    required: list[str]
    missing: list[str]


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
        statements: What the user has stated about the cohort.
        departures: How it falls short of the standard audit, which alone can clear a version.
        coverage: For each target, what became of the columns that have no finding.
        report: The HTML file, once one is written.
        standing: The model version with all its audits, if one was audited.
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
    statements: Statements
    departures: list[str]
    coverage: dict[str, Coverage]
    report: Path | None = None
    standing: Version | None = None

    @property
    def version(self) -> str | None:
        """The model version, as `NAME@NUMBER`, if one was audited."""
        return None if self.standing is None else str(self.standing)

    @property
    def version_verdict(self) -> str | None:
        """That version's verdict over all its audits, which can be worse than this one's."""
        return None if self.standing is None else str(self.standing.verdict)

    @property
    def version_summary(self) -> list[str]:
        """The same in words, with what it lacks, its overrides and its warnings."""
        return [] if self.standing is None else [self.standing.judgement.summary(), *self.standing.notes]

    @cached_property
    def target_verdicts(self) -> dict[str, str]:
        """Each target's verdict: the worst of its findings, and never clear while evidence is missing."""
        return {
            target: wording.worst(
                [line.verdict for line in lines if line.decides]
                + ["inconclusive"] * bool(self.coverage[target].missing)
            )
            for target, lines in self.lines.items()
        }

    @cached_property
    def joint(self) -> pd.DataFrame:
        """For each target, the test against all its variables together, with the `signal` that it gives."""
        table = self.metrics.rename(columns={"p": "p_other", "p_joint": "p"}).reindex(columns=Joint._fields)
        return table.assign(variables=[own.joint for own in self.coverage.values()])

    @property
    def signal(self) -> str | None:
        """`independent`, `unproven` or `none`: whether the image adds to the variables, at worst."""
        return worst_signal(self.joint["signal"])

    @property
    def summary(self) -> str:
        """This audit's verdict with its variables and signal, in a few words."""
        lines = [line for own in self.lines.values() for line in own]
        return headline(self.verdict, wording.names_with(self.verdict, lines), self.signal)

    @property
    def opening(self) -> list[str]:
        """What is said first: a version's standing verdict, and only then what this audit is worth."""
        caveat = f"This is not the standard audit: {', and '.join(self.departures)}."
        counts = ", ".join(f"{count} {word}" for word, count in self.joint["signal"].value_counts().items())
        several = [f"That is the worst of {len(self.joint)} targets. Their signals: {counts}."] * (
            len(self.joint) > 1
        )
        if self.standing is None:
            return [self.summary, *several, *[caveat] * bool(self.departures)]
        (summary, *notes), missing = self.version_summary, self.missing
        said = [
            summary,
            f"That is {self.standing} over all its audits.",
            *(n for n in notes if n not in missing),
        ]
        said += [f"This audit alone finds it {self.summary}."] * (self.summary != summary)
        return (
            said
            + several
            + [f"{caveat} It can make the verdict worse, never better."] * bool(self.departures)
        )

    @property
    def missing(self) -> list[str]:
        """What keeps it from being clear, whatever its findings."""
        return list(dict.fromkeys(sentence for own in self.coverage.values() for sentence in own.missing))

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
        for metrics, joint in zip(
            self.metrics.to_dict("records"), self.joint.to_dict("records"), strict=True
        ):
            lines, task = self.lines[metrics["target"]], metrics["task"]
            said += [f"{wording.overall_sentence(metrics)} {wording.verdict_sentence(lines)}".rstrip()]
            said += filter(None, [wording.signal_sentence(joint, task)])
            troubled = [line for line in lines if line.verdict != "clear" or len(lines) <= 3]
            said += map(str, troubled[:most])
            said += [f"The report explains {len(troubled) - most} more."] * (len(troubled) > most > 1)
            if (cox := self.tables.get("Cox regression") if task == "survival" else None) is not None:
                said += filter(None, [wording.hazard_sentence(cox)])
            said += filter(None, [wording.weakest_sentence(lines, task)] * (most > 1))
        more = len(self.cautions) - MOST_PRINTED_CAUTIONS
        cautions = self.cautions[:MOST_PRINTED_CAUTIONS] + [f"There are {more} more cautions."] * (more > 0)
        return [*self.missing, *said, *self.subject.remarks, *cautions, *self.failures]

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
        summary, *notes = self.opening
        report = [f"Report: {self.report}"] if self.report else []
        text = [f"Verdict: {summary}", *notes, *self.sentences, *report]
        return "\n".join(map(printable, text))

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
        summary, *notes = self.opening
        return render(
            "notebook.html", heading=f"Verdict: {summary}", sentences=notes + self.sentences, table=table
        )
