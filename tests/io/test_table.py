import bz2
import csv
import gzip
import lzma
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from thesis_ext.io.columns import find_column
from thesis_ext.io.csv_writer import write_csv
from thesis_ext.io.reader import sources
from thesis_ext.io.series import load_series
from thesis_ext.io.table import read_table

NAN = np.nan
BODY = "1.5,20\n-2.25,30\n3,45\n"
CLEAN = {"x": [1.5, -2.25, 3], "y": [20, 30, 45]}


def column(file, cells, separator=";", **options):
    """Read `cells` as a table's only column of numbers."""
    text = f"name{separator}x\n" + "".join(f'row{separator}"{cell}"\n' for cell in cells)
    return read_table(file(text), **options).frame["x"].to_numpy()


@pytest.mark.parametrize(
    "text",
    [
        "x,y\n" + BODY,
        "x,y\n" + BODY.rstrip(),
        ("x,y\n" + BODY).replace("\n", "\r\n"),
        ("x,y\n" + BODY).replace("\n", "\r"),
        ("x,y\n" + BODY).replace("\n", "\r\r\n"),
        ("x,y\n" + BODY).replace(",", "\t"),
        ("x,y\n" + BODY).replace(",", "|"),
        ("x,y\n" + BODY).replace(",", "   "),
        ("x,y\n" + BODY).replace(",", " , "),
        ("x,y\n" + BODY).replace(",", ";").replace(".", ","),
        ("x,y\n" + BODY).replace("\n", ",,\n"),
        "x,y\n" + BODY.replace("\n", ",\n"),
        '"x", "y"\n"1,5", "20"\n"-2,25", "30"\n"3", "45"\n',
        "sep=,\nx,y\n" + BODY,
        "Results for 2020\n\nx,y\n" + BODY,
        "Results, final,\n,\nx,y\n" + BODY,
        "Station,Jena\nHeight,155\nx,y\n" + BODY,
        "lat,lon,height\n52.5,13.4,38\n\nx,y\n" + BODY,
        "# made by a logger, version 2\n# x,y\n" + BODY,
        "x,y\n°C,m/s\n" + BODY,
        "x,y\n[mm],\n" + BODY,
        "x,y\n---,---\n" + BODY,
        "x,y\n-,-\n" + BODY,
        "x,y\n# 7,8\n" + BODY + "# 9,10\n",
        "x,y\n1.5,20\n\n \n-2.25,30\n# restarted\n3,45\n\n\n",
        "x,y\n1.5,20\nx,y\n-2.25,30\n\ufeffx,y\n3,45\n",
        "x,y\n" + BODY + "Total,95\n",
        "x,y\n" + BODY + "\nSource: the office of statistics, Berlin, Germany\n3 rows were selected.\n",
    ],
)
def test_layouts_give_the_clean_table(file, text):
    assert read_table(file(text)).frame.to_dict("list") == CLEAN


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("name", ["T (°C)", "Côte", "Größe µg/m³", "Prix €", "°", "y"])
def test_encodings(file, encoding, name):
    for names in (["x", name], [name, "x"]):
        assert read_table(file(f"{','.join(names)}\n{BODY}".encode(encoding))).numeric == names


def test_another_code_page_can_be_named(file):
    path = file(f"Цена,Объём\n{BODY}".encode("cp1251"))
    assert read_table(path, encoding="cp1251").numeric == ["Цена", "Объём"]


@pytest.mark.parametrize(("module", "name"), [(gzip, "a [1].csv.gz"), (bz2, "a.csv.bz2"), (lzma, "A.CSV.XZ")])
def test_compression(file, module, name):
    packed = module.compress(f"x,y\n{BODY}".encode())
    assert read_table(file(packed, name)).frame.to_dict("list") == CLEAN
    with pytest.raises(ValueError, match="cannot be unpacked"):
        read_table(file(packed[:-12], name))
    with pytest.raises(ValueError, match="not a text file"):
        read_table(file(packed))


def test_zip_and_the_size_limit(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.csv", "x,y\n" + BODY * 100)
    assert len(read_table(tmp_path / "a.zip").frame) == 300
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="limit of 1,000 bytes"):
        patch.setattr(sources, "MAX_BYTES", 1000)
        read_table(tmp_path / "a.zip")
    with zipfile.ZipFile(tmp_path / "a.zip", "a") as archive:
        archive.writestr("b.csv", "x,y\n" + BODY)
    with pytest.raises(ValueError, match="several files"):
        read_table(tmp_path / "a.zip")


@pytest.mark.parametrize(
    ("text", "names", "rows"),
    [
        (BODY, ["column 1", "column 2"], 3),
        ("A title\n" + BODY, ["column 1", "column 2"], 3),
        ("NA,\n" + BODY, ["column 1", "column 2"], 4),
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n", ["column 1", "column 2"], 2),
        ("0,1,2\n1.5,2,3\n", ["0", "1", "2"], 1),
        (",0,1\n0,1,2\n1,5,3\n", ["0", "1"], 2),
        ("country,2019,2020\nChad,1.5,2\nPeru,3,4\n", ["2019", "2020"], 2),
        ("id,400,410\n1,0.5,0.25\n2,0.4,0.35\n", ["400", "410"], 2),
        ("x,x,X\n1,2,3\n", ["x", "x (column 2)", "X"], 1),
        ("a,b,c\nNA,NA,NA\n1,2,3\n", ["a", "b", "c"], 2),
        ("Na,K,Cl\n1,2,3\n", ["Na", "K", "Cl"], 1),
        ("x\n1,5\n2,25\n3\n", ["x"], 3),
        ("1.5\n2.5\n", ["column 1"], 2),
        ("x,y\n1,2\n,\n3,4\n,\n", ["x", "y"], 3),
        ("film,x\nAlien,1\n,\nTotal Recall,2\n", ["x"], 2),
        ("Station,Jena\nn,T(°C)\n1,2\n", ["n", "T(°C)"], 1),
        ("Heights, by name\nname,x\nAnn,1\n", ["x"], 1),
        ("# x y\n1 2\n3 4\n", ["x", "y"], 2),
        ("#,name,x\n1,Ann,5\n2,Bob,4\n", ["x"], 2),
        ("name,x\nAnn,1\nBob,\n", ["x"], 2),
    ],
)
def test_headers(file, text, names, rows):
    table = read_table(file(text))
    assert (table.numeric, len(table.frame), table.has_header) == (names, rows, names[0] != "column 1")


def test_any_character_can_be_the_separator(file):
    table = read_table(file('law§x\n"§ 5"§1.5\n"ends\n"§2\n'), separator="§")
    assert table.frame.to_dict("list") == {"law": ["§ 5", "ends\n"], "x": [1.5, 2]}


def test_header_option(file):
    path = file("0,1\n1,0\n1,1\n")
    with pytest.raises(ValueError, match=r"header=1 \(--header 1\)"):
        read_table(path)
    assert [len(read_table(path, header=line).frame) for line in (0, 1)] == [3, 2]


PEOPLE = "".join(f"p{n},{n * 3 % 7},{n * n % 5}\n" for n in range(50))


@pytest.mark.parametrize("rows", ["Bob,tbd,tbd", "Bob,absent,refused", "Bob,tbd,", "Bob,tbd,tbd\nAl,absent,tbd"])
@pytest.mark.parametrize("between", ["", "\n", ",kg,cm\n"])
def test_first_rows_of_words_are_data_or_stop_the_read(file, rows, between):
    path, words = file(f"name,a,b\n{between}{rows}\n{PEOPLE}"), ["TBD", "absent", "refused"]
    with pytest.raises(ValueError, match=r"could be the header, or data.*--header 1.*--missing (tbd|absent)"):
        read_table(path)
    with pytest.raises(ValueError, match=r"column 'a'.*is not a number"):
        read_table(path, header=1)
    for options in ({"missing": words}, {"missing": words, "header": 1}, {"missing": {"a": words, "b": words}}):
        frame = read_table(path, **options).frame
        assert (list(frame), len(frame), frame["name"][0]) == (["name", "a", "b"], 51 + rows.count("\n"), "Bob")
        assert_array_equal(frame[["a", "b"]].iloc[[0, -1]], [[NAN, NAN], [0, 1]])


@pytest.mark.parametrize(
    "text",
    [
        "when,a,b\n2020-01-01,absent,refused\n2020-01-02,1,2\n2020-01-03,3,5\n",
        "date,a,b\n2020-01-01,absent,refused\n2020-01-02,1,2\n2020-01-03,3,5\n",
        "name,a,note\nAnn,1,late\nBob,absent,\nCy,3,\nDi,5,\n",
        "# a,b\nabsent,absent\n1,2\n3,5\n",
        "a\nabsent\n1\n3\n",
    ],
)
def test_an_early_row_of_words_is_not_swallowed_in_other_layouts(file, text):
    with pytest.raises(ValueError, match="--missing absent"):
        read_table(file(text))
    assert read_table(file(text), missing=["absent", "refused"]).frame["a"].isna().sum() == 1


def test_a_first_row_of_words_is_data_without_a_header(file):
    path = file("Bob,absent,refused\n" + PEOPLE)
    with pytest.raises(ValueError, match=r"line 1.*--missing absent"):
        read_table(path, header=0)
    assert read_table(path, missing=["absent", "refused"]).frame["column 1"][0] == "Bob"


@pytest.mark.parametrize(("above", "header"), [(",price,price", None), ("Prices,,", None), ("one,two,three", 2)])
def test_the_lower_of_two_rows_of_names_is_the_header(file, above, header):
    table = read_table(file(f"{above}\nwho,low,high\n{PEOPLE}"), header=header)
    assert (list(table.frame), len(table.frame)) == (["who", "low", "high"], 50)


def test_text_identifiers_and_times_pass_through_in_order(file):
    rows = [
        ["No", "code", "PatientID", "when", "year", "month", "note", "x"],
        ["1", "007", "30", "02/01/2020", "2020", "01", 'two\nlines, "quoted"', "3"],
        ["2", "120", "10", "01/01/2020", "2019", "12", " NA", "1"],
        ["3", "", "20", "", "2020", "02", "#a;b|3", "2"],
    ]
    with file("").open("w", newline="") as output:
        csv.writer(output).writerows(rows)
    table = read_table(output.name)
    assert table.numeric == ["x"]
    assert table.frame.to_numpy().tolist() == [[*row[:-1], float(row[-1])] for row in rows[1:]]
    assert read_table(output.name, numeric="CODE", ignore="x").numeric == ["code"]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1.234,5", "7", "-1.000.000"], [1234.5, 7, -1e6]),
        (["1,234.5", "12,34,567"], [1234.5, 1234567]),
        (["1 234,5", "2\u202f000", "3\xa0000"], [1234.5, 2000, 3000]),
        (["1'234.5", "−2", "+3", "4-", " 5 "], [1234.5, -2, 3, -4, 5]),
        (["$1,234.50", "($5.00)", "-$2", "$ -", "$(3)"], [1234.5, -5, -2, 0, -3]),
        (["12,5 %", "-3%"], [12.5, -3]),
        (["1,5 €", "2 €"], [1.5, 2]),
        (["1.5 kWh", "23 kWh"], [1.5, 23]),
        (["EUR 1.5", "EUR 2e-1"], [1.5, 0.2]),
        (["1,5E-03", "-2e+2", ",5"], [0.0015, -200, 0.5]),
        (["0,125", "1,250"], [0.125, 1.25]),
        (["0.125", "1.250"], [0.125, 1.25]),
        (["1", "", "NA", "n/a", "null", "?", "-", ".", "#N/A", "NaN", "inf"], [1] + [NAN] * 10),
    ],
)
def test_number_spellings(file, cells, values):
    assert_array_equal(column(file, cells), values)


@pytest.mark.parametrize("mark", ".,")
def test_one_mark_before_three_digits_is_settled_by_evidence_or_asked(file, mark):
    cells = [f"1{mark}234", f"2{mark}500"]
    with pytest.raises(ValueError, match=r"line 2, column 'x'.*--decimal"):
        column(file, cells)
    assert column(file, cells, decimal=mark).tolist() == [1.234, 2.5]
    assert column(file, [*cells * 3, "987"], separator=";" if mark == "." else ",")[0] == 1234
    assert read_table(file(f"x;y\n{cells[0]};0{mark}5\n")).frame["x"][0] == 1.234


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("x,y\n", "no rows"),
        (";", "no rows"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\x81", "text file"),
        ("n,x\na,987\nb,1.234\n", "line 3.*--decimal"),
        ("day\tx\n13.01.2020\t1.234\n14.01.2020\t2.500\n", "line 2.*--decimal"),
        ("x,y\n1,2\n3,4,5\n6,7\n", "line 3 has 3 cells"),
        ("x,y\n1,5,2,5\n3,5,4,5\n", "line 2 has 4 cells"),
        ('x,y\n1,2\n3,"4\n6,7\n8,9\n', "line 3 opens a quote"),
        ('x,y,note\n1,2,a\n3,4,"b\n', "line 3 opens a quote"),
        ("x,y\n1,2\n3,\0\n", "line 3 holds a zero byte"),
        ("x;y\n1.5;1\n2,5;1\n3.5;1\n", "line 3, column 'x'.*decimal mark"),
        ("x,y\n1,2\n3,ERR\n4,5\n", r"line 3, column 'y'.*missing='ERR' \(--missing ERR\)"),
        ("x,y\nERR,ERR\n1,2\n4,5\n", "line 2"),
        ("name,x\nAnn,<5\nBob,6\nEve,7\n", "line 2"),
        ("x y z\n1 2 3\n4 5\n6 7 8\n", "line 3 has 2 cells"),
    ],
)
def test_bad_files_name_the_cause(file, content, message):
    with pytest.raises(ValueError, match=message):
        read_table(file(content))


def test_missing_option_takes_words_and_numbers(file):
    assert_array_equal(column(file, ["1,5", "err", "-5,0", "2"], missing=["ERR", -5]), [1.5, NAN, NAN, 2])


def test_infinities_and_skipped_data_are_warned_of(file):
    assert "infinite values" in read_table(file(f"x,y\n{BODY}inf,1\n")).report.warnings[0]
    assert "above the data: 1, 2, 3" in read_table(file("x\n1\n2\nx,y\n" + BODY * 2)).report.warnings[0]


def test_thousands_written_as_k_are_not_a_unit(file):
    assert read_table(file("x,y\n" + "900,1\n1.2 K,2\n")).numeric == ["y"]


def test_true_and_false_are_labels_unless_asked_for(file):
    path = file("x,bad\n1.5,True\n2,FALSE\n")
    assert read_table(path).numeric == ["x"]
    assert read_table(path, numeric="bad").frame["bad"].tolist() == [1, 0]


def test_a_last_line_cut_short_is_not_read(file):
    table = read_table(file(f"x,y\n{BODY}4."))
    assert table.frame.to_dict("list") == CLEAN
    assert "line 5 is cut short" in str(table.report)


@pytest.mark.parametrize("label", ["average", "Average", "mean", "Total", "sum"])
@pytest.mark.parametrize("count", [1, 3, 20])
def test_last_rows_that_can_be_data_are_data(file, label, count):
    rows = [(name, 10 + 7 * n % 13, 1.5 * n) for n, name in enumerate(["good", "poor"] * 20 + [label] * count)]
    table = read_table(file("rating,x,y\n" + "".join(f"{name},{x},{y}\n" for name, x, y in rows)))
    assert list(table.frame.itertuples(index=False, name=None)) == rows


@pytest.mark.parametrize(
    "footer",
    [
        "Total;2,25;95\n",
        "Total;;95\nMean;0,75;31,67\n",
        "\nChecked\nApproved\n",
        "Source: ACME;;\n",
        "End of list\n",
        "```\n",
    ],
)
def test_last_rows_that_cannot_be_data_are_skipped_and_reported(file, footer):
    table = read_table(file("name;x;y\nAnn;1,5;20\nBob;-2,25;30\nEve;3;45\n" + footer))
    assert table.frame[["x", "y"]].to_dict("list") == CLEAN
    assert "skipped lines below the data" in str(table.report)


@pytest.mark.parametrize("label", ["Rocky: II", "Mission: Impossible 2", "Source Code"])
def test_a_last_label_without_values_is_data(file, label):
    frame = read_table(file(f"name,a,b\n{PEOPLE}{label},,\n")).frame
    assert (len(frame), frame["name"][50], frame.iloc[50].isna().sum()) == (51, label, 2)


def test_a_last_row_of_words_named_as_missing_is_data(file):
    frame = read_table(file(f"x,y\n{BODY}not measured,\n"), missing="not measured").frame
    assert_array_equal(frame["x"], [*CLEAN["x"], NAN])


def test_a_row_rated_average_is_data_even_if_a_cell_equals_its_column_s_sum(file):
    table = read_table(file("rating,x,y\ngood,1,2\npoor,2,7\ngood,4,1\naverage,7,3\n"))
    assert table.frame["x"].tolist() == [1, 2, 4, 7]


def test_a_repeated_label_is_a_rating_even_if_its_row_holds_the_means(file):
    assert len(read_table(file("rating,x\naverage,2\ngood,3\npoor,1\naverage,2\n")).frame) == 4


@pytest.mark.parametrize("row", ["ERR,ERR", "not measured,not measured", "########,5"])
def test_a_last_row_of_bad_values_is_not_a_footer(file, row):
    with pytest.raises(ValueError, match=r"line 5, column 'x'.*--missing"):
        read_table(file(f"x,y\n{BODY}{row}\n"))


def test_an_identifier_that_pandas_wrote_with_a_point(file):
    assert read_table(file("patient_id,id score,x\n1001.0,0.5,1\n,1.5,2\n1010.0,2,4\n")).numeric == ["id score", "x"]


def test_lines_are_counted_past_blank_short_and_spanning_rows(file):
    text = 'note,x,y\n"a\n\nb",1,2\n\nc,3\nd,4,5,\n"e\nf",6\n'
    assert read_table(file(text)).frame["note"].tolist() == ["a\n\nb", "c", "d", "e\nf"]
    with pytest.raises(ValueError, match="line 10, column 'x'"):
        read_table(file(text + "g,ERR,8\n"))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("[" + '{"t": "2020-01-01", "v": 1.5},' * 33000 + "]", "32,768 columns"),
        (f"x,y\n{BODY}" + "7" * (2**20 + 1) + "\n", "1,048,576 bytes in a line"),
        ("7" * 2**22, "1,048,576 bytes in a line"),
    ],
    ids=["columns", "a later line", "the only line"],
)
def test_limits_on_columns_and_lines(file, text, limit):
    with pytest.raises(ValueError, match=f"past the limit of {limit}"):
        read_table(file(text))


def test_control_characters_are_escaped_in_the_report(file):
    report = str(read_table(file("x,\x1b]0;title\x07\x9bnote\n1,a\n2,b\n", "\x1b[2J.csv")).report)
    assert r"\x1b]0;title\x07\x9bnote" in report and report.replace("\n", "").isprintable()


@given(st.text('01.,;-"# \n\r\tax:/é', max_size=60), st.sampled_from(["", "x,y\n1,2\n", "day;x\n2020-01-01;1\n"]))
@settings(max_examples=200)
def test_any_text_is_read_or_refused_by_name(tmp_path_factory, tail, head):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes((head + tail).encode())
    for read in (lambda: read_table(path).report, lambda: load_series(path)[1]):
        try:
            assert read().rows > 0
        except ValueError as error:
            assert str(error).startswith(f"cannot read {path}: ")


def test_a_very_wide_table(file):
    values = np.random.default_rng(0).normal(size=(2, 7000))
    assert_array_equal(read_table(file(pd.DataFrame(values).add_prefix("x").to_csv(index=False))).frame, values)


def test_find_column():
    assert find_column(["Date", " T  (degC)"], "t (DEGC) ") == " T  (degC)"
    assert find_column(["t", "T"], "T") == "T"
    for columns, name, message in [
        (["ab", "AB"], "Ab", "several"),
        (["Close", "Open"], "clsoe", "did you mean 'Close'"),
        (["x"], "CITY", "not read as numbers: text"),
    ]:
        with pytest.raises(ValueError, match=message):
            find_column(columns, name, {"city": "text"})


def test_misspelt_options_are_refused(file):
    with pytest.raises(TypeError, match="separator"):
        read_table(file(BODY), sep=",")
    with pytest.raises(ValueError, match="decimal must be"):
        read_table(file(BODY), decimal="comma")


def test_written_formulas_stay_text(tmp_path):
    text = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1", "\t=1", "a\r=1", "-2+3", "-5", "a=b"]
    frame = pd.DataFrame({"=name": text, "x": -1.5}, index=pd.Index(["=i"] * 10, name="@i"))
    write_csv(frame, tmp_path / "out.csv", index=True)
    with (tmp_path / "out.csv").open(newline="") as written:
        rows = list(csv.reader(written))
    assert rows[0] == ["'@i", "'=name", "x"]
    assert rows[1:] == [["'=i", cell if cell in ("a\r=1", "-5", "a=b") else f"'{cell}", "-1.5"] for cell in text]
    assert frame["=name"].tolist() == text


@pytest.mark.parametrize(
    ("cells", "prefix"),
    [
        (["+44 20 7946 0000", "+442079460000", "+44.20.7946.0000", "+1.202.555.0100", "-1,2,3", "+.", "@ann"], "'"),
        (["+5", "-123456789", "+12345678.5", "-1,234.5", "-1.234,5", "-12,34,567", "-.5", "-1,5E-03", "+2%", "-"], ""),
    ],
    ids=["text", "numbers"],
)
def test_signed_text_is_marked_as_text_unless_it_is_a_number(tmp_path, cells, prefix):
    write_csv(pd.DataFrame({"cell": cells}), tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv", dtype=str)["cell"].tolist() == [prefix + cell for cell in cells]


@given(
    st.lists(st.tuples(st.text("aé温Ж ,;\"'=|", min_size=1), st.floats(-1e30, 1e30), st.integers(-9, 9)), min_size=2),
    st.sampled_from([(",", "."), (";", ","), ("\t", "."), ("\t", ",")]),
)
def test_what_pandas_writes_is_read_back_exactly(tmp_path_factory, rows, dialect):
    frame = pd.DataFrame([("a", 0.5, 1), *rows], columns=["label", "x", "n"])
    path = tmp_path_factory.mktemp("round") / "table.csv"
    frame.to_csv(path, sep=dialect[0], decimal=dialect[1], index=False)
    read = read_table(path, keep="all").frame
    assert read.to_dict("list") == frame.to_dict("list")
