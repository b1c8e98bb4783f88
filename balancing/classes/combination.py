"""Classes whose IPM is a norm of several IPMs: sums, unions and the terms of a joint problem.

The dual function is a sum with a function from each part. Its norm is the dual norm of theirs.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from balancing.classes.empirical import (
    Basis,
    CvxpyClass,
    DualFunction,
    EmpiricalClass,
    IPMValue,
    RowFunction,
    ValueBall,
)
from balancing.classes.feature_space import DUAL_NORM
from balancing.data.matrix import Vector
from balancing.data.support import RowGroups
from balancing.utils.arrays import Array
from balancing.utils.statement import Statement

if TYPE_CHECKING:
    import cvxpy as cp


@dataclass(frozen=True, eq=False)
class FunctionSum:
    """The sum of `terms`."""

    terms: Sequence[RowFunction]

    def __call__(self, rows: Array) -> Array:
        return np.sum([term(rows) for term in self.terms], axis=0)


class EmpiricalCombination(EmpiricalClass):
    """The class with IPM = factor·‖the IPMs of `parts`‖, in the norm of order 1, 2 or ∞.

    The parts may group rows differently, so `groups` pools none.
    """

    def __init__(
        self,
        parts: Sequence[EmpiricalClass],
        groups: RowGroups,
        norm_order: float,
        factor: float = 1.0,
    ) -> None:
        for part in parts:
            part.check_certifiable("combinations with other classes")
        self.parts, self.groups, self.norm_order, self.factor = parts, groups, norm_order, factor
        self.scale = self._combine_ipms(part.scale for part in parts)
        self.is_rounding_limited = any(part.is_rounding_limited for part in parts)

    @property
    def resolution(self) -> float:
        return self._combine_ipms(part.resolution for part in self.parts)

    def compute_ipm(self, r: Vector, measurement_cache: Sequence[Any] | None = None) -> IPMValue:
        """`measurement_cache` has an entry for each part."""
        pairs = zip(self.parts, measurement_cache or [None] * len(self.parts), strict=True)
        ipms = [astuple(part.compute_ipm(r, cache)) for part, cache in pairs]
        values, relatives, errors, relative_errors = zip(*ipms, strict=True)
        value, error = self._combine_ipms(values), self._combine_ipms(errors)
        return IPMValue(value, max(relatives), error, max(relative_errors))

    def compute_ipm_bracket(self, r: Vector) -> tuple[float, float] | None:
        brackets = {part: part.compute_ipm_bracket(r) for part in self.parts}
        if not any(brackets.values()):
            return None
        bounds = [brackets[part] or (part.compute_ipm(r).value,) * 2 for part in self.parts]
        lower, upper = map(self._combine_ipms, zip(*bounds, strict=True))
        return lower, upper

    def compute_witness(self, r: Vector) -> DualFunction:
        norms = np.ones(len(self.parts))
        if self.norm_order != 1:
            ipms = np.array([part.compute_ipm(r).value for part in self.parts])
            is_largest = np.arange(len(ipms)) == ipms.argmax()
            norms = ipms / (math.hypot(*ipms) or 1.0) if self.norm_order == 2 else 1.0 * is_largest
        pairs = zip(self.parts, self.factor * norms, strict=True)
        return self.add_functions([part.compute_witness(r).rescale(norm) for part, norm in pairs])

    def describe_infeasibility(self, r: Vector) -> str:
        dominant = max(self.parts, key=lambda part: part.compute_ipm(r).value)
        return dominant.describe_infeasibility(r)

    def build_cvxpy_form(self, signed: bool) -> CvxpyCombination:
        parts = [part.convert_to_cvxpy(signed) for part in self.parts]
        return CvxpyCombination(parts, self.groups, self.norm_order, self.factor)

    def _combine_ipms(self, values: Iterable[float]) -> float:
        return self.factor * _compute_norm(values, self.norm_order)

    def add_functions(self, functions: list[DualFunction]) -> DualFunction:
        """Add one function from each part."""
        pairs = list(zip(self.parts, functions, strict=True))
        values = np.sum([part.groups.expand_to_rows(g.source_values) for part, g in pairs], axis=0)
        norm = _compute_norm((g.norm for g in functions), DUAL_NORM[self.norm_order]) / self.factor
        extension = FunctionSum([part.extend_function(g) for part, g in pairs])
        return DualFunction(values, sum(g.target_mean for g in functions), norm, extension)


class CvxpyCombination(EmpiricalCombination, CvxpyClass):
    """A combination whose basis is the concatenation of the parts' bases.

    Unless `norm_order` is 1, each part has its own radius, which `make_function` needs. So the
    basis ends with a zero function for each part. Its coefficient is the radius in the dual. In the
    primal its moment is added to the part's IPM, so that its multiplier is that radius too.
    """

    parts: Sequence[CvxpyClass]

    @cached_property
    def _bases(self) -> list[Basis]:
        return [part.build_basis() for part in self.parts]

    @property
    def _radius_count(self) -> int:
        return 0 if self.norm_order == 1 else len(self.parts)

    @property
    def _relative_scales(self) -> list[float]:
        return [self.factor * part.scale / self.scale for part in self.parts]

    def build_basis(self) -> Basis:
        pairs = zip(self.parts, self._bases, strict=True)
        source = self._stack_columns([part.groups.expand_to_rows(b.source) for part, b in pairs])
        targets = [basis.target for basis in self._bases]
        return Basis(source, np.concatenate([*targets, np.zeros(self._radius_count)]))

    def evaluate_basis(self, points: Array) -> Any:
        return self._stack_columns([x.evaluate_basis(x.transform_rows(points)) for x in self.parts])

    def build_ipm(self, moments: cp.Expression) -> Statement:
        import cvxpy as cp

        ipms = [part.build_ipm(segment) for part, segment in self.split_vector(moments)]
        values = cp.multiply(self._relative_scales, cp.hstack([ipm.expression for ipm in ipms]))
        constraints = [constraint for ipm in ipms for constraint in ipm.constraints]
        if self.norm_order == 1:
            return Statement(cp.sum(values), constraints)
        bounds = cp.Variable(len(ipms))
        constraints.append(values + moments[-len(ipms) :] <= bounds)
        norm = cp.norm2(bounds) if self.norm_order == 2 else cp.max(bounds)
        return Statement(norm, constraints)

    def build_ball(self, radius: cp.Expression) -> Statement:
        import cvxpy as cp

        pairs, suffix, constraints = self._split_radius(radius)
        balls = [part.build_ball(part_radius) for part, part_radius in pairs]
        constraints += [constraint for ball in balls for constraint in ball.constraints]
        return Statement(cp.hstack([ball.expression for ball in balls] + suffix), constraints)

    def build_value_ball(self, points: Array, radius: cp.Expression) -> ValueBall:
        import cvxpy as cp
        from scipy.sparse import csr_array, hstack

        pairs, _, constraints = self._split_radius(radius)
        balls = [x.build_value_ball(x.transform_rows(points), x_radius) for x, x_radius in pairs]
        constraints += [item for ball in balls for item in ball.coefficients.constraints]
        coefficients = cp.hstack([ball.coefficients.expression for ball in balls])
        values = hstack([csr_array(ball.values) for ball in balls], format="csr")
        target = np.concatenate([ball.target for ball in balls])
        known = [ball.intercepts for ball in balls if ball.intercepts is not None]
        intercepts = np.concatenate(known) if len(known) == len(balls) else None
        return ValueBall(Statement(coefficients, constraints), values, target, intercepts)

    def _split_radius(
        self, radius: cp.Expression
    ) -> tuple[list[tuple[CvxpyClass, cp.Expression]], list[cp.Variable], list[cp.Constraint]]:
        """Return each part with its radius, the radii's variable if any, and its constraints."""
        import cvxpy as cp

        radii, variables, constraints = [radius] * len(self.parts), [], []
        if self.norm_order != 1:
            variable = cp.Variable(len(self.parts))
            norm = cp.norm2(variable) if self.norm_order == 2 else cp.sum(variable)
            radii, variables = [variable[index] for index in range(variable.size)], [variable]
            constraints = [variable >= 0, norm <= radius]
        triples = zip(self.parts, self._relative_scales, radii, strict=True)
        return [(part, scale * x) for part, scale, x in triples], variables, constraints

    def rescale_basis(self, ipm: float) -> CvxpyCombination:
        parts = [part.rescale_basis(ipm / self.factor) for part in self.parts]
        rescaled = CvxpyCombination(parts, self.groups, self.norm_order, self.factor)
        rescaled.scale = min(rescaled.scale, ipm)
        return rescaled

    def build_squared_ipm(self, moments: cp.Expression) -> cp.Expression | None:
        squares = [part.build_squared_ipm(segment) for part, segment in self.split_vector(moments)]
        return self._sum_squares(squares, 2)

    def build_squared_norm(self, coefficients: cp.Expression) -> cp.Expression | None:
        squares = [part.build_squared_norm(x) for part, x in self.split_vector(coefficients)]
        return self._sum_squares(squares, -2)

    def make_function(self, coefficients: Array, norm: float) -> DualFunction:
        radii = np.full(len(self.parts), norm)
        if self.norm_order != 1:
            radii = np.maximum(coefficients[-len(radii) :], 0.0) / self.scale
        pairs = zip(self.split_vector(coefficients), self.factor * radii, strict=True)
        return self.add_functions([part.make_function(x, float(r)) for (part, x), r in pairs])

    def split_vector(self, vector: Any) -> list[tuple[CvxpyClass, Any]]:
        """Pair each part with its segment of an array or expression over the basis."""
        offsets = np.cumsum([0, *(len(basis.target) for basis in self._bases)])
        segments = [vector[start:stop] for start, stop in itertools.pairwise(offsets)]
        return list(zip(self.parts, segments, strict=True))

    def _sum_squares(self, squares: list[Any], exponent: int) -> cp.Expression | None:
        if self.norm_order != 2 or any(square is None for square in squares):
            return None
        pairs = zip(self._relative_scales, squares, strict=True)
        return sum(scale**exponent * square for scale, square in pairs)

    def _stack_columns(self, matrices: list[Any]) -> Any:
        """Concatenate dense or sparse matrices and the zero functions into a sparse matrix."""
        from scipy.sparse import csr_array, hstack

        zeros = csr_array((matrices[0].shape[0], self._radius_count))
        return hstack([*map(csr_array, matrices), zeros], format="csr")


def _compute_norm(values: Iterable[float], order: float) -> float:
    """Return the norm of nonnegative `values`, without underflow."""
    return float(math.hypot(*values) if order == 2 else sum(values) if order == 1 else max(values))
