"""Gram matrices as linear operators, cached as far as memory allows."""

import math
from collections import deque
from functools import cached_property

import numpy as np

from balancing.kernels.algebra import Kernel
from balancing.kernels.single_precision import (
    Single,
    convert_matrix,
    convert_vector,
    is_convertible,
)
from balancing.kernels.submatrix_cache import SubmatrixCache
from balancing.kernels.tiles import compute_kernel_matrix, map_tiles, multiply_kernel
from balancing.utils.arrays import Array, Index, make_row_slices
from balancing.utils.memory import count_cacheable_items, fits_in_memory, should_cache
from balancing.utils.threads import map_parallel

# Up to this many points, computing the full matrix costs no more than maintaining a row cache.
_MAX_POINTS_WITHOUT_ROW_CACHE = 2500
_ENTRIES_PER_TASK = 2**21
# With this many entries for each nonzero one, a product is faster by rows than with the triangle.
_MIN_SPARSITY = 40


class FullGram:
    """The Gram matrix of `points`, whose lower triangle is stored on first use if it fits.

    An additional float32 copy makes single-precision products several times faster.
    """

    def __init__(self, kernel: Kernel, points: Array) -> None:
        self.kernel, self.points = kernel, points

    @cached_property
    def allows_single_precision(self) -> bool:
        return is_convertible(float(self.kernel.compute_diagonal(self.points[:64]).max()))

    @property
    def is_stored(self) -> bool:
        return self._triangles is not None

    def multiply_vector(self, v: Array, single_precision: bool = False) -> Array:
        """Return K·v, if `is_stored`."""
        from scipy.linalg.blas import dsymv, ssymv

        assert self._triangles is not None
        double, single = self._triangles
        if _MIN_SPARSITY * np.count_nonzero(v) < len(v):
            return v[v != 0] @ self.extract_rows(np.flatnonzero(v))
        if not single_precision or single is None:
            return dsymv(1.0, double.T, v)
        normalized, scale = convert_vector(v)
        return scale * ssymv(1.0, single.T, normalized).astype(np.float64)

    def extract_rows(self, indices: Index) -> Array:
        if self._triangles is None:
            return compute_kernel_matrix(self.kernel, self.points[indices], self.points)
        triangle, rows = self._triangles[0], np.empty((len(indices), len(self.points)))
        for row, index in zip(rows, indices.tolist(), strict=True):
            row[:index], row[index:] = triangle[index, :index], triangle[index:, index]
        return rows

    def extract_submatrix(self, indices: Index) -> Array:
        if self._triangles is None:
            points = self.points[indices]
            return compute_kernel_matrix(self.kernel, points, points)
        return _extract_lower_submatrix(self._triangles[0], indices, indices)

    @cached_property
    def _triangles(self) -> tuple[Array, Single | None] | None:
        """The lower triangle in float64 and optionally in float32, or None if it does not fit."""
        shape = len(self.points), len(self.points)
        # Only the triangle's pages are committed, but an address-space limit counts all of them.
        if not (should_cache(6.0 * math.prod(shape)) and fits_in_memory(8.0 * math.prod(shape))):
            return None
        has_single = fits_in_memory(12.0 * math.prod(shape)) and self.allows_single_precision
        double, single = np.empty(shape), np.empty(shape, np.float32) if has_single else None

        def store_tile(i: slice, j: slice, tile: Array) -> None:
            double[i, j] = tile
            if single is not None:
                convert_matrix(tile, single[i, j])

        deque(map_tiles(self.kernel, self.points, self.points, store_tile), maxlen=0)
        return double, single


class Gram:
    """A row cache over a `FullGram`, which computes only the rows of nonzero coefficients.

    Each solve has its own cache. In a shared one the order of the rows, and so the rounding of the
    products, would depend on earlier solves. Once full, the cache defers to the `FullGram`.
    """

    def __init__(self, full_gram: FullGram) -> None:
        self._full_gram, self._kernel, self._points = full_gram, full_gram.kernel, full_gram.points
        point_count = len(self._points)
        capacity = count_cacheable_items(point_count, lambda count: 8.0 * count * point_count)
        # Pages are committed only as rows are written.
        self._cache = np.empty((capacity, point_count))
        is_small = point_count <= _MAX_POINTS_WITHOUT_ROW_CACHE
        self._max_row_count = 0 if is_small else min(capacity, point_count // 2)
        self._cached_indices = np.empty(0, np.intp)
        self._slots = np.full(point_count, -1)  # each point's row in the cache, or -1
        self._submatrix = SubmatrixCache(self._kernel, self._points)
        self._last_product: tuple[Array, Array] | None = None

    def multiply_vector(self, v: Array, single_precision: bool = False) -> Array:
        """Return K·v. `single_precision` permits float32 arithmetic."""
        if self._last_product and np.array_equal(v, self._last_product[0]):
            return self._last_product[1].copy()
        if self._cache_rows(nonzero := np.flatnonzero(v)):
            rows, coefficients = self._cache[: len(self._cached_indices)], v[self._cached_indices]
            if 5 * len(nonzero) < len(rows):
                rows, coefficients = rows[self._slots[nonzero]], v[nonzero]
            blocks = list(make_row_slices(rows.shape, _ENTRIES_PER_TASK))
            terms = map_parallel(lambda block: coefficients[block] @ rows[block], blocks)
            product = sum(terms, np.zeros(len(v)))
        elif self._full_gram.is_stored:
            product = self._full_gram.multiply_vector(v, single_precision)
        else:
            product = self._multiply_blocks(v, single_precision)
        if not single_precision:
            self._last_product = v.copy(), product.copy()
        return product

    def extract_submatrix(self, indices: Index) -> Array:
        """Copy K[indices, indices] for ascending `indices`. Only its lower triangle is valid."""
        if not self._cache_rows(indices):
            return self._full_gram.extract_submatrix(indices)
        return _extract_lower_submatrix(self._cache, self._slots[indices], indices)

    def extract_rows(self, indices: Index) -> Array:
        """Return K[indices], read-only. Called first, it enlarges the cache to all that fits."""
        start, self._max_row_count = len(self._cached_indices), len(self._cache)
        if not self._cache_rows(indices):
            return self._full_gram.extract_rows(indices)
        if len(self._cached_indices) - start == len(indices):
            return self._cache[start : start + len(indices)]
        return self._cache[self._slots[indices]]

    def multiply_submatrix(self, indices: Index, x: Array, single_precision: bool) -> Array:
        """Return K[indices, indices]·x, without a double-precision copy of the submatrix."""
        is_cached = self._cache_rows(indices)
        if not is_cached and self._full_gram.is_stored:
            return self._multiply_padded(indices, x, single_precision)
        if single_precision and self._full_gram.allows_single_precision:
            return self._submatrix.multiply_vector(indices, x)
        if is_cached:
            return self._multiply_padded(indices, x, single_precision)
        points = self._points[indices]
        return multiply_kernel(self._kernel, points, points, x)

    def compute_quadratic_form(self, v: Array, diagonal: Array) -> float:
        """Return v′·K·v, from the last product if `v` is nearly a multiple of its vector u.

        With v = c·u + d, the omitted term d′·K·d is at most (|d|′·√diagonal)², for the `diagonal`
        of K. That must be below the rounding error of the other terms.
        """
        if self._last_product and (u := self._last_product[0]).any():
            c = v[(index := np.abs(u).argmax())] / u[index]
            d, norms = v - c * u, np.sqrt(np.abs(diagonal))
            if np.abs(d) @ norms <= 1e-9 * (np.abs(v) @ norms):
                return float((v + d) @ (c * self._last_product[1]))
        return float(v @ self.multiply_vector(v))

    def _multiply_blocks(self, v: Array, single_precision: bool) -> Array:
        """Multiply without a stored matrix, using the symmetry of the block of nonzero entries."""
        product, is_center = np.zeros(len(v)), v != 0
        centers, others = self._points[is_center], self._points[~is_center]
        arguments = others, centers, v[is_center], single_precision
        product[~is_center] = multiply_kernel(self._kernel, *arguments)
        indices = np.flatnonzero(is_center)
        single_precision &= self._submatrix.is_suited_to(indices)
        product[is_center] = self.multiply_submatrix(indices, v[is_center], single_precision)
        return product

    def _multiply_padded(self, indices: Index, x: Array, single_precision: bool) -> Array:
        padded = np.zeros(len(self._points))
        padded[indices] = x
        return self.multiply_vector(padded, single_precision)[indices]

    def _cache_rows(self, indices: Index) -> bool:
        """Compute the missing rows. If they do not fit, release the cache and return False."""
        missing, points = indices[self._slots[indices] < 0], self._points
        start, stop = len(self._cached_indices), len(self._cached_indices) + len(missing)
        if stop > self._max_row_count or not len(self._cache):
            self._cache = self._cache[:0].copy()
            return False
        if len(missing):
            compute_kernel_matrix(self._kernel, points[missing], points, self._cache[start:stop])
            self._slots[missing] = np.arange(start, stop)
            self._cached_indices = np.append(self._cached_indices, missing)
        return True


def _extract_lower_submatrix(matrix: Array, row_indices: Index, column_indices: Index) -> Array:
    """Copy the lower triangle of a submatrix. Entries above the diagonal are 0."""
    submatrix = np.zeros((len(row_indices), len(column_indices)))

    def copy_rows(block: slice) -> None:
        columns = column_indices[: block.stop]
        rows = matrix[row_indices[block], : columns[-1] + 1]
        submatrix[block, : block.stop] = rows.take(columns, axis=1, mode="clip")
        # `matrix` may be uninitialized above its diagonal.
        submatrix[block, block] = np.tril(submatrix[block, block])

    map_parallel(copy_rows, list(make_row_slices((len(row_indices), matrix.shape[1]))))
    return submatrix
