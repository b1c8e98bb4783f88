"""A seeded generator of simulation designs with known estimands, for examples/accuracy.py.

    for design in make_designs(seed=0):
        sample = design.simulate(draw=0)

Each design draws its own column distributions, correlations, functional forms, coefficients,
treated share and signal-to-noise ratio. Unless it is randomized, its propensity score shares terms
with its outcome regression, mostly with the same signs, and is bounded away from 0 and 1.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit, ndtr, ndtri

FAMILIES = (
    "randomized-noise",  # The outcome is independent of 3 to 300 columns.
    "randomized-signal",
    "randomized-non-normal",  # A binary or heavy-tailed outcome.
    "linear",
    "weak-confounders",  # Many small coefficients with aligned biases, on 50 to 180 rows.
    "smooth",  # Additive functions of columns, or of oblique projections.
    "rough",  # Steps and interactions.
    "binary",
    "rare",  # An event rate of 1% to 5%.
    "heavy-tailed",  # Student's t(3) noise, or 60% zeros and otherwise lognormal(σ = 1.5).
    "sparse-categories",  # A confounding factor with 2 to 6 rows per level.
    "outliers",  # Heavy-tailed columns, or up to three recording errors.
    "duplicates",  # Exact copies of rows; see `_duplicate_rows`.
    "ties",  # Discrete columns: covariates repeat, but outcomes are independent.
    "clusters",  # 10 to 100 clusters, with treatment by cluster or by row.
    "weak-overlap",
    "wide",  # More columns than rows, with sparse or dense coefficients.
    "sampling-weights",
    "heteroskedastic",
    "subgroups",  # A confounding factor that is passed as `by`.
)
ROW_COUNT_RANGES = {
    "weak-confounders": (50, 180),
    "wide": (40, 200),
    "rare": (200, 20_000),
    "sparse-categories": (60, 1500),
    "duplicates": (60, 20_000),
    "clusters": (60, 20_000),
    "subgroups": (200, 20_000),
}
MIN_ARM_SIZE = 5
# The true value's Monte Carlo error is at most about 1/√150 of an estimate's standard error.
MONTE_CARLO_MULTIPLE = 150

# Maps from a standard normal variable to one with mean near 0 and variance near 1.
MARGINALS = {
    "normal": lambda z: z,
    "uniform": lambda z: 12**0.5 * (ndtr(z) - 0.5),
    "skewed": lambda z: (np.exp(0.5 * z) - 1.13) / 0.6,
    "binary": lambda z: ((z > 0.5) - 0.31) / 0.46,
    "ordinal": lambda z: np.clip(np.round(z), -2, 2),
    "heavy-tailed": lambda z: np.sinh(1.7 * z) / 3,
}
# Regression terms, as functions of two columns `a` and `b` and a threshold `c`.
TERMS = {
    "linear": [lambda a, b, c: a],
    "smooth": [
        lambda a, b, c: np.sin(1.5 * a + c),
        lambda a, b, c: (a - c) ** 2,
        lambda a, b, c: np.tanh(2 * (a - c)),
        lambda a, b, c: np.exp(a / 2),
        lambda a, b, c: np.exp(-((a - c) ** 2) - b**2 / 2),
    ],
    "rough": [
        lambda a, b, c: 1.0 * (a > c),
        lambda a, b, c: 1.0 * ((a > c) & (b > -c)),
        lambda a, b, c: a * b,
        lambda a, b, c: b * (a > c),
        lambda a, b, c: np.abs(a - c),
    ],
}
TERMS["oblique"] = TERMS["smooth"]
TERMS["mixed"] = 5 * TERMS["linear"] + TERMS["smooth"] + TERMS["rough"]


@dataclass(frozen=True)
class Sample:
    """One data set and the true value of its estimand.

    Attributes:
        table: The covariates, the treatment "t" and the outcome "y". For the estimand "mean", the
            source sample, which has no "t".
        covariates: The covariates' column names.
        estimand: "ATT", "ATE" or "ATC" for `estimate_effect`, or "mean" for `estimate_mean`.
        options: Keyword arguments of that function.
        true_value: The population's estimand or, under `population="rows"`, the mean of the target
            rows' conditional expectations.
        scale: The unit of errors, which does not depend on the estimator.
        target: The target sample of the estimand "mean".
    """

    table: pd.DataFrame
    covariates: list[str]
    estimand: str
    options: dict[str, Any]
    true_value: float
    scale: float = 1.0
    target: pd.DataFrame | None = None


@dataclass(frozen=True)
class Design:
    """A data-generating process. For the estimand "mean", `row_count` includes the target."""

    index: int
    family: str
    row_count: int
    column_count: int
    estimand: str
    population: str
    is_randomized: bool
    has_zero_effect: bool
    seed: int

    @cached_property
    def model(self) -> Model:
        return Model(self)

    def simulate(self, draw: int = 0) -> Sample:
        """Return sample number `draw`, whose `scale` is sd(y)·√(1/n₁ + 1/n₀)."""
        rng = np.random.default_rng([self.seed, 1, draw])
        rows, x = self.model.sample_study(rng)
        table = pd.DataFrame(x).add_prefix("x")
        options: dict[str, Any] = {"population": self.population}
        if self.family == "sparse-categories":
            table["level"] = "level " + rows["level"].astype(str)
        covariates = list(table)
        if self.family == "subgroups":
            table["subgroup"], options["by"] = rows["level"], "subgroup"
        if self.family == "clusters" or (self.family == "duplicates" and self.model.is_variant):
            table["cluster"], options["cluster"] = rows["cluster"], "cluster"
        if self.family == "sampling-weights":
            names = ["source_weights", "target_weights"]
            options |= dict.fromkeys(names if self.estimand == "mean" else ["sample_weight"], "w")
            table["w"] = rows["weight"]
        t, y = rows["t"], rows["y"]
        if self.population == "rows":
            true_value = self.model.average_estimand(rows, t)
        else:
            true_value = self.model.population_value
        scale = self.model.outcome_std * np.sqrt(1 / t.sum() + 1 / (1 - t).sum())
        if self.estimand == "mean":
            source, target = table.assign(y=y)[t == 0], table[t == 1]
            return Sample(source, covariates, "mean", options, true_value, scale, target)
        return Sample(table.assign(t=t, y=y), covariates, self.estimand, options, true_value, scale)


def make_designs(seed: int, count: int = 240) -> list[Design]:
    """Return `count` designs, cycling through `FAMILIES`. A smaller `count` gives a prefix."""
    offset = np.random.default_rng(seed).random()
    # A golden-ratio sequence spreads the row counts evenly over their distribution's quantiles.
    return [_make_design(seed, index, (offset + 0.618034 * index) % 1) for index in range(count)]


def _make_design(seed: int, index: int, size_quantile: float) -> Design:
    rng = np.random.default_rng([seed, 1, index])
    cycle, family_index = divmod(index, len(FAMILIES))
    family = FAMILIES[family_index]
    min_rows, max_rows = ROW_COUNT_RANGES.get(family, (30, 20_000))
    row_count = int(np.clip(330 * np.exp(1.6 * ndtri(size_quantile)), min_rows, max_rows))
    column_count = int(np.clip(rng.lognormal(np.log(9), 1.1), 1, min(300, row_count // 4)))
    if family in ("weak-confounders", "wide"):
        row_count = int(min_rows * (max_rows / min_rows) ** size_quantile)
    if family == "weak-confounders":
        column_count = int(rng.integers(6, row_count // 6 + 6))
    elif family == "wide":
        column_count = min(300, int(row_count * rng.uniform(1.1, 4)))
    elif family == "randomized-noise":
        column_count = min(300, int(3 * 130 ** rng.random()))
    elif family == "ties":
        column_count = int(rng.integers(1, 6))
    column_count = min(column_count, 500_000 // row_count)
    is_randomized = family.startswith("randomized")
    estimands = ["ATT", "ATT", "ATE", "ATE", "ATC"]
    if not is_randomized and family not in ("clusters", "duplicates"):
        estimands.append("mean")
    estimand = str(rng.choice(estimands))
    return Design(
        index=index,
        family=family,
        row_count=row_count,
        column_count=column_count,
        estimand=estimand,
        population="rows" if rng.random() < 0.25 else "sampled",
        is_randomized=is_randomized,
        has_zero_effect=is_randomized and (cycle + family_index) % 2 == 0,
        seed=int(rng.integers(2**62)),
    )


class Model:
    """The random parameters of a design, and the distribution that they define.

    The columns are transformations of a one-factor Gaussian model. Only the first `active_count`
    affect the treatment or the outcome, so the true value needs no others.
    """

    def __init__(self, design: Design) -> None:
        self.design = design
        rng = np.random.default_rng([design.seed, 0])
        # Selects between the two variants of a family that has them.
        self.is_variant = design.index // len(FAMILIES) % 2 == 1
        self._draw_columns(rng)
        self._draw_terms(rng)
        self._draw_outcome(rng)
        self._calibrate_model(rng)

    def _draw_columns(self, rng: np.random.Generator) -> None:
        family, row_count = self.design.family, self.design.row_count
        column_count = self.design.column_count
        marginals = ["normal", "normal", "uniform", "skewed", "binary", "ordinal"]
        if family == "ties":
            marginals = ["binary", "ordinal"]
        elif family == "outliers" and self.is_variant:
            marginals = ["normal", "heavy-tailed", "heavy-tailed"]
        elif family in ("smooth", "rough") or rng.random() < 0.3:
            marginals = marginals[: rng.choice([1, 4])]
        self.marginals = rng.choice(marginals, column_count)
        self.loadings = rng.choice([0, 0.5, 0.85]) * rng.uniform(-0.5, 1, column_count)
        self.units = 10 ** rng.uniform(-1, 2, column_count)
        self.origins = rng.normal(0, 2, column_count)
        self.column_order = rng.permutation(column_count)
        self.active_count = min(column_count, int(rng.integers(2, 9)))
        if family == "weak-confounders" or (family == "wide" and self.is_variant):
            self.active_count = column_count
        elif family == "linear" and self.is_variant:
            self.active_count = min(column_count, 40)
        self.level_effects = np.zeros(1)
        if family == "sparse-categories":
            self.level_effects = rng.normal(size=row_count // rng.integers(2, 7))
        elif family == "subgroups":
            self.level_effects = np.linspace(-1, 1, rng.integers(2, 5))
        self.cluster_count = min(row_count // 4, int(10 ** rng.uniform(1, 2)))
        self.cluster_correlation = rng.uniform(0.05, 0.5) if family == "clusters" else 0.0
        self.is_cluster_treated = family == "clusters" and self.is_variant

    def _draw_terms(self, rng: np.random.Generator) -> None:
        family, count = self.design.family, self.active_count
        form = str(rng.choice(["linear", "mixed", "mixed"]))
        if family in ("linear", "weak-confounders", "wide"):
            form = "linear"
        elif family in ("smooth", "rough"):
            form = "oblique" if family == "smooth" and self.is_variant else family
        self.rotation = np.eye(count)
        if form == "oblique":
            self.rotation = np.linalg.qr(rng.normal(size=(count, count)))[0]
        self.terms = [
            (TERMS[form][rng.integers(len(TERMS[form]))], rng.integers(count), rng.uniform(-1, 1))
            for _ in range(count)
        ]
        outcome = rng.choice([-1, 1], count) * rng.lognormal(0, 0.6, count)
        signs = np.sign(outcome) * rng.choice([1, -1], count, p=[0.85, 0.15])
        propensity = signs * rng.lognormal(0, 0.6, count)
        if family == "weak-confounders":
            outcome = propensity = np.ones(count)
        # One column each for the outcome, the propensity score and the effect's heterogeneity.
        modifier = rng.normal(size=count) * (np.arange(count) < 3)
        self.coefficients = np.column_stack([outcome, propensity, modifier])

    def _draw_outcome(self, rng: np.random.Generator) -> None:
        design, family = self.design, self.design.family
        self.distribution = "normal"
        if family in ("binary", "rare"):
            self.distribution = "binary"
        elif family == "heavy-tailed":
            self.distribution = "zero-inflated" if self.is_variant else "t"
        elif family == "randomized-non-normal":
            self.distribution = str(rng.choice(["binary", "t", "zero-inflated"]))
        self.r_squared = rng.choice([0, 0.1, 0.3, 0.5, 0.7, 0.9, 0.97], p=[0.04] + 6 * [0.16])
        if family == "randomized-noise":
            self.r_squared = 0.0
        elif family == "weak-confounders":
            self.r_squared = rng.uniform(0.1, 0.45)
        self.effect = rng.choice([-1, 1]) * rng.uniform(0.1, 0.8)
        self.heterogeneity = rng.choice([0, 0.3, 0.6])
        if design.has_zero_effect:
            self.effect = self.heterogeneity = 0.0
        self.event_rate = rng.uniform(0.01, 0.05) if family == "rare" else rng.uniform(0.15, 0.7)
        self.noise_slope = rng.uniform(0.3, 0.7) if family == "heteroskedastic" else 0.0
        self.weight_slope = rng.uniform(-0.6, 0.6)

    def _calibrate_model(self, rng: np.random.Generator) -> None:
        """Standardize the scores and solve for the intercepts on a pilot sample."""
        design = self.design
        self.confounding, self.min_propensity = rng.uniform(0.4, 1.2), 0.02
        if design.is_randomized:
            self.confounding = 0.0
        elif design.family == "weak-overlap":
            self.confounding, self.min_propensity = rng.uniform(1.8, 3), 0.002
        min_share = 0.4 if self.is_cluster_treated else max(0.12, 12 / design.row_count)
        share = rng.uniform(min_share, 0.6)
        if design.is_randomized and rng.random() < 0.5:
            share = 0.5
        terms = self._compute_terms(self._sample_columns(rng, 4000, self.active_count))
        self.coefficients /= np.maximum(terms.std(axis=0), 0.1)[:, None]
        self.coefficients /= np.maximum((terms @ self.coefficients).std(axis=0), 1e-9)
        self.score_means = terms.mean(axis=0) @ self.coefficients
        scores = terms @ self.coefficients - self.score_means
        self.propensity_intercept = _solve_intercept(self.confounding * scores[:, 1], share)
        self.logit_slope = 2.5 * self.r_squared**0.5
        logits = self.logit_slope * scores[:, 0]
        self.outcome_intercept = _solve_intercept(logits, self.event_rate)
        self.outcome_std = float(self.sample_rows(rng, 8000, self.active_count)[0]["y"].std())

    def _sample_columns(
        self, rng: np.random.Generator, row_count: int, column_count: int, cluster: Any = None
    ) -> np.ndarray:
        factor, x = rng.normal(size=(row_count, 1)), rng.normal(size=(row_count, column_count))
        loadings = self.loadings[:column_count]
        x = loadings * factor + np.sqrt(1 - loadings**2) * x
        if cluster is not None:
            # Column 0 is constant within clusters. Indexing by cluster keeps it standard normal.
            x[:, 0] = rng.normal(size=row_count)[cluster]
        for column, marginal in enumerate(self.marginals[:column_count]):
            x[:, column] = MARGINALS[marginal](x[:, column])
        return x

    def _compute_terms(self, x: np.ndarray) -> np.ndarray:
        # Clipping bounds the influence of outliers on the regression functions.
        x = np.clip(x[:, : self.active_count], -5, 5) @ self.rotation
        return np.column_stack(
            [term(x[:, i], x[:, j], threshold) for i, (term, j, threshold) in enumerate(self.terms)]
        )

    def sample_rows(
        self, rng: np.random.Generator, row_count: int, column_count: int, cluster: Any = None
    ) -> tuple[pd.DataFrame, np.ndarray]:
        """Return each row's outcome, treatment and conditional means, and the covariate matrix.

        `cluster` holds each row's cluster index. By default rows are independent.
        """
        family = self.design.family
        cluster = np.arange(row_count) if cluster is None else cluster
        x = self._sample_columns(
            rng, row_count, column_count, cluster if family == "clusters" else None
        )
        scores = self._compute_terms(x) @ self.coefficients - self.score_means
        level = rng.integers(len(self.level_effects), size=row_count)
        if len(self.level_effects) > 1:
            scores[:, :2] = 0.8 * scores[:, :2] + 0.6 * self.level_effects[level, None]
        baseline, logit, modifier = scores.T
        uniform = rng.random(row_count)
        if self.is_cluster_treated:
            logit, uniform = np.sign(self.coefficients[0, 1]) * x[:, 0], uniform[cluster]
        propensity = expit(self.propensity_intercept + self.confounding * logit)
        propensity = np.clip(propensity, self.min_propensity, 1 - self.min_propensity)
        t = (uniform < propensity).astype(int)

        signal_std, noise_std = self.r_squared**0.5, (1 - self.r_squared) ** 0.5
        effect = self.effect + self.heterogeneity * signal_std * modifier
        noise = np.sqrt(1 - self.cluster_correlation) * rng.normal(size=row_count)
        noise += np.sqrt(self.cluster_correlation) * rng.normal(size=row_count)[cluster]
        if self.distribution == "binary":
            logit = self.outcome_intercept + self.logit_slope * baseline
            mean0, mean1 = expit(logit), expit(logit + effect)
            y = 1.0 * (rng.random(row_count) < np.where(t, mean1, mean0))
        elif self.distribution == "zero-inflated":
            mean0 = np.exp(0.7 * signal_std * np.clip(baseline, -3, 3))
            mean1 = mean0 * np.exp(np.clip(effect, -1.5, 1.5) / 2)
            multiplier = (rng.random(row_count) < 0.4) / 0.4 * np.exp(1.5 * noise - 1.5**2 / 2)
            y = np.where(t, mean1, mean0) * multiplier
        else:
            if self.distribution == "t":
                noise = rng.standard_t(3, row_count) / 3**0.5
            # The noise is largest where the controls' weights are.
            noise *= np.exp(self.noise_slope * (np.clip(logit, -2.5, 2.5) + t - 1))
            mean0 = signal_std * baseline
            mean1 = mean0 + effect
            y = np.where(t, mean1, mean0) + noise_std * noise
        weight = np.ones(row_count)
        if family == "sampling-weights":
            log_weight = self.weight_slope * np.clip(modifier + baseline / 2, -3, 3)
            weight = np.exp(log_weight + 0.4 * rng.normal(size=row_count))
        rows = {"t": t, "y": y, "mean0": mean0, "mean1": mean1, "propensity": propensity}
        return pd.DataFrame(rows).assign(weight=weight, level=level, cluster=cluster), x

    def sample_study(self, rng: np.random.Generator) -> tuple[pd.DataFrame, np.ndarray]:
        """Return the result of `sample_rows` as recorded, redrawn until no arm is too small."""
        family, row_count = self.design.family, self.design.row_count
        while True:
            cluster = None
            if family == "clusters":
                sizes = rng.dirichlet(np.full(self.cluster_count, 5))
                cluster = rng.choice(self.cluster_count, row_count, p=sizes)
            rows, x = self.sample_rows(rng, row_count, self.design.column_count, cluster)
            if family == "duplicates":
                indices = self._duplicate_rows(rng)
                rows, x = rows.iloc[indices].reset_index(drop=True), x[indices]
            subgroup = rows["level"] * (family == "subgroups")
            arm_sizes = pd.crosstab(subgroup, rows["t"]).reindex(columns=[0, 1], fill_value=0)
            cluster_counts = rows.groupby("t")["cluster"].nunique()
            if arm_sizes.min(axis=None) >= MIN_ARM_SIZE and cluster_counts.min() >= 3:
                break
        x = (x + self.origins) * self.units
        if family == "outliers" and not self.is_variant:
            # The confounding that three misrecorded values hide is negligible.
            for _ in range(rng.integers(1, 4)):
                x[rng.integers(row_count), rng.integers(self.active_count)] *= rng.choice([10, 1e3])
        return rows, x[:, self.column_order]

    def _duplicate_rows(self, rng: np.random.Generator) -> np.ndarray:
        """Return row indices with repetitions.

        A copy repeats the treatment and the outcome, so it adds no information and the population's
        estimand is unchanged. Either half of the rows are copies and `cluster` identifies them, or
        a tenth are and the estimator is not told.
        """
        row_count = self.design.row_count
        unique_count = row_count - row_count // (2 if self.is_variant else 10)
        copies = rng.integers(unique_count, size=row_count - unique_count)
        return rng.permutation(np.concatenate([np.arange(unique_count), copies]))

    def average_estimand(self, rows: pd.DataFrame, treated_probability: pd.Series) -> float:
        """Average the conditional estimand over the target. For "mean", the target has t = 1."""
        estimand = self.design.estimand
        values = rows["mean0"] if estimand == "mean" else rows["mean1"] - rows["mean0"]
        membership = {"ATE": 1, "ATC": 1 - treated_probability}.get(estimand, treated_probability)
        return float(np.average(values, weights=rows["weight"] * membership))

    @cached_property
    def population_value(self) -> float:
        """The population's estimand: exact for a constant effect, and otherwise by Monte Carlo."""
        design = self.design
        is_additive = self.distribution in ("normal", "t") and design.estimand != "mean"
        if design.has_zero_effect or (is_additive and self.heterogeneity * self.r_squared == 0):
            return float(self.effect)
        rng = np.random.default_rng([design.seed, 2])
        # Blocks of a fixed size bound the memory, and their ratio bias is of order 1/block_size.
        block_size = 25_000
        values = []
        for _ in range(1 + MONTE_CARLO_MULTIPLE * design.row_count // block_size):
            rows, _ = self.sample_rows(rng, block_size, self.active_count)
            values.append(self.average_estimand(rows, rows["propensity"]))
        return float(np.mean(values))


def _solve_intercept(offsets: np.ndarray, mean: float) -> float:
    return brentq(lambda intercept: expit(intercept + offsets).mean() - mean, -30, 30)
