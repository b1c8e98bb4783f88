"""Move many leaves of the forest to other targets in one step.

With many sources for each target, most sources are leaves, which supply a single target. A round of
pivots moves only about one leaf between two targets, since the first makes their potentials differ
by its own violation. With the other flows fixed, the shift of a target's potential follows from the
mass that its leaves gain or lose. Moving a leaf decreases the objective if its violation exceeds
the shifts of both targets.
"""

import numpy as np

from balancing.transport.forest import NONE, Forest
from balancing.transport.pricing import Edges
from balancing.transport.supply_curve import SupplyCurve
from balancing.utils.arrays import Array, Index


@np.errstate(all="ignore")
def transfer_leaves(forest: Forest, edges: Edges, curve: SupplyCurve, source_count: int) -> None:
    """Attach leaves to their `entering_edge`, by decreasing violation. `curve` has no bounds."""
    n, node_count = source_count, len(forest.parent)
    has_child = np.bincount(forest.parent + 1, minlength=n + 1)[1 : n + 1] > 0
    leaves = np.flatnonzero((forest.parent[:n] >= n) & ~has_child)
    masses = forest.probability[leaves] * forest.ratio[leaves]
    variances = curve.table[leaves if curve.is_by_node else 0, 1]
    # The derivative of the mass in the potential, for each leaf and for the leaves of each target.
    slopes = (masses if curve.is_kl else forest.probability[leaves] / 2) / variances
    target_slopes = np.bincount(forest.parent[leaves], slopes, node_count)

    violations, entering_edges = forest.violation[leaves], forest.entering_edge[leaves]
    old_targets, new_targets = forest.parent[leaves], edges.target[entering_edges]
    gains = masses * np.expm1(violations / variances) if curve.is_kl else slopes * violations

    def select_improving(indices: Index, is_cumulative: bool) -> Index:
        old, new = old_targets[indices], new_targets[indices]
        outflow, lost_slope = masses[indices], slopes[indices]
        inflow = outflow + gains[indices]
        if is_cumulative:
            outflow, lost_slope = _accumulate_by_key(old, np.array([outflow, lost_slope]))
            inflow = _accumulate_by_key(new, inflow)
        remaining_slope = np.maximum(target_slopes[old] - lost_slope, 0.0)
        return indices[
            violations[indices] > outflow / remaining_slope + inflow / target_slopes[new]
        ]

    moved = np.flatnonzero((entering_edges != NONE) & (new_targets >= n))
    moved = select_improving(moved, is_cumulative=False)
    moved = select_improving(moved[np.argsort(-violations[moved])], is_cumulative=True)
    forest.parent[leaves[moved]] = new_targets[moved]
    forest.cost[leaves[moved]] = edges.cost[entering_edges[moved]]
    forest.is_dirty[old_targets[moved]] = forest.is_dirty[new_targets[moved]] = True


def _accumulate_by_key(keys: Index, values: Array) -> Array:
    """Return the cumulative sums along the last axis, over the entries with the same key."""
    order = np.argsort(keys, kind="stable")
    sums, first = np.cumsum(values[..., order], axis=-1), np.searchsorted(keys[order], keys[order])
    result = np.empty_like(values)
    result[..., order] = sums - sums[..., first] + values[..., order[first]]
    return result
