"""The entry points of the estimators."""

from dataclasses import fields
from typing import Any

from balancing.data.frames.partitions import load_dask_table
from balancing.data.frames.tables import is_label
from balancing.data.matrix import is_dask_collection
from balancing.errors import Argument, InputError
from balancing.estimation.design import Study, StudyOptions, in_memory, partitioned
from balancing.estimation.methods import Method
from balancing.estimation.results.call_record import CallRecord
from balancing.estimation.results.fit import Estimate, Fit
from balancing.estimation.results.inference import InferenceOptions
from balancing.estimation.results.weighted_study import WeightedStudy
from balancing.utils.arrays import Array
from balancing.utils.progress import track_stage
from balancing.utils.threads import limit_blas_threads


def balance(
    data: Any,
    treatment: Any,
    covariates: Any = None,
    estimand: str = "ATT",
    method: Method | None = None,
    *,
    treated: Any = None,
    control: Any = None,
    sample_weight: Any = None,
    cluster: Any = None,
    by: Any = None,
    missing: str = "error",
) -> Fit:
    """Weight each treatment group to resemble the estimand's target, without using an outcome.

    Args:
        data: A pandas, polars or Dask table of n rows, or an array of shape (n, d).
        treatment: Each row's group: a column's name or an array of shape (n,), as are
            `sample_weight`, `cluster` and `by`.
        covariates: A list of column names, or a formula. For an array, the default is all columns.
        estimand: "ATT", "ATC" or "ATE", for a target of the treated, the controls or all rows.
        method: The weighting method. The default is `Minimax()`.
        treated: The treated group's label, unless the treatment is 0/1 or boolean.
        control: With several arms, the one to compare it with. The default is the first other.
        sample_weight: Nonnegative sampling weights.
        cluster: Labels of rows that were sampled or treated together.
        by: Subgroup labels. Covariates are balanced within each level.
        missing: "indicator" to balance missing covariate values, or "error" to reject them.

    Returns:
        The weights, of shape (n,), with their diagnostics.

    Raises:
        InputError: If an argument or a column is invalid.
        InfeasibleError: If no weights satisfy the method's constraints.
        OverlapError: If `DensityRatio` finds propensity scores of 0 or 1.
        ConvergenceError: If a solution cannot be certified.
    """
    study, call = _prepare_call("balance", locals())
    return Fit(WeightedStudy.from_method(study, method, call))


@limit_blas_threads()
def reweight(
    source: Any,
    target: Any,
    covariates: Any = None,
    method: Method | None = None,
    *,
    source_weights: Any = None,
    target_weights: Any = None,
    cluster: Any = None,
    by: Any = None,
    missing: str = "error",
    population: str = "sampled",
) -> Fit:
    """Weight `source` to resemble `target`, without using an outcome.

    Args:
        source: A pandas, polars or Dask table of n rows, or an array of shape (n, d).
        target: A table of m rows, an array of shape (m, d), or a dict of means and shares.
        covariates: A list of column names, or a formula. The default is all columns of an array,
            or the keys of a dict.
        method: The weighting method. The default is `Minimax()`.
        source_weights: Sampling weights: a column's name or an array of shape (n,).
        target_weights: Sampling weights: a column's name or an array of shape (m,).
        cluster: Labels of rows that were sampled together: a column's name or an array of shape
            (n,). The target shares the source's clusters if it has the named column.
        by: A column of both tables. Covariates are balanced within each of its levels.
        missing: "indicator" to balance missing covariate values, or "error" to reject them.
        population: The default for `Fit.estimate`: "rows" if the target is the whole population.

    Returns:
        The source's weights, of shape (n,), with their diagnostics.

    Raises:
        BalancingError: The same subclasses as `balance` raises.
    """
    InferenceOptions("difference", 0.95, population)  # validates it before the solve
    study, call = _prepare_call("reweight", locals())
    return Fit(WeightedStudy.from_method(study, method, call), population=population)


def estimate_effect(
    data: Any,
    treatment: Any,
    outcome: Any,
    covariates: Any = None,
    estimand: str = "ATT",
    method: Method | None = None,
    *,
    treated: Any = None,
    control: Any = None,
    sample_weight: Any = None,
    cluster: Any = None,
    by: Any = None,
    missing: str = "error",
    outcome_model: Any = None,
    contrast: str = "difference",
    level: float = 0.95,
    population: str = "sampled",
    seed: int = 0,
    progress: bool = True,
) -> Estimate:
    """Estimate a treatment effect, by default with augmented minimax weights.

    The arguments are those of `balance` and `Fit.estimate`, and the following.

    Args:
        outcome: A column's name, or an array of shape (n,).
        method: If given, its weights are used and no outcome model corrects them.
        outcome_model: A scikit-learn model to cross-fit, as one more member of the stack.
        seed: For an `outcome_model` whose own random_state is None. Nothing else is random.
        progress: Whether to show progress on a terminal.

    Returns:
        The effect with its confidence interval. Its `fit` holds the weights.

    Raises:
        BalancingError: The same subclasses as `balance` and `Fit.estimate` raise.
    """
    if is_label(outcome) and is_label(treatment) and outcome == treatment:
        raise InputError(t"{Argument('outcome')} and {Argument('treatment')} are both {outcome!r}.")
    return _compute_estimate("estimate_effect", locals(), contrast)


def estimate_mean(
    source: Any,
    target: Any,
    outcome: Any,
    covariates: Any = None,
    method: Method | None = None,
    *,
    source_weights: Any = None,
    target_weights: Any = None,
    cluster: Any = None,
    by: Any = None,
    missing: str = "error",
    outcome_model: Any = None,
    level: float = 0.95,
    population: str = "sampled",
    seed: int = 0,
    progress: bool = True,
) -> Estimate:
    """Estimate the target's mean of an outcome that is observed only in the source.

    The other arguments are those of `reweight` and `estimate_effect`.

    Args:
        outcome: The name of a column of `source`, or an array of shape (n,).

    Returns:
        The mean with its confidence interval. Its `fit` holds the weights.

    Raises:
        BalancingError: The same subclasses as `reweight` and `Fit.estimate` raise.
    """
    return _compute_estimate("estimate_mean", locals(), "difference")


def encode_samples(source: Any, target: Any, covariates: Any, missing: str) -> tuple[Array, Array]:
    """Encode and standardize two tables as `reweight` does, into matrices (n, d) and (m, d)."""
    options = StudyOptions(covariates=covariates, missing=missing)
    study = in_memory.make_two_sample_study(source, target, options)
    task = study.make_in_memory_task(study.subgroups[0]).standardize()
    return task.source, task.target


def _prepare_call(function: str, arguments: dict[str, Any]) -> tuple[Study, CallRecord]:
    """Build the study and the record of a call, from all arguments of the public `function`."""
    names = arguments.keys() & {field.name for field in fields(StudyOptions)}
    options = StudyOptions(**{name: arguments[name] for name in names})
    # An iterator of covariates can be read only once, and `options` has read it.
    call = CallRecord.from_arguments(function, arguments | {"covariates": options.covariates})
    table, target = arguments.get("data", arguments.get("source")), arguments.get("target")
    backend = partitioned if is_dask_collection(table) else in_memory
    if "treatment" in arguments:
        return backend.make_treatment_study(table, options), call
    if backend is in_memory and is_dask_collection(target):
        other_columns = options.target_weights, options.cluster, options.by
        target = load_dask_table(target, "target", options.covariates, other_columns)
    return backend.make_two_sample_study(table, target, options), call


def _compute_estimate(function: str, arguments: dict[str, Any], contrast: str) -> Estimate:
    options = InferenceOptions(contrast, arguments["level"], arguments["population"])
    study, call = _prepare_call(function, arguments)
    y, model = study.read_outcome(arguments["outcome"]), arguments["outcome_model"]
    with track_stage("Estimating", arguments["progress"]):
        from balancing.estimation.results.weighted_mean import infer_from_weights

        if arguments["method"] is None and study.has_target_rows:
            from balancing.estimation.results.adaptive_estimate import learn_weights

            weighted = learn_weights(study, y, model, arguments["seed"], call)
        elif model is None:
            weighted = WeightedStudy.from_method(study, arguments["method"], call)
        else:
            raise InputError(t"{Argument('outcome_model')} needs target rows and no method.")
        inference = infer_from_weights(weighted, y, options, call)
    return Estimate(Fit(weighted, inference, options.population), inference)
