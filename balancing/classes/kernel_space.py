"""The RKHS class on two samples, through the Gram matrix or a complete Cholesky factor of it."""

import math
from dataclasses import astuple, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from balancing.classes.empirical import DualFunction, EmpiricalClass, IPMValue, ValueBall
from balancing.classes.feature_space import PROGRAM_BYTES_PER_ENTRY, FeatureSpaceClass
from balancing.data.matrix import Vector
from balancing.data.standardized_matrix import StandardizedMatrix
from balancing.data.support import Support
from balancing.kernels.algebra import Kernel
from balancing.kernels.gram import FullGram, Gram
from balancing.kernels.pivoted_cholesky import CholeskyFactor, factorize_kernel
from balancing.kernels.probe import GramProbe
from balancing.kernels.tiles import (
    KernelExpansion,
    compute_kernel_matrix,
    compute_quadratic_form,
    multiply_kernel,
)
from balancing.kernels.validation import make_kernel_error
from balancing.utils.arrays import Array
from balancing.utils.progress import track_stage
from balancing.utils.statement import Statement
from balancing.utils.unique_rows import group_rows

if TYPE_CHECKING:
    import cvxpy as cp

# The residual of a factor's diagonal is computed with about this relative rounding error.
_MIN_RELATIVE_RESIDUAL = 1e-14
_MIN_TARGET_POINTS = 5000
_INFEASIBILITY_CAUSE = "no feasible weights match the target's mean embedding in float64 precision"


def select_sketch_points(support: Support) -> Array:
    """Return all the source's points, and the target's unless they are far more."""
    return support.points[: support.source_count + max(support.source_count, _MIN_TARGET_POINTS)]


def _make_ipm_value(value: float, scale: float, error_bound: float, sup_norm: float) -> IPMValue:
    """`sup_norm` is the largest value on the points of any function in the class."""
    relative_error = (math.hypot(value, error_bound) - value) / sup_norm
    return IPMValue(value, value / scale, error_bound, relative_error)


class FactoredRKHS(FeatureSpaceClass):
    """The RKHS class for K = L·L′, which is the linear class on the rows of L."""

    is_rounding_limited = True

    def __init__(
        self, support: Support, kernel: Kernel, factor: CholeskyFactor, radius: float
    ) -> None:
        rows, p = factor.features, support.groups.probabilities
        features = StandardizedMatrix(rows[: support.source_count], p, rows, support.q)
        super().__init__(features, support.groups, radius, 2)
        self._support, self._kernel, self._factor, self._radius = support, kernel, factor, radius
        squared_norms = np.einsum("ij,ij->i", rows, rows)
        self._errors = errors = kernel.bound_errors(support.points)
        if not errors.is_single_precision:
            self._errors = replace(errors, rounding=errors.rounding + factor.residual)
        self._sup_norm = radius * (math.sqrt(squared_norms.max()) or 1.0)

    def compute_ipm(self, r: Vector, measurement_cache: object = None) -> IPMValue:
        value = self.compute_imbalance_norm(self.compute_imbalance(r))
        nu = self._support.compute_imbalance(r)
        error_bound = self._errors.bound_norm_error(nu)
        if self._errors.is_single_precision:
            # The residual's diagonal would give a bound hundreds of times its effect on the IPM².
            squared_norm = compute_quadratic_form(self._kernel, self._support.points, nu)
            error_bound = math.sqrt(
                error_bound**2 + abs(squared_norm - (value / self._radius) ** 2)
            )
        return _make_ipm_value(value, self.scale, self._radius * error_bound, self._sup_norm)

    def _make_extension(self, coefficients: Array) -> KernelExpansion:
        from scipy.linalg import solve_triangular

        pivots = self._factor.pivots
        unscaled = (coefficients / self.features.scale)[: len(pivots)]
        triangle = self._factor.features[pivots, : len(pivots)]
        alpha = solve_triangular(triangle, unscaled, trans="T", lower=True, check_finite=False)
        intercept = self.features.standardize(np.zeros(len(coefficients))) @ coefficients
        return KernelExpansion(self._kernel, self._support.points[pivots], alpha, float(intercept))

    def _compute_features(self, points: Array) -> Array:
        """The rows of a target that became one virtual point are not among the factor's rows."""
        from scipy.linalg import solve_triangular

        factor, pivots = self._factor, self._factor.pivots
        indices = self._support.find_points(points)
        features = factor.features[indices]
        if len(pivots) and (is_missing := indices < 0).any():
            centers = self._support.points[pivots]
            values = compute_kernel_matrix(self._kernel, centers, points[is_missing])
            features[is_missing] = solve_triangular(factor.features[pivots], values, lower=True).T
        return features

    def build_value_ball(self, points: Array, radius: cp.Expression) -> ValueBall:
        """Add a feature for each point and the target, so that the ball contains that of K.

        The span of a truncated factor L would meet another subspace only in 0. The residual
        K − L·L′ is positive semidefinite, so it is at most its diagonal times its order.
        """
        import cvxpy as cp
        from scipy.sparse import csr_array, hstack

        indices, first_rows = group_rows(points)
        features = self._compute_features(points[first_rows])
        diagonal = self._kernel.compute_diagonal(points[first_rows])
        residual = (len(features) + 1) * (diagonal - np.einsum("ij,ij->i", features, features))
        lengths = np.sqrt(np.maximum(residual, _MIN_RELATIVE_RESIDUAL * diagonal))
        entries = lengths[indices], (np.arange(len(points)), indices)
        extra_features = csr_array(entries, shape=(len(points), len(lengths) + 1))
        values = hstack([csr_array(features[indices]), extra_features], format="csr")
        mean = (self.features.target_mean + self._compute_intercepts()) * self.features.scale
        target = np.concatenate([mean, 0 * lengths, [lengths.max()]])
        coefficients = cp.Variable(len(target))
        constraint = cp.norm2(coefficients) <= self._radius / self.scale * radius
        return ValueBall(Statement(coefficients, [constraint]), values, target, 0 * target)

    def describe_infeasibility(self, r: Vector) -> str:
        return _INFEASIBILITY_CAUSE


class EmpiricalRKHS(EmpiricalClass):
    """The RKHS class through the Gram matrix of the source's points.

    Points that occur only in the target enter through their mean embedding m = Σ q·k(·, z).
    """

    is_rounding_limited = True

    def __init__(
        self,
        support: Support,
        kernel: Kernel,
        estimate: GramProbe | CholeskyFactor,
        rank: int,
        radius: float,
    ) -> None:
        """`estimate` gives the scale of the Gram matrix, and `rank` is that of `sketch`."""
        self.support, self.groups = support, support.groups
        self.kernel, self.radius = kernel, radius
        self._estimate, self._sketch_rank = estimate, rank
        self.diagonal = kernel.compute_diagonal(support.points)
        self._errors = kernel.bound_errors(support.points)
        if isinstance(estimate, GramProbe):
            self.variance, self.residual_variance = astuple(estimate)
        else:
            mean, diagonal = estimate.features.mean(axis=0), self.diagonal[: len(estimate.features)]
            self.variance = max(float(diagonal.mean() - mean @ mean), 1e-300)
            self.residual_variance = 0.0
        self.scale = radius * math.sqrt(self.variance)
        self.source_q = support.q[: support.source_count]
        self._full_gram = FullGram(kernel, support.points[: support.source_count])

    @cached_property
    def sketch(self) -> CholeskyFactor:
        """A partial factor on `select_sketch_points`, which only some solves need."""
        factor, rank = self._estimate, self._sketch_rank
        if isinstance(factor, CholeskyFactor) and (
            factor.is_complete or len(factor.pivots) >= rank
        ):
            return factor
        return factorize_kernel(self.kernel, select_sketch_points(self.support), rank)

    def make_gram(self) -> Gram:
        """Return the Gram operator of the source's points, with a row cache for one solve."""
        return Gram(self._full_gram)

    def compute_sketched_embedding(self) -> Array:
        """Approximate `mean_embedding` with the low-rank kernel of `sketch`."""
        from scipy.linalg import solve_triangular

        n, points, q = self.support.source_count, self.support.points, self.support.q
        features, pivots = self.sketch.features, self.sketch.pivots
        mean, omitted = q[n : len(features)] @ features[n:], slice(len(features), None)
        if len(features) < len(points) and len(pivots):
            pivot_values = multiply_kernel(self.kernel, points[pivots], points[omitted], q[omitted])
            mean += solve_triangular(features[pivots], pivot_values, lower=True)
        return features[:n] @ mean

    @cached_property
    @track_stage("Embedding the target")
    def mean_embedding(self) -> Array:
        """The values of m on the source's points."""
        n, points = self.support.source_count, self.support.points
        return multiply_kernel(self.kernel, points[:n], points[n:], self.support.q[n:])

    @cached_property
    @track_stage("Embedding the target")
    def _squared_embedding_norm(self) -> float:
        """‖m‖² in the RKHS."""
        n = self.support.source_count
        return compute_quadratic_form(self.kernel, self.support.points[n:], self.support.q[n:])

    def make_expansion(self, alpha: Array, beta: float, gram: Gram) -> DualFunction:
        """Return the function g = Σ alpha·k(·, source points) + beta·m."""
        n, q = self.support.source_count, self.support.q
        product = gram.multiply_vector(alpha)
        source_values = product + beta * self.mean_embedding
        squared_norm, inner_product = self._add_embedding(alpha, beta, float(alpha @ product))
        coefficients = np.append(alpha, beta * q[n:])
        nonzero = np.flatnonzero(coefficients)
        g = KernelExpansion(self.kernel, self.support.points[nonzero], coefficients[nonzero])
        norm = math.sqrt(squared_norm) / self.radius
        return DualFunction(source_values, float(q[:n] @ source_values) + inner_product, norm, g)

    def compute_ipm(self, r: Vector, measurement_cache: Gram | None = None) -> IPMValue:
        nu = self.support.compute_imbalance(r)
        alpha, gram = nu[: self.support.source_count], measurement_cache or self.make_gram()
        form = gram.compute_quadratic_form(alpha, self.diagonal[: len(alpha)])
        squared_norm = self._add_embedding(alpha, 1.0, form)[0]
        value = self.radius * math.sqrt(squared_norm)
        error_bound = self.radius * self._errors.bound_norm_error(nu)
        sup_norm = self.radius * math.sqrt(self.diagonal.max())
        return _make_ipm_value(value, self.scale, error_bound, sup_norm)

    def compute_witness(self, r: Vector) -> DualFunction:
        alpha = self.support.compute_imbalance(r)[: self.support.source_count]
        embedding = self.make_expansion(alpha, 1.0, self.make_gram())
        return embedding.rescale(1 / embedding.norm if embedding.norm else 0.0)

    def _add_embedding(self, alpha: Array, beta: float, form: float) -> tuple[float, float]:
        """Return ‖g‖² and ⟨g, m⟩ for the g of `make_expansion`, given the `form` alpha′·K·alpha.

        The latter is the part of E_Q g from the points that occur only in the target.
        """
        cross_term = float(alpha @ self.mean_embedding)
        inner_product = cross_term + beta * self._squared_embedding_norm
        squared_norm = form + beta * (cross_term + inner_product)
        if squared_norm < 0:
            coefficients = np.append(alpha, beta * self.support.q[len(alpha) :])
            error_bound = self._errors.bound_norm_error(coefficients)
            if squared_norm < -1e-8 * self._bound_norm(coefficients) ** 2 - 4 * error_bound**2:
                raise make_kernel_error(self.kernel)
        return max(squared_norm, 0.0), inner_product

    def _bound_norm(self, coefficients: Array) -> float:
        """Bound the RKHS norm of Σ coefficients·k(·, points) by the triangle inequality."""
        return float(np.abs(coefficients) @ np.sqrt(self.diagonal))

    def describe_infeasibility(self, r: Vector) -> str:
        return _INFEASIBILITY_CAUSE

    @cached_property
    def _factored_class(self) -> FactoredRKHS:
        points = self.support.points
        size = float(PROGRAM_BYTES_PER_ENTRY) * len(points) ** 2
        self._check_program_memory(size, f"the kernel matrix of {len(points):,} distinct rows")
        factor = factorize_kernel(self.kernel, points, len(points))
        return FactoredRKHS(self.support, self.kernel, factor, self.radius)

    def build_cvxpy_form(self, signed: bool) -> FactoredRKHS:
        return self._factored_class
