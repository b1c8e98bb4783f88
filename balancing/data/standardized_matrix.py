"""A view of a tall matrix with standardized columns, which does not copy it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from balancing.data.matrix import (
    Matrix,
    PartitionedArray,
    SparseMatrix,
    Vector,
    is_sparse,
    make_ones,
    map_and_reduce_blocks,
    map_blocks,
    map_reduce,
    persist_vector,
    reduce_blocks,
    reduce_partitions,
    summarize_columns,
    transform_matrix,
)
from balancing.utils.arrays import Array, Index, make_row_slices

type Elementwise = Callable[[Array], Array]

_SAMPLE_ROW_COUNT, _QUANTILE_ROW_COUNT = 1024, 32
# Subtracting the mean after a product loses log10(|mean| / std) digits.
_MAX_OFFSET_IN_STDS = 30.0
# A mean this many typical deviations from the median is set by a few outlying rows.
_MAX_MEAN_DEVIATION = 1e3


@dataclass(frozen=True, eq=False)
class Standardizer:
    """Applies the transformation of a `StandardizedMatrix` to other rows."""

    shift: Array
    mean: Array
    scale: Array

    def __call__(self, rows: Array) -> Array:
        return (rows - self.shift - self.mean) / self.scale


@dataclass(frozen=True, eq=False)
class DualEvaluation:
    """Each row's dual value, and the sums that give the dual's gradient and Hessian there."""

    dual_values: Vector
    moments: Array  # [1 Z]′·(p·ratio)
    gram: Array | None  # [1 Z]′·diag(p·curvature)·[1 Z], if it was requested
    ratio: Vector | None = None  # if the rows are in memory


class StandardizedMatrix:
    """Z = (X − center) / scale, where X has a row for each source row and `p` weights the rows.

    The scale is √(std² + distance²), with the distance between the source's and the target's mean.
    A constant column that equals its target mean becomes zero. The center is the source's mean, or
    its median if outliers move the mean so far that subtracting it would round the other rows.

    Attributes:
        resolution: The size in Z of an imbalance that matters. It is 1, unless outliers set a
            column's scale. Then it is the scale of the other rows.
    """

    def __init__(self, matrix: Matrix, p: Vector, target: Matrix, q: Vector) -> None:
        median, deviation, std, mean = _estimate_column_statistics(matrix, p)
        has_offset = np.abs(median) > _MAX_OFFSET_IN_STDS * std
        shift, varies = np.where(has_offset, median, 0.0), std > 0
        if (has_offset & varies).any():
            matrix, mean = _subtract_shift(matrix, shift), None
        self._matrix = matrix
        # If the matrix was not transformed, only constant columns have a shift; they are masked.
        mean = (compute_weighted_sum(matrix, p) if mean is None else mean) * varies
        median = median - shift
        has_outliers = (deviation > 0) & (np.abs(mean - median) > _MAX_MEAN_DEVIATION * deviation)
        self._center = np.where(has_outliers, median, mean)
        target_mean, magnitude = _sum_target(shift, ~varies, target, q)
        distance = target_mean - self._center
        # A target whose mean equals a constant column does so only up to rounding.
        distance[np.abs(distance) <= 1e-14 * magnitude] = 0.0
        scale = np.hypot(std, distance + (self._center - mean))
        self.scale: Array = np.where(scale > 0, scale, scale.max() or 1.0)
        self.target_mean: Array = distance / self.scale
        typical_scale = np.hypot(deviation, distance) / self.scale
        self.resolution: Array = np.where(has_outliers, np.minimum(typical_scale, 1.0), 1.0)
        self.standardize = Standardizer(shift, self._center, self.scale)
        self._factor = varies / self.scale

    @property
    def shape(self) -> tuple[int, ...]:
        return self._matrix.shape

    @property
    def sparse_rows(self) -> SparseMatrix | None:
        """X, if it is sparse and in memory."""
        return self._matrix if isinstance(self._matrix, SparseMatrix) else None

    def prepend_columns(self, leading: Matrix) -> Self:
        """Return [leading Z], for products only. `leading` is already standardized."""
        count = leading.shape[1]
        if not count:
            return self
        joined, width = copy.copy(self), count + self.shape[1]
        if isinstance(leading, SparseMatrix) or self.sparse_rows is not None:
            joined._matrix = SparseMatrix.stack_columns(leading, self._matrix)
        else:
            matrices = leading, self._matrix
            joined._matrix = transform_matrix(_stack_columns, *matrices, column_count=width)
        joined._center = np.append(np.zeros(count), self._center)
        joined._factor = np.append(np.ones(count), self._factor)
        return joined

    def rescale_columns(self, units: Array) -> Self:
        """Return Z / units."""
        rescaled = copy.copy(self)
        rescaled.scale, rescaled.target_mean = self.scale * units, self.target_mean / units
        rescaled.standardize = replace(self.standardize, scale=rescaled.scale)
        rescaled._factor, rescaled.resolution = self._factor / units, self.resolution / units
        return rescaled

    def to_matrix(self) -> Any:
        """Return Z, which is lazy if X is partitioned, and sparse if X is."""
        return self._standardize_shifted(self._matrix)

    def to_array(self) -> Array:
        """Return Z as a dense array. X must be in memory."""
        return np.asarray(self.to_matrix())

    def subsample_rows(self, stride: int) -> Self:
        """Return every `stride`-th row, in memory and for products only."""
        subsample = copy.copy(self)
        subsample._matrix = self._matrix[::stride].copy()
        return subsample

    def multiply_vector(self, coefficients: Array) -> Vector:
        """Return Z·β."""
        return persist_vector(map_blocks(self._make_affine_map(0.0, coefficients), self._matrix))

    def compute_moments(self, r: Vector) -> Array:
        """Return Z′·r."""
        return self.compute_bordered_moments(r)[1:]

    def compute_bordered_moments(self, r: Vector) -> Array:
        """Return [1 Z]′·r."""
        return self._standardize_moments(reduce_blocks(_compute_moments, self._matrix, r))

    def compute_gram(self, weights: Vector) -> Array:
        """Return [1 Z]′·diag(weights)·[1 Z]."""
        compute = partial(_compute_bordered_gram, self._center)
        return self._standardize_gram(reduce_partitions(compute, self._matrix, weights))

    def evaluate_dual(
        self,
        x: Array,
        p: Vector,
        ratio: Elementwise,
        curvature: Elementwise | None = None,
        base: Vector | None = None,
    ) -> DualEvaluation:
        """Evaluate at the dual values [1 Z]·x + base, in one pass over the matrix."""
        summarize = partial(_summarize_block, ratio, curvature, self._center)
        affine_map = self._make_affine_map(x[0], x[1:])
        ratios = [] if isinstance(p, PartitionedArray) else [np.empty(len(p))]
        arguments = affine_map, summarize, self._matrix, p, base
        dual_values, sums = map_and_reduce_blocks(*arguments, *ratios)
        gram = self._standardize_gram(sums[1:]) if curvature else None
        return DualEvaluation(dual_values, self._standardize_moments(sums[0]), gram, *ratios)

    def find_unreachable_columns(self) -> Index:
        """Return the columns whose target mean lies outside the source's range."""
        summary = summarize_columns(self._matrix, make_ones(self._matrix) / self.shape[0])
        upper, lower = map(self._standardize_shifted, (summary.maximum, summary.minimum))
        means = self.target_mean
        return np.flatnonzero((means < lower - 1e-12) | (means > upper + 1e-12))

    def _make_affine_map(self, intercept: float, coefficients: Array) -> Elementwise:
        slopes = coefficients * self._factor
        return partial(_apply_affine_map, slopes, intercept - float(self._center @ slopes))

    def _standardize_shifted(self, rows: Any) -> Array:
        return np.subtract(rows, self._center) * self._factor

    def _standardize_moments(self, sums: Array) -> Array:
        sums[1:] = (sums[1:] - sums[0] * self._center) * self._factor
        return sums

    def _standardize_gram(self, gram: Array) -> Array:
        factor = np.append(1.0, self._factor)
        return gram * np.outer(factor, factor)


def compute_weighted_sum(matrix: Matrix, weights: Vector) -> Array:
    return reduce_blocks(_sum_rows, matrix, weights)


def compute_weighted_gram(matrix: Matrix, weights: Array, center: Array | None = None) -> Array:
    """Return M′·diag(weights)·M, where M = matrix − center and no weight is negative."""
    return _compute_bordered_gram(center, matrix, weights)[1:, 1:]


def _compute_bordered_gram(center: Array | None, matrix: Matrix, weights: Array) -> Array:
    """Return [1 M]′·diag(weights)·[1 M], reading only the rows of nonzero weight."""
    if isinstance(matrix, SparseMatrix):
        return (matrix if center is None else matrix - center).compute_gram(weights).to_array()
    indices, width = np.flatnonzero(weights), matrix.shape[1]

    def compute_block(block: slice) -> Array:
        scaled, roots = matrix[indices[block]], np.sqrt(weights[indices[block]])
        if center is not None:
            scaled -= center
        scaled *= roots[:, None]
        gram = np.empty((width + 1, width + 1))
        gram[0] = gram[:, 0] = np.append(roots @ roots, roots @ scaled)
        gram[1:, 1:] = scaled.T @ scaled
        return gram

    blocks = list(make_row_slices((len(indices), width), max(2**17, 3 * width * width)))
    return map_reduce(compute_block, blocks or [slice(0)])


def _summarize_block(
    ratio: Elementwise,
    curvature: Elementwise | None,
    mean: Array,
    rows: Array,
    p: Array,
    g: Array,
    ratio_output: Array | None = None,
) -> Array:
    w = ratio(g)
    if ratio_output is not None:
        ratio_output[:] = w
    sums = _compute_moments(rows, p * w)[None]
    if curvature is None:
        return sums
    return np.vstack([sums, _compute_bordered_gram(mean, rows, p * curvature(w))])


def _apply_affine_map(slopes: Array, intercept: float, rows: Array) -> Array:
    values = rows @ slopes
    values += intercept
    return values


def _sum_rows(rows: Array, weights: Array) -> Array:
    return weights @ rows


def _compute_moments(rows: Array, weights: Array) -> Array:
    return np.append(weights.sum(), weights @ rows)


def _sum_target(shift: Array, is_constant: np.ndarray, target: Any, q: Vector) -> Array:
    """Return Σ q·(target − shift), and Σ |q·target| in the constant columns."""
    if not is_sparse(target):
        return reduce_blocks(partial(_sum_shifted, shift, is_constant), target, q)
    # A sparse target is a sample. Its summary is exact in a constant column, unlike a product.
    means = summarize_columns(target - shift, q).mean
    return np.array([means, np.abs(shift) * is_constant])


def _sum_shifted(shift: Array, is_constant: np.ndarray, rows: Array, weights: Array) -> Array:
    sums = np.zeros((2, len(shift)))
    sums[0] = weights @ (rows - shift if shift.any() else rows)
    sums[1, is_constant] = np.abs(weights) @ np.abs(rows[:, is_constant])
    return sums


def _subtract_shift(matrix: Any, shift: Array) -> Matrix:
    if is_sparse(matrix):
        return matrix - shift
    return transform_matrix(partial(np.add, -shift), matrix, column_count=len(shift))


def _stack_columns(*matrices: Array) -> Array:
    return np.hstack(matrices)


def compute_typical_deviations(deviations: Array) -> Array:
    """Return the upper quartile of each column's absolute values, which ignores a few outliers."""
    return np.sort(np.abs(deviations), axis=0)[(len(deviations) - 1) * 3 // 4]


def _estimate_column_statistics(
    matrix: Matrix, p: Vector
) -> tuple[Array, Array, Array, Array | None]:
    """Estimate each column's median, typical deviation from it, and standard deviation.

    The standard deviation is 0 only for a constant column, whose median is its value. A sparse
    matrix is summarized exactly, and the fourth result is then its mean.
    """
    row_count = len(matrix)
    if is_sparse(matrix):
        mean, variance, *_ = summarize_columns(matrix, p)
        median, deviation = mean.copy(), np.zeros(len(mean))
        if not isinstance(matrix, SparseMatrix):
            median, deviation = _estimate_quantiles(matrix)
        elif len(dense := matrix.dense_columns):
            median[dense], deviation[dense] = _estimate_quantiles(matrix.dense)
        return median, deviation, np.sqrt(variance), mean
    sample = matrix[:: max(1, row_count // _SAMPLE_ROW_COUNT)]
    median, deviation = _estimate_quantiles(sample)
    std = (sample - median).std(axis=0)
    # The sample can miss a rare level.
    if len(columns := np.flatnonzero(std == 0)) and len(sample) < row_count:
        sum_powers = partial(_sum_powers, columns, median[columns])
        mean, mean_square = reduce_blocks(sum_powers, matrix) / row_count
        std[columns] = np.sqrt(np.maximum(mean_square - mean**2, mean_square / row_count))
    return median, deviation, std, None


def _estimate_quantiles(matrix: Matrix) -> tuple[Array, Array]:
    """Return an entry of each column near its median, and the typical deviation from that."""
    subsample = matrix[:: max(1, len(matrix) // _QUANTILE_ROW_COUNT)]
    median = np.sort(subsample, axis=0)[len(subsample) // 2]
    return median, compute_typical_deviations(subsample - median)


def _sum_powers(columns: Index, shift: Array, rows: Array) -> Array:
    shifted = rows[:, columns] - shift
    return np.array([shifted.sum(axis=0), np.einsum("ij,ij->j", shifted, shifted)])
