"""Any minimax problem as a weighting method, with a default class and cross-validated σ²."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NoReturn

import numpy as np

from balancing.classes import RKHS, FunctionClass, Linear
from balancing.data.matrix import map_blocks, persist_vector
from balancing.data.samples import compute_ess
from balancing.divergences import Divergence, NonnegativeChiSquared
from balancing.errors import (
    Argument,
    BalancingError,
    InfeasibleError,
    InputError,
    Message,
    OverlapError,
    redirect_warnings,
)
from balancing.estimation.design import AnyTask
from balancing.estimation.design.outliers import Winsorizer
from balancing.estimation.design.task import ScaledFunction
from balancing.estimation.methods.base import Method, Weighting
from balancing.estimation.methods.bounds import rescale_bounds
from balancing.estimation.methods.means import balance_means, check_target_rows, describe_imbalance
from balancing.estimation.methods.provenance import ProblemSpec, is_mean_class
from balancing.estimation.methods.tuning import tune_sigma2
from balancing.estimation.methods.units import select_units
from balancing.estimation.nuisance.kernel import GaussianPlusLinear
from balancing.formulations import select_parameter
from balancing.solution import Solution
from balancing.utils.formatting import format_items

_MAX_FULL_RANK_ROWS, _RANK = 25_000, 200
# Exact balance is dropped if its ESS is below this fraction of the ESS of approximate balance.
_MIN_ESS_FRACTION = 0.25
_MAX_EXACT_SMD, _MAX_NAMED_COLUMNS = 1e-6, 30


@dataclass(frozen=True, repr=False)
class Minimax(Method):
    """Minimax weights for any function class and divergence.

    The class receives standardized covariates. `SupNorm`, `Known` and `Lipschitz` with a metric
    that is not translation invariant receive original units, also inside a combination.

    Give at most one of `sigma2`, `delta`, `mu` and `ess`, which are those of `Problem.solve`.
    Without one, σ² is chosen by the imbalance that the weights leave on held-out rows.

    Example: `Minimax(Lipschitz(), KL(), ess=200)`.

    Args:
        function_class: The class to balance. The default is a Gaussian plus a linear kernel, with
            the means balanced exactly where that is feasible.
        divergence: The measure of dispersion. The default is `NonnegativeChiSquared()`.
        sigma2: The weight on the dispersion, against the squared worst-case bias.
        delta: An upper bound on the worst-case bias.
        mu: The weight on the worst-case bias, against the dispersion.
        ess: The effective sample size to attain.
        exact: Linear functions to balance exactly.

    Raises:
        InputError: If several tuning parameters are given, one is negative, or `divergence` differs
            by row.

    References:
        Bruns-Smith and Feller (2022), Outcome assumptions and duality theory for balancing weights.

        Kallus (2020), Generalized optimal matching methods for causal inference.
    """

    function_class: FunctionClass | None = None
    divergence: Divergence | None = None
    _: KW_ONLY
    sigma2: float | None = None
    delta: float | None = None
    mu: float | None = None
    ess: float | None = None
    exact: Linear | None = None

    def __post_init__(self) -> None:
        if self._tuning:
            select_parameter(**self._tuning)
        if getattr(self.divergence, "row_count", None) is not None:
            raise InputError(
                t"Minimax weights each arm and subgroup apart, so its {Argument('divergence')} "
                t"cannot differ by row. Use Problem or JointProblem."
            )

    def __repr__(self) -> str:
        arguments = (f"{name}={value!r}" for name, value in vars(self).items() if value is not None)
        return f"Minimax({', '.join(arguments)})"

    @property
    def _tuning(self) -> dict[str, Any]:
        """The tuning parameter that was given, as keyword arguments of `Problem.solve`."""
        values = {"sigma2": self.sigma2, "delta": self.delta, "mu": self.mu, "ess": self.ess}
        return {name: value for name, value in values.items() if value is not None}

    def get_divergence(self) -> Divergence:
        return NonnegativeChiSquared() if self.divergence is None else self.divergence

    def accepts_sparse_rows(self, has_target_rows: bool) -> bool:
        if self.function_class is None:
            return not has_target_rows
        # Cross-validation of σ² sorts and groups dense rows.
        return bool(self._tuning) and self._make_spec("", self.function_class, self.exact).is_linear

    def compute_weights(self, task: AnyTask) -> Weighting:
        if self.function_class is None and not task.has_target_rows and not self._tuning:
            return balance_means(task, self.get_divergence(), 0.0)
        method = replace(self, divergence=rescale_bounds(self.get_divergence(), task.level_factor))
        spec = None
        if (F := self.function_class) is not None:
            spec = method._make_spec(repr(F), F, self.exact)
        if spec is None or not spec.is_linear:
            check_target_rows(self, task)
        winsorizer = Winsorizer.from_task(task) if spec is None else None
        task = winsorizer.clip_task(task) if winsorizer else task
        try:
            if spec is None:
                weighting = method._compute_default_weights(task)
            else:
                spec = select_units(spec, task)
                weighting = _solve_task(spec.scale_task(task), spec, self._tuning)
                weighting = replace(
                    weighting, is_linear=is_mean_class(spec.function_class), spec=spec
                )
        except (InfeasibleError, OverlapError) as error:
            error.args = (Message(t"{error} {_describe_columns(task)}"),)
            raise
        assert weighting.spec is not None
        assert weighting.solution is not None
        function = weighting.spec.make_ratio_function(task, weighting.solution)
        if winsorizer is None or not winsorizer.is_clipped.any():
            return replace(weighting, ratio_function=function)
        names = format_items(np.array(task.names)[winsorizer.is_clipped])
        return replace(
            weighting,
            notes=(*weighting.notes, f"Outliers in {names} were clipped before balancing."),
            ratio_function=ScaledFunction(function, winsorizer),
            transform_task=winsorizer.clip_task,
        )

    def _compute_default_weights(self, task: AnyTask) -> Weighting:
        scaled, d, name = task.standardize(), len(task.names), "a Gaussian plus a linear kernel"
        varying_count = int(np.sum(task.source_summary.minimum < task.source_summary.maximum))
        # The distance between two standardized rows is about √(2·varying_count).
        scales = np.full(d, (2 * max(1, varying_count)) ** -0.5)
        kernel = GaussianPlusLinear(1.0, scales, np.ones(d))
        relaxed_spec = self._make_spec(name, RKHS(kernel), None)
        tuning = self._tuning or {"sigma2": tune_sigma2(scaled, relaxed_spec)}
        rank = _RANK + d if len(task.p) + len(task.q) > _MAX_FULL_RANK_ROWS else None

        def solve_kernel_problem(exact: Linear | None) -> Weighting:
            spec = self._make_spec(name, RKHS(kernel), exact)
            low_rank_spec = replace(spec, function_class=RKHS(kernel, rank=rank))
            return replace(_solve_task(scaled, low_rank_spec, tuning), spec=spec)

        if self.exact is not None:
            return solve_kernel_problem(self.exact)
        try:
            balanced = solve_kernel_problem(Linear())
        except InfeasibleError:
            relaxed = solve_kernel_problem(None)
            spec = ProblemSpec.from_mean_balance(self.get_divergence())
            closest = spec.make_problem(spec.scale_task(task)).solve(sigma2=0)
            note = (
                f"Exact balance is infeasible: {describe_imbalance(task, closest.ratio)}. Any "
                f"weights leave some mean off by at least {closest.delta:.3g} standard deviations."
            )
            if self.delta is not None and closest.delta < _MAX_EXACT_SMD:
                note = Message(
                    t"{Argument('delta', self.delta)} is infeasible under the implied "
                    t"{Argument('exact', ...)}Linear(), so the means are balanced approximately."
                )
            return replace(relaxed, notes=(*relaxed.notes, note), delta_min=closest.delta)
        except BalancingError as error:
            error.add_context(
                t"With {Argument('exact', ...)}Linear(), which balances every mean and is implied "
                t"unless {Argument('function_class', ...)} is given"
            )
            raise
        ess = compute_ess(task.p * balanced.ratio)
        # An ESS cannot exceed the row count, so the relaxed problem often need not be solved.
        if ess >= _MIN_ESS_FRACTION * len(task.p):
            return balanced
        relaxed = solve_kernel_problem(None)
        if ess >= _MIN_ESS_FRACTION * compute_ess(task.p * relaxed.ratio):
            return balanced
        note = f"Exact balance would leave an ESS of {ess:.3g}, so balance is only approximate."
        return replace(relaxed, notes=(*relaxed.notes, note))

    def _make_spec(self, name: str, F: FunctionClass, exact: Linear | None) -> ProblemSpec:
        if exact is not None:
            features = "the means" if is_mean_class(exact) else "some features"
            name += f", among weights that balance {features} exactly"
        return ProblemSpec(name, F, self.get_divergence(), exact)


def _solve_task(task: AnyTask, spec: ProblemSpec, tuning: dict[str, Any]) -> Weighting:
    """Solve `spec` on a scaled task, cross-validating σ² if `tuning` is empty."""
    is_small = len(task.p) + len(task.q) <= _MAX_FULL_RANK_ROWS
    if task.is_partitioned and is_small and isinstance(spec.function_class, RKHS):
        weighting = _solve_task(task.subsample_rows(_MAX_FULL_RANK_ROWS), spec, tuning)
        assert weighting.solution is not None
        ratio = persist_vector(map_blocks(weighting.solution.ratio_at, task.source))
        return replace(weighting, ratio=ratio)
    # A class that cannot distinguish weightings warns. That is an error here, but not on a fold.
    with redirect_warnings(_raise_overlap_error):
        problem = spec.make_problem(task)
    with redirect_warnings():
        tuning = tuning or {"sigma2": tune_sigma2(task, replace(spec, exact=None))}
    solution = problem.solve(**tuning)
    return Weighting(solution.ratio, solution, _describe_low_rank(spec.function_class, solution))


def _raise_overlap_error(message: Message) -> NoReturn:
    raise OverlapError(message)


def _describe_columns(task: AnyTask) -> str:
    """Explain the column indices in a solver's message, and name any unreachable means."""
    columns = (f"{j} is {name}" for j, name in enumerate(task.names))
    text = f"(Column {format_items(columns, _MAX_NAMED_COLUMNS)}.)"
    if names := format_items(np.array(task.names)[task.range_excess > 0]):
        return f"The target's mean is outside the source's range in {names}. {text}"
    return text


def _describe_low_rank(function_class: FunctionClass, solution: Solution) -> tuple[str, ...]:
    if (rank := getattr(function_class, "rank", None)) is None:
        return ()
    lower, upper = (f"{bound:.3g}" for bound in solution.bracket)
    bias = upper if lower == upper else f"between {lower} and {upper}"
    return (
        f"The kernel is approximated with rank {rank}, and the weights are optimal for that. "
        f"Over the whole kernel their worst-case bias is {bias}.",
    )
