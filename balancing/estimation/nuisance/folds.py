"""Cross-fitting: each row is predicted by a model that was not trained on it.

References:
    Chernozhukov et al. (2018), Double/debiased machine learning for treatment and structural
    parameters.
"""

from collections.abc import Callable

import numpy as np

from balancing.errors import InputError
from balancing.utils.arrays import Array, Index
from balancing.utils.progress import track_items

FOLD_COUNT = 5

type Trainer[M] = Callable[[int, Index], M]
type Predictor[M] = Callable[[M, Array], Array]


def assign_folds(order: Index, clusters: Index | None, seed: int, max_fold_count: int) -> Index:
    """Return each row's fold, by permuted blocks over the rows or whole clusters in `order`."""
    if clusters is None:
        units = np.argsort(order)
    else:
        # Clusters are numbered by first occurrence in `order`, so their labels do not matter.
        _, first_rows, codes = np.unique(clusters[order], return_index=True, return_inverse=True)
        units = np.argsort(np.argsort(first_rows))[codes][np.argsort(order)]
    unit_count = int(units.max()) + 1
    if unit_count < 2:
        raise InputError("Cross-fitting needs at least two rows, or clusters, in each group.")
    fold_count = min(max_fold_count, unit_count)
    blocks = np.tile(np.arange(fold_count), (-(-unit_count // fold_count), 1))
    return np.random.default_rng(seed).permuted(blocks, axis=1).ravel()[units]


def fit_folds[M](
    fit: Trainer[M], predict: Predictor[M], x: Array, folds: Index, order: Index
) -> tuple[list[M], Array]:
    """Return each fold's `fit(fold, training indices in order)`, and out-of-fold predictions."""
    models = [fit(k, order[folds[order] != k]) for k in track_items(range(folds.max() + 1))]
    predictions = np.empty(len(folds))
    for fold, model in enumerate(models):
        predictions[folds == fold] = predict(model, x[folds == fold])
    return models, predictions
