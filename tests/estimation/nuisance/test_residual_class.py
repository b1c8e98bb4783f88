"""Each part of the residuals' class balances, or allows for, something that the others do not."""

import numpy as np
import pytest
from scipy.special import expit

import balancing as bl
from balancing.estimation.nuisance import overlap

rng = np.random.default_rng(0)
NOISE, NORMAL, OTHER_NORMAL = rng.normal(size=200), *rng.normal(size=(2, 200, 6))


def compute_remaining_imbalance(source, target, y, function):
    """Return the share of `function`'s imbalance that the default weights leave."""
    weights = bl.estimate_mean(source, target, y).fit.weights
    before, after = (np.average(function(source), weights=w) for w in (None, weights))
    expected = function(target).mean()
    return (expected - after) / (expected - before)


@pytest.mark.parametrize(
    ("source", "target", "function", "max_share"),
    [
        pytest.param(NORMAL, OTHER_NORMAL + 0.5, lambda x: x.sum(1), 0.33, id="numeric"),
        pytest.param(
            1.0 * (NORMAL > 0.5), 1.0 * (OTHER_NORMAL > -0.5), lambda x: x.sum(1), 0.33, id="binary"
        ),
        pytest.param(NORMAL, OTHER_NORMAL / 2, lambda x: np.abs(x).sum(1), 0.37, id="additive"),
        pytest.param(NORMAL[:, :2], OTHER_NORMAL[:, [0, 0]], lambda x: x.prod(1), 0.8, id="kernel"),
    ],
)
def test_systematic_imbalance_is_reduced_before_the_outcome_reveals_it(
    source, target, function, max_share
):
    assert abs(compute_remaining_imbalance(source, target, NOISE, function)) < max_share


def test_each_term_of_the_outcome_model_is_balanced():
    def compute_step(x):
        return 1.0 * (x[:, 0] > 0)

    y = 3 * compute_step(NORMAL) - 3 * (NORMAL[:, 1] > 0) + 0.2 * NOISE
    # The two steps' imbalances cancel, so balancing the prediction alone would leave both.
    target = OTHER_NORMAL + np.array([0.5, 0.5, 0, 0, 0, 0])
    assert abs(compute_remaining_imbalance(NORMAL, target, y, compute_step)) < 0.15


def test_interval_allows_for_confounding_that_the_stack_only_partly_fits():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(600, 4))
    regression = 2 * np.sin(2 * x[:, 0]) * (x[:, 1] > 0) + np.abs(x[:, 2] * x[:, 3])
    is_target = rng.random(600) < expit(1.5 * regression - 1)
    y = regression + 0.3 * rng.normal(size=600)
    result = bl.estimate_mean(x[~is_target], x[is_target], y[~is_target], population="rows")
    assert result.interval[0] < regression[is_target].mean() < result.interval[1]


def test_single_event_does_not_collapse_effective_sample_size():
    rng = np.random.default_rng(30)
    source, target = rng.normal(size=(90, 3)), rng.normal(0.5, size=(50, 3))
    assert bl.estimate_mean(source, target, np.arange(90) == 0).fit.ess > 40


def test_treatment_by_cluster_is_not_mistaken_for_lack_of_overlap():
    rng = np.random.default_rng(0)
    cluster = np.arange(400) // 20
    x = np.c_[rng.normal(size=20)[cluster], rng.normal(size=400)]
    # The first column identifies the cluster, and so in sample it determines the treatment.
    result = bl.estimate_effect(x, cluster % 2, rng.normal(size=400), cluster=cluster)
    assert result.bias_bound < 2 * result.se


def test_separating_score_trains_on_a_bounded_number_of_source_rows(monkeypatch):
    label_counts, fit_splines = [], overlap.Splines.fit

    def record_labels(x, y):
        if np.isin(y, [0, 1]).all():
            label_counts.append(np.bincount(y.astype(int)))
        return fit_splines(x, y)

    monkeypatch.setattr(overlap.Splines, "fit", record_labels)
    x, is_treated = np.random.default_rng(0).normal(size=(4500, 2)), np.arange(4500) < 100
    bl.estimate_effect(x[:, :1], is_treated, x[:, 1], method=bl.EntropyBalancing())
    assert np.array(label_counts).tolist() == [[2000, 50]] * 2
