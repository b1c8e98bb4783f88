"""Passes over the rows of any `Matrix`.

`map_rows` and `reduce_partitions` are the two primitives, and treat an array in memory as a single
partition. A function passed to them may be sent to other machines, so it must not reference an
array with an entry for each row. The blocks of a sparse matrix are sparse too.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from balancing.data.matrix.partitioned import PartitionedArray
from balancing.data.matrix.protocol import BlockedMatrix, Matrix, split_blocks, split_rows_evenly
from balancing.data.matrix.sparse import SparseMatrix
from balancing.utils.arrays import Array
from balancing.utils.memory import fits_in_memory
from balancing.utils.threads import map_parallel

type Vector = Array | PartitionedArray
type Merge[R] = Callable[[R, R], R]

_BATCH_COUNT = 32
_ALWAYS_STORED_BYTES = 2**28


def is_sparse(matrix: Matrix) -> bool:
    """Return whether the matrix, or each of its partitions, is a `SparseMatrix`."""
    if isinstance(matrix, PartitionedArray):
        return matrix.is_sparse
    return isinstance(matrix, SparseMatrix)


def map_rows(function: Callable[..., Array], *arrays: Matrix) -> Vector:
    """Return the vector `function(*arrays)`, whose entry i may depend only on the arrays' row i."""
    if isinstance(first := arrays[0], PartitionedArray):
        return first.map_rows(function, *arrays)
    return function(*arrays)


def reduce_partitions[R](
    function: Callable[..., R], *arrays: Matrix, merge: Merge[R] = operator.add
) -> R:
    """Merge the results of `function` on each nonempty partition of the arrays."""
    if isinstance(first := arrays[0], PartitionedArray):
        return first.reduce_partitions(function, *arrays, merge=merge)
    return function(*arrays)


def persist_vector(vector: Vector) -> Vector:
    """Compute a lazy vector once, for use in several passes."""
    return vector.persist() if isinstance(vector, PartitionedArray) else vector


def make_ones(like: Matrix) -> Vector:
    """Return a 1 for each row of `like`."""
    return like.make_ones() if isinstance(like, PartitionedArray) else np.ones(len(like))


def transform_lazily(function: Callable[..., Array], *arrays: Matrix, column_count: int) -> Matrix:
    """Return the matrix `function(*arrays)`, computed one block of rows at a time when read."""
    make_matrix = partial(BlockedMatrix, function, column_count)
    if isinstance(first := arrays[0], PartitionedArray):
        return first.map_rows(make_matrix, *arrays, column_count=column_count)
    return make_matrix(*arrays)


def transform_matrix(
    function: Callable[..., Array], *arrays: Matrix, column_count: int, is_expensive: bool = False
) -> Matrix:
    """Like `transform_lazily`, but store a result that fits in memory and is small or costly."""
    matrix = transform_lazily(function, *arrays, column_count=column_count)
    size = 8.0 * len(matrix) * column_count
    should_store = isinstance(matrix, BlockedMatrix) and (
        size <= _ALWAYS_STORED_BYTES or is_expensive
    )
    return np.asarray(matrix) if should_store and fits_in_memory(1.3 * size) else matrix


def reduce_blocks[R](
    function: Callable[..., R], *arrays: Matrix, merge: Merge[R] = operator.add
) -> R:
    """Merge the results of `function` on each block of rows. The first array is a matrix."""
    return reduce_partitions(partial(_reduce_local_blocks, function, merge), *arrays, merge=merge)


def map_blocks(function: Callable[[Array], Array], matrix: Matrix) -> Vector:
    """Concatenate the vectors that `function` returns for each block of rows."""
    return map_rows(partial(_map_local_blocks, function), matrix)


def map_and_reduce_blocks(
    function: Callable[[Array], Array],
    summarize: Callable[..., Array],
    matrix: Matrix,
    weights: Vector,
    base: Vector | None = None,
    *outputs: Array,
) -> tuple[Vector, Array]:
    """Return v = function(rows) + base and the sum of summarize(rows, weights, v), in one pass.

    In memory, `summarize` also receives its rows of the vectors `outputs`, to fill them.
    """
    if isinstance(matrix, PartitionedArray):
        assert base is None
        pairs = matrix.map_rows(
            partial(map_and_reduce_blocks, function, summarize), matrix, weights
        )
        return matrix.map_rows(partial(_map_local_blocks, function), matrix).persist_from(pairs)
    vector, (slices, read_block) = np.empty(len(matrix)), _list_blocks(matrix)

    def process_block(index: int) -> Array:
        block, rows = slices[index], read_block(index)
        np.add(function(rows), 0.0 if base is None else base[block], out=vector[block])
        return summarize(rows, weights[block], vector[block], *(x[block] for x in outputs))

    return vector, map_reduce(process_block, range(len(slices))) if len(matrix) else np.zeros(())


def map_reduce[T, R](
    function: Callable[[T], R], items: Sequence[T], merge: Merge[R] = operator.add
) -> R:
    """Merge the items' results in a fixed order, holding at most one result for each batch."""
    size = -(-len(items) // _BATCH_COUNT)
    batches = [items[start : start + size] for start in range(0, len(items), size)]
    return reduce(merge, map_parallel(lambda batch: reduce(merge, map(function, batch)), batches))


def _list_blocks(matrix: Matrix) -> tuple[list[slice], Callable[[int], Any]]:
    """Return the row slices of a pass, and the function that reads the block at an index."""
    if isinstance(matrix, SparseMatrix):
        return split_rows_evenly(len(matrix)), matrix.blocks.__getitem__
    slices = split_blocks(matrix)
    return slices, lambda index: matrix[slices[index]]


def _reduce_local_blocks[R](
    function: Callable[..., R], merge: Merge[R], matrix: Matrix, *arrays: Matrix
) -> R:
    slices, read_block = _list_blocks(matrix)

    def process_block(index: int) -> R:
        return function(read_block(index), *(array[slices[index]] for array in arrays))

    return map_reduce(process_block, range(len(slices)), merge)


def _map_local_blocks(function: Callable[[Array], Array], matrix: Matrix) -> Array:
    vector, (slices, read_block) = np.empty(len(matrix)), _list_blocks(matrix)
    indices = range(len(slices))
    map_parallel(lambda i: np.copyto(vector[slices[i]], function(read_block(i))), indices)
    return vector
