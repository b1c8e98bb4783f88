"""Records of how weights were computed. They suffice for a report, and hold no rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from balancing.classes import FunctionClass, Linear
from balancing.data.matrix import Vector
from balancing.divergences import Divergence, NonnegativeChiSquared
from balancing.estimation.design import AnyTask, WeightingTask
from balancing.estimation.design.task import ScaledFunction
from balancing.problem import Problem
from balancing.solution import Solution
from balancing.utils.arrays import Array


def is_mean_class(function_class: FunctionClass) -> bool:
    """Return whether the class depends on a sample only through its columns' means."""
    return isinstance(function_class, Linear) and function_class.features is None


@dataclass(frozen=True)
class ProblemSpec:
    """A `Problem` without its samples. `scaling` names the SD that divides each column."""

    description: str
    function_class: FunctionClass
    divergence: Divergence
    exact: Linear | None = None
    scaling: Literal["none", "pooled", "target"] = "pooled"

    @classmethod
    def from_mean_balance(cls, divergence: Divergence | None = None) -> Self:
        """Specify the problem whose IPM is the largest absolute standardized mean difference."""
        description = "linear functions, so it is the largest standardized mean difference"
        divergence = NonnegativeChiSquared() if divergence is None else divergence
        return cls(description, Linear(coef_norm=1), divergence, scaling="target")

    @property
    def is_linear(self) -> bool:
        """Whether the target matters only through its means."""
        return is_mean_class(self.function_class) and (not self.exact or is_mean_class(self.exact))

    def scale_task[M: Vector](self, task: WeightingTask[M]) -> WeightingTask[M]:
        if self.scaling == "none":
            return task
        return task.standardize(self._get_scale(task))

    def make_ratio_function(self, task: AnyTask, solution: Solution) -> Callable[[Array], Array]:
        """Return the ratio on rows in the units of `task`, given a solution on the scaled task."""
        if self.scaling == "none":
            return solution.ratio_at
        return ScaledFunction(solution.ratio_at, task.make_scaler(self._get_scale(task)))

    def _get_scale(self, task: WeightingTask[Any]) -> Array | None:
        return task.smd_scale if self.scaling == "target" else None

    def make_problem(self, task: AnyTask) -> Problem:
        """Build the problem on a task that `scale_task` has returned."""
        arguments = self.function_class, self.divergence, task.p, task.q, self.exact
        return Problem(task.source, task.target, *arguments)


class FrontierPoint(NamedTuple):
    ess: float
    delta: float


class FrontierCurve(NamedTuple):
    """Points on a frontier of worst-case bias against ESS, and the point of the fitted weights."""

    description: str
    points: tuple[FrontierPoint, ...]
    fitted: FrontierPoint
    sample_sizes: tuple[int, int] | None = None  # of the source and target, if they were subsampled
    is_anchored: bool = True  # whether the subsample preserves the fitted weights' bias
