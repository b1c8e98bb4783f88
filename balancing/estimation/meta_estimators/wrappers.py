"""scikit-learn estimators that minimize the risk on a target population.

References:
    Shimodaira (2000), Improving predictive inference under covariate shift by weighting the
    log-likelihood function.
"""

from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn import base
from sklearn.utils import Tags, _safe_indexing, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from balancing.data.frames.tables import to_table
from balancing.errors import Argument, InputError, OverlapError, emit_warning
from balancing.estimation.design import AnyTask, Study, StudyOptions
from balancing.estimation.design.estimands import select_arms
from balancing.estimation.design.in_memory import make_treatment_study, make_two_sample_study
from balancing.estimation.methods import Method
from balancing.estimation.nuisance.weight_routing import fit_with_weights
from balancing.estimation.results.diagnostics import compute_out_of_range_shares
from balancing.estimation.results.fit import Fit
from balancing.estimation.results.weighted_study import WeightedStudy
from balancing.utils.arrays import Array
from balancing.utils.formatting import format_items


class _Wrapper(base.MetaEstimatorMixin, base.BaseEstimator):
    def __init__(
        self, estimator: Any, method: Method | None = None, covariates: Any = None
    ) -> None:
        self.estimator = estimator
        self.method = method
        self.covariates = covariates

    def _make_options(self, X: Any, **options: Any) -> StudyOptions:
        covariates = list(to_table(X, "X").columns) if self.covariates is None else self.covariates
        return StudyOptions(covariates=covariates, **options)

    def _fit_weights(self, study: Study) -> Array:
        self.fit_ = Fit(WeightedStudy.from_method(study, self.method, None, _check_overlap))
        weights = np.array(self.fit_.weights, np.float64)
        if weights.min() < 0:
            raise InputError(t"{Argument('method', self.method)} gave negative sample weights.")
        return weights


def _check_overlap(task: AnyTask) -> None:
    if (is_disjoint := compute_out_of_range_shares(task) > 0.95).any():
        raise OverlapError(
            t"There is no overlap in {format_items(np.array(task.names)[is_disjoint])}. If this "
            t"is a pipeline's last step, {Argument('X_target')} was not transformed; wrap the "
            t"whole pipeline instead."
        )


def _drop_index(values: Any) -> np.ndarray | None:
    """Match `values` to X by position and not by index, as scikit-learn matches y."""
    return None if values is None else np.asarray(values)


def _make_method_check(name: str) -> Callable[[_Wrapper], bool]:
    return lambda self: hasattr(getattr(self, "estimator_", self.estimator), name)


class _Reweighted(_Wrapper):
    def fit(
        self, X: Any, y: Any, X_target: Any = None, sample_weight: Any = None, **fit_params: Any
    ) -> Self:
        """Fit a clone of `estimator` under weights that make X resemble `X_target`.

        Args:
            X: Training features, of shape (n, d).
            y: Training outcomes, with n rows.
            X_target: The target's features, of shape (m, d), or a dict of means and shares. If it
                is None, a warning is issued and nothing is reweighted.
            sample_weight: Sampling weights, of shape (n,).
            **fit_params: Passed to the estimator's `fit`.

        Returns:
            This estimator, fitted.

        Raises:
            InputError: If the estimator takes no sample weights, or some weights are negative.
            OverlapError: If over 95% of the target is outside the range of X in some column.
        """
        if X_target is None:
            emit_warning(t"Without {Argument('X_target')}, nothing is reweighted.")
            weights = sample_weight
        else:
            options = self._make_options(X, source_weights=_drop_index(sample_weight))
            options.missing = "error" if isinstance(X_target, Mapping) else "indicator"
            weights = self._fit_weights(make_two_sample_study(X, X_target, options))
        self.estimator_ = fit_with_weights(base.clone(self.estimator), X, y, weights, **fit_params)
        self.weights_ = weights
        for name in ("classes_", "n_features_in_", "feature_names_in_"):
            if hasattr(self.estimator_, name):
                setattr(self, name, getattr(self.estimator_, name))
        return self

    def predict(self, X: Any) -> Any:
        """Return the fitted estimator's k predictions for X of shape (k, d)."""
        check_is_fitted(self)
        return self.estimator_.predict(X)

    def __sklearn_tags__(self) -> Tags:
        tags, inner_tags = super().__sklearn_tags__(), get_tags(self.estimator)
        tags.input_tags, tags.target_tags = inner_tags.input_tags, inner_tags.target_tags
        return tags


class ReweightedRegressor(base.RegressorMixin, _Reweighted):
    """Any regressor, pipeline or search, fitted and scored for the population of `X_target`.

    Args:
        estimator: A scikit-learn estimator that takes sample weights.
        method: The weighting method. The default is `Minimax()`.
        covariates: The columns to balance, as a list or a formula. The default is all.

    Attributes:
        estimator_ (object): The fitted clone of `estimator`.
        weights_ (numpy.ndarray): The training rows' weights, of shape (n,).
        fit_ (Fit): Their diagnostics.
    """


class ReweightedClassifier(base.ClassifierMixin, _Reweighted):
    """The counterpart of `ReweightedRegressor` for a classifier, with the same arguments."""

    @available_if(_make_method_check("predict_proba"))
    def predict_proba(self, X: Any) -> Any:
        """Return class probabilities of shape (k, class_count) for X of shape (k, d)."""
        check_is_fitted(self)
        return self.estimator_.predict_proba(X)

    @available_if(_make_method_check("decision_function"))
    def decision_function(self, X: Any) -> Any:
        """Return scores of shape (k,) or (k, class_count) for X of shape (k, d)."""
        check_is_fitted(self)
        return self.estimator_.decision_function(X)


class PotentialOutcomes(_Wrapper):
    """A model of each arm's outcome, fitted under weights that make the arm resemble all rows.

    The arguments are those of `ReweightedRegressor`, and `estimator` may be a classifier.
    """

    def fit(self, X: Any, y: Any, treatment: Any, sample_weight: Any = None) -> Self:
        """Fit a clone of `estimator` to each arm.

        Args:
            X: Features, of shape (n, d).
            y: Outcomes, of shape (n,).
            treatment: Each row's arm, of shape (n,).
            sample_weight: Sampling weights, of shape (n,).

        Returns:
            This estimator, fitted.

        Raises:
            InputError: If the estimator takes no sample weights, or some weights are negative.
            OverlapError: If over 95% of the rows are outside an arm's range in some column.
        """
        if isinstance(treatment, str) or len(y) != len(treatment):
            raise InputError(t"{Argument('treatment')} must be an array as long as y.")
        options = self._make_options(X, estimand="ATE", missing="indicator")
        options.treatment, options.sample_weight = map(_drop_index, (treatment, sample_weight))
        # Only `effect` compares arms, so any arm can be designated as treated here.
        options.treated = pd.Series(options.treatment).iloc[0]
        study = make_treatment_study(X, options)
        self.weights_, self._last_class = self._fit_weights(study), np.unique(y)[-1]
        self.arms_, self.estimators_ = list(study.groups), {}
        for code, arm in enumerate(study.groups):
            rows = np.flatnonzero(study.source.strata == code)
            arrays = _safe_indexing(X, rows), _safe_indexing(y, rows), self.weights_[rows]
            self.estimators_[arm] = fit_with_weights(base.clone(self.estimator), *arrays)
        return self

    def predict(self, X: Any, arm: Any) -> Array:
        """Predict the outcome under one arm.

        Args:
            X: Features, of shape (k, d).
            arm: One of the labels of `treatment`.

        Returns:
            Expected outcomes of shape (k,). For a classifier, probabilities of its last class.

        Raises:
            InputError: If `arm` did not occur in `fit`.
        """
        check_is_fitted(self)
        if arm not in self.estimators_:
            choices = format_items(map(repr, self.arms_))
            raise InputError(t"{Argument('arm')} {arm!r} is not among {choices}.")
        model = self.estimators_[arm]
        if hasattr(model, "predict_proba"):
            return model.predict_proba(X) @ (model.classes_ == self._last_class)
        predictions = model.predict(X)
        return 1.0 * (predictions == self._last_class if base.is_classifier(model) else predictions)

    def effect(self, X: Any, treated: Any = None, control: Any = None) -> Array:
        """Predict each row's treatment effect.

        Args:
            X: Features, of shape (k, d).
            treated: The treated arm's label, unless the treatment is 0/1 or boolean.
            control: The arm to compare it with. The default is the first other.

        Returns:
            The predictions under `treated` minus those under `control`, of shape (k,).

        Raises:
            InputError: If a label is needed and missing, or did not occur in `fit`.
        """
        check_is_fitted(self)
        treated, control = select_arms(self.arms_, "ATT", treated, control)
        return self.predict(X, treated) - self.predict(X, control)
