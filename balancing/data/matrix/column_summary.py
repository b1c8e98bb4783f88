"""Each column's weighted mean, variance and range, from one pass over the rows."""

from functools import partial

import numpy as np

from balancing.data.matrix.passes import Vector, reduce_blocks
from balancing.data.matrix.protocol import ColumnSummary, Matrix
from balancing.data.matrix.sparse import SparseMatrix
from balancing.utils.arrays import Array


def summarize_columns(matrix: Matrix, p: Vector) -> ColumnSummary:
    """Summarize a matrix of shape (n, d) under positive row probabilities `p` of shape (n,)."""
    # Subtracting the first row makes a constant column's mean exact, and its variance 0.
    origin = matrix[:1][0]
    summarize = partial(_summarize_block, origin)
    mean, mean_square, *bounds = reduce_blocks(summarize, matrix, p, merge=_merge_blocks)
    return ColumnSummary(origin + mean, np.maximum(mean_square - mean**2, 0.0), *bounds)


def _summarize_block(origin: Array, block: Array | SparseMatrix, p: Array) -> Array:
    """Return the weighted sums of block − origin and of its square, and the columns' extremes."""
    if isinstance(block, SparseMatrix):
        return _summarize_sparse_block(origin, block, p)
    shifted = block - origin
    mean = p @ shifted
    shifted *= shifted
    return np.array([mean, p @ shifted, block.min(axis=0), block.max(axis=0)])


def _summarize_sparse_block(origin: Array, block: SparseMatrix, p: Array) -> Array:
    summary, total = block.entries.summarize_columns(p), p.sum()
    values = np.array([summary.mean, summary.minimum, summary.maximum]) * block.scale + block.offset
    mean, variance = values[0] - origin, summary.variance * block.scale**2
    extremes = np.minimum(*values[1:]), np.maximum(*values[1:])
    result = np.array([total * mean, total * (variance + mean**2), *extremes])
    if len(columns := block.dense_columns):
        result[:, columns] = _summarize_block(origin[columns], block.dense, p)
    return result


def _merge_blocks(a: Array, b: Array) -> Array:
    return np.array([a[0] + b[0], a[1] + b[1], np.minimum(a[2], b[2]), np.maximum(a[3], b[3])])
