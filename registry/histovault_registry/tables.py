"""The registry as tables: of versions, of findings, of audits and of promotions."""

from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from math import isnan, nan
from typing import Any

import pandas as pd

from histovault_registry.errors import RegistryError
from histovault_registry.records import Finding, Joint, Policy, TargetFacts
from histovault_registry.verdict import VALIDATION, Verdict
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
    *("signal", "joint_auroc", "pooled_auroc", "inconclusive_for", "overrides"),
)
AUDIT_COLUMNS = ("audit", "time", "cohort", "external", "patients", "verdict", "deleted", "standard")
PROMOTION_COLUMNS = ("alias", "time", "who", "verdict", "reason", "current", "policy")
POLICY_COLUMNS = ("alias", "require", "who", "time", "current")


class ModelTable:
    """One row for each version and target, so that a figure always belongs to the target beside it."""

    def __init__(self, versions: Sequence[Version], strict: bool = True) -> None:
        """If `strict`, a variable by which no version was audited is taken to be misspelt."""
        self._strict = strict
        self._findings: list[tuple[Version, list[Finding]]] = []
        rows = []
        for version in versions:
            for target in version.facts.targets:
                findings = [f for _, f in version.judgement.standing if f.target == target.name]
                self._findings.append((version, findings))
                rows.append(_model_row(version, target, findings))
        self.rows = pd.DataFrame(rows, columns=MODEL_COLUMNS)

    def extra_field(self, name: str) -> pd.Series | None:
        """The values of `alias`, or of a field for one variable. They are missing where it was not tested."""
        field, dot, variable = name.casefold().partition(".")
        if name.casefold() == "alias":
            return self.rows["aliases"]
        if not dot or field not in OVER_FINDINGS:
            return None
        chosen = [_about(variable, *pair) for pair in self._findings]
        if self._strict and chosen and not any(chosen):
            tested = sorted({f.by for _, findings in self._findings for f in findings})
            raise RegistryError(
                f"No model was audited by '{name.partition('.')[2]}', so there is no field '{name}'. "
                f"They were audited by: {', '.join(tested) or 'nothing yet'}."
            )
        values = [OVER_FINDINGS[field](findings) if findings else None for findings in chosen]
        return pd.Series(values, dtype=object if field == "verdict" else float)


def _about(variable: str, version: Version, findings: Sequence[Finding]) -> list[Finding]:
    """The findings by a variable. `site` stands for the sites, whatever their heading."""
    if variable != "site":
        return [finding for finding in findings if finding.by.casefold() == variable]
    if version.statements.single_site and not version.sites and findings:
        return [Finding(findings[0].target, "site", Verdict.CLEAR, version.patients)]
    return [finding for finding in findings if finding.by in version.sites or finding.by.casefold() == "site"]


def _model_row(version: Version, target: TargetFacts, findings: Sequence[Finding]) -> tuple[Any, ...]:
    facts, joint = version.facts, version.judgement.joint.get(target.name, Joint(target.name, ""))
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
        sorted({f.by for f in findings if f.verdict == Verdict.CONFOUNDED}),
        sorted({f.by for f in findings if f.by != VALIDATION}),
        *(not isnan(_lowest(external)), _lowest(external)),
        *(facts.licence, facts.feature_set, version.patients, local_time(version.created_ms)[:10]),
        version.warnings,
        *(joint.signal or None, joint.joint_auroc),
        target.metrics.get("pooled_auroc", target.metrics.get("pooled_c_index", nan)),
        sorted({f.by for f in findings if f.verdict == Verdict.INCONCLUSIVE}),
        version.overrides,
    )


def findings_table(versions: Sequence[Version]) -> pd.DataFrame:
    """Every finding of every audit. `counts` is false for one that gave way, or that decides nothing."""
    rows = []
    for version in versions:
        standing = {(audit.run_id, f.target, f.label, f.by) for audit, f in version.judgement.standing}
        for audit in version.audits:
            source = (audit.record.cohort, audit.record.external, audit.run_id, audit.deleted)
            for f in audit.record.findings:
                counts = (
                    audit.run_id,
                    f.target,
                    f.label,
                    f.by,
                ) in standing or f.reason in version.judgement.gaps
                rows.append((version.name, version.number, *f, counts, *source))
    columns = ["name", "version", *Finding._fields, "counts", "cohort", "external", "audit", "deleted"]
    return pd.DataFrame(rows, columns=columns)


def audits_table(version: Version) -> pd.DataFrame:
    """A version's audits, the oldest first."""
    rows = [
        (
            *(audit.run_id, local_time(audit.created_ms), audit.record.cohort, audit.record.external),
            *(audit.record.patients, str(audit.record.verdict), audit.deleted, audit.record.standard),
        )
        for audit in version.audits
    ]
    return pd.DataFrame(rows, columns=AUDIT_COLUMNS)


def promotions_table(version: Version) -> pd.DataFrame:
    """A version's promotions, the oldest first. `current` says whether the alias still points to it."""
    rows = [
        (p.alias, local_time(p.created_ms), p.who, p.verdict, p.reason, p.alias in version.aliases, p.policy)
        for p in version.promotions
    ]
    return pd.DataFrame(rows, columns=PROMOTION_COLUMNS)


def policies_table(policies: Sequence[Policy]) -> pd.DataFrame:
    """Policies, the oldest first. `current` marks those in force."""
    last = {policy.alias: policy for policy in policies}
    rows = [
        (p.alias, p.require, p.who, local_time(p.created_ms), last[p.alias] is p and bool(p.require))
        for p in policies
    ]
    return pd.DataFrame(rows, columns=POLICY_COLUMNS)


def local_time(epoch_ms: int) -> str:
    """A moment on this machine's clock, with its offset."""
    return datetime.fromtimestamp(epoch_ms / 1000).astimezone().isoformat(" ", "seconds")
