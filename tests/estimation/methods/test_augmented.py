"""The default estimator: its defining equations, its invariances and each of its safeguards."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.linear_model import LinearRegression, LogisticRegression
from study_data import COVARIATES, make_study_data

import balancing as bl
from balancing.estimation.design.duplicates import find_originals
from balancing.estimation.nuisance import size_limits, stack
from balancing.estimation.nuisance.learners.ridge import Ridge
from balancing.utils import memory

TABLE = make_study_data()


def is_covered(estimate, expected):
    return estimate.interval[0] <= expected <= estimate.interval[1]


def make_nonlinear_study(row_count, noise_std=0.3):
    """Return a table whose effect is 2."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=list("abc"))
    confounder = np.cos(1.5 * table["a"]) + (table["b"] > 0.3)
    treat = rng.random(row_count) < expit(confounder - 0.7)
    y = confounder + table["c"] + 2 * treat + noise_std * rng.normal(size=row_count)
    return table.assign(treat=treat, y=y)


@pytest.fixture(scope="module")
def estimate():
    return bl.estimate_effect(TABLE, "treat", "y", COVARIATES)


def test_weights_are_one_certified_solution(estimate):
    (solution,) = estimate.fit.solutions.values()
    controls = TABLE["treat"] == 0
    assert solution.certified
    assert solution.weights == pytest.approx(estimate.fit.weights[controls].to_numpy())
    assert solution.mean(TABLE["y"][controls]) == pytest.approx(estimate.means[0])
    assert solution.delta == estimate.bias_bound


def test_weights_balance_the_prediction_exactly():
    class KnownModel(RegressorMixin, BaseEstimator):
        def fit(self, x, y):
            return self

        def predict(self, x):
            return np.sin(40 * x[:, 0] * x[:, 1])

    rng = np.random.default_rng(0)
    source, target = rng.normal(size=(100, 2)), rng.normal(0.5, size=(30, 2))
    y, model = KnownModel().predict(source), KnownModel()
    result = bl.estimate_mean(source, target, y, outcome_model=model)
    assert result.value == pytest.approx(model.predict(target).mean(), abs=1e-6)


@pytest.mark.parametrize("outcome", ["y", "y > 11"])
def test_order_units_and_labels_do_not_change_estimate(outcome):
    table = TABLE.assign(y=1.0 * TABLE.eval(outcome), site=(np.arange(300) % 70).astype(str))
    columns = [*COVARIATES, "site"]
    changed = table.sample(frac=1, random_state=0).assign(
        y=lambda x: 7 - 0.003 * x["y"],
        age=lambda x: 2027 - x["age"] / 12,
        site=lambda x: x["site"].str[::-1] + "!",
    )
    expected = bl.estimate_effect(table, "treat", "y", columns)
    actual = bl.estimate_effect(changed, "treat", "y", columns[::-1])
    assert actual.value / -0.003 == pytest.approx(expected.value, abs=1e-4 * expected.se)


def test_seed_does_not_change_estimate(estimate):
    assert bl.estimate_effect(TABLE, "treat", "y", COVARIATES, seed=1).value == estimate.value


def test_noise_column_barely_changes_estimate(estimate):
    table = TABLE.assign(noise=np.random.default_rng(5).normal(size=300))
    actual = bl.estimate_effect(table, "treat", "y", [*COVARIATES, "noise"])
    assert actual.value == pytest.approx(estimate.value, abs=0.2 * estimate.se)


def test_duplicated_rows_share_a_fold_and_a_cluster(estimate):
    training_rows = []

    class RecordingModel(LinearRegression):
        def fit(self, x, y):
            training_rows.append(y)
            return super().fit(x, y)

    table = pd.concat([TABLE, TABLE], ignore_index=True)
    result = bl.estimate_effect(table, "treat", "y", COVARIATES, outcome_model=RecordingModel())
    assert {count for y in training_rows for count in np.unique_counts(y).counts} == {2}
    assert result.value == pytest.approx(estimate.value, abs=0.15 * estimate.se)
    assert result.se == pytest.approx(estimate.se, rel=0.05)
    assert "duplicated rows" in result.fit.notes[0]


def test_chance_repetitions_are_not_duplicates():
    rng = np.random.default_rng(0)
    y = 1.0 * (rng.random(200) < 0.03)
    assert (find_originals(1.0 * rng.integers(3, size=(200, 2)), y) == np.arange(200)).all()
    # Many site-level columns make every repetition look improbable, but the outcomes differ.
    sites, y = rng.normal(size=(20, 10)).repeat(10, axis=0), np.arange(200) % 2.0
    assert (find_originals(sites, y) == np.arange(200)).all()


def test_randomized_trial_of_noise_stays_near_difference_in_means():
    rng = np.random.default_rng(0)
    x, y, t = rng.normal(size=(400, 40)), rng.normal(size=400), np.arange(400) % 2
    result = bl.estimate_effect(x, t, y)
    assert result.value == pytest.approx(y[1::2].mean() - y[::2].mean(), abs=0.3 * result.se)
    assert result.fit.ess[0] > 0.9 * 200


def test_outlying_covariate_value_does_not_bias_defaults():
    table = make_study_data(600)
    expected = bl.estimate_effect(table, "treat", "y", COVARIATES)
    for arm in (0, 1):
        changed = table.copy()
        changed.loc[(table["treat"] == arm).idxmax(), "age"] = 99_999
        fit = bl.balance(changed, "treat", COVARIATES)
        assert "Outliers in age were clipped" in " ".join(fit.notes)
        for result in (fit.estimate("y"), bl.estimate_effect(changed, "treat", "y", COVARIATES)):
            assert result.value == pytest.approx(expected.value, abs=expected.se)
            assert np.ptp(result.interval) < 3 * np.ptp(expected.interval)


@pytest.mark.parametrize("column_count", [1, 6])
def test_interval_widens_when_covariates_determine_treatment(column_count):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, column_count))
    score = x.sum(axis=1) / np.sqrt(column_count)
    # The outcome bends where the controls end, and the treatment has no effect.
    y = score + np.maximum(score, 0) + 0.2 * rng.normal(size=300)
    assert is_covered(bl.estimate_effect(x, score > 0, y), 0)


def test_sparse_categorical_confounder_is_mostly_removed():
    rng = np.random.default_rng(40)
    site = rng.integers(120, size=360)
    confounder = rng.normal(size=120)[site]
    t = rng.random(360) < expit(confounder)
    table = pd.DataFrame({"site": site, "t": t, "y": 2 * confounder + rng.normal(size=360)})
    result = bl.estimate_effect(table, "t", "y", "C(site)")
    assert abs(result.value) < 0.5
    assert is_covered(result, 0)


def test_small_arm_borrows_prediction_of_large_arm():
    rng = np.random.default_rng(0)
    x, t = rng.normal(size=(430, 20)), np.arange(430) < 30
    y = x.sum(axis=1) + t + rng.normal(size=430)
    result = bl.estimate_effect(x, t, y, estimand="ATE", population="rows")
    # With the regression known, the standard error would be √(1/30 + 1/400) = 0.19.
    assert result.se < 0.27
    assert is_covered(result, 1)


def test_subsampled_training_removes_nonlinear_confounding(monkeypatch):
    monkeypatch.setattr(size_limits, "_TRAINING_ROW_FACTOR", 30)
    table = make_nonlinear_study(3000)
    options = {"cluster": np.arange(3000) // 4, "sample_weight": 1 + np.arange(3000) % 7 / 7}
    result = bl.estimate_effect(table, "treat", "y", list("abc"), "ATE", **options)
    assert result.value == pytest.approx(2, abs=3 * result.se)
    # Two equal arms without confounding would give 2·0.3/√3000 = 0.011.
    assert 0.011 < result.se < 0.016


def test_small_source_estimates_mean_of_large_target():
    rng = np.random.default_rng(0)
    source, target = rng.normal(size=(60, 2)), rng.normal(0.5, 0.5, size=(30_000, 2))
    result = bl.estimate_mean(source, target, source @ [3, -1])
    assert result.value == pytest.approx((target @ [3, -1]).mean(), abs=1e-3)


def test_entropy_balancing_interval_includes_its_bias():
    fit = bl.balance(make_nonlinear_study(2000), "treat", list("abc"), method=bl.EntropyBalancing())
    result = fit.estimate("y")
    assert result.value - 2 > 3 * result.se
    assert is_covered(result, 2)


def test_memory_check_names_covariates(monkeypatch):
    monkeypatch.setattr(memory, "_UNCHECKED_BYTES", 0)
    monkeypatch.setattr(memory, "get_available_bytes", lambda: 1e5)
    with pytest.raises(bl.InputError, match=r"GB of memory.*covariates="):
        bl.estimate_effect(TABLE, "treat", "y", COVARIATES)


def test_source_features_are_stored_once(monkeypatch):
    monkeypatch.setattr(stack, "LEARNERS", [Ridge.fit])
    monkeypatch.setattr(size_limits, "_TRAINING_ROW_FACTOR", 10)
    monkeypatch.setattr("balancing.data.matrix.protocol._BLOCK_ENTRIES", 2**15)
    monkeypatch.setattr("balancing.data.matrix.passes._ALWAYS_STORED_BYTES", 0)
    x = np.random.default_rng(0).normal(size=(20_000, 3))
    bl.estimate_mean(x[:50], x[50:100], x[:50, 0])  # imports the modules
    tracemalloc.start()
    try:
        bl.estimate_mean(x[:, :2], x[:100, :2], x.sum(axis=1))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # The kernel block has 100 features, and the other blocks 15.
    assert peak_bytes < 1.8 * 8 * 115 * len(x)


def test_chance_repetitions_leave_clusters_alone():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers(10, size=(400, 4)), columns=["site", "job", "age", "c"])
    table = table.assign(t=np.arange(400) % 2, y=1 * (rng.random(400) < 0.2))
    result = bl.estimate_effect(table, "t", "y", "C(site) + C(job) + age", cluster="c")
    assert result.fit.overlap()["clusters"].tolist() == [10]
    assert not result.fit.notes


def test_interval_widens_when_arms_share_no_combination_of_covariates():
    rng = np.random.default_rng(0)
    x, (t, a) = rng.normal(size=(300, 3)), rng.integers(2, size=(2, 300))
    # The two binary covariates differ exactly in the treated, and that alone raises the outcome.
    y = x.sum(axis=1) + 3 * t + rng.normal(size=300)
    assert is_covered(bl.estimate_effect(np.c_[x, a, a ^ t], t, y), 0)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_arm_with_constant_outcome_keeps_uniform_weights(unit):
    table = TABLE.assign(
        y=unit * TABLE["treat"] * TABLE["y"], age=TABLE["age"] + 40 * TABLE["treat"]
    )
    result = bl.estimate_effect(table, "treat", "y", COVARIATES)
    assert result.fit.weights.to_numpy() == pytest.approx(1)
    assert result.bias_bound == 0


def test_classifier_handles_fold_without_events():
    y = 1 * (np.arange(100) == 0)
    x = np.random.default_rng(0).normal(size=(100, 2))
    result = bl.estimate_mean(x, x + 0.1, y, outcome_model=LogisticRegression())
    assert result.value == pytest.approx(0.01, abs=0.01)


def test_row_order_does_not_decide_between_equal_arms():
    table = TABLE[:160].assign(treat=np.arange(160) % 2, y=lambda x: 1 * (np.arange(160) % 8 < 2))
    forward, backward = (
        bl.estimate_effect(rows, "treat", "y", COVARIATES, "ATE") for rows in (table, table[::-1])
    )
    assert forward.value == pytest.approx(backward.value, abs=1e-6)


def test_bias_model_gives_same_interval_without_storing_features(monkeypatch):
    fit = bl.balance(TABLE, "treat", COVARIATES, method=bl.EntropyBalancing())
    expected = fit.estimate("y").interval
    monkeypatch.setattr("balancing.data.matrix.passes.fits_in_memory", lambda _: False)
    assert fit.estimate("y").interval == pytest.approx(expected)
