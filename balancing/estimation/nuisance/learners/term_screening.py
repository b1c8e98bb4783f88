"""Scores of every product of a parent term with one more factor, from histograms of the columns."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from balancing.estimation.nuisance.learners.spline_terms import Term, evaluate_terms
from balancing.utils.arrays import Array, Index


class TermScreen:
    """Quantile bins of covariates of shape (d, n). Each bin's upper edge is a candidate knot.

    Attributes:
        knots: The edges of all columns' bins, in one array.
        offsets: Where each column's bins start in `knots`, and where the last one's end.
    """

    def __init__(self, columns: Array, max_bin_count: int) -> None:
        self._columns, (column_count, row_count) = columns, columns.shape
        edges = [_find_bin_edges(column, max_bin_count) for column in columns]
        self.knots, self.bin_counts = np.concatenate(edges), np.array([len(x) for x in edges])
        self.offsets = np.append(0, self.bin_counts.cumsum())
        bins = np.array(list(map(np.ndarray.searchsorted, edges, columns, strict=True)))
        bins += self.offsets[:-1, None]
        entries = np.ones(bins.size), bins.T.ravel(), np.arange(row_count + 1) * column_count
        self._indicators = sparse.csc_array(entries, shape=(len(self.knots), row_count))
        bin_means = np.bincount(bins.ravel(), columns.ravel()) / np.bincount(bins.ravel())
        self._powers = np.array([np.ones(len(bin_means)), bin_means, bin_means**2])[:, None]
        # A step in a column of two values is its linear function.
        self._has_step = (self.bin_counts > 2).repeat(self.bin_counts)
        self._projections: dict[Term, Array] = {}

    def compute_scores(self, parents: Sequence[Term], residuals: Array) -> Array:
        """Return each product's decrease in the residual sum of squares, of shape (3, k, bins).

        The axes are the factor's `Shape`, the parent and the knot. A product is orthogonalized
        against its parent only, and a hinge also against the parent's product with the column.
        """
        values = evaluate_terms(parents, self._columns)
        if new := [i for i, parent in enumerate(parents) if parent not in self._projections]:
            projections = self._compute_projections(values[new]).swapaxes(0, 1)
            self._projections.update(zip((parents[i] for i in new), projections, strict=True))
        stacked = np.array([self._projections[parent] for parent in parents]).swapaxes(0, 1)
        mean, step_mean, hinge_mean, hinge_slope = stacked[:4]
        (below, below_x), (total, total_x) = self._sum_moments(values * residuals, 2)
        linear = total_x - mean * total
        hinge = self.knots * below - below_x - hinge_mean * total - hinge_slope * linear
        return np.array([linear, below - step_mean * total, hinge]) ** 2 * stacked[4:]

    def find_best_bins(self, scores: Array, columns: Index) -> Index:
        """Return the bin of highest score in each row of `scores`, among those of its column."""
        bins = self.offsets[columns, None] + np.arange(self.bin_counts.max())
        bins = np.minimum(bins, self.offsets[columns + 1, None] - 1)
        return bins[:, 0] + scores[np.arange(len(scores))[:, None], bins].argmax(axis=1)

    def _compute_projections(self, values: Array) -> Array:
        """Return four regression coefficients and three inverse norms, weighted by `values`²."""
        (below, below_x, below_xx), (total, total_x, total_xx) = self._sum_moments(values**2, 3)
        total, knots = np.maximum(total, 1e-100), self.knots
        min_squared_norm = 1e-6 * total

        def invert_norm(squared_norm: Array) -> Array:
            return 1 / np.where(squared_norm > min_squared_norm, squared_norm, np.inf)

        mean, step_mean = total_x / total, below / total
        linear = invert_norm(total_xx - mean * total_x)
        step = invert_norm(below * (1 - step_mean)) * self._has_step
        hinge_sum = knots * below - below_x
        hinge_x = knots * below_x - below_xx - mean * hinge_sum
        hinge_square = knots**2 * below - 2 * knots * below_x + below_xx
        hinge = invert_norm(hinge_square - hinge_sum**2 / total - hinge_x**2 * linear)
        return np.array([mean, step_mean, hinge_sum / total, hinge_x * linear, linear, step, hinge])

    def _sum_moments(self, weights: Array, count: int) -> tuple[Array, Array]:
        """Sum weights·xʲ for each j < `count`: up to each knot, and over the knot's column.

        `weights` has shape (k, n), and both sums have shape (count, k, bins).
        """
        histogram = np.ascontiguousarray((self._indicators @ weights.T).T)
        cumulative = (histogram * self._powers[:count]).cumsum(axis=2)
        ends = cumulative.take(self.offsets[1:] - 1, axis=2)
        starts = np.zeros(ends.shape)
        starts[..., 1:] = ends[..., :-1]
        cumulative -= starts.repeat(self.bin_counts, axis=2)
        return cumulative, (ends - starts).repeat(self.bin_counts, axis=2)


def _find_bin_edges(column: Array, max_count: int) -> Array:
    values = np.sort(column)
    if len(distinct := _drop_repeats(values)) <= max_count:
        return distinct
    return _drop_repeats(values[np.arange(1, max_count + 1) * len(values) // max_count - 1])


def _drop_repeats(values: Array) -> Array:
    """Return the distinct entries of a sorted vector."""
    return np.concatenate([values[:1], values[1:][values[1:] > values[:-1]]])
