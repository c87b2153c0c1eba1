"""Served and paid models, as functions of rows or of texts."""

import re
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import bench
from bench.cli import main
from bench.subjects.text import functions

pytestmark = pytest.mark.filterwarnings("ignore:.* will ask the function")
EXAMPLE = Path(__file__).parents[3] / "examples" / "answers" / "questions.jsonl"
WORDS = list("abcdefghijkl")


class Served:
    """Scores a text, or a row's context, by its length."""

    def __init__(self, failing=(), noise=0.0):
        self.paid, self.calls, self.failing = [], 0, failing
        self.noise, self.draws = noise, np.random.default_rng(0)

    def __call__(self, rows):
        self.calls += 1
        if self.calls in self.failing:
            raise ConnectionError("too many requests")
        self.paid += map(repr, rows)
        texts = [row["context"] if isinstance(row, dict) else row for row in rows]
        lengths = [len("".join(text).replace(" ", "")) for text in texts]
        return lengths + self.noise * self.draws.normal(size=len(rows))


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setattr(functions, "WAITS", (0, 0, 0))


@pytest.mark.parametrize("method", [None, "contextcite[alpha=1e-6]"])
@pytest.mark.parametrize("form", [" ".join, list])
def test_a_function_gets_the_users_rows_without_some_sources(form, method, row, sources):
    served = Served()
    row |= {"context": form(sources), "user": 7}
    one = bench.Explainer(served, method=method)([row])[0]
    assert one.values == pytest.approx([len(text.replace(" ", "")) for text in sources], abs=1e-3)
    assert {repr(row), repr(row | {"context": form(sources[1::2])})} <= set(served.paid)
    assert list(one.citations(1).iloc[0][["sentence", "source"]]) == [row["answer"], sources[0]]


@pytest.mark.parametrize("kind", ["rows", "texts"])
def test_nothing_is_asked_twice_and_the_calls_are_announced_first(kind, row):
    served, said = Served(), []
    rows = [row, row] if kind == "rows" else ["so so good", " ".join(WORDS), "so good"]
    explainer = bench.Explainer(served)
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda text, *_: said.append((str(text), len(served.paid)))
        explainer(rows)
    count = len(served.paid)
    ((text, before),) = said
    assert before <= len(rows) < count <= int(re.search(r"at most (\d+) scores", text)[1])
    explainer(rows[::-1])
    assert len(set(served.paid)) == len(served.paid) == count


@pytest.mark.parametrize("name", ["rows.jsonl", "ROWS.JSONL", "rows.ndjson"])
def test_a_file_of_json_lines_gives_rows_also_by_word(name, tmp_path):
    (tmp_path / name).write_text('{"context": "a bb ccc", "question": "Which?"}')
    one = bench.Explainer(Served(), by="word")(tmp_path / name)[0]
    assert one.values == pytest.approx([1, 2, 3])


def test_a_failed_call_is_tried_again_and_the_paid_ones_are_kept():
    served, text = Served(failing=[2, 3, *range(6, 10)]), " ".join(WORDS)
    explainer = bench.Explainer(served, batch=8)
    with pytest.raises(bench.UsageError, match=r"failed 4 times: .*too many requests"):
        explainer([text])
    assert explainer([text]).values[0] == pytest.approx([1] * 12, abs=1e-2)
    assert len(set(served.paid)) == len(served.paid)


def test_noise_is_put_up_with_and_shows_in_the_errors():
    texts = [" ".join(word + last for word in WORDS) for last in "mnopqr"]
    found = bench.Explainer(Served(noise=0.05))(texts)
    real, claimed = np.sqrt(np.mean((found.values - 2) ** 2)), np.sqrt(np.mean(found.errors**2))
    assert 0.5 < real / claimed < 2 and claimed < 0.05
    assert bench.Explainer(Served())(texts[:1]).errors.max() < 1e-6


def test_a_model_that_is_fitted_again_inside_the_function_is_noticed():
    texts = ["good film", "bad film"]
    pipeline = make_pipeline(CountVectorizer(), LogisticRegression()).fit(texts, [1, 0])
    explainer = bench.Explainer(lambda some: pipeline.decision_function(some))
    assert np.array_equal(explainer(texts).values, explainer(texts).values)
    pipeline.fit(texts, [0, 1])
    with pytest.raises(bench.UsageError, match="the model has changed"):
        explainer(texts)


def test_a_run_asks_a_function_nothing_twice_and_no_more_than_its_passes(tmp_path):
    served = Served()
    results = bench.run(model=served, data=EXAMPLE, passes=500, quiet=True, out=tmp_path)
    assert results.failed == 0 and "perturbation" in set(results.cells.method)
    assert 100 < len(set(served.paid)) == len(served.paid) <= 500


@pytest.fixture
def said(monkeypatch):
    """A function of texts, and each line that a run says of it, with the scores paid by then."""
    served, lines = Served(), []

    def write(text):
        if text.startswith("The function"):
            lines.append((text, len(served.paid)))

    monkeypatch.setattr(sys.stderr, "write", write)
    return served, lines


@pytest.mark.parametrize("kind", ["rows", "texts"])
def test_a_run_and_its_resumption_say_first_the_most_that_they_ask(kind, said, tmp_path):
    served, lines = said
    texts = [" ".join(f"w{row}x{at}" for at in range(3 + row)) for row in range(40)]
    own = {"model": served, "data": EXAMPLE if kind == "rows" else texts}
    for begin in (
        lambda: bench.run(passes=400, out=tmp_path, **own),
        lambda: bench.resume(tmp_path, passes=3000, **own),
    ):
        served.paid.clear()
        assert begin().failed == 0
        text, before = lines.pop()
        pattern = (
            r"The function gave (\d+) scores at set-up. The run will ask it for at most (.+) more."
        )
        checks, most = re.fullmatch(pattern, text).groups()
        assert int(checks) == before < len(served.paid) <= before + int(most.replace(",", ""))
    assert 2600 <= int(most.replace(",", "")) < 3000


@pytest.mark.parametrize(
    ("options", "bound"),
    [
        ({"time": 30}, "as many more as fit in 30 s; to cap them, give --passes."),
        (
            {"rows": 3, "passes": 5},
            "needs on 3 rows; to cap them, give --passes in place of --rows.",
        ),
        (
            {"passes": 99, "metrics": "shapley_error"},
            "besides those for the reference of shapley_error.",
        ),
    ],
)
def test_a_run_says_so_where_passes_do_not_cap_a_functions_scores(options, bound, said, tmp_path):
    served, lines = said
    texts = ["so good", "so bad", "not bad"]
    bench.run(methods="perturbation", model=served, data=texts, out=tmp_path, **options)
    ((text, before),) = lines
    assert text.endswith(bound) and before < len(served.paid)


@pytest.mark.parametrize("quiet", [[], ["--quiet"]])
def test_explaining_one_row_announces_the_calls_unless_quiet(quiet, tmp_path, capsys):
    file = tmp_path / "served.py"
    file.write_text("def score(rows):\n    return [len(''.join(r['context'])) for r in rows]\n")
    words = ["explain", "--model", f"{file}:score", "--data", str(EXAMPLE), "--row", "0"]
    assert main([*words, *quiet]) == 0
    assert ("will ask the function" in capsys.readouterr().err) == (not quiet)
