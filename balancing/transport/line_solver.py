"""The transport solver for points on a line.

Only edges between adjacent points are needed, so each tree is an interval and the unknowns are the
edges' directions. The method is multiscale: the solution on about half as many points gives initial
directions, of which only a few are wrong. Sources with different supply curves cannot be merged
into one node, so a coarse line moves them to one position instead.
"""

from functools import partial

import numpy as np

from balancing.divergences import Divergence
from balancing.transport.forest import NONE, Forest, Mask, make_empty_forest
from balancing.transport.line_pivots import fill_plan, orient_edges
from balancing.transport.outer_loop import optimize_forest
from balancing.transport.solution import TransportSolution
from balancing.transport.supply_curve import SupplyCurve
from balancing.utils.arrays import Array, Index
from balancing.utils.compilation import compile_if_large, get_implementation

_MAX_MERGED_QUANTILE = 0.9  # merging the most distant pairs would change the solution too much
_MAX_WARM_COST_CHANGE = 0.3  # after a larger change, the multiscale method takes fewer iterations
# Row costs whose total variation is within this multiple of their range can be averaged locally.
_MAX_RELATIVE_VARIATION = 20.0


class LineSolver:
    """Transport under the cost |x - z|, in time and memory nearly linear in the number of points.

    Args:
        x: The sources' positions, of shape (n,), in any order. They may repeat.
        z: The targets' distinct positions, of shape (m,). A target may coincide with a source.
        p: The sources' probabilities, of shape (n,), positive and summing to 1.
        q: The targets' probabilities, of shape (m,), positive and summing to 1.
        divergence: The penalty and bounds on the ratios, which may differ by source. It must
            satisfy `is_supported`.
        is_signed: Whether the ratios may be negative.
    """

    def __init__(
        self,
        x: Array,
        z: Array,
        p: Array,
        q: Array,
        divergence: Divergence,
        is_signed: bool = False,
    ) -> None:
        self._positions, self._sources, self._targets = _assign_nodes(x, z)
        node_count = len(self._positions)
        self._p = np.bincount(self._sources, p, node_count).astype(np.float64)
        self._q = np.bincount(self._targets, q, node_count).astype(np.float64)
        self._source_curve = SupplyCurve.from_divergence(divergence, p, is_signed)
        self._source_indices = _invert_indices(self._sources, node_count)
        # An edge into a node without a target ends at that node's source.
        self._target_indices = len(z) + self._source_indices
        self._target_indices[self._targets] = np.arange(len(z))
        # A node without a source has probability 0, so any source's curve serves for it.
        self._curve = self._source_curve.take_nodes(self._source_indices)
        self._last_solve: tuple[Forest, float, Array | float] | None = None
        compile_if_large(50 * node_count, orient_edges, fill_plan)

    def solve(self, mu: float, row_costs: Array | None = None) -> TransportSolution:
        """Solve at `mu`, with an additional cost for each unit that a source supplies.

        A small change of `row_costs`, of shape (n,), warm-starts from the previous call's forest.
        """
        positions, mu = self._positions, float(mu)
        forest = self._solve_forest(mu, row_costs)
        self._last_solve = forest, mu, 0.0 if row_costs is None else row_costs
        (tails, heads), flows = self._build_plan(forest)
        cost = float(np.sum(flows * np.abs(positions[tails] - positions[heads])))
        sources, targets = self._source_indices[tails], self._target_indices[heads]
        potentials = self._source_curve.add_costs(row_costs).clip_potentials(
            forest.potential[self._sources]
        )
        ratio, tree_labels = forest.ratio[self._sources], forest.root[self._sources]
        return TransportSolution(ratio, potentials, sources, targets, flows, cost, tree_labels)

    def _solve_forest(self, mu: float, row_costs: Array | None) -> Forest:
        positions, p, q, curve = self._positions, self._p, self._q, self._curve
        if row_costs is None:
            return _solve_multiscale(positions, p, q, curve, mu)
        compile_if_large(20 * len(positions), orient_edges, fill_plan)
        node_costs = row_costs[self._source_indices]
        if self._last_solve is not None:
            forest, last_mu, last_costs = self._last_solve
            if mu == last_mu and np.ptp(row_costs - last_costs) <= _MAX_WARM_COST_CHANGE:
                _optimize_line(forest, positions, q, curve.add_costs(node_costs), mu)
                return forest
        total_variation = np.abs(np.diff(node_costs[p > 0])).sum()
        if curve.is_by_node or total_variation > _MAX_RELATIVE_VARIATION * np.ptp(row_costs):
            return _solve_multiscale(positions, p, q, curve.add_costs(node_costs), mu)
        return _solve_multiscale(positions, p, q, curve, mu, node_costs)

    def _build_plan(self, forest: Forest) -> tuple[Index, Array]:
        """Return the edges' source and target nodes, of shape (2, edge count), and flows."""
        max_edge_count = len(self._sources) + len(self._targets)
        endpoints, flows = np.empty((2, max_edge_count), np.intp), np.empty(max_edge_count)
        net_supply = forest.probability * forest.ratio
        supply, demand = np.maximum(net_supply, 0.0), forest.demand - np.minimum(net_supply, 0.0)
        count = get_implementation(fill_plan)(forest.parent, supply, demand, endpoints, flows)
        return endpoints[:, :count], flows[:count]


def _solve_multiscale(
    positions: Array, p: Array, q: Array, curve: SupplyCurve, mu: float, costs: Array | None = None
) -> Forest:
    """Return the optimal forest on ascending `positions`, warm-started from a coarser line.

    `costs` are added to a `curve` that is the same for all nodes, and averaged over merged nodes.
    """
    if positions[0] == positions[-1]:
        forest = make_empty_forest(p, q)
        forest.parent[1:] = np.arange(len(p) - 1)
    elif curve.is_by_node:
        forest = _solve_multiscale(_move_to_midpoints(positions), p, q, curve, mu)
    else:
        midpoints, is_bin_start = _merge_adjacent_points(positions)
        starts = np.flatnonzero(is_bin_start)
        coarse_p, coarse_q = np.add.reduceat(p, starts), np.add.reduceat(q, starts)
        divisors = np.maximum(coarse_p, 1e-300)
        coarse_costs = None if costs is None else np.add.reduceat(p * costs, starts) / divisors
        forest = make_empty_forest(p, q)
        coarse_forest = _solve_multiscale(midpoints, coarse_p, coarse_q, curve, mu, coarse_costs)
        _refine_forest(coarse_forest, is_bin_start, forest)
    _optimize_line(forest, positions, q, curve.add_costs(costs), mu)
    return forest


def _optimize_line(
    forest: Forest, positions: Array, q: Array, curve: SupplyCurve, mu: float
) -> None:
    """Make `forest` optimal on ascending `positions`, in place."""
    forest.cost[1:] = np.diff(positions)
    forest.is_undirected[:] = forest.cost == 0
    curve = curve.resize_plateaus(mu * (positions[-1] - positions[0]))
    run_iteration = partial(get_implementation(orient_edges), forest, curve, mu)
    optimize_forest(forest, q, curve, mu, run_iteration, restart=lambda: None)
    np.clip(forest.ratio, *curve.bounds, out=forest.ratio)


def _assign_nodes(x: Array, z: Array) -> tuple[Array, Index, Index]:
    """Return the nodes' ascending positions, and the node of each source and of each target.

    Each source has its own node. A target shares the node of a source at its position, if any.
    """
    positions, indices = np.unique(np.concatenate([x, z], dtype=np.float64), return_inverse=True)
    source_counts = np.bincount(indices[: len(x)], minlength=len(positions))
    node_counts = np.maximum(source_counts, 1)
    sources = np.empty(len(x), np.intp)
    sources[np.argsort(indices[: len(x)])] = np.flatnonzero(np.repeat(source_counts, node_counts))
    return np.repeat(positions, node_counts), sources, np.cumsum(node_counts)[indices[len(x) :]] - 1


def _refine_forest(coarse: Forest, is_bin_start: Mask, fine: Forest) -> None:
    """Orient the edges of `fine` so that every point can keep its bin's ratio in `coarse`."""
    has_parent = coarse.parent != NONE
    first, second = np.flatnonzero(is_bin_start), np.flatnonzero(~is_bin_start)
    bin_indices = np.cumsum(is_bin_start) - 1
    fine.potential[:] = coarse.potential[bin_indices]
    fine.parent[first] = np.where(has_parent, first - 1, NONE)
    fine.is_upward[first] = coarse.is_upward

    inflow = has_parent * np.where(coarse.is_upward, -coarse.flow, coarse.flow)
    rightward_flow = inflow + fine.probability[first] * coarse.ratio - fine.demand[first]
    fine.parent[second] = second - 1
    fine.is_upward[second] = rightward_flow[bin_indices[second]] < 0


def _move_to_midpoints(positions: Array) -> Array:
    """Replace each position with its bin's midpoint, for bins of the distinct positions."""
    distinct_positions, indices = np.unique(positions, return_inverse=True)
    midpoints, is_bin_start = _merge_adjacent_points(distinct_positions)
    return midpoints[np.cumsum(is_bin_start)[indices] - 1]


def _merge_adjacent_points(positions: Array) -> tuple[Array, Mask]:
    """Merge most points in pairs; return the bins' midpoints and a mask of their first points."""
    spacings = np.diff(positions)[::2]
    is_bin_start = np.ones(len(positions), np.bool_)
    is_bin_start[1::2] = spacings > np.quantile(spacings, _MAX_MERGED_QUANTILE)
    first = np.flatnonzero(is_bin_start)
    last = np.append(first[1:], len(positions)) - 1
    return positions[first] + (positions[last] - positions[first]) / 2, is_bin_start


def _invert_indices(nodes: Index, node_count: int) -> Index:
    """Return each node's index in `nodes`, or `NONE` if it is absent."""
    indices = np.full(node_count, NONE, np.intp)
    indices[nodes] = np.arange(len(nodes))
    return indices
