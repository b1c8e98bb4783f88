"""SciPy sparse input, against the same problem on dense arrays."""

import pickle
import tracemalloc

import numpy as np
import pytest
from scipy import sparse

import balancing as bl
from balancing.data.matrix import summarize_columns, validate_rows
from balancing.solvers.feature_newton import objective, sparse_hessian
from balancing.utils import memory


def make_rows(row_count, seed):
    """Return indicators, sparse counts, a column with a large offset, and one of zeros."""
    rng = np.random.default_rng(seed)
    indicators = np.eye(6)[rng.integers(6, size=row_count)]
    counts = rng.poisson(0.2, (row_count, 3)) * [1.0, -2.0, 0.5]
    return np.c_[indicators, counts, 1e6 + rng.normal(size=row_count), np.zeros(row_count)]


SOURCE, TARGET = make_rows(150, 0), make_rows(200, 1)
VARIANCES = np.linspace(1, 2, len(SOURCE))


@pytest.fixture(params=["direct", "iterative"])
def linear_solver(request, monkeypatch):
    if request.param == "iterative":
        monkeypatch.setattr(objective, "MAX_DIRECT_COLUMNS", 0)
        monkeypatch.setattr(sparse_hessian, "MAX_DIRECT_COLUMNS", 0)


def test_boolean_duplicates_combine_as_in_toarray():
    rows = sparse.csr_array(([True, True], [0, 0], [0, 2, 2, 2, 2]), (4, 2))
    assert validate_rows(rows, "x")[:].tolist() == [[1, 0], [0, 0], [0, 0], [0, 0]]


def test_ratio_at_reads_a_sparse_vector_as_one_row():
    source = sparse.csr_array(SOURCE)
    solution = bl.Problem(source, TARGET, bl.Linear(), bl.KL()).solve(sigma2=0.1)
    assert solution.ratio_at(source[3]) == pytest.approx(solution.ratio[3:4])


def test_block_of_lazy_product_does_not_copy_a_column_major_factor():
    right = np.ones((300, 300), order="F")
    product = validate_rows(sparse.eye_array(300), "x").multiply_lazily(right)
    tracemalloc.start()
    block = product[:2]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert block == pytest.approx(right[:2])
    assert peak_bytes < right.nbytes / 4


def test_operations_match_dense_array():
    rng = np.random.default_rng(0)
    shift, scale, weights = SOURCE[0], rng.normal(size=11), rng.dirichlet(np.ones(150))
    matrix = (validate_rows(sparse.coo_array(SOURCE), "x") - shift) / scale
    expected, vector = (SOURCE - shift) / scale, rng.normal(size=12)
    bordered = np.c_[np.ones(150), expected]
    gram = bordered.T * weights @ bordered
    assert matrix[:] == pytest.approx(expected)
    assert matrix @ vector[1:] == pytest.approx(expected @ vector[1:])
    assert weights @ matrix == pytest.approx(weights @ expected)
    assert matrix.multiply_gram(weights, vector) == pytest.approx(gram @ vector)
    assert matrix.multiply_lazily(gram[1:])[5:9] == pytest.approx(expected[5:9] @ gram[1:])
    submatrix = matrix.compute_gram(weights).to_array(np.array([1, 7, 9]))
    assert submatrix == pytest.approx(gram[np.ix_([0, 2, 8, 10], [0, 2, 8, 10])])
    mean = weights @ expected
    summary = mean, weights @ (expected - mean) ** 2, expected.min(axis=0), expected.max(axis=0)
    assert np.array(summarize_columns(matrix, weights)) == pytest.approx(np.array(summary))


@pytest.mark.usefixtures("linear_solver")
@pytest.mark.parametrize(
    ("coef_norm", "divergence", "tuning"),
    [
        pytest.param(2, bl.KL(), {"delta": 0}, id="exact"),
        pytest.param(2, bl.Heteroskedastic(bl.KL(), VARIANCES), {"sigma2": 0.1}, id="ridge"),
        pytest.param(2, bl.ChiSquared(), {"ess": 105}, id="ess"),
        pytest.param(1, bl.NonnegativeChiSquared(), {"delta": 0.02}, id="lasso"),
        pytest.param(np.inf, bl.Bounded(bl.KL(), 0.9, 1.1), {"mu": 1}, id="box"),
        pytest.param(1, bl.Bounded(bl.ChiSquared(), 0.95, 1.05), {"sigma2": 0}, id="delta_min"),
    ],
)
def test_solution_matches_dense_problem(coef_norm, divergence, tuning):
    arguments = bl.Linear(coef_norm=coef_norm), divergence, np.arange(150) % 20
    expected = bl.Problem(SOURCE, TARGET, *arguments).solve(**tuning)
    problem = bl.Problem(sparse.csc_matrix(SOURCE), sparse.lil_array(TARGET), *arguments)
    solution = pickle.loads(pickle.dumps(problem)).solve(**tuning)
    assert solution.delta == pytest.approx(expected.delta, abs=1e-7)
    if tuning != {"sigma2": 0}:
        assert solution.weights == pytest.approx(expected.weights, abs=1e-6)
    assert solution.f(sparse.csr_array(TARGET)) == pytest.approx(solution.f(TARGET), abs=1e-8)


@pytest.mark.usefixtures("linear_solver")
@pytest.mark.parametrize("function_class", [bl.Linear(), bl.RKHS()], ids=["Linear", "RKHS"])
def test_sparse_constraints_match_dense_constraints(function_class):
    def solve_problem(convert):
        constraints = convert(np.eye(150)[:20] + np.eye(150)[20:40]), 0.012, 0.014
        samples = convert(SOURCE[:, 6:10]), TARGET[:, 6:10]
        exact = bl.Linear().select_columns([0, 3])
        problem = bl.Problem(*samples, function_class, exact=exact, constraints=constraints)
        return problem.solve(sigma2=0.01)

    solution, expected = solve_problem(sparse.csr_array), solve_problem(np.asarray)
    assert solution.weights == pytest.approx(expected.weights, abs=1e-6)
    multipliers = expected.multipliers.constraints
    assert solution.multipliers.constraints == pytest.approx(multipliers, abs=1e-6)


def test_memory_is_linear_in_the_stored_entries():
    row_count, column_count = 6000, 1500
    codes = np.arange(row_count) % column_count
    source = sparse.eye_array(column_count, format="csr")[codes]
    weights = 1.0 + np.arange(column_count) % 2
    arguments = source, source[:column_count], bl.Linear(), bl.KL(), None, weights
    tracemalloc.start()
    problem = bl.Problem(*arguments, exact=bl.Linear(), constraints=(source.T, None, 1.0))
    solution = problem.solve(sigma2=1.0)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert solution.weights == pytest.approx(weights[codes] / 1.5)
    assert peak_bytes < row_count * column_count  # an eighth of one dense matrix


def test_other_classes_need_the_dense_matrix_to_fit(monkeypatch):
    monkeypatch.setattr(memory, "_UNCHECKED_BYTES", 0)
    monkeypatch.setattr(memory, "get_available_bytes", lambda: 1e3)
    with pytest.raises(bl.InputError, match=r"dense matrix of 150 rows.*Only Linear"):
        bl.Problem(sparse.csr_array(SOURCE), TARGET, bl.Lipschitz())


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        pytest.param(sparse.csr_array([[np.nan, 0.0]]), "1 missing or infinite", id="NaN"),
        pytest.param(sparse.csr_array([[1j, 0.0]]), "complex numbers", id="complex"),
        pytest.param(sparse.csr_array((0, 2)), "must have shape", id="empty"),
    ],
)
def test_invalid_sparse_input_is_rejected(rows, message):
    with pytest.raises(bl.InputError, match=f"source .*{message}"):
        bl.Problem(rows, np.ones((1, 2)), bl.Linear())
