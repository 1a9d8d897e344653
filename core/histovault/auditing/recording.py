"""An audit as the registry keeps it."""

from dataclasses import asdict

from histovault.auditing.choosing import automatic
from histovault.auditing.result import AuditResult
from histovault.auditing.subject import Subject, short_name
from histovault.auditing.wording import NOTHING_TO_TEST
from histovault_registry.records import AuditRecord, Finding


def record_of(result: AuditResult, trained: Subject) -> AuditRecord:
    """The findings, and what must have one before the version is clear.

    That is the automatic choice on the audited cohort and on the training cohort, so that a table with
    fewer columns cannot open the gate.
    """
    subject = result.subject
    targets = dict.fromkeys([*trained.targets, *subject.targets])
    required = [(target.name, variable.name) for target in targets for variable in automatic(target)]
    rows = result.findings.fillna({"class": "", "unjudged_strata": 0})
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
        )
        for row in rows.to_dict("records")
    ]
    for target, lines in result.lines.items():
        if not any(line.decides and line.strata for line in lines):
            findings.append(Finding(target, "", "inconclusive", 0, reason=NOTHING_TO_TEST))
    return AuditRecord(
        findings=findings,
        required=list(dict.fromkeys(required)),
        cohort=short_name(subject.cohort),
        cohort_digest=subject.cohort.digest,
        external=subject.external,
        patients=int(result.metrics["n"].max()),
        auroc=dict(zip(result.metrics["target"], result.metrics["auroc"].tolist(), strict=True)),
        settings=asdict(result.settings),
    )
