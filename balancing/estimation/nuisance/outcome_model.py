"""The user's scikit-learn model as a member of the stack."""

from typing import Any

import numpy as np

from balancing.estimation.design import WeightingTask
from balancing.estimation.nuisance.model_inputs import ModelInputs
from balancing.estimation.nuisance.stack import FoldTrainer, RowPredictor
from balancing.estimation.nuisance.weight_routing import clone_with_seed, fit_with_weights
from balancing.utils.arrays import Array, Index


def make_fold_trainer(
    model: Any, task: WeightingTask, y: Array, inputs: ModelInputs, seed: int
) -> FoldTrainer:
    """Adapt `model` to the rows of `inputs`. It receives x and y in their original units."""
    task, order = task.select_model_columns(), np.argsort(inputs.source)
    x = np.empty((len(inputs.x), len(task.names)))
    x[inputs.target], x[inputs.source] = task.target, task.source

    def train_fold(rows: Index) -> RowPredictor:
        if not np.ptp(y[order[rows]]):  # which a classifier would reject
            return lambda row_slice: np.zeros(len(x[row_slice]))
        weights = len(y) * inputs.p[rows] if np.ptp(task.p) > 0 else None
        fitted = fit_with_weights(clone_with_seed(model, seed), x[rows], y[order[rows]], weights)
        return lambda row_slice: _predict_mean(fitted, x[row_slice]) / inputs.y_scale

    return train_fold


def _predict_mean(model: Any, x: Array) -> Array:
    if hasattr(model, "predict_proba"):
        return model.predict_proba(x) @ np.asarray(model.classes_, np.float64)
    return np.ravel(model.predict(x))
