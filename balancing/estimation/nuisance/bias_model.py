"""An inexpensive regression of the outcome, which estimates the bias of given weights."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from balancing.data.matrix import Matrix, map_blocks, transform_lazily, transform_matrix
from balancing.data.standardized_matrix import compute_weighted_sum
from balancing.estimation.design import WeightingTask
from balancing.estimation.nuisance.learners.splines import Splines
from balancing.estimation.nuisance.model_inputs import ModelInputs
from balancing.estimation.nuisance.regression import RidgeRegression
from balancing.estimation.nuisance.residual_class import ResidualClass
from balancing.utils.arrays import Array


@dataclass(frozen=True, eq=False)
class BiasModel:
    """A regression on the class of a spline model's residuals.

    Attributes:
        regression: Of the outcome on the source's features.
        target: The target's features, which are computed when read.
        bias: The weights' root mean square bias over the regression's posterior.
        unit_bias: As in `LinearizedStatistic`.
    """

    regression: RidgeRegression
    target: Matrix
    bias: float
    unit_bias: float

    @classmethod
    def fit(cls, task: WeightingTask, y: Array, r: Array, extra_column: Array | None) -> Self:
        """Regress y, and evaluate weights r. `extra_column` is as in `ModelInputs.from_task`."""
        inputs = ModelInputs.from_task(task, y, extra_column)
        x, is_original = inputs.x[: len(y)], ~inputs.is_copy
        splines = Splines.fit(x[is_original], inputs.y[is_original])
        residuals = inputs.y - map_blocks(splines.predict, x)[:]
        residuals -= residuals.mean()
        residual_class = ResidualClass.fit(inputs, residuals, [(1.0, splines)])
        features, width = residual_class.compute_features, residual_class.feature_count
        source = transform_matrix(features, x[inputs.source], column_count=width, is_expensive=True)
        target = transform_lazily(features, inputs.x[inputs.target], column_count=width)
        weights, noise, scale = len(y) * task.p, residual_class.noise, abs(inputs.y_scale)
        model = RidgeRegression.fit(source, y, weights, noise, task.source_clusters)
        imbalance = residual_class.compute_target_mean(inputs, source)
        imbalance -= compute_weighted_sum(source, r)
        error = scale * math.sqrt(noise) * model.compute_posterior_std(np.append(imbalance[:-1], 0))
        bias = math.hypot(imbalance @ model.coefficients, error, scale * imbalance[-1])
        unit_bias = scale * float(np.linalg.norm(imbalance)) / (residual_class.size or 1.0)
        return cls(model, target, bias, unit_bias)
