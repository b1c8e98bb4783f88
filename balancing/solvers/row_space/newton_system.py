"""The Newton equations of a `ConicProgram`, reduced to a matrix of shape (rows, rows)."""

import numpy as np

from balancing.formulations import Formulation
from balancing.solvers.row_space.cones import ConePoint
from balancing.solvers.row_space.program import ConicProgram, Iterate
from balancing.utils.arrays import Array

# Each is added to the unit diagonal if rounding makes the matrix indefinite with the previous one.
_DAMPINGS = 1e-15, 1e-13, 1e-10


class NewtonSystem:
    """The factored equations at one iterate.

    The formulation relates the norm cone's t and m linearly, which leaves (Δt, Δm) one degree of
    freedom. The step along it is computed once, and each solution adds the multiple of it that
    makes the cone's mismatch 0.

    Attributes:
        curvature: The second derivative of the dispersion in each r.
        min_pivot: The smallest pivot of the matrix with a unit diagonal. If it is near the rounding
            error, the steps omit some directions.
    """

    def __init__(self, program: ConicProgram, formulation: Formulation, iterate: Iterate) -> None:
        self._program, self._points = program, iterate.points
        self._gradient, self.curvature = program.differentiate_dispersion(iterate.r)
        self._factor_matrix(np.diag(self.curvature))
        if (cone := program.norm_cone) is None:
            return
        residual, direction = _linearize_formulation(program, formulation, iterate)
        *others, last = iterate.points
        self._points = [*others, last._replace(residual=residual)]
        points = [point._replace(residual=0 * point.residual) for point in others]
        points.append(last._replace(residual=direction))
        zeros = [0 * point.slack for point in points]
        self._free_step = self._solve_equations(points, zeros, is_homogeneous=True)
        self._free_mismatch = cone.compute_mismatch(last, self._free_step.points[-1], zeros[-1])

    def compute_step(self, targets: list[Array]) -> Iterate:
        """Return the Newton step toward s∘z = target for each cone."""
        terms = zip(self._program.cones, self._points, targets, strict=True)
        changes = [target - cone.compute_product(point) for cone, point, target in terms]
        step = self._solve_equations(self._points, changes, is_homogeneous=False)
        if (cone := self._program.norm_cone) is None:
            return step
        mismatch = cone.compute_mismatch(self._points[-1], step.points[-1], changes[-1])
        return step.add_step(self._free_step, -np.divide(mismatch, self._free_mismatch))

    def _factor_matrix(self, matrix: Array) -> None:
        """Add the cones' terms to `matrix` and factor it. A fixed row gets the scale 0."""
        from scipy.linalg.lapack import dpotrf

        program = self._program
        for cone, point in zip(program.cones, self._points, strict=True):
            cone.add_normal_term(point, matrix)
        self._scale = (program.lower < program.upper) / np.sqrt(matrix.diagonal())
        matrix *= self._scale
        matrix *= self._scale[:, None]
        for damping in _DAMPINGS:
            np.fill_diagonal(matrix, 1 + damping)
            self._factor, status = dpotrf(matrix.T, lower=True, clean=False)
            if status == 0:
                break
        else:
            self._factor.fill(np.nan)
        self.min_pivot = float(self._factor.diagonal().min() ** 2)

    def _solve_equations(
        self, points: list[ConePoint], product_steps: list[Array], *, is_homogeneous: bool
    ) -> Iterate:
        """Solve for given (Δt, Δm). A homogeneous step leaves the dual residual unchanged."""
        from scipy.linalg.lapack import dpotrs

        terms = list(zip(self._program.cones, points, product_steps, strict=True))
        right_side = 0 * self._gradient if is_homogeneous else -self._gradient
        for cone, point, change in terms:
            step = cone.compute_step(point, np.zeros(cone.value_count), change).multiplier
            right_side += cone.compute_dual_values(
                step if is_homogeneous else point.multiplier + step
            )
        r_step = self._scale * dpotrs(self._factor, self._scale * right_side, lower=True)[0]
        steps = [cone.compute_step(x, cone.compute_values(r_step), y) for cone, x, y in terms]
        return Iterate(r_step, steps)


def _linearize_formulation(
    program: ConicProgram, formulation: Formulation, iterate: Iterate
) -> tuple[Array, Array]:
    """Return a (Δt, Δm) that satisfies the formulation, and the direction that preserves it."""
    (bound, multiplier), scale = program.compute_totals(iterate), program.scale
    if formulation.constrains_ipm:
        return np.array([formulation.max_ipm / scale - bound, 0.0]), np.array([0.0, 1.0])
    slope = scale * formulation.compute_penalty_slope(scale * bound)
    curvature = slope / bound if formulation.primal_exponent == 2 else 0.0
    return np.array([0.0, slope - multiplier]), np.array([1.0, curvature])
