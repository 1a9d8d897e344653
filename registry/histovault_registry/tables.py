"""The registry as tables: of versions, of findings, of audits and of promotions."""

from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from math import isnan, nan
from typing import Any

import pandas as pd

from histovault_registry.errors import RegistryError
from histovault_registry.records import Finding, TargetFacts
from histovault_registry.verdict import Verdict
from histovault_registry.version import Version


def _lowest(values: Iterable[float]) -> float:
    return min((value for value in values if not isnan(value)), default=nan)


OVER_FINDINGS: dict[str, Callable[[Sequence[Finding]], Any]] = {
    "verdict": lambda findings: str(Verdict.worst(finding.verdict for finding in findings)),
    "adjusted_auroc": lambda findings: _lowest(finding.adjusted_auroc for finding in findings),
    "worst_stratum": lambda findings: _lowest(finding.worst_stratum for finding in findings),
    "unjudged_strata": lambda findings: max(finding.unjudged_strata for finding in findings),
    "gain": lambda findings: _lowest(finding.gain for finding in findings),
}
"""The fields that can be asked of one variable, as in `verdict.site`."""

MODEL_COLUMNS = (
    *("name", "version", "aliases", "target", "task", "encoder", "aggregator", "auroc", "c_index"),
    *("adjusted_auroc", "worst_stratum", "gain", "verdict", "confounded_by", "tested", "external"),
    *("external_auroc", "licence", "features", "patients", "date", "warnings"),
)
AUDIT_COLUMNS = ("audit", "time", "cohort", "external", "patients", "verdict", "deleted")
PROMOTION_COLUMNS = ("alias", "time", "who", "verdict", "reason", "current")


class ModelTable:
    """One row for each version and target, so that a figure always belongs to the target beside it."""

    def __init__(self, versions: Sequence[Version]) -> None:
        self._findings: list[list[Finding]] = []
        rows = []
        for version in versions:
            for target in version.facts.targets:
                findings = [f for _, f in version.judgement.standing if f.target == target.name]
                self._findings.append(findings)
                rows.append(_model_row(version, target, findings))
        self.rows = pd.DataFrame(rows, columns=MODEL_COLUMNS)

    def extra_field(self, name: str) -> pd.Series | None:
        """The values of `alias`, or of a field for one variable. They are missing where it was not tested."""
        field, dot, variable = name.casefold().partition(".")
        if name.casefold() == "alias":
            return self.rows["aliases"]
        if not dot or field not in OVER_FINDINGS:
            return None
        chosen = [[f for f in findings if f.by.casefold() == variable] for findings in self._findings]
        if chosen and not any(chosen):
            tested = sorted({f.by for findings in self._findings for f in findings if f.by})
            raise RegistryError(
                f"No model was audited by '{name.partition('.')[2]}', so there is no field '{name}'. "
                f"They were audited by: {', '.join(tested) or 'nothing yet'}."
            )
        return pd.Series([OVER_FINDINGS[field](findings) if findings else None for findings in chosen])


def _model_row(version: Version, target: TargetFacts, findings: Sequence[Finding]) -> tuple[Any, ...]:
    facts = version.facts
    external = [
        audit.record.auroc.get(target.name, nan)
        for audit in version.audits
        if audit.record.external and not audit.deleted and not version.damaged
    ]
    return (
        *(version.name, version.number, list(version.aliases), target.name, target.task),
        *(facts.encoder, facts.aggregator),
        *(target.metrics.get("auroc", nan), target.metrics.get("c_index", nan)),
        *(OVER_FINDINGS[field](findings) for field in ("adjusted_auroc", "worst_stratum", "gain")),
        str(version.verdict),
        sorted({f.by for f in findings if f.by and f.verdict == Verdict.CONFOUNDED}),
        sorted({f.by for f in findings if f.by}),
        *(not isnan(_lowest(external)), _lowest(external)),
        *(facts.licence, facts.feature_set, version.patients, local_time(version.created_ms)[:10]),
        version.warnings,
    )


def findings_table(versions: Sequence[Version]) -> pd.DataFrame:
    """Every finding of every audit. `counts` is false for one that gave way, or that decides nothing."""
    rows = []
    for version in versions:
        standing = {(audit.run_id, f.target, f.label, f.by) for audit, f in version.judgement.standing}
        for audit in version.audits:
            source = (audit.record.cohort, audit.record.external, audit.run_id, audit.deleted)
            for f in audit.record.findings:
                counts = (audit.run_id, f.target, f.label, f.by) in standing
                rows.append((version.name, version.number, *f, counts, *source))
    columns = ["name", "version", *Finding._fields, "counts", "cohort", "external", "audit", "deleted"]
    return pd.DataFrame(rows, columns=columns)


def audits_table(version: Version) -> pd.DataFrame:
    """A version's audits, the oldest first."""
    rows = [
        (
            *(audit.run_id, local_time(audit.created_ms), audit.record.cohort, audit.record.external),
            *(audit.record.patients, str(audit.record.verdict), audit.deleted),
        )
        for audit in version.audits
    ]
    return pd.DataFrame(rows, columns=AUDIT_COLUMNS)


def promotions_table(version: Version) -> pd.DataFrame:
    """A version's promotions, the oldest first. `current` says whether the alias still points to it."""
    rows = [
        (p.alias, local_time(p.created_ms), p.who, p.verdict, p.reason, p.alias in version.aliases)
        for p in version.promotions
    ]
    return pd.DataFrame(rows, columns=PROMOTION_COLUMNS)


def local_time(epoch_ms: int) -> str:
    """A moment on this machine's clock, with its offset."""
    return datetime.fromtimestamp(epoch_ms / 1000).astimezone().isoformat(" ", "seconds")
