"""The subproblem of a proximal Newton step: a quadratic model plus the coefficients' norm penalty.

For each coefficient norm, one formulation makes the penalty separable: σ² turns the 2-norm into a
ridge penalty, δ turns the 1-norm into a lasso penalty, and μ turns the max-norm into a box. Any
other formulation is solved by a root search over the separable one's parameter. That search uses
only the quadratic model.
"""

import math
from typing import NamedTuple

import numpy as np

from balancing.classes.feature_space import FeatureSpaceClass
from balancing.formulations import Formulation, IPMConstraint, IPMPenalty, SquaredIPMPenalty
from balancing.solvers.active_set_qp import (
    Hessian,
    PiecewiseLinearPenalty,
    add_diagonal,
    solve_penalized_qp,
)
from balancing.utils.arrays import Array
from balancing.utils.root_finding import find_root

_SEPARABLE_FORMULATIONS: dict[float, type[Formulation]] = {
    1: IPMConstraint,
    2: SquaredIPMPenalty,
    math.inf: IPMPenalty,
}
_LOG_MU_RANGE = (-80.0, 100.0)


class _TrialStep(NamedTuple):
    """A step, with the IPM and the dual norm that the quadratic model predicts after it."""

    step: Array
    delta: float
    mu: float


class ProximalSubproblem:
    """The variables are those of `multiplier_penalty`, followed by the class's coefficients."""

    def __init__(self, features: FeatureSpaceClass, multiplier_penalty: PiecewiseLinearPenalty):
        self._class, self._multiplier_penalty = features, multiplier_penalty
        self._separable_type = _SEPARABLE_FORMULATIONS[features.coef_norm]
        self._log_mu = 2.0  # The root of the previous search, as a warm start.

    def is_linear_system(self, formulation: Formulation) -> bool:
        """Return whether a step takes a single linear solve."""
        is_ridge = type(formulation) is self._separable_type is SquaredIPMPenalty
        has_equalities = np.array_equal(
            self._multiplier_penalty.left, self._multiplier_penalty.right
        )
        return has_equalities and (is_ridge or formulation == IPMConstraint(0.0))

    def compute_step(
        self, hessian: Hessian, gradient: Array, x: Array, formulation: Formulation
    ) -> Array:
        """Minimize the quadratic model at `x` plus the dual penalty of `formulation`.

        A nearly singular model makes the step discontinuous at the search's root. Every convex
        combination of the two bracketing steps is then optimal, so they are interpolated to a
        residual of 0.
        """
        if formulation == IPMConstraint(0.0):
            penalty = self._multiplier_penalty.append_variables(len(self._class.ipm_per_std))
            return solve_penalized_qp(hessian, gradient, x, penalty)
        if type(formulation) is self._separable_type:
            return self._solve_separable(hessian, gradient, x, formulation.value, None).step
        last_step: Array | None = None

        def compute_residual(log_mu: float) -> tuple[float, _TrialStep]:
            nonlocal last_step
            separable = self._separable_type.from_relative_mu(math.exp(log_mu), self._class.scale)
            trial = self._solve_separable(hessian, gradient, x, separable.value, last_step)
            last_step = trial.step
            residual = formulation.compute_log_residual(trial.delta, trial.mu)
            return (0.0 if abs(residual) <= 1e-14 else residual), trial

        bracket = find_root(compute_residual, self._log_mu, 0.5, _LOG_MU_RANGE, 1e-10)
        self._log_mu = bracket.nearest.x
        below, above = bracket.below.result, bracket.above.result
        if below is above:
            return below.step
        low = np.subtract(*formulation.compute_optimality_terms(below.delta, below.mu))
        high = np.subtract(*formulation.compute_optimality_terms(above.delta, above.mu))
        return below.step + low / (low - high) * (above.step - below.step)

    def _solve_separable(
        self, hessian: Hessian, gradient: Array, x: Array, parameter: float, start: Array | None
    ) -> _TrialStep:
        """Solve the separable formulation, whose σ², δ or μ is `parameter`."""
        ipm_per_std, coef_norm = self._class.ipm_per_std, self._class.coef_norm
        indices = slice(len(self._multiplier_penalty.left), None)
        if coef_norm == 2:
            ridge = np.zeros_like(x)
            ridge[indices] = parameter / 2 / ipm_per_std / ipm_per_std
            hessian, gradient = add_diagonal(hessian, ridge), gradient + ridge * x
        slope = parameter / ipm_per_std if coef_norm == 1 else None
        bound = parameter * ipm_per_std if coef_norm == math.inf else math.inf
        penalty = self._multiplier_penalty.append_variables(len(ipm_per_std), slope, bound)
        step = solve_penalized_qp(hessian, gradient, x, penalty, start)
        if coef_norm == math.inf:
            # Compare the step, since a tiny bound would be lost to rounding in x + step.
            beta, beta_step = x[indices], step[indices]
            is_active = (beta_step <= -bound - beta) | (beta_step >= bound - beta)
            imbalance = (gradient + hessian @ step)[indices] * is_active
            return _TrialStep(step, self._class.compute_imbalance_norm(imbalance), parameter)
        mu = self._class.compute_coefficient_norm((x + step)[indices])
        return _TrialStep(step, parameter * (mu / 2 if coef_norm == 2 else 1), mu)
