"""Conversion of input tables to pandas, and validated access to their columns.

`name` is the parameter that a value was passed as, and `table_name` that of its table.
"""

import difflib
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from balancing.errors import InputError, Text, make_subject
from balancing.utils.arrays import Array, Index
from balancing.utils.formatting import format_items
from balancing.utils.validation import make_input_error, to_float_array

# The key in `DataFrame.attrs` that marks a table converted from a type without an index.
_POSITIONAL_KEY = "balancing: rows are matched by position"
_MAX_INTEGER_SPAN = 2**15 - 1

type _Mask = NDArray[np.bool] | None


def to_table(data: Any, name: Text) -> pd.DataFrame:
    """Convert a pandas or polars table, or an array, whose columns are named x0, x1, …"""
    if isinstance(data, pd.Series):
        data = data.to_frame()
    if not isinstance(data, pd.DataFrame):
        data = _convert_to_pandas(data, name)
        data.attrs[_POSITIONAL_KEY] = True
    if not len(data):
        raise make_input_error(name, "has no rows.")
    # A fit outlives the call, and the caller may later sort or filter the table in place.
    return data.copy(deep=False)


def has_column_names(data: object) -> bool:
    return hasattr(data, "columns")


def get_column(table: pd.DataFrame, label: Hashable, table_name: Text) -> pd.Series:
    """Return the only column with this label, or raise an error that suggests a similar one."""
    if label not in table.columns:
        hint = f"It has {format_items(table.columns, 12)}."
        if matches := difflib.get_close_matches(str(label), map(str, table.columns), 1):
            hint = f"Did you mean {matches[0]!r}?"
        raise make_input_error(table_name, f"has no column {label!r}. {hint}")
    if isinstance(column := table[label], pd.DataFrame):
        raise make_input_error(table_name, f"has {column.shape[1]} columns named {label!r}.")
    return column


def is_label(value: object) -> bool:
    return isinstance(value, str | int | np.integer)


def read_column(
    table: pd.DataFrame, column: Any, name: Text, table_name: str = "data", mask: _Mask = None
) -> pd.Series:
    """Read a column, passed as a label or as values, in the rows of `mask`. None may be missing."""
    if is_label(column):
        series = get_column(table, column, table_name)
    elif np.ndim(column) != 1 or len(column) != len(table):
        requirement = f"a column name, or have a value for each of the {len(table)} rows"
        raise make_input_error(name, f"must be {requirement}.")
    else:
        series = _align_values(column, table, name)
    series = series if mask is None else series[mask]
    if count := int(series.isna().sum()):
        predicate = f"has {count} missing values. Fill them or drop their rows first."
        raise make_input_error(_describe_column(column, name), predicate)
    return series


def read_numeric_column(
    table: pd.DataFrame, column: Any, name: Text, table_name: str = "data", mask: _Mask = None
) -> Array:
    """Read a column as `read_column` does, and convert it to finite float64 values."""
    series = read_column(table, column, name, table_name, mask).infer_objects()
    subject = _describe_column(column, name)
    if not pd.api.types.is_numeric_dtype(series):
        expression = f"{table_name}[{column!r}]" if is_label(column) else "values"
        hint = f"For a proportion, convert it first, as in ({expression} == {series.iloc[0]!r})."
        raise make_input_error(subject, f"must hold numbers, not {series.iloc[0]!r}. {hint}")
    values = to_float_array(series.to_numpy(np.float64), subject)
    if count := int(np.isinf(values).sum()):
        raise make_input_error(subject, f"has {count} infinite values.")
    return values


def factorize_levels(series: pd.Series) -> tuple[Index, list[Any]]:
    """Return each row's code, which is -1 if it is missing, and the sorted levels that occur."""
    try:
        codes, levels = pd.factorize(series, sort=True)
    except TypeError as error:
        raise make_input_error(t"{series.name!r}", f"cannot be categorical: {error}.") from None
    return codes, levels.tolist()


def factorize_compactly(series: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """Like `factorize_levels` on the column as a categorical, with codes of a narrow type."""
    values = series.to_numpy() if isinstance(series.dtype, np.dtype) else np.empty(0)
    is_integer = values.dtype.kind in "iu"
    if is_integer and (span := int(values.max()) - int(low := values.min())) < _MAX_INTEGER_SPAN:
        # The conversion wraps around, and so does the subtraction.
        codes = values.astype(np.int16) - low.astype(np.int16)
        categories: Any = low + np.arange(span + 1).astype(values.dtype)
    else:
        array: Any = series.array if series.dtype == "category" else pd.Categorical(series)
        codes, categories = array.codes.copy(), array.categories  # a fit outlives edits of these
    is_used = _find_used_codes(codes, len(categories))
    if not is_used.all():
        codes = np.append(is_used.cumsum() - 1, -1).astype(codes.dtype).take(codes)
    return codes, categories[is_used].tolist()


def _find_used_codes(codes: np.ndarray, level_count: int) -> NDArray[np.bool]:
    """Return whether each code occurs, reading only as many rows as it takes to find them all."""
    is_used, start, size = np.zeros(level_count + 1, bool), 0, 1024 + 8 * level_count
    while start < len(codes) and not is_used[:-1].all():
        is_used[codes[start : start + size].astype(np.intp)] = True
        start, size = start + size, 2 * size
    return is_used[:-1]


def encode_levels(known_levels: list[Any], series: pd.Series) -> Index:
    """Return the index of each row's value in `known_levels`, or -1 if it is missing."""
    codes, levels = factorize_levels(series)
    indices = {level: index for index, level in enumerate(known_levels)}
    if unknown := format_items(repr(level) for level in levels if level not in indices):
        subject = "An array" if series.name is None else f"Column {series.name!r}"
        known = format_items(map(repr, known_levels))
        raise InputError(f"{subject} has {unknown}, but its levels in the fit are {known}.")
    return np.array([*(indices[level] for level in levels), -1])[codes]


def _describe_column(column: object, name: Text) -> Text:
    return t"{make_subject(name)} {column!r}" if is_label(column) else name


def _align_values(values: object, table: pd.DataFrame, name: Text) -> pd.Series:
    """Match `values` to the rows of `table`: by index if both have one, otherwise by position."""
    if not isinstance(values, pd.Series) or _POSITIONAL_KEY in table.attrs:
        return pd.Series(np.asarray(values), index=table.index)
    if values.index.equals(table.index):
        return values
    if values.index.is_unique and table.index.is_unique and table.index.isin(values.index).all():
        return values.loc[table.index]
    hint = "To match by position, pass an array."
    raise make_input_error(name, f"has another index than its table. {hint}")


def _convert_to_pandas(data: Any, name: Text) -> pd.DataFrame:
    import narwhals as nw

    frame = nw.from_native(data, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        # Convert each column separately, since to_pandas requires pyarrow.
        return pd.DataFrame({series.name: series.to_numpy() for series in frame.iter_columns()})
    array = to_float_array(data, name)
    if array.ndim not in (1, 2):
        raise make_input_error(name, "must be a table, or an array of shape (n, d).")
    return pd.DataFrame(array, copy=False).add_prefix("x")
