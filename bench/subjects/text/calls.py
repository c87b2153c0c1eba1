"""How its library calls a network on one text. That answer is the judge of what is explained."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bench.core.models import weights
from bench.errors import UsageError
from bench.subjects.models import embeddings, networks, private_names
from bench.subjects.models.estimators import estimator_of
from bench.subjects.models.fitted import is_a
from bench.subjects.options import Options

from .network import answer, arguments_of, restored
from .tokens import Tokenizer

NO_LIMIT = 10**9


class Call:
    """`model(**tokenizer(text, return_tensors="pt"))`, on a private copy that is never altered.

    has_scores: the library makes scores of the logits.
    function: "softmax", "sigmoid" or "none", where the library is told what to make of the logits.
    activation: what makes those scores, where they are explained as they are by default.
    """

    has_scores = False
    function: str | None = None
    activation: Callable[[Tensor], Tensor] | None = None

    def __init__(self, model: Any, tokenizer: Tokenizer, device: str | None) -> None:
        self.model: Any = networks.private(model, device) if isinstance(model, nn.Module) else model
        self.tokenizer = tokenizer
        self.device = next((part.device for part in weights(self.model)), device or "cpu")

    def answer(self, texts: Sequence[str], *, scores: bool = False) -> Tensor:
        """The logits for a text or a pair, in their own shape, or else the library's scores."""
        with restored(self.model), torch.no_grad():
            return self._answer(tuple(texts), scores).to(self.device)

    def _answer(self, texts: Sequence[str], scores: bool) -> Tensor:
        settings = self.tokenizer.settings_for(texts) | {"return_tensors": "pt", "verbose": False}
        inputs = self.tokenizer.own(self.tokenizer.prefix + texts[0], *texts[1:], **settings)
        return answer(self.model, arguments_of(self.model), inputs.to(self.device))

    def limit(self) -> int:
        """The most tokens that the model takes."""
        stated = getattr(getattr(self.model, "config", None), "max_position_embeddings", None)
        for name, layer in embeddings.layers_of(self.model).items():
            # RoBERTa and its kin count positions from just after the id of padding.
            if stated and name.endswith("position_embeddings") and layer.padding_idx is not None:
                stated = layer.num_embeddings - layer.padding_idx - 1
        asked = self.tokenizer.settings.get("max_length") or 0
        known = [stated, max(self.tokenizer.own.model_max_length, asked), NO_LIMIT]
        return min(limit for limit in known if isinstance(limit, int) and limit > 0)


class _Classifying(Call):
    """A pipeline of transformers for text classification."""

    has_scores = True

    def __init__(self, pipeline: Any, tokenizer: Any, device: str | None) -> None:
        settings = private_names.tokenizer_settings(pipeline)
        super().__init__(pipeline.model, Tokenizer(tokenizer, settings), device)
        function = private_names.function_to_apply(pipeline)
        self.function = getattr(function, "value", function)
        self.activation = nn.Identity() if self.function == "none" else None
        self.pipeline = copy.copy(pipeline)
        own = {"model": self.model, "tokenizer": self.tokenizer.own, "device": self.device}
        vars(self.pipeline).update(own)

    def _answer(self, texts: Sequence[str], scores: bool) -> Tensor:
        given = {"text": texts[0], "text_pair": texts[1]} if len(texts) == 2 else texts[0]
        settings = self.tokenizer.settings_for(texts)
        if not scores:
            settings["function_to_apply"] = "none"
        self.pipeline.call_count = 0  # on a GPU, it would advise a dataset after ten calls
        found = {one["label"]: one["score"] for one in self.pipeline(given, top_k=None, **settings)}
        labels = self.model.config.id2label
        return torch.tensor([[found[labels[column]] for column in range(len(labels))]])


class _CrossEncoder(Call):
    """One of sentence-transformers, whose `predict` cuts long pairs and applies an activation."""

    has_scores = True

    def __init__(self, encoder: Any, tokenizer: Any, device: str | None) -> None:
        longest = getattr(encoder, "max_seq_length", None) or encoder.max_length
        settings = {"truncation": "longest_first", "max_length": longest}
        super().__init__(encoder, Tokenizer(tokenizer, settings), device)
        self.encoder = self.model
        self.model = self.encoder.model
        self.activation = self.encoder.activation_fn
        self.function = "sigmoid" if isinstance(self.activation, nn.Sigmoid) else None

    def _answer(self, texts: Sequence[str], scores: bool) -> Tensor:
        if len(texts) != 2:
            raise UsageError("a CrossEncoder takes pairs of texts, such as a query and a passage")
        activation = None if scores else nn.Identity()
        found = self.encoder.predict([texts], activation_fn=activation, show_progress_bar=False)
        return torch.tensor(found).reshape(1, -1)


def call_of(model: Any, options: Options) -> Call:
    given = options.tokenizer
    tokenizer = getattr(model, "tokenizer", None) if given is None else given
    if tokenizer is None:
        raise UsageError("a torch module needs its tokenizer to take texts: give tokenizer=...")
    if is_cross_encoder(model):
        return _CrossEncoder(model, tokenizer, options.device)
    if is_a(model, "TextClassificationPipeline", of="transformers"):
        return _Classifying(model, tokenizer, options.device)
    if is_a(model, "TextGenerationPipeline", of="transformers"):
        own = private_names.tokenizer_settings(model)
        names = {"add_special_tokens", "truncation", "max_length"} & own.keys()
        settings = {name: own[name] for name in names} | own.get("tokenizer_encode_kwargs", {})
        prefixed = Tokenizer(tokenizer, settings, own.get("prefix", ""))
        return Call(model.model, prefixed, options.device)
    if is_pipeline(model):
        raise UsageError(
            f"a pipeline for {model.task} cannot be explained as it is; wrap it in a function "
            "from a list of texts to their scores"
        )
    if estimator_of(model) is not None or not callable(model):
        raise UsageError("a tokenizer goes with a torch module, or a function of its ids")
    return Call(model, Tokenizer(tokenizer, {}), options.device)


def is_pipeline(model: Any) -> bool:
    return is_a(model, "Pipeline", of="transformers")


def is_cross_encoder(model: Any) -> bool:
    return is_a(model, "CrossEncoder", of="sentence_transformers")


def needs_predict(model: Any) -> bool:
    """Whether it is a CrossEncoder with a prompt or with further modules, which only it can run."""
    if not is_cross_encoder(model) or not hasattr(model, "default_prompt_name"):
        return False
    return len(model) > 1 or bool(model.default_prompt_name or model.tokenizer.chat_template)
