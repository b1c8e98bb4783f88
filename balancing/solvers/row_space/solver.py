"""The solver for linear classes and constraints with about as many columns as rows, or more."""

from dataclasses import replace
from functools import cached_property
from operator import itemgetter

import numpy as np

from balancing.classes.linear import EmpiricalLinear
from balancing.data.matrix import SparseMatrix
from balancing.formulations import Formulation, IPMConstraint, IPMPenalty
from balancing.solvers.base import SolverIterate
from balancing.solvers.certificate import DEFAULT_TOLERANCE, Certificate
from balancing.solvers.endpoints import MIN_IPM_PRECISION
from balancing.solvers.feature_newton.solver import FeatureNewtonSolver
from balancing.solvers.problem_data import ProblemData
from balancing.solvers.row_space.method import STALL_ERROR, RowSpaceMethod, RowSpaceSolution
from balancing.solvers.row_space.program import ConicProgram
from balancing.utils.memory import fits_in_memory

_MIN_COLUMN_COUNT, _MIN_COLUMNS_PER_ROW = 50, 0.75
_MAX_DENSIFIED_ENTRIES = 2**22  # A larger sparse matrix is left to conjugate gradients.
# Below these, Newton's method on the dual takes fewer operations for the 1-norm.
_MAX_DUAL_COLUMNS_PER_ROW, _MAX_DUAL_COEFFICIENTS_PER_ROW = 3, 0.25
_TOLERANCE, _RATIO_TOLERANCE = 1e-8, 1e-11
# Each is used if the solution for the previous one is not certified.
_TOLERANCES = _TOLERANCE, 1e-13
_LOOSE_TOLERANCES = 1e-5, *_TOLERANCES
# The relative μ at which the dispersion is negligible, and those at which it still breaks ties.
_LIMIT_MU, _TIE_BREAKING_MUS = 1e11, (1e3, 1e5, 1e7)
_MIN_UNIQUE_PIVOT = 1e-9  # A smaller pivot at `_LIMIT_MU` indicates a tie.
_FALLBACK_BYTES_PER_ENTRY = 48.0  # of the Hessian of `FeatureNewtonSolver`


class RowSpaceSolver(FeatureNewtonSolver):
    """Solves the primal by `RowSpaceMethod`, and falls back to the dual if that stalls."""

    @staticmethod
    def supports_problem(data: ProblemData) -> bool:
        if data.samples.is_partitioned or not isinstance(data.empirical_class, EmpiricalLinear):
            return False
        features = data.empirical_class.features
        row_count, feature_count = features.shape
        column_count = feature_count + len(data.constraints)
        if row_count * column_count > _MAX_DENSIFIED_ENTRIES and (
            features.sparse_rows is not None or isinstance(data.constraints.matrix, SparseMatrix)
        ):
            return False
        is_wide = column_count >= max(_MIN_COLUMNS_PER_ROW * row_count, _MIN_COLUMN_COUNT)
        return is_wide and data.divergence.has_derivatives

    def __init__(self, data: ProblemData) -> None:
        super().__init__(data)
        self._methods: dict[bool, RowSpaceMethod] = {}

    def make_formulation(self, relative_mu: float) -> Formulation:
        return IPMPenalty.from_relative_mu(relative_mu, self._ipm_unit)

    @cached_property
    def _ipm_unit(self) -> float:
        """The IPM of uniform weights, which many columns make far larger than the class's scale."""
        return max(self._class.compute_ipm(self.data.samples.p).value, self._class.scale)

    def solve_formulation(self, formulation: Formulation) -> SolverIterate:
        if self._has_sparse_dual(formulation):
            return super().solve_formulation(formulation)
        results = []
        for tolerance in _LOOSE_TOLERANCES if self.use_loose_tolerance else _TOLERANCES:
            solution = self._find_solution(formulation, tolerance)
            iterate = self._convert_solution(solution)
            if solution.is_infeasible or self._is_limited_by_rounding(iterate, formulation):
                return iterate
            results.append((error := self._compute_error(iterate, formulation), iterate))
            if error <= 100 * self.precision or solution.error > tolerance:
                break
        min_error, best = min(results, key=itemgetter(0))
        if min_error <= DEFAULT_TOLERANCE:
            return best
        if formulation.constrains_ipm and formulation.max_ipm < self._limit[1].min_ipm_bound:
            return self._convert_solution(self._limit[0])  # The driver reports the infeasibility.
        if not fits_in_memory(_FALLBACK_BYTES_PER_ENTRY * len(solution.x) ** 2):
            return best
        iterate = super().solve_formulation(formulation)
        return best if min_error < min(1.0, self._compute_error(iterate, formulation)) else iterate

    def _is_limited_by_rounding(self, iterate: SolverIterate, formulation: Formulation) -> bool:
        """Return whether the IPM is 0, under a penalty that amplifies its rounding error.

        No solver is certified then, and the driver returns the endpoint δ_min.
        """
        rounding_penalty = formulation.compute_penalty(1e-14 * self._ipm_unit)
        return iterate.delta <= 1e-12 * self._ipm_unit and rounding_penalty > DEFAULT_TOLERANCE

    def _has_sparse_dual(self, formulation: Formulation) -> bool:
        """Predict whether few coefficients are nonzero, on a matrix that is not very wide.

        Under the 1-norm, χ² and uncorrelated columns, they are the soft-thresholded imbalances.
        """
        row_count, column_count = self._objective.matrix.shape
        if self._class.coef_norm != 1 or column_count > _MAX_DUAL_COLUMNS_PER_ROW * row_count:
            return False
        units = self._class.ipm_per_std
        count = int(_MAX_DUAL_COEFFICIENTS_PER_ROW * row_count) - len(self.data.constraints)
        if not 0 < count < len(units):
            return False
        imbalance = units * np.abs(self._class.compute_imbalance(self.data.samples.p))
        delta = float(np.sort(imbalance)[-count])
        mu = float(np.sum(2 * np.maximum(imbalance - delta, 0.0) / units / units))
        return formulation.compute_log_residual(delta, mu) > 0

    def find_min_ipm(self) -> Certificate | None:
        """Solve at one huge μ, unless exact balance is feasible.

        If several weights minimize the IPM, rounding at that μ hides which is the least dispersed.
        The result is then that of a smaller μ that attains the same IPM.
        """
        if certificate := super().find_min_ipm():
            return certificate
        solution, limit = self._limit
        is_tight = limit.delta * (1 - MIN_IPM_PRECISION) <= limit.min_ipm_bound
        if not (limit.error <= DEFAULT_TOLERANCE and is_tight):
            return None
        if solution.error <= STALL_ERROR and solution.min_pivot >= _MIN_UNIQUE_PIVOT:
            return limit
        for relative_mu in _TIE_BREAKING_MUS:
            point = self.certify_iterate(self.solve_relative_mu(relative_mu))
            if point.error <= DEFAULT_TOLERANCE and point.delta <= limit.delta * (1 + 1e-9):
                return replace(point, min_ipm_bound=limit.min_ipm_bound)
        return limit

    @cached_property
    def _limit(self) -> tuple[RowSpaceSolution, Certificate]:
        solution = self._find_solution(self.make_formulation(_LIMIT_MU), _TOLERANCE)
        return solution, self.certify_iterate(self._convert_solution(solution))

    def _find_solution(self, formulation: Formulation, tolerance: float) -> RowSpaceSolution:
        if (is_exact := formulation == IPMConstraint(0.0)) not in self._methods:
            program = ConicProgram(self.data, is_exact)
            self._methods[is_exact] = RowSpaceMethod(program, self._objective)
        return self._methods[is_exact].find_solution(formulation, tolerance)

    @np.errstate(all="ignore")
    def _convert_solution(self, solution: RowSpaceSolution) -> SolverIterate:
        """Near a bound, use φ*′(s), which is exact there, if it agrees with the primal ratio."""
        objective, ratio = self._objective, solution.ratio.clip(*self.divergence.domain)
        dual_ratio = self.divergence.ratio(objective.compute_dual_values(solution.x)[:])
        lower, upper = self.divergence.domain
        is_at_bound = np.minimum(dual_ratio - lower, upper - dual_ratio) <= _RATIO_TOLERANCE
        should_replace = is_at_bound | (ratio != solution.ratio)
        ratio = np.where(
            should_replace & (np.abs(dual_ratio - ratio) <= _TOLERANCE), dual_ratio, ratio
        )
        ipm = objective.compute_ipm(objective.compute_gradient(ratio))
        return self._make_iterate(solution.x, ratio, ipm)
