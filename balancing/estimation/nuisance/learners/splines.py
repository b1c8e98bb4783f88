"""Adaptive regression splines: a sparse sum of steps, hinges, polynomials and interactions.

References:
    Friedman (1991), Multivariate adaptive regression splines.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from balancing.estimation.nuisance.learners.spline_terms import (
    Factor,
    Shape,
    Term,
    evaluate_terms,
    multiply_term,
)
from balancing.estimation.nuisance.learners.stepwise import select_regressors
from balancing.estimation.nuisance.learners.term_screening import TermScreen
from balancing.estimation.nuisance.size_limits import sample_evenly, sample_training_rows
from balancing.utils.arrays import Array

_MAX_DEGREE, _MAX_ROUND_COUNT, _MAX_BIN_COUNT = 3, 15, 255
_PARENT_COUNT, _LINEAR_PARENT_COUNT, _PRODUCT_COUNT = 25, 6, 40  # in each round
_INTERACTION_PENALTY = 0.3  # for each further factor, relative to the first
_MAX_LEVERAGE, _MAX_QUANTILE_ROWS = 10.0, 2000
_SHAPES = tuple(Shape)
_HAS_KNOT = np.array([[[shape is not Shape.LINEAR]] for shape in Shape])

type _ScoreTables = dict[int, tuple[Array, Array]]  # a column's distinct values, and their scores


@dataclass(frozen=True, eq=False)
class Splines:
    terms: list[Term]
    coefficients: Array
    center: Array  # the terms' means
    root: Array  # root·root′ is the inverse of their centered Gram matrix

    @classmethod
    def fit(cls, x: Array, y: Array) -> Self:
        rows = sample_training_rows(len(y))
        return cls.from_columns(np.ascontiguousarray(x[rows].T), y[rows])

    @classmethod
    def from_columns(cls, columns: Array, y: Array) -> Self:
        """Fit to every row of covariates of shape (d, n)."""
        terms, coefficients = _TermSearch(columns, y - y.mean()).find_terms()
        values = evaluate_terms(terms, columns).T
        center = values.mean(axis=0)
        return cls(terms, coefficients, center, np.linalg.inv(np.linalg.qr(values - center, "r")))

    def predict(self, x: Array) -> Array:
        return self.coefficients @ self._evaluate_basis(x)

    def compute_features(self, x: Array) -> Array:
        return self._evaluate_basis(x).T * self.coefficients

    def _evaluate_basis(self, x: Array) -> Array:
        """Return the centered terms, of shape (k, n), scaled down in rows of excessive leverage.

        A term that few training rows support can be enormous elsewhere. Clipping terms one by one
        would undo the cancellation between correlated ones.
        """
        values = evaluate_terms(self.terms, x.T)
        values -= self.center[:, None]
        whitened = self.root.T @ values
        values /= np.sqrt(np.maximum(np.einsum("ij,ij->j", whitened, whitened) / _MAX_LEVERAGE, 1))
        return values


@dataclass(frozen=True, eq=False)
class RankSplines:
    """`Splines` of the columns' normal scores, which suit skewed columns."""

    scores: _ScoreTables  # of the columns in `splines.terms`
    splines: Splines

    @classmethod
    def fit(cls, x: Array, y: Array) -> Self:
        from scipy.special import ndtri

        sample = x[sample_evenly(len(x), _MAX_QUANTILE_ROWS)]
        scores: _ScoreTables = {}
        for column in range(x.shape[1]):
            values, counts = np.unique(sample[:, column], return_counts=True)
            scores[column] = values, ndtri((counts.cumsum() - counts / 2) / len(sample))
        rows = sample_training_rows(len(y))
        splines = Splines.from_columns(_compute_scores(scores, x[rows]).T, y[rows])
        return cls({f.column: scores[f.column] for term in splines.terms for f in term}, splines)

    def predict(self, x: Array) -> Array:
        return self.splines.predict(_compute_scores(self.scores, x))

    def compute_features(self, x: Array) -> Array:
        return self.splines.compute_features(_compute_scores(self.scores, x))


def _compute_scores(scores: _ScoreTables, x: Array) -> Array:
    """Return the normal scores of the columns in `scores`, and 0 in the others."""
    values = np.zeros(x.shape, order="F")
    for column, table in scores.items():
        values[:, column] = np.interp(x[:, column], *table)
    return values


class _TermSearch:
    """Alternates between screening all extensions of the best terms, and stepwise selection."""

    def __init__(self, columns: Array, y: Array) -> None:
        self._columns, self._y = columns, y
        self._bin_count = min(_MAX_BIN_COUNT, int(2 * len(y) ** 0.5) + 1)
        self._screen = TermScreen(columns, self._bin_count)
        self._linear_terms = [(Factor(column),) for column in range(len(columns))]

    def find_terms(self) -> tuple[list[Term], Array]:
        """Return the terms, most important first, and their coefficients."""
        terms: list[Term] = []
        y, coefficients = self._y, np.zeros(0)
        residuals, values, last_criterion = y, np.empty((0, len(y))), math.inf
        for _ in range(_MAX_ROUND_COUNT):
            if residuals @ residuals <= 1e-10 * (y @ y):
                break
            proposed = self._propose_terms(terms[:_PARENT_COUNT], residuals)
            candidates = [term for term in dict.fromkeys([*terms, *proposed]) if term]
            rows = np.empty((len(candidates) + 1, len(y)))
            rows[: len(terms)], new_values, rows[-1] = values, rows[len(terms) : -1], y
            evaluate_terms(candidates[len(terms) :], self._columns, out=new_values)
            new_values -= new_values.mean(axis=1, keepdims=True)
            penalties = self._compute_penalties(*_count_factors(candidates))
            selection = select_regressors(rows, penalties, len(terms))
            order = np.argsort(-selection.importances, kind="stable")
            indices, coefficients = selection.indices[order], selection.coefficients[order]
            terms, values = [candidates[i] for i in indices], rows[indices]
            residuals = y - coefficients @ values
            criterion = len(y) * math.log(residuals @ residuals + 1e-300) + penalties[indices].sum()
            if not terms or criterion > last_criterion - 3:
                break
            last_criterion = criterion
        return terms, coefficients

    def _compute_penalties(self, degrees: Array, knot_counts: Array) -> Array:
        """Return the χ² that each term must explain, which grows with its alternatives."""
        degree_factors = 1 + _INTERACTION_PENALTY * (degrees - 1)
        column_penalties = (2 + 2 * math.log(len(self._columns))) * degree_factors
        knot_penalties = math.log(self._bin_count) * np.sqrt(knot_counts)
        return column_penalties + knot_penalties

    def _propose_terms(self, terms: list[Term], residuals: Array) -> Iterator[Term]:
        """Yield the divisors of `terms`, and the best products of a parent with one more factor."""
        divisors = [term[:i] + term[i + 1 :] for term in terms for i in range(len(term))]
        yield from divisors
        # Columns can interact without a main effect, which the residuals' second moments reveal.
        moments = np.abs((self._columns * residuals) @ self._columns.T).max(axis=1)
        linear = [self._linear_terms[j] for j in np.argsort(-moments)[:_LINEAR_PARENT_COUNT]]
        extensible = [term for term in terms if len(term) < _MAX_DEGREE]
        parents = list(dict.fromkeys([(), *extensible, *divisors, *linear]))
        for parent, column, shape, knot in self._find_best_products(parents, residuals):
            factors: Term = self._linear_terms[column]
            yield from (parent, factors)
            if shape is not Shape.LINEAR:
                factors = Factor(column, shape, knot, True), Factor(column, shape, knot, False)
                yield factors[:1]
            elif parent and self._screen.bin_counts[column] == 2:
                factors = tuple(Factor(column, Shape.STEP, knot, side) for side in (True, False))
            for factor in factors:
                yield multiply_term(parent, factor)

    def _find_best_products(
        self, parents: list[Term], residuals: Array
    ) -> Iterator[tuple[Term, int, Shape, float]]:
        """Yield each product's parent, column, shape and knot, which is the lowest if linear."""
        screen = self._screen
        scores = screen.compute_scores(parents, residuals)
        degrees, knot_counts = _count_factors(parents)
        penalties = self._compute_penalties(degrees + 1, knot_counts + _HAS_KNOT)
        gains = np.maximum.reduceat(scores, screen.offsets[:-1], axis=2).swapaxes(1, 2) / penalties
        best = np.argsort(-gains, axis=None)[:_PRODUCT_COUNT]
        shapes, columns, indices = np.unravel_index(best, gains.shape)
        knots = screen.knots[screen.find_best_bins(scores[shapes, indices], columns)]
        products = indices.tolist(), columns.tolist(), shapes.tolist(), knots.tolist()
        for index, column, shape, knot in zip(*products, strict=True):
            yield parents[index], column, _SHAPES[shape], knot


def _count_factors(terms: list[Term]) -> Array:
    """Return each term's number of factors and of knots, in an array of shape (2, len(terms))."""
    knot_counts = [len([x for x in term if x.shape is not Shape.LINEAR]) for term in terms]
    return np.array([list(map(len, terms)), knot_counts])
