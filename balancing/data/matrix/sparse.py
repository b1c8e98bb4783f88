"""The sparse form of the matrix protocol: level codes or compressed rows, and dense columns."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from balancing.data.matrix.compressed_rows import CompressedRows
from balancing.data.matrix.level_codes import LevelCodes
from balancing.data.matrix.protocol import BlockedMatrix, Matrix, split_rows_evenly
from balancing.errors import Text
from balancing.utils.arrays import Array, Index
from balancing.utils.memory import check_memory
from balancing.utils.threads import map_parallel
from balancing.utils.validation import make_input_error, to_float_array, validate_matrix

# With a value for each column as their second operand, these keep a matrix sparse.
COLUMN_UFUNCS = np.add, np.subtract, np.multiply, np.divide
# A fuller column takes about as much memory dense, where centering it loses no digits.
_MAX_NONZERO_SHARE = 0.25
_DENSE_REMEDY = "Only Linear() keeps it sparse, and only with the default solver."


@dataclass(frozen=True, eq=False, repr=False)
class SparseMatrix(NDArrayOperatorsMixin):
    """The matrix entries·diag(scale) + offset, with `dense` in the columns `dense_columns`.

    Products with a vector take time linear in the stored values, and shifting or scaling the
    columns keeps this form. Indexing and every other operation give a dense array, if it fits.

    Attributes:
        entries: Of shape (n, d), with zeros in `dense_columns`.
        dense: Of shape (n, k).
        dense_columns: Of shape (k,).
        scale: Of shape (d,).
        offset: Of shape (d,), with zeros in `dense_columns`.
    """

    entries: LevelCodes | CompressedRows
    dense: Array
    dense_columns: Index
    scale: Array
    offset: Array

    @classmethod
    def from_parts(
        cls, entries: LevelCodes | CompressedRows, dense: Array, dense_columns: Index
    ) -> Self:
        column_count = entries.shape[1]
        return cls(entries, dense, dense_columns, np.ones(column_count), np.zeros(column_count))

    @classmethod
    def stack_columns(cls, *matrices: Matrix) -> Self:
        """Join sparse and dense matrices side by side."""
        from scipy.sparse import csr_array, hstack

        parts = [
            x
            if isinstance(x, SparseMatrix)
            else cls.from_parts(CompressedRows(csr_array(x.shape)), x[:], np.arange(x.shape[1]))
            for x in matrices
        ]
        starts = np.cumsum([0, *(part.shape[1] for part in parts)])
        return cls(
            CompressedRows(hstack([part.entries.to_csr() for part in parts], "csr")),
            np.hstack([part.dense for part in parts]),
            np.concatenate([x.dense_columns + i for x, i in zip(parts, starts, strict=False)]),
            np.concatenate([part.scale for part in parts]),
            np.concatenate([part.offset for part in parts]),
        )

    @property
    def shape(self) -> tuple[int, int]:
        return self.entries.shape

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"SparseMatrix({len(self):,} rows, {self.shape[1]:,} columns)"

    def __getitem__(self, rows: Any) -> Array:
        if isinstance(rows, tuple):
            return self[rows[0]][:, rows[1]]
        return np.asarray(self.take_rows(rows))

    def __array__(self, *_: object, **__: object) -> Array:
        row_count, column_count = self.shape
        job = f"A dense matrix of {row_count:,} rows and {column_count:,} columns"
        check_memory(24.0 * row_count * column_count, job, _DENSE_REMEDY)
        array = self.entries.to_array() * self.scale
        array += self.offset
        array[:, self.dense_columns] = self.dense
        return array

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        left, right = operands[0], operands[-1]
        other = right if left is self else left
        if method == "__call__" and not options and len(getattr(other, "shape", ())) < 2:
            if ufunc is np.matmul:
                return self._multiply_vector(other) if left is self else self._sum_rows(other)
            if left is self and ufunc in COLUMN_UFUNCS:
                return self._transform_columns(ufunc, np.broadcast_to(other, self.scale.shape))
        arrays = (np.asarray(x) if isinstance(x, SparseMatrix) else x for x in operands)
        return getattr(ufunc, method)(*arrays, **options)

    @cached_property
    def blocks(self) -> list[Self]:
        """The rows of each slice of `split_rows_evenly`."""
        slices = split_rows_evenly(len(self))
        return [replace(self)] if len(slices) == 1 else [self.take_rows(rows) for rows in slices]

    def take_rows(self, rows: slice | Index) -> Self:
        return replace(self, entries=self.entries.take_rows(rows), dense=self.dense[rows])

    def multiply_gram(self, weights: Array, vector: Array) -> Array:
        """Return [1 X]′·diag(weights)·[1 X]·vector."""
        intercept, coefficients = vector[0], vector[1:]
        if len(self.dense_columns) or not isinstance(self.entries, LevelCodes):

            def multiply_block(item: tuple[SparseMatrix, slice]) -> Array:
                block, rows = item
                values = block._multiply_vector(coefficients, intercept)
                values *= weights[rows]
                return np.append(values.sum(), block._sum_rows(values))

            items = list(zip(self.blocks, split_rows_evenly(len(self)), strict=True))
            return np.sum(map_parallel(multiply_block, items), axis=0)
        intercept += self.offset @ coefficients
        sums = self.entries.multiply_gram(weights, intercept, self.scale * coefficients)
        sums[1:] = self.scale * sums[1:] + sums[0] * self.offset
        return sums

    def compute_gram(self, weights: Array) -> GramMatrix:
        """Return [1 X]′·diag(weights)·[1 X]."""
        total, sums = weights.sum(), self.scale * self.entries.sum_rows(weights)
        dense_rows = np.empty((len(self.dense_columns), self.shape[1]))
        weighted = self.dense.T * weights
        for row, values in zip(dense_rows, weighted, strict=True):
            row[:] = self.scale * self.entries.sum_rows(values) + values.sum() * self.offset
        dense_rows[:, self.dense_columns] = weighted @ self.dense
        border = sums + total * self.offset
        border[self.dense_columns] = weighted.sum(axis=1)
        sparse = self.entries.compute_gram(weights).tocsr()
        return GramMatrix(self, sparse, sums, np.append(total, border), dense_rows)

    def multiply_lazily(self, right: Array) -> Matrix:
        """Return X·right for `right` of shape (d, k), computed one block of rows at a time."""
        # SciPy would copy a column-major factor for every block.
        entries, scaled = self.entries.to_csr(), np.multiply(self.scale[:, None], right, order="C")
        dense_rows, intercepts = right[self.dense_columns], self.offset @ right

        def multiply_block(rows: Index, dense: Array) -> Array:
            product = entries[rows] @ scaled
            product += dense @ dense_rows + intercepts if dense.size else intercepts
            return product

        return BlockedMatrix(multiply_block, right.shape[1], np.arange(len(self)), self.dense)

    def _multiply_vector(self, coefficients: Array, intercept: float = 0.0) -> Array:
        values = self.entries.multiply_vector(self.scale * coefficients)
        if len(self.dense_columns):
            values += self.dense @ coefficients[self.dense_columns]
        if intercept := intercept + float(self.offset @ coefficients):
            values += intercept
        return values

    def _sum_rows(self, weights: Array) -> Array:
        sums = self.scale * self.entries.sum_rows(weights)
        if self.offset.any():
            sums += weights.sum() * self.offset
        if len(self.dense_columns):
            sums[self.dense_columns] = weights @ self.dense
        return sums

    def _transform_columns(self, ufunc: np.ufunc, operand: Array) -> Self:
        scale = self.scale if ufunc in (np.add, np.subtract) else ufunc(self.scale, operand)
        offset = ufunc(self.offset, operand)
        offset[self.dense_columns] = 0.0
        dense = ufunc(self.dense, operand[self.dense_columns])
        return replace(self, dense=dense, scale=scale, offset=offset)


@dataclass(frozen=True, eq=False)
class GramMatrix:
    """[1 X]′·W·[1 X] for a `SparseMatrix` X, stored without the fill-in from its offset.

    Attributes:
        matrix: X.
        sparse: entries′·W·entries, as a CSR array.
        sums: The weighted sum of the rows of entries·diag(scale), of shape (d,).
        border: The first row, of shape (1 + d,).
        dense_rows: The rows of X′·W·X for the dense columns, of shape (k, d).
    """

    matrix: SparseMatrix
    sparse: Any
    sums: Array
    border: Array
    dense_rows: Array

    def to_array(self, columns: Index | None = None) -> Array:
        """Return the dense submatrix of the intercept and these ascending `columns` of X."""
        matrix = self.matrix
        columns = np.arange(matrix.shape[1]) if columns is None else columns
        scale, offset, means = matrix.scale[columns], matrix.offset[columns], self.border[1:]
        gram = np.empty((1 + len(columns),) * 2)
        gram[0] = gram[:, 0] = np.append(self.border[0], means[columns])
        inner = np.multiply(self.sparse[columns][:, columns].toarray(), scale, out=gram[1:, 1:])
        inner *= scale[:, None]
        inner += np.c_[offset, self.sums[columns]] @ np.array([means[columns], offset])
        is_selected = np.isin(matrix.dense_columns, columns)
        indices = np.searchsorted(columns, matrix.dense_columns[is_selected])
        inner[indices] = self.dense_rows[is_selected][:, columns]
        inner[:, indices] = inner[indices].T
        # The offset's terms cancel in a column that is constant on the rows of positive weight.
        np.fill_diagonal(gram, np.maximum(gram.diagonal(), 0.0))
        return gram


def is_sparse_input(values: object) -> bool:
    """Return whether `values` is a `SparseMatrix`, or a SciPy sparse array or matrix."""
    is_scipy = any(base.__module__.startswith("scipy.sparse") for base in type(values).__mro__)
    return is_scipy or isinstance(values, SparseMatrix)


def validate_rows(values: Any, name: Text, columns: int | None = None) -> Matrix:
    """Like `validate_matrix`, but keep the sparse columns of sparse input."""
    if not is_sparse_input(values):
        return validate_matrix(values, name, columns)
    shape = values.shape
    if len(shape) == 1:
        return validate_matrix(values.toarray(), name, columns)
    if len(shape) > 2 or 0 in shape:
        raise make_input_error(name, f"must have shape (n, d) with n, d ≥ 1, not {shape}.")
    if columns is not None and shape[1] != columns:
        raise make_input_error(name, f"must have the source's {columns} columns, but is {shape}.")
    if isinstance(values, SparseMatrix):
        return values
    from scipy.sparse import csr_array

    array = csr_array(values, copy=True)
    array.sum_duplicates()  # in the input's dtype, as `toarray` does
    array.data = to_float_array(array.data, name)
    if count := np.count_nonzero(~np.isfinite(array.data)):
        raise make_input_error(name, f"has {count} missing or infinite values.")
    if array.nnz:
        validate_matrix(array.data, name)  # rejects values that are too large to square
    is_dense = np.bincount(array.indices, minlength=shape[1]) > _MAX_NONZERO_SHARE * shape[0]
    if is_dense.all():
        return array.toarray()
    dense_columns = np.flatnonzero(is_dense)
    dense = array[:, dense_columns].toarray()
    array.data[is_dense[array.indices]] = 0.0
    array.eliminate_zeros()
    return SparseMatrix.from_parts(CompressedRows(array), dense, dense_columns)


def select_rows(matrix: Matrix, rows: Any) -> Any:
    """Return `matrix[rows]`, in the sparse form if `matrix` has it."""
    return matrix.take_rows(rows) if isinstance(matrix, SparseMatrix) else matrix[rows]
