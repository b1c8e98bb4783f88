"""Conversion of results to the plain tables that `balancing.report` renders."""

import math
import re
from os import PathLike

import numpy as np
import pandas as pd

from balancing import classes, divergences
from balancing.errors import BalancingError
from balancing.estimation import methods
from balancing.estimation.design import Subgroup, WeightingTask
from balancing.estimation.methods.base import Weighting
from balancing.estimation.results.diagnostics import compute_score_histograms
from balancing.estimation.results.inference import Inference
from balancing.estimation.results.tradeoff import trace_frontier
from balancing.estimation.results.weighted_study import WeightedStudy
from balancing.report.contents import EstimateSummary, GroupPanel, ReportContents, TradeoffCurve
from balancing.report.page import render_report
from balancing.utils.arrays import Array
from balancing.utils.atomic_write import write_atomically
from balancing.utils.progress import track_items, track_stage
from balancing.utils.threads import limit_blas_threads
from balancing.utils.version import __version__

_MAX_PANEL_COUNT = 4
_CERTIFICATE_FIELDS = "solver", "gap", "violation", "certified"

type FilePath = str | PathLike[str]


@limit_blas_threads()
@track_stage("Writing the report")
def write_report(
    path: FilePath, weighted: WeightedStudy, inference: Inference | None, command: str | None
) -> None:
    """Write the HTML report on the weights, and on `inference` if given."""
    weighted.study.check_in_memory("A report")
    with write_atomically(path) as temporary_path:
        page = render_report(_make_contents(weighted, inference, command))
        # A name read from a malformed file can hold a lone surrogate, which UTF-8 cannot encode.
        temporary_path.write_text(page, "utf-8", "backslashreplace")


def _make_contents(
    weighted: WeightedStudy, inference: Inference | None, command: str | None
) -> ReportContents:
    study, subgroups = weighted.study, weighted.reweighted_subgroups
    names = {key: study.describe_subgroup(key).removeprefix("the ") for key in subgroups}
    largest = sorted(subgroups, key=lambda subgroup: -len(subgroup.source))[:_MAX_PANEL_COUNT]
    plotted = [subgroup for subgroup in subgroups if subgroup in largest]
    tables, overlap = weighted.diagnostics
    solutions = {name: weighted.weightings[key].solution for key, name in names.items()}
    certificates = [
        {"group": name} | {field: getattr(solution, field) for field in _CERTIFICATE_FIELDS}
        for name, solution in solutions.items()
        if solution is not None
    ]
    return ReportContents(
        estimand=study.estimand,
        method=weighted.method_name,
        rows=len(study.table),
        has_target_rows=study.has_target_rows,
        notes=weighted.notes,
        estimate=None if inference is None else _summarize_estimate(inference),
        balance=pd.concat(list(tables.values()), keys=list(names.values()), names=["group"]),
        largest_smd=weighted.largest_smd,
        has_several_arms=weighted.has_several_arms,
        overlap=overlap.set_axis(list(names.values())),
        panels=[_make_panel(weighted, key, names[key]) for key in track_items(plotted)],
        certificates=pd.DataFrame(certificates),
        is_certified=all(x is not None and x.certified for x in solutions.values()),
        is_learned=any(item.outcome is not None for item in weighted.weightings.values()),
        code=_format_code(weighted, inference),
        command=command,
        version=__version__,
    )


def _summarize_estimate(inference: Inference) -> EstimateSummary:
    summary, sensitivity = inference.summary, inference.compute_sensitivity(None, None)
    return EstimateSummary(
        outcome=inference.call.outcome_name,
        arms=None if inference.study.estimand == "mean" else inference.study.arms,
        is_ratio=inference.is_ratio,
        value=summary["value"],
        interval=(summary["lower"], summary["upper"]),
        level=inference.options.level,
        se=summary["se"],
        bias_bound=summary["bias_bound"],
        population=inference.describe_population(),
        means=inference.means,
        contrasts=inference.contrasts,
        levels=inference.levels,
        sensitivity=sensitivity.table,
        radius=sensitivity.radius,
        flip_radius=sensitivity.flip_radius,
    )


def _make_panel(weighted: WeightedStudy, subgroup: Subgroup, name: str) -> GroupPanel:
    study, r = weighted.study, weighted.normalize_weights(subgroup)
    is_sparse = weighted.weightings[subgroup].is_linear and study.design.needs_sparse_form(len(r))
    task = study.make_in_memory_task(subgroup, is_sparse)
    scores = compute_score_histograms(task, r) if task.has_target_rows else None
    tradeoff = _make_tradeoff(task, weighted.weightings[subgroup], r)
    return GroupPanel(name, len(r) * r, scores, tradeoff)


def _make_tradeoff(task: WeightingTask, weighting: Weighting, r: Array) -> TradeoffCurve | str:
    """Return the frontier to plot, or the reason why there is none."""
    if weighting.solution is not None and math.isnan(weighting.solution.gap):
        return "These weights are not certified, so their position on a frontier is unknown."
    try:
        curve = trace_frontier(task, weighting, r)
    except BalancingError as error:
        return f"The frontier could not be traced: {error}"
    return TradeoffCurve(
        description=curve.description,
        is_method_class=weighting.spec is not None,
        points=pd.DataFrame(np.reshape(curve.points, (-1, 2)), columns=["ess", "delta"]),
        ess=curve.fitted.ess,
        delta=curve.fitted.delta,
        subsample_sizes=curve.sample_sizes,
        is_anchored=curve.is_anchored,
    )


def _format_code(weighted: WeightedStudy, inference: Inference | None) -> str:
    """Return Python source that reproduces the fit and the estimate."""
    class_names = {*dir(classes), *dir(divergences), *dir(methods)}
    source = f"# `fit` is the fit_ of a scikit-learn estimator, by {weighted.method_name}."
    if (call := weighted.call) is not None:
        has_outcome = "outcome" in call.arguments
        source = f"estimate = {call}\nfit = estimate.fit" if has_outcome else f"fit = {call}"
    if inference is not None and inference.call != call:
        source += f"\nestimate = {inference.call}"
    imports = sorted(class_names.intersection(re.findall(r"\b[A-Z]\w*(?=\()", source)))
    imports += [] if call is None else [call.function]
    return f"from balancing import {', '.join(imports)}\n\n{source}" if imports else source
