"""`Linear` with more columns than rows, against Clarabel, linear programs and closed forms."""

import tracemalloc
from unittest.mock import Mock

import numpy as np
import oracle
import pytest
from scipy.optimize import linprog
from scipy.sparse import csr_array

import balancing as bl

NONNEGATIVE = bl.NonnegativeChiSquared()
SOURCE, TARGET = oracle.make_normal_samples(12, 8, d=60, shift=0.2)
MEAN = TARGET.mean(0)


@pytest.fixture
def iterations(monkeypatch):
    """Count the interior-point iterations, and disable the fallback to the dual."""
    monkeypatch.setattr("balancing.solvers.row_space.method.count_iteration", counter := Mock())
    monkeypatch.setattr("balancing.solvers.row_space.solver._FALLBACK_BYTES_PER_ENTRY", np.inf)
    return counter


@pytest.mark.parametrize("coef_norm", [1, 2, np.inf])
@pytest.mark.parametrize(
    ("name", "divergence"),
    [("delta", NONNEGATIVE), ("mu", bl.Bounded(bl.KL(), 0.5, 2)), ("sigma2", bl.ChiSquared())],
    ids=["delta", "mu", "sigma2"],
)
def test_wide_solution_matches_clarabel(iterations, coef_norm, name, divergence):
    problem = bl.Problem(SOURCE, TARGET, bl.Linear(2, coef_norm), divergence, np.arange(1, 13))
    unit = problem.delta_max
    parameter = {name: {"delta": 0.95 * unit, "mu": 20 / unit, "sigma2": unit**2 / 20}[name]}
    solution, expected = (problem.solve(**parameter, solver=x) for x in ("auto", "CLARABEL"))
    assert solution.primal_value == pytest.approx(expected.primal_value, rel=1e-6)
    assert solution.weights == pytest.approx(expected.weights, abs=1e-3)
    assert iterations.call_count <= 22


@pytest.mark.usefixtures("iterations")
def test_wide_solution_with_constraints_and_repeated_rows_matches_clarabel():
    source = SOURCE[[*range(10), 0, 1]]
    # Row 2 is fixed, and only the second pair of equal rows differs in its constraints.
    divergence = bl.Bounded(NONNEGATIVE, 0.5 * (np.arange(12) == 2), [3, 3, 0.5] + [3] * 9)
    constraints = np.eye(12)[[1, 3]], [0.15, -np.inf], [0.3, 0.02]
    options = {"exact": bl.Linear().select_columns([0]), "constraints": constraints}
    problem = bl.Problem(source, TARGET, bl.Linear(coef_norm=1), divergence, **options)
    solution, expected = (problem.solve(mu=5, solver=x) for x in ("auto", "CLARABEL"))
    assert solution.weights == pytest.approx(expected.weights, abs=1e-3)
    assert solution.weights[0] == solution.weights[10]


@pytest.mark.parametrize("fraction", [0, 0.9])
@pytest.mark.parametrize("divergence", [bl.KL(), bl.ChiSquared(), bl.CressieRead(0)], ids=repr)
def test_infeasible_delta_reports_minimum_of_linear_program(iterations, divergence, fraction):
    rows, lower = np.c_[np.r_[SOURCE.T, -SOURCE.T], -np.ones(120)], divergence.domain[0]
    program = np.eye(13)[-1], rows, np.r_[MEAN, -MEAN], [[1] * 12 + [0]], [1], (lower, None)
    expected = linprog(*program).fun
    problem = bl.Problem(SOURCE, TARGET, bl.Linear(coef_norm=1), divergence)
    with pytest.raises(bl.InfeasibleError, match="is under delta_min") as error:
        problem.solve(delta=fraction * expected)
    assert error.value.delta_min == pytest.approx(expected, rel=1e-8)
    assert iterations.call_count <= 35


@pytest.mark.usefixtures("iterations")
def test_minimum_ipm_with_ties_has_least_dispersion():
    # Many weights minimize the largest imbalance of these indicators.
    problem = bl.Problem(
        1.0 * (SOURCE > 0), 1.0 * (TARGET > 0), bl.Linear(coef_norm=1), NONNEGATIVE
    )
    expected = problem.solve(delta=problem.delta_min + 1e-8, solver="CLARABEL")
    assert problem.solve(sigma2=0).dispersion == pytest.approx(expected.dispersion, abs=1e-5)


@pytest.mark.usefixtures("iterations")
@pytest.mark.parametrize("convert", [np.asarray, csr_array], ids=["dense", "sparse"])
def test_exact_balance_recovers_mixture_of_source_rows(convert):
    source, r = 1.0 * (SOURCE > 0), np.arange(1, 13) / 78
    solution = bl.Problem(convert(source), [r @ source], bl.Linear(), bl.KL()).solve(delta=0)
    assert solution.weights == pytest.approx(12 * r, abs=1e-9)


@pytest.mark.parametrize("coef_norm", [1, 2, np.inf])
def test_delta_next_to_minimum_converges(iterations, coef_norm):
    problem = bl.Problem(SOURCE, TARGET, bl.Linear(coef_norm=coef_norm), NONNEGATIVE)
    delta = problem.delta_min + 1e-4 * (problem.delta_max - problem.delta_min)
    iterations.reset_mock()
    assert problem.solve(delta=delta).delta == pytest.approx(delta, rel=1e-9)
    assert iterations.call_count <= 22


def test_steps_do_not_stall_at_boundary_of_second_order_cone(iterations):
    problem = bl.Problem(SOURCE[:5], TARGET, bl.Linear(), bl.KL(), np.arange(1, 6))
    with pytest.raises(bl.InfeasibleError):
        problem.solve(delta=0.99 * problem.delta_min)
    assert iterations.call_count <= 25


def test_search_for_ess_restarts_from_previous_iterates(iterations):
    solution = bl.Problem(SOURCE, TARGET, bl.Linear(coef_norm=1), NONNEGATIVE).solve(ess=10)
    assert solution.ess == pytest.approx(10)
    assert iterations.call_count <= 60


def test_stalled_interior_point_method_falls_back_to_dual(monkeypatch):
    monkeypatch.setattr("balancing.solvers.row_space.method._MAX_ITERATIONS", 1)
    assert bl.Problem(SOURCE, TARGET, bl.Linear(), NONNEGATIVE).solve(mu=5).certified


def test_infeasible_delta_without_ray_does_not_fall_back_to_dual(monkeypatch):
    method = "balancing.solvers.row_space.method.RowSpaceMethod._find_infeasibility_proof"
    monkeypatch.setattr(method, Mock(return_value=None))
    monkeypatch.setattr("balancing.solvers.feature_newton.dual.count_iteration", counter := Mock())
    with pytest.raises(bl.InfeasibleError):
        bl.Problem(SOURCE, TARGET, bl.Linear(), NONNEGATIVE).solve(delta=0.1)
    assert not counter.called


def test_few_imbalanced_columns_of_square_matrix_use_dual(monkeypatch):
    monkeypatch.setattr("balancing.solvers.row_space.method.count_iteration", counter := Mock())
    problem = bl.Problem(*oracle.make_normal_samples(60, 30, d=60), bl.Linear(coef_norm=1))
    assert problem.solve(delta=0.9 * problem.delta_max).certified
    assert not counter.called


@pytest.mark.parametrize("coef_norm", [1, 2, np.inf])
def test_memory_is_linear_in_column_count(coef_norm):
    source, target = oracle.make_normal_samples(20, 10, d=3000)
    tracemalloc.start()
    problem = bl.Problem(source, target, bl.Linear(coef_norm=coef_norm), bl.KL())
    problem.solve(mu=1)
    with pytest.raises(bl.InfeasibleError, match="under delta_min"):
        problem.solve(delta=0)
    with pytest.raises(bl.InfeasibleError, match="more of exact"):
        bl.Problem(source, target, bl.Linear(), bl.KL(), exact=bl.Linear()).solve(mu=1)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 25 * source.nbytes  # A matrix of columns × columns would be 150 times.
