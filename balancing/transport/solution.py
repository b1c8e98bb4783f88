"""The result of a transport solver."""

from dataclasses import dataclass

from balancing.transport.shortlist import Shortlist
from balancing.utils.arrays import Array, Index


@dataclass(frozen=True)
class TransportSolution:
    """A sparse transport plan, and the dual solution that certifies it.

    Attributes:
        ratio: The mass leaving each source divided by its probability, of shape (n,). It is the
            divergence's `ratio` at `potentials`, up to a constant if the divergence differs by row.
        potentials: The sources' dual variables, of shape (n,). The potential of target j is
            min(potentials + mu * C[j]).
        sources: The source index of each edge of the plan.
        targets: The target index of each edge, or m + k for an edge into source k.
        flows: The mass on each edge.
        cost: <C, plan>.
        tree_labels: The tree of each source, of shape (n,). A tree's total supply is fixed, and its
            potentials have fixed differences, under small changes of the sources' costs.
        shortlist: Edges among which the c-transform of `potentials` can be computed, if any.
    """

    ratio: Array
    potentials: Array
    sources: Index
    targets: Index
    flows: Array
    cost: float
    tree_labels: Index
    shortlist: Shortlist | None = None
