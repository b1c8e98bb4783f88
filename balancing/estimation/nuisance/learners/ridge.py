"""Ridge regression, with its penalty chosen by marginal likelihood."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from balancing.utils.arrays import Array

# Candidates for the prior variance of the regression function over the noise variance.
SIGNAL_TO_NOISE_RATIOS = np.geomspace(1e-6, 1e9, 151)


def decompose_matrix(matrix: Array) -> tuple[Array, Array]:
    """Return the k positive eigenvalues of matrix′·matrix and its eigenvectors, of shape (d, k)."""
    is_wide = matrix.shape[1] > len(matrix)
    eigenvalues, vectors = np.linalg.eigh(matrix @ matrix.T if is_wide else matrix.T @ matrix)
    is_kept = eigenvalues > 1e-11 * eigenvalues.max(initial=1e-9)
    eigenvalues, vectors = eigenvalues[is_kept], vectors[:, is_kept]
    return eigenvalues, matrix.T @ vectors / np.sqrt(eigenvalues) if is_wide else vectors


@dataclass(frozen=True, eq=False)
class RidgePath:
    """The model y = a + x·β + noise with β ~ N(0, τ²·I), at each of `SIGNAL_TO_NOISE_RATIOS`.

    Attributes:
        log_likelihoods: The marginal log likelihood, maximized over the noise variance.
        prior_variances: τ².
        coordinates: The posterior mean of β in the basis `eigenvectors`, with a row for each ratio.
    """

    log_likelihoods: Array
    prior_variances: Array
    coordinates: Array
    eigenvectors: Array

    @classmethod
    def fit(cls, x: Array, y: Array, total_variance: float, design_effect: float = 1.0) -> Self:
        """Fit the path.

        Args:
            x: Centered, of shape (n, d).
            y: Of shape (n,).
            total_variance: The sum of the columns' variances, which times τ² is the signal.
            design_effect: The factor on the noise variance along x's columns, from clustering.
        """
        y, row_count = y - y.mean(), len(y)
        eigenvalues, eigenvectors = decompose_matrix(x)
        projections = y @ x @ eigenvectors / np.sqrt(eigenvalues)
        variance_ratios = SIGNAL_TO_NOISE_RATIOS / (
            total_variance if total_variance > 1e-12 else np.inf
        )
        shrinkage = 1 / (1 + np.outer(variance_ratios, eigenvalues / design_effect))
        total = float(y @ y)
        unexplained = max(total - float(projections @ projections), 1e-12 * total, 1e-200)
        noise = (unexplained + shrinkage @ projections**2 / design_effect) / max(row_count - 1, 1)
        log_likelihoods = (np.log(shrinkage).sum(axis=1) - (row_count - 1) * np.log(noise)) / 2
        coordinates = (1 - shrinkage) * (projections / np.sqrt(eigenvalues))
        return cls(log_likelihoods, variance_ratios * noise, coordinates, eigenvectors)

    def compute_coefficients(self, index: int) -> Array:
        """Return the posterior mean of β at one ratio."""
        return self.eigenvectors @ self.coordinates[index]


@dataclass(frozen=True, eq=False)
class Ridge:
    coefficients: Array
    prior_std: float
    log_likelihood: float

    @classmethod
    def fit(cls, x: Array, y: Array) -> Self:
        x = x - x.mean(axis=0)
        path = RidgePath.fit(x, y, float(np.vdot(x, x)) / len(x))
        # The first of several equal maxima, whatever the rounding error, is the smallest ratio.
        best = int(np.argmax(path.log_likelihoods > path.log_likelihoods.max() - 1e-6))
        prior_std = float(np.sqrt(path.prior_variances[best]))
        return cls(path.compute_coefficients(best), prior_std, float(path.log_likelihoods[best]))

    def predict(self, x: Array) -> Array:
        return x @ self.coefficients

    def compute_features(self, x: Array) -> Array:
        return x * self.prior_std
