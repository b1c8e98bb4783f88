"""A proximal Newton method for the dual of a class with finitely many features."""

import math

import numpy as np

from balancing.data.matrix import Vector, map_rows
from balancing.data.standardized_matrix import DualEvaluation
from balancing.formulations import Formulation
from balancing.solvers.active_set_qp import Hessian, add_diagonal
from balancing.solvers.feature_newton.objective import DualObjective
from balancing.solvers.line_search import (
    find_initial_dual_value,
    find_step_length,
    is_full_step_acceptable,
)
from balancing.utils.arrays import Array
from balancing.utils.progress import count_iteration, report_progress

_MIN_DAMPING = 1e-14
# With fewer matrix entries, an exact Hessian costs less than the extra steps of BFGS.
_MIN_BFGS_ENTRIES = 200_000


class FeatureDual:
    """The current iterate x of a `DualObjective`, and the Newton steps that move it.

    An exact Hessian costs as much as many steps, so it is reused with BFGS updates while the Newton
    decrement falls quickly. On partitioned data, reading the rows dominates the cost, so every pass
    computes the Hessian. On sparse data it can be an operator, which costs a pass to build.
    Levenberg-Marquardt damping keeps the step finite when columns are collinear or few ratios are
    strictly inside their bounds.

    Attributes:
        x: The iterate, of shape (1 + columns,).
        hessian: The Hessian of E_P φ*(s) or its approximation, or None if it must be recomputed.
        is_infeasible: Whether the dual value has proved the primal infeasible.

    References:
        Lee, Sun and Saunders (2014), Proximal Newton-Type Methods for Minimizing Composite
        Functions.
        Nocedal and Wright (2006), Numerical Optimization.
    """

    def __init__(
        self, objective: DualObjective, x: Array | None = None, hessian: Hessian | None = None
    ) -> None:
        """Start at `x`, or by default at the least dispersed weights."""
        self._objective, self._matrix = objective, objective.matrix
        self._p, self._divergence = objective.p, objective.divergence
        self.hessian, self.is_infeasible = hessian, False
        if x is None:
            x = np.zeros(1 + self._matrix.shape[1])
            x[0] = find_initial_dual_value(self._divergence, self._p)
        self.x, self._evaluation = x, objective.evaluate_point(x)

    @property
    def ratio(self) -> Vector:
        if self._evaluation.ratio is not None:
            return self._evaluation.ratio
        return map_rows(self._divergence.ratio, self._evaluation.dual_values)

    @property
    def ipm(self) -> float:
        return self._objective.compute_ipm(self._gradient)

    @property
    def mean_ratio(self) -> float:
        return float(self._gradient[0])

    @property
    def _gradient(self) -> Array:
        return self._evaluation.moments

    def run_newton(
        self, formulation: Formulation, tolerance: float = 1e-17, max_iterations: int = 200
    ) -> bool:
        """Iterate toward the optimum of `formulation`.

        Returns:
            Whether the squared Newton decrement step′·hessian·step fell to `tolerance`. It is False
            if the decrement stalls, the iterations run out, or the primal is infeasible.
        """
        self._project_coefficients(formulation.max_dual_norm)
        objective = self._objective
        use_bfgs = (
            math.prod(self._matrix.shape) > _MIN_BFGS_ENTRIES and not objective.is_partitioned
        )
        damping, min_decrement, previous, stall_count = 1e-10, math.inf, math.inf, 0
        for _ in range(max_iterations):
            is_exact = not (use_bfgs and isinstance(self.hessian, np.ndarray))
            if self.hessian is None or is_exact:
                self.hessian = self._compute_hessian(formulation)
            diagonal = self.hessian.diagonal()
            if not np.isfinite(diagonal).all() or not np.isfinite(self._gradient).all():
                self.hessian = None  # A dual value is outside the domain of φ*.
                return False
            # A large x needs long steps, so the maximum damping decreases with its magnitude.
            damping = min(damping, max(1e-2 / (1 + np.abs(self.x).max()) ** 1.5, _MIN_DAMPING))
            damped = add_diagonal(self.hessian, damping * (1 + diagonal))
            step = objective.subproblem.compute_step(damped, self._gradient, self.x, formulation)
            decrement = float(step @ (damped @ step))
            count_iteration()
            report_progress(f"Newton decrement {decrement:.0e}")
            stall_count = stall_count + 1 if min_decrement / 2 < decrement < 1e-9 else 0
            if decrement <= 1e-6 * tolerance or stall_count > 5:
                return stall_count <= 5
            length = self._take_step(step, max(decrement, self._bound_descent(step, formulation)))
            if decrement <= tolerance:
                return True
            if objective.proves_infeasibility(self.x, formulation, self._evaluation.dual_values):
                self.is_infeasible = True
                return False
            if length < 0.5 or self._is_hessian_stale(decrement, previous, tolerance, is_exact):
                self.hessian = None
            if length < 0.1 and is_exact:
                damping = damping * max(10, 0.01 / length)
            elif length == 1:
                damping = max(damping / 30, _MIN_DAMPING)
            min_decrement, previous = min(min_decrement, decrement), decrement
        return False

    def _is_hessian_stale(
        self, decrement: float, previous: float, tolerance: float, is_exact: bool
    ) -> bool:
        """Return whether an exact Hessian would save more passes over the rows than it costs.

        It costs about 4 + len(x)/20 passes. The remaining steps are extrapolated from the linear
        convergence rate `decrement` / `previous`.
        """
        if is_exact and decrement < 1e-3:
            return False
        if decrement >= previous:
            return True
        step_count = math.log(decrement / tolerance) / math.log(previous / decrement)
        return (decrement < 1e-2 or decrement > previous / 10) and step_count > 4 + len(self.x) / 20

    @np.errstate(over="ignore", invalid="ignore")
    def _compute_hessian(self, formulation: Formulation) -> Hessian:
        if self._evaluation.gram is not None:
            return self._evaluation.gram
        curvature = map_rows(self._divergence.curvature, self.ratio)
        is_linear = self._objective.subproblem.is_linear_system(formulation)
        return self._objective.compute_hessian(curvature, allows_inexact_step=is_linear)

    def _project_coefficients(self, max_norm: float) -> None:
        """Rescale β if its norm exceeds `max_norm`, and reset the intercept so that E_P w = 1."""
        if (norm := self._objective.compute_norm(self.x)) > max_norm * (1 + 1e-9):
            x = self.x.copy()
            x[self._objective.coefficient_slice] *= max_norm / norm
            x[0] = -self._divergence.find_offset(self._matrix.multiply_vector(x[1:]), self._p)
            self.x, self._evaluation = x, self._objective.evaluate_point(x)

    def _evaluate_step(self, step: Array) -> DualEvaluation:
        """Evaluate x + `step`.

        Updating the previous dual values has less rounding error than recomputing them. On
        partitioned data, though, the loss of a worker would then recompute every earlier step.
        """
        if self._objective.is_partitioned:
            return self._objective.evaluate_point(self.x + step)
        return self._objective.evaluate_point(step, self._evaluation.dual_values)

    @np.errstate(over="ignore", invalid="ignore")
    def _take_step(self, step: Array, descent: float) -> float:
        """Move x along `step`, with a line search if needed, and return the step length."""
        length, trial = 1.0, self._evaluate_step(step)
        slope_change = float(step @ (trial.moments - self._gradient)) / descent
        if not is_full_step_acceptable(slope_change, descent):
            values, ratio = self._evaluation.dual_values, self.ratio
            direction = self._objective.compute_dual_values(step)
            # Under a small descent, the difference of the gradients can be mostly rounding error.
            known_change = slope_change if descent > 1e-3 and slope_change > 1 else None
            arguments = self._divergence, self._p, values, ratio, direction, descent
            length = find_step_length(*arguments, full_change=known_change)
            if length < 1:
                trial = self._evaluate_step(length * step)
        self._update_hessian(length * step, trial.moments - self._gradient)
        self.x, self._evaluation = self.x + length * step, trial
        return length

    def _update_hessian(self, step: Array, gradient_change: Array) -> None:
        """Apply the BFGS update, if the observed curvature is within a factor 10 of the model's.

        A step so short that `gradient_change` is mostly rounding error is skipped too.
        """
        if not isinstance(self.hessian, np.ndarray):
            return
        model_change = self.hessian @ step
        observed, predicted = float(step @ gradient_change), float(step @ model_change)
        if 1e-20 < predicted / 10 < observed < 10 * predicted:
            updated = self.hessian + np.outer(gradient_change, gradient_change / observed)
            updated -= np.outer(model_change, model_change / predicted)
            # The update amplifies a negative eigenvalue from rounding, as in a sparse Gram matrix.
            self.hessian = updated if updated.diagonal().min() >= 0 else None

    def _bound_descent(self, step: Array, formulation: Formulation) -> float:
        """Return a lower bound on the objective's initial rate of decrease along `step`.

        For convex penalties h, it is −(gradient′·step + h(x + step) − h(x)), less a bound on the
        rounding error.
        """
        x, gradient, leading = self.x, self._gradient, slice(len(self._objective.penalty.left))
        before = formulation.compute_dual_penalty(self._objective.compute_norm(x))
        after = formulation.compute_dual_penalty(self._objective.compute_norm(x + step))
        constraint_change = self._objective.penalty.compute_change(x[leading], step[leading])
        increase = gradient @ step + constraint_change + after - before
        return float(-increase - 1e-14 * (before + np.abs(gradient) @ np.abs(x)))
