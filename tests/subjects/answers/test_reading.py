"""Files of questions, good and bad, through the commands."""

import gzip
import json

import pandas as pd
import pytest

import bench
from bench.cli import main
from bench.subjects import lineups
from bench.subjects.answers.reading import holds_questions
from bench.subjects.options import Options

pytestmark = pytest.mark.filterwarnings("ignore:.* will ask the function")


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    for part in tiny():
        part.save_pretrained(folder)
    return folder


def explain(folder, path, *more):
    out = path.with_name("out.csv")
    status = main(["explain", f"--model=hf:{folder}", f"--data={path}", f"--out={out}", *more])
    return pd.read_csv(out, dtype={"key": str}) if status == 0 else None


@pytest.mark.parametrize("name", ["a.jsonl", "a.JSONL.gz", "a.csv", "a.parquet", "a.xlsx"])
def test_a_file_gives_what_its_rows_give(name, folder, row, tmp_path):
    rows = [row | {"key": "007"}, row | {"key": "x", "context": "Café\u2028bar.", "answer": "007"}]
    path, frame = tmp_path / name, pd.DataFrame(rows)
    if "jsonl" in name.lower():
        lines = "".join(json.dumps(one, ensure_ascii=False) + "\r\n" for one in rows)
        content = lines.encode("utf-8-sig")
        path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    else:
        writers = {".csv": frame.to_csv, ".parquet": frame.to_parquet, ".xlsx": frame.to_excel}
        writers[path.suffix](path, index=False)
    found, expected = explain(folder, path, "--id=key"), bench.Explainer(f"hf:{folder}")(frame)
    assert list(found.key) == ["007"] * 4 + ["x"]
    assert list(found.feature) == [*expected[0].feature_names, "Café\u2028bar."]
    values = [*expected[0].values, *expected[1].values]
    assert list(found.attribution) == pytest.approx(values, abs=1e-4)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"question": "Why?"}', "has no context"),
        ('{"context": " ", "question": "Why?"}', "has an empty context"),
        ('{"context": [], "question": "Why?"}', "has no context"),
        ('{"context": [{"text": "So."}], "question": "Why?"}', "has a value of type dict as its"),
        ('{"context": "So.", "question": "Why?", "answer": ""}', "has an empty answer"),
        ('{"context": "So."}', "has no question"),
        ('{"context": "So \\ud83d.", "question": "Why?"}', "has half of a surrogate pair"),
        ('{"messages": [{"role": "user", "content": "Why?"}]}', "has no context"),
        ('{"messages": [{"role": "system", "content": "So."}]}', "must end its messages"),
        ('{"messages": ["Why?"]}', "must have its messages as a list"),
        ('["So.", "Why?"]', "must hold a context and a question"),
        ("{'context': 'So.'}", "is not JSON"),
        pytest.param("[" * 100_000, "is not JSON", id="deep"),
    ],
)
def test_a_bad_row_is_named_by_its_line(line, message, folder, row, tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(row)}\n\n{line}\n")
    assert explain(folder, tmp_path / "a.jsonl") is None
    assert f"a.jsonl: line 3 {message}" in " ".join(capsys.readouterr().err.split())


def test_after_an_empty_line_the_output_gives_each_rows_line(folder, row, tmp_path):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(row)}\n\n{json.dumps(row)}\n")
    assert list(explain(folder, tmp_path / "a.jsonl").line.unique()) == [1, 3]


def test_an_encoder_decoder_loads_from_a_folder(tiny, row, tmp_path):
    model, tokenizer = tiny("t5")
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    expected = bench.explain(model, [row], tokenizer=tokenizer)
    assert bench.explain(f"hf:{tmp_path}", [row]).allclose(expected)
    with pytest.raises(bench.UsageError, match="a context and a question"):
        bench.explain(f"hf:{tmp_path}", ["The door is blue."])


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx", "a.jsonl"])
def test_names_may_be_in_capitals_and_under_a_title(name, folder, row, tmp_path, capsys):
    path, frame = tmp_path / name, pd.DataFrame([row | {"topic": "doors"}] * 3)
    frame.columns = frame.columns.str.title()
    if name == "a.csv":
        path.write_text("Our questions,,,\n,,,\n" + frame.to_csv(index=False))
    elif name == "a.xlsx":
        frame.to_excel(path, index=False, startrow=2)
    else:
        frame.to_json(path, orient="records", lines=True)
    found, expected = explain(folder, path), bench.explain(f"hf:{folder}", [row] * 3)
    assert set(found.target) == {row["answer"]}
    assert list(found.attribution) == pytest.approx(expected.flatten().tolist(), abs=1e-4)
    assert "the model is not shown the rows' 'Topic'" in capsys.readouterr().err


def test_a_table_of_messages_is_told_from_a_count_of_them(folder, row, tmp_path):
    said = zip(["system", "user", "assistant"], row.values(), strict=True)
    chat = {"messages": [{"role": role, "content": text} for role, text in said]}
    frame, expected = pd.DataFrame([chat]), bench.explain(f"hf:{folder}", [chat])
    frame.to_parquet(tmp_path / "a.parquet")
    assert bench.explain(f"hf:{folder}", frame).equal(expected)
    found = explain(folder, tmp_path / "a.parquet")
    assert list(found.attribution) == pytest.approx(expected[0].tolist(), abs=1e-4)
    counts = pd.DataFrame({"messages": [3.0, 1.0], "age": [30.0, 50.0]})
    values = bench.explain(lambda rows: 2 * rows["messages"], counts, baseline="zero")
    assert values.flatten().tolist() == pytest.approx([6, 0, 2, 0], abs=1e-4)


def test_a_run_compares_the_methods_and_shows_the_answers(folder, row, tmp_path):
    path, out = tmp_path / "a.jsonl", tmp_path / "run"
    rows = [row | {"question": f"Is door {number} <b>red</b>?"} for number in range(3)]
    path.write_text("\n".join(map(json.dumps, rows)))
    given = [f"--model=hf:{folder}", f"--data={path}", f"--out={out}"]
    assert main(["run", *given, "--rows=3", "--jobs=0", "--quiet"]) == 0
    results = bench.load(out)
    finished = results.cells[results.cells.status == "ok"]
    assert {*lineups.ANSWERS.methods.split(","), "random"} <= set(finished.method)
    assert {"faithfulness", "top_k_drop"} <= set(results.frame.metric)
    page = (out / "examples.html").read_text(encoding="utf-8")
    assert row["answer"] in page and "The hall is red!" in page and "<b>red" not in page


def lengths(rows):
    return [len(row["context"]) for row in rows]


def test_questions_are_found_wherever_the_reader_finds_their_table(tmp_path):
    frame = pd.DataFrame({"context": ['A 5" nail. No.', "So. Yes."], "question": ["Why?", "How?"]})
    expected = bench.explain(lengths, frame, "perturbation")
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"Read me": ["See the next sheet."]}).to_excel(book, index=False)
        frame.to_excel(book, sheet_name="Rows", index=False)
    (tmp_path / "a.csv").write_text("\n" * 12 + frame.to_csv(index=False, sep=";"))
    (tmp_path / "a.tsv").write_text('context\tquestion\n"A 5 nail. No.\tWhy?\nSo. Yes.\tHow?\n')
    for name in ("a.xlsx", "a.csv", "a.tsv"):
        assert bench.explain(lengths, tmp_path / name, "perturbation").equal(expected), name


def test_a_row_that_holds_the_words_is_no_header_of_questions(tmp_path):
    (tmp_path / "a.csv").write_text("kind,topic,size\ncontext,question,1\nx,y,2\nx,z,3\n")
    assert not holds_questions(tmp_path / "a.csv", Options())


@pytest.mark.parametrize(
    ("column", "fault"), [("context", "no context"), ("answer", "an empty answer")]
)
@pytest.mark.parametrize(
    ("name", "title", "line"),
    [("a.csv", 0, 8), ("a.csv", 2, 10), ("a.xlsx", 0, 5), ("a.xlsx", 2, 7)],
)
@pytest.mark.parametrize("block", [2**21, 1])
def test_a_bad_row_of_a_table_is_named_by_its_line(
    column, fault, name, title, line, block, tmp_path, monkeypatch
):
    monkeypatch.setattr("bench.subjects.files.cells.BLOCK_CHARACTERS", block)
    monkeypatch.setattr("bench.subjects.files.cells.COLUMN_CHARACTERS", 1)
    frame = pd.DataFrame([{"context": "So.\nNo.", "question": "Why?", "answer": "Thus."}] * 5)
    frame.loc[3, column] = None
    if name == "a.csv":
        (tmp_path / name).write_text("Our questions\n\n" * bool(title) + frame.to_csv(index=False))
    else:
        with pd.ExcelWriter(tmp_path / name) as book:
            frame.to_excel(book, index=False, startrow=title)
            if title:
                book.sheets["Sheet1"]["A1"] = "Our questions"
    with pytest.raises(bench.UsageError, match=f"{name}: line {line} has {fault}"):
        bench.explain(lengths, tmp_path / name)
    with pytest.raises(bench.UsageError, match=rf"row 3 \(counting from 0\) has {fault}"):
        bench.explain(lengths, frame)


def test_the_decimal_mark_applies_to_the_other_columns_of_questions(tmp_path):
    (tmp_path / "a.csv").write_text("context;question;weight\nSo. No.;Why?;1,250\n")

    def weighted(rows):
        return [row["weight"] * row["context"].count(".") for row in rows]

    with pytest.raises(bench.UsageError, match="--decimal"):
        bench.explain(weighted, tmp_path / "a.csv")
    found = bench.explain(weighted, tmp_path / "a.csv", "perturbation", decimal=",")
    assert found.tolist() == [[1.25, 1.25]]
