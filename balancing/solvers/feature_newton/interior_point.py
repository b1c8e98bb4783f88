"""A primal-dual interior-point method, for problems on which Newton's method on the dual stalls.

When the IPM penalty or a cost dominates φ, nearly every ratio is at a bound, and the dual is nearly
piecewise linear. Its Hessian then omits the rows that a step would move off their bounds. Here each
bound has a slack and a multiplier z, whose product is driven to 0. With sign = 1 for a lower bound
and −1 for an upper bound, Newton's method for

    φ′(w) − Σ sign·z = s,    slack·z = target

gives Δw = C·(s + Δs − φ′(w) + Σ sign·target/slack), where 1/C = φ″(w) + Σ z/slack. Every row has a
positive curvature C, and the step in x solves the same `ProximalSubproblem` as in the dual method.
The target is chosen by Mehrotra's predictor-corrector rule.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from balancing.data.matrix import Vector, make_ones, map_rows, persist_vector
from balancing.formulations import Formulation
from balancing.solvers.active_set_qp import Hessian, add_diagonal
from balancing.solvers.feature_newton.objective import DualObjective
from balancing.utils.arrays import Array
from balancing.utils.progress import count_iteration, report_progress

_MAX_ITERATIONS = 150
_TOLERANCE = 1e-13
# Below this error, iterations that do not halve it are limited by rounding.
_STALL_ERROR, _MAX_STALL_COUNT = 1e-7, 5
_DAMPING = 1e-14
_BOUNDARY_FRACTION = 0.995


class InteriorSolution(NamedTuple):
    """The variables x of `DualObjective`, and the primal ratio."""

    x: Array
    ratio: Vector


@dataclass(frozen=True, eq=False)
class _Bound:
    """The lower or the upper bounds. A row without one has `mask` 0, slack 1 and multiplier 0.

    The slack is a variable of its own, since it can be far below the rounding error of the ratio.
    """

    sign: int
    mask: Any
    slack: Vector
    multiplier: Vector


class _Step(NamedTuple):
    """The changes in x, s and w, and in the slack and the multiplier of each `_Bound`."""

    x: Array
    dual_values: Vector
    ratio: Vector
    bounds: list[tuple[Vector, Vector]]


class InteriorPointMethod:
    """One solve of `formulation`. It takes no warm start, since it must begin far from bounds."""

    def __init__(self, objective: DualObjective, formulation: Formulation) -> None:
        self._objective, self._formulation, self._p = objective, formulation, objective.p
        lower, upper = objective.divergence.domain
        self._is_variable = lower < upper
        self._interior = np.nextafter(lower, upper), np.nextafter(upper, lower)
        margin = np.minimum((upper - lower) / 4, 0.5)
        self._ratio = make_ones(self._p).clip(lower + margin, upper - margin)
        self._x, self._dual_values = np.zeros(1 + objective.matrix.shape[1]), 0 * self._p
        self._linearize()
        # The initial complementarity must be at least the order of the objective's range.
        initial = 100 * (1 + self._compute_penalty() + float(self._p @ abs(self._residual)))
        self._bounds = []
        for sign, bound in ((1, lower), (-1, upper)):
            if np.any(mask := np.isfinite(bound) & self._is_variable):
                slack = sign * (self._ratio - np.where(mask, bound, 0.0)[()]) * mask + (1 - mask)
                self._bounds.append(_Bound(sign, mask, slack, initial * mask / slack))

    def find_solution(self) -> InteriorSolution:
        """Return the most accurate iterate, or one whose x proves the primal infeasible."""
        objective, p = self._objective, self._p
        best, min_error, stall_count = InteriorSolution(self._x, self._ratio), math.inf, 0
        for _ in range(_MAX_ITERATIONS):
            curvature, hessian = self._compute_hessian()
            predictor = self._compute_step(curvature, hessian, [0.0] * len(self._bounds))
            solution = self._make_solution(predictor)
            if objective.proves_infeasibility(solution.x, self._formulation):
                return solution
            complementarity = self._compute_complementarity(predictor, 0.0)
            error = math.sqrt(p @ predictor.ratio**2)
            error += complementarity / (1 + self._compute_penalty())
            count_iteration()
            report_progress(f"Interior-point error {error:.0e}")
            stall_count = stall_count + 1 if min_error < min(2 * error, _STALL_ERROR) else 0
            if error < min_error:
                best, min_error = solution, error
            # Without this floor, multiplier / slack would overflow if the error never converged.
            has_stalled = stall_count > _MAX_STALL_COUNT or 0 < complementarity < 1e-60
            if has_stalled or not _TOLERANCE < error < math.inf:
                break
            length = self._find_max_length(predictor, 1.0)
            predicted = self._compute_complementarity(predictor, length)
            target = predicted * (predicted / (complementarity or 1.0)) ** 2
            target /= sum(float(p @ (b.mask * make_ones(p))) for b in self._bounds) or 1.0
            targets = [target - length * slack * z for slack, z in predictor.bounds]
            corrector = self._compute_step(curvature, hessian, targets)
            self._take_step(corrector, self._find_max_length(corrector, _BOUNDARY_FRACTION), target)
        return best

    @np.errstate(all="ignore")
    def _make_solution(self, step: _Step) -> InteriorSolution:
        """Take the full `step`, after which the linear constraints hold."""
        dual_values = self._dual_values + step.dual_values
        dual_ratio = map_rows(self._objective.divergence.ratio, dual_values)
        ratio = map_rows(_select_ratio, self._ratio + step.ratio, dual_ratio)
        return InteriorSolution(self._x + step.x, ratio)

    def _linearize(self) -> None:
        """Evaluate s − φ′(w), 1/φ″(w) and the dual's gradient at the current ratio."""
        divergence, ratio = self._objective.divergence, self._ratio.clip(*self._interior)
        with np.errstate(all="ignore"):
            residual = self._dual_values - map_rows(divergence.score, ratio)
            curvature = map_rows(divergence.curvature, ratio)
        if not np.all(self._is_variable):
            residual, curvature = (np.where(self._is_variable, x, 0) for x in (residual, curvature))
        self._residual, self._curvature = residual, curvature

    def _compute_penalty(self) -> float:
        ipm = self._objective.compute_ipm(self._objective.compute_gradient(self._ratio))
        return self._formulation.compute_penalty(ipm)

    def _compute_hessian(self) -> tuple[Vector, Hessian]:
        """Return each row's curvature C, and the damped Hessian in x."""
        barrier = sum(bound.multiplier / bound.slack for bound in self._bounds)
        curvature = persist_vector(self._curvature / (1 + self._curvature * barrier))
        hessian = self._objective.compute_hessian(curvature)
        diagonal = hessian.diagonal()
        diagonal = np.where(diagonal > 0, diagonal, diagonal[0] or 1.0)
        return curvature, add_diagonal(hessian, _DAMPING * diagonal)

    def _compute_step(self, curvature: Vector, hessian: Hessian, targets: list[Any]) -> _Step:
        """Compute the Newton step toward slack·multiplier = target for each `_Bound`."""
        objective, pairs = self._objective, list(zip(self._bounds, targets, strict=True))
        barrier_slope = sum(b.sign * b.mask * target / b.slack for b, target in pairs)
        ratio_step = curvature * (self._residual + barrier_slope)
        gradient = objective.compute_gradient(self._ratio + ratio_step)
        x_step = objective.subproblem.compute_step(hessian, gradient, self._x, self._formulation)
        value_step = objective.compute_dual_values(x_step)
        ratio_step = persist_vector(ratio_step + curvature * value_step)
        bound_steps = []
        for bound, target in pairs:
            slack_step = bound.sign * bound.mask * ratio_step
            new_multiplier = (bound.mask * target - bound.multiplier * slack_step) / bound.slack
            bound_steps.append((slack_step, new_multiplier - bound.multiplier))
        return _Step(x_step, value_step, ratio_step, bound_steps)

    def _find_max_length(self, step: _Step, fraction: float) -> float:
        """Return the length, at most 1, at which a slack or multiplier falls by `fraction`."""
        rate = fraction
        for bound, (slack_step, multiplier_step) in zip(self._bounds, step.bounds, strict=True):
            multiplier = bound.multiplier + (1 - bound.mask)
            rates = np.minimum(slack_step / bound.slack, multiplier_step / multiplier)
            rate = max(rate, -float(rates.min()))
        return fraction / rate

    def _compute_complementarity(self, step: _Step, length: float) -> float:
        """Return E_P Σ slack·multiplier after a step of this `length`."""
        return sum(
            float(self._p @ ((bound.slack + length * slack) * (bound.multiplier + length * z)))
            for bound, (slack, z) in zip(self._bounds, step.bounds, strict=True)
        )

    def _take_step(self, step: _Step, length: float, target: float) -> None:
        """Move all variables. The dual values are recomputed from x while `target` is large.

        Updates would carry the rounding error of the early, larger x. Later they are more accurate.
        """

        def add_step(values: Vector, change: Vector) -> Vector:
            return persist_vector(values + length * change)

        self._x = self._x + length * step.x
        self._ratio = add_step(self._ratio, step.ratio)
        if target > _TOLERANCE * np.abs(self._x).max():
            self._dual_values = self._objective.compute_dual_values(self._x)
        else:
            self._dual_values = add_step(self._dual_values, step.dual_values)
        self._bounds = [
            replace(b, slack=add_step(b.slack, slack), multiplier=add_step(b.multiplier, z))
            for b, (slack, z) in zip(self._bounds, step.bounds, strict=True)
        ]
        self._linearize()


def _select_ratio(primal_ratio: Array, dual_ratio: Array) -> Array:
    """Return φ*′(s), which attains a bound exactly, where it agrees with the primal ratio."""
    return np.where(np.abs(dual_ratio - primal_ratio) <= _TOLERANCE, dual_ratio, primal_ratio)
