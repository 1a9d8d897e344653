"""Audit records of format 1, as today's rule needs them. What is stored stays as it is."""

import json
from collections.abc import Callable
from dataclasses import replace
from math import nan
from pathlib import Path
from typing import Any

from histovault.auditing.columns import find_candidates, is_outcome, with_tcga_site
from histovault.auditing.variables import TMB_CUT
from histovault.auditing.verdict import MIN_KNOWN_SITES_SHARE, metric_name
from histovault.cohort.cohort import Cohort
from histovault.plugin.analysis import AuditSettings
from histovault.stats.roles import TECHNICAL, role_of
from histovault_registry.judging import validation_finding
from histovault_registry.records import Audit, AuditRecord
from histovault_registry.verdict import Verdict
from histovault_registry.version import Version

Fetch = Callable[[str, str], Path]


def upgraded(version: Version, audit: Audit, fetch: Fetch) -> AuditRecord:
    """The record, with whether it amounts to the standard audit or, if external, whether it was passed."""
    record = audit.record
    technical = sorted({finding.by for finding in record.findings if role_of(finding.by) in TECHNICAL})
    record = replace(
        record, technical=technical, sites=[name for name in technical if role_of(name) == "site"]
    )
    # Nothing that its files could add would change anything for such a version.
    if (
        not record.external
        and all(a.format == 1 for a in version.audits)
        and record.verdict == Verdict.CONFOUNDED
    ):
        return record
    saved = _document(fetch(audit.run_id, "audit/audit.json"))
    if record.external:
        return replace(
            record, findings=[*record.findings, *_validations(version, record, saved.get("metrics", {}))]
        )
    rows, settings = _rows(saved.get("findings", {})), AuditSettings(**record.settings)
    usual_cuts = all(row["cut"] in (None, TMB_CUT if role_of(row["by"]) == "tmb" else None) for row in rows)
    # Its sites were compared only within folds, so a site that had a fold to itself was never judged.
    held_out = any(row["within_folds"] and role_of(row["by"]) in TECHNICAL for row in rows)
    return replace(
        record,
        standard=usual_cuts
        and not held_out
        and not settings.laxer
        and _is_complete(version, record, rows, fetch),
        outdated=usual_cuts and (bool(settings.laxer) or replace(settings, seed=0) == AuditSettings()),
    )


def _is_complete(version: Version, record: AuditRecord, rows: list[dict[str, Any]], fetch: Fetch) -> bool:
    """Whether it judged the site, and every other column that could be a confounder."""
    try:
        cohort = with_tcga_site(Cohort.load(fetch(version.run_id, "model/data/cohort.json")))
    except (OSError, ValueError, KeyError):
        return False
    if cohort.lone_slides or cohort.splits_patients:
        return False
    model = _document(fetch(version.run_id, "model/data/model.json"))
    labels = {target[key] for target in model.get("targets", ()) for key in ("name", "time", "event")}
    variables = [one for one in find_candidates(cohort.table).variables if not is_outcome(one.name)]
    cuts = {row["by"]: row["cut"] or "" for row in rows}
    judged = {
        (f.target, f.by): f.patients
        for f in record.findings
        if not (f.same_as and role_of(f.by) in TECHNICAL)
    }
    sites = [one.name for one in variables if one.role == "site"]
    return all(
        any(judged.get((target.name, site), 0) >= MIN_KNOWN_SITES_SHARE * record.patients for site in sites)
        and all(
            (target.name, one.name) in judged and cuts.get(one.name, "") == one.cut
            for one in variables
            if one.name not in labels
        )
        for target in version.facts.targets
    )


def _validations(version: Version, record: AuditRecord, metrics: dict[str, list[Any]]) -> list[Any]:
    findings, rows = [], {row["target"]: row for row in _rows(metrics)}
    for target in (target for target in version.facts.targets if target.name in record.auroc):
        auroc, row = record.auroc[target.name], rows.get(target.name, {})
        low, high = (auroc if row.get(end) is None else row[end] for end in ("auroc_low", "auroc_high"))
        name = "c_index" if target.task == "survival" else "auroc"
        trained = (
            None if version.facts.leaked else [target.metrics.get(key, nan) for key in (name, f"{name}_low")]
        )
        findings.append(
            validation_finding(
                target.name, record.patients, (auroc, low, high), trained, metric_name(target.task)
            )
        )
    return findings


def _document(path: Path) -> dict[str, Any]:
    """A JSON file, or nothing if it is gone, which can only make an audit count for less."""
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except (OSError, ValueError):
        return {}


def _rows(columns: dict[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
