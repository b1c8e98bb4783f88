"""Balance and overlap diagnostics of one subgroup. `r` is its weights, normalized to sum to 1."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from balancing.data.matrix import ColumnSummary, SparseMatrix, map_blocks, reduce_blocks
from balancing.data.samples import compute_ess
from balancing.estimation.design import AnyTask
from balancing.estimation.methods.base import Weighting
from balancing.utils.arrays import Array, Index

_MAX_DISCRIMINANT_ROWS, _BIN_COUNT = 5000, 24


def compute_balance_table(task: AnyTask, r: Array) -> pd.DataFrame:
    """Tabulate each covariate's means and standardized mean differences, (mean − target) / sd."""
    target, before, after = task.target_summary.mean, task.source_summary.mean, r @ task.source
    sd = task.smd_scale
    columns = {"target": target, "before": before, "after": after, "sd": sd}
    columns |= {"smd_before": (before - target) / sd, "smd_after": (after - target) / sd}
    return pd.DataFrame(columns, pd.Index(task.names, name="covariate"))


def compute_largest_smd(levels: Iterable[list[pd.DataFrame]]) -> pd.DataFrame:
    """Tabulate each covariate's largest SMD between any two of the groups and their target.

    `levels` has the balance tables of each level of `by`. Arms on opposite sides of the target
    differ from each other by the sum of their SMDs.
    """
    columns, largest = ["smd_before", "smd_after"], np.zeros(1)
    for tables in levels:
        smd = np.array([table[columns] for table in tables])
        largest = np.maximum(largest, smd.max(axis=0, initial=0) - smd.min(axis=0, initial=0))
    return pd.DataFrame(largest, tables[0].index, columns)


def compute_out_of_range_shares(task: AnyTask) -> Array:
    """Return the share of the target that is outside the source's range, for each column."""
    return reduce_blocks(partial(_sum_out_of_range, task.source_summary), task.target, task.q)


def _mask_out_of_range(source: ColumnSummary, rows: Any) -> Any:
    """Return 1 in the entries of `rows` that are outside the source's range, and 0 elsewhere."""

    def mask_values(values: Array, columns: Index | slice = slice(None)) -> Any:
        return (values < source.minimum[columns]) | (values > source.maximum[columns])

    if not isinstance(rows, SparseMatrix):
        return mask_values(rows)
    # Each entry of level codes is 0 or 1, so the mask is an affine function of it.
    at_zero, at_one = (1.0 * mask_values(rows.offset + x * rows.scale) for x in (0, 1))
    at_zero[rows.dense_columns] = 0.0
    dense = 1.0 * mask_values(rows.dense, rows.dense_columns)
    return replace(rows, dense=dense, scale=at_one - at_zero, offset=at_zero)


def _sum_out_of_range(source: ColumnSummary, rows: Any, weights: Array) -> Array:
    return weights @ _mask_out_of_range(source, rows)


def _flag_out_of_range(source: ColumnSummary, rows: Any) -> Array:
    mask = _mask_out_of_range(source, rows)
    return mask @ np.ones(mask.shape[1]) > 0 if isinstance(mask, SparseMatrix) else mask.any(axis=1)


def compute_overlap(task: AnyTask, weighting: Weighting, r: Array) -> dict[str, float]:
    is_outside = map_blocks(partial(_flag_out_of_range, task.source_summary), task.target)
    statistics = {
        "rows": len(r),
        "ess": compute_ess(r),
        "largest_share": float(r.max()),
        "zero_weights": int((r == 0).sum()),
        "negative_weights": int((r < 0).sum()),
        "target_outside_range": float(task.q @ is_outside),
    }
    if task.source_clusters is not None:
        codes = np.unique(task.source_clusters, return_inverse=True)[1]
        totals = np.bincount(codes, r).astype(np.float64)
        statistics |= {"clusters": len(totals), "cluster_ess": compute_ess(totals)}
    if weighting.propensity is not None:
        statistics["least_propensity"] = float(weighting.propensity.min())
        statistics["target_under_1%"] = float(task.q @ (weighting.propensity < 0.01))
        statistics["clipped"] = weighting.clipped_count
    return statistics


def compute_score_histograms(task: AnyTask, r: Array) -> pd.DataFrame:
    """Bin the samples along Fisher's linear discriminant, the direction of largest difference."""
    samples = (x[:: -(-len(x) // _MAX_DISCRIMINANT_ROWS)] for x in (task.source, task.target))
    centered = np.concatenate([x - x.mean(axis=0) for x in samples]) / task.smd_scale
    n, d = centered.shape
    # The ridge keeps a large number of columns from separating the samples by chance.
    ridge = 0.01 * n + 5 * d
    smd = (task.target_summary.mean - task.source_summary.mean) / task.smd_scale
    if d <= n:
        direction = np.linalg.solve(centered.T @ centered + ridge * np.eye(d), smd)
    else:  # The Woodbury identity, which avoids a matrix of shape (d, d).
        gram = centered @ centered.T + ridge * np.eye(n)
        direction = (smd - np.linalg.solve(gram, centered @ smd) @ centered) / ridge
    direction *= n / task.smd_scale
    source, target = task.source @ direction, task.target @ direction
    center = float(task.q @ target)
    scale = float(np.sqrt(task.q @ (target - center) ** 2))
    scale = scale if scale > 1e-9 * (np.ptp(source) + abs(center)) else float(source.std()) or 1.0
    source, target = (source - center) / scale, (target - center) / scale
    limits = np.concatenate([np.quantile(scores, [0.002, 0.998]) for scores in (source, target)])
    edges = np.linspace(limits.min() - 0.01, limits.max() + 0.01, _BIN_COUNT + 1)
    series = {"target": (target, task.q), "before": (source, task.p), "after": (source, r)}
    histograms = {
        name: np.histogram(scores.clip(edges[0], edges[-1]), edges, weights=weights)[0]
        for name, (scores, weights) in series.items()
    }
    return pd.DataFrame({"left": edges[:-1], "right": edges[1:], **histograms})
