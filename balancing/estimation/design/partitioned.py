"""Construction of a study whose rows stay in Dask partitions.

The arguments are validated and the encoding is fitted by building an in-memory study on a sample
of the rows. Its row access is then replaced with access to the partitions.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from balancing.data.frames.design_matrix import DesignMatrix
from balancing.data.frames.encoding import find_variables
from balancing.data.frames.partitions import DaskTable, get_schema
from balancing.data.frames.tables import encode_levels, get_column, is_label
from balancing.data.matrix import PartitionedArray, Vector, reduce_partitions
from balancing.estimation.design import in_memory
from balancing.estimation.design.new_rows import check_row_wise
from balancing.estimation.design.options import StudyOptions
from balancing.estimation.design.study import SampleRows, Study, check_not_covariate
from balancing.utils.arrays import Array


@dataclass(frozen=True, eq=False)
class _Selection:
    mask: Any
    weights: Any  # of the selected rows

    def __len__(self) -> int:
        return len(self.weights)


@dataclass(frozen=True, eq=False)
class _PartitionedRows(SampleRows):
    partitions: PartitionedArray

    def make_selection(self, mask: np.ndarray) -> _Selection:
        return _Selection(mask, self.weights[mask])

    def get_weights(self, selection: _Selection) -> Vector:
        return selection.weights

    def get_covariates(self, selection: _Selection, design: DesignMatrix, is_sparse: bool) -> Any:
        arguments = design.drop_rows(), is_sparse, self.partitions, selection.mask
        return selection.weights.map_rows(
            _encode_partition, *arguments, column_count=len(design.names), is_sparse=is_sparse
        )

    def to_series(self, pieces: Sequence[tuple[_Selection, Vector]], name: str) -> pd.Series:
        arrays = [array for selection, values in pieces for array in (selection.mask, values)]
        return self.partitions.map_rows(_scatter_values, *arrays).to_dask(name)


def make_treatment_study(data: Any, options: StudyOptions) -> Study:
    """The counterpart of `in_memory.make_treatment_study` for a Dask table."""
    options, variables = _resolve_covariates(data, "data", options)
    check_not_covariate(options.treatment, "treatment", tuple(variables))
    table = _read_table(data, "data", variables, options, "treatment", "sample_weight", "by")
    options = replace(options, cluster=None, **table.roles)
    study = in_memory.make_treatment_study(table.sample_table, options)
    check_row_wise(study, "With Dask")
    rows = _make_rows(table, "data", "sample_weight", study)
    return replace(study, source=rows, target=rows, is_in_memory=False)


def make_two_sample_study(source: Any, target: Any, options: StudyOptions) -> Study:
    """The counterpart of `in_memory.make_two_sample_study` for a Dask source."""
    if has_rows := not isinstance(target, Mapping):
        options, variables = _resolve_covariates(source, "source", options)
    else:
        variables = {name: isinstance(value, Mapping | pd.Series) for name, value in target.items()}
    table = _read_table(source, "source", variables, options, "source_weights", "by")
    options = replace(options, cluster=None, source_weights=table.roles["source_weights"])
    if has_rows:
        target_table = _read_table(target, "target", variables, options, "target_weights", "by")
        options = replace(options, target_weights=target_table.roles["target_weights"])
        target = target_table.sample_table
    study = in_memory.make_two_sample_study(table.sample_table, target, options)
    check_row_wise(study, "With Dask")
    if has_rows:
        study = replace(study, target=_make_rows(target_table, "target", "target_weights", study))
    rows = _make_rows(table, "source", "source_weights", study)
    return replace(study, source=rows, is_in_memory=False)


def _resolve_covariates(
    data: Any, name: str, options: StudyOptions
) -> tuple[StudyOptions, dict[Hashable, bool]]:
    """Return `options` with the default covariates filled in, and the columns that they use."""
    schema = get_schema(data, name)
    covariates = options.get_covariates(data, schema)
    return replace(options, covariates=covariates), find_variables(covariates, schema)


def _read_table(
    data: Any, name: str, variables: dict[Hashable, bool], options: StudyOptions, *roles: str
) -> DaskTable:
    """Read the `variables`, and the columns that the options named in `roles` refer to."""
    # Clusters are not read: confidence intervals need rows in memory, and tuning folds omit them.
    if is_label(options.cluster):
        get_column(get_schema(data, name), options.cluster, name)
    columns = {role: getattr(options, role) for role in roles}
    return DaskTable.from_collection(data, name, variables, columns, options.missing)


def _make_rows(table: DaskTable, name: str, weights_role: str, study: Study) -> _PartitionedRows:
    partitions = table.partitions
    weights: Any = partitions.make_ones()
    if (label := table.roles[weights_role]) is not None:
        arguments = partitions, label, weights_role, name
        weights = partitions.map_rows(_read_partition_weights, *arguments).persist()
    roles = (table.roles["by"], study.levels), (table.roles.get("treatment"), study.groups)
    factors = [(label, levels) for label, levels in roles if label is not None]
    # Without factors only each partition's length is needed, which `weights` gives without I/O.
    strata: Any = partitions.map_rows(_encode_strata, partitions if factors else weights, factors)
    strata, shape = strata.persist(), (len(study.levels), len(study.groups))
    counts, masses = reduce_partitions(partial(in_memory.sum_by_stratum, shape), strata, weights)
    return _PartitionedRows(weights, strata, counts, masses, partitions)


def _read_partition_weights(table: pd.DataFrame, label: Hashable, *names: str) -> Array:
    if not len(table):
        return np.empty(0)
    return in_memory.read_sampling_weights(table, label, *names).copy()


def _encode_strata(table: pd.DataFrame, factors: list[tuple[Any, list[Hashable]]]) -> np.ndarray:
    strata = np.zeros(len(table), np.int32)
    for label, levels in factors:
        strata = strata * len(levels) + encode_levels(levels, table[label]).astype(np.int32)
    return strata


def _encode_partition(
    design: DesignMatrix, is_sparse: bool, table: pd.DataFrame, mask: np.ndarray
) -> Any:
    return design.encode_table(table if mask.all() else table[mask], is_sparse)


def _scatter_values(*arrays: np.ndarray) -> Array:
    """Combine alternating masks and values into one column, with 0 outside the masks."""
    column = np.zeros(len(arrays[0]))
    for mask, values in zip(arrays[::2], arrays[1::2], strict=True):
        column[mask] = values
    return column
