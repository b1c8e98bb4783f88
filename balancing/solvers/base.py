"""The interface that every solver implements."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import ClassVar, Concatenate

from balancing.data.matrix import Vector
from balancing.errors import ConvergenceError, InputError
from balancing.formulations import Formulation, IPMPenalty
from balancing.solvers.certificate import Certificate, compute_certificate
from balancing.solvers.problem_data import PrimalDualPair, ProblemData


@dataclass(frozen=True, eq=False)
class SolverIterate:
    """A solver's uncertified estimate of a point of the frontier.

    Attributes:
        ratio: The ratio w, of the same shape as the solver's `p`.
        delta: The solver's estimate of the IPM.
        mu: The norm of the dual function.
        build_pair: Builds the primal-dual pair. It is deferred since a search discards most
            iterates.
    """

    ratio: Vector
    delta: float
    mu: float
    build_pair: Callable[[], PrimalDualPair]


class Solver(ABC):
    """A solver bound to one problem. Each solve may warm-start from the previous one.

    Attributes:
        name: The value of `Solution.solver`.
        formulations: The types that `solve_formulation` accepts. A search for any other point
            varies the parameter of the first.
        precision: The relative accuracy that a search can expect of the iterates.
        use_loose_tolerance: Whether a duality gap of about 1e-7 suffices for the next solves.
        initial_mu: The least relative μ at which continuation toward δ_min need start.
        p: The source probabilities, one for each entry of an iterate's `ratio`.
        divergence: The divergence of those entries.
        has_cvxpy_fallback: Whether `solver="auto"` should set `make_fallback` to the cvxpy solver.
        make_fallback: Returns the solver to use if this one's result cannot be certified.
    """

    name: str
    formulations: ClassVar[tuple[type[Formulation], ...]]
    precision = 1e-9
    use_loose_tolerance = False
    initial_mu = 0.0
    has_cvxpy_fallback = False
    make_fallback: Callable[[], Solver] | None = None

    def __init__(self, data: ProblemData) -> None:
        self.data = data
        self.p, self.divergence = data.samples.p, data.divergence

    @abstractmethod
    def solve_formulation(self, formulation: Formulation) -> SolverIterate: ...

    def find_min_ipm(self) -> Certificate | None:
        """Solve for the endpoint δ_min directly, or return None to request continuation in μ."""
        return None

    def find_max_ipm(self) -> PrimalDualPair | None:
        """Return the endpoint δ_max with its witness f, if that helps the solves near it."""
        return None

    def make_formulation(self, relative_mu: float) -> Formulation:
        """Convert a unitless parameter, 0 at minimum dispersion, to the first of `formulations`."""
        return self.formulations[0].from_relative_mu(relative_mu, self.data.empirical_class.scale)

    def solve_relative_mu(self, relative_mu: float) -> SolverIterate:
        return self.solve_formulation(self.make_formulation(relative_mu))

    def certify_formulation(self, formulation: Formulation) -> Certificate:
        """Solve `formulation` and compute the certificate of the result."""
        pair = self.solve_formulation(formulation).build_pair()
        return compute_certificate(self.data, formulation, pair)

    def certify_iterate(self, iterate: SolverIterate) -> Certificate:
        """Certify that `iterate` is some point of the frontier, by evaluating it at μ = ‖g‖."""
        pair = iterate.build_pair()
        return compute_certificate(self.data, IPMPenalty(pair.function.norm), pair)

    def compute_ess(self, iterate: SolverIterate) -> float:
        return 1 / float(
            self._squared_probabilities @ self.data.units.restore_ratio(iterate.ratio) ** 2
        )

    def compute_dispersion(self, iterate: SolverIterate) -> float:
        return self.divergence.compute_dispersion(iterate.ratio, self.p)

    @cached_property
    def _squared_probabilities(self) -> Vector:
        return self.data.samples.p**2


def retry_with_fallback[E, **P, R](
    function: Callable[Concatenate[E, Solver, P], R],
) -> Callable[Concatenate[E, Solver, P], R]:
    """Repeat a call that raises ConvergenceError with its solver's fallback, if that has one.

    If the fallback refuses the problem, for example for its size, the first error is raised.
    """

    @wraps(function)
    def call_function(first: E, solver: Solver, /, *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(first, solver, *args, **kwargs)
        except ConvergenceError:
            if solver.make_fallback is None:
                raise
            with contextlib.suppress(InputError):
                return function(first, solver.make_fallback(), *args, **kwargs)
            raise

    return call_function
