import numpy as np
import pytest
from oracle import compute_kernel_matrix, make_normal_samples

import balancing as bl
from balancing.kernels import gram, submatrix_cache
from balancing.kernels.fit_sample import FitSample
from balancing.kernels.tiles import map_tiles
from balancing.utils.elementary import exponentiate, use_compiled_loops

KERNEL = bl.Gaussian(1.0)
POINTS, _ = make_normal_samples(300, 1)  # more than one tile
MATRIX = compute_kernel_matrix(KERNEL, POINTS)


@pytest.fixture(params=["stored", "row cache", "submatrix cache", "partial cache", "matrix-free"])
def operator(request, monkeypatch):
    if request.param == "row cache":
        monkeypatch.setattr(gram, "_MAX_POINTS_WITHOUT_ROW_CACHE", 0)
    elif request.param != "stored":
        monkeypatch.setattr(gram, "fits_in_memory", lambda size: False)
    if (capacity := {"partial cache": 50, "matrix-free": 0}.get(request.param)) is not None:
        monkeypatch.setattr(submatrix_cache, "count_cacheable_items", lambda *_: capacity)
    return gram.Gram(gram.FullGram(KERNEL, POINTS))


def test_gram_operations_match_dense_matrix(operator):
    # A stride of 1 overflows the row cache, and the next one restarts the submatrix cache.
    for stride in (100, 7, 5, 1, 3):
        indices = np.arange(0, len(POINTS), stride)
        v = np.zeros(len(POINTS))
        v[indices] = POINTS[indices, 0]
        submatrix = MATRIX[np.ix_(indices, indices)]
        for single_precision, tolerance in [(True, 1e-4), (False, 1e-11), (False, 1e-11)]:
            product = operator.multiply_vector(v, single_precision)
            assert product == pytest.approx(MATRIX @ v, abs=tolerance)
            product[:] = 0
            product = operator.multiply_submatrix(indices, v[indices], single_precision)
            assert product == pytest.approx(submatrix @ v[indices], abs=tolerance)
        for u in (3 * v + 1e-12 * (v != 0), v + 1e-6):
            form = operator.compute_quadratic_form(u, MATRIX.diagonal())
            assert form == pytest.approx(u @ MATRIX @ u, rel=1e-13)
        lower_triangle = np.tril(operator.extract_submatrix(indices))
        np.testing.assert_allclose(lower_triangle, np.tril(submatrix), atol=1e-13)
    assert operator.multiply_vector(0 * v) == pytest.approx(0)


def test_quadratic_form_includes_tiny_coefficient_of_outlier():
    kernel, points = bl.Polynomial(2, 0), np.array([[1.0], [1e5]])
    operator = gram.Gram(gram.FullGram(kernel, points))
    operator.multiply_vector(np.array([1.0, 0.0]))
    form = operator.compute_quadratic_form(np.array([1.0, 1e-10]), kernel.compute_diagonal(points))
    assert form == pytest.approx(4)  # (Σ v·x²)²


def test_extracted_rows_match_dense_matrix(operator):
    for indices in ([5, 299, 0], [7, 5], range(300)):
        np.testing.assert_allclose(operator.extract_rows(np.array(indices)), MATRIX[indices])


def test_compiled_exponential_is_within_two_units_in_last_place():
    exponents = np.append(np.linspace(-690, 1, 9999), 0).reshape(100, 100).T
    with use_compiled_loops():
        np.testing.assert_array_max_ulp(exponentiate(exponents.copy("K")), np.exp(exponents), 2)


@pytest.mark.parametrize("kernel", [KERNEL, bl.Matern(1.5, 1.0), bl.Energy()], ids=repr)
def test_compiled_kernels_match_numpy(kernel):
    rows = np.vstack([POINTS[:50], POINTS[:5] + 1e-9, 100 * POINTS[:5]])
    with use_compiled_loops():
        matrix = kernel(rows, rows[::2])
    np.testing.assert_allclose(matrix, kernel(rows, rows[::2]), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    "kernel", [KERNEL, bl.Matern(2.5, 1.0), 2 * KERNEL.center(POINTS)], ids=repr
)
@pytest.mark.parametrize("distance", [0, 1e4])
def test_single_precision_tiles_are_accurate_at_any_distance(kernel, distance):
    rows = np.vstack([POINTS[:20], POINTS[20:40] + distance])
    kernel = kernel.fit_parameters(FitSample(rows, rows, np.ones(40)))
    with use_compiled_loops():
        (tile,) = map_tiles(kernel, rows, rows, lambda i, j, tile: tile, single_precision=True)
    assert tile == pytest.approx(kernel(rows, rows), abs=1e-6)
    assert tile.dtype == np.float32 or distance or not isinstance(kernel, bl.Gaussian)
