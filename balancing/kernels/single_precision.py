"""Conversions to float32 that avoid subnormal numbers, on which arithmetic is slow."""

import numpy as np
from numpy.typing import NDArray

from balancing.utils.arrays import Array

type Single = NDArray[np.float32]

_FLUSH_OFFSET = np.float32(1e-10)


def is_convertible(magnitude: float) -> bool:
    """Return whether `convert_matrix` is accurate for a matrix with entries of this size."""
    return 1e-10 < magnitude < 1e10


def convert_matrix(
    matrix: NDArray[np.floating], out: Single | None = None, factor: float = 1.0
) -> Single:
    """Return factor·matrix, written to `out` if that is given."""
    out = np.empty(matrix.shape, np.float32) if out is None else out
    np.multiply(matrix, factor, out=out, casting="same_kind")
    return np.add(out, np.float32(1e-20), out=out)


def convert_vector(vector: Array) -> tuple[Single, float]:
    """Return `vector` divided by its largest magnitude, and that magnitude."""
    scale = float(np.abs(vector).max()) or 1.0
    return (vector / scale).astype(np.float32) + _FLUSH_OFFSET - _FLUSH_OFFSET, scale
