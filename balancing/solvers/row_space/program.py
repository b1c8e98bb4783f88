"""The primal problem of a linear class as a list of cones, and a point of that problem."""

from typing import NamedTuple, cast

import numpy as np

from balancing.classes.feature_space import DUAL_NORM
from balancing.classes.linear import EmpiricalLinear
from balancing.data.support import RowGroups, sum_by_index
from balancing.solvers.problem_data import ProblemData, make_row_labels
from balancing.solvers.row_space.cones import Cone, ConePoint, Equalities, Inequalities, RowBounds
from balancing.solvers.row_space.norm_cones import NORM_CONES, NormCone
from balancing.utils.arrays import Array, Index
from balancing.utils.unique_rows import group_rows


class Iterate(NamedTuple):
    """The reweighted probabilities r and a point of each cone, or a step in them."""

    r: Array
    points: list[ConePoint]

    def add_step(self, step: Iterate, length: float) -> Iterate:
        points = [x.add_step(y, length) for x, y in zip(self.points, step.points, strict=True)]
        return Iterate(self.r + length * step.r, points)

    def rescale_multipliers(self, factor: float) -> Iterate:
        return Iterate(self.r, [x._replace(multiplier=factor * x.multiplier) for x in self.points])

    def compute_complementarity(self) -> float:
        return sum(float(np.vdot(point.slack, point.multiplier)) for point in self.points)


class ConicProgram:
    """Minimize E_P φ(r / p) and a term in the IPM, subject to `cones`.

    Attributes:
        groups: The identical rows, which are merged into one entry of r and `p`.
        equalities: The sum of r, the equality constraints, and the features if the IPM must be 0.
        norm_cone: The epigraph of IPM / `scale`, or None if the IPM must be 0.
        cones: All constraints. The first is `equalities`, and the last is `norm_cone`, if any.
    """

    def __init__(self, data: ProblemData, is_exact: bool) -> None:
        """Build the program of IPM = 0 if `is_exact`, and otherwise of every other formulation."""
        feature_class = cast(EmpiricalLinear, data.empirical_class)
        features, divergence = feature_class.features, data.divergence
        constraints = data.constraints.densify_matrix()
        matrix = features.to_array()
        labels = make_row_labels(divergence, constraints)
        self.groups = _group_equal_rows(matrix, labels, data.samples.p[:])
        rows, p = self.groups.first_row_indices, self.groups.probabilities
        if rows is not None:
            matrix, divergence = matrix[rows], divergence.take_rows(rows)
        self.p, self.divergence, self.scale = p, divergence, feature_class.scale
        self.lower, self.upper = (np.broadcast_to(bound, len(p)) for bound in divergence.domain)
        self._variable_count = 1 + len(constraints) + features.shape[1]
        feature_indices = np.arange(1 + len(constraints), self._variable_count)
        # For each cone with columns, the indices in x of its coefficients, and their factors.
        self._variables: dict[Cone, tuple[Index, Array | float]] = {}
        equalities = [(np.zeros(1, np.intp), np.ones((len(p), 1)), np.ones(1))]
        for indices, bounds, sign, is_equality in constraints.iterate_bounds():
            columns = self.groups.take_group_values(constraints.matrix)[:, indices]
            if is_equality:
                equalities.append((1 + indices, columns, bounds))
            else:
                self._variables[Inequalities(sign * columns, sign * bounds)] = 1 + indices, sign
        self.norm_cone: NormCone | None = None
        if is_exact:
            equalities.append((feature_indices, matrix, features.target_mean))
        else:
            factors = feature_class.ipm_per_std / self.scale
            matrix *= factors
            cone_type = NORM_CONES[DUAL_NORM[feature_class.coef_norm]]
            self.norm_cone = cone_type(matrix, features.target_mean * factors)
            self._variables[self.norm_cone] = feature_indices, factors
        indices, matrix, bounds = map(np.hstack, zip(*equalities, strict=True))
        self.equalities = Equalities(matrix, bounds)
        self.cones: list[Cone] = [self.equalities, *self._make_row_bounds(), *self._variables]
        self._variables[self.equalities] = indices, 1.0

    def _make_row_bounds(self) -> list[Cone]:
        cones: list[Cone] = []
        for sign, bound in ((1, self.lower), (-1, self.upper)):
            if len(rows := np.flatnonzero(np.isfinite(bound) & (self.lower < self.upper))):
                cones.append(RowBounds(self.p, rows, sign, sign * self.p[rows] * bound[rows]))
        return cones

    def differentiate_dispersion(self, r: Array) -> tuple[Array, Array]:
        """Return the first and second derivative in each r, or 0 and 1 where its bounds fix it."""
        lower, upper, divergence = self.lower, self.upper, self.divergence
        ratio = (r / self.p).clip(np.nextafter(lower, upper), np.nextafter(upper, lower))
        first, second = divergence.score(ratio), 1 / (self.p * divergence.curvature(ratio))
        return np.where(lower < upper, first, 0.0), np.where(lower < upper, second, 1.0)

    def compute_totals(self, iterate: Iterate) -> Array:
        """Return the bound t on IPM / `scale` and its multiplier m, or zeros."""
        return self.norm_cone.compute_totals(iterate.points[-1]) if self.norm_cone else np.zeros(2)

    def collect_dual_variables(self, iterate: Iterate) -> Array:
        """Return the x = (intercept, θ, β) of `DualObjective`."""
        x = np.zeros(self._variable_count)
        for cone, point in zip(self.cones, iterate.points, strict=True):
            if cone in self._variables:
                indices, factors = self._variables[cone]
                x[indices] += factors * cone.compute_coefficients(point.multiplier)
        return x


def _group_equal_rows(matrix: Array, labels: Array | None, p: Array) -> RowGroups[Array]:
    """Merge equal rows, since rounding at a large μ would give them different ratios."""
    indices, first_rows = group_rows(matrix)
    if len(first_rows) == len(p):
        return RowGroups(p)
    groups = RowGroups(sum_by_index(indices, p), indices, first_rows)
    return groups if labels is None else groups.split_by_labels(labels, p)
