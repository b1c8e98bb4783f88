"""`Bounded`, `Heteroskedastic` and `LinearCost`, with parameters that differ by row."""

import pickle

import cvxpy as cp
import numpy as np
import pytest

import balancing as bl
from balancing.divergences.row_parameters import RowParameters

P = np.array([0.1, 0.2, 0.3, 0.4])
LOWER, UPPER = np.array([-np.inf, 0, 1.2, 0.5]), np.array([0.8, np.inf, 3, 0.5])
VARIANCES, COSTS = np.array([0.5, 1, 2, 4]), np.array([1, -2, 0, 3])
S = np.array([-3.0, 5, 0.5, 9])


def make_nested():
    """φ(w) = v·(w² − 1 + c·w) on [LOWER, UPPER]."""
    costly = bl.LinearCost(bl.ChiSquared(), COSTS)
    return bl.Bounded(bl.Heteroskedastic(bl.Bounded(costly, LOWER), VARIANCES), upper=UPPER)


@pytest.mark.parametrize(
    "divergence",
    [make_nested(), RowParameters.from_divergence(make_nested()).build_divergence()],
    ids=["nested", "canonical"],
)
def test_formulas_match_closed_form(divergence):
    w = np.clip((S / VARIANCES - COSTS) / 2, LOWER, UPPER)
    phi = VARIANCES * (w**2 - 1 + COSTS * w)
    assert divergence.ratio(S) == pytest.approx(w)
    assert divergence.evaluate_phi(w) == pytest.approx(phi)
    assert divergence.phi(cp.Constant(w)).value == pytest.approx(phi)
    assert divergence.score(w) == pytest.approx(VARIANCES * (2 * w + COSTS))
    assert divergence.curvature(w) == pytest.approx([1, 0.5, 0, 0])
    assert divergence.evaluate_conjugate(S) == pytest.approx(S * w - phi)
    statement = divergence.conjugate(cp.Constant(S))
    cp.Problem(cp.Minimize(P @ statement.expression), statement.constraints).solve("CLARABEL")
    assert statement.expression.value == pytest.approx(S * w - phi, abs=1e-5)
    assert divergence.take_rows([3, 0]).ratio(S[[3, 0]]) == pytest.approx(w[[3, 0]])


@pytest.mark.parametrize("base", [bl.ChiSquared(), bl.KL(), bl.CressieRead(-1)], ids=repr)
def test_offset_and_projection_give_mean_one(base):
    divergence = bl.LinearCost(bl.Heteroskedastic(bl.Bounded(base, LOWER, UPPER), VARIANCES), COSTS)
    w = divergence.ratio(S - divergence.find_offset(S, P))
    projected = divergence.project_ratio(w + 1e-3 * np.sign(COSTS), P)
    assert [P @ w, P @ projected] == pytest.approx([1, 1], abs=1e-12)
    assert projected == pytest.approx(np.clip(projected, LOWER, UPPER), abs=0)


def test_dispersion_bound_covers_every_vertex():
    lower = np.array([0.5, 0, 1.2, 0.5])
    divergence = bl.LinearCost(bl.Heteroskedastic(bl.Bounded(bl.KL(), lower), VARIANCES), COSTS)
    vertices = lower + np.diag((1 - P @ lower) / P)
    expected = max(P @ divergence.evaluate_phi(w) for w in vertices)
    assert divergence.compute_dispersion_bound(P) == pytest.approx(expected)
    assert bl.LinearCost(bl.Bounded(bl.KL(), upper=1), 2).compute_dispersion_bound(P) == 2


def test_wrappers_compare_by_value():
    copy = pickle.loads(pickle.dumps(make_nested()))
    assert {copy} == {make_nested()}
    assert copy != bl.Bounded(copy.divergence, upper=UPPER + 1)
    assert bl.LinearCost(bl.KL(), [[1, -2], [0, 3]]) == bl.LinearCost(bl.KL(), COSTS)


def test_parameters_are_copied():
    costs = np.ones(3)
    divergence = bl.LinearCost(bl.KL(), costs)
    costs[0] = 9
    assert divergence.costs.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("wrapper", "arguments", "message"),
    [
        (bl.Bounded, (bl.KL(), [0, 2], [1, 1]), "lower lies above upper in row 1"),
        (bl.Bounded, (bl.KL(), None, [1, -1]), "row 1"),
        (bl.Bounded, (bl.KL(), [0, 0], [2, 2, 2]), "3 entries"),
        (bl.Bounded, (bl.KL(), [0, np.nan]), "lower is missing"),
        (bl.Heteroskedastic, (bl.KL(), [1, 0]), "variances must be positive"),
        (bl.Heteroskedastic, (bl.KL(), np.ones((2, 2))), "shape"),
        (bl.Heteroskedastic, (bl.KL, 1), "needs a divergence"),
        (bl.LinearCost, (bl.KL(), [1, np.inf]), "costs must be finite"),
        (bl.LinearCost, (bl.KL(), [[1, [2, 3]], [4]]), "ragged"),
        (bl.LinearCost, (make_nested(), [1, 2]), "2 entries"),
    ],
)
def test_invalid_parameters_are_rejected(wrapper, arguments, message):
    with pytest.raises(bl.InputError, match=message):
        wrapper(*arguments)


def test_vectors_for_each_source_must_match_its_rows():
    sources, terms = [[0, 1], [0, 1, 2]], [bl.ImbalanceTerm(bl.Linear(), [1, -1])]
    costly = bl.LinearCost(bl.KL(), [[1, 2, 3], [4, 5]])
    with pytest.raises(bl.InputError, match=r"costs has vectors of lengths \[3, 2\]"):
        bl.JointProblem(sources, terms, bl.Bounded(costly, upper=3))
    bl.JointProblem(sources[::-1], terms, costly)


def test_numpy_scalar_parameter_is_shown_as_a_float():
    divergence = bl.Heteroskedastic(bl.KL(), np.float64(2))
    assert repr(divergence) == "Heteroskedastic(divergence=KL(), variances=2.0)"


def test_offset_of_sparse_weights_takes_few_evaluations(monkeypatch):
    ratios, divergence, calls = np.linspace(0, 4, 100), bl.NonnegativeChiSquared(), []
    g = np.append(2 * ratios, np.linspace(-1e8, -1e3, 100)) + 5
    compute_ratio = bl.Bounded.ratio
    monkeypatch.setattr(bl.Bounded, "ratio", lambda *x: calls.append(x) or compute_ratio(*x))
    assert divergence.find_offset(g, np.full(200, 1 / 200)) == pytest.approx(5)
    assert len(calls) <= 15
