"""From a subject and a request to the result."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from histovault.auditing.choosing import Plan, Planned, select_confounders
from histovault.auditing.columns import find_candidates, with_tcga_site
from histovault.auditing.request import Request
from histovault.auditing.result import FINDING_COLUMNS, STRATUM_COLUMNS, TOO_THIN, AuditResult, Coverage
from histovault.auditing.runner import TargetAudit
from histovault.auditing.subject import Subject
from histovault.auditing.variables import AS_LEVELS, TMB_CUT, check_levels, split_request, variable_of
from histovault.auditing.verdict import missing_evidence
from histovault.cohort.cells import TEXT
from histovault.cohort.columns import matching_columns
from histovault.errors import InputError, listing
from histovault.plugin.analysis import Target, Variable
from histovault.progress import progress
from histovault.stats.roles import TECHNICAL, column_for

Rows = list[dict[str, Any]]
logger = logging.getLogger(__name__)


def run_audit(subject: Subject, request: Request) -> AuditResult:
    """Run every analysis on every target, by the variables that were asked for or else by all."""
    subject = _with_sites(subject)
    planner = _Planner(subject, request)
    plans = [planner.plans(target) for target in subject.targets]
    audits, findings, strata, coverage = [], [], [], {}
    with progress("Audit", sum(len(plan.full) for plan, _ in plans), "variables") as advance:
        for target, (plan, standard) in zip(subject.targets, plans, strict=True):
            audit = TargetAudit(
                replace(target, variables=tuple(plan.joint)), request.analyses, plan.everything
            )
            own_findings, own_strata, passed_over = _carry_out(audit, plan, advance)
            sites = [one.variable for one in plan.full if one.variable.role == "site"]
            coverage[target.name] = Coverage(
                joint=[variable.name for variable in plan.joint],
                sites=[variable.name for variable in sites],
                screened=[one.variable.name for one in plan.screened],
                passed_over=passed_over,
                required=[one.variable.name for one in standard.everything],
                missing=missing_evidence(subject, request, own_findings, sites),
            )
            findings += [row for row in subject.findings if row["target"] == target.name] + own_findings
            strata += own_strata
            audits.append(audit)
    return AuditResult(
        subject=subject,
        settings=request.settings,
        statements=request.statements,
        departures=planner.departures(),
        coverage=coverage,
        analyses={spec.name: dict(spec.settings) for spec in request.analyses},
        variables={
            (target.name, variable.name, variable.cut): variable
            for target, (plan, _) in zip(subject.targets, plans, strict=True)
            for variable, _ in (*plan.full, *plan.reserve)
        },
        findings=_table(findings, FINDING_COLUMNS),
        strata=_table(strata, STRATUM_COLUMNS),
        metrics=pd.DataFrame([audit.metrics for audit in audits]),
        exhibits=[*subject.exhibits, *(exhibit for audit in audits for exhibit in audit.exhibits)],
        cautions=[caution for audit in audits for caution in audit.cautions],
        failures=list(dict.fromkeys(failure for audit in audits for failure in audit.failures)),
    )


def _with_sites(subject: Subject) -> Subject:
    """The subject with the sites that its barcodes state, for the patients who were lost too."""
    cohort = with_tcga_site(subject.cohort)
    if cohort is subject.cohort:
        return subject
    sites = cohort.table[cohort.table.columns.difference(subject.cohort.table.columns)]
    targets = [
        replace(
            one,
            covariates=one.covariates.join(sites),
            lost=None if one.lost is None else one.lost.join(sites),
        )
        for one in subject.targets
    ]
    return replace(subject, cohort=cohort, targets=targets)


def _carry_out(
    audit: TargetAudit, plan: Plan, advance: Callable[[], None]
) -> tuple[Rows, Rows, dict[str, str]]:
    """The rows of a target's findings and strata, and why each other column has none."""
    for planned in plan.full:
        audit.test(planned)
        advance()
    findings, strata = audit.conclude()
    passed_over = dict(plan.passed_over)
    if any(row["verdict"] == "confounded" and row["decides"] for row in findings):
        passed_over |= {one.variable.name: "suspect, but graver ones came first" for one in plan.reserve}
    elif plan.reserve:
        for planned in plan.reserve:
            audit.test(planned)
        findings, strata = audit.conclude()
    # What is unrelated to the label adds nothing to the AUROC, so doubt about it holds nothing back.
    unrelated = {one.variable.name for one in plan.everything if one.family == "other"}
    doubted = {row["by"] for row in findings if row["verdict"] == "inconclusive" and not row["failed"]}
    dropped = (unrelated & doubted) - {row["by"] for row in findings if row["verdict"] == "confounded"}
    if all(row["by"] in dropped for row in findings if row["decides"] and row["levels"]):
        return findings, strata, passed_over
    kept_findings, kept_strata = (
        [row for row in rows if row["by"] not in dropped] for rows in (findings, strata)
    )
    return kept_findings, kept_strata, passed_over | dict.fromkeys(sorted(dropped), TOO_THIN)


def _table(rows: Sequence[dict[str, Any]], columns: str) -> pd.DataFrame:
    """The usual columns, which are there even if no row has them, and then those of other analyses."""
    table = pd.DataFrame(
        rows, columns=list(dict.fromkeys([*columns.split(), *(key for row in rows for key in row)]))
    )
    return table.astype({"class": TEXT, "cut": TEXT})


class _Planner:
    """Turns the names in a request into variables."""

    def __init__(self, subject: Subject, request: Request) -> None:
        self.subject, self.request, self.cohort = subject, request, subject.cohort
        table, site = self.cohort.table, request.statements.site_column
        # A model's statement about its own table need not hold for another cohort's.
        absent = not site or (subject.external and not matching_columns(table.columns, site))
        self.site = None if absent else str(self.cohort.column(site).name)
        self.tmb, self.burdens = column_for("tmb", table.columns) or "TMB", None
        if request.maf:
            from histovault.auditing.tmb import burdens

            names = [target.name for target in subject.targets]
            self.burdens = burdens(request.maf, names, self.cohort, request.settings.exome_mb)
        # The registry is told what a narrow audit of a model left out.
        self.candidates = find_candidates(table) if subject.registered or not request.by else None
        self._warned: set[str] = set()

    def departures(self) -> list[str]:
        """How the request falls short of the standard audit."""
        request, replaced = self.request, self.burdens is not None and self.tmb in self.cohort.table
        return [
            *["it tests only what --by names"] * bool(request.by),
            *[f"it has laxer settings ({listing(request.laxer)})"] * bool(request.laxer),
            *[f"--maf takes the place of the column '{self.tmb}'"] * replaced,
        ]

    def plans(self, target: Target) -> tuple[Plan, Plan]:
        """What was asked for a target, and what the standard audit would do."""
        named = [replace(self._variable(target, typed), named=True) for typed in self.request.by]
        synonyms = [self._variable(target, typed) for typed in self.request.same_as]
        stated = [self._variable(target, self.tmb)] if self.burdens is not None else []
        if self.site and not named:
            stated.append(self._variable(target, self.site))
        for name in {one.name for one in synonyms if one.role in TECHNICAL} - self._warned:
            logger.warning("'%s' is judged all the same: a site, scanner or batch is no near-synonym.", name)
            self._warned.add(name)
        excused = {one.name for one in synonyms if one.role not in TECHNICAL}
        # A near-synonym is tested at any cut, since it decides nothing. The others keep their default cuts.
        unnamed = [one for one in synonyms if named or one.name in excused] + stated
        variables = named + [one for one in unnamed if all(one.name != other.name for other in named)]
        distinct = {(one.name, one.cut): check_levels(one) for one in variables if one.name != target.name}
        given = [Planned(one, "synonym" if one.name in excused else "likely") for one in distinct.values()]
        asked = Plan(given, joint=[one.variable for one in given if one.family != "synonym"])
        if self.candidates is None:
            return asked, asked
        rows = self.cohort.table.index.get_indexer(target.covariates.index)
        standard = select_confounders(target, self.candidates, rows, given)
        for planned in standard.full:
            check_levels(planned.variable)
        return (asked if named else standard), standard

    def _variable(self, target: Target, typed: str) -> Variable:
        name, cut = split_request(typed, self.cohort.table.columns)
        if self.burdens is not None and name.casefold() in ("tmb", self.tmb.casefold()):
            column, cut = self.burdens[target.name].rename(self.tmb), cut or TMB_CUT
        else:
            column = self.cohort.column(name)
        if column.name == target.name and len(self.subject.targets) == 1:
            raise InputError(f"'{name}' is the target itself. Name other columns with --by and --same-as.")
        column = column.reindex(target.covariates.index)
        if column.name == self.site:
            return replace(variable_of(column, cut or AS_LEVELS), role="site")
        return variable_of(column, cut)
