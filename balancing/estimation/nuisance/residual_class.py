"""The function class for what an outcome model leaves unexplained.

The class is the unit ball of linear functions of features. Each block of features is scaled so that
standard normal coefficients give a residual function of plausible size. The worst-case bias over
the ball is then also the root mean square bias under that prior.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from balancing.data.matrix import Matrix, transform_lazily
from balancing.data.standardized_matrix import compute_weighted_sum
from balancing.estimation.nuisance.generic_features import FeatureMap, make_generic_features
from balancing.estimation.nuisance.learners.base import Regression
from balancing.estimation.nuisance.learners.ridge import SIGNAL_TO_NOISE_RATIOS, RidgePath
from balancing.estimation.nuisance.model_inputs import ModelInputs
from balancing.estimation.nuisance.overlap import compute_distance_outside, fit_separating_score
from balancing.estimation.nuisance.size_limits import map_if_large
from balancing.utils.arrays import Array
from balancing.utils.progress import track_stage

# The four generic blocks and the noise have a uniform prior on their shares of the residuals'
# variance. This is one block's Beta(1, 4) marginal, on the logarithmic grid of ratios.
_LOG_PRIOR = np.log(SIGNAL_TO_NOISE_RATIOS) - 5 * np.log1p(SIGNAL_TO_NOISE_RATIOS)
_MIN_NOISE = 1e-8  # which keeps the problem of an outcome without noise well conditioned
# A witness whose slope has a larger squared t statistic gets this multiple of the excess.
_MIN_SQUARED_T, _SLOPE_VARIANCE_FACTOR = 3.0, 4.0

type _Block = Callable[[Array], list[Array]]  # maps rows to matrices of scaled features


@dataclass(frozen=True, eq=False)
class ResidualClass:
    """The class and the noise, in standard deviations of the outcome.

    Attributes:
        blocks: The scaled features.
        feature_count: The number of columns of `compute_features`.
        noise: The variance of a weighted mean of the residuals, times its ESS.
        irreducible_bias: An allowance for what no weights can balance, such as target rows outside
            the source's range.
        size: The root mean square standard deviation of a function drawn from the prior.
    """

    blocks: list[_Block]
    feature_count: int
    noise: float
    irreducible_bias: float
    size: float

    @classmethod
    @track_stage("Learning the residuals' class")
    def fit(
        cls,
        inputs: ModelInputs,
        residuals: Array,
        members: Sequence[tuple[float, Regression]],
        model_bias: float = 0.0,
    ) -> Self:
        """Learn the class from centered `residuals` of shape (n,).

        The model's own error lies in the span of its `members`' features. Generic blocks cover
        what it has missed. `model_bias` is a known part of `irreducible_bias`.
        """
        noise = _compute_noise(inputs, residuals)
        inputs, rows = inputs.subsample_rows()
        residuals = residuals[rows] - residuals[rows].mean()
        n, sample = len(rows), slice(0, len(rows), 1 + len(rows) // 2000)
        blocks: list[_Block] = [partial(_scale_features, *member) for member in members]
        variances = [part.var(axis=0) for block in blocks for part in block(inputs.x[sample])]
        scores = [*inputs.x.T, fit_separating_score(inputs)]
        fit_block = partial(_fit_block, inputs, residuals, sample)
        generic_features = make_generic_features(inputs.x)
        for block, witness, block_variances in map_if_large(fit_block, generic_features, n):
            blocks.append(block)
            scores.append(witness)
            variances.append(block_variances)
        # Outside the range, a slope of the residuals' size or a curvature of the outcome's size
        # would go unnoticed.
        distance = compute_distance_outside(inputs, np.array(scores))
        irreducible_bias = math.hypot(*distance * (residuals.std() + distance), model_bias)
        variance = np.concatenate(variances)
        return cls(blocks, len(variance) + 1, noise, irreducible_bias, math.sqrt(variance.sum()))

    def compute_features(self, x: Array, *extra_columns: Array) -> Array:
        """Return the features of rows x, followed by `extra_columns`.

        The last feature is 0, and stands for `irreducible_bias`.
        """
        parts = [part for block in self.blocks for part in block(x)]
        return np.column_stack([*parts, np.zeros(len(x)), *extra_columns])

    def compute_target_mean(self, inputs: ModelInputs, source: Matrix) -> Array:
        """Return the target's mean features, given the source's in the task's row order."""
        means, n = compute_weighted_sum(source, inputs.q[inputs.source]), len(source)
        if len(inputs.x) > n:
            others = transform_lazily(self.compute_features, inputs.x[n:], column_count=len(means))
            means += compute_weighted_sum(others, inputs.q[n:])
        means[-1] = self.irreducible_bias
        return means


def _scale_features(coefficient: float, member: Regression, x: Array) -> list[Array]:
    # Even a small multiple of a prior is balanced almost fully, so minor members are damped more.
    return [coefficient**1.5 * member.compute_features(x)]


def _extend_features(features: FeatureMap, std: float, direction: Array, x: Array) -> list[Array]:
    values = features(x)
    return [std * values, values @ direction]


def _compute_noise(inputs: ModelInputs, residuals: Array) -> float:
    totals = np.bincount(inputs.units[: len(residuals)], residuals)
    return max(
        max(float(residuals @ residuals), float(totals @ totals)) / len(residuals), _MIN_NOISE
    )


def _fit_block(
    inputs: ModelInputs, residuals: Array, sample: slice, features: FeatureMap
) -> tuple[_Block, Array, Array]:
    """Return a scaled block, its witness function's systematic part, and its variances on `sample`.

    The block's prior variance is its posterior mean given the residuals. That stays positive when
    they show nothing, at the size that could have escaped notice.

    Confounders' small biases add up, whereas independent coefficients would cancel. So the witness,
    the combination of features that is most imbalanced, gets a variance of its own. It grows with
    the residuals' slope on the witness, and vanishes if chance explains the imbalance.
    """
    values, n = features(inputs.x), len(residuals)
    values -= values.mean(axis=0)
    noise = _compute_noise(inputs, residuals)
    design_effect = noise / max(float(residuals @ residuals) / n, _MIN_NOISE)
    source = values[:n] - values[:n].mean(axis=0)
    path = RidgePath.fit(source, residuals, np.vdot(values, values) / len(values), design_effect)
    log_posterior = path.log_likelihoods + _LOG_PRIOR
    posterior = np.exp(log_posterior - log_posterior.max())
    std = math.sqrt(posterior @ path.prior_variances / posterior.sum())
    imbalance, share = inputs.measure_imbalance(values)
    witness = values @ imbalance
    witness /= (witness_std := witness.std() or np.inf)
    squared_slope, slope_variance = float(witness[:n] @ residuals / n) ** 2, noise / n
    excess = _SLOPE_VARIANCE_FACTOR * max(squared_slope - _MIN_SQUARED_T * slope_variance, 0)
    witness_variance = share**2 * (squared_slope + slope_variance) + share * excess
    direction = imbalance * math.sqrt(witness_variance) / witness_std
    variances = std**2 * source[sample].var(axis=0), [witness_variance * witness[sample].var()]
    block = partial(_extend_features, features, std, direction)
    return block, share**2 * witness, np.concatenate(variances)
