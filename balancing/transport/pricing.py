"""Pricing: the solver's only pass over all the costs, which renews the candidate list.

An edge's reduced cost is potential[source] + mu * cost - potential[target], and the plan is optimal
when none is negative. The targets are assigned to a few groups in round-robin order, and each
source keeps its edge of minimum reduced cost into each group; likewise for each target. That is
nearly as good as keeping a node's k best edges, always includes its best one, and is branch-free.
"""

import math
from typing import NamedTuple

import numpy as np

from balancing.errors import Argument
from balancing.transport.costs import Costs
from balancing.utils.arrays import Array, Index
from balancing.utils.compilation import get_implementation, mark_jitable
from balancing.utils.memory import check_memory
from balancing.utils.progress import report_progress
from balancing.utils.threads import map_parallel

# The mean number of candidates per node in each half of the list. More candidates mean fewer
# pricing passes but slower pivot rounds.
_SHORT_LIST_DEGREE, _LONG_LIST_DEGREE = 3.0, 10.0
_MIN_LONG_LIST_PAIRS = 5000  # pairs per node above which pricing takes longer than pivoting
_BYTES_PER_EDGE = 40  # including the forest and the blocks of costs, amortized
_MIN_PARALLEL_PAIRS = 500_000
_MAX_LANES = 256  # a row is read in chunks of this length, which is enough to vectorize


class Edges(NamedTuple):
    """Arrays with one entry for each edge. Target j is node n + j of the forest."""

    source: Index
    target: Index
    cost: Array


class CandidateList(NamedTuple):
    """The best edges of each source, followed by those of each target."""

    edges: Edges
    best_targets: Index  # (target groups, n): a view of the first part of `edges.target`
    best_sources: Index  # (m, source groups): a view of the last part of `edges.source`

    # Work arrays, with a row for each group of targets.
    min_reduced_costs: Array  # for each source
    lane_minima: Array  # for each lane k, of potential + mu * cost over sources ≡ k mod lane count


def make_candidate_list(n: int, m: int) -> CandidateList:
    """Make a list for n sources and m targets in which every edge has infinite cost."""
    lane_count = min(n, _MAX_LANES)
    degree = _LONG_LIST_DEGREE if n * m >= _MIN_LONG_LIST_PAIRS * (n + m) else _SHORT_LIST_DEGREE
    edges_per_source = min(m, 2 * math.ceil((n + m) * degree / n / 2))
    edges_per_target = min(lane_count, math.ceil((n + m) * degree / m))
    split = edges_per_source * n
    edge_count = split + edges_per_target * m
    job = f"Transport between {n:,} and {m:,} distinct rows"
    samples = t"{Argument('source')} or {Argument('target')}"
    remedy = t"Pass fewer rows as {samples}, or Linear as {Argument('function_class')}."
    check_memory(_BYTES_PER_EDGE * edge_count, job, remedy)
    source, target = np.zeros(edge_count, np.intp), np.full(edge_count, n, np.intp)
    source[:split] = np.tile(np.arange(n), edges_per_source)
    target[split:] = np.repeat(np.arange(n, n + m), edges_per_target)
    edges = Edges(source, target, np.full(edge_count, np.inf))
    best_targets, best_sources = target[:split].reshape(-1, n), source[split:].reshape(m, -1)
    work_arrays = np.empty((edges_per_source, n)), np.empty((edges_per_source, lane_count))
    return CandidateList(edges, best_targets, best_sources, *work_arrays)


def price_edges(
    candidates: CandidateList, costs: Costs, potentials: Array, mu: float, progress_label: str
) -> None:
    """Replace the candidates with the edges of minimum reduced cost at `potentials`."""
    m, group_count = costs.shape[0], len(candidates.best_targets)
    price = get_implementation(price_rows)

    def price_group(row_slice: slice) -> None:
        price(candidates, row_slice.start, *costs.read_rows(row_slice), potentials, mu)

    candidates.min_reduced_costs.fill(math.inf)
    stride = group_count * costs.rows_per_block
    is_parallel = costs.is_thread_safe and math.prod(costs.shape) >= _MIN_PARALLEL_PAIRS
    for start in range(0, m, stride):
        report_progress(f"{progress_label}, {start / m:.0%}")
        first_rows = range(start, min(start + group_count, m))
        groups = [slice(first_row, start + stride, group_count) for first_row in first_rows]
        list((map_parallel if is_parallel else map)(price_group, groups))


def find_nearest_sources(candidates: CandidateList) -> tuple[Index, Array]:
    """Return the source and the cost of each target's minimum-cost candidate."""
    sources = candidates.best_sources
    costs = candidates.edges.cost[candidates.best_targets.size :].reshape(sources.shape)
    indices = np.arange(len(costs)), costs.argmin(axis=1)
    return sources[indices], costs[indices]


@mark_jitable
def price_rows(
    candidates: CandidateList, start: int, block: Array, rows: Index, potentials: Array, mu: float
) -> None:
    """Price one group's targets from row `start` on, whose costs are `block[rows]`.

    Different groups write to disjoint memory, so they can be priced in parallel.
    """
    group_count, n = candidates.best_targets.shape
    group, edge_costs = start % group_count, candidates.edges.cost
    for index, block_row in enumerate(rows):
        row, costs = start + index * group_count, block[block_row]
        best_sources = candidates.best_sources[row]
        _scan_row(candidates, group, costs, n + row, potentials, mu)
        _select_sources(candidates.lane_minima[group], best_sources, costs, potentials, mu)
        first_edge = candidates.best_targets.size + row * len(best_sources)
        for source_group, source in enumerate(best_sources):
            edge_costs[first_edge + source_group] = costs[source]
    for source, target in enumerate(candidates.best_targets[group]):
        row_offset = target - n - start
        if 0 <= row_offset < group_count * len(rows):
            edge_costs[group * n + source] = block[rows[row_offset // group_count], source]


@mark_jitable
def _scan_row(
    candidates: CandidateList, group: int, row: Array, target: int, potentials: Array, mu: float
) -> None:
    """Update each source's best target in `group` from one row of costs, and set `lane_minima`."""
    lane_minima, target_potential = candidates.lane_minima[group], potentials[target]
    group_minima, best_targets = candidates.min_reduced_costs[group], candidates.best_targets[group]
    for lane in range(len(lane_minima)):
        lane_minima[lane] = math.inf
    for start in range(0, len(row), len(lane_minima)):
        costs, source_potentials = row[start : start + len(lane_minima)], potentials[start:]
        minima, targets = group_minima[start:], best_targets[start:]
        for lane in range(len(costs)):
            price = source_potentials[lane] + mu * costs[lane]
            reduced_cost = price - target_potential
            old_minimum, old_target = minima[lane], targets[lane]
            # Loading first and adding zero keep LLVM from masking the stores, which is slow on AMD.
            lane_minima[lane] = min(lane_minima[lane], price) + 0.0
            minima[lane] = min(old_minimum, reduced_cost)
            targets[lane] = target if reduced_cost < old_minimum else old_target


@mark_jitable
def _select_sources(
    lane_minima: Array, best_sources: Index, row: Array, potentials: Array, mu: float
) -> None:
    """In each group of lanes, find the minimum and then the source that attains it."""
    for group in range(len(best_sources)):
        source, minimum = group, math.inf
        for lane in range(group, len(lane_minima), len(best_sources)):
            if lane_minima[lane] < minimum:
                source, minimum = lane, lane_minima[lane]
        while potentials[source] + mu * row[source] > minimum:
            source += len(lane_minima)
        best_sources[group] = source
