import csv
import io
from datetime import date
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gmm_jax as gj
from gmm_jax.data import writing
from gmm_jax.data.output import atomic, check_target, printable
from gmm_jax.data.writing import write_table


def test_atomic_makes_parents_and_ordinary_permissions(tmp_path):
    with atomic(target := tmp_path / "new" / "a.txt") as temporary:
        temporary.write_text("done")
        assert not target.exists()
    (plain := tmp_path / "plain").touch()
    assert target.read_text() == "done"
    assert target.stat().st_mode == plain.stat().st_mode


def test_a_failure_midway_leaves_the_old_file_and_no_litter(tmp_path):
    def frames():
        yield pd.DataFrame({"a": [1]})
        raise KeyboardInterrupt

    (target := tmp_path / "a.csv").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_table(frames(), target)
    assert target.read_text() == "old"
    assert list(tmp_path.iterdir()) == [target]


def test_inputs_and_impossible_targets_are_refused(tmp_path):
    (source := tmp_path / "in.csv").write_text("a\n1\n")
    (tmp_path / "soft").symlink_to(source)
    (tmp_path / "hard").hardlink_to(source)
    for name in ("in.csv", "soft", "hard", "absent/../in.csv"):
        with pytest.raises(ValueError, match="is an input"):
            write_table(pd.DataFrame({"b": [2]}), tmp_path / name, inputs=[None, str(source)])
    assert source.read_text() == "a\n1\n"
    with pytest.raises(ValueError, match="inside the input folder"):
        check_target(tmp_path / "part.parquet", [tmp_path])
    with pytest.raises(ValueError, match="is a folder"):
        check_target(tmp_path)
    with pytest.raises(ValueError, match="not a writable folder"):
        check_target(source / "below.csv")


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.tsv", "t.parquet"])
def test_batches_of_floats_round_trip(tmp_path, name):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 2)), columns=["a", "é b"])
    write_table((frame[:20], frame[20:]), path := tmp_path / name)
    if name.endswith("parquet"):
        back = pd.read_parquet(path)
    else:
        back = pd.read_csv(path, sep="\t" if "tsv" in name else ",", engine="pyarrow")
    pd.testing.assert_frame_equal(back, frame, check_exact=True)


@pytest.mark.parametrize("dtype", ["str", object, "category"])
def test_formulas_are_neutralised_and_other_text_is_kept(capsys, dtype):
    risky, safe = ["=1+1", " @SUM(A1)", "-2+3", "+a", "\tx"], ["-3.5", "-1e-3", "-", "a=b", 'x,"y']
    cells = pd.Series([*risky, *safe, "a\r=1", None], dtype=dtype)
    write_table(pd.DataFrame({"=name": cells, "n": -1}), None)
    rows = list(csv.reader(io.StringIO(capsys.readouterr().out, newline="")))
    expected = [*("'" + cell for cell in risky), *safe, "a\n=1", ""]
    assert rows == [["'=name", "n"], *([cell, "-1"] for cell in expected)]


def test_printable_shows_controls_and_keeps_everything_else():
    assert printable("\x1b[31mred\n\x9b\u202e") == r"\x1b[31mred\n\x9b\u202e"
    assert printable("<b>$é$ [x] 表 \\") == "<b>$é$ [x] 表 \\"


def test_parquet_columns_keep_their_types_from_batch_to_batch(tmp_path):
    (folder := tmp_path / "in").mkdir()
    prices, days = [Decimal("1.50"), Decimal("12345.25")], [None, date(2020, 1, 2)]
    for i, rows in enumerate([2, 300]):
        columns = {
            "x": np.arange(rows, dtype=float),
            "price": pa.array([prices[i]] * rows, pa.decimal128(9, 2)),
            "day": pa.array([days[i]] * rows, pa.date32()),
            "kind": pa.array(map(str, range(rows))).dictionary_encode(),
            "tags": pa.array([[1, 2]] * rows),
        }
        pq.write_table(pa.table(columns), folder / f"{i}.parquet")
    frames = (frame for frame, _ in gj.files.read_batches(folder, columns=["x"]))
    gj.files.write_table(frames, tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").to_pydict() == pq.read_table(folder).to_pydict()
    assert pd.read_parquet(tmp_path / "out.parquet")["kind"].dtype == "category"


def test_periods_and_ordered_categories_keep_their_meaning(tmp_path):
    sizes = pd.Categorical(["=big", None], ["small", "=big"], ordered=True)
    months = pd.period_range("2020-01", periods=2, freq="M")
    given = pd.DataFrame({"x": [1.0, 2.0], "month": months, "size": sizes})
    given.to_parquet(tmp_path / "in.parquet")
    for name in "out.csv", "out.parquet":
        batches = gj.files.read_batches(tmp_path / "in.parquet", columns=["x"])
        gj.files.write_table((frame for frame, _ in batches), tmp_path / name)
    assert (tmp_path / "out.csv").read_text() == "x,month,size\n1,2020-01,'=big\n2,2020-02,\n"
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out.parquet"), given)


def test_a_replaced_file_stays_private(tmp_path):
    (target := tmp_path / "a.csv").touch(0o600)
    write_table(pd.DataFrame({"a": [1]}), target)
    assert (target.stat().st_mode & 0o777, target.read_text()) == (0o600, "a\n1\n")


def test_a_terminal_is_shown_control_characters(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    write_table(pd.DataFrame({"a\x1b": ["\x1b[2J", None], "b": [1.5, 2], "c": [1, 2]}), None)
    assert capsys.readouterr().out == "a\\x1b,b,c\n\\x1b[2J,1.5,1\n,2,2\n"


def test_a_workbook_keeps_text_as_text_and_loses_no_digits(tmp_path, monkeypatch):
    frame = pd.DataFrame({
        "=name": ["=1+1", "#N/A", "007\x01\uffff"], "id": [1, 2**60, 3], "x": [0.1, np.nan, np.inf],
        "when": pd.to_datetime(["2020-01-02", None, "1850-01-01"]),
    })  # fmt: skip
    frame["f4"] = np.float32(3.6)
    frame["list"] = pd.arrays.ArrowExtensionArray(pa.array([[1 / 3], None, []]))
    write_table([frame[:2], frame[2:]], path := tmp_path / "t.xlsx")
    rows = list(openpyxl.load_workbook(path).active.rows)
    assert {cell.data_type for row in rows for cell in row} == {"s", "n", "d"}
    assert [[cell.value for cell in row] for row in rows] == [
        ["=name", "id", "x", "when", "f4", "list"],
        ["=1+1", 1, 0.1, pd.Timestamp("2020-01-02"), 3.6, str([1 / 3])],
        ["#N/A", str(2**60), None, None, 3.6, None],
        ["007\\x01\\uffff", 3, "inf", "1850-01-01 00:00:00", 3.6, "[]"],
    ]
    whole = path.read_bytes()
    monkeypatch.setattr(writing, "SHEET_ROWS", 3)
    with pytest.raises(ValueError, match="too large for a workbook"):
        write_table(frame, path)
    assert path.read_bytes() == whole
