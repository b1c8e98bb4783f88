"""Separation of the samples by a propensity model: by chance, or for lack of overlap."""

from typing import NoReturn

import numpy as np

from balancing.errors import Argument, OverlapError
from balancing.estimation.design import WeightingTask
from balancing.utils.formatting import format_items

MAX_UNSUPPORTED_SHARE = 0.05  # of the target
_SIGNIFICANCE_LEVEL = 1e-3


def find_unsupported_entries(task: WeightingTask) -> np.ndarray:
    """Mask the target's entries, of shape (m, d), that one column separates from the source.

    They lie beyond the source's range, in a column where no other target row lies strictly within
    it. An example is the indicator of a level that only the target has.
    """
    source, target = task.source_summary, task.target
    if task.source_in_target is not None:
        target = np.delete(target, task.source_in_target, axis=0)
    is_above = (task.target > source.maximum) & (target.min(axis=0) >= source.maximum)
    return is_above | (task.target < source.minimum) & (target.max(axis=0) <= source.minimum)


def check_column_support(task: WeightingTask, target_fraction: float) -> None:
    """Raise if columns separate more target rows than chance explains.

    `target_fraction` is the fraction of all distinct observations that only the target has.
    """
    entries = find_unsupported_entries(task)
    is_unsupported = entries.any(axis=1)
    # Without selection, k given rows all lie in the target with probability target_fraction**k.
    is_significant = target_fraction ** entries.sum(axis=0).max() < _SIGNIFICANCE_LEVEL
    if is_significant or task.q @ is_unsupported > MAX_UNSUPPORTED_SHARE:
        raise_overlap_error(task, int(is_unsupported.sum()))


def describe_separation(task: WeightingTask) -> str:
    """Name the covariates that separate the samples, or else those that differ most."""
    names, counts = np.array(task.names), find_unsupported_entries(task).sum(axis=0)
    if counts.any():
        columns = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        return f"the target has values that the source lacks in {format_items(names[columns])}"
    smd = np.abs(task.standardize().source_summary.mean)
    columns = np.argsort(-smd, kind="stable")[: np.count_nonzero(smd >= smd.max() / 2)]
    return f"the samples differ most in {format_items(names[columns])}"


def raise_overlap_error(task: WeightingTask, row_count: int) -> NoReturn:
    raise OverlapError(
        t"There is no overlap: {row_count} rows have a propensity of 0 or 1, and "
        t"{describe_separation(task)}. Restrict the sample, or pass {Argument('clip', ...)} to "
        t"accept the bias."
    )
