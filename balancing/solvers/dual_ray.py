"""The proof that a bound on the IPM is infeasible, from a dual function of a large norm."""

import numpy as np

from balancing.classes.empirical import RowFunction
from balancing.errors import InfeasibleError
from balancing.solvers.certificate import Certificate
from balancing.solvers.problem_data import ProblemData


class DualRayError(InfeasibleError):
    """An internal error whose `delta_min` is only a lower bound, which `function` proves."""

    function: RowFunction


def check_dual_ray(data: ProblemData, certificate: Certificate) -> None:
    """Raise if the dual value of IPM ≤ δ exceeds the dispersion of all weights.

    By weak duality, D + ‖g‖·(IPM − δ) is at least that value, which gives the bound on δ_min.
    Nonnegative weights also give g a mean of at most its maximum, which can be a tighter bound.
    """
    g = certificate.pair.function
    excess = certificate.dual - data.divergence.compute_dispersion_bound(data.samples.p)
    if g.norm and np.min(data.divergence.domain[0]) >= 0:
        range_excess = g.target_mean - float(g.source_values.max())
        excess = max(excess, range_excess - certificate.formulation.value * g.norm)
    # The margin is above the rounding error of the dual value, which grows with g.
    if g.norm and excess > 1 + 1e-9 * g.norm * data.empirical_class.scale:
        bound = data.units.restore_ipm(certificate.formulation.value + excess / g.norm)
        error = DualRayError(f"delta_min is at least {bound:.9g}.", bound)
        error.function = g.make_callable()
        raise error
