"""The matrix protocol, and its blocked form."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from balancing.utils.arrays import Array, Index, make_row_slices
from balancing.utils.threads import map_parallel

_BLOCK_ENTRIES, _SPARSE_BLOCK_ROWS = 2**19, 2**17


class Matrix(Protocol):
    """A matrix of shape (n, d) that is read by rows.

    Its forms are a NumPy array, `BlockedMatrix`, `SparseMatrix` and `PartitionedArray`. An
    algorithm that reads it only through the functions of `passes` works on all four. An algorithm
    that needs the whole matrix or vector as a dense array takes `matrix[:]`.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice | Index, /) -> np.ndarray:
        """Load the rows at these ascending indices into memory."""


class ColumnSummary(NamedTuple):
    mean: Array
    variance: Array
    minimum: Array
    maximum: Array


class BlockedMatrix:
    """A matrix whose rows are `function` of the same rows of `operands`, computed when read."""

    def __init__(self, function: Callable[..., Array], column_count: int, *operands: Matrix):
        self._function, self._operands = function, operands
        self.shape = len(operands[0]), column_count

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | Index) -> Array:
        return self._function(*(operand[rows] for operand in self._operands))

    def __array__(self, *_: object, **__: object) -> Array:
        matrix = np.empty(self.shape)
        map_parallel(lambda block: np.copyto(matrix[block], self[block]), split_blocks(self))
        return matrix


def split_blocks(matrix: Matrix) -> list[slice]:
    """Return the row slices that a pass reads one at a time."""
    return list(make_row_slices(matrix.shape, _BLOCK_ENTRIES))


def split_rows_evenly(row_count: int) -> list[slice]:
    """Return the row slices of a sparse matrix's blocks, which are equal to share the cores."""
    block_count = max(1, -(-row_count // _SPARSE_BLOCK_ROWS))
    return list(make_row_slices((row_count, 1), -(-row_count // block_count)))
