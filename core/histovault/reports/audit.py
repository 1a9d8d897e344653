"""The audit's report."""

import json
import os
from dataclasses import asdict
from pathlib import Path

from histovault.auditing.result import AuditResult
from histovault.reports.audit_sections import Chapter, findings_map
from histovault.reports.bundle import Bundle

FORMAT_VERSION = 1


def write_audit(result: AuditResult, path: str | os.PathLike[str]) -> Path:
    """Write the page, its tables and figures, and `audit.json`. None of them has a row for a patient."""
    bundle = Bundle(path)
    tables = {"findings": result.findings, "strata": result.strata, "metrics": result.metrics}
    for title, table in [*tables.items(), *result.tables.items()]:
        bundle.table(title, table)
    document = {
        "format": FORMAT_VERSION,
        "subject": result.subject.title,
        "verdict": result.verdict,
        "external": result.subject.external,
        "settings": asdict(result.settings),
        "analyses": result.analyses,
        "failures": result.failures,
        "cautions": result.cautions,
        **{
            name: json.loads(table.to_json(orient="records", double_precision=15))
            for name, table in tables.items()
        },
    }
    (bundle.folder / "audit.json").write_text(json.dumps(document, default=str), encoding="utf-8")
    return bundle.finish(
        "audit.html",
        title=f"Audit of {result.subject.title}",
        result=result,
        chapters=[Chapter(result, target, bundle) for target in result.subject.targets],
        findings_map=findings_map(result, bundle),
        settings=result.settings,
    )
