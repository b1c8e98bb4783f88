"""Lipschitz extensions of values given at finitely many points."""

from dataclasses import dataclass

import numpy as np

from balancing.transport.costs import TILE_ENTRIES, ComputedCosts, Costs
from balancing.transport.metrics import Metric
from balancing.utils.arrays import Array, make_row_slices


@dataclass(frozen=True, eq=False)
class Envelope:
    """f(x) = max(floor, max over k of values[k] − slope·metric(x, anchors[k])).

    This is the smallest `slope`-Lipschitz function that is at least `floor` everywhere and at least
    `values` at `anchors`.

    References:
        McShane (1934), Extension of range of functions.
    """

    metric: Metric
    anchors: Array
    values: Array
    slope: float
    floor: float

    def __call__(self, rows: Array) -> Array:
        costs = ComputedCosts(self.metric, rows, self.anchors)

        def evaluate_block(row_slice: slice) -> Array:
            lower_bounds = costs.read_block(row_slice)
            lower_bounds *= -self.slope
            lower_bounds += self.values
            return lower_bounds.max(axis=1)

        blocks = list(costs.map_blocks(evaluate_block, "evaluating f"))
        return np.maximum(np.concatenate(blocks), self.floor)


def compute_c_transforms(costs: Costs, values: Array, slope: float) -> tuple[Array, Array]:
    """Compute the c-transform of the sources' `values` (n,), and its c-transform, in one pass.

    Returns:
        The target values v[j] = min(values + slope·C[j]), of shape (m,), and the source values
        u[i] = max(min(values), max(v − slope·C[:, i])), of shape (n,).
    """
    target_values, source_values = np.empty(costs.shape[0]), np.full(len(values), values.min())

    def transform_block(row_slice: slice) -> Array:
        distances, lower_bounds = costs.read_block(row_slice), np.full(len(values), -np.inf)
        for tile in make_row_slices(distances.shape, TILE_ENTRIES):
            scaled_costs = slope * distances[tile]
            minima = target_values[row_slice][tile] = (scaled_costs + values).min(axis=1)
            np.subtract(minima[:, None], scaled_costs, out=scaled_costs)
            np.maximum(lower_bounds, scaled_costs.max(axis=0), out=lower_bounds)
        return lower_bounds

    for lower_bounds in costs.map_blocks(transform_block, "certifying"):
        np.maximum(source_values, lower_bounds, out=source_values)
    return target_values, source_values


def compute_minorant(metric: Metric, points: Array, values: Array, slope: float) -> Array:
    """Return min over k of values[k] + slope·metric(x, points[k]), at each x in `points`.

    This is the largest `slope`-Lipschitz function that is at most `values`. Only smaller values
    can attain the minimum, so after sorting it reads half of the pairs.
    """
    order = np.argsort(values)
    costs, sorted_values = ComputedCosts(metric, points[order], points[order]), values[order]

    def minimize_block(row_slice: slice) -> Array:
        upper_bounds = costs.read_lower_block(row_slice)
        upper_bounds *= slope
        upper_bounds += sorted_values[: upper_bounds.shape[1]]
        return upper_bounds.min(axis=1)

    minorant = np.empty_like(values)
    minorant[order] = np.concatenate(list(costs.map_blocks(minimize_block, "certifying")))
    return minorant
