"""A planted shortcut, after Bastings et al. (2022): the words that decide the label are known."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

import bench

from .training import MASK, PAD, WORDS, Reader, planted, texts, trained

BLOCKS = 20
HELD_OUT = 200


@bench.task(
    "shortcut",
    metrics=("relevance_mass", "relevance_rank", "deletion", "local_accuracy"),
    rank_by="relevance_mass",
    units="blocks of rows",
    seeds=1,
    shared_units=True,
)
def shortcut(
    seed: int,
    *,
    rows: Annotated[int, Field(ge=2, le=HELD_OUT)] = 40,
    split: Annotated[int, Field(ge=0)] = 0,
) -> Iterator[bench.Case]:
    """A tiny transformer on made-up texts, in which two planted words decide the label together."""
    reader = trained(split)
    ids, labels = texts(HELD_OUT, bench.generator("shortcut texts", split))
    is_word = ids > MASK
    logits = reader(reader.words(ids), ids == PAD)
    alone = reader(reader.words(ids.masked_fill(is_word & ~planted(ids), MASK)), ids == PAD)
    right = (logits > 0) == labels.bool()
    facts = {
        "accuracy": float(right.double().mean()),
        "effect of the other words": float((logits - alone).abs().mean() / logits.abs().mean()),
    }
    kept = right.nonzero()[:rows, 0]
    ids, is_word = ids[kept], is_word[kept]
    problem = bench.Problem(
        bench.WithArguments(_Margins(reader), padding=ids == PAD),
        reader.words(ids),
        reader.words(ids.masked_fill(is_word, MASK)),
        groups=(is_word.cumsum(1) * is_word - 1)[..., None],
        kind="text",
    )
    mask = problem.by_feature(planted(ids)[..., None].to(problem.inputs)) > 0
    yield bench.Case(
        "shortcut",
        problem,
        {"mask": bench.Reference.per_row(mask)},
        targets=labels[kept].long(),
        target_names=("unfavourable", "favourable"),
        blocks=torch.arange(len(kept)) % BLOCKS,
        facts=facts,
        notes=(
            'a text is favourable if it holds "very" and "good", or "not" and "bad"; its other '
            "words are drawn at random",
            "explains the margin of the right class, against '[MASK]' for each word",
        ),
        players_only=True,
        shapley=bench.ShapleyPlan(rows=BLOCKS),
        show=partial(_shown, ids),
    )


class _Margins(nn.Module):
    def __init__(self, reader: Reader) -> None:
        super().__init__()
        self.reader = reader

    def forward(self, vectors: Tensor, padding: Tensor) -> Tensor:
        logits = self.reader(vectors, padding)
        return torch.stack([-logits, logits], 1)


def _shown(ids: Tensor, row: int) -> bench.Shown:
    return bench.Shown([WORDS[token] for token in ids[row].tolist() if token > MASK])
