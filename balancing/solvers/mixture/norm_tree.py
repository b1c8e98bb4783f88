"""A nested norm N(δ) of the leaves' IPMs δ, written as a mixture Σ c·δ² of their squares.

For shares θ ≥ 0 that sum to 1,

    (Σ δ)² = min over θ of Σ δ² / θ,        (max δ)² = max over θ of Σ θ·δ².

So a leaf's coefficient c is a product of 1/θ or θ along its path. Only the root can be a 2-norm,
which needs no shares.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from balancing.utils.arrays import Array


@dataclass(frozen=True)
class NormNode:
    """The norm of order 1, 2 or ∞ of `children`, or a leaf if there are none."""

    order: float = 1
    children: Sequence[NormNode] = ()

    def iterate_operands(self, order: float) -> Iterator[NormNode]:
        """Yield the nodes whose norm of this `order` is this node."""
        if len(self.children) == 1 or (self.children and self.order == order):
            for child in self.children:
                yield from child.iterate_operands(order)
        else:
            yield self


class NormTree:
    """The sums, maxima and leaves below a root of order 2, in preorder.

    Attributes:
        is_quadratic: Whether N² is the sum of the leaves' squares, so that every c is 1.
    """

    def __init__(self, root: NormNode) -> None:
        self._children: list[list[int]] = []
        self._is_sum: list[bool] = []
        self._roots = [self._add_node(node) for node in root.iterate_operands(2)]
        self._leaves = [index for index, children in enumerate(self._children) if not children]
        self._branches = [index for index, children in enumerate(self._children) if children]
        self.is_quadratic = not self._branches
        self._build_constraints()

    def _add_node(self, node: NormNode) -> int:
        index, children = len(self._children), list[int]()
        self._children.append(children)
        self._is_sum.append(bool(node.children) and node.order == 1)
        if node.children:
            children += [self._add_node(child) for child in node.iterate_operands(node.order)]
        return index

    def _build_constraints(self) -> None:
        """State that the dual norm of the leaves' μ is at most the 2-norm of `_root_bounds`·x.

        The variables x are μ, followed by upper bounds on the dual norms of the nodes. The terms
        of a sum have the bound of the sum, and the bounds within a maximum add up to at most its
        own. The constraints are `_constraints`·x ≥ 0, of which the first say ±μ ≤ bound.
        """
        leaf_count, branches = len(self._leaves), self._branches
        maxima = [index for index in branches if not self._is_sum[index]]
        owners = self._roots + [child for index in maxima for child in self._children[index]]
        variables = np.eye(leaf_count + len(owners))
        norms, bounds = variables[:leaf_count], np.zeros((len(self._children), len(variables)))
        bounds[owners] = variables[leaf_count:]
        for index in branches:
            if self._is_sum[index]:
                bounds[self._children[index]] = bounds[index]
        self._root_bounds, leaf_bounds = bounds[self._roots], bounds[self._leaves]
        budgets = [bounds[index] - bounds[self._children[index]].sum(axis=0) for index in maxima]
        self._constraints = np.vstack([leaf_bounds - norms, leaf_bounds + norms, *budgets])
        self._owners = owners

    def compute_norm(self, values: Array, is_dual: bool = False) -> float:
        """Return N(`values`), or the dual norm, in which sums and maxima are exchanged."""
        return float(np.linalg.norm(self._evaluate_nodes(values, is_dual)[self._roots]))

    def _evaluate_nodes(self, leaf_values: Array, is_dual: bool) -> Array:
        values = np.zeros(len(self._children))
        values[self._leaves] = leaf_values
        for index in reversed(self._branches):
            children = values[self._children[index]]
            values[index] = children.max() if self._is_sum[index] == is_dual else children.sum()
        return values

    def make_coefficients(self, ipms: Array) -> Array:
        """Return the c of shares that are optimal for `ipms` in a sum, and equal in a maximum."""
        ipms, values = self._evaluate_nodes(ipms, is_dual=False), np.ones(len(self._children))
        for index in self._branches:
            children = self._children[index]
            factors = ipms[index] / ipms[children] if self._is_sum[index] else 1 / len(children)
            values[children] = values[index] * factors
        return values[self._leaves]

    def solve_model(
        self, ipms: Array, norms: Array, hessian: Array, gap: float
    ) -> tuple[Array, Array]:
        """Minimize N² / 2 + D, if the leaves' IPMs are linear in their dual norms μ.

        The model δ = ipms − hessian·(μ − norms) is the gradient of a concave quadratic, from which
        the dual problem subtracts half the squared dual norm of μ. The result is the point of that
        quadratic program's central path whose duality gap is `gap`. So c is finite and positive,
        and leaves that balance the same feature exactly share its multiplier within their bounds.

        Args:
            ipms: The leaves' current IPMs, of about unit norm.
            norms: The leaves' current dual norms, in the same units.
            hessian: A positive semidefinite matrix of shape (leaves, leaves).
            gap: A positive number.

        Returns:
            Upper bounds on each leaf's δ and μ. The quotient of the second by the first is c.
        """
        count, matrix = len(ipms), self._constraints
        x = np.append(norms, self._evaluate_nodes(norms, is_dual=True)[self._owners])
        quadratic = self._root_bounds.T @ self._root_bounds
        gradient = quadratic @ x
        quadratic[:count, :count], gradient[:count] = hessian, -ipms
        barrier = gap / len(matrix)
        slacks, multipliers = _find_central_point(quadratic, gradient, matrix, matrix @ x, barrier)
        upper, lower = slice(count), slice(count, 2 * count)
        return multipliers[upper] + multipliers[lower], (slacks[upper] + slacks[lower]) / 2


def _find_central_point(
    hessian: Array, gradient: Array, matrix: Array, offsets: Array, barrier: float
) -> tuple[Array, Array]:
    """Minimize ½·x′·hessian·x + gradient′·x − barrier·Σ log(matrix·x + offsets).

    This is a primal-dual interior-point method from an infeasible start.

    Returns:
        The slacks matrix·x + offsets and their multipliers, which are always positive.
    """
    x, slacks, multipliers = np.zeros(len(gradient)), offsets + 1.0, np.ones(len(offsets))
    infeasibility, centering = 1.0, 0.1
    for _ in range(50):
        products = slacks * multipliers
        if not infeasibility and np.abs(products - barrier).max() < 1e-2 * barrier:
            break
        weights = multipliers / slacks
        target = max(centering * products.mean(), barrier) / slacks
        system = hessian + (matrix.T * weights) @ matrix
        system.flat[:: len(x) + 1] *= 1 + 2e-15
        rhs = (target + weights * infeasibility) @ matrix - gradient - hessian @ x
        x_step = np.linalg.solve(system, rhs)
        slack_step = matrix @ x_step - infeasibility
        multiplier_step = target - multipliers - weights * slack_step
        decrease = -min((slack_step / slacks).min(), (multiplier_step / multipliers).min())
        length = 0.999 / max(decrease, 0.999)
        x += length * x_step
        slacks += length * slack_step
        multipliers += length * multiplier_step
        infeasibility *= 1 - length
        centering = min(max((1 - length) ** 2, 0.01), 0.5)
    return slacks, multipliers
