"""A study together with the weights of each of its subgroups."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, cast

import numpy as np
import pandas as pd

from balancing.data.frames.design_matrix import DesignMatrix
from balancing.data.matrix import make_ones, select_rows
from balancing.errors import Argument, InputError, Message
from balancing.estimation.design import AnyTask, Study, Subgroup
from balancing.estimation.design.new_rows import assign_strata, check_row_wise
from balancing.estimation.methods import Method, Minimax, Weighting
from balancing.estimation.methods.bounds import check_level_factors
from balancing.estimation.results.call_record import CallRecord
from balancing.estimation.results.diagnostics import (
    compute_balance_table,
    compute_largest_smd,
    compute_overlap,
)
from balancing.utils.arrays import Array
from balancing.utils.progress import track_stage
from balancing.utils.threads import limit_blas_threads


@dataclass(frozen=True, eq=False)
class WeightedStudy:
    study: Study
    method_name: str
    weightings: dict[Subgroup, Weighting]
    call: CallRecord | None  # None inside a scikit-learn wrapper

    @classmethod
    @limit_blas_threads()
    @track_stage("Weighting")
    def from_method(
        cls,
        study: Study,
        method: Method | None,
        call: CallRecord | None,
        check_task: Callable[[AnyTask], None] = lambda _: None,
    ) -> Self:
        method = Minimax() if method is None else method
        if not isinstance(method, Method):
            expected = "an object such as EntropyBalancing()"
            raise InputError(t"{Argument('method')} must be {expected}, not {method!r}.")
        check_level_factors(study, method.get_divergence())
        weightings, allows_sparse = {}, method.accepts_sparse_rows(study.has_target_rows)
        for subgroup in study.subgroups:
            if subgroup.is_target:
                ones = make_ones(study.source.get_weights(subgroup.source))
                weightings[subgroup] = Weighting(ones)
                continue
            with study.label_errors(subgroup):
                check_task(task := study.make_task(subgroup, allows_sparse))
                weightings[subgroup] = method.compute_weights(task)
                del task  # frees its matrices before the next subgroup's are built
        return cls(study, repr(method), weightings, call)

    @property
    def reweighted_subgroups(self) -> list[Subgroup]:
        return [subgroup for subgroup in self.weightings if not subgroup.is_target]

    @property
    def notes(self) -> list[str]:
        return [
            Message(t"In {self.study.describe_subgroup(subgroup)}: {note}")
            for subgroup, weighting in self.weightings.items()
            for note in weighting.notes
        ]

    @cached_property
    def diagnostics(self) -> tuple[dict[Any, pd.DataFrame], pd.DataFrame]:
        """Balance tables by key, and the overlap table. Each task's matrices are built once."""
        tables, overlap = {}, []
        for subgroup in self.reweighted_subgroups:
            task = self.study.make_task(subgroup, allows_sparse=True)
            r = self.normalize_weights(subgroup)
            overlap.append(compute_overlap(task, self.weightings[subgroup], r))
            tables[self.get_key(subgroup)] = compute_balance_table(task, r)
            del task  # before the next one is built
        return tables, pd.DataFrame(overlap, pd.Index(list(tables)))

    @cached_property
    def largest_smd(self) -> pd.DataFrame:
        """Each covariate's largest absolute SMD, from the target or between arms."""
        levels: dict[Any, list[pd.DataFrame]] = {}
        for subgroup in self.reweighted_subgroups:
            levels.setdefault(subgroup.level, []).append(
                self.diagnostics[0][self.get_key(subgroup)]
            )
        return compute_largest_smd(levels.values())

    @property
    def negative_count(self) -> int:
        return int(self.diagnostics[1]["negative_weights"].sum())

    @property
    def has_several_arms(self) -> bool:
        """Whether several arms are reweighted, and so can differ more than each from the target."""
        return len({subgroup.group for subgroup in self.reweighted_subgroups}) > 1

    @limit_blas_threads()
    def predict_ratio(self, table: pd.DataFrame, treatment: Any, by: Any) -> Array:
        """Evaluate the final ratio on the rows of `table`, as `Fit.predict_ratio` does."""
        study, design = self.study, self._row_wise_design
        strata = assign_strata(study, table, treatment, by)
        is_linear = all(self.weightings[key].is_linear for key in self.reweighted_subgroups)
        matrix = design.encode_table(table, is_linear and design.prefers_sparse_form(len(table)))
        subgroups = {(subgroup.level, subgroup.group): subgroup for subgroup in self.weightings}
        ratio = np.zeros(len(table))  # which remains 0 at a level that the target lacks
        for stratum, rows in pd.Series(strata).groupby(strata).indices.items():
            level, group = divmod(cast(int, stratum), len(study.groups))
            if subgroup := subgroups.get((study.levels[level], study.groups[group])):
                function = self.weightings[subgroup].ratio_function
                with study.label_errors(subgroup):
                    ratio[rows] = subgroup.level_factor * (
                        function(select_rows(matrix, rows)) if function else 1
                    )
        return ratio

    @cached_property
    def _row_wise_design(self) -> DesignMatrix:
        """The encoding of new rows, after the checks that their ratio is defined."""
        if not all(self.weightings[key].ratio_function for key in self.reweighted_subgroups):
            raise InputError(
                t"predict_ratio is not defined for weights that are learned from the outcome. Pass "
                t"{Argument('method', Minimax())}, or call balance or reweight."
            )
        check_row_wise(self.study, "For predict_ratio")
        return self.study.design.drop_rows()

    def get_key(self, subgroup: Subgroup) -> Any:
        """Return the subgroup's label in results: its group, or (level, group) under `by`."""
        return (subgroup.level, subgroup.group) if self.study.has_levels else subgroup.group

    def compute_weights(self, subgroup: Subgroup) -> Array:
        return self.study.source.get_weights(subgroup.source) * self.weightings[subgroup].ratio

    def normalize_weights(self, subgroup: Subgroup) -> Array:
        weights = self.compute_weights(subgroup)
        return weights / weights.sum()
