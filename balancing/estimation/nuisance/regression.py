"""Weighted ridge regression with leverage-adjusted residuals."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from balancing.data.matrix import (
    Matrix,
    SparseMatrix,
    map_blocks,
    reduce_blocks,
    select_rows,
    summarize_columns,
    transform_lazily,
)
from balancing.data.standardized_matrix import compute_weighted_gram, compute_weighted_sum
from balancing.utils.arrays import Array, Index

# With more clusters, each has negligible joint leverage, so HC2 replaces the CR2 adjustment.
_MAX_CR2_CLUSTER_COUNT = 2000
# Below this value of 1 − leverage, a residual divided by it may be mostly rounding error.
_LEVERAGE_TOLERANCE = 1e-7


def invert_cholesky(gram: Array, ridge: float) -> Array:
    """Return a triangular R such that R·R′ is the inverse of gram + ridge·I."""
    from scipy.linalg.lapack import dtrtri

    return dtrtri(np.linalg.cholesky(gram + ridge * np.eye(len(gram))).T)[0]


def compute_inverse_root(gram: Array, ridge: float) -> Array:
    """Return R such that R·R′ is the pseudoinverse of gram + ridge·I."""
    if ridge > 1e-10 * gram.trace() > 0:
        return invert_cholesky(gram, ridge)
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    is_kept = eigenvalues + ridge > 1e-13 * max(eigenvalues.max(), 1e-10)
    return eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept] + ridge)


def _decompose_row_space(rows: Array) -> tuple[Array, Array]:
    """Return the nonzero eigenvalues of rows′·rows and their eigenvectors, from rows·rows′."""
    eigenvalues, eigenvectors = np.linalg.eigh(rows @ rows.T)
    is_kept = eigenvalues > 1e-13 * max(eigenvalues.max(), 1e-10)
    return eigenvalues[is_kept], rows.T @ (eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept]))


@dataclass(frozen=True, eq=False)
class RidgeRegression:
    """Weighted ridge regression with an unpenalized intercept."""

    x: Matrix
    y: Array
    weights: Array
    clusters: Index | None
    center: Array
    intercept: float
    coefficients: Array
    root: Array  # root·root′ is the inverse of the penalized Gram matrix, within `basis`
    basis: Array | None  # of the row space, if there are more columns than rows
    ridge: float

    @classmethod
    def fit(cls, x: Matrix, y: Array, weights: Array, ridge: float, clusters: Index | None) -> Self:
        """Fit with `weights` of mean 1. `ridge` is the noise variance over the prior variance."""
        center, intercept = compute_weighted_sum(x, weights) / len(y), float(weights @ y) / len(y)
        basis = None
        if x.shape[1] > len(y):
            eigenvalues, basis = _decompose_row_space((x[:] - center) * np.sqrt(weights)[:, None])
            root = basis / np.sqrt(eigenvalues + ridge)
        else:
            root = compute_inverse_root(compute_weighted_gram(x, weights, center), ridge)
        moments = reduce_blocks(lambda block, v: v @ (block - center), x, weights * (y - intercept))
        coefficients = root @ (moments @ root)
        return cls(x, y, weights, clusters, center, intercept, coefficients, root, basis, ridge)

    def compute_posterior_std(self, direction: Array) -> float:
        """Return the standard deviation of direction′·slopes, for unit noise and `ridge` > 0."""
        variance = np.sum((direction @ self.root) ** 2)
        if self.basis is not None:
            variance += (
                np.sum((direction - self.basis @ (direction @ self.basis)) ** 2) / self.ridge
            )
        return float(np.sqrt(variance))

    def predict(self, x: Matrix) -> Array:
        centered = map_blocks(lambda block: (block - self.center) @ self.coefficients, x)
        return self.intercept + centered[:]

    @cached_property
    def leverage(self) -> Array:
        """The diagonal of the hat matrix."""
        factor = self._make_hat_factor()
        return map_blocks(lambda block: np.einsum("ij,ij->i", block, block), factor)[:]

    @cached_property
    def residuals(self) -> Array:
        """The residuals, adjusted for the leverage of their rows or clusters."""
        residuals, factor = self.y - self.predict(self.x), self._make_hat_factor()
        return _adjust_residuals(residuals, factor, self.leverage, self.weights, self.clusters)

    def _make_hat_factor(self) -> Matrix:
        x = self.x
        if is_whitened := isinstance(x, SparseMatrix):
            x = (x - self.center).multiply_lazily(self.root)

        def compute_block(block: Array, weights: Array) -> Array:
            block = block if is_whitened else (block - self.center) @ self.root
            constant = np.full(len(block), len(self.y) ** -0.5)
            whitened = np.column_stack([constant, block])
            whitened *= np.sqrt(weights)[:, None]
            return whitened

        width = 1 + self.root.shape[1]
        return transform_lazily(compute_block, x, self.weights, column_count=width)


def compute_least_squares_residuals(model: RidgeRegression) -> Array:
    """Return the adjusted residuals of an unpenalized regression.

    A row of leverage 1, such as a far outlier or the only row of a category, is interpolated. Its
    adjusted residual is 0/0, so it comes from a second fit without such rows.
    """
    x, y, weights = model.x, model.y, model.weights
    is_interpolated = model.leverage > 1 - _LEVERAGE_TOLERANCE
    is_kept = (weights > 0) & ~is_interpolated
    if not (is_interpolated.any() and is_kept.any()):
        return model.residuals
    # An outlier sets its column's scale, on which the other rows would appear constant.
    kept, kept_weights = select_rows(x, is_kept), weights[is_kept] / weights[is_kept].mean()
    summary = summarize_columns(kept, kept_weights / len(kept))
    center, scale = kept[:1][0], summary.maximum - summary.minimum
    scale[scale == 0] = np.inf
    refit = RidgeRegression.fit((kept - center) / scale, y[is_kept], kept_weights, 0.0, None)
    predictions = refit.predict((select_rows(x, is_interpolated) - center) / scale)
    residuals = model.residuals.copy()
    residuals[is_interpolated] = y[is_interpolated] - predictions
    return residuals


def _adjust_residuals(
    residuals: Array, factor: Matrix, leverage: Array, w: Array, clusters: Index | None
) -> Array:
    """Apply `_compute_inflation` to each cluster's block of H = factor·factor′.

    `w` holds the regression's weights.

    References:
        Bell and McCaffrey (2002), Bias reduction in standard errors for linear regression with
        multi-stage samples.
    """
    unit_count = int(np.sum(w > 0)) if clusters is None else len(np.unique(clusters[w > 0]))
    if clusters is None or unit_count > _MAX_CR2_CLUSTER_COUNT:
        return residuals * _compute_inflation(leverage, unit_count)
    order, adjusted = np.argsort(clusters, kind="stable"), residuals.copy()
    scale = np.sqrt(np.maximum(w, 1e-12))
    for rows in np.split(order, np.flatnonzero(np.diff(clusters[order])) + 1):
        correction = _compute_correction(factor[rows], scale[rows] * residuals[rows], unit_count)
        adjusted[rows] += correction / scale[rows]
    return adjusted


def _compute_correction(factor: Array, residuals: Array, unit_count: int) -> Array:
    """Return the change in one cluster's residuals, from the smaller Gram matrix."""
    is_wide = len(factor) <= factor.shape[1]
    eigenvalues, eigenvectors = np.linalg.eigh(factor @ factor.T if is_wide else factor.T @ factor)
    gains = _compute_inflation(eigenvalues, unit_count) - 1
    if is_wide:
        return eigenvectors @ (gains * (residuals @ eigenvectors))
    gains /= np.maximum(eigenvalues, 1e-14)
    return factor @ (eigenvectors @ (gains * (residuals @ factor @ eigenvectors)))


def _compute_inflation(leverage: Array, unit_count: int) -> Array:
    """Return (1 − leverage)^(−a), or 0 where the leverage is 1.

    The exponent a is ½ (HC2, CR2) up to the leverage 1/unit_count of an unweighted mean. It rises
    to 1, which gives the leave-one-out residual, as the leverage nears 1: such a unit determines a
    slope on its own, so its raw residual says nothing about that slope's error.
    """
    excess = np.maximum(leverage * unit_count - 1, 0.0) / max(unit_count - 1, 1)
    inflation = np.maximum(1 - leverage, _LEVERAGE_TOLERANCE) ** (-(1 + excess**2) / 2)
    return inflation * (leverage <= 1 - _LEVERAGE_TOLERANCE)
