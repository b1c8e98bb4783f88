"""The part of an outcome's regression that inference uses."""

from typing import NamedTuple

from balancing.utils.arrays import Array


class OutcomeSummary(NamedTuple):
    """What an interval needs of a regression, for one vector of weights.

    Attributes:
        residuals: The regression's residuals on the source, of shape (n,).
        predictions: Its predictions on the target, of shape (m,), up to a constant.
        bias: See `LinearizedStatistic`.
        unit_bias: See `LinearizedStatistic`.
    """

    residuals: Array
    predictions: Array
    bias: float
    unit_bias: float
