"""`Lipschitz` or `SupNorm`, with linear constraints or an added `Linear` class."""

from dataclasses import replace
from functools import partial

import numpy as np

from balancing.classes.combination import EmpiricalCombination
from balancing.classes.empirical import EmpiricalClass
from balancing.classes.feature_space import FeatureSpaceClass
from balancing.classes.linear import EmpiricalLinear
from balancing.formulations import Formulation, IPMPenalty
from balancing.solvers.base import Solver, SolverIterate
from balancing.solvers.clipped_ratio.solver import ClippedRatioSolver
from balancing.solvers.multiplier_newton.linear_terms import LinearTerms, append_features
from balancing.solvers.multiplier_newton.newton import Evaluation, MultiplierNewton
from balancing.solvers.problem_data import PrimalDualPair, ProblemData
from balancing.solvers.row_costs import RowCostSolver
from balancing.solvers.structured import StructuredSolver
from balancing.solvers.transport_forest.solver import TransportSolver

_TOLERANCE, _LOOSE_TOLERANCE = 1e-12, 1e-8


class MultiplierNewtonSolver(StructuredSolver):
    """Newton's method on the multipliers and coefficients, around the class's own solver."""

    name = "multiplier Newton"
    formulations = (IPMPenalty,)
    accepts_mixed_groups = True
    has_cvxpy_fallback = True

    @staticmethod
    def supports_problem(data: ProblemData) -> bool:
        pointwise, linear = _split_class(data.empirical_class)
        has_terms = bool(data.constraints) or linear is not None
        return has_terms and _select_inner_solver(data, pointwise) is not None

    def __init__(self, data: ProblemData) -> None:
        Solver.__init__(self, data)  # The groups are those of the inner solver.
        pointwise, linear = _split_class(data.empirical_class)
        constraints = append_features(data.constraints, linear) if linear else data.constraints
        inner_type = _select_inner_solver(data, pointwise)
        assert inner_type is not None
        inner = inner_type(replace(data, empirical_class=pointwise, constraints=constraints))
        self._groups, self.p, self.divergence = inner.groups, inner.p, inner.divergence
        self._linear = linear
        self._newton = MultiplierNewton(inner, LinearTerms(constraints, inner.groups, linear))

    def solve_formulation(self, formulation: Formulation) -> SolverIterate:
        tolerance = _LOOSE_TOLERANCE if self.use_loose_tolerance else _TOLERANCE
        primal, dual = self._newton.solve_dual(formulation.value, tolerance)
        ratio, delta = primal.iterate.ratio, primal.iterate.delta
        if linear := self._linear:
            imbalance = linear.features.target_mean - primal.gradient[len(self.data.constraints) :]
            delta += linear.compute_imbalance_norm(imbalance)
        return SolverIterate(
            ratio, delta, formulation.value, partial(self._build_pair, primal, dual)
        )

    def _build_pair(self, primal: Evaluation, dual: Evaluation) -> PrimalDualPair:
        multipliers, coefficients = np.split(dual.multipliers, [len(self.data.constraints)])
        pair = replace(primal.iterate.build_pair(), multipliers=multipliers)
        if dual is not primal:
            pair = replace(pair, function=dual.iterate.build_pair().function)
        if self._linear is None:
            return pair
        combination = self.data.empirical_class
        assert isinstance(combination, EmpiricalCombination)
        order = 1 if combination.parts[0] is self._linear else -1
        functions = [self._linear.make_function(coefficients), pair.function][::order]
        caches = [None, pair.measurement_cache][::order]
        return replace(
            pair, function=combination.add_functions(functions), measurement_cache=caches
        )


def _split_class(
    empirical_class: EmpiricalClass,
) -> tuple[EmpiricalClass, FeatureSpaceClass | None]:
    """Return the other part and the `Linear` part of a sum of two, or else the class and None."""
    match empirical_class:
        case EmpiricalCombination(parts=[first, second], norm_order=1, factor=1):
            for other, linear in ((first, second), (second, first)):
                if isinstance(linear, EmpiricalLinear):
                    return other, linear
    return empirical_class, None


def _select_inner_solver(
    data: ProblemData, pointwise: EmpiricalClass
) -> type[RowCostSolver] | None:
    solvers = ClippedRatioSolver, TransportSolver
    return next((x for x in solvers if x.supports_class(pointwise, data.divergence)), None)
