"""The HTML report matches the fit, and escapes every name that comes from the data."""

import pickle
import re
import weakref
from html.parser import HTMLParser

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
from study_data import COVARIATES, make_study_data

import balancing as bl
from balancing.estimation.design import Study

DATA = make_study_data(160)
METHODS = [
    None,
    bl.Minimax(bl.RKHS(), bl.KL(), ess=50),
    bl.EntropyBalancing(),
    bl.StableWeights(0.05),
    bl.DensityRatio(),
]


class Page(HTMLParser):
    """The text, table rows and figures inside each element that has an id."""

    def __init__(self, path):
        super().__init__()
        self.source = path.read_text(encoding="utf-8")
        self.tags, self.attributes, self._open_elements = set(), [], []
        self.text, self.rows, self.figures = {}, {}, []
        self.feed(self.source)
        assert not self._open_elements

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes
        if tag != "meta":
            self._open_elements.append((tag, dict(attributes).get("id")))
        if tag == "svg":
            self.figures.append(dict(attributes)["aria-label"])
        for _, name in self._open_elements:
            if name and tag == "tr":
                self.rows.setdefault(name, []).append([])
            elif name and tag in ("th", "td"):
                self.rows[name][-1].append("")

    def handle_endtag(self, tag):
        assert self._open_elements.pop()[0] == tag

    def handle_data(self, data):
        is_cell = any(tag in ("th", "td") for tag, _ in self._open_elements)
        for tag, name in self._open_elements:
            if key := name or (tag if tag in ("svg", "h1", "footer") else None):
                self.text[key] = self.text.get(key, "") + data
            if name and is_cell:
                self.rows[name][-1][-1] += data


@pytest.fixture
def render_page(tmp_path):
    def write_and_parse(result, *arguments, **options):
        result.report(tmp_path / "report.html", *arguments, **options)
        return Page(tmp_path / "report.html")

    return write_and_parse


@pytest.fixture(scope="module")
def learned_estimate():
    return bl.estimate_effect(DATA, "treat", "y", COVARIATES)


def parse_numbers(text):
    matches = re.findall(r"−?\d[\d,]*\.?\d*(?:e[−+]\d+)?", text)
    return [float(x.replace("−", "-").replace(",", "")) for x in matches]


@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_report_shows_values_of_each_method(method, render_page):
    fit = bl.balance(DATA, "treat", COVARIATES, method=method)
    page, estimate = render_page(pickle.loads(pickle.dumps(fit)), "y"), fit.estimate("y")
    assert parse_numbers(page.text["value"]) == pytest.approx([estimate.value], rel=1e-3)
    assert parse_numbers(page.text["interval"]) == pytest.approx([95, *estimate.interval], rel=1e-3)
    displayed = {
        name: parse_numbers(" ".join(cells)) for name, *cells in page.rows["balance-table"][1:]
    }
    for name, row in fit.table().iterrows():
        assert displayed[name][:2] == pytest.approx([row.smd_before, row.smd_after], abs=6e-4)
        assert displayed[name][2:] == pytest.approx([row.target, row.before, row.after], rel=5e-3)
    assert parse_numbers(page.rows["weights-table"][1][2]) == pytest.approx([fit.ess[0]], rel=1e-3)
    kinds = [name.split()[0] for name in page.figures]
    assert kinds == ["Love", "Weights", "Overlap", "Frontier", "Sensitivity"]
    if solution := fit.solutions.get(0):
        _, gap, violation, certified = page.rows["certificate-table"][1]
        expected = pytest.approx([solution.gap, solution.violation], rel=0.06, abs=0)
        assert (parse_numbers(f"{gap} {violation}"), certified) == (expected, "yes")
    else:
        assert "There is none" in page.text["certificate"]
    assert ("a reference" in page.text["frontier"]) == (solution is None)


def test_report_shows_learned_estimate_and_its_certificate(learned_estimate, render_page):
    page = render_page(learned_estimate)
    assert [row[-1] for row in page.rows["certificate-table"][1:]] == ["yes"]
    assert f"{(learned_estimate.fit.weights < 0).sum()} of" in page.text["weights"]
    assert render_page(pickle.loads(pickle.dumps(learned_estimate.fit))).text == page.text


def test_report_is_self_contained(learned_estimate, render_page):
    page = render_page(learned_estimate)
    assert not page.tags & {"script", "link", "img", "image", "iframe", "object"}
    ids = [value for name, value in page.attributes if name == "id"]
    links = [value for name, value in page.attributes if name.endswith(("href", "src"))]
    assert len(ids) == len(set(ids))
    assert {*links, *re.findall(r"url\((.*?)\)", page.source)} <= {f"#{name}" for name in ids}
    assert "://" not in page.source
    assert re.search(r"balancing \d+\.\d+", page.text["footer"])


def test_report_without_outcome_explains_how_to_add_one(render_page):
    page = render_page(bl.balance(DATA, "treat", COVARIATES, method=bl.EntropyBalancing()))
    assert not {"value", "sensitivity", "command"} & set(page.text)
    assert "fit.report(path, outcome=" in page.text["estimate"]


def test_report_escapes_names(render_page):
    names = ["<script>x()</script>", r"$\frac{a$ & $b_1$", "地域" + "long" * 50]
    data = DATA.rename(columns=dict(zip(COVARIATES, names, strict=True)) | {"y": "<u>y"})
    data["treat"] = data["treat"].map({0: '"><i>', 1: "{{ 7 * 7 }}"})
    data["site"] = np.resize(["</table>", "<b>"], len(data))
    options = {"treated": "{{ 7 * 7 }}", "by": "site", "method": bl.DensityRatio()}
    with mpl.rc_context({"text.usetex": True}):
        page = render_page(bl.balance(data, "treat", names, **options), "<u>y", command="a <em> &")
    assert not page.tags & {"script", "u", "i", "b", "em"}
    assert all(name in page.text["balance-table"] for name in names)
    assert all(name in page.text["svg"] for name in [*names[:2], "地域long", "[north]"])
    assert "<u>y" in page.text["h1"]
    assert "{{ 7 * 7 }}" in page.text["estimate"]
    assert page.rows["levels"][1][0] == "</table>"
    assert page.text["command"] == "a <em> &"


def test_report_code_reproduces_the_estimate(render_page):
    weights, method = np.linspace(1, 2, len(DATA)), bl.StableWeights(0.02, (0.1, 9))
    fit = bl.balance(DATA, "treat", iter(COVARIATES), "ATE", method, sample_weight=weights)
    estimate = fit.estimate("y", "ratio", level=np.float64(0.9))
    page, names = render_page(estimate), {"data": DATA, "sample_weight": weights}
    exec(page.text["code"], names)
    assert names["estimate"].interval == estimate.interval
    assert "divided by" in page.text["estimate"]


def test_report_supports_target_of_means_and_shares(render_page):
    target = {"age": 46, "region": pd.Series({"north": 0.3, "south": 0.3, "west": 0.4})}
    estimate = bl.estimate_mean(DATA, target, "y")
    page, names = render_page(estimate.fit), {"source": DATA}
    exec(page.text["code"], names)
    assert names["estimate"].value == estimate.value
    assert "only by its means and shares" in page.text["overlap"]
    assert "no curve to draw" in page.text["sensitivity"]


def test_report_lists_all_groups_and_plots_the_largest(render_page):
    data = make_study_data(600).assign(arm=np.arange(600) % 3, site=np.arange(600) // 150)
    fit = bl.balance(data, "arm", ["age"], "ATE", bl.EntropyBalancing(), by="site")
    page = render_page(fit, "y")
    assert [len(page.rows[n]) - 1 for n in ("contrasts", "levels", "weights-table")] == [3, 4, 12]
    assert "4 largest of 12" in page.text["frontier"]


def test_report_on_many_rows_is_small_and_notes_subsampling(render_page):
    page = render_page(
        bl.balance(make_study_data(60_000), "treat", COVARIATES, method=bl.EntropyBalancing())
    )
    assert len(page.source) < 80_000
    assert "estimated from a sample of" in page.text["frontier"]


def test_report_notes_truncated_covariates(render_page):
    source = np.random.default_rng(0).normal(size=(200, 60))
    page = render_page(bl.reweight(source, source[:50], method=bl.StableWeights(0.2)))
    assert "The worst 40 of 60" in page.text["balance"]
    assert sum(row[0] != "Covariate" for row in page.rows["balance-table"]) == 60


def test_report_supports_no_covariates(render_page):
    assert len(render_page(bl.balance(DATA, "treat", []), "y").figures) >= 4


def test_diagnostics_are_computed_once(monkeypatch):
    fit = bl.balance(DATA, "treat", COVARIATES, method=bl.EntropyBalancing())
    table = fit.table()
    table["after"] = 0.0
    monkeypatch.delattr(Study, "make_task")
    assert repr(fit)
    assert len(fit.overlap()) == 1
    assert fit.table()["after"].all()


def test_fit_is_freed_with_its_estimate():
    estimate = bl.estimate_effect(DATA, "treat", "y", COVARIATES, method=bl.EntropyBalancing())
    fit = weakref.ref(estimate.fit)
    del estimate
    assert fit() is None


def test_report_applies_the_smd_threshold_between_arms(render_page):
    fit = bl.balance(DATA, "treat", ["age"], "ATE", bl.StableWeights(0.08))
    page = render_page(fit)
    assert "1 of 1 lies beyond" in " ".join(page.text["balance"].split())
    assert "→ 0.160" in page.text["estimate"]


def test_report_shows_negative_weights_and_effective_clusters(render_page):
    table, clusters = DATA.assign(age=DATA["age"] + 20 * DATA["treat"]), np.arange(160) // 20
    method = bl.Minimax(bl.Linear(), bl.ChiSquared(), delta=0)
    fit = bl.balance(table, "treat", ["age"], method=method, cluster=clusters)
    page, totals = render_page(fit), (fit.weights * (1 - DATA["treat"])).groupby(clusters).sum()
    negative_count = (fit.weights < 0).sum()
    expected = [negative_count, 8, totals.sum() ** 2 / (totals @ totals)]
    actual = parse_numbers(" ".join(page.rows["weights-table"][1][-3:]))
    assert actual == pytest.approx(expected, rel=1e-3)
    assert f"Negative weights{negative_count} of" in page.text["estimate"]
    assert "would be as precise" not in page.text["weights"]
