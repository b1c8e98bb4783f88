"""A combination of classes, flattened into parts on common groups of rows.

A part is a class that is not itself a combination or a term. A leaf is a part whose squared IPM is
quadratic, or one feature of a part with the 1-norm or the max-norm, whose IPM is a maximum or a sum
over its features.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np

from balancing.classes.combination import EmpiricalCombination
from balancing.classes.empirical import DualFunction, EmpiricalClass
from balancing.classes.feature_space import DUAL_NORM, FeatureSpaceClass
from balancing.classes.kernel_space import EmpiricalRKHS
from balancing.classes.term import EmpiricalTerm, TermMap
from balancing.data.support import RowGroups
from balancing.solvers.mixture.norm_tree import NormNode, NormTree
from balancing.solvers.problem_data import ProblemData, make_row_labels
from balancing.utils.arrays import Array, Index
from balancing.utils.memory import check_memory


@dataclass(frozen=True, eq=False)
class Part[C: EmpiricalClass]:
    """The IPM factor·`function_class`(`term_map`(r)), where None is the identity map."""

    function_class: C
    factor: float
    term_map: TermMap | None

    @property
    def leaf_count(self) -> int:
        function_class = self.function_class
        is_polyhedral = (
            isinstance(function_class, FeatureSpaceClass) and function_class.coef_norm != 2
        )
        return len(cast(FeatureSpaceClass, function_class).ipm_per_std) if is_polyhedral else 1

    def locate_rows(self) -> tuple[Index, Array]:
        """Return each stacked row's group in the class and its coefficient, or (0, 0) if absent."""
        groups, term_map = self.function_class.groups, self.term_map
        own_indices = groups.group_indices
        if own_indices is None:
            own_indices = np.arange(len(groups.probabilities))
        if term_map is None:
            return own_indices, np.ones(len(own_indices))
        indices, coefficients = np.zeros(term_map.row_count, np.intp), np.zeros(term_map.row_count)
        indices[term_map.rows], coefficients[term_map.rows] = own_indices, term_map.coefficients
        return indices, coefficients


def iterate_parts(
    node: EmpiricalClass, factor: float = 1.0, term_map: TermMap | None = None
) -> Iterator[Part[Any]]:
    """Yield the parts of `node` from left to right."""
    if isinstance(node, EmpiricalTerm):
        yield from iterate_parts(node.inner, factor * node.term_map.size, node.term_map)
    elif isinstance(node, EmpiricalCombination):
        for child in node.parts:
            yield from iterate_parts(child, factor * node.factor, term_map)
    else:
        yield Part(node, factor, term_map)


class Decomposition:
    """The parts of `data.empirical_class`, with the features of all parts side by side.

    Attributes:
        kernel_parts: The parts that have a Gram matrix.
        kernel_leaves: The index of each of those among the leaves.
        features: The standardized features of the other parts, of shape (rows, features).
        target_means: The value of features′·r at which they balance.
        ipm_per_std: For each feature, its leaf's IPM for an imbalance of 1 in it.
        feature_leaves: For each feature, the index of its leaf.
    """

    def __init__(self, data: ProblemData) -> None:
        self._data, self._parts = data, list(iterate_parts(data.empirical_class))
        self.tree = NormTree(_build_norm(data.empirical_class))
        self.kernel_parts: list[Part[EmpiricalRKHS]] = []
        self.kernel_leaves: list[int] = []
        self._feature_parts: list[Part[FeatureSpaceClass]] = []
        self.leaf_count, self.feature_leaves = 0, np.empty(0, np.intp)
        for part in self._parts:
            if isinstance(part.function_class, EmpiricalRKHS):
                self.kernel_parts.append(part)
                self.kernel_leaves.append(self.leaf_count)
            else:
                self._feature_parts.append(part)
                leaves = np.arange(len(part.function_class.ipm_per_std)) % part.leaf_count
                self.feature_leaves = np.append(self.feature_leaves, self.leaf_count + leaves)
            self.leaf_count += part.leaf_count
        self._stack_features()

    def _stack_features(self) -> None:
        row_count, count = len(self._data.samples.p), len(self.feature_leaves)
        subject = f"A combination of classes with {count:,} features on {row_count:,} rows"
        check_memory(24.0 * row_count * count, subject, "Use fewer features, or a lower rank.")
        self.features = np.empty((row_count, count))
        self.target_means, self.ipm_per_std = np.empty(count), np.empty(count)
        for part, columns in self._iterate_feature_slices():
            function_class = part.function_class
            values = function_class.groups.expand_to_rows(function_class.features.to_array())
            means = function_class.features.target_mean
            if part.term_map is not None:
                values, means = part.term_map.pull_back(values, means)
            self.features[:, columns], self.target_means[columns] = values, means
            self.ipm_per_std[columns] = part.factor * function_class.ipm_per_std

    def _iterate_feature_slices(self) -> Iterator[tuple[Part[FeatureSpaceClass], slice]]:
        stop = 0
        for part in self._feature_parts:
            start, stop = stop, stop + len(part.function_class.ipm_per_std)
            yield part, slice(start, stop)

    @cached_property
    def groups(self) -> RowGroups:
        """The rows that no part, constraint or divergence distinguishes."""
        data, p = self._data, self._data.samples.p
        pooled = [x for x in self._parts if x.function_class.groups.group_indices is not None]
        if not pooled:
            return RowGroups(p)
        keys = [key for part in pooled for key in part.locate_rows()]
        groups = RowGroups(p[:1], np.zeros(len(p), np.intp)).split_by_labels(np.transpose(keys), p)
        if len(groups.probabilities) == len(p):
            return RowGroups(p)
        labels = make_row_labels(data.divergence, data.constraints)
        labels = self.features if labels is None else np.hstack([self.features, labels])
        return groups.split_by_labels(labels, p)

    def combine_functions(self, kernel_functions: list[DualFunction], beta: Array) -> DualFunction:
        """Add a function for each kernel part and the features' function with coefficients β."""
        functions: dict[EmpiricalClass, DualFunction] = {
            part.function_class: part.function_class.make_function(beta[columns])
            for part, columns in self._iterate_feature_slices()
        }
        functions.update(
            zip((x.function_class for x in self.kernel_parts), kernel_functions, strict=True)
        )
        return _combine_functions(self._data.empirical_class, functions)


def nest_caches(node: EmpiricalClass, caches: dict[EmpiricalClass, object]) -> object:
    """Return the measurement cache of `node`, from those of its parts."""
    if isinstance(node, EmpiricalTerm):
        return nest_caches(node.inner, caches)
    if isinstance(node, EmpiricalCombination):
        return [nest_caches(child, caches) for child in node.parts]
    return caches.get(node)


def _build_norm(node: EmpiricalClass) -> NormNode:
    if isinstance(node, EmpiricalTerm):
        return _build_norm(node.inner)
    if isinstance(node, EmpiricalCombination):
        children = [_build_norm(child) for child in node.parts]
        return NormNode(node.norm_order, children)
    if isinstance(node, FeatureSpaceClass) and node.coef_norm != 2:
        return NormNode(DUAL_NORM[node.coef_norm], [NormNode()] * len(node.ipm_per_std))
    return NormNode()


def _combine_functions(
    node: EmpiricalClass, functions: dict[EmpiricalClass, DualFunction]
) -> DualFunction:
    if isinstance(node, EmpiricalTerm):
        return node.pull_back_function(_combine_functions(node.inner, functions))
    if isinstance(node, EmpiricalCombination):
        return node.add_functions([_combine_functions(child, functions) for child in node.parts])
    return functions[node]
