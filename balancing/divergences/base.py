"""The interface of a divergence, and the quantities derived from its formulas."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from balancing.data.matrix import Vector, map_rows
from balancing.errors import Argument, InputError
from balancing.utils.arrays import Array, Index
from balancing.utils.root_finding import find_root
from balancing.utils.statement import Statement

if TYPE_CHECKING:
    import cvxpy as cp

_MAX_SIGNED_DISPERSION = 1e13  # above this, the mean of signed weights is lost to cancellation

_TYPICAL_SPREAD = 30.0  # of the dual values of rows with positive weights
_HUGE_RATIO = 2.0**200  # φ(w) / w has reached its limit here, if that is finite
_DUAL_VALUE_TOLERANCE = 1e-5  # relative to `estimate_dual_scale`

_PRIMAL_MEMBERS, _DUAL_MEMBERS = ("domain", "phi"), ("conjugate", "ratio")
_DERIVED_MEMBERS = "score", "curvature", "evaluate_phi", "evaluate_conjugate", "find_offset"
_DELEGATED_MEMBERS = "has_derivatives", "has_ratio_formula", "compute_ratio_interval"


class Divergence(ABC):
    """D(w) = E_P φ(w), for a convex φ with φ(1) = 0.

    A subclass defines `phi` and, if it is bounded, `domain`. By default `conjugate` and `ratio` are
    derived from those. The structured solvers need `ratio`, `score` and `curvature`, and a φ that
    is smooth and strictly convex. A subclass of a built-in divergence inherits no formula that
    depends on one that it overrides.

    References:
        Bruns-Smith and Feller (2022), Outcome Assumptions and Duality Theory for Balancing Weights.
    """

    def __init_subclass__(cls, **keywords: object) -> None:
        super().__init_subclass__(**keywords)
        if get_builtin_class(cls) is Divergence:
            return
        if has_override(cls, _PRIMAL_MEMBERS + _DUAL_MEMBERS):
            stale = _DUAL_MEMBERS if has_override(cls, _PRIMAL_MEMBERS) else ()
            for name in (*stale, *_DERIVED_MEMBERS, *_DELEGATED_MEMBERS):
                if not has_override(cls, (name,)):
                    setattr(cls, name, getattr(Divergence, name))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    @property
    def domain(self) -> tuple[Any, Any]:
        """The lower and upper bounds on the ratio. Only `Bounded` can give a bound for each row."""
        return -math.inf, math.inf

    @property
    def row_count(self) -> int | None:
        """The length of the parameters that differ by row, or None if there are none."""
        return None

    def take_rows(self, indices: Index | slice) -> Self:
        """Return the divergence of these rows."""
        return self

    @abstractmethod
    def phi(self, w: cp.Expression) -> cp.Expression:
        """Build φ(w), elementwise. The caller adds the constraints of `domain`.

        Args:
            w: Ratios, of shape (n,).

        Returns:
            A convex expression of shape (n,).
        """

    def conjugate(self, s: cp.Expression) -> cp.Expression | Statement:
        """Build φ*(s), the maximum of s·w − φ(w) over w in `domain`, elementwise.

        Args:
            s: Dual values, of shape (n,).

        Returns:
            A convex expression of shape (n,), or a `Statement` whose minimum over its auxiliary
            variables is φ*(s). The default is the support function of φ's epigraph.
        """
        from balancing.divergences.cvxpy_forms import build_conjugate

        self.validate_formulas()
        return build_conjugate(self.phi, self.domain, s, self.estimate_dual_scale())

    def ratio(self, s: Array) -> Array:
        """Compute φ*′(s), the ratio that attains the conjugate, elementwise.

        Args:
            s: Dual values, of shape (n,).

        Returns:
            Ratios of shape (n,), which are infinite where φ* is infinite. If several attain the
            conjugate, any of them. The default is a numerical search, with about 7 digits.
        """
        from balancing.divergences.numeric_conjugate import maximize_conjugate

        return maximize_conjugate(self.phi, self.domain, s)[1]

    def score(self, w: Array) -> Array:
        """Compute φ′(w), the inverse of `ratio`, elementwise.

        Args:
            w: Ratios in `domain`, of shape (n,).

        Returns:
            Dual values of shape (n,).

        Raises:
            NotImplementedError: If the subclass does not define it.
        """
        raise NotImplementedError

    def curvature(self, w: Array) -> Array:
        """Compute φ*″(s) at the s for which φ*′(s) = w, elementwise.

        Args:
            w: Ratios in `domain`, of shape (n,).

        Returns:
            The derivatives of `ratio`, of shape (n,), which are 0 at a bound.

        Raises:
            NotImplementedError: If the subclass does not define it.
        """
        raise NotImplementedError

    @property
    def has_ratio_formula(self) -> bool:
        """Whether `ratio` is defined, and so is accurate to rounding error."""
        return type(self).ratio is not Divergence.ratio

    @property
    def has_derivatives(self) -> bool:
        """Whether `ratio`, `score` and `curvature` are defined."""
        names = "ratio", "score", "curvature"
        return all(getattr(type(self), name) is not getattr(Divergence, name) for name in names)

    def validate_formulas(self) -> None:
        """Raise InputError if a custom `phi` or `domain` does not define a divergence."""
        if has_override(type(self), _PRIMAL_MEMBERS):
            from balancing.divergences.cvxpy_forms import validate_phi

            validate_phi(self.phi, self.domain, type(self).__name__)

    def validate_rows(self) -> None:
        """Raise InputError if the parameters of the rows leave the dispersion without a minimum."""
        if self.row_count is None:
            return
        lower, upper = (np.broadcast_to(bound, self.row_count) for bound in self.domain)
        fixed_ratios = np.clip(1.0, lower, upper)
        if len(rows := np.flatnonzero(np.isinf(self.evaluate_phi(fixed_ratios)))):
            raise InputError(
                t"{Argument('divergence')} is infinite at the only ratio that its bounds allow in "
                t"{len(rows)} rows. To exclude those rows, give them sampling weight 0."
            )
        min_offset, max_offset = _compute_offset_limits(np.zeros(1), *self._bound_dual_values())
        if min_offset > max_offset:
            raise InputError(
                t"{Argument('divergence')} has no minimum: φ grows linearly, and more slowly than "
                t"the differences between {Argument('costs')}. Reduce those, or bound the ratio."
            )

    def evaluate_phi(self, w: Array) -> Array:
        """Evaluate `phi` on an array. Built-in divergences use NumPy, to avoid importing cvxpy."""
        import cvxpy as cp

        with np.errstate(divide="ignore"):
            return np.asarray(self.phi(cp.Constant(w)).value)

    def evaluate_conjugate(self, s: Array) -> Array:
        """Evaluate `conjugate` on an array, or maximize numerically if it has no closed form.

        s·ratio(s) − φ(ratio(s)) is no substitute: with it, a wrong `ratio` would be certified.
        """
        import cvxpy as cp

        from balancing.divergences.cvxpy_forms import evaluate_statement
        from balancing.divergences.numeric_conjugate import maximize_conjugate

        if type(self).conjugate is not Divergence.conjugate:
            statement = Statement.from_expression(self.conjugate(cp.Constant(s)))
            if (values := evaluate_statement(statement)) is not None:
                return values
        return maximize_conjugate(self.phi, self.domain, s)[0]

    def compute_unique_ratio(self, s: Array) -> Array:
        """Compute `ratio`, with NaN where it is infinite or `s` does not determine it."""
        lower, upper = self.compute_ratio_interval(s)
        return np.where(np.isfinite(lower) & np.isclose(lower, upper, 1e-6, 1e-6), lower, math.nan)

    @np.errstate(all="ignore")
    def compute_ratio_interval(self, s: Array) -> tuple[Array, Array]:
        """Return the least and the greatest ratio that attain φ*(s), for an `s` from a solver.

        They differ where φ has a linear piece whose slope is `s`, to within a solver's accuracy.
        `ratio` jumps there, so its increase around `s` barely grows with the radius.
        """
        w = self.ratio(s)
        if not has_override(type(self)):  # The built-in φ are strictly convex.
            return w, w
        radius = _DUAL_VALUE_TOLERANCE * self.estimate_dual_scale()
        far_lower, lower, upper, far_upper = (self.ratio(s + c * radius) for c in (-16, -1, 1, 16))
        is_steep = upper - lower > 1e-4 * (1 + np.abs(w))
        is_jump = is_steep & (far_upper - far_lower <= 2 * (upper - lower))
        return np.where(is_jump, lower, w), np.where(is_jump, upper, w)

    @np.errstate(all="ignore")
    def estimate_dual_scale(self) -> float:
        """Return the variation of φ′ around w = 1, averaged over rows: the unit of dual values."""
        size = self.row_count or 1
        lower, upper = (np.broadcast_to(bound, size) for bound in self.domain)
        for radius in 4.0 ** np.arange(10):  # φ may be linear near 1.
            center = np.clip(1.0, lower, upper)
            left, right = np.maximum(lower, center - radius), np.minimum(upper, center + radius)
            step = (right - left) / 4
            first, middle, last = (self.evaluate_phi(left + index * step) for index in (1, 2, 3))
            change = first - 2 * middle + last
            if (is_curved := change > 1e-12 * (np.abs(first) + np.abs(last))).any():
                return float(np.mean((2 * change / step)[is_curved]))
        return 1.0

    def compute_dispersion(self, w: Vector, p: Vector) -> float:
        """Return E_P φ(w)."""
        return float(p @ map_rows(self.evaluate_phi, w))

    def find_offset(self, g: Vector, p: Vector) -> float:
        """Return the λ that minimizes λ + E_P φ*(g − λ), at which E_P ratio(g − λ) crosses 1."""
        min_g, max_g = float(g.min()), float(g.max())
        limits, width = (-math.inf, math.inf), 0.0
        if not self.has_derivatives:
            # If `ratio` jumps, the root is often at a limit, and otherwise takes a bisection.
            limits, width = (
                _compute_offset_limits(g[:], *self._bound_dual_values()),
                1e-13 * (max_g - min_g),
            )
            if limits[0] > limits[1]:
                return sum(limits) / 2
        # φ*(max g − λ) stays finite as λ grows, and can cost a cvxpy evaluation to check.
        extremes, finite_from = np.array([max_g]) if self.row_count is None else g[:], math.inf
        tolerance = 1e-14 if self.has_ratio_formula else 1e-8

        def compute_residual(offset: float) -> tuple[float, None]:
            nonlocal finite_from
            with np.errstate(all="ignore"):
                residual = 1 - float(p @ map_rows(self.ratio, g - offset))
                if residual < math.inf and offset < finite_from and self.has_ratio_formula:
                    if math.inf in self.evaluate_conjugate(extremes - offset):
                        return -math.inf, None
                    finite_from = offset
            return (0.0 if abs(residual) <= tolerance else residual), None

        start, spread = float(p @ g), max_g - min_g
        if self.has_derivatives and self.row_count is None and self.domain == (0, math.inf):
            # Under a strong penalty most weights are 0, and the others have g near its maximum.
            start, spread = max(start, max_g - _TYPICAL_SPREAD), min(spread, _TYPICAL_SPREAD)
        return find_root(compute_residual, start, 1 + spread, limits, width).nearest.x

    @np.errstate(all="ignore")
    def _bound_dual_values(self) -> tuple[Array, Array]:
        """Return the ends of the domain of φ*, which are the slopes of φ at w = ∓∞."""
        slopes = []
        for bound, end in zip(self.domain, (-math.inf, math.inf), strict=True):
            is_unbounded = np.broadcast_to(bound == end, self.row_count or 1)
            w = np.where(is_unbounded, math.copysign(_HUGE_RATIO, end), 1.0)
            slope = self.evaluate_phi(w) / w if is_unbounded.any() else w
            slopes.append(np.where(is_unbounded & ~np.isnan(slope), slope, end))
        return slopes[0], slopes[1]

    def compute_dispersion_bound(self, p: Vector) -> float:
        """Return an upper bound on the dispersion. A dual value above it proves infeasibility."""
        if self.row_count is not None:
            return self._bound_row_dispersion(p[:])
        lower, upper = self.domain
        min_probability = float(p.min())
        if lower == -math.inf:
            # E_P w = 1, so an upper bound on the other ratios implies a lower bound on each.
            lower = upper - (upper - 1) / min_probability
            if not -math.sqrt(_MAX_SIGNED_DISPERSION) < lower:
                return _MAX_SIGNED_DISPERSION
        upper = min(upper, lower + (1 - lower) / min_probability)
        if upper <= 1 or lower >= 1:
            return float(self.evaluate_phi(np.ones(1))[0])
        # By convexity, the dispersion is maximal when every ratio is at a bound.
        upper_probability = (1 - lower) / (upper - lower)
        probabilities = np.array([1 - upper_probability, upper_probability])
        with np.errstate(all="ignore"):
            return self.compute_dispersion(np.array([lower, upper]), probabilities)

    def _bound_row_dispersion(self, p: Array) -> float:
        """Bound each row's φ by its chord, and put all the free mass on the steepest chord."""
        lower, upper = (np.broadcast_to(bound, p.shape) for bound in self.domain)
        with np.errstate(all="ignore"):
            lower = np.fmax(lower, upper - (p @ upper - 1) / p)
            if not -math.sqrt(_MAX_SIGNED_DISPERSION) < lower.min():
                return _MAX_SIGNED_DISPERSION
            free_mass = max(1 - float(p @ lower), 0.0)
            upper = np.minimum(upper, lower + free_mass / p)
            at_lower = self.evaluate_phi(lower)
            slopes = ((self.evaluate_phi(upper) - at_lower) / (upper - lower))[upper > lower]
            bound = float(p @ at_lower + (free_mass * slopes.max() if len(slopes) else 0.0))
        return math.inf if math.isnan(bound) else bound

    def project_ratio(self, w: Vector, p: Vector) -> Vector:
        """Move nearly feasible ratios into `domain` and to E_P w = 1."""
        lower, upper = self.domain
        w = w.clip(lower, upper)
        # Unlike 1 − p′w, this has no rounding error from Σp, which a weak penalty would not cover.
        residual = float(p @ (1 - w))
        if abs(residual) <= 1e-15 or not math.isfinite(residual):
            return w
        # Ratios at a bound stay there, unless the others cannot absorb the residual.
        is_nonnegative = self.row_count is None and (lower, upper) == (0, math.inf)
        slack = w if is_nonnegative else np.minimum(np.minimum(w - lower, upper - w), 1 + np.abs(w))
        if p @ slack < abs(residual):
            slack = np.minimum(upper - w if residual > 0 else w - lower, 1.0)
        return (w + slack * (residual / (float(p @ slack) or 1.0))).clip(lower, upper)


def _compute_offset_limits(g: Array, lower: Array, upper: Array) -> tuple[float, float]:
    """Return the range of λ for which lower ≤ g − λ ≤ upper, with a margin for rounding."""
    margin = 2e-15
    min_offsets = g + margin * np.abs(g) - upper * (1 - margin * np.sign(upper))
    max_offsets = g - margin * np.abs(g) - lower * (1 + margin * np.sign(lower))
    return float(min_offsets.max()), float(max_offsets.min())


def get_builtin_class(cls: type[Divergence]) -> type[Divergence]:
    """Return the first class in the MRO of `cls` that this package defines."""
    return next(base for base in cls.__mro__ if base.__module__.startswith(f"{__package__}."))


def has_override(cls: type[Divergence], names: tuple[str, ...] = ()) -> bool:
    """Return whether `cls` overrides its built-in base in `names`, by default in any formula."""
    base = get_builtin_class(cls)
    names = names or _PRIMAL_MEMBERS + _DUAL_MEMBERS + _DERIVED_MEMBERS
    return any(getattr(cls, name) is not getattr(base, name) for name in names)
