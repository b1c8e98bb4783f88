"""Direct solves in K[free, free] + diag(shift), which reuse one factor as the free rows change."""

from collections.abc import Callable

import numpy as np

from balancing.solvers.kernel_newton.quadratic import GramOperator
from balancing.utils.arrays import Array, Index
from balancing.utils.threads import restore_blas_threads

type Inverse = Callable[[Array], Array]

_MAX_SINGLE_THREAD_SIZE = 2500
# An update costs less than a new factor if at most this fraction of its rows have changed.
_MAX_CHANGED_FRACTION = 0.15
# Below this many rows, an update saves less than its overhead.
_MIN_UPDATED_SIZE = 200
# Relative to the diagonal. With a smaller shift, the Schur complement is too inaccurate.
_MIN_UPDATED_SHIFT = 1e-9


class CholeskyFactorization:
    """The factor L·L′ of the system in the rows `base`, and its updates to other rows.

    An added row borders the system with its column of K. A removed row borders it with a unit
    vector, whose unknown is the multiplier that holds the row's own at 0. The border B is
    eliminated through its Schur complement, for which the columns of L⁻¹·B are cached.

    References:
        Hager (1989), Updating the Inverse of a Matrix.
    """

    def __init__(self, gram: GramOperator, base: Index, shift: Array) -> None:
        """Add jitter until the factorization succeeds. Later Newton steps correct its error."""
        from scipy.linalg.lapack import dpotrf

        self._gram, self._base, self._shift = gram, base, shift
        self.shift_tolerance = 0.0  # the relative change in the shift that an update may ignore
        for jitter in (0.0, 1e-14, 1e-12, 1e-10, 1e-8, 1e-4, 1.0):
            matrix = gram.extract_submatrix(base)
            diagonal = matrix.diagonal().copy()
            np.fill_diagonal(matrix, diagonal + np.maximum(shift, jitter * diagonal.max()))
            with restore_blas_threads(len(base) > _MAX_SINGLE_THREAD_SIZE):
                self._transposed_factor, error_code = dpotrf(
                    matrix.T, clean=False, overwrite_a=True
                )
            if not error_code:
                break
        is_accurate = not jitter and shift.min() > _MIN_UPDATED_SHIFT * diagonal.max()
        self._is_updatable = is_accurate and len(base) >= _MIN_UPDATED_SIZE
        self._border: dict[int, Array] = {}

    def apply_inverse(self, rhs: Array) -> Array:
        return self._solve_triangle(self._solve_triangle(rhs, True), False)

    def make_updated_inverse(self, free: Index, shift: Array) -> Inverse | None:
        """Return the inverse for the rows `free`, or None if a new factorization is better."""
        from scipy.linalg.lapack import dgetrf, dgetrs

        base = self._base
        if not self._is_updatable:
            return None
        positions = np.minimum(np.searchsorted(base, free), len(base) - 1)
        is_kept = base[positions] == free
        kept, added = positions[is_kept], free[~is_kept]
        changed = np.append(added, np.delete(base, kept))
        has_same_shift = np.allclose(shift[is_kept], self._shift[kept], self.shift_tolerance, 0)
        if len(changed) > _MAX_CHANGED_FRACTION * len(base) or not has_same_shift:
            return None
        if not len(changed):
            return self.apply_inverse
        rows = self._gram.extract_rows(added)
        border = self._solve_border(changed, rows)
        complement, corner = -(border @ border.T), np.s_[: len(added), : len(added)]
        complement[corner] += rows[:, added] + np.diag(shift[~is_kept])
        scale = 1 / np.sqrt(np.abs(complement.diagonal()))[:, None]
        factor, pivots, _ = dgetrf(scale * complement * scale.T)

        def apply_inverse(rhs: Array) -> Array:
            base_rhs = np.zeros((len(base), rhs.shape[1]))
            base_rhs[kept] = rhs[is_kept]
            partial_solution = self._solve_triangle(base_rhs, True)
            border_rhs = -(border @ partial_solution)
            border_rhs[: len(added)] += rhs[~is_kept]
            y = scale * dgetrs(factor, pivots, scale * border_rhs)[0]
            solution = np.empty_like(rhs)
            solution[is_kept] = self._solve_triangle(partial_solution - border.T @ y, False)[kept]
            solution[~is_kept] = y[: len(added)]
            return solution

        return apply_inverse

    def _solve_border(self, changed: Index, added_rows: Array) -> Array:
        """Return (L⁻¹·B)′ for the `changed` rows, the first of which are added."""
        missing = np.flatnonzero([index not in self._border for index in changed.tolist()])
        columns = (changed[missing, None] == self._base).astype(np.float64)
        added = missing[missing < len(added_rows)]
        columns[: len(added)] = added_rows[added][:, self._base]
        if len(missing):
            with restore_blas_threads(len(self._base) > _MAX_SINGLE_THREAD_SIZE):
                solved = self._solve_triangle(columns.T, True).T
            self._border.update(zip(changed[missing].tolist(), solved, strict=True))
        return np.array([self._border[index] for index in changed.tolist()])

    def _solve_triangle(self, rhs: Array, is_lower: bool) -> Array:
        """Return L⁻¹·rhs if `is_lower`, and else L′⁻¹·rhs."""
        from scipy.linalg.lapack import dtrtrs

        return dtrtrs(self._transposed_factor, rhs, trans=is_lower)[0]
