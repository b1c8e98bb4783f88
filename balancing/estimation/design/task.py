"""The input of a weighting method: one encoded source and its target."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, cast

import numpy as np

from balancing.data.matrix import (
    ColumnSummary,
    PartitionedArray,
    SparseMatrix,
    Vector,
    summarize_columns,
)
from balancing.utils.arrays import Array, Index, sample_row_indices


@dataclass(frozen=True, eq=False)
class ColumnScaler:
    """The map from rows in original units to (rows − center) / scale."""

    center: Array
    scale: Array

    def __call__[M: Vector](self, rows: M) -> M:
        return cast(M, (rows - self.center) / self.scale)


@dataclass(frozen=True, eq=False)
class ScaledFunction:
    """A `function` of scaled rows, as a function of rows in original units."""

    function: Callable[[Array], Any]
    scaler: Callable[[Array], Array]

    def __call__(self, rows: Array) -> Array:
        return self.function(self.scaler(rows))


@dataclass(frozen=True, eq=False)
class WeightingTask[M: Vector = Array]:
    """Covariate matrices of shapes (n, d) and (m, d), with row probabilities `p` and `q`.

    They are in memory by default. Code that also supports Dask takes an `AnyTask`. The matrices
    are sparse only for a caller that asks for it.
    """

    source: M
    target: M
    p: M
    q: M
    names: list[str]  # of the columns
    masses: tuple[float, float]  # each sample's total weight in the propensity model
    has_target_rows: bool = True  # False if `target` is one row of means
    source_in_target: Index | None = None  # the source's row indices in a target that contains it
    clusters: tuple[Index, Index] | None = None
    level_factor: float = 1.0  # as in `Subgroup`

    @property
    def is_partitioned(self) -> bool:
        return isinstance(self.source, PartitionedArray)

    @property
    def source_clusters(self) -> Index | None:
        return None if self.clusters is None else self.clusters[0]

    @cached_property
    def source_summary(self) -> ColumnSummary:
        return summarize_columns(self.source, self.p)

    @cached_property
    def target_summary(self) -> ColumnSummary:
        return summarize_columns(self.target, self.q)

    @cached_property
    def smd_scale(self) -> Array:
        """The unit of imbalance: the target's standard deviation, or the source's if that is 0."""
        source, target = self.source_summary.variance, self.target_summary.variance
        return np.sqrt(np.where(target > 0, target, np.where(source > 0, source, 1.0)))

    @cached_property
    def range_excess(self) -> Array:
        """The distance from each target mean to the source's range, in units of `smd_scale`."""
        source, means = self.source_summary, self.target_summary.mean
        excess = np.abs(means - means.clip(source.minimum, source.maximum))
        return np.where(excess > 1e-9 * self.smd_scale, excess / self.smd_scale, 0.0)

    def make_scaler(self, scale: Array | None = None) -> ColumnScaler:
        """Center on the target's mean and divide by `scale`, by default the pooled SD."""
        if scale is None:
            scale = np.sqrt((self.source_summary.variance + self.target_summary.variance) / 2)
            scale = np.where(scale > 0, scale, 1.0)
        return ColumnScaler(self.target_summary.mean, scale)

    def standardize(self, scale: Array | None = None) -> Self:
        """Apply `make_scaler(scale)` to both samples."""
        scaler = self.make_scaler(scale)
        return replace(self, source=scaler(self.source), target=scaler(self.target))

    def select_model_columns(self: WeightingTask) -> WeightingTask:
        """Select an outcome model's columns, in an order that does not depend on level labels.

        Constant columns are dropped, unless all are constant. A sparse matrix is left as it is.
        """
        if isinstance(cast(object, self.source), SparseMatrix):
            return self
        source, target = self.source_summary, self.target_summary
        minimum = np.minimum(source.minimum, target.minimum)
        variables: dict[str, list[int]] = {}
        for j in np.flatnonzero(minimum < np.maximum(source.maximum, target.maximum)).tolist():
            variables.setdefault(re.sub(r"\[.*\]", "[]", self.names[j]), []).append(j)
        kept = [j for columns in variables.values() for j in self._sort_levels(columns)] or [0]
        if kept == list(range(len(self.names))):
            return self
        names = [self.names[j] for j in kept]
        return replace(self, source=self.source[:, kept], target=self.target[:, kept], names=names)

    def select_common_levels(self: WeightingTask, count: int) -> tuple[WeightingTask, Index]:
        """Return a dense task with the `count` indicators that vary most, and its column indices.

        It also has every column that is not an indicator. The matrices must be sparse.
        """
        matrices = cast(SparseMatrix, self.source), cast(SparseMatrix, self.target)
        variances = self.source_summary.variance + self.target_summary.variance
        variances[matrices[0].dense_columns] = np.inf
        order = np.argsort(-variances.round(12), kind="stable")
        kept = np.sort(order[: count + len(matrices[0].dense_columns)])
        selection = 1.0 * (np.arange(len(self.names))[:, None] == kept)
        source, target = (np.asarray(matrix.multiply_lazily(selection)) for matrix in matrices)
        return replace(
            self, source=source, target=target, names=[self.names[j] for j in kept]
        ), kept

    def _sort_levels(self: WeightingTask, columns: list[int]) -> list[int]:
        """Sort one variable's indicator columns by their share of the target.

        Of two complementary levels only the first is kept, so a boolean is encoded as 0 or 1.
        """
        if len(columns) == 1:
            return columns
        samples, shares = (self.target, self.source), self.target_summary.mean

        def get_sort_key(j: int) -> tuple[float, ...]:
            first_rows = (float(np.argmax(matrix[:, j] != 0)) for matrix in samples)
            return not self.names[j].endswith("[True]"), round(shares[j], 12), *first_rows

        columns = sorted(columns, key=get_sort_key)
        is_pair = len(columns) == 2 and all((x[:, columns].sum(axis=1) == 1).all() for x in samples)
        return columns[:1] if is_pair else columns

    def pool_samples(self: WeightingTask) -> tuple[Array, Index, Index]:
        """Return the union of both samples, and the source's and the target's indices in it."""
        n, m = len(self.p), len(self.q)
        if self.source_in_target is not None:
            return self.target, self.source_in_target, np.arange(m)
        return np.concatenate([self.source, self.target]), np.arange(n), np.arange(n, n + m)

    def subsample_rows(self, max_count: int) -> WeightingTask:
        """Load at most `max_count` rows of each sample into memory."""
        i, j = (sample_row_indices(len(weights), max_count) for weights in (self.p, self.q))
        p, q = self.p[i], self.q[j]
        samples = self.source[i], self.target[j], p / p.sum(), q / q.sum()
        clusters = self.clusters and (self.clusters[0][i], self.clusters[1][j])
        metadata = self.names, self.masses, self.has_target_rows
        return WeightingTask(*samples, *metadata, clusters=clusters, level_factor=self.level_factor)


type AnyTask = WeightingTask[Vector]
