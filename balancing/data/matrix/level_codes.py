"""The indicators of categorical variables, stored as one small integer for several of them.

Variables with few levels are crossed into a group, and a row stores its cell in each group. A
product then reads a table entry for each group instead of each variable. The loops over the rows
add in the same order with and without numba, so both give the same bits.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from balancing.data.matrix.protocol import ColumnSummary, split_rows_evenly
from balancing.utils.arrays import Array, Index
from balancing.utils.compilation import compile_if_large, get_implementation, mark_jitable
from balancing.utils.threads import map_parallel

# The tables of all groups should stay in the L1 cache, and be much shorter than the rows.
_MAX_GROUP_CELLS, _MIN_ROWS_PER_CELL = 1024, 16


class CodedVariable(NamedTuple):
    """A categorical variable, whose indicator in row i is the column `columns[codes[i]]`."""

    codes: np.ndarray
    columns: Index


@dataclass(frozen=True, eq=False)
class LevelCodes:
    """A matrix of shape (n, d), in which each row has a single 1 for each variable.

    Attributes:
        cells: Each row's cell in each group, of shape (n, groups), numbered across the groups.
        cell_columns: The columns that are 1 in each cell, of shape (variables of the largest group,
            cells), padded with d.
        column_variables: Each column's variable, numbered from 1, or 0 for a column of zeros.
    """

    cells: np.ndarray
    cell_columns: Index
    column_variables: Index

    @classmethod
    def from_variables(cls, variables: Sequence[CodedVariable], column_count: int) -> Self:
        row_count = len(variables[0].codes)
        compile_if_large(row_count, _gather_cells, _scatter_cells, _gather_and_scatter_cells)
        groups = _group_variables(variables, min(_MAX_GROUP_CELLS, row_count // _MIN_ROWS_PER_CELL))
        starts = [0, *itertools.accumulate(map(_count_cells, groups))]
        dtype: Any = np.uint16 if starts[-1] < 2**16 else np.uint32
        cells = np.empty((row_count, len(groups)), dtype)
        cell_columns = np.full((max(map(len, groups)), starts[-1]), column_count)
        for index, (first, *others) in enumerate(groups):
            joint_codes = first.codes.astype(dtype)
            for codes, columns in others:
                joint_codes *= len(columns)
                joint_codes += codes.astype(dtype)
            np.add(joint_codes, starts[index], out=cells[:, index])
            grid = np.meshgrid(*(x.columns for x in (first, *others)), indexing="ij")
            cell_slice = slice(starts[index], starts[index + 1])
            cell_columns[: len(grid), cell_slice] = np.reshape(grid, (len(grid), -1))
        column_variables = np.zeros(column_count, np.intp)
        for number, variable in enumerate(variables, 1):
            column_variables[variable.columns] = number
        return cls(cells, cell_columns, column_variables)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.cells), len(self.column_variables)

    @property
    def entry_count(self) -> int:
        """The number of stored values, to which the cost of a product is proportional."""
        return self.cells.size

    def take_rows(self, rows: slice | Index) -> Self:
        return replace(self, cells=np.ascontiguousarray(self.cells[rows]))

    def to_array(self) -> Array:
        row_count, column_count = self.shape
        padded = np.zeros((row_count, column_count + 1))
        for columns in self.cell_columns:
            np.put_along_axis(padded, columns[self.cells], 1.0, axis=1)
        return padded[:, :-1]

    def to_csr(self) -> Any:
        rows, cells = self._factorize()
        return rows @ cells

    def multiply_vector(self, coefficients: Array) -> Array:
        return _gather_rows(self.cells, self._expand_to_cells(coefficients))

    def sum_rows(self, weights: Array) -> Array:
        return self._sum_cells(_scatter_rows(self.cells, weights, self.cell_columns.shape[1]))

    def sum_moments(self, weights: Array) -> tuple[Array, Array]:
        """Return the weighted sums of the rows and of their squares."""
        sums = self.sum_rows(weights)
        return sums, sums

    def multiply_gram(self, weights: Array, intercept: float, coefficients: Array) -> Array:
        """Return [1 X]′·diag(weights)·(intercept + X·coefficients), in one pass."""
        # Every row has exactly one level of the first variable, which can carry the intercept.
        is_first = self.column_variables == 1
        table = self._expand_to_cells(coefficients + intercept * is_first)

        def multiply_block(rows: slice) -> Array:
            cells, sums = self.cells[rows], np.zeros(len(table))
            if (loop := get_implementation(_gather_and_scatter_cells)) is _gather_and_scatter_cells:
                return _scatter_rows(cells, weights[rows] * _gather_rows(cells, table), len(table))
            loop(cells, _make_unroll_key(cells), table, weights[rows], sums)
            return sums

        blocks = map_parallel(multiply_block, split_rows_evenly(len(weights)))
        sums = self._sum_cells(sum(blocks[1:], blocks[0]))
        return np.append(sums @ is_first, sums)

    def compute_gram(self, weights: Array) -> Any:
        """Return X′·diag(weights)·X as a SciPy sparse array."""
        rows, cells = self._factorize()
        return cells.T @ (rows.T.tocsr() @ self._factorize(weights)[0]) @ cells

    def summarize_columns(self, weights: Array) -> ColumnSummary:
        """Summarize under positive `weights`. Each variable's means sum to 1, to rounding."""
        sums, variables = self.sum_rows(weights), self.column_variables
        totals = np.bincount(variables, sums)[variables]
        mean = sums / np.where(variables > 0, totals, 1.0)
        is_constant = np.bincount(variables, sums > 0)[variables] == 1
        return ColumnSummary(mean, mean * (1 - mean), mean * is_constant, np.sign(sums))

    def _expand_to_cells(self, coefficients: Array) -> Array:
        return np.append(coefficients, 0.0).take(self.cell_columns).sum(axis=0)

    def _sum_cells(self, cell_sums: Array) -> Array:
        values = np.concatenate([cell_sums] * len(self.cell_columns))
        return np.bincount(self.cell_columns.ravel(), values, self.shape[1] + 1)[:-1]

    def _factorize(self, weights: Array | None = None) -> tuple[Any, Any]:
        """Return the sparse factors, (n, cells) and (cells, d), of diag(weights)·X."""
        rows = _make_indicators(self.cells, self.cell_columns.shape[1], weights)
        return rows, _make_indicators(self.cell_columns.T, self.shape[1] + 1)[:, :-1]


def _group_variables(
    variables: Sequence[CodedVariable], max_cell_count: int
) -> list[list[CodedVariable]]:
    """Return few groups of similar size, in which only a single variable may exceed the limit."""
    ordered = sorted(variables, key=lambda variable: -len(variable.columns))
    for group_count in range(1, len(ordered) + 1):
        groups = [[variable] for variable in ordered[:group_count]]
        for variable in ordered[group_count:]:
            (group := min(groups, key=_count_cells)).append(variable)
            if _count_cells(group) > max_cell_count:
                break
        else:
            break
    return groups


def _count_cells(group: Sequence[CodedVariable]) -> int:
    return math.prod(len(variable.columns) for variable in group)


def _make_indicators(columns: np.ndarray, column_count: int, values: Array | None = None) -> Any:
    """Return the CSR array whose row i has `values[i]`, by default 1, in `columns[i]`."""
    from scipy.sparse import csr_array

    row_count, width = columns.shape
    data = np.ones(columns.size) if values is None else np.repeat(values, width)
    dtype: Any = np.int32 if columns.size < 2**31 else np.int64
    starts = np.arange(0, columns.size + 1, width, dtype=dtype)
    return csr_array((data, columns.astype(dtype).ravel(), starts), (row_count, column_count))


def _gather_rows(cells: np.ndarray, table: Array) -> Array:
    """Return each row's sum of `table` over its cells."""
    if (loop := get_implementation(_gather_cells)) is _gather_cells:
        return sum(map(table.take, cells.T[1:]), table.take(cells[:, 0]))
    values = np.empty(len(cells))
    loop(cells, _make_unroll_key(cells), table, values)
    return values


def _scatter_rows(cells: np.ndarray, values: Array, cell_count: int) -> Array:
    """Return each cell's sum of `values` over its rows."""
    sums = np.zeros(cell_count)
    if (loop := get_implementation(_scatter_cells)) is _scatter_cells:
        return sum((np.bincount(group, values, cell_count) for group in cells.T), sums)
    loop(cells, _make_unroll_key(cells), np.ascontiguousarray(values, np.float64), sums)
    return sums


def _make_unroll_key(cells: np.ndarray) -> tuple[int, ...]:
    """Return a tuple with an entry for each group. Its length is a constant to the compiler."""
    return (0,) * cells.shape[1]


@mark_jitable
def _gather_cells(cells: np.ndarray, groups: tuple[int, ...], table: Array, values: Array) -> None:
    for row in range(len(cells)):
        value = table[cells[row, 0]]
        for group in range(1, len(groups)):
            value += table[cells[row, group]]
        values[row] = value


@mark_jitable
def _scatter_cells(cells: np.ndarray, groups: tuple[int, ...], values: Array, sums: Array) -> None:
    for row in range(len(cells)):
        value = values[row]
        for group in range(len(groups)):
            sums[cells[row, group]] += value


@mark_jitable
def _gather_and_scatter_cells(
    cells: np.ndarray, groups: tuple[int, ...], table: Array, weights: Array, sums: Array
) -> None:
    for row in range(len(cells)):
        value = table[cells[row, 0]]
        for group in range(1, len(groups)):
            value += table[cells[row, group]]
        value *= weights[row]
        for group in range(len(groups)):
            sums[cells[row, group]] += value
