"""The interface of the solvers whose problem stays solvable with a linear cost on each row."""

from abc import abstractmethod
from dataclasses import dataclass

from balancing.classes.empirical import EmpiricalClass
from balancing.data.support import RowGroups
from balancing.divergences import Divergence
from balancing.formulations import Formulation, IPMPenalty
from balancing.solvers.base import SolverIterate
from balancing.solvers.problem_data import ProblemData
from balancing.solvers.structured import StructuredSolver
from balancing.utils.arrays import Array, Index


@dataclass(frozen=True, eq=False)
class BlockIterate(SolverIterate):
    """An iterate with the structure that determines its derivative in the rows' costs.

    Attributes:
        blocks: A label for each entry of `ratio`. Under small changes of the costs, a block's mass
            is constant, and its values of g change by a common shift.
    """

    ratio: Array
    blocks: Index


class RowCostSolver(StructuredSolver):
    """Minimizes μ·IPM + D + Σ r·row_costs, and ignores the linear constraints of its problem."""

    formulations = (IPMPenalty,)
    accepts_mixed_groups = True

    @classmethod
    def supports_problem(cls, data: ProblemData) -> bool:
        return not data.constraints and cls.supports_class(data.empirical_class, data.divergence)

    @staticmethod
    @abstractmethod
    def supports_class(empirical_class: EmpiricalClass, divergence: Divergence) -> bool:
        """Return whether this solver supports the class under `divergence` with any row costs."""

    @property
    def groups(self) -> RowGroups:
        return self._groups

    @abstractmethod
    def solve_with_costs(self, mu: float, row_costs: Array | None) -> BlockIterate:
        """Solve over the current working set, with `row_costs` of the same shape as `p`."""

    def extend_working_set(self, is_exhaustive: bool) -> bool:
        """Add variables that would improve the last solution, and return whether there are any.

        Unless `is_exhaustive`, the search is cheap and can miss some.
        """
        return False

    def solve_formulation(self, formulation: Formulation) -> SolverIterate:
        while True:
            iterate = self.solve_with_costs(formulation.value, None)
            if not self.extend_working_set(is_exhaustive=True):
                return iterate
