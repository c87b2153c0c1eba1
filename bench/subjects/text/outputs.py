"""What a network of text answers with, and on which scale that is explained."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from bench.core.models import call
from bench.errors import UsageError
from bench.subjects.models.scales import Rescaled, rescaled
from bench.subjects.models.wrappers import Around
from bench.subjects.options import Options
from bench.subjects.rows import listing
from bench.subjects.targets import Outputs, with_classes

from .calls import Call
from .network import generates

_FUNCTIONS = {"regression": "none", "multi_label_classification": "sigmoid"}


@dataclass(frozen=True)
class NextToken(Outputs):
    """A language model's outputs. A target is a token's text, or its id as an integer."""

    tokenizer: Any = None

    def column(self, target: Any, gap: str = " ") -> int:
        """gap: what stands before the next word. Most tokenizers make it part of the word."""
        if not isinstance(target, str):
            if target not in range(self.count):
                raise UsageError(f"target {target!r} is no token's id, 0 to {self.count - 1}")
            return int(target)
        # After a line break, since some tokenizers put a space before a text's first word.
        spelling = (gap or "\n") + target if target[:1].isalnum() else target
        ids = self.tokenizer(spelling, add_special_tokens=False)["input_ids"]
        ids = [token for token in ids if self.tokenizer.decode([token]).strip()] or ids
        pieces = [self.tokenizer.decode([token]) for token in ids]
        if len(ids) > 1:
            raise UsageError(
                f"target {target!r} is {len(ids)} tokens, {listing(pieces)}; name the first"
            )
        if not ids or (ids[0] == self.tokenizer.unk_token_id and target != pieces[0]):
            raise UsageError(f"target {target!r} is not in the model's vocabulary")
        return int(ids[0])

    def describe(self, target: Any) -> str:
        if target is None:
            return f"{self.about} for each row's likeliest next token"
        if self.is_per_row(target):
            return f"{self.about} for each row's given next token"
        text = target if isinstance(target, str) else self.tokenizer.decode([self.column(target)])
        return f"{self.about} for the next token {text!r}"


class Scaled(Around):
    """A network with `scale` on its logits, and its answer in the type of its rows.

    is_own: the scale is that of the library's own scores.
    """

    def __init__(self, network: Any, scale: Any = None, *, is_own: bool = False) -> None:
        super().__init__(network)
        self.scale = nn.Identity() if scale is None else scale
        self.is_own = is_own

    def forward(self, rows: Tensor, **arguments: Tensor) -> Tensor:
        values: Tensor = self.scale(call(self.model, rows, **arguments))
        return values.to(rows.dtype)


def scaled(
    network: Any, own: Call, answer: Tensor, evidence: Callable[[], Tensor], options: Options
) -> tuple[Scaled, Outputs]:
    """`answer` is the model's own on one text, in its own shape.

    evidence: outputs that tell logits from probabilities, where no configuration does.

    The default is a margin, since adding a number to all logits changes no prediction.
    """
    wanted, count = options.scale or "margin", answer.shape[-1] if answer.ndim > 1 else 1
    of_logits = Rescaled(nn.Identity(), wanted, "logits")
    if answer.ndim > 2:
        return Scaled(network, of_logits), _next_token(own, answer, wanted)
    config = getattr(own.model, "config", None)
    classes = with_classes(Outputs((count,)), own.model).classes
    outputs = Outputs((count,), f"the {wanted}", classes)
    if own.activation is not None and options.output is None:
        return Scaled(network, own.activation, is_own=True), replace(outputs, about="the score")
    function = own.function
    if function not in ("softmax", "sigmoid"):
        function = _FUNCTIONS.get(getattr(config, "problem_type", None) or "")
    is_own = wanted == "probability" and own.activation is None
    if function == "none":
        options.refuse("a regression model", "output")
        return Scaled(network), replace(outputs, about="the prediction", default="none")
    if function == "sigmoid":  # labels that do not exclude each other
        return Scaled(network, None if wanted == "margin" else nn.Sigmoid(), is_own=is_own), outputs
    if count == 1 and options.output is None:
        return Scaled(network), Outputs((1,))
    if hasattr(config, "id2label"):
        return Scaled(network, of_logits, is_own=is_own), outputs
    plainly_logits = bool(((answer < 0) | (answer > 1)).any())
    seen = answer.reshape(1, -1) if plainly_logits else evidence()
    scale, about = rescaled(nn.Identity(), wanted, seen)
    return Scaled(network, scale), Outputs((count,), about)


def _next_token(own: Call, answer: Tensor, wanted: str) -> NextToken:
    model, tokenizer, count = own.model, own.tokenizer.own, answer.shape[-1]
    fits = answer.ndim == 3 and count >= tokenizer.vocab_size
    if not (generates(model) if hasattr(model, "can_generate") else fits):
        raise UsageError(
            f"{type(model).__name__} answers for each token, and is no causal language model; "
            "wrap it in a module that returns the scores to explain"
        )
    about = "the logit less the vocabulary's mean" if wanted == "margin" else "the probability"
    texts = tokenizer.batch_decode([[token] for token in range(min(count, len(tokenizer)))])
    names = [*texts, *map(str, range(len(texts), count))]
    return NextToken((count,), about, names, tokenizer=tokenizer)
