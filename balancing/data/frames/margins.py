"""Targets specified by margins: means of numeric columns and proportions of categorical ones."""

import itertools
import math
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from balancing.data.frames import encoding
from balancing.data.frames.design_matrix import DesignMatrix, Feature, Term
from balancing.data.frames.tables import get_column
from balancing.errors import Argument, InputError
from balancing.utils.arrays import Array
from balancing.utils.formatting import format_items
from balancing.utils.threads import map_parallel
from balancing.utils.validation import make_input_error, validate_number

# Published proportions are rounded, so their sum may differ from 1 by this much.
_SUM_TOLERANCE = 0.011
_MIN_PARALLEL_ROWS = 20_000
_TARGET = Argument("target")


def encode_with_margins(
    source: pd.DataFrame, margins: Mapping[Any, Any], covariates: encoding.Covariates
) -> tuple[DesignMatrix, Array]:
    """Return the design matrix of `source`, and the target's mean of each of its columns."""
    if encoding.get_formula(covariates, source) is not None:
        raise make_input_error("covariates", "must be names, not a formula, for a target of means.")
    names = list(margins if covariates is None else encoding.find_variables(covariates, source))
    if unmatched := format_items(map(repr, set(names) ^ set(margins))):
        raise make_input_error("covariates", t"and the keys of {_TARGET} differ in {unmatched}.")

    def encode_column(series: pd.Series) -> DesignMatrix:
        if isinstance(margins[series.name], Mapping | pd.Series):
            return encoding.encode_factor(series.name, series)
        return encoding.encode_covariates({"source": series.to_frame()}, [series.name], "error")

    columns = [get_column(source, name, "source") for name in names]
    # NumPy and Arrow release the GIL while they compute codes. A categorical already has them.
    is_slow = len(source) >= _MIN_PARALLEL_ROWS and any(x.dtype != "category" for x in columns)
    designs = map_parallel(encode_column, columns) if is_slow else list(map(encode_column, columns))
    terms, means = [], []
    for name, design in zip(names, designs, strict=True):
        parse = (
            _parse_proportions if isinstance(margins[name], Mapping | pd.Series) else _parse_mean
        )
        term, term_means = parse(name, margins[name], design.terms[0])
        terms.append(term)
        means.append(term_means)
    encoders = [encoder for design in designs for encoder in design.encoders]
    return DesignMatrix(terms, encoders), np.concatenate(means or [np.zeros(1)])


def _parse_proportions(name: Hashable, margin: Any, factor: Any) -> tuple[Term, Array]:
    """Return `factor` with a column for each level of `margin`, and their shares of sum 1."""
    is_series = isinstance(margin, pd.Series)
    levels = margin.index.tolist() if is_series else list(margin)
    values = margin.tolist() if is_series else list(margin.values())
    if not (set(map(type, values)) <= {float, np.float64} and math.isfinite(sum(values))):
        pairs = zip(levels, values, strict=True)
        values = [validate_number(value, t"The share of {level!r}") for level, value in pairs]
    if (labels := encoding.format_indicators(name, levels)) != factor.names:
        shares = dict(zip(labels, values, strict=True))
        labels, values = list(shares), list(shares.values())
        if omitted := format_items(label for label in factor.names if label not in shares):
            raise InputError(t"The {_TARGET}'s shares omit {omitted}. Pass 0 to exclude a level.")
        indices = dict(zip(labels, itertools.count()))
        factor = replace(factor, names=labels, indices=np.array([indices[x] for x in factor.names]))
    proportions = np.array(values)
    total = proportions.sum()
    if proportions.min() < 0 or not abs(total - 1) <= _SUM_TOLERANCE:
        raise InputError(
            t"The {_TARGET}'s shares of {name!r} must be at least 0 and sum to 1, but sum to "
            t"{total:g}. If they are totals or percentages, divide them by their sum."
        )
    return factor, proportions / total


def _parse_mean(name: Hashable, margin: object, term: Any) -> tuple[Term, Array]:
    """Return the term of a numeric or boolean column, and the target's means of its columns."""
    subject = t"The {_TARGET}'s mean of {name!r}"
    mean = validate_number(margin, subject)
    if set(term.names) <= set(encoding.format_indicators(name, (False, True))):
        return _parse_proportions(name, {False: 1 - mean, True: mean}, term)
    if not isinstance(term, Feature):
        raise InputError(t"{name!r} has categories, so {_TARGET} needs a dict of their shares.")
    low, high = term.values.min(), term.values.max()
    if not low - (high - low) <= mean <= high + (high - low):
        raise InputError(
            t"{subject} is {mean:g}, but the source ranges from {low:g} to {high:g}. "
            t"If that is a total, divide it by the population size."
        )
    return term, np.array([mean])
