"""From a subject and a request to the result."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from histovault.auditing.choosing import automatic
from histovault.auditing.request import Request
from histovault.auditing.result import FINDING_COLUMNS, STRATUM_COLUMNS, AuditResult
from histovault.auditing.runner import TargetAudit
from histovault.auditing.subject import Subject
from histovault.auditing.variables import TMB_CUT, Variable, check_levels, split_request, variable_of
from histovault.cohort.cells import TEXT
from histovault.errors import InputError
from histovault.plugin.analysis import Target
from histovault.progress import progress
from histovault.stats.roles import column_for


def run_audit(subject: Subject, request: Request) -> AuditResult:
    """Run every analysis on every target, by the variables that were asked for or else chosen."""
    plans = _plans(subject, request)
    audits, findings, strata = [], [], []
    with progress("Audit", sum(map(len, plans)), "variables") as advance:
        for target, plan in zip(subject.targets, plans, strict=True):
            audit = TargetAudit(target, request.analyses)
            for variable, decides in plan:
                audit.test(variable, decides)
                advance()
            own_findings, own_strata = audit.conclude()
            findings += own_findings
            strata += own_strata
            audits.append(audit)
    return AuditResult(
        subject=subject,
        settings=request.settings,
        analyses={spec.name: dict(spec.settings) for spec in request.analyses},
        variables={
            (target.name, variable.name, variable.cut): variable
            for target, plan in zip(subject.targets, plans, strict=True)
            for variable, _ in plan
        },
        findings=_table(findings, FINDING_COLUMNS),
        strata=_table(strata, STRATUM_COLUMNS),
        metrics=pd.DataFrame([audit.metrics for audit in audits]),
        exhibits=[*subject.exhibits, *(exhibit for audit in audits for exhibit in audit.exhibits)],
        cautions=[caution for audit in audits for caution in audit.cautions],
        failures=list(dict.fromkeys(failure for audit in audits for failure in audit.failures)),
    )


def _table(rows: Sequence[dict[str, Any]], columns: str) -> pd.DataFrame:
    """The usual columns, which are there even if no row has them, and then those of other analyses."""
    table = pd.DataFrame(
        rows, columns=list(dict.fromkeys([*columns.split(), *(key for row in rows for key in row)]))
    )
    return table.astype({"class": TEXT, "cut": TEXT})


def _plans(subject: Subject, request: Request) -> list[list[tuple[Variable, bool]]]:
    """For each target, its variables and whether each decides."""
    cohort, burden = subject.cohort, None
    tmb = column_for("tmb", cohort.table.columns) or "TMB"
    if request.maf:
        from histovault.auditing.tmb import burdens

        burden = burdens(
            request.maf, [target.name for target in subject.targets], cohort, request.settings.exome_mb
        )

    def named(target: Target, typed: str) -> Variable:
        name, cut = split_request(typed, cohort.table.columns)
        if burden is not None and name.casefold() in ("tmb", tmb.casefold()):
            column, cut = burden[target.name].rename(tmb), cut or TMB_CUT
        else:
            column = cohort.column(name)
        if column.name == target.name and len(subject.targets) == 1:
            raise InputError(f"'{name}' is the target itself. Name other columns with --by and --same-as.")
        return variable_of(column.reindex(target.covariates.index), cut)

    plans = []
    for target in subject.targets:
        variables = [named(target, typed) for typed in request.by]
        synonyms = [named(target, typed) for typed in request.same_as]
        extra = synonyms + ([] if burden is None else [named(target, tmb)])
        for others in (extra, [] if request.by else automatic(target)):
            taken = {variable.name for variable in variables}
            variables += [variable for variable in others if variable.name not in taken]
        distinct = {(one.name, one.cut): check_levels(one) for one in variables if one.name != target.name}
        plans.append([(one, all(one.name != other.name for other in synonyms)) for one in distinct.values()])
    return plans
