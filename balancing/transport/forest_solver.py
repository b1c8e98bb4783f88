"""The transport solver for any cost matrix, stored or computed."""

import math

import numpy as np

from balancing.divergences import Bounded, ChiSquared, Divergence
from balancing.transport import pricing
from balancing.transport.costs import Costs
from balancing.transport.forest import NONE, make_empty_forest
from balancing.transport.outer_loop import optimize_forest
from balancing.transport.pivot_loop import run_pivot_loop, run_rounds
from balancing.transport.shortlist import Shortlist
from balancing.transport.solution import TransportSolution
from balancing.transport.supply_curve import SupplyCurve
from balancing.utils.arrays import Array, Index
from balancing.utils.compilation import compile_if_large

_CONTINUATION_RELATIVE_MUS = (3.0, 0.3, 0.03, 1e-3, 1e-6)
_MIN_LIFETIME = 2.0  # the number of solves that amortizes building a shortlist


class ForestSolver:
    """Transport under any costs, by an active-set method on the forest of edges with flow.

    It pivots on a candidate list, and reads all the costs only in the pricing pass that renews the
    list. It stops when a pricing pass finds no edge with a negative reduced cost. In a sequence of
    similar solves, a `Shortlist` replaces both the list and the passes.

    Args:
        costs: Nonnegative costs, of shape (m, n).
        p: The sources' probabilities, of shape (n,), positive and summing to 1.
        q: The targets' probabilities, of shape (m,), positive and summing to 1.
        divergence: The penalty and bounds on the ratios, which may differ by source. It must
            satisfy `is_supported`.
        is_signed: Whether the sources passed to `set_sinks` may have negative ratios.

    References:
        Ahuja, Magnanti and Orlin (1993), Network Flows: Theory, Algorithms, and Applications.
    """

    def __init__(
        self, costs: Costs, p: Array, q: Array, divergence: Divergence, is_signed: bool = False
    ) -> None:
        m, n = costs.shape
        self._costs = costs
        self._curve = SupplyCurve.from_divergence(divergence, p, is_signed)
        self._compile_functions()
        self._pass_count = 0
        self._demand = np.concatenate([np.zeros(n), q])
        self._candidates = pricing.make_candidate_list(n, m)
        self._edges = self._candidates.edges
        self._shortlist: Shortlist | None = None
        self._recent_values: list[Array] = []  # of the last two solves
        self._sinks: tuple[Index, Costs, pricing.CandidateList] | None = None
        self._forest = forest = make_empty_forest(np.concatenate([p, np.zeros(m)]), self._demand)
        self._price_edges(1.0)
        forest.parent[n:], forest.cost[n:] = pricing.find_nearest_sources(self._candidates)

    def solve_fixed_marginals(self, cost_scale: float) -> TransportSolution:
        """Solve with every ratio fixed at 1 and mu = 1 / `cost_scale`, a typical cost.

        A cold start would take very many pivots. Continuation provides a warm start: as mu tends to
        0, the free ratios tend to 1 and the forest tends to the optimal one.
        """
        p = self._forest.probability[: self._costs.shape[1]]
        free_curve = SupplyCurve.from_divergence(ChiSquared(), p)
        for relative_mu in _CONTINUATION_RELATIVE_MUS:
            self._solve_on_curve(relative_mu / cost_scale, free_curve)
        fixed_curve = SupplyCurve.from_divergence(Bounded(ChiSquared(), 1.0, 1.0), p)
        return self._solve_on_curve(1 / cost_scale, fixed_curve)

    def set_sinks(self, indices: Index, costs: Costs) -> None:
        """Add edges from every source to the sources `indices`, in place of the earlier sinks.

        Args:
            indices: Sources with a negative lower bound on the ratio, of shape (k,).
            costs: The distances from these to all sources, of shape (k, n).
        """
        self._sinks, self._edges = None, self._candidates.edges
        if len(indices):
            self._sinks = indices, costs, pricing.make_candidate_list(*costs.shape[::-1])

    def solve(self, mu: float, row_costs: Array | None = None) -> TransportSolution:
        """Solve at `mu`, warm-starting from the previous call's forest.

        `row_costs`, of shape (n,), is an additional cost for each unit that a source supplies.
        """
        if row_costs is not None:
            self._compile_functions()
        return self._solve_on_curve(float(mu), self._curve.add_costs(row_costs))

    def _solve_on_curve(self, mu: float, original_curve: SupplyCurve) -> TransportSolution:
        forest, curve = self._forest, original_curve.remove_zero_plateaus()
        self._update_shortlist()
        if curve.is_bounded:
            curve = curve.resize_plateaus(mu * self._costs.upper_bound)

        def pivot_on_candidates(tolerance: float = 1e-14) -> tuple[bool, float]:
            edges = self._shortlist.edges if self._shortlist else self._edges
            return run_pivot_loop(forest, edges, curve, mu, tolerance)

        def run_iteration(tolerance: float) -> tuple[bool, float]:
            if self._shortlist and self._shortlist.compute_margin(self._compute_values(mu)) < 0:
                self._shortlist = None
            if not self._shortlist:
                self._price_edges(mu)
            return pivot_on_candidates(tolerance)

        optimize_forest(forest, self._demand, curve, mu, run_iteration, pivot_on_candidates)
        self._recent_values = [*self._recent_values[-1:], self._compute_values(mu)]
        return self._build_solution(original_curve)

    def _compute_values(self, mu: float) -> Array:
        """Return the nodes' potentials in the units of the costs."""
        potentials = self._forest.potential
        return (potentials - potentials[-1]) / (mu or math.nan)

    def _update_shortlist(self) -> None:
        """Make a shortlist if it would outlast a few solves that change as much as the last."""
        if self._sinks or len(self._recent_values) < 2:
            self._shortlist = None
            return
        (previous, latest), n = self._recent_values, self._costs.shape[1]
        change = latest - previous
        drift = float(change[n:].max() - change[:n].min())
        if not (self._shortlist and self._shortlist.compute_margin(latest) > drift):
            self._shortlist = Shortlist.from_values(self._costs, latest, _MIN_LIFETIME * drift)

    def _compile_functions(self) -> None:
        m, n = self._costs.shape
        compile_if_large(n * m + 20 * (n + m), pricing.price_rows, run_rounds)

    def _price_edges(self, mu: float) -> None:
        self._pass_count += 1
        label = f"pass {self._pass_count} over the distances"
        potentials, n = self._forest.potential, self._costs.shape[1]
        pricing.price_edges(self._candidates, self._costs, potentials, mu, label)
        if self._sinks is None:
            return
        # The sinks are priced as targets, whose indices are then mapped back to their nodes.
        sinks, costs, candidates = self._sinks
        nodes = np.append(np.arange(n), sinks)
        pricing.price_edges(candidates, costs, potentials[nodes], mu, label)
        sink_edges = candidates.edges._replace(target=nodes[candidates.edges.target])
        arrays = zip(self._candidates.edges, sink_edges, strict=True)
        self._edges = pricing.Edges._make(map(np.concatenate, arrays))

    def _build_solution(self, curve: SupplyCurve) -> TransportSolution:
        forest, (m, n) = self._forest, self._costs.shape
        children = np.flatnonzero((forest.parent != NONE) & (forest.flow > 0))
        parents, flows = forest.parent[children], forest.flow[children]
        potentials = curve.clip_potentials(forest.potential[:n])
        ratio = np.clip(forest.ratio[:n], *curve.bounds)
        sources = np.where(forest.is_upward[children], children, parents)
        targets = (children + parents - sources - n) % (n + m)
        cost = float(np.sum(flows * forest.cost[children]))
        return TransportSolution(
            ratio,
            potentials,
            sources,
            targets,
            flows,
            cost,
            forest.root[:n].copy(),
            self._shortlist,
        )
