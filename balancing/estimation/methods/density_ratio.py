"""Weights from a classifier that distinguishes the target from the source."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial, reduce
from typing import Any, cast

import numpy as np

from balancing.errors import Argument, InputError, OverlapError
from balancing.estimation.design import AnyTask, WeightingTask
from balancing.estimation.influence import compute_fixed_weight_influence
from balancing.estimation.methods.base import Method, Weighting
from balancing.estimation.methods.means import check_target_rows
from balancing.estimation.methods.separation import (
    MAX_UNSUPPORTED_SHARE,
    check_column_support,
    describe_separation,
    raise_overlap_error,
)
from balancing.estimation.nuisance.calibration import fit_calibration
from balancing.estimation.nuisance.logistic import LogisticModel
from balancing.estimation.nuisance.propensity import CrossFittedClassifier, PropensityModel
from balancing.utils.arrays import Array
from balancing.utils.validation import validate_number

_CALIBRATIONS = ("auto", None, "platt", "isotonic", "binned")
_MAX_PROBABILITY = 1 - 1e-7
_RIDGE = 1.0  # a standard normal prior on the slope of each standardized column


@dataclass(frozen=True)
class DensityRatio(Method):
    """The odds that a row lies in the target. With a treatment, inverse probability weighting.

    Args:
        classifier: Any scikit-learn classifier, which is cross-fitted. The default is unpenalized
            logistic regression on all rows, or a ridge fit if separation leaves that undefined.
        calibration: "platt", "isotonic", "binned" or None, fitted to the probabilities. "auto"
            applies "platt" to a `classifier` if that reduces the imbalance, and otherwise none.
        clip: c or (low, high), to keep the probability of lying in the source within [c, 1 − c].
        constant: How the odds become a ratio: divided by their "mean" over the source, or
            multiplied by the ratio of the samples' "sizes". `weights` average 1 either way.
        seed: For the folds, and for a classifier whose own random_state is None.

    Raises:
        InputError: If an argument has none of the values above.

    References:
        Lunceford and Davidian (2004), Stratification and weighting via the propensity score in
        estimation of causal treatment effects: a comparative study.
    """

    classifier: Any = None
    calibration: str | None = "auto"
    clip: float | tuple[float, float] | None = None
    _: KW_ONLY
    constant: str = "mean"
    seed: int = 0

    def __post_init__(self) -> None:
        for name, choices in (("calibration", _CALIBRATIONS), ("constant", ("mean", "sizes"))):
            if (value := getattr(self, name)) not in choices:
                raise InputError(t"{Argument(name)} must be one of {choices}, not {value!r}.")
        model, clip = self.classifier, self.clip
        has_scores = hasattr(model, "predict_proba") or hasattr(model, "decision_function")
        if model is not None and not has_scores:
            raise InputError(t"{Argument('classifier')} must be from scikit-learn, not {model!r}.")
        low, high = self._clip_bounds
        if clip is not None and not 0 < low < high <= 1:
            expected = "c in (0, ½), or 0 < low < high ≤ 1"
            raise InputError(t"{Argument('clip')} must be {expected}, not {clip!r}.")

    @property
    def _clip_bounds(self) -> tuple[float, float]:
        if isinstance(self.clip, tuple | list) and len(self.clip) == 2:
            return validate_number(self.clip[0], "clip"), validate_number(self.clip[1], "clip")
        low = 0.0 if self.clip is None else validate_number(self.clip, "clip")
        return low, 1 - low

    def compute_weights(self, task: AnyTask) -> Weighting:
        check_target_rows(self, task)
        if task.is_partitioned:
            remedy = "call .compute() on the data"
            raise InputError(t"{Argument('method', self)} needs the rows in memory; {remedy}.")
        task, notes = cast(WeightingTask, task), []
        model, n = PropensityModel(task.standardize()), len(task.p)
        fitted: LogisticModel | CrossFittedClassifier
        if self.classifier is None:
            fitted = self._fit_logistic_model(task, model)
            unclipped = fitted.predict(model.matrix)
            if fitted.penalty.any():
                cause = f"The covariates separate some rows: {describe_separation(task)}"
                notes.append(f"{cause}. The logistic regression therefore has a ridge penalty.")
        else:
            fitted = model.cross_fit_classifier(self.classifier, self.seed)
            unclipped = fitted.predict_out_of_fold()
        steps: list[Callable[[Array], Array]] = [task.make_scaler(), fitted.predict]
        if calibrate := self._select_calibration(task, model, unclipped):
            steps.append(calibrate)
            unclipped = calibrate(unclipped)
        probabilities = _clip_probabilities(self._clip_bounds, unclipped)
        if clipped_count := int(np.sum(np.abs(unclipped - probabilities)[:n] > 1e-12)):
            notes.append(f"The propensity was clipped in {clipped_count} of {n} rows.")
        self._check_overlap(task, probabilities[:n], probabilities[n:])
        offset, mean_odds = _get_offset(task), _compute_mean_odds(model)
        masses = offset + _compute_odds(probabilities[:n])
        divisor = float(task.p @ masses) if self.constant == "mean" else offset + mean_odds
        r = task.p * masses / (task.p @ masses)
        influence = partial(compute_fixed_weight_influence, r, len(task.q))
        if isinstance(fitted, LogisticModel) and not calibrate and not clipped_count:
            elasticity = probabilities[:n] if offset else np.ones(n)
            influence = partial(model.compute_influence, fitted, r, elasticity)
        steps.append(partial(_clip_probabilities, self._clip_bounds))
        return Weighting(
            masses / divisor,
            notes=tuple(notes),
            influence=influence,
            propensity=1 - model.take_target_values(unclipped),
            clipped_count=clipped_count,
            ratio_function=partial(_predict_ratio, steps, offset, divisor),
        )

    def _select_calibration(
        self, task: WeightingTask, model: PropensityModel, probabilities: Array
    ) -> Callable[[Array], Array] | None:
        """Return the function that calibrates `probabilities`, or None.

        Platt scaling removes the bias from a classifier's class weights or shrinkage. But it
        flattens noisy probabilities, such as a deep forest's, so "auto" compares the imbalance.
        """
        arguments = probabilities, model.labels, model.weights
        if self.calibration != "auto":
            return fit_calibration(self.calibration, *arguments) if self.calibration else None
        if self.classifier is None:
            return None
        calibrate = fit_calibration("platt", *arguments)
        candidates = probabilities, calibrate(probabilities)
        before, after = (self._compute_imbalance(task, model, x) for x in candidates)
        return calibrate if after < before else None

    def _compute_imbalance(
        self, task: WeightingTask, model: PropensityModel, probabilities: Array
    ) -> float:
        """Return the sum of the squared SMDs of the columns and of their absolute deviations."""
        source = _clip_probabilities(self._clip_bounds, probabilities[: len(task.p)])
        if source.max() > _MAX_PROBABILITY or not source.any():
            return math.inf
        offset, scaled = _get_offset(task), task.standardize()
        r = task.p * (offset + _compute_odds(source)) / (offset + _compute_mean_odds(model))
        r /= r.sum() if self.constant == "mean" else 1.0
        differences = (
            r @ f(scaled.source) - task.q @ f(scaled.target) for f in (np.asarray, np.abs)
        )
        return float(sum(difference @ difference for difference in differences))

    def _fit_logistic_model(self, task: WeightingTask, model: PropensityModel) -> LogisticModel:
        """Fit by maximum likelihood, or with a penalty if that gives a row infinite odds."""
        logistic = model.fit_logistic_model()
        is_finite = (
            self.clip is not None or logistic.predict(model.matrix).max() <= _MAX_PROBABILITY
        )
        if is_finite or not logistic.is_separated(model.weights.sum()):
            return logistic
        logistic = model.fit_logistic_model(_RIDGE)
        check_column_support(task, float(model.labels.mean()))
        # Many columns can separate the training rows by chance, but not held-out rows.
        logits = logistic.compute_held_out_logits(model.matrix, model.labels, model.weights)
        source, target = np.split(logits, [len(task.p)])
        if (count := int(np.sum(target > source.max()))) > len(target) // 2:
            raise_overlap_error(task, count)
        return logistic

    def _check_overlap(self, task: WeightingTask, source: Array, target: Array) -> None:
        """Check each sample's probabilities of lying in the target."""
        source_count, target_count = (int(np.sum(x > _MAX_PROBABILITY)) for x in (source, target))
        # No weight uses a target row's probability, and a flexible classifier gives 1 by chance.
        max_share = MAX_UNSUPPORTED_SHARE if self.classifier is None else 0.5
        if source_count or target_count > max_share * len(target) or not source.any():
            raise_overlap_error(task, source_count + target_count or len(source))


def _get_offset(task: WeightingTask) -> float:
    """If the target contains the source, a row represents itself too: its weight is 1 + odds."""
    return 0.0 if task.source_in_target is None else 1.0


def _compute_odds(probabilities: Array) -> Array:
    return probabilities / (1 - probabilities)


def _compute_mean_odds(model: PropensityModel) -> float:
    """Return the source's expected odds under a calibrated model: the ratio of the classes."""
    return float(model.weights @ model.labels / (model.weights @ (1 - model.labels)))


def _clip_probabilities(bounds: tuple[float, float], probabilities: Array) -> Array:
    return 1 - np.clip(1 - probabilities, *bounds)


def _predict_ratio(
    steps: list[Callable[[Array], Array]], offset: float, divisor: float, rows: Array
) -> Array:
    """Evaluate the ratio, given the `steps` from rows to probabilities of lying in the target."""
    probabilities = reduce(lambda values, step: step(values), steps, rows)
    if count := int(np.sum(probabilities > _MAX_PROBABILITY)):
        raise OverlapError(
            t"{count} of the {Argument('rows')} have a propensity of 0 and an infinite ratio. "
            t"Fit with {Argument('clip', ...)} to limit it."
        )
    return (offset + _compute_odds(probabilities)) / divisor
