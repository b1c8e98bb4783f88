"""The built-in kernels, each of which is called as k(A, B) on two matrices of rows."""

import math
from abc import abstractmethod
from collections import Counter
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from balancing.errors import Argument, InputError
from balancing.kernels.algebra import ColumnMask, Constant, Kernel, SeparableTerms
from balancing.kernels.derivatives import Derivatives
from balancing.kernels.fit_sample import FitSample, drop_duplicate_rows
from balancing.utils.arrays import Array
from balancing.utils.elementary import (
    compute_distances,
    exponentiate,
    has_compiled_loops,
    scale_rows,
)
from balancing.utils.validation import (
    to_float_array,
    validate_count,
    validate_matrix,
    validate_number,
    validate_positive,
)

_MAX_MEDIAN_POINTS = 1000
# Beyond this, distances are faster by a matrix product than by the compiled loop.
_MAX_LOOP_COLUMNS = 20
# Squared distances from inner products have an error of eps·‖x‖², which this keeps below 1e-13.
_MAX_SQUARED_NORM = 256.0
# exp(−230) ≈ 1e-100. Smaller values lead to subnormal numbers, which slow down later products.
_MAX_EXPONENT = 230.0


class _RadialKernel(Kernel):
    """A function of ‖(a − b) / bandwidth‖ with k(x, x) = 1."""

    bandwidth: ArrayLike | None

    def __post_init__(self) -> None:
        bandwidth = to_float_array(1.0 if self.bandwidth is None else self.bandwidth, "bandwidth")
        if bandwidth.ndim > 1 or not ((bandwidth > 0) & (bandwidth < math.inf)).all():
            expected = "a positive number, or one for each column"
            raise InputError(t"{Argument('bandwidth')} must be {expected}, not {self.bandwidth!r}.")

    @abstractmethod
    def _compute_values(self, a: Array, b: Array, bandwidth: Array) -> Array:
        """Return k(A, B) for a `bandwidth` of shape (d,)."""

    @abstractmethod
    def _compute_scaled_derivatives(
        self, a: Array, b: Array, bandwidth: Array, difference: Array
    ) -> tuple[Array, Array, Array]:
        """Return k, ∂k/∂b and ∂²k/∂a∂b in units of the bandwidth, given a − b in that column."""

    def fit_parameters(self, sample: FitSample) -> Self:
        return self._fit_bandwidth(sample.points)

    def _fit_bandwidth(self, points: Array) -> Self:
        bandwidth = _compute_median_distance(points) if self.bandwidth is None else self.bandwidth
        _check_entry_count("bandwidth", np.size(bandwidth), points.shape[1])
        return replace(self, bandwidth=np.array(bandwidth, np.float64))  # type: ignore[type-var]

    def compute_matrix(self, a: Array, b: Array) -> Array:
        if self.bandwidth is None:
            fitted = self._fit_bandwidth(drop_duplicate_rows(np.concatenate([a, b])))
            return fitted.compute_matrix(a, b)
        return self._compute_values(a, b, self._expand_bandwidth(a.shape[1]))

    def compute_derivatives(self, a: Array, b: Array, column: int) -> Derivatives:
        bandwidth = self._expand_bandwidth(a.shape[1])
        unit = bandwidth[column]
        difference = (a[:, column, None] - b[:, column]) / unit
        value, right, mixed = self._compute_scaled_derivatives(a, b, bandwidth, difference)
        return Derivatives(value, right / -unit, right / unit, mixed / unit**2)

    def _expand_bandwidth(self, column_count: int) -> Array:
        bandwidth = np.asarray(self.bandwidth, np.float64)
        _check_entry_count("bandwidth", bandwidth.size, column_count)
        return np.full(column_count, bandwidth)

    def compute_diagonal(self, points: Array) -> Array:
        return np.ones(len(points))


@dataclass(frozen=True, eq=False)
class Gaussian(_RadialKernel):
    """The Gaussian kernel k(a, b) = exp(−‖a − b‖² / (2·bandwidth²)).

    Calling it on matrices of shapes (n, d) and (m, d) returns the kernel matrix, of shape (n, m).

    Args:
        bandwidth: A number, an array of shape (d,) with one for each column, or None for the median
            distance between distinct rows.

    Raises:
        InputError: If `bandwidth` is not positive and finite.
    """

    bandwidth: ArrayLike | None = None

    def _compute_values(self, a: Array, b: Array, bandwidth: Array) -> Array:
        exponents = None
        if a.shape[1] > _MAX_LOOP_COLUMNS or not has_compiled_loops():
            exponents = _multiply_augmented_rows(*scale_rows(a, b, bandwidth))
        if exponents is None:
            exponents = compute_distances(a, b, bandwidth, True, -0.5, floor=-_MAX_EXPONENT)
        return exponentiate(exponents)

    def _compute_scaled_derivatives(
        self, a: Array, b: Array, bandwidth: Array, difference: Array
    ) -> tuple[Array, Array, Array]:
        value = self._compute_values(a, b, bandwidth)
        right = value * difference
        return value, right, value - right * difference

    def _split_used_columns(self, mask: ColumnMask) -> SeparableTerms:
        bandwidth = self._expand_bandwidth(len(mask))
        left, right = (_restrict_kernel(Gaussian(bandwidth[x]), x) for x in (mask, ~mask))
        return [(left, right)]


@dataclass(frozen=True, eq=False)
class Matern(_RadialKernel):
    """The Matérn kernel k(a, b) = 2^(1−ν) / Γ(ν)·x^ν·K_ν(x), with x = √(2ν)·‖a − b‖ / bandwidth.

    It is exp(−x) at ν = 0.5, and converges to `Gaussian` as ν grows. Calling it on matrices of
    shapes (n, d) and (m, d) returns the kernel matrix, of shape (n, m).

    Args:
        nu: The smoothness ν, in (0, 30].
        bandwidth: As for `Gaussian`.

    Raises:
        InputError: If `nu` is out of range, or `bandwidth` is not positive and finite.

    References:
        Rasmussen and Williams (2006), Gaussian Processes for Machine Learning.
    """

    nu: float = 1.5
    bandwidth: ArrayLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < validate_number(self.nu, "nu") <= 30:
            raise InputError(t"{Argument('nu')} must be in (0, 30], not {self.nu}; see Gaussian.")

    def _compute_values(self, a: Array, b: Array, bandwidth: Array) -> Array:
        factor = math.sqrt(2 * self.nu)
        return _evaluate_matern(self.nu, compute_distances(a, b, bandwidth, factor=factor))

    def compute_derivatives(self, a: Array, b: Array, column: int) -> Derivatives:
        if self.nu <= 1:
            raise self._make_derivative_error("has functions that are not")
        return super().compute_derivatives(a, b, column)

    def _compute_scaled_derivatives(
        self, a: Array, b: Array, bandwidth: Array, difference: Array
    ) -> tuple[Array, Array, Array]:
        """Use (x^ν·K_ν)′ = −x^ν·K_(ν−1), and the recurrence that eliminates K_(ν−2)."""
        nu, distances = self.nu, compute_distances(a, b, bandwidth)
        x = math.sqrt(2 * nu) * distances
        value, lower_order = _evaluate_matern(nu, x), _evaluate_matern(nu - 1, x)
        # Distances of nearly equal rows have rounding error, which could take it outside [−1, 1].
        cosine = np.clip(difference / np.where(distances > 0, distances, np.inf), -1.0, 1.0)
        slope = nu / (nu - 1) * lower_order
        return value, slope * difference, slope - 2 * nu * (value - lower_order) * cosine**2


@dataclass(frozen=True)
class Polynomial(Kernel):
    """The polynomial kernel k(a, b) = (offset + a′b)^degree.

    Calling it on matrices of shapes (n, d) and (m, d) returns the kernel matrix, of shape (n, m).

    Args:
        degree: A positive integer.
        offset: A nonnegative number. With 0, only monomials of exactly that degree remain.

    Raises:
        InputError: If `degree` or `offset` is out of range.
    """

    degree: int = 2
    offset: float = 1.0

    def __post_init__(self) -> None:
        validate_count(self.degree, "degree")
        if self.offset != 0:
            validate_positive(self.offset, "offset")

    def compute_matrix(self, a: Array, b: Array) -> Array:
        with np.errstate(over="ignore"):
            return (a @ b.T + self.offset) ** self.degree

    def compute_derivatives(self, a: Array, b: Array, column: int) -> Derivatives:
        base, degree = a @ b.T + self.offset, self.degree
        x, z = a[:, column, None], b[:, column]
        with np.errstate(over="ignore", invalid="ignore"):
            slope = degree * base ** (degree - 1)
            curvature = degree * (degree - 1) * base ** max(degree - 2, 0)
            return Derivatives(base**degree, slope * z, slope * x, slope + curvature * x * z)

    def _split_used_columns(self, mask: ColumnMask) -> SeparableTerms:
        """Expand the power of (offset + the first set's products) + the second set's products."""

        def make_power(degree: int, offset: float, columns: ColumnMask) -> Kernel:
            return (
                _restrict_kernel(Polynomial(degree, offset), columns) if degree else Constant(1.0)
            )

        return [
            (
                math.comb(self.degree, power) * make_power(power, self.offset, mask),
                make_power(self.degree - power, 0.0, ~mask),
            )
            for power in range(self.degree + 1)
        ]

    def count_features(self, column_count: int) -> int:
        return math.comb(column_count + self.degree, self.degree)

    def compute_features(self, rows: Array) -> Array:
        """Return the scaled monomials h(x) for which k(a, b) = h(a)′h(b)."""
        padded = np.column_stack([np.full(len(rows), math.sqrt(self.offset)), rows])
        monomials = []
        for indices in combinations_with_replacement(range(padded.shape[1]), self.degree):
            denominator = math.prod(map(math.factorial, Counter(indices).values()))
            with np.errstate(over="ignore", invalid="ignore"):
                product = padded[:, indices].prod(axis=1)
            monomials.append(math.sqrt(math.factorial(self.degree) / denominator) * product)
        return np.column_stack(monomials)


@dataclass(frozen=True, eq=False)
class Energy(Kernel):
    """The kernel k(a, b) = ‖a − o‖ + ‖b − o‖ − ‖a − b‖, whose IPM² is the energy distance.

    Calling it on matrices of shapes (n, d) and (m, d) returns the kernel matrix, of shape (n, m).

    Args:
        origin: The point o, as a number or an array of shape (d,). It changes f only by a constant,
            except in a product of kernels. In a `Problem` it defaults to the mean of the distinct
            rows, and otherwise to 0.

    References:
        Sejdinovic, Sriperumbudur, Gretton and Fukumizu (2013), Equivalence of distance-based and
        RKHS-based statistics in hypothesis testing.
    """

    origin: ArrayLike | None = None

    def fit_parameters(self, sample: FitSample) -> Self:
        points = sample.points
        if self.origin is None:
            return replace(self, origin=points.mean(axis=0))
        origin = validate_matrix(to_float_array(self.origin, "origin").ravel(), "origin")[:, 0]
        _check_entry_count("origin", len(origin), points.shape[1])
        return replace(self, origin=origin)

    def compute_matrix(self, a: Array, b: Array) -> Array:
        norms = self._compute_norms(a), self._compute_norms(b)
        return compute_distances(a, b, factor=-1.0, offsets=norms)

    def compute_diagonal(self, points: Array) -> Array:
        return 2 * self._compute_norms(points)

    def _compute_norms(self, rows: Array) -> Array:
        """Return ‖x − origin‖ for each row x."""
        origin = np.full((1, rows.shape[1]), 0.0 if self.origin is None else self.origin, float)
        return compute_distances(origin, rows)[0]


def _restrict_kernel(kernel: Kernel, mask: ColumnMask) -> Kernel:
    return kernel.select_columns(np.flatnonzero(mask).tolist())


def _multiply_augmented_rows(a: Array, b: Array) -> Array | None:
    """Return −‖a − b‖²/2 = a′b − ‖a‖²/2 − ‖b‖²/2 by one product, or None if that is inaccurate."""
    a_squared, b_squared = np.einsum("ij,ij->i", a, a), np.einsum("ij,ij->i", b, b)
    if min(a_squared.max(), b_squared.max()) > _MAX_SQUARED_NORM:
        return None
    augmented = np.column_stack([a, a_squared / -2, np.ones(len(a))])
    exponents = augmented @ np.column_stack([b, np.ones(len(b)), b_squared / -2]).T
    if a_squared.max() + b_squared.max() > _MAX_EXPONENT:
        np.maximum(exponents, -_MAX_EXPONENT, out=exponents)
    return exponents


def _evaluate_matern(nu: float, x: Array) -> Array:
    """Return 2^(1−ν) / Γ(ν)·x^ν·K_ν(x)."""
    x = np.minimum(x, _MAX_EXPONENT)
    if polynomial := {0.5: [1.0], 1.5: [1.0, 1.0], 2.5: [1 / 3, 1.0, 1.0]}.get(nu):
        return np.polyval(polynomial, x) * exponentiate(-x)
    from scipy.special import kv

    with np.errstate(all="ignore"):
        values = 2 ** (1 - nu) / math.gamma(nu) * x**nu * kv(nu, x)
    # The Bessel function overflows only where the kernel rounds to 1.
    return np.where(np.isfinite(values), values, 1.0)


def _check_entry_count(name: str, entry_count: int, column_count: int) -> None:
    if entry_count not in (1, column_count):
        raise InputError(t"{Argument(name)} has {entry_count} entries for {column_count} columns.")


def _compute_median_distance(points: Array) -> float:
    from scipy.spatial.distance import pdist

    if len(points) > _MAX_MEDIAN_POINTS:
        # Sorting makes the subsample independent of the row order.
        ranks = np.linspace(0, len(points) - 1, _MAX_MEDIAN_POINTS).astype(int)
        points = points[np.lexsort(points.T)[ranks]]
    return float(np.median(pdist(points))) if len(points) > 1 else 1.0
