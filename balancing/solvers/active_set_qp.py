"""The subproblem of a Newton step: a small quadratic plus a separable piecewise linear penalty."""

from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from balancing.solvers.constraints import LinearConstraints
from balancing.utils.arrays import Array

type Mask = NDArray[np.bool_]


class HessianOperator(Protocol):
    """A positive definite matrix that is not stored."""

    def __matmul__(self, vector: Array, /) -> Array: ...

    def diagonal(self) -> Array: ...

    def add_diagonal(self, values: Array) -> HessianOperator: ...

    def solve_system(self, vector: Array, mask: Mask | None = None) -> Array:
        """Solve for `vector` with the submatrix of the rows and columns in `mask`."""


type Hessian = Array | HessianOperator


def add_diagonal(hessian: Hessian, values: Array) -> Hessian:
    if isinstance(hessian, np.ndarray):
        return hessian + np.diag(values)
    return hessian.add_diagonal(values)


@dataclass(frozen=True, eq=False)
class PiecewiseLinearPenalty:
    """A separable convex penalty with a breakpoint at 0, on the box |x| ≤ bound.

    Attributes:
        left: The slopes for x < 0, of shape (variables,).
        right: The slopes for x > 0, of shape (variables,).
        bound: The half-widths of the box, of shape (variables,).
    """

    left: Array
    right: Array
    bound: Array

    @classmethod
    def from_constraints(cls, constraints: LinearConstraints) -> Self:
        """Build −Σ multiplier·bound, for the multipliers of Σr = 1 and then of `constraints`."""
        upper, lower = np.append(1.0, constraints.upper), np.append(1.0, constraints.lower)
        return cls(-upper, -lower, np.full(len(upper), np.inf))

    def append_variables(
        self, count: int, slope: ArrayLike | None = None, bound: ArrayLike = np.inf
    ) -> PiecewiseLinearPenalty:
        """Return the penalty with `count` more variables, each with the term slope·|x|."""
        slopes = (0.0, 0.0) if slope is None else (np.negative(slope), slope)
        pairs = zip((self.left, self.right, self.bound), (*slopes, bound), strict=True)
        return PiecewiseLinearPenalty(*(np.append(old, np.full(count, new)) for old, new in pairs))

    def compute_change(self, x: Array, step: Array) -> float:
        """Return penalty(x + step) − penalty(x), without cancellation where the slopes agree."""
        new_x = x + step
        before, after = self.compute_slope(x), self.compute_slope(new_x)
        return float(np.where(before == after, before * step, after * new_x - before * x).sum())

    def compute_slope(self, x: Array) -> Array:
        """Return the derivative at `x`, with 0 at a breakpoint."""
        slope_at_zero = np.where(self.left == self.right, self.left, 0.0)
        return np.where(x > 0, self.right, np.where(x < 0, self.left, slope_at_zero))


def solve_penalized_qp(
    hessian: Hessian,
    gradient: Array,
    x: Array,
    penalty: PiecewiseLinearPenalty,
    initial_step: Array | None = None,
) -> Array:
    """Find the step d that minimizes ½·d′·hessian·d + gradient′·d + penalty(x + d).

    This is an active-set method with projected Newton directions. A variable is active at a bound
    or at its breakpoint, and is released if a one-sided derivative shows descent. Each iteration
    can activate and release many variables, and decreases the objective, so it cannot cycle. The
    unknown is d rather than x + d, which preserves its significant digits when x is large.

    Args:
        hessian: A positive definite matrix of shape (k, k).
        gradient: The gradient of the smooth term at `x`, of shape (k,).
        x: The current point, of shape (k,).
        penalty: The nonsmooth term.
        initial_step: A warm start for d, of shape (k,).

    References:
        Bertsekas (1982), Projected Newton Methods for Optimization Problems with Simple
        Constraints.
    """
    left, right = penalty.left, penalty.right
    has_breakpoint = left < right
    if not has_breakpoint.any() and np.isinf(penalty.bound).all():
        return solve_system(hessian, -(gradient + left))
    low, high = -penalty.bound - x, penalty.bound - x
    breakpoints = np.where(has_breakpoint, -x, np.inf)
    step = np.clip(np.zeros_like(x) if initial_step is None else initial_step, low, high)
    is_stationary = False
    for _ in range(50 + 5 * len(x)):
        smooth_slope = gradient + hessian @ step
        rounding_tolerance = 4e-16 * (np.abs(gradient) + _bound_product(hessian, step))
        right_slope = np.where(step >= high, np.inf, np.where(step >= breakpoints, right, left))
        left_slope = np.where(step <= low, -np.inf, np.where(step > breakpoints, right, left))
        right_slope, left_slope = smooth_slope + right_slope, smooth_slope + left_slope
        is_active = (step == breakpoints) | (step >= high) | (step <= low)
        should_increase = is_active & (right_slope < -rounding_tolerance)
        should_decrease = is_active & (left_slope > rounding_tolerance)
        if is_stationary and not (should_increase | should_decrease).any():
            break
        slope = np.where(should_increase, right_slope, left_slope)
        direction = _compute_direction(hessian, slope, ~is_active, should_increase, should_decrease)
        if is_stationary and not direction[is_active].any():
            break
        upper_limits = np.where(step < breakpoints, np.minimum(breakpoints, high), high)
        lower_limits = np.where(step > breakpoints, breakpoints, low)
        limits = np.where(direction > 0, upper_limits, lower_limits)
        slope = np.where(direction != 0, slope, 0.0)
        step, is_stationary = _search_projected_path(hessian, slope, step, direction, limits)
    return step


def _bound_product(hessian: Hessian, vector: Array) -> Array:
    """Return an upper bound on |hessian|·|vector|."""
    if isinstance(hessian, np.ndarray):
        return np.abs(hessian) @ np.abs(vector)
    roots = np.sqrt(hessian.diagonal())
    return roots * (roots @ np.abs(vector))


def solve_system(hessian: Hessian, vector: Array, mask: Mask | None = None) -> Array:
    """Solve for `vector` with the submatrix in `mask`, after scaling that to a unit diagonal."""
    if not isinstance(hessian, np.ndarray):
        return hessian.solve_system(vector, mask)
    matrix = hessian if mask is None else hessian[mask][:, mask]
    scale = 1 / np.sqrt(matrix.diagonal())
    return scale * np.linalg.solve(matrix * np.outer(scale, scale), scale * vector)


def _compute_direction(
    hessian: Hessian, slope: Array, is_free: Mask, should_increase: Mask, should_decrease: Mask
) -> Array:
    """Compute the Newton direction in the free and the released variables.

    A released variable whose component has the wrong sign is made active again.
    """
    mask = is_free | should_increase | should_decrease
    while True:
        direction = np.zeros_like(slope)
        direction[mask] = solve_system(hessian, -slope[mask], mask)
        has_wrong_sign = (should_increase & (direction < 0)) | (should_decrease & (direction > 0))
        if not has_wrong_sign.any():
            return direction
        mask &= ~has_wrong_sign


def _search_projected_path(
    hessian: Hessian, slope: Array, step: Array, direction: Array, limits: Array
) -> tuple[Array, bool]:
    """Minimize over a few points of step + t·direction, with each variable clipped at its limit.

    Returns:
        The new step, and whether it is the full Newton step, which reaches no limit.
    """
    max_lengths = np.full_like(direction, np.inf)
    with np.errstate(over="ignore"):
        np.divide(limits - step, direction, out=max_lengths, where=direction != 0)
    blocking_length = float(max_lengths.min())
    if blocking_length >= 1:
        return step + direction, True

    def project_step(length: float) -> Array:
        return np.where(max_lengths <= length, limits, step + length * direction)

    def compute_decrease(length: float) -> float:
        change = project_step(length) - step
        return -float(change @ (slope + hessian @ change / 2))

    longer_lengths = [length for length in (1.0, 0.5, 0.2, 0.05) if length > blocking_length]
    return project_step(max([blocking_length, *longer_lengths], key=compute_decrease)), False
