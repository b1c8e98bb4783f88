"""The Lipschitz class in one dimension, where only adjacent points need a constraint."""

from functools import cached_property, partial

import numpy as np

from balancing.classes.empirical import DualFunction, IPMValue
from balancing.classes.metric_space import EmpiricalLipschitz
from balancing.data.matrix import Vector
from balancing.utils.arrays import Array, Index


class UnivariateLipschitz(EmpiricalLipschitz):
    """`Lipschitz` on one column, where W₁ is the L¹ distance between distribution functions."""

    @cached_property
    def _sort_order(self) -> Index:
        return np.argsort(self.support.points[:, 0])

    @cached_property
    def _knots(self) -> Array:
        """The coordinates of the points, in ascending order."""
        return self.support.points[self._sort_order, 0]

    def build_cvxpy_form(self, signed: bool) -> UnivariateLipschitz:
        return self

    def compute_ipm(self, r: Vector, measurement_cache: object = None) -> IPMValue:
        cost = float(np.abs(self._compute_cdf_difference(r)) @ np.diff(self._knots))
        return IPMValue(self.radius * cost, cost / self._length_scale)

    def compute_witness(self, r: Vector) -> DualFunction:
        increments = -self.radius * np.sign(self._compute_cdf_difference(r)) * np.diff(self._knots)
        return self._make_interpolant(np.append(0.0, np.cumsum(increments)), 1.0)

    def make_function(self, coefficients: Array, norm: float) -> DualFunction:
        """Return the largest function in norm·F that is at most `coefficients` on the points."""
        values = coefficients[self._sort_order]
        offsets = norm * self.radius * (self._knots - self._knots[0])
        left_envelope = _compute_prefix_envelope(values, offsets)
        right_envelope = _compute_prefix_envelope(values[::-1], -offsets[::-1])[::-1]
        return self._make_interpolant(np.minimum(left_envelope, right_envelope), norm)

    def extend_from_source(
        self, values: Array, norm: float, shortlist: object = None
    ) -> DualFunction:
        padding = np.full(len(self.support.q) - len(values), np.inf)
        return self.make_function(np.append(values, padding), norm)

    def extend_from_signed_source(self, values: Array, norm: float) -> DualFunction:
        return self.extend_from_source(values, norm)

    def _list_arcs(self) -> tuple[Index, Index, Array]:
        left, right, spacing = self._sort_order[:-1], self._sort_order[1:], np.diff(self._knots)
        return np.append(left, right), np.append(right, left), np.append(spacing, spacing)

    def _compute_cdf_difference(self, r: Vector) -> Array:
        """Return Q(−∞, x] − R(−∞, x] at each knot x but the last."""
        return np.cumsum(self.support.compute_imbalance(r)[self._sort_order])[:-1]

    def _make_interpolant(self, knot_values: Array, norm: float) -> DualFunction:
        values = np.empty_like(knot_values)
        values[self._sort_order] = knot_values
        extension = partial(_interpolate_values, self._knots, knot_values)
        return self._make_function_from_values(values, norm, extension)


def _compute_prefix_envelope(values: Array, offsets: Array) -> Array:
    """For each i, return the minimum over j ≤ i of values[j] + offsets[i] − offsets[j]."""
    shifted = values - offsets
    is_prefix_minimum = shifted <= np.minimum.accumulate(shifted)
    argmin = np.maximum.accumulate(np.arange(len(shifted)) * is_prefix_minimum)
    # Unlike shifted[argmin] + offsets, this returns values[i] exactly where argmin[i] = i.
    return values[argmin] + (offsets - offsets[argmin])


def _interpolate_values(knots: Array, values: Array, rows: Array) -> Array:
    return np.interp(rows[:, 0], knots, values)
