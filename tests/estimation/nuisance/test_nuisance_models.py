"""The nuisance models give the right values, and neither warn nor touch the warning filters."""

import sys
import warnings

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from study_data import COVARIATES, make_study_data

import balancing as bl
from balancing.estimation.nuisance.logistic import LogisticModel
from balancing.estimation.nuisance.regression import RidgeRegression

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def package_filter_calls(monkeypatch):
    """The package's modules that have called `warnings.catch_warnings`."""
    callers, catch_warnings = [], warnings.catch_warnings

    def record_caller(*arguments, **options):
        if (module := sys._getframemodulename(1)).startswith("balancing"):
            callers.append(module)
        return catch_warnings(*arguments, **options)

    monkeypatch.setattr(warnings, "catch_warnings", record_caller)
    return callers


@pytest.mark.parametrize("cluster_size", [1, 5])
def test_ridge_residuals_are_adjusted_for_cluster_leverage(cluster_size):
    y, clusters = np.repeat([1.0, 2.0, 6.0], cluster_size), np.repeat(np.arange(3), cluster_size)
    regression = RidgeRegression.fit(np.zeros((len(y), 1)), y, np.ones(len(y)), 0.0, clusters)
    assert regression.residuals == pytest.approx((y - 3) / np.sqrt(1 - 1 / 3))


def test_logistic_regression_matches_scikit_learn():
    rng = np.random.default_rng(0)
    x, weights = rng.standard_t(3, size=(400, 4)), rng.lognormal(size=400)
    labels = (x @ [3, -2, 0, 1] + rng.logistic(size=400) > 2).astype(int)
    model = LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-13)
    expected = model.fit(x, labels, weights).predict_proba(x)[:, 1]
    collinear = np.c_[x, 2 * x[:, 0]]
    assert LogisticModel.fit(collinear, labels, weights).predict(collinear) == pytest.approx(
        expected, abs=1e-10
    )


@pytest.mark.parametrize("column_count", [1, 5, 60])
def test_logistic_regression_reaches_labels_under_separation(column_count):
    x = np.random.default_rng(0).normal(size=(50, column_count))
    labels = (x[:, 0] > 0).astype(int)
    assert LogisticModel.fit(x, labels, np.ones(50)).predict(x) == pytest.approx(labels, abs=1e-9)


@pytest.mark.parametrize(
    "method",
    [bl.Minimax(bl.Linear()), bl.DensityRatio(), bl.DensityRatio(LogisticRegression())],
    ids=repr,
)
def test_methods_leave_warning_filters_alone(method, package_filter_calls):
    bl.balance(make_study_data(), "treat", COVARIATES, method=method, sample_weight="y")
    assert not package_filter_calls
