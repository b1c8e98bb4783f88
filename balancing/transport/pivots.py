"""The network simplex pivot: an edge enters the forest, which stays acyclic and feasible."""

import math

from balancing.transport.forest import EPSILON, NONE, Forest
from balancing.utils.compilation import mark_jitable


@mark_jitable
def pivot_on_edge(forest: Forest, source: int, target: int, cost: float, mark: int) -> bool:
    """Add the edge unless it closes a cycle of nonnegative cost; return whether it was added.

    Potentials are neither read nor updated, so many edges can enter between two calls of
    `solve_dirty_trees`. `mark` must differ from every entry of `forest.visit_mark`.
    """
    apex, is_source_shallower = _find_common_ancestor(forest, source, target, mark)
    if apex == NONE:
        is_upward, leaving_edge, flow = is_source_shallower, NONE, 0.0
    else:
        source_saving, source_flow, source_edge = _find_blocking_edge(forest, source, apex, True)
        target_saving, target_flow, target_edge = _find_blocking_edge(forest, target, apex, False)
        saving = source_saving + target_saving - cost
        if saving <= 2 * EPSILON * (abs(source_saving) + abs(target_saving) + cost):
            return False
        is_upward = source_flow <= target_flow
        leaving_edge = source_edge if is_upward else target_edge
        flow = min(source_flow, target_flow)
        _augment_flow(forest, source, apex, True, flow)
        _augment_flow(forest, target, apex, False, flow)
    node, parent = (source, target) if is_upward else (target, source)
    # Attach `node` to `parent`, reversing the path above it up to the leaving edge or the root.
    while node != NONE:
        old_parent = NONE if node == leaving_edge else forest.parent[node]
        forest.parent[node] = parent
        forest.is_upward[node], is_upward = is_upward, not forest.is_upward[node]
        forest.cost[node], cost = cost, forest.cost[node]
        forest.flow[node], flow = flow, forest.flow[node]
        node, parent = old_parent, node
    forest.is_dirty[source] = True
    return True


@mark_jitable
def _find_common_ancestor(forest: Forest, first: int, second: int, mark: int) -> tuple[int, bool]:
    """Return the lowest common ancestor or `NONE`, and if `NONE`, whether `first` is shallower."""
    visit_mark = forest.visit_mark
    is_first_shallower = True
    while first != NONE or second != NONE:
        if first != NONE:
            if visit_mark[first] == mark:
                return first, False
            visit_mark[first] = mark
            first = forest.parent[first]
            is_first_shallower = second != NONE
        if second != NONE:
            if visit_mark[second] == mark:
                return second, False
            visit_mark[second] = mark
            second = forest.parent[second]
    return NONE, is_first_shallower


@mark_jitable
def _find_blocking_edge(
    forest: Forest, node: int, apex: int, is_source_side: bool
) -> tuple[float, float, int]:
    """Run the ratio test on the side of a cycle from `node` up to `apex`.

    Upward edges lose flow on the source's side, and downward edges on the target's.

    Returns:
        The cost saved per unit of flow, the maximum flow, and the edge that limits it.
    """
    saving, capacity, blocking_edge = 0.0, math.inf, NONE
    while node != apex:
        if forest.is_upward[node] == is_source_side:
            saving += forest.cost[node]
            if forest.flow[node] < capacity:
                capacity, blocking_edge = forest.flow[node], node
        else:
            saving -= forest.cost[node]
        node = forest.parent[node]
    return saving, capacity, blocking_edge


@mark_jitable
def _augment_flow(forest: Forest, node: int, apex: int, is_source_side: bool, flow: float) -> None:
    while node != apex:
        forest.flow[node] += -flow if forest.is_upward[node] == is_source_side else flow
        node = forest.parent[node]
