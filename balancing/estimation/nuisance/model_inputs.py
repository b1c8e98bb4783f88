"""The covariates and the outcome as the regression models receive them.

Greedy selection and stochastic gradient descent amplify rounding error and depend on the order of
their input. So the input takes a canonical form, which is the same bit for bit under any order of
rows and columns, any units and any labels of levels.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from balancing.estimation.design import WeightingTask
from balancing.estimation.design.duplicates import find_originals
from balancing.estimation.design.outliers import find_central_range
from balancing.estimation.nuisance.size_limits import map_if_large, sample_training_rows
from balancing.utils.arrays import Array, Index, make_row_slices

_GRID_STEP = 2.0**-20  # in standard deviations


@dataclass(frozen=True, eq=False)
class ModelInputs:
    """The n source rows, in order of their outcomes, and then the target's other rows.

    Attributes:
        x: Winsorized and standardized covariates, of shape (N, d).
        y: The standardized outcomes, of shape (n,). Their sign may be reversed.
        y_scale: The signed standard deviation that `y` is to be multiplied by; 0 if constant.
        p: The source's probabilities, of shape (N,), with 0 for the other rows.
        q: The same for the target.
        units: Each row's cluster, or else its index, numbered by first occurrence.
        is_copy: Which source rows duplicate an earlier one, of shape (n,).
        source: The indices here of the task's source rows, of shape (n,).
        target: The same for its m target rows.
    """

    x: Array
    y: Array
    y_scale: float
    p: Array
    q: Array
    units: Index
    is_copy: np.ndarray
    source: Index
    target: Index

    @classmethod
    def from_task(cls, task: WeightingTask, y: Array, extra_column: Array | None = None) -> Self:
        """Prepare a task and its outcomes. `extra_column` has a value for each target row.

        It requires a target that contains the source.
        """
        matrix, source, target = task.pool_samples()
        outcomes, p, q = np.zeros((3, len(matrix)))
        y_scale = float(y.std()) * float(_find_signs((y - y.mean())[None])[0]) if np.ptp(y) else 0.0
        outcomes[source] = _round_to_grid((y - y.mean()) / (y_scale or np.inf))
        p[source], q[target], units = task.p, task.q, np.arange(len(matrix))
        if task.clusters is not None:
            units[target], units[source] = task.clusters[1], task.clusters[0]
        columns = _prepare_columns(matrix, extra_column, outcomes)
        labels = np.array([outcomes, _round_to_grid(p * len(p)), _round_to_grid(q * len(q))])
        row_keys, column_order = _compute_canonical_keys(columns, labels, units)
        order = np.lexsort((row_keys, outcomes, p == 0))
        columns = np.ascontiguousarray(columns[column_order].T)
        x, y, indices = columns.take(order, axis=0), outcomes[order[: len(y)]], np.argsort(order)
        del columns
        is_copy = find_originals(x[: len(y)], y) != np.arange(len(y))
        arrays = p[order], q[order], pd.factorize(units[order])[0], is_copy
        return cls(x, y, y_scale, *arrays, indices[source], indices[target])

    def measure_imbalance(self, values: Array) -> tuple[Array, float]:
        """Return the target's mean of `values` (N, k) less the source's, and its systematic share.

        That is the share of its squared norm beyond what sampling would give. `values` is centered.
        """
        totals = self._unit_contrasts @ values
        imbalance, variance = totals.sum(axis=0), float(np.vdot(totals, totals))
        return imbalance, 1 - variance / max(imbalance @ imbalance, variance) if variance else 0.0

    @cached_property
    def _unit_contrasts(self) -> sparse.csc_array:
        """The matrix with a row for each unit, which holds q − p in the columns of its rows."""
        units = np.unique(self.units, return_inverse=True)[1]  # a subsample skips some numbers
        return sparse.csc_array((self.q - self.p, units, np.arange(len(units) + 1)))

    def subsample_rows(self) -> tuple[Self, Index]:
        """Return training rows of each sample without copies, and the indices of the source's.

        `source` and `target` are empty in the result.
        """
        n, originals = len(self.y), np.flatnonzero(~self.is_copy)
        source = originals[sample_training_rows(len(originals))]
        others = n + sample_training_rows(len(self.x) - n)
        rows, no_rows = np.append(source, others), source[:0]
        p, q = self.p[rows], self.q[rows]
        q[: len(source)] *= n / len(source)
        q[len(source) :] *= (len(self.x) - n) / max(len(others), 1)
        samples = self.x[rows], self.y[source], self.y_scale, p / p.sum(), q / q.sum()
        labels = self.units[rows], self.is_copy[source], no_rows, no_rows
        return type(self)(*samples, *labels), source


def _prepare_columns(matrix: Array, extra_column: Array | None, outcomes: Array) -> Array:
    """Return the distinct standardized columns that are not constant, of shape (d, N)."""
    blocks = [matrix.T[block] for block in make_row_slices(matrix.T.shape)]
    blocks += [] if extra_column is None else [extra_column[None]]
    blocks = map_if_large(lambda block: _standardize_columns(block, outcomes), blocks, len(matrix))
    # Equal columns, such as the two indicators of a binary variable, count once.
    distinct = {column.tobytes(): column for block in blocks for column in block}
    return np.array(list(distinct.values()) or [np.zeros(len(matrix))])


def _standardize_columns(columns: Array, outcomes: Array) -> Array:
    """Center `columns` (k, N), and scale each to unit variance or, if binary, to a range of 2.

    An indicator is not scaled up for being rare, so a categorical variable's total variance is
    bounded. Values are clipped one width beyond the central range, which affects isolated outliers,
    and ever less of a long tail as the rows grow. Constant columns are dropped.
    """
    columns = np.ascontiguousarray(columns)
    distinct = [np.unique(column) for column in columns]
    counts = np.array([len(values) for values in distinct])
    low, high = np.array(list(map(find_central_range, distinct)))[counts > 1].T[..., None]
    columns, counts = columns[counts > 1], counts[counts > 1, None]
    columns = (columns.clip(2 * low - high, 2 * high - low) - low) / (high - low)
    columns -= columns.mean(axis=1, keepdims=True)
    columns /= np.where(counts > 2, columns.std(axis=1, keepdims=True), 0.5)
    return _round_to_grid(columns * _find_signs(columns, outcomes)[:, None])


def _find_signs(centered: Array, outcomes: Array | None = None) -> Array:
    """Return the sign of each row's skewness or, if 0, of its covariance with `outcomes`."""
    z = centered / centered.std(axis=1, keepdims=True)
    skewness = np.vecdot(z * z, z) / z.shape[1]
    tie_breaker = 0.0 if outcomes is None else np.vecdot(z, outcomes)
    return np.where(np.where(np.abs(skewness) > 1e-9, skewness, tie_breaker) < 0, -1.0, 1.0)


def _round_to_grid(values: Array) -> Array:
    # Adding zero turns -0.0 into 0.0, so that equal numbers have equal bits.
    return np.rint(values / _GRID_STEP) * _GRID_STEP + 0.0


def _compute_canonical_keys(
    columns: Array, labels: Array, units: Index
) -> tuple[np.ndarray, Index]:
    """Return a hash of each row, and the indices of `columns` (d, N) in order of their hashes.

    Rows and columns are hashed in turn, each from its entries and the other's hashes. The last row
    hash uses the columns' order, which distinguishes rows that differ in interchangeable columns.
    """

    def hash_rows(matrix: Array, column_keys: np.ndarray) -> np.ndarray:
        bits, keys = matrix.view(np.uint64), column_keys[:, None]
        blocks = (bits[:, rows] for rows in make_row_slices(matrix.T.shape, 2**15))
        return np.concatenate([_mix_bits(block + keys).sum(axis=0) for block in blocks])

    def hash_columns(row_keys: np.ndarray) -> np.ndarray:
        blocks = (columns[block].view(np.uint64) for block in make_row_slices(columns.shape, 2**15))
        return np.concatenate([_mix_bits(block + row_keys).sum(axis=1) for block in blocks])

    label_keys = hash_rows(labels, _mix_bits(np.arange(len(labels), dtype=np.uint64)))
    column_keys = hash_columns(label_keys + hash_rows(columns, hash_columns(label_keys)))
    column_order = np.argsort(column_keys, kind="stable")
    ranks = np.argsort(column_order).astype(np.uint64)
    row_keys = label_keys + hash_rows(columns, _mix_bits(ranks))
    unit_keys = np.zeros(units.max() + 1, np.uint64)
    np.add.at(unit_keys, units, row_keys)
    return _mix_bits(row_keys) + unit_keys[units], column_order


def _mix_bits(keys: np.ndarray) -> np.ndarray:
    return pd.util.hash_array(keys.ravel()).reshape(keys.shape)
