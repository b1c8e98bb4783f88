"""The accuracy and coverage of the default estimators, compared with other estimators.

    python examples/accuracy.py simulations --seed 2027 --draws 2
    python examples/accuracy.py kang-schafer
    python examples/accuracy.py ihdp --data DIRECTORY    # covariates.csv, outcomes.csv
    python examples/accuracy.py acic --data DIRECTORY    # x.csv, settings.parquet and its truth

Each run is appended to a CSV file in --output-directory, and a rerun skips the finished runs. The
summary covers every estimator in that directory. To measure another release, install it and pass
`--estimators default --label NAME`. DoubleML needs the `peers` extra.
"""

import argparse
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy import stats
from scipy.special import expit
from simulation_designs import FAMILIES, Sample, make_designs

import balancing as bl

REFUSALS = ["OverlapError", "InfeasibleError"]
ROW_POPULATION = {"population": "rows"}

# A benchmark yields (labels, sample) for each run. The labels "case" and "draw" identify the run.


def generate_simulations(options):
    for draw in range(options.draws):
        for design in make_designs(options.seed, options.count or 240):
            if design.family in options.families:
                names = ["family", "row_count", "column_count", "is_randomized", "has_zero_effect"]
                labels = {name: getattr(design, name) for name in names}
                yield {"case": design.index, "draw": draw, **labels}, design.simulate(draw)


def load_ihdp(options):
    children = pd.read_csv(options.data / "covariates.csv").rename(columns={"treatment": "t"})
    replications = pd.read_csv(options.data / "outcomes.csv").groupby("rep")
    for case, outcomes in list(replications)[: options.count]:
        table = children.merge(outcomes, on="unit").rename(columns={"y_factual": "y"})
        ate = (table["mu1"] - table["mu0"]).mean()
        sample = Sample(table, list(children.columns[2:]), "ATE", ROW_POPULATION, ate)
        yield {"case": case, "draw": 0}, sample


def load_acic(options):
    """Yield the ACIC 2016 settings for which settings_truth.csv has a competitor's estimate."""
    covariates = pd.read_csv(options.data / "x.csv")
    outcomes = pd.read_parquet(options.data / "settings.parquet")
    settings = pd.read_csv(options.data / "settings_truth.csv").dropna()
    for setting in settings[: options.count].itertuples():
        rows = outcomes[outcomes["setting"] == setting.setting]
        table = covariates.assign(t=rows["z"].to_numpy(), y=rows["y"].to_numpy())
        sample = Sample(table, list(covariates), "ATT", ROW_POPULATION, setting.truth, setting.sd_y)
        yield {"case": setting.setting, "draw": 0}, sample


def simulate_kang_schafer(options):
    """Yield samples whose outcome is observed only where t = 1 and has population mean 210.

    References:
        Kang and Schafer (2007), Demystifying double robustness: a comparison of alternative
        strategies for estimating a population mean from incomplete data.
    """
    rng = np.random.default_rng(options.seed)
    for case in range(options.count or 100):
        z = rng.normal(size=(4, 1000))
        observed = {
            "x1": np.exp(z[0] / 2),
            "x2": z[1] / (1 + np.exp(z[0])) + 10,
            "x3": (z[0] * z[2] / 25 + 0.6) ** 3,
            "x4": (z[1] + z[3] + 20) ** 2,
        }
        t = rng.random(1000) < expit(np.array([-1, 0.5, -0.25, -0.1]) @ z)
        y = 210 + np.array([27.4, 13.7, 13.7, 13.7]) @ z + rng.normal(size=1000)
        table = pd.DataFrame(observed).assign(t=t.astype(int), y=y * t)
        sample = Sample(table[t], list(observed), "mean", {}, 210.0, target=table)
        yield {"case": case, "draw": 0}, sample


# An estimator returns (estimate, confidence interval, least ESS per row of any arm).


def run_balancing(sample, method=None):
    table, options = sample.table, {"method": method, "progress": False, **sample.options}
    if sample.estimand == "mean":
        result = bl.estimate_mean(table, sample.target, "y", sample.covariates, **options)
        return result.value, result.interval, result.fit.ess / len(table)
    result = bl.estimate_effect(table, "t", "y", sample.covariates, sample.estimand, **options)
    return result.value, result.interval, (result.fit.ess / table["t"].value_counts()).min()


def run_difference_in_means(sample):
    """Return the unadjusted difference in means or, for the estimand "mean", the source's mean."""
    table = sample.table
    signs = np.ones(len(table)) if sample.estimand == "mean" else 2 * table["t"] - 1
    weights = table.get("w", pd.Series(1.0, table.index))
    weights = weights / weights.groupby(signs).transform("sum")
    residuals = table["y"] - (weights * table["y"]).groupby(signs).transform("sum")
    value = (signs * weights) @ table["y"]
    return value, compute_interval(value, signs * weights * residuals, table), np.nan


def compute_interval(value, influence_values, table):
    """Return the 95% interval of a statistic whose error is the sum of `influence_values`."""
    sums = pd.Series(influence_values).groupby(np.asarray(table.get("cluster", table.index))).sum()
    return stats.t.interval(0.95, len(sums) - 1, value, np.sqrt(len(sums) * sums.var()))


def run_doubleml(sample):
    """Fit DoubleML's interactive regression model, with random forests as in its examples."""
    import doubleml
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

    table, score, sign = sample.table, "ATE" if sample.estimand == "ATE" else "ATTE", 1
    if sample.estimand == "ATC":
        table, sign = table.assign(t=1 - table["t"]), -1
    elif sample.estimand == "mean" and "t" in sample.target:
        # The target contains the source and stores missing outcomes as 0, so the ATE is the mean.
        table, score = sample.target, "ATE"
    elif sample.estimand == "mean":
        # With the target as a treated group whose outcomes are 0, the ATT is minus the mean.
        groups = [table.assign(t=0), sample.target.assign(t=1, y=0.0)]
        table, sign = pd.concat(groups, ignore_index=True), -1
    columns = sample.covariates + (["subgroup"] if "subgroup" in table else [])
    features = pd.get_dummies(table[columns]).to_numpy(float)
    clusters = {"cluster_vars": table["cluster"].to_numpy()} if "cluster" in table else {}
    data = doubleml.DoubleMLData.from_arrays(
        features, table["y"].to_numpy(), table["t"].to_numpy(), **clusters
    )
    forest_options = {"min_samples_leaf": 5, "random_state": 0}
    regressor = RandomForestRegressor(max_features=1 / 3, **forest_options)
    classifier = RandomForestClassifier(**forest_options)
    np.random.seed(0)  # noqa: NPY002 (DoubleML draws its folds from the global generator)
    model = doubleml.DoubleMLIRM(data, regressor, classifier, score=score).fit()
    value, interval = model.coef[0], model.confint().iloc[0]
    if "w" in table:
        # Solve the estimating equation Σ w·(psi_a·value + psi_b) = 0 with the sampling weights w.
        a, b = (table["w"] * model.psi_elements[name].ravel() for name in ("psi_a", "psi_b"))
        value = -b.sum() / a.sum()
        interval = compute_interval(value, (a * value + b) / a.sum(), table)
    return sign * value, sorted(sign * bound for bound in interval), np.nan


BENCHMARKS = {
    "simulations": generate_simulations,
    "ihdp": load_ihdp,
    "acic": load_acic,
    "kang-schafer": simulate_kang_schafer,
}
ESTIMATORS = {
    "default": run_balancing,
    "minimax": partial(run_balancing, method=bl.Minimax()),
    "entropy": partial(run_balancing, method=bl.EntropyBalancing()),
    "doubleml": run_doubleml,
    "difference": run_difference_in_means,
}


def evaluate_run(estimator, labels, sample):
    """Return one row of results. Errors and interval bounds are relative to the true value."""
    start_time, exception = time.perf_counter(), None
    with warnings.catch_warnings(action="ignore"):
        try:
            value, (lower, upper), ess_ratio = estimator(sample)
        except Exception as error:  # The summary counts it, and the other runs continue.
            exception, value, lower, upper, ess_ratio = type(error).__name__, *4 * [np.nan]
        seconds = time.perf_counter() - start_time
        unadjusted = run_difference_in_means(sample)[0]
    values = {"error": value, "lower": lower, "upper": upper, "unadjusted_error": unadjusted}
    errors = {name: (value - sample.true_value) / sample.scale for name, value in values.items()}
    return labels | errors | {"ess_ratio": ess_ratio, "seconds": seconds, "exception": exception}


def run_benchmark(estimator, runs, path, job_count):
    """Append to the CSV file at `path` the result of each run that it does not have yet."""
    finished = pd.read_csv(path).set_index(["case", "draw"]).index if path.exists() else []
    jobs = (
        delayed(evaluate_run)(estimator, labels, sample)
        for labels, sample in runs
        if (labels["case"], labels["draw"]) not in finished
    )
    for row in Parallel(job_count, return_as="generator_unordered")(jobs):
        pd.DataFrame([row]).to_csv(path, mode="a", header=not path.exists(), index=False)


def summarize_runs(runs):
    answered = runs[runs["exception"].isna()]
    refusal_count = runs["exception"].isin(REFUSALS).sum()
    summary = {
        "runs": len(runs),
        "draws": runs["draw"].nunique(),
        "refusals": refusal_count,
        "exceptions": len(runs) - len(answered) - refusal_count,
        "coverage": ((answered["lower"] <= 0) & (answered["upper"] >= 0)).mean(),
        "MAE": answered["error"].abs().mean(),
        "RMSE": (answered["error"] ** 2).mean() ** 0.5,
        "length": (answered["upper"] - answered["lower"]).mean(),
        "least ESS/rows": answered["ess_ratio"].min(),
        "seconds": runs["seconds"].mean(),
    }
    return pd.Series(summary)


def summarize_randomized_runs(runs):
    """Compare with the difference in means on the same samples, and test the true null effects."""
    noise, null = runs[runs["family"] == "randomized-noise"], runs[runs["has_zero_effect"]]
    summary = {"runs": len(runs)}
    for name, rows in {"RMSE ratio": runs, "RMSE ratio, pure noise": noise}.items():
        rmse = (rows[["error", "unadjusted_error"]] ** 2).mean() ** 0.5
        summary[name] = rmse["error"] / rmse["unadjusted_error"]
    false_positive_rate = ((null["lower"] > 0) | (null["upper"] < 0)).mean()
    return pd.Series(summary | {"null runs": len(null), "false positives": false_positive_rate})


def print_summary(directory, families):
    tables = [pd.read_csv(path).assign(estimator=path.stem) for path in directory.glob("*.csv")]
    runs, summaries = pd.concat(tables, ignore_index=True), {}
    if "family" in runs:
        runs = runs[runs["family"].isin(families)]
        summaries["By family"] = runs.groupby(["family", "estimator"]).apply(summarize_runs)
        randomized = runs[runs["is_randomized"] & runs["exception"].isna()].groupby("estimator")
        summaries["Randomized designs"] = randomized.apply(summarize_randomized_runs)
    summaries["Overall"] = runs.groupby("estimator").apply(summarize_runs)
    for title, summary in summaries.items():
        if len(summary):
            print(f"{title}\n{summary.to_string(float_format='{:.4g}'.format)}\n")
    if summaries["Overall"]["runs"].nunique() > 1:
        print("The estimators have different numbers of runs, so their samples differ.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_argument = parser.add_argument
    add_argument("benchmark", choices=BENCHMARKS)
    add_argument("--data", type=Path, help="the directory of the ihdp or acic files")
    add_argument("--output-directory", type=Path, default=Path("accuracy-results"))
    add_argument("--estimators", nargs="*", choices=ESTIMATORS, default=list(ESTIMATORS))
    add_argument("--label", default="default", help="the name for the default estimator's results")
    add_argument("--count", type=int, help="the number of designs, replications or settings")
    add_argument("--seed", type=int, default=2027, help="for simulations and kang-schafer")
    add_argument("--draws", type=int, default=1, help="the number of samples from each design")
    add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES, metavar="FAMILY")
    add_argument("--jobs", type=int, default=1, help="the number of processes")
    options = parser.parse_args()
    needs_data = options.benchmark in ("ihdp", "acic")
    if needs_data and options.data is None:
        parser.error(f"{options.benchmark} needs --data")
    suffix = "" if needs_data else f"-{options.seed}"
    directory = options.output_directory / f"{options.benchmark}{suffix}"
    directory.mkdir(parents=True, exist_ok=True)
    for name in options.estimators:
        path = directory / f"{options.label if name == 'default' else name}.csv"
        run_benchmark(ESTIMATORS[name], BENCHMARKS[options.benchmark](options), path, options.jobs)
    if not any(directory.glob("*.csv")):
        parser.error(f"{directory} has no results")
    print_summary(directory, options.families)


if __name__ == "__main__":
    main()
