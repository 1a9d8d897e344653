"""Auditing models."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from histovault.auditing.request import Names, Request, configured, names_of, tables_of
from histovault.cohort.options import TableOptions
from histovault.errors import InputError
from histovault.project.workspace import Workspace
from histovault_registry.records import Statements

if TYPE_CHECKING:
    from histovault.auditing.result import AuditResult
    from histovault.cohort.tables import TableSource


class AuditVerbs(Workspace):
    """Auditing models."""

    def audit(
        self,
        model: str,
        cohort: TableSource | Sequence[TableSource] | None = None,
        by: Names = None,
        *,
        same_as: Names = None,
        site_column: str | None = None,
        single_site: bool = False,
        one_slide_per_patient: bool = False,
        features: str | None = None,
        maf: str | os.PathLike[str] | None = None,
        report: str | os.PathLike[str] | None = None,
        table_options: TableOptions | None = None,
        **settings: Any,
    ) -> AuditResult:
        """Audit a model version, and record the result and its report in the registry.

        Args:
            model: `NAME`, `NAME@VERSION` or `NAME@ALIAS`.
            cohort: New columns for the training patients, whose out-of-fold scores are used; or new patients,
                whom the fold ensemble scores. A table with both is refused.
            by: The possible confounders, as for `histovault.audit`. Default: all, in the standard audit.
            same_as: Near-synonyms or consequences of the target. They are reported, and decide nothing.
            site_column: The column of hospitals, if its heading does not tell.
            single_site: States that all training patients come from one hospital.
            one_slide_per_patient: States that no two slides of a table without patients are one patient's.
            features: The feature set of new patients. Default: the one that the model was trained on.
            maf: A MAF file, for TMB without the target's gene.
            report: A folder or `.html` file for a copy of the report.
            table_options: What the defaults cannot know about the tables.
            **settings: `permutations`, `seed` and the other fields of `AuditSettings`.

        Returns:
            This audit's verdict and evidence, and as `version_verdict` the worst of all the version's audits.
        """
        from histovault.auditing import versions
        from histovault.auditing.pipeline import run_audit
        from histovault.auditing.recording import record_of
        from histovault.training.saved import SavedModel

        configuration = configured(self.catalogue.analyses(), settings)
        tables = tables_of(cohort)
        if features and not tables:
            raise InputError("--features is for new patients. Name their table with --cohort.")
        version = self.registry.resolve(model)
        stated = version.statements.updated(Statements(site_column or "", single_site, one_slide_per_patient))
        request = Request(*configuration, names_of(by), names_of(same_as), maf, stated)
        saved = SavedModel.load(version.folder, self.catalogue)
        subject = trained = versions.own_patients(str(version), saved, request.settings)
        if tables:
            name = features or (saved.features if saved.features in self.store else None)
            subject = versions.given_patients(
                trained, saved, tables, table_options, self.store.open(name) if name else None
            )
        stated_before = [name for name in version.synonyms if name in subject.cohort.table]
        result = run_audit(subject, replace(request, same_as=names_of([*request.same_as, *stated_before])))
        record = record_of(result)
        result.standing = version.with_audit(record)
        if report:
            result.write_report(report)
        copy = result.report
        with tempfile.TemporaryDirectory(prefix="histovault-audit-") as folder:
            page = result.write_report(folder)
            result.standing = version = self.registry.record_audit(version, record, page.parent)
        result.report = copy or self.registry.audit_folder(version.audits[-1]) / page.name
        return result
