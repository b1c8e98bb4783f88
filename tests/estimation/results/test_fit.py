"""A fit's weights, pickles, printed summary and predictions on new rows."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import LinearSVC
from study_data import COVARIATES, make_study_data

import balancing as bl

TABLE, ENTROPY = make_study_data(), bl.EntropyBalancing()
CONTROLS, TREATED = (TABLE[TABLE["treat"] == arm] for arm in (0, 1))


def copy_by_pickle(value):
    return pickle.loads(pickle.dumps(value))


def test_weights_can_be_rescaled_but_not_replaced():
    fit = bl.balance(TABLE, "treat", COVARIATES, method=ENTROPY)
    weights, value = fit.weights, fit.estimate("y").value
    with pytest.raises(AttributeError, match="bounds="):
        fit.weights = weights.clip(upper=1.5)
    with pytest.raises(AttributeError):
        fit.ratio = weights
    fit.weights *= 1000
    assert fit.weights.to_numpy() == pytest.approx(1000 * weights)
    assert fit.estimate("y").value == value


@pytest.mark.parametrize("name", ["weights", "ratio"])
def test_in_place_edits_do_not_change_the_fit(name):
    fit = bl.balance(TABLE, "treat", COVARIATES, method=ENTROPY)
    expected, edited = getattr(fit, name).tolist(), getattr(fit, name)
    edited[edited > 1.5] = 1.5
    with pytest.warns(pd.errors.ChainedAssignmentError):
        getattr(fit, name).iloc[0] = 99.0
    assert getattr(fit, name).tolist() == expected


@pytest.mark.parametrize("has_outcome", [False, True])
def test_pickled_estimate_holds_only_used_columns(has_outcome):
    table = TABLE.assign(name=[f"person {i}" for i in range(300)], salary=np.pi + np.arange(300))
    if has_outcome:
        estimate = bl.estimate_effect(table, "treat", "y", COVARIATES, method=ENTROPY)
    else:
        estimate = bl.balance(table, "treat", COVARIATES, method=ENTROPY).estimate("y")
    pickled, salary = pickle.dumps(estimate), table["salary"].to_numpy()
    assert b"person 7" not in pickled + pickle.dumps(estimate.fit)
    assert salary[7].tobytes() not in pickled
    restored, expected = pickle.loads(pickled).fit, estimate.fit.estimate("salary").interval
    with pytest.raises(bl.InputError, match=r"'salary'.*pickle.*array"):
        restored.estimate("salary")
    assert restored.estimate(salary).interval == pytest.approx(expected)
    assert restored.estimate("y").interval == pytest.approx(estimate.interval)
    assert copy.deepcopy(estimate).fit.estimate("salary").interval == pytest.approx(expected)


@pytest.mark.parametrize(
    "method",
    [
        None,
        ENTROPY,
        bl.StableWeights(0.05, bounds=(0.3, 3)),
        bl.Minimax(bl.Lipschitz(), bl.KL(), sigma2=0.1),
        bl.Minimax(bl.SupNorm(bins=2) + bl.Linear(), sigma2=0.1),
        bl.DensityRatio(clip=0.25, constant="sizes"),
        bl.DensityRatio(GaussianNB(), "isotonic", 0.01),
        bl.DensityRatio(LinearSVC()),
    ],
    ids=repr,
)
def test_predicted_ratio_equals_fitted_ratio(method):
    table = TABLE.assign(site=np.where(TABLE["income"] > 5e4, "a", "b"), w=1 + TABLE["age"] % 3)
    table["age"] += np.linspace(0, 1, 300)
    table.loc[::9, ["income", "region"]] = None
    options = {"sample_weight": "w", "by": "site", "missing": "indicator"}
    fit = bl.balance(table, "treat", "age + np.log(income) + region", "ATE", method, **options)
    rows = table.iloc[::-4, ::-1]
    predicted = copy_by_pickle(fit).predict_ratio(rows)
    pd.testing.assert_series_equal(predicted, fit.ratio[rows.index], atol=1e-4)


@pytest.mark.parametrize("method", [ENTROPY, bl.DensityRatio(), bl.DensityRatio(GaussianNB())])
def test_predicted_ratio_matches_gaussian_density_ratio(method):
    rng, z = np.random.default_rng(0), np.linspace(-1, 1.5, 6)
    source, target = 50 + 10 * rng.normal(size=8000), 55 + 10 * rng.normal(size=4000)
    predicted = bl.reweight(source, target, method=method).predict_ratio(50 + 10 * z)
    assert predicted.to_numpy() == pytest.approx(np.exp(0.5 * z - 0.125), rel=0.1)


def test_predicted_ratio_for_margins_is_the_ratio_of_shares():
    fit = bl.reweight(TABLE, {"region": {"north": 0.5, "south": 0.3, "west": 0.2}})
    predicted = fit.predict_ratio(pd.DataFrame({"region": ["west"]}))
    assert predicted.item() == pytest.approx(0.2 / (TABLE["region"] == "west").mean())


def test_predict_ratio_needs_the_treatment_only_with_several_reweighted_arms():
    att, ate = (bl.balance(TABLE, "treat", COVARIATES, name, ENTROPY) for name in ("ATT", "ATE"))
    assert att.predict_ratio(TREATED).eq(1).all()
    rows = CONTROLS[COVARIATES]
    assert att.predict_ratio(rows).to_numpy() == pytest.approx(att.ratio[rows.index])
    with pytest.raises(bl.InputError, match="treatment="):
        ate.predict_ratio(rows)
    predicted = ate.predict_ratio(rows, treatment=np.zeros(len(rows)))
    assert predicted.to_numpy() == pytest.approx(ate.ratio[rows.index])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (TABLE.assign(region="east"), "'region' has 'east'"),
        (TABLE.assign(region=None), "'region' has 300 missing"),
        (TABLE.assign(age=np.nan), "'age' has 300 missing"),
        (TABLE.assign(age="old"), "'age' was numeric"),
        (TABLE.assign(treat=2), "'treat' has 2"),
        (TABLE.drop(columns="age"), "no column 'age'"),
    ],
)
def test_predict_ratio_rejects_rows_that_cannot_be_encoded(rows, message):
    with pytest.raises(bl.InputError, match=message):
        bl.balance(TABLE, "treat", COVARIATES, method=ENTROPY).predict_ratio(rows)


def test_predict_ratio_rejects_fits_without_a_ratio_function():
    with pytest.raises(bl.InputError, match="learned from the outcome"):
        bl.estimate_effect(TABLE[:80], "treat", "y", ["age"]).fit.predict_ratio(TABLE)
    with pytest.raises(bl.InputError, match="its own row alone"):
        bl.balance(TABLE, "treat", "I(age - age.mean())", method=ENTROPY).predict_ratio(TABLE[:3])


def test_reweight_sets_the_default_population():
    fit, default = (
        bl.reweight(CONTROLS, TREATED, COVARIATES, ENTROPY, **options)
        for options in ({"population": "rows"}, {})
    )
    assert fit.estimate("y").se == default.estimate("y", population="rows").se
    assert fit.estimate("y").se < default.estimate("y").se
    with pytest.raises(bl.InputError, match="population"):
        bl.reweight(CONTROLS, TREATED, COVARIATES, population="all")


def test_printed_summaries_show_smd_between_arms_ess_and_negative_weights():
    table = TABLE.assign(age=TABLE["age"] + 25 * TABLE["treat"])
    fit = bl.balance(
        table, "treat", ["age"], "ATE", bl.Minimax(bl.Linear(), bl.ChiSquared(), delta=0.1)
    )
    arms = [table.assign(w=fit.weights).query("treat == @arm") for arm in (0, 1)]
    means = [np.average(arm["age"], weights=arm["w"]) for arm in arms]
    smd = (means[1] - means[0]) / table["age"].std(ddof=0)
    assert smd > 1.5 * fit.table()["smd_after"].abs().max()
    assert (fit.weights < 0).any()
    for text in (repr(fit), repr(fit.estimate("y"))):
        assert f"largest SMD  {smd:.3f} in age" in text
        assert f"negative weights  {(fit.weights < 0).sum()} of 300" in text
        for arm in arms:
            assert f"{arm['w'].sum() ** 2 / (arm['w'] ** 2).sum():.1f} of {len(arm)}" in text


@pytest.mark.parametrize("options", [{}, {"contrast": "ratio", "level": 0.8, "population": "rows"}])
def test_learned_fit_reproduces_the_estimate_of_its_outcome(options):
    arguments = TABLE[:120], "treat", "y", ["age", "income"], "ATE"
    fit = copy_by_pickle(bl.estimate_effect(*arguments).fit)
    expected = bl.estimate_effect(*arguments, **options)
    for outcome in ("y", TABLE["y"].to_numpy()[:120]):
        assert fit.estimate(outcome, **options).interval == pytest.approx(expected.interval)
    assert fit.estimate(100 * TABLE["y"][:120]).se > 30 * fit.estimate("y").se
