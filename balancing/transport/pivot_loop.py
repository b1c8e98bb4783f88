"""Improve a forest from a candidate list, in rounds: pivot on a batch of edges, then re-solve.

An edge's violation is minus its reduced cost, where that is negative.
"""

import math
from functools import partial

import numpy as np

from balancing.transport.forest import NONE, Forest
from balancing.transport.leaf_transfers import transfer_leaves
from balancing.transport.pivots import pivot_on_edge
from balancing.transport.pricing import Edges
from balancing.transport.supply_curve import SupplyCurve
from balancing.transport.tree_subproblem import solve_dirty_trees
from balancing.utils.compilation import get_implementation, mark_jitable

# With this fraction of the candidates' violation left, a pricing pass gains more than a round.
_REPRICING_FRACTION = 0.02
_MAX_ROUNDS = 128
# A limit on nodes × rounds, since compiled code handles Ctrl-C only when it returns.
_NODE_VISITS_PER_CALL = 200_000
_MIN_SOURCES_PER_TARGET, _ROUNDS_PER_TRANSFER = 20, 2


def run_pivot_loop(
    forest: Forest, edges: Edges, curve: SupplyCurve, mu: float, tolerance: float
) -> tuple[bool, float]:
    """Pivot on `edges` until they need repricing, leaving no tree dirty.

    Returns:
        Whether the forest changed, and the initial duality gap over `edges`.
    """
    run = partial(get_implementation(run_rounds), forest, edges, curve, mu)
    rounds_per_call = min(max(1, _NODE_VISITS_PER_CALL // len(forest.potential)), _MAX_ROUNDS)
    n = int(np.count_nonzero(forest.probability))
    has_leaves = n >= _MIN_SOURCES_PER_TARGET * (len(forest.potential) - n)
    if should_transfer := has_leaves and not curve.is_bounded:
        rounds_per_call = min(rounds_per_call, _ROUNDS_PER_TRANSFER)
    round_count, gap, min_violation = run((tolerance, rounds_per_call, 0.0))
    total_round_count = round_count
    while round_count == rounds_per_call and total_round_count < _MAX_ROUNDS:
        if should_transfer:
            run((tolerance, 1, math.inf))  # only selects the entering edges
            transfer_leaves(forest, edges, curve, n)
        round_count, _, _ = run((tolerance, rounds_per_call, min_violation))
        total_round_count += round_count
    return total_round_count > 0, gap


@mark_jitable
def run_rounds(
    forest: Forest, edges: Edges, curve: SupplyCurve, mu: float, limits: tuple[float, int, float]
) -> tuple[int, float, float]:
    """Run at most `max_rounds` rounds, until the total violation is at most `min_violation`.

    `limits` is (tolerance, max_rounds, min_violation). A `min_violation` of zero is replaced by
    `_REPRICING_FRACTION` of the initial total.

    Returns:
        The number of rounds that changed the forest, the initial duality gap, and `min_violation`.
    """
    tolerance, max_rounds, min_violation = limits
    round_count, initial_gap = 0, 0.0
    while True:
        solve_dirty_trees(forest, curve, mu)
        if round_count == max_rounds:
            return round_count, initial_gap, min_violation
        violation = _select_entering_edges(forest, edges, mu, tolerance)
        if round_count == 0:
            for node in range(len(forest.demand)):
                initial_gap += forest.demand[node] * forest.violation[node]
            min_violation = min_violation or _REPRICING_FRACTION * violation
        if violation <= min_violation or not _pivot_on_entering_edges(forest, edges):
            return round_count, initial_gap, min_violation
        round_count += 1


@mark_jitable
def _select_entering_edges(forest: Forest, edges: Edges, mu: float, tolerance: float) -> float:
    """Find each node's most violated edge, and return the sum of all violations."""
    forest.violation[:], forest.entering_edge[:] = 0.0, NONE
    total_violation = 0.0
    for edge in range(len(edges.cost)):
        source, target = edges.source[edge], edges.target[edge]
        source_potential, target_potential = forest.potential[source], forest.potential[target]
        violation = target_potential - source_potential - mu * edges.cost[edge]
        if violation > tolerance * (1 + abs(source_potential) + abs(target_potential)):
            total_violation += violation
            for node in (source, target):
                if violation > forest.violation[node]:
                    forest.violation[node], forest.entering_edge[node] = violation, edge
    return total_violation


@mark_jitable
def _pivot_on_entering_edges(forest: Forest, edges: Edges) -> bool:
    """Pivot on each node's `entering_edge`, and return whether any entered the forest."""
    forest.visit_mark[:] = NONE
    has_changed = False
    for node, edge in enumerate(forest.entering_edge):
        if edge != NONE:
            source, target = edges.source[edge], edges.target[edge]
            has_changed |= pivot_on_edge(forest, source, target, edges.cost[edge], node)
    return has_changed
