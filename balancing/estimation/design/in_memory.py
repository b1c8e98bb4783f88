"""Construction of a study from tables in memory."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from balancing.data.frames import tables as frames
from balancing.data.frames.design_matrix import DesignMatrix
from balancing.data.frames.encoding import encode_covariates, find_variables, get_formula
from balancing.data.frames.margins import encode_with_margins
from balancing.data.matrix import Vector
from balancing.errors import Argument, InputError
from balancing.estimation.design.cell_counts import is_cell_table, is_sample_count
from balancing.estimation.design.estimands import check_discrete_treatment, select_arms
from balancing.estimation.design.options import StudyOptions
from balancing.estimation.design.study import SOURCE_GROUP, SampleRows, Study, check_not_covariate
from balancing.utils.arrays import Array, Index
from balancing.utils.formatting import format_items

type _Tables = dict[str, pd.DataFrame]  # by argument name


@dataclass(frozen=True, eq=False)
class _InMemoryRows(SampleRows):
    index: pd.Index | None
    offset: int  # the study's row index of the table's first row
    means: Array | None = None  # the only row of a target that is given as means and shares

    def make_selection(self, mask: np.ndarray) -> Index:
        indices = np.flatnonzero(mask)
        return np.add(indices, self.offset, out=indices) if self.offset else indices

    def get_weights(self, selection: Index) -> Vector:
        if len(selection) == len(self.weights):
            return self.weights
        return self.weights[selection - self.offset if self.offset else selection]

    def get_covariates(self, selection: Index, design: DesignMatrix, is_sparse: bool) -> Any:
        return design.take_rows(selection, is_sparse) if self.means is None else self.means[None]

    def to_series(self, pieces: Sequence[tuple[Index, Vector]], name: str) -> pd.Series:
        if len(pieces[0][0]) == len(self.weights):
            return pd.Series(pieces[0][1][:], self.index, name=name, copy=False)
        column = np.zeros(len(self.weights))
        for selection, values in pieces:
            column[selection] = values  # only the source is exported, and its offset is 0
        return pd.Series(column, self.index, name=name, copy=False)


def make_treatment_study(data: Any, options: StudyOptions) -> Study:
    """Build the study in which each treatment group is reweighted to the estimand's target."""
    table, estimand = frames.to_table(data, "data"), str(options.estimand).upper()
    covariates, tables = options.get_covariates(data, table), {"data": table}
    if estimand not in ("ATE", "ATT", "ATC"):
        raise InputError(t"{Argument('estimand')} must be ATE, ATT or ATC, not {estimand!r}.")
    labels = tuple(find_variables(covariates, table))
    check_not_covariate(options.treatment, "treatment", labels)
    treatment = frames.read_column(table, options.treatment, "treatment")
    group_codes, groups = frames.factorize_levels(treatment)
    check_discrete_treatment(treatment, groups, np.bincount(group_codes))
    arms = select_arms(groups, estimand, options.treated, options.control)
    design = encode_covariates(tables, covariates, options.missing)
    weights = _read_scaled_weights(table, options.sample_weight, "sample_weight", "data")
    clusters = _encode_clusters(tables, options.cluster, len(table))
    level_codes, levels = _encode_by(tables, options.by, len(table))
    strata = level_codes * len(groups) + group_codes
    rows = _make_rows(weights, strata, (len(levels), len(groups)), table.index)
    inputs = _describe_inputs(table, covariates, options)
    arguments = table, labels, design, rows, rows, groups, levels, clusters, estimand, arms
    return Study(*arguments, **inputs)


def make_two_sample_study(source: Any, target: Any, options: StudyOptions) -> Study:
    """Build the study in which `source` is reweighted to a table, or to means and shares."""
    table = frames.to_table(source, "source")
    tables, n, means = {"source": table}, len(table), None
    p = _read_scaled_weights(table, options.source_weights, "source_weights", "source")
    if has_rows := not isinstance(target, Mapping):
        target_table = tables["target"] = frames.to_table(target, "target")
        if not frames.has_column_names(source) and target_table.shape[1] != table.shape[1]:
            raise InputError(
                t"{Argument('source')} has {table.shape[1]} columns and "
                t"{Argument('target')} {target_table.shape[1]}."
            )
        covariates = options.get_covariates(source, table)
        design = encode_covariates(tables, covariates, options.missing)
        q = _read_scaled_weights(target_table, options.target_weights, "target_weights", "target")
    elif options.target_weights is not None or options.by is not None or options.missing != "error":
        raise InputError(
            t"A target of means and shares takes no {Argument('target_weights')}, "
            t"{Argument('by')} or {Argument('missing')}."
        )
    else:
        covariates = options.covariates
        (design, means), q = encode_with_margins(table, target, covariates), np.ones(1)
    labels = tuple(target if covariates is None else find_variables(covariates, table))
    clusters = _encode_clusters(tables, options.cluster, n + len(q))
    strata, levels = _encode_by(tables, options.by, n + len(q))
    shape = len(levels), 1
    target_rows = replace(_make_rows(q, strata[n:], shape, None, n), means=means)
    rows = _make_rows(p, strata[:n], shape, table.index), target_rows
    groups: list[Hashable] = [SOURCE_GROUP]
    inputs = _describe_inputs(table, covariates, options)
    inputs["has_target_rows"] = has_rows
    if options.target_weights is not None and is_cell_table(table, target_table, labels, options):
        counts = read_sampling_weights(
            target_table, options.target_weights, "target_weights", "target"
        )
        if is_sample_count(counts, n):
            inputs["max_cell_count"] = float(counts.max())
        else:
            inputs["has_target_counts"] = True
    return Study(table, labels, design, rows[0], rows[1], groups, levels, clusters, **inputs)


def sum_by_stratum(shape: tuple[int, int], strata: Index, weights: Array) -> Array:
    """Return each stratum's row count and total weight, in an array of shape (2, *shape)."""
    if shape == (1, 1):
        return np.reshape([len(weights), weights.sum()], (2, 1, 1))
    totals = [np.bincount(strata, values, shape[0] * shape[1]) for values in (None, weights)]
    return np.reshape(totals, (2, *shape))


def read_sampling_weights(table: pd.DataFrame, column: Any, name: str, table_name: str) -> Array:
    weights = frames.read_numeric_column(table, column, name, table_name)
    if weights.min() < 0:
        rows = format_items(table.index[weights < 0])
        raise InputError(t"{Argument(name)} is negative in rows {rows}.")
    return weights


def _describe_inputs(table: pd.DataFrame, covariates: Any, options: StudyOptions) -> dict[str, Any]:
    """Return the fields of `Study` that are needed to read new rows."""
    columns = {"treatment_label": options.treatment, "by_label": options.by}
    labels = {name: column for name, column in columns.items() if frames.is_label(column)}
    return labels | {"formula": get_formula(covariates, table)}


def _make_rows(
    weights: Array, strata: Index, shape: tuple[int, int], index: pd.Index | None, offset: int = 0
) -> _InMemoryRows:
    counts, masses = sum_by_stratum(shape, strata, weights)
    return _InMemoryRows(weights, strata, counts, masses, index, offset)


def _read_scaled_weights(table: pd.DataFrame, column: Any, name: str, table_name: str) -> Array:
    """Return sampling weights divided by their maximum, or ones if `column` is None."""
    if column is None:
        return np.ones(len(table))
    weights = read_sampling_weights(table, column, name, table_name)
    return weights / (weights.max() or 1.0)


def _factorize_column(tables: _Tables, column: Any, name: str) -> tuple[Index, list[Hashable]]:
    """Return the codes and the levels of a column, over the concatenated tables."""
    if len(tables) > 1 and not frames.is_label(column):
        raise InputError(t"{Argument(name)} must name a column that both tables have.")
    parts = [frames.read_column(table, column, name, key) for key, table in tables.items()]
    return frames.factorize_levels(pd.concat(parts))


def _encode_by(tables: _Tables, by: Any, row_count: int) -> tuple[Index, list[Hashable]]:
    if by is None:
        return np.zeros(row_count, np.intp), [None]
    return _factorize_column(tables, by, "by")


def _encode_clusters(tables: _Tables, cluster: Any, row_count: int) -> Index | None:
    """Return cluster codes. If a separate target lacks the column, each of its rows is one."""
    if cluster is None:
        return None
    if not (frames.is_label(cluster) and cluster in tables.get("target", ())):
        tables = {name: table for name, table in tables.items() if name != "target"}
    codes, labels = _factorize_column(tables, cluster, "cluster")
    return np.append(codes, len(labels) + np.arange(row_count - len(codes)))
