"""A user's table of predictions as the subject of an audit."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from histovault.auditing.request import Columns
from histovault.auditing.subject import Subject, Truth, scored_target
from histovault.cohort import labels
from histovault.cohort.cohort import Cohort
from histovault.cohort.columns import matching_columns, spelling
from histovault.cohort.loading import CohortSource, load_cohort
from histovault.cohort.options import TableOptions
from histovault.cohort.tables import TableSource, read_table
from histovault.errors import InputError, listing
from histovault.plugin.analysis import AuditSettings
from histovault.stats.roles import role_of

logger = logging.getLogger(__name__)


def read_predictions(
    table: TableSource,
    others: Sequence[CohortSource],
    columns: Columns,
    options: TableOptions | None,
    settings: AuditSettings,
) -> Subject:
    """One target for each label. A patient with several rows counts once, with the mean of their scores."""
    scores_of = _score_columns(table, columns)
    scores = [name for own in scores_of.values() for name in own]
    cohort = load_cohort([table, *others], options, average=scores)
    targets = []
    for label, names in scores_of.items():
        truth = _truth(cohort, label, len(names), columns)
        own = pd.concat([labels.numbers(cohort.column(name)) for name in names], axis=1)
        if truth.task == "multiclass":
            own = own[_in_class_order(list(own.columns), truth)]
        folds = cohort.column(columns.fold.replace("{label}", truth.name)) if columns.fold else None
        if folds is not None and not role_of(str(folds.name)):
            truth = replace(truth, columns=(*truth.columns, str(folds.name)))
        targets.append(scored_target(truth, own, folds, cohort, settings))
    source = "a table of predictions" if isinstance(table, pd.DataFrame) else Path(table).name
    remarks = [] if cohort.has_ids else ["The table names no patients, so each row was taken to be one."]
    return Subject(source, cohort, targets, remarks=remarks)


def _score_columns(table: TableSource, columns: Columns) -> dict[str, tuple[str, ...]]:
    """Each label's scores: as named, or else the columns `P_LABEL` or `P_LABEL_CLASS`."""
    wanted, scores = columns.labels, columns.scores
    if columns.time or columns.event:
        if not (columns.time and columns.event and len(scores) == 1 and len(wanted) <= 1):
            raise InputError("An audit of survival needs --time, --event and one --score, a risk.")
        return {wanted[0] if wanted else "survival": scores}
    if scores and len(wanted) == 1:
        return {wanted[0]: scores}
    if scores and len(wanted) == len(scores):
        return {label: (score,) for label, score in zip(wanted, scores, strict=True)}
    if scores:
        raise InputError(
            f"There are {len(wanted)} labels for {len(scores)} scores. Give one --label for each --score."
        )
    header = list(read_table(table).columns)
    found, spelled = {}, {name: spelling(name) for name in header if spelling(name).startswith("p ")}
    for label in wanted or header:
        start = spelling(f"P_{label}")
        exact = [name for name, words in spelled.items() if words == start]
        by_class = [name for name, words in spelled.items() if words.startswith(f"{start} ")]
        if own := matching_columns(exact, f"P_{label}") or (by_class if len(by_class) > 1 else []):
            found[label] = tuple(own)
        elif wanted:
            raise InputError(f"There is no column 'P_{label}'. Name the score of '{label}' with --score.")
    if not found:
        raise InputError(
            f"Name the label and its score with --label and --score, from: {listing(header, 30)}."
        )
    return found


def _truth(cohort: Cohort, label: str, score_count: int, columns: Columns) -> Truth:
    if columns.time and columns.event:
        time, event = cohort.column(columns.time), cohort.column(columns.event)
        outcome = labels.survival(time, event, columns.positive, cohort.table)
        used = str(time.name), str(event.name)
        return Truth(label, "survival", (), outcome["event"].to_numpy(), outcome["time"].to_numpy(), used)
    column = cohort.column(label)
    name, kind = str(column.name), "binary" if columns.positive else labels.kind_of(column)
    if kind == "numbers":
        raise InputError(
            f"The label '{name}' is a number. Name a column of classes, or give --time and --event."
        )
    if (kind == "classes") != (score_count > 1):
        raise InputError(
            f"'{name}' has {column.nunique()} classes and {score_count} score columns. Give one --score "
            "for each of three or more classes, or a single one and its class with --positive."
        )
    read = labels.binary(column, columns.positive) if kind == "binary" else labels.classes(column)
    return Truth(
        name,
        "binary" if kind == "binary" else "multiclass",
        read.classes,
        read.values.to_numpy(),
        None,
        (name,),
    )


def _in_class_order(scores: list[str], truth: Truth) -> list[str]:
    """Match scores to classes by their names' endings, never by their order."""
    by_class: dict[str, list[str]] = {name: [] for name in truth.classes}
    for score in scores:
        ending = [name for name in truth.classes if spelling(score).endswith(spelling(name))]
        if ending:
            by_class[max(ending, key=len)].append(score)
    if unclear := [name for name, own in by_class.items() if len(own) != 1]:
        raise InputError(
            f"It is not clear which of {listing(scores)} scores the class {listing(unclear)}. "
            f"End each score's name with its class, as in 'P_{truth.name}_{unclear[0]}'."
        )
    if unused := set(scores).difference(*by_class.values()):
        logger.warning("No patient has the class of %s, so it is left out.", listing(sorted(unused)))
    return [own[0] for own in by_class.values()]
