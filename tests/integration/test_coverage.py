"""A quick, seeded slice of the coverage study in examples/accuracy.py."""

import pandas as pd
from accuracy import evaluate_run, run_balancing
from simulation_designs import FAMILIES, make_designs


def test_default_intervals_cover_across_design_families():
    designs = make_designs(seed=7, count=800)
    small = [x for x in designs if x.row_count <= 220 and x.column_count <= 100]
    selected = [x for name in FAMILIES for x in [x for x in small if x.family == name][:2]]
    runs = pd.DataFrame([evaluate_run(run_balancing, {}, x.simulate()) for x in selected])
    assert len(runs) == 2 * len(FAMILIES)
    assert runs["exception"].isna().all()
    # Under 95% coverage, six or more misses in 40 have probability 0.014.
    assert ((runs["lower"] > 0) | (runs["upper"] < 0)).sum() <= 5
    assert runs["ess_ratio"].min() > 0.05
    # In these units, the difference in means of a randomized trial has an interval of length 3.9.
    assert (runs["upper"] - runs["lower"]).median() < 6
