"""The epigraph ‖u‖ ≤ t of the imbalance u = matrix′·r − target, for each norm.

Each cone also has a total multiplier m, which bounds the dual norm of the coefficients. Given Δt
and Δm, the Newton equations separate by column. One scalar equation remains, whose error is
`compute_mismatch`. With the formulation's relation between t and m, it determines Δt and Δm.
"""

from abc import abstractmethod
from functools import cached_property
from typing import ClassVar

import numpy as np

from balancing.solvers.row_space.cones import Cone, ConePoint, compute_row_gram
from balancing.utils.arrays import Array

_MIN_INITIAL_BOUND = 1e-6
# Unscaled steps shrink to 0 next to the boundary of the second-order cone. So a step that it blocks
# at less than the second length goes only this fraction of the way.
_EUCLIDEAN_FRACTION, _NEARLY_FULL_LENGTH = 0.8, 0.98


class NormCone(Cone):
    """The `residual` of a point holds the changes (Δt, Δm) that `compute_step` must make."""

    order: ClassVar[float]

    def __init__(self, matrix: Array, target: Array) -> None:
        self.matrix, self._target = matrix, target

    def compute_imbalance(self, r: Array) -> Array:
        return self.compute_values(r) - self._target

    def compute_initial_bound(self, r: Array) -> float:
        norm = float(np.linalg.norm(self.compute_imbalance(r), self.order))
        return max(2 * norm, _MIN_INITIAL_BOUND)

    @abstractmethod
    def compute_totals(self, point: ConePoint) -> Array:
        """Return (t, m), which are linear in `point`."""

    @abstractmethod
    def compute_mismatch(self, point: ConePoint, step: ConePoint, product_step: Array) -> float:
        """Return the error of the equation that `compute_step` omits."""


class _PolyhedralCone(NormCone):
    """The slacks are v − u and v + u, of shape (2, columns), for bounds v on |u|."""

    def __init__(self, matrix: Array, target: Array) -> None:
        super().__init__(matrix, target)
        self.center = np.ones((2, len(target)))

    def compute_coefficients(self, multiplier: Array) -> Array:
        return multiplier[1] - multiplier[0]


class MaxNormCone(_PolyhedralCone):
    """Every v is t, and the multipliers sum to m."""

    order = np.inf

    def make_initial_point(self, r: Array, product: float) -> ConePoint:
        imbalance, bound = self.compute_imbalance(r), self.compute_initial_bound(r)
        slack = np.array([bound - imbalance, bound + imbalance])
        return ConePoint(slack, product / bound * self.center, np.zeros(2))

    def compute_totals(self, point: ConePoint) -> Array:
        return np.array([point.slack[:, 0].mean(), point.multiplier.sum()])

    def compute_weights(self, point: ConePoint) -> Array:
        return (point.multiplier / point.slack).sum(axis=0)

    def compute_step(self, point: ConePoint, value_step: Array, product_step: Array) -> ConePoint:
        slack_step = point.residual[0] + np.array([-value_step, value_step])
        multiplier_step = (product_step - point.multiplier * slack_step) / point.slack
        return ConePoint(slack_step, multiplier_step, point.residual)

    def compute_mismatch(self, point: ConePoint, step: ConePoint, product_step: Array) -> float:
        return float(step.multiplier.sum() - step.residual[1])


class SumNormCone(_PolyhedralCone):
    """The v sum to t, and the two multipliers of each column sum to m."""

    order = 1

    def make_initial_point(self, r: Array, product: float) -> ConePoint:
        imbalance, bound = self.compute_imbalance(r), self.compute_initial_bound(r)
        bounds = np.abs(imbalance) + (bound - np.abs(imbalance).sum()) / len(imbalance)
        slack = np.array([bounds - imbalance, bounds + imbalance])
        return ConePoint(slack, product / bounds.mean() * slack[::-1] / bounds, np.zeros(2))

    def compute_totals(self, point: ConePoint) -> Array:
        return np.array([point.slack.sum() / 2, point.multiplier[:, 0].sum()])

    def compute_weights(self, point: ConePoint) -> Array:
        return 4 / (point.slack / point.multiplier).sum(axis=0)

    def compute_step(self, point: ConePoint, value_step: Array, product_step: Array) -> ConePoint:
        # Δs = free_steps − inverses·Δz, and the two Δs differ by 2·Δu.
        inverses, free_steps = point.slack / point.multiplier, product_step / point.multiplier
        difference = 2 * value_step + free_steps[0] - free_steps[1]
        multiplier_step = np.array([difference, -difference]) + point.residual[1] * inverses[::-1]
        multiplier_step /= inverses.sum(axis=0)
        return ConePoint(free_steps - inverses * multiplier_step, multiplier_step, point.residual)

    def compute_mismatch(self, point: ConePoint, step: ConePoint, product_step: Array) -> float:
        return float(step.slack.sum() / 2 - step.residual[0])


class EuclideanCone(NormCone):
    """The slack is (t, u), the multiplier is (m, β), and s∘z = (t·m + u′β, t·β + m·u).

    The product is linearized without scaling. That makes every column's weight m/t, so the Gram
    matrix is computed once.
    """

    order = 2

    def __init__(self, matrix: Array, target: Array) -> None:
        super().__init__(matrix, target)
        self.center = np.append(len(matrix), np.zeros(len(target)))

    @cached_property
    def _gram(self) -> Array:
        return compute_row_gram(self.matrix, np.ones(len(self._target)))

    def make_initial_point(self, r: Array, product: float) -> ConePoint:
        imbalance, bound = self.compute_imbalance(r), self.compute_initial_bound(r)
        multiplier = product * self.center[0] / bound**2 * np.append(bound, -imbalance)
        return ConePoint(np.append(bound, imbalance), multiplier, np.zeros(2))

    def compute_totals(self, point: ConePoint) -> Array:
        return np.array([point.slack[0], point.multiplier[0]])

    def compute_coefficients(self, multiplier: Array) -> Array:
        return multiplier[1:]

    def add_normal_term(self, point: ConePoint, normal_matrix: Array) -> None:
        normal_matrix += point.multiplier[0] / point.slack[0] * self._gram

    def compute_product(self, point: ConePoint) -> Array:
        slack, multiplier = point.slack, point.multiplier
        product = slack[0] * multiplier + multiplier[0] * slack
        product[0] = slack @ multiplier
        return product

    def compute_step(self, point: ConePoint, value_step: Array, product_step: Array) -> ConePoint:
        slack, multiplier, totals_step = point
        slack_step = np.append(totals_step[0], value_step)
        known = totals_step[0] * multiplier + multiplier[0] * slack_step + totals_step[1] * slack
        multiplier_step = (product_step - known) / slack[0]
        multiplier_step[0] = totals_step[1]
        return ConePoint(slack_step, multiplier_step, totals_step)

    def compute_mismatch(self, point: ConePoint, step: ConePoint, product_step: Array) -> float:
        change = point.slack @ step.multiplier + point.multiplier @ step.slack
        return float(change - product_step[0])

    def find_max_rate(self, values: Array, step: Array) -> float:
        """Return the larger root of det(rate·values + step) = 0, with a margin."""
        norm = np.linalg.norm(values[1:])
        determinant = (values[0] - norm) * (values[0] + norm)
        linear = values[0] * step[0] - values[1:] @ step[1:]
        discriminant = linear**2 - determinant * (step[0] ** 2 - step[1:] @ step[1:])
        rate = float((np.sqrt(max(discriminant, 0.0)) - linear) / determinant)
        return rate / _EUCLIDEAN_FRACTION if rate * _NEARLY_FULL_LENGTH > 1 else rate


NORM_CONES = {cone.order: cone for cone in (MaxNormCone, SumNormCone, EuclideanCone)}
