"""Estimates for tables with more columns than rows."""

import tracemalloc

import numpy as np
import oracle
import pytest

import balancing as bl
from balancing.estimation.nuisance.regression import RidgeRegression


def test_wide_ridge_regression_matches_normal_equations():
    rng = np.random.default_rng(0)
    x, y, direction = rng.normal(size=(6, 15)), rng.normal(size=6), rng.normal(size=15)
    weights = np.arange(6) / 2.5
    model = RidgeRegression.fit(x, y, weights, 0.3, None)
    centered = x - weights @ x / 6
    covariance = np.linalg.inv(centered.T * weights @ centered + 0.3 * np.eye(15))
    assert model.coefficients == pytest.approx(covariance @ ((weights * y) @ centered))
    expected = np.sqrt(direction @ covariance @ direction)
    assert model.compute_posterior_std(direction) == pytest.approx(expected)


def measure_estimate_bytes(column_count):
    source, target = oracle.make_normal_samples(12, 8, d=column_count, shift=0.0)
    fit = bl.reweight(source, target, method=bl.StableWeights(10))
    tracemalloc.start()
    fit.estimate(source[:, 0])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes


def test_memory_of_estimate_is_linear_in_column_count():
    _, narrow, wide = map(measure_estimate_bytes, (30, 100, 400))  # The first call imports modules.
    assert wide < 5 * narrow
