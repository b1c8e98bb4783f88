"""Stepwise least squares under an information criterion, by the sweep operator."""

from typing import NamedTuple

import numpy as np

from balancing.utils.arrays import Array, Index

_MAX_STEP_COUNT, _TOLERANCE = 40, 1e-6


class Selection(NamedTuple):
    indices: Index
    coefficients: Array
    importances: Array  # the increase in the residual sum of squares without each regressor


def select_regressors(rows: Array, penalties: Array, start_count: int) -> Selection:
    """Add and drop regressors while that lowers df·log(RSS) plus the selected ones' `penalties`.

    Args:
        rows: The k regressors and then the outcome, all centered, of shape (k + 1, n).
        penalties: Of shape (k,).
        start_count: The number of leading regressors to start from, which are independent.
    """
    gram = rows @ rows.T
    norms = np.sqrt(gram.diagonal()) + 1e-100
    gram /= norms[:, None] * norms
    is_selected, pivots = np.arange(len(penalties)) < start_count, gram.diagonal()[:-1]
    if start_count:
        _sweep_leading(gram, start_count)
    for _ in range(_MAX_STEP_COUNT):
        df = rows.shape[1] - 2 - np.count_nonzero(is_selected)
        changes = gram[-1, :-1] ** 2 / np.maximum(np.abs(pivots), 1e-12) / max(gram[-1, -1], 1e-12)
        gains = (penalties - (df + 1) * np.log1p(changes)) * is_selected
        if gains[index := gains.argmax()] <= _TOLERANCE:
            gains = -df * np.log(np.maximum(1 - changes, 1e-12)) - penalties
            gains *= pivots > _TOLERANCE
            if df < 3 or gains[index := gains.argmax()] <= _TOLERANCE:
                break
        column, pivot = gram[index].copy(), pivots[index]
        gram -= column[:, None] * (column / pivot)
        gram[index] = gram[:, index] = column / abs(pivot)
        gram[index, index], is_selected[index] = -1 / pivot, not is_selected[index]
    indices = np.flatnonzero(is_selected)
    slopes = gram[-1, indices]
    return Selection(
        indices, slopes * norms[-1] / norms[indices], -(slopes**2) / gram[indices, indices]
    )


def _sweep_leading(gram: Array, count: int) -> None:
    """Sweep the first `count` pivots in place, in one block."""
    inverse = np.linalg.inv(gram[:count, :count])
    slopes = inverse @ gram[:count, count:]
    gram[count:, count:] -= gram[count:, :count] @ slopes
    gram[:count, :count], gram[:count, count:], gram[count:, :count] = -inverse, slopes, slopes.T
