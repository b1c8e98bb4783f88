"""Weighted logistic regression by Newton's method, with an optional ridge penalty.

scikit-learn's solver warns under separation, and a warning filter would affect the whole process.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from balancing.estimation.nuisance.regression import compute_inverse_root
from balancing.utils.arrays import Array, Index

_NEWTON_TOLERANCE, _MAX_NEWTON_STEPS = 1e-13, 100
# Along a separating direction, Newton's method drives the curvature to about its tolerance.
_MIN_CURVATURE = 1e-10


@dataclass(frozen=True, eq=False)
class LogisticModel:
    """A model of P(label = 1), in a basis of a constant and the whitened columns.

    Attributes:
        center: The columns' means, of shape (d,).
        root: The whitening matrix, of shape (d, k).
        penalty: The diagonal of the penalty's Hessian in the basis, of shape (k + 1,).
        coefficients: In the basis, of shape (k + 1,).
        hessian: That of the penalized loss, summed over the rows, of shape (k + 1, k + 1).
    """

    center: Array
    root: Array
    penalty: Array
    coefficients: Array
    hessian: Array

    @classmethod
    def fit(cls, matrix: Array, labels: Index, weights: Array, ridge: float = 0.0) -> Self:
        """Minimize Σ weights·loss + ridge·‖slopes‖² / 2.

        Under separation without a penalty, it stops with probabilities near 0 or 1.
        """
        centered = matrix - (center := matrix.mean(axis=0))
        root = compute_inverse_root(centered.T @ centered / len(matrix), 0.0)
        del centered
        penalty = np.append(0.0, ridge * np.sum(root**2, axis=0))
        model = cls(center, root, penalty, np.zeros(len(penalty)), np.diag(penalty))
        total = weights.sum()
        arguments = model.compute_basis(matrix), labels, weights / total, penalty / total
        coefficients, hessian = _minimize_loss(*arguments)
        return replace(model, coefficients=coefficients, hessian=total * hessian)

    def is_separated(self, total_weight: float) -> bool:
        """Return whether the likelihood has no maximum, so that the coefficients diverge."""
        return bool(np.linalg.eigvalsh(self.hessian)[0] < _MIN_CURVATURE * total_weight)

    def compute_basis(self, matrix: Array) -> Array:
        return np.column_stack([np.ones(len(matrix)), (matrix - self.center) @ self.root])

    def predict(self, matrix: Array) -> Array:
        from scipy.special import expit

        return expit(self.compute_basis(matrix) @ self.coefficients)

    def compute_held_out_logits(self, matrix: Array, labels: Index, weights: Array) -> Array:
        """Approximate each training row's logit under the fit without it, by one Newton step."""
        basis, probabilities = self.compute_basis(matrix), self.predict(matrix)
        variances = np.einsum("ij,ji->i", basis, np.linalg.solve(self.hessian, basis.T))
        leverages = weights * probabilities * (1 - probabilities) * variances
        shifts = weights * (probabilities - labels) * variances / np.maximum(1 - leverages, 1e-9)
        return basis @ self.coefficients + shifts


def _minimize_loss(basis: Array, labels: Index, p: Array, penalty: Array) -> tuple[Array, Array]:
    """Return the coefficients, and the Hessian before the last step."""
    from scipy.special import expit

    signs, coefficients = 1 - 2 * labels, np.zeros(len(penalty))
    logits, loss = np.zeros(len(p)), np.log(2)
    for _ in range(_MAX_NEWTON_STEPS):
        errors = expit(signs * logits)  # each row's probability of the other label
        gradient = (p * signs * errors) @ basis + penalty * coefficients
        scaled = basis * np.sqrt(p * errors * (1 - errors))[:, None]
        hessian = scaled.T @ scaled
        damping = 1e-15 * hessian.trace()
        hessian += np.diag(penalty)
        step = np.linalg.solve(hessian + damping * np.eye(len(hessian)), -gradient)
        direction, slope = basis @ step, gradient @ step
        # Backtrack to Armijo's condition, relaxed by the rounding error of the loss.
        for length in 0.5 ** np.arange(30):
            new_loss = p @ np.logaddexp(0, signs * (logits + length * direction))
            new_loss += penalty @ (coefficients + length * step) ** 2 / 2
            if new_loss <= loss * (1 + 1e-13) + 1e-4 * length * slope:
                break
        logits, coefficients = logits + length * direction, coefficients + length * step
        loss = new_loss
        if max(np.abs(gradient).max(), -slope / 2) <= _NEWTON_TOLERANCE:
            break
    return coefficients, hessian
