"""A single-precision copy of a growing principal submatrix of a Gram matrix."""

from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from balancing.kernels.algebra import Kernel
from balancing.kernels.single_precision import Single, convert_matrix, convert_vector
from balancing.kernels.tiles import map_tiles, multiply_kernel
from balancing.utils.arrays import Array, Index
from balancing.utils.memory import count_cacheable_items
from balancing.utils.threads import map_parallel

type _Tile = tuple[slice, slice, Single]

_TILES_PER_TASK = 32
# Unused members only slow the products, unless they also take the memory of rows that are needed.
_MAX_UNUSED_FRACTION, _MAX_UNUSED_FRACTION_IF_FULL = 0.3, 0.04


class SubmatrixCache:
    """The lower tiles of K[members, members], in the order in which the points became members.

    The systems of successive Newton steps share most of their rows, so each entry is computed once.
    """

    def __init__(self, kernel: Kernel, points: Array) -> None:
        self._kernel, self._points = kernel, points
        self._positions: NDArray[np.intp] = np.full(len(points), -1)
        self._members = np.empty(0, np.intp)
        self._tiles: list[_Tile] = []

    @cached_property
    def _capacity(self) -> int:
        return count_cacheable_items(len(self._points), lambda count: 2.0 * count * count)

    def multiply_vector(self, indices: Index, x: Array) -> Array:
        """Return K[indices, indices]·x. The rows that do not fit in memory are computed again."""
        self._include_points(indices)
        is_member = self._positions[indices] >= 0
        product = np.empty(len(x))
        product[is_member] = self._multiply_members(indices[is_member], x[is_member])
        others = self._points[indices[~is_member]]
        product[~is_member] = multiply_kernel(self._kernel, others, others, x[~is_member], True)
        if len(others) and is_member.any():
            own, other = np.flatnonzero(is_member), np.flatnonzero(~is_member)

            def multiply_tile(i: slice, j: slice, tile: Array) -> list[tuple[Index, Array]]:
                tile = tile.astype(np.float64, copy=False)
                return [(other[i], tile @ x[own[j]]), (own[j], x[other[i]] @ tile)]

            members = self._points[indices[own]]
            for terms in map_tiles(self._kernel, others, members, multiply_tile, True):
                for rows, term in terms:
                    product[rows] += term
        return product

    def is_suited_to(self, indices: Index) -> bool:
        """Return False for a small set, such as the rows that one step fixes, which would evict."""
        return 2 * len(indices) > max(len(self._members), len(self._points) // 4)

    def _multiply_members(self, indices: Index, x: Array) -> Array:
        if not len(indices):
            return x
        positions, tiles = self._positions[indices], self._tiles
        padded = np.zeros(len(self._members), np.float32)
        padded[positions], scale = convert_vector(x)

        def multiply_tiles(start: int) -> Array:
            product = np.zeros(len(padded))
            for i, j, tile in tiles[start : start + _TILES_PER_TASK]:
                product[i] += tile @ padded[j]
                if i != j:
                    product[j] += padded[i] @ tile
            return product

        products = map_parallel(multiply_tiles, range(0, len(tiles), _TILES_PER_TASK))
        return scale * np.sum(products, axis=0)[positions]

    def _include_points(self, indices: Index) -> None:
        """Make members of as many `indices` as fit. If many members are unused, start again."""
        unused_count = len(self._members) - np.count_nonzero(self._positions[indices] >= 0)
        is_full = len(indices) + unused_count > self._capacity
        max_fraction = _MAX_UNUSED_FRACTION_IF_FULL if is_full else _MAX_UNUSED_FRACTION
        if unused_count > max_fraction * len(self._members):
            self._positions[:], self._members, self._tiles = -1, self._members[:0], []
        start = len(self._members)
        missing = indices[self._positions[indices] < 0][: self._capacity - start]
        if not len(missing):
            return

        def convert_tile(offset: int, i: slice, j: slice, tile: Array) -> _Tile:
            rows = slice(start + i.start, start + i.stop)
            return rows, slice(offset + j.start, offset + j.stop), convert_matrix(tile)

        points = self._points[missing]
        for columns, offset in ((self._points[self._members], 0), (points, start)):
            convert = partial(convert_tile, offset)
            self._tiles += map_tiles(self._kernel, points, columns, convert, single_precision=True)
        self._positions[missing] = start + np.arange(len(missing))
        self._members = np.append(self._members, missing)
