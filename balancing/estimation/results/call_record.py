"""The call that produced a result, stored as Python source so that it references no data."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from balancing.data.frames.tables import is_label
from balancing.estimation.design.study import get_column_label

_DATA_ARGUMENTS = {"data", "source", "target", "treatment", "outcome", "cluster", "by"}
_DATA_ARGUMENTS |= {"sample_weight", "source_weights", "target_weights"}


class CallRecord(NamedTuple):
    function: str
    arguments: dict[str, object]  # `str` gives each value's source code, with its comma
    outcome_name: str | None

    @classmethod
    def from_arguments(cls, function: str, arguments: Mapping[str, Any]) -> Self:
        sources = {name: _format_argument(name, value) for name, value in arguments.items()}
        label = get_column_label(arguments.get("outcome"))
        return cls(function, sources, None if label is None else str(label))

    def __str__(self) -> str:
        lines = [f"    {name}={source}" for name, source in self.arguments.items()]
        return "\n".join([f"{self.function}(", *lines, ")"])


@dataclass(frozen=True)
class _Margins:
    """A copy of a target's margins. Formatting thousands of shares would slow down the call."""

    margins: dict[Any, Any] = field(compare=False)

    def __str__(self) -> str:
        return f"{_to_builtin(self.margins)!r},"


def _format_argument(name: str, value: Any) -> object:
    """Format a value as source code. A table or an array becomes a variable called `name`."""
    if name == "target" and isinstance(value, Mapping):
        return _Margins({key: _copy_margin(margin) for key, margin in value.items()})
    if name in _DATA_ARGUMENTS and not (value is None or is_label(value)):
        shape = " × ".join(f"{n:,}" for n in getattr(value, "shape", ()) if isinstance(n, int))
        return f"{name},  # {type(value).__name__} {shape}".rstrip()
    if name == "covariates" and isinstance(value, Iterable) and not isinstance(value, str):
        value = list(value)
    return f"{_to_builtin(value)!r},"


def _copy_margin(margin: object) -> object:
    if isinstance(margin, Mapping):
        return dict(margin)
    return margin.copy() if isinstance(margin, pd.Series) else margin


def _to_builtin(value: object) -> object:
    """Convert NumPy and pandas values, whose reprs are not valid source code."""
    if isinstance(value, Mapping | pd.Series):
        return {_to_builtin(key): _to_builtin(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_to_builtin(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value
