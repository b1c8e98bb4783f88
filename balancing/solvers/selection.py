"""Selection of the structured solver for a problem."""

from balancing.solvers.clipped_ratio.solver import ClippedRatioSolver
from balancing.solvers.feature_newton.solver import FeatureNewtonSolver
from balancing.solvers.kernel_newton.solver import KernelNewtonSolver
from balancing.solvers.mixture.solver import MixtureSolver
from balancing.solvers.multiplier_newton.solver import MultiplierNewtonSolver
from balancing.solvers.neural.solver import NeuralSolver
from balancing.solvers.problem_data import ProblemData
from balancing.solvers.row_space.solver import RowSpaceSolver
from balancing.solvers.structured import StructuredSolver
from balancing.solvers.transport_forest.solver import TransportSolver
from balancing.solvers.uniform.solver import UniformSolver

_SOLVERS: tuple[type[StructuredSolver], ...] = (
    NeuralSolver,
    UniformSolver,
    ClippedRatioSolver,
    TransportSolver,
    RowSpaceSolver,
    MultiplierNewtonSolver,
    FeatureNewtonSolver,
    KernelNewtonSolver,
    MixtureSolver,
)


def select_structured_solver(data: ProblemData) -> type[StructuredSolver] | None:
    """Return the first solver that supports `data`, or None if the problem needs cvxpy."""
    for solver in _SOLVERS:
        if solver.supports_problem(data) and (
            solver.accepts_mixed_groups or data.has_uniform_groups
        ):
            return solver
    return None
