"""No option is ignored, and one of the wrong type gets one message."""

from dataclasses import fields

import numpy as np
import pandas as pd
import pytest

import histovault as hv
from histovault.embedding.settings import EmbedSettings
from histovault.plugin import AuditSettings
from histovault.training.request import TrainOptions


@pytest.mark.parametrize(
    ("verb", "options", "message"),
    [
        ("train", {"folds": 2.5}, "'folds' cannot be 2.5. Give a whole number"),
        ("train", {"audit": "false"}, "'audit' cannot be 'false'. Give True or False"),
        ("train", {"seed": True}, "'seed' cannot be True"),
        ("train", {"settings": "hidden=16"}, "Give a dictionary"),
        ("train", {"adjust_for": ["site", None]}, "Give text or a list"),
        ("train", {"table_options": {"missing": "?"}}, "Give a TableOptions"),
        ("embed", {"min_tissue": "0.5"}, "'min_tissue' cannot be '0.5'. Give a number"),
        ("embed", {"encoder": ["uni", "uni2"]}, "'encoder' cannot be"),
        ("embed", {"trust_remote_code": "no"}, "Give True or False"),
        ("import_features", {"tile_px": 255.5}, "'tile_px' cannot be 255.5"),
        ("import_features", {"mpp": "0.5"}, "'mpp' cannot be '0.5'"),
        ("predict", {"table_options": "patient"}, "Give a TableOptions"),
    ],
)
def test_a_wrong_type_is_refused_before_any_work(tmp_path, verb, options, message):
    with pytest.raises(hv.InputError, match=message):
        getattr(hv.Project(tmp_path / "vault"), verb)("input", features="set", **options)
    assert not (tmp_path / "vault").exists()


@pytest.mark.parametrize("record", [EmbedSettings, TrainOptions, AuditSettings, hv.TableOptions])
def test_every_field_is_checked(record):
    for field in fields(record):
        if field.name not in ("splits", "init", "scheduler"):  # these take objects of many kinds
            with pytest.raises(hv.InputError, match=f"'{field.name}' cannot be"):
                record(**{field.name: object()})


def test_what_plainly_means_the_type_is_accepted():
    asked = TrainOptions(folds=np.int64(3), seed=4.0, audit=np.False_, positive=1, same_as=pd.Index(["a"]))
    values = asked.folds, asked.seed, asked.audit, asked.positive, asked.same_as
    assert repr(values) == "(3, 4, False, '1', ['a'])"
    assert EmbedSettings(mpp=np.float32(0.5), min_tissue=1).mpp == 0.5
    assert hv.TableOptions(missing=[-1, "?"]).missing == ("-1", "?")
    assert hv.TableOptions(missing=None) == hv.TableOptions()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train c.csv --features f --target y --set hidden=16 --set hidden=64", "as both 16 and 64"),
        ("embed s --tissue-set a=1 --tissue-set a=2", "'a' is given as both 1 and 2"),
        ("audit m --seed 1 --set seed=2", "'seed' is given as both 1 and 2"),
        ("embed s --encoder a --encoder=b", "Both --encoder a and --encoder b"),
        ("--project a features list --project b", "Both --project b and --project a"),
        ("features show f --sheet --no-sheet", "Both --sheet and --no-sheet"),
    ],
)
def test_no_repeated_option_is_dropped(cli, command, message):
    refused = cli(*command.split())
    assert refused.status == 2 and message in refused.err


def test_repeats_that_drop_nothing_pass(cli):
    assert cli("--json", "features", "list", "--json", "--project", "p", "--project=p").status == 0
    assert "no feature set" in cli("features", "show", "f", "--slide", "a", "--slide", "b").err
