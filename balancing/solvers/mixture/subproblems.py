"""The problem at a fixed mixture: minimize Σ c·δ² / 2 + D, over the leaves' IPMs δ.

At its solution a leaf's dual function has the norm μ = c·δ. The coefficient of one of its features
therefore has the ridge penalty 1 / (c·ipm_per_std²).
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NoReturn, cast

import numpy as np

from balancing.classes.empirical import DualFunction, EmpiricalClass
from balancing.classes.feature_space import FeatureSpaceClass
from balancing.classes.linear import Linear, LinearFunction
from balancing.data.standardized_matrix import StandardizedMatrix, compute_weighted_gram
from balancing.formulations import SquaredIPMPenalty
from balancing.solvers.constraints import ConstraintBlock
from balancing.solvers.feature_newton.solver import FeatureNewtonSolver
from balancing.solvers.kernel_newton.method import KernelNewtonMethod
from balancing.solvers.mixture.decomposition import Decomposition
from balancing.solvers.mixture.mixed_kernel import MappedKernel, MixedKernel
from balancing.solvers.problem_data import ProblemData
from balancing.utils.arrays import Array

# An interior-point solution is about this far from an active bound.
_BOUND_TOLERANCE = 1e-9
# After a relative change this small, further Newton steps cost less than a new Cholesky factor.
_FACTOR_TOLERANCE = 0.02


@dataclass(frozen=True, eq=False)
class MixtureSolution:
    """The solution of a `Subproblem`.

    Attributes:
        coefficients: Each leaf's c.
        norms: Each leaf's μ.
        ratio: The ratio of each group of rows.
        multipliers: Those of the problem's linear constraints.
        beta: The coefficients of the features.
        kernel_functions: The dual function of each kernel part.
    """

    coefficients: Array
    norms: Array
    ratio: Array
    multipliers: Array
    beta: Array
    kernel_functions: list[DualFunction]

    @property
    def ipms(self) -> Array:
        return self.norms / self.coefficients


class Subproblem(ABC):
    """Each solve starts from the previous solution."""

    def __init__(self, data: ProblemData, parts: Decomposition) -> None:
        self._parts, self._constraints, groups = parts, data.constraints, parts.groups
        self._p, self._divergence = groups.probabilities[:], data.divergence
        if groups.first_row_indices is not None:
            self._divergence = data.divergence.take_rows(groups.first_row_indices)
        self._features = groups.take_group_values(parts.features)
        self._kernels: list[MappedKernel] = []

    @property
    def grams(self) -> dict[EmpiricalClass, object]:
        """The Gram operator of each kernel part's class."""
        return {kernel.rkhs: kernel.gram for kernel in self._kernels}

    @abstractmethod
    def solve_mixture(self, coefficients: Array, use_loose_tolerance: bool) -> MixtureSolution: ...

    @abstractmethod
    def _compute_sensitivity(self, solution: MixtureSolution, columns: Array) -> Array:
        """Return the derivative of columns′·r in x, if columns·x is added to the dual values."""

    def _compute_norms(self, beta: Array) -> Array:
        """Return the μ of the feature leaves, and 0 for the others."""
        parts = self._parts
        squares = (beta / parts.ipm_per_std) ** 2
        return np.sqrt(np.bincount(parts.feature_leaves, squares, parts.leaf_count))

    def compute_hessian(self, solution: MixtureSolution) -> Array:
        """Return −∂δ/∂μ at the last `solution`, by implicit differentiation.

        Let the columns of G be the kernel leaves' dual functions, let A hold the constraints and
        the features, and let R be the derivative of r in the dual values. A change in a leaf's
        log c adds its column of G to the dual values, or scales its ridge penalty Λ. With
        V = −A′·R·G for the former and Λ·β for the latter, diag(μ·δ)·∂log μ/∂log c is

            V′·(A′·R·A + Λ)⁻¹·V, plus diag(μ·δ) − G′·R·G between the kernel leaves.

        Each function is divided by √(μ·δ) first, since the leaves differ greatly in size.
        """
        parts, constraints, c = self._parts, self._constraints, solution.coefficients
        sizes = np.maximum(solution.norms / np.sqrt(c), 1e-150)
        leaves, count = parts.kernel_leaves, len(self._kernels)
        triples = zip(self._kernels, solution.kernel_functions, sizes[leaves], strict=True)
        functions = [kernel.pull_back(g.source_values[:]) / size for kernel, g, size in triples]
        is_active = (solution.multipliers != 0) | (constraints.lower == constraints.upper)
        active = parts.groups.take_group_values(constraints.matrix)[:, is_active]
        columns = np.column_stack([*functions, np.ones(len(self._p)), active, self._features])
        sensitivity = self._compute_sensitivity(solution, columns)

        system = sensitivity[count:, count:]
        indices = np.arange(1 + active.shape[1], len(system))
        ridges = 1 / (c[parts.feature_leaves] * parts.ipm_per_std**2)
        system[indices, indices] += ridges
        v = np.zeros((len(system), len(c)))
        v[:, leaves] = -sensitivity[count:, :count]
        v[indices, parts.feature_leaves] = ridges * solution.beta / sizes[parts.feature_leaves]
        scale = 1 / np.sqrt(system.diagonal() + 1e-300)[:, None]
        system = scale * system * scale.T
        np.fill_diagonal(system, 1 + 1e-14)
        elasticity = (scale * v).T @ np.linalg.solve(system, scale * v)
        elasticity[np.ix_(leaves, leaves)] += np.eye(count) - sensitivity[:count, :count]
        # A leaf whose function is 0 has an IPM of 0 at every c.
        elasticity[np.diag(solution.norms == 0)] = 1.0
        inverse = _invert_positive_definite(elasticity)
        np.fill_diagonal(inverse, np.maximum(inverse.diagonal() - 1, 0.0))
        return inverse / np.sqrt(np.outer(c, c))


def _invert_positive_definite(matrix: Array) -> Array:
    """Invert a symmetric matrix, after replacing its eigenvalues by their absolute values."""
    scale = 1 / np.sqrt(np.abs(matrix.diagonal()) + 1e-100)
    eigenvalues, vectors = np.linalg.eigh(matrix * np.outer(scale, scale))
    vectors *= scale[:, None]
    return (vectors / np.maximum(np.abs(eigenvalues), 1e-14)) @ vectors.T


class KernelSubproblem(Subproblem):
    """Kernel Newton on the mixed kernel, with the features as penalized constraint columns."""

    def __init__(self, data: ProblemData, parts: Decomposition) -> None:
        super().__init__(data, parts)
        # A Newton step on the joined sketches costs the square of their total rank.
        fraction = 1 / math.sqrt(len(parts.kernel_parts))
        self._kernels = [MappedKernel(part, parts.groups, fraction) for part in parts.kernel_parts]
        means, ones = parts.target_means, np.ones(len(parts.target_means))
        block = ConstraintBlock(parts.features, means, means, ones, ones)
        self._method = KernelNewtonMethod(self._divergence, data.constraints.append_block(block))
        self._mixture = self._factorized_weights = np.zeros(1)

    def solve_mixture(self, coefficients: Array, use_loose_tolerance: bool) -> MixtureSolution:
        parts, kernels, count = self._parts, self._kernels, len(self._constraints)
        weights = coefficients[parts.kernel_leaves] * [kernel.ipm_factor**2 for kernel in kernels]
        # The mixed kernel has unit variance, so that continuation in the ridge follows its size.
        ridge = 1 / float(weights @ [kernel.variance for kernel in kernels])
        terms = list(zip(ridge * weights, kernels, strict=True))
        ridges = 1 / (ridge * coefficients[parts.feature_leaves] * parts.ipm_per_std**2)
        self._set_mixture(MixedKernel(terms, parts.groups), np.append(np.zeros(count), ridges))
        state, ratio = self._method.solve_ridge(ridge, use_loose_tolerance)
        r, beta = -state.ridge * state.alpha, state.multipliers[1 + count :]
        functions = [kernel.embed_imbalance(r, weight / state.ridge) for weight, kernel in terms]
        norms = self._compute_norms(beta)
        pairs = zip(functions, parts.kernel_parts, strict=True)
        norms[parts.kernel_leaves] = [g.norm / part.factor for g, part in pairs]
        multipliers = state.multipliers[1 : 1 + count]
        coefficients = coefficients * (ridge / state.ridge)
        return MixtureSolution(coefficients, norms, ratio, multipliers, beta, functions)

    def _set_mixture(self, kernel: MixedKernel, column_ridges: Array) -> None:
        """Keep the method's extrapolation if nothing changed, and its factor if K barely did."""
        weights = np.array([weight for weight, _ in kernel.terms])
        mixture = np.append(weights, column_ridges)
        if np.allclose(mixture, self._mixture, rtol=1e-13, atol=0):
            return
        is_near = np.allclose(weights, self._factorized_weights, _FACTOR_TOLERANCE, 1e-10)
        self._method.set_quadratic(kernel, column_ridges, _FACTOR_TOLERANCE * is_near)
        self._mixture = mixture
        if not is_near:
            self._factorized_weights = weights

    def _compute_sensitivity(self, solution: MixtureSolution, columns: Array) -> Array:
        return self._method.compute_sensitivity(columns)


class _StackedFeatures(FeatureSpaceClass):
    """The linear class whose rows are the features themselves."""

    def _make_extension(self, coefficients: Array) -> LinearFunction:
        return LinearFunction(Linear(), self.features.standardize, coefficients)

    def _compute_features(self, points: Array) -> Array:
        return points

    def describe_infeasibility(self, r: object) -> NoReturn:
        raise NotImplementedError("A penalized problem is always feasible.")


class FeatureSubproblem(Subproblem):
    """Feature Newton on all parts' features, each weighted by the root of its leaf's c."""

    def __init__(self, data: ProblemData, parts: Decomposition) -> None:
        super().__init__(data, parts)
        features = StandardizedMatrix(self._features, self._p, parts.target_means[None], np.ones(1))
        self._class = _StackedFeatures(features, parts.groups, 1.0, 2)
        self._solver = FeatureNewtonSolver(replace(data, empirical_class=self._class))

    def solve_mixture(self, coefficients: Array, use_loose_tolerance: bool) -> MixtureSolution:
        parts, scale = self._parts, self._class.features.scale
        weights = np.sqrt(coefficients[parts.feature_leaves]) * parts.ipm_per_std * scale
        self._class.ipm_per_std, self._class.scale = weights, float(weights.max())
        self._solver.use_loose_tolerance = use_loose_tolerance
        iterate = self._solver.solve_formulation(SquaredIPMPenalty(2.0))
        pair = iterate.build_pair()
        beta = cast(LinearFunction, pair.function.extension).coefficients / scale
        norms = self._compute_norms(beta)
        return MixtureSolution(coefficients, norms, iterate.ratio[:], pair.multipliers, beta, [])

    def _compute_sensitivity(self, solution: MixtureSolution, columns: Array) -> Array:
        ratio, (lower, upper) = solution.ratio, self._divergence.domain
        is_free = np.minimum(ratio - lower, upper - ratio) > _BOUND_TOLERANCE
        return compute_weighted_gram(columns, is_free * self._p * self._divergence.curvature(ratio))
