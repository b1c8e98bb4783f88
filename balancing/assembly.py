"""The reduction of any problem to one source of mass 1, with one class and one divergence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from balancing.classes.combination import EmpiricalCombination
from balancing.classes.empirical import EmpiricalClass
from balancing.classes.linear import Linear, bind_zero_class
from balancing.data.functionals import Derivative
from balancing.data.samples import Samples
from balancing.data.support import RowGroups
from balancing.divergences import ChiSquared, Divergence
from balancing.divergences.row_parameters import RowParameters
from balancing.divergences.wrapper import DivergenceWrapper
from balancing.errors import Argument, InputError, redirect_warnings
from balancing.solvers.constraints import LinearConstraints
from balancing.solvers.problem_data import ProblemData, make_row_labels
from balancing.solvers.units import Units
from balancing.terms import BoundTerm
from balancing.utils.arrays import Array
from balancing.utils.validation import check_instance

_DIVERGENCE = Argument("divergence")


@dataclass(frozen=True, eq=False)
class ProblemInputs:
    """A validated problem in the solvers' units, before any work on its function classes.

    Attributes:
        terms: The terms that are not exact.
        term_norm: The order of the norm that combines their IPMs, or None for a `Problem`.
    """

    samples: Samples
    terms: Sequence[BoundTerm]
    term_norm: float | None
    divergence: Divergence
    divergence_name: str
    constraints: LinearConstraints
    units: Units
    has_direct_terms: bool

    @classmethod
    def from_terms(
        cls,
        samples: Samples,
        terms: Sequence[BoundTerm],
        term_norm: float | None,
        divergence: Divergence | Sequence[Divergence],
        constraints: object,
    ) -> Self:
        """Normalize the terms on the stacked sources `samples`, and the other arguments."""
        row, name = _read_divergence(divergence, samples), repr(divergence)
        if samples.is_partitioned:
            _check_partition_support(terms, row, name)
        units = _select_ratio_units(samples, terms, row, name)
        terms = [term.normalize(units, samples) for term in terms]
        normalized, units = units.normalize_divergence(row, samples.p)
        exact = [
            term.make_constraints(Argument("exact") if term_norm is None else f"exact term {index}")
            for index, term in enumerate(terms)
            if term.term.exact
        ]
        linear_constraints = LinearConstraints.from_inputs(samples, exact, constraints, units)
        is_direct = all(term.term_map is None for term in terms)
        terms = [term for term in terms if not term.term.exact]
        if not (is_direct and len(terms) == 1 and isinstance(terms[0].term.function_class, Linear)):
            linear_constraints = linear_constraints.densify_matrix()
        return cls(
            samples, terms, term_norm, normalized, name, linear_constraints, units, is_direct
        )

    def bind_classes(self) -> ProblemData:
        """Return the solvers' input, with nothing cached."""
        samples = self.samples
        labels = make_row_labels(self.divergence, self.constraints)
        empirical_class = _combine_terms(samples, self.terms, self.term_norm, labels)
        term_samples = tuple(replace(term.samples) for term in self.terms)
        if len(self.terms) == 1 and self.terms[0].term_map is None:
            samples = term_samples[0]
        return ProblemData(
            samples,
            empirical_class,
            self.divergence,
            self.constraints,
            self.units,
            self.divergence_name,
            None if self.term_norm is None else term_samples,
            self.has_direct_terms,
        )


def _combine_terms(
    samples: Samples, terms: Sequence[BoundTerm], term_norm: float | None, labels: Array | None
) -> EmpiricalClass:
    parts = [term.bind_class(samples, labels) for term in terms]
    if len(parts) > 1:
        return EmpiricalCombination(parts, RowGroups(samples.p), term_norm or 1)
    return parts[0] if parts else bind_zero_class(samples)


def _read_divergence(divergence: Any, samples: Samples) -> RowParameters:
    """Return the divergence on the retained rows, with the factor N / n of each source's."""
    if isinstance(divergence, list | tuple):
        divergence = _concatenate_divergences(divergence, samples.input_counts)
    _check_divergence(divergence, len(samples.sampling_weights))
    if isinstance(divergence, DivergenceWrapper) and samples.source_count > 1:
        divergence.validate_source_sizes(samples.input_counts)
    if samples.is_partitioned and divergence.row_count is not None:
        raise InputError(t"A {_DIVERGENCE} that differs by row needs the source in memory.")
    if divergence.row_count is not None:
        divergence = divergence.take_rows(samples.retained_rows)
        for rows in samples.source_slices:
            divergence.take_rows(rows).validate_rows()
    row = RowParameters.from_divergence(divergence)
    if samples.source_count == 1:
        return row
    counts = [len(samples.p) / (rows.stop - rows.start) for rows in samples.source_slices]
    return row.rescale(samples.expand_to_rows(counts) / samples.source_shares)


def _check_divergence(divergence: Any, row_count: int) -> None:
    check_instance(divergence, Divergence, "divergence", "KL()")
    divergence.validate_formulas()
    if divergence.row_count not in (None, row_count):
        raise InputError(
            t"{_DIVERGENCE} must have parameters for each of the {row_count} source rows, but "
            t"is {divergence!r}."
        )


def _concatenate_divergences(divergences: Sequence[Any], row_counts: Sequence[int]) -> Divergence:
    """Join a divergence for each source. They may differ only in their row parameters."""
    if len(divergences) != len(row_counts):
        counts = f"{len(row_counts)} sources, not {len(divergences)}"
        raise InputError(t"A list as {_DIVERGENCE} must have one for each of the {counts}.")
    for divergence, row_count in zip(divergences, row_counts, strict=True):
        _check_divergence(divergence, row_count)
    rows = [RowParameters.from_divergence(divergence) for divergence in divergences]
    if any(row.base != rows[0].base for row in rows):
        raise InputError(
            t"Each source's {_DIVERGENCE} must wrap the same φ, so that their dispersions are "
            t"comparable, but they are {divergences!r}."
        )
    vectors = {
        name: np.concatenate(
            [np.full(n, getattr(row, name)) for row, n in zip(rows, row_counts, strict=True)]
        )
        for name in ("lower", "upper", "variances", "costs")
    }
    return RowParameters(rows[0].base, **vectors).build_divergence()


def _check_partition_support(terms: Sequence[BoundTerm], row: RowParameters, name: str) -> None:
    for function_class in (term.term.function_class for term in terms):
        if not function_class.supports_partitions:
            raise InputError(
                t"A Dask source needs {Argument('function_class')} to be Linear() or "
                t"RKHS(rank=...), not {function_class!r}. For any other class, call .compute() on "
                t"the source."
            )
    if sum(not term.term.exact for term in terms) > 1:
        raise InputError(
            t"A Dask source supports only one of {Argument('terms')} that is not exact."
        )
    if not row.base.has_derivatives:
        message = f"A Dask source needs {name} to define score and curvature."
        raise InputError(message, argument="divergence")


def _find_source_mass(terms: Sequence[BoundTerm], source_count: int) -> float:
    """Return the sum of each source's weights, at which every term's measure sums to 0."""
    masses = [term.compute_source_mass() for term in terms]
    expected = next((x for x in masses if x is not None), 1.0) if source_count == 1 else 1.0
    for index, (term, mass) in enumerate(zip(terms, masses, strict=True)):
        if mass is not None and not (math.isclose(mass, expected) and mass < math.inf):
            raise InputError(
                t"In term {index}, {Argument('coefficients', list(term.term.coefficients))} must "
                t"sum to the target's mass (1 for a sample, and 0 without a target). Otherwise a "
                t"constant function is biased under all weights."
            )
    return expected


def _select_ratio_units(
    samples: Samples, terms: Sequence[BoundTerm], row: RowParameters, name: str
) -> Units:
    """Return the target's mass, and the size of the weights that it takes to balance the target.

    That size is the mass, unless the target has parts that cancel. Then it is the imbalance of
    constant weights relative to the scale of the classes, which has the weights' units.
    """
    mass = _find_source_mass(terms, samples.source_count)
    is_unbounded = np.all(row.lower == -math.inf) and np.all(row.upper == math.inf)
    can_shift = is_unbounded and row.formula_class is ChiSquared
    if mass <= 0 and not can_shift:
        raise InputError(
            t"The weights must sum to the target's mass, which is {mass:g}. That needs negative "
            t"weights, so {_DIVERGENCE} must be ChiSquared() with no bounds, not {name}."
        )
    size = max(_measure_signed_target(term) / term.size for term in terms)
    if mass > 0 and not (
        can_shift and size and samples.source_count == 1 and not samples.is_partitioned
    ):
        return Units(mass, mass)
    units = Units(mass, size or abs(mass) or 1.0)
    with redirect_warnings():
        parts = [term.normalize(units, samples).bind_class(samples, None) for term in terms]
    for part in parts:
        part.check_certifiable("a target with negative coefficients")
    imbalance = max(part.compute_ipm(samples.p).relative for part in parts)
    # An imbalance below the rounding error of a kernel's IPM does not measure a size.
    scale = units.ratio_scale * (imbalance if imbalance > 1e-7 else 1.0)
    return Units(mass, max(scale, abs(mass)))


def _measure_signed_target(term: BoundTerm) -> float:
    """Return the total variation of a target with parts that cancel, and otherwise 0."""
    q, functional = term.samples.q, term.samples.functional
    if isinstance(functional, Derivative):
        return 1 / functional.length_scale
    return 0.0 if term.has_sample_target or q.min() >= 0 else float(np.abs(q).sum())
