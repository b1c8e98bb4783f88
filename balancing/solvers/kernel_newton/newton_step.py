"""One primal-dual semismooth Newton step of the kernel problem.

Let ridge = σ² / (2·radius²), let b be the operator's `mean_embedding`, and let A hold a column of
ones and the linear constraints. On the source's points, the optimality conditions are

    s = K·α + b / ridge + A·multipliers    (the dual values),
    q − ridge·α = p·φ*′(s)                 (the primal weights equal the dual weights),

together with the constraints on A′·r, where r = q − ridge·α. A step linearizes φ*′ at a point z,
which gives

    s = z + shift·(α_z − α),    α_z = (q − p·φ*′(z)) / ridge,    shift = ridge / (p·φ*″(z)).

Eliminating s leaves a system in K + diag(shift). A row at a bound of the domain has φ*″ = 0 and
α = α_z, so the system contains only the other rows, which are called free.

A column of A with a positive entry in `column_ridges` is a feature rather than a constraint. Its
multiplier has a ridge penalty, so its condition is A′·r + ridge·column_ridge·multiplier = bound.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from balancing.divergences import Divergence
from balancing.solvers.active_set_qp import PiecewiseLinearPenalty, solve_penalized_qp
from balancing.solvers.constraints import LinearConstraints
from balancing.solvers.kernel_newton.operators import KernelOperator, solve_penalized_cg
from balancing.solvers.kernel_newton.quadratic import KernelQuadratic
from balancing.solvers.line_search import find_initial_dual_value, find_step_length
from balancing.utils.arrays import Array, Index


@dataclass(frozen=True, eq=False)
class NewtonState:
    """An iterate, in the notation of the module's docstring.

    Attributes:
        ridge: The regularization at which the iterate was computed.
        alpha: The kernel coefficients α, of shape (n,).
        multipliers: The intercept, followed by the multiplier of each linear constraint.
        s: The dual values, of shape (n,).
        z: The linearization point of the next step, of shape (n,). It equals `s` at the optimum.
        is_approximate: Whether `s` has the error of a single-precision product.
    """

    ridge: float
    alpha: Array
    multipliers: Array
    s: Array
    z: Array
    is_approximate: bool = False


def predict_state(previous: NewtonState, last: NewtonState, ridge: float) -> NewtonState:
    """Extrapolate two solutions linearly in log(ridge), or return `last` if they are too far apart.

    The products of α, s and the multipliers with the ridge are affine in r. So their extrapolations
    are consistent, without a product with K.
    """
    interval, step = math.log(last.ridge / previous.ridge), math.log(ridge / last.ridge)
    if not (abs(step) <= 3 * abs(interval) and 0 < abs(interval) < 1.5 and abs(step) < 1.5):
        return last
    fraction = step / interval
    a, b = (1 + fraction) * last.ridge / ridge, -fraction * previous.ridge / ridge
    multipliers = a * last.multipliers + b * previous.multipliers
    if (np.sign(multipliers) != np.sign(last.multipliers))[1:].any():
        return last  # The other sign may be infeasible.
    alpha, s = a * last.alpha + b * previous.alpha, a * last.s + b * previous.s
    return NewtonState(ridge, alpha, multipliers, s, last.z + fraction * (last.z - previous.z))


class NewtonStepper:
    """Computes Newton steps, their safeguards and their residuals.

    Attributes:
        kernel_variance: The variance of the points in the RKHS, which is the scale of K.
        constraint_matrix: The matrix A.
        residual_variance: An estimate of the conditional variance of a point given the others.
        prefer_iterative: True until conjugate gradients have been slower than a factorization.
    """

    def __init__(
        self,
        quadratic: KernelQuadratic,
        divergence: Divergence,
        constraints: LinearConstraints,
        column_ridges: Array,
    ) -> None:
        self._divergence, self._constraints = divergence, constraints
        self._p, self._q = quadratic.groups.probabilities[:], quadratic.source_q
        constraint_columns = quadratic.groups.take_group_values(constraints.matrix)
        self._column_ridges = np.append(0.0, column_ridges)
        self.constraint_matrix = np.column_stack([np.ones(len(self._p)), constraint_columns])
        self._penalty = PiecewiseLinearPenalty.from_constraints(constraints)
        self.kernel_variance = quadratic.variance
        self.residual_variance = quadratic.residual_variance
        self.prefer_iterative = True

    def make_initial_state(self, kernel: KernelOperator, ridge: float) -> NewtonState:
        """Return the state with α = 0 that linearizes at the least dispersed weights."""
        z = np.full(len(self._p), find_initial_dual_value(self._divergence, self._p))
        multipliers = np.zeros(self.constraint_matrix.shape[1])
        return NewtonState(ridge, np.zeros_like(z), multipliers, kernel.mean_embedding / ridge, z)

    def make_state(
        self, kernel: KernelOperator, ridge: float, r: Array, multipliers: Array
    ) -> NewtonState:
        """Return the state that linearizes at the estimate `r`, with a new intercept.

        A row at a bound linearizes at its dual value, or just inside the bound if that frees it.
        """
        divergence, ratio, (lower, upper) = self._divergence, r / self._p, self._divergence.domain
        is_free = (r > self._p * lower) & (r < self._p * upper)
        state = NewtonState(ridge, (self._q - r) / ridge, multipliers.copy(), ratio, ratio)
        s = self.recompute_dual_values(kernel, state).s
        with np.errstate(all="ignore"):
            scores = divergence.score(ratio)
            offset = (
                (s - scores)[is_free].mean()
                if is_free.any()
                else divergence.find_offset(s, self._p)
            )
            z = np.where(is_free, scores, s - offset)
            z = self._clip_linearization(z, ratio - 0.01, ratio + 0.01)[0]
        state.multipliers[0] -= offset
        return replace(state, s=s - offset, z=z)

    def take_proximal_step(
        self, r: Array, multipliers: Array, ridge: float, weight: float
    ) -> Array:
        """Return the multipliers' step at a fixed `r`, under a penalty of weight·‖step‖²/2."""
        ridges = ridge * self._column_ridges
        gradient = r @ self.constraint_matrix + ridges * multipliers
        return solve_penalized_qp(np.diag(ridges + weight), gradient, multipliers, self._penalty)

    def recompute_dual_values(self, kernel: KernelOperator, state: NewtonState) -> NewtonState:
        """Recompute s from α and the multipliers, in double precision."""
        g = kernel.multiply_vector(state.alpha) + kernel.mean_embedding / state.ridge
        return replace(state, s=g + self.constraint_matrix @ state.multipliers)

    def take_full_step(
        self,
        kernel: KernelOperator,
        state: NewtonState,
        ridge: float,
        forcing_term: float,
        single_precision: bool = False,
    ) -> NewtonState:
        """Take an undamped Newton step toward the optimum at `ridge`.

        Rows of relative curvature below 1 first take the fixed-point update α = α_z. A row is left
        out of the system if its curvature is negligible both against 1, for s, and against the sum
        over all rows, for the multipliers.

        The multipliers' step minimizes a quadratic whose Hessian is the Schur complement
        ridge·A′·(K + diag(shift))⁻¹·A. That is singular when few rows are free, so a small multiple
        of one row's contribution is added.

        After an inexact solve, s differs from z + shift·(α_z − α). The latter is more accurate
        where the shift is small, so the next z weights it by variance / (variance + shift), with
        the residual variance.

        Args:
            kernel: The operator K.
            state: The current iterate, possibly at another ridge.
            ridge: The regularization of the new iterate.
            forcing_term: The relative residual required of an iterative linear solve.
            single_precision: Whether s may keep the error of a single-precision product.
        """
        a, penalty, variance = self.constraint_matrix, self._penalty, self._residual_variance
        ratio = self._divergence.ratio(state.z)
        curvature = self._compute_relative_curvature(ratio, ridge)
        free = _find_free_rows(curvature)
        alpha_z = (self._q - self._p * ratio) / ridge
        alpha = np.where(curvature < 1, alpha_z, state.alpha)
        s = initial_s = state.s + (1 / ridge - 1 / state.ridge) * kernel.mean_embedding
        if (alpha != state.alpha).any():
            is_well_conditioned = ridge > 1e-8 * self.kernel_variance
            s = initial_s + kernel.multiply_vector(alpha - state.alpha, is_well_conditioned)

        shift, free_a = self.kernel_variance / curvature[free], a[free]
        rhs = shift * (alpha_z - alpha)[free] + (state.z - s)[free]
        system = kernel.build_system(free, shift, self.prefer_iterative)
        solutions = system.apply_inverse(np.column_stack([rhs, free_a]))
        alpha_step, solved_a = solutions[:, 0], solutions[:, 1:]
        hessian = ridge * (free_a.T @ solved_a)
        row_contribution = ridge / (self.kernel_variance + ridge * len(ratio))
        hessian += np.diag(1e-13 * hessian.diagonal() + 1e-7 * row_contribution)
        gradient = (self._q - ridge * alpha) @ a - ridge * (alpha_step @ free_a)
        hessian += np.diag(ridge * self._column_ridges)
        gradient += ridge * self._column_ridges * state.multipliers
        multiplier_step = solve_penalized_qp(hessian, gradient, state.multipliers, penalty)
        alpha_step = alpha_step - solved_a @ multiplier_step
        if system.multiply_vector is not None:
            is_active = (state.multipliers + multiplier_step != 0) | (penalty.left == penalty.right)
            rhs = rhs - free_a @ multiplier_step
            alpha_step, correction, self.prefer_iterative = solve_penalized_cg(
                system,
                rhs,
                free_a[:, is_active],
                solved_a[:, is_active],
                alpha_step,
                forcing_term,
                self._column_ridges[is_active],
            )
            multiplier_step[is_active] += correction

        alpha[free] += alpha_step
        multipliers = state.multipliers + multiplier_step
        multipliers[1:] = self._constraints.project_multipliers(multipliers[1:])
        is_approximate = system.is_single_precision and single_precision
        if is_approximate:
            s = initial_s + kernel.multiply_vector(alpha - state.alpha, single_precision=True)
            s += a @ (multipliers - state.multipliers)
        else:
            s = self.recompute_dual_values(kernel, NewtonState(ridge, alpha, multipliers, s, s)).s
        linearized_s = state.z[free] + shift * (alpha_z - alpha)[free]
        z = s.copy()
        z[free] += (linearized_s - s[free]) * (variance / (variance + shift))
        return NewtonState(ridge, alpha, multipliers, s, z, is_approximate)

    def safeguard_step(self, previous: NewtonState, state: NewtonState) -> NewtonState:
        """Limit the change in the linearization point z, to keep the set of free rows stable.

        Raising a row's ratio by Δw lowers its own dual value by about p·Δw·variance / ridge, with
        the residual variance. So φ*′(z) is clipped to the interval between the previous and the
        primal ratio, widened by the Δw that would cancel the step in z.

        Similar rows that enter the free set together overshoot. So the number of rows whose
        relative curvature rises above 1 is limited, in order of decreasing change in their ratio.
        """
        old_ratio = self._divergence.ratio(previous.z)
        primal_ratio = self._compute_primal_ratio(state)
        margin = np.abs(state.z - previous.z) * (state.ridge / self._residual_variance) / self._p
        low, high = np.minimum(primal_ratio, old_ratio), np.maximum(primal_ratio, old_ratio)
        z, clipped = self._clip_linearization(state.z, low - margin, high + margin)
        was_free = self._compute_relative_curvature(old_ratio, state.ridge) > 1
        is_free = self._compute_relative_curvature(clipped, state.ridge) > 1
        entering = np.flatnonzero(is_free & ~was_free)
        entering = entering[np.argsort(-np.abs(clipped - old_ratio)[entering])]
        deferred = entering[np.count_nonzero(was_free) // 7 + 30 :]
        z[deferred] = previous.z[deferred]
        return replace(state, z=z)

    def normalize_state(self, state: NewtonState) -> NewtonState:
        """Shift the intercept so that E_P φ*′(s) = 1, and set z = s."""
        offset = self._divergence.find_offset(state.s, self._p)
        multipliers = state.multipliers.copy()
        multipliers[0] -= offset
        s = state.s - offset
        return replace(state, multipliers=multipliers, s=s, z=s)

    def search_line(self, state: NewtonState, trial: NewtonState) -> float:
        """Find a step length from a normalized `state` to `trial` that raises the dual value."""
        p, ratio = self._p, self._divergence.ratio(state.s)
        s_step, multiplier_step = trial.s - state.s, trial.multipliers - state.multipliers
        g_step = s_step - self.constraint_matrix @ multiplier_step
        descent = float((p * (self._compute_primal_ratio(state) - ratio)) @ g_step)
        descent -= float((p * ratio) @ self.constraint_matrix @ multiplier_step)
        descent -= self._penalty.compute_change(state.multipliers, multiplier_step)
        ridge_step = state.ridge * self._column_ridges * multiplier_step
        descent -= float(ridge_step @ state.multipliers)
        if not descent > 1e-14:
            return 1.0
        curvature = state.ridge * float((trial.alpha - state.alpha) @ g_step)
        curvature += float(ridge_step @ multiplier_step)
        return find_step_length(self._divergence, p, state.s, ratio, s_step, descent, curvature)

    def compute_residuals(self, state: NewtonState) -> Array:
        """Return the primal residual ‖φ*′(z) − w‖ and the dual residual ‖s − z‖, in L²(P).

        The first includes the maximum residual of the linear constraints. Each of those is weighted
        by its multiplier, since their product enters the duality gap.
        """
        p, penalty, multipliers = self._p, self._penalty, state.multipliers
        primal_ratio = self._compute_primal_ratio(state)
        ratio_error = np.minimum(np.abs(self._divergence.ratio(state.z) - primal_ratio), 1e100)
        dual_error = np.minimum(np.abs(state.s - state.z), 1e100)
        means = (p * primal_ratio) @ self.constraint_matrix
        means += state.ridge * self._column_ridges * multipliers
        feasible_means = np.clip(means, -penalty.right, -penalty.left)
        targets = np.where(multipliers != 0, -penalty.compute_slope(multipliers), feasible_means)
        violation = (np.abs(means - targets) * np.abs(multipliers).clip(1, 300)).max()
        return np.array([math.sqrt(p @ ratio_error**2) + violation, math.sqrt(p @ dual_error**2)])

    def compute_ratio(self, state: NewtonState) -> Array:
        """Return the primal ratio, or φ*′(z) in the rows where that is tiny or at a bound.

        Elsewhere φ*′(z) has the rounding error of the dual values, which grows as 1 / ridge.
        """
        dual_ratio = self._divergence.ratio(state.z)
        is_free = self._compute_relative_curvature(dual_ratio, state.ridge) > 1e-6
        return np.where(is_free, self._compute_primal_ratio(state), dual_ratio)

    def compute_sensitivity(
        self, kernel: KernelOperator, state: NewtonState, columns: Array
    ) -> Array:
        """Return the derivative of columns′·r in x, if columns·x is added to s.

        The multipliers are held fixed. A large system is replaced by its preconditioner.
        """
        curvature = self._compute_relative_curvature(self._divergence.ratio(state.z), state.ridge)
        free = _find_free_rows(curvature)
        shift = self.kernel_variance / curvature[free]
        system = kernel.build_system(free, shift, self.prefer_iterative)
        return state.ridge * (columns[free].T @ system.apply_inverse(columns[free]))

    @property
    def _residual_variance(self) -> float:
        return max(self.residual_variance, 1e-3 * self.kernel_variance)

    def _clip_linearization(self, z: Array, low: Array, high: Array) -> tuple[Array, Array]:
        """Return the nearest point to `z` whose ratio is in [low, high], and that ratio."""
        ratio = self._divergence.ratio(z)
        clipped = np.clip(ratio, low, high)
        return np.where(clipped != ratio, self._divergence.score(clipped), z), clipped

    def _compute_primal_ratio(self, state: NewtonState) -> Array:
        return (self._q - state.ridge * state.alpha) / self._p

    def _compute_relative_curvature(self, ratio: Array, ridge: float) -> Array:
        """Return kernel_variance / shift, the gain of a row's fixed-point iteration s → w → s."""
        return self._p * self._divergence.curvature(ratio) * (self.kernel_variance / ridge)


def _find_free_rows(curvature: Array) -> Index:
    return np.flatnonzero(curvature > 1e-3 / len(curvature) * min(1, 1e-3 * curvature.sum()))
