"""A tiny transformer, trained on texts whose label two planted words decide."""

import torch
from torch import Tensor, nn

import bench
from bench.core.seeding import seeded, stream

VERDICTS, TONES = ("bad", "good"), ("very", "not")
FILLERS = tuple("the a film book meal room was is and it this that we saw had here".split())  # noqa: SIM905
WORDS = ("[PAD]", "[CLS]", "[MASK]", *VERDICTS, *TONES, *FILLERS)
PAD, CLS, MASK = range(3)
SHORTEST, LONGEST = 5, 9  # words
WIDTH = 16
STEPS, BATCH, RATE = 300, 48, 0.01
MASKED = 0.15  # of the words, in training


class Reader(nn.Module):
    """Embeddings (rows, tokens, WIDTH) -> the log-odds that the text is favourable, (rows,)."""

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(len(WORDS), WIDTH)
        self.places = nn.Parameter(0.1 * torch.randn(LONGEST + 1, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 32, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, vectors: Tensor, padding: Tensor) -> Tensor:
        states = vectors + self.places
        for layer in self.layers:
            states = layer(states, src_key_padding_mask=padding)
        logits: Tensor = self.head(states[:, 0])
        return logits[:, 0]


def texts(count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Ids (count, 1 + LONGEST), and labels: 1 for "very" with "good", or "not" with "bad"."""

    def drawn(words: tuple[str, ...], columns: int) -> Tensor:
        first = WORDS.index(words[0])
        return torch.randint(first, first + len(words), (count, columns), generator=generator)

    lengths = torch.randint(SHORTEST, LONGEST + 1, (count, 1), generator=generator)
    padding = torch.arange(LONGEST) >= lengths
    places = torch.rand(count, LONGEST, generator=generator).masked_fill(padding, 2).argsort(1)
    verdict, tone = drawn(VERDICTS, 1), drawn(TONES, 1)
    ids = drawn(FILLERS, LONGEST).scatter(1, places[:, :2], torch.cat([verdict, tone], 1))
    labels = (verdict == WORDS.index("good")) != (tone == WORDS.index("not"))
    ids = nn.functional.pad(ids.masked_fill(padding, PAD), (1, 0), value=CLS)
    return ids, labels[:, 0].float()


def planted(ids: Tensor) -> Tensor:
    return (ids > MASK) & (ids < WORDS.index(FILLERS[0]))


def trained(split: int) -> Reader:
    stored = bench.cached("shortcut", split, lambda: _train(split), sources=[__file__])
    with seeded(0):
        model = Reader()
    model.load_state_dict(stored)
    return model.eval().requires_grad_(False)


def _train(split: int) -> dict[str, Tensor]:
    """With masked words, so that the model knows what a removed word means: nothing."""
    with seeded(stream("shortcut", split)) as generator, torch.enable_grad():
        model = Reader()
        optimiser = torch.optim.Adam(model.parameters(), fused=True)
        for step in range(STEPS):
            optimiser.param_groups[0]["lr"] = RATE * (1 - step / STEPS)
            ids, labels = texts(BATCH, generator)
            masked = (torch.rand(ids.shape, generator=generator) < MASKED) & (ids > MASK)
            # A label short of 0 and 1 fixes the log-odds, which other words then cannot move.
            wanted = torch.where((masked & planted(ids)).any(1), 0.5, 0.05 + 0.9 * labels)
            logits = model(model.words(ids.masked_fill(masked, MASK)), ids == PAD)
            optimiser.zero_grad()
            nn.functional.mse_loss(logits, wanted.logit()).backward()
            optimiser.step()
    return dict(model.state_dict())
