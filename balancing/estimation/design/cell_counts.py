"""Detection of a target table that lists a population's cells with their counts or shares."""

import math
from collections.abc import Hashable

import numpy as np
import pandas as pd

from balancing.data.frames.tables import is_label
from balancing.estimation.design.options import StudyOptions
from balancing.utils.arrays import Array

_MIN_POPULATION_MULTIPLE = 20  # of the source's rows
_MIN_MATCHED_SHARE = 0.9  # of the source's rows; a published table may omit small cells


def is_cell_table(
    source: pd.DataFrame,
    target: pd.DataFrame,
    covariates: tuple[Hashable, ...],
    options: StudyOptions,
) -> bool:
    """Return whether a weighted `target` tabulates the covariates, or all the shared columns."""
    if is_label(options.cluster) and options.cluster in target:
        return False  # its rows are sampling units
    weights = [x for x in (options.source_weights, options.target_weights) if is_label(x)]
    shared = [label for label in target if label in source and label not in weights]
    used = [label for label in shared if label in (*covariates, options.by)]
    return _is_tabulation(source, target, used) or (
        used != shared and _is_tabulation(source, target, shared)
    )


def is_sample_count(counts: Array, source_row_count: int) -> bool:
    """Return whether the cells' `counts` could be a sample's, whose sampling error would matter.

    Fractions, and percentages that sum to 100, are known shares.
    """
    total = counts.sum()
    is_small = total < _MIN_POPULATION_MULTIPLE * source_row_count
    return bool(is_small and total != 100 and (counts == counts.round()).all())


def _is_tabulation(source: pd.DataFrame, target: pd.DataFrame, labels: list[Hashable]) -> bool:
    """Return whether `target` tabulates the columns `labels` of `source`.

    A tabulation lists each combination of values once, and the source's rows fall into them. A
    sample usually repeats combinations or lacks the source's. If it contains the source's own rows,
    their combinations are neither repeated in the source nor a complete cross of several columns.
    """
    if not labels:
        return False
    columns, cell_count = [], len(target)
    for label in labels:
        try:
            column = pd.factorize(pd.concat([target[label], source[label]]))[0]
        except TypeError, ValueError:  # unhashable values, or a repeated label
            return False
        if np.mean(column[cell_count:] <= column[:cell_count].max()) < _MIN_MATCHED_SHARE:
            return False  # an early exit for any continuous column
        columns.append(column)
    codes = pd.DataFrame(np.transpose(columns))
    if codes[:cell_count].duplicated().any():
        return False
    # Cells are numbered in order of appearance, so the target's come first.
    cells = codes.groupby(list(codes), sort=False).ngroup().to_numpy()[cell_count:]
    level_counts = [count for count in codes[:cell_count].nunique().tolist() if count > 1]
    is_crossed = len(level_counts) > 1 and math.prod(level_counts) == cell_count
    is_repeated = len(cells) >= 2 * len(np.unique(cells))
    return bool(np.mean(cells < cell_count) >= _MIN_MATCHED_SHARE) and (is_crossed or is_repeated)
