"""The Hessian of the dual on a sparse matrix, as an operator for conjugate gradients.

A product is one pass over the stored entries, whatever the number of columns. A direct solve
replaces the iterations when it has few unknowns, or once they have cost as much as it would.

References:
    Nocedal and Wright (2006), Numerical Optimization.
"""

import copy
from functools import cache, partial
from typing import Self

import numpy as np

from balancing.data.matrix import SparseMatrix, reduce_blocks
from balancing.solvers.active_set_qp import Mask, solve_system
from balancing.utils.arrays import Array
from balancing.utils.memory import fits_in_memory

# A direct solve of this size costs a few passes over many rows.
MAX_DIRECT_COLUMNS = 500
# Norms of the residual, which is an imbalance in standard deviations. Below the first, no step is
# taken. Below the second, its part in the null space is rounding in the means of collinear columns.
_CONVERGED_NORM, _ROUNDING_NORM = 1e-12, 1e-7
_NULL_CURVATURE = 1e-8  # relative to the preconditioner's
_ACCURATE_REDUCTION = 1e-8
_MIN_ITERATIONS, _MAX_ITERATIONS = 50, 5000
# A direct solve of k unknowns takes as long as products over k³ / this many stored entries.
_CUBE_PER_ENTRY = 50


class SparseHessian:
    """[1 Z]′·diag(weights)·[1 Z], plus a diagonal matrix.

    The preconditioner eliminates the intercept, and is then diagonal. For a sparse column it uses
    the uncentered second moment, which is exact on the levels of one categorical variable.
    """

    def __init__(self, matrix: SparseMatrix, weights: Array, allows_inexact_step: bool) -> None:
        self._matrix, self._weights, self._is_inexact = matrix, weights, allows_inexact_step
        self._total = float(weights.sum())
        sums, squares = reduce_blocks(_sum_moments, matrix, weights)
        self._mean = sums / (self._total or 1.0) + matrix.offset
        dense = matrix.dense_columns
        squares[dense] = np.maximum(squares[dense] - sums[dense] * self._mean[dense], 0.0)
        self._pivots = np.append(self._total, squares)
        self._added = np.zeros(len(self._pivots))
        self._get_gram = cache(partial(matrix.compute_gram, weights))  # shared by the copies
        self._last_product: tuple[Array, Array] | None = None
        self._is_direct = False

    def diagonal(self) -> Array:
        """Return an upper bound on the diagonal, which is tight in a column of mostly zeros."""
        return self._pivots + self._added + np.append(0.0, self._total * self._mean**2)

    def add_diagonal(self, values: Array) -> Self:
        result = copy.copy(self)
        result._added, result._last_product = self._added + values, None
        return result

    def __matmul__(self, vector: Array) -> Array:
        if self._last_product is not None and vector is self._last_product[0]:
            return self._last_product[1]
        if not vector.any():
            return np.zeros(len(vector))
        return self._matrix.multiply_gram(self._weights, vector) + self._added * vector

    def solve_system(self, vector: Array, mask: Mask | None = None) -> Array:
        """Solve for `vector` with the submatrix in `mask`, which includes the intercept."""
        size, matrix = len(vector), self._matrix
        if self._is_inexact or not (self._is_direct or size <= MAX_DIRECT_COLUMNS):
            entry_count = matrix.entries.entry_count + matrix.dense.size + len(matrix)
            break_even = size**3 // (_CUBE_PER_ENTRY * entry_count)
            max_iterations = min(max(break_even, _MIN_ITERATIONS), _MAX_ITERATIONS)
            solution, has_converged = self._run_conjugate_gradients(vector, mask, max_iterations)
            if has_converged or break_even > _MAX_ITERATIONS or not fits_in_memory(40.0 * size**2):
                return solution
            self._is_direct = True
        indices = np.arange(size) if mask is None else np.flatnonzero(mask)
        gram = self._get_gram().to_array(indices[1:] - 1)
        np.fill_diagonal(gram, gram.diagonal() + self._added[indices])
        return solve_system(gram, vector)

    def _run_conjugate_gradients(
        self, vector: Array, mask: Mask | None, max_iterations: int
    ) -> tuple[Array, bool]:
        """Return an approximate solution, and whether its residual met the tolerance.

        An inexact step leaves a residual of about the square of `vector`, as the nonlinearity of
        the dual does anyway. That keeps the convergence of Newton's method quadratic.
        """
        selection = slice(None) if mask is None else mask
        solution, right_side, inverse_pivots = np.zeros((3, len(self._pivots)))
        right_side[selection], min_norm = vector, float(np.linalg.norm(vector))
        inverse_pivots[selection] = 1 / (self._pivots + self._added)[selection]
        if min_norm <= _CONVERGED_NORM:
            return solution[selection], True
        reduction = min(0.1, min_norm) if self._is_inexact else _ACCURATE_REDUCTION
        tolerance = max(reduction * min_norm, _CONVERGED_NORM / 2)
        residual, direction, previous, has_converged = right_side, solution, 1.0, False
        best = solution, residual
        for _ in range(max_iterations):
            preconditioned = self._apply_preconditioner(residual, inverse_pivots)
            current = float(residual @ preconditioned)
            direction, previous = preconditioned + current / previous * direction, current
            product = self @ direction if mask is None else mask * (self @ direction)
            curvature = float(direction @ product)
            if min_norm < _ROUNDING_NORM and curvature < _NULL_CURVATURE * (
                direction**2 @ self._pivots
            ):
                (solution, residual), has_converged = best, True
            if has_converged or not curvature > 0:
                break
            solution = solution + current / curvature * direction
            residual = residual - current / curvature * product
            if (norm := float(np.linalg.norm(residual))) < min_norm:
                best, min_norm = (solution, residual), norm
            if has_converged := norm <= tolerance:
                break
        if mask is not None:
            return solution[mask], has_converged
        self._last_product = solution, right_side - residual
        return solution, has_converged

    def _apply_preconditioner(self, residual: Array, inverse_pivots: Array) -> Array:
        result = residual * inverse_pivots
        result[1:] -= residual[0] * inverse_pivots[1:] * self._mean
        result[0] -= self._mean @ result[1:]
        return result


def _sum_moments(rows: SparseMatrix, weights: Array) -> Array:
    """Return the weighted sums of the columns and of their squares, without the offset."""
    sums, squares = rows.entries.sum_moments(weights)
    moments = np.array([sums * rows.scale, squares * rows.scale**2])
    if len(rows.dense_columns):
        moments[:, rows.dense_columns] = weights @ rows.dense, weights @ rows.dense**2
    return moments
