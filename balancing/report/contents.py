"""The contents of a report, as plain tables and numbers."""

from dataclasses import dataclass

import numpy as np
import pandas as pd


@dataclass(frozen=True, eq=False)
class EstimateSummary:
    """An estimate. Its tables are those of `Estimate` and `Sensitivity`."""

    outcome: str | None
    arms: tuple[object, object] | None  # (treated, control), or None for a mean
    is_ratio: bool
    value: float
    interval: tuple[float, float]
    level: float
    se: float
    bias_bound: float
    population: str
    means: pd.Series
    contrasts: pd.DataFrame
    levels: pd.DataFrame | None
    sensitivity: pd.DataFrame
    radius: float
    flip_radius: float

    @property
    def null_value(self) -> float:
        """The value under no effect: 1 for a ratio and 0 for a difference."""
        return float(self.is_ratio)


@dataclass(frozen=True, eq=False)
class TradeoffCurve:
    """Frontier `points` (columns `ess` and `delta`), and the fitted weights' `ess` and `delta`."""

    description: str  # of the function class
    is_method_class: bool  # False if the method has no class, so the curve is only a reference
    points: pd.DataFrame
    ess: float
    delta: float
    subsample_sizes: tuple[int, int] | None  # of the source and the target, if subsampled
    is_anchored: bool  # whether `points` are directly comparable with `ess` and `delta`


@dataclass(frozen=True, eq=False)
class GroupPanel:
    """The data for one weighted group's figures."""

    name: str
    weights: np.ndarray  # shape (n,), with mean 1
    score_histograms: pd.DataFrame | None  # columns `left`, `right`, `target`, `before`, `after`
    tradeoff: TradeoffCurve | str  # or the reason that there is no curve


@dataclass(frozen=True, eq=False)
class ReportContents:
    """The template's variables. `estimate` is None for a fit without an outcome."""

    estimand: str
    method: str
    rows: int
    has_target_rows: bool
    notes: list[str]
    estimate: EstimateSummary | None
    balance: pd.DataFrame  # indexed by group and covariate
    largest_smd: pd.DataFrame  # by covariate: from the target or between arms, over all groups
    has_several_arms: bool  # whether several arms are reweighted
    overlap: pd.DataFrame  # indexed by group
    panels: list[GroupPanel]
    certificates: pd.DataFrame  # one certificate per row
    is_certified: bool  # whether every group's weights are themselves a certified solution
    is_learned: bool  # whether the weights depend on the outcome
    code: str
    command: str | None
    version: str
