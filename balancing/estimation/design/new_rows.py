"""Assignment of new rows to a study's strata, and the check that they can be encoded."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from balancing.data.frames.tables import encode_levels, read_column
from balancing.errors import Argument, InputError
from balancing.estimation.design.study import Study
from balancing.utils.arrays import Index, sample_row_indices

_TESTED_ROW_COUNT = 20


def assign_strata(study: Study, table: pd.DataFrame, treatment: Any, by: Any) -> Index:
    """Return level_index·group_count + group_index for each row of `table`.

    `treatment` and `by` are labels or arrays, or None for the study's own columns. Without a
    treatment, the rows belong to the reweighted group if there is only one.
    """
    if by is not None and not study.has_levels:
        raise InputError(t"{Argument('by')} must be None, since the fit has no subgroups.")
    if treatment is not None and study.estimand == "mean":
        raise InputError(t"{Argument('treatment')} must be None, since the fit has no treatment.")
    reweighted = {subgroup.group for subgroup in study.subgroups if not subgroup.is_target}
    if treatment is None and study.treatment_label not in table.columns and len(reweighted) == 1:
        strata = np.full(len(table), study.groups.index(reweighted.pop()))
    else:
        strata = _read_codes(table, treatment, study.treatment_label, study.groups, "treatment")
    if study.has_levels:
        strata += len(study.groups) * _read_codes(table, by, study.by_label, study.levels, "by")
    return strata


def check_row_wise(study: Study, context: str) -> None:
    """Reject a formula term such as x - x.mean(), whose value depends on the other rows."""
    if study.formula is None:
        return
    table, design = study.table, study.design
    matrix = design.take_rows(np.arange(len(table)))
    extreme_rows = np.unique([*matrix.argmax(axis=0), *matrix.argmin(axis=0)])
    extreme_rows = extreme_rows[sample_row_indices(len(extreme_rows), _TESTED_ROW_COUNT)]
    for row in np.append(extreme_rows, sample_row_indices(len(table), _TESTED_ROW_COUNT)):
        try:
            is_equal = np.allclose(design.encode_table(table.iloc[[row]]), matrix[row], 1e-9, 1e-12)
        except InputError:
            is_equal = False
        if not is_equal:
            raise InputError(
                f"{context}, each term of {study.formula!r} must depend on its own row alone. Use "
                "center(), scale() or a number in place of a whole column's statistic.",
                argument="covariates",
            )


def _read_codes(
    table: pd.DataFrame, column: Any, default_label: Hashable, levels: list[Hashable], name: str
) -> Index:
    if column is None and (column := default_label) not in table.columns:
        remedy = "" if column is None else f"add the column {column!r}, or "
        raise InputError(
            t"The ratio depends on each row's {Argument(name)}: {remedy}pass {Argument(name, ...)}."
        )
    return encode_levels(levels, read_column(table, column, name, "rows"))
