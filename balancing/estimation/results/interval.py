"""Standard errors and confidence intervals of linearized statistics, with their corrections.

Every correction varies continuously with the data, and vanishes on large, light-tailed samples.
Their constants are calibrated by simulation, so that 95% intervals cover at least 93%.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from balancing.estimation.influence import LinearizedStatistic
from balancing.utils.arrays import Array

_DESIGN_WEIGHT = 2 / 3  # of the design's degrees of freedom, in a harmonic mean
_MAX_TAIL_VARIANCE = 6.0  # relative to the squared standard error
_TAIL_EXCESS_SCALE = 0.1  # the excess at which half of that maximum is added
_OPPOSITE_TAIL_WEIGHT = 1 / 3
# The effective event counts at which the rare-event correction reaches 0.
_MAX_RARE_COUNT, _MAX_RARE_COUNT_FIXED_WEIGHTS = 30, 10


@dataclass(frozen=True)
class IntervalModel:
    """A statistic's confidence interval, as a function of the bias that it allows for.

    Each endpoint lies critical_value·√(endpoint_se² + bias²) from `value`, within `bounds`.
    """

    value: float
    se: float
    endpoint_ses: tuple[float, float]  # for the lower and the upper endpoint; at least `se`
    critical_value: float
    bounds: tuple[float, float]

    def compute_endpoints(self, bias: float) -> tuple[float, float]:
        below, above = (self.critical_value * math.hypot(se, bias) for se in self.endpoint_ses)
        return max(self.value - below, self.bounds[0]), min(self.value + above, self.bounds[1])

    def compute_flip_bias(self, null: float) -> float:
        """Return the smallest bias whose interval contains `null`."""
        if not self.bounds[0] <= null <= self.bounds[1]:
            return math.inf
        se = self.endpoint_ses[1 if null > self.value else 0]
        return math.sqrt(max(((null - self.value) / self.critical_value) ** 2 - se**2, 0.0))


@dataclass(frozen=True)
class Corrections:
    """The finite-sample corrections for one outcome.

    Attributes:
        binary_values: The lower and the upper value of a two-valued outcome, or else None.
        fixed_weights: Whether to keep the sandwich interval, apart from rare events and the range.
    """

    binary_values: tuple[float, float] | None
    fixed_weights: bool

    @classmethod
    def from_outcome(cls, y: Array, fixed_weights: bool) -> Self:
        if np.isin(y, (0, 1)).all():
            return cls((0.0, 1.0), fixed_weights)
        lower, upper = float(y.min()), float(y.max())
        # Any two rows have two values, so it takes a third to show that the outcome is two-valued.
        is_binary = lower < upper and len(y) > 2 and np.isin(y, (lower, upper)).all()
        return cls((lower, upper) if is_binary else None, fixed_weights)

    def correct_mean(self, mean: LinearizedStatistic) -> LinearizedStatistic:
        """Clip a two-valued outcome's `mean` to its range, and allow for rare events.

        Adding two events and two non-events to n rows raises the variance of a share p by about
        2·(1 − 2p)²/n². That term, with the ESS for n, tapers to 0 as the events become many.

        References:
            Agresti and Coull (1998), Approximate is better than "exact" for interval estimation of
            binomial proportions.
        """
        if self.binary_values is None:
            return mean
        lower, upper = self.binary_values
        value, ess = min(max(mean.value, lower), upper), max(1 / mean.inverse_ess, 1.0)
        rarer_share = min(value - lower, upper - value) / (upper - lower)
        max_count = _MAX_RARE_COUNT_FIXED_WEIGHTS if self.fixed_weights else _MAX_RARE_COUNT
        taper = max(1 - rarer_share * ess / max_count, 0.0)
        rare_event_se = (upper - lower) * math.sqrt(2 * taper) * (1 - 2 * rarer_share) / ess
        return replace(mean, value=value, rare_event_se=rare_event_se, bounds=self.binary_values)

    def make_interval(self, statistic: LinearizedStatistic, level: float) -> IntervalModel:
        """Build the interval of a mean from `correct_mean`, or of a contrast of such means."""
        from scipy.special import stdtrit

        se = math.hypot(float(np.linalg.norm(statistic.influence_values)), statistic.rare_event_se)
        inverse_df = _compute_inverse_df(statistic.working_variances)
        endpoint_ses = se, se
        if not self.fixed_weights:
            # A group with few units can have small residuals by chance, and then seems not to
            # matter. The design's degrees of freedom do not depend on the residuals.
            design_inverse_df = _compute_inverse_df(statistic.design_variances)
            inverse_df += _DESIGN_WEIGHT * max(design_inverse_df - inverse_df, 0.0)
            if self.binary_values is None:
                lower_factor, upper_factor = _compute_tail_factors(statistic)
                endpoint_ses = se * lower_factor, se * upper_factor
        critical_value = float(stdtrit(1 / inverse_df if inverse_df else math.inf, (1 + level) / 2))
        return IntervalModel(statistic.value, se, endpoint_ses, critical_value, statistic.bounds)


def _compute_inverse_df(variances: Array) -> float:
    """Return 1/df, for df = max((Σv)²/Σv² − 1, 1) degrees of freedom and the units' variances v.

    References:
        Satterthwaite (1946), An approximate distribution of estimates of variance components.
    """
    if not variances.any():
        return 0.0
    v = variances / variances.max()
    return 1 / max(float(v.sum() ** 2 / (v @ v)) - 1, 1.0)


def _compute_tail_factors(statistic: LinearizedStatistic) -> tuple[float, float]:
    """Return the factors on the standard error for the lower and the upper endpoint.

    A sample from a heavy tail usually lacks its largest values, so the estimate falls short and its
    standard error is too small. A tail's excess is its sum of u⁴, for influence values u of unit
    norm, less the expected sum over both tails of normal residuals. It is about 1/k if k units
    dominate the variance. The opposite tail counts too: in a contrast, one arm's large values
    indicate what the other arm lacks. Unlike a skewness transformation, which assumes that the two
    tails cancel, this never shortens either side.
    """
    values, variances = statistic.influence_values, statistic.working_variances
    if not (values @ values and variances.any()):
        return 1.0, 1.0
    fourth_powers, shares = (values**2 / (values @ values)) ** 2, variances / variances.sum()
    tail_sums = np.array([fourth_powers[values < 0].sum(), fourth_powers[values > 0].sum()])
    excess = np.maximum(tail_sums - 3 * (shares @ shares), 0.0)
    excess = excess + _OPPOSITE_TAIL_WEIGHT * excess[::-1]
    lower, upper = np.sqrt(1 + _MAX_TAIL_VARIANCE * excess**2 / (excess**2 + _TAIL_EXCESS_SCALE**2))
    return float(lower), float(upper)
