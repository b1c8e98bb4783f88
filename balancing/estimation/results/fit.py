"""The public result types. Each returns the other, so they share a module."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from balancing.data.frames.tables import to_table
from balancing.data.matrix import is_dask_collection
from balancing.data.samples import compute_ess
from balancing.errors import Argument, InputError
from balancing.estimation.design.study import SOURCE_GROUP, check_not_covariate
from balancing.estimation.results.call_record import CallRecord
from balancing.estimation.results.inference import Inference, InferenceOptions, Sensitivity
from balancing.estimation.results.outcome_table import OutcomeTable
from balancing.estimation.results.weighted_study import WeightedStudy
from balancing.solution import Solution

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class Fit:
    """Weights and their diagnostics, as `balance` and `reweight` return them.

    A pickle holds no unused column. Until there is an outcome, every numeric column may become one.
    """

    def __init__(
        self,
        weighted: WeightedStudy,
        inference: Inference | None = None,
        population: str = "sampled",
    ) -> None:
        # Holding the `Estimate` in place of its `inference` would create a reference cycle.
        self._weighted, self._study, self._inference = weighted, weighted.study, inference
        self._population, call = population, weighted.call
        names = None if call and inference is None else (call.outcome_name if call else None,)
        self._outcomes = OutcomeTable(self._study.table, names)
        rows, ratios, weights = weighted.study.source, [], []
        for subgroup, weighting in weighted.weightings.items():
            count = int(rows.counts[:, self._study.groups.index(subgroup.group)].sum())
            r = weighted.normalize_weights(subgroup)
            ratios.append((subgroup.source, subgroup.level_factor * weighting.ratio))
            weights.append((subgroup.source, count * subgroup.target_share * r))
        self._ratio = rows.to_series(ratios, "ratio")
        self._weights = rows.to_series(weights, "weights")

    @property
    def weights(self) -> pd.Series:
        """The final weights, of shape (n,), on the input's index. They average 1 within each group.

        This is a copy, so editing it does not change the fit. Assignment accepts only a positive
        multiple, as in `fit.weights *= 1000`. With Dask it is a lazy Series, as is `ratio`.
        """
        return self._weights.copy(deep=False)

    @weights.setter
    def weights(self, weights: Any) -> None:
        actual, expected = np.asarray(weights, np.float64), np.asarray(self._weights)
        factor = float(actual.sum() / expected.sum())
        is_valid = actual.shape == expected.shape and 0 < factor < math.inf
        if not (is_valid and np.allclose(actual, factor * expected, 1e-9, 0)):
            raise AttributeError(
                "fit.weights can only be rescaled, since its estimates and diagnostics belong to "
                "the solved weights. To limit the weights, pass bounds= or clip= to the method. To "
                "use other weights, pass them as sampling weights with covariates=[]."
            )
        self._weights = factor * self._weights

    @property
    def ratio(self) -> pd.Series:
        """The factor on each row's sampling weight, of shape (n,). This is a copy."""
        return self._ratio.copy(deep=False)

    @property
    def estimand(self) -> str:
        """One of "ATT", "ATC" or "ATE", or "mean" after `reweight`."""
        return self._study.estimand

    @property
    def arms(self) -> tuple[Any, Any]:
        """The treated and the control group's labels, which are None after `reweight`."""
        return self._study.arms

    @cached_property
    def ess(self) -> Any:
        """The effective sample size; after `balance`, a Series with one for each group."""
        sums_of_squares = dict.fromkeys(self._study.groups, 0.0)
        for subgroup in self._weighted.weightings:
            ess = compute_ess(self._weighted.compute_weights(subgroup))
            sums_of_squares[subgroup.group] += subgroup.target_share**2 / ess
        sizes = {group: 1 / total for group, total in sums_of_squares.items()}
        return sizes[SOURCE_GROUP] if self.estimand == "mean" else pd.Series(sizes, name="ess")

    @property
    def solutions(self) -> dict[Any, Solution]:
        """The solutions with their certificates, by group, or by (level, group) under `by`."""
        items = self._weighted.weightings.items()
        return {self._weighted.get_key(key): item.solution for key, item in items if item.solution}

    @property
    def delta_min(self) -> float:
        """An imbalance, in SDs, that any nonnegative weights were found to leave in some mean."""
        return max(weighting.delta_min for weighting in self._weighted.weightings.values())

    @property
    def notes(self) -> list[str]:
        """The approximations and relaxations that the method made."""
        return [str(note) for note in self._weighted.notes]

    def predict_ratio(self, rows: Any, *, treatment: Any = None, by: Any = None) -> pd.Series:
        """Evaluate the fitted density ratio on any rows. On the fitted rows it equals `ratio`.

        With a cross-fitted classifier, equal fitted rows get the mean of their scores.

        Args:
            rows: A table of k rows with the covariates in their original units, or an array of
                shape (k, d) if the fit was made from one.
            treatment: Each row's group, as a column's name or an array of shape (k,). The default
                is the fit's column, or without that the reweighted group, if there is only one.
            by: Each row's level of `by`, likewise. The default is the fit's column.

        Returns:
            The factor on each row's sampling weight, of shape (k,), on the index of `rows`.

        Raises:
            InputError: If the weights were learned from an outcome, a formula's term depends on
                other rows, or `rows` is in Dask, lacks a column, or has a level or a missing value
                that the fit has not seen.
        """
        if is_dask_collection(rows):
            raise InputError(t"{Argument('rows')} must be in memory: call .compute() on it.")
        table = to_table(rows, "rows")
        ratio = self._weighted.predict_ratio(table, treatment, by)
        return pd.Series(ratio, table.index, name="ratio")

    def table(self) -> pd.DataFrame:
        """Tabulate each covariate's mean in the target and in each weighted group.

        Returns:
            A row for each encoded covariate, under its level and group if there are several. The
                columns are `target`, `before`, `after`, `sd`, `smd_before` and `smd_after`.
        """
        (tables, _), has_levels = self._weighted.diagnostics, self._study.has_levels
        if len(tables) == 1 and not has_levels:
            return next(iter(tables.values())).copy()
        return pd.concat(tables, names=["level", "group"] if has_levels else ["group"])

    def overlap(self) -> pd.DataFrame:
        """Tabulate diagnostics of overlap (positivity).

        Returns:
            A row for each weighted group, with its ESS, its extreme weights, and the share of the
                target that lies outside its range.
        """
        return self._weighted.diagnostics[1].copy()

    def largest(self, count: int = 5) -> pd.Series:
        """Find the largest weights.

        Args:
            count: The number of weights to return.

        Returns:
            At most `count` entries of `weights`, in decreasing order.
        """
        largest: Any = self.weights.nlargest(count)
        return largest.compute() if is_dask_collection(largest) else largest

    def plot(self, ax: Axes | None = None) -> Figure:
        """Draw the Love plot: each covariate's largest imbalance, before and after weighting.

        It is the largest between a group and the target, or between two arms.

        Args:
            ax: The axes to draw on. The default is a new figure.

        Returns:
            The figure that holds the plot.
        """
        from balancing.report import plot_love

        return plot_love(self._weighted.largest_smd, ax)

    def estimate(
        self,
        outcome: Any,
        contrast: str = "difference",
        *,
        level: float = 0.95,
        population: str | None = None,
        fixed_weights: bool = False,
    ) -> Estimate:
        """Estimate an outcome's weighted mean, or the contrast between the groups' weighted means.

        Args:
            outcome: A column's name, or an array of shape (n,).
            contrast: "difference" or "ratio".
            level: The confidence level.
            population: "sampled" for the population that the target's rows were drawn from, or
                "rows" for those rows themselves. The default is that of the call that made the fit,
                or else "sampled".
            fixed_weights: Treat the weights as constants, and count no bias. That gives the
                sandwich standard error of a weighted regression.

        Returns:
            The estimate, with its confidence interval.

        Raises:
            InputError: If the outcome has missing values or is a covariate, a group has fewer than
                two rows or clusters, a ratio has a nonpositive mean, or the rows are in Dask.
        """
        from balancing.estimation.results.weighted_mean import infer_from_weights

        population = self._population if population is None else population
        options = InferenceOptions(contrast, level, population, fixed_weights)
        check_not_covariate(outcome, "outcome", self._study.covariate_labels)
        self._outcomes.check_outcome(outcome)
        y = self._study.read_outcome(outcome, self._outcomes.table)
        call = CallRecord.from_arguments("fit.estimate", {"outcome": outcome, **vars(options)})
        return Estimate(self, infer_from_weights(self._weighted, y, options, call))

    def report(
        self, path: str | PathLike[str], outcome: Any = None, *, command: str | None = None
    ) -> None:
        """Write one self-contained HTML page on these weights.

        Args:
            path: The file to write.
            outcome: A column's name, or an array of shape (n,), whose estimate to show. The default
                is the estimate that these weights were computed for, if there is one.
            command: A shell command to show among the settings.

        Raises:
            InputError: If the rows are in Dask, or `estimate` rejects the outcome.
        """
        from balancing.estimation.results.reporting import write_report

        inference = self._inference if outcome is None else self.estimate(outcome)._inference
        write_report(path, self._weighted, inference, command)

    def _describe_weights(self) -> dict[str, str]:
        """Return the diagnostics that every printed summary shows, by name."""
        weighted, overlap = self._weighted, self._weighted.diagnostics[1]
        smd, counts = weighted.largest_smd, self._study.source.counts.sum(axis=0)
        before, after = smd.max()
        name = f" in {smd['smd_after'].idxmax()}" if after >= 0.0005 else ""
        arms = ", from the target or between arms" if weighted.has_several_arms else ""
        if self.estimand == "mean":
            ess = f"{self.ess:,.1f} of {counts[0]:,.0f} rows"
        else:
            groups = zip(self.ess.items(), counts, strict=True)
            ess = "; ".join(f"{size:,.1f} of {n:,.0f} in group {x!r}" for (x, size), n in groups)
        return {
            "largest SMD": f"{after:.3f}{name} ({before:.3f} before weighting){arms}",
            "ESS": ess + ("" if self._study.clusters is None else ", not counting clustering"),
            "negative weights": f"{weighted.negative_count:,} of {overlap['rows'].sum():,}",
        }

    def __repr__(self) -> str:
        title = "Reweighting" if self.estimand == "mean" else self.estimand
        lines = [
            f"{title} by {self._weighted.method_name}",
            self.overlap().to_string(float_format="{:.4g}".format),
            *(f"  {name}  {text}" for name, text in self._describe_weights().items()),
        ]
        return "\n".join(lines + [f"Note: {note}" for note in self.notes])


class Estimate:
    """A treatment effect or a target mean, with its uncertainty.

    Attributes:
        value: The mean, or the contrast of the treated arm's mean with the control arm's.
        se: Its standard error, from outcome noise and the target's sampling.
        bias_bound: The bias that the weights may leave, over a class learned from the outcome. It
            is an estimated root mean square, not a strict bound: the actual bias can exceed it.
        interval: value ± t·√(se² + bias_bound²), on the log scale for a ratio. It is longer on the
            side of a heavy tail, and stays within the range of a two-valued outcome.
        means: Each arm's mean outcome in the target population.
        groups: A row for each level of `by`, or None.
        fit: The weights.
    """

    def __init__(self, fit: Fit, inference: Inference) -> None:
        self.fit, self._inference = fit, inference
        self.value, self.se, self.bias_bound, lower, upper = inference.summary.values()
        self.interval, self.means = (lower, upper), inference.means
        self.groups = inference.levels

    @property
    def contrasts(self) -> pd.DataFrame:
        """A row for each pair of arms."""
        return self._inference.contrasts

    def __getstate__(self) -> dict[str, Any]:
        """Exclude all columns but the covariates and the outcome from a pickle."""
        fit, outcomes = copy.copy(self.fit), self.fit._outcomes
        names = *(outcomes.pickled_names or ()), self._inference.call.outcome_name
        fit._outcomes = replace(outcomes, pickled_names=names)
        return vars(self) | {"fit": fit}

    @property
    def population(self) -> str:
        """A description of the population that the interval refers to."""
        return self._inference.describe_population()

    def sensitivity(
        self, radii: Iterable[float] | None = None, null: float | None = None
    ) -> Sensitivity:
        """Compute the confidence interval as the radius of the function class grows.

        Args:
            radii: In standard deviations of the outcome. The default is 21 values from 0.
            null: The value to test. The default is 0, or 1 for a ratio.

        Returns:
            The interval at each radius, and the radius at which it first contains `null`.

        Raises:
            InputError: If `null` is not positive for a ratio.
        """
        return self._inference.compute_sensitivity(radii, null)

    def report(self, path: str | PathLike[str], *, command: str | None = None) -> None:
        """Write one self-contained HTML page on this estimate, as `Fit.report` does.

        Args:
            path: The file to write.
            command: A shell command to show among the settings.
        """
        from balancing.estimation.results.reporting import write_report

        write_report(path, self.fit._weighted, self._inference, command)

    def __repr__(self) -> str:
        (treated, control), (lower, upper) = self.fit.arms, self.interval
        contrast = f"{treated!r} {'/' if self._inference.is_ratio else '−'} {control!r}"
        title = "Mean" if self.fit.estimand == "mean" else f"{self.fit.estimand} ({contrast})"
        lines = [
            f"{title}: {self.value:.6g}",
            f"  {100 * self._inference.options.level:g}% interval  {lower:.6g} to {upper:.6g}",
            f"  standard error  {self.se:.3g}",
            f"  bias bound  {self.bias_bound:.3g}",
            f"  about {self.population}",
            *(f"  {name}  {text}" for name, text in self.fit._describe_weights().items()),
        ]
        tables = [self.groups, self.contrasts if len(self.contrasts) > 1 else None]
        lines += [x.to_string(float_format="{:.4g}".format) for x in tables if x is not None]
        return "\n".join(lines + [f"Note: {note}" for note in self.fit.notes])
