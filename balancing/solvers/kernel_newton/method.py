"""An inexact Newton method for a kernel quadratic, with continuation in the ridge parameter."""

import math

import numpy as np

from balancing.divergences import Divergence
from balancing.solvers.constraints import LinearConstraints
from balancing.solvers.kernel_newton.newton_step import NewtonState, NewtonStepper, predict_state
from balancing.solvers.kernel_newton.operators import ExactOperator, KernelOperator
from balancing.solvers.kernel_newton.pairwise_descent import PairwiseDescent
from balancing.solvers.kernel_newton.quadratic import KernelQuadratic
from balancing.utils.arrays import Array
from balancing.utils.elementary import use_compiled_loops
from balancing.utils.memory import should_cache
from balancing.utils.progress import count_iteration, report_progress

# Ridge parameters, relative to the kernel's variance.
_MIN_RIDGE, _ROUNDING_LIMITED_RIDGE = 1e-15, 1e-12
# With fewer rows, pairwise descent does not repay the time to load numba.
_MIN_DESCENT_SIZE = 1000
# Relative to the residual variance. Below this shift, pairwise descent is faster than the sketch.
_MAX_DESCENT_SHIFT = 1.0
# The square of this residual, 1e-9, bounds the duality gap of a descent that needs no Newton step.
_MAX_DESCENT_ERROR = 3e-5
# Tolerances on the sum of the primal and dual residuals.
_FINAL_TOLERANCE, _LOOSE_TOLERANCE, _STAGE_TOLERANCE, _INITIAL_TOLERANCE = 1e-7, 5e-4, 3e-2, 0.3


class KernelNewtonMethod:
    """Minimizes quadratic / (2·ridge) + D.

    The initial point is the solution for a low-rank sketch of K, or at a tiny ridge, the result of
    `pairwise_descent`. `newton_step` states the equations and the notation.

    References:
        Allgower and Georg (2003), Introduction to Numerical Continuation Methods.
        Dembo, Eisenstat and Steihaug (1982), Inexact Newton Methods.
    """

    def __init__(
        self, divergence: Divergence, constraints: LinearConstraints, use_descent: bool = True
    ) -> None:
        self._divergence, self._constraints = divergence, constraints
        self._use_descent = use_descent and np.min(divergence.domain[0]) > -math.inf
        self._state: NewtonState | None = None
        self._exact: ExactOperator
        self._prefer_descent = False  # whether the last descent converged

    def set_quadratic(
        self, quadratic: KernelQuadratic, column_ridges: Array, factor_tolerance: float = 0.0
    ) -> None:
        """Set the problem of the next solves, which start from the last solve's weights.

        Args:
            quadratic: Its groups and its q must be the same in every call.
            column_ridges: The penalty on each constraint's multiplier, of shape (constraints,).
            factor_tolerance: If positive, K is nearly unchanged, and the last Cholesky factor
                remains in use until the shift has changed by this fraction.
        """
        factorization = self._exact.factorization if factor_tolerance else None
        self.p, self.gram = quadratic.groups.probabilities, quadratic.make_gram()
        self._quadratic, self._exact = quadratic, ExactOperator(quadratic, self.gram)
        if factorization:
            factorization.shift_tolerance = factor_tolerance
            self._exact.factorization = factorization
        stepper = NewtonStepper(quadratic, self._divergence, self._constraints, column_ridges)
        if self._state is not None:
            stepper.prefer_iterative = self._stepper.prefer_iterative
            stepper.residual_variance = self._stepper.residual_variance
            self._state = stepper.recompute_dual_values(self._exact, self._state)
        self._stepper: NewtonStepper = stepper
        self._previous_state: NewtonState | None = None
        self._descent: PairwiseDescent | None = None

    def solve_ridge(self, ridge: float, use_loose_tolerance: bool) -> tuple[NewtonState, Array]:
        """Return the solution, whose ridge has a lower limit, and its ratio."""
        ridge, state = max(ridge, _MIN_RIDGE * self._stepper.kernel_variance), self._state
        tolerance = _LOOSE_TOLERANCE if use_loose_tolerance else _FINAL_TOLERANCE
        if state is not None and ridge > 100 * state.ridge:
            state = None
        elif state is not None and self._previous_state is not None:
            state = predict_state(self._previous_state, state, ridge)
        result = None
        if ridge < (max_ridge := self.max_descent_ridge):
            if state is None or state.ridge > max(10 * ridge, max_ridge):
                result = self._solve_by_descent(None, ridge, tolerance)
            elif self._prefer_descent:
                result = self._solve_by_descent(state, ridge, tolerance)
        if result is None:
            state = state or self._initialize_state(ridge)
            result = self._run_continuation(self._exact, state, ridge, tolerance)
        if self._state is not None and self._state.ridge != ridge:
            self._previous_state = self._state
        self._state = result
        return result, self._stepper.compute_ratio(result)

    def compute_sensitivity(self, columns: Array) -> Array:
        """Return `NewtonStepper.compute_sensitivity` at the last solution."""
        assert self._state is not None
        # After a converged descent there is no factor to reuse.
        self._stepper.prefer_iterative |= self._prefer_descent
        return self._stepper.compute_sensitivity(self._exact, self._state, columns)

    @property
    def max_descent_ridge(self) -> float:
        """Below it the shift, about n·ridge, is too small for a sketch to be accurate."""
        if len(self.p) < _MIN_DESCENT_SIZE or not self._use_descent:
            return 0.0
        return _MAX_DESCENT_SHIFT * self._quadratic.residual_variance / len(self.p)

    def _solve_by_descent(
        self, state: NewtonState | None, ridge: float, tolerance: float
    ) -> NewtonState | None:
        """Run pairwise descent, and full steps unless it converges. Return None if either fails."""
        stepper, divergence, p = self._stepper, self._divergence, self.p[:]
        columns = stepper.constraint_matrix[:, 1:]
        descent = self._descent or PairwiseDescent(self._quadratic, self.gram, columns, divergence)
        self._descent, self._prefer_descent, stepper.prefer_iterative = None, False, False
        if state is None:
            r, multipliers = descent.make_initial_point()
        else:
            ratio = divergence.project_ratio(stepper.compute_ratio(state), p)
            r, multipliers = p * ratio[:], state.multipliers * (state.ridge / ridge)
        goal = max(tolerance, min(self._estimate_rounding_error(ridge), _MAX_DESCENT_ERROR))
        for _ in range(3):
            with use_compiled_loops():
                status = descent.minimize_objective(stepper, ridge, r, multipliers, goal / 2)
            if status == "out of memory":
                return None
            state = stepper.make_state(self._exact, ridge, r, multipliers)
            if stepper.compute_residuals(state).sum() <= goal:
                self._descent, self._prefer_descent = descent, True
                return state
            if status == "slow":
                break
        assert state is not None
        del descent
        return self._run_full_newton(self._exact, state, ridge, tolerance)

    def _estimate_rounding_error(self, ridge: float) -> float:
        """Return a residual below which rounding error may prevent progress."""
        return 1e-6 + 1e-13 * self._stepper.kernel_variance / ridge

    def _initialize_state(self, ridge: float) -> NewtonState:
        """Run continuation on the sketch while the shift exceeds its residual."""
        stepper, sketch = self._stepper, self._exact.sketch
        stepper.prefer_iterative, stepper.residual_variance = True, float(sketch.residual.mean())
        initial_ridge = max(ridge, 0.03 * stepper.kernel_variance)
        sketch_ridge = max(ridge, min(0.2 * stepper.residual_variance / len(self.p), initial_ridge))
        state = stepper.make_initial_state(sketch, initial_ridge)
        state = self._run_continuation(sketch, state, sketch_ridge, _INITIAL_TOLERANCE)
        state = stepper.recompute_dual_values(self._exact, state)
        if state.ridge > 3 * ridge:
            state = self._run_continuation(self._exact, state, state.ridge, _INITIAL_TOLERANCE)
        return state

    def _run_continuation(
        self, kernel: KernelOperator, state: NewtonState, ridge: float, tolerance: float
    ) -> NewtonState:
        """Decrease the ridge parameter to `ridge` in stages, by an adaptive factor.

        Full Newton steps are fast but can cycle. A stage that fails is retried with the square root
        of its factor, or with damped steps if the factor is at most 8.
        """
        factor = 1e3
        for _ in range(60):
            stage_ridge = ridge if state.ridge < 2 * factor * ridge else state.ridge / factor
            is_final = stage_ridge == ridge
            stage_tolerance = tolerance if is_final else max(tolerance, _STAGE_TOLERANCE)
            result = self._run_full_newton(kernel, state, stage_ridge, stage_tolerance)
            if result is None and state.ridge / stage_ridge > 8:
                factor = math.sqrt(state.ridge / stage_ridge)
                continue
            state = result or self._run_damped_newton(kernel, state, stage_ridge, stage_tolerance)
            if is_final:
                break
            factor *= 2
        return state

    def _run_full_newton(
        self, kernel: KernelOperator, state: NewtonState, ridge: float, tolerance: float
    ) -> NewtonState | None:
        """Take full steps until convergence, or return None after four without progress.

        A residual that stops decreasing below its rounding error counts as converged. Steps far
        from the optimum use single precision, and cannot be the last under a tight `tolerance`.

        The forcing term follows the residual, which gives quadratic convergence. It is never much
        smaller than is needed to reach `tolerance` in one step.
        """
        stepper = self._stepper
        min_residuals, stall_count, error, is_far = np.full(2, np.inf), 0, 1.0, False
        rounding_tolerance = self._estimate_rounding_error(ridge)
        while stall_count < 4:
            forcing_term = min(0.03, max(error, 0.1 * tolerance / max(error, 1e-300), 1e-5))
            trial = stepper.take_full_step(kernel, state, ridge, forcing_term, is_far)
            state = stepper.safeguard_step(state, trial)
            residuals = stepper.compute_residuals(state)
            error = float(residuals.sum())
            count_iteration()
            report_progress(f"Newton error {error:.0e}")
            has_converged = error <= tolerance or min_residuals.sum() <= error <= rounding_tolerance
            if has_converged and (not state.is_approximate or tolerance >= _STAGE_TOLERANCE):
                return state
            is_far = error > _STAGE_TOLERANCE / 3
            stall_count = 0 if (residuals < 0.8 * min_residuals).any() else stall_count + 1
            min_residuals = np.minimum(min_residuals, residuals)
        return None

    def _run_damped_newton(
        self, kernel: KernelOperator, state: NewtonState, ridge: float, tolerance: float
    ) -> NewtonState:
        """Take steps with a line search. Each increases the dual value, so they cannot cycle.

        The initial point has the weights of `state`, rescaled to `ridge`. Below
        `_ROUNDING_LIMITED_RIDGE`, a residual that stalls is the rounding error of the dual values.
        """
        stepper = self._stepper
        stepper.prefer_iterative &= not should_cache(16.0 * len(self.p) ** 2)
        is_rounding_limited = ridge < _ROUNDING_LIMITED_RIDGE * stepper.kernel_variance
        factor = state.ridge / ridge
        alpha, multipliers, s = factor * state.alpha, factor * state.multipliers, factor * state.s
        min_error, stall_count = math.inf, 0
        for _ in range(500):
            state = stepper.normalize_state(NewtonState(ridge, alpha, multipliers, s, s))
            error = float(stepper.compute_residuals(state).sum())
            has_improved = error < 0.8 * min_error
            min_error, stall_count = (error, 0) if has_improved else (min_error, stall_count + 1)
            if error <= tolerance or (stall_count > 10 and is_rounding_limited):
                return state
            trial = stepper.take_full_step(kernel, state, ridge, 1e-6)
            count_iteration()
            if (length := stepper.search_line(state, trial)) < 1e-16:
                return state
            alpha = state.alpha + length * (trial.alpha - state.alpha)
            multipliers = state.multipliers + length * (trial.multipliers - state.multipliers)
            s = state.s + length * (trial.s - state.s)
        return NewtonState(ridge, alpha, multipliers, s, s)
