"""Computation of a certified frontier point from a formulation, an ESS or a dispersion.

Near an endpoint of the frontier a solver cannot always be certified in float64. The functions here
decide whether such a request is solved by the endpoint, is infeasible, or has not converged.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from balancing.errors import Argument, ConvergenceError, InfeasibleError, InputError
from balancing.formulations import Formulation, IPMConstraint, IPMPenalty
from balancing.solvers import search
from balancing.solvers.base import Solver, SolverIterate, retry_with_fallback
from balancing.solvers.certificate import Certificate, compute_certificate
from balancing.solvers.dual_ray import check_dual_ray
from balancing.solvers.endpoints import CertifiedPoint, FrontierEndpoints
from balancing.solvers.problem_data import ProblemData

MIN_DISPERSION, MIN_IPM = IPMPenalty(0.0), IPMPenalty(math.inf)
# A smaller penalty on an IPM of the class's scale changes the weights by about as little, which
# float64 cannot resolve in the dual values.
_NEGLIGIBLE_PENALTY = 1e-8


@retry_with_fallback
def find_point(
    endpoints: FrontierEndpoints, solver: Solver, formulation: Formulation, tol: float
) -> CertifiedPoint:
    """Solve `formulation`, and certify the result to `tol` if the class is certifiable.

    Raises:
        InfeasibleError: No weights satisfy the linear constraints or the bound on the IPM.
        ConvergenceError: The duality gap or the violation exceeds `tol`.
    """
    endpoints.check_feasibility()
    empirical_class = endpoints.data.empirical_class
    if formulation.is_min_dispersion:
        point = endpoints.min_dispersion_point
    elif formulation.is_min_ipm:
        point = _find_min_ipm_point(endpoints, solver, tol)
    elif (endpoint := _extend_min_dispersion_point(endpoints, formulation, tol)) is not None:
        point = endpoint
    elif not empirical_class.is_certifiable:
        # Without a duality gap, nothing can refine the solver's result.
        certificate = solver.certify_formulation(formulation)
        point = CertifiedPoint.from_certificate(certificate, solver.name)
        if not certificate.pair.function.norm > 0:  # g = 0 does not determine f.
            point = replace(point, f=endpoints.min_dispersion_point.f)
    elif formulation.constrains_ipm:
        point = _solve_constrained(endpoints, solver, formulation, tol)
    else:
        point = _solve_penalized(endpoints, solver, formulation, tol)
    if empirical_class.is_certifiable:
        point.certificate.check_tolerance(tol, point.solver)
    return replace(point, requested_formulation=formulation)


@retry_with_fallback
def find_point_at_ess(
    endpoints: FrontierEndpoints, solver: Solver, ess: float, tol: float
) -> CertifiedPoint:
    """Find the point of minimum IPM whose effective sample size is at least `ess`.

    Raises:
        InputError: `ess` is infinite or exceeds that of every point of the frontier.
    """
    endpoints.check_feasibility()
    operation = t"{Argument('ess', ...)}, which needs a search along the frontier"
    endpoints.data.empirical_class.check_certifiable(operation)
    if endpoints.data.samples.source_count > 1:
        raise InputError(
            t"{Argument('ess', ...)} is not defined for several sources, each of which has its own "
            t"effective sample size. Pass {Argument('sigma2', ...)}, {Argument('delta', ...)} or "
            t"{Argument('mu', ...)}."
        )
    if ess == math.inf:
        raise InputError(
            t"{Argument('ess')} must be finite. For minimum dispersion, pass {Argument('mu', 0)}."
        )
    if ess <= 0:
        return find_point(endpoints, solver, MIN_IPM, tol)

    def compute_size(certificate: Certificate) -> float:
        return float(np.min(endpoints.data.compute_ess(certificate.pair.ratio)))

    result = search.search_ess(solver, ess)
    if isinstance(result, SolverIterate):
        return _certify_search(endpoints, solver, result, lambda c: compute_size(c) / ess, tol)
    endpoint_ess = compute_size(endpoints.min_dispersion_point.certificate)
    if ess > endpoint_ess * (1 + 1e-12):
        raise InputError(
            t"{Argument('ess', ess):g} is unattainable: no point of the frontier has an effective "
            t"sample size above {max(result, endpoint_ess):.6g}."
        )
    return find_point(endpoints, solver, MIN_DISPERSION, tol)


@retry_with_fallback
def find_point_at_dispersion(
    endpoints: FrontierEndpoints, solver: Solver, dispersion: float, tol: float
) -> CertifiedPoint:
    """Find the point of minimum IPM with D ≤ `dispersion`, or of minimum D if there is none."""
    if dispersion <= endpoints.min_dispersion + 1e-15:
        return find_point(endpoints, solver, MIN_DISPERSION, tol)
    if dispersion == math.inf:
        return find_point(endpoints, solver, MIN_IPM, tol)

    baseline = min(endpoints.min_dispersion, 0.0)  # Unequal variances can make D negative.

    def compute_slack(certificate: Certificate) -> float:
        return (dispersion - baseline) / max(certificate.dispersion - baseline, 1e-300)

    iterate = search.search_dispersion(solver, dispersion, baseline)
    return _certify_search(endpoints, solver, iterate, compute_slack, tol)


def _certify_search(
    endpoints: FrontierEndpoints,
    solver: Solver,
    iterate: SolverIterate,
    compute_slack: Callable[[Certificate], float],
    tol: float,
) -> CertifiedPoint:
    """Certify `iterate`, or return the endpoint δ_min if the search's bound is inactive there.

    `compute_slack` returns a factor that is 1 where the bound on the ESS or the dispersion is
    tight, and above 1 where it holds strictly.
    """
    certificate = solver.certify_iterate(iterate)
    if certificate.error > tol or compute_slack(certificate) > 1 + 1e-4:
        endpoint = find_point(endpoints, solver, MIN_IPM, tol)
        if compute_slack(endpoint.certificate) >= 1:
            return endpoint
    certificate.check_tolerance(tol, solver.name)
    return CertifiedPoint.from_certificate(certificate, solver.name)


def _extend_min_dispersion_point(
    endpoints: FrontierEndpoints, formulation: Formulation, tol: float
) -> CertifiedPoint | None:
    """Return the endpoint δ_max with g = μ·f_max, if the penalty on the IPM is negligible."""
    data = endpoints.data
    penalty = formulation.compute_penalty(data.empirical_class.scale)
    if formulation.constrains_ipm or penalty >= _NEGLIGIBLE_PENALTY:
        return None
    point = endpoints.min_dispersion_point
    mu = formulation.compute_penalty_slope(point.certificate.delta)
    pair = replace(point.certificate.pair, function=point.f.rescale(mu))
    certificate = compute_certificate(data, formulation, pair)
    is_accepted = certificate.error <= tol or not data.empirical_class.is_certifiable
    return replace(point, certificate=certificate, mu=mu) if is_accepted else None


def _extend_min_ipm_point(
    data: ProblemData, formulation: Formulation, point: CertifiedPoint, tol: float
) -> CertifiedPoint | None:
    """Return the endpoint δ_min as the solution of a penalized `formulation`, if it is one.

    Once the IPM is 0, a larger penalty only amplifies its rounding error, unless that error can
    hide a real imbalance. Otherwise the endpoint's dual solution is rescaled to the formulation's
    μ, and certified there.
    """
    if formulation.reaches_zero_ipm(point.mu, tol) and not data.empirical_class.is_rounding_limited:
        return point
    pair = point.certificate.pair
    factor = formulation.compute_penalty_slope(point.certificate.delta) / (pair.function.norm or 1)
    certificate = compute_certificate(data, formulation, pair.rescale_dual(factor))
    is_certified = certificate.error <= tol
    return CertifiedPoint.from_certificate(certificate, point.solver) if is_certified else None


def _solve_penalized(
    endpoints: FrontierEndpoints, solver: Solver, formulation: Formulation, tol: float
) -> CertifiedPoint:
    """Solve problem (7) or (9). If that fails, the endpoint δ_min may be the solution."""
    certificate, data = search.search_certificate(solver, formulation), endpoints.data
    if certificate.error > tol:
        with contextlib.suppress(ConvergenceError):
            if _extend_min_ipm_point(data, formulation, endpoints.min_ipm_point, tol):
                endpoint = _find_min_ipm_point(endpoints, solver, tol)
                if point := _extend_min_ipm_point(data, formulation, endpoint, tol):
                    return point
    return CertifiedPoint.from_certificate(certificate, solver.name)


def _solve_constrained(
    endpoints: FrontierEndpoints, solver: Solver, formulation: Formulation, tol: float
) -> CertifiedPoint:
    """Solve problem (8), with the constraint IPM ≤ δ.

    The endpoints can cost more than the solution, so they are computed only if a first search of
    the frontier's interior fails.
    """
    delta, scale = formulation.value, endpoints.data.empirical_class.scale
    is_native = IPMConstraint in solver.formulations
    certificate = search.search_certificate(solver, formulation, search.INTERIOR_RANGE)
    is_accurate = certificate.error <= min(tol, 10 * solver.precision)
    # A dual value above the minimum dispersion proves that δ < δ_max.
    if is_accurate and certificate.dual > endpoints.min_dispersion + 1e-12:
        return CertifiedPoint.from_certificate(certificate, solver.name)
    if delta >= endpoints.min_dispersion_point.certificate.delta - 1e-15 * scale:
        return endpoints.min_dispersion_point
    if certificate.error <= tol and is_native:
        return CertifiedPoint.from_certificate(certificate, solver.name)
    if not certificate.delta < delta:
        if not endpoints.reports_min_ipm:
            check_dual_ray(endpoints.data, certificate)
        endpoint = endpoints.min_ipm_point.certificate
        if delta <= endpoint.delta * (1 + 1e-12):
            _check_ipm_bound(endpoints.data, formulation, endpoint, tol)
            return _find_min_ipm_point(endpoints, solver, tol)
    if not is_native:
        certificate = search.search_certificate(solver, formulation)
    if certificate.error > tol:
        # Within tol of δ_min the multiplier is too large for float64, and the endpoint suffices.
        slack = delta - endpoints.min_ipm_point.certificate.delta
        if slack <= tol * min(delta, scale):
            return _find_min_ipm_point(endpoints, solver, tol)
    return CertifiedPoint.from_certificate(certificate, solver.name)


def _check_ipm_bound(
    data: ProblemData, formulation: Formulation, endpoint: Certificate, tol: float
) -> None:
    """Raise InfeasibleError if the dual bound excludes δ, or the endpoint δ_min violates it."""
    violation = compute_certificate(data, formulation, endpoint.pair).violation
    if formulation.value < endpoint.min_ipm_bound or violation > max(endpoint.violation, tol):
        cause = data.empirical_class.describe_infeasibility(data.samples.p * endpoint.pair.ratio)
        delta_min = data.units.restore_ipm(endpoint.delta)
        raise InfeasibleError(
            t"{data.units.describe_formulation(formulation)} is under delta_min={delta_min:.9g}, "
            t"the minimum worst-case bias of any weights that {data.divergence_name} allows: "
            t"{cause}.",
            delta_min,
        )


def _find_min_ipm_point(endpoints: FrontierEndpoints, solver: Solver, tol: float) -> CertifiedPoint:
    """Compute the endpoint δ_min with `solver`, and check it against the default solver's."""
    reference = endpoints.min_ipm_point
    if solver.name == reference.solver:
        return reference
    point = endpoints.find_min_ipm_point(solver)
    delta, delta_min = point.certificate.delta, reference.certificate.delta
    excess = (delta - delta_min) / endpoints.data.empirical_class.scale
    if excess > tol:
        restore_ipm = endpoints.data.units.restore_ipm
        raise ConvergenceError(
            t"{solver.name} stopped at a worst-case bias of {restore_ipm(delta):.9g}, above "
            t"delta_min={restore_ipm(delta_min):.9g}. Try {Argument('solver', 'auto')}.",
            point.certificate.gap,
            excess,
        )
    return point
