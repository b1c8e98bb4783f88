"""Minimization by moving weight between two rows at a time, for a tiny ridge.

The objective is ½·ν′·K·ν + b′·ν + ridge·D, with φ replaced by its quadratic model at 1. A step
reads two single-precision rows of K and cannot cycle. If K is well conditioned, the steps converge
in less time than one factorization takes. Otherwise they only find the free rows for Newton's
method. Linear constraints enter by the alternating direction method of multipliers (ADMM).

References:
    Fan, Chen and Lin (2005), Working Set Selection Using Second Order Information for Training
    Support Vector Machines.
"""

import math
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from balancing.divergences import ChiSquared, Divergence, NonnegativeChiSquared
from balancing.divergences.row_parameters import RowParameters
from balancing.kernels.single_precision import convert_matrix
from balancing.solvers.kernel_newton.newton_step import NewtonStepper
from balancing.solvers.kernel_newton.quadratic import GramOperator, KernelQuadratic
from balancing.utils.arrays import Array, Index, make_row_slices
from balancing.utils.memory import count_cacheable_items
from balancing.utils.progress import report_progress
from balancing.utils.threads import map_parallel

_MIN_NEW_ROWS, _NEW_ROW_FRACTION = 128, 0.4
_MAX_ROUNDS = 100
# Steps this much longer than the exact ones save about a third of them.
_RELAXATION = 1.5
# The free rows are settled when a round changes at most this fraction of them.
_CHANGE_TOLERANCE = 0.01
# Float32 cannot reduce the gradient further than this factor before it is recomputed.
_REFRESH_FACTOR = 2e-5
# The number of operations of a factorization that take as long as one entry of a step.
_OPERATIONS_PER_ENTRY = 20


class PairwiseDescent:
    """The rows of the Hessian that steps have needed. They are divided by the kernel's variance."""

    def __init__(
        self, quadratic: KernelQuadratic, gram: GramOperator, columns: Array, divergence: Divergence
    ) -> None:
        """`columns` holds the linear constraints other than Σr = 1."""
        self._quadratic, self._gram, self._columns = quadratic, gram, columns
        p = self._p = quadratic.groups.probabilities[:]
        row, n = RowParameters.from_divergence(divergence), len(p)
        self._lower, self._upper = p * row.lower, p * row.upper
        self._is_quadratic = row.formula_class in (ChiSquared, NonnegativeChiSquared)
        self._curvatures = row.variances / (p * row.base.curvature(np.ones(n)))
        self._costs = row.variances * row.base.score(np.ones(n)) + row.costs
        # ADMM adds weight·columns·columns′ to the Hessian.
        self._weight = 1 / max(columns.shape[1], 1)
        self._diagonal = quadratic.diagonal[:n] / quadratic.variance
        self._diagonal += self._weight * np.einsum("ij,ij->i", columns, columns)
        capacity = count_cacheable_items(n, lambda count: 4.0 * count * n)
        self._rows, self._row_count = np.empty((capacity, n), np.float32), 0
        self._slots = np.full(n, -1, np.intp)

    def make_initial_point(self) -> tuple[Array, Array]:
        """Return an r that exceeds its lower bound in few rows, and zero multipliers."""
        order = np.random.default_rng(0).permutation(len(self._p))
        mass, r = 1 - self._lower.sum(), self._lower.copy()
        capacities = np.minimum((self._upper - r)[order], mass)
        totals = np.cumsum(capacities)
        count = min(max(int(np.searchsorted(totals, 1.2 * mass)) + 1, _MIN_NEW_ROWS), len(r))
        r[order[:count]] += capacities[:count] * min(mass / totals[count - 1], 1.0)
        return r, np.zeros(self._columns.shape[1] + 1)

    def minimize_objective(
        self, stepper: NewtonStepper, ridge: float, r: Array, multipliers: Array, tolerance: float
    ) -> Literal["converged", "slow", "out of memory"]:
        """Improve a feasible `r` and the `multipliers` in place, while that beats Newton steps.

        Args:
            stepper: Takes the multipliers' steps.
            ridge: The regularization.
            r: The initial probabilities.
            multipliers: The initial multipliers, after the intercept, which is not used.
            tolerance: The dual residual at which to stop.

        Returns:
            The reason for stopping. Convergence is measured on a single-precision gradient.
        """
        from balancing.solvers.kernel_newton.pairwise_steps import take_pairwise_steps

        lower, upper, columns = self._lower, self._upper, self._columns
        scale = ridge / self._quadratic.variance  # of the gradient, relative to the dual values
        shift = scale * self._curvatures
        diagonal = convert_matrix(self._diagonal + shift)
        is_free, new_rows = r > lower, np.flatnonzero((r > lower) & (self._slots < 0))
        applied, settled_errors = multipliers[1:].copy(), list[float]()
        gradient: NDArray[np.floating]
        error = refresh_error = math.inf
        for _ in range(_MAX_ROUNDS):
            if not self._add_rows(new_rows):
                return "out of memory"
            if is_refreshed := error <= refresh_error:
                gradient = scale * (self._compute_gradient(r, ridge) - columns @ applied)
            gradient, previous = convert_matrix(gradient - gradient[is_free.argmax()]), r.copy()
            step_count = max(int(np.count_nonzero(is_free)), _MIN_NEW_ROWS)
            take_pairwise_steps(
                self._rows,
                self._slots,
                diagonal,
                shift,
                lower,
                upper,
                r,
                gradient,
                _RELAXATION,
                step_count,
            )
            constraint_error = 0.0
            if columns.size:
                applied -= (r - previous) @ columns * (self._weight / scale)
                step = stepper.take_proximal_step(r, multipliers, ridge, scale / self._weight)
                change = (multipliers + 2 * step)[1:] - applied
                gradient = gradient - scale * (columns @ change)
                multipliers[1:] += step[1:]
                applied, constraint_error = applied + change, float(np.abs(step[1:]).max())
            was_free, is_free = is_free, (r > lower) & (r < upper)
            level = gradient[is_free].mean() if is_free.any() else gradient[r > lower].max()
            slopes = (gradient - level).astype(np.float64)
            slopes[np.where(slopes > 0, r <= lower, r >= upper)] = 0.0
            error = math.sqrt(self._p @ slopes**2) / scale + constraint_error
            refresh_error = _REFRESH_FACTOR * error if is_refreshed else refresh_error
            free_count = int(np.count_nonzero(is_free))
            report_progress(f"{free_count:,} free rows")
            violating = np.flatnonzero((slopes < 0) & (self._slots < 0))
            change_count = np.count_nonzero(is_free != was_free) + len(violating)
            if settled_errors or change_count <= _CHANGE_TOLERANCE * free_count:
                settled_errors.append(error)
            if error <= tolerance:
                return "converged"
            if self._should_factorize(settled_errors, tolerance, free_count):
                break
            count = max(_MIN_NEW_ROWS, int(_NEW_ROW_FRACTION * self._row_count))
            new_rows = violating[np.argsort(slopes[violating])[:count]]
        return "slow"

    def _should_factorize(self, errors: list[float], tolerance: float, free_count: int) -> bool:
        """Extrapolate the `errors` of the rounds since the free rows settled, and compare costs."""
        if len(errors) < 3 or not self._is_quadratic:
            return bool(errors) and not self._is_quadratic
        if not errors[-1] < errors[-3]:
            return True
        round_count = 2 * math.log(errors[-1] / tolerance) / math.log(errors[-3] / errors[-1])
        return _OPERATIONS_PER_ENTRY * round_count * free_count * len(self._p) > free_count**3 / 3

    def _compute_gradient(self, r: Array, ridge: float) -> Array:
        """Return the gradient in the units of the dual values, in double precision."""
        alpha, b = (self._quadratic.source_q - r) / ridge, self._quadratic.mean_embedding
        g = self._gram.multiply_vector(alpha) + b / ridge
        return self._curvatures * (r - self._p) + self._costs - g

    def _add_rows(self, indices: Index) -> bool:
        """Store these rows of the Hessian, or return False if they do not fit."""
        start, stop = self._row_count, self._row_count + len(indices)
        if start < stop <= len(self._rows):
            rows, kernel_rows = self._rows[start:stop], self._gram.extract_rows(indices)
            columns = convert_matrix(self._columns)

            def store_rows(block: slice) -> None:
                convert_matrix(kernel_rows[block], rows[block], 1 / self._quadratic.variance)
                if columns.size:
                    rows[block] += (self._weight * columns[indices[block]]) @ columns.T

            map_parallel(store_rows, list(make_row_slices(rows.shape)))
            self._slots[indices], self._row_count = np.arange(start, stop), stop
        return stop <= len(self._rows)
