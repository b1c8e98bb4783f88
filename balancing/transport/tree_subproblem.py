"""Solve the problem exactly on the edges of a forest, removing those that carry no flow.

A tree's edges determine its potentials up to a constant, and mass balance determines the constant.
If the implied flows are all nonnegative, the tree is optimal. Otherwise a minimum cut separates the
nodes whose potentials must increase from those whose potentials must decrease. No optimal flow
crosses that cut, so the subtrees are solved independently. This is isotonic regression on a tree,
by recursive partitioning.

References:
    Luss, Rosset and Shahar (2012), Efficient regularized isotonic regression with application to
    gene-gene interaction search.
"""

import math

from balancing.transport.forest import EPSILON, NONE, Forest, collect_dirty_nodes, group_by_root
from balancing.transport.potential_shift import add_compensated, find_potential_shift
from balancing.transport.supply_curve import SupplyCurve, evaluate_curve
from balancing.utils.arrays import Index
from balancing.utils.compilation import mark_jitable

_MAX_ACCURATE_SHIFT = 8.0  # adding this to a score causes negligible rounding error in a ratio
_MAX_REFINEMENTS = 6
_BIG_M = 1e40
_RELATIVE_FLOW_ERROR = 16 * EPSILON
_VISITS_PER_NODE = 16  # after this many passes over the nodes, every second cut is a median cut


@mark_jitable
def solve_dirty_trees(forest: Forest, curve: SupplyCurve, mu: float) -> None:
    """Set the optimal potentials and flows of every tree that has changed.

    The cut is valid at any shift of the potentials. In a deep tree with a wide range of potentials,
    KL's balancing shift cuts off only one or two nodes at a time. A median cut, in which the middle
    node has potential 1, halves such a tree.
    """
    node_count = collect_dirty_nodes(forest)
    group_by_root(forest, forest.order[:node_count], 0)
    start, node_visit_budget, is_median_cut = 0, _VISITS_PER_NODE * node_count, False
    while start < node_count:
        nodes = forest.order[start : forest.tree_end[forest.order[start]]]
        if is_median_cut:
            _propagate_potentials(forest, nodes, 0.0, mu)
            shift = 1 - forest.potential[nodes[len(nodes) // 2]]
        else:
            shift = _refine_potentials(forest, nodes, curve, mu)
        for node in nodes:
            if forest.probability[node] > 0:
                forest.ratio[node] = evaluate_curve(curve, node, forest.potential[node], shift)
            forest.potential[node] += shift
        if not _update_flows(forest, nodes) and _cut_tree(forest, nodes):
            group_by_root(forest, nodes, start)
        elif not is_median_cut:
            start += len(nodes)
        node_visit_budget -= len(nodes)
        is_median_cut = node_visit_budget < 0 and not is_median_cut


@mark_jitable
def _refine_potentials(forest: Forest, nodes: Index, curve: SupplyCurve, mu: float) -> float:
    """Set the tree's potentials, and return the remaining shift that balances supply and demand.

    A large shift causes cancellation, so it is applied at the root and the shift is found again.
    """
    root_potential, shift = forest.potential[nodes[0]], 0.0
    for _ in range(_MAX_REFINEMENTS):
        root_potential += shift
        _propagate_potentials(forest, nodes, root_potential, mu)
        shift = find_potential_shift(forest, nodes, curve)
        if not _MAX_ACCURATE_SHIFT * curve.min_variance < abs(shift) < math.inf:
            break
    # If rounding has left a tiny demand with no source, `_BIG_M` makes its reduced costs negative.
    return shift if math.isfinite(shift) else _BIG_M - root_potential


@mark_jitable
def _propagate_potentials(forest: Forest, nodes: Index, root_potential: float, mu: float) -> None:
    """Make each edge's reduced cost zero, with compensated sums so that large costs cancel."""
    potential, potential_error = forest.potential, forest.potential_error
    potential[nodes[0]], potential_error[nodes[0]] = root_potential, 0.0
    for node in nodes[1:]:
        parent = forest.parent[node]
        increment = mu * (-forest.cost[node] if forest.is_upward[node] else forest.cost[node])
        value, error = add_compensated((potential[parent], potential_error[parent]), increment)
        potential[node], potential_error[node] = add_compensated((value, 0.0), error)


@mark_jitable
def _update_flows(forest: Forest, nodes: Index) -> bool:
    """Pass each node's excess to its parent unless their edge is blocked; return if none is."""
    excess, gross_mass = forest.excess, forest.gross_mass
    for node in nodes:
        supply = forest.probability[node] * forest.ratio[node]
        excess[node] = supply - forest.demand[node]
        gross_mass[node] = abs(supply) + forest.demand[node]
    is_feasible = True
    for index in range(len(nodes) - 1, 0, -1):
        node = nodes[index]
        flow = excess[node] if forest.is_upward[node] else -excess[node]
        rounding_error = _RELATIVE_FLOW_ERROR * gross_mass[node]
        if flow < 0 and forest.is_undirected[node]:
            forest.is_upward[node], flow = not forest.is_upward[node], -flow
        forest.flow[node] = flow if flow > rounding_error else 0.0
        forest.is_blocked[node] = flow < -rounding_error
        if forest.is_blocked[node]:
            is_feasible = False
        else:
            excess[forest.parent[node]] += excess[node]
            gross_mass[forest.parent[node]] += gross_mass[node]
    return is_feasible


@mark_jitable
def _cut_tree(forest: Forest, nodes: Index) -> bool:
    """Remove the edges of the minimum cut, and return whether there are any."""
    should_increase, has_cut = forest.should_increase, False
    should_increase[nodes[0]] = forest.excess[nodes[0]] < 0
    for node in nodes[1:]:
        parent, is_blocked = forest.parent[node], forest.is_blocked[node]
        should_increase[node] = forest.is_upward[node] if is_blocked else should_increase[parent]
        if should_increase[node] == should_increase[parent]:
            forest.root[node] = forest.root[parent]
        else:
            forest.root[node], forest.parent[node], has_cut = node, NONE, True
    return has_cut
