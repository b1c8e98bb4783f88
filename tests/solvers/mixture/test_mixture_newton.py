"""The mixture solver, against cvxpy and closed forms, and the number of its solves."""

import pickle
from collections import Counter

import numpy as np
import oracle
import pytest

import balancing as bl
from balancing.classes import rkhs
from balancing.solvers.kernel_newton.factorization import CholeskyFactorization
from balancing.solvers.mixture import solver as mixture_solver
from balancing.solvers.mixture.norm_tree import NormTree

NONNEGATIVE, ENERGY = bl.NonnegativeChiSquared(), bl.RKHS(bl.Energy())
SOURCE, TARGET = oracle.make_normal_samples(24, 10, d=3, shift=0.4)
CLASSES = {
    "sum": 0.05 * bl.Linear() + bl.RKHS(),
    "union": 3 * bl.Linear() | ENERGY,
    "nested": (bl.Linear(0.2, 1) | bl.RKHS().select_columns([1])) + bl.Linear(0.1, np.inf) + ENERGY,
}


@pytest.fixture(params=["features", "gram"])
def route(request, monkeypatch):
    """Under "gram", a small kernel matrix has no complete factor."""
    if request.param == "gram":
        monkeypatch.setattr(rkhs, "_SKETCH_RANKS", (4, 4))


@pytest.fixture
def counts(monkeypatch):
    """Count the subproblems and the Cholesky factorizations."""
    counter = Counter()

    def count_calls(owner, name, key):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: counter.update([key]) or function(*args))

    count_calls(mixture_solver.MixtureSolver, "_solve_subproblem", "solves")
    count_calls(CholeskyFactorization, "__init__", "factorizations")
    return counter


def make_three_way_problem(first, second, function_class, term_norm, divergence=NONNEGATIVE):
    pooled = np.r_[first, second]
    terms = [bl.ImbalanceTerm(function_class, row, pooled) for row in ([1, 0], [0, 1])]
    terms.append(bl.ImbalanceTerm(function_class, [1, -1]))
    return bl.JointProblem([first, second], terms, divergence, term_norm=term_norm)


def assert_matches_cvxpy(problem, **arguments):
    solution, expected = problem.solve(**arguments), problem.solve(solver="CLARABEL", **arguments)
    assert solution.solver == "mixture Newton"
    assert solution.primal_value == pytest.approx(expected.primal_value, rel=1e-5)
    assert np.hstack(solution.weights) == pytest.approx(np.hstack(expected.weights), abs=3e-3)
    return solution


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("sum", {"sigma2": 1e-2}), ("union", {"mu": 10}), ("nested", {"delta": 0.75})],
    ids=list(CLASSES),
)
def test_combination_matches_cvxpy_on_repeated_rows_with_constraints(route, name, arguments):
    source, indices = np.r_[SOURCE, SOURCE[:9]], np.arange(33)
    problem = bl.Problem(
        source,
        np.r_[TARGET, SOURCE[:2]],
        CLASSES[name],
        bl.Heteroskedastic(NONNEGATIVE, 1.0 + (indices < 4)),
        source_weights=1.0 + indices % 3,
        exact=bl.Linear().select_columns(2),
        constraints=(source[:, 0] > 0, None, 0.5),
    )
    assert_matches_cvxpy(problem, **arguments)


@pytest.mark.parametrize("term_norm", [1, 2, np.inf])
def test_three_way_problem_matches_cvxpy(route, term_norm):
    problem = make_three_way_problem(SOURCE, TARGET, ENERGY, term_norm, bl.KL())
    solution = assert_matches_cvxpy(problem, sigma2=1e-2)
    assert np.linalg.norm(solution.term_deltas, term_norm) == pytest.approx(solution.delta)


def test_sum_of_multiples_has_the_frontier_of_one_class(route):
    problem = bl.Problem(SOURCE, TARGET, ENERGY + 2 * ENERGY, NONNEGATIVE)
    single = bl.Problem(SOURCE, TARGET, 3 * ENERGY, NONNEGATIVE)
    solution, expected = pickle.loads(pickle.dumps(problem.solve(ess=12))), single.solve(ess=12)
    assert solution.solver == "mixture Newton"
    assert solution.ratio_at(TARGET) == pytest.approx(expected.ratio_at(TARGET), abs=1e-5)
    assert np.ptp(solution.f(TARGET) - expected.f(TARGET)) < 1e-5
    assert problem.delta_min == pytest.approx(single.delta_min)
    middle = problem.frontier(3)[1]
    assert middle.delta == pytest.approx(single.solve(mu=middle.mu).delta, rel=1e-3)


def test_linear_part_that_balances_exactly_acts_as_a_constraint(counts):
    source, target = oracle.make_normal_samples(450, 100, d=6)
    solution = bl.Problem(source, target, bl.Linear() + bl.RKHS(), bl.KL()).solve(sigma2=1e-3)
    expected = bl.Problem(source, target, bl.RKHS(), bl.KL(), exact=bl.Linear()).solve(sigma2=1e-3)
    assert solution.weights == pytest.approx(expected.weights, abs=1e-5)
    assert counts["solves"] <= 3


def test_terms_that_balance_the_same_feature_share_its_multiplier(counts):
    function_class = bl.Linear(coef_norm=np.inf)
    problem = make_three_way_problem(
        SOURCE * [1, 30, 900], TARGET * [1, 30, 900], function_class, 2
    )
    assert problem.solve(sigma2=1.0).solver == "mixture Newton"
    assert counts["solves"] <= 10


@pytest.mark.parametrize(
    ("term_norm", "max_solves", "max_factorizations"), [(1, 9, 6), (np.inf, 9, 9)]
)
def test_unequal_arms_need_few_solves_and_factorizations(
    counts, term_norm, max_solves, max_factorizations
):
    first, second = bl.bench.shifted_normals(320, 80, d=10)
    problem = make_three_way_problem(first, second, ENERGY, term_norm)
    assert problem.solve(sigma2=2e-6).solver == "mixture Newton"
    assert counts["solves"] <= max_solves
    assert counts["factorizations"] <= max_factorizations


def test_cvxpy_solves_what_the_mixture_solver_cannot_certify(monkeypatch):
    monkeypatch.setattr(mixture_solver, "_MAX_ITERATIONS", 1)
    monkeypatch.setattr(NormTree, "solve_model", lambda *_: (np.ones(2), np.ones(2)))
    problem = bl.Problem(SOURCE, TARGET, CLASSES["sum"], NONNEGATIVE)
    assert problem.solve(sigma2=1e-2).solver == "CLARABEL"
    assert problem.frontier(3)[1].solver == "CLARABEL"
