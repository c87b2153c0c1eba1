"""A text classifier and a language model, on sentences in which the evidence is planted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

import torch
from pydantic import Field

import bench

from .sentences import PROMPTS, REVIEWS

if TYPE_CHECKING:
    from bench.subjects.subject import Subject

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LANGUAGE_MODEL = "distilbert/distilgpt2"
Rows = Annotated[int, Field(ge=2, le=32)]

_task = partial(
    bench.task,
    metrics=("deletion[steps=8]", "insertion[steps=8]", "relevance_mass"),
    extra_metrics=("faithfulness_correlation[subsets=24]", "relevance_rank", "local_accuracy"),
    methods=("deeplift-complete", "shapley-gp", "libragrad", "gradient-x-input", "perturbation"),
    seeds=1,
    shared_units=True,
    downloads=True,
)


@dataclass(frozen=True)
class Planted:
    """A text, its right answer, and the places among its words that give that answer.

    family: texts of one family share a sentence, so they form one unit.
    """

    text: str
    answer: str
    evidence: Sequence[int]
    family: int


@_task("sentiment", units="pairs of reviews")
def sentiment(seed: int, *, rows: Rows = 32) -> Iterator[bench.Case]:
    """DistilBERT on reviews of two sentences, of which only one takes a side."""
    subject, examples = _subject(CLASSIFIER), reviews()
    answers = zip(examples, _right(subject, examples), strict=True)
    wrong = {one.family for one, right in answers if not right}
    kept = [one for one in examples if one.family not in wrong]
    note = (
        "each neutral sentence comes once with praise and once with blame; the model gets "
        f"{len(kept) // 2} of {len(REVIEWS)} such pairs right, and only those are used"
    )
    yield planted_case("sentiment", CLASSIFIER, subject, kept[:rows], note)


@_task("next-token", units="kinds of prompt")
def next_token(seed: int, *, rows: Rows = 32) -> Iterator[bench.Case]:
    """DistilGPT2 on prompts whose next word repeats one that came before."""
    subject, examples = _subject(LANGUAGE_MODEL), prompts()
    kept = [one for one, right in zip(examples, _right(subject, examples), strict=True) if right]
    note = (
        f"the repeated word is the model's likeliest next token for {len(kept)} of "
        f"{len(examples)} prompts, and only those are used"
    )
    yield planted_case("next-token", LANGUAGE_MODEL, subject, kept[:rows], note)


def reviews() -> list[Planted]:
    """The neutral sentence comes first in every other pair."""
    found = []
    for family, (neutral, *sides) in enumerate(REVIEWS):
        for side, answer in zip(sides, ("POSITIVE", "NEGATIVE"), strict=True):
            before, after = ("", neutral) if family % 2 else (neutral, "")
            places = range(_words(before), _words(before) + _words(side))
            found.append(Planted(f"{before} {side} {after}".strip(), answer, places, family))
    return found


def prompts() -> list[Planted]:
    """Each kind of prompt in turn, so that any first few hold many kinds."""
    return [
        Planted(prompt.format(words[turn]), words[turn], [_words(prompt.split("{")[0])], family)
        for turn in range(len(PROMPTS[0][1]))
        for family, (prompt, words) in enumerate(PROMPTS)
    ]


def planted_case(
    name: str, model: str, subject: "Subject", examples: list[Planted], note: str
) -> bench.Case:
    if len(examples) < 2:
        raise bench.Skip(note)
    case, _ = subject.aimed(_rows(subject, examples), None)
    mask = torch.zeros(len(examples), case.problem.features, dtype=torch.bool)
    for row, one in enumerate(examples):
        mask[row, list(one.evidence)] = True
    return replace(
        case,
        name=name,
        references={"mask": bench.Reference.per_row(mask)},
        blocks=torch.tensor([one.family for one in examples]),
        notes=(
            f"{model}, explained by word for {subject.outputs.describe(None)}",
            f"the reference is {subject.removal.about}",
            "the texts are model-written and model-labelled",
            note,
        ),
    )


def _subject(name: str) -> "Subject":
    from bench.subjects import setup

    return setup.subject_of(f"hf:{name}", [REVIEWS[0][0]])


def _rows(subject: "Subject", examples: list[Planted]) -> object:
    return subject.prepared([one.text for one in examples])


def _right(subject: "Subject", examples: list[Planted]) -> list[bool]:
    case, _ = subject.aimed(_rows(subject, examples), None)
    assert case.targets is not None and case.target_names is not None
    given = [case.target_names[target].strip() for target in case.targets.tolist()]
    return [answer == one.answer for answer, one in zip(given, examples, strict=True)]


def _words(text: str) -> int:
    from bench.subjects.text import words

    return len(words.spans(text))
