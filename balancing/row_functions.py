"""The functions of rows that a solution defines: the worst-case functions and the ratio."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from balancing.classes.combination import EmpiricalCombination, FunctionSum
from balancing.classes.empirical import Composition, ScaledFunction
from balancing.classes.linear import EmpiricalLinear, LinearFunction
from balancing.data import matrix
from balancing.data.matrix import Vector
from balancing.data.samples import Samples
from balancing.divergences import Divergence
from balancing.errors import Argument, InputError
from balancing.solvers.certificate import Certificate
from balancing.solvers.endpoints import CertifiedPoint
from balancing.solvers.problem_data import ProblemData
from balancing.solvers.units import Units
from balancing.utils.arrays import Array
from balancing.utils.validation import to_float_array


@dataclass(frozen=True, eq=False)
class RowFunction:
    """A function of rows with the source's d columns, which validates its input.

    It maps shape (k, d) to shape (k,), and a Dask collection to a lazy result. A vector is one row
    if its length is d, and otherwise one column. Sparse rows are made dense unless
    `accepts_sparse_rows`.
    """

    function: Callable[[Any], Array]
    column_count: int
    accepts_sparse_rows: bool = False

    def __call__(self, rows: ArrayLike) -> Array:
        if matrix.is_dask_collection(rows):
            return matrix.map_dask_rows(self._evaluate_matrix, rows, "X")
        if matrix.is_sparse_input(rows):
            if len(cast(Any, rows).shape) > 1:
                return self._evaluate_matrix(rows)
            rows = cast(Any, rows).toarray()
        array = to_float_array(rows, "X")
        is_one_row = array.shape in ((), (self.column_count,))
        return self._evaluate_matrix(array.reshape(1, -1) if is_one_row else array)

    def _evaluate_matrix(self, rows: ArrayLike) -> Array:
        validated = matrix.validate_rows(rows, "X", self.column_count)
        return self.function(validated if self.accepts_sparse_rows else np.asarray(validated))


def split_terms(
    data: ProblemData, point: CertifiedPoint, delta: float
) -> tuple[tuple[RowFunction, ...], tuple[float, ...]]:
    """Return each term's worst-case function and IPM."""
    empirical_class, column_count = data.empirical_class, data.samples.source.shape[1]
    if data.term_samples is None or len(data.term_samples) == 1:
        function = empirical_class.extend_function(point.f)
        return (RowFunction(function, column_count, _is_linear(data)),), (delta,)
    if not data.term_samples:
        return (), ()
    terms = cast(FunctionSum, point.f.extension).terms
    functions = (ScaledFunction(point.f.extension_scale, term) for term in terms)
    r, parts = (
        data.samples.p * point.certificate.pair.ratio,
        cast(EmpiricalCombination, empirical_class).parts,
    )
    caches = cast(list[object], point.certificate.pair.measurement_cache or [None] * len(parts))
    ipms = (x.compute_ipm_upper_bound(r, cache) for x, cache in zip(parts, caches, strict=True))
    deltas = map(data.units.restore_ipm, ipms)
    return tuple(RowFunction(f, column_count) for f in functions), tuple(deltas)


def get_coefficients(function: object) -> Array:
    match function:
        case ScaledFunction():
            return function.scale * get_coefficients(function.function)
        case Composition():
            return get_coefficients(function.outer)
        case LinearFunction():
            return function.coefficients / function.standardize.scale
    raise InputError(
        t"coef needs {Argument('function_class')} to be Linear. Under any other class, evaluate "
        t"the worst-case function by f(X)."
    )


def make_ratio_function(
    data: ProblemData, certificate: Certificate, default: float | None = None
) -> RowFunction | None:
    """Return x ↦ φ*′(g(x) + θ′h(x) − λ), or None if the ratio also depends on a row's index.

    Where the dual value does not determine the ratio, the function returns `default` or raises.
    """
    constraints = data.constraints
    is_indexed = len(constraints) > constraints.exact_count or data.divergence.row_count is not None
    if is_indexed or not data.has_direct_terms:
        return None
    exact_terms = constraints.make_exact_terms(certificate.pair.multipliers)
    g = FunctionSum([data.empirical_class.extend_function(certificate.pair.function), *exact_terms])
    function = partial(
        _evaluate_ratio,
        data.effective_divergence,
        data.units,
        g,
        float(certificate.offset),
        default,
    )
    return RowFunction(function, data.samples.source.shape[1], _is_linear(data))


def _is_linear(data: ProblemData) -> bool:
    empirical_class = data.empirical_class
    return isinstance(empirical_class, EmpiricalLinear) and empirical_class.input_transform is None


def _evaluate_ratio(
    divergence: Divergence,
    units: Units,
    g: FunctionSum,
    offset: float,
    default: float | None,
    rows: Array,
) -> Array:
    ratio = units.restore_ratio(divergence.compute_unique_ratio(g(rows) - offset))
    if not (is_undetermined := np.isnan(ratio)).any():
        return ratio
    if default is None:
        raise InputError(
            t"The dual value does not determine a finite ratio for {is_undetermined.sum()} rows of "
            t"{Argument('X')}: it is the slope of a linear piece of φ, or outside the domain of "
            t"φ*. For the source rows, use the solution's ratio."
        )
    return np.where(is_undetermined, default, ratio)


def expand_to_input_rows(
    samples: Samples, ratio: Vector, function: RowFunction | None, mass: float
) -> Vector:
    """Copy `ratio`, and insert `function(row)`, or else `mass`, where a sampling weight is 0."""
    if len(ratio) == len(samples.sampling_weights):
        return matrix.map_rows(np.copy, ratio)
    expand_block = partial(_expand_block, function, mass)
    return matrix.map_rows(expand_block, samples.sampling_weights, samples.input_source, ratio)


def _expand_block(
    function: RowFunction | None, mass: float, weights: Array, rows: Array, ratio: Array
) -> Array:
    expanded, is_dropped = np.full(len(weights), mass), weights == 0
    expanded[~is_dropped] = ratio
    if function is not None and is_dropped.any():
        expanded[is_dropped] = function(matrix.select_rows(rows, is_dropped))
    return expanded
