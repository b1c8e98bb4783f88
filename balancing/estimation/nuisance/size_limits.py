"""What depends on the row count: systematic subsampling, threads and a memory check."""

from collections.abc import Callable, Sequence

import numpy as np

from balancing.errors import Argument, Text
from balancing.estimation.design import Study, Subgroup
from balancing.utils.arrays import Index
from balancing.utils.memory import check_memory
from balancing.utils.threads import map_parallel

MAX_MODELED_LEVELS = 64  # in a nonlinear model of a sparse matrix
_TRAINING_ROW_FACTOR = 400
_MIN_PARALLEL_ROW_COUNT = 5000


def sample_evenly(row_count: int, max_count: int) -> Index:
    """Return at most `max_count` evenly spaced row indices, from the first to the last."""
    if row_count <= max_count:
        return np.arange(row_count)
    return np.linspace(0, row_count - 1, max_count).round().astype(np.intp)


def sample_training_rows(row_count: int) -> Index:
    """Return the rows for a model search: all of 20,000, and 100,000 of a million."""
    return sample_evenly(row_count, round(_TRAINING_ROW_FACTOR * row_count**0.4))


def map_if_large[T, R](function: Callable[[T], R], items: Sequence[T], row_count: int) -> list[R]:
    """Apply `function` to each item, in parallel unless the GIL would dominate on so few rows."""
    if row_count < _MIN_PARALLEL_ROW_COUNT:
        return [function(item) for item in items]
    return map_parallel(function, items)


def check_model_memory(
    study: Study,
    subgroup: Subgroup,
    remedy: Text,
    *,
    stores_features: bool,
    is_sparse: bool = False,
) -> None:
    """Raise unless a regression of the subgroup's outcome fits in memory."""
    n, m, d = len(subgroup.source), len(subgroup.target), len(study.design.names)
    feature_count = 5 * d + 500
    # Five copies of the covariates and 40 vectors, the source's features, and Gram matrices.
    width = min(d, MAX_MODELED_LEVELS) if is_sparse else d
    entry_count = (n + m) * (5 * width + 40) + n * feature_count * stores_features
    size = 8.0 * (entry_count + 16 * d**2 + 4 * min(n, feature_count) ** 2)
    remedy = t"Pass fewer {Argument('covariates', ...)} (each level is a column), or {remedy}."
    check_memory(size, f"Learning the outcome from {n:,} rows of {d:,} encoded columns", remedy)
