"""Small problems never import numba; compiled code is bit-identical, and cached if possible."""

import errno
import importlib
import subprocess
import sys
from pathlib import Path

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

import balancing
from balancing.utils import compilation

SOLVE_SMALL_THEN_LARGE = """
import sys
import numpy as np
from balancing.divergences import KL, Bounded, ChiSquared, Heteroskedastic, LinearCost
from balancing.transport.costs import StoredCosts
from balancing.transport.forest_solver import ForestSolver
from balancing.transport.line_solver import LineSolver

def solve_problems(n, m):
    rng = np.random.default_rng(0)
    x, z, p, q = rng.normal(size=n), rng.normal(size=m), np.full(n, 1 / n), np.full(m, 1 / m)
    costs, divergences = StoredCosts(abs(z[:, None] - x)), [ChiSquared(), Bounded(KL(), 0.2, 3)]
    divergences.append(LinearCost(Heteroskedastic(KL(), np.exp(x)), rng.random(n)))
    solvers = [ForestSolver(costs, p, q, divergence) for divergence in divergences]
    solvers += [LineSolver(x, z, p, q, divergence) for divergence in divergences]
    solutions = [solver.solve(5.0) for solver in solvers]
    return [(solution.potentials.tobytes(), solution.flows.tobytes()) for solution in solutions]

interpreted = solve_problems(40, 15)
print("numba" in sys.modules)
solve_problems(3000, 70)
print("numba" in sys.modules, solve_problems(40, 15) == interpreted)
"""

CALLER = """
from balancing.utils.compilation import mark_jitable
from formulas.callee import get_constant

mark_jitable(get_constant)

@mark_jitable
def call_callee():
    return get_constant()
"""


@pytest.fixture
def caller_runner(tmp_path, monkeypatch):
    """A function that imports, compiles and calls a caller whose callee is in another directory."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(compilation, "_interpreted_pair_count", 0)
    (tmp_path / "formulas").mkdir()
    (tmp_path / "caller.py").write_text(CALLER)
    monkeypatch.syspath_prepend(tmp_path)

    def run_caller(constant):
        (tmp_path / "formulas/callee.py").write_text(f"def get_constant(): return {constant}")
        monkeypatch.setattr(compilation, "_jitable_functions", [])
        monkeypatch.setattr(compilation, "_compiled_functions", {})
        try:
            function = importlib.import_module("caller").call_callee
            compilation.compile_if_large(10**6, function)
            assert compilation.get_implementation(function) is not function
            return compilation.get_implementation(function)()
        finally:
            for name in ("caller", "formulas", "formulas.callee"):
                sys.modules.pop(name, None)

    return run_caller


@pytest.fixture(params=["no_writable_directory", "disk_full"])
def unwritable_cache(request, monkeypatch, tmp_path):
    def raise_os_error(*arguments, **keywords):
        raise OSError(errno.ENOSPC if request.param == "disk_full" else errno.EROFS, request.param)

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    if request.param == "disk_full":
        monkeypatch.setattr(IndexDataCacheFile, "_open_for_write", raise_os_error)
    else:
        monkeypatch.setattr("numba.core.caching.tempfile.TemporaryFile", raise_os_error)


def test_small_problems_skip_numba_and_match_compiled_results_bitwise():
    command = [sys.executable, "-c", SOLVE_SMALL_THEN_LARGE]
    output = subprocess.check_output(command, cwd=Path(balancing.__file__).parents[1], text=True)
    assert output.split() == ["False", "True", "True"]


def test_cache_is_reused_until_a_callee_changes(caller_runner, monkeypatch, capsys):
    monkeypatch.setattr(numba.config, "DEBUG_CACHE", True)
    for constant, expected_hit_count in [(1, 0), (1, 1), (2, 0)]:
        assert caller_runner(constant) == constant
        assert capsys.readouterr().out.count("data loaded") == expected_hit_count


def test_jitable_function_runs_without_writable_cache(caller_runner, unwritable_cache):
    assert caller_runner(3) == 3


@pytest.mark.parametrize("unwritable_cache", ["no_writable_directory"], indirect=True)
def test_compiled_norms_import_without_writable_cache(unwritable_cache):
    spec = importlib.util.find_spec("balancing.transport.compiled_norms")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    assert callable(module.fill_norm_distances)
