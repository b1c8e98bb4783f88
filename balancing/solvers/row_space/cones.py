"""The linear constraints of the row-space interior-point method, as cones.

A cone constrains the values y = matrix′·r of the reweighted probabilities r. It has a slack s and a
multiplier z, and z determines the coefficients with which the columns enter the rows' dual values.
Newton's method for s∘z = target gives Δcoefficients = constant − weights·Δy. So each cone adds
matrix·diag(weights)·matrix′ to the normal matrix, whose shape is (rows, rows).
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from balancing.data.matrix import map_reduce
from balancing.utils.arrays import Array, Index, make_row_slices

# A larger weight on the equalities would round away the curvature of φ in the normal matrix.
_RELATIVE_EQUALITY_WEIGHT = 1e8


class ConePoint(NamedTuple):
    """The variables of a cone, or a step in them.

    Attributes:
        slack: s, which is updated by steps since it can be far below the rounding error of y.
        multiplier: z, of the same shape.
        residual: The error of the linear equations that define s.
    """

    slack: Array
    multiplier: Array
    residual: Array

    def add_step(self, step: ConePoint, length: float) -> ConePoint:
        return ConePoint(*(old + length * change for old, change in zip(self, step, strict=True)))


class Cone(ABC):
    """A constraint on matrix′·r. The default methods are those of the nonnegative orthant.

    Attributes:
        matrix: The coefficients, of shape (rows, columns).
        center: The direction of s∘z along the central path, of the shape of the slack.
    """

    matrix: Array
    center: Array

    @abstractmethod
    def make_initial_point(self, r: Array, product: float) -> ConePoint:
        """Return an interior point with s∘z near product·center."""

    @abstractmethod
    def compute_step(self, point: ConePoint, value_step: Array, product_step: Array) -> ConePoint:
        """Solve the linearized equations, given the changes in y and in s∘z."""

    @property
    def value_count(self) -> int:
        return self.matrix.shape[1]

    def compute_weights(self, point: ConePoint) -> Array:
        return point.multiplier / point.slack

    def compute_coefficients(self, multiplier: Array) -> Array:
        return multiplier

    def compute_values(self, r: Array) -> Array:
        return r @ self.matrix

    def compute_dual_values(self, multiplier: Array) -> Array:
        return self.matrix @ self.compute_coefficients(multiplier)

    def add_normal_term(self, point: ConePoint, normal_matrix: Array) -> None:
        normal_matrix += compute_row_gram(self.matrix, self.compute_weights(point))

    def compute_product(self, point: ConePoint) -> Array:
        return point.slack * point.multiplier

    def find_max_rate(self, values: Array, step: Array) -> float:
        """Return the reciprocal of the length at which values + length·step leaves the cone."""
        return -float((step / values).min(initial=0.0))


class Inequalities(Cone):
    """matrix′·r ≥ bounds, for standardized columns."""

    def __init__(self, matrix: Array, bounds: Array) -> None:
        self.matrix, self._bounds = matrix, bounds
        self.center = np.ones(len(bounds))

    def make_initial_point(self, r: Array, product: float) -> ConePoint:
        excess = self.compute_values(r) - self._bounds
        slack = self._make_initial_slack(excess)
        return ConePoint(slack, product * self.center / slack, excess - slack)

    def _make_initial_slack(self, excess: Array) -> Array:
        return np.maximum(excess, 1.0)

    def compute_step(self, point: ConePoint, value_step: Array, product_step: Array) -> ConePoint:
        slack_step = value_step + point.residual
        multiplier_step = (product_step - point.multiplier * slack_step) / point.slack
        return ConePoint(slack_step, multiplier_step, -point.residual)


class RowBounds(Inequalities):
    """sign·r[indices] ≥ bounds, which the initial r must satisfy strictly."""

    def __init__(self, p: Array, indices: Index, sign: int, bounds: Array) -> None:
        self._row_count, self._indices, self._sign, self._bounds = len(p), indices, sign, bounds
        self.center = len(p) * p[indices]

    @property
    def value_count(self) -> int:
        return len(self._indices)

    def _make_initial_slack(self, excess: Array) -> Array:
        return excess

    def compute_values(self, r: Array) -> Array:
        return self._sign * r[self._indices]

    def compute_dual_values(self, multiplier: Array) -> Array:
        return np.bincount(self._indices, self._sign * multiplier, self._row_count)

    def add_normal_term(self, point: ConePoint, normal_matrix: Array) -> None:
        normal_matrix[self._indices, self._indices] += self.compute_weights(point)


class Equalities(Cone):
    """matrix′·r = bounds, by the method of multipliers, so the columns may be dependent.

    If the equations are inconsistent, the multiplier diverges along a ray that proves it.
    """

    def __init__(self, matrix: Array, bounds: Array) -> None:
        self.matrix, self._bounds, self.center = matrix, bounds, np.zeros(len(bounds))
        self._gram, self._weight = compute_row_gram(matrix, np.ones(len(bounds))), math.nan

    def make_initial_point(self, r: Array, product: float) -> ConePoint:
        return ConePoint(self.center, self.center, self.compute_values(r) - self._bounds)

    def update_weight(self, point: ConePoint, objective_scale: float) -> None:
        """Make the quadratic penalty on the residual dominate the objective's other terms."""
        magnitude = objective_scale + float(np.abs(point.multiplier).max())
        self._weight = _RELATIVE_EQUALITY_WEIGHT * magnitude

    def add_normal_term(self, point: ConePoint, normal_matrix: Array) -> None:
        normal_matrix += self._weight * self._gram

    def compute_step(self, point: ConePoint, value_step: Array, product_step: Array) -> ConePoint:
        multiplier_step = -self._weight * (value_step + point.residual)
        return ConePoint(self.center, multiplier_step, value_step)

    def find_max_rate(self, values: Array, step: Array) -> float:
        return 0.0


def compute_row_gram(matrix: Array, weights: Array) -> Array:
    """Return matrix·diag(weights)·matrix′, for nonnegative weights."""
    roots = np.sqrt(weights)

    def compute_block(columns: slice) -> Array:
        scaled = matrix[:, columns] * roots[columns]
        return scaled @ scaled.T

    max_entries = max(2**17, 2 * len(matrix) ** 2)
    return map_reduce(compute_block, list(make_row_slices(matrix.T.shape, max_entries)))
