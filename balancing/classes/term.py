"""A function class on a signed combination of several reweighted sources."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from balancing.classes.empirical import Basis, CvxpyClass, DualFunction, EmpiricalClass, IPMValue
from balancing.data.matrix import Vector
from balancing.data.support import RowGroups
from balancing.utils.arrays import Array, Index
from balancing.utils.statement import Statement

if TYPE_CHECKING:
    import cvxpy as cp


@dataclass(frozen=True, eq=False)
class TermMap:
    """The affine map from probabilities r on all the sources' rows to one term's signed measure.

    That is coefficients·r[rows] + offset. The offset makes it sum to 1, and is added to the term's
    target too, so that it cancels in the imbalance. The term is divided by `size`, its largest
    coefficient, since tolerances assume measures of mass about 1.
    """

    row_count: int
    rows: Index
    coefficients: Array
    offset: Array
    size: float

    def __call__(self, r: Vector) -> Array:
        return self.coefficients * r[self.rows] + self.offset

    def pull_back(self, values: Any, target_means: Any) -> tuple[Any, Any]:
        """Convert functions' values on the term's rows and their target means to all the rows."""
        from scipy.sparse import csr_array

        entries = self.rows, np.arange(len(self.rows))
        matrix = csr_array((self.coefficients, entries), shape=(self.row_count, len(self.rows)))
        return matrix @ values, target_means - self.offset @ values


class EmpiricalTerm(CvxpyClass):
    """The class `inner`, applied to `term_map`(r), and multiplied by `term_map.size`."""

    def __init__(self, inner: EmpiricalClass, term_map: TermMap, groups: RowGroups) -> None:
        inner.check_certifiable("a term with several sources, or a coefficient other than 1")
        self.inner, self.term_map, self.groups = inner, term_map, groups
        self._size, self.scale = term_map.size, term_map.size * inner.scale
        self.is_rounding_limited = inner.is_rounding_limited
        self.input_transform = inner.input_transform

    @property
    def _cvxpy_form(self) -> CvxpyClass:
        """`inner`, in the result of `build_cvxpy_form`."""
        return cast(CvxpyClass, self.inner)

    @property
    def resolution(self) -> float:
        return self._size * self.inner.resolution

    def compute_ipm(self, r: Vector, measurement_cache: object = None) -> IPMValue:
        ipm = self.inner.compute_ipm(self.term_map(r), measurement_cache)
        error_bound = self._size * ipm.rounding_error_bound
        return replace(ipm, value=self._size * ipm.value, rounding_error_bound=error_bound)

    def compute_ipm_bracket(self, r: Vector) -> tuple[float, float] | None:
        bracket = self.inner.compute_ipm_bracket(self.term_map(r))
        return bracket and (self._size * bracket[0], self._size * bracket[1])

    def compute_witness(self, r: Vector) -> DualFunction:
        return self.pull_back_function(
            self.inner.compute_witness(self.term_map(r)).rescale(self._size)
        )

    def describe_infeasibility(self, r: Vector) -> str:
        return self.inner.describe_infeasibility(self.term_map(r))

    def build_cvxpy_form(self, signed: bool) -> EmpiricalTerm:
        signed = signed or bool(
            min(self.term_map.coefficients.min(), self.term_map.offset.min()) < 0
        )
        return EmpiricalTerm(self.inner.convert_to_cvxpy(signed), self.term_map, self.groups)

    def build_basis(self) -> Basis:
        basis = self._cvxpy_form.build_basis()
        values = self.inner.groups.expand_to_rows(basis.source)
        return Basis(*self.term_map.pull_back(values, basis.target))

    def evaluate_basis(self, points: Array) -> Any:
        return self._cvxpy_form.evaluate_basis(points) / self._size

    def build_ipm(self, moments: cp.Expression) -> Statement:
        return self._cvxpy_form.build_ipm(moments)

    def rescale_basis(self, ipm: float) -> EmpiricalTerm:
        return EmpiricalTerm(
            self._cvxpy_form.rescale_basis(ipm / self._size), self.term_map, self.groups
        )

    def build_ball(self, radius: cp.Expression) -> Statement:
        return self._cvxpy_form.build_ball(radius)

    def build_squared_ipm(self, moments: cp.Expression) -> cp.Expression | None:
        return self._cvxpy_form.build_squared_ipm(moments)

    def build_squared_norm(self, coefficients: cp.Expression) -> cp.Expression | None:
        return self._cvxpy_form.build_squared_norm(coefficients)

    def make_function(self, coefficients: Array, norm: float) -> DualFunction:
        return self.pull_back_function(
            self._cvxpy_form.make_function(coefficients, self._size * norm)
        )

    def pull_back_function(self, g: DualFunction) -> DualFunction:
        """Convert size·g, as a function for the divided term, to g."""
        values = self.inner.groups.expand_to_rows(g.source_values)
        values, target_mean = self.term_map.pull_back(values, g.target_mean)
        return replace(
            g.rescale(1 / self._size), source_values=values, target_mean=float(target_mean)
        )
