"""Time `balancing` against its peers, in one run.

    python examples/speed.py kernel        # needs nothing but the package
    python examples/speed.py --plot speed.png    # every case; needs the `peers` extra

Our times cover the whole call from raw arrays, certificate included. So do libsvm's, while the
other peers' leave out their kernel or cost matrix. Each is a median, and ours follow one warm-up.
"""

import argparse
import statistics
import time
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import peers

import balancing as bl
from balancing.bench import shifted_normals


@dataclass
class Case:
    title: str
    rows: tuple
    function_class: bl.FunctionClass
    divergence: bl.Divergence
    parameter: dict
    peers: dict

    def solve(self):
        return bl.Problem(*self.rows, self.function_class, self.divergence).solve(**self.parameter)


@dataclass
class RakingCase:
    title: str
    rows: tuple  # the table and its margins
    peers: dict

    def solve(self):
        return bl.reweight(*self.rows, method=bl.EntropyBalancing())


def make_raking_case(row_count, level_counts, seed):
    """Correlated factors with unequal levels, and margins that log-linear weights attain."""
    rng = np.random.default_rng(seed)
    common, table, weights = rng.normal(size=row_count), pd.DataFrame(), np.ones(row_count)
    for index, level_count in enumerate(level_counts):
        latent = 0.5 * common + 0.866 * rng.normal(size=row_count)
        quantiles = np.cumsum(np.append(0, rng.uniform(0.5, 2, level_count)))
        table[f"x{index}"] = pd.qcut(latent, quantiles / quantiles[-1], labels=range(level_count))
        weights *= rng.lognormal(0, 0.2, level_count)[table[f"x{index}"].cat.codes]
    shares = pd.Series(weights / weights.sum())
    margins = {name: shares.groupby(table[name]).sum().to_dict() for name in table}
    title = f"raking, {row_count:,} rows, {sum(level_counts):,} levels"
    peer_solvers = {"proportional fitting": peers.prepare_proportional_fitting}
    return RakingCase(title, (table.apply(lambda x: x.cat.as_unordered()), margins), peer_solvers)


def make_libsvm_case(row_count, use_energy, seed):
    n, m = 3 * row_count // 4, row_count // 4
    kernel, sigma2 = bl.Energy() if use_energy else bl.Gaussian(10**0.5), 5e-5 / n
    title = f"RKHS, {'energy' if use_energy else 'Gaussian'}, {n:,} × {m:,}, σ² = 0.00005/n"
    prepare = partial(peers.prepare_libsvm_kernel, sigma2=sigma2, use_energy=use_energy)
    rows, divergence = shifted_normals(n, m, seed=seed), bl.NonnegativeChiSquared()
    return Case(title, rows, bl.RKHS(kernel), divergence, {"sigma2": sigma2}, {"libsvm": prepare})


def make_wide_case(n, column_count, coef_norm, seed):
    ipm_norm = {1: np.inf, 2: 2, np.inf: 1}[coef_norm]
    sigma2 = column_count ** (2 / ipm_norm) / n
    prepare = partial(peers.prepare_clarabel_linear, sigma2=sigma2, ipm_norm=ipm_norm)
    title = f"Linear(coef_norm={coef_norm}), {n:,} rows, {column_count:,} columns"
    rows, linear = shifted_normals(n, n // 2, column_count, seed), bl.Linear(coef_norm=coef_norm)
    divergence = bl.NonnegativeChiSquared()
    return Case(title, rows, linear, divergence, {"sigma2": sigma2}, {"Clarabel": prepare})


def make_kernel_case(n, n_sigma2, divergence, seed, extra_peers=None):
    sigma2, use_entropy = n_sigma2 / n, divergence == bl.KL()
    prepare_cvxpy = partial(peers.prepare_cvxpy_kernel, sigma2=sigma2, use_entropy=use_entropy)
    peer_solvers = {"Clarabel": partial(prepare_cvxpy, solver="CLARABEL")}
    peer_solvers |= {} if use_entropy else {"OSQP": partial(prepare_cvxpy, solver="OSQP")}
    title = (
        f"RKHS, {'KL' if use_entropy else 'nonnegative'}, {n:,} × {n // 4:,}, σ² = {n_sigma2:g}/n"
    )
    rows, kernel = shifted_normals(n, n // 4, seed=seed), bl.RKHS(bl.Gaussian(10**0.5))
    return Case(
        title, rows, kernel, divergence, {"sigma2": sigma2}, peer_solvers | (extra_peers or {})
    )


def generate_libsvm_cases(seed):
    for use_energy in (True, False):
        for row_count in (2000, 5000, 10_000):
            yield make_libsvm_case(row_count, use_energy, seed)


def generate_raking_cases(seed):
    for largest_level_counts in ([20, 50, 52], [22, 450, 2500]):
        yield make_raking_case(200_000, [2, 4, 5, 7, 10, *largest_level_counts], seed)


def generate_wide_cases(seed):
    for coef_norm in (2, 1, np.inf):
        yield make_wide_case(200, 4000, coef_norm, seed)


def generate_kernel_cases(seed):
    yield make_kernel_case(2000, 0.1, bl.NonnegativeChiSquared(), seed)


def generate_more_kernel_cases(seed):
    nonnegative = bl.NonnegativeChiSquared()
    yield make_kernel_case(4000, 0.1, nonnegative, seed, {"skada KMM": peers.prepare_skada_kernel})
    daqp = partial(peers.prepare_daqp_kernel, sigma2=1e-4 / 2000)
    yield make_kernel_case(2000, 1e-4, nonnegative, seed, {"DAQP": daqp})
    yield make_kernel_case(2000, 0.1, bl.KL(), seed)


def generate_lipschitz_cases(seed):
    def make_case(n, m, d, mu, peer_solvers):
        title, rows = f"Lipschitz, {n:,} × {m:,}, d = {d}, μ = {mu}", shifted_normals(n, m, d, seed)
        return Case(title, rows, bl.Lipschitz(), bl.ChiSquared(), {"mu": mu}, peer_solvers)

    yield make_case(
        608, 139, 25, 10, {"Clarabel": partial(peers.prepare_clarabel_transport, mu=10)}
    )
    for d in (10, 2):
        for mu in (1, 10, 100):
            yield make_case(10_000, 2000, d, mu, {"POT emd2": peers.prepare_pot_transport})


def generate_linear_cases(seed):
    for n in (100_000, 1_000_000):
        rows = shifted_normals(n, 2000, 50, seed)
        for name, divergence in {"KL": bl.KL(), "nonnegative": bl.NonnegativeChiSquared()}.items():
            prepare = partial(peers.prepare_calibration, use_entropy=name == "KL")
            peer_solvers = {"empirical_calibration": prepare}
            title = f"Linear, exact, {name}, {n:,} × 50"
            yield Case(title, rows, bl.Linear(), divergence, {"delta": 0}, peer_solvers)


def generate_sup_norm_cases(seed):
    rng = np.random.default_rng(seed)
    source = rng.integers(10, size=(1_000_000, 4)).astype(float)
    target = rng.binomial(9, 0.5, size=(100_000, 4)).astype(float)
    title = "SupNorm, 1,000,000 rows in 10,000 cells"
    peer_solvers = {"pandas": peers.prepare_pandas_grouping}
    yield Case(title, (source, target), bl.SupNorm(), bl.KL(), {"mu": 1}, peer_solvers)


GROUPS = {
    "libsvm": generate_libsvm_cases,
    "raking": generate_raking_cases,
    "wide": generate_wide_cases,
    "kernel": generate_kernel_cases,
    "more_kernels": generate_more_kernel_cases,
    "lipschitz": generate_lipschitz_cases,
    "linear": generate_linear_cases,
    "sup_norm": generate_sup_norm_cases,
}


def time_call(function, min_calls, max_calls=25, budget_seconds=2.0):
    """Return the median seconds of at least `min_calls` calls, and the last result."""
    times = []
    while len(times) < min_calls or (len(times) < max_calls and sum(times) < budget_seconds):
        start_time = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start_time)
    return statistics.median(times), result


def compare_with_peers(case, repeats):
    case.solve()
    seconds, solution = time_call(case.solve, max(repeats, 5))
    for name, prepare in case.peers.items():
        peer_seconds, weights = time_call(prepare(*case.rows), repeats)
        difference = np.nan if weights is None else abs(weights - solution.weights).max()
        yield {
            "case": case.title,
            "ours (s)": seconds,
            "gap": abs(getattr(solution, "gap", np.nan)),
            "peer": name,
            "peer (s)": peer_seconds,
            "times faster": peer_seconds / seconds,
            "weights differ by": difference,
        }


def plot_speedups(table, path):
    import matplotlib.pyplot as plt

    figure, ax = plt.subplots(figsize=(9, 0.3 * len(table) + 1), layout="constrained")
    bars = ax.barh(table["case"] + "  vs " + table["peer"], table["times faster"], log=True)
    ax.bar_label(bars, fmt=lambda ratio: f"{ratio:.{1 if ratio < 10 else 0}f}×", padding=3)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(xlabel="the peer's time over ours", xlim=(0.5, 3 * table["times faster"].max()))
    ax.invert_yaxis()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; all by default")
    parser.add_argument("--seed", type=int, default=2027)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--plot", help="path of the plot of speedups")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(unknown)}")
    cases = (case for name in options.groups or GROUPS for case in GROUPS[name](options.seed))
    table = pd.DataFrame(row for case in cases for row in compare_with_peers(case, options.repeats))
    print(table.to_string(index=False, float_format="{:.3g}".format, na_rep=""))
    if options.plot:
        plot_speedups(table, options.plot)


if __name__ == "__main__":
    main()
