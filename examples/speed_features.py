"""Time frontiers, compositions, tables and cold starts, and measure the linear solver's memory.

python examples/speed_features.py    # needs the `examples` extra
"""

import subprocess
import sys
import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
from causaldata import cps_mixtape, nsw_mixtape
from speed import Case, generate_kernel_cases, generate_linear_cases, time_call

import balancing as bl
from balancing.bench import shifted_normals

SEED = 2027
COVARIATES = ["age", "educ", "black", "hisp", "marr", "nodegree", "re74", "re75"]


def load_cps_study():
    trainees = nsw_mixtape.load_pandas().data.query("treat == 1")
    return pd.concat([trainees, cps_mixtape.load_pandas().data])


def time_after_warm_up(call):
    call()
    return time_call(call, min_calls=3, max_calls=9)[0]


def time_frontiers():
    rows = shifted_normals(2000, 500, seed=SEED)
    lipschitz = Case("Lipschitz, 2,000 × 500, μ = 10", rows, bl.Lipschitz(), None, {"mu": 10}, {})
    for case in (next(generate_kernel_cases(SEED)), lipschitz, next(generate_linear_cases(SEED))):
        make_problem = partial(bl.Problem, *case.rows, case.function_class, case.divergence)
        solve_seconds = time_after_warm_up(case.solve)
        frontier_seconds = time_after_warm_up(lambda make=make_problem: make().frontier(50))
        ratio = frontier_seconds / solve_seconds
        print(f"frontier, {case.title}: {frontier_seconds:.3f} s, or {ratio:.1f} solves")


def time_compositions():
    source, target = shifted_normals(2000, 500, seed=SEED)
    everyone, nonnegative = np.vstack([source, target]), bl.NonnegativeChiSquared()
    make_problem = partial(bl.Problem, source, target, divergence=nonnegative)
    kernel, energy = bl.RKHS(bl.Gaussian(10**0.5)), bl.RKHS(bl.Energy())

    def compare_problems(title, make_plain, make_composed, **parameter):
        plain, composed = (
            time_after_warm_up(lambda make=make: make().solve(**parameter))
            for make in (make_plain, make_composed)
        )
        print(f"{title}: {composed:.3f} s, or {composed / plain:.1f} times {plain:.3f} s")

    with_sum = partial(make_problem, bl.Linear() + kernel)
    compare_problems("Linear + RKHS", partial(make_problem, kernel), with_sum, sigma2=0.1 / 2000)
    plain = partial(bl.Problem, source, target, bl.Lipschitz())
    compare_problems("Lipschitz, exact", plain, partial(plain, exact=bl.Linear()), mu=10)
    terms = [bl.ImbalanceTerm(energy, signs, everyone) for signs in ([1, 0], [0, 1])]
    terms.append(bl.ImbalanceTerm(energy, [1, -1]))
    plain = partial(bl.Problem, *shifted_normals(2500, 625, seed=SEED), energy, nonnegative)
    for term_norm in (2, 1):
        joint = partial(bl.JointProblem, [source, target], terms, nonnegative, term_norm=term_norm)
        compare_problems(f"three-way energy, term_norm={term_norm}", plain, joint, sigma2=2e-8)


def time_entropy_estimate():
    table = nsw_mixtape.load_pandas().data
    options = {"covariates": COVARIATES, "method": bl.EntropyBalancing()}
    weight_seconds = time_after_warm_up(partial(bl.balance, table, "treat", **options))
    seconds = time_after_warm_up(partial(bl.estimate_effect, table, "treat", "re78", **options))
    print(f"entropy ATT, NSW: {seconds:.3f} s, or {seconds / weight_seconds:.1f} balance calls")


def measure_memory():
    for case in generate_linear_cases(SEED):
        tracemalloc.start()
        case.solve()
        copy_count = tracemalloc.get_traced_memory()[1] / case.rows[0].nbytes
        tracemalloc.stop()
        print(f"extra memory, {case.title}: {copy_count:.2f} copies of the source")


def time_table_interface():
    for n, d in ((100_000, 50), (1_000_000, 20)):
        source, target = shifted_normals(3 * n // 4, n // 4, d, SEED)
        table = pd.DataFrame(np.vstack([source, target])).add_prefix("x")
        covariates = list(table)
        table = table.assign(t=np.arange(n) >= len(source)).sample(frac=1, random_state=0)
        array_case = Case("", (source, target), bl.Linear(), bl.KL(), {"delta": 0}, {})
        array_seconds = time_after_warm_up(array_case.solve)
        balance_table = partial(bl.balance, table, "t", covariates, method=bl.EntropyBalancing())
        seconds = time_after_warm_up(balance_table)
        ratio = seconds / array_seconds
        print(f"balance, entropy, {n:,} × {d}: {seconds:.3f} s, {ratio:.2f} times arrays")


def time_cps_study():
    table = load_cps_study()
    for call in (
        partial(bl.balance, table, "treat", COVARIATES),
        partial(bl.estimate_effect, table, "treat", "re78", COVARIATES),
    ):
        seconds, _ = time_call(call, min_calls=1, max_calls=1)
        print(f"{call.func.__name__}, default, CPS-1: {seconds:.1f} s")


def time_cold_starts():
    setup_code = (
        "import numpy as np, balancing as bl; x = np.random.default_rng(0).normal(size=(400, 3))"
    )
    classes = ("SupNorm(bins=3)", "Lipschitz()", "RKHS()", "Linear()")
    calls = [f"bl.Problem(x[:300], x[300:], bl.{name}).solve(mu=3)" for name in classes]
    for call in [*calls, "bl.reweight(x[:300], x[300:])"]:
        run = partial(subprocess.run, [sys.executable, "-c", f"{setup_code}; {call}"], check=True)
        print(f"new process, {call}: {time_after_warm_up(run):.2f} s")


if __name__ == "__main__":
    time_frontiers()
    time_compositions()
    time_entropy_estimate()
    measure_memory()
    time_table_interface()
    time_cps_study()
    time_cold_starts()
