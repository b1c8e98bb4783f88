"""The inner loop of `pairwise_descent`. Importing this loads numba.

Each search over the rows is a maximum of integer keys, which the compiler can vectorize. A key has
the leading bits of a float32 score, followed by the row's index.
"""

import numpy as np

from balancing.kernels.single_precision import Single
from balancing.utils.arrays import Array, Index
from balancing.utils.compilation import compile_function

# The excess keeps the curvature of two nearly equal rows positive, despite rounding.
_INFLATED_HALF = 0.5 + 5e-7


@compile_function
def take_pairwise_steps(
    rows: Single,
    slots: Index,
    diagonal: Single,
    shift: Array,
    lower: Array,
    upper: Array,
    r: Array,
    gradient: Single,
    relaxation: float,
    step_count: int,
) -> None:
    """Decrease a quadratic over lower ≤ r ≤ upper at a fixed Σr, updating `r` and `gradient`.

    A step moves mass to the row i of minimum gradient, from the row j that then gives the largest
    decrease.

    Args:
        rows: Rows of the Hessian without `shift`, with entries of order 1.
        slots: The index in `rows` of each row, or -1 if it is absent and stays at `lower`.
        diagonal: The Hessian's diagonal, including `shift`.
        shift: The part of the Hessian's diagonal that `rows` omits.
        lower: The lower bounds.
        upper: The upper bounds.
        r: A feasible point.
        gradient: The gradient at `r`, up to a constant.
        relaxation: The step length, relative to the exact one.
        step_count: The maximum number of steps.
    """
    n, zero = len(r), np.float32(0.0)
    index_mask = np.int32(1)
    while index_mask < n:
        index_mask = np.int32(2 * index_mask + 1)
    score_mask, j = np.int32(~index_mask), 0
    # An infinite value excludes a row from the search for i, or from that for j.
    rise_penalty, half_diagonal = np.empty(n, np.float32), np.empty(n, np.float32)
    for k in range(n):
        rise_penalty[k] = 0.0 if slots[k] >= 0 and r[k] < upper[k] else np.inf
        half_diagonal[k] = diagonal[k] / 2 if r[k] > lower[k] else np.inf
        if not rise_penalty[k] and (rise_penalty[j] or gradient[k] < gradient[j]):
            j = k
    first, second, amount = rows[0], rows[0], zero
    for step in range(step_count + 1):
        # Row j can rise, and is kept unless another has a lower gradient.
        key, level = np.int32(j), gradient[j] + amount * (first[j] - second[j])
        for k in range(n):
            gradient[k] += amount * (first[k] - second[k])
            bits = np.float32(level - gradient[k] - rise_penalty[k]).view(np.int32)
            key = max(key, np.int32((bits & score_mask) | np.int32(k)))
        i = key & index_mask
        if step == step_count or rise_penalty[i]:
            return
        first, lowest, key = rows[slots[i]], gradient[i], np.int32(0)
        own_half = np.float32(diagonal[i] * _INFLATED_HALF)
        for k in range(n):
            slope = max(gradient[k] - lowest, zero)
            bits = np.float32(slope * slope / (half_diagonal[k] + own_half - first[k])).view(
                np.int32
            )
            key = max(key, np.int32((bits & score_mask) | np.int32(k)))
        j = int(key & index_mask)
        curvature = 2.0 * (half_diagonal[j] + own_half - first[j])
        if key <= index_mask or not 0 < curvature < np.inf:
            return
        move = min(
            relaxation * (gradient[j] - lowest) / curvature, r[j] - lower[j], upper[i] - r[i]
        )
        r[i] = upper[i] if move == upper[i] - r[i] else r[i] + move
        r[j] = lower[j] if move == r[j] - lower[j] else r[j] - move
        half_diagonal[i], rise_penalty[j] = diagonal[i] / 2, 0.0
        if r[j] <= lower[j]:
            half_diagonal[j] = np.inf
        if r[i] >= upper[i]:
            rise_penalty[i] = np.inf
        second, amount = rows[slots[j]], np.float32(move)
        gradient[i] += move * shift[i]
        gradient[j] -= move * shift[j]
