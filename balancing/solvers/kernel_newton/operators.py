"""The kernel matrix K of the source's points, exact or sketched, and the linear systems in it.

Both operators have the same interface:

- `mean_embedding` is Σ q_j·k(x, z_j) at each source point x, over the points z_j that only the
  target has.
- `multiply_vector` multiplies by K.
- `build_system` builds K[free, free] + diag(shift). Unless `prefer_iterative` is set, the system is
  factorized whenever it fits in memory.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from balancing.data.standardized_matrix import compute_weighted_gram
from balancing.solvers.kernel_newton.factorization import CholeskyFactorization
from balancing.solvers.kernel_newton.quadratic import GramOperator, KernelQuadratic
from balancing.utils.arrays import Array, Index
from balancing.utils.memory import fits_in_memory, should_cache

type KernelOperator = SketchOperator | ExactOperator

# Up to these sizes, Cholesky factorization is faster than conjugate gradients.
_MAX_DIRECT_SIZE, _MAX_ILL_CONDITIONED_DIRECT_SIZE = 400, 1000


@dataclass(frozen=True, eq=False)
class LinearSystem:
    """A positive definite system, to be solved directly or by conjugate gradients.

    Attributes:
        apply_inverse: Solves for a matrix of right-hand sides. It is exact if `multiply_vector` is
            None, and otherwise a preconditioner.
        multiply_vector: The matrix-vector product, for conjugate gradients.
        max_iterations: The number of products that cost as much as a factorization.
        is_single_precision: Whether single-precision products are accurate enough.
    """

    apply_inverse: Callable[[Array], Array]
    multiply_vector: Callable[[Array], Array] | None = None
    max_iterations: int = 0
    is_single_precision: bool = False


class SketchOperator:
    """The low-rank plus diagonal approximation K ≈ L·L′ + diag(residual).

    It defines a cheap initial problem, and then preconditions the systems in K.

    References:
        Cutajar, Osborne, Cunningham and Filippone (2016), Preconditioning Kernel Matrices.
        Hager (1989), Updating the Inverse of a Matrix.
    """

    def __init__(self, quadratic: KernelQuadratic) -> None:
        source_count = len(quadratic.source_q)
        self._features = quadratic.sketch.features[:source_count]
        residual = quadratic.sketch.residual[:source_count]
        # A pivot's residual is 0. The floor keeps those rows from dominating the inverse.
        self.residual = np.maximum(residual, residual.mean() / 2)
        self.mean_embedding = quadratic.compute_sketched_embedding()
        self._weights = np.zeros(source_count)
        self._gram = np.zeros((self._features.shape[1],) * 2)  # L′·diag(weights)·L

    def multiply_vector(self, vector: Array, single_precision: bool = False) -> Array:
        return self._features @ (vector @ self._features) + self.residual * vector

    def build_system(
        self, free: Index, shift: Array, prefer_iterative: bool, tolerance: float = 0.0
    ) -> LinearSystem:
        """Invert the system by the Woodbury identity.

        With W = diag(shift + residual)⁻¹, the inverse is W − W·L·(I + L′·W·L)⁻¹·L′·W. An entry of W
        whose relative change since the last call is at most `tolerance` may keep its old value.
        """
        from scipy.linalg.lapack import dpotrf, dpotrs

        new_weights = np.zeros_like(self._weights)
        new_weights[free] = 1 / (shift + self.residual[free])
        self._update_weights(new_weights, tolerance)
        capacitance = self._gram.copy()
        capacitance.flat[:: len(capacitance) + 1] += 1 + 1e-13 * capacitance.diagonal()
        factor = dpotrf(capacitance.T, lower=True, overwrite_a=True, clean=False)[0]
        weights, features, rows = self._weights[free, None], self._features, free
        if 2 * len(free) < len(features):
            features, rows = features[free], np.arange(len(free))

        def apply_inverse(rhs: Array) -> Array:
            padded = np.zeros((len(features), rhs.shape[1]))
            padded[rows] = rhs = weights * rhs
            correction = features @ dpotrs(factor, features.T @ padded, lower=True)[0]
            return rhs - weights * correction[rows]

        return LinearSystem(apply_inverse)

    def _update_weights(self, new: Array, tolerance: float) -> None:
        """Update L′·W·L in the rows whose weight changed, or recompute it.

        It is recomputed if over a third of the rows changed, or if an old weight is so large that
        subtracting its row would leave a large cancellation error.
        """
        old = self._weights
        changed = np.flatnonzero(np.abs(new - old) > tolerance * np.maximum(new, old))
        if 3 * len(changed) > np.count_nonzero(new) or old.max() * len(old) > 1e9:
            self._weights, self._gram = new, compute_weighted_gram(self._features, new)
        elif len(changed):
            rows = self._features[changed]
            self._gram += (rows.T * (new - old)[changed]) @ rows
            old[changed] = new[changed]


class ExactOperator:
    """The exact kernel matrix, with a sketch as the preconditioner of large systems."""

    def __init__(self, quadratic: KernelQuadratic, gram: GramOperator) -> None:
        self.mean_embedding = quadratic.mean_embedding
        self._quadratic, self._gram = quadratic, gram
        self._float32_error = 6e-8 * float(quadratic.diagonal.max())
        self.factorization: CholeskyFactorization | None = None

    @cached_property
    def sketch(self) -> SketchOperator:
        return SketchOperator(self._quadratic)

    def multiply_vector(self, vector: Array, single_precision: bool = False) -> Array:
        return self._gram.multiply_vector(vector, single_precision)

    def build_system(self, free: Index, shift: Array, prefer_iterative: bool) -> LinearSystem:
        from scipy.linalg.blas import dsymv

        if not (size := len(free)):
            return LinearSystem(np.copy)
        if self.factorization:
            if inverse := self.factorization.make_updated_inverse(free, shift):
                return LinearSystem(inverse)
            self.factorization = None
        can_factorize = fits_in_memory(16.0 * size * size)
        if can_factorize and not (prefer_iterative and self._is_large_system(shift)):
            self.factorization = CholeskyFactorization(self._gram, free, shift)
            return LinearSystem(self.factorization.apply_inverse)
        is_single_precision = bool((self._float32_error / shift).sum() < 10)
        # Products with a copy of a small submatrix are faster than padded products with K.
        is_small = size < (0.25 if is_single_precision else 0.6) * len(self.mean_embedding)
        should_copy = is_small and should_cache(8.0 * size * size)
        submatrix = self._gram.extract_submatrix(free).T if should_copy else None

        def multiply_vector(x: Array) -> Array:
            if submatrix is None:
                return self._gram.multiply_submatrix(free, x, is_single_precision) + shift * x
            return dsymv(1.0, submatrix, x) + shift * x

        precondition = self.sketch.build_system(free, shift, False, tolerance=0.3).apply_inverse
        max_iterations = size // 25 + 10 if can_factorize else 1000
        return LinearSystem(precondition, multiply_vector, max_iterations, is_single_precision)

    def _is_large_system(self, shift: Array) -> bool:
        residual = self.sketch.residual.mean()
        # Under χ² all shifts are equal, and one factor serves several steps.
        is_ill_conditioned = shift.min() < 0.1 * residual or shift.max() < residual
        max_size = _MAX_ILL_CONDITIONED_DIRECT_SIZE if is_ill_conditioned else _MAX_DIRECT_SIZE
        return len(shift) > max_size


def solve_penalized_cg(
    system: LinearSystem,
    rhs: Array,
    a: Array,
    preconditioned_a: Array,
    x: Array,
    tolerance: float,
    column_ridges: Array,
) -> tuple[Array, Array, bool]:
    """Like `solve_projected_cg`, with A′·x − column_ridges·y fixed in place of A′·x.

    That is the same problem with one more unknown for each column, √column_ridges·y, whose block
    of the system is the identity.
    """
    if not column_ridges.any():
        return solve_projected_cg(system, rhs, a, preconditioned_a, x, tolerance)
    size, multiply_vector = len(x), system.multiply_vector
    assert multiply_vector is not None
    extended = LinearSystem(
        lambda v: np.vstack([system.apply_inverse(v[:size]), v[size:]]),
        lambda v: np.append(multiply_vector(v[:size]), v[size:]),
        system.max_iterations,
    )
    # The ridges can differ by many orders of magnitude, so the columns are equilibrated.
    scale = 1 / np.sqrt(np.einsum("ij,ij->j", a, preconditioned_a) + column_ridges + 1e-300)
    block, zeros = -np.diag(np.sqrt(column_ridges)), np.zeros(len(scale))
    a, preconditioned_a = (np.vstack([matrix, block]) * scale for matrix in (a, preconditioned_a))
    x, y, has_converged = solve_projected_cg(
        extended, np.append(rhs, zeros), a, preconditioned_a, np.append(x, zeros), tolerance
    )
    return x[:size], scale * y, has_converged


def solve_projected_cg(
    system: LinearSystem, rhs: Array, a: Array, preconditioned_a: Array, x: Array, tolerance: float
) -> tuple[Array, Array, bool]:
    """Solve system·x + A·y = rhs with A′·x fixed, by projected preconditioned conjugate gradients.

    Args:
        system: A system of size n that has `multiply_vector`.
        rhs: The right-hand side, of shape (n,).
        a: The matrix A of the equality constraints, of shape (n, k).
        preconditioned_a: `system.apply_inverse(a)`.
        x: The initial point, of shape (n,), which fixes A′·x.
        tolerance: The required reduction of the residual, in the preconditioner's norm.

    Returns:
        x, the multipliers y, and whether `tolerance` was met within `system.max_iterations`.

    References:
        Gould, Hribar and Nocedal (2001), On the Solution of Equality Constrained Quadratic
        Programming Problems Arising in Optimization.
    """
    assert system.multiply_vector is not None
    to_multipliers = np.linalg.pinv(a.T @ preconditioned_a, rtol=1e-13) @ preconditioned_a.T
    residual = rhs - system.multiply_vector(x)
    y = np.zeros(a.shape[1])
    direction, squared_norm, threshold = np.zeros_like(x), np.inf, None
    for _ in range(system.max_iterations):
        y_step = to_multipliers @ residual
        y += y_step
        residual -= a @ y_step
        preconditioned = system.apply_inverse(residual[:, None])[:, 0]
        squared_norm, previous = float(residual @ preconditioned), squared_norm
        threshold = tolerance**2 * squared_norm if threshold is None else threshold
        if squared_norm <= threshold:
            return x, y, True
        direction = preconditioned + squared_norm / previous * direction
        product = system.multiply_vector(direction)
        length = squared_norm / float(direction @ product)
        x = x + length * direction
        residual -= length * product
    return x, y, False
