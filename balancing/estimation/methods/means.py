"""Methods that balance the covariates' means."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from balancing.classes import Linear
from balancing.data.matrix import SparseMatrix, is_sparse
from balancing.divergences import KL, Divergence, NonnegativeChiSquared
from balancing.errors import Argument, InfeasibleError, InputError
from balancing.estimation.design import AnyTask
from balancing.estimation.methods.base import Method, Weighting
from balancing.estimation.methods.bounds import Bounds, apply_bounds, rescale_bounds
from balancing.estimation.methods.provenance import ProblemSpec
from balancing.row_functions import get_coefficients
from balancing.solution import Solution
from balancing.solvers.dual_ray import DualRayError
from balancing.solvers.feature_newton.sparse_hessian import MAX_DIRECT_COLUMNS
from balancing.utils.arrays import Array, Index
from balancing.utils.elementary import use_compiled_loops
from balancing.utils.formatting import format_items
from balancing.utils.validation import validate_number

# Level codes of this many rows have loaded numba, whose exponential is faster than NumPy's.
_MIN_COMPILED_ROWS = 150_001


@dataclass(frozen=True)
class EntropyBalancing(Method):
    """The weights of minimum KL divergence that balance every mean exactly. For shares, raking.

    Args:
        bounds: (lower, upper) on the factor on each sampling weight. Either may be None.

    Raises:
        InputError: If `bounds` does not satisfy lower ≤ 1 ≤ upper.

    References:
        Hainmueller (2012), Entropy balancing for causal effects: a multivariate reweighting method
        to produce balanced samples in observational studies.
    """

    bounds: Bounds = None

    def __post_init__(self) -> None:
        self.get_divergence()

    def get_divergence(self) -> Divergence:
        return apply_bounds(KL(), self.bounds)

    def accepts_sparse_rows(self, has_target_rows: bool) -> bool:
        return True

    def compute_weights(self, task: AnyTask) -> Weighting:
        return balance_means(task, self.get_divergence(), 0.0)


@dataclass(frozen=True)
class StableWeights(Method):
    """The nonnegative weights of minimum variance that leave each mean within `tolerance`.

    Args:
        tolerance: The largest imbalance allowed, in the target's standard deviations.
        bounds: (lower, upper) on the factor on each sampling weight. Either may be None.

    Raises:
        InputError: If `tolerance` is negative, or `bounds` does not satisfy lower ≤ 1 ≤ upper.

    References:
        Zubizarreta (2015), Stable weights that balance covariates for estimation with incomplete
        outcome data.
    """

    tolerance: float = 0.0
    bounds: Bounds = None

    def __post_init__(self) -> None:
        if (tolerance := validate_number(self.tolerance, "tolerance")) < 0:
            raise InputError(t"{Argument('tolerance')} must not be negative, but is {tolerance:g}.")
        self.get_divergence()

    def get_divergence(self) -> Divergence:
        return apply_bounds(NonnegativeChiSquared(), self.bounds)

    def accepts_sparse_rows(self, has_target_rows: bool) -> bool:
        return True

    def compute_weights(self, task: AnyTask) -> Weighting:
        return balance_means(task, self.get_divergence(), self.tolerance)


def balance_means(task: AnyTask, divergence: Divergence, tolerance: float) -> Weighting:
    """Minimize `divergence` with every absolute standardized mean difference ≤ `tolerance`."""
    is_compiled = isinstance(task.source, SparseMatrix) and len(task.p) >= _MIN_COMPILED_ROWS
    with use_compiled_loops(is_compiled):
        return _solve_mean_balance(task, divergence, tolerance)


def _solve_mean_balance(task: AnyTask, divergence: Divergence, tolerance: float) -> Weighting:
    spec = ProblemSpec.from_mean_balance(rescale_bounds(divergence, task.level_factor))

    def make_weighting(solution: Solution, function: Callable[[Array], Array]) -> Weighting:
        return Weighting(
            solution.ratio, solution, is_linear=True, ratio_function=function, spec=spec
        )

    if not tolerance:
        # Exact balance is invariant to scaling, so columns are scaled only to explain a failure.
        with suppress(InfeasibleError):
            problem = replace(spec, function_class=Linear()).make_problem(task)
            solution = problem._skip_min_ipm().solve(delta=0)
            return make_weighting(solution, solution.ratio_at)
    problem = spec.make_problem(spec.scale_task(task))
    is_large = is_sparse(task.source) and len(task.names) > MAX_DIRECT_COLUMNS
    try:
        solution = problem._skip_min_ipm(is_large).solve(delta=tolerance)
    except InfeasibleError as error:
        if isinstance(error, DualRayError):
            delta_min, cause = _describe_ray(task, error)
            minimum = f"at least {delta_min:.3g}"
        else:
            delta_min, minimum = error.delta_min, f"{error.delta_min:.3g}"
            cause = describe_imbalance(task, problem.solve(sigma2=0).ratio)
        raise InfeasibleError(
            f"No weights that {divergence!r} allows bring every mean within {tolerance:g} standard "
            f"deviations. The minimum is {minimum}: {cause}.",
            delta_min,
        ) from None
    return make_weighting(solution, spec.make_ratio_function(task, solution))


def describe_imbalance(task: AnyTask, ratio: Array) -> str:
    """Name the covariates that prevent exact balance, given a `ratio` of minimum imbalance."""
    smd = np.abs(task.target_summary.mean - (task.p * ratio) @ task.source) / task.smd_scale
    return _describe_conflict(task, np.flatnonzero(smd >= 0.99 * smd.max()))


def _describe_ray(task: AnyTask, error: DualRayError) -> tuple[float, str]:
    """Return a lower bound on the minimum imbalance, and the covariates that the proof involves."""
    sizes = np.abs(get_coefficients(error.function))
    columns = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes >= sizes.max() / 5)]
    return max(error.delta_min, float(task.range_excess.max())), _describe_conflict(task, columns)


def _describe_conflict(task: AnyTask, columns: Index) -> str:
    """Name the covariates whose target mean is out of range, or else `columns`."""
    names, source, outside = np.array(task.names), task.source_summary, task.range_excess > 0
    if (is_absent := outside & (source.minimum == 0) & (source.maximum == 0)).any():
        return f"only the target has {format_items(names[is_absent])}"
    if outside.any():
        return f"the target's mean is outside the source's range in {format_items(names[outside])}"
    return f"{format_items(names[columns], 8)} cannot be balanced together"


def check_target_rows(method: Method, task: AnyTask) -> None:
    """Raise if the target is given as means and shares, naming the methods that accept those."""
    if not task.has_target_rows:
        raise InputError(
            t"{Argument('method', method)} needs the target's rows. For means and shares, use the "
            t"default, {Argument('method', EntropyBalancing())} or "
            t"{Argument('method', StableWeights())}."
        )
