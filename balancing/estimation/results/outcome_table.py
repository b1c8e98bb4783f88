"""The columns that a fit can read as outcomes, of which a pickle holds only those needed."""

from dataclasses import dataclass
from typing import Any, Self

import pandas as pd

from balancing.data.frames.tables import is_label
from balancing.errors import Argument, InputError


@dataclass(frozen=True, eq=False)
class OutcomeTable:
    """The input table, complete in this process and reduced in a pickle.

    Attributes:
        table: The input table.
        pickled_names: The names of the columns to pickle. None selects every numeric column, for
            a fit whose outcome is not known yet.
        is_reduced: Whether a pickle has dropped columns.
    """

    table: pd.DataFrame
    pickled_names: tuple[str | None, ...] | None
    is_reduced: bool = False

    def __getstate__(self) -> dict[str, Any]:
        if self.pickled_names is None:
            mask = [pd.api.types.is_numeric_dtype(x) for x in self.table.infer_objects().dtypes]
        else:
            mask = [str(label) in self.pickled_names for label in self.table.columns]
        is_reduced = self.is_reduced or not all(mask)
        return vars(self) | {"table": self.table.loc[:, mask], "is_reduced": is_reduced}

    def __deepcopy__(self, memo: object) -> Self:
        return self  # It is immutable, and the default would copy through `__getstate__`.

    def check_outcome(self, outcome: Any) -> None:
        if self.is_reduced and is_label(outcome) and outcome not in self.table.columns:
            raise InputError(
                t"{Argument('outcome')} {outcome!r} is not a column of this unpickled fit, since a "
                t"pickle excludes unused columns. Pass its {len(self.table)} values as an array."
            )
