"""Bisection as a safeguard for Newton steps on the mixture's coefficients c."""

import numpy as np

from balancing.solvers.active_set_qp import Mask
from balancing.utils.arrays import Array

# Within this factor of a limit, Newton steps are accurate, and the limit may be outdated.
_MIN_BRACKET_RATIO = 2.0


class CoefficientBrackets:
    """For each leaf, a c that has proved too small and one that has proved too large.

    A leaf's IPM can be nearly constant over orders of magnitude of c, and then rise steeply. From
    the flat side a Newton step overshoots, and a secant step hardly moves.
    """

    def __init__(self, leaf_count: int) -> None:
        self._lower, self._upper = np.zeros(leaf_count), np.full(leaf_count, np.inf)

    def record_overshoot(
        self, current: Array, trial: Array, is_too_small: Mask, is_too_large: Mask
    ) -> bool:
        """Store the `trial` coefficients that passed their solution, and return whether any did."""
        is_lower = is_too_small & (_MIN_BRACKET_RATIO * trial < current)
        is_upper = is_too_large & (trial > _MIN_BRACKET_RATIO * current)
        self._lower[is_lower], self._upper[is_upper] = trial[is_lower], trial[is_upper]
        return bool((is_lower | is_upper).any())

    def clip_step(self, current: Array, trial: Array) -> Array:
        """Limit each `trial` coefficient to half the distance to its limits, in log c."""
        self._lower[_MIN_BRACKET_RATIO * self._lower > current] = 0.0
        self._upper[self._upper < _MIN_BRACKET_RATIO * current] = np.inf
        return np.clip(trial, np.sqrt(self._lower * current), np.sqrt(self._upper * current))
