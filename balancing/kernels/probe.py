"""Estimates of a Gram matrix's scale and spectral decay, from a small sample of its points."""

from dataclasses import dataclass

import numpy as np

from balancing.kernels.algebra import Kernel
from balancing.utils.arrays import Array, sample_row_indices

_PIVOT_COUNT, _TEST_POINT_COUNT = 200, 56


@dataclass(frozen=True)
class GramProbe:
    """Statistics of the sample.

    Attributes:
        variance: The variance of the points in the RKHS.
        residual_variance: The lower quartile of a point's variance given 200 random others.
    """

    variance: float
    residual_variance: float


def probe_gram(kernel: Kernel, points: Array) -> GramProbe | None:
    """Factorize the Gram matrix of a sample, or return None if it is too small or singular."""
    from scipy.linalg.lapack import dpotrf

    if len(points) < _PIVOT_COUNT + _TEST_POINT_COUNT:
        return None
    indices = sample_row_indices(len(points), _PIVOT_COUNT + _TEST_POINT_COUNT)
    sample = points[np.random.default_rng(0).permutation(indices)]
    matrix = kernel.compute_matrix(sample, sample)
    factor, error_code = dpotrf(matrix.T, clean=False)
    if error_code or not np.isfinite(factor.diagonal()).all():
        return None
    residuals = np.sort(factor.diagonal()[-_TEST_POINT_COUNT:] ** 2)
    variance = matrix.diagonal().mean() - matrix.mean()
    return GramProbe(float(variance), float(residuals[len(residuals) // 4]))
