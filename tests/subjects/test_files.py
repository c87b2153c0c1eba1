"""Text files as people save them give the clean table, or a message with the cause."""

import gzip
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

import bench
from bench.subjects.files.opening import open_file, open_lines
from bench.subjects.files.source import Reading
from bench.subjects.rows import LINE, Label, labels_of

CLEAN = "age,dose,rate\n31,0.5,-1.25\n45,1.5,2e-3\n27,2.25,4\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
MIXED = "town,age,dose,paid\nNew York,31,0.5,True\nOslo,45,,False\nOslo,27,2.25,True\n"
LONG = "a,b\n" + "1.5,2\n" * 500


def by_pandas(text, **options):
    return pd.read_csv(io.StringIO(text), low_memory=False, **options)


FRAME = by_pandas(CLEAN)


def short(value):
    return repr(value)[-30:]


def table(path, drop=(), **options):
    """The whole file and its notes. Every chunk must have the same types."""
    with open_file(path, Reading(drop, **options)) as source:
        chunks = list(source.chunks())
    assert all(chunk.dtypes.equals(chunks[0].dtypes) for chunk in chunks)
    labels = list(chunks[0].columns)
    assert source.names == (None if isinstance(labels[0], int) else tuple(labels))
    found = pd.concat(chunks)
    return found.set_axis(found.index.get_level_values(0)), "\n".join(source.notes)


@pytest.fixture(params=[2**21, 1], ids=["whole", "by line"])
def read(request, tmp_path, monkeypatch):
    """Saves and reads a file, in one block or in the smallest ones."""
    monkeypatch.setattr("bench.subjects.files.cells.BLOCK_CHARACTERS", request.param)
    monkeypatch.setattr("bench.subjects.files.cells.COLUMN_CHARACTERS", 1)

    def save_and_read(content, name="rows.csv", **options):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return table(path, **options)

    return save_and_read


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (CLEAN, ""),
        (CLEAN.rstrip(), ""),
        (GERMAN, ""),
        (GERMAN.replace(";", "\t"), ""),
        (GERMAN.replace(";", " "), ""),
        (CLEAN.replace(",", "\t"), ""),
        (CLEAN.replace(",", "|"), ""),
        (CLEAN.replace(",", " , "), ""),
        (CLEAN.replace("-", "−").replace("e−", "e-"), ""),
        (FRAME.to_string(index=False), ""),
        (CLEAN.replace(",", " \t ").replace("\n", "  \n"), ""),
        ("\ufeff" + CLEAN, ""),
        (CLEAN.replace("\n", "\r\n"), ""),
        (CLEAN.replace("\n", "\r"), ""),
        (CLEAN.replace("\n", "\r\n", 2), ""),
        (CLEAN.replace("\n", ",\n"), ""),
        ("\n" + CLEAN.replace("\n", "\n\n"), "skipped 4 empty rows"),
        (FRAME.to_csv(index=False, decimal=",", quoting=1), ""),
        (FRAME.to_csv(index=False, quoting=1).replace(",", " , "), ""),
        (CLEAN.replace("\n45", "\n,,\n45") + " , ,\n", "skipped 2 empty rows"),
        (CLEAN.replace("\n45", "\nage,dose,rate\n45"), "skipped 1 repeated header"),
        (CLEAN.replace("\n45", "\n# the second day\n45"), "skipped 1 comment"),
        (CLEAN.replace("\n31", "\n-,-,\n31"), "line of dashes"),
        ("Trial 7\n\n" + CLEAN, "skipped the title 'Trial 7'"),
        ("Trial 7,,\n,,\n" + CLEAN, "skipped the title 'Trial 7'"),
        ("Trial 7, March\n" + CLEAN, "skipped the title"),
        ("Year,2024\n" + CLEAN, "skipped the title 'Year 2024'"),
        ("Trial, by site, in March, final\n" + CLEAN, "skipped the title"),
        ("Trial 7, March\nsep=;\n" + GERMAN, "skipped the title"),
        ("Person,,Result\n" + CLEAN, "skipped the title 'Person Result'"),
        ("# made in March\n" + CLEAN.replace(",", " "), "skipped the title '# made in March'"),
        (FRAME.to_csv(), "column 1 is taken for a row index"),
        (FRAME.to_csv(index_label="Unnamed: 0"), "column 1 is taken for a row index"),
        (FRAME.set_axis(list("xyz")).to_csv(sep=";", decimal=","), "row index"),
    ],
    ids=short,
)
def test_a_table_of_numbers_reads_the_same_however_it_was_saved(read, content, note):
    found, notes = read(content)
    assert_frame_equal(found, FRAME, check_exact=True)
    assert note in notes and bool(note) == bool(notes)


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (MIXED, ""),
        (MIXED.replace(",", ";").replace(".", ","), ""),
        (MIXED.replace(",", "\t"), ""),
        (MIXED.replace(",", ", "), ""),
        (MIXED.replace("True", "TRUE").replace("False", "false"), ""),
        (MIXED.replace(",,", ",NA,"), ""),
        (MIXED.replace(",,", ",?,"), "'?' is read as a missing cell"),
        (MIXED.replace(",,", ",#DIV/0!,"), "'#DIV/0!' is read as a missing cell"),
        ("Trial 7\n" + MIXED, "skipped the title"),
        (
            '"town" "age" "dose" "paid"\n"1" "New York" 31 0.5 TRUE\n'
            '"2" "Oslo" 45 NA FALSE\n"3" "Oslo" 27 2.25 TRUE\n',
            "column 1 is taken for a row index",
        ),
    ],
    ids=short,
)
def test_a_table_of_mixed_types_reads_the_same_however_it_was_saved(read, content, note):
    found, notes = read(content)
    assert_frame_equal(found, by_pandas(MIXED), check_exact=True)
    assert note in notes and bool(note) == bool(notes)


@pytest.mark.parametrize(
    "content",
    [
        "x\n1.5\n2\n",
        "x,y\n1,5\n2,5\n",
        "body mass\n1\n2\n",
        "name\nAnn Lee\nBo Ek\n",
        "address\n12 Main St\n14 Oak Rd\n",
        "x,2023,2024\n1,2,3\n4,5,6\n",
        "x,x,X,x.1,x\n1,2,3,4,5\n6,7,8,9,0\n",
        "land,2019,2020\nNorway,5300,5400\nChad,1600,1700\n",
        "gene,0,1,2,3\nabc,5,3,1,2\nxyz,1,6,1,7\n",
        "a,,c\n1,2,3\n4,5,6\n",
        "name,city,note,x,y\nann,rome,hi,,\nbo,oslo,yo,1,2\n",
        "name,city,note,x,y\nann,rome,hi,,\nbo,oslo,yo,,\n",
        "colour,size\nred,small\nblue,large\nred,large\n",
        "a,b,c\n1,2,3\n4,5\n6,7,8\n",
        "id,n\n9007199254740993,+1\n-9007199254740993,007\n",
        "id,n\n18446744073709551615,1\n3,2\n",
        "code,n\n007,1\n1.50,2\nA7,3\n",
        "code,n\n0x1F,1\n12,2\n",
        "month,n\n2023_01,1\n2023_02,2\n",
        "day,n\n2024-01-31,1\n2024-02-01 10:00:00,2\n",
        "job,n\n?,1\nclerk,2\n-,3\nNA,4\n,5\n",
        "paid,n\nTrue,1\n,2\nFalse,3\n",
        "n,x\n1,1\n,2\n3,2.5\nnan,1\n",
        'note,n\n"Ann, B.",1\n"two\nlines",2\n5" nail,3\n"say ""hi""",4\n',
        "firm,staff,sites\nShell,90,4\nBP,70,3\nTotal,100,5\n",
        "grade,score\ngood,4\npoor,2\naverage,3\n",
        "town,a,b\nOslo,1,2\nRome,3,4\nNew York,,\n",
        "a,b\n1.234,5\n980,6\n",
        LONG + "3,x\n",
    ],
    ids=short,
)
def test_types_and_names_are_those_that_pandas_gives_the_whole_file(read, content):
    assert_frame_equal(read(content)[0], by_pandas(content), check_exact=True)


CELLS = [["1", "-20", "007"], ["0.5", "1e3", "4"], ["True", "false"], ["red", "a b", 'x,"y"', "7"]]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(data=st.data(), block=st.integers(1, 60), stored=st.sampled_from([-1, 2**30]))
def test_the_blocks_make_no_difference(tmp_path_factory, data, block, stored):
    columns = {"n": range(8)}
    for name in "abc":
        cells = st.sampled_from([*data.draw(st.sampled_from(CELLS)), "", "NA"])
        columns[name] = data.draw(st.lists(cells, min_size=8, max_size=8))
    path = tmp_path_factory.getbasetemp() / "drawn.csv"
    pd.DataFrame(columns).to_csv(path, index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bench.subjects.files.cells.BLOCK_CHARACTERS", block)
        patch.setattr("bench.subjects.files.cells.COLUMN_CHARACTERS", 1)
        patch.setattr("bench.subjects.files.delimited.STORED_BYTES", stored)
        assert_frame_equal(table(path)[0], pd.read_csv(path), check_exact=True)


def test_large_integers_are_never_rounded(read):
    found, _ = read(f"gaps,huge\n{2**53 + 1},{10**25 + 1}\n,5\n")
    assert found["gaps"].tolist() == [2**53 + 1, pd.NA]
    assert found["huge"].tolist() == [str(10**25 + 1), "5"]


def test_a_stray_word_among_numbers_is_named(read):
    assert "column 'b' is read as text, since line 502 holds 'x'" in read(LONG + "3,x\n")[1]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.partition("\n")[2],
        "A11,6,A34,1169\nA12,48,A32,5951\nA14,12,A34,2096\n",
        "p,x,s\ne,x,s\ne,b,y\np,x,y\n",
        "1,NA,3\n4,5,6\n7,8,9\n",
        "1,2,\n4,5,6\n7,8,9\n",
        "1,2,3\n4,5,7\n2,9,1\n",
        "ann,0,1\nbo,1,1\ncy,1,0\n",
        "ann,2019,2020\nbo,2001,2015\ncy,1999,2003\n",
        "b,?,?\na,1.5,3\nb,2.5,4\n",
    ],
    ids=short,
)
def test_a_table_without_a_header_keeps_every_row_and_pandas_labels(read, content):
    expected = by_pandas(content, header=None, na_values="?")
    found, notes = read(content)
    assert_frame_equal(found, expected, check_exact=True)
    assert "no header" in notes
    assert_frame_equal(read(content, drop=["0"])[0], expected.drop(columns=0), check_exact=True)


def test_numbers_as_a_header(read):
    values = np.array([[0.1, 0.2, 0.35], [0.4, 0.5, 0.6]])
    for index in (False, True):
        found, notes = read(pd.DataFrame(values).to_csv(index=index))
        assert_frame_equal(found, pd.DataFrame(values))
        assert "is taken for the header" in notes
    spectra = pd.DataFrame(values, columns=["400", "410", "420"])
    found, notes = read(spectra.to_csv(index=False))
    assert_frame_equal(found, spectra)
    assert "('400', '410', '420') is taken for the header" in notes


@pytest.mark.parametrize(
    ("content", "decimal", "values"),
    [
        ("x\n1,5\n2,5\n", None, [1.5, 2.5]),
        ("x;y\n1,5;2,5\n3,5;4,5\n", None, [1.5, 3.5]),
        ("x\ty\n950\t1\n1.234\t2\n12.500\t3\n", ",", [950, 1234, 12500]),
        ("x\ty\n950\t1\n1.234\t2\n12.500\t3\n", ".", [950, 1.234, 12.5]),
        ("x\ty\n950\t1\n1.234\t2\n12.500\t0,5\n", None, [950, 1234, 12500]),
        ("x\ty\n950\t1\n1.234\t2\n12.500\t0.5\n", None, [950, 1.234, 12.5]),
        ("x;y\n" + "1;0,5\n" * 200 + "1.234;1\n", None, [1] * 200 + [1234]),
        ('x,y\n"1,234.5",2\n3,4\n', None, [1234.5, 3]),
        ("x;y\n1.234.567;2\n3;4\n", None, [1234567, 3]),
        ("x;y\n1\xa0234,5;2\n1'000;4\n", None, [1234.5, 1000]),
        ('x,y\n"1,2",0.5\n3,1.5\n', ".", ["1,2", "3"]),
    ],
    ids=short,
)
def test_one_decimal_mark_holds_for_the_whole_file(read, content, decimal, values):
    assert read(content, decimal=decimal)[0]["x"].tolist() == values


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x\ty\n950\t1\n1.234\t2\n12.500\t3\n", "'1.234' in column 'x' could.*--decimal"),
        ("x;y\n" + "950;1\n" * 200 + "1.234;1\n", "'1.234' in column 'x' could.*--decimal"),
        ("a;b\n1,234;5\n2,500;6\n", "decimal mark or a thousands separator"),
        ("a;b\n0,5;1.5\n2,5;6\n", "'1.5' in column 'b' goes with decimal points.*--decimal"),
        ("a;b\n0,5;1\n2.5;6\n", "'2.5' in column 'a' goes with decimal points"),
        ("0,1\n1,0\n1,1\n0,0\n", r"\('0', '1'\) could be the header or a row"),
        ("2021,2022,2023\n1500,2300,1800\n2500,1900,3100\n", "could be the header or a row"),
        (CLEAN.replace("45", "inf"), "infinite value in line 3, column 'age'"),
        (CLEAN.replace("2e-3", "2e-3,9"), "line 3 has more cells than the 3"),
        (LONG + "3,4,,5\r\n", "line 502 has more cells"),
        (LONG + '3,"4\n5,6\n', "line 502 opens a quote"),
        (LONG + '3,"4', "line 502 opens a quote"),
        (LONG + '3,"4\n5,6\n7,"8\n', "line 502 opens a quote"),
        ("1 2 7\n4 5 6\n7 8\n1 5 2\n", "line 3 has 2 of 3 cells"),
        (CLEAN + "Total,4.25,2.752\n", r"line 5 \('Total 4.25 2.752'\) has text where"),
        (CLEAN + "\nCensus\n", r"line 6 \('Census'\) has text where column 'age' has numbers"),
        (MIXED + "Total,103,2.75,\n", r"line 5 \('Total 103 2.75'\) holds totals; remove it"),
        (MIXED + "Grand total,103,3,\nSource: a census,,,\n", "line 5 .* holds totals"),
        ("", "the file is empty"),
        ("a,b\n", "a header, but no rows"),
        ((LONG * 4).encode() + b"\xff", "not UTF-8 text.*--encoding"),
    ],
    ids=short,
)
def test_a_faulty_or_unclear_table_is_refused_with_the_cause(read, content, message):
    with pytest.raises(bench.UsageError, match=f"rows.csv: .*{message}"):
        read(content)


def test_a_line_of_units_is_refused(tmp_path):
    (path := tmp_path / "rows.csv").write_text(CLEAN.replace("\n31", "\nyr,mg,Hz\n31"))
    with pytest.raises(bench.UsageError, match=r"line 2 \('yr mg Hz'\) has text where"):
        table(path)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_an_encoding_is_never_guessed(read, encoding):
    text = MIXED.replace("Oslo", "Köln")
    with pytest.raises(bench.UsageError, match="--encoding"):
        read(text.encode(encoding))
    assert_frame_equal(read(text.encode(encoding), encoding=encoding)[0], by_pandas(text))


def test_bad_options(read):
    with pytest.raises(bench.UsageError, match="unknown encoding 'ansi-7'"):
        read(CLEAN, encoding="ansi-7")
    with pytest.raises(bench.UsageError, match="decimal mark must be"):
        read(CLEAN, decimal=";")


def test_gzipped_text(read):
    packed = gzip.compress(MIXED.encode())
    assert_frame_equal(read(packed, "rows.csv.gz")[0], by_pandas(MIXED))
    for broken in (packed[:-12], MIXED.encode()):
        with pytest.raises(bench.UsageError, match="cannot read"):
            read(broken, "rows.csv.gz")


@pytest.mark.parametrize("name", ["rows[1].csv", "site=north/rows.data", "it's ü.TSV"])
def test_a_path_is_only_a_path(read, name):
    read("x\n1\n2\n", "rows1.csv")
    assert_frame_equal(read(CLEAN, name)[0], FRAME)


def test_dropping_columns(read):
    text = FRAME.assign(who=["Ann, B.", "1,5", None], label=[0, np.inf, 0]).to_csv(index=False)
    for drop in (["who", "label"], ["who, LABEL"]):
        found, notes = read(text, drop=drop)
        assert_frame_equal(found, FRAME)
        assert notes == "dropped the columns 'who', 'label'"
    with pytest.raises(bench.UsageError, match="did you mean 'label'"):
        read(text, drop=["lable"])


def test_too_many_columns_are_refused(read):
    with pytest.raises(bench.UsageError, match="over 10,000 columns"):
        read("5," * 10_000 + "5\n")


@pytest.fixture
def opened(read, tmp_path):
    """As `read`, but gives the frame with its labels, and the source."""

    def save_and_open(content, name="rows.csv", **options):
        (tmp_path / name).write_bytes(content.encode())
        with open_file(tmp_path / name, Reading(**options)) as source:
            return pd.concat(source.chunks()), source

    return save_and_open


def as_written(text, **options):
    return by_pandas(text, dtype=str, keep_default_na=False, na_values=[""], **options)


CODES = "ID,zip,deal,n\n007,02134,WD ,1\n1.50,10001,NA,-\nNA,, New,3\n"


def test_text_keeps_its_spaces_and_numbers_lose_theirs(read):
    text = 'deal,area\nWD , 50\n New,60 \n" COD ",70\n ,80\n'
    assert_frame_equal(read(text)[0], by_pandas(text))


@pytest.mark.parametrize("names", [["ID", "zip", "deal", "n"], ["id, ZIP", "deal,n"]])
def test_columns_named_as_text_are_exactly_as_written(opened, names):
    found, source = opened(CODES, as_text=names)
    assert_frame_equal(found, as_written(CODES))
    assert not source.doubts and not source.notes


def test_as_text_by_position_and_for_an_absent_column(opened):
    text = "007,1.0\n012,2.5\n"
    assert opened(text, as_text=["0"])[0].to_dict("list") == {0: ["007", "012"], 1: [1, 2.5]}
    assert_frame_equal(opened(CLEAN, as_text=["zip"], id="key", optional=True)[0], FRAME)
    for option in ({"as_text": ["doze"]}, {"id": "doze"}):
        with pytest.raises(bench.UsageError, match="did you mean 'dose'"):
            opened(CLEAN, **option)


def test_ids_are_a_label_as_written_and_no_feature(opened):
    found, source = opened(CODES, id="id")
    assert source.names == ("zip", "deal", "n") == tuple(found.columns)
    assert found.index.get_level_values(0).tolist() == [0, 1, 2]
    assert listed_labels(found) == {Label("ID"): ["007", "1.50", "NA"]}
    assert listed_labels(opened("x, key\n1, 07\n2, 08\n", id="key")[0]) == {
        Label("key"): ["07", "08"]
    }
    indexed = FRAME.set_axis(list("xyz")).to_csv()
    assert listed_labels(opened(indexed, id="Unnamed: 0")[0]) == {Label("Unnamed: 0"): list("xyz")}


def listed_labels(frame):
    return {label: cells.tolist() for label, cells in labels_of(frame).items()}


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        ("a,b\n1,x\n2,y\n\n,\n", None),
        ('Title\n\na,b\n1,"x\n\nz"\n2,y\n', None),
        ("a,b\n\n1,x\n2,y\n", [3, 4]),
        ("a,b\r\n1,x\r\n,\r\n\r\n2,y\r\n", [2, 5]),
        ("a,b\r1,x\r\r2,y", [2, 4]),
        ('Title\na,b\n1,"x\nz"\n# day 2, at noon, again\na,b\n2,y\n', [3, 7]),
        ("a\n1\n\n2\n", [2, 4]),
        ("1 5\n  \n2 3\n", [1, 3]),
    ],
    ids=short,
)
def test_rows_get_their_lines_where_some_line_among_them_is_no_row(opened, content, lines):
    found, _ = opened(content)
    assert found.iloc[:, 0].tolist() == [1, 2]
    assert found.index.get_level_values(0).tolist() == [0, 1]
    assert listed_labels(found) == ({LINE: lines} if lines else {})


@pytest.mark.parametrize(
    ("cell", "others", "doubted"),
    [
        *[(cell, "12", True) for cell in ("02134", "00", "+44", "01.5", "-", "?", ".", "NA")],
        *[(cell, "12", False) for cell in ("0", "0.5", "-0.5", "1e+05", "100", "", " 5 ")],
        *[(cell, "red", True) for cell in ("NA", "None", "null")],
        *[(cell, "red", False) for cell in ("007", "-", "?", "", "WD ")],
    ],
)
def test_a_cell_that_is_not_kept_as_written_is_a_doubt(opened, cell, others, doubted):
    rows = [f"1,{others}"] * 3
    for lines in ([*rows, f"2,{cell}"], [f"2,{cell}", *rows]):
        assert opened("\n".join(["n,x", *lines]))[1].doubts == ({"x": cell} if doubted else {})


def test_a_space_after_each_separator_belongs_to_it_but_is_a_doubt(opened):
    text = "39, State-gov, 13, True\n50, Private, 9, False\n38, Private, 7, True\n"
    found, source = opened(text)
    assert_frame_equal(found, by_pandas(text, header=None, skipinitialspace=True))
    assert source.doubts == {1: " State-gov", 3: " True"}
    assert_frame_equal(opened(text, as_text=["1,3"])[0], by_pandas(text, header=None))
    quoted = 'n, who\n1, "Lee, Ann"\n2, Bo\n'
    assert opened(quoted)[0]["who"].tolist() == ["Lee, Ann", "Bo"]


@pytest.mark.parametrize(
    "texts",
    [
        ['"Keep smiling, and see you'],
        ['"ARE YOU AWAKE?" said the note'],
        ['"Keep smiling', "win a prize", 'a nail of 5"'],
    ],
    ids=short,
)
@pytest.mark.parametrize("place", [0, 3, 150])
def test_texts_that_merely_start_with_a_quote_are_kept(opened, texts, place):
    rows = [f"see you at gate {n}" for n in range(max(place, 6))]
    rows[place:place] = texts
    content = "".join(f"{'ham' if n % 2 else 'spam'}\t{row}\n" for n, row in enumerate(rows))
    found, source = opened(content, "Messages")
    assert found[1].tolist() == rows
    assert "quotation marks are read as part of the text" in source.notes


def test_broken_quoting_is_refused_where_the_file_needs_its_quotes(read):
    for content in ('a,b\n"x, y",1\n"z" z,2\n', '"a","b"\n"x","1"\n"y","2'):
        with pytest.raises(bench.UsageError, match="line 3 opens a quote"):
            read(content)


def test_a_last_row_with_gaps_is_kept_and_named(read):
    text = "town,a,b\nOslo,1,2\nRome,3,4\nRio de Janeiro,,\n"
    found, notes = read(text)
    assert_frame_equal(found, by_pandas(text))
    assert "line 4 ('Rio de Janeiro') is read as a row" in notes


def test_any_text_is_a_table_whatever_its_suffix(read):
    assert_frame_equal(read(CLEAN, "rows.2024")[0], FRAME)
    assert_frame_equal(read(gzip.compress(CLEAN.encode()), "rows.gz")[0], FRAME)
    with pytest.raises(bench.UsageError, match=r"must be a \.csv"):
        read(b"\x80\x04\x95\0\0", "rows.pkl")


@pytest.mark.parametrize("stored", [2**30, -1])
def test_the_chunks_can_be_read_again_and_side_by_side(read, tmp_path, monkeypatch, stored):
    monkeypatch.setattr("bench.subjects.files.delimited.STORED_BYTES", stored)
    (path := tmp_path / "rows.csv").write_text(MIXED)
    with open_file(path, Reading()) as source:
        if stored > 0:
            path.unlink()  # so it is not parsed again
        for chunks in zip(*zip(source.chunks(), source.chunks(), strict=True), strict=True):
            assert_frame_equal(pd.concat(chunks), by_pandas(MIXED))


def test_lines_of_text_come_without_a_byte_order_mark(tmp_path):
    (path := tmp_path / "texts.txt.gz").write_bytes(gzip.compress("\ufeffKöln\r\nb\r".encode()))
    with open_lines(path, None) as file:
        assert list(file) == ["Köln\n", "b\n"]
    refused = pytest.raises(bench.UsageError, match=r"texts\.txt\.gz: the file is not ascii")
    with refused, open_lines(path, "ascii") as file:
        list(file)


def test_a_title_does_not_make_the_commas_of_texts_the_separator(read):
    text = "label\ttext\n" + "ham\tsee you, soon\nspam\twin, now\n" * 3
    assert_frame_equal(read("# Exported\n" + text)[0], by_pandas(text, sep="\t"))
    with pytest.raises(bench.UsageError, match=r"line 9 .* is no row"):
        read(f"```\n{text}```\n")


def test_a_word_among_numbers_does_not_make_a_header_of_the_first_row(read):
    text = "A11,about 6,A34,1169\nA12,48,A32,5951\nA11,12,A34,2096\nA14,9,A32,870\n"
    assert_frame_equal(read(text)[0], by_pandas(text, header=None))
