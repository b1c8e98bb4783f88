"""The common shift of a tree's potentials at which its supply equals its demand."""

import math

from balancing.divergences import chi_squared, kl
from balancing.transport.forest import EPSILON, Forest
from balancing.transport.supply_curve import (
    UNDERFLOW_SCORE,
    SupplyCurve,
    find_segment,
    get_parameters,
)
from balancing.utils.arrays import Index
from balancing.utils.compilation import mark_jitable

_MAX_ITERATIONS = 200


@mark_jitable
def find_potential_shift(forest: Forest, nodes: Index, curve: SupplyCurve) -> float:
    """Solve in closed form on successive segments of the curve, safeguarded by bisection."""
    if (curve.is_kl or curve.is_by_node) and _is_idle(forest, nodes, curve):
        max_potential = -math.inf
        for node in nodes:
            max_potential = max(max_potential, forest.potential[node])
        return curve.idle_potential - max_potential
    shift, lower, upper = 0.0, -math.inf, math.inf
    for _ in range(_MAX_ITERATIONS):
        step, min_step, max_step = _solve_on_segment(forest, nodes, curve, shift)
        if min_step <= step <= max_step:
            return shift + step
        if step > max_step:
            lower = shift + max_step
        else:
            upper = shift + min_step
        shift += step
        if not lower < shift < upper:
            shift = _split_bracket(lower, upper)
        if not lower < shift < upper:
            break
    return shift


@mark_jitable
def _is_idle(forest: Forest, nodes: Index, curve: SupplyCurve) -> bool:
    """Return whether the tree has no demand and only lower bounds of 0, so its ratios are 0."""
    for node in nodes:
        if forest.demand[node] > 0 or get_parameters(curve, node)[2] != 0:
            return False
    return True


@mark_jitable
def _split_bracket(lower: float, upper: float) -> float:
    if upper == math.inf:
        return lower + abs(lower) + 1
    if lower == -math.inf:
        return upper - abs(upper) - 1
    return (lower + upper) / 2


@mark_jitable
def _solve_on_segment(
    forest: Forest, nodes: Index, curve: SupplyCurve, shift: float
) -> tuple[float, float, float]:
    """Return the step from `shift` that balances the tree if no source changes segment.

    Also return the minimum and maximum steps for which none does. A source is free if it is not on
    a plateau. KL's ratios are computed relative to the largest one, to avoid overflow.

    KL with unequal variances has no closed form. Its step is Newton's on the logarithm of the
    supply, and the minimum and maximum steps are 0 until that has converged.
    """
    reference = _find_max_score(forest, nodes, curve, shift) if curve.is_kl else 0.0
    min_step, max_step = -math.inf, math.inf
    total_demand = total_slope = 0.0
    demand_sum = supply_sum = (0.0, 0.0)
    for node in nodes:
        probability, net_demand = forest.probability[node], forest.demand[node]
        total_demand += net_demand
        if probability > 0:
            potential = forest.potential[node]
            is_plateau, value, slope, to_start, to_end = find_segment(curve, node, potential, shift)
            min_step, max_step = max(min_step, to_start), min(max_step, to_end)
            if is_plateau:
                net_demand -= probability * value
            else:
                if curve.is_kl:
                    ratio = kl.compute_ratio(value, math, reference)
                    slope *= ratio
                else:
                    ratio = chi_squared.compute_ratio(value)
                total_slope += probability * slope
                supply_sum = add_compensated(supply_sum, probability * ratio)
        demand_sum = add_compensated(demand_sum, net_demand)

    # The demand that the free sources must meet, and their supply at `shift`.
    demand, supply = demand_sum[0] + demand_sum[1], supply_sum[0] + supply_sum[1]
    rounding_error = 4 * EPSILON * total_demand
    step_toward_zero = min(max(-shift, min_step), max_step)
    if total_slope > 0 and not curve.is_kl:
        step = chi_squared.compute_score(demand - supply) / total_slope  # φ′ is linear
    elif demand < -rounding_error:
        step = -math.inf
    elif total_slope == 0:
        step = math.inf if demand > rounding_error else step_toward_zero
    else:
        if total_demand == 0:
            log_residual = UNDERFLOW_SCORE - reference
        else:
            log_residual = kl.compute_shift(max(demand, rounding_error / 4), supply, reference)
        step = log_residual * (supply / total_slope if curve.is_by_node else curve.min_variance)
        if demand <= rounding_error:  # any step that makes the free supply negligible is valid
            step = min(step, step_toward_zero)
        newton_error = abs(log_residual * step) / curve.min_variance
        if curve.is_by_node and newton_error > EPSILON and shift + step != shift:
            return step, 0.0, 0.0
    return step, min_step, max_step


@mark_jitable
def _find_max_score(forest: Forest, nodes: Index, curve: SupplyCurve, shift: float) -> float:
    """Return the largest argument of φ*′ among the free sources."""
    maximum = -math.inf
    for node in nodes:
        if forest.probability[node] > 0:
            is_plateau, value, _, _, _ = find_segment(curve, node, forest.potential[node], shift)
            if not is_plateau:
                maximum = max(maximum, value)
    return maximum


@mark_jitable
def add_compensated(total: tuple[float, float], term: float) -> tuple[float, float]:
    """Add `term` to a sum stored as (rounded value, rounding error), using Knuth's TwoSum.

    References:
        Ogita, Rump and Oishi (2005), Accurate sum and dot product.
    """
    rounded_sum = total[0] + term
    rounded_term = rounded_sum - total[0]
    error = (total[0] - (rounded_sum - rounded_term)) + (term - rounded_term)
    return rounded_sum, total[1] + error
