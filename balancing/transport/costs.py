"""The distance matrix between two sets of rows, stored or computed in blocks on each read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from balancing.transport.metrics import Metric
from balancing.utils.arrays import Array, Index, make_row_slices
from balancing.utils.memory import fits_in_memory
from balancing.utils.progress import report_progress
from balancing.utils.threads import map_parallel

TILE_ENTRIES = 2**16  # a part of a block that is small enough to stay in cache
_BLOCK_ENTRIES = 2**19
_MIN_BLOCK_ROWS = 8  # with fewer, reading the sources' coordinates dominates a block's time
_MIN_COMPILED_ENTRIES = 2**24  # about the number of distances that amortizes loading numba
_MAX_CHEAP_DIMENSION, _MAX_CHEAP_BYTES = 32, 2**28
_BLOCKS_PER_BATCH, _PAIRS_PER_BATCH = 32, 32


class Costs(ABC):
    """A distance matrix, with a row for each target and a column for each source."""

    shape: tuple[int, int]
    is_thread_safe = True

    @abstractmethod
    def read_rows(self, row_slice: slice) -> tuple[Array, Index]:
        """Return a C-contiguous matrix that contains these rows, and their indices in it."""

    @abstractmethod
    def take_entries(self, rows: Index, columns: Index) -> Array:
        """Return the entry at (rows[k], columns[k]) for each k."""

    @property
    @abstractmethod
    def upper_bound(self) -> float:
        """An upper bound on the entries, at most three times their maximum."""

    @property
    def rows_per_block(self) -> int:
        return max(_MIN_BLOCK_ROWS, _BLOCK_ENTRIES // self.shape[1])

    def read_block(self, row_slice: slice) -> Array:
        """Return the rows of a slice with step 1."""
        matrix, row_indices = self.read_rows(row_slice)
        return matrix[row_indices[0] : row_indices[-1] + 1]

    def map_blocks[R](self, function: Callable[[slice], R], progress_label: str) -> Iterator[R]:
        """Yield `function(row_slice)` for each block in order, holding one batch at a time."""
        row_slices = list(make_row_slices((self.shape[0], 1), self.rows_per_block))
        for start in range(0, len(row_slices), _BLOCKS_PER_BATCH):
            report_progress(f"{progress_label}, {start / len(row_slices):.0%}")
            batch = row_slices[start : start + _BLOCKS_PER_BATCH]
            yield from (map_parallel if self.is_thread_safe else map)(function, batch)


class StoredCosts(Costs):
    """Costs held in memory."""

    def __init__(self, matrix: Array) -> None:
        self._matrix = matrix
        self.shape = matrix.shape

    def read_rows(self, row_slice: slice) -> tuple[Array, Index]:
        return self._matrix, np.arange(*row_slice.indices(self.shape[0]))

    def take_entries(self, rows: Index, columns: Index) -> Array:
        return self._matrix[rows, columns]

    @cached_property
    def upper_bound(self) -> float:
        return float(self._matrix.max())


class ComputedCosts(Costs):
    """Costs computed from the points on each read."""

    def __init__(self, metric: Metric, targets: Array, sources: Array) -> None:
        self._metric, self._targets, self._sources = metric, targets, sources
        self.shape = len(targets), len(sources)
        self.is_thread_safe = isinstance(metric.definition, str)  # a user's function may not be

    def read_rows(self, row_slice: slice) -> tuple[Array, Index]:
        matrix = np.empty((len(self._targets[row_slice]), self.shape[1]))
        self._fill_rows(row_slice, matrix)
        return matrix, np.arange(len(matrix))

    def read_lower_block(self, row_slice: slice) -> Array:
        """Return these rows of a square matrix, up to the column of their last diagonal entry."""
        matrix = np.empty((len(self._targets[row_slice]), min(row_slice.stop, self.shape[1])))
        self._fill_rows(row_slice, matrix)
        return matrix

    def take_entries(self, rows: Index, columns: Index) -> Array:
        # A metric returns all pairwise distances, so take the diagonals of small batches.
        targets, sources = self._targets, self._sources
        diagonals = [
            self._metric(targets[rows[batch]], sources[columns[batch]]).diagonal().copy()
            for batch in make_row_slices((len(rows), 1), _PAIRS_PER_BATCH)
        ]
        return np.concatenate([np.empty(0), *diagonals])

    @cached_property
    def upper_bound(self) -> float:
        # The triangle inequality, through the first source.
        origin, samples = self._sources[:1], (self._targets, self._sources)
        return sum(float(self._metric(origin, points).max()) for points in samples)

    def to_stored(self) -> StoredCosts:
        matrix = np.empty(self.shape)
        list(self.map_blocks(lambda rows: self._fill_rows(rows, matrix[rows]), "distances"))
        return StoredCosts(matrix)

    def _fill_rows(self, row_slice: slice, out: Array) -> None:
        metric, targets = self._metric, self._targets[row_slice]
        if metric.is_norm and self.shape[0] * self.shape[1] >= _MIN_COMPILED_ENTRIES:
            from balancing.transport.compiled_norms import fill_norm_distances

            fill_norm_distances(str(metric.definition), targets.copy(), self._coordinates, out)
        else:
            metric.fill_distances(targets, self._sources[: out.shape[1]], out)

    @cached_property
    def _coordinates(self) -> Array:
        return self._sources.T.copy()


def make_costs(metric: Metric, targets: Array, sources: Array) -> Costs:
    """Choose stored or computed costs from their size, the metric and the available memory.

    A norm in a low dimension is computed nearly as fast as it is read from memory, so it is stored
    only up to `_MAX_CHEAP_BYTES`. Any other metric is stored whenever it fits.
    """
    costs, byte_count = ComputedCosts(metric, targets, sources), 8.0 * len(targets) * len(sources)
    is_cheap = metric.is_norm and sources.shape[1] <= _MAX_CHEAP_DIMENSION
    should_store = (byte_count <= _MAX_CHEAP_BYTES or not is_cheap) and fits_in_memory(byte_count)
    return costs.to_stored() if should_store else costs
