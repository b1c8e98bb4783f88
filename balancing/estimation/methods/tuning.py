"""Cross-validation of σ², by the imbalance that weights leave on held-out source rows."""

from dataclasses import replace

import numpy as np

from balancing.estimation.design import AnyTask, WeightingTask
from balancing.estimation.methods.provenance import ProblemSpec
from balancing.estimation.nuisance.kernel import compute_canonical_order
from balancing.utils.arrays import Index
from balancing.utils.unique_rows import group_rows

# Candidates for the outcome's noise variance, given a regression function of norm 1 in the class.
_NOISE_VARIANCES = (0.1, 0.3, 1.0, 3.0, 10.0)
_MAX_SORTED_ROWS, _MAX_TUNING_ROWS, _FOLD_COUNT = 100_000, 1200, 3
_MIN_TUNING_ROWS = 10 * _FOLD_COUNT


def tune_sigma2(task: AnyTask, spec: ProblemSpec) -> float:
    """Choose the σ² whose weights, extended to held-out source rows, have the smallest IPM."""
    inverse_ess, is_nested = float(task.p @ task.p), task.source_in_target is not None
    task = task.subsample_rows(_MAX_SORTED_ROWS)
    orders = map(compute_canonical_order, (task.source, task.target), (task.p, task.q), strict=True)
    source, target = (order[:: -(-len(order) // _MAX_TUNING_ROWS)] for order in orders)
    if len(source) < _MIN_TUNING_ROWS:
        return inverse_ess
    folds = assign_tuning_folds(task, source, is_nested)
    if folds.max() < _FOLD_COUNT - 1:
        return inverse_ess

    def make_subtask(rows: Index) -> WeightingTask:
        p, q = task.p[rows] / task.p[rows].sum(), task.q[target]
        return replace(task, source=task.source[rows], target=task.target[target], p=p, q=q)

    ratios = np.empty((len(_NOISE_VARIANCES), len(source)))
    for fold in range(_FOLD_COUNT):
        is_held_out = folds == fold
        train = make_subtask(source[~is_held_out])
        problem = spec.make_problem(train)
        for ratio, noise_variance in zip(ratios, _NOISE_VARIANCES, strict=True):
            solution = problem.solve(sigma2=noise_variance * float(train.p @ train.p))
            ratio[is_held_out] = solution.ratio_at(task.source[source[is_held_out]])
    problem = spec.make_problem(make_subtask(source))
    candidates = ratios / np.abs(ratios).max(axis=1, keepdims=True).clip(1e-300) * task.p[source]
    ipms = [problem.ipm(weights) if weights.sum() > 0 else np.inf for weights in candidates]
    return _NOISE_VARIANCES[int(np.argmin(np.round(ipms, 10)))] * inverse_ess


def assign_tuning_folds(task: WeightingTask, rows: Index, is_nested: bool) -> Index:
    """Assign the source's `rows` to folds in turn, keeping clusters and duplicates together.

    `is_nested` is whether the target contains the source.
    """
    units = _label_duplicates(task, is_nested)[rows]
    if task.source_clusters is not None:
        clusters = task.source_clusters[rows]
        units = _find_components(units, clusters)
        # Equal rows in different clusters can connect most of the sample, leaving none to train on.
        units = clusters if 2 * np.bincount(units).max() > len(rows) else units
    return group_rows(units[:, None].astype(np.float64))[0] % _FOLD_COUNT


def _label_duplicates(task: WeightingTask, is_nested: bool) -> Index:
    """Return a label for each source row, which copies of one observation share.

    Discrete covariates also make independent rows equal, and a fold that held all of them would
    remove that value from training. So equal rows count as copies only if the source has many
    distinct rows, and no other row of the target has their value.
    """
    labels, first_rows = group_rows(np.concatenate([task.source, task.target]))
    source, target = np.split(labels, [len(task.p)])
    source_counts, target_counts = (np.bincount(x, None, len(first_rows)) for x in (source, target))
    is_discrete = target_counts > source_counts * is_nested
    is_discrete |= np.count_nonzero(source_counts) < _MIN_TUNING_ROWS
    return np.where(is_discrete[source], len(first_rows) + np.arange(len(source)), source)


def _find_components(a: Index, b: Index) -> Index:
    """Label the connected components of rows that share a label in `a` or in `b`."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    offset = a.max() + 1
    graph = coo_array((np.ones(len(a)), (a, offset + b)), (offset + b.max() + 1,) * 2)
    return connected_components(graph, directed=False)[1][a]
