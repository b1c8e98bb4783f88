"""Products of linear, step and hinge functions of single columns."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from balancing.utils.arrays import Array


class Shape(IntEnum):
    LINEAR = 0
    STEP = 1
    HINGE = 2


class Factor(NamedTuple):
    """A function of one column. A step or a hinge is nonzero on one side of its knot."""

    column: int
    shape: Shape = Shape.LINEAR
    knot: float = 0.0
    is_above: bool = True


type Term = tuple[Factor, ...]  # sorted; the empty product is the constant 1


def multiply_term(term: Term, factor: Factor) -> Term:
    return tuple(sorted((*term, factor)))


def evaluate_terms(terms: Sequence[Term], columns: Array, out: Array | None = None) -> Array:
    """Return values of shape (len(terms), n), from covariates of shape (d, n)."""
    factors = {factor: _evaluate_factor(factor, columns) for factor in set().union(*terms)}
    values = np.empty((len(terms), columns.shape[1])) if out is None else out
    for row, term in zip(values, terms, strict=True):
        if len(term) < 2:
            row[:] = factors[term[0]] if term else 1.0
            continue
        np.multiply(factors[term[0]], factors[term[1]], out=row)
        for factor in term[2:]:
            row *= factors[factor]
    return values


def _evaluate_factor(factor: Factor, columns: Array) -> np.ndarray:
    column, shape, knot, is_above = factor
    x = columns[column]
    if shape is Shape.STEP:
        return x > knot if is_above else x <= knot
    if shape is Shape.HINGE:
        return np.maximum(x - knot if is_above else knot - x, 0.0)
    return np.ascontiguousarray(x)
