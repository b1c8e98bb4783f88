"""The Kullback-Leibler divergence: the negative entropy of the weights.

The transport solver compiles the functions in `SCALAR_FORMULAS` with numba. Their `xp` is `numpy`
for arrays and `math` for scalars: NumPy's exp can differ in the last bit from the C library's,
which numba and `math` both call.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from balancing.data.matrix import Vector, map_rows
from balancing.divergences.base import Divergence
from balancing.utils.arrays import Array
from balancing.utils.elementary import exponentiate

if TYPE_CHECKING:
    import cvxpy as cp

_MIN_SCORE, _MAX_SCORE = -699.0, 701.0  # exp is slow on subnormals below these, and overflows above


def compute_ratio[T: (float, Array)](s: T, xp: ModuleType, reference: float = 1.0) -> T:
    """Return φ*′(s) / φ*′(reference), which by default is φ*′(s)."""
    return xp.exp(s - reference)


def compute_score[T: (float, Array)](w: T, xp: ModuleType) -> T:
    """Return φ′(w)."""
    return xp.log(w) + 1


def compute_shift(mass: float, relative_mass: float, reference: float) -> float:
    """Return the t for which Σ p·φ*′(s + t) = mass, given Σ p·φ*′(s) / φ*′(reference)."""
    return math.log(mass) - math.log(relative_mass) + 1 - reference


SCALAR_FORMULAS = compute_ratio, compute_score, compute_shift


@dataclass(frozen=True)
class KL(Divergence):
    """φ(w) = w·log w. Weights are an exponential tilt of the source."""

    @property
    def domain(self) -> tuple[float, float]:
        return 0.0, math.inf

    def phi(self, w: cp.Expression) -> cp.Expression:
        import cvxpy as cp

        return -cp.entr(w)

    def conjugate(self, s: cp.Expression) -> cp.Expression:
        import cvxpy as cp

        return cp.exp(s - 1)

    def evaluate_phi(self, w: Array) -> Array:
        return w * np.log(np.maximum(w, 1e-300))

    def ratio(self, s: Array) -> Array:
        scores = np.asarray(np.clip(s, _MIN_SCORE, _MAX_SCORE), np.float64)
        scores -= 1.0
        return exponentiate(scores)[()]

    evaluate_conjugate = ratio

    def score(self, w: Array) -> Array:
        with np.errstate(divide="ignore"):
            return compute_score(w, np)

    def curvature(self, w: Array) -> Array:
        return w

    def find_offset(self, g: Vector, p: Vector) -> float:
        max_g = float(g.max())
        return max_g + math.log(p @ map_rows(self.ratio, g - max_g))
