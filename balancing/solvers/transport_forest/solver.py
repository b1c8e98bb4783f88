"""The Lipschitz problem as transport with a free source marginal, certified from its own plan."""

from functools import cache, cached_property, partial
from typing import cast

import numpy as np

from balancing.classes.empirical import EmpiricalClass
from balancing.classes.metric_space import EmpiricalLipschitz, TransportPlan
from balancing.classes.real_line import UnivariateLipschitz
from balancing.divergences import Divergence
from balancing.solvers.problem_data import PrimalDualPair, ProblemData
from balancing.solvers.row_costs import BlockIterate, RowCostSolver
from balancing.transport.costs import make_costs
from balancing.transport.envelopes import Envelope
from balancing.transport.forest_solver import ForestSolver
from balancing.transport.line_solver import LineSolver
from balancing.transport.solution import TransportSolution
from balancing.transport.supply_curve import is_supported
from balancing.utils.arrays import Array

_MIN_FIXED_MARGINAL_PAIRS = 150_000  # with fewer, the solver may not be compiled, and POT is faster
_SCREENING_SOURCE_COUNT = 64
# A smaller violation of the Lipschitz condition enters the duality gap only by its square.
_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE = 1e-10, 1e-14


class TransportSolver(RowCostSolver):
    """Solves `Lipschitz` problems under χ² or KL, if the target is nonnegative.

    The divergence may have any bounds, variances and costs. A source with a negative weight is a
    sink, which needs edges from the other sources. Those edges are generated only for a working set
    of sources, which grows until the potentials satisfy the Lipschitz condition on all pairs.
    """

    name = "transport forest"

    @staticmethod
    def supports_class(empirical_class: EmpiricalClass, divergence: Divergence) -> bool:
        if not isinstance(empirical_class, EmpiricalLipschitz):
            return False
        return is_supported(divergence) and not empirical_class.has_signed_target

    def __init__(self, data: ProblemData) -> None:
        super().__init__(data)
        self._empirical_class = cast(EmpiricalLipschitz, data.empirical_class)
        self._is_sink = np.zeros(len(self.p), np.bool_)
        self._last_solve: tuple[Array, float, BlockIterate]

    @cached_property
    def _source_points(self) -> Array:
        return self._empirical_class.support.points[self.class_group_indices]

    @cached_property
    def _solver(self) -> ForestSolver | LineSolver:
        """Constructed on first use, since that takes a pass over the costs."""
        lipschitz, support = self._empirical_class, self._empirical_class.support
        targets = lipschitz.targets
        arguments = self.p[:], support.q[targets], self.divergence, self.data.is_signed
        if isinstance(lipschitz, UnivariateLipschitz):
            return LineSolver(self._source_points[:, 0], support.points[targets, 0], *arguments)
        if len(self.p) == support.source_count:
            return ForestSolver(lipschitz.costs, *arguments)
        costs = make_costs(lipschitz.metric, support.points[targets], self._source_points)
        return ForestSolver(costs, *arguments)

    def solve_with_costs(self, mu: float, row_costs: Array | None) -> BlockIterate:
        radius = self._empirical_class.radius
        solution = self._solver.solve(mu * radius, row_costs)
        ratio, potentials = solution.ratio, solution.potentials
        # Potentials matter only up to a constant, which at a tiny μ would dominate f = g / μ.
        values = potentials - max(potentials.min(), potentials[ratio.argmax()] - 1)
        build_pair = cache(partial(self._build_pair, solution, values, mu))
        iterate = BlockIterate(ratio, radius * solution.cost, mu, build_pair, solution.tree_labels)
        self._last_solve = values, mu * radius, iterate
        return iterate

    def find_max_ipm(self) -> PrimalDualPair | None:
        """Solve the fixed-marginal problem, whose forest then warm-starts a solve at a small μ."""
        lipschitz = self._empirical_class
        is_small = len(self.p) * len(lipschitz.targets) < _MIN_FIXED_MARGINAL_PAIRS
        has_rows = self.divergence.row_count is not None
        if is_small or has_rows or not isinstance(self._solver, ForestSolver):
            return None
        solution = self._solver.solve_fixed_marginals(lipschitz.scale / lipschitz.radius)
        values = lipschitz.scale * (solution.potentials - solution.potentials.min())
        return self._build_pair(solution, values, 1.0)

    def extend_working_set(self, is_exhaustive: bool) -> bool:
        """Make a sink of each source whose value violates the Lipschitz condition from above.

        The exhaustive search reads the bound from the dual function, which the certificate reuses.
        The other checks only against the sources of lowest value, and also drops the sinks without
        a negative ratio if they are the majority.
        """
        if not (self.data.is_signed and isinstance(self._solver, ForestSolver)):
            return False
        values, slope, iterate = self._last_solve
        ratio, target_count = iterate.ratio, len(self._empirical_class.targets)
        metric, points = self._empirical_class.metric, self._source_points
        if is_exhaustive:
            upper_bounds = iterate.build_pair().function.source_values[self.class_group_indices]
        else:
            lowest = np.argsort(values)[:_SCREENING_SOURCE_COUNT]
            negated = Envelope(metric, points[lowest], -values[lowest], slope, -np.inf)
            upper_bounds = -negated(points)
        tolerance = _ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * np.abs(values).max()
        is_new = (values > upper_bounds + tolerance) & (self.divergence.domain[0] < 0)
        has_new = bool(np.any(is_new & ~self._is_sink))
        is_needed = self._is_sink & (ratio < -_ABSOLUTE_TOLERANCE) | is_new
        unused_count = np.count_nonzero(self._is_sink & ~is_needed)
        should_prune = not is_exhaustive and unused_count > max(is_needed.sum(), target_count)
        if has_new or should_prune:
            self._is_sink = is_needed if should_prune else self._is_sink | is_new
            sinks = np.flatnonzero(self._is_sink)
            self._solver.set_sinks(sinks, make_costs(metric, points[sinks], points))
        return has_new

    def _build_pair(self, solution: TransportSolution, values: Array, mu: float) -> PrimalDualPair:
        lipschitz, points = self._empirical_class, self.class_group_indices
        point_values = np.full(lipschitz.support.source_count, np.inf)
        np.minimum.at(point_values, points, values)
        target_count = len(lipschitz.targets)
        heads = np.append(np.arange(target_count), target_count + points)[solution.targets]
        plan = TransportPlan(points[solution.sources], heads, solution.flows)
        if self.data.is_signed:
            function = lipschitz.extend_from_signed_source(point_values, mu)
        else:
            shortlist = solution.shortlist if len(points) == len(point_values) else None
            function = lipschitz.extend_from_source(point_values, mu, shortlist)
        return self._make_pair(solution.ratio, function, measurement_cache=plan)
