"""Mehrotra's predictor-corrector interior-point method on a `ConicProgram`."""

import math
from typing import NamedTuple

import numpy as np

from balancing.formulations import Formulation, IPMPenalty
from balancing.solvers.feature_newton.objective import DualObjective
from balancing.solvers.row_space.newton_system import NewtonSystem
from balancing.solvers.row_space.program import ConicProgram, Iterate
from balancing.utils.arrays import Array
from balancing.utils.progress import count_iteration, report_progress

_MAX_ITERATIONS = 100
# Below this error, iterations that do not halve it are limited by rounding.
STALL_ERROR, _MAX_STALL_COUNT = 1e-6, 3
_BOUNDARY_FRACTION = 0.99
# The initial complementarity relative to the dispersion's scale. Under a bound on the IPM the
# multiplier is unknown, and takes far fewer iterations to decrease than to increase.
_INITIAL_GAP, _INITIAL_CONSTRAINED_GAP = 10.0, 1e6
# A warm start needs this relative complementarity for each unit of change in log μ, up to a limit.
_WARM_START_GAP, _MAX_WARM_START_CHANGE = 0.1, 1.6


class RowSpaceSolution(NamedTuple):
    """The result of a solve.

    Attributes:
        x: The variables of `DualObjective`.
        ratio: The primal ratio, which can exceed a bound by about `error`.
        error: The size of the last step plus the relative complementarity.
        min_pivot: That of the last `NewtonSystem`.
        is_infeasible: Whether `x` proves the primal infeasible.
    """

    x: Array
    ratio: Array
    error: float
    min_pivot: float = 0.0
    is_infeasible: bool = False


class _Checkpoint(NamedTuple):
    mu: float
    relative_gap: float
    iterate: Iterate


class RowSpaceMethod:
    """Solves formulations of one program. A solve for μ restarts from an iterate of a nearby μ."""

    def __init__(self, program: ConicProgram, objective: DualObjective) -> None:
        self._program, self._objective = program, objective
        self._center_sum = sum(float(cone.center.sum()) for cone in program.cones) or 1.0
        self._checkpoints: list[_Checkpoint] = []

    @np.errstate(all="ignore")
    def find_solution(self, formulation: Formulation, tolerance: float) -> RowSpaceSolution:
        """Iterate until the error is at most `tolerance`, and return the most accurate iterate."""
        if isinstance(formulation, IPMPenalty) and (start := self._find_warm_start(formulation)):
            solution = self._run_iterations(start, formulation, tolerance)
            if solution.error <= max(tolerance, STALL_ERROR):
                return solution
        self._checkpoints = []
        return self._run_iterations(self._make_cold_start(formulation), formulation, tolerance)

    def _make_cold_start(self, formulation: Formulation) -> Iterate:
        program, p = self._program, self._program.p
        margin = np.minimum((program.upper - program.lower) / 4, 0.5)
        r = p * np.clip(1.0, program.lower + margin, program.upper - margin)
        gradient = program.differentiate_dispersion(r)[0]
        gap = 1 + float(p @ np.abs(gradient - p @ gradient))
        if (cone := program.norm_cone) is None:
            product = _INITIAL_GAP * gap / len(p)
        else:
            bound = program.scale * cone.compute_initial_bound(r)
            gap *= _INITIAL_CONSTRAINED_GAP if formulation.constrains_ipm else _INITIAL_GAP
            product = max(gap, bound * formulation.compute_penalty_slope(bound)) / cone.center.sum()
        return Iterate(r, [cone.make_initial_point(r, product) for cone in program.cones])

    def _find_warm_start(self, formulation: IPMPenalty) -> Iterate | None:
        """Return the last checkpoint that is far enough from the boundary for the change in μ."""
        while self._checkpoints:
            mu, relative_gap, iterate = self._checkpoints.pop()
            max_change = min(relative_gap / _WARM_START_GAP, _MAX_WARM_START_CHANGE)
            if abs(np.log(factor := np.divide(formulation.value, mu))) <= max_change:
                return iterate.rescale_multipliers(factor)
        return None

    def _run_iterations(
        self, iterate: Iterate, formulation: Formulation, tolerance: float
    ) -> RowSpaceSolution:
        program, p = self._program, self._program.p
        best = self._make_solution(iterate, math.inf)
        stall_count, gap_unit = 0, formulation.compute_gap_unit(program.scale)
        for _ in range(_MAX_ITERATIONS):
            gap, penalty = iterate.compute_complementarity(), program.compute_totals(iterate).prod()
            if (x := self._find_infeasibility_proof(iterate, formulation, gap)) is not None:
                return self._make_solution(iterate, math.inf)._replace(x=x, is_infeasible=True)
            relative_gap = gap / (gap_unit + penalty)
            if isinstance(formulation, IPMPenalty):
                self._checkpoints.append(_Checkpoint(formulation.value, relative_gap, iterate))
            program.equalities.update_weight(iterate.points[0], 1 + gap + penalty)
            system = NewtonSystem(program, formulation, iterate)
            predictor = system.compute_step([0 * cone.center for cone in program.cones])
            # Near the solution, the full predictor step squares the error.
            result = iterate.add_step(predictor, 1.0)
            error = math.sqrt(predictor.r**2 @ (1 / p)) + relative_gap
            error += float(predictor.r**2 @ system.curvature) / (gap_unit + penalty)
            error += float(np.abs(result.points[0].residual).max())
            count_iteration()
            report_progress(f"Interior-point error {error:.0e}")
            stall_count = stall_count + 1 if best.error < min(2 * error, STALL_ERROR) else 0
            if error < best.error:
                best = self._make_solution(result, error)._replace(min_pivot=system.min_pivot)
            if stall_count >= _MAX_STALL_COUNT or not tolerance < error < math.inf:
                break
            corrector = system.compute_step(self._compute_targets(iterate, predictor, gap))
            length = self._find_max_length(iterate, corrector, _BOUNDARY_FRACTION)
            iterate = iterate.add_step(corrector, length)
        return best

    def _make_solution(self, iterate: Iterate, error: float) -> RowSpaceSolution:
        ratio = self._program.groups.expand_to_rows(iterate.r / self._program.p)
        return RowSpaceSolution(self._program.collect_dual_variables(iterate), ratio, error)

    def _find_infeasibility_proof(
        self, iterate: Iterate, formulation: Formulation, gap: float
    ) -> Array | None:
        """Return an x on the multipliers' ray whose dual value exceeds every dispersion, or None.

        The test reads the matrix, so it is made only if the Lagrangian predicts a large dual value.
        """
        if not formulation.constrains_ipm:
            return None
        program, objective = self._program, self._objective
        bound, multiplier = program.compute_totals(iterate)
        dual_value = multiplier * (bound - formulation.max_ipm / program.scale) - gap
        for cone, point in zip(program.cones, iterate.points, strict=True):
            dual_value -= 0.0 if cone is program.norm_cone else point.multiplier @ point.residual
        if not 1 < dual_value < math.inf:
            return None
        x, divergence = program.collect_dual_variables(iterate), objective.divergence
        if (max_dispersion := divergence.compute_dispersion_bound(objective.p)) < math.inf:
            x *= max(1.0, 10 * (1 + abs(max_dispersion)) / dual_value)
        x[0] -= divergence.find_offset(objective.compute_dual_values(x), objective.p)
        return x if objective.proves_infeasibility(x, formulation) else None

    def _compute_targets(self, iterate: Iterate, predictor: Iterate, gap: float) -> list[Array]:
        """Return the corrector's target for s∘z in each cone."""
        length = self._find_max_length(iterate, predictor, 1.0)
        predicted = iterate.add_step(predictor, length).compute_complementarity()
        product = predicted * np.divide(predicted, gap or 1.0) ** 2 / self._center_sum
        pairs = zip(self._program.cones, predictor.points, strict=True)
        return [product * cone.center - cone.compute_product(step) for cone, step in pairs]

    def _find_max_length(self, iterate: Iterate, step: Iterate, fraction: float) -> float:
        """Return `fraction` of the length at which a variable leaves its cone, or at most 1."""
        rate, cones = fraction, self._program.cones
        for cone, point, change in zip(cones, iterate.points, step.points, strict=True):
            rate = max(rate, cone.find_max_rate(point.slack, change.slack))
            rate = max(rate, cone.find_max_rate(point.multiplier, change.multiplier))
        return fraction / rate
