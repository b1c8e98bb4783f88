"""A convex combination of cross-fitted outcome models.

References:
    Wolpert (1992), Stacked generalization.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import nnls

from balancing.estimation.nuisance.learners.base import Learner, Regression
from balancing.estimation.nuisance.learners.kernel_ridge import KernelRidge
from balancing.estimation.nuisance.learners.network import Network
from balancing.estimation.nuisance.learners.ridge import Ridge
from balancing.estimation.nuisance.learners.splines import RankSplines, Splines
from balancing.estimation.nuisance.model_inputs import ModelInputs
from balancing.utils.arrays import Array, Index, make_row_slices
from balancing.utils.progress import report_progress, track_stage
from balancing.utils.threads import map_parallel

# The slowest comes first, so that the threads finish together.
LEARNERS: list[Learner] = [Network.fit, Splines.fit, RankSplines.fit, KernelRidge.fit, Ridge.fit]
_MIN_Z_SCORE = 1.5
_MAX_FEATURE_COUNT = 150  # of the widest learner, which sets the size of a block of predictions

type RowPredictor = Callable[[slice], Array]  # maps a range of rows to their predictions
type FoldTrainer = Callable[[Index], RowPredictor]  # fits a model to these source rows


@dataclass(frozen=True, eq=False)
class Stack:
    """The outcome's regression on N rows, of which the first n are the source's.

    Attributes:
        predictions: Of shape (N,), centered on the source. They are out of fold there, and the mean
            over the folds' models elsewhere.
        instability: The variance of a source row's prediction around that of the other folds'
            models. It is estimated from absolute differences, which a few rows cannot dominate.
        members: Each learner of positive coefficient, with its fit to all source rows.
    """

    predictions: Array
    instability: float
    members: list[tuple[float, Regression]]

    @classmethod
    @track_stage("Predicting the outcome")
    def fit(cls, inputs: ModelInputs, folds: Index, trainers: Sequence[FoldTrainer]) -> Self:
        """Cross-fit `LEARNERS` and `trainers`, given each source row's fold."""
        x, y, n = inputs.x, inputs.y, len(inputs.y)

        def fit_learner(learner: Learner, rows: Index) -> Regression:
            # Copies of a row would look like an outcome without noise.
            rows = rows[~inputs.is_copy[rows]]
            return learner(x[rows], y[rows])

        training_rows = [np.flatnonzero(folds != fold) for fold in range(folds.max() + 1)]
        # The axes are the member, the fold and the row.
        values = np.empty((len(LEARNERS) + len(trainers), len(training_rows), n))
        predictors: dict[tuple[int, int], RowPredictor] = {}

        def train_member(key: tuple[int, int]) -> None:
            index, rows = key[0], training_rows[key[1]]
            report_progress(f"{index + 1} of {len(values)}")
            if index < len(LEARNERS):
                model = fit_learner(LEARNERS[index], rows)
                predictors[key] = lambda row_slice: _predict_blocks(model, x[row_slice])
            else:
                predictors[key] = trainers[index - len(LEARNERS)](rows)
            values[key] = predictors[key](slice(n))

        fold_indices = range(len(training_rows))
        map_parallel(train_member, list(itertools.product(range(len(LEARNERS)), fold_indices)))
        # The user's model need not be thread-safe.
        for key in itertools.product(range(len(LEARNERS), len(values)), fold_indices):
            train_member(key)
        intercepts = np.transpose(
            [(y[rows] - values[:, k, rows]).mean(axis=1) for k, rows in enumerate(training_rows)]
        )
        values += intercepts[:, :, None]
        coefficients = _compute_coefficients(values[:, folds, np.arange(n)], y)
        by_fold = np.tensordot(coefficients, values, 1)
        predictions = np.append(by_fold[folds, np.arange(n)], np.zeros(len(x) - n))
        differences = (predictions[:n] - by_fold.mean(axis=0)) * len(by_fold) / (len(by_fold) - 1)
        for index in np.flatnonzero(coefficients).tolist() if len(x) > n else ():
            mean = np.mean([predictors[index, k](slice(n, None)) for k in fold_indices], axis=0)
            predictions[n:] += coefficients[index] * (mean + intercepts[index].mean())
        kept = np.flatnonzero(coefficients[: len(LEARNERS)]).tolist()
        models = map_parallel(lambda index: fit_learner(LEARNERS[index], np.arange(n)), kept)
        return cls(
            predictions - predictions[:n].mean(),
            np.pi / 2 * float(np.abs(differences).mean()) ** 2,
            list(zip(coefficients[kept].tolist(), models, strict=True)),
        )


def _predict_blocks(model: Regression, x: Array) -> Array:
    blocks = make_row_slices((len(x), x.shape[1] + _MAX_FEATURE_COUNT), 2**19)
    return np.concatenate(map_parallel(model.predict, [x[block] for block in blocks]))


def _compute_coefficients(predictions: Array, y: Array) -> Array:
    """Return nonnegative coefficients of sum at most 1 that minimize the squared error.

    With the constant as one more member, they minimize ‖errors·c‖ on the simplex. That problem is
    homogeneous, so a penalty of any size on Σc − 1 gives a multiple of its solution.

    The prediction is later balanced exactly, however small it is. So a member is omitted unless its
    covariance with y exceeds `_MIN_Z_SCORE` robust standard errors, which one row cannot achieve.
    """
    products = predictions * y
    is_useful = products.sum(axis=1) > _MIN_Z_SCORE * np.linalg.norm(products, axis=1) + 1e-9
    errors = np.vstack([predictions[is_useful] - y, -y]).T / np.sqrt(len(y))
    solution = nnls(np.vstack([errors, np.ones(errors.shape[1])]), np.append(0 * y, 1))[0]
    coefficients = np.zeros(len(predictions))
    coefficients[is_useful] = solution[:-1] / solution.sum()
    return coefficients
