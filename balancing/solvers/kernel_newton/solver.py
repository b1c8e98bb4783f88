"""The solver for `RKHS`."""

from functools import partial
from typing import cast

import numpy as np

from balancing.classes.kernel_space import EmpiricalRKHS
from balancing.formulations import Formulation, SquaredIPMPenalty
from balancing.kernels.gram import Gram
from balancing.solvers.base import SolverIterate
from balancing.solvers.kernel_newton.method import KernelNewtonMethod
from balancing.solvers.problem_data import PrimalDualPair, ProblemData
from balancing.solvers.structured import StructuredSolver

_MAX_INITIAL_MU = 1e8  # A larger relative μ might not be certified.


class KernelNewtonSolver(StructuredSolver):
    """Solves problem (7) for one RKHS class."""

    name = "kernel Newton"
    formulations = (SquaredIPMPenalty,)

    @staticmethod
    def supports_problem(data: ProblemData) -> bool:
        return isinstance(data.empirical_class, EmpiricalRKHS) and data.divergence.has_derivatives

    def __init__(self, data: ProblemData, use_descent: bool = True) -> None:
        super().__init__(data)
        self._rkhs = cast(EmpiricalRKHS, data.empirical_class)
        self._method = KernelNewtonMethod(self.divergence, data.constraints, use_descent)
        self._method.set_quadratic(self._rkhs, np.zeros(len(data.constraints)))
        if ridge := self._method.max_descent_ridge:
            # Descent needs no warm start. The relative μ is variance / (2·ridge).
            self.initial_mu = min(self._rkhs.variance / (2 * ridge), _MAX_INITIAL_MU)
            # Descent meets the linear constraints less accurately than a Newton step does.
            self.make_fallback = partial(KernelNewtonSolver, data, use_descent=False)

    def solve_formulation(self, formulation: Formulation) -> SolverIterate:
        radius, gram = self._rkhs.radius, cast(Gram, self._method.gram)
        ridge = formulation.value / 2 / radius**2
        state, ratio = self._method.solve_ridge(ridge, self.use_loose_tolerance)
        g = self._rkhs.make_expansion(state.alpha, 1 / state.ridge, gram)

        def build_pair() -> PrimalDualPair:
            return self._make_pair(ratio, g, state.multipliers[1:], gram)

        return SolverIterate(ratio, state.ridge * radius**2 * g.norm, g.norm, build_pair)
