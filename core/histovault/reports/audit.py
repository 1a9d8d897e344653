"""The audit's report."""

import os
from pathlib import Path

from histovault.auditing.result import AuditResult
from histovault.auditing.saving import save_audit
from histovault.reports.audit_sections import Chapter, findings_map
from histovault.reports.bundle import Bundle


def write_audit(result: AuditResult, path: str | os.PathLike[str]) -> Path:
    """Write the page, its tables and figures, and `audit.json`. None of them has a row for a patient."""
    bundle = Bundle(path)
    tables = {"findings": result.findings, "strata": result.strata, "metrics": result.metrics}
    for title, table in [*tables.items(), *result.tables.items()]:
        bundle.table(title, table)
    save_audit(result, bundle.folder)
    return bundle.finish(
        "audit.html",
        title=f"Audit of {result.subject.title}",
        result=result,
        chapters=[Chapter(result, target, bundle) for target in result.subject.targets],
        findings_map=findings_map(result, bundle),
        settings=result.settings,
    )
