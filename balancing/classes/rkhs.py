"""A ball in a reproducing kernel Hilbert space, whose IPM is the maximum mean discrepancy."""

from dataclasses import dataclass, field

import numpy as np

from balancing.classes.base import RadiusClass
from balancing.classes.empirical import EmpiricalClass
from balancing.classes.kernel_space import EmpiricalRKHS, FactoredRKHS, select_sketch_points
from balancing.classes.linear import Linear
from balancing.classes.low_rank import LowRankRKHS
from balancing.data.samples import Samples
from balancing.data.support import Support
from balancing.errors import Argument
from balancing.kernels.algebra import Kernel, KernelFunction, make_kernel
from balancing.kernels.fit_sample import (
    FitSample,
    count_rows,
    drop_duplicate_rows,
    list_target_rows,
)
from balancing.kernels.kernel_functions import Gaussian
from balancing.kernels.pivoted_cholesky import (
    CholeskyFactor,
    compute_finite_diagonal,
    factorize_kernel,
)
from balancing.kernels.probe import probe_gram
from balancing.kernels.target import absorb_functional
from balancing.utils.arrays import Array
from balancing.utils.memory import check_memory, fits_in_memory
from balancing.utils.validation import validate_count, validate_positive

# The sketch's rank grows with the rows, as does the number of eigenvalues above the ridge.
_MIN_ROWS_PER_PIVOT, _MAX_ROWS_PER_PIVOT, _SKETCH_RANKS = 30, 80, (200, 1500)
# With fewer points, a probe costs about as much as the factorization that it can save.
_MIN_PROBED_POINTS = 1000
# With a larger mean residual, relative to the diagonal, no complete factorization is attempted.
_MAX_RELATIVE_RESIDUAL = 2e-5
_MAX_MONOMIALS, _MAX_UNCHECKED_POINTS = 500, 5000
# The exact class evaluates the kernel on all pairs of the rows to which a product is expanded.
_MAX_PRODUCT_PAIRS = 50_000


@dataclass(frozen=True)
class RKHS(RadiusClass):
    """F = {f : ‖f‖_H ≤ radius}, with IPM = radius·√(ν′Kν) for ν = Q − R.

    The IPM is the maximum mean discrepancy (MMD).

    Example: `RKHS(Matern(nu=2.5))`.

    Args:
        kernel: A `Kernel`, or a positive semidefinite function k(A, B) from matrices of shapes
            (n, d) and (m, d) to a matrix of shape (n, m), in double or single precision.
        radius: The bound on the RKHS norm.
        rank: The number of Nyström landmarks, or None for the exact kernel. With a rank, the
            weights are optimal for the landmarks' span, time and memory are linear in the number of
            rows, and `Solution.bracket` bounds the bias over the full class.

    Raises:
        InputError: If `kernel` is not a kernel instance or function, `radius` is not positive and
            finite, or `rank` is not a positive integer. `Problem` raises it if `kernel` is not
            positive semidefinite on the data, or its factor does not fit in memory.

    References:
        Gretton, Borgwardt, Rasch, Schölkopf and Smola (2012), A Kernel Two-Sample Test.
    """

    kernel: KernelFunction = field(default_factory=Gaussian)
    radius: float = 1.0
    rank: int | None = None

    def __post_init__(self) -> None:
        validate_positive(self.radius, "radius")
        if self.rank is not None:
            validate_count(self.rank, "rank")
        make_kernel(self.kernel)

    @property
    def supports_partitions(self) -> bool:
        return self.rank is not None

    def bind_samples(self, samples: Samples, labels: Array | None = None) -> EmpiricalClass:
        return self.bind_target(samples, labels)

    def bind_target(self, samples: Samples, labels: Array | None = None) -> EmpiricalClass:
        kernel, radius = make_kernel(self.kernel), float(self.radius)
        if kernel.count_features(samples.source.shape[1]) <= _MAX_MONOMIALS:
            # In the Gram matrix, a column in large units would absorb the others in rounding.
            return Linear(radius, features=kernel.compute_features).bind_target(samples)
        if self.rank is not None and (self.rank < count_rows(samples) or samples.is_partitioned):
            return LowRankRKHS(samples, kernel, self.rank, radius)
        if samples.functional is None:
            points, target_count = samples.support.points, int(np.count_nonzero(samples.support.q))
        else:
            points = drop_duplicate_rows(
                np.vstack([samples.source[:], list_target_rows(samples)[:]])
            )
            target_count = len(points)
        kernel = kernel.fit_parameters(FitSample(points, samples.source, samples.p))
        kernel, samples = absorb_functional(kernel, samples, _MAX_PRODUCT_PAIRS)
        support = samples.support
        if labels is not None:
            support = support.split_by_labels(labels, samples.p)
        rank = _choose_sketch_rank(support.source_count, target_count)
        return _make_exact_class(support, kernel, rank, radius)


def _make_exact_class(support: Support, kernel: Kernel, rank: int, radius: float) -> EmpiricalClass:
    """Use a complete Cholesky factor if the numerical rank is low, and else the Gram matrix."""
    points, n = support.points, support.source_count
    subset = select_sketch_points(support)
    if len(subset) > _MAX_UNCHECKED_POINTS:
        remedy = t"Pass {Argument('rank', 500)}, for example."
        check_memory(24.0 * rank * len(subset), f"An exact kernel on {n:,} rows", remedy)
    if len(points) >= _MIN_PROBED_POINTS and (probe := probe_gram(kernel, points[:n])):
        diagonal = compute_finite_diagonal(kernel, points)
        if probe.residual_variance > 5 * _MAX_RELATIVE_RESIDUAL * diagonal.mean():
            return EmpiricalRKHS(support, kernel, probe, rank, radius)
    factor = factorize_kernel(kernel, subset, _SKETCH_RANKS[0])
    # The points outside the subset cover a larger region, and so need more pivots.
    max_rank = max(rank, 3 * len(factor.pivots) + 10)
    is_completable = _can_complete_factor(kernel, points, factor, rank)
    if is_completable and fits_in_memory(24.0 * max_rank * len(points)):
        factor = factorize_kernel(kernel, points, max_rank)
    # ‖L′ν‖ has full precision, whereas cancellation in ν′Kν loses half the digits of its root.
    if factor.is_complete and len(factor.features) == len(points):
        return FactoredRKHS(support, kernel, factor, radius)
    return EmpiricalRKHS(support, kernel, factor, rank, radius)


def _can_complete_factor(kernel: Kernel, points: Array, factor: CholeskyFactor, rank: int) -> bool:
    """Whether more pivots, on all the points, could reduce the residual to rounding error."""
    can_add_pivots = not factor.is_complete and rank > len(factor.pivots)
    if not (can_add_pivots or len(factor.features) < len(points)):
        return False
    max_residual = _MAX_RELATIVE_RESIDUAL * kernel.compute_diagonal(points).mean()
    return bool(factor.residual.mean() <= max_residual)


def _choose_sketch_rank(n: int, target_count: int) -> int:
    """A target with few points gives few nonzero weights, which need a smaller preconditioner."""
    rank = max(n // _MAX_ROWS_PER_PIVOT, min(n // _MIN_ROWS_PER_PIVOT, target_count))
    return int(np.clip(rank, *_SKETCH_RANKS))
