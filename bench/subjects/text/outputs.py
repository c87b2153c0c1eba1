"""What a network of text answers with, and on which scale that is explained."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from bench.core.models import Model
from bench.errors import UsageError
from bench.subjects.models.scales import Rescaled, rescaled
from bench.subjects.models.wrappers import Around
from bench.subjects.options import Options
from bench.subjects.rows import listing
from bench.subjects.targets import Outputs, with_classes

from .network import Network, generates


@dataclass(frozen=True)
class NextToken(Outputs):
    """A language model's outputs. A target is a token's text, or its id as an integer."""

    tokenizer: Any = None

    def column(self, target: Any) -> int:
        if not isinstance(target, str):
            if target not in range(self.count):
                raise UsageError(f"target {target!r} is no token's id, 0 to {self.count - 1}")
            return int(target)
        # "Paris" means the next word, which most tokenizers spell with the space before it.
        spelling = f" {target}" if target[:1].isalnum() else target
        ids = self.tokenizer(spelling, add_special_tokens=False)["input_ids"]
        ids = [token for token in ids if self.tokenizer.decode([token]).strip()] or ids
        if len(ids) > 1:
            pieces = listing([self.tokenizer.decode([token]) for token in ids])
            raise UsageError(f"target {target!r} is {len(ids)} tokens, {pieces}; name the first")
        if not ids or (ids[0] == self.tokenizer.unk_token_id and target != self._text(ids[0])):
            raise UsageError(f"target {target!r} is not in the model's vocabulary")
        return int(ids[0])

    def _text(self, token: int) -> str:
        return str((self.classes or ())[token])

    def describe(self, target: Any) -> str:
        if target is None:
            return f"{self.about} for each row's likeliest next token"
        if self.is_per_row(target):
            return f"{self.about} for each row's given next token"
        return f"{self.about} for the next token {self._text(self.column(target))!r}"


def scaled(
    network: Network,
    answer: Tensor,
    evidence: Callable[[], Tensor],
    tokenizer: Any,
    options: Options,
) -> tuple[Model, Outputs]:
    """`answer` is the model's own on one text, in its own shape.

    evidence: outputs that tell logits from probabilities, where no configuration does.

    The default is a margin, since adding a number to all logits changes no prediction.
    """
    wanted, count = options.output or "margin", answer.shape[-1] if answer.ndim > 1 else 1
    config = getattr(network.model, "config", None)
    if answer.ndim > 2:
        _require_language_model(network.model, answer, tokenizer)
        about = "the logit less the vocabulary's mean" if wanted == "margin" else "the probability"
        texts = tokenizer.batch_decode([[token] for token in range(min(count, len(tokenizer)))])
        names = [*texts, *map(str, range(len(texts), count))]
        outputs = NextToken((count,), about, names, tokenizer=tokenizer)
        return Rescaled(network, wanted, "logits"), outputs
    classes = with_classes(Outputs((count,)), network.model).classes
    problem = getattr(config, "problem_type", None)
    if problem == "regression":
        options.refuse("a regression model", "output")
        return network, Outputs((count,), "the prediction", classes, "none")
    if problem == "multi_label_classification":
        each = network if wanted == "margin" else _EachProbability(network)
        return each, Outputs((count,), f"the {wanted}", classes)
    if count == 1 and options.output is None:
        return network, Outputs((1,))
    if hasattr(config, "id2label"):
        return Rescaled(network, wanted, "logits"), Outputs((count,), f"the {wanted}", classes)
    model, about = rescaled(network, wanted, evidence())
    return model, Outputs((count,), about)


class _EachProbability(Around):
    """For labels that do not exclude each other."""

    def forward(self, rows: Tensor, **arguments: Tensor) -> Tensor:
        logits: Tensor = self.model(rows, **arguments)
        return logits.sigmoid()


def _require_language_model(model: Any, answer: Tensor, tokenizer: Any) -> None:
    if hasattr(model, "can_generate"):
        fits = generates(model)
    else:
        fits = answer.ndim == 3 and answer.shape[2] >= tokenizer.vocab_size
    if not fits:
        raise UsageError(
            f"{type(model).__name__} answers for each token, and is no causal language model; "
            "wrap it in a module that returns the scores to explain"
        )
