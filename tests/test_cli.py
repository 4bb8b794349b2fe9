import io
import itertools
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from reference import log_joint

import gmm_jax as gj
from gmm_jax.cli import main
from gmm_jax.engine.progress import Progress

FAITHFUL = gj.dataset("faithful")
OPTIMUM = -1130.264


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: (main([str(word) for word in words]), *capsys.readouterr())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "faithful.gmm"
    gj.fit(FAITHFUL, 2).save(path)
    return path


@pytest.fixture
def frame():
    return pd.read_csv(FAITHFUL)


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def joint(weights, means, covariances, x):
    return np.exp(log_joint(gj.Params.from_moments(weights, means, covariances), x))


def test_json_holds_the_parameters_that_give_its_likelihood(run, frame):
    code, out, _ = run("fit", FAITHFUL, "-k", 2, "--json", "--save", "m.gmm")
    got = strict(out)
    assert (code, got["status"], got["rows"], got["notes"]) == (0, "converged", 272, [])
    assert got["columns"] == ["eruptions", "waiting"]
    densities = joint(got["weights"], got["means"], got["covariances"], frame).sum(1)
    assert np.log(densities).sum() == pytest.approx(OPTIMUM, abs=1e-3)
    assert got["bic"] == pytest.approx(-2 * OPTIMUM + 11 * np.log(272), abs=1e-2)
    assert gj.load("m.gmm").log_likelihood == got["log_likelihood"]


def test_names_appear_as_typed_and_what_is_left_out_is_said(run, frame):
    names = ["[bold]time, min[/]", "wait\x1b[31m $é$"]
    frame.set_axis(names, axis=1).assign(site="a", id=1, n=2).to_csv("odd.csv", index=False)
    code, out, _ = run("fit", "odd.csv", "-k", 2, "--drop", "id,n")
    assert code == 0 and "\x1b" not in out
    assert '272 rows and 2 columns: "[bold]time, min[/]", "wait\\x1b[31m $é$"' in out
    assert 'Left out "site": text.' in out and f"{OPTIMUM}" in out
    chosen = strict(run("fit", "odd.csv", "-k", 2, "--json", "--columns", *names[::-1])[1])
    assert chosen["columns"] == names[::-1]


def test_a_degenerate_fit_is_said_plainly_and_has_its_own_exit_code(run, frame):
    frame.assign(waiting=frame["eruptions"] > 3).astype(float).to_csv("two.csv", index=False)
    code, out, _ = run("fit", "two.csv", "-k", 2)
    assert code == 3 and "DEGENERATE" in out and '--drop "waiting"' in out


@pytest.mark.parametrize("earlier", [False, True])
def test_ctrl_c_keeps_the_best_so_far_and_any_earlier_model(run, model, monkeypatch, earlier):
    calls = itertools.count()
    if earlier:
        shutil.copy(model, "m.gmm")

    def interrupt_the_second(*_):
        if next(calls) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "update", interrupt_the_second)
    code, out, _ = run("fit", FAITHFUL, "-k", 2, "--json", "--save", "m.gmm")
    assert (code, strict(out)["status"]) == (130, "interrupted")
    assert strict(out)["log_likelihood"] == pytest.approx(OPTIMUM, abs=1)
    saved = {"m.gmm": "converged", "m-interrupted.gmm": "interrupted"}
    assert {name: gj.load(name).status for name in os.listdir()} == (
        saved if earlier else {"m.gmm": "interrupted"}
    )


def test_an_interrupted_comparison_leaves_an_earlier_study(run, monkeypatch):
    earlier = gj.load_study(Path(__file__).parent / "formats" / "study-1.gmm")
    earlier.save("results/study.gmm")
    cut = replace(earlier, settings=earlier.settings | {"interrupted": True})
    monkeypatch.setattr(gj, "compare", lambda *_, **__: cut)
    monkeypatch.setattr("gmm_jax.report.page.render", str)
    code, out, _ = run("compare")
    assert code == 130 and str(Path("results/interrupted/report.html")) in out
    assert not gj.load_study("results/study.gmm").interrupted
    assert gj.load_study("results/interrupted/study.gmm").interrupted


@pytest.mark.skipif(sys.platform == "win32", reason="no SIGTERM to catch")
def test_sigterm_saves_the_best_so_far(tmp_path):
    words = "-k 2 --solver em --seeds 1 --tol 0 --max-passes 10000000 --save m.gmm --checkpoint ."
    command = [sys.executable, "-m", "gmm_jax", "fit", FAITHFUL, *words.split()]
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    with subprocess.Popen(command, env=env, cwd=tmp_path, stdout=subprocess.DEVNULL) as child:
        while child.poll() is None and not (tmp_path / "stage-1.gmm").exists():
            time.sleep(0.02)
        child.terminate()
    fit = gj.load(tmp_path / "m.gmm")
    assert (child.returncode, fit.status) == (130, "interrupted")
    assert fit.log_likelihood == pytest.approx(OPTIMUM, abs=1e-3)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "COMMAND"),
        ("fit absent.csv -k 2", "no such file"),
        ("fit DATA -k two", "'two'"),
        ("fit DATA -k 0", "at least 1"),
        ("fit DATA -k 2 --family round", "unknown family"),
        ("fit DATA -k 2 --solver newton", "unknown solver"),
        ("fit DATA -k 2 --drop height", '"height"'),
        ("fit DATA -k 2 --tol nan", "tol"),
        ("fit DATA -k 2 --save DATA", "is an input"),
        ("fit DATA -k 2 --by waiting --prior", "--prior"),
        ("fit DATA -k 2 --coordinator nowhere", "HOST:PORT"),
        ("fit DATA -k 2 --process 1", "coordinator"),
        ("select DATA -k 3-1", "1-9"),
        ("compare --out DATA", "not a writable folder"),
        ("compare --seeds 10000000", "limit"),
        ("report MODEL --out elsewhere", "study"),
        ("predict DATA DATA", "model"),
        ("predict MODEL IRIS", '"eruptions"'),
        ("predict MODEL DATA --out MODEL", "is an input"),
        ("sample MODEL -n 5 --out MODEL", "is an input"),
        ("sample MODEL -n 0", "at least 1"),
    ],
)
def test_bad_input_is_one_line(run, model, frame, words, cause):
    frame.to_csv("data.csv", index=False)
    files = {"DATA": "data.csv", "MODEL": model, "IRIS": gj.dataset("iris")}
    code, out, err = run(*(files.get(word, word) for word in words.split()))
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("error: ") and cause in err
    assert os.listdir() == ["data.csv"] and pd.read_csv("data.csv").equals(frame)


def test_predict_matches_by_name_and_keeps_every_row_and_column(run, model, frame, monkeypatch):
    monkeypatch.setattr("gmm_jax.cli.applying.MOST_CELLS", 200)
    given = frame[["waiting", "eruptions"]].assign(label="007")
    given.to_csv("new.csv", index=False)
    assert run("predict", model, "new.csv", "--out", "out.csv")[0] == 0
    got, params = pd.read_csv("out.csv", dtype={"label": str}), gj.load(model).params
    pd.testing.assert_frame_equal(got.iloc[:, :3], given)
    expected = joint(params.weights, params.means, params.covariances, frame)
    np.testing.assert_array_equal(got["gmm_label"], expected.argmax(1))
    np.testing.assert_allclose(got["gmm_probability_1"], expected[:, 1] / expected.sum(1))
    np.testing.assert_allclose(got["gmm_log_density"], np.log(expected.sum(1)))

    frame.to_csv("bare.csv", index=False, header=False)
    bare = pd.read_csv(io.StringIO(run("predict", model, "bare.csv")[1]))
    np.testing.assert_allclose(bare["log_density"], got["gmm_log_density"])


def test_predict_reads_its_own_output_and_leaves_an_empty_row_unlabelled(run, frame):
    frame.rename(columns={"waiting": "=A1"}).to_csv("odd.csv", index=False)
    assert run("fit", "odd.csv", "-k", 2, "--save", "odd.gmm")[0] == 0
    assert run("sample", "odd.gmm", "-n", 3, "--out", "drawn.csv")[0] == 0
    with open("drawn.csv", "a") as file:
        file.write("NA,NA,0\n")
    code, out, remarks = run("predict", "odd.gmm", "drawn.csv")
    table = pd.read_csv(io.StringIO(out))
    assert code == 0 and "1 row with no numbers" in remarks
    assert table["gmm_label"][:3].tolist() == table["label"][:3].tolist()
    assert table.loc[3, ["gmm_label", "gmm_log_density"]].isna().all()


def test_predict_from_text_to_parquet_writes_numbers_whatever_a_column_is_called(run, frame):
    given = frame.rename(columns={"waiting": "self"}).astype(float).assign(code="007")
    given.to_csv("in.csv", index=False)
    assert run("fit", "in.csv", "-k", 2, "--drop", "code", "--save", "in.gmm")[0] == 0
    assert run("predict", "in.gmm", "in.csv", "--out", "out.parquet")[0] == 0
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet").iloc[:, :3], given)


def test_impute_gives_conditional_means(run, model, tmp_path):
    (tmp_path / "gaps.csv").write_text("id,eruptions,waiting\na,3.1,\nb,,\nc,2,55\n")
    _, out, err = run("predict", model, "gaps.csv", "--impute")
    got, params = pd.read_csv(io.StringIO(out)), gj.load(model).params
    w, m, c = params.weights, params.means, params.covariances
    shares = joint(w, m[:, 0], c[:, 0, 0], [3.1])[0]
    regressed = m[:, 1] + c[:, 0, 1] / c[:, 0, 0] * (3.1 - m[:, 0])
    expected = [shares @ regressed / shares.sum(), w @ m[:, 1], 55]
    np.testing.assert_allclose(got["waiting"], expected)
    assert list(got["id"]) == ["a", "b", "c"] and "Filled 3 missing cells" in err


def test_predict_says_which_lines_it_skipped(run, model, tmp_path):
    (tmp_path / "gaps.csv").write_text("eruptions,waiting\n3.1,70\n,\n2,55\n")
    assert "Skipped 1 line" in run("predict", model, "gaps.csv")[2]


def test_samples_have_the_moments_of_the_data(run, model, frame):
    assert run("sample", model, "-n", 20000, "--out", "drawn.parquet")[0] == 0
    drawn = pd.read_parquet("drawn.parquet")
    assert list(drawn) == ["eruptions", "waiting", "label"] and len(drawn) == 20000
    np.testing.assert_allclose(drawn[list(frame)].mean(), frame.mean(), rtol=0.01)
    np.testing.assert_allclose(drawn[list(frame)].cov(), frame.cov(), rtol=0.03)


def test_groups_are_fitted_apart_and_a_small_one_is_named(run, frame):
    parts = [frame.assign(site="a"), (2 * frame).assign(site="b"), frame[:2].assign(site="c")]
    pd.concat(parts).to_csv("sites.csv", index=False)
    code, out, _ = run("fit", "sites.csv", "-k", 2, "--by", "site", "--json")
    got = {one["group"]: one["log_likelihood"] for one in strict(out)["groups"]}
    assert got == pytest.approx({"a": OPTIMUM, "b": OPTIMUM - 544 * np.log(2)}, abs=1e-3)
    assert code == 3 and [one["group"] for one in strict(out)["failed"]] == ["c"]
    assert 'No fit for group "c"' in run("fit", "sites.csv", "-k", 2, "--by", "site")[1]


def test_select_and_fit_without_k_choose_two_for_old_faithful(run, tmp_path):
    got = strict(run("select", FAITHFUL, "--family", "full", "--json", "--out", "chosen")[1])
    assert got["k"] == 2 and [row["k"] for row in got["table"]] == list(range(1, 10))
    assert pd.read_csv("chosen/selection.csv")["bic"][1] == pytest.approx(2322.192, abs=1e-2)
    assert (tmp_path / "chosen/selection.png").read_bytes().startswith(b"\x89PNG")
    assert "Chose K = 2" in run("fit", FAITHFUL)[1]


def test_compare_runs_on_old_faithful_and_its_report_can_be_rebuilt(run, tmp_path):
    code, out, _ = run("compare", "--solver", "qn2", "--seeds", 2)
    np.testing.assert_allclose(pd.read_csv("results/runs.csv")["log_likelihood"], OPTIMUM, 1e-6)
    assert code == 0 and str(gj.load_study("results/study.gmm").verdict) in out
    assert run("report", "results", "--out", "again")[1] == out.replace("results", "again")
    for name in "runs.csv", "report.html":
        assert (tmp_path / "again" / name).read_text() == (tmp_path / "results" / name).read_text()
    replace(gj.load_study("again/study.gmm"), notes=("old",)).save("again/old.gmm")
    assert "another study" in run("report", "again/old.gmm")[2]
    assert gj.load_study("again/study.gmm").notes != ("old",)


@pytest.mark.parametrize(
    ("name", "tasks", "joins"),
    [("SLURM_STEP_NUM_TASKS", 2, 1), ("OMPI_COMM_WORLD_SIZE", 2, 1), ("SLURM_NTASKS", 2, 0)],
)
def test_under_a_launcher_only_the_leader_prints_and_writes(run, monkeypatch, name, tasks, joins):
    joined = []
    monkeypatch.setenv(name, str(tasks))
    monkeypatch.setattr(gj, "join", lambda *place: joined.append(place))
    monkeypatch.setattr(gj, "is_leader", lambda: not joined)
    code, out, _ = run("fit", FAITHFUL, "-k", 2, "--save", "m.gmm")
    assert (code, len(joined)) == (0, joins)
    assert bool(out) == os.path.exists("m.gmm") == (not joins)


def test_help_imports_no_numerical_library():
    script = (
        "import sys; from gmm_jax.cli import main; main(['fit', '--help']);"
        "sys.exit(any(name in sys.modules for name in ('jax', 'numpy', 'pandas')))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "--save MODEL" in done.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="XDG folders and pipes")
@pytest.mark.parametrize("usable", [True, False])
def test_a_closed_pipe_is_quiet_and_the_cache_is_private_or_unused(model, tmp_path, usable):
    home = tmp_path if usable else model
    env = {k: v for k, v in os.environ.items() if not k.startswith("JAX_")}
    command = [sys.executable, "-m", "gmm_jax", "sample", model, "-n", "50000"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=env | {"XDG_CACHE_HOME": str(home)}, **pipes) as child:
        assert child.stdout.readline() == b"eruptions,waiting,label\n"
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 141)
    if usable:
        assert (home / "gmm-jax").stat().st_mode & 0o777 == 0o700 and os.listdir(home / "gmm-jax")


def test_a_redirected_table_is_utf8_whatever_the_locale(tmp_path):
    names = ["größe", "高さ"]
    frame = pd.read_csv(gj.dataset("faithful")).set_axis(names, axis=1)
    gj.fit(frame, 2).save(tmp_path / "m.gmm")
    command = [sys.executable, "-m", "gmm_jax", "sample", tmp_path / "m.gmm", "-n", "2"]
    env = os.environ | {"PYTHONIOENCODING": "cp1252", "XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run(command, env=env, capture_output=True, check=True)
    assert done.stdout.decode().splitlines()[0].split(",")[:2] == names


def test_a_piped_table_is_read_whole_though_it_is_read_twice(run, frame, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(ValueError, match="only once"):
        gj.read_table(pipe)
    text = pd.concat([frame] * 40).to_csv(index=False)
    threading.Thread(target=pipe.write_text, args=[text], daemon=True).start()
    got = strict(run("fit", pipe, "-k", 2, "--json", "--columns", "eruptions,waiting")[1])
    assert got["log_likelihood"] == pytest.approx(40 * OPTIMUM, abs=0.04)


def test_dates_can_name_groups_in_json(run, frame):
    frame.assign(day=pd.to_datetime(["2020-01-01", "2020-01-02"] * 136)).to_parquet("d.parquet")
    got = strict(run("fit", "d.parquet", "-k", 1, "--by", "day", "--json")[1])
    assert [group["group"][:10] for group in got["groups"]] == ["2020-01-01", "2020-01-02"]


def test_predict_writes_one_decimal_mark_and_can_read_its_missing_cells(run, model, tmp_path):
    rows = "eruptions;waiting;version;note", "3,6;79;1.100;a,b", "1,8;--;2;1,2", "3,3;74;;c"
    (tmp_path / "in.csv").write_text("\n".join(rows))
    run("predict", model, "in.csv", "--out", "out.csv")
    table = gj.read_table("out.csv", drop="note", keep="version")
    np.testing.assert_array_equal(table.values[:, :2], [[3.6, 79], [1.8, np.nan], [3.3, 74]])
    assert table.extras["version"].tolist() == ["1.100", "2", ""]
    (tmp_path / "in.csv").write_text("eruptions,waiting\n3.6,79\n1.8,--\n")
    run("predict", model, "in.csv", "--out", "out.csv")
    np.testing.assert_array_equal(gj.read_table("out.csv").values[:, 1], [79, np.nan])


def test_unnamed_columns_taken_in_another_order_are_not_guessed(run, frame):
    np.savetxt("bare.csv", x := frame.to_numpy(), delimiter=",")
    fit = gj.fit(x, 2, columns=[1, 0])
    with pytest.raises(ValueError, match="another order"):
        fit.predict(x)
    scores = fit.score_samples(gj.read_table(x, columns=fit.columns))
    assert scores.sum() == pytest.approx(OPTIMUM, abs=1e-3)
    fit.save("m.gmm")
    assert "--columns x2 x1" in run("predict", "m.gmm", "bare.csv")[2]
    out = run("predict", "m.gmm", "bare.csv", "--columns", "x2", "x1")[1]
    np.testing.assert_allclose(pd.read_csv(io.StringIO(out))["log_density"], scores)


def test_predict_names_the_absent_column_and_not_an_unused_one(run, model, tmp_path):
    (tmp_path / "in.csv").write_text("id,eruptions\n7,3.6\nx,1.8\n9,3.3\n")
    assert 'no column "waiting"' in run("predict", model, "in.csv")[2]


def test_predict_keeps_a_parquet_files_range_index_and_nested_cells(run, model, frame):
    cells = [0.123456789012345, *range(2000)]
    frame[:2].assign(id=[7, 8], l=[cells] * 2, b=[b"\xff", None]).set_index(
        pd.RangeIndex(1001, 1003, name="row")
    ).to_parquet("in.parquet")
    run("predict", model, "in.parquet", "--out", "out.csv")
    out = pd.read_csv("out.csv")
    assert out["row"].tolist() == [1001, 1002] and json.loads(out["l"][0]) == cells
    assert out["b"][0] == repr(b"\xff")
    assert gj.read_table("in.parquet").columns == ("eruptions", "waiting", "id")


def test_predict_widens_the_types_of_a_folder_to_hold_every_file(run, model, frame):
    os.mkdir("in")
    frame[:1].assign(a=np.float32(1), b=None, c=1).to_parquet("in/0.parquet")
    frame[1:2].assign(a=123456789.123, b="x", c=1.5).to_parquet("in/1.parquet", index=False)
    assert run("predict", model, "in", "--out", "out.parquet")[0] == 0
    assert pd.read_parquet("out.parquet").loc[1, list("abc")].tolist() == [123456789.123, "x", 1.5]
