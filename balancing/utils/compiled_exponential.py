"""The exponential as a vectorized loop. Importing this loads numba.

Without AVX-512, NumPy evaluates it in float64 one entry at a time.
"""

import math

import numpy as np
from numpy.typing import NDArray

from balancing.utils.arrays import Array
from balancing.utils.compilation import compile_function

# log 2 as a sum. The first term has 21 trailing zero bits, so its small multiples are exact.
_LOG_2_HIGH, _LOG_2_LOW = 0.6931471803691238, 1.9082149292705877e-10
# Adding this rounds to an integer, whose biased exponent is then in the low bits of the sum.
_ROUNDING_OFFSET = 1.5 * 2.0**52 + 1023
_TAYLOR_COEFFICIENTS = tuple(1 / math.factorial(degree) for degree in range(14))
_SINGLE_ROUNDING_OFFSET = np.float32(1.5 * 2.0**23 + 127)
_SINGLE_COEFFICIENTS = tuple(map(np.float32, _TAYLOR_COEFFICIENTS[:8]))


@compile_function
def exponentiate_in_place(values: Array) -> None:
    """Replace each x of a vector by exp(x), to within two units in the last place if |x| < 700.

    With x = k·log 2 + t, that is 2^k times a Taylor polynomial in t. Its higher terms are grouped
    in pairs, which shortens the chain of dependent operations.
    """
    c = _TAYLOR_COEFFICIENTS
    for index in range(len(values)):
        shifted = np.float64(values[index] * (1 / math.log(2)) + _ROUNDING_OFFSET)
        k = shifted - _ROUNDING_OFFSET
        t = values[index] - k * _LOG_2_HIGH - k * _LOG_2_LOW
        square = t * t
        fourth = square * square
        low = (c[2] + c[3] * t) + (c[4] + c[5] * t) * square
        middle = (c[6] + c[7] * t) + (c[8] + c[9] * t) * square
        high = (c[10] + c[11] * t) + (c[12] + c[13] * t) * square
        polynomial = 1.0 + (t + square * (low + fourth * (middle + fourth * high)))
        values[index] = polynomial * np.int64(shifted.view(np.int64) << 52).view(np.float64)


@compile_function
def exponentiate_single_in_place(values: NDArray[np.float32]) -> None:
    """Like `exponentiate_in_place` for x ≤ 0, to about 1e-7. Results are at least exp(−46).

    The floor avoids subnormal numbers. One term of log 2 suffices for this absolute accuracy.
    """
    c, single = _SINGLE_COEFFICIENTS, np.float32
    for index in range(len(values)):
        x = max(values[index], single(-46.0))
        shifted = single(x * single(1 / math.log(2)) + _SINGLE_ROUNDING_OFFSET)
        t = x - (shifted - _SINGLE_ROUNDING_OFFSET) * single(math.log(2))
        square = t * t
        high = (c[4] + c[5] * t) + (c[6] + c[7] * t) * square
        polynomial = c[0] + (t + square * ((c[2] + c[3] * t) + square * high))
        values[index] = polynomial * np.int32(shifted.view(np.int32) << 23).view(np.float32)
