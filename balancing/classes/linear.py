"""Linear functions of features, whose IPM is a norm of the difference in feature means."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from balancing.classes.base import FunctionClass, RadiusClass
from balancing.classes.empirical import Composition, RowFunction
from balancing.classes.feature_space import DUAL_NORM, FeatureSpaceClass
from balancing.data.column_selection import ColumnSelection
from balancing.data.matrix import (
    Matrix,
    PartitionedArray,
    SparseMatrix,
    Vector,
    transform_lazily,
)
from balancing.data.samples import Samples
from balancing.data.standardized_matrix import StandardizedMatrix, Standardizer
from balancing.data.support import RowGroups
from balancing.errors import Argument, InputError
from balancing.utils.arrays import Array, make_row_slices
from balancing.utils.formatting import format_indices
from balancing.utils.validation import validate_matrix, validate_number, validate_positive


@dataclass(frozen=True)
class Linear(RadiusClass):
    """F = {β′h(x) : ‖β‖ ≤ radius}, with IPM = radius·‖E_Q h − E_R h‖ in the dual norm.

    Example: `Linear(features=lambda x: np.c_[x, x**2])`.

    Args:
        radius: The bound on the norm of β.
        coef_norm: The order of that norm: 1, 2 or inf. With 1, the IPM is the largest imbalance.
        features: The feature map h, from shape (n, d) to shape (n, k) or (n,). Each output row must
            depend only on the same input row. The default is the identity.

    Raises:
        InputError: If `radius` is not positive and finite, `coef_norm` is not 1, 2 or inf, or
            `features` is not callable. `Problem` raises it if the result of `features` is not
            finite or has the wrong shape.
    """

    radius: float = 1.0
    coef_norm: float = 2
    features: Callable[[Array], ArrayLike] | None = None

    def __post_init__(self) -> None:
        validate_positive(self.radius, "radius")
        if self.coef_norm == "inf":  # type: ignore[comparison-overlap]
            object.__setattr__(self, "coef_norm", np.inf)
        if validate_number(self.coef_norm, "coef_norm") not in DUAL_NORM:
            raise InputError(t"{Argument('coef_norm')} must be 1, 2 or inf, not {self.coef_norm}.")
        if self.features is not None and not callable(self.features):
            raise InputError(t"{Argument('features')} must be a function of a matrix of rows.")

    @property
    def supports_partitions(self) -> bool:
        return True

    def bind_samples(self, samples: Samples, labels: Array | None = None) -> EmpiricalLinear:
        return EmpiricalLinear(self, samples)

    def bind_target(self, samples: Samples, labels: Array | None = None) -> EmpiricalLinear:
        return self.bind_samples(samples, labels)

    def select_columns(self, columns: int | Sequence[int]) -> FunctionClass:
        selection = ColumnSelection.from_argument(columns)
        features = selection if self.features is None else Composition(self.features, selection)
        return replace(self, features=features)

    def compute_features(self, rows: Array) -> Array:
        """Return the validated features h(rows)."""
        if self.features is None:
            return rows
        argument = Argument("features")
        features = validate_matrix(self.features(np.array(rows)), t"The result of {argument}")
        if len(features) != len(rows):
            raise InputError(t"{argument} turned {len(rows)} rows into {len(features)}.")
        return features

    def _transform_sample(self, rows: Matrix) -> Matrix:
        if not isinstance(rows, PartitionedArray | SparseMatrix):
            return self.compute_features(rows[:])
        if self.features is None:
            return rows
        feature_count = self.compute_features(rows[:2]).shape[1]
        if isinstance(rows, PartitionedArray):
            return transform_lazily(self.compute_features, rows, column_count=feature_count)
        # The blocks are sized for the dense rows, which can be far wider than their features.
        blocks = make_row_slices(rows.shape, 2**21)
        return np.concatenate([self.compute_features(rows[block]) for block in blocks])

    def compute_sample_features(self, samples: Samples) -> tuple[Matrix, Matrix]:
        """Return the features of the source and of the target."""
        source, target = map(self._transform_sample, (samples.source, samples.target))
        if source.shape[1] != target.shape[1]:
            counts = f"{source.shape[1]} columns for the source, {target.shape[1]} for the target"
            raise InputError(t"{Argument('features')} returned {counts}.")
        return source, target

    def standardize_features(self, samples: Samples) -> StandardizedMatrix:
        """Return the source's features, with the value of the target functional on each."""
        source, target = self.compute_sample_features(samples)
        if (functional := samples.functional) is None:
            return StandardizedMatrix(source, samples.p, target, samples.q)
        if self.features is None or isinstance(self.features, ColumnSelection):
            means = self.compute_features(functional.apply_to_columns()[None])[0]
        else:
            means = functional.apply_to_features(self.compute_features)
        means = means + samples.q[:] @ target[:]
        return StandardizedMatrix(source, samples.p, means[None], np.ones(1))


class EmpiricalLinear(FeatureSpaceClass):
    """`Linear` on two samples."""

    def __init__(self, linear: Linear, samples: Samples) -> None:
        features = linear.standardize_features(samples)
        super().__init__(features, RowGroups(samples.p), float(linear.radius), linear.coef_norm)
        self._linear = linear

    def _make_extension(self, coefficients: Array) -> RowFunction:
        return LinearFunction(self._linear, self.features.standardize, coefficients)

    def _compute_features(self, points: Array) -> Array:
        return self._linear.compute_features(points)

    def extend_values(self, points: Array, values: Array) -> RowFunction | None:
        """Return the function only if `values` determine its coefficients."""
        intercepts = self._compute_intercepts()
        coefficients, _, rank, _ = np.linalg.lstsq(self.evaluate_basis(points) + intercepts, values)
        origin = Standardizer(0 * intercepts, 0 * intercepts, self.features.scale)
        is_unique = rank == len(coefficients)
        return LinearFunction(self._linear, origin, coefficients) if is_unique else None

    def describe_infeasibility(self, r: Vector) -> str:
        imbalance = np.abs(self.compute_imbalance(r))
        noun = "column" if self._linear.features is None else "feature"
        if len(indices := self.features.find_unreachable_columns()):
            columns = format_indices(noun, indices)
            return f"the target's mean lies outside the source's range in {columns}"
        indices = np.argsort(-imbalance)[: np.count_nonzero(imbalance >= imbalance.max() / 100)]
        return f"the target's means are out of reach in {format_indices(noun, indices)}"


@dataclass(frozen=True, eq=False)
class LinearFunction:
    """The function whose `coefficients` refer to the standardized features."""

    linear: Linear
    standardize: Standardizer
    coefficients: Array

    def __call__(self, rows: Array) -> Array:
        return self.standardize(self.linear.compute_features(rows)) @ self.coefficients


def bind_zero_class(samples: Samples) -> EmpiricalLinear:
    """Return the class {0}, under which only the dispersion is minimized."""
    if isinstance(samples.source, SparseMatrix):
        samples = replace(samples, source=np.zeros((len(samples.p), 1)))
    samples = replace(samples, target=samples.source[:1], q=np.ones(1), functional=None)
    return _ZeroClass(features=_compute_zero_feature).bind_samples(samples)


class _ZeroClass(Linear):
    def compute_features(self, rows: Array) -> Array:
        """Skip the copy of `rows` that protects them from a user's `features`."""
        return _compute_zero_feature(rows)


def _compute_zero_feature(rows: Array) -> Array:
    return np.zeros((len(rows), 1))
