"""Standard output, as Rich tables or as strict JSON."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from balancing.cli.invocation import escape_control_characters

_MAX_BALANCE_ROWS = 40
_UNBOUNDED_WIDTH = 10_000

type Records = Sequence[Mapping[str, Any]]


def print_json(summary: Mapping[str, Any]) -> None:
    print(json.dumps(_to_json_value(summary), indent=2, allow_nan=False), flush=True)


def print_line(line: str, style: str = "") -> None:
    _make_console().print(Text(escape_control_characters(line), style), soft_wrap=True)


def print_table(title: str, rows: Records) -> None:
    if not rows:
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in rows[0]:
        is_text = any(isinstance(row[name], str) for row in rows)
        heading = Text(name.replace("_", " "))
        table.add_column(heading, justify="left" if is_text else "right", overflow="fold")
    for row in rows:
        cells = map(_format_cell, row.values())
        table.add_row(*(Text(escape_control_characters(cell)) for cell in cells))
    print_line(title, "bold")
    _make_console().print(table)
    print_line("")


def print_analysis(
    summary: Mapping[str, Any], diagnostics: Mapping[str, str], notes: Iterable[str]
) -> None:
    """Print the result of `summarize_result` as tables, then `diagnostics` and `notes`."""
    if "outcome" in summary:
        _print_estimate(summary)
    print_table("Weights", summary["overlap"])
    _print_balance(summary["balance"])
    for name, text in diagnostics.items():
        print_line(f"{name:18}{text}")
    for note in notes:
        print_line(f"Note: {note}", "yellow")
    for label, path in (("weights", summary["output"]), ("report", summary["report"])):
        if path is not None:
            print_line(f"Wrote the {label} to {path}")
    if "outcome" not in summary and summary["output"] is None:
        print_line("To save the weights, pass --output.")


def _print_estimate(summary: Mapping[str, Any]) -> None:
    title = f"Mean of {summary['outcome']}"
    interval = " to ".join(map(_format_cell, summary["interval"]))
    lines = {
        f"{100 * summary['level']:g}% interval": interval,
        "standard error": _format_cell(summary["se"]),
        "bias bound": _format_cell(summary["bias_bound"]),
        "about": summary["population"],
    }
    if summary["estimand"] != "mean":
        operator, suffix = ("/", ", as a ratio") if summary["contrast"] == "ratio" else ("-", "")
        arms = f"{summary['treated']!r} {operator} {summary['control']!r}"
        title = f"{summary['estimand']} on {summary['outcome']} ({arms}){suffix}"
        means = (f"{_format_cell(mean)} under {arm!r}" for arm, mean in summary["means"].items())
        lines["means"] = ", ".join(means)
    print_line(f"{title}: {_format_cell(summary['value'])}", "bold")
    for name, value in lines.items():
        print_line(f"  {name:16}{value}")
    print_line("")
    print_table("By level", summary["groups"])
    if len(summary["contrasts"]) > 1:
        print_table("Pairs of arms", summary["contrasts"])


def _print_balance(rows: Records) -> None:
    title = "Balance (smd is the difference from the target, in standard deviations)"
    if len(rows) > _MAX_BALANCE_ROWS:
        title += f": the worst {_MAX_BALANCE_ROWS} of {len(rows)}"
        rows = sorted(rows, key=lambda row: -abs(row["smd_after"]))[:_MAX_BALANCE_ROWS]
    print_table(title, [_round_balance_row(row) for row in rows])


def _round_balance_row(row: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the `sd` column and round the `smd` columns. Adding 0.0 turns -0.0 into 0.0."""
    rounded = {name: round(row[name], 3) + 0.0 for name in row if name.startswith("smd")}
    return {name: rounded.get(name, value) for name, value in row.items() if name != "sd"}


def _make_console() -> Console:
    console = Console()
    if not console.is_terminal:
        console.width = _UNBOUNDED_WIDTH
    return console


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.6g}"
    return "" if value is None else str(value)


def _to_json_value(value: object) -> object:
    """Convert `value` to JSON types. NaN and infinity, which JSON lacks, become null."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Mapping):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int) else str(value)
