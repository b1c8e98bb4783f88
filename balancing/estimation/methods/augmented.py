"""Augmented minimax estimation: predict the outcome, then balance what the prediction leaves.

References:
    Hirshberg and Wager (2017), Augmented minimax linear estimation.
"""

import math
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from balancing.classes import Linear
from balancing.data.matrix import transform_lazily
from balancing.divergences import ChiSquared
from balancing.estimation.design import WeightingTask
from balancing.estimation.methods.base import LearnedOutcome, Weighting
from balancing.estimation.methods.means import describe_imbalance
from balancing.estimation.methods.provenance import ProblemSpec
from balancing.estimation.nuisance.folds import FOLD_COUNT, assign_folds
from balancing.estimation.nuisance.learners.ridge import Ridge
from balancing.estimation.nuisance.model_inputs import ModelInputs
from balancing.estimation.nuisance.outcome_summary import OutcomeSummary
from balancing.estimation.nuisance.residual_class import ResidualClass
from balancing.estimation.nuisance.stack import Stack
from balancing.utils.arrays import Array
from balancing.utils.progress import track_stage

_DESCRIPTION = (
    "the residuals' learned class, in the outcome's units, among weights that balance the "
    "outcome's prediction exactly"
)


def compute_augmented_weights(
    task: WeightingTask, y: Array, other_predictions: Array | None, model: Any, seed: int
) -> Weighting:
    """Compute the weights under which the mean of y is the augmented minimax estimate.

    Args:
        task: The source's n rows and the target's m rows.
        y: The source's outcomes, of shape (n,).
        other_predictions: Another arm's, of shape (m,), if the target contains the source.
        model: A scikit-learn model to add to the stack, or None.
        seed: For `model`.
    """
    inputs, n, trainers = ModelInputs.from_task(task, y, other_predictions), len(y), []
    if model is not None:
        from balancing.estimation.nuisance.outcome_model import make_fold_trainer

        trainers.append(make_fold_trainer(model, task, y, inputs, seed))
    # The folds are stratified by the outcome, and depend on the data alone.
    folds = assign_folds(np.arange(n), inputs.units[:n], 0, FOLD_COUNT)
    stack = Stack.fit(inputs, folds, trainers)
    # The intercept is fitted in sample, at the cost of one unit's degree of freedom.
    unit_count = inputs.units[:n].max() + 1
    residuals = (inputs.y - stack.predictions[:n]) * math.sqrt(unit_count / (unit_count - 1))
    residual_class = ResidualClass.fit(
        inputs, residuals, stack.members, _estimate_model_bias(inputs, stack)
    )
    features = _Features(residual_class, stack.predictions)
    scale = inputs.y_scale
    function_class = Linear(abs(scale) or 1.0)
    spec = ProblemSpec(_DESCRIPTION, function_class, ChiSquared(), _LastColumn(), "none")
    # A constant outcome has no bias to remove, and keeps the sampling weights.
    sigma2 = scale**2 * residual_class.noise * float(task.p @ task.p) if scale else math.inf
    with track_stage("Finding the weights"):
        solution = spec.make_problem(features.make_task(inputs)).solve(sigma2=sigma2)
    bias = solution.delta if scale else 0.0
    summary = OutcomeSummary(
        scale * residuals[inputs.source],
        scale * stack.predictions[inputs.target],
        bias,
        bias / (residual_class.size or 1.0),
    )
    notes = []
    if delta_min := float(task.range_excess.max()):
        notes.append(f"The estimate extrapolates: {describe_imbalance(task, solution.ratio)}.")
    return Weighting(
        solution.ratio,
        solution,
        tuple(notes),
        delta_min,
        outcome=LearnedOutcome(y, summary),
        spec=spec,
        transform_task=partial(features.rebuild_task, y, other_predictions),
    )


def _estimate_model_bias(inputs: ModelInputs, stack: Stack) -> float:
    """Estimate the bias from the part of the regression that the stack and the class both miss.

    That part is assumed to be as imbalanced, per unit of variance, as the nonlinear part that the
    stack has found. Its variance is the jackknife estimate of the stack's error. The same
    calculation on the whole prediction counts half, since the class removes part of a linear error.
    """

    def compute_bias(fitted: Array, error_variance: float) -> float:
        (imbalance,), share = inputs.measure_imbalance((fitted - fitted.mean())[:, None])
        return share * abs(imbalance) * error_variance / (fitted.var() + error_variance + 1e-12)

    linear = Ridge.fit(inputs.x, stack.predictions).predict(inputs.x)
    variance = (FOLD_COUNT - 1) * stack.instability
    nonlinear_bias = compute_bias(stack.predictions - linear, variance)
    return max(nonlinear_bias, compute_bias(stack.predictions, variance / 2))


@dataclass(frozen=True)
class _LastColumn(Linear):
    """Linear functions of the last column, which is selected without a copy of the others."""

    features: Any = itemgetter((slice(None), slice(-1, None)))

    def compute_features(self, rows: Array) -> Array:
        return self.features(rows)


@dataclass(frozen=True, eq=False)
class _Features:
    """The columns of the minimax problem: the class's features, and then the prediction."""

    residual_class: ResidualClass
    predictions: Array

    def make_task(self, inputs: ModelInputs) -> WeightingTask:
        features, width = self.residual_class.compute_features, self.residual_class.feature_count
        x, predictions = inputs.x[inputs.source], self.predictions[inputs.source]
        source = np.asarray(transform_lazily(features, x, predictions, column_count=width + 1))
        target = self.residual_class.compute_target_mean(inputs, source[:, :-1])
        if width > len(source) + 1:
            # A rotation into the span of the rows preserves every imbalance's norm.
            rows = np.linalg.qr(np.vstack([source[:, :-1], target]).T, "r").T
            source, target = np.column_stack([rows[:-1], predictions]), rows[-1]
        target = np.append(target, inputs.q @ self.predictions)
        return WeightingTask(source, target[None], inputs.p[inputs.source], np.ones(1), [], (1, 1))

    def rebuild_task(
        self, y: Array, other_predictions: Array | None, task: WeightingTask
    ) -> WeightingTask:
        return self.make_task(ModelInputs.from_task(task, y, other_predictions))
