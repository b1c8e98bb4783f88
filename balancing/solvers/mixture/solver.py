"""The solver for combinations of `RKHS` and `Linear` classes: Newton's method on their mixture."""

import math
from dataclasses import dataclass

import numpy as np

from balancing.classes.combination import EmpiricalCombination
from balancing.classes.feature_space import FeatureSpaceClass
from balancing.classes.kernel_space import EmpiricalRKHS
from balancing.classes.term import EmpiricalTerm
from balancing.formulations import Formulation, SquaredIPMPenalty
from balancing.solvers.base import SolverIterate
from balancing.solvers.mixture.brackets import CoefficientBrackets
from balancing.solvers.mixture.decomposition import Decomposition, iterate_parts, nest_caches
from balancing.solvers.mixture.subproblems import (
    FeatureSubproblem,
    KernelSubproblem,
    MixtureSolution,
)
from balancing.solvers.problem_data import PrimalDualPair, ProblemData
from balancing.solvers.structured import StructuredSolver
from balancing.utils.arrays import Array

# The systems in the leaves and in the features are dense.
_MAX_LEAF_COUNT, _MAX_EXCESS_FEATURE_COUNT = 300, 1000
# Thresholds on `_Point.gap`.
_FINAL_GAP, _ROUNDING_GAP, _LOOSE_GAP, _LOCAL_GAP = 1e-9, 1e-7, 1e-3, 3e-2
_MAX_ITERATIONS, _MAX_STALLED_ITERATIONS = 60, 10
# Beside a kernel, features are usually balanced almost exactly.
_INITIAL_FEATURE_IPM = 1e-2


@dataclass(frozen=True, eq=False)
class _Point:
    """A subproblem's solution, with its IPM `delta` and the norm `mu` of its dual function.

    Attributes:
        penalty: The 2 / σ² that it was computed for.
        absolute_gap: Its duality gap in problem (7), which is 0 only at the optimal mixture.
    """

    solution: MixtureSolution
    penalty: float
    delta: float
    mu: float
    absolute_gap: float

    @property
    def gap(self) -> float:
        return self.absolute_gap / (self.delta * self.mu or 1.0)

    @property
    def final_gap(self) -> float:
        """The gap that suffices. Under a constraint on the IPM, the absolute gap counts too."""
        return _FINAL_GAP / min(max(self.delta * self.mu / 100, 1.0), 100.0)


class MixtureSolver(StructuredSolver):
    """Solves problem (7) for a mixture of the leaves' squared IPMs, and iterates on the mixture.

    Each solve gives the leaves' IPMs δ and dual norms μ. As a function of μ, δ is the gradient of
    the concave function min Σ μ·δ + D. Its Hessian gives a linear model of δ, whose optimal mixture
    is the next one. Near the solution, BFGS updates replace the Hessian.

    References:
        Nocedal and Wright (2006), Numerical Optimization.
    """

    name = "mixture Newton"
    formulations = (SquaredIPMPenalty,)
    precision = 1e-8
    has_cvxpy_fallback = True

    @staticmethod
    def supports_problem(data: ProblemData) -> bool:
        if not isinstance(data.empirical_class, EmpiricalCombination | EmpiricalTerm):
            return False
        parts = list(iterate_parts(data.empirical_class))
        others = [
            x.function_class for x in parts if not isinstance(x.function_class, EmpiricalRKHS)
        ]
        return (
            data.divergence.has_derivatives
            and all(isinstance(other, FeatureSpaceClass) for other in others)
            and sum(part.leaf_count for part in parts) <= _MAX_LEAF_COUNT
            and sum(len(x.ipm_per_std) for x in others)
            <= len(data.samples.p) + _MAX_EXCESS_FEATURE_COUNT
        )

    def __init__(self, data: ProblemData) -> None:
        super().__init__(data)
        parts = self._parts = Decomposition(data)
        self._tree = parts.tree
        subproblem_type = KernelSubproblem if parts.kernel_parts else FeatureSubproblem
        self._subproblem = subproblem_type(data, parts)
        self._point: _Point | None = None
        self._hessian: Array | None = None  # −∂δ/∂μ near `_point`

    def solve_formulation(self, formulation: Formulation) -> SolverIterate:
        point = self._point = self._optimize_mixture(2 / formulation.value)
        solution = point.solution
        ratio = self._parts.groups.expand_to_rows(solution.ratio)

        def build_pair() -> PrimalDualPair:
            g = self._parts.combine_functions(solution.kernel_functions, solution.beta)
            cache = nest_caches(self.data.empirical_class, self._subproblem.grams)
            return self._make_pair(ratio, g, solution.multipliers, cache)

        return SolverIterate(ratio, point.delta, point.mu, build_pair)

    def _optimize_mixture(self, penalty: float) -> _Point:
        """Minimize penalty·IPM² / 2 + D, and return the point of least gap.

        A step that increases the gap is bisected in the leaves that overshot. If there are none,
        its secant corrects the Hessian, and after further failures the step is shortened.
        """
        is_loose = self.use_loose_tolerance or not (self._point or self._tree.is_quadratic)
        coefficients, base, best = self._choose_initial_coefficients(penalty), None, None
        brackets, stall_count, failure_count = CoefficientBrackets(len(coefficients)), 0, 0
        for _ in range(_MAX_ITERATIONS):
            point = self._solve_subproblem(coefficients, penalty, is_loose)
            if self.use_loose_tolerance or not is_loose:
                stall_count = 0 if best is None or point.gap < 0.7 * best.gap else stall_count + 1
                best = point if best is None or point.gap < best.gap else best
                if self._has_converged(best, stall_count):
                    break
            is_worse = (
                base is not None
                and point.absolute_gap > base.absolute_gap
                and point.gap > _ROUNDING_GAP
            )
            failure_count, length = (failure_count + 1) % 5 if is_worse else 0, 1.0
            if base is None or not failure_count:
                self._update_hessian(base, point)
                base = point
            elif not brackets.record_overshoot(
                base.solution.coefficients,
                point.solution.coefficients,
                point.solution.ipms > base.delta,
                point.solution.norms > base.mu,
            ):
                self._apply_bfgs(base.solution, point.solution, 1e6 if failure_count == 1 else 1)
                length = 0.3 ** (failure_count - 1)
            coefficients = self._predict_coefficients(base, penalty, length)
            coefficients = brackets.clip_step(base.solution.coefficients, coefficients)
            is_loose = self.use_loose_tolerance or (is_loose and base.gap > _LOCAL_GAP)
        return best or point

    def _has_converged(self, point: _Point, stall_count: int) -> bool:
        is_rounding_limited = min(point.gap, point.absolute_gap) <= _ROUNDING_GAP
        return (
            self._tree.is_quadratic
            or point.gap <= (_LOOSE_GAP if self.use_loose_tolerance else point.final_gap)
            or stall_count >= (2 if is_rounding_limited else _MAX_STALLED_ITERATIONS)
        )

    def _choose_initial_coefficients(self, penalty: float) -> Array:
        if (point := self._point) is None or self._tree.is_quadratic:
            ipms = np.full(self._parts.leaf_count, _INITIAL_FEATURE_IPM)
            ipms[self._parts.kernel_leaves] = 1.0
            return penalty * self._tree.make_coefficients(ipms)
        if self._hessian is not None and 1 / 3 < penalty / point.penalty < 3:
            return self._predict_coefficients(point, penalty)
        return penalty / point.penalty * point.solution.coefficients

    def _solve_subproblem(self, coefficients: Array, penalty: float, is_loose: bool) -> _Point:
        solution = self._subproblem.solve_mixture(coefficients, is_loose)
        penalty *= solution.coefficients[0] / coefficients[0]
        delta = self._tree.compute_norm(solution.ipms)
        mu = self._tree.compute_norm(solution.norms, is_dual=True)
        gap = (penalty * delta * delta + mu * mu / penalty) / 2 - solution.norms @ solution.ipms
        return _Point(solution, penalty, delta, mu, float(gap))

    def _predict_coefficients(self, point: _Point, penalty: float, length: float = 1.0) -> Array:
        """Return the mixture after a step of this `length` toward the solution of the model.

        The model is solved to about the error of a Newton step, which keeps an early step from
        requiring exact balance of features for which that may be infeasible.
        """
        assert self._hessian is not None
        solution, unit = point.solution, math.sqrt(point.delta * point.mu / penalty) or 1.0
        ipms, norms = solution.ipms / unit, solution.norms / (penalty * unit)
        gap = max(0.1 * min(point.gap, 1.0) ** 2, 0.1 * point.final_gap)
        new_ipms, new_norms = self._tree.solve_model(ipms, norms, penalty * self._hessian, gap)
        new_ipms, new_norms = (
            (1 - length) * old + length * new for old, new in ((ipms, new_ipms), (norms, new_norms))
        )
        return penalty * new_norms / new_ipms

    def _update_hessian(self, previous: _Point | None, point: _Point) -> None:
        """Recompute the Hessian at `point`, unless BFGS updates converge quickly."""
        is_local = previous is not None and np.allclose(
            point.solution.norms, previous.solution.norms, rtol=0.3, atol=1e-8 * point.mu
        )
        if previous is None or not is_local or point.gap > previous.gap / 3:
            self._hessian = self._subproblem.compute_hessian(point.solution)
        if previous is not None and is_local:
            self._apply_bfgs(previous.solution, point.solution, 10.0)

    def _apply_bfgs(self, old: MixtureSolution, new: MixtureSolution, max_factor: float) -> None:
        """Update the Hessian, if that changes its curvature by less than `max_factor`."""
        assert self._hessian is not None
        step, change = new.norms - old.norms, old.ipms - new.ipms
        model_change = self._hessian @ step
        observed, predicted = float(step @ change), float(step @ model_change)
        if 0 < predicted / max_factor < observed < max_factor * predicted:
            self._hessian += np.outer(change, change / observed)
            self._hessian -= np.outer(model_change, model_change / predicted)
