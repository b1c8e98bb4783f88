"""Influence functions of weighted means, and their combination by the delta method."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from balancing.data.matrix import summarize_columns
from balancing.errors import Argument, InputError
from balancing.estimation.design import Study, Subgroup
from balancing.utils.arrays import Array, Index

type ArrayPair = tuple[Array, Array]  # values on the source's rows, and on the target's


@dataclass(frozen=True, eq=False)
class LinearizedStatistic:
    """A statistic, with the first-order contribution of each sampling unit to its error.

    A sampling unit is a cluster, or a row in a study without clusters. Only the k units that
    contribute are stored, so the statistics of all subgroups take memory linear in the row count.

    Attributes:
        units: The units' sorted indices, of shape (k,).
        influence_values: Their contributions, of shape (k,).
        working_variances: The expected squared influence values if the residuals are independent,
            with one variance in each subgroup. Of shape (k,).
        design_variances: The same up to a factor, if all residuals have one variance and are equal
            within a unit and subgroup. They depend on the weights alone. Of shape (k,).
        inverse_ess: The sum of the source rows' squared weights.
        bias: The estimated root mean square bias, over the class learned from the outcome.
        unit_bias: The worst-case bias over that class, scaled to the outcome's standard deviation.
        rare_event_se: An additional standard error for a two-valued outcome with few events.
        bounds: The range of values that the estimand can take.
    """

    value: float
    units: Index
    influence_values: Array
    working_variances: Array
    design_variances: Array
    inverse_ess: float = 0.0
    bias: float = 0.0
    unit_bias: float = 0.0
    rare_event_se: float = 0.0
    bounds: tuple[float, float] = -math.inf, math.inf


def linearize_mean(
    study: Study,
    subgroup: Subgroup,
    y: Array,
    r: Array,
    residuals: Array,
    predictions: Array,
    *,
    is_sampled: bool,
) -> LinearizedStatistic:
    """Linearize a subgroup's weighted mean r′y, given a regression of the outcome.

    Args:
        study: The study that contains `subgroup`.
        subgroup: Its n source rows and m target rows.
        y: The source rows' outcomes, of shape (n,).
        r: Their weights, which sum to 1 and may be negative, of shape (n,).
        residuals: Their out-of-fold or leverage-adjusted residuals, of shape (n,).
        predictions: The regression's predictions on the target's rows, of shape (m,).
        is_sampled: Whether the estimand refers to the population that the target was drawn from.

    Raises:
        InputError: If the covariates determine the clusters, so that no variance can be estimated.
    """
    is_sampled = has_sampled_target(study, is_sampled)
    _check_cluster_variation(study, subgroup, is_sampled)
    q = _normalize_target_weights(study, subgroup)
    deviations = _scale_by_count(study, subgroup.target, predictions - q @ predictions)
    values = r * residuals, q * deviations * is_sampled
    return make_mean_statistic(study, subgroup, y, r, values)


def make_mean_statistic(
    study: Study, subgroup: Subgroup, y: Array, r: Array, values: ArrayPair
) -> LinearizedStatistic:
    """Build the statistic r′y from the influence `values` of the subgroup's rows."""
    q = _normalize_target_weights(study, subgroup)
    source = _linearize_sample(study, subgroup.source, r, values[0])
    target = _linearize_sample(study, subgroup.target, q, values[1], is_source=False)
    return combine_statistics(float(r @ y), [(1.0, source), (1.0, target)])


def compute_fixed_weight_influence(r: Array, target_row_count: int, y: Array) -> ArrayPair:
    """Return the influence values of r′y if the normalized weights `r` are constants."""
    return r * (y - r @ y), np.zeros(target_row_count)


def pool_levels(
    study: Study, means: dict[Subgroup, LinearizedStatistic], is_sampled: bool
) -> LinearizedStatistic:
    """Average one group's `means` over the levels of `by`, by their shares of the target."""
    terms = [(subgroup.target_share, mean) for subgroup, mean in means.items()]
    value = sum(share * mean.value for share, mean in terms)
    if has_sampled_target(study, is_sampled) and len(means) > 1:
        # The levels' shares of the target have sampling error too.
        rows = np.concatenate([subgroup.target for subgroup in means])
        q = study.target.get_weights(rows)
        q = q / q.sum()
        row_counts = [len(subgroup.target) for subgroup in means]
        deviations = np.repeat([mean.value - value for mean in means.values()], row_counts)
        deviations = _scale_by_count(study, rows, deviations)
        terms.append((1.0, _linearize_sample(study, rows, q, q * deviations, is_source=False)))
    return combine_statistics(value, terms)


def combine_statistics(
    value: float, terms: list[tuple[float, LinearizedStatistic]]
) -> LinearizedStatistic:
    """Apply the delta method to (partial derivative, statistic) pairs.

    Biases add in absolute value, which bounds their root mean square under any correlation.
    Regularization leaves each subgroup's mean on the side of its unweighted mean. So confounding
    gives the levels' biases one sign, and the arms' biases opposite signs that add in a contrast.
    """
    units, indices = np.unique(np.concatenate([x.units for _, x in terms]), return_inverse=True)

    def sum_by_unit(parts: list[Array]) -> Array:
        return _sum_by_index(indices, np.concatenate(parts))

    return LinearizedStatistic(
        value,
        units,
        sum_by_unit([slope * term.influence_values for slope, term in terms]),
        sum_by_unit([slope**2 * term.working_variances for slope, term in terms]),
        sum_by_unit([slope**2 * term.design_variances for slope, term in terms]),
        sum(slope**2 * term.inverse_ess for slope, term in terms),
        sum(abs(slope) * term.bias for slope, term in terms),
        sum(abs(slope) * term.unit_bias for slope, term in terms),
        math.hypot(*(slope * term.rare_event_se for slope, term in terms)),
    )


def compute_difference(a: LinearizedStatistic, b: LinearizedStatistic) -> LinearizedStatistic:
    difference = combine_statistics(a.value - b.value, [(1.0, a), (-1.0, b)])
    return replace(difference, bounds=(a.bounds[0] - b.bounds[1], a.bounds[1] - b.bounds[0]))


def compute_log_ratio(a: LinearizedStatistic, b: LinearizedStatistic) -> LinearizedStatistic:
    if min(a.value, b.value) <= 0:
        message = f"A ratio needs positive means, not {a.value:g} and {b.value:g}."
        raise InputError(message, argument="contrast")
    ratio = combine_statistics(math.log(a.value / b.value), [(1 / a.value, a), (-1 / b.value, b)])
    if min(a.bounds[0], b.bounds[0]) <= 0:
        return ratio
    lower, upper = a.bounds[0] / b.bounds[1], a.bounds[1] / b.bounds[0]
    return replace(ratio, bounds=(math.log(lower), math.log(upper)))


def has_sampled_target(study: Study, is_sampled: bool) -> bool:
    """Return whether the target adds sampling error: a population's margins or cells do not."""
    return is_sampled and study.has_target_rows and not study.has_target_counts


def check_sampling_units(study: Study, subgroup: Subgroup) -> None:
    """Raise unless the subgroup has the two rows or clusters that a variance estimate needs."""
    if not np.ptp(_get_units(study, subgroup.source)):
        raise InputError("An interval needs at least two rows, and two clusters, in each group.")


def _check_cluster_variation(study: Study, subgroup: Subgroup, is_sampled: bool) -> None:
    """Raise if the covariates span the indicator of every cluster of a reweighted source.

    Residuals then sum to 0 in each cluster. A sampled target that shares the clusters is exempt,
    since the variation between clusters enters through its predictions.
    """
    if study.clusters is None or subgroup.is_target:
        return
    clusters, indices = np.unique(study.clusters[subgroup.source], return_inverse=True)
    if len(clusters) > len(study.design.names) + 1:
        return
    if is_sampled and np.isin(clusters, study.clusters[subgroup.target]).any():
        return
    x = study.design.take_rows(subgroup.source, study.design.needs_sparse_form(len(indices)))
    # A span that lacks any indicator lacks a generic combination of them too.
    combination = np.random.default_rng(0).normal(size=len(clusters))[indices]
    fitted, rank = _project_on_columns(x, combination - combination.mean())
    # Covariates of full row rank span every vector, whatever the clusters are.
    if rank + 1 < len(x) and np.allclose(fitted + combination.mean(), combination, 0, 1e-8):
        raise InputError(
            t"The covariates determine all {len(clusters)} clusters of {Argument('cluster')}, so "
            t"balancing leaves no variation between clusters to estimate a standard error from. "
            t"Pass the primary sampling units instead of strata, or omit {Argument('cluster')}."
        )


def _project_on_columns(x: Any, values: Array) -> tuple[Array, int]:
    """Return the least-squares fit on the centered columns, and their rank or a bound on it."""
    summary = summarize_columns(x, np.full(len(x), 1 / len(x)))
    x = (x - summary.mean) / np.sqrt(np.where(summary.variance > 0, summary.variance, 1.0))
    if isinstance(x, np.ndarray):
        coefficients, _, rank, _ = np.linalg.lstsq(x, values, 1e-10)
        return x @ coefficients, int(rank)
    from scipy.sparse.linalg import LinearOperator, lsmr

    operator = LinearOperator(x.shape, x.__matmul__, x.__rmatmul__, dtype=np.float64)
    return x @ lsmr(operator, values, atol=1e-13, btol=1e-13, maxiter=500)[0], x.shape[1]


def _linearize_sample(
    study: Study, rows: Index, weights: Array, values: Array, is_source: bool = True
) -> LinearizedStatistic:
    """Sum one sample's influence `values` by unit, as a statistic of value 0."""
    units, indices = np.unique(_get_units(study, rows), return_inverse=True)
    inverse_ess = float(weights @ weights)
    return LinearizedStatistic(
        0.0,
        units,
        _sum_by_index(indices, values),
        _sum_by_index(indices, weights**2) * (values @ values) / inverse_ess,
        _sum_by_index(indices, np.abs(weights)) ** 2 * is_source,
        inverse_ess * is_source,
    )


def _scale_by_count(study: Study, rows: Index, deviations: Array) -> Array:
    """Divide each target row's deviation by √count if the row stands for that many sampled ones."""
    if study.max_cell_count is None:
        return deviations
    return deviations / np.sqrt(study.max_cell_count * study.target.get_weights(rows))


def _normalize_target_weights(study: Study, subgroup: Subgroup) -> Array:
    weights = study.target.get_weights(subgroup.target)
    return weights / weights.sum()


def _get_units(study: Study, rows: Index) -> Index:
    return rows if study.clusters is None else study.clusters[rows]


def _sum_by_index(indices: Index, values: Array) -> Array:
    return np.bincount(indices, values).astype(np.float64, copy=False)
