"""Equivalent tables give equal weights, and invalid ones an error that names the cause."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression
from study_data import COVARIATES, make_study_data

import balancing as bl

TABLE = make_study_data()
METHODS = [None, bl.EntropyBalancing(), bl.StableWeights(0.05), bl.DensityRatio()]
parametrize_methods = pytest.mark.parametrize("method", METHODS, ids=lambda m: type(m).__name__)


def compute_weights(table=TABLE, covariates=COVARIATES, method=METHODS[1], **arguments):
    return bl.balance(table, "treat", covariates, method=method, **arguments).weights


@parametrize_methods
@pytest.mark.parametrize("estimand", ["ATT", "ATC", "ATE"])
def test_weights_average_one_and_keep_the_index(method, estimand):
    table = TABLE.set_axis(np.arange(300) // 2 * 7)
    actual = compute_weights(table, method=method, estimand=estimand)
    assert actual.index.equals(table.index)
    assert actual.min() >= 0
    assert actual.groupby(table["treat"].to_numpy()).mean().tolist() == pytest.approx([1, 1])


@pytest.mark.parametrize("method", [*METHODS, bl.DensityRatio(LogisticRegression())])
def test_weights_are_invariant_to_row_order_and_level_labels(method):
    expected = compute_weights(method=method)
    renamed = TABLE.replace({"north": "z", "west": "a"}).sample(frac=1, random_state=0)
    assert compute_weights(renamed, method=method).sort_index().values == pytest.approx(
        expected, abs=1e-5
    )
    assert compute_weights(method=method).equals(expected)


def test_equivalent_tables_give_equal_weights():
    expected = compute_weights().to_numpy()
    days = pd.Timestamp("2000-01-01") + pd.to_timedelta(TABLE["age"], "D")
    codes = TABLE["region"].map({"north": 1, "south": 5, "west": 2})
    for actual in (
        compute_weights(pl.DataFrame(TABLE.to_dict("list"))),
        compute_weights(covariates="age + income + region"),
        compute_weights(covariates="poly(age, 1) + scale(income) + region"),
        compute_weights(covariates=iter(COVARIATES)),
        compute_weights(TABLE.assign(region=codes), ["age", "income", "C(region)", "region"]),
        compute_weights(TABLE.astype({"age": "int8", "region": "category"})),
        compute_weights(TABLE.astype({"age": "Int64", "income": object, "region": "string"})),
        compute_weights(TABLE.assign(age=days)),
        compute_weights(TABLE.assign(age=days.dt.date)),
        compute_weights(TABLE.assign(region=codes), "age + income + C(region)"),
        compute_weights(TABLE.assign(region=codes), ["age", "income", "C(region)"]),
        compute_weights(TABLE.assign(region=codes.astype("category"))),
        compute_weights(TABLE.assign(k=3, twice=2 * TABLE["age"]), [*COVARIATES, "k", "twice"]),
        compute_weights(TABLE.assign(treat=TABLE["treat"] == 1)),
        compute_weights(TABLE.assign(treat=TABLE["treat"].map({0: "no", 1: "yes"})), treated="yes"),
    ):
        assert actual.to_numpy() == pytest.approx(expected, abs=1e-7)


def test_small_integers_are_squared_as_floats():
    narrow = compute_weights(TABLE.astype({"age": "int8"}), "age + I(age**2)")
    assert narrow.to_numpy() == pytest.approx(compute_weights(covariates="age + I(age**2)"))


def test_column_names_in_a_list_are_not_evaluated():
    table = TABLE.rename(columns={"age": "age + 1/0"})
    assert compute_weights(table, ["age + 1/0"]).equals(compute_weights(covariates=["age"]))


def test_categorical_covariate_gives_poststratification():
    counts = pd.crosstab(TABLE["region"], TABLE["treat"], normalize="columns")
    expected = TABLE["region"].map(counts[1] / counts[0]).where(TABLE["treat"] == 0, 1)
    for method in (None, bl.EntropyBalancing(), bl.DensityRatio()):
        assert compute_weights(covariates=["region"], method=method).values == pytest.approx(
            expected
        )


def test_columns_and_levels_match_by_name():
    source, target = (TABLE[TABLE["treat"] == arm] for arm in (0, 1))
    reordered = target[["region", "income", "age"]].astype(
        {"region": pd.CategoricalDtype(["west", "unused", "south", "north"])}
    )
    fit = bl.reweight(source, reordered, COVARIATES, bl.EntropyBalancing())
    assert fit.weights.to_numpy() == pytest.approx(compute_weights()[source.index])


def test_arrays_need_no_covariate_names():
    source, target = (TABLE.loc[TABLE["treat"] == arm, "age"].to_numpy() for arm in (0, 1))
    fit = bl.reweight(source, target, method=bl.EntropyBalancing())
    assert np.average(source, weights=fit.weights) == pytest.approx(target.mean())


def test_missing_values_raise_or_are_balanced():
    table = TABLE.copy()
    table.loc[::10, "age"], table.loc[::20, "region"] = np.nan, None
    with pytest.raises(bl.InputError, match=r"30 in 'age', 15 in 'region'.*indicator"):
        compute_weights(table)
    for covariates in (COVARIATES, "age + income + region"):
        actual, treated = (
            compute_weights(table, covariates, missing="indicator"),
            table["treat"] == 1,
        )
        for column in (table["age"].isna(), table["region"].isna(), table["age"].fillna(0)):
            mean = np.average(column[~treated], weights=actual[~treated])
            assert mean == pytest.approx(column[treated].mean())


@parametrize_methods
def test_final_weights_include_sampling_weights(method):
    sampling_weights = np.arange(300) % 3
    fit = bl.balance(TABLE, "treat", COVARIATES, method=method, sample_weight=sampling_weights)
    subset_fit = bl.balance(
        TABLE.assign(s=sampling_weights).query("s > 0"),
        "treat",
        COVARIATES,
        method=method,
        sample_weight="s",
    )
    assert (fit.weights[sampling_weights == 0] == 0).all()
    assert fit.ratio[sampling_weights > 0].to_numpy() == pytest.approx(subset_fit.ratio)
    assert fit.estimate("y").interval == pytest.approx(subset_fit.estimate("y").interval)
    controls = (TABLE["treat"] == 0).to_numpy()
    product = (fit.ratio * sampling_weights)[controls]
    assert fit.weights[controls].to_numpy() == pytest.approx(product / product.mean())


@pytest.mark.parametrize("method", [bl.EntropyBalancing(), bl.DensityRatio()], ids=repr)
def test_repeated_rows_equal_sampling_weights(method):
    counts = 1 + np.arange(300) % 3
    weighted = bl.balance(TABLE, "treat", COVARIATES, "ATE", method, sample_weight=counts)
    repeated = bl.balance(TABLE.loc[TABLE.index.repeat(counts)], "treat", COVARIATES, "ATE", method)
    assert repeated.ratio.to_numpy() == pytest.approx(weighted.ratio.repeat(counts))


@pytest.mark.parametrize(
    ("changes", "arguments", "cause"),
    [
        ({}, {"covariates": None}, "covariates is required"),
        ({}, {"covariates": ["agee"]}, "Did you mean 'age'"),
        ({}, {"covariates": "age + nosuch"}, "no column 'nosuch'"),
        ({}, {"covariates": "y ~ age"}, "right-hand side"),
        ({}, {"covariates": "age +* ("}, "cannot be read"),
        ({}, {"covariates": "np.log(age - 45)"}, "missing or infinite"),
        ({}, {"covariates": ["age", "treat"]}, "treatment 'treat' is among the covariates"),
        ({"region": [f"id{i}" for i in range(300)]}, {}, "like an id"),
        ({"age": ["n/a", *range(299)]}, {}, "mixes numbers with 'n/a'"),
        ({"age": [np.inf, *range(299)]}, {"missing": "indicator"}, "'age' has 1 infinite"),
        ({"treat": TABLE["treat"] + 1}, {}, "treated="),
        ({"treat": 1}, {}, "has 1: 1"),
        ({"treat": TABLE["income"]}, {}, "a few groups"),
        ({"treat": TABLE["treat"].where(TABLE.index > 1)}, {}, "2 missing"),
        ({}, {"treated": "yes"}, "not among"),
        ({}, {"estimand": "LATE"}, "estimand"),
        ({}, {"missing": "drop"}, "missing must be"),
        ({}, {"method": "entropy"}, "method must be"),
        ({}, {"method": bl.Minimax(bl.SupNorm())}, "bins="),
        ({}, {"sample_weight": TABLE["age"] - 40}, "negative"),
        ({}, {"sample_weight": np.full(300, np.nan)}, "missing"),
        ({}, {"sample_weight": [1, 2]}, "each of the 300"),
        ({}, {"sample_weight": TABLE["age"].set_axis(range(5, 305))}, "another index"),
        ({"g": (TABLE["treat"] == 1) & (TABLE["age"] > 60)}, {"by": "g"}, "group 0 at level True"),
    ],
)
def test_invalid_input_error_names_the_cause(changes, arguments, cause):
    with pytest.raises(bl.InputError, match=cause):
        compute_weights(TABLE.assign(**changes), **arguments)


def test_invalid_outcome_error_names_the_cause():
    fit = bl.balance(TABLE.assign(text="yes", empty=np.nan), "treat", COVARIATES, method=METHODS[1])
    for outcome, cause in [
        ("age", "among the covariates"),
        ("text", "== 'yes'"),
        ("empty", "missing"),
    ]:
        with pytest.raises(bl.InputError, match=cause):
            fit.estimate(outcome)
    with pytest.raises(bl.InputError, match="among the covariates"):
        bl.estimate_effect(TABLE, "treat", "y", "age + I(y**2)")


def test_reweight_matches_means_and_shares():
    target = {"age": 47.5, "region": {"west": 0.5, "north": 0.5, "south": 0}, "rich": 0.4}
    table = TABLE.assign(rich=TABLE["income"] > 5e4)
    for method in (None, bl.EntropyBalancing()):
        w = bl.reweight(table, target, method=method).weights
        assert (w * table["age"]).mean() == pytest.approx(47.5)
        assert (w * table["rich"]).mean() == pytest.approx(0.4)
        assert w.groupby(table["region"]).sum().tolist() == pytest.approx([150, 0, 150], abs=1e-6)


@pytest.mark.parametrize(
    ("target", "method", "cause"),
    [
        ({"age": 47.5 * 6000}, None, "total"),
        ({"region": {"north": 10, "south": 20, "west": 5}}, None, "totals"),
        ({"region": {"north": 0.5, "south": 0.5}}, None, r"omit region\[west\]"),
        ({"region": 0.3}, None, "dict of their shares"),
        ({"age": 45}, bl.DensityRatio(), "target's rows"),
        ({"age": 45}, bl.Minimax(bl.RKHS()), "target's rows"),
    ],
)
def test_invalid_margins_error_names_the_cause(target, method, cause):
    with pytest.raises(bl.InputError, match=cause):
        bl.reweight(TABLE, target, method=method)


@pytest.mark.parametrize(
    "dose",
    [np.arange(600) % 25, np.arange(600) % 12 / 2, np.random.default_rng(0).poisson(6, 600)],
    ids=["many integers", "fractions", "thin tails"],
)
def test_continuous_treatment_is_rejected(dose):
    with pytest.raises(bl.InputError, match="continuous treatment"):
        bl.balance(make_study_data(600), dose, [], "ATE")


@pytest.mark.parametrize("arms", [np.arange(600) % 12, (np.arange(600) % 25).astype(str)])
def test_many_arms_are_accepted_as_codes_or_text(arms):
    fit = bl.balance(make_study_data(600), arms, [], "ATE", bl.EntropyBalancing())
    assert len(fit.ess) == len(set(arms))
