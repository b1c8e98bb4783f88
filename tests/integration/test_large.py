"""Large problems: memory use and limits, progress display and interruption."""

import os
import signal
import subprocess
import sys
import textwrap
import tracemalloc

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import balancing as bl
from balancing.utils import memory

requires_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="uses Linux resource limits and pseudoterminals"
)

LONG_SOLVE_SCRIPT = """
    import signal, balancing as bl
    signal.signal(signal.SIGINT, signal.default_int_handler)  # SIGINT is ignored in background jobs
    bl.Problem(*bl.bench.shifted_normals(100, 1_000_000), bl.RKHS(bl.Gaussian(3.0))).solve(mu=1)
"""


def start_python(code, **options):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TERM": "xterm"}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.Popen(command, env=environment, **options)


def compute_gaussian_kernel(a, b):
    return np.exp(-cdist(a, b, "sqeuclidean") / 8)


@pytest.mark.parametrize("divergence", [bl.NonnegativeChiSquared(), bl.KL()], ids=str)
def test_blocked_kernel_matches_stored_kernel_in_less_memory(divergence, monkeypatch):
    rows = bl.bench.shifted_normals(4000, 300)
    stored = bl.Problem(*rows, bl.RKHS(), divergence).solve(sigma2=1 / 4000)
    monkeypatch.setattr(memory, "_MAX_CACHE_BYTES", 2**22)
    tracemalloc.start()
    blocked = bl.Problem(*rows, bl.RKHS(), divergence).solve(sigma2=1 / 4000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert blocked.weights == pytest.approx(stored.weights, abs=1e-5)
    assert peak < 8 * 4000**2 / 3


@pytest.mark.parametrize("d", [1, 6])
def test_target_larger_than_the_sketch_matches_the_closed_form(d, monkeypatch):
    monkeypatch.setattr("balancing.classes.kernel_space._MIN_TARGET_POINTS", 100)
    source, target = bl.bench.shifted_normals(300, 2000, d)
    system = compute_gaussian_kernel(source, source) + 0.3 * np.eye(300)
    embedding_term, constant_term = np.linalg.solve(
        system, np.c_[compute_gaussian_kernel(source, target).mean(axis=1), np.ones(300)]
    ).T
    expected = 300 * (
        embedding_term + constant_term * (1 - embedding_term.sum()) / constant_term.sum()
    )
    solution = bl.Problem(source, target, bl.RKHS(bl.Gaussian(2.0))).solve(sigma2=1e-3)
    assert solution.weights == pytest.approx(expected, abs=1e-6)


@requires_linux
def test_memory_limit_selects_blocked_kernel_or_raises():
    code = """
        import resource, psutil, scipy.linalg, balancing as bl
        small, large = bl.bench.shifted_normals(9000, 300), bl.bench.shifted_normals(200_000, 300)
        bl.Problem(small[0][:3000], small[1], bl.RKHS()).solve(mu=1)
        limit = psutil.Process().memory_info().vms + 400_000_000
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        print(bl.Problem(*small, bl.RKHS(), bl.KL()).solve(sigma2=1e-3).certified)
        for function_class in (bl.RKHS(), bl.RKHS(rank=5000)):
            try:
                bl.Problem(*large, function_class)
            except bl.InputError as error:
                print(error)
    """
    lines = start_python(code, stdout=subprocess.PIPE, text=True).communicate()[0].splitlines()
    assert lines[0] == "True"
    assert "Pass rank=" in lines[1]
    assert "smaller rank" in lines[2]


@requires_linux
def test_long_solve_shows_progress_on_a_terminal_and_stops_on_sigint():
    master, terminal = os.openpty()
    process = start_python(LONG_SOLVE_SCRIPT, stderr=terminal)
    os.close(terminal)
    try:
        output = b""
        while b"Embedding the target" not in output:
            output += os.read(master, 1000)
        process.send_signal(signal.SIGINT)
        while b"KeyboardInterrupt" not in output:
            output += os.read(master, 1000)
        # The whole solve would take a quarter of an hour.
        assert process.wait(timeout=60) == -signal.SIGINT
    finally:
        process.kill()
        os.close(master)


def test_progress_is_hidden_without_a_terminal(monkeypatch, capfd):
    monkeypatch.setattr("balancing.utils.progress._DISPLAY_DELAY_SECONDS", 0.0)
    monkeypatch.setattr("balancing.utils.progress._REFRESH_SECONDS", 0.001)
    bl.Problem(*bl.bench.shifted_normals(1500, 300), bl.RKHS()).solve(mu=10)
    assert capfd.readouterr() == ("", "")
