import gzip
import io
import subprocess
import sys
from itertools import product

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from gmm_jax.data import tables
from gmm_jax.data.datasets import dataset
from gmm_jax.data.reading import sheets, spool
from gmm_jax.data.tables import read_batches, read_table

TEXT = dataset("faithful").read_text()
HEADER, *LINES = TEXT.splitlines()
BODY = "\n".join(LINES) + "\n"
X = np.loadtxt(dataset("faithful"), delimiter=",", skiprows=1)
NAMES = ("eruptions", "waiting")
FRAME = pd.DataFrame(X, columns=NAMES)


@pytest.fixture(params=["whole", "streamed"])
def size(request, monkeypatch):
    """Run a test again with limits so small that its input counts as large."""
    if request.param == "streamed":
        monkeypatch.setattr(sheets, "HEAD_LINES", 20)
        monkeypatch.setattr(sheets, "BLOCK_CHARS", 300)
        monkeypatch.setattr(sheets, "BLOCK_CELLS", 100)
        monkeypatch.setattr(tables, "BATCH_CELLS", 100)
        monkeypatch.setattr(spool, "MEMORY_BYTES", 1000)
    return request.param


@pytest.fixture
def write(tmp_path):
    def write(text):
        (path := tmp_path / "t.csv").write_bytes(text.encode())
        return path

    return write


def with_line(number, line):
    return "\n".join([HEADER, *LINES[: number - 2], line, *LINES[number - 1 :]])


def each(pattern, header):
    return "\n".join(
        [header, *(pattern.format(*line.split(","), i) for i, line in enumerate(LINES))]
    )


SPELLINGS = {
    "bom and crlf": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "tabs": TEXT.replace(",", "\t"),
    "decimal commas": TEXT.replace(",", ";").replace(".", ","),
    "quoted decimal commas": each('"{}",{}', HEADER).replace(".", ","),
    "stated separator": "sep=|\n" + TEXT.replace(",", "|"),
    "aligned": each("{:>9} {:>7}", " eruptions waiting"),
    "savetxt": each("{} {}", "# made by hand\n# eruptions waiting"),
    "padded quotes": each('{}, "{}"', 'eruptions, "waiting"'),
    "blank rows": "\n" + with_line(250, f"\n  \n,\n{LINES[248]}") + "\n,\n\n",
    "title": "Old Faithful,\nRows,272\n,\n" + TEXT,
    "two-row header": "Geyser,\n" + TEXT,
    "units": f"{HEADER}\nmin,(min)\n{BODY}",
    "units in words": f"{HEADER}\nminutes,mins\n{BODY}",
    "settings": "Instrument,X200\nSerial,4471\n\n" + TEXT,
    "padded settings": "Instrument,X200,\nSerial,4471,\n,,\n" + each("a,{},{}", "id," + HEADER),
    "no units": f"{HEADER}\n-,-\n{BODY}",
    "trailing separators": TEXT.replace("\n", ",\n"),
    "pandas index": each("{2},{0},{1}", "," + HEADER),
    "saved twice by pandas": each("{2},{2},{0},{1}", ",Unnamed: 0," + HEADER),
    "saved again and merged": each(
        "{2},{0},{2},{1}", "Unnamed: 0.1,eruptions,Unnamed: 0_y,waiting"
    ),
    "row names of R": each('"{2}" {0} {1}', '"eruptions" "waiting"'),
    "text of two lines": each('{},{},"a, ""b""\nc{}"', HEADER + ",note"),
    "dates": each("{},{},01.02.2024", HEADER + ",day"),
    "totals": each("a,{},{}", "site," + HEADER) + "\nTotal,948.677,19284\n",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_of_a_table_gives_the_same_numbers(write, size, spelling):
    table = read_table(write(SPELLINGS[spelling]))
    assert_array_equal(table.values, X, strict=True)
    assert (table.columns, table.named, table.source) == (NAMES, True, "t.csv")
    assert isinstance(table.values, np.memmap) == (size == "streamed")


@pytest.mark.parametrize(
    "text",
    [
        BODY,
        "Old Faithful\n" + BODY,
        each("{2},{0},{1}", ""),
        pd.DataFrame(X).to_csv(),
        pd.DataFrame(X).to_csv(index=False),
        "2015,2020\n" + BODY,
        "10%,90%\n" + BODY,
    ],
    ids=["bare", "title", "counter", "numbered with index", "numbered", "years", "shares"],
)
def test_tables_without_words_for_a_header_neither_lose_nor_gain_a_row(write, text):
    assert_array_equal(read_table(write(text)).values, X)


def test_other_formats(tmp_path, size):
    FRAME.set_axis(np.arange(272) ** 2).to_parquet(tmp_path / "t.parquet")
    FRAME.assign(part=np.arange(272) // 100).to_parquet(tmp_path / "parts", partition_cols=["part"])
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(TEXT.encode()))
    np.save(tmp_path / "t.npy", X)
    book = openpyxl.Workbook()
    book.active.append(["Version", 2])
    sheet = book.create_sheet("data")
    for row in (["Old Faithful"], [], NAMES, *X.tolist()):
        sheet.append(row)
    book.save(tmp_path / "t.xlsx")
    for path in sorted(tmp_path.iterdir()):
        assert_array_equal(read_table(path).values, X, strict=True, err_msg=path.name)
        if path.is_file():
            (cut := path.with_name("cut" + path.name)).write_bytes(path.read_bytes()[:-100])
            with pytest.raises(ValueError, match=f"{cut.name} is not a whole"):
                read_table(cut)
    assert isinstance(read_table(tmp_path / "t.npy").values, np.memmap)


@pytest.mark.parametrize("name", ["iris", "airquality"])
def test_bundled_data_reads_as_pandas_reads_it(name, size):
    frame = pd.read_csv(dataset(name))
    for source in (dataset(name), frame, frame.convert_dtypes(), pa.table(frame)):
        table = read_table(source)
        assert_array_equal(table.values, frame.select_dtypes("number").to_numpy(float))
        assert table.notes == (('Left out "Species": text.',) if name == "iris" else ())


def test_floats_are_correctly_rounded(write):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 2)) * 10.0 ** rng.integers(-300, 300, (500, 2))
    assert_array_equal(read_table(write(pd.DataFrame(x, columns=NAMES).to_csv())).values, x)


@pytest.mark.parametrize("line", [2, 41, 260])
@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("3.6,about 80", ', column "waiting": "about 80" is not a number'),
        ("#DIV/0!,80", ', column "eruptions": "#DIV/0!" is not a number'),
        ("3.6,-Inf", ', column "waiting": "-Inf" is infinite'),
        ("3,6,80", ": .* has 3 cell"),
        ("3.6", ": .* has 1 cell"),
        ('3.6,"80', ": .*quotation"),
    ],
)
def test_a_bad_line_is_named(write, size, line, cells, message):
    with pytest.raises(ValueError, match=f"t.csv, line {line}{message}"):
        read_table(write(with_line(line, cells)))


def test_line_numbers_count_blank_lines_and_breaks_within_cells(write, size):
    text = SPELLINGS["text of two lines"] + "\n\n1.5,oops,x\n"
    with pytest.raises(ValueError, match=f"line {text.count(chr(10))}, "):
        read_table(path := write(text))
    assert read_table(path, drop="waiting").values.shape == (273, 1)


@pytest.mark.parametrize(
    "text",
    [
        "a\noops\n1\n2\n3\n",
        "a,b,c\nND,low,4\n1,2,3\n4,5,7\n",
        *(f"a,b\n{codes}\n1,2\n4,7\n" for codes in ("ND,BDL", "#DIV/0!,#VALUE!", ".a,.b")),
    ],
)
def test_a_dirty_first_row_is_not_taken_for_the_header(write, text):
    with pytest.raises(ValueError, match='line 2, column "a"'):
        read_table(write(text))


@pytest.mark.parametrize(
    "pattern", ["{} min", "${}", "({})", "{}%", " $   {} ", "USD {}", "R$ {}", "{}D+00"]
)
def test_a_column_of_decorated_numbers_is_refused_and_not_dropped(write, pattern):
    with pytest.raises(ValueError, match='line 2, column "eruptions"'):
        read_table(write(each(pattern + ",{}", HEADER)))


@pytest.mark.parametrize(("cell", "message"), [("oops", "not a number"), (np.inf, "infinite")])
def test_bad_cells_in_frames_are_named(size, cell, message):
    frame = FRAME.astype(object)
    frame.loc[200, "waiting"] = cell
    with pytest.raises(ValueError, match=f'row 201, column "waiting".*{message}'):
        read_table(frame)


def test_missing_cells_keep_their_rows(write):
    table = read_table(write("a,b,c,d\nNA,,x,\n1, n/a ,y,\n?,−2,z,\nnull,3,w,\n"))
    assert_array_equal(table.values, [[np.nan, np.nan], [1, np.nan], [np.nan, -2], [np.nan, 3]])
    assert table.notes == ('Left out "c": text.', 'Left out "d": empty.')


def test_a_column_that_starts_late_is_used(write, size):
    frame = FRAME.assign(late=np.where(np.arange(272) > 260, 1.5, np.nan))
    assert_array_equal(read_table(write(frame.to_csv(index=False))).values, frame.to_numpy())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('a,b\n"1,234",2.5\n', [1234, 2.5]),
        ("a;b\n1,234;2,5\n", [1.234, 2.5]),
        ("a;b\n1.234;2,5\n", [1234, 2.5]),
        ("a;b\n1.234;2.5\n", [1.234, 2.5]),
        ("a;b\n1 234,5;2\n", [1234.5, 2]),
        ("a\n2,5\n", [2.5]),
        ('a,b\n"1,234",2\n', None),
        ("a;b\n1.234;2\n", None),
    ],
)
def test_separators_in_numbers_are_read_only_if_the_file_settles_them(write, text, expected):
    if expected:
        assert read_table(write(text)).values.tolist() == [expected]
    else:
        with pytest.raises(ValueError, match=r'line 2, column "a".*ambiguous'):
            read_table(write(text))


def test_an_unnamed_first_column_of_measurements_is_data(write):
    assert_array_equal(read_table(write(each("{1},{0}", ",eruptions"))).values, X[:, ::-1])


def test_choosing_columns(size):
    iris = pd.read_csv(dataset("iris"))
    table = read_table(dataset("iris"), columns=[" petal.width", 0], keep=["species"])
    assert table.columns == ("Petal.Width", "Sepal.Length")
    assert_array_equal(table.values, iris[list(table.columns)])
    assert list(table.extras["species"]) == list(iris.Species)
    assert read_table(table) is table
    assert_array_equal(read_table(table, drop=-1).values[:, 0], iris["Petal.Width"])
    assert_array_equal(read_table(X, keep=["x1"]).extras["x1"], X[:, 0])
    with pytest.raises(ValueError, match=r'no column "sepal".*"Sepal.Width"'):
        read_table(iris, drop=["sepal"])
    with pytest.raises(ValueError, match='"setosa" is not a number'):
        read_table(iris, columns=["Species"])


def test_arrays_keep_their_precision_and_are_not_copied():
    assert read_table(X).values is X
    assert read_table(X[:, 0]).values.shape == (272, 1)
    for given, expected in {"f2": "f4", "f4": "f4", "i2": "f8", "?": "f8", ">f8": "f8"}.items():
        x = X.astype(given)
        assert_array_equal(read_table(x).values, x.astype(expected), strict=True)
    assert read_table(FRAME.astype("f4").assign(text="a")).values.dtype == "f4"
    assert read_table(FRAME.astype("f4").assign(count=1)).values.dtype == "f8"
    for holes in (np.ma.masked_equal([[1, 9], [3, 4]], 9), [[1, None], [3, 4]]):
        assert_array_equal(read_table(holes).values, [[1, np.nan], [3, 4]])


def test_arrays_need_no_table_library():
    code = "import sys, gmm_jax.data.tables as t; t.read_table([1]); print('pandas' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_large_integer_files_and_batch_functions_go_to_disk(tmp_path, size):
    np.save(tmp_path / "t.npy", X.astype(int))
    for source in (tmp_path / "t.npy", lambda: iter(np.array_split(X.astype(int), 5))):
        table = read_table(source)
        assert_array_equal(table.values, np.floor(X), strict=True)
        assert isinstance(table.values, np.memmap) == (size == "streamed")
        assert (table.columns, table.named) == (("x1", "x2"), False)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "no rows"),
        (FRAME[:0], "no rows"),
        (lambda: iter(()), "no rows"),
        (X + 1j, "Complex"),
        (sparse.csr_array(X), "Sparse"),
        (X[None], "shape"),
        ([[1, 2], [3]], "differ in length"),
        (lambda: iter(X), "rows or pieces of one column"),
        (pd.read_csv(io.StringIO(TEXT), chunksize=50), "only once"),
        (lambda: (X, X[:, :1]), "columns change at row 273"),
        (pd.DataFrame({"day": pd.date_range("2020", periods=3)}), "no column of numbers.*dates"),
    ],
)
def test_unusable_input_is_refused(source, message):
    with pytest.raises(ValueError, match=message):
        read_table(source)


def test_unusable_files_are_refused(write, tmp_path):
    for text in ("", "\n \n", HEADER):
        with pytest.raises(ValueError, match="no rows"):
            read_table(write(text))
    (path := tmp_path / "t.txt").write_text(TEXT, encoding="utf-16")
    with pytest.raises(ValueError, match="UTF-8"):
        read_table(path)
    with pytest.raises(FileNotFoundError, match=r"absent\.csv"):
        read_table(tmp_path / "absent.csv")


def test_batches_keep_every_cell_as_typed(write, size):
    path = write(each("00{2},{0}0,,NA,{1}", "id,eruptions,gap,code,waiting"))
    frames, parts = zip(*read_batches(path, columns=["waiting", "gap"]), strict=True)
    typed = pd.read_csv(path, dtype=str, keep_default_na=False)
    pd.testing.assert_frame_equal(pd.concat(frames, ignore_index=True), typed)
    assert [len(frame) for frame in frames] == [len(part.values) for part in parts]
    assert_array_equal(np.vstack([part.values for part in parts]), X[:, [1, 1]] * [1, np.nan])
    assert (len(frames) > 1) == (size == "streamed")


def test_a_column_of_weights_is_parsed_with_the_rest_in_one_reading(tmp_path):
    (path := tmp_path / "w.csv").write_text("a;b;n\n1,5;2;0,5\n3;4,25;1.000\n")
    table = read_table(path, weights="N")
    assert table.columns == ("a", "b") and table.extras["N"].tolist() == [0.5, 1000]
    path.write_text("a,b,n\n1,2,1\n3,4,two\n")
    with pytest.raises(ValueError, match='line 3, column "n": "two" is not a number'):
        read_table(path, weights="n")


def test_a_list_in_another_column_does_not_turn_points_into_thousands(tmp_path):
    (path := tmp_path / "t.csv").write_text('a,answers\n20.377,"1,4"\n61.787,"2,3"\n')
    assert read_table(path, drop="answers").values.tolist() == [[20.377], [61.787]]
    with pytest.raises(ValueError, match=r'"20\.377" is ambiguous'):
        read_table(path)


@pytest.mark.parametrize("line", ["NA,n/a", " 3.5 ,NULL", '"2.5",7e1', ",80", "nAn,?"])
def test_late_odd_cells_read_as_they_do_at_the_top(write, size, line):
    early, late = (read_table(write(with_line(number, line))).values for number in (3, 260))
    np.testing.assert_array_equal(late[258], early[1])
    np.testing.assert_array_equal(np.delete(late, 258, 0), np.delete(X, 258, 0))


def test_a_long_file_is_read_exactly_and_keeps_the_text_of_kept_columns(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, 2)) * 10.0 ** rng.integers(-300, 300, (20_000, 2))
    codes = rng.choice(["007", "NA", "1.50"], len(x))
    pd.DataFrame(x, columns=NAMES).assign(code=codes).to_csv(tmp_path / "t.csv", index=False)
    table = read_table(tmp_path / "t.csv", keep="code")
    np.testing.assert_array_equal(table.values, x)
    assert table.extras["code"].tolist() == codes.tolist()


def test_sodium_is_a_heading_and_not_a_missing_cell(tmp_path):
    (path := tmp_path / "a.csv").write_text("site,Na\na,1.5\nb,Na\nc,2.5\n")
    table = read_table(path)
    assert table.columns == ("Na",)
    assert_array_equal(table.values[:, 0], [1.5, np.nan, 2.5])


@pytest.mark.parametrize(
    "foot",
    [
        "Total,948.677,19284\nMean,3.49,70.9",
        "Total,948.677,19284\nSource: survey,,",
        "Total,948.677,19284\nMax,5.1,96\nSD,1.1,13.6",
        "Total (n=272),948.677,19284",
        "N,272,272\nMean,3.49,70.9\nSt. Dev.,1.14,13.6\nSEM,0.07,0.8\nVariance,1.3,185",
        "count,272,272\nmean,3.49,70.9\nstd,1.14,13.6\nmin,1.6,43\n25%,2.16,58\nmax,5.1,96",
    ],
)
def test_a_summary_is_skipped_with_all_its_lines(write, size, foot):
    assert_array_equal(read_table(write(each("a,{},{}", f"name,{HEADER}") + "\n" + foot)).values, X)


@pytest.mark.parametrize(
    ("last", "rows"),
    [("Average,3.49,70.9", 272), ("All,948.677,19284", 272), ("Average,2,55", 273)],
)
def test_a_label_that_could_be_a_category_is_judged_by_its_numbers(write, last, rows):
    assert len(read_table(write(each("a,{},{}", f"name,{HEADER}") + "\n" + last)).values) == rows


def test_rows_that_only_sound_like_statistics_are_data(write):
    names = "GBP1", "Protein", "Total Protein", "Total (T)", "GBP2", "SE"
    rows = [f"{name},{i}.5,{i * i}.5" for i, name in enumerate(names)]
    assert read_table(write("\n".join(["name,a,b", *rows, "Total,18,58"]))).values.shape == (6, 2)
    kept = read_table(write("\n".join(["name,a,b", *rows, "Average,9,1"])))
    assert len(kept.values) == 7 and "line 8 as data" in kept.notes[0]


def test_unknown_rows_under_a_mean_are_refused(write):
    with pytest.raises(ValueError, match='line 274: "Mean" sums up'):
        read_table(write(each("a,{},{}", f"name,{HEADER}") + "\nMean,3.49,70.9\nSkew,-0.4,-0.4"))


def test_a_long_preamble_does_not_hide_the_separator(write):
    preamble = "".join(f"Setting {i}: on\n" for i in range(120))
    for spelling in "tabs", "decimal commas", "trailing separators":
        assert_array_equal(read_table(write(preamble + SPELLINGS[spelling])).values, X)


@pytest.mark.parametrize("header", ["", "Eruption time, min\n"])
def test_one_column_of_decimal_commas_is_not_two(write, header):
    text = header + "".join(f"{value:.2f}\n" for value in X[:, 0]).replace(".", ",")
    with pytest.raises(ValueError, match="one number with a decimal comma, or two"):
        read_table(write(text))
    np.testing.assert_allclose(read_table(write("sep=;\n" + text)).values, X[:, :1], atol=0.0051)
    assert read_table(write("sep=,\n" + text)).values.shape == (272, 2)


@pytest.mark.parametrize("years", ["2019,2020,2021", "1990,2005,2021"])
def test_years_are_a_header_though_a_number_under_them_is_as_large(write, years):
    x = np.r_[np.random.default_rng(0).integers(120, size=(29, 3)), [[1500, 40, 70]]]
    text = "\n".join([f"land,{years}", *(f"a,{p},{q},{r}" for p, q, r in x)])
    assert_array_equal(read_table(write(text)).values, x)


def test_whole_numbers_above_decimals_could_be_a_header(write):
    with pytest.raises(ValueError, match="header of numbers"):
        read_table(write(each("g,{0},{1}.5,{0}", "gene,0,5,30")))


def test_a_late_decimal_comma_never_leaves_points_read_as_decimals_too(write, size):
    with pytest.raises(ValueError, match=r"ambiguous|not a number"):
        read_table(write("mass\tdose\n" + "1.100\t0\n" * 1200 + "950\t2,5\n"))


@pytest.mark.parametrize("names", [NAMES, (450, 520)])
def test_the_index_of_a_saved_frame_is_no_column(tmp_path, names):
    drawn = FRAME.sample(272, replace=True, random_state=0) if names == NAMES else FRAME
    drawn.set_axis(names, axis=1).to_csv(path := tmp_path / "a.csv")
    assert_array_equal(read_table(path).values, drawn)


@pytest.mark.parametrize("label", ["Subtotal", "a Total"])
def test_subtotals_among_the_rows_are_refused_unless_their_column_is_dropped(tmp_path, label):
    rows = [f"{label if i % 50 == 49 else 'a'},{line}" for i, line in enumerate(LINES)]
    (path := tmp_path / "a.csv").write_text("\n".join([f"site,{HEADER}", *rows]))
    with pytest.raises(ValueError, match=f'line 51: "{label}" looks like a sum'):
        read_table(path)
    assert_array_equal(read_table(path, drop="site").values, X)


@pytest.mark.parametrize(
    ("axis", "scale"), [("400.5,431,452.5,500", 1), ("980,702,655,512,433,310,207,101", 1000)]
)
def test_a_header_of_wavelengths_is_a_header(write, axis, scale):
    x = scale * np.random.default_rng(0).random((50, len(axis.split(","))))
    rows = [f"s{i},{','.join(map(str, row))}" for i, row in enumerate(x)]
    table = read_table(write("\n".join([f"sample,{axis}", *rows])))
    assert_array_equal(table.values, x)
    assert ",".join(table.columns) == axis


@pytest.mark.parametrize("top", ["sample,450,520", "sample,light,light\nnm,450,520"])
def test_a_row_that_is_a_header_of_numbers_or_an_outlier_is_refused(write, top):
    with pytest.raises(ValueError, match=r"450, 520.*header of numbers or an odd row"):
        read_table(write(each("a,{},{}.5", top)))


def test_orderly_or_outlying_first_rows_are_data(write):
    rng = np.random.default_rng(0)
    rising = pd.DataFrame(rng.uniform(1, 2, (200, 8)).cumsum(1), columns=list("abcdefgh"))
    by_cluster = pd.DataFrame(rng.normal([1, 3, 5, 7], 0.3, (200, 4)))
    by_cluster[100:] += 10
    outlier = pd.DataFrame(np.r_[[[40.7, -74.1]], rng.normal([34, -118], 0.1, (99, 2))])
    for frame in rising, by_cluster, outlier:
        for header, index in product([True, False], repeat=2):
            text = frame.add_prefix("c").to_csv(header=header, index=index)
            assert_array_equal(read_table(write(text)).values, frame)
    assert read_table(write(with_line(2, "450,520"))).values[0].tolist() == [450, 520]


def test_a_name_that_begins_like_a_comment_can_be_asked_for(write):
    path = write(each("{},{}", "# of eruptions,waiting"))
    assert_array_equal(read_table(path, columns="# of eruptions").values, X[:, :1])


def test_numbered_categories_are_left_out_of_a_parquet_file_as_of_a_frame(tmp_path):
    frame = FRAME.assign(site=pd.Categorical([1, 104] * 136))
    frame.to_parquet(path := tmp_path / "t.parquet")
    assert read_table(path).notes == read_table(frame).notes == ('Left out "site": categories.',)
    assert read_table(path, columns="site").values[:2, 0].tolist() == [1, 104]
    assert read_table(path, keep="site").extras["site"][:2].tolist() == [1, 104]


def test_partition_keys_keep_their_leading_zeros(tmp_path):
    frame = FRAME.assign(code=["007", "7"] * 136, year=2020)
    frame.to_parquet(tmp_path / "parts", partition_cols=["code", "year"])
    kept = read_table(tmp_path / "parts", keep=["code", "year"]).extras
    assert (set(kept["code"]), set(kept["year"])) == ({"007", "7"}, {2020})


def test_parquet_files_that_disagree_on_a_column_name_it(tmp_path):
    for i, cells in enumerate([[1.5], ["word"]]):
        pd.DataFrame({"size": cells}).to_parquet(tmp_path / f"{i}.parquet")
    with pytest.raises(ValueError, match=r"files disagree .*size"):
        read_table(tmp_path)
