"""Kernel matrices and matrix-free products, computed in tiles on several threads."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from balancing.utils.arrays import Array, make_row_slices
from balancing.utils.elementary import (
    allow_single_precision,
    has_compiled_loops,
    use_compiled_loops,
)
from balancing.utils.progress import report_progress
from balancing.utils.threads import map_parallel

# Compiled loops make fewer passes over a tile, which therefore need not stay in the L2 cache.
_TILE_SIZE, _COMPILED_TILE_SIZE = 256, 384
_TILES_PER_BATCH = 2048
# A solve makes about ten passes of this size, which together repay the time to load numba.
_MIN_COMPILED_PAIRS = 2**24


class PairFunction(Protocol):
    """A kernel or one of its derivatives."""

    def compute_matrix(self, a: Array, b: Array) -> Array: ...


def map_tiles[R](
    kernel: PairFunction,
    a: Array,
    b: Array,
    function: Callable[[slice, slice, Array], R],
    single_precision: bool = False,
) -> Iterator[R]:
    """Yield `function(i, j, k(a[i], b[j]))` for each tile, or each lower tile if `a is b`.

    `single_precision` permits tiles in float32.
    """
    is_compiled = has_compiled_loops() or len(a) * len(b) >= _MIN_COMPILED_PAIRS
    size = _COMPILED_TILE_SIZE if is_compiled else _TILE_SIZE
    width = size if a is b else size**2 // max(min(len(a), size), size // 8)
    tiles = (
        (i, j)
        for i in make_row_slices((len(a), 1), size)
        for j in make_row_slices((i.stop if a is b else len(b), 1), width)
    )

    def process_tile(tile: tuple[slice, slice]) -> R:
        i, j = tile
        return function(i, j, kernel.compute_matrix(a[i], b[j]))

    # Batching bounds the memory taken by pending tiles and their results.
    for batch in itertools.batched(tiles, _TILES_PER_BATCH, strict=False):
        with use_compiled_loops(is_compiled), allow_single_precision(single_precision):
            results = map_parallel(process_tile, batch)
        yield from results
        if len(batch) == _TILES_PER_BATCH:
            report_progress(f"kernel row {batch[-1][0].stop:,} of {len(a):,}")


def compute_kernel_matrix(
    kernel: PairFunction, a: Array, b: Array, out: Array | None = None
) -> Array:
    """Return k(A, B), written to `out` if that is given."""
    matrix = np.empty((len(a), len(b))) if out is None else out

    def store_tile(i: slice, j: slice, tile: Array) -> None:
        matrix[i, j] = tile
        if a is b and i != j:
            matrix[j, i] = tile.T

    deque(map_tiles(kernel, a, b, store_tile), maxlen=0)
    return matrix


def compute_tiled_diagonal(kernel: PairFunction, points: Array) -> Array:
    """Return k(x, x) for each row x of `points`, from small tiles along the diagonal."""
    blocks = (points[block] for block in make_row_slices((len(points), 1), 64))
    return np.concatenate([kernel.compute_matrix(rows, rows).diagonal() for rows in blocks])


def multiply_kernel(
    kernel: PairFunction, a: Array, b: Array, weights: Array, single_precision: bool = False
) -> Array:
    """Return k(A, B)·weights, without storing the matrix."""

    def multiply_tile(i: slice, j: slice, tile: Array) -> list[tuple[slice, Array]]:
        tile = tile.astype(np.float64, copy=False)
        transposed = [(j, weights[i] @ tile)] if a is b and i != j else []
        return [(i, tile @ weights[j]), *transposed]

    product = np.zeros(len(a))
    terms = map_tiles(kernel, a, b, multiply_tile, single_precision)
    for row_slice, term in itertools.chain.from_iterable(terms):
        product[row_slice] += term
    return product


def compute_quadratic_form(kernel: PairFunction, points: Array, weights: Array) -> float:
    """Return weights′·k(points, points)·weights."""
    return float(weights @ multiply_kernel(kernel, points, points, weights))


@dataclass(frozen=True, eq=False)
class KernelExpansion:
    """The function f(x) = intercept + Σ coefficients·k(x, centers)."""

    kernel: PairFunction
    centers: Array
    coefficients: Array
    intercept: float = 0.0

    def __call__(self, rows: Array) -> Array:
        return self.intercept + multiply_kernel(self.kernel, rows, self.centers, self.coefficients)
