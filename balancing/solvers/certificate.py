"""The duality-gap certificate that checks the result of every solver.

By weak duality, the primal value of any feasible weights is at least the dual value of any function
in the class. Both are recomputed here from the primal-dual pair alone.

References:
    Bruns-Smith and Feller (2022), Outcome Assumptions and Duality Theory for Balancing Weights.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from balancing.classes.empirical import DualFunction, IPMValue
from balancing.data.matrix import Vector, map_rows, persist_vector
from balancing.errors import Argument, ConvergenceError
from balancing.formulations import Formulation
from balancing.solvers.problem_data import PrimalDualPair, ProblemData
from balancing.solvers.units import Units
from balancing.utils.arrays import Array

DEFAULT_TOLERANCE = 1e-6
# The rounding error of an IPM relative to the class's scale, and of a dispersion.
IPM_ROUNDING_ERROR, _DISPERSION_ROUNDING_ERROR = 1e-13, 4e-15
# If φ grows linearly in both directions, φ* bounds the range of the dual values. An optimal g can
# attain that bound, and a solver's g then exceeds it by the solver's feasibility tolerance.
_DUAL_SHRINK_FACTORS = 1 - 10.0 ** np.arange(-13, -2)


@dataclass(frozen=True, eq=False)
class Certificate:
    """The primal and dual values of a pair under one formulation, in the solvers' units.

    Attributes:
        formulation: The formulation whose objectives were evaluated.
        pair: The pair, with its dual function and multipliers made dual feasible.
        units: The map to the user's units.
        scale: The scale of the class.
        delta: The IPM of the weights.
        dispersion: D(w).
        primal: The primal value, in units of dispersion.
        dual: The dual value, in units of dispersion.
        offset: The λ in w = φ*′(g − λ): a number, or for several sources, that of each row's.
        violation: The maximum relative constraint violation or rounding error.
        min_ipm_bound: A lower bound on the IPM of all feasible weights whose dispersion exceeds
            `dispersion` by at most 1 + |`dispersion`|. By weak duality, D + ‖g‖·IPM ≥ H(g).
    """

    formulation: Formulation
    pair: PrimalDualPair
    units: Units
    scale: float
    delta: float = math.nan
    dispersion: float = math.nan
    primal: float = math.inf
    dual: float = -math.inf
    offset: float | Array = 0.0
    violation: float = math.inf
    min_ipm_bound: float = 0.0

    @property
    def gap(self) -> float:
        """The relative duality gap."""
        return self.compute_relative_difference(self.primal, self.dual)

    def compute_relative_difference(self, first: float, second: float) -> float:
        """Return first − second, less rounding error, on the scale of the objective."""
        if self.primal == math.inf:
            return math.inf
        unit = self.formulation.compute_gap_unit(self.scale)
        return _remove_rounding_error(first - second) / (unit + abs(self.primal))

    @property
    def error(self) -> float:
        """The minimum tolerance that the pair meets."""
        errors = abs(self.gap), self.violation
        return math.inf if any(map(math.isnan, errors)) else max(errors)

    def compute_primal_value(self, requested: Formulation) -> float:
        """Return the objective of the `requested` formulation, in the user's units."""
        return self._restore_objective(requested, self.delta, self.dispersion)

    def compute_dual_value(self, requested: Formulation) -> float:
        """Return the dual value, in the units of `compute_primal_value`.

        If `requested` differs from `formulation`, the point is an endpoint of the frontier. The
        result then bounds the IPM of weights with no greater dispersion, or the dispersion of
        weights with no greater IPM.
        """
        absolute_gap = _remove_rounding_error(self.primal - self.dual)
        if requested == self.formulation and 0 < requested.dispersion_weight < math.inf:
            return self._restore_objective(requested, self.delta, self.dispersion - absolute_gap)
        absolute_gap, norm = max(absolute_gap, 0.0), self.pair.function.norm
        delta = max(self.delta - absolute_gap / norm, 0.0) if norm else self.delta
        dispersion = self.dispersion - absolute_gap
        is_nonnegative = requested.is_min_dispersion and self.dispersion >= 0
        return self._restore_objective(
            requested, delta, max(dispersion, 0.0) if is_nonnegative else dispersion
        )

    def _restore_objective(
        self, formulation: Formulation, delta: float, dispersion: float
    ) -> float:
        values = self.units.restore_ipm(delta), self.units.restore_dispersion(dispersion)
        return self.units.restore_formulation(formulation).compute_objective(*values)

    def check_tolerance(self, tol: float, solver: str) -> None:
        """Raise ConvergenceError, naming `solver`, if `error` exceeds `tol`."""
        if self.error > tol:
            raise ConvergenceError(
                t"{solver} did not meet {Argument('tol', tol):g} at "
                t"{self.units.describe_formulation(self.formulation)}: the duality gap is "
                t"{self.gap:.2g} and the violation is {self.violation:.2g}. Try a larger "
                t"{Argument('tol')}, another solver or other {Argument('solver_options')}, or a "
                t"point further from delta_min.",
                self.gap,
                self.violation,
            )


def _remove_rounding_error(difference: float) -> float:
    return 0.0 if abs(difference) <= _DISPERSION_ROUNDING_ERROR else difference


def compute_certificate(
    data: ProblemData, formulation: Formulation, pair: PrimalDualPair, ipm: IPMValue | None = None
) -> Certificate:
    """Evaluate `pair` under `formulation`. An upper bound `ipm` replaces the class's own IPM."""
    w, p, g, scale = pair.ratio, data.samples.p, pair.function, data.empirical_class.scale
    if g.norm > formulation.max_dual_norm:
        g = g.rescale(formulation.max_dual_norm / g.norm)
    multipliers = data.constraints.project_multipliers(pair.multipliers)
    pair = replace(pair, function=g, multipliers=multipliers)
    r = p * w
    total = float(r.sum())
    if not (math.isfinite(total) and data.compute_domain_violation(w) == 0):
        return Certificate(formulation, pair, data.units, scale)

    ipm = ipm or data.empirical_class.compute_ipm(r, pair.measurement_cache)
    errors = [abs(total - 1), data.constraints.compute_violation(r), ipm.relative_rounding_error]
    if ipm.value > formulation.max_ipm:
        errors.append(ipm.relative * (1 - formulation.max_ipm / ipm.value))
    dispersion = data.divergence.compute_dispersion(w, p)
    primal = formulation.compute_penalty(ipm.value) + dispersion
    rounding_penalty = formulation.compute_rounding_penalty(ipm.value, ipm.rounding_error_bound)
    errors.append(rounding_penalty / (1 + abs(primal)))
    objective, offset = _compute_dual_objective(data, g, multipliers)
    for factor in _DUAL_SHRINK_FACTORS if objective == -math.inf else ():
        shrunk = pair.rescale_dual(factor)
        objective, offset = _compute_dual_objective(data, shrunk.function, shrunk.multipliers)
        if objective > -math.inf:
            pair, g = shrunk, shrunk.function
            break
    dual = objective - formulation.compute_dual_penalty(g.norm)
    bound = (objective - dispersion - 1 - abs(dispersion)) / g.norm if g.norm else 0.0
    bound = max(0.0, bound - IPM_ROUNDING_ERROR * data.empirical_class.resolution)
    values = ipm.value, dispersion, primal, dual, offset, max(errors), bound
    return Certificate(formulation, pair, data.units, scale, *values)


def certify_ratio(
    data: ProblemData, formulation: Formulation, pair: PrimalDualPair, ratio: Vector
) -> Certificate:
    """Evaluate anyone's `ratio` against the dual side of `pair`, over the full function class.

    The values are those of the nearest ratio in the domain. The distance to it is a violation.
    """
    violation = max(data.compute_domain_violation(ratio), abs(float(data.samples.p @ ratio) - 1))
    pair = replace(pair, ratio=data.project_ratio(ratio), measurement_cache=None)
    certificate = certify_full_class(data, compute_certificate(data, formulation, pair))[0]
    return replace(certificate, violation=max(certificate.violation, violation))


def certify_full_class(
    data: ProblemData, certificate: Certificate, requested: Formulation | None = None
) -> tuple[Certificate, float]:
    """Extend a certificate from a low-rank approximation to the full function class.

    Args:
        data: The problem.
        certificate: A certificate for `data.empirical_class`.
        requested: The user's formulation. An endpoint of the approximation's frontier can be an
            interior point of the full class's, so the pair is evaluated under this one.

    Returns:
        The certificate at the upper bound on the full class's IPM, and the lower bound. If the
        class is not approximated, they are `certificate` and its IPM.
    """
    pair, formulation = certificate.pair, certificate.formulation
    if not (bracket := data.empirical_class.compute_ipm_bracket(data.samples.p * pair.ratio)):
        return certificate, certificate.delta
    lower, upper = bracket
    if requested is not None and not (requested.is_min_dispersion or requested.is_min_ipm):
        formulation = requested
    ipm = IPMValue(upper, upper / data.empirical_class.scale)
    return compute_certificate(data, formulation, pair, ipm), lower


def _compute_dual_objective(
    data: ProblemData, g: DualFunction, multipliers: Array
) -> tuple[float, float | Array]:
    """Return H(g) = E_Q g − E_P[λ + φ*(g − λ)] with the constraints' terms, and the optimal λ.

    Every λ gives a valid lower bound, so an inexact root can only widen the duality gap. It is
    added in each row, since for a small g it cancels φ*.
    """
    groups, constraints = data.empirical_class.groups, data.constraints
    values, p = g.source_values, groups.probabilities
    with np.errstate(all="ignore"):
        if constraints or data.divergence.row_count is not None:
            values, p = groups.expand_to_rows(values), data.samples.p
            values = persist_vector(values + constraints.matrix @ multipliers)
            offset = data.find_offsets(values)
        else:
            offset = data.divergence.find_offset(values, p)
        conjugates = map_rows(data.divergence.evaluate_conjugate, values - offset)
        conjugate_term = float(p @ (conjugates + offset))
    return g.target_mean - conjugate_term + constraints.compute_dual_term(multipliers), offset
