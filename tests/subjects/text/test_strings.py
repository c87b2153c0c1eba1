"""Estimators and functions of strings, and texts as people save them."""

import gzip
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import bench
from bench.cli import main
from bench.running.study import Study
from bench.subjects.options import Options
from bench.subjects.text import words
from bench.subjects.text.subject import Strings

LINES = ["the food was good", "a slow, bad café", 'not "good" at all', "good film, good story"]


@pytest.fixture(scope="module")
def counting():
    pipeline = make_pipeline(CountVectorizer(), LogisticRegression())
    return pipeline.fit(LINES, ["yes", "no", "no", "yes"])


def length(texts):
    return [len(text) for text in texts]


@pytest.mark.parametrize("form", [list, np.array, pd.Series, lambda x: pd.DataFrame({"text": x})])
def test_a_word_of_a_linear_pipeline_gets_its_weight(counting, form):
    weights = dict(zip(counting[0].get_feature_names_out(), counting[1].coef_[0], strict=True))
    found = bench.Explainer(counting)(form([*LINES, "good,bad"]))
    assert list(found.target) == ["yes"] * 5
    assert found.base_value == pytest.approx([counting[1].intercept_[0]] * 5)
    for one in found:
        assert one.values == pytest.approx([weights.get(w, 0) for w in one.feature_names], abs=1e-6)


def test_a_column_of_text_beside_others_stays_a_table():
    frame = pd.DataFrame({"text": LINES, "stars": [5, 1, 2, 4]})
    columns = make_column_transformer((CountVectorizer(), "text"), remainder="passthrough")
    pipeline = make_pipeline("passthrough", columns, LogisticRegression()).fit(frame, [1, 0, 0, 1])
    assert not Strings.recognises(pipeline, frame, Options())


def test_a_function_gets_the_text_as_it_was_and_without_each_word():
    seen = []

    def model(pairs):
        seen.extend(pairs)
        return length(map("".join, pairs))

    bench.explain(model, [(" good,bad  film\n", "is it so?")], "perturbation")
    firsts = {first for first, second in seen if second == "is it so?"}
    left = ["good,bad  film", ",bad  film", "good bad  film", "good,  film", "good,bad"]
    assert firsts == {f" {text}\n" for text in left}
    assert (" good,bad  film\n", "is so?") in seen


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Don't stop, 'Al'!", "Don't|stop|,|'|Al|'|!"),
        ("यह अच्छा है", "यह|अच्छा|है"),
        ("很好 ok ❤️", "很|好|ok|❤️"),
        ("cafe\u0301\u00a0x_1", "cafe\u0301|x_1"),
    ],
)
def test_words(text, expected):
    assert "|".join(text[start:end] for start, end in words.spans(text)) == expected


def read(model, path, **options):
    sample = Study.of(model, path, Options(**options)).first.recipe.sample
    return np.asarray(sample.in_order().rows).tolist(), list(sample.notes)


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.txt", "\n".join(LINES).encode(), {}),
        ("a.TXT", ("\r\n".join(LINES) + "\r\n\r\n").encode("utf-8-sig"), {}),
        ("a.txt", "\r".join(LINES).encode("cp1252"), {"encoding": "cp1252"}),
        ("Messages", "\n".join(LINES).encode(), {}),
        ("a.txt.gz", gzip.compress("\n".join(LINES).encode()), {}),
        ("a.csv", pd.DataFrame({"text": LINES}).to_csv(index=False).encode(), {}),
    ],
    ids=["plain", "windows", "cp1252", "no suffix", "gzip", "csv"],
)
def test_a_file_gives_its_texts(counting, tmp_path, name, content, options):
    (tmp_path / name).write_bytes(content)
    assert read(counting, tmp_path / name, **options) == ([[line] for line in LINES], [])


@pytest.mark.parametrize(
    ("name", "separator"), [("a.csv", ","), ("a.txt", "\t"), ("a", "\t"), ("a", ",")]
)
def test_labels_beside_the_texts_are_left_out_with_a_note(counting, tmp_path, name, separator):
    frame = pd.DataFrame({"stars": [5, 1, 2, 4], "review": LINES, "label": "very good"})
    frame.to_csv(tmp_path / name, sep=separator, index=False)
    rows, notes = read(counting, tmp_path / name)
    assert rows == [[line] for line in LINES]
    assert notes == ["the texts are the column 'review', and no other column is used"]


def test_two_columns_are_pairs_and_three_are_refused(tmp_path):
    pd.DataFrame({"a": LINES, "b": LINES[::-1], "c": LINES}).to_csv(tmp_path / "a.csv", index=False)
    rows, _ = read(length, tmp_path / "a.csv", by="word", drop="c")
    assert rows[0] == [LINES[0], LINES[-1]]
    with pytest.raises(bench.UsageError, match=r"'a', 'b', 'c' all hold text; .* --drop"):
        read(length, tmp_path / "a.csv", by="word")


def test_an_empty_line_is_told_and_numbers_stay_a_table(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("it is good\n \nit is bad\n")
    rows, notes = read(length, path)
    assert rows == [["it is good"], ["it is bad"]]
    assert notes == ["skipped the empty line 2; rows count only the texts"]
    path.write_text("first column,second column\n1,2\n3,4\n")
    assert not Strings.recognises(length, path, Options())


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"caf\xe9 ouvert\nbon", {}, "a.txt: the file is not UTF-8 text; name its encoding"),
        (b"\n\n", {}, "there are no rows"),
        (b"one text\nand another", {"baseline": "mask"}, "has no tokens and no mask token"),
    ],
)
def test_a_bad_file_gets_one_line(counting, tmp_path, content, options, message):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(bench.UsageError, match=message):
        read(counting, tmp_path / "a.txt", **options)


def test_a_path_is_never_explained_as_a_text(counting, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("good food").write_text("a slow film\n")
    explainer = bench.Explainer(counting)
    assert explainer(Path("good food"))[0].feature_names == ["a", "slow", "film"]
    assert explainer(["good food"])[0].feature_names == ["good", "food"]
    with pytest.raises(bench.UsageError, match="'good food' is also a file's name"):
        explainer("good food")
    with pytest.raises(bench.UsageError, match="bad food"):
        bench.run(model=counting, data="bad food", out=tmp_path / "run")


def test_texts_in_a_table_are_read_as_written(counting, tmp_path):
    texts = [*LINES, "NA", "None", "007", " so  slow ", '"Keep smiling, and see you', *LINES]
    lines = [f"{at % 2}\t{text}\n" for at, text in enumerate(texts)]
    (tmp_path / "a.tsv").write_text("label\ttext\n" + "".join(lines), encoding="utf-8")
    assert read(counting, tmp_path / "a.tsv")[0] == [[text] for text in texts]


def test_a_second_column_of_text_with_gaps_is_left_out_or_named(counting, tmp_path):
    path, remark = tmp_path / "a.csv", "seen by the owner"
    pd.DataFrame({"text": LINES, "remark": [None, remark, None, None]}).to_csv(path, index=False)
    rows, notes = read(counting, path)
    assert rows == [[line] for line in LINES]
    assert "the texts are the column 'text', and no other column is used" in notes
    pd.DataFrame({"text": LINES, "remark": [remark] * 3 + [None]}).to_csv(path, index=False)
    with pytest.raises(
        bench.UsageError, match=r"text 3 .* is empty.* 'text' and 'remark' .*--drop"
    ):
        read(counting, path)


def test_as_text_chooses_the_columns_of_texts(tmp_path):
    frame = pd.DataFrame({"query": ["food", "42", "NA", "film"], "passage": LINES, "other": LINES})
    frame.to_csv(tmp_path / "a.csv", index=False)
    rows, _ = read(length, tmp_path / "a.csv", by="word", as_text="query,passage")
    assert rows == frame[["query", "passage"]].to_numpy().tolist()


@pytest.mark.parametrize(
    ("name", "content", "words", "column", "expected"),
    [
        ("a.txt", "\ngood food\n\n\nslow film\n", [], "line", ["2", "5"]),
        (
            "a.csv",
            "key,text\n007,so very good\nx,a slow film\n",
            ["--id", "key"],
            "key",
            ["007", "x"],
        ),
    ],
)
def test_ids_and_lines_reach_the_output(counting, tmp_path, name, content, words, column, expected):
    joblib.dump(counting, tmp_path / "model.joblib")
    (tmp_path / name).write_text(content)
    files = {"--model": "model.joblib", "--data": name, "--out": "out.csv"}
    assert not main(
        ["explain", *(f"{flag}={tmp_path / file}" for flag, file in files.items()), *words]
    )
    found = pd.read_csv(tmp_path / "out.csv", dtype=str).set_index("feature")
    assert list(found.loc[["good", "slow"], column]) == expected


@pytest.mark.parametrize(
    "texts", [["这部电影很好", "故事太慢了", "不好看啊", "很好吃啊"], ["Ann", "Bo Li", "Cy", "Di"]]
)
def test_labels_are_not_paired_with_texts_that_have_few_spaces(counting, tmp_path, texts):
    pd.DataFrame({"label": ["yes", "no"] * 2, "text": texts}).to_csv(
        tmp_path / "a.csv", index=False
    )
    assert read(counting, tmp_path / "a.csv")[0] == [[text] for text in texts]


@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        ("sentence", ["Dr. Li paid 3.50, e.g. for tea.", "Why\nnot?", "很好。", "不好"]),
        ("paragraph", ["Dr. Li paid 3.50, e.g. for tea. Why\nnot?", "很好。不好"]),
    ],
)
def test_sentences_and_paragraphs(unit, expected):
    text = " Dr. Li paid 3.50, e.g. for tea. Why\nnot?\r\n \r\n很好。不好\n"
    one = bench.Explainer(lambda texts: length(map("".join, map(str.split, texts))), by=unit)(
        [text]
    )
    assert one[0].feature_names == expected
    assert one[0].values == pytest.approx([len("".join(part.split())) for part in expected])


@pytest.mark.parametrize("fixed", ["query", 0, "0"])
def test_a_fixed_text_of_a_pair_is_never_removed(fixed):
    seen = set()

    def model(pairs):
        seen.update(query for query, _ in pairs)
        return length(passage for _, passage in pairs)

    frame = pd.DataFrame({"query": ["food"], "passage": ["It was good. So slow!"]})
    found = bench.Explainer(model, by="sentence", fixed=fixed)(frame)
    assert (found.feature_names, seen) == ([["It was good.", "So slow!"]], {"food"})
    with pytest.raises(bench.UsageError, match="fixed must be one of 'query', 'passage', '0', '1'"):
        bench.Explainer(model, by="word", fixed="title")(frame)
    with pytest.raises(bench.UsageError, match="these texts are not pairs"):
        bench.Explainer(length, fixed=fixed)(LINES)


def test_a_long_text_is_not_judged_by_its_words_alone():
    """This model changes most on single words, which say little of their Shapley values."""
    count = 400
    weights = dict(zip(map(str, range(count)), np.resize([1.0, -1, 0, 2], count), strict=True))

    def normalised(texts):
        found = [[weights[word] for word in text.split()] for text in texts]
        return [sum(one) / max(1, len(one)) ** 0.5 for one in found]

    with pytest.warns(UserWarning, match="will ask the function"):
        values = bench.explain(normalised, [" ".join(weights)])[0].numpy()
    own = np.array(list(weights.values()))
    # In a coalition of k, a word adds its weight and, on average, dilutes the mean of the others.
    sizes, others = np.arange(1, count + 1)[:, None], (own.sum() - own) / (count - 1)
    exact = ((own + (sizes - 1) * others) / sizes**0.5 - (sizes - 1) ** 0.5 * others).mean(0)
    assert exact.sum() == pytest.approx(values.sum())
    assert np.corrcoef(values, exact)[0, 1] > 0.7
    assert ((values - exact) ** 2).sum() < 0.7 * (exact**2).sum()


@pytest.mark.filterwarnings("ignore")
def test_as_text_chooses_a_column_in_any_letter_case():
    frame = pd.DataFrame({"Title": ["a b c d", "e f g h"], "Body": ["i jj kkk", "llll m n"]})
    found = bench.Explainer(length, by="word", as_text="body")(frame)
    assert list(found[0].feature_names) == ["i", "jj", "kkk"]
