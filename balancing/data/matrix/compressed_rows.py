"""A SciPy CSR array, with the interface of `LevelCodes`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from balancing.data.matrix.protocol import ColumnSummary
from balancing.utils.arrays import Array, Index


@dataclass(frozen=True, eq=False)
class CompressedRows:
    """A float64 `csr_array` without duplicate entries."""

    array: Any

    @property
    def shape(self) -> tuple[int, int]:
        return self.array.shape

    @property
    def entry_count(self) -> int:
        return self.array.nnz

    def take_rows(self, rows: slice | Index) -> CompressedRows:
        return CompressedRows(self.array[rows])

    def to_array(self) -> Array:
        return self.array.toarray()

    def to_csr(self) -> Any:
        return self.array

    def multiply_vector(self, coefficients: Array) -> Array:
        return self.array @ coefficients

    def sum_rows(self, weights: Array) -> Array:
        return self.array.T @ weights

    def sum_moments(self, weights: Array) -> tuple[Array, Array]:
        return self.sum_rows(weights), self.array.power(2).T @ weights

    def compute_gram(self, weights: Array) -> Any:
        return self.array.T.tocsr() @ self.array.multiply(weights[:, None]).tocsr()

    def summarize_columns(self, weights: Array) -> ColumnSummary:
        """Summarize under positive `weights`. A constant column's mean and variance are exact."""
        by_column, total = self.array.tocsc(), weights.sum()
        minimum, maximum = by_column.min(axis=0).toarray(), by_column.max(axis=0).toarray()
        sums, squares = self.sum_moments(weights)
        mean = (sums / total).clip(minimum, maximum)
        variance = np.maximum(squares / total - mean**2, 1e-16 * mean**2)
        return ColumnSummary(mean, variance * (minimum < maximum), minimum, maximum)
