"""Small made-up inputs of every kind that an analysis will meet, for checking one."""

from dataclasses import replace

import numpy as np
import pandas as pd

from histovault.auditing.cases import cases_of
from histovault.auditing.predictions import read_predictions
from histovault.auditing.request import Columns
from histovault.auditing.variables import variable_of
from histovault.plugin.analysis import AuditSettings, Case, Target


def sample_inputs(scope: str) -> list[Case | Target]:
    """Binary, multi-class and survival targets; as cases, by sites (one of one patient) and by age."""
    random, n = np.random.default_rng(0), 120
    label, kind = random.integers(2, size=n), random.integers(3, size=n)
    table = pd.DataFrame(
        {
            "patient": [f"p{index:03}" for index in range(n)],
            "label": label,
            "P_label": (1 / (1 + np.exp(1 - 2 * label - random.normal(size=n)))).round(2),
            "kind": np.array(list("ABC"))[kind],
            **{f"P_kind_{name}": (kind == index) + random.normal(size=n) for index, name in enumerate("ABC")},
            "months": random.exponential(30, n).round(),
            "risk": random.normal(size=n),
            "site": ["lone", *random.choice(["north", "south", "west"], n - 1)],
            "age": random.integers(30, 90, n),
            "fold": np.arange(n) % 4,
        }
    )
    columns = [
        Columns(("label", "kind"), fold="fold"),
        Columns(scores=("risk",), time="months", event="label"),
    ]
    settings = AuditSettings(permutations=200, resamples=100)
    targets = [
        target for own in columns for target in read_predictions(table, [], own, None, settings).targets
    ]
    variables = [variable_of(targets[0].covariates[name]) for name in ("site", "age")]
    if scope == "target":
        return [replace(target, variables=tuple(variables)) for target in targets]
    return [next(cases_of(target, variable))[1] for target in targets for variable in variables]
