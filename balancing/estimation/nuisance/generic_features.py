"""Blocks of basis functions that are chosen without the outcome."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from balancing.estimation.nuisance.learners.kernel_ridge import KernelFeatures
from balancing.utils.arrays import Array

_KERNEL_RANK, _KERNEL_TOTAL_VARIANCE = 100, 0.5
# Each knot, and the slope of |x − knot| on a standard normal x, which the linear block covers.
_HINGES = (-1.0, 0.68), (0.0, 0.0), (1.0, -0.68)

type FeatureMap = Callable[[Array], Array]  # from shape (n, d) to a new array of shape (n, k)


def make_generic_features(x: Array) -> list[FeatureMap]:
    """Return the numeric, binary, additive and kernel blocks of standardized x, unless empty."""
    is_binary = ((x == x.min(axis=0)) | (x == x.max(axis=0))).all(axis=0)
    identity = _make_identity(x)
    blocks: list[tuple[FeatureMap, bool | np.bool]] = [
        (partial(np.compress, ~is_binary, axis=1), not is_binary.all()),
        (partial(np.compress, is_binary, axis=1), is_binary.any()),
        (partial(_compute_hinges, ~is_binary), not is_binary.all()),
        (KernelFeatures.from_rows(x, identity, _KERNEL_TOTAL_VARIANCE, _KERNEL_RANK), True),
    ]
    return [features for features, has_columns in blocks if has_columns]


def _make_identity(x: Array) -> Any:
    """Return the identity on the columns of x, which is sparse if it would be larger than x."""
    if x.shape[1] <= len(x):
        return np.eye(x.shape[1])
    from scipy.sparse import eye_array

    return eye_array(x.shape[1], format="csr")


def _compute_hinges(is_numeric: np.ndarray, x: Array) -> Array:
    x = x.compress(is_numeric, axis=1)
    return np.hstack([np.abs(x - knot) - slope * x for knot, slope in _HINGES])
