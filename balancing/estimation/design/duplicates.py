"""Detection of rows that are copies of one observation."""

from dataclasses import replace

import numpy as np
import pandas as pd

from balancing.estimation.design.study import Study
from balancing.utils.arrays import Array, Index
from balancing.utils.unique_rows import group_rows

_MAX_FALSE_DISCOVERY_RATE = 0.1


def find_originals(x: Array, y: Array) -> Index:
    """Return, for each row of x (n, d) and y (n,), the index of the first row that it copies.

    Discrete data also repeat by chance, and such rows are their own originals. The least probable
    rows' repetitions count as copies, as far as they are ten times what chance would give.
    """
    cells, outcomes, row_indices = group_rows(x)[0], pd.factorize(y)[0], np.arange(len(y))
    groups, first_rows = group_rows(np.c_[cells, outcomes].astype(np.float64))
    if len(first_rows) == len(y):
        return row_indices
    sizes = np.bincount(groups)[groups]
    # Correlated columns coincide more often than independent ones. Equal covariates with unequal
    # outcomes reveal that, and then only an outcome that occurs nowhere else indicates a copy.
    tie_count = len(first_rows) - (cells.max() + 1)
    has_ties = tie_count > _MAX_FALSE_DISCOVERY_RATE * np.count_nonzero(np.bincount(groups) > 1)
    is_eligible = (_count_equal_values(outcomes) == sizes) | (not has_ties)
    probabilities = np.exp(sum(map(_compute_log_frequencies, (*x.T, y))))
    _, ranks = np.unique(probabilities.astype(np.float32), return_inverse=True)
    expected = np.bincount(ranks, is_eligible * len(y) * probabilities / 2).cumsum()
    observed = np.bincount(ranks, is_eligible * (1 - 1 / sizes)).cumsum()
    max_rank = np.flatnonzero(expected <= _MAX_FALSE_DISCOVERY_RATE * observed).max(initial=-1)
    return np.where(is_eligible & (ranks <= max_rank), first_rows[groups], row_indices)


def cluster_duplicates(study: Study, y: Array) -> tuple[Study, np.ndarray]:
    """Return the study with each copy in its original's cluster, and the mask of the copies."""
    originals = np.arange(study.row_count)
    for rows in (subgroup.source for subgroup in study.subgroups):
        originals[rows] = rows[find_originals(study.design.take_rows(rows), y[rows])]
    is_copy = originals != np.arange(study.row_count)
    clusters = originals if study.clusters is None else study.clusters[originals]
    return replace(study, clusters=clusters) if is_copy.any() else study, is_copy


def _compute_log_frequencies(column: Array) -> Array:
    """Return the log frequency of each row's value, or 0 for a value in most rows.

    The zeros of a categorical variable's indicators are implied by its one nonzero entry.
    """
    frequencies = _count_equal_values(column) / len(column)
    return np.log(np.where(frequencies > 0.5, 1.0, frequencies))


def _count_equal_values(values: np.ndarray) -> Index:
    codes = pd.factorize(values)[0]
    return np.bincount(codes)[codes]
