"""The audit's report."""

import datetime
import os
from pathlib import Path

from histovault.auditing.result import AuditResult
from histovault.auditing.saving import save_audit
from histovault.auditing.subject import short_name
from histovault.reports.audit_sections import Chapter, findings_map
from histovault.reports.bundle import Bundle

MAX_DETAILED_TARGETS = 24


def write_audit(result: AuditResult, path: str | os.PathLike[str]) -> Path:
    """Write the page, its tables and figures, and `audit.json`. None of them has a row for a patient."""
    bundle = Bundle(path)
    tables = {"findings": result.findings, "strata": result.strata, "metrics": result.metrics}
    for title, table in [*tables.items(), *result.tables.items()]:
        bundle.table(title, table)
    save_audit(result, bundle.folder)
    targets = [result.subject.targets[at] for at in (-result.metrics["auroc"]).argsort(kind="stable")]
    return bundle.finish(
        "audit.html",
        title=f"Audit of {result.subject.title}",
        result=result,
        chapters=[Chapter(result, one, bundle, at < MAX_DETAILED_TARGETS) for at, one in enumerate(targets)],
        cohort=short_name(result.subject.cohort),
        date=datetime.date.today().isoformat(),
        findings_map=findings_map(result, bundle),
        settings=result.settings,
    )
