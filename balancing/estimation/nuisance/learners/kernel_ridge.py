"""Kernel ridge regression that learns its metric from the gradients of its own fit.

References:
    Radhakrishnan, Beaglehole, Pandit and Belkin (2022), Feature learning in neural networks and
    kernel machines that recursively learn features.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from balancing.estimation.nuisance.learners.ridge import Ridge
from balancing.estimation.nuisance.regression import invert_cholesky
from balancing.estimation.nuisance.size_limits import sample_evenly
from balancing.utils.arrays import Array

_RANK, _MAX_TRAINING_ROWS, _MAX_ITERATIONS = 150, 3000, 5
_TOTAL_VARIANCE = 0.1  # of the transformed rows, for a kernel of bandwidth 1
_DIAGONAL_SHRINKAGE = 0.3


@dataclass(frozen=True, eq=False)
class KernelFeatures:
    """Nyström features of the Cauchy kernel k(a, b) = 1 / (1 + ‖(a − b)·transform‖²)."""

    transform: Array
    landmarks: Array  # transformed
    whitener: Array

    @classmethod
    def from_rows(cls, x: Array, transform: Array, total_variance: float, rank: int) -> Self:
        """Take landmarks from x, and rescale `transform` to give x this `total_variance`."""
        transform = transform * np.sqrt(total_variance / ((x @ transform).var(axis=0).sum() or 1))
        landmarks = x[sample_evenly(len(x), rank)] @ transform
        whitener = invert_cholesky(_compute_kernel(landmarks, landmarks), 1e-9)
        return cls(transform, landmarks, whitener)

    def compute_similarities(self, x: Array) -> Array:
        return _compute_kernel(x @ self.transform, self.landmarks)

    def __call__(self, x: Array) -> Array:
        return self.compute_similarities(x) @ self.whitener


@dataclass(frozen=True, eq=False)
class KernelRidge:
    features: KernelFeatures
    ridge: Ridge

    @classmethod
    def fit(cls, x: Array, y: Array) -> KernelRidge:
        """Alternate between the regression and its metric while the marginal likelihood rises."""
        rows = sample_evenly(len(y), _MAX_TRAINING_ROWS)
        x, y = x[rows], y[rows]

        def fit_with_transform(transform: Array) -> tuple[KernelRidge, Array]:
            features = KernelFeatures.from_rows(x, transform, _TOTAL_VARIANCE, _RANK)
            similarities = features.compute_similarities(x)
            return cls(features, Ridge.fit(similarities @ features.whitener, y)), similarities

        model, similarities = fit_with_transform(np.eye(x.shape[1]))
        for _ in range(_MAX_ITERATIONS - 1):
            transform = model._compute_gradient_transform(x, similarities)
            candidate, similarities = fit_with_transform(transform)
            if candidate.ridge.log_likelihood <= model.ridge.log_likelihood + 1e-6:
                break
            model = candidate
        return model

    def predict(self, x: Array) -> Array:
        return self.features.compute_similarities(x) @ self._dual_coefficients

    def compute_features(self, x: Array) -> Array:
        return self.ridge.compute_features(self.features(x))

    @property
    def _dual_coefficients(self) -> Array:
        return self.features.whitener @ self.ridge.coefficients

    def _compute_gradient_transform(self, x: Array, similarities: Array) -> Array:
        """Return a square root of the gradients' second moment, shrunk toward its diagonal."""
        transform, landmarks = self.features.transform, self.features.landmarks
        weighted = self._dual_coefficients[:, None] * np.c_[landmarks, np.ones(len(landmarks))]
        sums = similarities**2 @ weighted
        gradients = (sums[:, :-1] - sums[:, -1:] * (x @ transform)) @ transform.T
        moment = gradients.T @ gradients
        moment += _DIAGONAL_SHRINKAGE * (np.diag(moment.diagonal()) - moment)
        eigenvalues, eigenvectors = np.linalg.eigh(moment)
        return eigenvectors * np.sqrt(eigenvalues.clip(0))


def _compute_kernel(a: Array, b: Array) -> Array:
    # Two more columns add the squared norms within the one matrix product.
    left = np.column_stack([a, np.einsum("ij,ij->i", a, a), np.ones(len(a))])
    right = np.column_stack([-2 * b, np.ones(len(b)), 1 + np.einsum("ij,ij->i", b, b)])
    matrix = left @ right.T
    return np.divide(1.0, matrix, out=matrix)
