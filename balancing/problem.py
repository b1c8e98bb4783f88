"""`Problem` and `JointProblem`, the entry points of the optimization toolkit."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike

from balancing.assembly import ProblemInputs
from balancing.base_problem import BaseProblem
from balancing.classes import FunctionClass, Linear
from balancing.data.matrix import Matrix
from balancing.data.samples import Samples, check_column_order
from balancing.data.targets import Target
from balancing.divergences import ChiSquared, Divergence
from balancing.errors import Argument, BalancingError, InputError
from balancing.shortest_interval import ShortestInterval, find_shortest_interval
from balancing.solution import JointSolution, Solution
from balancing.solvers.certificate import DEFAULT_TOLERANCE
from balancing.terms import BoundTerm, ImbalanceTerm
from balancing.utils.progress import track_stage
from balancing.utils.threads import limit_blas_threads
from balancing.utils.validation import check_instance, validate_number

type Constraints = tuple[ArrayLike, ArrayLike | None, ArrayLike | None]


class Problem(BaseProblem[Solution]):
    """Minimax balancing weights that reweight `source` to represent `target`.

    The weights trade off two quantities. The worst-case bias is the integral probability metric
    (IPM): the maximum of E_Q f − E_R f over f in `function_class`, for the target Q and the
    reweighted source R. The dispersion D is the `divergence` of R from the source P.

    Example: `Problem(x, z, RKHS(), KL()).solve(sigma2=1 / len(x)).weights`.

    Args:
        source: The rows to weight, of shape (n, d) or (n,). They are never rescaled. This,
            `target` and the A of `constraints` may be SciPy sparse, which `Linear` keeps sparse.
        target: The rows to represent, of shape (m, d) or (m,), with the same columns, or a
            linear functional: `SignedMeasure`, `AverageDerivative` or `ProductOfMarginals`.
        function_class: The class F of outcome functions.
        divergence: The measure of dispersion. The default is `ChiSquared()`.
        source_weights: Sampling weights of shape (n,), at any scale. A zero drops its row.
        target_weights: Sampling weights of shape (m,), likewise.
        exact: A `Linear` class whose features must balance exactly.
        constraints: `(A, lower, upper)`, for lower ≤ A·r ≤ upper, where r = weights / n. A has
            shape (k, n) or (n,). Each bound is a number, an array of shape (k,), or None.

    Raises:
        InputError: If an argument has the wrong type or shape, an array is not finite, a sampling
            weight is negative, or the class or the divergence does not support a Dask source.

    References:
        Bruns-Smith and Feller (2022), Outcome Assumptions and Duality Theory for Balancing Weights.
    """

    @limit_blas_threads()
    @track_stage("Reading the samples")
    def __init__(
        self,
        source: ArrayLike,
        target: ArrayLike | Target,
        function_class: FunctionClass,
        divergence: Divergence | None = None,
        source_weights: ArrayLike | None = None,
        target_weights: ArrayLike | None = None,
        exact: Linear | None = None,
        constraints: Constraints | None = None,
    ) -> None:
        self._divergence = ChiSquared() if divergence is None else divergence
        check_instance(self._divergence, Divergence, "divergence", "KL()")
        if target is None:
            raise InputError(t"{Argument('target')} must be rows or a functional, not None.")
        term = ImbalanceTerm(function_class, [1], target, target_weights=target_weights)
        samples = Samples.from_source(source, source_weights)
        terms = [BoundTerm.from_term(term, samples, source)]
        if exact is not None:
            terms.append(replace(terms[0], term=replace(term, function_class=exact, exact=True)))
        self._function_class = function_class
        is_sample = terms[0].has_sample_target
        self._target_name = (
            f"{len(terms[0].samples.q):,} target rows" if is_sample else repr(target)
        )
        self._bind_inputs(
            ProblemInputs.from_terms(samples, terms, None, self._divergence, constraints)
        )

    @property
    def source(self) -> Matrix:
        """The rows to weight, of shape (n, d)."""
        return self._data.samples.input_source

    @property
    def target(self) -> Any:
        """The target's rows or functional, as passed."""
        return self._inputs.terms[0].term.target

    @property
    def function_class(self) -> FunctionClass:
        """The class F of outcome functions."""
        return self._function_class

    @property
    def divergence(self) -> Divergence:
        """The measure of dispersion."""
        return self._divergence

    @limit_blas_threads()
    @track_stage("Minimizing the interval's length")
    def minimize_interval_length(
        self,
        y: ArrayLike,
        noise_variance: ArrayLike,
        level: float = 0.95,
        extra_variance: float = 0.0,
    ) -> ShortestInterval:
        """Find the point of the frontier whose bias-aware confidence interval is the shortest.

        The interval is r′y ± s·cv(δ/s), where s² = Σ noise_variance·r² + extra_variance, and cv(b)
        is the `level` quantile of |N(b, 1)|. Under normal noise it covers for every f in the class.
        It is the shortest of all linear estimators if the divergence is `ChiSquared`, with
        `Heteroskedastic` variances in proportion to the noise.

        Args:
            y: The outcome of each source row, of shape (n,). It does not affect the weights.
            noise_variance: The variance of a row's outcome given its covariates: a number, or one
                for each source row.
            level: The coverage probability.
            extra_variance: The variance of an independent term that the estimate will be added to,
                such as the mean outcome of the treated.

        Returns:
            The estimate r′y, its interval, and the certified solution.

        Raises:
            InputError: If an argument is out of range or has the wrong shape, or under `Neural`.
            InfeasibleError: If no weights satisfy `exact` and `constraints`.
            ConvergenceError: If the solution cannot be certified.

        References:
            Armstrong and Kolesár (2021), Finite-Sample Optimal Estimation and Inference on Average
            Treatment Effects Under Unconfoundedness.
        """
        solver = self._make_solver("auto", None, DEFAULT_TOLERANCE / 1000)
        arguments = y, noise_variance, level, extra_variance
        return find_shortest_interval(self._endpoints, solver, *arguments)

    def __repr__(self) -> str:
        n, d = self._data.samples.input_source.shape
        shape = f"{n:,} source rows, {self._target_name}, {d} columns"
        return f"Problem({shape}, {self.function_class!r}, {self.divergence!r})"


class JointProblem(BaseProblem[JointSolution]):
    """Weights for several sources, coupled by imbalance terms. `Problem` has one source and term.

    Each source's weights average 1. The worst-case bias δ is the `term_norm` of the terms' IPMs.
    The dispersion is D = Σ (N / n_k)·D_k, for sources of n_k rows and N in all. Under `ChiSquared`,
    `sigma2=s**2 / N` then makes σ²·D the variance of a contrast of the sources' weighted means, up
    to a constant, for noise variance s².

    Example: `JointProblem([x0, x1], [ImbalanceTerm(RKHS(), [1, -1])]).solve(mu=3).weights[0]`.

    Args:
        sources: The samples to weight, each of shape (n_k, d) or (n_k,).
        terms: The `ImbalanceTerm` objects.
        divergence: The measure of dispersion. The default is `ChiSquared()`. Parameters that differ
            by row refer to the sources' rows in order. A list gives each source its own bounds,
            variances and costs around one φ.
        term_norm: 1, 2 or inf. Only 1, the sum of the IPMs, bounds the bias of a contrast in which
            each term has its own outcome function.
        source_weights: For each source, sampling weights of shape (n_k,) at any scale, or None.
        constraints: `(A, lower, upper)` as in `Problem`, where r is each source's weights / n_k,
            concatenated.

    Raises:
        InputError: If an argument has the wrong type or shape, or a term's coefficients do not sum
            to its target's mass.
    """

    @limit_blas_threads()
    @track_stage("Reading the samples")
    def __init__(
        self,
        sources: Sequence[ArrayLike],
        terms: Sequence[ImbalanceTerm],
        divergence: Divergence | Sequence[Divergence] | None = None,
        term_norm: float = 2,
        source_weights: Sequence[ArrayLike | None] | None = None,
        constraints: Constraints | None = None,
    ) -> None:
        self._divergence = ChiSquared() if divergence is None else divergence
        _check_list(sources, "sources")
        _check_list(terms, "terms")
        source_weights = [None] * len(sources) if source_weights is None else source_weights
        if not hasattr(source_weights, "__len__") or len(source_weights) != len(sources):
            expected = f"a list with an entry for each of the {len(sources)} sources"
            raise InputError(t"{Argument('source_weights')} must be {expected}.")
        self._term_norm = (
            math.inf if str(term_norm) == "inf" else validate_number(term_norm, "term_norm")
        )
        if self._term_norm not in (1, 2, math.inf):
            raise InputError(t"{Argument('term_norm')} must be 1, 2 or inf, not {term_norm}.")
        samples, bound_terms = [], []
        for index, (source, weights) in enumerate(zip(sources, source_weights, strict=True)):
            with _add_error_context(f"In source {index}"):
                check_column_order(sources[0], source)
                samples.append(Samples.from_source(source, weights))
        stacked = Samples.from_sources(samples)
        for index, term in enumerate(terms):
            with _add_error_context(f"In term {index}"):
                check_instance(term, ImbalanceTerm, "terms", "ImbalanceTerm(RKHS(), [1, -1])")
                bound_terms.append(BoundTerm.from_term(term, stacked, sources[0]))
        self._terms = tuple(terms)
        arguments = bound_terms, self._term_norm, self._divergence, constraints
        self._bind_inputs(ProblemInputs.from_terms(stacked, *arguments))

    @property
    def sources(self) -> tuple[Matrix, ...]:
        """The samples to weight, each of shape (n_k, d)."""
        return tuple(self._data.split_sources(self._data.samples.input_source))

    @property
    def terms(self) -> tuple[ImbalanceTerm, ...]:
        """The imbalance terms."""
        return self._terms

    @property
    def divergence(self) -> Divergence | Sequence[Divergence]:
        """The measure of dispersion."""
        return self._divergence

    def __repr__(self) -> str:
        counts = " + ".join(f"{count:,}" for count in self._data.samples.input_counts)
        shape = f"{counts} source rows, {len(self.terms)} terms"
        return f"JointProblem({shape}, {self.divergence!r}, term_norm={self._term_norm:g})"


def _check_list(values: Any, name: str) -> None:
    if not isinstance(values, list | tuple) or not values:
        actual = "empty" if isinstance(values, list | tuple) else f"a {type(values).__name__}"
        raise InputError(
            t"{Argument(name)} must be a list with at least one entry, but is {actual}."
        )


@contextlib.contextmanager
def _add_error_context(context: str) -> Iterator[None]:
    try:
        yield
    except BalancingError as error:
        error.add_context(context)
        raise
