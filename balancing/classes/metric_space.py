"""The Lipschitz class on points in an arbitrary metric space."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from balancing.classes.empirical import DualFunction, IPMValue, PointwiseClass
from balancing.data.matrix import Vector
from balancing.data.support import Support
from balancing.transport.costs import ComputedCosts, Costs, make_costs
from balancing.transport.envelopes import Envelope, compute_c_transforms, compute_minorant
from balancing.transport.fixed_marginals import solve_transport
from balancing.transport.metrics import Metric
from balancing.transport.shortlist import Shortlist
from balancing.utils.arrays import Array, Index
from balancing.utils.statement import Statement

if TYPE_CHECKING:
    import cvxpy as cp

# Peak memory of cvxpy with Clarabel.
_PROGRAM_BYTES_PER_PAIR = 2000

# W₁(ν⁺, ν⁻), the indices of the points with ν > 0, and the Kantorovich potentials on them.
type _TransportSolution = tuple[float, Index, Array]


@dataclass(frozen=True, eq=False)
class TransportPlan:
    """A sparse transport plan, whose cost is an upper bound on W₁."""

    sources: Index  # indices into the source's points
    targets: Index  # indices into `EmpiricalLipschitz.targets`, followed by the source's points
    flows: Array


class EmpiricalLipschitz(PointwiseClass):
    """`Lipschitz` on two samples. Functions extend to other rows by McShane's formula.

    References:
        McShane (1934), Extension of range of functions.
    """

    keeps_weights_nonnegative = True

    def __init__(self, support: Support, metric: Metric, radius: float) -> None:
        super().__init__(support)
        self.metric, self.radius = metric, radius
        self.targets = np.flatnonzero(support.q)  # the indices of the target's points
        self.has_signed_target = bool(support.q.min() < 0)
        distances = metric(support.points[:1], support.points)
        self._diameter_bound = 2 * float(distances.max())
        self._length_scale = float(distances.mean()) or 1.0
        self.scale = radius * self._length_scale
        self._is_signed = True
        self._last_solution: tuple[Array, _TransportSolution] | None = None

    @cached_property
    def costs(self) -> Costs:
        """The distances from each target point to each source point."""
        points = self.support.points
        return make_costs(self.metric, points[self.targets], points[: self.support.source_count])

    def build_cvxpy_form(self, signed: bool) -> EmpiricalLipschitz:
        """If r and q are nonnegative, the programs need only arcs from source to target points."""
        cvxpy_form = copy.copy(self)
        cvxpy_form._is_signed = signed or self.has_signed_target
        return cvxpy_form

    def compute_ipm(self, r: Vector, measurement_cache: TransportPlan | None = None) -> IPMValue:
        nu, plan = self.support.compute_imbalance(r), measurement_cache
        cost = self._get_transport(nu)[0] if plan is None else self._bound_cost(plan, nu)
        return IPMValue(self.radius * cost, cost / self._length_scale)

    def compute_witness(self, r: Vector) -> DualFunction:
        _, indices, potentials = self._get_transport(self.support.compute_imbalance(r))
        return self._make_envelope(self.support.points[indices], self.radius * potentials, 1.0)

    def make_function(self, coefficients: Array, norm: float) -> DualFunction:
        if not self._is_signed:
            return self.extend_from_source(coefficients[: self.support.source_count], norm)
        return self._make_envelope(self.support.points, coefficients, norm)

    def extend_from_source(
        self, values: Array, norm: float, shortlist: Shortlist | None = None
    ) -> DualFunction:
        """Maximize a function in norm·F on the target, subject to f ≤ `values` on the source.

        A double c-transform over the source-target costs makes it Lipschitz on all pairs. A
        `shortlist` of `costs` makes it cheaper, without changing the result.
        """
        slope = norm * self.radius
        transforms = shortlist.compute_c_transforms(values, slope) if shortlist else None
        target_values, source_values = transforms or compute_c_transforms(self.costs, values, slope)
        anchors = self.support.points[self.targets]
        envelope = Envelope(self.metric, anchors, target_values, slope, float(values.min()))
        target_mean = float(self.support.q[self.targets] @ target_values)
        return DualFunction(source_values, target_mean, norm, envelope)

    def extend_from_signed_source(self, values: Array, norm: float) -> DualFunction:
        """Return the largest function in norm·F that is at most `values` on the source.

        `extend_from_source` also lowers f on the source, which reduces the dual value if weights
        can be negative. This one reads the pairs of source points instead.
        """
        slope, anchors = norm * self.radius, self.support.points[: self.support.source_count]
        source_values = compute_minorant(self.metric, anchors, values, slope)
        target_values, _ = compute_c_transforms(self.costs, values, slope)
        negated = Envelope(self.metric, anchors, -values, slope, -np.inf)
        target_mean = float(self.support.q[self.targets] @ target_values)
        return DualFunction(source_values, target_mean, norm, negated, extension_scale=-1.0)

    def build_ipm(self, moments: cp.Expression) -> Statement:
        import cvxpy as cp

        incidence, lengths = self._build_incidence_matrix()
        flows = cp.Variable(len(lengths))
        return Statement(lengths @ flows, [flows >= 0, incidence.T @ flows == moments])

    def build_ball(self, radius: cp.Expression) -> Statement:
        import cvxpy as cp

        incidence, lengths = self._build_incidence_matrix()
        values = cp.Variable(len(self.support.q))
        return Statement(values, [incidence @ values <= radius * lengths, values[0] == 0])

    def _compute_intercepts(self) -> None:
        return None

    def extend_values(self, points: Array, values: Array) -> Envelope:
        return Envelope(self.metric, points, values, self.radius, float(values.min()))

    def describe_infeasibility(self, r: Vector) -> str:
        cause = "some target rows are at a positive distance from the source rows available to them"
        return f"{cause}, or have a negative coefficient" if self.has_signed_target else cause

    def _make_envelope(self, anchors: Array, values: Array, norm: float) -> DualFunction:
        """Return the smallest function in norm·F that is at least `values` on `anchors`."""
        envelope = Envelope(self.metric, anchors, values, norm * self.radius, -np.inf)
        return self._make_function_from_values(envelope(self.support.points), norm, envelope)

    def _build_incidence_matrix(self) -> tuple[Any, Array]:
        """Return the sparse map from f to f(head) − f(tail), and the normalized arc lengths."""
        tails, heads, lengths = self._list_arcs()
        if not len(tails):
            tails = heads = np.zeros(1, np.intp)
            lengths = np.full(1, self._length_scale)
        incidence = self._build_indicators(heads) - self._build_indicators(tails)
        return incidence, lengths / self._length_scale

    def _list_arcs(self) -> tuple[Index, Index, Array]:
        """Return the tails, heads and lengths of the arcs that have a Lipschitz constraint."""
        points = self.support.points
        heads = np.arange(len(points)) if self._is_signed else self.targets
        tail_count = len(points) if self._is_signed else self.support.source_count
        size = float(_PROGRAM_BYTES_PER_PAIR) * tail_count * len(heads)
        advice = " for Lipschitz under χ² or KL; otherwise use RKHS or Linear, or fewer rows"
        self._check_program_memory(size, f"{tail_count:,} × {len(heads):,} pairs of rows", advice)
        i, tails = np.nonzero(heads[:, None] != np.arange(tail_count))
        return tails, heads[i], self.metric(points[heads], points[:tail_count])[i, tails]

    def _bound_cost(self, plan: TransportPlan, nu: Array) -> float:
        """Bound W₁ by the plan's cost plus diameter × the mass that it leaves unmatched."""
        flows = np.maximum(plan.flows, 0.0)
        residual = nu + np.bincount(plan.sources, flows, len(nu))
        heads = np.append(self.targets, np.arange(self.support.source_count))[plan.targets]
        residual -= np.bincount(heads, flows, len(nu))
        is_target, points = plan.targets < len(self.targets), self.support.points
        lengths = self.costs.take_entries(plan.targets[is_target], plan.sources[is_target])
        plan_cost = flows[is_target] @ lengths
        if not is_target.all():
            costs, edges = ComputedCosts(self.metric, points, points), ~is_target
            plan_cost += flows[edges] @ costs.take_entries(heads[edges], plan.sources[edges])
        return float(plan_cost + self._diameter_bound * np.abs(residual).sum() / 2)

    def _get_transport(self, nu: Array) -> _TransportSolution:
        """Cache the last solution, since the IPM and its witness are often needed together."""
        cached = self._last_solution
        if cached is None or not np.array_equal(cached[0], nu):
            cached = self._last_solution = nu, self._solve_transport(nu)
        return cached[1]

    def _solve_transport(self, nu: Array) -> _TransportSolution:
        positive, negative = np.flatnonzero(nu > 0), np.flatnonzero(nu < 0)
        if not len(positive) or not len(negative):
            return 0.0, np.zeros(1, np.intp), np.zeros(1)
        points = self.support.points
        costs = make_costs(self.metric, points[positive], points[negative])
        cost, potentials = solve_transport(costs, -nu[negative], nu[positive], self._length_scale)
        return cost, positive, potentials
