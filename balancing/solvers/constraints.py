"""Linear constraints on the weights, from the arguments `exact` and `constraints`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from balancing.classes.linear import Linear, LinearFunction
from balancing.data.matrix import SparseMatrix, Vector, is_sparse_input, select_rows, validate_rows
from balancing.data.samples import Samples
from balancing.data.standardized_matrix import StandardizedMatrix, Standardizer
from balancing.errors import Argument, InputError, Text
from balancing.solvers.units import Units
from balancing.utils.arrays import Array, Index
from balancing.utils.formatting import format_indices, format_items
from balancing.utils.validation import to_float_array, validate_matrix

_EXACT, _CONSTRAINTS = Argument("exact"), Argument("constraints")


class ExactFeatures(NamedTuple):
    """The features of an exact term, and its name in messages."""

    linear: Linear
    standardize: Standardizer
    name: Argument | str


class ConstraintBlock(NamedTuple):
    """Standardized constraints, whose bounds are in units of `scale`."""

    matrix: Array
    lower: Array
    upper: Array
    scale: Array
    resolution: Array
    features: ExactFeatures | None = None


@dataclass(frozen=True, eq=False)
class LinearConstraints:
    """The constraints lower ≤ matrix′·r ≤ upper on the reweighted probabilities r = p·w.

    The columns from `exact` come first, then those from `constraints`, and then one for the sum of
    each source but the last.

    Attributes:
        matrix: Standardized coefficients, of shape (source rows, constraints). It has the form of
            its inputs, which can be sparse or partitioned.
        lower: Lower bounds, of shape (constraints,), which may be −∞.
        upper: Upper bounds, of shape (constraints,), which may be ∞.
        scale: The change in the user's bound for a change of 1 in each of these bounds.
        resolution: The unit of each constraint's violation, which outliers do not inflate.
        exact_count: The number of columns from `exact`.
        user_count: The number of columns from `constraints`.
        exact: The features of each exact term.
    """

    matrix: Array
    lower: Array
    upper: Array
    scale: Array
    resolution: Array
    exact_count: int = 0
    user_count: int = 0
    exact: tuple[ExactFeatures, ...] = ()

    @classmethod
    def from_inputs(
        cls, samples: Samples, exact: Sequence[ConstraintBlock], constraints: object, units: Units
    ) -> Self:
        """Join the constraints of exact terms with the argument `constraints` of the problem."""
        blocks, user_count = list(exact), 0
        if constraints is not None:
            matrix, lower, upper = _parse_constraints(constraints, samples)
            if samples.source_count > 1:
                matrix = matrix / samples.source_shares[:, None]
            p = samples.p[:]
            shift, user_count = units.ratio_shift * (p @ matrix), len(lower)
            lower, upper = ((bound - shift) / units.ratio_scale for bound in (lower, upper))
            blocks.append(standardize_constraints(matrix, lower, upper, p))
        if samples.source_count > 1:
            indices = samples.expand_to_rows(range(samples.source_count))
            indicators = 1.0 * (indices[:, None] == np.arange(samples.source_count - 1))
            shares = samples.p[:] @ indicators
            blocks.append(standardize_constraints(indicators, shares, shares, samples.p[:]))
        if not blocks:
            empty = np.empty(0)
            return cls(np.empty((len(samples.p), 0)), empty, empty, empty, empty)
        matrix, lower, upper, scale, resolution = _join_blocks(blocks)
        features = tuple(block.features for block in exact if block.features)
        exact_count = sum(len(block.lower) for block in exact)
        return cls(
            matrix,
            lower,
            upper,
            units.ratio_scale * scale,
            resolution,
            exact_count,
            user_count,
            features,
        )

    def append_block(self, block: ConstraintBlock) -> Self:
        """Return these constraints followed by `block`."""
        own = ConstraintBlock(self.matrix, self.lower, self.upper, self.scale, self.resolution)
        arrays: dict[str, Any] = dict(zip(own._fields, _join_blocks([own, block]), strict=False))
        return replace(self, **arrays)

    def densify_matrix(self) -> Self:
        """Return these constraints with a dense array in place of a sparse matrix, if it fits."""
        is_sparse = isinstance(self.matrix, SparseMatrix)
        return replace(self, matrix=np.asarray(self.matrix)) if is_sparse else self

    def __len__(self) -> int:
        return len(self.lower)

    @property
    def has_user_constraints(self) -> bool:
        return self.exact_count + self.user_count > 0

    def compute_violation(self, r: Vector) -> float:
        """Return the maximum of `compute_residuals`, or 0 if there are no constraints."""
        return float(self.compute_residuals(r).max(initial=0.0))

    def compute_residuals(self, r: Vector) -> Array:
        """Return each constraint's violation, in units of its column's variation."""
        values = r @ self.matrix if len(self) else np.empty(0)
        return np.abs(values - np.clip(values, self.lower, self.upper)) / self.resolution

    def iterate_bounds(self) -> Iterator[tuple[Index, Array, int, bool]]:
        """Yield the equalities, the lower bounds and the upper bounds, skipping empty groups.

        Yields:
            (column indices, bounds, sign, is_equality). The group requires sign·(value − bound) to
            be zero if `is_equality`, and nonnegative otherwise.
        """
        is_equality = self.lower == self.upper
        for mask, bounds, sign in (
            (is_equality, self.lower, 1),
            (~is_equality & np.isfinite(self.lower), self.lower, 1),
            (~is_equality & np.isfinite(self.upper), self.upper, -1),
        ):
            if mask.any():
                yield np.flatnonzero(mask), bounds[mask], sign, mask is is_equality

    def project_multipliers(self, multipliers: Array) -> Array:
        """Zero the multipliers whose sign selects an infinite bound, for dual feasibility."""
        return np.where(np.isfinite(self._select_bounds(multipliers)), multipliers, 0.0)

    def compute_dual_term(self, multipliers: Array) -> float:
        """Return Σ multiplier·bound, the term of feasible `multipliers` in the dual objective."""
        bounds = self._select_bounds(multipliers)
        return float(multipliers @ np.where(multipliers != 0, bounds, 0.0))

    def _select_bounds(self, multipliers: Array) -> Array:
        return np.where(multipliers > 0, self.lower, self.upper)

    def make_exact_terms(self, multipliers: Array) -> list[LinearFunction]:
        """Return the function θ′h that each exact term adds to the dual function."""
        pairs = zip(self.exact, self._split_columns(multipliers), strict=False)
        return [LinearFunction(term.linear, term.standardize, theta) for term, theta in pairs]

    def describe_largest(self, values: Array) -> Text:
        """Name the constraints whose entry of `values` is at least 1/20 of the largest."""
        sizes = np.abs(values[: self.exact_count + self.user_count])
        names = [*(("column", term.name) for term in self.exact), ("row", _CONSTRAINTS)]
        text = t""
        for (noun, name), part in zip(names, self._split_columns(sizes), strict=True):
            count = np.count_nonzero(part >= sizes.max(initial=0.0) / 20)
            if len(indices := np.argsort(-part)[:count]):
                separator = " and " if text.interpolations else ""
                text += t"{separator}{format_indices(noun, indices)} of {name}"
        return text

    def _split_columns(self, values: Array) -> list[Array]:
        """Return the entries of each exact term, and then the rest."""
        return np.split(
            values, np.cumsum([len(x.standardize.scale) for x in self.exact], dtype=int)
        )


def _parse_constraints(constraints: object, samples: Samples) -> tuple[Any, Array, Array]:
    """Validate (A, lower, upper), and return A′ on the retained source rows with the bounds."""
    if not isinstance(constraints, tuple | list) or len(constraints) != 3:
        raise InputError(t"{_CONSTRAINTS} must be (A, lower, upper), meaning lower ≤ A·r ≤ upper.")
    if samples.is_partitioned:
        raise InputError(
            t"{Argument('constraints', ...)} needs the source in memory. With Dask, use {_EXACT}."
        )
    matrix, lower, upper = constraints
    subject, source_count = t"In {_CONSTRAINTS}, A", len(samples.input_source)
    if is_sparse_input(matrix):
        columns = validate_rows(matrix.T, subject)
    else:
        columns = validate_matrix(np.atleast_2d(to_float_array(matrix, subject)), subject).T
    if len(columns) != source_count:
        raise InputError(
            t"{subject} needs a column for each of the {source_count} source rows, "
            t"but its shape is {columns.shape[::-1]}."
        )
    lower = _parse_bound(lower, "lower", -np.inf, columns.shape[1])
    upper = _parse_bound(upper, "upper", np.inf, columns.shape[1])
    rows = np.flatnonzero((lower > upper) | (lower == np.inf) | (upper == -np.inf))
    if len(rows):
        raise InputError(t"In row {format_items(rows)} of {_CONSTRAINTS}, lower lies above upper.")
    columns = select_rows(columns, samples.retained_rows)
    return columns if is_sparse_input(columns) else np.ascontiguousarray(columns), lower, upper


def _parse_bound(values: ArrayLike | None, name: str, default: float, row_count: int) -> Array:
    subject = t"In {_CONSTRAINTS}, {name}"
    bound = to_float_array(default if values is None else values, subject)
    if bound.shape not in ((), (1,), (row_count,)) or np.isnan(bound).any():
        raise InputError(
            t"{subject} must be None, a number, or a number for each of A's {row_count} rows "
            t"(infinite for no bound), not {values!r}."
        )
    return np.broadcast_to(bound, row_count)


def _join_blocks(blocks: Sequence[ConstraintBlock]) -> list[Array]:
    """Concatenate each array. A single block's matrix is not copied, and may be partitioned."""
    fields = zip(*(block[:-1] for block in blocks), strict=True)
    return [arrays[0] if len(arrays) == 1 else _stack_columns(arrays) for arrays in fields]


def _stack_columns(arrays: Sequence[Array]) -> Any:
    is_sparse = any(isinstance(array, SparseMatrix) for array in arrays)
    return SparseMatrix.stack_columns(*arrays) if is_sparse else np.hstack(arrays)


def standardize_constraints(matrix: Array, lower: Array, upper: Array, p: Array) -> ConstraintBlock:
    """Standardize the columns of `matrix` under `p`, and transform the bounds to match.

    The bound nearest to a column's mean is taken from `target_mean`, which is corrected for
    rounding error. Otherwise a constant column could violate a bound equal to its own value.
    """
    nearest = np.clip(p @ matrix, lower, upper)
    columns = StandardizedMatrix(matrix, p, nearest[None], np.ones(1))
    lower = np.where(lower == nearest, columns.target_mean, columns.standardize(lower))
    upper = np.where(upper == nearest, columns.target_mean, columns.standardize(upper))
    return ConstraintBlock(columns.to_matrix(), lower, upper, columns.scale, columns.resolution)
