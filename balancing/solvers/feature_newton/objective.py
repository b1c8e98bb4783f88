"""The dual problem of a class with finitely many features, on a set of rows."""

import math
from functools import cached_property
from typing import cast

import numpy as np

from balancing.classes.feature_space import FeatureSpaceClass
from balancing.data.matrix import PartitionedArray, SparseMatrix, Vector, map_rows
from balancing.data.standardized_matrix import DualEvaluation, StandardizedMatrix
from balancing.divergences import Bounded, ChiSquared, Divergence
from balancing.formulations import Formulation
from balancing.solvers.active_set_qp import Hessian, PiecewiseLinearPenalty
from balancing.solvers.feature_newton.sparse_hessian import MAX_DIRECT_COLUMNS, SparseHessian
from balancing.solvers.feature_newton.subproblem import ProximalSubproblem
from balancing.solvers.problem_data import ProblemData
from balancing.utils.arrays import Array
from balancing.utils.memory import check_memory

# The diagonal preconditioner ignores the correlations of dense columns, which are often strong.
_MAX_ITERATIVE_DENSE_COLUMNS = 4
_MIN_RANGE_EXCESS = 25.0  # about twice the maximum of KL, so both tests have a similar tolerance


class DualObjective:
    """A function of x = (intercept, θ, β), which both methods of the solver minimize.

    θ are the multipliers of the linear constraints, and β the coefficients of the features. With
    the dual values s = [1 matrix]·x and the ratio w = φ*′(s), it is

        E_P φ*(s) − intercept − Σ θ·bound − β′·target_mean + dual_penalty(‖β‖).

    Attributes:
        matrix: The constraints' columns, followed by the features.
        p: The probability of each row of `matrix`.
        divergence: The divergence of those rows.
        penalty: The terms in the intercept and θ.
        coefficient_slice: The indices of β in x.
    """

    def __init__(
        self, data: ProblemData, matrix: StandardizedMatrix, p: Vector, divergence: Divergence
    ) -> None:
        self._data, self.matrix, self.p, self.divergence = data, matrix, p, divergence
        self._class = cast(FeatureSpaceClass, data.empirical_class)
        self.penalty = PiecewiseLinearPenalty.from_constraints(data.constraints)
        self.coefficient_slice = slice(1 + len(data.constraints), None)
        self.subproblem = ProximalSubproblem(self._class, self.penalty)
        self.is_partitioned = isinstance(p, PartitionedArray)
        if self.is_partitioned:
            # Partitions that run at the same time each hold several matrices of this shape.
            count = matrix.shape[1]
            job = f"With Dask, the Hessian of {count:,} columns"
            check_memory(96.0 * count**2, job, "Use fewer columns or levels, or call .compute().")

    def subsample_rows(self, stride: int) -> DualObjective:
        """Return the objective of every `stride`-th row, in memory."""
        p, divergence = self.p[::stride], self.divergence.take_rows(slice(None, None, stride))
        matrix = self.matrix.subsample_rows(stride)
        return DualObjective(self._data, matrix, p / p.sum(), divergence)

    def compute_norm(self, x: Array) -> float:
        return self._class.compute_coefficient_norm(x[self.coefficient_slice])

    def compute_ipm(self, gradient: Array) -> float:
        return self._class.compute_imbalance_norm(-gradient[self.coefficient_slice])

    def compute_dual_values(self, x: Array) -> Vector:
        return self.matrix.multiply_vector(x[1:]) + x[0]

    def compute_gradient(self, ratio: Vector) -> Array:
        """Return the gradient of E_P φ*(s) − β′·target_mean where φ*′(s) = `ratio`."""
        return self._subtract_target(self.matrix.compute_bordered_moments(self.p * ratio))

    def compute_hessian(self, curvature: Vector, allows_inexact_step: bool = False) -> Hessian:
        """Return [1 matrix]′·diag(p·curvature)·[1 matrix], as an operator if that is cheaper.

        `allows_inexact_step` is whether it serves a single linear solve, which may stop early.
        """
        rows, weights = self.matrix.sparse_rows, self.p * curvature
        if rows is not None and (
            rows.shape[1] > MAX_DIRECT_COLUMNS
            or (allows_inexact_step and len(rows.dense_columns) <= _MAX_ITERATIVE_DENSE_COLUMNS)
        ):
            return SparseHessian(self._standardized_rows, weights[:], allows_inexact_step)
        return self.matrix.compute_gram(weights)

    @cached_property
    def _standardized_rows(self) -> SparseMatrix:
        return self.matrix.to_matrix()

    @np.errstate(over="ignore", invalid="ignore")
    def evaluate_point(self, x: Array, offsets: Vector | None = None) -> DualEvaluation:
        """Compute the dual values [1 matrix]·x + offsets and the gradient there.

        That takes one pass, or two if the divergence differs by row and so cannot take a block.
        """
        ratio = self.divergence.ratio
        if self.divergence.row_count is not None:
            values = self.compute_dual_values(x) + (0.0 if offsets is None else offsets)
            w = map_rows(ratio, values)
            return DualEvaluation(values, self.compute_gradient(w), None, w)
        curvature = self.divergence.curvature if self.is_partitioned else None
        evaluation = self.matrix.evaluate_dual(x, self.p, ratio, curvature, offsets)
        self._subtract_target(evaluation.moments)
        return evaluation

    def proves_infeasibility(
        self, x: Array, formulation: Formulation, dual_values: Vector | None = None
    ) -> bool:
        """Return whether the dual value at `x` exceeds every dispersion.

        The value is taken at the intercept of `x`. The certificate's dual value optimizes the
        intercept, which would take further passes over the rows.
        """
        if not formulation.constrains_ipm or np.abs(x).max() < 100:
            return False
        divergence, max_dispersion = self._feasibility_test
        values = self.compute_dual_values(x) if dual_values is None else dual_values
        multipliers = x[1 : self.coefficient_slice.start]
        dual_value = self._class.features.target_mean @ x[self.coefficient_slice] + x[0]
        dual_value += self._data.constraints.compute_dual_term(multipliers)
        dual_value -= formulation.compute_dual_penalty(self.compute_norm(x))
        if self._uses_range_test and dual_value - values.max() > _MIN_RANGE_EXCESS:
            return True
        with np.errstate(over="ignore", invalid="ignore"):
            dual_value -= self.p @ map_rows(divergence.evaluate_conjugate, values)
        return bool(dual_value > max_dispersion + abs(max_dispersion) + 1)

    @cached_property
    def _uses_range_test(self) -> bool:
        """Whether to stop once the target's mean of the dual function exceeds its source maximum.

        That refutes all nonnegative weights. The maximum of χ² grows with the row count, and
        conjugate gradients would take thousands of passes to exceed it.
        """
        is_iterative = (
            self.matrix.sparse_rows is not None and self.matrix.shape[1] > MAX_DIRECT_COLUMNS
        )
        return (
            is_iterative and not self._data.constraints and np.min(self.divergence.domain[0]) >= 0
        )

    @cached_property
    def _feasibility_test(self) -> tuple[Divergence, float]:
        """A divergence with the same domain and a finite maximum dispersion, and that maximum."""
        divergence = self.divergence
        if (bound := divergence.compute_dispersion_bound(self.p)) == math.inf:
            divergence = Bounded(ChiSquared(), *divergence.domain)
            bound = divergence.compute_dispersion_bound(self.p)
        return divergence, bound

    def _subtract_target(self, moments: Array) -> Array:
        moments[self.coefficient_slice] -= self._class.features.target_mean
        return moments
