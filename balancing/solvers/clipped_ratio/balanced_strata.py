"""The ratios and the dual value at which each stratum's mass is nearest to the target's."""

import numpy as np

from balancing.data.support import sum_by_index
from balancing.divergences import Divergence
from balancing.divergences.row_parameters import RowParameters
from balancing.utils.arrays import Array, Index

_MASS_TOLERANCE = 1e-14
_MAX_DUAL_DISTANCE = 1e100
_MAX_NEWTON_ITERATIONS = 20


def balance_strata(
    divergence: Divergence, p: Array, strata: Index, q: Array, center: float
) -> tuple[Array, Array]:
    """Solve Σ p·φ*′(s) = q for one dual value s in each stratum.

    Args:
        divergence: The divergence of the groups of rows.
        p: The groups' probabilities, of shape (n,).
        strata: Each group's stratum. Unless `divergence` differs by row, it is 0, ..., n − 1.
        q: The strata's target masses, of shape (k,) and of any sign.
        center: Of several solutions s, one that is near this is returned.

    Returns:
        The ratios, of shape (n,), and the dual values, of shape (k,). A stratum whose q is
        unattainable has ratios at a bound and an infinite dual value, so f = ±B there for every μ.
    """
    if divergence.row_count is None:
        ratio = np.clip(q / p, *divergence.domain)
        dual_values, shortfall = divergence.score(ratio), p * (q / p - ratio)
    else:
        with np.errstate(all="ignore"):
            ratio, dual_values, shortfall = _solve_by_newton(divergence, p, strata, q, center)
            if (is_unsolved := np.isnan(shortfall)).any():
                rows = np.flatnonzero(is_unsolved[strata])
                indices = np.cumsum(is_unsolved)[strata[rows]] - 1
                ratio[rows], dual_values[is_unsolved], shortfall[is_unsolved] = _bisect_dual_values(
                    divergence.take_rows(rows), p[rows], indices, q[is_unsolved], center
                )
    is_unattainable = np.abs(shortfall) > _MASS_TOLERANCE * np.abs(q)
    return ratio, np.where(is_unattainable, np.copysign(np.inf, shortfall), dual_values)


def interpolate_ratios(start: Array, end: Array, fraction: Array | float) -> Array:
    """Return start + fraction·(end − start), or `start` where that is not finite.

    A cost that is large relative to its variance cancels the leading digits of a dual value, so
    that adjacent floating-point dual values can give masses that are far apart.
    """
    with np.errstate(invalid="ignore"):
        ratio = start + np.clip(fraction, 0.0, 1.0) * (end - start)
    return np.where(np.isfinite(ratio), ratio, start)


def _solve_by_newton(
    divergence: Divergence, p: Array, strata: Index, q: Array, center: float
) -> tuple[Array, Array, Array]:
    """Return the same as `_bisect_dual_values`, with a NaN shortfall where the iteration fails.

    Newton's method is applied to φ′ of each stratum's mean ratio, which is linear in the dual value
    under χ² and KL unless the rows differ in their variances or some are at a bound.
    """

    def sum_by_stratum(values: Array) -> Array:
        return sum_by_index(strata, p * values)

    base = RowParameters.from_divergence(divergence).base
    if base.row_count is not None:
        return np.empty(len(p)), np.empty(len(q)), np.full(len(q), np.nan)
    totals, lower = sum_by_index(strata, p), np.broadcast_to(divergence.domain[0], p.shape)
    scores = divergence.score(np.clip((q / totals)[strata], *divergence.domain))
    dual_values, target_scores = sum_by_stratum(scores) / totals, base.score(q / totals)
    min_masses = sum_by_stratum(lower)
    if (is_at_bound := q <= min_masses).any():
        dual_values[is_at_bound], rows = center, np.flatnonzero(is_at_bound[strata])
        np.minimum.at(dual_values, strata[rows], divergence.score(lower)[rows])
    for _ in range(_MAX_NEWTON_ITERATIONS):
        ratio = divergence.ratio(dual_values[strata])
        masses, curvature = sum_by_stratum(ratio), divergence.curvature(ratio)
        slopes, mean_ratio = sum_by_stratum(curvature), masses / totals
        steps = (
            (target_scores - base.score(mean_ratio)) * base.curvature(mean_ratio) * totals / slopes
        )
        steps[is_at_bound | ~np.isfinite(steps)] = 0.0
        dual_values += steps
        if not np.any(np.abs(steps) > 1e-13 * (1 + np.abs(dual_values))):
            break
    # The last step is applied to the ratios, since it can be below the dual values' resolution.
    ratio = np.clip(ratio + curvature * ((q - masses) / slopes)[strata], *divergence.domain)
    ratio = np.where(is_at_bound[strata], lower, ratio)
    is_solved = np.abs(q - sum_by_stratum(ratio)) <= _MASS_TOLERANCE * 10 * sum_by_stratum(
        np.abs(ratio)
    )
    is_solved &= np.abs(steps) <= 1e-13 * (1 + np.abs(dual_values))
    shortfall = np.where(is_at_bound, q - min_masses, np.where(is_solved, 0.0, np.nan))
    return ratio, dual_values, shortfall


def _bisect_dual_values(
    divergence: Divergence, p: Array, strata: Index, q: Array, center: float
) -> tuple[Array, Array, Array]:
    """Return the ratios, the dual values, and q minus the nearest attainable masses.

    Bisecting the bit patterns of the distances from `center` takes 63 steps at any scale.
    """

    def compute_ratio(distances: Index) -> Array:
        return divergence.ratio((center + direction * distances.view(np.float64))[strata])

    def sum_by_stratum(ratio: Array) -> Array:
        return sum_by_index(strata, p * ratio)

    direction = np.where(sum_by_stratum(divergence.ratio(np.full(len(p), center))) < q, 1.0, -1.0)
    near, far = np.zeros(len(q), np.int64), np.full(len(q), _MAX_DUAL_DISTANCE).view(np.int64)
    masses = direction * np.fmin(direction * q, direction * sum_by_stratum(compute_ratio(far)))
    while (far - near).max() > 1:
        middle = near + (far - near) // 2
        is_short = direction * (masses - sum_by_stratum(compute_ratio(middle))) > 0
        near, far = np.where(is_short, middle, near), np.where(is_short, far, middle)
    start, end = compute_ratio(near), compute_ratio(far)
    fraction = (masses - sum_by_stratum(start)) / sum_by_stratum(end - start)
    ratio = interpolate_ratios(start, end, fraction[strata])
    return ratio, center + direction * far.view(np.float64), q - masses
