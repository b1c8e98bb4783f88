"""The edges of small reduced cost, with a bound that excludes all the others.

For reference values f⁰ on the sources and a threshold t for each target, an edge is listed if
f⁰[i] + C[j, i] < t[j]. For any values f, an edge that is not listed then satisfies

    f[i] + C[j, i] ≥ t[j] + (f[i] − f⁰[i]).

While f stays near f⁰, neither pricing nor the c-transform needs to read the other edges. The bound
holds for any f⁰ and t, so it does not rely on the solver that chose them.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from balancing.transport.costs import TILE_ENTRIES, Costs
from balancing.transport.pricing import Edges
from balancing.utils.arrays import Array, make_row_slices

_EDGES_PER_NODE, _MAX_EDGES_PER_NODE = 8, 32
_MAX_LISTED_FRACTION = 0.1
_SAMPLED_ROW_COUNT = 8


@dataclass(frozen=True, eq=False)
class Shortlist:
    """The edges below the thresholds. Values and thresholds have the units of the costs."""

    edges: Edges
    reference_values: Array  # (n,)
    thresholds: Array  # (m,)

    @classmethod
    def from_values(cls, costs: Costs, values: Array, min_margin: float) -> Self | None:
        """List the edges of smallest reduced cost under the `values` of all n + m nodes.

        Returns:
            None if the list would be too long, or if an edge with a reduced cost of at most
            `min_margin` would be left out.
        """
        m, n = costs.shape
        if (fraction := _EDGES_PER_NODE * (n + m) / (n * m)) > _MAX_LISTED_FRACTION:
            return None
        source_values, target_values = values[:n], values[n:]
        sampled_rows = slice(0, m, -(-m // _SAMPLED_ROW_COUNT))
        matrix, row_indices = costs.read_rows(sampled_rows)
        sample = (matrix[row_indices] + source_values - target_values[sampled_rows, None]).ravel()
        rank = int(fraction * len(sample))
        if not (margin := np.partition(sample, rank)[rank]) > min_margin:
            return None
        thresholds = target_values + margin

        def list_edges(row_slice: slice) -> Edges:
            block, block_thresholds = costs.read_block(row_slice), thresholds[row_slice, None]
            is_listed = np.empty(block.shape, np.bool_)
            for tile in make_row_slices(block.shape, TILE_ENTRIES):
                np.less(block[tile] + source_values, block_thresholds[tile], out=is_listed[tile])
            indices = np.flatnonzero(is_listed)
            rows, sources = np.divmod(indices, n)
            return Edges(sources, n + row_slice.start + rows, block.take(indices))

        parts, edge_count = [], 0
        for part in costs.map_blocks(list_edges, "listing edges"):
            parts.append(part)
            if (edge_count := edge_count + len(part.cost)) > _MAX_EDGES_PER_NODE * (n + m):
                return None
        edges = Edges._make(map(np.concatenate, zip(*parts, strict=True)))
        return cls(edges, source_values, thresholds)

    def compute_margin(self, values: Array) -> float:
        """Return a lower bound on the unlisted edges' reduced costs under all nodes' `values`."""
        n = len(self.reference_values)
        return float(
            (values[:n] - self.reference_values).min() + (self.thresholds - values[n:]).min()
        )

    def compute_c_transforms(self, values: Array, slope: float) -> tuple[Array, Array] | None:
        """Return the same as `envelopes.compute_c_transforms`, or None if the bound is too weak."""
        (sources, targets, costs), n = self.edges, len(values)
        scaled_costs = slope * costs
        transforms = np.append(np.full(n, values.min()), np.full(len(self.thresholds), np.inf))
        np.minimum.at(transforms, targets, scaled_costs + values[sources])
        np.maximum.at(transforms, sources, transforms[targets] - scaled_costs)
        # The sources' transform is at most `values`, so this margin covers both transforms.
        is_exact = np.isfinite(transforms).all() and self.compute_margin(transforms / slope) >= 0
        return (transforms[n:], transforms[:n]) if is_exact else None
