"""Winsorization of isolated covariate values, such as recording errors."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from balancing.data.matrix import Vector
from balancing.estimation.design.task import AnyTask, WeightingTask
from balancing.utils.arrays import Array

_OUTLIER_DISTANCE = 3  # from the central range, in its widths: about 16 SDs of a normal column
_MAX_SAMPLE_ROWS = 100_000


def find_central_range(distinct_values: Array) -> tuple[float, float]:
    """Return the range of k sorted values without √k/2 at each end, a share that falls with k."""
    trim_count = int(len(distinct_values) ** 0.5 / 2) * (len(distinct_values) > 4)
    return distinct_values[trim_count], distinct_values[-1 - trim_count]


@dataclass(frozen=True, eq=False)
class Winsorizer:
    """Clips each column to its most extreme values that are not outliers."""

    lower: Array  # infinite where there is no outlier
    upper: Array

    @classmethod
    def from_task(cls, task: AnyTask) -> Self:
        sample = task.subsample_rows(_MAX_SAMPLE_ROWS)
        source, target = task.source_summary, task.target_summary
        minimum = np.minimum(source.minimum, target.minimum)
        maximum = np.maximum(source.maximum, target.maximum)
        lower, upper = np.full((2, len(task.names)), [[-np.inf], [np.inf]])
        for j, column in enumerate(np.vstack([sample.source, sample.target]).T):
            low, high = find_central_range(np.unique(column))
            margin = _OUTLIER_DISTANCE * (high - low)
            inliers = column[(column >= low - margin) & (column <= high + margin)]
            # A distant value that many rows share is a category, and not an outlier.
            if margin and len(column) - len(inliers) <= len(column) ** 0.5 / 2:
                lower[j] = inliers.min() if minimum[j] < low - margin else -np.inf
                upper[j] = inliers.max() if maximum[j] > high + margin else np.inf
        return cls(lower, upper)

    @property
    def is_clipped(self) -> np.ndarray:
        return np.isfinite(self.lower) | np.isfinite(self.upper)

    def __call__(self, rows: Any) -> Any:
        return np.minimum(np.maximum(rows, self.lower), self.upper)

    def clip_task[M: Vector](self, task: WeightingTask[M]) -> WeightingTask[M]:
        if not self.is_clipped.any():
            return task
        return replace(task, source=self(task.source), target=self(task.target))
