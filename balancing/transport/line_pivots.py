"""Pivoting on a line, where node k is either a root or the child of node k - 1.

Edge k joins nodes k - 1 and k, so an upward edge is directed to the left.
"""

from balancing.transport.forest import NEGLIGIBLE_FLOW, NONE, Forest
from balancing.transport.supply_curve import SupplyCurve
from balancing.transport.tree_subproblem import solve_dirty_trees
from balancing.utils.arrays import Array, Index
from balancing.utils.compilation import mark_jitable


@mark_jitable
def orient_edges(
    forest: Forest, curve: SupplyCurve, mu: float, tolerance: float
) -> tuple[bool, float]:
    """Solve the dirty trees, then orient each zero-flow edge that has a negative reduced cost.

    The edge is directed to the higher potential. Potentials are propagated across consecutive
    zero-flow edges, so that all of them are oriented in one call.

    Returns:
        Whether any edge changed, and the sum of the changed edges' violations.
    """
    solve_dirty_trees(forest, curve, mu)
    right_bounds = forest.violation
    _propagate_leftward(forest, mu, right_bounds)
    has_changed, total_violation = False, 0.0
    left_bound = forest.potential[0]
    for node in range(1, len(forest.potential)):
        if not _has_zero_flow(forest, node):
            left_bound = forest.potential[node]
            continue
        right_bound, scaled_cost = right_bounds[node], mu * forest.cost[node]
        violation = abs(left_bound - right_bound) - scaled_cost
        is_leftward = left_bound > right_bound
        has_direction = forest.is_undirected[node] or forest.is_upward[node] == is_leftward
        is_oriented = forest.parent[node] != NONE and has_direction
        if not is_oriented and violation > tolerance * (1 + abs(left_bound) + abs(right_bound)):
            forest.parent[node], forest.is_upward[node] = node - 1, is_leftward
            forest.is_dirty[node] = has_changed = True
            total_violation += violation
        left_bound = max(forest.potential[node], left_bound - scaled_cost)
    return has_changed, total_violation


@mark_jitable
def _has_zero_flow(forest: Forest, node: int) -> bool:
    """Return whether the edge to the left of `node` is absent or has negligible flow."""
    return bool(forest.parent[node] == NONE or forest.flow[node] <= NEGLIGIBLE_FLOW)


@mark_jitable
def _propagate_leftward(forest: Forest, mu: float, bounds: Array) -> None:
    """Set bounds[k] = max of potential[j] − mu·distance(j, k), over j ≥ k with no flow between."""
    bounds[-1] = forest.potential[-1]
    for node in range(len(bounds) - 1, 0, -1):
        bounds[node - 1] = forest.potential[node - 1]
        if _has_zero_flow(forest, node):
            bounds[node - 1] = max(bounds[node - 1], bounds[node] - mu * forest.cost[node])


@mark_jitable
def fill_plan(parent: Index, supply: Array, demand: Array, endpoints: Index, flows: Array) -> int:
    """Match supply with demand in each tree by the northwest corner rule; return the edge count.

    The edges' source and target nodes are written to the two rows of `endpoints`, and their masses
    to `flows`. `supply` and `demand` are overwritten.
    """
    count = start = 0
    for stop in range(1, len(parent) + 1):
        if stop < len(parent) and parent[stop] != NONE:
            continue
        source = target = start
        while source < stop and target < stop:
            flow = min(supply[source], demand[target])
            if flow > 0:
                endpoints[0, count], endpoints[1, count], flows[count] = source, target, flow
                count += 1
                supply[source] -= flow
                demand[target] -= flow
            source += int(supply[source] <= 0)
            target += int(demand[target] <= 0)
        start = stop
    return count
