"""The documentation's code runs, and its copies of example files are current."""

import math
import pkgutil
import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize(
    "page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix()
)
CODE_BLOCK = re.compile(r"^(?:<!-- (\S+) -->\n)?```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


def run_example(name, *arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


@each_page
def test_page_code_runs_and_links_resolve(page):
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": __name__}
    for source, code in CODE_BLOCK.findall(text):
        if source:
            assert code == (ROOT / source).read_text(encoding="utf-8")
        elif page.name != "gallery.md":  # test_gallery.py runs its code.
            exec(compile(code, page.name, "exec"), namespace)
    for link in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / link).exists(), link


def test_reference_documents_every_public_name():
    import balancing as bl

    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    entries = re.findall(r"^::: (\S+)", text, re.MULTILINE)
    assert {f"balancing.{name}" for name in bl.__all__} <= set(entries)
    for entry in entries:
        assert pkgutil.resolve_name(entry).__doc__, entry


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("quickstart.py", r"15,992 controls to 185 trainees by kernel Newton[^$]*holds +True"),
        ("jensen_shannon.py", r"(CLARABEL .*\n){2}clipped ratio .*\nfeature Newton"),
        ("total_variation.py", r"(bias .*\n.*){3}"),
        ("fairness.py", r"share 0\.100 +certified True\n.*share 0\.100 +certified True"),
        ("validate_duality.py", r"(primal .*\n.*){12}"),
    ],
)
def test_examples_run(name, expected, monkeypatch, capsys):
    run_example(name, monkeypatch=monkeypatch)
    assert re.search(expected, capsys.readouterr().out)


@pytest.mark.parametrize("figure", ["discrete", "gaussian", "ihdp"])
def test_figures_are_drawn(figure, monkeypatch, request):
    file = request.getfixturevalue("data") / "ihdp" / "ihdp_npci_1.csv" if figure == "ihdp" else ""
    run_example(
        "paper_figures.py", figure, "--data", file, "--output", "out.png", monkeypatch=monkeypatch
    )
    assert plt.imread("out.png").std() > 0


def test_peer_solvers_return_the_same_weights():
    import peers
    import speed

    import balancing as bl

    rows = bl.bench.shifted_normals(60, 15, d=3)
    kernels = [
        speed.make_kernel_case(60, 0.1, d, seed=0) for d in (bl.NonnegativeChiSquared(), bl.KL())
    ]
    transport_peers = {"Clarabel": lambda *rows: peers.prepare_clarabel_transport(*rows, mu=3)}
    for case in [*kernels, speed.Case("", rows, bl.Lipschitz(), None, {"mu": 3}, transport_peers)]:
        peer_weights = case.peers["Clarabel"](*case.rows)()
        assert case.solve().weights == pytest.approx(peer_weights, abs=0.02)
    for case in [
        *(speed.make_libsvm_case(80, use_energy, seed=0) for use_energy in (True, False)),
        *(speed.make_wide_case(10, 40, coef_norm, seed=0) for coef_norm in (1, 2, math.inf)),
        speed.make_raking_case(300, [2, 3, 9], seed=0),
    ]:
        (prepare_peer,) = case.peers.values()
        assert np.array(case.solve().weights) == pytest.approx(prepare_peer(*case.rows)(), abs=1e-3)
