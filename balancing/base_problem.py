"""The operations that `Problem` and `JointProblem` share."""

from __future__ import annotations

import copy
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self, cast

from numpy.typing import ArrayLike

from balancing.assembly import ProblemInputs
from balancing.audit import Audit, WeightCertificate
from balancing.data.matrix import Vector
from balancing.errors import Argument, InputError, Message
from balancing.formulations import Formulation, select_formulation, select_parameter
from balancing.frontier import Frontier
from balancing.solution import Solution
from balancing.solvers.base import Solver, retry_with_fallback
from balancing.solvers.certificate import DEFAULT_TOLERANCE, certify_full_class
from balancing.solvers.driver import find_point, find_point_at_ess
from balancing.solvers.endpoints import CertifiedPoint, FrontierEndpoints
from balancing.solvers.frontier_tracing import find_mu_max, trace_frontier
from balancing.solvers.selection import select_structured_solver
from balancing.utils.progress import report_progress, track_stage
from balancing.utils.threads import limit_blas_threads
from balancing.utils.validation import validate_count, validate_positive

if TYPE_CHECKING:
    from balancing.programs import Dual, Primal, ProgramCache
    from balancing.utils.cvxpy_backend import SolverInterface


class BaseProblem[S: Solution[Any, Any, Any]]:
    """A problem whose solutions have the type `S`."""

    @limit_blas_threads()
    def _bind_inputs(self, inputs: ProblemInputs) -> None:
        self._inputs, self._data = inputs, inputs.bind_classes()
        self._endpoints = FrontierEndpoints(self._data, _make_default_solver)
        self._program_cache: ProgramCache = {}

    def _copy_without_caches(self) -> Self:
        """Return the same problem, with no kernel matrix, endpoint or program to reuse."""
        problem = copy.copy(self)
        problem._bind_inputs(self._inputs)
        return problem

    def _skip_min_ipm(self, is_skipped: bool = True) -> Self:
        """Let an infeasible `delta` raise `DualRayError`, without computing `delta_min`."""
        self._endpoints.reports_min_ipm = not is_skipped
        return self

    def _select_formulation(self, **candidates: float | None) -> Formulation:
        """Return the formulation of the only argument that is not None, in the solvers' units."""
        return self._data.units.normalize_formulation(select_formulation(**candidates))

    def _restore_ipm(self, point: CertifiedPoint) -> float:
        certificate = certify_full_class(self._data, point.certificate)[0]
        return self._data.units.restore_ipm(certificate.delta)

    @property
    @limit_blas_threads()
    @track_stage("Finding delta_max")
    def delta_max(self) -> float:
        """The worst-case bias of the least dispersed feasible weights.

        Raises:
            InfeasibleError: If no weights satisfy `exact` and `constraints`.
        """
        return self._restore_ipm(self._endpoints.min_dispersion_point)

    @property
    @limit_blas_threads()
    @track_stage("Finding delta_min")
    def delta_min(self) -> float:
        """The minimum worst-case bias of any feasible weights.

        Raises:
            InputError: Under `Neural`.
            InfeasibleError: If no weights satisfy `exact` and `constraints`.
            ConvergenceError: If the minimum cannot be certified.
        """
        return self._restore_ipm(self._endpoints.min_ipm_point)

    @limit_blas_threads()
    @track_stage("Measuring the bias")
    def ipm(self, weights: ArrayLike) -> float:
        """Compute the worst-case bias of any weights.

        Args:
            weights: Shape (n,), including the sampling weights. They may be negative, and are
                rescaled to average the target's mass. If that is 0, they must have the scale of
                `Solution.weights`. A `JointProblem` takes a list with a vector for each source.

        Returns:
            The IPM. It is an upper bound under `RKHS(rank=...)`, and a lower bound under `Neural`.

        Raises:
            InputError: If `weights` is not finite, has the wrong shape, has a sum that cannot be
                rescaled to the target's mass, or is nonzero where `source_weights` is zero.
        """
        r = self._data.samples.p * self._read_balanced_ratio(weights)
        return self._data.units.restore_ipm(self._data.empirical_class.compute_ipm_upper_bound(r))

    def _read_balanced_ratio(self, weights: ArrayLike) -> Vector:
        """Convert weights to a ratio, which for a target of mass 0 needs a check of their sum."""
        ratio, p = self._data.read_ratio(weights), self._data.samples.p
        if self._data.units.mass:
            return ratio
        if abs(excess := float(p @ (ratio - 1))) > DEFAULT_TOLERANCE * (p @ abs(ratio)):
            mean = self._data.units.ratio_scale * excess
            raise InputError(
                t"{Argument('weights')} must average the target's mass 0, not {mean:g}."
            )
        return ratio - excess

    @limit_blas_threads()
    @track_stage("Auditing")
    def audit(self, weights: ArrayLike) -> Audit:
        """Compare any weights with the point of the frontier that has the same dispersion.

        Args:
            weights: As in `ipm`.

        Returns:
            Their bias, dispersion and constraint violation, and the frontier's bias.

        Raises:
            InputError: If `weights` is invalid, as in `ipm`, or under `Neural`.
            InfeasibleError: If no weights satisfy `exact` and `constraints`.
            ConvergenceError: If the point of the frontier cannot be certified.
        """
        ratio = self._read_balanced_ratio(weights)
        return Audit.from_ratio(self._endpoints, _make_default_solver(self._endpoints), ratio)

    @limit_blas_threads()
    @track_stage("Certifying")
    def certify_weights(
        self,
        weights: ArrayLike,
        *,
        sigma2: float | None = None,
        delta: float | None = None,
        mu: float | None = None,
        tol: float = DEFAULT_TOLERANCE,
    ) -> WeightCertificate:
        """Check whether anyone's weights solve a formulation, against our own dual solution.

        Args:
            weights: As in `ipm`.
            sigma2: As in `solve`. Pass exactly one of `sigma2`, `delta` and `mu`.
            delta: As in `solve`.
            mu: As in `solve`.
            tol: The largest duality gap and violation that count as certified.

        Returns:
            The duality gap and the violation of the weights, and whether they are within `tol`.

        Raises:
            InputError: If `weights` or the tuning parameter is invalid, or under `Neural`.
            InfeasibleError: If the formulation has no feasible weights.
            ConvergenceError: If this package's own solution cannot be certified.
        """
        formulation = self._select_formulation(sigma2=sigma2, delta=delta, mu=mu)
        self._data.empirical_class.check_certifiable("certify_weights")
        tol, ratio = validate_positive(tol, "tol"), self._data.read_ratio(weights)
        solver = self._make_solver("auto", None, DEFAULT_TOLERANCE / 100)
        optimum = find_point(self._endpoints, solver, formulation, DEFAULT_TOLERANCE)
        return WeightCertificate.from_ratio(self._data, optimum, ratio, tol)

    @limit_blas_threads()
    @track_stage("Solving")
    def solve(
        self,
        *,
        sigma2: float | None = None,
        delta: float | None = None,
        mu: float | None = None,
        ess: float | None = None,
        solver: str | SolverInterface = "auto",
        solver_options: Mapping[str, object] | None = None,
        tol: float = DEFAULT_TOLERANCE,
    ) -> S:
        """Compute the weights at one point of the frontier.

        Pass exactly one of the tuning parameters `sigma2`, `delta`, `mu` and `ess`.

        Args:
            sigma2: Minimize IPM² + sigma2·D. Under `ChiSquared`, with n equally weighted rows and
                noise variance s², sigma2 = s²/n minimizes the worst-case mean squared error.
            delta: Minimize D subject to IPM ≤ delta.
            mu: Minimize IPM + D / mu.
            ess: Select the least biased point with at least this effective sample size.
            solver: "auto" for a structured solver where there is one, a cvxpy solver's name, or a
                cvxpy solver object.
            solver_options: Options for the named cvxpy solver.
            tol: The largest duality gap and violation to accept. `Neural` ignores it.

        Returns:
            A certified solution. It has `certified=False` only under `Neural`, or under an
                `RKHS(rank=...)` whose rank is too low to close the gap.

        Raises:
            InputError: If the tuning parameter is missing, repeated or out of range, or if the
                solver is not installed, does not support the problem or rejects `solver_options`.
            InfeasibleError: If `delta` is below `delta_min`, or no weights satisfy `exact` and
                `constraints`.
            ConvergenceError: If the gap or the violation exceeds `tol`.
        """
        start_time = time.perf_counter()
        name, value = select_parameter(sigma2=sigma2, delta=delta, mu=mu, ess=ess)
        tol = validate_positive(tol, "tol")
        bound_solver = self._make_solver(solver, solver_options, tol)
        if name == "ess":
            point = find_point_at_ess(self._endpoints, bound_solver, value, tol)
        else:
            formulation = self._select_formulation(**{name: value})
            point = find_point(self._endpoints, bound_solver, formulation, tol)
        return cast(
            S, Solution.from_point(self._data, point, time.perf_counter() - start_time, tol)
        )

    @limit_blas_threads()
    @track_stage("Tracing the frontier")
    def frontier(self, points: int = 50, tol: float = DEFAULT_TOLERANCE) -> Frontier[S]:
        """Trace the trade-off between worst-case bias and dispersion.

        Args:
            points: The number of solutions, at least 2.
            tol: The largest duality gap and violation to accept.

        Returns:
            Certified solutions from `delta_max` to `delta_min`, about evenly spaced on the curve.

        Raises:
            InputError: If `points` or `tol` is out of range, or under `Neural`.
            InfeasibleError: If no weights satisfy `exact` and `constraints`.
            ConvergenceError: If a point cannot be certified.
        """
        if validate_count(points, "points") < 2:
            raise InputError(t"{Argument('points')} must be at least 2, for the two endpoints.")
        tol = validate_positive(tol, "tol")
        return self._trace_frontier(self._make_solver("auto", None, tol), points, tol)

    @retry_with_fallback
    def _trace_frontier(self, solver: Solver, points: int, tol: float) -> Frontier[S]:
        solutions, start_time = [], time.perf_counter()
        for point in trace_frontier(self._endpoints, solver, points, tol):
            seconds = time.perf_counter() - start_time
            solutions.append(cast(S, Solution.from_point(self._data, point, seconds, tol)))
            report_progress(f"{len(solutions)} of {points} points")
            start_time = time.perf_counter()
        return Frontier(solutions, self._data.samples.input_source, self._find_mu_max)

    @limit_blas_threads()
    def _find_mu_max(self) -> float:
        mu_max = find_mu_max(self._endpoints, _make_default_solver(self._endpoints))
        return self._data.units.norm_scale * mu_max

    def primal(
        self, *, sigma2: float | None = None, delta: float | None = None, mu: float | None = None
    ) -> Primal:
        """Build the cvxpy program over weights, for exactly one tuning parameter.

        Args:
            sigma2: Minimize IPM² + sigma2·D.
            delta: Minimize D subject to IPM ≤ delta.
            mu: Minimize IPM + D / mu.

        Returns:
            The unsolved program. At an endpoint of the frontier it has the `delta` formulation.

        Raises:
            InputError: If the tuning parameter is missing, repeated or negative, if the program
                does not fit in memory, under `Neural`, or with a Dask source.
        """
        self._check_cvxpy_support("the cvxpy builders")
        from balancing.programs import Primal

        return Primal(self._endpoints, self._select_formulation(sigma2=sigma2, delta=delta, mu=mu))

    def dual(
        self, *, sigma2: float | None = None, delta: float | None = None, mu: float | None = None
    ) -> Dual:
        """Build the cvxpy program over functions, for exactly one tuning parameter.

        Args:
            sigma2: Maximize sigma2·H(g) − sigma2²·‖g‖²/4. `Dual` defines H(g) and ‖g‖.
            delta: Maximize H(g) − delta·‖g‖.
            mu: Maximize H(g) / mu subject to ‖g‖ ≤ mu.

        Returns:
            The unsolved program. At an endpoint of the frontier it has the `delta` formulation.

        Raises:
            InputError: In the same cases as `primal`.
        """
        self._check_cvxpy_support("the cvxpy builders")
        from balancing.programs import Dual

        return Dual(self._endpoints, self._select_formulation(sigma2=sigma2, delta=delta, mu=mu))

    def _check_cvxpy_support(self, operation: str) -> None:
        self._data.empirical_class.check_certifiable(operation)
        if self._data.samples.is_partitioned:
            raise InputError(t"A Dask source does not support {operation}. Call .compute() on it.")

    def _make_solver(
        self, name: str | SolverInterface, options: Mapping[str, object] | None, tol: float
    ) -> Solver:
        if name == "auto" and not options:
            return _make_default_solver(self._endpoints, tol, self._program_cache)
        argument, example = Argument("solver_options"), Argument("solver", "CLARABEL")
        self._check_cvxpy_support(Message(t"a named {Argument('solver')} or {argument}"))
        if name == "auto":
            raise InputError(t"{argument} need a named solver, such as {example}.")
        from balancing.programs import Backend, CvxpySolver

        backend = Backend.from_name(name, options)
        return CvxpySolver(self._endpoints, backend, tol, self._program_cache)

    def __getstate__(self) -> dict[str, object]:
        # Compiled programs hold the solvers' own objects, which cannot be pickled.
        return self.__dict__ | {"_program_cache": {}}


def _make_default_solver(
    endpoints: FrontierEndpoints, tol: float = DEFAULT_TOLERANCE, cache: ProgramCache | None = None
) -> Solver:
    """Return the structured solver that accepts the problem, or else Clarabel through cvxpy."""

    def make_cvxpy_solver() -> Solver:
        from balancing.programs import Backend, CvxpySolver

        return CvxpySolver(
            endpoints, Backend.from_name("auto"), tol, {} if cache is None else cache
        )

    if (solver_type := select_structured_solver(endpoints.data)) is None:
        return make_cvxpy_solver()
    solver = solver_type(endpoints.data)
    if solver.has_cvxpy_fallback:
        solver.make_fallback = make_cvxpy_solver
    return solver
