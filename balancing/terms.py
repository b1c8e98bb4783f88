"""The imbalance terms of a problem, and their restatement on the stacked sources."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from balancing.classes import FunctionClass, Linear
from balancing.classes.empirical import EmpiricalClass
from balancing.classes.term import EmpiricalTerm, TermMap
from balancing.data.samples import Samples
from balancing.data.support import RowGroups
from balancing.data.targets import Target
from balancing.errors import Argument, InputError
from balancing.solvers.constraints import ConstraintBlock, ExactFeatures
from balancing.solvers.units import Units
from balancing.utils.arrays import Array
from balancing.utils.validation import check_instance, validate_matrix


@dataclass(frozen=True, eq=False)
class ImbalanceTerm:
    """The IPM between a target and a linear combination of the reweighted sources.

    The term's signed measure is ν = Q − Σ coefficients[k]·R[k], for a `JointProblem`.

    Example: `ImbalanceTerm(RKHS(), [1, -1])` balances two arms against each other.

    Args:
        function_class: The class over which the term takes its maximum.
        coefficients: A number for each source. They must sum to the target's mass, which is 1 for a
            sample, and 0 without a target.
        target: Rows of shape (m, d), a functional such as `SignedMeasure`, or None for Q = 0.
        exact: Whether to require an IPM of 0, in place of adding it to δ. The class must then be
            `Linear`.
        target_weights: Sampling weights of the target's rows, of shape (m,), at any scale.

    Raises:
        InputError: If an argument has the wrong type, or all coefficients are 0.
    """

    function_class: FunctionClass
    coefficients: Sequence[float]
    target: ArrayLike | Target | None = None
    exact: bool = False
    target_weights: ArrayLike | None = None

    def __post_init__(self) -> None:
        check_instance(self.function_class, FunctionClass, "function_class", "RKHS()")
        check_instance(self.exact, bool | np.bool_, "exact", "True")
        coefficients = validate_matrix(self.coefficients, "coefficients")
        if coefficients.shape[1] != 1 or not coefficients.any():
            expected = "a number for each source, not all of them 0"
            raise InputError(t"{Argument('coefficients')} must be {expected}: {self.coefficients}.")
        object.__setattr__(self, "coefficients", tuple(coefficients[:, 0].tolist()))
        if self.exact and not isinstance(self.function_class, Linear):
            raise InputError(
                t"{Argument('exact')} must be a Linear class, whose features are finitely many, "
                t"not {self.function_class!r}."
            )
        if self.target_weights is not None and isinstance(self.target, Target | None):
            raise InputError(
                t"{Argument('target_weights')} needs a target that is a sample of rows, not "
                t"{self.target!r}."
            )


@dataclass(frozen=True, eq=False)
class BoundTerm:
    """A term on the rows of the sources that it involves.

    Attributes:
        term: The user's term.
        samples: Those rows and the target, whose mass is 1 only after `normalize`.
        term_map: The map from the stacked sources to `samples`, or None for the identity.
    """

    term: ImbalanceTerm
    samples: Samples
    term_map: TermMap | None

    @classmethod
    def from_term(cls, term: ImbalanceTerm, stacked: Samples, table: object) -> Self:
        """Read the term's target. `table` is the first source, which can name the columns."""
        if len(term.coefficients) != stacked.source_count:
            raise InputError(
                t"{Argument('coefficients', list(term.coefficients))} must have one entry for each "
                t"of the {stacked.source_count} sources."
            )
        samples, term_map = stacked, None
        if term.coefficients != (1,):
            if stacked.is_partitioned:
                raise InputError(t"A Dask source needs {Argument('coefficients', [1])}.")
            size = max(map(abs, term.coefficients))
            factors = stacked.expand_to_rows(term.coefficients) / size / stacked.source_shares
            rows = np.flatnonzero(factors)
            samples = stacked.take_rows(rows)
            offset = (1 - math.fsum(term.coefficients) / size) * samples.p[:]
            term_map = TermMap(len(factors), rows, factors[rows], offset, size)
        if term.target is None:
            samples = replace(samples, target=samples.source[:1], q=np.zeros(1))
        elif isinstance(term.target, Target):
            samples = term.target.bind_source(samples, table)
        else:
            samples = samples.read_target(term.target, term.target_weights, table)
        return cls(term, samples, term_map)

    @property
    def has_sample_target(self) -> bool:
        return not isinstance(self.term.target, Target | None)

    @property
    def size(self) -> float:
        """The largest coefficient, by which the term is divided."""
        return 1.0 if self.term_map is None else self.term_map.size

    def compute_source_mass(self) -> float | None:
        """Return the sum of weights that makes ν sum to 0, or None if every sum does."""
        coefficients = np.array(self.term.coefficients)
        total, mass = _sum_exactly(coefficients), 1.0
        if not self.has_sample_target:
            functional = self.samples.functional
            mass = _sum_exactly(self.samples.q[:]) + (functional.mass if functional else 0.0)
        if not total:
            return math.inf if mass else None
        return 1.0 if math.isclose(mass, total, rel_tol=1e-12) else mass / total

    def normalize(self, units: Units, stacked: Samples) -> Self:
        """Express the target in the solvers' units, in which its mass is 1."""
        samples, scale, term_map = self.samples, units.ratio_scale, self.term_map
        if (unit := scale * self.size) != 1:
            functional = samples.functional and samples.functional.rescale(1 / unit)
            samples = replace(samples, q=samples.q / unit, functional=functional)
        if term_map is None and not units.ratio_shift:
            return replace(self, samples=samples)
        if samples.is_partitioned:
            raise InputError(t"A Dask source needs a {Argument('target')} of positive mass.")
        offset = 0.0 if term_map is None else term_map.offset
        measure = samples.p[:] if term_map is None else term_map(stacked.p) - offset
        masses = offset - units.ratio_shift / scale * measure
        return replace(self, samples=samples.add_to_target(masses))

    def bind_class(self, stacked: Samples, labels: Array | None) -> EmpiricalClass:
        """Bind the term's class anew, so that it shares no cache with an earlier result."""
        function_class, samples = self.term.function_class, replace(self.samples)
        if not function_class.supports_partitions:
            samples = samples.load_target()
        if not isinstance(function_class, Linear):
            samples = samples.densify_rows()
        if self.term_map is None:
            return function_class.bind_target(samples, labels)
        inner = function_class.bind_target(samples)
        return EmpiricalTerm(inner, self.term_map, RowGroups(stacked.p))

    def make_constraints(self, name: Argument | str) -> ConstraintBlock:
        """State that the features of an exact term balance. Messages call the term `name`."""
        linear = self.term.function_class
        assert isinstance(linear, Linear)
        columns = linear.standardize_features(self.samples)
        matrix, means = columns.to_matrix(), columns.target_mean
        if self.term_map is not None:
            matrix, means = self.term_map.pull_back(matrix, means)
        return ConstraintBlock(
            matrix,
            means,
            means,
            self.size * columns.scale,
            columns.resolution,
            ExactFeatures(linear, columns.standardize, name),
        )


def _sum_exactly(values: Array) -> float:
    """Return the sum, or 0 if it is within the rounding error of the values."""
    total = math.fsum(values)
    return total if abs(total) > 1e-14 * np.abs(values).sum() else 0.0
