"""A chat model answers questions from a context in which the evidence is planted."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

import torch
from pydantic import Field

import bench

from . import facts

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TEMPLATE = "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}<assistant>"
# How strongly the tiny model favours a word that it has read. Much more starves all other words.
_COPYING = 0.5


@bench.task(
    "citations",
    metrics=("rank_correlation", "top_k_drop", "relevance_rank"),
    extra_metrics=("relevance_mass",),
    rank_by="rank_correlation",
    methods=("attention-gates", "attention", "gradient-x-input", "perturbation", "contextcite"),
    units="questions",
    seeds=1,
    downloads=True,
)
def citations(
    seed: int,
    *,
    model: Literal["smollm", "tiny"] = "smollm",
    rows: Annotated[int, Field(ge=2, le=1000)] = 12,
    sentences: Annotated[int, Field(ge=6, le=facts.MOST_SENTENCES)] = 16,
) -> Iterator[bench.Case]:
    """SmolLM2 on questions with distractors, repeated facts and two hops.

    model: tiny needs no download. It only copies words, so it never reads the first of two hops.
    """
    from bench.subjects import setup

    examples = facts.planted(seed, rows, sentences)
    given = [one.row for one in examples]
    network, tokenizer = copying_model() if model == "tiny" else (f"hf:{CHAT_MODEL}", None)
    subject = setup.subject_of(network, given, tokenizer=tokenizer)
    case, _ = subject.aimed(subject.recipe.sample.rows, None)
    mask = torch.zeros(rows, sentences, dtype=torch.bool)
    for row, one in enumerate(examples):
        mask[row, one.evidence] = True
    yield replace(
        case,
        name="citations",
        references={"mask": bench.Reference.per_row(mask)},
        blocks=torch.arange(rows),
        notes=(
            f"{'a tiny model that copies words' if model == 'tiny' else CHAT_MODEL}, explained by "
            "sentence for the log-probability of the right answer",
            f"the reference is {subject.removal.about}",
            "the texts are model-written and model-labelled",
        ),
    )


def copying_model() -> tuple[Any, Any]:
    """A chat model of one layer, with weights set by formula, and its tokenizer of whole words.

    It attends to all tokens alike, and favours each possible answer by how often it has read it.
    """
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    values = sorted({*facts.RIVERS, *(value for one in facts.ATTRIBUTES for value in one.values)})
    special = ["<unknown>", "<end>", "<user>", "<assistant>"]
    others = re.findall(r"\w+|[.?]", " ".join(facts.WORDING))
    vocabulary = list(dict.fromkeys([*special, *values, *others]))
    core = Tokenizer(models.WordLevel({word: at for at, word in enumerate(vocabulary)}, special[0]))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.add_special_tokens(special)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, unk_token=special[0], eos_token="<end>", chat_template=_TEMPLATE
    )
    width = 2 * math.ceil(len(vocabulary) / 2)
    sizes = {"hidden_size": width, "intermediate_size": 2, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=width, num_hidden_layers=1, eos_token_id=1, **sizes)
    model = LlamaForCausalLM(config).eval().requires_grad_(False)
    is_value = torch.zeros(width)
    is_value[len(special) : len(special) + len(values)] = 1
    set_to = {
        "embed_tokens": torch.eye(width),
        "v_proj": is_value.diag(),
        "o_proj": torch.eye(width),
        "lm_head": _COPYING * is_value.diag(),
    }
    for name, weights in model.named_parameters():
        weights[...] = 1 if "norm" in name else set_to.get(name.split(".")[-2], 0)
    return model, tokenizer
