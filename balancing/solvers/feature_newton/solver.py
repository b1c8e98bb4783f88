"""The solver for linear classes: Newton's method on the dual, with one variable per feature."""

import math
from typing import cast

import numpy as np

from balancing.classes.feature_space import FeatureSpaceClass
from balancing.data.matrix import Vector
from balancing.formulations import Formulation, IPMConstraint, IPMPenalty, SquaredIPMPenalty
from balancing.solvers.base import SolverIterate
from balancing.solvers.certificate import DEFAULT_TOLERANCE, Certificate, compute_certificate
from balancing.solvers.feature_newton.dual import FeatureDual
from balancing.solvers.feature_newton.interior_point import InteriorPointMethod
from balancing.solvers.feature_newton.objective import DualObjective
from balancing.solvers.problem_data import PrimalDualPair, ProblemData
from balancing.solvers.structured import StructuredSolver
from balancing.utils.arrays import Array

_MAX_DIRECT_ITERATIONS = 80
# Above this max |x|, rounding in the dual values can make a converged iterate inaccurate.
_MAX_UNCHECKED_MAGNITUDE = 1e5
_SAMPLED_ROWS_PER_COLUMN = 300
_SMALL_SAMPLE_ENTRIES, _MAX_SAMPLE_ENTRIES = 2**22, 2**27


class FeatureNewtonSolver(StructuredSolver):
    """Initializes a `FeatureDual`, and falls back to the interior-point method if it stalls."""

    name = "feature Newton"
    formulations = (IPMPenalty, IPMConstraint, SquaredIPMPenalty)

    @staticmethod
    def supports_problem(data: ProblemData) -> bool:
        has_features = isinstance(data.empirical_class, FeatureSpaceClass)
        return has_features and data.divergence.has_derivatives

    def __init__(self, data: ProblemData) -> None:
        super().__init__(data)
        self._class = cast(FeatureSpaceClass, data.empirical_class)
        constraint_matrix = self._class.groups.take_group_values(data.constraints.matrix)
        matrix = self._class.features.prepend_columns(constraint_matrix)
        self._objective = DualObjective(data, matrix, self.p, self.divergence)
        self._dual: FeatureDual | None = None

    def solve_formulation(self, formulation: Formulation) -> SolverIterate:
        if self._dual is None or self._dual.is_infeasible:
            self._dual = self._initialize_dual(formulation)
        tolerance = 1e-6 if self.use_loose_tolerance else 1e-17
        dual = self._dual
        has_converged = dual.run_newton(formulation, tolerance, _MAX_DIRECT_ITERATIONS)
        iterate = self._make_iterate(dual.x, dual.ratio, dual.ipm)
        if dual.is_infeasible or (
            has_converged and np.abs(dual.x).max() < _MAX_UNCHECKED_MAGNITUDE
        ):
            return iterate
        newton_error = self._compute_error(iterate, formulation)
        if has_converged and newton_error <= 100 * self.precision:
            return iterate
        x, ratio = InteriorPointMethod(self._objective, formulation).find_solution()
        self._dual = FeatureDual(self._objective, x)
        self._dual.is_infeasible = self._objective.proves_infeasibility(x, formulation)
        if self._objective.is_partitioned:
            # Lazy weights must be a short function of the rows, so they are recomputed from x.
            self._dual.run_newton(formulation, tolerance, _MAX_DIRECT_ITERATIONS)
            x, ratio = self._dual.x, self._dual.ratio
        with np.errstate(all="ignore"):
            ipm = self._objective.compute_ipm(self._objective.compute_gradient(ratio))
        interior_iterate = self._make_iterate(x, ratio, ipm)
        max_error = math.inf if self._dual.is_infeasible else max(newton_error, self.precision)
        if self._compute_error(interior_iterate, formulation) > max_error:
            self._dual = dual
            return iterate
        return interior_iterate

    def find_min_ipm(self) -> Certificate | None:
        """Return the solution with IPM 0, if exact balance is feasible."""
        certificate = self.certify_formulation(IPMConstraint(0.0))
        is_balanced = certificate.delta <= 1e-10 * self._class.resolution
        if certificate.error <= DEFAULT_TOLERANCE and is_balanced:
            return certificate
        self._dual = None
        return None

    def _make_iterate(self, x: Array, ratio: Vector, ipm: float) -> SolverIterate:
        coefficient_slice = self._objective.coefficient_slice

        def build_pair() -> PrimalDualPair:
            function = self._class.make_function(x[coefficient_slice])
            return self._make_pair(ratio, function, x[1 : coefficient_slice.start])

        return SolverIterate(ratio, ipm, self._objective.compute_norm(x), build_pair)

    @np.errstate(all="ignore")
    def _compute_error(self, iterate: SolverIterate, formulation: Formulation) -> float:
        return compute_certificate(self.data, formulation, iterate.build_pair()).error

    def _initialize_dual(self, formulation: Formulation) -> FeatureDual:
        """Start from the solution and Hessian of a strided subsample, or from g = 0.

        The subsample is solved only to its sampling error. Its solution is rejected if E_P w on all
        rows is far from 1, as happens when the subsample omits an outlying row. A sparse matrix is
        not subsampled, since that would empty its rare columns.
        """
        row_count, column_count = self._objective.matrix.shape
        min_rows = _SAMPLED_ROWS_PER_COLUMN * (column_count + 10)
        min_rows = min(min_rows, _MAX_SAMPLE_ENTRIES // column_count)
        sample_size = max(min_rows, min(row_count // 24, _SMALL_SAMPLE_ENTRIES // column_count))
        if (stride := row_count // sample_size) >= 3 and self._objective.matrix.sparse_rows is None:
            objective = self._objective.subsample_rows(stride)
            subsample = FeatureDual(objective)
            if subsample.run_newton(formulation, column_count / len(objective.p), 12):
                dual = FeatureDual(self._objective, subsample.x, subsample.hessian)
                if 0.5 < dual.mean_ratio < 2:
                    return dual
        return FeatureDual(self._objective)
