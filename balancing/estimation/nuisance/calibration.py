"""Calibration of a classifier's probabilities, as a function that also applies to new rows.

References:
    Platt (1999), Probabilistic outputs for support vector machines and comparisons to regularized
    likelihood methods.

    Zadrozny and Elkan (2002), Transforming classifier scores into accurate multiclass probability
    estimates.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from balancing.estimation.nuisance.logistic import LogisticModel
from balancing.utils.arrays import Array, Index

_MIN_PROBABILITY = 1e-3


def fit_calibration(
    calibration: str, probabilities: Array, labels: Index, weights: Array
) -> Callable[[Array], Array]:
    """Fit "platt", "isotonic" or "binned" calibration to probabilities of label 1."""
    if calibration == "platt":
        model = LogisticModel.fit(_compute_logits(probabilities), labels, weights)
        return partial(_apply_platt_scaling, model)
    if calibration == "isotonic":
        from sklearn.isotonic import IsotonicRegression

        bins = IsotonicRegression().fit_transform(probabilities, labels, sample_weight=weights)
    else:
        bin_count = max(2, round(min(np.bincount(labels)) ** (1 / 3)))
        edges = np.quantile(probabilities, np.linspace(0, 1, bin_count + 1)[1:-1])
        bins = np.searchsorted(edges, probabilities)
    # Top bins without a source row would have infinite odds, so they merge into the next one.
    codes = np.unique(np.minimum(bins, bins[labels == 0].max()), return_inverse=True)[1]
    values = np.bincount(codes, weights * labels) / np.bincount(codes, weights)
    knots, first_rows = np.unique(probabilities, return_index=True)
    return partial(_interpolate_values, knots, values[codes[first_rows]])


def _interpolate_values(knots: Array, values: Array, probabilities: Array) -> Array:
    return np.interp(probabilities, knots, values)


def _compute_logits(probabilities: Array) -> Array:
    clipped = np.clip(probabilities, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    return np.log(clipped / (1 - clipped))[:, None]


def _apply_platt_scaling(model: LogisticModel, probabilities: Array) -> Array:
    return model.predict(_compute_logits(probabilities))
