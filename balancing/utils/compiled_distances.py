"""Euclidean distances as one vectorized loop. Importing this loads numba."""

import numpy as np

from balancing.utils.arrays import Array
from balancing.utils.compilation import compile_function


@compile_function
def measure_coordinates(rows: Array, centers: Array, units: Array) -> float:
    """Return the maximum of |rows − centers| / units."""
    size = 0.0
    for i in range(len(rows)):
        for j in range(len(centers)):
            size = max(size, abs(rows[i, j] - centers[j]) / units[j])
    return size


@compile_function
def compute_affine_distances(
    a: Array,
    b: Array,
    centers: Array,
    units: Array,
    squared: bool,
    factor: float,
    a_offsets: Array,
    b_offsets: Array,
    floor: float,
) -> Array:
    """Implement `elementary.compute_distances`, in the precision of the offsets.

    Five columns are added in each pass over a row of the result, which saves loads and stores.
    """
    column_count = a.shape[1]
    x = np.zeros(column_count + -column_count % 5, a_offsets.dtype)
    y, out = np.zeros((len(x), len(b)), x.dtype), np.empty((len(a), len(b)), x.dtype)
    for k in range(len(b)):
        for j in range(column_count):
            y[j, k] = (b[k, j] - centers[j]) / units[j]
    for i in range(len(a)):
        totals, offset = out[i], a_offsets[i]
        for j in range(column_count):
            x[j] = (a[i, j] - centers[j]) / units[j]
        for j in range(0, len(x), 5):
            x0, x1, x2, x3, x4 = x[j], x[j + 1], x[j + 2], x[j + 3], x[j + 4]
            for k in range(len(totals)):
                first = (
                    np.square(x0 - y[j, k])
                    + np.square(x1 - y[j + 1, k])
                    + np.square(x2 - y[j + 2, k])
                )
                second = np.square(x3 - y[j + 3, k]) + np.square(x4 - y[j + 4, k])
                totals[k] = first + (second + totals[k] if j else second)
        for k in range(len(totals)):
            distance = totals[k] if squared else np.sqrt(totals[k])
            totals[k] = max(offset + b_offsets[k] + factor * distance, floor)
    return out
