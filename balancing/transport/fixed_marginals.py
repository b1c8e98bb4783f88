"""Optimal transport between two fixed marginals."""

import math

from balancing.divergences import ChiSquared
from balancing.errors import ConvergenceError
from balancing.transport.costs import Costs
from balancing.transport.envelopes import compute_c_transforms
from balancing.transport.forest_solver import ForestSolver
from balancing.utils.arrays import Array
from balancing.utils.progress import track_stage

# POT's network simplex needs no compiler, but it stores every pair and cannot be interrupted.
_MAX_POT_PAIRS = 2**20
_GAP_TOLERANCE = 1e-7  # relative to `cost_scale`; a user's metric may have only half precision


def solve_transport(
    costs: Costs, supply: Array, demand: Array, cost_scale: float
) -> tuple[float, Array]:
    """Solve the transportation problem.

    Args:
        costs: The cost matrix, of shape (m, n).
        supply: The sources' positive masses, of shape (n,).
        demand: The targets' positive masses, of shape (m,), with the same sum as `supply`.
        cost_scale: A typical entry of `costs`.

    Returns:
        The minimum cost, and the targets' optimal potentials, of shape (m,).

    Raises:
        ConvergenceError: If the solver stops before the optimum.

    References:
        Bonneel, van de Panne, Paris and Heidrich (2011), Displacement interpolation using
        Lagrangian mass transport.
    """
    # Both solvers have absolute tolerances, so masses and costs are normalized.
    mass = float(demand.sum())
    solve = _solve_with_pot if math.prod(costs.shape) <= _MAX_POT_PAIRS else _solve_with_forest
    cost, potentials = solve(costs, supply / supply.sum(), demand / mass, cost_scale)
    return mass * cost, potentials


def _solve_with_pot(costs: Costs, p: Array, q: Array, scale: float) -> tuple[float, Array]:
    import ot

    _, log = ot.emd(q, p, costs.read_block(slice(None)) / scale, numItermax=2**62, log=True)
    if log["warning"]:
        raise ConvergenceError(f"POT did not solve the transport problem: {log['warning']}")
    return scale * float(log["cost"]), scale * log["u"]


@track_stage("Optimal transport")
def _solve_with_forest(costs: Costs, p: Array, q: Array, scale: float) -> tuple[float, Array]:
    solution = ForestSolver(costs, p, q, ChiSquared()).solve_fixed_marginals(scale)
    potentials = scale * (solution.potentials - solution.potentials.min())
    target_potentials, source_potentials = compute_c_transforms(costs, potentials, 1.0)
    gap = (solution.cost - float(q @ target_potentials - p @ source_potentials)) / scale
    if not abs(gap) <= _GAP_TOLERANCE:
        raise ConvergenceError(f"The transport solver did not converge: gap={gap:.2g}.", gap)
    return solution.cost, target_potentials
