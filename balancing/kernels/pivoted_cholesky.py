"""The low-rank factorization K ≈ L·L′ by randomly pivoted Cholesky."""

import math
from dataclasses import dataclass

import numpy as np

from balancing.errors import Argument, InputError
from balancing.kernels.algebra import Kernel
from balancing.kernels.error_bounds import UNIT_ROUNDOFF, ErrorBounds
from balancing.kernels.tiles import compute_kernel_matrix
from balancing.utils.arrays import Array, Index, make_row_slices
from balancing.utils.progress import report_progress
from balancing.utils.threads import map_parallel

_CANDIDATES_PER_BLOCK, _POINTS_PER_TASK = 120, 4000
_RELATIVE_ROUNDING_ERROR = 2e-15
# The smallest pivot of a single-precision kernel, relative to the error of one of its values.
_MIN_PIVOT_PER_ERROR = 10.0


@dataclass(frozen=True, eq=False)
class CholeskyFactor:
    """A partial Cholesky factor L of the Gram matrix K of n points."""

    features: Array  # L, of shape (n, rank)
    pivots: Index  # the rows on which L is lower triangular
    residual: Array  # the diagonal of K − L·L′
    is_complete: bool  # whether the residual is within rounding error of zero


def factorize_kernel(kernel: Kernel, points: Array, rank: int) -> CholeskyFactor:
    """Compute `rank` columns of L, or fewer if the residual falls to rounding error.

    Each iteration samples a block of candidate pivots in proportion to the residual diagonal, and
    selects among them by greedily pivoted Cholesky. The seed is fixed.

    References:
        Chen, Epperly, Tropp and Webber (2025), Randomly pivoted Cholesky: Practical approximation
        of a kernel matrix with few entry evaluations.
    """
    from scipy.linalg.lapack import dpstrf

    residual = compute_finite_diagonal(kernel, points)
    errors = kernel.bound_errors(points)
    rng = np.random.default_rng(0)
    columns = np.zeros((min(rank, len(points)), len(points)))  # L′
    pivots = np.empty(0, np.intp)
    tolerance = _compute_rank_tolerance(errors, columns, pivots)
    while residual.max() > tolerance and len(pivots) < len(columns):
        previous_columns = columns[: len(pivots)]
        candidates = _sample_pivot_candidates(residual, rng)
        block = kernel.compute_matrix(points[candidates], points[candidates])
        block -= previous_columns[:, candidates].T @ previous_columns[:, candidates]
        np.fill_diagonal(block, residual[candidates])
        # A pivot far below the largest residual would amplify rounding error in the other rows.
        min_pivot = max(tolerance, float(residual.max()) / 100)
        triangle, permutation, count, _ = dpstrf(block, tol=min_pivot, lower=True)
        count = min(count, len(columns) - len(pivots))
        new_pivots = candidates[permutation[:count] - 1]
        new_columns = columns[len(pivots) : len(pivots) + count]
        compute_kernel_matrix(kernel, points[new_pivots], points, new_columns)
        _orthogonalize_columns(new_columns, previous_columns, new_pivots, triangle[:count, :count])
        residual -= np.einsum("ij,ij->j", new_columns, new_columns)
        pivots = np.append(pivots, new_pivots)
        residual[pivots] = 0.0
        tolerance = _compute_rank_tolerance(errors, columns, pivots)
        report_progress(f"rank {len(pivots)} of {len(columns)}")
    is_complete = bool(residual.max() <= tolerance)
    features = columns[: max(len(pivots), 1)].T.copy()
    return CholeskyFactor(features, pivots, np.maximum(residual, 0.0), is_complete)


def _orthogonalize_columns(new: Array, previous: Array, pivots: Index, triangle: Array) -> None:
    """Turn the rows K[pivots] in `new` into rows of L′, given the residual's factor on `pivots`."""
    inverse, projections = np.linalg.inv(np.tril(triangle)), previous[:, pivots].T

    def update_points(block: slice) -> None:
        new[:, block] = inverse @ (new[:, block] - projections @ previous[:, block])

    map_parallel(update_points, list(make_row_slices((new.shape[1], 1), _POINTS_PER_TASK)))


def compute_finite_diagonal(kernel: Kernel, points: Array) -> Array:
    """Return k(x, x) for each point in a new array, or raise InputError if a square overflows."""
    diagonal = np.array(kernel.compute_diagonal(points))
    if not diagonal.max() < 1e150:
        raise InputError(t"The {Argument('kernel')} {kernel!r} overflows; rescale the rows.")
    return diagonal


def _compute_rank_tolerance(errors: ErrorBounds, columns: Array, pivots: Index) -> float:
    """Return the largest residual that counts as rounding error.

    The scale is max K[i, i], or more if the values are computed with cancellation.

    A drop from a pivot above 1e-8·scale to a residual below 1e-13·scale indicates a kernel of
    finite rank. That residual is noise, and balancing it would only increase the dispersion.
    """
    scale = float(errors.rounding.max()) / UNIT_ROUNDOFF
    last_pivot = columns[len(pivots) - 1, pivots[-1]] ** 2 if len(pivots) else scale
    tolerance = scale * (1e-13 if last_pivot > 1e-8 * scale else _RELATIVE_ROUNDING_ERROR)
    # Independent errors of ε in n × n values give eigenvalues down to about −√n·ε.
    value_error = math.sqrt(columns.shape[1]) * float(errors.indefiniteness.max())
    return max(tolerance, _MIN_PIVOT_PER_ERROR * value_error)


def _sample_pivot_candidates(residual: Array, rng: np.random.Generator) -> Index:
    """Sample indices without replacement in proportion to `residual`, including its argmax."""
    keys = residual / rng.exponential(size=len(residual))
    keys[residual.argmax()] = np.inf
    count = min(_CANDIDATES_PER_BLOCK, len(keys))
    return np.argpartition(-keys, count - 1)[:count]
