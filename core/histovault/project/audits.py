"""Auditing models."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from histovault.auditing.request import Names, Request, configured, names_of, tables_of
from histovault.cohort.options import TableOptions
from histovault.errors import InputError
from histovault.project.workspace import Workspace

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
            by: The possible confounders, as for `histovault.audit`. Default: chosen automatically.
            same_as: Near-synonyms or consequences of the target. They are reported, and decide nothing.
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

        request = Request(
            *configured(self.catalogue.analyses(), settings), names_of(by), names_of(same_as), maf
        )
        tables = tables_of(cohort)
        if features and not tables:
            raise InputError("--features is for new patients. Name their table with --cohort.")
        version = self.registry.resolve(model)
        saved = SavedModel.load(version.folder, self.catalogue)
        subject = trained = versions.own_patients(str(version), saved, request.settings)
        if tables:
            name = features or (saved.features if saved.features in self.store else None)
            subject = versions.given_patients(
                trained, saved, tables, table_options, self.store.open(name) if name else None
            )
        result = run_audit(subject, request)
        result.cautions += version.facts.cautions
        if report:
            result.write_report(report)
        copy = result.report
        with tempfile.TemporaryDirectory(prefix="histovault-audit-") as folder:
            page = result.write_report(folder)
            version = self.registry.record_audit(version, record_of(result, trained), page.parent)
        result.report = copy or self.registry.audit_folder(version.audits[-1]) / page.name
        result.version, result.version_verdict = str(version), str(version.verdict)
        result.version_summary = [version.judgement.summary(), *version.warnings]
        return result
