"""The source and target samples with their sampling probabilities, and their pooled support."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from balancing.data.column_selection import ColumnSelection
from balancing.data.functionals import Functional
from balancing.data.matrix import (
    Matrix,
    PartitionedArray,
    SparseMatrix,
    Vector,
    is_dask_collection,
    make_ones,
    read_aligned_vector,
    read_matrix,
    select_rows,
    transform_lazily,
    validate_rows,
)
from balancing.data.support import RowGroups, Support, sum_by_index
from balancing.errors import Argument, InputError
from balancing.utils.arrays import Array, Index
from balancing.utils.formatting import format_items
from balancing.utils.memory import check_memory
from balancing.utils.unique_rows import group_rows
from balancing.utils.validation import validate_vector


@dataclass(frozen=True, eq=False)
class Samples:
    """A source with positive probabilities `p`, and a target functional of total mass 1.

    The target is f ↦ Σ q·f(target) + functional(f). For an ordinary sample, `q` is positive and
    `functional` is None. Otherwise `q` can have any signs.
    """

    source: Matrix
    p: Vector
    target: Matrix
    q: Vector
    input_source: Matrix  # including the rows of weight zero
    sampling_weights: Vector  # of `input_source`, scaled to mean 1
    is_dask_input: bool
    functional: Functional | None = None
    stacked_counts: tuple[int, ...] = ()  # the input rows of each source, if there are several

    @classmethod
    def from_source(cls, source: ArrayLike | Matrix, weights: ArrayLike | None = None) -> Self:
        """Read a source, and make it its own target."""
        x, x_weights = _read_sample(source, weights, "source")
        retained = _drop_zero_weights(x, x_weights)
        return cls(*retained, *retained, x, x_weights, is_dask_collection(source))

    @classmethod
    def from_inputs(
        cls,
        source: ArrayLike | Matrix,
        target: ArrayLike | Matrix,
        source_weights: ArrayLike | None = None,
        target_weights: ArrayLike | None = None,
    ) -> Self:
        return cls.from_source(source, source_weights).read_target(target, target_weights, source)

    @classmethod
    def from_sources(cls, sources: Sequence[Self]) -> Self:
        """Stack sources, each with a probability in proportion to its input rows."""
        if len(sources) == 1:
            return sources[0]
        if any(source.is_partitioned for source in sources):
            raise InputError(t"Several {Argument('sources')} must be in memory. Call .compute().")
        if len(counts := {source.source.shape[1] for source in sources}) > 1:
            actual = f"they have {format_items(sorted(counts))}"
            raise InputError(t"{Argument('sources')} must have the same columns, but {actual}.")
        rows = np.concatenate([source.input_source[:] for source in sources])
        weights = np.concatenate([source.sampling_weights[:] for source in sources])
        retained = _drop_zero_weights(rows, weights)
        row_counts = tuple(len(source.input_source) for source in sources)
        return cls(*retained, *retained, rows, weights, False, stacked_counts=row_counts)

    def read_target(self, target: Any, weights: ArrayLike | None, source: object) -> Self:
        """Return this source with a target sample. The user's `source` can name the columns."""
        z, z_weights = _read_sample(target, weights, "target")
        if z.shape[1] != self.source.shape[1]:
            is_single_row = z.shape == (self.source.shape[1], 1)
            hint = f" A single row needs the shape (1, {z.shape[0]})." if is_single_row else ""
            raise InputError(
                t"{Argument('target')} must have the source's {self.source.shape[1]} columns, "
                t"but has {z.shape[1]}.{hint}"
            )
        check_column_order(source, target)
        z, q = _drop_zero_weights(z, z_weights)
        return replace(self, target=z, q=q)

    def take_rows(self, rows: Index) -> Samples:
        """Return these rows of `source` as a source of their own."""
        return Samples.from_source(self.source[rows], self.p[rows])

    def add_to_target(self, masses: Array) -> Self:
        """Add a signed mass on each source row to the target."""
        samples = self.load_target()
        rows, q = np.concatenate([samples.target[:], self.source[:]]), np.append(samples.q, masses)
        return samples._replace_target(rows, q)

    def expand_functional(self, class_name: str) -> Self:
        """Restate `functional` as rows of the target, for a class that only has point values."""
        if self.functional is None:
            return self
        rows, q = self.functional.expand_to_measure(class_name)
        rows, q = np.concatenate([rows, self.target[:]]), np.append(q, self.q)
        return replace(self._replace_target(rows, q), functional=None)

    def _replace_target(self, rows: Array, q: Array) -> Self:
        """Omit the rows of mass 0, but keep one if there is no other."""
        indices = np.flatnonzero(q) if q.any() else slice(1)
        return replace(self, target=rows[indices], q=q[indices])

    def transform_rows(self, transform: Callable[[Array], Array]) -> Self:
        """Apply a row-wise map to both samples. With a `functional`, it must select columns."""

        def transform_matrix(matrix: Matrix) -> Matrix:
            if not isinstance(matrix, PartitionedArray):
                return transform(matrix[:])
            return transform_lazily(transform, matrix, column_count=transform(matrix[:1]).shape[1])

        source, functional = transform_matrix(self.source), self.functional
        if functional is not None:
            assert isinstance(transform, ColumnSelection)
            functional = functional.select_columns(transform.resolve_indices(self.source.shape[1]))
        target = transform_matrix(self.target)
        return replace(self, source=source, target=target, functional=functional)

    @property
    def input_counts(self) -> tuple[int, ...]:
        """The number of input rows of each source."""
        return self.stacked_counts or (len(self.sampling_weights),)

    @property
    def source_count(self) -> int:
        return len(self.input_counts)

    @property
    def input_slices(self) -> list[slice]:
        """Each source's rows in `input_source`."""
        return _make_slices(self.input_counts)

    @cached_property
    def source_slices(self) -> list[slice]:
        """Each source's rows in `source`."""
        weights = (self.sampling_weights[rows] for rows in self.input_slices)
        return _make_slices([int(np.count_nonzero(x)) for x in weights])

    @property
    def source_shares(self) -> Array:
        """For each row of `source`, the total probability of its source."""
        return self.expand_to_rows(np.array(self.input_counts) / len(self.sampling_weights))

    def expand_to_rows(self, source_values: ArrayLike) -> Array:
        """Repeat each source's value for its rows in `source`."""
        return np.repeat(source_values, [rows.stop - rows.start for rows in self.source_slices])

    @property
    def is_partitioned(self) -> bool:
        return isinstance(self.source, PartitionedArray)

    @cached_property
    def retained_rows(self) -> Index | slice:
        """The rows of `input_source` that have a positive weight."""
        is_complete = len(self.p) == len(self.sampling_weights)
        return slice(None) if is_complete else np.flatnonzero(self.sampling_weights)

    def load_target(self) -> Self:
        if not isinstance(self.target, PartitionedArray):
            return self
        check_memory(16.0 * np.prod(self.target.shape), "The target", "Pass a sample of it.")
        return replace(self, target=self.target[:], q=self.q[:])

    def densify_rows(self) -> Self:
        """Return the samples with dense arrays in place of sparse matrices, if those fit."""
        source, target = (
            np.asarray(x) if isinstance(x, SparseMatrix) else x for x in (self.source, self.target)
        )
        return replace(self, source=source, target=target)

    def export_vector(self, values: Vector, name: str) -> Any:
        """Return a value for each input row as a read-only array, or lazily for Dask input."""
        if isinstance(values, PartitionedArray):
            return values.to_dask(name) if self.is_dask_input else values
        values.flags.writeable = False
        return values

    def read_weights(self, weights: Any, mass: float = 1.0) -> Vector:
        """Convert weights on the input rows to masses r on `source` that sum to `mass`.

        The weights can have any scale, unless `mass` is 0. Then they are n·r. For several sources,
        `weights` is a sequence with a vector for each.
        """
        if self.source_count == 1:
            return self._retain_weights(_scale_weights(self.sampling_weights, weights, mass))
        pairs = zip(self.input_slices, weights, strict=True)
        scaled = [_scale_weights(self.sampling_weights[i], x, i.stop - i.start) for i, x in pairs]
        return self._retain_weights(np.concatenate(scaled) / len(self.sampling_weights))

    def _retain_weights(self, values: Vector) -> Vector:
        if len(self.p) == len(values):
            return values
        if (is_invalid := (values != 0) & (self.sampling_weights == 0)).sum():
            raise InputError(
                t"{Argument('weights')} must be 0 where {Argument('source_weights')} is: "
                t"{_describe_rows(is_invalid)}."
            )
        is_retained: Any = self.sampling_weights > 0
        return values[is_retained]

    def stack_rows(self) -> Array:
        """Return the source's rows followed by the target's, in memory."""
        return np.concatenate([self.source[:], self.target[:]])

    @cached_property
    def support(self) -> Support:
        return self.pool_rows(self.stack_rows())

    def pool_rows(self, keys: Array) -> Support:
        """Pool the rows with equal `keys`, which has a row for each row of `stack_rows`."""
        indices, first_rows = group_rows(keys)
        n = len(self.source)
        p = sum_by_index(indices[:n], self.p[:])
        q = sum_by_index(indices[n:], self.q[:], len(first_rows))
        return Support(keys[first_rows], RowGroups(p, indices[:n], first_rows[first_rows < n]), q)


def compute_ess(weights: Vector) -> float:
    """Return the effective sample size (Σw)² / Σw², which does not depend on the weights' scale."""
    return float(weights.sum() ** 2 / (weights @ weights))


def _make_slices(counts: Sequence[int]) -> list[slice]:
    return [slice(*pair) for pair in itertools.pairwise([0, *itertools.accumulate(counts)])]


def _scale_weights(like: Vector, weights: ArrayLike, mass: float) -> Vector:
    values = read_aligned_vector(like, weights, "weights")
    if not mass:
        return values / len(values)
    total = values.sum()
    if not total * np.sign(mass) > 1e-12 * np.abs(values).sum():
        sign = "positive" if mass > 0 else "negative"
        raise InputError(t"{Argument('weights')} must have a {sign} sum, but it is {total:g}.")
    return values / (total / mass)


def _read_sample(rows: Any, weights: Any, name: str) -> tuple[Matrix, Vector]:
    """Return validated rows, and their sampling weights scaled to mean 1."""
    argument = Argument(f"{name}_weights")
    if is_dask_collection(rows):
        rows, weights = read_matrix(rows, name, weights)
    elif not isinstance(rows, PartitionedArray):
        rows = validate_rows(rows, name)
        weights = None if weights is None else validate_vector(weights, argument.name, len(rows))
    if weights is None:
        return rows, make_ones(rows)
    if (min_weight := weights.min()) < 0:
        raise InputError(t"{argument} is negative in {_describe_rows(weights < 0)}.")
    if (max_weight := weights.max()) == 0:
        raise InputError(t"{argument} is zero in every row.")
    if min_weight == max_weight:
        return rows, make_ones(weights)
    weights = weights / max_weight
    return rows, weights / (weights.sum() / len(weights))


def _drop_zero_weights(rows: Matrix, weights: Vector) -> tuple[Matrix, Vector]:
    if weights.min() > 0:
        return rows, weights / len(weights)
    is_positive: Any = weights > 0
    return select_rows(rows, is_positive), weights[is_positive] / len(weights)


def _describe_rows(mask: Vector) -> str:
    if isinstance(mask, PartitionedArray):
        return f"{mask.sum():,} rows"
    return f"rows {format_items(np.flatnonzero(mask))}"


def check_column_order(source: object, target: object) -> None:
    source_names, target_names = (list(getattr(x, "columns", ())) for x in (source, target))
    pairs = zip(source_names, target_names, strict=False)
    if any(name != target_name and name in target_names for name, target_name in pairs):
        raise InputError(
            f"source has the columns {format_items(source_names)} and target has "
            f"{format_items(target_names)}. Columns are matched by position, so put them in the "
            "same order.",
            argument="target",
        )
