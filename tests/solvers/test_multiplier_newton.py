"""`Lipschitz` and `SupNorm` with linear constraints or an added `Linear` class."""

import pickle
from collections import Counter

import numpy as np
import pytest
from scipy.optimize import linprog
from scipy.spatial.distance import cdist

import balancing as bl
from balancing.bench import shifted_normals
from balancing.classes import metric_space
from balancing.solvers.clipped_ratio import balanced_strata
from balancing.solvers.multiplier_newton.newton import MultiplierNewton
from balancing.solvers.transport_forest import solver as transport_solver
from balancing.transport.forest_solver import ForestSolver

RNG = np.random.default_rng(0)
SOURCE, TARGET = RNG.normal(size=(20, 2)), RNG.normal(0.2, 0.7, size=(8, 2))
GRID_SOURCE, GRID_TARGET = SOURCE.round(), TARGET.round()
CLASSES = {
    "forest": (bl.Lipschitz(), SOURCE, TARGET),
    "repeated_rows": (bl.Lipschitz(), GRID_SOURCE, GRID_TARGET),
    "line": (bl.Lipschitz(), SOURCE[:, :1], TARGET[:, :1]),
    "sup_norm": (bl.SupNorm(bins=3), SOURCE, TARGET),
}
MATRIX = RNG.normal(size=(3, 20))
# The first bound is active, and the last is not.
CONSTRAINTS = MATRIX, MATRIX.mean(axis=1) + np.array([0.1, -0.02, -9]), [np.inf, np.inf, 9]


def count_calls(monkeypatch, owner, name):
    counter, function = Counter(), getattr(owner, name)

    def call_function(*arguments):
        counter.update([name])
        return function(*arguments)

    monkeypatch.setattr(owner, name, call_function)
    return counter


def assert_matches_clarabel(problem, **arguments):
    actual, expected = problem.solve(**arguments), problem.solve(**arguments, solver="CLARABEL")
    assert actual.solver == "multiplier Newton"
    assert actual.primal_value == pytest.approx(expected.primal_value, rel=1e-6)
    assert actual.weights == pytest.approx(expected.weights, abs=5e-3)
    return actual


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.parametrize(
    "divergence", [bl.ChiSquared(), bl.NonnegativeChiSquared(), bl.Bounded(bl.KL(), 0, 5)], ids=str
)
def test_constrained_solution_matches_clarabel(name, divergence):
    function_class, *rows = CLASSES[name]
    problem = bl.Problem(
        *rows, function_class, divergence, exact=bl.Linear(), constraints=CONSTRAINTS
    )
    assert_matches_clarabel(problem, mu=2)


@pytest.mark.parametrize(("name", "coef_norm"), [("forest", 2), ("line", 1), ("sup_norm", np.inf)])
def test_sum_with_linear_matches_clarabel(name, coef_norm):
    function_class, *rows = CLASSES[name]
    problem = bl.Problem(*rows, bl.Linear(0.3, coef_norm) + function_class)
    assert_matches_clarabel(problem, mu=2)


@pytest.mark.parametrize("screening_source_count", [1, 64])
def test_target_outside_convex_hull_gets_negative_weights(monkeypatch, screening_source_count):
    monkeypatch.setattr(transport_solver, "_SCREENING_SOURCE_COUNT", screening_source_count)
    counter = count_calls(monkeypatch, MultiplierNewton, "_evaluate_dual")
    problem = bl.Problem(SOURCE, TARGET + 3, bl.Lipschitz(2), exact=bl.Linear())
    solution = pickle.loads(pickle.dumps(assert_matches_clarabel(problem, mu=1)))
    assert solution.weights.min() < -1
    assert counter.total() <= 20
    assert solution.ratio_at(SOURCE) == pytest.approx(solution.ratio, abs=1e-9)
    rows = np.concatenate([SOURCE, 2 * TARGET])
    values = solution.f(rows)
    assert (values[:, None] - values <= 2 * cdist(rows, rows) + 1e-12).all()


def test_unused_sinks_are_dropped(monkeypatch):
    sink_counts, set_sinks = [], ForestSolver.set_sinks

    def record_sinks(solver, indices, costs):
        sink_counts.append(len(indices))
        set_sinks(solver, indices, costs)

    monkeypatch.setattr(ForestSolver, "set_sinks", record_sinks)
    rows = shifted_normals(60, 4, d=2, seed=3)
    bl.Problem(*rows, bl.Lipschitz(), exact=bl.Linear()).frontier(3)
    assert np.diff(sink_counts).min() < 0


def test_inactive_constraint_needs_one_pass_over_source_pairs(monkeypatch):
    counter = count_calls(monkeypatch, metric_space, "compute_minorant")
    actual = bl.Problem(SOURCE, TARGET, bl.Lipschitz(), constraints=(MATRIX, -9, 9)).solve(mu=2)
    expected = bl.Problem(SOURCE, TARGET, bl.Lipschitz()).solve(mu=2)
    assert actual.weights == pytest.approx(expected.weights, abs=1e-12)
    assert counter.total() == 1


@pytest.mark.parametrize("divergence", [bl.NonnegativeChiSquared(), bl.KL()], ids=str)
@pytest.mark.parametrize("mu", [np.inf, 1e18])
def test_large_mu_matches_linear_program(monkeypatch, divergence, mu):
    marginals = np.kron(np.eye(8), np.ones(20))
    expected = linprog(
        cdist(TARGET, SOURCE).ravel(),
        A_eq=np.vstack([marginals, np.tile(SOURCE.T, 8)]),
        b_eq=np.append(np.full(8, 1 / 8), TARGET.mean(axis=0)),
    )
    counter = count_calls(monkeypatch, MultiplierNewton, "_evaluate_dual")
    problem = bl.Problem(SOURCE, TARGET, bl.Lipschitz(), divergence, exact=bl.Linear())
    solution = problem.solve(mu=mu)
    assert solution.solver == "multiplier Newton"
    assert solution.delta == pytest.approx(expected.fun, rel=1e-7)
    assert counter.total() <= 40


@pytest.mark.parametrize(
    "divergence", [bl.ChiSquared(), bl.NonnegativeChiSquared(), bl.KL()], ids=str
)
def test_sup_norm_with_exact_needs_no_bisection(monkeypatch, divergence):
    counter = count_calls(monkeypatch, balanced_strata, "_bisect_dual_values")
    rows = shifted_normals(300, 100, d=2)
    bl.Problem(*rows, bl.SupNorm(bins=6), divergence, exact=bl.Linear()).solve(mu=3)
    assert counter.total() == 0


def test_frontier_and_ess_keep_exact_balance():
    problem = bl.Problem(SOURCE, TARGET, bl.Lipschitz(), exact=bl.Linear())
    frontier = problem.frontier(3)
    solution = problem.solve(ess=frontier[1].ess)
    assert solution.delta == pytest.approx(frontier[1].delta, rel=1e-6)
    for point in (*frontier, solution):
        assert point.weights @ SOURCE / 20 == pytest.approx(TARGET.mean(axis=0), abs=1e-7)
