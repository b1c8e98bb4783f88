"""Distances under the three norms, several times faster than SciPy's. Importing this loads numba.

Like SciPy's, they are sums over coordinate differences, so an offset in the data does not cause
cancellation.
"""

import math

from balancing.utils.arrays import Array
from balancing.utils.compilation import compile_function

_TILE_SIZE = 512  # the number of points whose coordinates stay in cache during a loop over rows


@compile_function
def fill_norm_distances(norm: str, rows: Array, coordinates: Array, out: Array) -> None:
    """Write the distances from `rows` (m, d) to the columns of `coordinates` (d, n) to `out`."""
    is_euclidean, is_cityblock = norm == "euclidean", norm == "cityblock"
    for start in range(0, out.shape[1], _TILE_SIZE):
        for row in range(len(rows)):
            totals = out[row, start : start + _TILE_SIZE]
            for k in range(len(totals)):
                totals[k] = 0.0
            for axis in range(len(coordinates)):
                x, y = rows[row, axis], coordinates[axis, start:]
                if is_euclidean:
                    for k in range(len(totals)):
                        totals[k] += (x - y[k]) ** 2
                elif is_cityblock:
                    for k in range(len(totals)):
                        totals[k] += abs(x - y[k])
                else:
                    for k in range(len(totals)):
                        totals[k] = max(totals[k], abs(x - y[k]))
            if is_euclidean:
                for k in range(len(totals)):
                    totals[k] = math.sqrt(totals[k])
