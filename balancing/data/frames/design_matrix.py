"""Encoded covariates, stored as named numeric columns and the level codes of factors."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from balancing.data.matrix import SparseMatrix
from balancing.data.matrix.level_codes import CodedVariable, LevelCodes
from balancing.errors import InputError
from balancing.utils.arrays import Array, Index
from balancing.utils.memory import check_memory

# With fewer entries or indicators, products with a dense matrix are as fast as with level codes.
_MIN_SPARSE_ENTRIES, _MIN_SPARSE_INDICATORS, _INDICATORS_PER_FEATURE = 2**19, 16, 4
# A Gram matrix of level codes costs the square of the factor count in each row, without BLAS. With
# more factors than this, they must also have this many levels on average.
_MAX_SMALL_FACTORS, _MIN_MEAN_LEVELS = 24, 16
_MAX_DENSE_ENTRIES = 2**23


@dataclass(frozen=True, eq=False)
class Feature:
    """A column of the design matrix, with a value for each row of the concatenated tables."""

    name: str
    values: Array

    @property
    def names(self) -> list[str]:
        return [self.name]

    def drop_rows(self) -> Self:
        return replace(self, values=np.empty(0))


@dataclass(frozen=True, eq=False)
class Factor:
    """The indicator columns `names` of a variable. Row i has a 1 in column `indices[codes[i]]`."""

    variable: Hashable
    names: list[str]
    codes: np.ndarray
    indices: Index

    def drop_rows(self) -> Self:
        return replace(self, codes=np.empty(0, np.intp))


type Term = Feature | Factor


@dataclass(frozen=True, eq=False)
class DesignMatrix:
    """The encoded covariates of one or more concatenated tables.

    Attributes:
        terms: The columns.
        encoders: Functions that together compute the same terms for the rows of another table.
            They may omit a column that is zero in every row.
    """

    terms: list[Term]
    encoders: list[Callable[[pd.DataFrame], list[Term]]]

    @cached_property
    def names(self) -> list[str]:
        names: list[str] = []
        for term in self.terms:
            names += term.names
        return names or ["constant"]

    def prefers_sparse_form(self, row_count: int) -> bool:
        """Return whether linear algebra on this many rows is faster on level codes."""
        level_counts = [len(term.names) for term in self.terms if isinstance(term, Factor)]
        count, factor_count = sum(level_counts), len(level_counts)
        if factor_count > _MAX_SMALL_FACTORS and count < _MIN_MEAN_LEVELS * factor_count:
            return False
        min_count = _MIN_SPARSE_INDICATORS + _INDICATORS_PER_FEATURE * (len(self.names) - count)
        return count >= min_count and row_count * len(self.names) >= _MIN_SPARSE_ENTRIES

    def needs_sparse_form(self, row_count: int) -> bool:
        """Return whether this many rows are also too many for a regression on dense indicators."""
        is_large = row_count * len(self.names) > _MAX_DENSE_ENTRIES
        return is_large and self.prefers_sparse_form(row_count)

    def take_rows(self, row_indices: Index, is_sparse: bool = False) -> Any:
        """Copy ascending rows into a new matrix. Without covariates it has one column of zeros."""
        ends = np.cumsum([len(term.names) for term in self.terms], dtype=np.intp)
        columns = np.split(np.arange(len(self.names)), ends[:-1])
        return self._assemble_matrix(self.terms, columns, row_indices, is_sparse)

    def drop_rows(self) -> Self:
        """Return a copy with only the names and encoders, which is all `encode_table` needs."""
        if len(set(self.names)) < len(self.names):
            raise InputError("Two covariates or levels have the same name; rename one.")
        return replace(self, terms=[term.drop_rows() for term in self.terms])

    def encode_table(self, table: pd.DataFrame, is_sparse: bool = False) -> Any:
        """Encode another table's rows. A new level or kind of missing value is an `InputError`."""
        terms = [term for encoder in self.encoders if len(table) for term in encoder(table)]
        indices = {name: index for index, name in enumerate(self.names)}
        columns = [np.array([indices[name] for name in term.names]) for term in terms]
        is_sparse = is_sparse and len(table) > 0
        return self._assemble_matrix(terms, columns, np.arange(len(table)), is_sparse)

    def _assemble_matrix(
        self, terms: Sequence[Term], term_columns: Sequence[Index], rows: Index, is_sparse: bool
    ) -> Array | SparseMatrix:
        """Return the ascending `rows` of `terms`, with each term in its `term_columns`."""
        row_count, column_count = len(rows), len(self.names)
        is_range = row_count and rows[-1] - rows[0] + 1 == row_count
        selection = slice(rows[0], rows[-1] + 1) if is_range else rows
        variables, features = [], {}
        for term, columns in zip(terms, term_columns, strict=False):
            if isinstance(term, Factor):
                variables.append(CodedVariable(term.codes[selection], columns[term.indices]))
            else:
                features[columns[0]] = term.values
        if variables and not is_sparse:
            largest = max((x for x in terms if isinstance(x, Factor)), key=lambda x: len(x.names))
            size = 16.0 * row_count * len(largest.names)
            check_memory(size, f"Covariate {largest.variable!r}", "Merge its levels.")
        dense = np.zeros((row_count, len(features) if is_sparse else column_count), order="F")
        for index, (column, values) in enumerate(features.items()):
            # With mode="clip", take writes to `out` without an intermediate buffer.
            values.take(rows, out=dense[:, index if is_sparse else column], mode="clip")
        if is_sparse:
            codes = LevelCodes.from_variables(variables, column_count)
            return SparseMatrix.from_parts(codes, dense, np.array(list(features), np.intp))
        for variable in variables:
            dense[np.arange(row_count), variable.columns.take(variable.codes)] = 1.0
        return dense
