"""Encoding of covariates, specified by name or by a formula. No reference level is dropped."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api import types

from balancing.data.frames.design_matrix import DesignMatrix, Factor, Feature, Term
from balancing.data.frames.formula import FittedFormula, find_formula_variables
from balancing.data.frames.tables import (
    encode_levels,
    factorize_compactly,
    factorize_levels,
    get_column,
)
from balancing.errors import Argument, InputError
from balancing.utils.arrays import Index
from balancing.utils.formatting import format_items
from balancing.utils.memory import check_memory
from balancing.utils.validation import make_input_error

_CATEGORICAL_CALL = re.compile(r"C\((.+)\)")
_MISSING_LEVEL = "<missing>"

type Covariates = str | int | Iterable[Hashable] | None
type Tables = Mapping[str, pd.DataFrame]
type _Columns = dict[Hashable, pd.Series]


@dataclass(eq=False)
class _Encoder:
    """An encoding fitted to some rows, which is called to apply it to another table.

    Attributes:
        levels: Each column's levels, or None for a numeric column.
        fill_values: The imputed value for each numeric column that has missing values.
        formula: The fitted formula, if the covariates are specified by one.
    """

    levels: dict[Hashable, list[Any] | None]
    fill_values: dict[Hashable, float]
    formula: FittedFormula | None = None

    def __call__(self, table: pd.DataFrame) -> list[Term]:
        columns = {}
        for name, levels in self.levels.items():
            series = _normalize_dtype(get_column(table, name, "rows")).reset_index(drop=True)
            if levels is None:
                series = columns[name] = _to_numeric(series)
                allows_missing = name in self.fill_values
            else:
                columns[name] = _make_categorical(name, encode_levels(levels, series), levels)
                allows_missing = levels[-1] == _MISSING_LEVEL
            if (mask := _find_missing(series)) is not None and not allows_missing:
                actual = f"{mask.sum()} missing values"
                raise InputError(f"Covariate {name!r} has {actual}, but had none in the fit.")
        return self.make_features(columns)

    def impute_missing(self, columns: _Columns) -> _Columns:
        return columns | {name: columns[name].fillna(x) for name, x in self.fill_values.items()}

    def make_features(self, columns: _Columns, terms: Sequence[Term] | None = None) -> list[Term]:
        """Return the terms and missing indicators. Pass the formula's `terms` to reuse them."""
        if self.formula is None:
            imputed = self.impute_missing(columns).values()
            terms = [_encode_column(series) for series in imputed]
        elif terms is None:
            terms = self.formula.evaluate_terms(pd.DataFrame(self.impute_missing(columns)))
        masks = {name: columns[name].isna().to_numpy() for name in self.fill_values}
        return [*terms, *(Feature(f"{x} is missing", masks[x].astype(float)) for x in masks)]


def encode_covariates(tables: Tables, covariates: Covariates, missing: str) -> DesignMatrix:
    """Fit one encoding to the concatenated tables, and apply it.

    Args:
        tables: The tables, keyed by their parameter names.
        covariates: Column labels, each optionally in `C()`, or a formula.
        missing: "error", or "indicator" to impute medians and add missing indicators.
    """
    first_table = next(iter(tables.values()))
    variables = find_variables(covariates, first_table)
    columns = {name: _concatenate_column(tables, name) for name in variables}
    masks = {name: mask for name in columns if (mask := _find_missing(columns[name])) is not None}
    check_missing_counts({name: int(mask.sum()) for name, mask in masks.items()}, missing)
    formula = get_formula(covariates, first_table)
    encoder, terms = _Encoder(dict.fromkeys(variables), {}), None
    for name, series in columns.items():
        if formula is not None and series.dtype == bool and not variables[name]:
            # A formula may use a boolean in arithmetic, and 0/1 coding balances the same moment.
            series = columns[name] = series.astype(np.float64)
        if variables[name] or not _is_numeric(series):
            columns[name] = _to_categorical(series, is_requested=variables[name])
            levels = encoder.levels[name] = columns[name].cat.categories.tolist()
            if formula is not None:
                size = 16.0 * len(levels) * len(series)
                check_memory(size, f"Covariate {name!r}", "Merge its levels.")
        elif name in masks:
            encoder.fill_values[name] = 0.0 if masks[name].all() else series.median()
    if formula is not None:
        imputed = pd.DataFrame(encoder.impute_missing(columns))
        encoder.formula, terms = FittedFormula.fit_transform(formula, imputed)
    return DesignMatrix(encoder.make_features(columns, terms), [encoder])


def encode_factor(name: Hashable, series: pd.Series) -> DesignMatrix:
    """Encode the column `name` as a categorical covariate without missing values."""
    codes, levels = factorize_compactly(series)
    if codes.min() < 0:
        check_missing_counts({name: int(np.count_nonzero(codes < 0))}, "error")
    factor = Factor(name, format_indicators(name, levels), codes, np.arange(len(levels)))
    return DesignMatrix([factor], [_Encoder({name: levels}, {})])


def check_missing_counts(counts: Mapping[Hashable, int], missing: str) -> None:
    """Validate `missing`, and raise if it disallows the covariates' missing values in `counts`."""
    if missing not in ("error", "indicator"):
        raise make_input_error("missing", f'must be "error" or "indicator", not {missing!r}.')
    if counts and missing == "error":
        summary = format_items((f"{count} in {name!r}" for name, count in counts.items()), 20)
        raise InputError(
            t"Covariates have missing values: {summary}. Pass {Argument('missing', 'indicator')} "
            t"to balance their missingness too, or drop those rows first."
        )


def get_formula(covariates: Covariates, table: pd.DataFrame) -> str | None:
    """Return `covariates` if it is a formula: a string that is not a column label."""
    return covariates if isinstance(covariates, str) and covariates not in table.columns else None


def find_variables(covariates: Covariates, table: pd.DataFrame) -> dict[Hashable, bool]:
    """Map each column that `covariates` uses to whether it is marked categorical by `C()`."""
    if covariates is None:
        raise InputError(
            t"{Argument('covariates')} is required for a table, so that no outcome or id is "
            t"balanced by accident. Pass a list of column names, or a formula."
        )
    if (formula := get_formula(covariates, table)) is not None:
        return find_formula_variables(formula, table)
    variables: dict[Hashable, bool] = {}
    for name in [covariates] if isinstance(covariates, str | int) else covariates:
        if not isinstance(name, Hashable):
            raise make_input_error("covariates", f"must be column names, but one is {name!r}.")
        match = None if name in table.columns else _CATEGORICAL_CALL.fullmatch(str(name))
        label = match[1] if match else name
        variables[label] = variables.get(label, False) or match is not None
    return variables


def format_indicators(variable: Hashable, levels: Sequence[object]) -> list[str]:
    """Return the name of each level's indicator feature, such as `region[west]`."""
    prefix, is_plain = f"{variable}[", set(map(type, levels)) <= {int, str}
    return [f"{prefix}{level}]" for level in (levels if is_plain else map(format_level, levels))]


def format_level(level: object) -> object:
    """Convert an integer-valued float to an int, so that 1.0 is displayed as 1."""
    return int(level) if isinstance(level, float) and level.is_integer() else level


def _concatenate_column(tables: Tables, name: Hashable) -> pd.Series:
    """Concatenate the column `name` of all tables, in a common dtype."""
    parts = [_normalize_dtype(get_column(table, name, key)) for key, table in tables.items()]
    if len(parts) == 1:
        return parts[0].reset_index(drop=True)
    if all(isinstance(part.dtype, pd.CategoricalDtype) for part in parts):
        dtypes = {str(part.cat.categories.dtype) for part in parts}
        if dtypes in ({"str"}, {"int64"}):
            merged = types.union_categoricals(parts, sort_categories=True, ignore_order=True)
            return pd.Series(merged, name=parts[0].name)
    if any(isinstance(part.dtype, pd.CategoricalDtype) for part in parts):
        parts = [part.astype(object) for part in parts]
        column = pd.concat(parts, ignore_index=True).astype("category")
    else:
        if any(map(_is_numeric, parts)):
            parts = [part.astype(np.float64) if part.dtype == bool else part for part in parts]
        column = pd.concat(parts, ignore_index=True)
    is_text = [types.infer_dtype(part.dropna()) == "string" for part in parts if part.notna().any()]
    if len(set(is_text)) > 1:
        raise InputError(f"{name!r} holds text in only one of {' and '.join(tables)}.")
    return column


def _normalize_dtype(series: pd.Series) -> pd.Series:
    """Convert numbers to float64, and dates and durations to days. Keep any other dtype."""
    if isinstance(series.dtype, pd.CategoricalDtype):
        return series
    kind = types.infer_dtype(series, skipna=True)
    if kind in {"datetime64", "datetime", "date"}:
        series, kind = pd.to_datetime(series, utc=True) - pd.Timestamp(0, tz="UTC"), "timedelta"
    if kind in {"timedelta64", "timedelta"}:
        return pd.to_timedelta(series) / pd.Timedelta(days=1)
    if kind in {"integer", "floating", "mixed-integer-float", "decimal"}:
        values = series.to_numpy(np.float64, na_value=np.nan) if series.dtype != float else series
        return pd.Series(values, name=series.name, copy=False)
    return series


def _is_numeric(series: pd.Series) -> bool:
    """Return whether a result of `_normalize_dtype` is numeric."""
    return bool(series.dtype == np.float64)


def _to_numeric(series: pd.Series) -> pd.Series:
    try:
        return series.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"Covariate {series.name!r} was numeric in the fit: {error}.") from None


def _find_missing(series: pd.Series) -> NDArray[np.bool] | None:
    """Return the mask of missing values, or None if there are none. Raise on infinite values."""
    if _is_numeric(series):
        values = series.to_numpy()
        if np.isfinite(values @ values):
            return None
        if count := int(np.isinf(values).sum()):
            raise InputError(f"Covariate {series.name!r} has {count} infinite values.")
    mask = series.isna().to_numpy()
    return mask if mask.any() else None


def _to_categorical(series: pd.Series, is_requested: bool) -> pd.Series:
    """Convert a column to a categorical in which missing values form the last level."""
    is_declared = is_requested or isinstance(series.dtype, pd.CategoricalDtype)
    subject = f"Covariate {series.name!r}"
    codes, levels = factorize_levels(series)
    if not is_declared and types.infer_dtype(series, skipna=True).startswith("mixed"):
        examples = [level for level in levels if isinstance(level, str)] or levels
        raise InputError(f"{subject} mixes numbers with {format_items(map(repr, examples))}.")
    if not is_declared and len(levels) > 20 and 2 * len(levels) > len(series):
        raise InputError(
            f"{subject} is text with {len(levels)} distinct values in {len(series)} rows, like an "
            "id. Omit it, or convert it to numbers or dates."
        )
    levels = [*levels, _MISSING_LEVEL] if codes.min() < 0 else levels
    return _make_categorical(series.name, codes, levels)


def _make_categorical(name: Hashable, codes: Index, levels: list[Any]) -> pd.Series:
    """Build a categorical column from codes, where -1 denotes the last level."""
    categories = pd.Index(levels, dtype=object)
    return pd.Series(pd.Categorical.from_codes(codes % len(levels), categories), name=name)


def _encode_column(series: pd.Series) -> Term:
    if _is_numeric(series):
        return Feature(str(series.name), series.to_numpy())
    names = format_indicators(series.name, series.cat.categories.tolist())
    return Factor(series.name, names, series.cat.codes.to_numpy(), np.arange(len(names)))
