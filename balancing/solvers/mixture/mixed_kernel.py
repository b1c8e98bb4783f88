"""The quadratic Σ weight·‖ν‖² of several kernel parts, on their common groups of rows.

A part's imbalance on its own source points is ν = q − A·r, where A has one nonzero entry for each
group that the part involves. So the mixed Gram matrix is Σ weight·A′·K·A. It is never stored: each
product uses the parts' own Gram operators, which the certificate then reuses.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from balancing.classes.empirical import DualFunction
from balancing.classes.kernel_space import EmpiricalRKHS
from balancing.data.support import RowGroups, sum_by_index
from balancing.kernels.pivoted_cholesky import CholeskyFactor
from balancing.solvers.mixture.decomposition import Part
from balancing.utils.arrays import Array, Index, make_row_slices
from balancing.utils.threads import map_parallel


class _Sketch(NamedTuple):
    features: Array
    residual: Array
    embedding: Array


class MappedKernel:
    """One part's term of the quadratic, with weight 1.

    Attributes:
        ipm_factor: The part's IPM divided by ‖ν‖.
        embedding: The values on the groups of the embedding of ν at r = 0.
    """

    def __init__(self, part: Part[EmpiricalRKHS], groups: RowGroups, rank_fraction: float) -> None:
        rkhs = self.rkhs = part.function_class
        self.gram, self.ipm_factor = rkhs.make_gram(), part.factor * rkhs.radius
        points, coefficients = part.locate_rows()
        rows = slice(None) if groups.first_row_indices is None else groups.first_row_indices
        self._points, self._coefficients = points[rows], coefficients[rows]
        self._is_ordered = bool((np.diff(self._points[self._coefficients != 0]) > 0).all())
        self._q = rkhs.source_q
        if part.term_map is not None:
            self._q = self._q - rkhs.groups.sum_by_group(part.term_map.offset)
        squares = self._coefficients**2
        self.variance = rkhs.variance * float(squares.mean())
        self.residual_variance = rkhs.residual_variance * float(squares.mean())
        self.diagonal = squares * rkhs.diagonal[self._points]
        self.embedding = self.pull_back(self.gram.multiply_vector(self._q) + rkhs.mean_embedding)
        self._rank_fraction = rank_fraction

    @cached_property
    def sketch(self) -> _Sketch:
        """The leading `rank_fraction` of the columns of the part's sketch, on the groups."""
        sketch, q, count = self.rkhs.sketch, self.rkhs.support.q, len(self._q)
        rank = math.ceil(self._rank_fraction * sketch.features.shape[1])
        features, dropped = sketch.features[:, :rank], sketch.features[:count, rank:]
        residual = sketch.residual[:count] + np.einsum("ij,ij->i", dropped, dropped)
        # The target's points that the sketch covers represent the others.
        covered = q[count : len(features)]
        covered = covered * (np.abs(q[count:]).sum() / (np.abs(covered).sum() or 1.0))
        mean = np.append(self._q, covered) @ features
        return _Sketch(
            self._coefficients[:, None] * features[self._points],
            self._coefficients * self.pull_back(residual),
            self.pull_back(features[:count] @ mean + residual * self._q),
        )

    def pull_back(self, values: Array) -> Array:
        """Return A′·values."""
        return self._coefficients * values[self._points]

    def _push_forward(self, r: Array) -> Array:
        """Return A·r."""
        return sum_by_index(self._points, self._coefficients * r, len(self._q))

    def embed_imbalance(self, r: Array, factor: float) -> DualFunction:
        """Return `factor` times the embedding of ν, as a function of the part's class."""
        alpha = factor * (self._q - self._push_forward(r))
        return self.rkhs.make_expansion(alpha, factor, self.gram)

    def multiply_vector(self, v: Array, single_precision: bool) -> Array:
        return self.pull_back(self.gram.multiply_vector(self._push_forward(v), single_precision))

    def multiply_submatrix(self, indices: Index, x: Array, single_precision: bool) -> Array:
        positions, coefficients, points, inverse = self._select_groups(indices)
        product = np.zeros(len(x))
        if len(points):
            v = coefficients * x[positions]
            v = v if inverse is None else sum_by_index(inverse, v)
            values = self.gram.multiply_submatrix(points, v, single_precision)
            product[positions] = coefficients * (values if inverse is None else values[inverse])
        return product

    def add_submatrix(self, indices: Index, weight: float, total: Array) -> None:
        """Add the lower triangle of weight·(A′·K·A)[indices, indices] to that of `total`."""
        positions, coefficients, points, inverse = self._select_groups(indices)
        if not len(points):
            return
        block = self.gram.extract_submatrix(points)
        if inverse is not None:
            block = (np.tril(block) + np.tril(block, -1).T)[inverse][:, inverse]
        block *= weight * coefficients
        block *= coefficients[:, None]
        span = slice(positions[0], positions[-1] + 1)
        is_contiguous = span.stop - span.start == len(positions)
        total[(span, span) if is_contiguous else np.ix_(positions, positions)] += block

    def add_rows(self, indices: Index, weight: float, total: Array) -> None:
        """Add weight·(A′·K·A)[indices] to `total`."""
        positions = np.flatnonzero(self._coefficients[indices])
        points, inverse = np.unique(self._points[indices[positions]], return_inverse=True)
        if not len(points):
            return
        rows, members = self.gram.extract_rows(points), np.flatnonzero(self._coefficients)
        span = slice(members[0], members[-1] + 1)
        # Rows of K on consecutive groups need no gather.
        is_consecutive = np.array_equal(self._points[span], np.arange(rows.shape[1]))
        factors = weight * self._coefficients[indices[positions], None]

        def add_block(block: slice) -> None:
            values = rows[inverse[block]]
            values = values if is_consecutive else values.take(self._points[span], axis=1)
            values *= factors[block]
            values *= self._coefficients[span]
            total[positions[block], span] += values

        map_parallel(add_block, list(make_row_slices((len(positions), total.shape[1]), 2**15)))

    def _select_groups(self, indices: Index) -> tuple[Index, Array, Index, Any]:
        """Find the groups among `indices` that the part involves.

        Returns:
            Their positions in `indices`, their coefficients, their distinct points in ascending
            order, and each group's index among those, or None if that is the identity.
        """
        positions = np.flatnonzero(self._coefficients[indices])
        points, inverse = self._points[indices[positions]], None
        if not self._is_ordered:
            points, inverse = np.unique(points, return_inverse=True)
        return positions, self._coefficients[indices[positions]], points, inverse


@dataclass(frozen=True, eq=False)
class MixedKernel:
    """The `KernelQuadratic` and the `GramOperator` of weighted `terms`, with q = 0."""

    terms: Sequence[tuple[float, MappedKernel]]
    groups: RowGroups

    @property
    def source_q(self) -> Array:
        return np.zeros(len(self.groups.probabilities))

    @property
    def mean_embedding(self) -> Array:
        return np.sum([weight * term.embedding for weight, term in self.terms], axis=0)

    @property
    def variance(self) -> float:
        return sum(weight * term.variance for weight, term in self.terms)

    @property
    def residual_variance(self) -> float:
        return sum(weight * term.residual_variance for weight, term in self.terms)

    @property
    def diagonal(self) -> Array:
        return np.sum([weight * term.diagonal for weight, term in self.terms], axis=0)

    @cached_property
    def sketch(self) -> CholeskyFactor:
        features = np.hstack(
            [math.sqrt(weight) * term.sketch.features for weight, term in self.terms]
        )
        residual = np.sum([weight * term.sketch.residual for weight, term in self.terms], axis=0)
        return CholeskyFactor(features, np.empty(0, np.intp), residual, is_complete=False)

    def compute_sketched_embedding(self) -> Array:
        return np.sum([weight * term.sketch.embedding for weight, term in self.terms], axis=0)

    def make_gram(self) -> MixedKernel:
        return self

    def multiply_vector(self, v: Array, single_precision: bool = False) -> Array:
        return np.sum([w * x.multiply_vector(v, single_precision) for w, x in self.terms], axis=0)

    def multiply_submatrix(self, indices: Index, x: Array, single_precision: bool) -> Array:
        arguments = indices, x, single_precision
        return np.sum([w * term.multiply_submatrix(*arguments) for w, term in self.terms], axis=0)

    def extract_rows(self, indices: Index) -> Array:
        total = np.zeros((len(indices), len(self.groups.probabilities)))
        for weight, term in self.terms:
            term.add_rows(indices, weight, total)
        return total

    def extract_submatrix(self, indices: Index) -> Array:
        total = np.zeros((len(indices), len(indices)))
        for weight, term in self.terms:
            term.add_submatrix(indices, weight, total)
        return total
