"""Classification of rows as source or target."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from balancing.errors import InputError
from balancing.estimation.design import WeightingTask
from balancing.estimation.influence import ArrayPair
from balancing.estimation.nuisance.folds import FOLD_COUNT, assign_folds, fit_folds
from balancing.estimation.nuisance.kernel import compute_canonical_order
from balancing.estimation.nuisance.logistic import LogisticModel
from balancing.utils.arrays import Array, Index
from balancing.utils.unique_rows import find_rows, group_rows


class PropensityModel:
    """The source's rows with label 0, followed by the target's other rows with label 1.

    The methods return and take probabilities of label 1, with one entry for each of these rows.
    """

    def __init__(self, task: WeightingTask) -> None:
        self._task, shared = task, task.source_in_target
        indices = np.arange(len(task.q))
        self._target_only: Index = indices if shared is None else np.delete(indices, shared)
        self.matrix = np.concatenate([task.source, task.target[self._target_only]])
        self.labels = np.repeat([0, 1], [len(task.p), len(self._target_only)])
        source_mass, target_mass = task.masses
        self.weights = np.append(source_mass * task.p, target_mass * task.q[self._target_only])
        self.weights /= self.weights.mean()

    @cached_property
    def _order(self) -> Index:
        order = compute_canonical_order(self.matrix, self.weights)
        return order[np.argsort(self.labels[order], kind="stable")]

    def take_target_values(self, values: Array) -> Array:
        """Return the entries of `values` that belong to the target's rows, in their order."""
        result, n = np.empty(len(self._task.q)), len(self._task.p)
        result[self._target_only] = values[n:]
        if self._task.source_in_target is not None:
            result[self._task.source_in_target] = values[:n]
        return result

    def fit_logistic_model(self, ridge: float = 0.0) -> LogisticModel:
        return LogisticModel.fit(self.matrix, self.labels, self.weights, ridge)

    def assign_folds(self, seed: int, max_fold_count: int = FOLD_COUNT) -> Index:
        pair = self._task.clusters
        clusters = None if pair is None else np.append(pair[0], pair[1][self._target_only])
        return assign_folds(self._order, clusters, seed, max_fold_count)

    def cross_fit_classifier(self, classifier: Any, seed: int) -> CrossFittedClassifier:
        from balancing.estimation.nuisance.weight_routing import clone_with_seed, fit_with_weights

        if min(np.bincount(self.labels)) < 2:
            raise InputError("Cross-fitting needs at least two rows in each sample.")
        has_weights = np.ptp(self.weights) > 1e-12

        def fit_fold(_: int, train: Index) -> Any:
            weights = self.weights[train] if has_weights else None
            model = clone_with_seed(classifier, seed)
            return fit_with_weights(model, self.matrix[train], self.labels[train], weights)

        folds = self.assign_folds(seed)
        models, scores = fit_folds(fit_fold, _score_rows, self.matrix, folds, self._order)
        link = None
        if not hasattr(models[-1], "predict_proba"):
            link = LogisticModel.fit(scores[:, None], self.labels, self.weights)
        codes, first_rows = group_rows(self.matrix)
        mean_scores = np.bincount(codes, scores) / np.bincount(codes)
        return CrossFittedClassifier(models, link, scores, self.matrix[first_rows], mean_scores)

    def compute_influence(
        self, logistic: LogisticModel, r: Array, elasticity: Array, y: Array
    ) -> ArrayPair:
        """Return the influence values of r′y, including the logistic regression's, by M-estimation.

        `elasticity` is the derivative of each source row's log weight in its logit.
        """
        basis, e = logistic.compute_basis(self.matrix), logistic.predict(self.matrix)
        direct = r * (y - r @ y)
        hessian = (basis.T * (self.weights * e * (1 - e))) @ basis + np.diag(logistic.penalty)
        adjoint = np.linalg.lstsq(hessian, (direct * elasticity) @ basis[: len(y)], 1e-12)[0]
        indirect = self.weights * (self.labels - e) * (basis @ adjoint)
        return direct + indirect[: len(y)], self.take_target_values(indirect * self.labels)


@dataclass(frozen=True, eq=False)
class CrossFittedClassifier:
    """The folds' classifiers. They score a training row out of fold, and a new row on average.

    Attributes:
        models: One for each fold.
        link: The map from scores to probabilities, or None if the scores are probabilities.
        scores: The training rows' out-of-fold scores, of shape (n,).
        unique_rows: The distinct training rows, of shape (k, d).
        unique_scores: Their mean out-of-fold scores, of shape (k,).
    """

    models: list[Any]
    link: LogisticModel | None
    scores: Array
    unique_rows: Array
    unique_scores: Array

    def predict_out_of_fold(self) -> Array:
        return self._apply_link(self.scores)

    def predict(self, matrix: Array) -> Array:
        indices = find_rows(self.unique_rows, matrix)
        scores = self.unique_scores[indices]
        if (is_new := indices < 0).any():
            scores[is_new] = np.mean([_score_rows(x, matrix[is_new]) for x in self.models], axis=0)
        return self._apply_link(scores)

    def _apply_link(self, scores: Array) -> Array:
        return scores if self.link is None else self.link.predict(scores[:, None])


def _score_rows(classifier: Any, matrix: Array) -> Array:
    if hasattr(classifier, "predict_proba"):
        return classifier.predict_proba(matrix)[:, 1]
    return classifier.decision_function(matrix)
