"""The weighted mean of an outcome under given weights, with its influence values and bias."""

import math
from dataclasses import replace

import numpy as np

from balancing.errors import Argument, InputError
from balancing.estimation import influence
from balancing.estimation.design import Study, Subgroup, WeightingTask
from balancing.estimation.influence import LinearizedStatistic
from balancing.estimation.methods.base import Weighting
from balancing.estimation.nuisance.bias_model import BiasModel
from balancing.estimation.nuisance.outcome_summary import OutcomeSummary
from balancing.estimation.nuisance.regression import (
    RidgeRegression,
    compute_least_squares_residuals,
)
from balancing.estimation.nuisance.size_limits import MAX_MODELED_LEVELS, check_model_memory
from balancing.estimation.results.call_record import CallRecord
from balancing.estimation.results.inference import Inference, InferenceOptions
from balancing.estimation.results.weighted_study import WeightedStudy
from balancing.utils.arrays import Array, Index
from balancing.utils.progress import track_stage
from balancing.utils.threads import limit_blas_threads

_BALANCE_TOLERANCE = 1e-6  # the solvers' accuracy, in standard deviations


@limit_blas_threads()
def infer_from_weights(
    weighted: WeightedStudy, y: Array, options: InferenceOptions, call: CallRecord
) -> Inference:
    """Run inference on the outcome `y`, for weights that were computed without it."""
    study, means = weighted.study, {}
    learned = {
        subgroup: outcome.summary
        for subgroup, weighting in weighted.weightings.items()
        if (outcome := weighting.outcome) and np.array_equal(outcome.y, y[subgroup.source])
    }
    largest_arms = {key.level: learned[key] for key in sorted(learned, key=lambda x: len(x.source))}
    for subgroup, weighting in weighted.weightings.items():
        summary = largest_arms.get(subgroup.level) if subgroup.is_target else learned.get(subgroup)
        with study.label_errors(subgroup):
            arguments = weighting, y[subgroup.source], summary, options
            means[subgroup] = _compute_weighted_mean(study, subgroup, *arguments)
    return Inference(study, y, means, options, call)


@track_stage("Estimating the standard error")
def _compute_weighted_mean(
    study: Study,
    subgroup: Subgroup,
    weighting: Weighting,
    y: Array,
    learned: OutcomeSummary | None,
    options: InferenceOptions,
) -> LinearizedStatistic:
    """Linearize the subgroup's weighted mean of `y`, which has a value for each of its rows.

    `learned` is the regression of y behind the weights, if there is one. For a subgroup that is its
    own target it is another arm's, whose predictions serve as a covariate.
    """
    influence.check_sampling_units(study, subgroup)
    p = study.source.get_weights(subgroup.source)
    r = p * weighting.ratio / (p @ weighting.ratio)
    clusters = None if study.clusters is None else study.clusters[subgroup.source]
    is_sampled = options.population == "sampled"

    def linearize_model(residuals: Array, predictions: Array) -> LinearizedStatistic:
        arrays = y, r, residuals, predictions
        return influence.linearize_mean(study, subgroup, *arrays, is_sampled=is_sampled)

    if options.fixed_weights:
        values = influence.compute_fixed_weight_influence(r, len(subgroup.target), y)
        return influence.make_mean_statistic(study, subgroup, y, r, values)
    if subgroup.is_target and is_sampled:
        constant = RidgeRegression.fit(np.zeros((len(y), 1)), y, len(y) * r, 0.0, clusters)
        return linearize_model(constant.residuals, np.zeros(len(y)))
    if learned is not None and not subgroup.is_target:
        statistic = linearize_model(learned.residuals, learned.predictions)
        return replace(statistic, bias=learned.bias, unit_bias=learned.unit_bias)
    remedy = t"{Argument('fixed_weights', True)} to fit.estimate"
    is_sparse = weighting.is_linear or (subgroup.is_target and learned is None)
    is_sparse &= study.design.needs_sparse_form(len(y) + len(subgroup.target))
    check_model_memory(study, subgroup, remedy, stores_features=False, is_sparse=is_sparse)
    raw = study.make_in_memory_task(subgroup, is_sparse)
    # Balancing is equivalent to a regression weighted by the ratio's derivative in its dual value:
    # r for exponential weights, and p on the support for weights that are clipped at zero.
    w = np.abs(r) if weighting.ratio.min() > 0 else p * (r != 0)
    support_size = int(np.count_nonzero(w))

    def linearize_linear_model(task: WeightingTask, max_rank: int) -> LinearizedStatistic | None:
        linear = RidgeRegression.fit(task.source, y, w / w.mean(), 0.0, clusters)
        if linear.root.shape[1] > max_rank:
            return None
        return linearize_model(compute_least_squares_residuals(linear), linear.predict(task.target))

    if not raw.has_target_rows:
        task = raw.select_model_columns().standardize()
        if (mean := linearize_linear_model(task, support_size - 2)) is None:
            raise InputError("The target's means leave no degrees of freedom for a standard error.")
        bias, unit_bias = _estimate_linear_bias(task, y, r)
        return replace(mean, bias=bias, unit_bias=unit_bias)
    mean = None
    if weighting.influence is not None and influence.has_sampled_target(study, is_sampled):
        mean = influence.make_mean_statistic(study, subgroup, y, r, weighting.influence(y))
    elif weighting.is_linear:
        task = raw.select_model_columns().standardize()
        mean = linearize_linear_model(task, (support_size - 1) // 2)
    bias = unit_bias = 0.0
    if is_sparse:
        # The rarer levels count as noise in the bias model, and add their linear bias to it.
        task, (raw, modeled) = raw.standardize(), raw.select_common_levels(MAX_MODELED_LEVELS)
        bias, unit_bias = _estimate_linear_bias(task, y, r, modeled)
    model = BiasModel.fit(raw, y, r, learned and learned.predictions)
    if mean is None:
        mean = linearize_model(model.regression.residuals, model.regression.predict(model.target))
    return replace(mean, bias=bias + model.bias, unit_bias=unit_bias + model.unit_bias)


def _estimate_linear_bias(
    task: WeightingTask, y: Array, r: Array, excluded_columns: Index | None = None
) -> tuple[float, float]:
    """Return the bias and the unit bias of r′y over linear functions of a standardized `task`.

    The bias is the root mean square over the posterior of the slopes. Their prior variance equals
    the noise variance, so that imbalance counts also in a direction where the source is constant.
    """
    imbalance = task.q @ task.target - r @ task.source
    if excluded_columns is not None:
        imbalance[excluded_columns] = 0.0
    if np.abs(imbalance).max() <= _BALANCE_TOLERANCE:
        return 0.0, 0.0
    model = RidgeRegression.fit(task.source, y, len(y) * task.p, 1.0, task.source_clusters)
    slope_error = math.sqrt(task.p @ model.residuals**2) * model.compute_posterior_std(imbalance)
    outcome_std = math.sqrt(task.p @ (y - task.p @ y) ** 2)
    unit_bias = outcome_std * float(np.linalg.norm(imbalance / task.smd_scale))
    return math.hypot(imbalance @ model.coefficients, slope_error), unit_bias
