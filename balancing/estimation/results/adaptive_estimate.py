"""Weights that are learned from each subgroup's outcome."""

from collections.abc import Hashable
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from balancing.errors import Argument, InputError
from balancing.estimation.design import Study, Subgroup
from balancing.estimation.design.duplicates import cluster_duplicates
from balancing.estimation.influence import check_sampling_units
from balancing.estimation.methods import EntropyBalancing, Weighting
from balancing.estimation.methods.augmented import compute_augmented_weights
from balancing.estimation.nuisance.size_limits import check_model_memory
from balancing.estimation.results.call_record import CallRecord
from balancing.estimation.results.weighted_study import WeightedStudy
from balancing.utils.arrays import Array
from balancing.utils.progress import track_items
from balancing.utils.threads import limit_blas_threads


@limit_blas_threads()
def learn_weights(study: Study, y: Array, model: Any, seed: int, call: CallRecord) -> WeightedStudy:
    """Learn each subgroup's weights, with `model` as one more member of the stack."""
    if isinstance(seed, bool) or not isinstance(seed, Integral) or int(seed) < 0:
        raise InputError(t"{Argument('seed')} must be a nonnegative integer, not {seed!r}.")
    if model is not None and not hasattr(model, "get_params"):
        raise InputError(t"{Argument('outcome_model')} must be from scikit-learn, not {model!r}.")
    remedy = t"{Argument('method', EntropyBalancing())}, which needs less"
    for subgroup in study.subgroups:
        check_model_memory(study, subgroup, remedy, stores_features=True)
    study, is_copy = cluster_duplicates(study, y)
    weightings = {item: Weighting(np.ones(len(item.source))) for item in study.subgroups}
    predictions: dict[Hashable, Array] = {}

    def get_sort_key(subgroup: Subgroup) -> tuple[int, str]:
        return -len(subgroup.source), str(subgroup.group)

    # Each level's largest arm is fitted first. Under the ATE the others reuse its predictions.
    reweighted = sorted((item for item in study.subgroups if not item.is_target), key=get_sort_key)
    for subgroup in track_items(reweighted):
        with study.label_errors(subgroup):
            check_sampling_units(study, subgroup)
            task = study.make_in_memory_task(subgroup)
            reused = None if task.source_in_target is None else predictions.get(subgroup.level)
            weighting = compute_augmented_weights(task, y[subgroup.source], reused, model, seed)
        assert weighting.outcome is not None
        predictions.setdefault(subgroup.level, weighting.outcome.summary.predictions)
        weightings[subgroup] = weighting
    for subgroup, weighting in weightings.items():
        if copy_count := int(is_copy[subgroup.source].sum()):
            note = f"{copy_count:,} duplicated rows count as one cluster with the rows they copy."
            weightings[subgroup] = replace(weighting, notes=(*weighting.notes, note))
    return WeightedStudy(study, "augmented minimax weights", weightings, call)
