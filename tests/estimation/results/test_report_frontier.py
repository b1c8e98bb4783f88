"""The report's frontier matches `Problem.solve`, and its marked point matches the weights."""

import pickle

import numpy as np
import pytest
from study_data import COVARIATES, make_study_data

import balancing as bl
from balancing.estimation.methods import minimax
from balancing.estimation.results import tradeoff


def fit_and_trace(method, row_count=160):
    data = make_study_data(row_count)
    fit = bl.balance(data, "treat", COVARIATES, method=method)
    weighted = fit._weighted
    (subgroup,) = weighted.reweighted_subgroups
    task, r = weighted.study.make_task(subgroup), weighted.normalize_weights(subgroup)
    return fit, task, tradeoff.trace_frontier(task, weighted.weightings[subgroup], r)


def interpolate_bias(curve, ess):
    return np.interp(ess, *np.transpose(sorted(curve.points)))


@pytest.mark.parametrize(
    "method",
    [
        None,
        bl.Minimax(bl.RKHS(), sigma2=0.01),
        bl.Minimax(bl.Linear(), ess=70),
        bl.StableWeights(0.1),
    ],
    ids=repr,
)
def test_minimax_weights_lie_on_their_frontier(method):
    fit, _, curve = fit_and_trace(method)
    assert curve.fitted == pytest.approx((fit.ess[0], fit.solutions[0].delta))
    assert 0 < curve.points.index(curve.fitted) < len(curve.points) - 1
    assert np.diff([point.ess for point in curve.points]).max() < 1e-6


def test_ipw_weights_lie_above_mean_balance_frontier():
    fit, _, curve = fit_and_trace(bl.DensityRatio())
    assert curve.fitted == pytest.approx((fit.ess[0], fit.table()["smd_after"].abs().max()))
    assert curve.fitted.delta > interpolate_bias(curve, curve.fitted.ess)


def test_subsampled_frontier_preserves_fitted_point(monkeypatch):
    monkeypatch.setattr(tradeoff, "_MAX_LINEAR_ROWS", 1000)
    fit, _, curve = fit_and_trace(bl.StableWeights(0.1), 10_000)
    assert curve.sample_sizes[0] < 1200
    assert curve.fitted == pytest.approx((fit.ess[0], 0.1))
    assert interpolate_bias(curve, curve.fitted.ess) == pytest.approx(0.1, abs=0.04)


def test_low_rank_fit_pickles_and_lies_on_its_frontier(monkeypatch):
    monkeypatch.setattr(minimax, "_MAX_FULL_RANK_ROWS", 100)
    monkeypatch.setattr(tradeoff, "_MAX_ROWS", 100)
    fit, _, curve = fit_and_trace(bl.Minimax(sigma2=0.01), 400)
    assert pickle.loads(pickle.dumps(fit)).weights.equals(fit.weights)
    assert curve.fitted.delta == pytest.approx(fit.solutions[0].delta)
    assert interpolate_bias(curve, curve.fitted.ess) == pytest.approx(curve.fitted.delta, rel=0.1)


def test_learned_weights_lie_on_their_frontier():
    estimate = bl.estimate_effect(make_study_data(160), "treat", "y", COVARIATES)
    weighted = estimate.fit._weighted
    (subgroup,) = weighted.reweighted_subgroups
    task, r = weighted.study.make_task(subgroup), weighted.normalize_weights(subgroup)
    curve = tradeoff.trace_frontier(task, weighted.weightings[subgroup], r)
    assert curve.fitted == pytest.approx((estimate.fit.ess[0], estimate.bias_bound))
    assert 0 < curve.points.index(curve.fitted) < len(curve.points) - 1
    assert np.diff([point.ess for point in curve.points]).max() < 1e-6
