"""The Dask form of the matrix protocol.

A Dask array of weights would reference values persisted on the cluster, and could not be aligned
with a data frame of unknown divisions. A `PartitionedArray` also records each row as a function of
the user's row, so the certified weights can be returned as a plain `map_partitions`.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import batched
from typing import Any, NoReturn, Self, overload

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from balancing.data.matrix.dask_collections import (
    DaskCollection,
    Partition,
    compute_checksum,
    map_collection,
    split_partitions,
    verify_checksum,
)
from balancing.data.matrix.expression import ExpressionNode
from balancing.data.matrix.sparse import COLUMN_UFUNCS
from balancing.errors import InputError
from balancing.utils.arrays import Array, Index

_MERGE_FAN_IN = 8


@dataclass(frozen=True, eq=False, repr=False)
class PartitionedArray(NDArrayOperatorsMixin):
    """A vector or matrix whose rows stay in the partitions of a Dask collection.

    Arithmetic is lazy. Each reduction, and each selection by index, is one pass.

    Attributes:
        collection: The user's Dask array or data frame.
        root: The input of `definition`, which stands for a partition of `collection`.
        definition: The array as a function of `root` alone.
        plan: The same values as a function of `inputs`, which is what a pass evaluates.
        inputs: For each input of `plan`, a constant or a `dask.delayed` for each partition.
        sizes: The row count of each partition.
        column_count: The column count, or None for a vector.
        is_sparse: Whether the partitions are `SparseMatrix` objects.
    """

    collection: DaskCollection
    root: ExpressionNode
    definition: ExpressionNode
    plan: ExpressionNode
    inputs: dict[ExpressionNode, Sequence[object]]
    sizes: tuple[int, ...]
    column_count: int | None = None
    is_sparse: bool = False

    @classmethod
    def scan_collection[R](
        cls, collection: DaskCollection, name: str, summarize: Callable[[Partition], R]
    ) -> tuple[Self, list[R]]:
        """Read the argument `name` once; return it, and a summary of each nonempty partition."""
        partitions = split_partitions(collection)
        scan = _delay_function(partial(_scan_partition, name, summarize))
        scans = _compute_tasks([scan(*indexed) for indexed in enumerate(partitions)])
        sizes, checksums, summaries = zip(*scans, strict=True)
        if not any(sizes):
            raise InputError(f"{name} has no rows.", argument=name)
        root, checksum = ExpressionNode(), ExpressionNode()
        plan = ExpressionNode(partial(verify_checksum, name), (root, checksum))
        array = cls(collection, root, root, plan, {root: partitions, checksum: checksums}, sizes)
        return array, [summary for size, summary in zip(sizes, summaries, strict=True) if size]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self),) if self.column_count is None else (len(self), self.column_count)

    def __len__(self) -> int:
        return sum(self.sizes)

    def map_rows(
        self,
        function: Callable[..., Any],
        *operands: object,
        column_count: int | None = None,
        is_sparse: bool = False,
    ) -> Self:
        """Lazily apply `function` to constant or partitioned operands. It keeps the row count."""
        definitions, plans = list(operands), list(operands)
        inputs: dict[ExpressionNode, Sequence[object]] = {}
        for index, operand in enumerate(operands):
            if isinstance(operand, PartitionedArray):
                definitions[index], plans[index] = operand.definition, operand.plan
                inputs |= operand.inputs
        definition, plan = (ExpressionNode(function, tuple(x)) for x in (definitions, plans))
        form: dict[str, Any] = {"column_count": column_count, "is_sparse": is_sparse}
        return replace(self, definition=definition, plan=plan, inputs=inputs, **form)

    def reduce_partitions[R](
        self, function: Callable[..., R], *arrays: object, merge: Callable[[R, R], R]
    ) -> R:
        """Merge the results of `function` on each nonempty partition of the arrays."""
        results = self.map_rows(partial(_call_if_nonempty, function), *arrays)
        return _merge_tasks(results._build_tasks(), merge)

    def make_ones(self) -> Self:
        """Return a 1 for each row, without reading the collection."""
        return self.map_rows(_make_ones, self)._replace_plan(self.sizes, np.ones)

    def attach_vector(self, partitions: Sequence[object]) -> Self:
        """Return a vector with these partitions. It can be reduced, but not exported."""
        return replace(self, definition=ExpressionNode(), column_count=None)._replace_plan(
            partitions
        )

    def persist(self) -> Self:
        """Keep the values in the workers' memory."""
        return self._replace_plan(self._persist_tasks())

    def persist_from(self, pairs: PartitionedArray) -> tuple[Self, Array]:
        """Persist `pairs`, which holds these values and a summand; return them and the sum."""
        persisted = pairs._persist_tasks()
        total = _merge_tasks([pair[1] for pair in persisted], operator.add)
        return self._replace_plan(persisted, operator.itemgetter(0)), total

    def to_dask(self, name: str) -> DaskCollection:
        """Export a vector as a Dask array or Series that depends only on the user's collection."""
        function = partial(self.definition.evaluate_inputs, (self.root,))
        return map_collection(function, self.collection, name)

    @overload
    def __getitem__(self, rows: slice | Index) -> Array: ...

    @overload
    def __getitem__(self, rows: PartitionedArray) -> Self: ...

    def __getitem__(self, rows: slice | Index | PartitionedArray) -> Array | Self:
        """Select lazily by a partitioned mask, or load the rows at ascending indices."""
        if isinstance(rows, PartitionedArray):
            sizes = _compute_tasks(rows.map_rows(np.count_nonzero, rows)._build_tasks())
            selected = self.map_rows(operator.getitem, self, rows, column_count=self.column_count)
            return replace(selected, sizes=tuple(sizes))
        indices = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        return np.concatenate(self.gather_rows(indices))

    def gather_rows(self, indices: Index) -> list[Partition]:
        """Load the rows at these ascending indices, from each partition that has any."""
        starts = np.cumsum([0, *self.sizes[:-1]])
        splits = np.split(indices, np.searchsorted(indices, starts[1:]))
        local = [split - start for split, start in zip(splits, starts, strict=True)]
        tasks = self.map_rows(_take_rows, self, self.attach_vector(local))._build_tasks()
        return _compute_tasks([task for task, rows in zip(tasks, local, strict=True) if len(rows)])

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            return NotImplemented
        if ufunc is not np.matmul:
            is_sparse = self.is_sparse and operands[0] is self and ufunc in COLUMN_UFUNCS
            width = self.column_count
            return self.map_rows(ufunc, *operands, column_count=width, is_sparse=is_sparse)
        if isinstance(operands[1], PartitionedArray):
            return self.reduce_partitions(ufunc, *operands, merge=np.add)
        return self.map_rows(ufunc, *operands)

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("A PartitionedArray is not loaded implicitly; index it with [:].")

    def clip(self, lower: float, upper: float) -> Self:
        return self.map_rows(np.clip, self, lower, upper, column_count=self.column_count)

    def sum(self) -> float:
        return self.reduce_partitions(np.sum, self, merge=np.add)

    def min(self) -> float:
        return self.reduce_partitions(np.min, self, merge=np.minimum)

    def max(self) -> float:
        return self.reduce_partitions(np.max, self, merge=np.maximum)

    def _replace_plan(
        self, partitions: Sequence[object], convert: Callable[[Any], object] | None = None
    ) -> Self:
        node = ExpressionNode()
        plan = ExpressionNode(convert, (node,)) if convert else node
        return replace(self, plan=plan, inputs={node: partitions})

    def _build_tasks(self) -> list[Any]:
        evaluate = _delay_function(
            partial(_evaluate_plan, self.plan, tuple(self.inputs), np.geterr())
        )
        return [evaluate(*values) for values in zip(*self.inputs.values(), strict=True)]

    def _persist_tasks(self) -> Sequence[Any]:
        import dask

        return dask.persist(*self._build_tasks(), optimize_graph=False)


def _delay_function(function: Callable[..., Any]) -> Callable[..., Any]:
    import dask

    return dask.delayed(function, pure=False, traverse=False)


def _compute_tasks(tasks: list[Any]) -> list[Any]:
    return _delay_function(list)(tasks).compute()


def _merge_tasks[R](tasks: list[Any], merge: Callable[[R, R], R]) -> R:
    """Compute a tree reduction, whose order of merges is independent of the scheduler."""
    merge_batch = _delay_function(partial(_merge_results, merge))
    while len(tasks) > 1:
        tasks = [merge_batch(*batch) for batch in batched(tasks, _MERGE_FAN_IN, strict=False)]
    return tasks[0].compute()


def _merge_results[R](merge: Callable[[R, R], R], *results: R | None) -> R | None:
    present = [result for result in results if result is not None]
    return reduce(merge, present) if present else None


def _scan_partition[R](
    name: str, summarize: Callable[[Partition], R], index: int, partition: Partition
) -> tuple[int, int, R | None]:
    try:
        summary = summarize(partition) if len(partition) else None
    except InputError as error:
        error.add_context(f"In partition {index} of {name}")
        raise
    return len(partition), compute_checksum(partition), summary


def _evaluate_plan(
    plan: ExpressionNode, inputs: tuple[ExpressionNode, ...], error_state: Any, *values: object
) -> object:
    """Evaluate under the caller's floating-point error state."""
    with np.errstate(**error_state):
        return plan.evaluate_inputs(inputs, *values)


def _make_ones(rows: Partition) -> Array:
    return np.ones(len(rows))


def _take_rows(rows: Partition, indices: Index) -> Partition:
    return rows.iloc[indices] if hasattr(rows, "iloc") else rows[indices]


def _call_if_nonempty[R](function: Callable[..., R], *arrays: Partition) -> R | None:
    return function(*arrays) if len(arrays[0]) else None
