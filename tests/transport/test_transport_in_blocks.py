"""Lipschitz without a stored cost matrix: the same results, in little memory."""

import pickle
import threading
import tracemalloc

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from scipy.stats import wasserstein_distance

import balancing as bl
from balancing.bench import shifted_normals
from balancing.classes import metric_space
from balancing.transport import costs, fixed_marginals, pivot_loop, pricing
from balancing.transport.metrics import Metric
from balancing.transport.shortlist import Shortlist
from balancing.utils import memory


def compute_sqrt_cityblock(a, b):
    return np.sqrt(cdist(a, b, "cityblock"))


def patch_size_thresholds(monkeypatch):
    """Make small problems take every branch that large ones do."""
    monkeypatch.setattr(costs, "fits_in_memory", lambda size: False)
    monkeypatch.setattr(costs, "_BLOCK_ENTRIES", 1)
    monkeypatch.setattr(costs, "_MIN_BLOCK_ROWS", 3)
    monkeypatch.setattr(costs, "_BLOCKS_PER_BATCH", 4)
    monkeypatch.setattr(costs, "_MIN_COMPILED_ENTRIES", 0)
    monkeypatch.setattr(pricing, "_MIN_PARALLEL_PAIRS", 0)
    monkeypatch.setattr(pricing, "_MIN_LONG_LIST_PAIRS", 0)
    monkeypatch.setattr(pivot_loop, "_NODE_VISITS_PER_CALL", 0)
    monkeypatch.setattr(fixed_marginals, "_MAX_POT_PAIRS", 0)


@pytest.fixture
def blocked_costs(monkeypatch):
    patch_size_thresholds(monkeypatch)


@pytest.fixture(scope="module", autouse=True)
def compiled_functions():
    """Load the compiled functions, so that the many small problems here use them too."""
    bl.Problem(*shifted_normals(3000, 100), bl.Lipschitz()).solve(mu=10)


def make_grid_samples(n, m):
    """Make samples with many tied distances, and rows repeated within and between them."""
    rng = np.random.default_rng(0)
    return rng.integers(0, 5, (n, 3)).astype(float), rng.integers(1, 6, (m, 3)).astype(float)


@pytest.mark.parametrize("norm", ["euclidean", "cityblock", "chebyshev"])
@pytest.mark.parametrize("offset", [0, 1e9])
def test_computed_costs_match_cdist(blocked_costs, norm, offset):
    x, z = (rows + offset for rows in shifted_normals(700, 23, 5))
    expected, computed = cdist(z, x, norm), costs.ComputedCosts(Metric(norm), z, x)
    np.testing.assert_allclose(computed.to_stored().read_block(slice(None)), expected, rtol=1e-15)
    rows, columns = np.arange(100) % 23, 7 * np.arange(100)
    np.testing.assert_allclose(
        computed.take_entries(rows, columns), expected[rows, columns], rtol=1e-15
    )
    assert expected.max() <= computed.upper_bound <= 3 * expected.max()


@pytest.mark.parametrize(
    ("rows", "metric", "divergence", "formulation"),
    [
        (shifted_normals(300, 101, 4), "euclidean", bl.ChiSquared(), {"mu": 1}),
        (shifted_normals(50, 201, 2), "euclidean", bl.KL(), {"sigma2": 0.1}),
        (shifted_normals(300, 101, 4), "cityblock", bl.ChiSquared(), {"ess": 150}),
        (shifted_normals(300, 101, 4), "chebyshev", bl.KL(), {"delta": 0.7}),
        (shifted_normals(300, 101, 4), "canberra", bl.Bounded(bl.KL(), 0.3, 2), {"mu": 30}),
        (shifted_normals(300, 101, 4), compute_sqrt_cityblock, bl.ChiSquared(), {"mu": 5}),
        (make_grid_samples(300, 200), "cityblock", bl.ChiSquared(), {"mu": 2}),
        (make_grid_samples(300, 200), "hamming", bl.KL(), {"sigma2": 0}),
    ],
)
def test_blocked_costs_match_stored_costs(monkeypatch, rows, metric, divergence, formulation):
    def solve_and_audit():
        problem = bl.Problem(*rows, bl.Lipschitz(metric=metric), divergence)
        return problem.solve(**formulation), problem.audit(np.exp(rows[0][:, 0] / 9))

    stored, stored_audit = solve_and_audit()
    patch_size_thresholds(monkeypatch)
    blocked, blocked_audit = solve_and_audit()
    assert blocked.certified
    assert blocked.weights == pytest.approx(stored.weights, abs=1e-7)
    assert blocked.delta == pytest.approx(stored.delta, rel=1e-8)
    assert blocked_audit.delta == pytest.approx(stored_audit.delta, rel=1e-12)
    assert blocked_audit.best_delta == pytest.approx(stored_audit.best_delta, rel=1e-7)


@pytest.mark.parametrize("rows", [shifted_normals(25, 14, 3), make_grid_samples(25, 14)])
@pytest.mark.parametrize("divergence", [bl.ChiSquared(), bl.KL()], ids=str)
def test_blocked_costs_match_conic_solver(blocked_costs, rows, divergence):
    problem = bl.Problem(*rows, bl.Lipschitz(radius=2), divergence)
    actual, expected = problem.solve(mu=2), problem.solve(mu=2, solver="CLARABEL")
    assert actual.primal_value == pytest.approx(expected.primal_value, rel=1e-6)
    assert actual.weights == pytest.approx(expected.weights, abs=2e-3)


@pytest.mark.parametrize("offset", [0, 1e9])
def test_frontier_endpoints_match_assignment_and_nearest_neighbors(blocked_costs, offset):
    x, z = (rows + offset for rows in shifted_normals(120, 120, 3))
    distances, problem = cdist(z, x), bl.Problem(x, z, bl.Lipschitz())
    assignment_cost = distances[linear_sum_assignment(distances)].mean()
    assert problem.delta_max == pytest.approx(assignment_cost, rel=1e-12)
    f = problem.solve(mu=0).f
    assert f(z).mean() - f(x).mean() == pytest.approx(assignment_cost, rel=1e-12)
    assert problem.delta_min == pytest.approx(distances.min(axis=1).mean(), rel=1e-12)
    match_counts = np.bincount(distances.argmin(axis=1), minlength=120)
    assert problem.solve(sigma2=0).weights == pytest.approx(match_counts, abs=1e-9)


def test_ipm_of_signed_weights_on_collinear_rows_matches_univariate_distance(blocked_costs):
    x, z = (rows[:, 0] for rows in shifted_normals(150, 60, 1))
    r = (1 - x) / (1 - x).sum()
    demand, supply = np.append(np.full(60, 1 / 60), np.maximum(-r, 0)), np.maximum(r, 0)
    expected = supply.sum() * wasserstein_distance(np.append(z, x), x, demand, supply)
    problem = bl.Problem(np.outer(x, [3, 4]), np.outer(z, [3, 4]), bl.Lipschitz())
    assert problem.ipm(r) == pytest.approx(5 * expected, rel=1e-12)


def test_dual_function_is_lipschitz_on_new_rows_and_reproduces_ratio(blocked_costs):
    x, z = shifted_normals(200, 70, 3)
    solution = pickle.loads(pickle.dumps(bl.Problem(x, z, bl.Lipschitz(radius=2)).solve(mu=1)))
    rows = np.concatenate([x, 2 * z])
    values = solution.f(rows)
    assert (values[:, None] - values <= 2 * cdist(rows, rows) + 1e-12).all()
    assert solution.ratio_at(x) == pytest.approx(solution.ratio, abs=1e-10)


def test_custom_metric_is_called_from_one_thread(blocked_costs):
    thread_ids = set()

    def compute_distances(a, b):
        thread_ids.add(threading.get_ident())
        return cdist(a, b)

    x, z = shifted_normals(200, 70, 3)
    bl.Problem(x, z, bl.Lipschitz(metric=compute_distances)).solve(mu=3).f(x)
    assert thread_ids == {threading.get_ident()}


def test_blocked_solve_uses_under_a_fifth_of_cost_matrix_memory(monkeypatch):
    monkeypatch.setattr(costs, "fits_in_memory", lambda size: False)
    monkeypatch.setattr(costs, "_BLOCK_ENTRIES", 2**16)
    monkeypatch.setattr(costs, "_MIN_COMPILED_ENTRIES", np.inf)
    monkeypatch.setattr(costs, "_BLOCKS_PER_BATCH", 4)
    x, z = shifted_normals(3000, 2000, 6)
    problem = bl.Problem(x, z, bl.Lipschitz())
    tracemalloc.start()
    try:
        solution = problem.solve(mu=10)
        solution.ratio_at(x)
        assert problem.ipm(solution.weights) == pytest.approx(solution.delta, rel=1e-10)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * len(x) * len(z) / 5


def test_candidate_list_larger_than_memory_raises_input_error(monkeypatch):
    monkeypatch.setattr(memory, "_UNCHECKED_BYTES", 0)
    monkeypatch.setattr(memory, "get_available_bytes", lambda: 1e5)
    problem = bl.Problem(*shifted_normals(2000, 1000), bl.Lipschitz())
    for call in (lambda: problem.solve(mu=1), lambda: problem.delta_max):
        with pytest.raises(bl.InputError, match=r"GB of memory.*source or target"):
            call()


def test_shortlist_gives_exact_c_transforms_or_none():
    x, z = shifted_normals(400, 200, 6)
    distances, rng = cdist(z, x), np.random.default_rng(0)
    reference = np.append(np.zeros(400), distances.min(axis=1))
    shortlist = Shortlist.from_values(costs.StoredCosts(distances), reference, 0.0)
    outcomes = set()
    for noise in (0.0, 0.05, 0.1, 0.3, 1.0, 5.0):
        values = noise * rng.normal(size=400)
        transforms = shortlist.compute_c_transforms(values, 2.0)
        outcomes.add(transforms is None)
        if transforms is not None:
            expected = (values + 2 * distances).min(axis=1)
            np.testing.assert_array_equal(transforms[0], expected)
            expected = (expected[:, None] - 2 * distances).max(axis=0).clip(values.min())
            np.testing.assert_array_equal(transforms[1], expected)
    assert outcomes == {False, True}


def test_frontier_reads_all_pairs_less_than_twice_per_point(monkeypatch):
    calls = []
    for module, name in (
        (pricing, "price_edges"),
        (metric_space, "compute_c_transforms"),
        (metric_space, "solve_transport"),
    ):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *x, f=function: calls.append(f) or f(*x))
    x, z = shifted_normals(400, 400, 10)
    problem, distances = bl.Problem(x, z, bl.Lipschitz()), cdist(z, x)
    frontier = problem.frontier(50)
    assert len(calls) < 100
    assert fixed_marginals.solve_transport not in calls
    expected, f = distances[linear_sum_assignment(distances)].mean(), frontier.f_max
    assert problem.delta_max == frontier[0].delta == pytest.approx(expected, rel=1e-12)
    assert f(z).mean() - f(x).mean() == pytest.approx(expected, rel=1e-12)
