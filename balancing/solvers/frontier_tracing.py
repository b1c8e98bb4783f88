"""Evenly spaced points of the frontier, and the minimum μ that attains δ_min.

Throughout, `log_mu` is the logarithm of the unitless relative μ.
"""

import math
from collections.abc import Iterator

import numpy as np

from balancing.formulations import Formulation, IPMPenalty
from balancing.solvers.base import Solver, SolverIterate
from balancing.solvers.certificate import Certificate
from balancing.solvers.driver import MIN_DISPERSION, MIN_IPM, find_point
from balancing.solvers.endpoints import ROUNDING_LIMITED_MU, CertifiedPoint, FrontierEndpoints
from balancing.utils.root_finding import find_root

_LOG_MU_RANGE = (-25.0, 25.0)


def trace_frontier(
    endpoints: FrontierEndpoints, solver: Solver, point_count: int, tol: float
) -> Iterator[CertifiedPoint]:
    """Yield points from δ_max to δ_min, about evenly spaced in IPM and log(1 + dispersion)."""
    endpoints.data.empirical_class.check_certifiable("frontier")
    first = CertifiedPoint.from_max_ipm(solver) or find_point(
        endpoints, solver, MIN_DISPERSION, tol
    )
    yield first
    last = find_point(endpoints, solver, MIN_IPM, tol)
    start, end = first.certificate, last.certificate
    if start.delta - end.delta <= 1e-9 * endpoints.data.empirical_class.scale:
        yield from [first] * (point_count - 2)
    else:
        tracer = _FrontierTracer(solver, start, end, 1 / (point_count - 1))
        for index in range(1, point_count - 1):
            yield tracer.find_point(index / (point_count - 1), tol) or last
    yield last


class _FrontierTracer:
    """Predictor-corrector continuation in the frontier's arc length.

    The IPM and log(1 + dispersion) are each normalized to run from 0 to 1 between the endpoints.
    Both are monotone, so their mean is the normalized arc length in the 1-norm. The predictor
    extrapolates its logit linearly in log_mu, and the corrector is a root search.

    References:
        Allgower and Georg (2003), Introduction to Numerical Continuation Methods.
    """

    def __init__(self, solver: Solver, start: Certificate, end: Certificate, spacing: float):
        self._solver, self._start, self._end, self._spacing = solver, start, end, spacing
        self._history: list[tuple[float, float]] = []  # (log_mu, logit of the arc length)

    def find_point(self, arc_length: float, tol: float) -> CertifiedPoint | None:
        """Find a point near `arc_length`, or return None if that is the endpoint δ_min."""
        solver, target_logit = self._solver, _compute_logit(arc_length)

        def compute_residual(log_mu: float) -> tuple[float, SolverIterate]:
            iterate = _solve_log_mu(solver, log_mu)
            length = self._compute_arc_length(iterate.delta, solver.compute_dispersion(iterate))
            self._history.append((log_mu, _compute_logit(length)))
            is_near = abs(length - arc_length) <= 0.45 * self._spacing
            return (0.0 if is_near else _compute_logit(length) - target_logit), iterate

        prediction, step = self._predict_log_mu(arc_length)
        solver.use_loose_tolerance = True
        root = find_root(compute_residual, prediction, step, _LOG_MU_RANGE, 1e-9, 3.0).nearest
        solver.use_loose_tolerance = False
        certificate = solver.certify_iterate(root.result)
        if certificate.error > tol:
            certificate = solver.certify_iterate(_solve_log_mu(solver, root.x))
        if certificate.error > tol and root.x > math.log(ROUNDING_LIMITED_MU):
            return None
        certificate.check_tolerance(tol, solver.name)
        is_interior = certificate.delta > self._end.delta
        return CertifiedPoint.from_certificate(certificate, solver.name) if is_interior else None

    def _compute_arc_length(self, delta: float, dispersion: float) -> float:
        start, end = self._start, self._end
        unit = 1 + max(start.dispersion, 0.0)
        increase = math.log1p(max(dispersion - start.dispersion, 0.0) / unit)
        max_increase = max(math.log1p(max(end.dispersion - start.dispersion, 0.0) / unit), 1e-300)
        return ((start.delta - delta) / (start.delta - end.delta) + increase / max_increase) / 2

    def _predict_log_mu(self, arc_length: float) -> tuple[float, float]:
        """Return the secant prediction of log_mu, and the corrector's initial step."""
        if not self._history:
            return math.log(arc_length), 1.0
        log_mu, logit = self._history[-1]
        slope = 1.0
        if len(self._history) > 1 and log_mu != self._history[-2][0]:
            slope = (logit - self._history[-2][1]) / (log_mu - self._history[-2][0])
        step = float(np.clip((_compute_logit(arc_length) - logit) / max(slope, 1e-3), -2.0, 2.0))
        return log_mu + step, max(abs(step) / 2, 1e-3)


def find_mu_max(endpoints: FrontierEndpoints, solver: Solver) -> float:
    """Find the minimum μ that attains δ_min, or infinity if δ_min is only a limit.

    The search bisects on whether the dispersion equals the endpoint's. That also holds, to
    rounding error, for a large μ when the convergence is asymptotic. The root is therefore accepted
    only if the dispersion still changes just below it and is constant above it.
    """
    start, end = endpoints.min_dispersion_point.certificate, endpoints.min_ipm_point.certificate
    if start.delta - end.delta <= 1e-9 * endpoints.data.empirical_class.scale:
        return 0.0
    if IPMPenalty not in solver.formulations and endpoints.min_ipm_point.mu < math.inf:
        return endpoints.min_ipm_point.mu
    tolerance = 10 * solver.precision

    def compute_distance(log_mu: float) -> float:
        dispersion = solver.compute_dispersion(_solve_log_mu(solver, log_mu))
        return (end.dispersion - dispersion) / (end.dispersion - start.dispersion)

    def compute_sign(log_mu: float) -> tuple[float, None]:
        return (1.0 if compute_distance(log_mu) <= tolerance else -1.0), None

    bracket = find_root(compute_sign, 2.0, 1.0, _LOG_MU_RANGE, 1e-2, 3.0)
    low, high = bracket.below.x, bracket.above.x
    is_constant_below = compute_distance(low - 0.1) < 100 * tolerance
    if is_constant_below or abs(compute_distance(high + 2)) > 2 * tolerance:
        return math.inf
    log_mu = find_root(compute_sign, low, 1e-2, _LOG_MU_RANGE, tolerance).above.x
    return _make_formulation(solver, log_mu).resolve_mu(_solve_log_mu(solver, log_mu).mu)


def _make_formulation(solver: Solver, log_mu: float) -> Formulation:
    """Return problem (9) if `solver` supports it, and otherwise the solver's first formulation."""
    if IPMPenalty in solver.formulations:
        return IPMPenalty.from_relative_mu(math.exp(log_mu), solver.data.empirical_class.scale)
    return solver.make_formulation(math.exp(log_mu))


def _solve_log_mu(solver: Solver, log_mu: float) -> SolverIterate:
    return solver.solve_formulation(_make_formulation(solver, log_mu))


def _compute_logit(fraction: float) -> float:
    fraction = min(max(fraction, 1e-12), 1 - 1e-12)
    return math.log(fraction / (1 - fraction))
