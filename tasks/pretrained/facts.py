"""Questions about an invented town, with the sentences that answer them.

A language model wrote the templates and the names. The evidence is known from how a row is made.
"""

import random
from dataclasses import dataclass

KINDS = ("one fact", "repeated fact", "two hops")
PLACES = (
    *("museum", "library", "bakery", "theatre", "hospital", "station", "school", "market"),
    *("castle", "hotel", "factory", "stadium", "chapel", "cinema", "brewery", "gallery"),
)
RIVERS = ("Alder", "Birch", "Cedar", "Elm", "Hazel", "Laurel", "Maple", "Rowan", "Willow", "Yew")
DISTRICTS = (
    *("Ashford", "Brookside", "Crestwood", "Dunmore", "Eastgate", "Fairview", "Glenwood"),
    *("Highfield", "Ironbridge", "Kingsley", "Lakeside", "Millbrook", "Northgate", "Oakdale"),
    *("Pinehurst", "Redcliff"),
)


@dataclass(frozen=True)
class Attribute:
    """A question and its answer, the fact in two wordings, and the values that it can have."""

    question: str
    answer: str
    fact: str
    again: str
    values: tuple[str, ...]


ATTRIBUTES = (
    Attribute(
        "When was the {place} built?",
        "It dates from {value}.",
        "The {place} was built in {value} after years of debate.",
        "Work on the {place} was finished in the spring of {value}.",
        tuple(str(year) for year in range(1811, 1990, 7)),
    ),
    Attribute(
        "What colour is the door of the {place}?",
        "The door is {value}.",
        "The main door of the {place} is painted {value}.",
        "Visitors know the {place} by its large {value} door.",
        ("red", "green", "blue", "yellow", "black", "white", "orange", "purple", "grey", "pink"),
    ),
    Attribute(
        "How many people work at the {place}?",
        "It employs {value} people.",
        "A total of {value} people work at the {place}.",
        "The {place} has {value} employees on its payroll.",
        tuple(str(count) for count in range(13, 98, 4)),
    ),
    Attribute(
        "On which day is the {place} closed?",
        "The {place} is closed on {value}.",
        "The {place} is closed to the public every {value}.",
        "Nobody can get into the {place} on a {value}.",
        ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"),
    ),
    Attribute(
        "What is the roof of the {place} made of?",
        "Its roof is made of {value}.",
        "The roof of the {place} is made entirely of {value}.",
        "Builders chose {value} to cover the {place} against the rain.",
        ("copper", "slate", "glass", "straw", "steel", "timber", "clay", "zinc", "stone", "lead"),
    ),
    Attribute(
        "Which animal is on the flag of the {place}?",
        "The animal on its flag is a {value}.",
        "The flag above the {place} shows a golden {value}.",
        "A {value} has always been the emblem of the {place}.",
        ("lion", "fox", "horse", "bear", "swan", "wolf", "deer", "falcon", "dolphin", "rabbit"),
    ),
)
_DISTRICT = "The {place} stands in the district of {value}."
_RIVER = "The district of {place} lies on the river {value}."
_TWO_HOPS = "Which river flows through the district of the {place}?", "It is the river {value}."
MOST_SENTENCES = 80
WORDING = (
    *(*PLACES, *DISTRICTS, _DISTRICT, _RIVER, *_TWO_HOPS),
    *(text for one in ATTRIBUTES for text in (one.question, one.answer, one.fact, one.again)),
)
"""Every text that a row is made of, but for the values that are asked for."""


@dataclass(frozen=True)
class Planted:
    """value: the word that answers the question. evidence: the sentences that lead to it."""

    kind: str
    sentences: list[str]
    question: str
    answer: str
    value: str
    evidence: list[int]

    @property
    def row(self) -> dict[str, str]:
        return {
            "context": " ".join(self.sentences),
            "question": self.question,
            "answer": self.answer,
        }


def planted(seed: int, count: int, sentences: int) -> list[Planted]:
    """The kinds in turn. A row does not depend on how many are asked for."""
    return [
        _planted(random.Random(f"{seed} {at} {sentences}"), KINDS[at % len(KINDS)], sentences)
        for at in range(count)
    ]


def _planted(draws: random.Random, kind: str, size: int) -> Planted:
    """Distractors say the same of other places, and other things of the same place."""
    place, *others = draws.sample(PLACES, len(PLACES))
    asked, *unasked = draws.sample(ATTRIBUTES, len(ATTRIBUTES))
    value, *wrong = draws.sample(asked.values, len(asked.values))

    def said(attribute: Attribute, place: str) -> str:
        values = wrong if attribute is asked else attribute.values
        return attribute.fact.format(place=place, value=draws.choice(values))

    if kind == "two hops":
        rivers = draws.sample(RIVERS, 2)
        hops = zip([place, others[0]], draws.sample(DISTRICTS, 2), rivers, strict=True)
        evidence, near = (
            [_DISTRICT.format(place=one, value=part), _RIVER.format(place=part, value=river)]
            for one, part, river in hops
        )
        (question, answer), value = _TWO_HOPS, rivers[0]
    else:
        wordings = [asked.fact, asked.again] if kind == "repeated fact" else [asked.fact]
        evidence = [wording.format(place=place, value=value) for wording in wordings]
        question, answer = asked.question, asked.answer
        near = [said(asked, other) for other in others[:2]]
    near += [said(attribute, place) for attribute in unasked[:2]]
    far = [said(attribute, other) for other in others[2:] for attribute in ATTRIBUTES]
    sentences = [*evidence, *near, *draws.sample(far, len(far))][:size]
    draws.shuffle(sentences)
    places = sorted(map(sentences.index, evidence))
    question, answer = (text.format(place=place, value=value) for text in (question, answer))
    return Planted(kind, sentences, question, answer, value, places)
