"""Tables whose factors are stored as level codes."""

import tracemalloc

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import balancing as bl
from balancing.data.frames import design_matrix
from balancing.data.frames.tables import factorize_compactly
from balancing.data.matrix import SparseMatrix, level_codes
from balancing.estimation.results import weighted_mean
from balancing.estimation.results.tradeoff import trace_frontier
from balancing.solvers.feature_newton.dual import FeatureDual
from balancing.utils import compilation, memory

RAKING = bl.EntropyBalancing()


def make_survey(row_count, level_counts):
    """Return a table, and the margins and weights of an exponential tilt, which raking recovers."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: rng.permutation(row_count) % k for name, k in level_counts.items()})
    weights = np.exp(sum(rng.normal(0, 0.2, k)[table[name]] for name, k in level_counts.items()))
    weights = pd.Series(weights / weights.mean())
    margins = {name: weights.groupby(table[name]).sum() / row_count for name in table}
    table["x"], table["treat"] = rng.normal(size=row_count), rng.integers(2, size=row_count)
    table["y"] = table["x"] + table["a"] + rng.normal(size=row_count)
    return table, {name: shares.to_dict() for name, shares in margins.items()}, weights.to_numpy()


TABLE, MARGINS, WEIGHTS = make_survey(400, {"a": 2, "b": 3, "c": 15})
COVARIATES = ["C(a)", "C(b)", "C(c)", "x"]


@pytest.fixture
def use_codes(monkeypatch):
    """Return a function after whose call a table of any size is stored as codes."""
    return lambda: monkeypatch.setattr(design_matrix, "_MIN_SPARSE_ENTRIES", 0)


@pytest.fixture
def gram_products(monkeypatch):
    calls, multiply_gram = [], SparseMatrix.multiply_gram
    monkeypatch.setattr(
        SparseMatrix, "multiply_gram", lambda *args: calls.append(None) or multiply_gram(*args)
    )
    return calls


@pytest.mark.parametrize("dtype", ["int64", "uint8", "float64", "category", "str", "object"])
def test_raking_recovers_an_exponential_tilt(dtype, use_codes):
    use_codes()
    table = TABLE.astype(dict.fromkeys(MARGINS, dtype))
    fit = bl.reweight(table, MARGINS | {"c": pd.Series(MARGINS["c"])[::-1]}, method=RAKING)
    assert fit.weights.to_numpy() == pytest.approx(WEIGHTS, rel=1e-10)
    assert fit.predict_ratio(table).to_numpy() == pytest.approx(WEIGHTS, rel=1e-10)


@pytest.mark.parametrize(
    "values",
    [
        pytest.param(np.array([127, -128, 5], np.int8), id="int8"),
        pytest.param(np.array([2**64 - 1, 2**64 - 9], np.uint64), id="uint64"),
        pytest.param(np.array([32_760, 32_770, 32_760]), id="across the int16 limit"),
        pytest.param(np.array([10**12, 0]), id="wide span"),
        pytest.param(np.r_[np.zeros(5000, int), 3], id="level in the last row"),
        pytest.param(pd.Categorical(["c", "a"], ["a", "b", "c"]), id="unused category"),
    ],
)
def test_compact_codes_index_the_levels_that_occur(values):
    codes, levels = factorize_compactly(pd.Series(values))
    assert levels == sorted(set(values.tolist()))
    assert [levels[code] for code in codes] == values.tolist()


@pytest.mark.parametrize(
    "fit_weights",
    [
        pytest.param(lambda x: bl.reweight(x, MARGINS | {"x": 0.1}), id="margins"),
        pytest.param(
            lambda x: bl.balance(x, "treat", COVARIATES, "ATE", bl.StableWeights(0.02)), id="ATE"
        ),
    ],
)
def test_dense_coded_and_dask_forms_agree(fit_weights, use_codes):
    expected = fit_weights(TABLE)
    use_codes()
    fit = fit_weights(TABLE)
    pd.testing.assert_series_equal(fit.weights, expected.weights, atol=1e-8)
    pd.testing.assert_frame_equal(fit.table(), expected.table(), atol=1e-8)
    pd.testing.assert_frame_equal(fit.overlap(), expected.overlap(), atol=1e-8)
    assert fit.estimate("y").interval == pytest.approx(expected.estimate("y").interval)
    if fit.estimand == "mean":
        with dask.config.set(scheduler="synchronous"):
            weights = fit_weights(dd.from_pandas(TABLE, npartitions=2)).weights.compute()
        pd.testing.assert_series_equal(weights, expected.weights, atol=1e-8)


@pytest.mark.parametrize("target", [MARGINS, TABLE[::-3]], ids=["margins", "rows"])
def test_estimate_on_codes_matches_dense_estimate(target, use_codes, monkeypatch):
    table = TABLE.assign(unit=np.arange(400) // 30)
    table.loc[table.index[table["c"] == 0][1:], "c"] = 1  # leaves a row of leverage 1
    covariates = None if target is MARGINS else COVARIATES
    fit = bl.reweight(table, target, covariates, RAKING, cluster="unit")
    expected = fit.estimate("y")
    use_codes()
    monkeypatch.setattr(design_matrix, "_MAX_DENSE_ENTRIES", 0)
    estimate = fit.estimate("y")
    assert (estimate.se, *estimate.interval) == pytest.approx((expected.se, *expected.interval))
    with pytest.raises(bl.InputError, match="determine all 15 clusters"):
        bl.reweight(table, MARGINS, cluster="c").estimate("y")


def test_bias_bound_counts_levels_outside_the_bias_model(use_codes, monkeypatch):
    use_codes()
    monkeypatch.setattr(design_matrix, "_MAX_DENSE_ENTRIES", 0)
    monkeypatch.setattr(weighted_mean, "MAX_MODELED_LEVELS", 5)
    table = TABLE.assign(y=1.0 * (TABLE["c"] == 0))
    target = table[(table["c"] > 0) | (table.index < 100)]
    estimate = bl.estimate_mean(table, target, "y", COVARIATES, bl.StableWeights(0.2))
    assert estimate.bias_bound >= 0.9 * abs(estimate.value - target["y"].mean()) > 0.01


def test_target_outside_range_counts_levels_that_the_source_lacks(use_codes):
    use_codes()
    source, method = TABLE[TABLE["c"] > 0], bl.StableWeights(0.3)
    fit = bl.reweight(source, TABLE, ["C(b)", "C(c)"], method)
    assert fit.overlap()["target_outside_range"].item() == pytest.approx((TABLE["c"] == 0).mean())


def test_compiled_loops_give_the_same_bits(use_codes, monkeypatch):
    use_codes()
    monkeypatch.setattr(compilation, "_compiled_functions", {})
    expected = bl.reweight(TABLE, MARGINS, method=RAKING).weights
    assert not compilation._compiled_functions
    monkeypatch.setattr(compilation, "_MAX_UNCOUNTED_PAIRS", 0)
    monkeypatch.setattr(compilation, "_BREAK_EVEN_PAIRS", 0)
    assert bl.reweight(TABLE, MARGINS, method=RAKING).weights.equals(expected)
    assert level_codes._gather_and_scatter_cells in compilation._compiled_functions


def test_many_binary_factors_stay_dense(use_codes, monkeypatch):
    use_codes()
    monkeypatch.delattr(level_codes.LevelCodes, "from_variables")
    table = pd.DataFrame(np.random.default_rng(0).random((200, 30)) < 0.5).add_prefix("b")
    fit = bl.reweight(table, dict.fromkeys(table, 0.5), method=RAKING)
    assert (fit.weights @ table).to_numpy(float) == pytest.approx(100)


def test_diagnostics_ignore_later_edits_of_a_categorical_array():
    table = pd.DataFrame({"a": pd.Categorical(["u", "v"] * 5)})
    fit = bl.reweight(table, {"a": {"u": 0.3, "v": 0.7}})
    table["a"].array[:] = "u"
    assert fit.table()["after"].to_numpy() == pytest.approx([0.3, 0.7])


def test_bfgs_update_that_leaves_a_negative_diagonal_is_discarded():
    dual = FeatureDual.__new__(FeatureDual)
    dual.hessian = np.array([[1e-14, 2e-7], [2e-7, 1.0]])
    dual._update_hessian(np.array([1.0, 0.0]), np.array([1e-14, 0.0]))
    assert dual.hessian is None


class TestManyLevels:
    table, margins, weights = make_survey(8000, {"a": 2, "b": 7, "c": 1000})
    table["region"] = table["c"] % 4
    regions = (pd.Series(weights).groupby(table["region"]).sum() / len(table)).to_dict()

    def test_memory_and_passes_do_not_grow_with_the_levels(self, gram_products):
        tracemalloc.start()
        fit = bl.reweight(self.table, self.margins, method=RAKING)
        assert fit.table()["smd_after"].abs().max() < 1e-11
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert fit.weights.to_numpy() == pytest.approx(self.weights, rel=1e-9)
        assert peak_bytes < 400 * len(self.table)
        assert len(gram_products) < 30

    def test_rounding_in_collinear_margins_does_not_prolong_the_solve(self, gram_products):
        regions = self.regions | {0: self.regions[0] + 1e-8}
        fit = bl.reweight(self.table, self.margins | {"region": regions}, method=RAKING)
        assert fit.weights.to_numpy() == pytest.approx(self.weights, rel=1e-6)
        assert len(gram_products) < 80

    def test_inconsistent_margins_are_named(self, gram_products):
        regions = self.regions | {0: self.regions[0] + 0.05, 1: self.regions[1] - 0.05}
        with pytest.raises(
            bl.InfeasibleError, match=r"at least .*: region\[[01]\], region\[[01]\]"
        ):
            bl.reweight(self.table, self.margins | {"region": regions}, method=RAKING)
        assert len(gram_products) < 60

    def test_slightly_inconsistent_margins_are_refuted_under_chi_squared(self, gram_products):
        regions = self.regions | {0: self.regions[0] + 2e-7, 1: self.regions[1] - 2e-7}
        with pytest.raises(bl.InfeasibleError, match="at least") as error:
            bl.reweight(self.table, self.margins | {"region": regions})
        # Moving only the regions' shares, whose SD is √(3/16), would make the margins consistent.
        assert 0 < error.value.delta_min <= 2e-7 / (3 / 16) ** 0.5
        assert len(gram_products) < 300

    def test_report_omits_the_frontier(self):
        weighted = bl.reweight(self.table, self.margins, method=RAKING)._weighted
        ((subgroup, weighting),) = weighted.weightings.items()
        task = weighted.study.make_task(subgroup, allows_sparse=True)
        with pytest.raises(bl.InputError, match="1,009 columns are too many"):
            trace_frontier(task, weighting, weighted.normalize_weights(subgroup))

    def test_dask_hessian_that_exceeds_memory_is_refused(self, monkeypatch):
        monkeypatch.setattr(memory, "get_available_bytes", lambda: 5e7)
        monkeypatch.setattr(memory, "_UNCHECKED_BYTES", 0)
        table = dd.from_pandas(self.table, npartitions=2)
        with pytest.raises(bl.InputError, match="With Dask, the Hessian of 1,009 columns"):
            bl.reweight(table, self.margins, method=RAKING)

    def test_empty_level_is_named(self):
        margins = self.margins | {"a": {0: 0.5, 1: 0.4, 2: 0.1}}
        with pytest.raises(bl.InfeasibleError, match=r"only the target has a\[2\]") as error:
            bl.reweight(self.table, margins, method=RAKING)
        assert error.value.delta_min == pytest.approx(0.1)
