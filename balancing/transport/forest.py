"""A forest of directed edges, stored as parent pointers."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from balancing.utils.arrays import Array, Index
from balancing.utils.compilation import mark_jitable

type Mask = NDArray[np.bool_]

NONE = -1  # the index of no node or edge
EPSILON = 2.0**-52
NEGLIGIBLE_FLOW = 8 * EPSILON
_DTYPES = {Array: np.float64, Index: np.intp, Mask: np.bool_}


class Forest(NamedTuple):
    """Arrays with one entry for each node. A node also stores the edge to its parent, if any."""

    probability: Array  # the node supplies probability * ratio
    demand: Array
    potential: Array  # increases by mu * cost along each edge
    ratio: Array  # the supply curve at the potential, or 0 if the node is not a source
    is_dirty: Mask  # set on at least one node of every tree that has changed

    parent: Index
    is_upward: Mask  # whether the edge is directed from the node to its parent
    is_undirected: Mask  # on a line, whether the edge has length 0 and takes its flow's direction
    cost: Array
    flow: Array

    # Work arrays, since jitable functions cannot allocate.
    root: Index
    order: Index  # nodes, with each parent before its children
    scratch: Index
    tree_end: Index  # for a root, the end of its tree in `order`
    potential_error: Array  # the rounding error of `potential`
    excess: Array  # supply minus demand, over the node's subtree
    gross_mass: Array  # |supply| plus demand, which scales the rounding error of `excess`
    is_blocked: Mask  # whether the edge would need a negative flow
    should_increase: Mask  # whether the optimal potential is above the current one
    violation: Array  # minus the most negative reduced cost among the node's candidate edges
    entering_edge: Index  # the candidate edge with that reduced cost
    visit_mark: Index  # the last ancestor search that visited the node


def make_empty_forest(probability: Array, demand: Array) -> Forest:
    """Make a forest without edges, in which every node is dirty and has potential 0."""
    dtypes = [_DTYPES[array_type] for array_type in Forest.__annotations__.values()]
    forest = Forest._make(np.zeros(len(demand), dtype) for dtype in dtypes)
    forest.probability[:], forest.demand[:] = probability, demand
    forest.is_dirty[:], forest.parent[:] = True, NONE
    return forest


@mark_jitable
def collect_dirty_nodes(forest: Forest) -> int:
    """Write the dirty trees' nodes to `order`, clear `is_dirty`, and return the node count."""
    _sort_topologically(forest)
    for node in range(len(forest.root)):
        if forest.is_dirty[node]:
            forest.is_dirty[forest.root[node]] = True
    count = 0
    for node in forest.order:
        forest.order[count] = node
        count += int(forest.is_dirty[forest.root[node]])
    forest.is_dirty[:] = False
    return count


@mark_jitable
def _sort_topologically(forest: Forest) -> None:
    """Write every node to `order`, parents first, and set its `root`."""
    root, path = forest.root, forest.scratch
    root[:] = NONE
    count = 0
    for start in range(len(root)):
        node, length = start, 0
        while node != NONE and root[node] == NONE:
            path[length] = node
            length += 1
            node = forest.parent[node]
        path_root = path[length - 1] if node == NONE else root[node]
        for index in range(length - 1, -1, -1):
            root[path[index]] = path_root
            forest.order[count] = path[index]
            count += 1


@mark_jitable
def group_by_root(forest: Forest, nodes: Index, offset: int) -> None:
    """Sort `nodes`, the slice of `order` that starts at `offset`, by a stable counting sort."""
    end = forest.tree_end  # by root: first the tree's size, then its next free index in `order`
    for index, node in enumerate(nodes):
        forest.scratch[index] = node
        end[node] = 0
        end[forest.root[node]] += 1
    for node in forest.scratch[: len(nodes)]:
        root = forest.root[node]
        if node == root:
            end[root], offset = offset, offset + end[root]
        forest.order[end[root]] = node
        end[root] += 1
