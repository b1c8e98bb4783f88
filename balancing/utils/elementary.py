"""The distances and exponentials that take most of the time of a kernel or of `KL`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from balancing.utils.arrays import Array

_is_compiled = ContextVar("is_compiled", default=False)
_allows_single_precision = ContextVar("allows_single_precision", default=False)
# Rounding a coordinate of up to this many units to float32 changes a kernel by about 1e-7.
_MAX_SINGLE_COORDINATE = 8.0


@contextmanager
def use_compiled_loops(enabled: bool = True) -> Iterator[None]:
    """Evaluate them with numba within this block, if `enabled` here or in an enclosing block.

    The rounding differs from NumPy's. So `enabled` must depend only on the job, and not on whether
    numba is already loaded.
    """
    token = _is_compiled.set(enabled or _is_compiled.get())
    try:
        yield
    finally:
        _is_compiled.reset(token)


@contextmanager
def allow_single_precision(enabled: bool) -> Iterator[None]:
    """Let compiled, scaled and squared distances be float32 within this block, if `enabled`."""
    token = _allows_single_precision.set(enabled)
    try:
        yield
    finally:
        _allows_single_precision.reset(token)


def has_compiled_loops() -> bool:
    return _is_compiled.get()


def scale_rows(a: Array, b: Array, units: Array) -> tuple[Array, Array]:
    """Divide the columns by `units`, after a shift that preserves the digits of differences."""
    return (a - b[0]) / units, (b - b[0]) / units


def compute_distances(
    a: Array,
    b: Array,
    units: Array | None = None,
    squared: bool = False,
    factor: float = 1.0,
    offsets: tuple[Array, Array] | None = None,
    floor: float = -math.inf,
) -> Array:
    """Return max(factor·D[i, k] + offsets[0][i] + offsets[1][k], floor), of shape (n, m).

    D[i, k] is ‖(a[i] − b[k]) / units‖, or its square if `squared`.
    """
    if _is_compiled.get():
        from balancing.utils.compiled_distances import compute_affine_distances, measure_coordinates

        # Copies have one type, and so need one compilation.
        zeros = np.zeros(a.shape[1])
        dtype: Any = np.float64
        if squared and units is not None and _allows_single_precision.get():
            size = measure_coordinates(np.vstack([a, b]), b[0].copy(), units.copy())
            dtype = np.float32 if size <= _MAX_SINGLE_COORDINATE else dtype
        centers, units = (zeros, zeros + 1) if units is None else (b[0].copy(), units.copy())
        terms = offsets or (np.zeros(len(a)), np.zeros(len(b)))
        a_offsets, b_offsets = (x.astype(dtype) for x in terms)
        factor, floor = dtype(factor), dtype(floor)
        return compute_affine_distances(
            a.copy(), b.copy(), centers, units, squared, factor, a_offsets, b_offsets, floor
        )
    from scipy.spatial.distance import cdist

    rows = (a, b) if units is None else scale_rows(a, b, units)
    matrix = cdist(*rows, "sqeuclidean" if squared else "euclidean")
    if factor != 1:
        matrix *= factor
    if offsets:
        matrix += offsets[0][:, None]
        matrix += offsets[1]
    return matrix if floor == -math.inf else np.maximum(matrix, floor, out=matrix)


def exponentiate(exponents: Array) -> Array:
    """Return the exponentials of values in (−700, 700), possibly overwriting `exponents`."""
    if not _is_compiled.get():
        return np.exp(exponents, out=exponents)
    from balancing.utils import compiled_exponential

    values: NDArray[Any] = exponents.ravel()
    if values.dtype == np.float32:
        compiled_exponential.exponentiate_single_in_place(values)
    else:
        compiled_exponential.exponentiate_in_place(values)
    return values.reshape(exponents.shape)
