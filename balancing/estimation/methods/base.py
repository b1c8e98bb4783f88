"""The interface of a weighting method, and its result."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from balancing.data.matrix import Vector
from balancing.divergences import Divergence
from balancing.estimation.design import AnyTask, WeightingTask
from balancing.estimation.influence import ArrayPair
from balancing.estimation.methods.provenance import ProblemSpec
from balancing.estimation.nuisance.outcome_summary import OutcomeSummary
from balancing.solution import Solution
from balancing.utils.arrays import Array


@dataclass(frozen=True, eq=False)
class LearnedOutcome:
    """The regression behind weights that were learned from an outcome, which its intervals reuse.

    Attributes:
        y: The source's outcomes, of shape (n,).
        summary: The regression, and the bias of these weights.
    """

    y: Array
    summary: OutcomeSummary


@dataclass(frozen=True, eq=False)
class Weighting:
    """The weights for one task, with what inference and reports need to know about them.

    Attributes:
        ratio: The factor on each source row's sampling weight, of shape (n,).
        solution: The solution that gives `ratio`, if there is a single one.
        notes: Approximations and relaxations to report to the user.
        delta_min: A lower bound on the largest standardized mean difference of nonnegative weights.
        influence: Maps the source's outcomes to the influence values of their weighted mean. If it
            is None, they come from a regression on the functions that the weights balance.
        is_linear: Whether the weights balance only the covariates' means.
        propensity: Each target row's probability of belonging to the source, of shape (m,).
        clipped_count: The number of source rows whose propensity score was clipped.
        ratio_function: Maps encoded rows of shape (k, d), in original units, to their ratios. It
            is None if the weights are not a function of the covariates alone.
        outcome: The outcome that the weights were learned from, if any.
        spec: The problem that `solution` solves.
        transform_task: Maps the task to the one that `spec` applies to, if they differ.
    """

    ratio: Vector
    solution: Solution | None = None
    notes: tuple[str, ...] = ()
    delta_min: float = 0.0
    influence: Callable[[Array], ArrayPair] | None = None
    is_linear: bool = False
    propensity: Array | None = None
    clipped_count: int = 0
    ratio_function: Callable[[Array], Array] | None = None
    outcome: LearnedOutcome | None = None
    spec: ProblemSpec | None = None
    transform_task: Callable[[WeightingTask], WeightingTask] | None = None


class Method(ABC):
    """A way to compute weights from covariates alone."""

    def get_divergence(self) -> Divergence | None:
        """Return the divergence, with any bounds on the final ratio, if the method has one."""
        return None

    def accepts_sparse_rows(self, has_target_rows: bool) -> bool:
        """Return whether `compute_weights` takes a task whose matrices are sparse."""
        return False

    @abstractmethod
    def compute_weights(self, task: AnyTask) -> Weighting: ...
