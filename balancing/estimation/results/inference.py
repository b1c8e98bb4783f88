"""Contrasts and confidence intervals, from the linearized mean of each subgroup."""

import itertools
import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from balancing.errors import Argument, InputError
from balancing.estimation import influence
from balancing.estimation.design import Study
from balancing.estimation.design.estimands import TARGET_POPULATIONS
from balancing.estimation.design.study import SOURCE_GROUP
from balancing.estimation.influence import LinearizedStatistic
from balancing.estimation.results.call_record import CallRecord
from balancing.estimation.results.interval import Corrections, IntervalModel
from balancing.utils.arrays import Array
from balancing.utils.validation import validate_number

_CHOICES = {"contrast": ("difference", "ratio"), "population": ("sampled", "rows")}

type _Means = dict[Any, LinearizedStatistic]  # by subgroup, or by treatment group


@dataclass(frozen=True)
class InferenceOptions:
    """The options of `Fit.estimate`."""

    contrast: str
    level: float
    population: str
    fixed_weights: bool = False

    def __post_init__(self) -> None:
        for name, (a, b) in _CHOICES.items():
            if (value := getattr(self, name)) not in (a, b):
                raise InputError(t"{Argument(name)} must be {a!r} or {b!r}, not {value!r}.")
        if not 0 < (level := validate_number(self.level, "level")) < 1:
            raise InputError(t"{Argument('level')} must lie between 0 and 1, not {level:g}.")


@dataclass(frozen=True, eq=False)
class Sensitivity:
    """The interval as a function of the class's radius, in standard deviations of the outcome.

    Attributes:
        table: The `bias_bound` and the interval's `lower` and `upper` endpoints, by radius.
        radius: The radius that the estimate's own interval assumes.
        flip_radius: The smallest radius whose interval contains the null; 0 if every one does.
    """

    table: pd.DataFrame
    radius: float
    flip_radius: float


class Inference:
    """The values that an `Estimate` exposes, without its reference to the `Fit`."""

    def __init__(
        self, study: Study, y: Array, means: _Means, options: InferenceOptions, call: CallRecord
    ) -> None:
        """Summarize the subgroups' `means` of `y`, which has a value for each row of the table."""
        self.study, self.options, self.call = study, options, call
        self.is_ratio = options.contrast == "ratio"
        if self.is_ratio and study.estimand == "mean":
            raise InputError(t"{Argument('contrast', 'ratio')} needs two groups, but there is one.")
        self._corrections = Corrections.from_outcome(
            y[study.source.weights > 0], options.fixed_weights
        )
        pooled = {group: self._pool_levels(means, group) for group in study.groups}
        statistic = self._compute_contrast(pooled, study.arms)
        self._interval = self._make_interval(statistic)
        self._bias, self._unit_bias = statistic.bias, statistic.unit_bias
        self.summary = self._summarize_interval(self._interval, self._bias)
        self.means = pd.Series({group: mean.value for group, mean in pooled.items()}, name="mean")
        pairs = [(b, a) for a, b in itertools.combinations(study.groups, 2)]
        self._contrasts = {pair: self._summarize_pair(pooled, pair) for pair in pairs}
        by_level: dict[Hashable, _Means] = {}
        for subgroup, mean in means.items() if study.has_levels else ():
            arms = by_level.setdefault(subgroup.level, {})
            arms[subgroup.group] = self._corrections.correct_mean(mean)
        rows = {level: self._summarize_pair(arms, study.arms) for level, arms in by_level.items()}
        self.levels = pd.DataFrame.from_dict(rows, orient="index") if rows else None

    @cached_property
    def contrasts(self) -> pd.DataFrame:
        index = pd.MultiIndex.from_tuples(list(self._contrasts), names=["arm", "versus"])
        return pd.DataFrame(list(self._contrasts.values()), index)

    def describe_population(self) -> str:
        if not self.study.has_target_rows:
            return "a population with the given means and shares"
        if self.study.has_target_counts:
            return "a population with the given cell counts"
        target = TARGET_POPULATIONS[self.study.estimand].description
        if self.options.population == "sampled":
            return f"the population that {target} were drawn from"
        return f"{target} themselves"

    def compute_sensitivity(self, radii: Iterable[float] | None, null: float | None) -> Sensitivity:
        null = float(self.is_ratio) if null is None else validate_number(null, "null")
        if self.is_ratio and null <= 0:
            raise InputError(t"{Argument('null')} must be positive for a ratio, not {null:g}.")
        flip_bias = self._interval.compute_flip_bias(math.log(null) if self.is_ratio else null)
        unit_bias = self._unit_bias
        flip_radius = flip_bias / unit_bias if unit_bias else (math.inf if flip_bias else 0.0)
        radius = self._bias / unit_bias if unit_bias else 0.0
        if radii is None:
            max_radius = max(4 * radius, 1.5 * flip_radius if flip_radius < math.inf else 0, 1)
            radii = np.linspace(0, max_radius, 21)
        rows = {float(r): self._summarize_interval(self._interval, r * unit_bias) for r in radii}
        table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("radius")
        return Sensitivity(table[["bias_bound", "lower", "upper"]], radius, flip_radius)

    def _pool_levels(self, means: _Means, group: Hashable) -> LinearizedStatistic:
        means = {subgroup: mean for subgroup, mean in means.items() if subgroup.group == group}
        pooled = influence.pool_levels(self.study, means, self.options.population == "sampled")
        return self._corrections.correct_mean(pooled)

    def _compute_contrast(self, means: _Means, pair: tuple[Hashable, ...]) -> LinearizedStatistic:
        if self.study.estimand == "mean":
            return means[SOURCE_GROUP]
        compare = influence.compute_log_ratio if self.is_ratio else influence.compute_difference
        return compare(means[pair[0]], means[pair[1]])

    def _summarize_pair(self, means: _Means, pair: tuple[Hashable, ...]) -> dict[str, float]:
        """Summarize a secondary contrast, as NaN if it is a ratio with a nonpositive mean."""
        try:
            statistic = self._compute_contrast(means, pair)
        except InputError:
            return dict.fromkeys(self.summary, math.nan)
        return self._summarize_interval(self._make_interval(statistic), statistic.bias)

    def _make_interval(self, statistic: LinearizedStatistic) -> IntervalModel:
        return self._corrections.make_interval(statistic, self.options.level)

    def _summarize_interval(self, interval: IntervalModel, bias: float) -> dict[str, float]:
        value, se, (lower, upper) = interval.value, interval.se, interval.compute_endpoints(bias)
        if self.is_ratio:
            value, lower, upper = (math.exp(min(x, 700)) for x in (value, lower, upper))
            se, bias = value * se, value * bias
        return {"value": value, "se": se, "bias_bound": bias, "lower": lower, "upper": upper}
