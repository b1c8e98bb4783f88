"""The line search of the Newton solvers, on the negated dual objective.

Along a step, that objective is a convex function f(t). The search uses only derivatives, since
differences of f are lost to rounding near the optimum. Its measure is the relative slope change

    c(t) = (f′(t) − f′(0)) / |f′(0)|,

which is 0 at t = 0, is nondecreasing, and is 1 at the minimizer.

References:
    Nocedal and Wright (2006), Numerical Optimization.
"""

import math

import numpy as np

from balancing.data.matrix import Vector, map_rows
from balancing.divergences import Divergence
from balancing.utils.root_finding import find_root


def find_step_length(
    divergence: Divergence,
    p: Vector,
    dual_values: Vector,
    ratio: Vector,
    direction: Vector,
    descent: float,
    curvature: float = 0.0,
    full_change: float | None = None,
) -> float:
    """Find a step length t in (0, 1] that decreases f.

    Here f(t) is E_P φ*(dual_values + t·direction) plus a quadratic in t. By convexity,
    f(1) − f(0) ≤ (f′(½) + f′(1))/2, so c(½) + c(1) ≤ 1.95 implies the Armijo condition at t = 1. A
    shorter step satisfies 0.6 ≤ c(t) ≤ 1, the Wolfe curvature condition without overshoot.

    Args:
        divergence: The divergence that defines φ*.
        p: Source probabilities, of shape (n,).
        dual_values: The arguments of φ* at t = 0, of shape (n,).
        ratio: φ*′(dual_values), of shape (n,).
        direction: The change in `dual_values` at t = 1, of shape (n,).
        descent: −f′(0), which is positive.
        curvature: The second derivative of the quadratic.
        full_change: c(1), if it is known.
    """
    weighted_direction = p * direction

    def compute_slope_change(length: float) -> float:
        with np.errstate(over="ignore", invalid="ignore"):
            trial_ratio = map_rows(divergence.ratio, dual_values + length * direction)
            increase = float(weighted_direction @ (trial_ratio - ratio)) + length * curvature
        return math.inf if math.isnan(increase) else increase / descent

    full_change = compute_slope_change(1.0) if full_change is None else full_change
    if full_change <= 1 or is_full_step_acceptable(full_change, descent):
        return 1.0
    if full_change <= 1.3 and compute_slope_change(0.5) + full_change <= 1.95:
        return 1.0

    def compute_residual(log_length: float) -> tuple[float, None]:
        change = compute_slope_change(math.exp(log_length)) if log_length else full_change
        return (0.0 if 0.6 <= change <= 1 else math.log(max(change, 1e-300) / 0.85)), None

    initial_step = min(math.log(full_change / 0.85), 2.0)
    return math.exp(find_root(compute_residual, 0.0, initial_step, (-200.0, 0.0), 1e-13).below.x)


def is_full_step_acceptable(slope_change: float, descent: float) -> bool:
    """Return whether c(1) = `slope_change` justifies t = 1 without a line search.

    A small `descent` allows more overshoot: f is then nearly quadratic, and a quadratic decreases
    whenever c(1) < 2.
    """
    return -0.1 <= slope_change <= (1.5 if descent < 1e-3 else 1.001)


def find_initial_dual_value(divergence: Divergence, p: Vector) -> float:
    """Return the dual value, equal in all rows, that gives the least dispersed weights."""
    if divergence.row_count is None:
        return float(divergence.score(np.ones(1))[0])
    return -divergence.find_offset(np.zeros(len(p)), p)
