"""The terms of the dual whose variables enter the inner problem as a linear cost on each row."""

import numpy as np

from balancing.classes.feature_space import FeatureSpaceClass
from balancing.data.support import RowGroups
from balancing.formulations import IPMPenalty
from balancing.solvers.active_set_qp import PiecewiseLinearPenalty, solve_penalized_qp
from balancing.solvers.constraints import ConstraintBlock, LinearConstraints
from balancing.solvers.feature_newton.subproblem import ProximalSubproblem
from balancing.utils.arrays import Array


def append_features(constraints: LinearConstraints, linear: FeatureSpaceClass) -> LinearConstraints:
    """Return `constraints`, followed by an equality for the mean of each feature of `linear`."""
    features = linear.features
    matrix, mean = linear.groups.expand_to_rows(features.to_array()), features.target_mean
    block = ConstraintBlock(matrix, mean, mean, features.scale, features.resolution)
    return constraints.append_block(block)


class LinearTerms:
    """Linear constraints, whose multipliers have the penalty −Σ multiplier·bound.

    If there is a `linear` class, the last constraints are those of `append_features`. Their
    multipliers are its coefficients, which are also confined to the ball of radius μ.

    Attributes:
        columns: The coefficients, of shape (constraints, groups).
        resolution: The unit of each constraint's violation.
    """

    def __init__(
        self, constraints: LinearConstraints, groups: RowGroups, linear: FeatureSpaceClass | None
    ) -> None:
        self.columns = np.ascontiguousarray(groups.take_group_values(constraints.matrix).T)
        self.resolution = constraints.resolution
        left, right = -constraints.upper, -constraints.lower
        bound = np.full(len(constraints), np.inf)
        self._penalty = PiecewiseLinearPenalty(left, right, bound)
        self._subproblem: ProximalSubproblem | None = None
        if linear is not None:
            count = len(constraints) - len(linear.ipm_per_std)
            penalty = PiecewiseLinearPenalty(left[:count], right[:count], bound[:count])
            self._subproblem = ProximalSubproblem(linear, penalty)
            self._feature_slopes = np.append(np.zeros(count), left[count:])

    def compute_step(self, hessian: Array, gradient: Array, multipliers: Array, mu: float) -> Array:
        """Minimize the quadratic model at `multipliers` plus the penalty."""
        if self._subproblem is None:
            return solve_penalized_qp(hessian, gradient, multipliers, self._penalty)
        gradient = gradient + self._feature_slopes
        return self._subproblem.compute_step(hessian, gradient, multipliers, IPMPenalty(mu))

    def compute_residuals(self, gradient: Array, multipliers: Array, mu: float) -> Array:
        """Return the proximal gradient step, which is zero exactly at the optimum."""
        length = 1 + float(np.abs(multipliers).max()) if self._subproblem else 1.0
        identity = np.eye(len(gradient))
        return self.compute_step(identity / length, gradient, multipliers, mu) / length

    def compute_penalty_change(self, multipliers: Array, step: Array) -> float:
        return self._penalty.compute_change(multipliers, step)
