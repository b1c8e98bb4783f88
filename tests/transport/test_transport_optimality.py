"""Both solvers, against cvxpy, closed forms and a duality gap computed from scratch."""

from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq, linear_sum_assignment
from scipy.spatial.distance import cdist
from scipy.special import softmax, xlogy
from scipy.stats import wasserstein_distance

from balancing import KL, Bounded, ChiSquared
from balancing.divergences import Heteroskedastic, LinearCost
from balancing.transport import line_solver, outer_loop, pivot_loop
from balancing.transport.costs import StoredCosts
from balancing.transport.forest_solver import ForestSolver
from balancing.transport.line_solver import LineSolver

BOUNDS = [(0.0, np.inf), (0.2, 5.0), (0.0, 4.0), (0.5, np.inf), (0.999, 1.001)]
DIVERGENCES = [Bounded(inner, *bounds) for inner in (ChiSquared(), KL()) for bounds in BOUNDS]
NONNEGATIVE_CHI_SQUARED, UNBOUNDED_KL = Bounded(ChiSquared(), 0.0), Bounded(KL())
parametrize_divergence = pytest.mark.parametrize("divergence", DIVERGENCES, ids=str)
parametrize_solver = pytest.mark.parametrize("solver_class", [ForestSolver, LineSolver])


@dataclass
class TransportProblem:
    x: np.ndarray
    z: np.ndarray
    divergence: Bounded
    p: np.ndarray = None
    q: np.ndarray = None

    def __post_init__(self):
        self.x = np.asarray(self.x, float).reshape(len(self.x), -1)
        self.z = np.asarray(self.z, float).reshape(len(self.z), -1)
        self.p = normalize_masses(np.ones(len(self.x)) if self.p is None else self.p)
        self.q = normalize_masses(np.ones(len(self.z)) if self.q is None else self.q)
        self.costs = cdist(self.z, self.x)
        self.is_kl = isinstance(self.divergence.divergence, KL)

    def make_solver(self, solver_class):
        if solver_class is LineSolver:
            return LineSolver(self.x[:, 0], self.z[:, 0], self.p, self.q, self.divergence)
        return ForestSolver(StoredCosts(self.costs), self.p, self.q, self.divergence)

    def evaluate_phi(self, ratio):
        return xlogy(ratio, ratio) if self.is_kl else ratio**2 - 1

    def compute_objective(self, solution, mu):
        return mu * solution.cost + self.p @ self.evaluate_phi(solution.ratio)


def normalize_masses(masses):
    return np.asarray(masses, float) / np.sum(masses)


def make_gaussian_problem(n, m, dimension, divergence):
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(n, dimension)), rng.normal(0.5, 0.9, size=(m, dimension))
    return TransportProblem(x, z, divergence, rng.uniform(0.2, 1, n), rng.uniform(0.2, 1, m))


def assert_optimal(problem, solution, mu):
    p, q, potentials = problem.p, problem.q, solution.potentials
    assert np.isfinite(potentials).all()
    unclipped_ratio = np.exp(np.minimum(potentials, 700) - 1) if problem.is_kl else potentials / 2
    ratio = np.clip(unclipped_ratio, *problem.divergence.domain)
    np.testing.assert_allclose(solution.ratio, ratio, rtol=1e-14, atol=1e-300)

    plan = np.zeros_like(problem.costs)
    np.add.at(plan, (solution.targets, solution.sources), solution.flows)
    assert solution.flows.min() >= 0
    assert np.abs(plan.sum(0) - p * ratio).sum() + np.abs(plan.sum(1) - q).sum() < 1e-13
    assert solution.cost == pytest.approx(np.sum(plan * problem.costs), rel=1e-13, abs=0)

    primal = problem.compute_objective(solution, mu)
    dual = q @ (potentials + mu * problem.costs).min(1) - p @ (
        potentials * ratio - problem.evaluate_phi(ratio)
    )
    # A flow is a difference of masses up to 1, so its absolute rounding error is about 1e-16.
    rounding_error = 2.2e-16 * mu * problem.costs[solution.targets, solution.sources].max()
    assert abs(primal - dual) <= 1e-11 * (1 + primal) + rounding_error


def solve_conic_program(problem, mu):
    p, (lower, upper) = problem.p, problem.divergence.domain
    plan = cp.Variable(problem.costs.shape, nonneg=True)
    ratio = cp.sum(plan, axis=0) / p
    constraints = [cp.sum(plan, axis=1) == problem.q, ratio >= lower]
    if np.isfinite(upper):
        constraints.append(ratio <= upper)
    phi = -cp.entr(ratio) if problem.is_kl else cp.square(ratio) - 1
    objective = cp.Minimize(mu * cp.sum(cp.multiply(problem.costs, plan)) + p @ phi)
    return cp.Problem(objective, constraints).solve(solver=cp.CLARABEL), ratio.value


@pytest.fixture(scope="module", autouse=True)
def compiled_functions():
    """Load the compiled functions, so that the many small problems here use them too."""
    for solver_class in (ForestSolver, LineSolver):
        make_gaussian_problem(3000, 100, 1, NONNEGATIVE_CHI_SQUARED).make_solver(
            solver_class
        ).solve(1.0)


@parametrize_divergence
@pytest.mark.parametrize(("solver_class", "dimension"), [(ForestSolver, 3), (LineSolver, 1)])
def test_solver_matches_conic_solver(solver_class, dimension, divergence):
    problem, mu = make_gaussian_problem(17, 9, dimension, divergence), 6.0
    value, ratio = solve_conic_program(problem, mu)
    solution = problem.make_solver(solver_class).solve(mu)
    assert problem.compute_objective(solution, mu) == pytest.approx(value, rel=1e-6)
    np.testing.assert_allclose(solution.ratio, ratio, atol=2e-3)


@parametrize_divergence
@pytest.mark.parametrize(
    ("solver_class", "shape"),
    [(ForestSolver, (400, 90, 2)), (ForestSolver, (60, 300, 8)), (LineSolver, (900, 400, 1))],
)
def test_solver_is_optimal_after_increasing_and_decreasing_mu(solver_class, shape, divergence):
    problem = make_gaussian_problem(*shape, divergence)
    solver = problem.make_solver(solver_class)
    for mu in [*np.geomspace(1e-6, 1e10, 12), 3.0, 1e-3]:
        assert_optimal(problem, solver.solve(mu), mu)


@st.composite
def draw_grid_problem(draw, dimension):
    point = st.tuples(*[st.integers(0, 12 // dimension**2)] * dimension)
    sample = st.lists(point, min_size=1, max_size=12, unique=True)
    x, z = draw(sample), draw(sample)
    mass = st.sampled_from(draw(st.sampled_from([[1], [1, 2, 4], [1, 1e-6, 1e-15]])))
    p, q = (draw(st.lists(mass, min_size=len(rows), max_size=len(rows))) for rows in (x, z))
    return TransportProblem(x, z, draw(st.sampled_from(DIVERGENCES)), p, q)


@pytest.mark.parametrize(
    ("solver_class", "dimension"), [(ForestSolver, 1), (ForestSolver, 3), (LineSolver, 1)]
)
@settings(derandomize=True, deadline=None, database=None, max_examples=120)
@given(data=st.data())
def test_solver_is_optimal_with_tied_costs_and_skewed_probabilities(solver_class, dimension, data):
    problem = data.draw(draw_grid_problem(dimension))
    solver = problem.make_solver(solver_class)
    for mu in data.draw(st.permutations([1e-6, 1.0, 4.0, 1e3, 1e10])):
        assert_optimal(problem, solver.solve(mu), mu)


@parametrize_solver
def test_kl_ratio_for_one_target_equals_softmax(solver_class):
    problem = make_gaussian_problem(30, 1, 1, UNBOUNDED_KL)
    expected = softmax(np.log(problem.p) - 40 * problem.costs[0]) / problem.p
    np.testing.assert_allclose(
        problem.make_solver(solver_class).solve(40).ratio, expected, rtol=1e-12
    )


@parametrize_solver
@parametrize_divergence
def test_single_source_has_unit_ratio(solver_class, divergence):
    problem = make_gaussian_problem(1, 20, 1, divergence)
    solution = problem.make_solver(solver_class).solve(1e8)
    assert solution.ratio == pytest.approx([1.0], rel=1e-14)
    assert solution.cost == pytest.approx(problem.q @ problem.costs[:, 0], rel=1e-14)


@parametrize_solver
@parametrize_divergence
def test_identical_samples_have_zero_cost(solver_class, divergence):
    problem = TransportProblem(np.arange(50), np.arange(50)[::-1], divergence)
    solution = problem.make_solver(solver_class).solve(1e10)
    np.testing.assert_allclose(solution.ratio, 1.0, rtol=1e-14)
    assert solution.cost == 0
    assert_optimal(problem, solution, 1e10)


@parametrize_solver
@pytest.mark.parametrize("divergence", [NONNEGATIVE_CHI_SQUARED, UNBOUNDED_KL], ids=str)
def test_large_mu_gives_nearest_neighbor_matching(solver_class, divergence):
    problem = make_gaussian_problem(80, 50, 1, divergence)
    expected = np.bincount(problem.costs.argmin(1), problem.q, 80) / problem.p
    np.testing.assert_allclose(
        problem.make_solver(solver_class).solve(1e10).ratio, expected, atol=1e-13
    )


@parametrize_solver
def test_small_mu_gives_wasserstein_distance(solver_class):
    problem = make_gaussian_problem(80, 50, 1, NONNEGATIVE_CHI_SQUARED)
    expected = wasserstein_distance(problem.x[:, 0], problem.z[:, 0], problem.p, problem.q)
    assert problem.make_solver(solver_class).solve(1e-7).cost == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("inner", [ChiSquared(), KL()], ids=str)
@pytest.mark.parametrize(("solver_class", "dimension"), [(ForestSolver, 2), (LineSolver, 1)])
def test_upper_bound_of_one_target_per_source_gives_assignment(solver_class, dimension, inner):
    points = make_gaussian_problem(400, 100, dimension, UNBOUNDED_KL)
    problem = TransportProblem(points.x, points.z, Bounded(inner, 0.0, 4.0))
    expected = problem.costs[linear_sum_assignment(problem.costs)].mean()
    assert problem.make_solver(solver_class).solve(1e10).cost == pytest.approx(expected, rel=1e-12)


@parametrize_solver
@pytest.mark.parametrize("inner", [ChiSquared(), KL()], ids=str)
def test_solver_is_optimal_with_active_upper_bound_at_zero_cost(solver_class, inner):
    problem = TransportProblem(np.arange(120), np.arange(30), Bounded(inner, 0.0, 4.0))
    assert_optimal(problem, problem.make_solver(solver_class).solve(1e10), 1e10)


@parametrize_solver
@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_solver_is_optimal_after_rescaling_mu_and_costs(solver_class, scale):
    unscaled = make_gaussian_problem(40, 30, 1, Bounded(ChiSquared(), 0.2, 5.0))
    scaled = TransportProblem(
        unscaled.x * scale, unscaled.z * scale, unscaled.divergence, unscaled.p, unscaled.q
    )
    assert_optimal(scaled, scaled.make_solver(solver_class).solve(5 / scale), 5 / scale)


@parametrize_solver
def test_solution_is_unchanged_by_later_solve(solver_class):
    problem = make_gaussian_problem(40, 30, 1, UNBOUNDED_KL)
    solver = problem.make_solver(solver_class)
    first = solver.solve(1.0)
    solver.solve(100.0)
    assert_optimal(problem, first, 1.0)


def assert_optimal_by_row(problem, solution, mu, is_kl, lower, upper, variances, row_costs):
    """Check the plan's marginals, and the duality gap at the best constant for the potentials."""
    p, q, potentials = problem.p, problem.q, solution.potentials
    plan = np.zeros_like(problem.costs)
    np.add.at(plan, (solution.targets, solution.sources), solution.flows)
    assert np.abs(plan.sum(0) - p * solution.ratio).sum() + np.abs(plan.sum(1) - q).sum() < 1e-12
    np.testing.assert_array_equal(solution.ratio, np.clip(solution.ratio, lower, upper))

    def evaluate_generator(ratio):
        return variances * (xlogy(ratio, ratio) if is_kl else ratio**2 - 1) + row_costs * ratio

    def compute_ratio(offset):
        scores = (potentials + offset - row_costs) / variances
        return np.clip(np.exp(np.minimum(scores, 99) - 1) if is_kl else scores / 2, lower, upper)

    offset = brentq(lambda x: p @ compute_ratio(x) - 1, -1e12, 1e12, xtol=1e-15, maxiter=500)
    ratio, values = compute_ratio(offset), potentials + offset
    dual = q @ (values + mu * problem.costs).min(1) - p @ (
        values * ratio - evaluate_generator(ratio)
    )
    primal = mu * np.sum(plan * problem.costs) + p @ evaluate_generator(solution.ratio)
    assert abs(primal - dual) <= 1e-11 * (1 + primal + 1e-3 * mu)


@parametrize_solver
@pytest.mark.parametrize("is_kl", [False, True])
@pytest.mark.parametrize(("variance_range", "max_cost"), [(1, 3), (1e8, 0), (1e8, 1e6)])
@pytest.mark.parametrize("has_bounds", [False, True])
def test_solver_is_optimal_with_row_parameters(
    solver_class, is_kl, variance_range, max_cost, has_bounds
):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        x, z = rng.integers(0, 15, 40), rng.permutation(20)[:12]
        variances, row_costs = variance_range ** -rng.random(40), max_cost * rng.random(40)
        bounds = (
            [(0, np.inf), (0, 0), (0, 0.5), (0.3, 0.3), (1.5, 4)] if has_bounds else [(0, np.inf)]
        )
        lower, upper = np.resize(bounds, (40, 2)).T
        bounded = Bounded(KL() if is_kl else ChiSquared(), lower, upper)
        problem = TransportProblem(x, z, LinearCost(Heteroskedastic(bounded, variances), row_costs))
        solver = problem.make_solver(solver_class)
        for mu in rng.permutation([1e-6, 1.0, 1e3, 1e6]):
            parameters = is_kl, lower, upper, variances, row_costs
            assert_optimal_by_row(problem, solver.solve(mu), mu, *parameters)


def test_line_solver_needs_few_iterations_if_row_costs_dominate(monkeypatch):
    monkeypatch.setattr(outer_loop, "_MAX_ITERATIONS", 12)
    row_costs = 1e4 * np.random.default_rng(0).random(3000)
    problem = make_gaussian_problem(3000, 100, 1, LinearCost(KL(), row_costs))
    solution = problem.make_solver(LineSolver).solve(100.0)
    assert_optimal_by_row(problem, solution, 100.0, True, 0, np.inf, 1, row_costs)


@pytest.mark.parametrize("divergence", [NONNEGATIVE_CHI_SQUARED, UNBOUNDED_KL], ids=str)
def test_forest_solver_needs_few_rounds_with_many_sources_per_target(monkeypatch, divergence):
    round_counts, run_rounds = [], pivot_loop.get_implementation(pivot_loop.run_rounds)

    def count_rounds(*arguments):
        result = run_rounds(*arguments)
        round_counts.append(result[0])
        return result

    monkeypatch.setattr(pivot_loop, "get_implementation", lambda function: count_rounds)
    problem = make_gaussian_problem(3000, 6, 2, divergence)
    assert_optimal(problem, problem.make_solver(ForestSolver).solve(0.5), 0.5)
    assert sum(round_counts) < 80


def test_line_solver_visits_few_nodes_under_smooth_row_costs(monkeypatch):
    node_counts, orient_edges = [], line_solver.get_implementation(line_solver.orient_edges)

    def count_nodes(forest, *arguments):
        node_counts.append(len(forest.parent))
        return orient_edges(forest, *arguments)

    problem = make_gaussian_problem(3000, 600, 1, UNBOUNDED_KL)
    solver, row_costs = problem.make_solver(LineSolver), -problem.x[:, 0]
    solver.solve(1.0)
    implementations = {line_solver.orient_edges: count_nodes}
    monkeypatch.setattr(line_solver, "get_implementation", lambda f: implementations.get(f, f))
    for factor, max_pass_count in ((1.0, 14), (1.0001, 3)):
        node_counts.clear()
        solution = solver.solve(1.0, factor * row_costs)
        assert_optimal_by_row(problem, solution, 1.0, True, 0, np.inf, 1, factor * row_costs)
        assert sum(node_counts) <= max_pass_count * 3600
