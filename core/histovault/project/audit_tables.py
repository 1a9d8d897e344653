"""Audits and comparisons of tables of predictions, which need no project."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from histovault.auditing.request import Columns, Names, Request, configured, names_of, tables_of
from histovault.cohort.options import TableOptions
from histovault.errors import InputError
from histovault.plugin.analysis import AuditSettings
from histovault.plugin.catalogue import Catalogue
from histovault_registry.records import Statements

if TYPE_CHECKING:
    from histovault.auditing.comparison import Comparison
    from histovault.auditing.result import AuditResult
    from histovault.auditing.saving import SavedAudit
    from histovault.auditing.simulation import Simulation
    from histovault.cohort.tables import TableSource


def audit(
    table: TableSource,
    label: Names = None,
    score: Names = None,
    by: Names = None,
    *,
    cohort: TableSource | Sequence[TableSource] | None = None,
    fold_column: str | None = None,
    same_as: Names = None,
    site_column: str | None = None,
    single_site: bool = False,
    positive: str | None = None,
    time: str | None = None,
    event: str | None = None,
    maf: str | os.PathLike[str] | None = None,
    report: str | os.PathLike[str] | None = None,
    table_options: TableOptions | None = None,
    plugins: Iterable[object] = (),
    **settings: Any,
) -> AuditResult:
    """Ask whether any model's scores tell something about other variables once the label is known.

    Args:
        table: Predictions, as a DataFrame or file. A patient's rows count once, with their mean score.
        label: The true label, or several. Default: every column `X` that has a score `P_X`.
        score: One score for each label, or one for each class of a single label, ending in the class's name.
            Default: `P_LABEL` or `P_LABEL_CLASS`.
        by: The possible confounders. `TMB:10` cuts a number at 10, and `batch:levels` takes it as it is.
            Default: the standard audit, of every column that could be one.
        cohort: More columns for the same patients.
        fold_column: The test fold of out-of-fold scores. `{label}` in it stands for each label's name.
        same_as: Near-synonyms or consequences of the label. They are reported, and decide nothing.
        site_column: The column of hospitals, if its heading does not tell.
        single_site: States that all patients come from one hospital.
        positive: The class that a high score stands for, or the value that means an event.
        time: For survival, the follow-up time. The score is then a risk.
        event: For survival, whether the event happened.
        maf: A MAF file. TMB is counted from it without the label's gene, cut at 10 per megabase, and tested.
        report: A folder or `.html` file for the report. Without one, no figure is drawn.
        table_options: What the defaults cannot know about the tables.
        plugins: Analyses to run beside the installed ones.
        **settings: `permutations`, `seed` and the other fields of `AuditSettings`. An analysis's own are
            named `ANALYSIS.SETTING`.

    Returns:
        The verdict and signal, with the findings and strata as DataFrames.
    """
    from histovault.auditing.pipeline import run_audit
    from histovault.auditing.predictions import read_predictions

    stated = Statements(site_column or "", single_site)
    request = Request(
        *configured(Catalogue(plugins).analyses(), settings), names_of(by), names_of(same_as), maf, stated
    )
    columns = Columns(names_of(label), names_of(score), positive, time, event, fold_column)
    result = run_audit(
        read_predictions(table, tables_of(cohort), columns, table_options, request.settings), request
    )
    if report:
        result.write_report(report)
    return result


def read_audit(path: str | os.PathLike[str]) -> SavedAudit:
    """Read back the verdict and tables of an audit whose report was written.

    Args:
        path: The report, its folder, or its `audit.json`.
    """
    from histovault.auditing.saving import load_audit

    return load_audit(path)


def compare(
    first: TableSource,
    second: TableSource | None = None,
    label: Names = None,
    score: Names = None,
    *,
    second_score: Names = None,
    cohort: TableSource | Sequence[TableSource] | None = None,
    positive: str | None = None,
    time: str | None = None,
    event: str | None = None,
    table_options: TableOptions | None = None,
    resamples: int = 1_000,
    seed: int = 0,
) -> Comparison:
    """Compare two models on the patients that both scored.

    Args:
        first: The first model's predictions.
        second: The second's. Default: the same table, with other columns as `second_score`.
        label: The true label, or several. Default: every column `X` that has a score `P_X` in both.
        score: As for `audit`.
        second_score: The second model's scores, where they have other names.
        cohort: A table of labels for the same patients.
        positive: The class that a high score stands for, or the value that means an event.
        time: For survival, the follow-up time.
        event: For survival, whether the event happened.
        table_options: What the defaults cannot know about the tables.
        resamples: Draws in the paired bootstrap.
        seed: Fixes them.

    Returns:
        DeLong's test and a paired bootstrap for each target, and Wilcoxon's signed-rank test over them.
    """
    from histovault.auditing.comparison import compare_scores, pair_up
    from histovault.auditing.predictions import read_predictions

    if second is None and second_score is None:
        raise InputError("There is only one model. Give a second table, or its column with --second-score.")
    settings = AuditSettings(resamples=resamples, seed=seed)
    columns = Columns(names_of(label), names_of(score), positive, time, event)
    other = replace(columns, scores=names_of(second_score) or columns.scores)
    subjects = (
        read_predictions(table, tables_of(cohort), own, table_options, settings)
        for table, own in ((first, columns), (first if second is None else second, other))
    )
    return compare_scores(pair_up(*subjects), resamples, seed)


def simulate(
    cohort: TableSource | Sequence[TableSource] | None = None,
    label: str | None = None,
    by: str | None = None,
    *,
    counts: Sequence[str] = (),
    positive: str | None = None,
    time: str | None = None,
    event: str | None = None,
    scenarios: Names = None,
    trials: int = 300,
    table_options: TableOptions | None = None,
    **settings: Any,
) -> Simulation:
    """Measure the audit's false alarms and power, with made-up scores for real labels and strata.

    Args:
        cohort: Tables with the label and the variable.
        label: A binary label.
        by: The variable.
        counts: In place of a cohort, each stratum as `NEGATIVES/POSITIVES`.
        positive: The positive class, or the value that means an event.
        time: For survival, the follow-up time.
        event: For survival, whether the event happened.
        scenarios: Some of `ideal`, `tied`, `shortcut`, `offset`, `offset-by-level`, `trained`,
            `trained-by-site` and `cause`.
        trials: Audits for each scenario.
        table_options: What the defaults cannot know about the tables.
        **settings: As for `audit`.

    Returns:
        How often each test rejects and each verdict is given.
    """
    from histovault.auditing import simulation
    from histovault.cohort.loading import load_cohort

    if counts and not tables_of(cohort):
        design = simulation.design_of_counts(counts)
    elif by and not counts:
        columns = Columns(names_of(label), (), positive, time, event)
        design = simulation.design_of_cohort(load_cohort(tables_of(cohort), table_options), columns, by)
    else:
        raise InputError(
            "Give either a table with --label and --by, or strata as --counts NEGATIVES/POSITIVES."
        )
    request = Request(*configured(Catalogue().analyses(), settings))
    return simulation.simulate(design, request, trials, names_of(scenarios))
