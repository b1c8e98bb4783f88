"""The target population of each estimand, and the arms that it compares."""

from typing import Any, NamedTuple

import pandas as pd

from balancing.errors import Argument, InputError
from balancing.utils.arrays import Index
from balancing.utils.formatting import format_items

_ALWAYS_VALID_ARM_COUNT, _MAX_INTEGER_ARM_COUNT, _MAX_ARM_COUNT, _MIN_ARM_SIZE = 10, 20, 50, 10


class TargetPopulation(NamedTuple):
    arm_index: int | None  # into (treated, control); None for all rows of the target's table
    description: str


TARGET_POPULATIONS = {
    "ATE": TargetPopulation(None, "all rows"),
    "ATT": TargetPopulation(0, "the treated"),
    "ATC": TargetPopulation(1, "the controls"),
    "mean": TargetPopulation(None, "the target's rows"),
}


def check_discrete_treatment(treatment: pd.Series, labels: list[Any], counts: Index) -> None:
    """Raise unless the distinct values `labels`, with `counts` rows each, can be treatment arms.

    Many distinct numbers are a dose, unless they are integer codes of arms that all have at
    least `_MIN_ARM_SIZE` rows. Text and categorical values are never a dose.
    """
    max_count = max(_ALWAYS_VALID_ARM_COUNT, min(_MAX_ARM_COUNT, len(treatment) // _MIN_ARM_SIZE))
    is_valid, remedy = 2 <= len(labels) <= max_count, ""
    if len(labels) > _ALWAYS_VALID_ARM_COUNT and treatment.infer_objects().dtype.kind in "iuf":
        is_valid &= len(labels) <= _MAX_INTEGER_ARM_COUNT and int(counts.min()) >= _MIN_ARM_SIZE
        is_valid &= all(float(label).is_integer() for label in labels)
        remedy = " A continuous treatment is not supported: bin it. If each number is a separate"
        remedy += " arm, convert the column to text."
    if not is_valid:
        actual = f"{len(labels)}: {format_items(labels)}"
        raise InputError(
            t"{Argument('treatment')} must name a few groups, but has {actual}.{remedy}"
        )


def select_arms[T](labels: list[T], estimand: str, treated: T, control: T) -> tuple[T, T]:
    """Return the treated and the control label, inferring either one that is None."""
    choices = format_items(map(repr, labels))
    if treated is None:
        if labels != [0, 1] and (len(labels) == 2 or estimand != "ATE"):
            raise InputError(t"Say which of {choices} is treated, with {Argument('treated', ...)}.")
        treated = next(label for label in reversed(labels) if label != control)
    if control is None:
        if len(labels) > 2 and estimand == "ATC":
            raise InputError(t"With several arms, the ATC needs {Argument('control', ...)}.")
        control = next(label for label in labels if label != treated)
    for name, label in (("treated", treated), ("control", control)):
        if label not in labels:
            raise InputError(t"{Argument(name)} {label!r} is not among {choices}.")
    if treated == control:
        raise InputError(t"{Argument('treated')} and {Argument('control')} are both {treated!r}.")
    return labels[labels.index(treated)], labels[labels.index(control)]
