"""The start from pairwise descent, and the reuse of factors and solutions between Newton steps."""

import subprocess
import sys
from collections import Counter

import numpy as np
import oracle
import pytest

import balancing as bl
from balancing.kernels.gram import FullGram, Gram
from balancing.solvers.kernel_newton import method, pairwise_descent
from balancing.solvers.kernel_newton.factorization import CholeskyFactorization
from balancing.solvers.kernel_newton.newton_step import NewtonStepper
from balancing.solvers.kernel_newton.operators import SketchOperator

ROW_COUNT = 600
SOURCE, TARGET = oracle.make_normal_samples(ROW_COUNT, 250, d=8, shift=0.2)
SIGMA2 = 5e-5 / ROW_COUNT
NONNEGATIVE = bl.NonnegativeChiSquared()
VARIANCES = np.exp(SOURCE[:, 0])


@pytest.fixture
def call_counts(monkeypatch):
    """Count Newton steps, sketches and factorizations, with the descent enabled on small inputs."""
    monkeypatch.setattr("balancing.classes.rkhs._MIN_PROBED_POINTS", 300)
    monkeypatch.setattr(method, "_MIN_DESCENT_SIZE", 300)
    counts = Counter()
    for name, owner, attribute in [
        ("steps", NewtonStepper, "take_full_step"),
        ("sketches", SketchOperator, "__init__"),
        ("factorizations", CholeskyFactorization, "__init__"),
    ]:

        def count_call(*arguments, name=name, original=getattr(owner, attribute)):  # noqa: B008
            counts[name] += 1
            return original(*arguments)

        monkeypatch.setattr(owner, attribute, count_call)
    return counts


def compute_dual_values(kernel, weights, target=TARGET):
    nu = np.append(-weights / ROW_COUNT, np.full(len(target), 1 / len(target)))
    matrix = oracle.compute_kernel_matrix(kernel, np.vstack([SOURCE, target]))
    return 2 / SIGMA2 * matrix[:ROW_COUNT] @ nu


@pytest.mark.parametrize("kernel", [bl.Gaussian(2.0), bl.Energy()], ids=repr)
@pytest.mark.parametrize(
    ("divergence", "variances", "target"),
    [
        (NONNEGATIVE, 1, TARGET),
        (NONNEGATIVE, 1, np.vstack([SOURCE[::2], TARGET])),
        (bl.Bounded(bl.ChiSquared(), 0.1, 5), 1, TARGET),
        (bl.Heteroskedastic(NONNEGATIVE, VARIANCES), VARIANCES, TARGET),
    ],
    ids=["nonnegative", "shared rows", "bounded", "heteroskedastic"],
)
def test_descent_leaves_few_newton_steps(call_counts, kernel, divergence, variances, target):
    w = bl.Problem(SOURCE, target, bl.RKHS(kernel), divergence).solve(sigma2=SIGMA2).ratio
    assert call_counts["steps"] <= 7
    assert not call_counts["sketches"]
    # KKT condition: no transfer of weight between two rows decreases the objective.
    slope = 2 * variances * w - compute_dual_values(kernel, w, target)
    lower, upper = divergence.domain
    assert slope[w > lower + 1e-9].max() - slope[w < upper - 1e-9].min() < 1e-4


def test_descent_respects_linear_constraints(call_counts):
    constraints = (SOURCE[:, 0] < -1, 0.3, None)
    arguments = SOURCE, TARGET, bl.RKHS(bl.Energy()), NONNEGATIVE, None, None, bl.Linear()
    w = bl.Problem(*arguments, constraints).solve(sigma2=SIGMA2).ratio
    assert call_counts["steps"] <= 5
    assert not call_counts["sketches"]
    assert w @ SOURCE / ROW_COUNT == pytest.approx(TARGET.mean(axis=0), abs=1e-8)
    assert np.mean(w * constraints[0]) == pytest.approx(0.3)
    columns = np.c_[np.ones(ROW_COUNT), SOURCE, constraints[0]]
    slope = 2 * w - compute_dual_values(bl.Energy(), w)
    slope -= columns @ np.linalg.lstsq(columns[w > 0], slope[w > 0])[0]
    assert np.abs(slope[w > 0]).max() < 1e-3
    assert slope.min() > -1e-3


def test_newton_takes_over_if_descent_misses_tight_tolerance():
    rng = np.random.default_rng(6)
    source = np.exp(rng.normal(size=(1000, 2)))
    target = np.exp(0.8 * rng.normal(size=(200, 2)) + 0.3)
    divergence, in_group = bl.Bounded(bl.ChiSquared(), 0.9, 1.1), np.arange(1000) % 4 == 0
    problem = bl.Problem(
        source, target, bl.RKHS(bl.Energy()), divergence, constraints=(in_group, 0.25, 0.25)
    )
    assert problem.solve(sigma2=1e-7, tol=1e-9).mean(in_group) == pytest.approx(0.25, abs=1e-9)


def test_sketch_takes_over_if_descent_rows_do_not_fit(call_counts, monkeypatch):
    problem = bl.Problem(SOURCE, TARGET, bl.RKHS(bl.Energy()), NONNEGATIVE)
    expected = problem.solve(sigma2=SIGMA2).weights
    monkeypatch.setattr(pairwise_descent, "count_cacheable_items", lambda *_: 200)
    assert problem.solve(sigma2=SIGMA2).weights == pytest.approx(expected, abs=1e-6)
    assert call_counts["sketches"] == 1


def test_prediction_saves_newton_steps_along_frontier(call_counts, monkeypatch):
    problem = bl.Problem(SOURCE, TARGET, bl.RKHS(bl.Gaussian(3.0)), NONNEGATIVE)
    assert problem.delta_min > 0
    call_counts.clear()
    problem.frontier(40)
    predicted_count = call_counts.pop("steps")
    monkeypatch.setattr(method, "predict_state", lambda previous, last, ridge: last)
    problem.frontier(40)
    assert predicted_count < 0.85 * call_counts["steps"]


@pytest.mark.parametrize("changes", [[], [3], [401], [3, 50, 399, 401, 500]], ids=str)
def test_updated_factor_solves_system_of_new_rows(changes):
    kernel, shift = bl.Gaussian(2.0), 1e-4 * VARIANCES
    base = np.arange(400)
    factorization = CholeskyFactorization(Gram(FullGram(kernel, SOURCE)), base, shift[base])
    factorization.make_updated_inverse(np.arange(1, 402), shift[1:402])
    free = np.setxor1d(base, np.array(changes, int))
    matrix = oracle.compute_kernel_matrix(kernel, SOURCE[free]) + np.diag(shift[free])
    solution = factorization.make_updated_inverse(free, shift[free])(SOURCE[free])
    assert solution == pytest.approx(np.linalg.solve(matrix, SOURCE[free]), abs=1e-8)
    assert factorization.make_updated_inverse(free, 2 * shift[free]) is None


def test_small_kernel_problem_does_not_import_numba():
    code = (
        "import sys, balancing as bl; rows = bl.bench.shifted_normals(900, 200); "
        "bl.Problem(*rows, bl.RKHS(bl.Energy()), bl.NonnegativeChiSquared()).solve(sigma2=1e-8); "
        "print('numba' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_over_relaxation_shortens_descent_that_needs_no_factor(call_counts, monkeypatch):
    problem = bl.Problem(
        *oracle.make_normal_samples(1200, 800, d=10, shift=0.1), bl.RKHS(bl.Energy()), NONNEGATIVE
    )
    rounds = []
    monkeypatch.setattr(pairwise_descent, "report_progress", rounds.append)
    problem.solve(sigma2=SIGMA2)
    relaxed_count = len(rounds)
    assert not call_counts
    monkeypatch.setattr(pairwise_descent, "_RELAXATION", 1.0)
    problem.solve(sigma2=SIGMA2)
    assert relaxed_count < 0.8 * (len(rounds) - relaxed_count)


def test_newton_steps_do_not_cycle_on_clustered_rows(call_counts):
    rng = np.random.default_rng(0)
    centers = rng.normal(scale=4, size=(8, 10))
    source, target = (centers[rng.choice(8, n)] + rng.normal(size=(n, 10)) / 3 for n in (1200, 300))
    bl.Problem(source, target, bl.RKHS(), bl.KL()).solve(sigma2=1e-6)
    assert call_counts["steps"] <= 25
