"""Conversion of a result to plain values, which are printed as JSON or as tables."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from balancing.cli.options import OutputOptions
from balancing.estimation import Estimate, Fit


def summarize_result(
    result: Fit | Estimate, arguments: Mapping[str, Any], method: str, outputs: OutputOptions
) -> dict[str, Any]:
    """Return the object that `--json` prints. `arguments` are those passed to the estimator."""
    fit = result.fit if isinstance(result, Estimate) else result
    summary: dict[str, Any] = dict.fromkeys(["value", "se", "interval"])
    if isinstance(result, Estimate):
        groups = result.groups
        summary = {
            "value": result.value,
            "se": result.se,
            "interval": result.interval,
            "level": arguments["level"],
            "bias_bound": result.bias_bound,
            "outcome": arguments["outcome"],
            "contrast": arguments.get("contrast"),
            "population": result.population,
            "means": result.means.to_dict(),
            "contrasts": _to_records(result.contrasts),
            "groups": [] if groups is None else _to_records(groups.rename_axis("level")),
        }
    overlap, notes = fit.overlap(), list(fit._weighted.notes)
    if outputs.output and (negative_count := fit._weighted.negative_count):
        remedy = "For weights that other programs accept, leave out the outcome."
        notes.append(f"{negative_count} of the weights are negative. {remedy}")
    return summary | {
        "estimand": fit.estimand,
        "treated": fit.arms[0],
        "control": fit.arms[1],
        "method": method,
        "rows": len(fit.weights),
        "ess": fit.ess.to_dict() if isinstance(fit.ess, pd.Series) else fit.ess,
        "largest_smd": float(fit._weighted.largest_smd["smd_after"].max()),
        "negative_weights": fit._weighted.negative_count,
        "overlap": _to_records(overlap.rename_axis(["level", "group"][-overlap.index.nlevels :])),
        "balance": _to_records(fit.table()),
        "notes": notes,
        "output": outputs.output,
        "report": outputs.report,
    }


def _to_records(table: pd.DataFrame) -> list[dict[Any, Any]]:
    return table.reset_index().to_dict("records")
