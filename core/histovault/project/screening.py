"""Screening cohorts."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from histovault.auditing.request import Names, names_of, tables_of
from histovault.cohort.options import TableOptions
from histovault.errors import InputError
from histovault.project.workspace import Workspace

if TYPE_CHECKING:
    from histovault.auditing.screening import ScreenResult
    from histovault.cohort.tables import TableSource


class ScreenVerbs(Workspace):
    """Screening cohorts."""

    def screen(
        self,
        cohort: TableSource | Sequence[TableSource],
        against: TableSource | Sequence[TableSource] | None = None,
        features: str | None = None,
        *,
        columns: Names = None,
        site_column: str | None = None,
        report: str | os.PathLike[str] | None = None,
        table_options: TableOptions | None = None,
        seed: int = 0,
    ) -> ScreenResult:
        """Find what goes with each label of a cohort, before any model is trained on it.

        Args:
            cohort: One table, or several to join. Every column with two values is a label.
            against: A second cohort, to see which links between labels differ there.
            features: A feature set, to see how well it gives away the site.
            columns: Screen only these columns.
            site_column: The column of sites, if it has no usual name.
            report: A folder or `.html` file for the report. Without one, no figure is drawn.
            table_options: What the defaults cannot know about the tables.
            seed: Fixes the folds of the site probe.

        Returns:
            The links between labels, the demographic balance, and what else was asked for.
        """
        from histovault.auditing import screening
        from histovault.auditing.site_probe import probe_site
        from histovault.auditing.subject import short_name
        from histovault.cohort.loading import load_cohort

        own = load_cohort(tables_of(cohort), table_options)
        chosen = [own.column(name).name for name in names_of(columns)]
        flags = screening.flags_of(own.table[chosen] if chosen else own.table)
        if not flags.positives and not features:
            raise InputError(
                f"{own.source} has no column with two values. Name a table of labels, or give --features."
            )
        result = screening.screen(flags, short_name(own))
        if against is not None:
            other = load_cohort(tables_of(against), table_options)
            result.changes = screening.association_changes(flags, screening.flags_of(other.table))
            result.other_title = short_name(other)
            if not len(result.changes):
                raise InputError(
                    f"{other.source} shares no two labels with {own.source}. Give the columns the same names."
                )
        if features:
            result.site = probe_site(own, self.store.open(features), site_column, seed)
        if report:
            result.write_report(report)
        return result
