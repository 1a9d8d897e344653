"""An audit as the registry keeps it."""

from dataclasses import asdict

from histovault.auditing.result import AuditResult
from histovault.auditing.subject import short_name
from histovault_registry.records import AuditRecord, Finding, Joint


def record_of(result: AuditResult) -> AuditRecord:
    """The findings, and what a narrow audit has left for the standard one to test."""
    subject, coverage = result.subject, result.coverage
    rows = result.findings.astype({"worst_stratum": object, "worst_unjudged": object})
    rows = rows.fillna({"class": "", "unjudged_strata": 0, "worst_stratum": "", "worst_unjudged": ""})
    findings = [
        Finding(
            target=row["target"],
            by=row["by"],
            verdict=row["verdict"],
            patients=0 if row["failed"] and row["verdict"] == "inconclusive" else int(row["n"]),
            auroc=row["auroc"],
            adjusted_auroc=row["adjusted_auroc"],
            worst_stratum=row["worst_auroc"],
            unjudged_strata=int(row["unjudged_strata"]),
            gain=row["gain"],
            q=row["q"],
            reason=row["reason"],
            label=row["class"],
            same_as=not row["decides"],
            worst_level=row["worst_stratum"],
            worst_unjudged_level=row["worst_unjudged"],
            worst_unjudged=row["worst_unjudged_auroc"],
        )
        for row in rows.to_dict("records")
    ]
    for target, own in coverage.items():
        findings += [Finding(target, "", "inconclusive", 0, reason=sentence) for sentence in own.missing]
    return AuditRecord(
        findings=findings,
        required=[(target, name) for target, own in coverage.items() for name in own.required],
        screened=[(target, name) for target, own in coverage.items() for name in own.screened],
        passed_over=[(target, name) for target, own in coverage.items() for name in own.passed_over],
        standard=not result.departures,
        sites=sorted({name for own in coverage.values() for name in own.sites}),
        technical=sorted(set(rows["by"][rows["technical"].eq(True)])),
        statements=result.statements,
        joint=[Joint(**row) for row in result.joint.dropna(subset="signal").to_dict("records")],
        cohort=short_name(subject.cohort),
        cohort_digest=subject.cohort.digest,
        external=subject.external,
        patients=int(result.metrics["n"].max()),
        auroc=dict(zip(result.metrics["target"], result.metrics["auroc"].tolist(), strict=True)),
        settings=asdict(result.settings),
    )
