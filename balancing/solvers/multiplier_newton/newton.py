"""Newton's method on the multipliers θ of a few linear terms, with an exact inner solve at each θ.

The terms enter the Lagrangian as the cost −A·θ on the rows. The negated dual objective is

    F(θ) − Σ θ·bound,  with  F(θ) = −min over w of [μ·IPM + D − θ′A′r].

F is convex, with gradient A′r. Its Hessian is the covariance of A's columns within the inner
solution's blocks, weighted by p·φ*″. As μ grows most blocks have a single row, and F becomes
nearly piecewise linear. So the steps have Levenberg-Marquardt damping and a line search, and a
large μ is reached by continuation.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from balancing.data.support import sum_by_index
from balancing.solvers.multiplier_newton.linear_terms import LinearTerms
from balancing.solvers.row_costs import BlockIterate, RowCostSolver
from balancing.transport.forest import EPSILON
from balancing.utils.arrays import Array

_MAX_ITERATIONS, _MAX_LINE_SEARCH_ITERATIONS = 100, 30
_MAX_STALLED_ITERATIONS = 3
_MIN_RELATIVE_DAMPING = 1e-13
# Continuation: the largest relative μ of a cold start, and the initial factor between values of μ.
_MAX_COLD_MU, _MU_FACTOR = 1e3, 6.0
_CONTINUATION_TOLERANCE = 1e-6
# The weights are differences of dual values of this size, so beyond it they lose their accuracy.
_MAX_MULTIPLIER = 2e9


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The inner solution at `multipliers`, with F and its gradient."""

    multipliers: Array
    iterate: BlockIterate
    value: float
    gradient: Array


class _LinePoint(NamedTuple):
    """The objective's change and its derivative at a step length."""

    length: float
    change: float
    slope: float


class MultiplierNewton:
    """Minimizes the negated dual at successive values of μ, each warm-started from the last."""

    def __init__(self, inner: RowCostSolver, terms: LinearTerms) -> None:
        self._inner, self._terms, self._p = inner, terms, inner.p[:]
        self._scale = inner.data.empirical_class.scale
        self._last: Evaluation | None = None
        self._evaluation_count = 0

    def solve_dual(self, mu: float, tolerance: float) -> tuple[Evaluation, Evaluation]:
        """Solve at `mu`, to residuals of at most `tolerance` if rounding error allows.

        Returns:
            The evaluations whose primal and whose dual solution to use. They differ if θ exceeds
            `_MAX_MULTIPLIER`: the weights have then reached their limit as μ → ∞.
        """
        factor, max_cold_mu = _MU_FACTOR, _MAX_COLD_MU / self._scale
        while True:
            if (last := self._last) is None:
                next_mu, start = min(mu, max_cold_mu), np.zeros(len(self._terms.columns))
            else:
                max_factor = _MAX_MULTIPLIER / (1 + float(np.abs(last.multipliers).max()))
                if max_factor < min(_MU_FACTOR, mu / last.iterate.mu) and mu > last.iterate.mu:
                    return last, self._evaluate_limit(last, mu)
                step_factor = max(min(factor, max_factor), _MU_FACTOR)
                next_mu = min(mu, max(step_factor * last.iterate.mu, max_cold_mu))
                start = self._predict_multipliers(last, next_mu)
            self._evaluation_count = 0
            current = self._evaluate_dual(next_mu, start)
            is_final = next_mu == mu or np.abs(start).max() > _MAX_MULTIPLIER / _MU_FACTOR**2
            step_tolerance = tolerance if is_final else _CONTINUATION_TOLERANCE
            self._last = self._minimize_dual(current, step_tolerance, is_exhaustive=is_final)
            if next_mu == mu:
                return self._last, self._last
            # After the last breakpoint θ is linear in μ, and the prediction is exact.
            factor = factor * factor if self._evaluation_count <= 2 else _MU_FACTOR

    def _evaluate_limit(self, last: Evaluation, mu: float) -> Evaluation:
        """Evaluate the dual at `mu`, at the θ that is extrapolated from `last`."""
        multipliers = self._predict_multipliers(last, mu)
        while True:
            current = self._evaluate_dual(mu, multipliers)
            if not self._inner.extend_working_set(is_exhaustive=True):
                return current

    def _evaluate_dual(self, mu: float, multipliers: Array) -> Evaluation:
        self._evaluation_count += 1
        columns = self._terms.columns
        row_costs = -multipliers @ columns if multipliers.any() else None
        iterate = self._inner.solve_with_costs(mu, row_costs)
        gradient = columns @ (self._p * iterate.ratio)
        objective = mu * iterate.delta + self._inner.compute_dispersion(iterate)
        return Evaluation(multipliers, iterate, float(multipliers @ gradient) - objective, gradient)

    def _center_columns(self, iterate: BlockIterate) -> tuple[Array, Array]:
        """Return the columns minus their weighted means in each block, and the weights p·φ*″."""
        weights, blocks = self._p * self._inner.divergence.curvature(iterate.ratio), iterate.blocks
        totals = np.maximum(sum_by_index(blocks, weights), 1e-300)
        centered = self._terms.columns.copy()
        for column in centered:
            column -= (sum_by_index(blocks, weights * column) / totals)[blocks]
        return centered, weights

    def _predict_multipliers(self, last: Evaluation, mu: float) -> Array:
        """Extrapolate θ to `mu` along the tangent of the solution path.

        Multiplying μ and θ by a factor multiplies the differences of φ′(w) within each block by it.
        A Newton step corrects for that. Below a relative μ of 1, θ is nearly constant.
        """
        factor = max(mu * self._scale, 1.0) / max(last.iterate.mu * self._scale, 1.0)
        centered, weights = self._center_columns(last.iterate)
        scores = np.where(weights > 0, self._inner.divergence.score(last.iterate.ratio), 0.0)
        gradient = last.gradient + (factor - 1) * (centered @ (weights * scores))
        hessian, start = (centered * weights) @ centered.T, factor * last.multipliers
        damping = 1e-6 / (1 + mu * self._scale)
        return start + self._compute_step(hessian, damping, gradient, start, mu)

    def _compute_step(
        self, hessian: Array, damping: float, gradient: Array, multipliers: Array, mu: float
    ) -> Array:
        damping = max(damping, _MIN_RELATIVE_DAMPING * hessian.trace())
        damped = hessian + damping * np.eye(len(hessian))
        return self._terms.compute_step(damped, gradient, multipliers, mu)

    def _minimize_dual(
        self, current: Evaluation, tolerance: float, is_exhaustive: bool
    ) -> Evaluation:
        """Iterate until the residual is within `tolerance`, or at the rounding error."""
        inner, terms, mu = self._inner, self._terms, current.iterate.mu
        trust_radius, min_residual, stall_count = 10 + mu * self._scale, math.inf, 0
        for _ in range(_MAX_ITERATIONS):
            multipliers, gradient = current.multipliers, current.gradient
            centered, weights = self._center_columns(current.iterate)
            hessian = (centered * weights) @ centered.T
            residuals = terms.compute_residuals(gradient, multipliers, mu)
            residual = float(np.linalg.norm(residuals))
            rounding_error = 4 * EPSILON * (1 + np.abs(multipliers).sum() * hessian.trace())
            is_stalled = min_residual / 2 < residual < 1e3 * rounding_error
            min_residual, stall_count = min(min_residual, residual), stall_count + is_stalled
            is_finished = stall_count >= _MAX_STALLED_ITERATIONS or bool(
                np.all(np.abs(residuals) <= tolerance * terms.resolution + rounding_error)
            )
            if inner.extend_working_set(is_exhaustive and is_finished):
                current = self._evaluate_dual(mu, multipliers)
                min_residual, stall_count = math.inf, 0
                continue
            if is_finished:
                break
            step = self._compute_step(hessian, residual / trust_radius, gradient, multipliers, mu)
            current, point = self._search_line(current, step)
            if point.length == 0:
                stall_count = _MAX_STALLED_ITERATIONS
            elif point.length < 1:
                trust_radius = min(trust_radius, 2 * point.length * float(np.linalg.norm(step)))
            else:
                trust_radius *= 4
        return current

    def _search_line(self, start: Evaluation, step: Array) -> tuple[Evaluation, _LinePoint]:
        """Find a step length in [0, 1] that meets the strong Wolfe conditions, or 1 if it is short.

        The penalty is replaced by its chord, which is an upper bound.
        """
        mu = start.iterate.mu
        penalty_slope = self._terms.compute_penalty_change(start.multipliers, step)
        descent = -float(start.gradient @ step) - penalty_slope
        rounding_error = 1e-13 * (1 + abs(start.value) + mu * start.iterate.delta)
        below = above = _LinePoint(0.0, 0.0, -descent)
        length = 1.0
        if not descent > 0:
            return start, below
        for iteration in range(_MAX_LINE_SEARCH_ITERATIONS):
            trial = self._evaluate_dual(mu, start.multipliers + length * step)
            change = trial.value - start.value + length * penalty_slope
            point = _LinePoint(length, change, float(trial.gradient @ step) + penalty_slope)
            has_decreased = point.slope <= 0 or change <= rounding_error - 1e-4 * length * descent
            is_flat = abs(point.slope) <= 0.7 * descent
            if has_decreased and (is_flat or (length == 1 and point.slope <= 0)):
                return trial, point
            below, above = (point, above) if point.slope <= 0 else (below, point)
            length = _interpolate_minimum(below, above, rounding_error, iteration % 2 == 1)
            width = (above.length - below.length) * np.abs(step).max()
            if width <= 4 * EPSILON * np.abs(start.multipliers).max():
                break
        return self._evaluate_dual(mu, start.multipliers + below.length * step), below


def _interpolate_minimum(
    below: _LinePoint, above: _LinePoint, rounding_error: float, assumes_breakpoint: bool
) -> float:
    """Estimate the minimizer of a convex function between a negative and a positive slope.

    The two tangents intersect at the breakpoint, if the function has a single one. Otherwise the
    slope is modeled as linear on the widest interval around that point, which is exact for a
    quadratic.
    """
    width, slope_change = above.length - below.length, above.slope - below.slope
    center = 0.5
    if width * slope_change > 100 * rounding_error:
        center = (above.slope - (above.change - below.change) / width) / slope_change
        if assumes_breakpoint:
            return below.length + width * min(max(center, 1e-6), 1 - 1e-6)
    elif assumes_breakpoint:
        return below.length + width / 2
    fraction = center - min(center, 1 - center) * (2 * below.slope / slope_change + 1)
    return below.length + width * min(max(fraction, 1e-6), 1 - 1e-6)
