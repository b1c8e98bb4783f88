"""Each entry of docs/gallery.md solves its published objective, which is restated here."""

import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize_scalar
from scipy.spatial.distance import cdist
from scipy.stats import chi2, foldnorm

import balancing as bl

PAGE = Path(__file__).parents[2] / "docs" / "gallery.md"
CODE_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
INTRODUCTION, *SECTIONS = PAGE.read_text(encoding="utf-8").split("\n## ")
ENTRIES = {text.partition("\n")[0]: "".join(CODE_BLOCK.findall(text)) for text in SECTIONS}
TESTED_TITLES = set()


def use_entry(title):
    """Pass the variables of the entry with this title to the test, as the `entry` fixture."""
    TESTED_TITLES.add(title)
    return pytest.mark.parametrize("entry", [title], indirect=True, ids=["page"])


@pytest.fixture
def entry(request):
    namespace = {}
    for code in [*CODE_BLOCK.findall(INTRODUCTION), ENTRIES[request.param]]:
        exec(compile(code, PAGE.name, "exec"), namespace)
    return SimpleNamespace(**namespace)


def solve_program(objective, constraints):
    program = cp.Problem(cp.Minimize(objective), constraints)
    program.solve("CLARABEL", tol_gap_abs=1e-11, tol_gap_rel=1e-11, tol_feas=1e-11)
    assert program.status == cp.OPTIMAL
    return program.value


def solve_on_simplex(objective, r, *constraints):
    return solve_program(objective, [r >= 0, cp.sum(r) == 1, *constraints])


def assert_weights_match(weights, r):
    assert weights == pytest.approx(len(r) * r, abs=1e-4)


def compute_gaussian_kernel(a, b, bandwidth):
    return np.exp(-cdist(a, b, "sqeuclidean") / (2 * bandwidth**2))


def center_distances(rows):
    distances = cdist(rows, rows)
    return distances - distances.mean(axis=0) - distances.mean(axis=1)[:, None] + distances.mean()


def build_energy_distance(rows, difference):
    """Return −ν′Dν. Centering D makes it convex, and changes nothing if ν sums to 0."""
    return cp.quad_form(difference, cp.psd_wrap(-center_distances(rows)))


def build_transport(source, target):
    """Return the source marginal, the cost and the constraints of a free transport plan."""
    plan = cp.Variable((len(source), len(target)), nonneg=True)
    r = cp.Variable(len(source))
    constraints = [cp.sum(plan, axis=1) == r, cp.sum(plan, axis=0) == 1 / len(target)]
    return r, cp.sum(cp.multiply(cdist(source, target), plan)), constraints


def test_every_entry_is_tested_and_has_at_most_ten_lines():
    assert set(ENTRIES) == TESTED_TITLES
    for title, code in ENTRIES.items():
        lines = code.splitlines()
        assert 0 < len(lines) <= 10, title
        assert max(map(len, lines)) <= 100, title


@use_entry("Approximate residual balancing")
def test_residual_balancing_matches_quadratic_program(entry):
    r, max_imbalance = cp.Variable(entry.n), cp.Variable()
    imbalance = entry.treated.mean(axis=0) - entry.controls.T @ r
    objective = (1 - entry.zeta) * cp.sum_squares(r) + entry.zeta * max_imbalance**2
    upper = entry.n ** (-2 / 3)
    solve_on_simplex(objective, r, cp.abs(imbalance) <= max_imbalance, r <= upper)
    assert r.value.max() == pytest.approx(upper)
    assert_weights_match(entry.solution.weights, r.value)
    correction = imbalance.value @ entry.lasso.coef_
    assert entry.att == pytest.approx(entry.y1.mean() - r.value @ entry.y0 - correction, abs=1e-5)


@use_entry("Multilevel calibration")
def test_multilevel_calibration_matches_quadratic_program(entry):
    def build_design(rows):
        a, b, c = rows.T.astype(float)
        return np.column_stack([a, b, c, a * b, a * c, b * c, a * b * c])

    weights = cp.Variable(entry.n, nonneg=True)
    target_counts = entry.n * build_design(entry.population).mean(axis=0)
    errors = build_design(entry.sample).T @ weights - target_counts
    imbalance = cp.sum_squares(errors[3:6]) / 3 + errors[6] ** 2
    objective = imbalance + entry.penalty * cp.sum_squares(weights - 1)
    solve_program(objective, [errors[:3] == 0, cp.sum(weights) == entry.n])
    assert entry.solution.weights[0] == pytest.approx(weights.value, abs=1e-4)


@use_entry("Partially pooled subgroup weights")
def test_partially_pooled_weights_match_quadratic_program(entry):
    x, is_treated = entry.x, entry.is_treated
    gamma = cp.Variable(len(x))  # In each subgroup, it sums to the number of treated rows.
    difference = gamma - is_treated
    objective, constraints = 0, [gamma >= 0, gamma[is_treated] == 0, x.T @ difference == 0]
    for rows in entry.subgroups:
        objective += cp.sum_squares(x[rows].T @ difference[rows])
        objective += entry.penalty / rows.sum() * cp.sum_squares(gamma[rows])
        constraints.append(cp.sum(difference[rows]) == 0)
    solve_program(objective, constraints)
    for weights, rows in zip(entry.solution.weights, entry.subgroups, strict=True):
        assert_weights_match(weights, gamma.value[rows & ~is_treated] / is_treated[rows].sum())


@use_entry("Synthetic control")
def test_synthetic_control_matches_quadratic_program(entry):
    r = cp.Variable(len(entry.donors))
    value = solve_on_simplex(cp.sum_squares(entry.unit[0] - entry.donors.T @ r), r)
    assert_weights_match(entry.solution.weights, r.value)
    assert entry.solution.delta**2 == pytest.approx(value)


@use_entry("Penalized synthetic control")
def test_penalized_synthetic_control_matches_quadratic_program(entry):
    r = cp.Variable(len(entry.donors))
    cost = entry.penalty * cdist(entry.unit, entry.donors, "sqeuclidean")[0] @ r
    value = solve_on_simplex(cp.sum_squares(entry.unit[0] - entry.donors.T @ r) + cost, r)
    assert_weights_match(entry.solution.weights, r.value)
    assert entry.solution.primal_value == pytest.approx(value)


@use_entry("Kernel optimal matching with unequal variances")
def test_kernel_optimal_matching_matches_quadratic_program(entry):
    kernel, r = partial(compute_gaussian_kernel, bandwidth=1.5), cp.Variable(entry.n)
    squared_mmd = (
        cp.quad_form(r, cp.psd_wrap(kernel(entry.controls, entry.controls)))
        - 2 * kernel(entry.controls, entry.treated).mean(axis=1) @ r
        + kernel(entry.treated, entry.treated).mean()
    )
    value = solve_on_simplex(entry.gamma**2 * squared_mmd + entry.variances @ r**2, r)
    assert_weights_match(entry.solution.weights, r.value)
    assert entry.worst_case_mse == pytest.approx(value)


@use_entry("Average derivative")
def test_average_derivative_matches_closed_form(entry):
    bandwidth, row_count = 3.0, len(entry.rows)
    gram = 10**2 * compute_gaussian_kernel(entry.rows, entry.rows, bandwidth)
    embedding = (gram * np.subtract.outer(entry.dose, entry.dose)).mean(axis=1) / bandwidth**2
    hessian, ones = gram + entry.noise_variance * np.eye(row_count), np.ones((row_count, 1))
    r = np.linalg.solve(np.block([[hessian, ones], [ones.T, 0]]), np.r_[embedding, 0])[:-1]
    assert_weights_match(entry.solution.weights, r)
    assert entry.average_derivative == pytest.approx(r @ entry.y)


@use_entry("Three-way energy balancing")
def test_energy_balancing_matches_quadratic_program(entry):
    x, is_treated = entry.x, entry.is_treated
    r = cp.Variable(len(x), nonneg=True)
    r0, r1 = cp.multiply(~is_treated, r), cp.multiply(is_treated, r)
    differences = r0 - 1 / len(x), r1 - 1 / len(x), r0 - r1
    energy = sum(build_energy_distance(x, difference) for difference in differences)
    solve_program(energy + entry.penalty / 2 * cp.sum_squares(r), [r0.sum() == 1, r1.sum() == 1])
    assert_weights_match(entry.solution.weights[0], r.value[~is_treated])
    assert_weights_match(entry.solution.weights[1], r.value[is_treated])
    expected = r0.value @ entry.y, r1.value @ entry.y
    assert (entry.control_mean, entry.treated_mean) == pytest.approx(expected, abs=1e-5)


@use_entry("Distance-covariance weights")
def test_distance_covariance_weights_match_quadratic_program(entry):
    dose, x, r = entry.dose[:, None], entry.x, cp.Variable(len(entry.x))
    objective = (
        cp.quad_form(r, cp.psd_wrap(center_distances(dose) * center_distances(x)))
        + entry.c * build_energy_distance(dose, r - 1 / len(x))
        + (1 - entry.c) * build_energy_distance(x, r - 1 / len(x))
        + entry.penalty * cp.sum_squares(r)
    )
    value = solve_on_simplex(objective, r)
    assert_weights_match(entry.solution.weights, r.value)
    assert entry.solution.primal_value + entry.penalty / len(x) == pytest.approx(value)


@use_entry("Optimal transport weights")
def test_transport_weights_match_quadratic_program_and_nearest_neighbors(entry):
    r, cost, constraints = build_transport(entry.controls, entry.treated)
    solve_program(cost**2 + entry.penalty * cp.sum_squares(r), constraints)
    assert_weights_match(entry.solution.weights, r.value)
    neighbors = cdist(entry.treated, entry.controls).argmin(axis=1)
    match_counts = np.bincount(neighbors, minlength=entry.n)
    assert_weights_match(entry.matching.weights, match_counts / len(entry.treated))


@use_entry("Empirical likelihood")
def test_empirical_likelihood_matches_exponential_cone_program(entry):
    weights = cp.Variable(entry.n)
    constraints = [cp.sum(weights) == entry.n, (entry.controls - entry.theta).T @ weights == 0]
    statistic = solve_program(-2 * cp.sum(cp.log(weights)), constraints)
    assert entry.solution.weights == pytest.approx(weights.value, abs=1e-4)
    assert (entry.statistic, entry.p_value) == pytest.approx((statistic, chi2.sf(statistic, 3)))


@use_entry("Shortest confidence interval under a Lipschitz class")
def test_shortest_interval_matches_search_over_quadratic_programs(entry):
    r, cost, constraints = build_transport(entry.controls, entry.treated)

    def compute_half_length(log_penalty):
        solve_program(cost + np.exp(log_penalty) * cp.sum_squares(r), constraints)
        se = np.sqrt(entry.noise_variance * (r.value @ r.value + 1 / len(entry.treated)))
        return se * foldnorm.ppf(0.95, 0.5 * cost.value / se)

    optimum = minimize_scalar(compute_half_length, bounds=(-3, 5), options={"xatol": 1e-4})
    half_length = compute_half_length(optimum.x)
    att = entry.y1.mean() - r.value @ entry.y0
    assert entry.upper - entry.lower == pytest.approx(2 * half_length, abs=1e-7)
    expected = att - half_length, att, att + half_length
    assert (entry.lower, entry.att, entry.upper) == pytest.approx(expected, abs=1e-4)


def read_lalonde(path, education_column):
    """Return the standardized covariates, the treatment indicator and the earnings in 1978."""
    table = pd.read_csv(path)
    covariates = table[["age", education_column, "re74", "re75"]]
    x = (covariates - covariates.mean()) / covariates.std()
    return x.to_numpy(), table["treat"].to_numpy() == 1, table["re78"].to_numpy()


def solve_energy_kkt_system(x, is_treated, coefficients, penalty):
    """Solve energy balancing to rounding error, by a primal-dual active-set method."""
    distances, arms = cdist(x, x), np.column_stack([~is_treated, is_treated]).astype(float)
    signs = arms @ np.transpose(coefficients)
    hessian = penalty * np.eye(len(x)) - 2 * distances * (signs @ signs.T)
    system = np.block([[hessian, arms], [arms.T, np.zeros((2, 2))]])
    right_side, is_free = np.r_[-2 * distances.mean(axis=1), 1, 1], np.ones(len(x) + 2, bool)
    for _ in range(10):
        z = np.zeros(len(x) + 2)
        z[is_free] = np.linalg.solve(system[is_free][:, is_free], right_side[is_free])
        is_violated = np.where(is_free, z < 0, system @ z < right_side)[:-2]
        if not is_violated.any():
            return z[:-2]
        is_free[:-2] ^= is_violated
    raise AssertionError("The active set did not converge in 10 iterations.")


@pytest.mark.parametrize(
    ("term_count", "expected_ate", "expected_ess"),
    [
        # WeightIt 2.0.0 is recorded as −678.79, but the KKT system's solution is −678.7847.
        (3, pytest.approx(-678.7847, abs=5e-5), pytest.approx((217.731, 90.146), abs=5e-4)),
        (2, pytest.approx(-606.3, abs=0.05), pytest.approx((294.10, 89.63), abs=5e-3)),
    ],
    ids=["three-way", "two-way"],
)
def test_lalonde_energy_balancing_matches_weightit(data, term_count, expected_ate, expected_ess):
    x, is_treated, y = read_lalonde(data / "lalonde" / "lalonde_614.csv", "educ")
    coefficients, energy = [[1, 0], [0, 1], [1, -1]][:term_count], bl.RKHS(bl.Energy())
    terms = [bl.ImbalanceTerm(energy, row, x if sum(row) else None) for row in coefficients]
    problem = bl.JointProblem([x[~is_treated], x[is_treated]], terms, bl.NonnegativeChiSquared())
    solution = problem.solve(sigma2=0.01 / (2 * len(x)))
    control_mean, treated_mean = solution.mean([y[~is_treated], y[is_treated]])
    r = solve_energy_kkt_system(x, is_treated, coefficients, penalty=0.01)
    exact_ate = np.where(is_treated, r, -r) @ y
    assert exact_ate == expected_ate
    assert treated_mean - control_mean == pytest.approx(exact_ate, abs=1e-6)
    assert solution.ess == expected_ess


def test_nsw_shortest_interval_matches_atehonest(data):
    x, is_treated, earnings = read_lalonde(data / "lalonde" / "nsw_dw.csv", "education")
    y = earnings / 1000
    problem = bl.Problem(x[~is_treated], x[is_treated], bl.Lipschitz(2))
    result = problem.minimize_interval_length(y[~is_treated], 40, extra_variance=40 / 185)
    att, half_length = y[is_treated].mean() - result.value, result.interval[1] - result.value
    expected = 1.724589, 1.895935, 0.800942
    assert (att, half_length, result.solution.delta) == pytest.approx(expected, abs=5e-7)
