"""The report, rebuilt from a saved study."""

import base64
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest

import gmm_jax as gj
from gmm_jax.report import FILES

COLUMNS = ("<script>alert('é')</script>", 'cost [$] in "$" & 重さ')
SOLVER = "=1+<b>$\\x$"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.addresses = [], {}, []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text.setdefault(self.tags[-1] if self.tags else "", []).append(data.strip())


@pytest.fixture(scope="module")
def study():
    old = gj.load_study(Path(__file__).parent / "formats" / "study-1.gmm")
    tables = {n: getattr(old, n).replace("em", SOLVER) for n in ("runs", "costs", "held_out")}

    def renamed(by_solver):
        return {SOLVER if name == "em" else name: value for name, value in by_solver.items()}

    settings = old.settings | {"source": "<i>a&b.csv", "solvers": renamed(old.settings["solvers"])}
    best = replace(old.best, columns=COLUMNS)
    return replace(old, **tables, traces=renamed(old.traces), best=best, settings=settings)


@pytest.fixture(scope="module")
def folder(study, tmp_path_factory):
    return gj.write_report(study, tmp_path_factory.mktemp("report") / "new").parent


def test_the_page_opens_with_the_verdict_and_needs_no_other_file(study, folder):
    page = Page(folder / "report.html")
    assert page.tags[page.tags.index("body") + 1] == "h1"
    assert page.text["h1"][0] == str(study.verdict)
    assert "−1,130.26" in page.text["td"] and study.settings["call"] in page.text["pre"][0]
    assert len(page.addresses) == 10 and all(a.startswith("data:image/") for a in page.addresses)


def test_names_appear_as_typed_in_the_page_and_its_figures(folder):
    page = Page(folder / "report.html")
    assert not {"script", "b", "i"} & set(page.tags)
    assert ", ".join(COLUMNS) in page.text["dd"] and SOLVER in page.text["th"]
    assert "<i>a&b.csv" in page.text["strong"]
    images = (ElementTree.fromstring(base64.b64decode(a.split(",")[1])) for a in page.addresses)
    assert {*COLUMNS, SOLVER} <= {text for image in images for text in image.itertext()}


def test_the_results_lie_beside_it_with_no_formula(study, folder):
    assert sorted(path.name for path in folder.iterdir()) == sorted(FILES)
    runs = pd.read_csv(folder / "runs.csv")
    assert runs["solver"].unique().tolist() == ["'" + SOLVER, "adam", "lbfgs"]
    assert runs["log_likelihood"].tolist() == pytest.approx(study.runs["log_likelihood"], 1e-14)
    assert gj.load_study(folder / "study.gmm").verdict == study.verdict


def test_a_study_with_no_sound_run_still_has_a_report(study, tmp_path):
    runs = study.runs.assign(status="degenerate", sound=False, optimum=0)
    runs["passes_to_target"] = runs["seconds_to_target"] = float("nan")
    page = Page(gj.write_report(replace(study, runs=runs), tmp_path))
    assert "no run ended in a sound fit" in page.text["h1"][0]
    assert "nan" not in page.text["td"]


@pytest.mark.parametrize("declared", [True, False])
def test_an_input_is_never_replaced(study, tmp_path, declared):
    (data := tmp_path / "runs.csv").write_text("a\n1\n")
    if not declared:
        study = replace(study, settings=study.settings | {"path": str(data)})
    with pytest.raises(ValueError, match="is an input"):
        gj.write_report(study, tmp_path, inputs=[data] * declared)
    assert list(tmp_path.iterdir()) == [data] and data.read_text() == "a\n1\n"


def test_a_report_cut_short_leaves_no_older_page_beside_the_new_study(study, tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    (tmp_path / "report.html").write_text("an older study")
    monkeypatch.setattr("gmm_jax.report.render", interrupt)
    with pytest.raises(KeyboardInterrupt):
        gj.write_report(study, tmp_path)
    assert "gmm-jax report" in (tmp_path / "report.html").read_text()
    assert gj.load_study(tmp_path / "study.gmm").runs.equals(study.runs)
