"""Calibration and separation in `DensityRatio`."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB

import balancing as bl

RNG = np.random.default_rng(0)
X = RNG.normal(size=(1500, 3))
TREATMENT = 1 * (RNG.random(1500) < expit(0.7 * X[:, 0] + 0.5 * X[:, 1] - 1.2))
SOURCE, TARGET = X[TREATMENT == 0], X[TREATMENT == 1]


def compute_max_smd(estimand, method):
    return bl.balance(X, TREATMENT, None, estimand, method).table()["smd_after"].abs().max()


def fit_reference_odds(source, target, **options):
    """Return the source's normalized odds from scikit-learn, on columns scaled by the pooled SD."""
    rows = np.r_[source, target] / np.sqrt((source.var(0) + target.var(0)) / 2)
    labels = np.arange(len(rows)) >= len(source)
    model = LogisticRegression(solver="newton-cholesky", tol=1e-12, **options).fit(rows, labels)
    odds = np.exp(model.decision_function(rows[~labels]))
    return odds / odds.mean()


@pytest.mark.parametrize(
    ("estimand", "classifier"),
    [("ATE", GaussianNB(priors=[0.1, 0.9])), ("ATT", GaussianNB(var_smoothing=3))],
)
def test_biased_probabilities_are_calibrated(estimand, classifier):
    assert compute_max_smd(estimand, bl.DensityRatio(classifier, calibration=None)) > 0.2
    assert compute_max_smd(estimand, bl.DensityRatio(classifier)) < 0.1


def test_class_weights_do_not_scale_the_ratio():
    method = bl.DensityRatio(LogisticRegression(class_weight="balanced"), constant="sizes")
    assert bl.reweight(SOURCE, TARGET, method=method).ratio.mean() == pytest.approx(1, abs=0.05)


def test_noisy_probabilities_are_not_flattened():
    forest = RandomForestClassifier(15)
    automatic, platt = (bl.DensityRatio(forest, name, 0.02) for name in ("auto", "platt"))
    assert compute_max_smd("ATT", automatic) < compute_max_smd("ATT", platt) / 2


def test_one_separated_row_leads_to_a_ridge_fit():
    source, target = np.c_[SOURCE, np.zeros(len(SOURCE))], np.c_[TARGET, np.eye(len(TARGET), 1)]
    fit = bl.reweight(source, target, method=bl.DensityRatio())
    expected = fit_reference_odds(source, target, alpha=1)
    assert fit.ratio.to_numpy() == pytest.approx(expected, rel=1e-6)
    assert "lacks in x3" in fit.notes[0]


def test_outlying_target_row_keeps_the_unpenalized_fit():
    target = np.r_[TARGET, [[50, 0, 0]]]
    fit = bl.reweight(SOURCE, target, method=bl.DensityRatio())
    assert fit.ratio.to_numpy() == pytest.approx(fit_reference_odds(SOURCE, target, alpha=0))


def test_chance_separation_in_many_columns_is_not_an_error():
    source, target = np.random.default_rng(0).normal(size=(2, 50, 64))
    assert "ridge" in bl.reweight(source, target, method=bl.DensityRatio()).notes[0]


@pytest.mark.parametrize("level_count", [1, 30], ids=["one level", "many rare levels"])
def test_overlap_error_names_levels_that_only_the_target_has(level_count):
    sites = np.zeros(len(X), int)
    row_count = max(10, level_count)  # of about 400, so 2.5% or 7.5%
    sites[np.flatnonzero(TREATMENT)[:row_count]] = 1 + np.arange(row_count) % level_count
    table = pd.DataFrame({"x": X[:, 0], "site": sites})
    with pytest.raises(bl.OverlapError, match=r"lacks in site\["):
        bl.balance(table, TREATMENT, ["x", "C(site)"], method=bl.DensityRatio())


def test_overlap_error_names_covariates_that_separate_jointly():
    with pytest.raises(bl.OverlapError, match=r"differ most in x[02], x[02]\."):
        bl.balance(X, X[:, 0] > X[:, 2], method=bl.DensityRatio())
