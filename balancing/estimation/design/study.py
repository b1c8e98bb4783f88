"""A study: its samples, and the subgroups of them that are reweighted."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
import pandas as pd

from balancing.data.frames.design_matrix import DesignMatrix
from balancing.data.frames.encoding import format_level
from balancing.data.frames.tables import is_label, read_numeric_column
from balancing.data.matrix import Vector
from balancing.errors import Argument, BalancingError, InputError
from balancing.estimation.design.estimands import TARGET_POPULATIONS
from balancing.estimation.design.task import AnyTask, WeightingTask
from balancing.utils.arrays import Array, Index

SOURCE_GROUP = "source"  # the label of the only group in a study without a treatment


@dataclass(frozen=True, eq=False)
class SampleRows(ABC):
    """Access to the rows of one table: all that differs between memory and Dask.

    A selection of rows is an index array in memory. Under Dask it is an object with a length.

    Attributes:
        weights: Sampling weights, of shape (n,).
        strata: level_index·group_count + group_index for each row, of shape (n,).
        counts: The number of rows in each stratum, of shape (level_count, group_count).
        masses: The total sampling weight of each stratum, of the same shape.
    """

    weights: Array
    strata: Index
    counts: Array
    masses: Array

    def select_rows(self, level: int, group: int | None) -> Any:
        """Select the rows of positive weight at a level, in one group or, for None, in all."""
        if self.counts.size == 1:
            return self.make_selection(self.weights > 0)
        width = self.counts.shape[1]
        first = level * width + (group or 0)
        end = first + (width if group is None else 1)
        is_selected = (self.strata >= first) & (self.strata < end)
        return self.make_selection(is_selected & (self.weights > 0))

    @abstractmethod
    def make_selection(self, mask: np.ndarray) -> Any: ...

    @abstractmethod
    def get_weights(self, selection: Any) -> Vector: ...

    @abstractmethod
    def get_covariates(self, selection: Any, design: DesignMatrix, is_sparse: bool) -> Any: ...

    @abstractmethod
    def to_series(self, pieces: Sequence[tuple[Any, Vector]], name: str) -> pd.Series:
        """Scatter (selection, values) pairs into a Series over all rows, with 0 elsewhere."""


@dataclass(frozen=True, eq=False)
class Subgroup:
    """The rows of one treatment group at one level of `by`, and the target's rows at that level."""

    level: Hashable
    group: Hashable
    source: Index
    target: Index
    target_share: float  # the level's share of the target's total sampling weight
    is_target: bool  # whether the group is its own target, as the treated are for the ATT
    level_factor: float  # target_share over the level's share of the group; it multiplies the ratio


@dataclass(frozen=True, eq=False)
class Study:
    """A table with treatment groups, or a source and a separate target.

    Row indices run over `table`, and then over a separate target. Under Dask, `table` and `design`
    hold a sample of the rows that contains every level.
    """

    table: pd.DataFrame
    covariate_labels: tuple[Hashable, ...]  # the columns from which `design` is built
    design: DesignMatrix
    source: SampleRows
    target: SampleRows  # `source` itself, if there is a treatment
    groups: list[Hashable]
    levels: list[Hashable]  # [None] without `by`
    clusters: Index | None
    estimand: str = "mean"
    arms: tuple[Hashable, Hashable] = None, None  # treated, control
    has_target_counts: bool = False  # True if the target's rows are a population's cells
    max_cell_count: float | None = None  # if they tabulate a sample: the count of weight 1
    has_target_rows: bool = True  # False if the target is given as means and shares
    is_in_memory: bool = True
    formula: str | None = None  # if `design` is built from one
    treatment_label: Hashable = None  # None unless the column was passed by label
    by_label: Hashable = None

    def __getstate__(self) -> dict[str, Any]:
        """Exclude all columns but the covariates from a pickle. They may hold personal data."""
        return vars(self) | {"table": self.table[list(self.covariate_labels)]}

    @property
    def has_levels(self) -> bool:
        return self.levels[0] is not None

    @property
    def row_count(self) -> int:
        return len(self.table) + (0 if self.target is self.source else len(self.target.weights))

    @cached_property
    def subgroups(self) -> list[Subgroup]:
        """Every treatment group, at every level of `by` that occurs in the target."""
        arm_index = TARGET_POPULATIONS[self.estimand].arm_index
        target_group = None if arm_index is None else self.groups.index(self.arms[arm_index])
        masses = self.target.masses
        masses = masses.sum(axis=1) if target_group is None else masses[:, target_group]
        if not masses.any():
            raise InputError("Every row of the target has a sampling weight of zero.")
        totals = self.source.masses.sum(axis=0)
        subgroups, source_shares = [], self.source.masses / np.where(totals > 0, totals, 1.0)
        for level in np.flatnonzero(masses).tolist():
            target = self.target.select_rows(level, target_group)
            level_label, share = self.levels[level], float(masses[level] / masses.sum())
            for group, label in enumerate(self.groups):
                is_target = group == target_group
                source = target if is_target else self.source.select_rows(level, group)
                if not len(source):
                    name = self.describe_stratum(level_label, label)
                    raise InputError(f"No row of positive weight is in {name}.")
                factor = 1.0 if is_target else share / float(source_shares[level, group])
                rows = source, target
                subgroups.append(Subgroup(level_label, label, *rows, share, is_target, factor))
        return subgroups

    def make_task(self, subgroup: Subgroup, allows_sparse: bool = False) -> AnyTask:
        """Build the task. If `allows_sparse`, its matrices are sparse where that is faster."""
        source, target, design = subgroup.source, subgroup.target, self.design
        p, q = self.source.get_weights(source), self.target.get_weights(target)
        masses = float(p.sum()), float(q.sum())
        is_nested = (self.estimand == "ATE" or subgroup.is_target) and self.is_in_memory
        source_in_target = np.searchsorted(target, source) if is_nested else None
        clusters = None if self.clusters is None else (self.clusters[source], self.clusters[target])
        is_sparse = allows_sparse and design.prefers_sparse_form(len(p) + len(q))
        x = (
            self.source.get_covariates(source, design, is_sparse),
            self.target.get_covariates(target, design, is_sparse),
        )
        sizes = (len(p), len(q)) if self.estimand == "mean" else masses
        samples = *x, p / masses[0], q / masses[1], design.names, sizes
        metadata = self.has_target_rows, source_in_target, clusters, subgroup.level_factor
        return WeightingTask(*samples, *metadata)

    def make_in_memory_task(self, subgroup: Subgroup, allows_sparse: bool = False) -> WeightingTask:
        assert self.is_in_memory
        return cast(WeightingTask, self.make_task(subgroup, allows_sparse))

    def check_in_memory(self, operation: str) -> None:
        if not self.is_in_memory:
            raise InputError(
                f"{operation} needs the rows in memory: call .compute() on the data. With Dask, "
                "`balance` and `reweight` return lazy weights, which give any weighted mean."
            )

    def read_outcome(self, outcome: Any, table: pd.DataFrame | None = None) -> Array:
        """Return the outcome for each row, with 0 where the sampling weight is 0.

        A label refers to a column of `table`, by default the study's.
        """
        self.check_in_memory("An estimate with its confidence interval")
        check_not_covariate(outcome, "outcome", self.covariate_labels)
        table = self.table if table is None else table
        table_name = "source" if self.estimand == "mean" else "data"
        y, mask = np.zeros(len(table)), self.source.weights > 0
        y[mask] = read_numeric_column(table, outcome, "outcome", table_name, mask)
        return y

    def describe_stratum(self, level: Hashable, group: Hashable) -> str:
        name = "the source" if self.estimand == "mean" else f"group {format_level(group)!r}"
        return f"{name} at level {format_level(level)!r}" if self.has_levels else name

    def describe_subgroup(self, subgroup: Subgroup) -> str:
        return self.describe_stratum(subgroup.level, subgroup.group)

    @contextmanager
    def label_errors(self, subgroup: Subgroup) -> Iterator[None]:
        """Name the subgroup in any exception, if there are treatment groups or levels."""
        try:
            yield
        except Exception as error:
            if self.has_levels or len(self.groups) > 1:
                context = f"In {self.describe_subgroup(subgroup)}"
                if isinstance(error, BalancingError):
                    error.add_context(context)
                else:
                    error.add_note(f"{context}.")
            raise


def get_column_label(column: Any) -> Hashable:
    """Return the label of a column that is passed by label or as a Series, or else None."""
    return column if is_label(column) else getattr(column, "name", None)


def check_not_covariate(column: Any, name: str, covariate_labels: tuple[Hashable, ...]) -> None:
    if (label := get_column_label(column)) is not None and label in covariate_labels:
        raise InputError(t"{Argument(name)} {label!r} is among the covariates; remove it there.")
