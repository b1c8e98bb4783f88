"""The part of the frontier of worst-case bias against ESS around a subgroup's weights."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from balancing.classes import RKHS, Linear
from balancing.data.matrix import is_sparse, transform_lazily
from balancing.data.samples import Samples, compute_ess
from balancing.data.standardized_matrix import compute_weighted_sum
from balancing.errors import BalancingError, InputError
from balancing.estimation.design import WeightingTask
from balancing.estimation.methods.base import Weighting
from balancing.estimation.methods.provenance import FrontierCurve, FrontierPoint, ProblemSpec
from balancing.kernels.nystrom import Landmarks
from balancing.utils.arrays import Array, Index

_POINT_COUNT, _RANK = 11, 200
_MAX_ROWS, _MAX_LINEAR_ROWS, _MAX_LINEAR_ENTRIES = 1000, 20_000, 2_000_000


def trace_frontier(task: WeightingTask, weighting: Weighting, r: Array) -> FrontierCurve:
    """Trace the frontier of the class of the normalized weights `r`, or else that of the means."""
    if is_sparse(task.source) and len(task.names) > _MAX_ROWS:
        raise InputError(f"{len(task.names):,} columns are too many for a subsample of the rows.")
    if weighting.transform_task is not None:
        task = weighting.transform_task(task)
    spec, solution = weighting.spec or ProblemSpec.from_mean_balance(), weighting.solution
    task, is_low_rank = spec.scale_task(task), False
    if isinstance(spec.function_class, RKHS) and max(len(r), len(task.q)) > _MAX_ROWS:
        (task, spec), is_low_rank = _approximate_kernel(task, spec, spec.function_class), True
    is_linear = is_low_rank or spec.is_linear or weighting.outcome is not None
    subsample, rows, inclusion = _subsample_task(task, r, is_linear)
    weights = r[rows] / inclusion
    is_sampled = len(rows) < len(r) or (not is_linear and len(subsample.q) < len(task.q))
    if is_sampled and is_linear:
        # Shift the target so that the weights have the same imbalance as on the full data.
        shift = weights @ subsample.source / weights.sum() - compute_weighted_sum(task.source, r)
        subsample = replace(subsample, target=subsample.target + shift)
    problem = spec.make_problem(subsample)
    delta = problem.ipm(weights) if is_linear or solution is None else solution.delta
    fitted = FrontierPoint(compute_ess(r), delta)
    points = [] if is_sampled or is_low_rank or solution is None else [fitted]
    dispersion = max(compute_ess(task.p) / fitted.ess - 1, 0.1)
    fitted_sigma2 = 0.0 if solution is None or spec.scaling == "target" else solution.sigma2
    for sigma2 in _make_sigma2_grid(problem.delta_max, dispersion, fitted_sigma2):
        try:
            point = problem.solve(sigma2=sigma2)
        except BalancingError:
            break  # smaller values are harder to solve, and a partial curve is still useful
        w = task.p[rows] * point.ratio
        ess = np.sum(w / inclusion) ** 2 / np.sum(w**2 / inclusion)
        points.append(FrontierPoint(float(ess), point.delta))
    points.sort(key=lambda point: -point.delta)
    sizes = (len(rows), len(task.q if is_linear else subsample.q)) if is_sampled else None
    is_anchored = is_linear or not is_sampled
    return FrontierCurve(spec.description, tuple(points), fitted, sizes, is_anchored)


def _approximate_kernel(
    task: WeightingTask, spec: ProblemSpec, rkhs: RKHS
) -> tuple[WeightingTask, ProblemSpec]:
    """Restate a kernel problem as a linear one on landmark features, then those of `exact`."""
    samples = Samples.from_inputs(task.source, task.target, task.p, task.q)
    landmarks, exact = Landmarks.from_samples(samples, rkhs.kernel, rkhs.rank or _RANK), spec.exact
    rank = len(landmarks)

    def compute_features(x: Array) -> Array:
        return np.hstack([landmarks(x), *([exact.compute_features(x)] if exact else [])])

    width = compute_features(task.source[:2]).shape[1]
    # The caller reads them only by `Matrix`'s operations until it has drawn a subsample.
    source: Any = transform_lazily(compute_features, task.source, column_count=width)
    target: Any = transform_lazily(compute_features, task.target, column_count=width)
    description = f"{spec.description}, approximated with {rank} landmark rows"
    linear = Linear(rkhs.radius, features=lambda x: x[:, :rank])
    trailing = exact and Linear(features=lambda x: x[:, rank:])
    spec = ProblemSpec(description, linear, spec.divergence, trailing, spec.scaling)
    return replace(task, source=source, target=target), spec


def _make_sigma2_grid(delta_max: float, dispersion: float, fitted_sigma2: float) -> list[float]:
    """Return decreasing values of σ² that bracket `fitted_sigma2`, if it is positive and finite."""
    # At this σ², σ²·dispersion equals the squared bias of the sampling weights.
    break_even = delta_max**2 / dispersion
    if not break_even:
        return [math.inf]
    high, low = 5 * max(break_even, delta_max**2), break_even / 1000
    if 0 < fitted_sigma2 < math.inf:
        high = max(high, 5 * fitted_sigma2)
        low = max(min(fitted_sigma2, break_even) / 20, break_even / 1e6)
    return [math.inf, *np.geomspace(high, low, _POINT_COUNT)]


def _subsample_task(
    task: WeightingTask, r: Array, is_linear: bool
) -> tuple[WeightingTask, Index, Array]:
    """Return a smaller task, its source row indices, and their inclusion probabilities.

    Rows with large weights are oversampled, since a uniform sample would miss them.
    """
    count = _MAX_ROWS
    if is_linear:
        count = max(count, min(_MAX_LINEAR_ROWS, _MAX_LINEAR_ENTRIES // task.source.shape[1]))
        target, q = compute_weighted_sum(task.target, task.q)[None], np.ones(1)
    else:
        rows, inclusion = _draw_poisson_sample(task.q, count)
        target, q = task.target[rows], task.q[rows] / inclusion
    rows, inclusion = _draw_poisson_sample(task.p + np.abs(r) / np.abs(r).sum(), count)
    p = task.p[rows] / inclusion
    samples = task.source[rows], target, p / p.sum(), q / q.sum()
    return WeightingTask(*samples, task.names, task.masses), rows, inclusion


def _draw_poisson_sample(sizes: Array, expected_count: int) -> tuple[Index, Array]:
    """Return sampled indices, and their inclusion probabilities, proportional to `sizes`."""
    if len(sizes) <= expected_count:
        return np.arange(len(sizes)), np.ones(len(sizes))
    inclusion = np.minimum(expected_count * sizes / sizes.sum(), 1)
    rows = np.flatnonzero(np.random.default_rng(0).random(len(sizes)) < inclusion)
    return rows, inclusion[rows]
