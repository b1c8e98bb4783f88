"""The endpoints of the frontier: minimum dispersion (δ_max) and minimum IPM (δ_min)."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np

from balancing.classes.empirical import DualFunction
from balancing.classes.linear import bind_zero_class
from balancing.data.matrix import Vector, make_ones
from balancing.divergences import Bounded, ChiSquared, Divergence
from balancing.divergences.row_parameters import RowParameters
from balancing.errors import Argument, ConvergenceError, InfeasibleError
from balancing.formulations import Formulation, IPMConstraint, IPMPenalty
from balancing.solvers.base import Solver, retry_with_fallback
from balancing.solvers.certificate import (
    DEFAULT_TOLERANCE,
    IPM_ROUNDING_ERROR,
    Certificate,
    compute_certificate,
)
from balancing.solvers.problem_data import PrimalDualPair, ProblemData
from balancing.solvers.singular_bounds import approach_min_ipm, make_surrogate
from balancing.solvers.transport_forest.solver import TransportSolver
from balancing.utils.arrays import Array

# Values of the relative μ.
_MU_SCHEDULE, ROUNDING_LIMITED_MU = 10 ** np.arange(1.0, 20.0, 1.5), 1e5
# The relative distance from δ_min to its lower bound at which continuation stops.
MIN_IPM_PRECISION = 1e-7
_BISECTION_COUNT = 3
_MIN_RATIO = 1e-6  # A ratio that the constraints force nearer to a bound is taken to be at it.


@dataclass(frozen=True, eq=False)
class CertifiedPoint:
    """A point of the frontier with its certificate.

    Attributes:
        requested_formulation: The user's formulation. At an endpoint it can differ from
            `certificate.formulation`.
        certificate: The primal-dual pair and its objective values.
        solver: The name of the solver that computed the pair.
        mu: The multiplier μ, which is infinite at an endpoint with δ_min > 0.
        f: The worst-case function g/μ.
    """

    requested_formulation: Formulation
    certificate: Certificate
    solver: str
    mu: float
    f: DualFunction

    @classmethod
    def from_certificate(cls, certificate: Certificate, solver: str) -> Self:
        formulation, g = certificate.formulation, certificate.pair.function
        mu = formulation.resolve_mu(g.norm)
        return cls(formulation, certificate, solver, mu, g.rescale(1 / mu if mu else 0.0))

    @classmethod
    def from_min_dispersion(
        cls, data: ProblemData, ratio: Vector, multipliers: Array, solver: str
    ) -> Self:
        """Certify the endpoint δ_max, at which g = 0 and f attains the IPM."""
        f = data.empirical_class.compute_witness(data.samples.p * ratio)
        pair = PrimalDualPair(ratio, f.rescale(0.0), multipliers)
        return cls(
            IPMPenalty(0.0), compute_certificate(data, IPMPenalty(0.0), pair), solver, 0.0, f
        )

    @classmethod
    def from_max_ipm(cls, solver: Solver) -> Self | None:
        """Certify the solver's own endpoint δ_max, if it has one whose witness attains its IPM."""
        if (pair := solver.find_max_ipm()) is None:
            return None
        data, f = solver.data, pair.function
        certificate = compute_certificate(data, IPMPenalty(0.0), pair)
        masses = data.empirical_class.groups.sum_by_group(data.samples.p * pair.ratio)
        gap = certificate.delta - (f.target_mean - masses @ f.source_values)
        is_certified = max(certificate.error, abs(gap) / data.empirical_class.scale) <= 1e-9
        return (
            cls(IPMPenalty(0.0), certificate, "uniform weights", 0.0, f) if is_certified else None
        )


class FrontierEndpoints:
    """Computes each endpoint on first use, with the default solver that `make_solver` returns.

    Attributes:
        reports_min_ipm: Whether an infeasible bound on the IPM is reported with δ_min. Otherwise
            a dual function that proves it infeasible raises `DualRayError`, which is far faster.
    """

    reports_min_ipm = True

    def __init__(self, data: ProblemData, make_solver: Callable[[FrontierEndpoints], Solver]):
        self.data = data
        self._make_solver = make_solver

    def check_feasibility(self) -> None:
        """Raise InfeasibleError if no weights satisfy the linear constraints."""
        _ = self.min_dispersion

    @cached_property
    def min_dispersion(self) -> float:
        """The minimum of D under the linear constraints. Raises as `check_feasibility` does."""
        if not self.data.constraints and self.data.divergence.row_count is None:
            return float(self.data.divergence.evaluate_phi(np.ones(1))[0])
        ratio = self._min_dispersion_solution[0]
        return self.data.divergence.compute_dispersion(ratio, self.data.samples.p)

    @cached_property
    def min_dispersion_point(self) -> CertifiedPoint:
        is_transport = TransportSolver.supports_problem(self.data)
        if is_transport and (point := CertifiedPoint.from_max_ipm(TransportSolver(self.data))):
            return point
        return CertifiedPoint.from_min_dispersion(self.data, *self._min_dispersion_solution)

    @cached_property
    def min_ipm_point(self) -> CertifiedPoint:
        self.data.empirical_class.check_certifiable("delta_min, the least biased endpoint")
        return self.find_min_ipm_point(self._make_solver(self))

    @retry_with_fallback
    def find_min_ipm_point(self, solver: Solver) -> CertifiedPoint:
        """Compute the endpoint δ_min with `solver`, without caching it."""
        self.check_feasibility()
        try:
            certificate = solver.find_min_ipm() or _find_min_ipm(solver)
            certificate.check_tolerance(DEFAULT_TOLERANCE, solver.name)
        except ConvergenceError:
            if (limit := self._approach_min_ipm()) is None:
                raise
            certificate = limit
        else:
            threshold = certificate.delta * (1 - MIN_IPM_PRECISION)
            if certificate.min_ipm_bound < threshold and (limit := self._approach_min_ipm()):
                certificate = limit if limit.delta < threshold else certificate
        point = CertifiedPoint.from_certificate(certificate, solver.name)
        has_imbalance = certificate.delta > 1e-12 * self.data.empirical_class.resolution
        return replace(point, mu=math.inf) if has_imbalance else point

    def _approach_min_ipm(self) -> Certificate | None:
        """Return a point next to δ_min, if φ is infinite at a bound and the point is certified."""
        if (surrogate := make_surrogate(self.data.divergence)) is None:
            return None
        solver = self._make_solver(self.replace_data(divergence=surrogate))
        return approach_min_ipm(self.data, solver, self._min_dispersion_solution[0])

    def make_finite_formulation(self, formulation: Formulation) -> Formulation:
        """Restate an endpoint as IPM ≤ δ, the only form in which its coefficients are finite."""
        if formulation.is_min_dispersion:
            return IPMConstraint(self.min_dispersion_point.certificate.delta)
        if formulation.is_min_ipm:
            return IPMConstraint(self.min_ipm_point.certificate.delta)
        return formulation

    @cached_property
    def _min_dispersion_solution(self) -> tuple[Vector, Array, str]:
        """The ratio of minimum dispersion, the constraints' multipliers, and the solver's name."""
        data, divergence, p = self.data, self.data.divergence, self.data.samples.p
        _check_row_bounds(data)
        ratio = _find_unconstrained_ratio(data)
        if ratio is not None and data.constraints.compute_violation(p * ratio) <= 1e-14:
            return ratio, np.zeros(len(data.constraints)), "uniform weights"
        if data.fixed_ratio is not None:
            self._raise_infeasible(data.constraints.compute_residuals(p * data.fixed_ratio))
        can_prove_infeasibility = divergence.compute_dispersion_bound(p) < math.inf
        if data.constraints and not (divergence.has_derivatives and can_prove_infeasibility):
            # Feasibility depends only on the domain, so Newton's method can decide it under χ².
            self._minimize_dispersion(Bounded(ChiSquared(), *divergence.domain))
        try:
            return self._minimize_dispersion(divergence)
        except ConvergenceError:
            if data.constraints and (surrogate := make_surrogate(divergence, _MIN_RATIO)):
                self._minimize_dispersion(surrogate)
            raise

    def _minimize_dispersion(self, divergence: Divergence) -> tuple[Vector, Array, str]:
        """Minimize `divergence` under the linear constraints alone, using the class {0}.

        A dual value above the maximum dispersion of any weights proves infeasibility.
        """
        endpoints = self.replace_data(
            empirical_class=bind_zero_class(self.data.samples), divergence=divergence
        )
        solver = self._make_solver(endpoints)
        certificate = solver.certify_formulation(IPMConstraint(0.0))
        multipliers = certificate.pair.multipliers
        max_dispersion = divergence.compute_dispersion_bound(self.data.samples.p)
        dual = certificate.dual
        if certificate.error > DEFAULT_TOLERANCE and 1 < dual < max_dispersion < math.inf:
            # Multipliers that diverge along a ray prove infeasibility further along it.
            pair = certificate.pair.rescale_dual(100 * max_dispersion / dual)
            dual = max(dual, compute_certificate(endpoints.data, IPMConstraint(0.0), pair).dual)
        if dual > max_dispersion + DEFAULT_TOLERANCE * (1 + abs(max_dispersion)):
            self._raise_infeasible(multipliers)
        if certificate.error > DEFAULT_TOLERANCE and self.data.constraints.has_user_constraints:
            gap, violation = certificate.gap, certificate.violation
            raise ConvergenceError(
                t"Feasibility of {self.data.constraints.describe_largest(multipliers)} is "
                t"undetermined for {self.data.divergence_name}: gap={gap:.2g} and "
                t"violation={violation:.2g}, but the tolerance is {DEFAULT_TOLERANCE:g}. Relax or "
                t"remove these constraints.",
                gap,
                violation,
            )
        certificate.check_tolerance(DEFAULT_TOLERANCE, solver.name)
        return certificate.pair.ratio, multipliers, solver.name

    def replace_data(self, **changes: Any) -> FrontierEndpoints:
        """Return the endpoints of the problem with other fields of `ProblemData`."""
        return FrontierEndpoints(replace(self.data, **changes), self._make_solver)

    def _raise_infeasible(self, constraint_sizes: Array) -> NoReturn:
        names = self.data.constraints.describe_largest(constraint_sizes)
        raise InfeasibleError(t"No weights that {self.data.divergence_name} allows meet {names}.")


def _check_row_bounds(data: ProblemData) -> None:
    """Raise InfeasibleError if the bounds of some source's rows exclude a mean ratio of 1."""
    if data.divergence.row_count is None:
        return
    for index, (_, p, divergence) in enumerate(data.iterate_sources(data.divergence)):
        lower, upper = (float(np.sum(p * bound)) for bound in divergence.domain)
        if not lower - 1e-13 <= 1 <= upper + 1e-13:
            argument, mean = (Argument("lower"), lower) if lower > 1 else (Argument("upper"), upper)
            raise InfeasibleError(
                t"The ratio must average 1{f' in source {index}' if data.is_joint else ''}, but "
                t"its bound {argument} averages {mean:.9g} in {data.divergence_name}."
            )


def _find_unconstrained_ratio(data: ProblemData) -> Vector | None:
    """Return the ratio of minimum dispersion, φ*′(−λ), unless that takes a solver."""
    p, divergence = data.samples.p, data.divergence
    if divergence.row_count is None or data.fixed_ratio is not None:
        return make_ones(p) if data.fixed_ratio is None else data.fixed_ratio
    row = RowParameters.from_divergence(divergence)
    is_uniform_optimal = all(
        np.ptp(np.broadcast_to(values, len(p))[rows]) == 0
        for values in (row.variances, row.costs)
        for rows in data.samples.source_slices
    )
    if (
        is_uniform_optimal
        and row.base.row_count is None
        and not data.compute_domain_violation(make_ones(p))
    ):
        return make_ones(p)
    if not divergence.has_derivatives:
        return None
    zeros = np.zeros(len(p))
    return data.project_ratio(divergence.ratio(zeros - data.find_offsets(zeros)))


def _find_min_ipm(solver: Solver) -> Certificate:
    """Increase μ by continuation, until the dual's lower bound on δ_min meets the IPM.

    The result is the first point of minimum IPM, with the lower bound of the last. If a certificate
    fails first, the two must be within the default tolerance. Otherwise that raises
    ConvergenceError, unless the class is rounding-limited and μ exceeds `ROUNDING_LIMITED_MU`.
    """
    empirical_class, scale = solver.data.empirical_class, solver.data.empirical_class.resolution

    def certify_mu(relative_mu: float) -> Certificate:
        return solver.certify_iterate(solver.solve_relative_mu(relative_mu))

    def update_best(current: Certificate) -> Certificate:
        has_decreased = current.delta < best.delta * (1 - 1e-11)
        return current if has_decreased else replace(best, min_ipm_bound=current.min_ipm_bound)

    def is_within_tolerance() -> bool:
        return best.delta - best.min_ipm_bound <= DEFAULT_TOLERANCE * scale

    schedule = _MU_SCHEDULE[solver.initial_mu <= _MU_SCHEDULE]
    best = certify_mu(schedule[0])
    best.check_tolerance(DEFAULT_TOLERANCE, solver.name)
    for certified_mu, mu in itertools.pairwise(schedule):
        precision = MIN_IPM_PRECISION * best.delta + 2 * IPM_ROUNDING_ERROR * scale
        if best.delta - best.min_ipm_bound <= precision:
            break
        if (current := certify_mu(mu)).error <= DEFAULT_TOLERANCE:
            best = update_best(current)
            continue
        failed_mu = mu
        for _ in range(0 if is_within_tolerance() else _BISECTION_COUNT):
            middle_mu = math.sqrt(certified_mu * failed_mu)
            if (middle := certify_mu(middle_mu)).error <= DEFAULT_TOLERANCE:
                best, certified_mu = update_best(middle), middle_mu
            else:
                failed_mu = middle_mu
        is_rounding_limited = empirical_class.is_rounding_limited and mu > ROUNDING_LIMITED_MU
        if not (is_within_tolerance() or is_rounding_limited):
            # A point that fails only by its IPM's rounding error still has a valid dual bound.
            later = map(certify_mu, _MU_SCHEDULE[mu < _MU_SCHEDULE])
            for bounding in itertools.takewhile(lambda x: abs(x.gap) <= DEFAULT_TOLERANCE, later):
                best = replace(best, min_ipm_bound=bounding.min_ipm_bound)
                if is_within_tolerance():
                    break
            else:
                current.check_tolerance(DEFAULT_TOLERANCE, solver.name)
        break
    else:
        if not (is_within_tolerance() or empirical_class.is_rounding_limited):
            raise ConvergenceError(
                f"{solver.name} could not bound delta_min at any mu. Rescale the columns, or "
                "remove rows that are many orders of magnitude from the others."
            )
    # If a finite μ attains δ_min, this certifies the dispersion as well as the IPM.
    constrained = compute_certificate(solver.data, IPMConstraint(best.delta), best.pair)
    constrained = replace(constrained, min_ipm_bound=best.min_ipm_bound)
    return constrained if constrained.error <= 1e-9 else best
