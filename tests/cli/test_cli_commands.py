"""Each subcommand matches the library, and prints errors as one line."""

import json
import re
import subprocess
import sys
from pathlib import Path

import cli_runner
import numpy as np
import pandas as pd
import pytest
from cli_runner import ENTROPY_FLAGS, estimate_with_entropy, make_table
from study_data import COVARIATES

import balancing as bl

cli = cli_runner.cli

ROOT = Path(__file__).parents[2]
EFFECT = "effect data.csv --treatment treat --outcome y --covariates age,income,region"


@pytest.fixture
def samples(cli):
    table = make_table().assign(w=lambda rows: 1 + rows.index % 4)
    source, target = table.query("treat == 0"), table.query("treat == 1").drop(columns="y")
    source.to_csv("sample.csv", index=False)
    target.to_parquet("population.parquet")
    return source, target


@pytest.mark.parametrize(
    ("flags", "arguments"),
    [
        ("--seed 3", {"seed": 3}),
        ("--method minimax --estimand atc", {"estimand": "ATC"}),
        ("--ess 30", {"method": bl.Minimax(ess=30)}),
        (
            "--function-class rkhs --divergence kl --mu 2 --exact",
            {"method": bl.Minimax(bl.RKHS(), bl.KL(), mu=2, exact=bl.Linear())},
        ),
        ("--method entropy --bounds ,4", {"method": bl.EntropyBalancing((None, 4))}),
        (
            "--method stable --tolerance 0.1 --contrast ratio --level 0.8 --population rows",
            {"method": bl.StableWeights(0.1), "contrast": "ratio", "level": 0.8}
            | {"population": "rows"},
        ),
        ("--method ipw --clip 0.3", {"method": bl.DensityRatio(clip=0.3)}),
        (
            "--method ipw --treated 0 --by member --cluster start",
            {"method": bl.DensityRatio(), "treated": 0, "by": "member", "cluster": "start"},
        ),
    ],
)
def test_effect_flags_match_library_arguments(cli, flags, arguments):
    expected = bl.estimate_effect(make_table(), "treat", "y", COVARIATES, **arguments)
    cli.assert_estimate(f"{EFFECT} {flags}", expected)


def test_fixed_weights_flag_matches_library(cli):
    expected = estimate_with_entropy(make_table()).fit.estimate("y", fixed_weights=True)
    cli.assert_estimate(f"{EFFECT} --method entropy --fixed-weights", expected)


def test_effect_supports_multiple_arms_categorical_codes_and_sample_weights(cli):
    table = make_table().assign(
        treat=lambda rows: np.where(rows.treat, "drug", np.where(rows.member, "None", "diet")),
        code=lambda rows: rows.index // 3 % 3,
        w=lambda rows: 1 + rows.index % 4,
    )
    table.to_csv("data.csv", index=False)
    expected = estimate_with_entropy(
        table, ["age", "C(code)"], treated="drug", control="None", sample_weight="w"
    )
    command = "effect data.csv --treatment treat --outcome y --method entropy --sample-weight w"
    command += " --treated Drug --control None --covariates"
    for covariates in ["age,code --categorical code", "'age,C(code)'", "'age + C(code)'"]:
        assert len(cli.assert_estimate(f"{command} {covariates}", expected)["contrasts"]) == 3
    assert "Pairs of arms" in cli.get_output(f"{command} age")


def test_formula_matches_headers_case_insensitively(cli):
    make_table().rename(columns=str.upper).to_csv("data.csv", index=False)
    formula = "poly(age, 2) + np.log(income) + region"
    expected = bl.estimate_effect(make_table(), "treat", "y", formula, method=bl.EntropyBalancing())
    command = (
        f"effect data.csv --treatment treat --outcome y --covariates '{formula}' --method entropy"
    )
    cli.assert_estimate(command, expected)


def test_reweight_matches_library(cli, samples):
    command = (
        "reweight sample.csv population.parquet --covariates age,member,start --method entropy"
    )
    arguments = {"covariates": ["age", "member", "start"], "method": bl.EntropyBalancing()}
    expected = bl.estimate_mean(*samples, "y", **arguments, source_weights="w", target_weights="w")
    cli.assert_estimate(f"{command} --outcome y --source-weights w --target-weights w", expected)
    summary = cli.get_json(command)
    assert summary["ess"] == pytest.approx(bl.reweight(*samples, **arguments).ess)
    assert summary["value"] is summary["se"] is summary["interval"] is None


def test_reweight_accepts_json_margins(cli):
    margins = {"Age": 47, "member": {"true": 0.4, "false": 0.6}, "treat": {"0": 0.5, "1": 0.5}}
    Path("census.json").write_text(json.dumps(margins))
    cli.get_output("reweight data.csv census.json --output out.csv")
    written = pd.read_csv("out.csv")
    means = [
        np.average(written[name], weights=written["weights"]) for name in ("age", "member", "treat")
    ]
    assert means == pytest.approx([47, 0.4, 0.5])
    error = cli.get_error("reweight data.csv census.json --method ipw")
    assert re.match(r"Error: --method ipw needs .* --method entropy or --method stable\.", error)


def test_reweight_rejects_levels_that_differ_only_in_case_between_files(cli):
    make_table().assign(region=lambda rows: rows.region.str.title()).to_csv("other.csv")
    assert "in other.csv" in cli.get_error("reweight data.csv other.csv --covariates region")


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("--covariates incom", 2, "data.csv has no column 'incom'. Did you mean 'income'?"),
        ("--covariates Y", 2, "outcome 'Y' is among the covariates"),
        ("--categorical member", 2, "not in --covariates"),
        ("--treated 7", 2, "--treated '7' is not among 0, 1"),
        ("--level 95", 2, "--level must lie between 0 and 1"),
        ("--seed -1", 2, "--seed"),
        ("--tolerance 0.1", 2, "--tolerance needs --method stable"),
        ("--method entropy --bounds low", 2, "--bounds takes numbers"),
        ("--method magic", 2, "entropy"),
        ("--outcom y", 2, "--outcome"),
        ("--outcome start", 2, "is not a number"),
        ("--encoding klingon", 2, "--encoding 'klingon'"),
        ("--method entropy --bounds 0.99,1.01", 3, "cannot be balanced"),
    ],
)
def test_invalid_flags_print_one_line_error(cli, flags, code, message):
    assert message in cli.get_error(f"{EFFECT} {flags}", code)


def test_library_errors_show_arguments_as_flags(cli):
    table = make_table().rename(columns={"income": "level=1"})
    table.assign(treat=table.treat.map({0: "a", 1: "b"})).to_csv("arms.csv")
    assert "with --treated." in cli.get_error("weights arms.csv --treatment treat --covariates age")
    table.loc[3, "level=1"] = None
    table.to_csv("gaps.csv")
    error = cli.get_error("weights gaps.csv --treatment treat --covariates level=1")
    assert "1 in 'level=1'. Pass --missing indicator to" in error


@pytest.mark.parametrize(
    ("failure", "code"),
    [(KeyboardInterrupt(), 130), (bl.ConvergenceError("No."), 4), (KeyError("x"), 1)],
)
def test_failure_writes_no_file_and_no_traceback(cli, monkeypatch, failure, code):
    def raise_failure(*_):
        raise failure

    monkeypatch.setattr(bl.EntropyBalancing, "compute_weights", raise_failure)
    exit_code, stdout, stderr = cli.run_command(
        f"weights data.csv {ENTROPY_FLAGS} --output out.csv"
    )
    assert (exit_code, stdout) == (code, "")
    assert stderr.count("\n") <= 1
    assert [path.name for path in Path().iterdir()] == ["data.csv"]


def test_output_escapes_markup_and_control_characters(cli):
    labels = {"north": "[/bold]", "south": ":smile:", "west": "\x1b[31mred"}
    make_table().replace({"region": labels}).to_csv("data.csv")
    stdout = cli.get_output(f"weights data.csv {ENTROPY_FLAGS}")
    assert all(f"region[{label}]" in stdout for label in ["[/bold]", ":smile:", r"\x1b[31mred"])


def test_json_has_null_for_an_undefined_ratio(cli):
    table = make_table()
    table.loc[table.member & (table.treat == 0), "y"] = 0
    table.to_csv("data.csv")
    summary = cli.get_json(f"{EFFECT} --method ipw --by member --contrast ratio")
    assert {row["level"]: row["value"] is None for row in summary["groups"]} == {False: 0, True: 1}


def test_check_fails_when_gap_exceeds_tolerance(cli):
    command = "check --function-class rkhs --divergence kl --rows 12"
    (result,) = cli.get_json(command)["checks"]
    problem = bl.Problem(*bl.bench.shifted_normals(12, 4, d=2), bl.RKHS(), bl.KL())
    assert result["dual"] == pytest.approx(problem.solve(mu=3).primal_value)
    assert cli.run_command(f"{command} --tol 1e-300")[0] == 4


def test_documented_commands_succeed(cli, samples):
    page = (ROOT / "docs" / "command-line.md").read_text(encoding="utf-8")
    Path("census.json").write_text(re.search(r"```json\n(.*?)```", page, re.DOTALL)[1])
    for block in re.findall(r"```sh\n(.*?)```", page, re.DOTALL):
        for command in block.splitlines():
            assert cli.get_output(command.removeprefix("balancing "))
    assert "balancing reweight sample.csv" in Path("out.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("command", ["", "effect", "weights", "reweight", "check", "bench"])
def test_help_has_examples(cli, command):
    assert "Examples" in cli.get_output(f"{command} --help")


def test_help_imports_no_numerical_library():
    command = [sys.executable, "-X", "importtime", "-m", "balancing", "effect", "--help"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", check=True)
    assert not re.search(r"\b(numpy|pandas|pyarrow)\b", process.stderr)


def test_effect_prints_largest_smd_ess_and_negative_weights(cli):
    command = "effect data.csv --treatment treat --outcome y --covariates age --estimand ate"
    command += " --method stable --tolerance 0.05"
    output, summary = cli.get_output(command), cli.get_json(command)
    # The arms lie at the tolerance, on opposite sides of the target.
    assert (summary["largest_smd"], summary["negative_weights"]) == (pytest.approx(0.1), 0)
    assert re.search(r"largest SMD +0\.100 in age.*\nESS .*\nnegative weights +0 of", output)
