"""The trainer's mathematics against independent implementations."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from statsmodels.duration.hazard_regression import PHReg

from histovault.training import adjusting, ridge
from histovault.training.bags import Tiles
from histovault.training.batches import TileSampler, scoring_batches, training_batches
from histovault.training.losses import Head, link
from histovault.training.metrics import fold_metrics
from histovault.training.settings import TrainerSettings
from histovault.training.targets import Target

BINARY = Target("y", "binary", ("0", "1"), "1")
CLASSES = Target("y", "multiclass", ("a", "b", "c"))
SURVIVAL = Target("survival", "survival", time="t", event="e")
seeds = st.integers(0, 1000)


def head_of(target, codes, levels=None, **settings):
    levels = np.empty((len(codes), 0), int) if levels is None else levels[:, None]
    return Head.of(target, 0, np.asarray(codes, float), levels, TrainerSettings(**settings))


def loss_of(head, logits):
    return float(head.loss(torch.tensor(logits).float().reshape(len(logits), 1, -1)))


@given(seeds, st.sampled_from([BINARY, CLASSES]))
def test_cross_entropy_skips_missing_labels(seed, target):
    random, classes = np.random.default_rng(seed), range(len(target.classes))
    logits, codes = random.normal(size=(30, len(target.score_columns))), random.choice(classes, 30) * 1.0
    codes[:5] = np.nan
    expected = log_loss(codes[5:], link(target.task, torch.tensor(logits[5:])).numpy(), labels=classes)
    assert loss_of(head_of(target, codes), logits) == pytest.approx(expected, rel=1e-5)


@given(seeds)
def test_cox_loss_is_breslows_partial_likelihood(seed):
    random = np.random.default_rng(seed)
    risks, times, events = random.normal(size=30), random.integers(1, 9, 30), random.random(30) < 0.7
    codes = np.stack([times, events], axis=1) * 1.0
    codes[:4] = np.nan
    expected = -PHReg(times[4:], risks[4:, None], events[4:], ties="breslow").loglike(np.ones(1)) / 26
    assert loss_of(head_of(SURVIVAL, codes), risks) == pytest.approx(expected, rel=1e-4)


@given(seeds)
def test_ranking_pairs_stay_within_strata(seed):
    random = np.random.default_rng(seed)
    scores, labels, levels = random.normal(size=20), np.arange(20) % 2, random.integers(2, size=20)
    pairs = [(i, j) for i in range(20) for j in range(20) if labels[i] > labels[j] and levels[i] == levels[j]]
    expected = np.mean([np.logaddexp(0, scores[j] - scores[i]) for i, j in pairs])
    head = head_of(BINARY, labels, levels, loss="ranking", reweight=False)
    assert loss_of(head, scores + 7 * levels) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("target", [BINARY, CLASSES])
def test_ridge_is_scikit_learns(target, monkeypatch):
    random, classes = np.random.default_rng(0), len(target.classes)
    labels = np.arange(200) % classes
    vectors = torch.tensor(
        (random.normal(size=(200, 6)) + np.eye(6)[labels]) * [1, 9, 1, 1, 3, 1] + 4
    ).float()
    monkeypatch.setattr(ridge, "DECADES", [np.log10(0.05 / ridge.usual_penalty(200, 6)).item()])
    monkeypatch.setattr(ridge, "best_gains", lambda *_: (torch.ones(1), 0.0))
    fit = ridge.fit_ridge(vectors, head_of(target, labels), np.arange(200) // 20)
    scaled = (vectors * ridge.feature_scales(vectors)).double().numpy()
    expected = LogisticRegression(C=1 / (0.05 * 200), tol=1e-8).fit(scaled, labels).predict_proba(scaled)
    ours = link(target.task, vectors @ fit.weight + fit.bias).numpy()
    np.testing.assert_allclose(ours, expected[:, -ours.shape[1] :], atol=5e-3)


def test_weights_unlink_label_and_level():
    labels, levels = (
        np.repeat([0, 0, 1, 1], [300, 100, 100, 300]),
        np.repeat([0, 1, 0, 1], [300, 100, 100, 300]),
    )
    weights = adjusting.balancing_weights(labels, levels)
    np.testing.assert_allclose(np.bincount(2 * labels + levels, weights), 200, rtol=0.01)


def test_dependence_is_the_share_of_variance_and_unbiased_in_small_batches():
    random = np.random.default_rng(0)
    labels = random.integers(2, size=8000)
    levels = (random.random(8000) < 0.3 + 0.4 * labels).astype(int)
    head, fair = head_of(BINARY, labels, levels), 3 * labels + random.normal(size=8000)

    def measured(scores, rows):
        part, logits = head.take(rows), torch.tensor(scores[rows]).float()[:, None, None]
        return float(adjusting.dependence(logits, part.groups, part.contrasts, torch.ones(len(rows), 1)))

    # Two levels give two columns, each of which explains 0.21 / 1.21.
    assert measured(fair + levels, np.arange(8000)) == pytest.approx(2 * 0.21 / 1.21, abs=0.04)
    assert np.mean([measured(fair, rows) for rows in np.arange(8000).reshape(-1, 32)]) == pytest.approx(
        0, abs=0.02
    )


def test_the_interval_covers_the_true_auroc():
    random, labels, covered = np.random.default_rng(0), np.arange(60) % 2 * 1.0, []
    for _ in range(200):
        folds = [((random.normal(size=60) + labels)[:, None], labels) for _ in range(4)]
        metrics = fold_metrics(BINARY, folds, 240)
        covered.append(metrics["auroc_low"] < 0.7602 < metrics["auroc_high"])
    assert 0.91 < np.mean(covered) < 0.99
    assert metrics["auroc"] == pytest.approx(np.mean([roc_auc_score(y, scores) for scores, y in folds]))


@given(st.lists(st.integers(1, 5000), min_size=8, max_size=60), st.integers(1, 8))
def test_batches_hold_every_bag_once(lengths, count):
    lengths, rows = np.array(lengths), np.arange(len(lengths))
    for batches in (
        training_batches(rows, lengths, count, np.random.default_rng(0)),
        scoring_batches(lengths, 64),
    ):
        assert sorted(np.concatenate(list(batches))) == rows.tolist()


def test_a_sample_keeps_attended_tiles_and_stands_for_the_bag():
    bag = Tiles(np.arange(1000.0)[:, None])
    sampler = TileSampler(TrainerSettings(max_tiles=100, remembered_tiles=5), False, np.random.default_rng(0))
    for _ in range(80):
        sample = sampler.draw(0, bag)
        sampler.remember(np.array([0]), torch.tensor(sample.features.T))
    assert set(range(995, 1000)) <= set(sample.features[:, 0])
    assert len(set(sample.features[:, 0])) == 100
    assert sample.weights.sum() == pytest.approx(1000)


def test_a_spatial_sample_is_one_neighbourhood_of_one_slide():
    places = np.array([(x, y, slide) for slide in (0, 1) for x in range(40) for y in range(40)], np.float32)
    sampler = TileSampler(TrainerSettings(max_tiles=64), True, np.random.default_rng(0))
    for _ in range(10):
        assert (np.ptp(sampler.draw(0, Tiles(places, places)).places, axis=0) <= [12, 12, 0]).all()
