"""The interface of a function class that is bound to a source and a target sample.

Throughout the package, p and q are the probabilities of the source and target rows, r = p·w are
those of the reweighted source, and ν = Q − R is the imbalance on the pooled distinct points.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from balancing.data.matrix import Vector
from balancing.data.support import RowGroups, Support
from balancing.errors import Argument, Text
from balancing.utils.arrays import Array, Index
from balancing.utils.memory import check_memory
from balancing.utils.statement import Statement

if TYPE_CHECKING:
    import cvxpy as cp

# Maps rows of shape (n, d) to values of shape (n,).
type RowFunction = Callable[[Array], Array]


@dataclass(frozen=True)
class IPMValue:
    """A worst-case bias, with a bound on its rounding error.

    Attributes:
        value: The computed IPM.
        relative: The IPM relative to the scale of the data, from 0 to about 1.
        rounding_error_bound: The true IPM is at most √(value² + rounding_error_bound²).
        relative_rounding_error: The excess of that bound over `value`, on the scale of the data.
    """

    value: float
    relative: float
    rounding_error_bound: float = 0.0
    relative_rounding_error: float = 0.0


@dataclass(frozen=True, eq=False)
class DualFunction:
    """A function g that lies in norm·F by construction."""

    source_values: Vector  # g on each of `EmpiricalClass.groups`
    target_mean: float  # E_Q g
    norm: float
    extension: RowFunction  # g = extension_scale·extension on arbitrary rows
    extension_scale: float = 1.0

    def make_callable(self) -> ScaledFunction:
        """Return g as a picklable function that holds no reference to `source_values`."""
        return ScaledFunction(self.extension_scale, self.extension)

    def rescale(self, factor: float) -> DualFunction:
        """Return factor·g. The norm is also multiplied by `factor`, including its sign."""
        values, mean = factor * self.source_values, factor * self.target_mean
        norm, extension_scale = factor * self.norm, factor * self.extension_scale
        return DualFunction(values, mean, norm, self.extension, extension_scale)


@dataclass(frozen=True, eq=False)
class ScaledFunction:
    """x ↦ scale·function(x)."""

    scale: float
    function: RowFunction

    def __call__(self, rows: Array) -> Array:
        return self.scale * self.function(rows)


@dataclass(frozen=True)
class Composition:
    """x ↦ outer(inner(x))."""

    outer: Callable[[Array], Any]
    inner: RowFunction

    def __call__(self, rows: Array) -> Array:
        return self.outer(self.inner(rows))


@dataclass(frozen=True, eq=False)
class Basis:
    """Functions that span the class on the samples."""

    source: Any  # a dense or sparse matrix of shape (group count, function count)
    target: Array  # the mean of each function over the target


@dataclass(frozen=True, eq=False)
class ValueBall:
    """A ball of functions with the constants that a basis may omit, as an intersection needs it.

    For coefficients c, a function's true values are values·c + intercepts·c, and its mean over the
    target is target·c + intercepts·c.
    """

    coefficients: Statement
    values: Any  # a dense or sparse matrix of shape (point count, function count)
    target: Array
    intercepts: Array | None  # None if any constant can be added to a function


class EmpiricalClass(ABC):
    """A function class on two given samples, which computes what the certificate needs."""

    groups: RowGroups
    scale: float  # the approximate variation of a function in F over the data

    # Whether the optimal weights are nonnegative even if the divergence allows negative ones.
    keeps_weights_nonnegative = False
    # Whether the IPM can keep decreasing below the resolution of float64.
    is_rounding_limited = False
    # Whether `compute_ipm` is exact or an upper bound. Otherwise the duality gap is undefined.
    is_certifiable = True

    # Maps the caller's rows to those that the class was bound to, as under `select_columns`.
    input_transform: RowFunction | None = None

    @property
    def resolution(self) -> float:
        """`scale` without the effect of outlying rows. An IPM far below it counts as 0."""
        return self.scale

    def prepend_transform(self, transform: RowFunction) -> None:
        previous = self.input_transform
        self.input_transform = transform if previous is None else Composition(previous, transform)

    def transform_rows(self, rows: Array) -> Array:
        return rows if self.input_transform is None else self.input_transform(rows)

    def extend_function(self, g: DualFunction) -> RowFunction:
        """Return g as a function of the caller's rows."""
        function, transform = g.make_callable(), self.input_transform
        return function if transform is None else Composition(function, transform)

    def convert_to_cvxpy(self, signed: bool) -> CvxpyClass:
        """Return `build_cvxpy_form`, with this class's `input_transform`."""
        cvxpy_form = self.build_cvxpy_form(signed)
        cvxpy_form.input_transform = self.input_transform
        return cvxpy_form

    def check_certifiable(self, operation: Text) -> None:  # noqa: B027
        """Raise InputError, naming `operation`, unless `is_certifiable`."""

    @abstractmethod
    def compute_ipm(self, r: Vector, measurement_cache: Any = None) -> IPMValue:
        """Return the IPM of r. A solver's class-specific `measurement_cache` reduces the cost."""

    def compute_ipm_bracket(self, r: Vector) -> tuple[float, float] | None:
        """Return bounds on the full class's IPM if `compute_ipm` covers a subset, else None."""
        return None

    def compute_ipm_upper_bound(self, r: Vector, measurement_cache: Any = None) -> float:
        """Return the full class's IPM, or an upper bound if only a bracket is known."""
        bracket = self.compute_ipm_bracket(r)
        return bracket[1] if bracket else self.compute_ipm(r, measurement_cache).value

    @abstractmethod
    def compute_witness(self, r: Vector) -> DualFunction:
        """Return a function in F that attains the IPM."""

    @abstractmethod
    def build_cvxpy_form(self, signed: bool) -> CvxpyClass:
        """Return the class for cvxpy programs. `signed` says whether weights can be negative."""

    @abstractmethod
    def describe_infeasibility(self, r: Vector) -> str:
        """Return a clause for error messages on why the minimum IPM, attained at r, is positive."""

    def _check_program_memory(self, size: float, inputs: str, qualification: Text = "") -> None:
        """Raise InputError unless a cvxpy program of `size` bytes over `inputs` fits in memory."""
        remedy = t"Problem.solve with {Argument('solver', 'auto')} needs no such program"
        check_memory(size, f"A cvxpy program over {inputs}", t"{remedy}{qualification}.")


class CvxpyClass(EmpiricalClass):
    """An empirical class that also expresses its IPM and its norm ball in cvxpy.

    The expressions are for F / scale, so the conditioning of a program depends on neither the
    radius nor the units.
    """

    # B, if the class is all functions with |f| ≤ B.
    pointwise_bound: float | None = None

    @abstractmethod
    def build_basis(self) -> Basis:
        """Return the basis to which `moments` and `coefficients` refer."""

    @abstractmethod
    def evaluate_basis(self, points: Array) -> Any:
        """Evaluate the basis functions on rows of the two samples, as a dense or sparse matrix."""

    @abstractmethod
    def build_ipm(self, moments: cp.Expression) -> Statement:
        """Express IPM / scale in `moments`, the mean differences of the basis functions."""

    @abstractmethod
    def build_ball(self, radius: cp.Expression) -> Statement:
        """Express the coefficients of an arbitrary function in radius·F / scale."""

    @abstractmethod
    def make_function(self, coefficients: Array, norm: float) -> DualFunction:
        """Return the function with these coefficients, made feasible if it is not in norm·F."""

    def rescale_basis(self, ipm: float) -> CvxpyClass:
        """Return the same class, with a basis and a `scale` that suit an IPM near `ipm`."""
        return self

    def build_value_ball(self, points: Array, radius: cp.Expression) -> ValueBall:
        """Express radius·F / scale on `points`, which are rows of the two samples."""
        values, target = self.evaluate_basis(points), self.build_basis().target
        return ValueBall(self.build_ball(radius), values, target, self._compute_intercepts())

    def _compute_intercepts(self) -> Array | None:
        """Return `ValueBall.intercepts` for the basis."""
        return np.zeros(len(self.build_basis().target))

    def extend_values(self, points: Array, values: Array) -> RowFunction | None:
        """Extend the true `values` of a function in F to other rows, or return None if unknown."""
        return None

    def build_squared_ipm(self, moments: cp.Expression) -> cp.Expression | None:
        """Express (IPM / scale)² if it is quadratic, else return None."""
        return None

    def build_squared_norm(self, coefficients: cp.Expression) -> cp.Expression | None:
        """Express the squared gauge of `build_ball` if it is quadratic, else return None."""
        return None

    def build_cvxpy_form(self, signed: bool) -> CvxpyClass:
        return self


class PointwiseClass(CvxpyClass):
    """A class whose coefficients are a function's values on the pooled distinct points."""

    def __init__(self, support: Support) -> None:
        self.support, self.groups = support, support.groups

    def build_basis(self) -> Basis:
        return Basis(self._build_indicators(np.arange(self.support.source_count)), self.support.q)

    def evaluate_basis(self, points: Array) -> Any:
        return self._build_indicators(self.support.find_points(points))

    def _build_indicators(self, point_indices: Index) -> Any:
        """Return the given rows of a sparse identity matrix over the points."""
        from scipy.sparse import eye_array

        return eye_array(len(self.support.q), format="csr")[point_indices]

    def _make_function_from_values(
        self, values: Array, norm: float, extension: RowFunction
    ) -> DualFunction:
        target_mean = float(self.support.q @ values)
        return DualFunction(values[: self.support.source_count], target_mean, norm, extension)
