"""The closed-form solution for `SupNorm`: the density ratio q/p, clipped to an interval."""

from functools import cached_property, partial
from typing import NamedTuple, cast

import numpy as np

from balancing.classes.empirical import EmpiricalClass
from balancing.classes.sup_norm import EmpiricalSupNorm
from balancing.divergences import Divergence, LinearCost
from balancing.solvers.clipped_ratio.balanced_strata import balance_strata, interpolate_ratios
from balancing.solvers.line_search import find_initial_dual_value
from balancing.solvers.problem_data import PrimalDualPair, ProblemData
from balancing.solvers.row_costs import BlockIterate, RowCostSolver
from balancing.utils.arrays import Array
from balancing.utils.root_finding import find_root


class _BalancedStrata(NamedTuple):
    """A divergence, with the ratios and the dual values that balance each bin under it."""

    divergence: Divergence
    ratio: Array
    dual_values: Array

    def clip_ratio(self, interval: Array) -> Array:
        """Return the ratios after clipping the dual values to `interval`."""
        size = self.divergence.row_count or 1
        lower, upper = (self.divergence.ratio(np.full(size, end)) for end in interval)
        return np.clip(self.ratio, lower, upper)


class ClippedRatioSolver(RowCostSolver):
    """Computes w = clip(q/p, φ*′(−Bμ − λ), φ*′(Bμ − λ)) on each bin, for a class of radius B.

    Equivalently, the dual values are φ′(q/p) clipped to an interval of width 2Bμ. The offset λ is
    the root of E_P w = 1. If the divergence differs by row, the rows of a bin share a dual value
    but not a ratio, and q/p is replaced by the ratios that balance the bin.

    References:
        Bruns-Smith and Feller (2022), Outcome Assumptions and Duality Theory for Balancing Weights.
    """

    name = "clipped ratio"

    @staticmethod
    def supports_class(empirical_class: EmpiricalClass, divergence: Divergence) -> bool:
        return isinstance(empirical_class, EmpiricalSupNorm) and divergence.has_derivatives

    def __init__(self, data: ProblemData) -> None:
        super().__init__(data)
        self._sup_norm = cast(EmpiricalSupNorm, data.empirical_class)
        support = self._sup_norm.support
        self._q, self._q_outside = np.split(support.q, [support.source_count])
        # The dual value of the ratios of minimum dispersion.
        self._center = find_initial_dual_value(self.divergence, self.p[:])
        self._last_active_end = self._center

    @cached_property
    def _strata_without_costs(self) -> _BalancedStrata:
        """If the divergence is the same in all rows, the groups of a bin share one ratio."""
        if self.divergence.row_count is not None:
            return self._balance_strata(self.divergence)
        indices, p = self.class_group_indices, self._sup_norm.groups.probabilities[:]
        ratio, dual_values = balance_strata(self.divergence, p, indices, self._q, self._center)
        return _BalancedStrata(self.divergence, ratio[indices], dual_values)

    def _balance_strata(self, divergence: Divergence) -> _BalancedStrata:
        arguments = self.p[:], self.class_group_indices, self._q, self._center
        return _BalancedStrata(divergence, *balance_strata(divergence, *arguments))

    def solve_with_costs(self, mu: float, row_costs: Array | None) -> BlockIterate:
        radius, indices = self._sup_norm.scale, self.class_group_indices
        if row_costs is None:
            strata, start = self._strata_without_costs, None
        else:
            strata = self._balance_strata(LinearCost(self.divergence, row_costs))
            start = self._last_active_end
        ratio, active_end, offsets = self._find_interval(strata, 2 * radius * mu, start)
        self._last_active_end = active_end
        imbalance = self._q - np.bincount(indices, self.p * ratio)
        delta = radius * float(np.abs(imbalance).sum() + np.abs(self._q_outside).sum())
        values = strata.dual_values - active_end
        # A balanced bin has a fixed mass. The clipped bins share the rest, and form block 0.
        is_balanced = (offsets[0] < values) & (values < offsets[1])
        blocks = (np.arange(1, len(values) + 1) * is_balanced)[indices]
        return BlockIterate(
            ratio, delta, mu, partial(self._build_pair, ratio, values, offsets), blocks
        )

    def _find_interval(
        self, strata: _BalancedStrata, width: float, start: float | None
    ) -> tuple[Array, float, Array]:
        """Find the interval of dual values of this `width` for which E_P w = 1.

        The unknown is the end that must be active: the lower one if the unclipped ratio has mean
        below 1. The other end can be so large that subtracting `width` would cancel every digit.
        `start` is an estimate of the active end.

        Returns:
            The ratio, the active end, and the offsets of both ends from it.
        """
        is_lower_active = self.p @ strata.ratio < 1
        offsets = np.array([0.0, width] if is_lower_active else [-width, 0.0])

        def compute_residual(active_end: float) -> tuple[float, None]:
            residual = float(self.p @ strata.clip_ratio(active_end + offsets)) - 1
            return (0.0 if abs(residual) <= 1e-15 else residual), None

        if start is None:
            candidates = np.append(
                strata.dual_values[np.isfinite(strata.dual_values)], self._center
            )
            start = float(candidates.min() if is_lower_active else candidates.max())
        bracket = find_root(compute_residual, start, 1.0)
        below, above = bracket.below, bracket.above
        ratio = strata.clip_ratio(below.x + offsets)
        if below.residual < 0 < above.residual:
            fraction = below.residual / (below.residual - above.residual)
            ratio = interpolate_ratios(ratio, strata.clip_ratio(above.x + offsets), fraction)
        return ratio, bracket.nearest.x, offsets

    def _build_pair(self, ratio: Array, dual_values: Array, offsets: Array) -> PrimalDualPair:
        """Center the clipped dual values. In a bin with no source row, q's sign selects an end."""
        outside_values = np.select([self._q_outside < 0, self._q_outside > 0], list(offsets))
        values = np.append(np.clip(dual_values, *offsets), outside_values)
        norm = float(np.ptp(values)) / (2 * self._sup_norm.scale)
        midpoint = (values.min() + values.max()) / 2
        return self._make_pair(ratio, self._sup_norm.make_function(values - midpoint, norm))
