"""The distance by which the target lies outside the source's range."""

import numpy as np

from balancing.estimation.nuisance.learners.splines import Splines
from balancing.estimation.nuisance.model_inputs import ModelInputs
from balancing.estimation.nuisance.size_limits import map_if_large, sample_evenly
from balancing.utils.arrays import Array

_MAX_LABEL_ROWS = 2000  # of each sample, in the training rows of the separating score


def compute_distance_outside(inputs: ModelInputs, values: Array) -> Array:
    """Return the target's mean distance from the source's range, for k functions' `values` (k, N).

    The distance that chance would give is subtracted: that of a source row from the others' range.
    """
    n = len(inputs.y)
    low, next_low, next_high, high = np.sort(values[:, :n])[:, np.array([0, 1, -2, -1]) % n].T
    distance = np.abs(values - values.clip(low[:, None], high[:, None])) @ inputs.q
    return np.maximum(distance - (next_low - low + high - next_high) / n, 0)


def fit_separating_score(inputs: ModelInputs) -> Array:
    """Return a spline propensity score, standardized and scaled as a witness function is.

    It reveals samples that overlap in every column but not in their combinations. It is
    cross-fitted, since splines can memorize a small sample or a few clusters. It does not enter the
    class, where its greedy selection would make the weights unstable.
    """
    labels, score = (inputs.q > inputs.p).astype(np.float64), np.zeros(len(inputs.x))
    is_odd = np.unique(inputs.units, return_inverse=True)[1] % 2 == 1

    def predict_fold(train: np.ndarray) -> None:
        samples = (np.flatnonzero(train & (labels == label)) for label in (0, 1))
        rows = np.sort(np.concatenate([x[sample_evenly(len(x), _MAX_LABEL_ROWS)] for x in samples]))
        model = Splines.fit(inputs.x[rows], labels[rows])
        score[~train] = (labels[rows].mean() + model.predict(inputs.x[~train])).clip(0, 1)

    map_if_large(predict_fold, [is_odd, ~is_odd] if is_odd.any() else [], len(score))
    standardized = (score - score.mean()) / max(score.std(), 1e-6)
    return inputs.measure_imbalance(standardized[:, None])[1] ** 2 * standardized
