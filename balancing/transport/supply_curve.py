"""A source's ratio as a nondecreasing, unbounded function of its potential.

Within the bounds the curve is φ*′(score), where score = (potential − cost) / variance. An
intermediate forest may demand more or less of a source than its bounds allow. So the curve is
constant at a bound only over a plateau that contains every optimal potential, and continues beyond
it. This is an exact penalty: every tree can be balanced, and the optimum is unchanged.
"""

import math
from dataclasses import replace
from typing import NamedTuple, Self, cast

import numpy as np

from balancing.divergences import KL, ChiSquared, Divergence, chi_squared, kl
from balancing.divergences.row_parameters import RowParameters
from balancing.utils.arrays import Array, Index
from balancing.utils.compilation import mark_jitable

UNDERFLOW_SCORE = -750.0  # KL's ratio is exactly zero in float64
_MAX_KL_SCORE = 691.0  # sums of KL's ratios do not overflow

# Cost, variance, lower and upper bound on the ratio, and the scores at which the plateaus begin.
type _Parameters = tuple[float, float, float, float, float, float]

for _formula in chi_squared.SCALAR_FORMULAS + kl.SCALAR_FORMULAS:
    mark_jitable(_formula)


def is_supported(divergence: Divergence) -> bool:
    """Return whether `divergence`, within any wrappers, has the formulas of χ² or KL."""
    return RowParameters.from_divergence(divergence).formula_class in (ChiSquared, KL)


class SupplyCurve(NamedTuple):
    """φ*′ with a plateau at each bound on the ratio, for each node of a forest.

    The flags are values rather than types so that one compilation serves every divergence.

    Attributes:
        is_kl: Selects the formulas of `KL` or `ChiSquared`.
        is_by_node: Whether each node has its own row of `table`. Otherwise it has one row.
        table: Rows of `_Parameters`. The nodes after the last row are not sources.
        first_row: The first row of `table`, which is faster to read.
        min_variance: The minimum variance in `table`.
        idle_potential: A potential at which every source with a lower bound of 0 has ratio 0.
        plateau_width: How far each plateau extends beyond its first potential, and beyond 0.
        max_added_cost: The maximum magnitude of the costs from `add_costs`.
    """

    is_kl: bool
    is_by_node: bool
    table: Array
    first_row: _Parameters
    min_variance: float
    idle_potential: float
    plateau_width: float = 1.0
    max_added_cost: float = 0.0

    @classmethod
    def from_divergence(cls, divergence: Divergence, p: Array, is_signed: bool = False) -> Self:
        """Make the curves of sources with probabilities `p`, on ratios ≥ 0 unless `is_signed`.

        `divergence` must satisfy `is_supported`. If it differs by row, a constant is added to the
        costs so that the ratios of minimum dispersion have potential 0. No optimal potential then
        needs a magnitude above the maximum of mu * C.
        """
        row = RowParameters.from_divergence(divergence)
        if not is_signed:
            row = replace(row, lower=np.maximum(row.lower, 0.0))
        is_kl, is_by_node = row.formula_class is KL, divergence.row_count is not None
        costs = np.zeros(1)
        if is_by_node:
            offset = row.build_divergence().find_offset(np.zeros(len(p)), p)
            costs = row.costs + np.full(len(p), offset)
        costs, variances, lower, upper = np.broadcast_arrays(
            costs, row.variances, row.lower, row.upper
        )
        scores = row.base.score(np.array([lower, upper], float))
        scores = np.maximum(scores, UNDERFLOW_SCORE) if is_kl else scores
        table = np.column_stack([costs, variances, lower, upper, *scores])
        return cls._from_table(table, is_kl, is_by_node)

    @classmethod
    def _from_table(cls, table: Array, is_kl: bool, is_by_node: bool) -> Self:
        costs, variances, lower, _, lower_scores, _ = table.T
        zero_score = UNDERFLOW_SCORE if is_kl else 0.0
        idle_potential = float(np.min(costs + variances * zero_score))
        if is_by_node:
            idle_potential -= 1  # strictly inside every plateau at zero
        # With equal parameters no optimal ratio is negative, so zero needs no plateau.
        lower_scores[lower == 0] = zero_score if is_by_node else -math.inf
        first_row = cast(_Parameters, tuple(table[0].tolist()))
        return cls(is_kl, is_by_node, table, first_row, float(variances.min()), idle_potential)

    @property
    def bounds(self) -> tuple[Array, Array]:
        return self.table[:, 2], self.table[:, 3]

    @property
    def is_bounded(self) -> bool:
        lower, upper = self.bounds
        return bool(lower.max() > 0 or upper.min() < math.inf)

    def compute_max_supply(self, probability: Array) -> float:
        """Return the total supply at the upper bounds, given each node's `probability`."""
        upper = self.bounds[1]
        if not self.is_by_node:
            return float(upper[0])
        sources = np.flatnonzero(probability)
        return float(probability[sources] @ upper[sources])

    def add_costs(self, row_costs: Array | None) -> Self:
        """Return the curve with `row_costs`, of shape (n,), added to the sources' costs."""
        if row_costs is None:
            return self
        table = np.broadcast_to(self.table, (len(row_costs), self.table.shape[1])).copy()
        table[:, 0] += row_costs
        curve = self._from_table(table, self.is_kl, is_by_node=True)
        return curve._replace(max_added_cost=float(np.abs(row_costs).max()))

    def remove_zero_plateaus(self) -> Self:
        """Drop χ²'s lower bounds of 0, which are redundant for sources without incoming edges.

        An unused source is then a tree of its own. On a plateau it would need an edge without flow.
        """
        if self.is_kl or not self.is_by_node:
            return self
        table = self.table.copy()
        table[table[:, 2] == 0, 2::2] = -math.inf
        return self._replace(table=table)

    def take_nodes(self, indices: Index) -> Self:
        """Return the curve in which node k has the parameters of node indices[k]."""
        return self._replace(table=self.table[indices]) if self.is_by_node else self

    def resize_plateaus(self, max_cost: float) -> Self:
        """Return the curve for a problem in which no entry of mu * C exceeds `max_cost`."""
        return self._replace(plateau_width=1.0 + 2.0 * (float(max_cost) + self.max_added_cost))

    def clip_potentials(self, potentials: Array) -> Array:
        """Limit the magnitude of unused sources' potentials, which would cause cancellation."""
        costs, variances, lower = self.table.T[:3]
        floor = costs + variances * (UNDERFLOW_SCORE if self.is_kl else 0.0)
        return np.maximum(potentials, np.where(lower == 0, floor, -math.inf))


@mark_jitable
def get_parameters(curve: SupplyCurve, node: int) -> _Parameters:
    if not curve.is_by_node:
        return curve.first_row
    row = curve.table[node]
    return row[0], row[1], row[2], row[3], row[4], row[5]


@mark_jitable
def find_segment(
    curve: SupplyCurve, node: int, potential: float, shift: float
) -> tuple[bool, float, float, float, float]:
    """Find the segment of a source's curve that contains `potential` + `shift`.

    The potential and the cost can cancel, so `shift` is added last.

    Returns:
        Whether it is a plateau; the ratio if so, and otherwise the argument of φ*′; the derivative
        of that argument; and the distances, in potential, to the segment's lower and upper ends.
    """
    cost, variance, lower, upper, lower_score, upper_score = get_parameters(curve, node)
    net_potential, slope = potential - cost + shift, 1 / variance
    to_lower = variance * lower_score - net_potential
    to_upper = variance * upper_score - net_potential
    if to_upper < 0:
        end = max(cost + variance * upper_score, 0.0) + curve.plateau_width
        to_end = end - potential - shift
        if to_end < 0:
            return False, upper_score - slope * to_end, slope, to_end, math.inf
        return True, upper, 0.0, to_upper, to_end
    if to_lower > 0:
        start = min(cost + variance * lower_score, 0.0) - curve.plateau_width
        to_start = start - potential - shift if lower > 0 else -math.inf
        if to_start > 0:
            return False, lower_score - slope * to_start, slope, -math.inf, to_start
        return True, lower, 0.0, to_start, to_lower
    return False, slope * net_potential, slope, to_lower, to_upper


@mark_jitable
def evaluate_curve(curve: SupplyCurve, node: int, potential: float, shift: float) -> float:
    """Return a source's ratio at `potential` + `shift`."""
    is_plateau, value, _, _, _ = find_segment(curve, node, potential, shift)
    if is_plateau:
        return value
    if curve.is_kl:
        return kl.compute_ratio(min(value, _MAX_KL_SCORE), math)
    return chi_squared.compute_ratio(value)
