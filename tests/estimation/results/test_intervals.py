"""Standard errors and intervals: their corrections, their range and their coverage."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy.stats import t as student_t
from scipy.stats import ttest_ind
from study_data import COVARIATES, make_study_data

import balancing as bl
from balancing.estimation import influence
from balancing.estimation.nuisance.regression import (
    RidgeRegression,
    compute_least_squares_residuals,
)
from balancing.estimation.results.interval import Corrections

TABLE = make_study_data()
ENTROPY = bl.EntropyBalancing()
GREG = bl.Minimax(bl.Linear(), bl.ChiSquared(), delta=0)
CELLS = pd.DataFrame({"region": ["north", "south", "west"], "count": [5000, 3000, 2000]})


def make_mean(y, **fields):
    """Return the statistic of an unweighted mean, on units that no other statistic shares."""
    n, first_unit = len(y), fields.pop("first_unit", 0)
    values = (y - y.mean()) / np.sqrt(n * (n - 1))
    variances = np.full(n, values @ values / n), np.full(n, n**-2.0)
    units = first_unit + np.arange(n)
    return influence.LinearizedStatistic(y.mean(), units, values, *variances, 1 / n, **fields)


def compute_interval(treated, control=None):
    corrections = Corrections.from_outcome(treated, fixed_weights=False)
    statistic = corrections.correct_mean(make_mean(treated))
    if control is not None:
        statistic = influence.compute_difference(statistic, make_mean(control, first_unit=10**6))
    return corrections.make_interval(statistic, 0.95).compute_endpoints(0.0)


def compute_coverage(draw_samples, expected):
    rng = np.random.default_rng(0)
    lower, upper = np.transpose([compute_interval(*draw_samples(rng)) for _ in range(1000)])
    return np.mean((lower <= expected) & (expected <= upper))


def draw_costs(rng, row_count):
    return (rng.random(row_count) < 0.4) * rng.lognormal(0, 1.5, row_count)


MEAN_COST = 0.4 * np.exp(1.5**2 / 2)


@pytest.mark.parametrize(
    ("draw_samples", "expected"),
    [
        (lambda rng: [draw_costs(rng, 150)], MEAN_COST),
        (lambda rng: [2 * draw_costs(rng, 75), draw_costs(rng, 75)], MEAN_COST),
        (lambda rng: [rng.normal(size=40), rng.normal(size=2)], 0),
        (lambda rng: [1.0 * (rng.random(300) < 0.01)], 0.01),
    ],
    ids=["mean cost", "difference in costs", "two controls", "rare event"],
)
def test_interval_covers_in_small_or_skewed_samples(draw_samples, expected):
    assert compute_coverage(draw_samples, expected) >= 0.93


def test_interval_does_not_overcover_for_normal_outcomes():
    assert compute_coverage(lambda rng: rng.normal(size=(2, 25)), 0) == pytest.approx(
        0.95, abs=0.02
    )


@pytest.mark.parametrize("distribution", ["normal", "exponential", "uniform"])
def test_corrections_vanish_on_large_samples(distribution):
    y = getattr(np.random.default_rng(0), distribution)(size=3000)
    expected = 2 * student_t.ppf(0.975, 2999) * y.std(ddof=1) / np.sqrt(3000)
    assert np.ptp(compute_interval(y)) == pytest.approx(expected, rel=0.01)


def test_unequal_cluster_sizes_lower_degrees_of_freedom():
    clusters = np.repeat(np.arange(21), [20] + [4] * 20)
    fit = bl.reweight(pd.DataFrame({"k": np.ones(100)}), {"k": 1}, cluster=clusters)
    estimate = fit.estimate(clusters % 2)
    # Satterthwaite's formula, for variances proportional to the cluster sizes and to their squares.
    independent_df, correlated_df = 100**2 / 720 - 1, 720**2 / (20**4 + 20 * 4**4) - 1
    expected = student_t.ppf(0.975, 3 / (1 / independent_df + 2 / correlated_df))
    assert (estimate.interval[1] - estimate.value) / estimate.se == pytest.approx(expected)


def test_heavy_tail_in_one_arm_lengthens_both_sides_of_a_contrast():
    treated, control = np.linspace(0, 1, 50), np.r_[np.linspace(0, 1, 49), 20]
    lower, upper = compute_interval(treated, control)
    value = treated.mean() - control.mean()
    welch_upper = ttest_ind(treated, control, equal_var=False).confidence_interval().high
    assert value - lower > upper - value > 1.5 * (welch_upper - value)


@pytest.mark.parametrize("null", [-20, 40])
def test_asymmetric_interval_reaches_null_at_flip_radius(null):
    source = TABLE.assign(y=draw_costs(np.random.default_rng(1), 300))
    estimate = bl.estimate_mean(source, {"age": 50}, "y", method=bl.StableWeights(0.2))
    lower, upper = estimate.interval
    assert upper - estimate.value > 1.2 * (estimate.value - lower)
    result = estimate.sensitivity(null=null)
    table = estimate.sensitivity([result.radius, result.flip_radius]).table[["lower", "upper"]]
    assert table.iloc[0].tolist() == pytest.approx([lower, upper])
    assert table.iloc[1, int(null > 0)] == pytest.approx(null)


def test_fixed_weights_keep_the_symmetric_sandwich_interval():
    y = draw_costs(np.random.default_rng(1), 300)
    fit = bl.reweight(TABLE.assign(k=1), {"k": 1})
    expected = student_t.interval(0.95, 299, y.mean(), y.std() / np.sqrt(300))
    assert fit.estimate(y, fixed_weights=True).interval == pytest.approx(expected)
    is_event = np.arange(300) < 12
    assert fit.estimate(is_event, fixed_weights=True).se == pytest.approx(is_event.std() / 300**0.5)


def test_biases_add_across_levels_and_arms():
    a, b = (make_mean(np.arange(5.0), bias=bias, unit_bias=2 * bias) for bias in (3.0, 4.0))
    pooled = influence.combine_statistics(2.0, [(0.5, a), (0.5, b)])
    difference = influence.compute_difference(a, b)
    assert (pooled.bias, pooled.unit_bias, difference.bias) == (3.5, 7, 7)


@pytest.mark.parametrize(("no", "yes"), [(0, 1), (2, 1), (0, 100)])
def test_two_valued_mean_stays_in_range_under_negative_weights(no, yes):
    source = pd.DataFrame({"x": np.arange(20.0), "y": [yes] * 3 + [no] * 17})
    estimate = bl.estimate_mean(source, {"x": 18}, "y", method=GREG)
    assert (np.average(source["y"], weights=estimate.fit.weights) - no) / (yes - no) < 0
    assert estimate.value == no
    assert min(no, yes) <= estimate.interval[0] < estimate.interval[1] <= max(no, yes)
    assert estimate.sensitivity(null=-1).flip_radius == np.inf


def test_risk_difference_stays_in_range_in_every_table():
    table = pd.DataFrame({"t": [0, 1] * 6, "g": np.repeat([0, 1], 6), "x": np.arange(12.0)})
    fit = bl.balance(table, "t", ["x"], method=bl.StableWeights(2.0), by="g")
    estimate = fit.estimate(table["t"].to_numpy())
    for result in (estimate.groups, estimate.contrasts, estimate.sensitivity([0, 100]).table):
        assert result["upper"].max() == 1
        assert -1 <= result["lower"].min() < 1


@pytest.mark.parametrize(("no", "yes"), [(2, 1), (-1, 1), (0, 100)])
def test_rare_event_correction_is_equivariant_to_coding(no, yes):
    fit, y = bl.reweight(TABLE, {"age": 47}), np.arange(300) < 2
    expected = sorted(no + (yes - no) * np.array(fit.estimate(y).interval))
    assert fit.estimate(np.where(y, yes, no)).interval == pytest.approx(expected)


def test_rare_event_correction_does_not_grow_with_level_count():
    table = pd.DataFrame({"g": np.arange(300) % 10, "y": 0})
    estimate = bl.reweight(table, table, [], by="g").estimate("y", fixed_weights=True)
    assert estimate.interval == pytest.approx((0, 3 / 300), rel=0.1)  # the rule of three


@pytest.mark.parametrize("outlier", [300, 1e4, 1e7])
def test_interval_covers_when_one_outlier_supplies_the_mean(outlier):
    rng = np.random.default_rng(0)
    x = rng.normal(size=1000)
    source = pd.DataFrame({"x": np.r_[outlier, x[1:]], "y": x + rng.normal(size=1000)})
    estimate = bl.estimate_mean(source, {"x": 0.8}, "y", method=ENTROPY)
    assert estimate.value < 0.3
    assert estimate.interval[0] < 0.8 < estimate.interval[1]


@pytest.mark.parametrize("outlier", [1e3, 1e12])
def test_residual_of_an_outlier_is_its_leave_one_out_error(outlier):
    x, y = np.random.default_rng(0).normal(size=(2, 50))
    x[0] = outlier
    expected = y[0] - np.polyval(np.polyfit(x[1:], y[1:], 1), outlier)
    model = RidgeRegression.fit(x[:, None], y, np.ones(50), 0.0, None)
    residuals = compute_least_squares_residuals(model)
    assert residuals[0] == pytest.approx(expected, rel=1e-3)


def test_bias_includes_imbalance_against_target_means():
    source = TABLE.assign(y=0.5 * TABLE["age"])
    estimate = bl.estimate_mean(source, {"age": 52}, "y", method=bl.StableWeights(0.3))
    assert estimate.bias_bound == pytest.approx(26 - estimate.value, rel=0.01)
    assert estimate.sensitivity().radius == pytest.approx(1, rel=0.01)
    assert bl.estimate_mean(source, {"age": 52}, "y", method=ENTROPY).bias_bound == 0


@pytest.mark.parametrize("target", [CELLS, CELLS.assign(count=[0.5, 0.3, 0.2], y=[7, 8, 9])])
def test_cell_counts_equal_known_margins(target):
    expected = bl.reweight(
        TABLE, {"region": {"north": 0.5, "south": 0.3, "west": 0.2}}, None, ENTROPY
    )
    fit = bl.reweight(TABLE, target, ["region"], ENTROPY, target_weights="count")
    assert fit.estimate("y").se == pytest.approx(expected.estimate("y").se)
    assert "cell counts" in fit.estimate("y").population


def test_cell_counts_may_cross_more_columns_than_are_balanced():
    target = CELLS.merge(pd.DataFrame({"treat": [0, 1]}), how="cross")
    fit = bl.reweight(TABLE, target, ["region"], ENTROPY, target_weights="count")
    assert fit.estimate("y").se == fit.estimate("y", population="rows").se


@pytest.mark.parametrize("covariate", ["age", "income", "region"])
@pytest.mark.parametrize("target", [TABLE, make_study_data(40, 1)], ids=["superset", "separate"])
def test_weighted_target_sample_keeps_its_sampling_error(covariate, target):
    weights = 1 + np.arange(len(target)) % 5
    fit = bl.reweight(TABLE[:200], target, [covariate], ENTROPY, target_weights=weights)
    assert "drawn from" in fit.estimate("y").population


@pytest.mark.parametrize("target", [CELLS.assign(age=45), TABLE.drop(columns="y").assign(count=1)])
def test_clusters_that_covariates_determine_are_rejected(target):
    source = TABLE.assign(stratum=TABLE["region"])
    covariates = ["region", "age"]
    fit = bl.reweight(
        source, target, covariates, ENTROPY, target_weights="count", cluster="stratum"
    )
    with pytest.raises(bl.InputError, match="determine all 3 clusters"):
        fit.estimate("y")


def test_clusters_may_be_covariates_if_a_sampled_target_shares_them():
    estimate = bl.balance(TABLE, "treat", COVARIATES, method=ENTROPY, cluster="region").estimate(
        "y"
    )
    assert estimate.interval[0] < 2 < estimate.interval[1]


def test_memory_does_not_grow_with_level_count():
    row_count = 20_000
    table = pd.DataFrame({"t": np.arange(row_count) % 2, "g": np.arange(row_count) // 200})
    fit, y = bl.balance(table, "t", [], method=ENTROPY, by="g"), np.sin(np.arange(row_count))
    fit.estimate(y, fixed_weights=True)  # imports modules
    tracemalloc.start()
    try:
        fit.estimate(y, fixed_weights=True)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 50 * y.nbytes  # one dense array for each subgroup would be 200


def test_weighted_target_with_clusters_is_a_sample():
    target = TABLE[:40].assign(id=range(40), count=2)
    source = pd.concat(3 * [target[:30]]).assign(y=np.arange(90))
    fit = bl.reweight(source, target, ["income"], cluster="id", target_weights="count")
    assert "drawn from" in fit.estimate("y").population


@pytest.mark.parametrize(
    "options", [{"covariates": ["region"]}, {"covariates": [], "by": "region"}]
)
def test_tabulated_sample_has_standard_error_of_its_rows(options):
    cells = CELLS.assign(count=[30, 18, 12])
    rows = cells.loc[cells.index.repeat(cells["count"])]
    source = TABLE.assign(y=TABLE["y"] + 10 * (TABLE["region"] == "west"))
    expected = bl.reweight(source, rows, method=ENTROPY, **options).estimate("y")
    actual = bl.reweight(source, cells, method=ENTROPY, target_weights="count", **options)
    assert actual.estimate("y").se == pytest.approx(expected.se)
