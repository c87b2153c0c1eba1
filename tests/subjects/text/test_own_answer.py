"""Over many seeded architectures, tokenizers and texts, what is explained is the model's own call.

The judge is `model(**tokenizer(text))` on a fresh copy, or a pipeline's own call.
"""

import copy
import random

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import bench

SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
WORDS = ["!", "...", "the", "film", "was", "good", "bad", "very", "not", "dull", "café", "好", ","]
VOCABULARY = {token: at for at, token in enumerate([*SPECIAL, *WORDS])}
AWKWARD = [
    "good",
    "the film !",
    "bad </s>",
    "not <pad> good <pad>",
    " café\n好 , zzz ",
    "good </s> bad",
]

BERT = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
LLAMA = BERT | {"num_key_value_heads": 2}
BART = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.4}
BART |= {f"{part}_attention_heads": 2 for part in ("encoder", "decoder")}
BART |= {f"{part}_ffn_dim": 16 for part in ("encoder", "decoder")}
# Its rotations change with the length, past 8 tokens.
STRETCHED = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 8}
STRETCHED |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
ENCODERS = {
    "bert": BERT,
    "roberta": BERT,
    "distilbert": {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 16},
    "albert": BERT | {"embedding_size": 8},
    "electra": BERT | {"embedding_size": 8},
    "deberta-v2": BERT | {"pooler_hidden_size": 16, "relative_attention": True},
    "modernbert": BERT | {"cls_token_id": 0, "sep_token_id": 2},
    "mpnet": BERT,
    "convbert": BERT | {"embedding_size": 16},  # its convolutions see padding
    "fnet": {"hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 16},  # takes no mask
    "funnel": {"d_model": 16, "n_head": 2, "d_head": 8, "d_inner": 16, "block_sizes": [1, 1]},
    "longformer": BERT | {"attention_window": 4},
    "xlnet": {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 16},  # reads the last position
    "big_bird": BERT | {"block_size": 2, "num_random_blocks": 1},  # sparse past 14 tokens
    "bart": BART,
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    | {"decoder_start_token_id": 1},
}
DECODERS = {
    "gpt2": {"n_embd": 16, "n_head": 2, "n_layer": 1},
    "llama": LLAMA,
    "qwen2": LLAMA,
    "mistral": LLAMA | {"sliding_window": 4},
    "phi3": LLAMA | {"rope_parameters": STRETCHED, "original_max_position_embeddings": 8},
    "gpt_neox": BERT,
    "opt": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "ffn_dim": 16}
    | {"init_std": 0.4},
    "bloom": {"hidden_size": 16, "n_layer": 1, "n_head": 2},
}
HEADS = {
    "two": {"num_labels": 2},
    "three": {"num_labels": 3},
    "labels": {"num_labels": 3, "problem_type": "multi_label_classification"},
    "regression": {"num_labels": 1, "problem_type": "regression"},
}


def tokenizer_of(single, pair, **settings):
    core = Tokenizer(models.WordLevel(VOCABULARY, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing(single, pair, [("<s>", 0), ("</s>", 2)])
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, **names, **settings)


def built(name, chance):
    """A model, its tokenizer and its head."""
    side = {"padding_side": chance.choice(["left", "right"])}
    if name in ENCODERS:
        head, pad = chance.choice(list(HEADS)), 1
        types = ["token_type_ids"] * (name in ("bert", "albert", "electra", "xlnet", "big_bird"))
        side["model_input_names"] = ["input_ids", "attention_mask", *types]
        side |= {"pad_token": "<pad>", "mask_token": "<mask>"}
        tokenizer = tokenizer_of("<s> $A </s>", "<s> $A </s> $B:1 </s>:1", **side)
    else:
        head = chance.choice([*HEADS, "next", "next"])
        # None, its own, the end token, or a word, as "!" is in GPT-2.
        pad = chance.choice([None, None, 1, 2, VOCABULARY["!"]])
        single = chance.choice(["$A", "<s> $A", "$A </s>"])
        padding = {"pad_token": SPECIAL[pad]} if pad in (1, 2) else {}
        tokenizer = tokenizer_of(single, f"{single} $B", **side, **padding)
    settings = (ENCODERS | DECODERS)[name] | HEADS.get(head, {}) | {"initializer_range": 0.4}
    settings |= {"pad_token_id": pad, "bos_token_id": 0, "eos_token_id": 2}
    config = hf.AutoConfig.for_model(name, vocab_size=len(VOCABULARY), **settings)
    auto = hf.AutoModelForCausalLM if head == "next" else hf.AutoModelForSequenceClassification
    torch.manual_seed(chance.randrange(2**30))
    return auto.from_config(config).eval(), tokenizer, head


@torch.no_grad()
def own_call(model, inputs, head, output):
    logits = copy.deepcopy(model)(**inputs).logits[0]
    logits = logits[-1] if head == "next" else logits
    if head == "regression":
        return logits
    if head == "labels":
        return logits.sigmoid() if output else logits
    if output:
        return logits.softmax(0)
    return logits - (logits.flip(0) if head == "two" else logits.mean())


def without(inputs, places, filler):
    """The tokenizer's inputs with some tokens masked or, without a filler, deleted."""
    ids = inputs["input_ids"]
    gone = torch.isin(torch.arange(ids.shape[1]), torch.tensor(places))
    if filler is None:
        return {name: values[:, ~gone] for name, values in inputs.items()}
    return {**inputs, "input_ids": ids.masked_fill(gone, filler)}


def calls_of(chance, pairs):
    """Texts for several calls: of one length, short and awkward, and long beside short."""

    def text(words):
        return " ".join(chance.choices(WORDS[2:], k=words))

    calls = [[text(18)], chance.sample(AWKWARD, 3), [text(2), text(21), text(7), text(16)]]
    chance.shuffle(calls)
    return [[(one, text(2)) if pairs else (one,) for one in call] for call in calls]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ENCODERS | DECODERS)
def test_a_network_is_explained_as_it_is_called(name, seed):
    chance = random.Random(f"{name} {seed}")
    model, tokenizer, head = built(name, chance)
    before = model.config.to_dict()
    output = None if head == "regression" else chance.choice([None, "probability"])
    baseline, column = ["mask", "delete", "mask"][seed], 0 if head == "regression" else 1
    filler = {"mask": tokenizer.mask_token_id or VOCABULARY["..."], "delete": None}[baseline]
    options = {"tokenizer": tokenizer, "output": output, "baseline": baseline}
    explainer = bench.Explainer(model, method="perturbation", target=column, **options)
    if (name, baseline) == ("funnel", "delete"):  # its own call needs three tokens
        with pytest.raises(bench.UsageError, match="fails on the text with its words deleted"):
            explainer("the film was good")
        return
    for texts in calls_of(chance, pairs=seed == 2 and head != "next"):
        for one, text in zip(explainer(texts), texts, strict=True):
            inputs = tokenizer(*text, return_tensors="pt")
            own = own_call(model, inputs, head, output)[column].item()
            assert one.output == pytest.approx(own, abs=2e-4), text
            # The first word's value is what the model's own call loses without it.
            ids = inputs.input_ids[0].tolist()
            first = next(at for at, token in enumerate(ids) if token >= len(SPECIAL))
            if len(ids) > 1:
                left = own_call(model, without(inputs, [first], filler), head, output)[
                    column
                ].item()
                assert one.values[0] == pytest.approx(own - left, abs=4e-4), text
    assert model.config.to_dict() == before


@pytest.mark.filterwarnings("ignore:the model's own settings cut")
@pytest.mark.parametrize("seed", range(16))
def test_a_pipeline_is_explained_as_it_is_called(seed):
    chance = random.Random(seed)
    name = chance.choice(["bert", "roberta", "xlnet", "gpt2", "llama"])
    model, tokenizer, head = built(name, chance)
    while head == "next":
        model, tokenizer, head = built(name, chance)
    tokenizer.truncation_side = chance.choice(["left", "right"])
    settings = chance.choice([{}, {"truncation": True, "max_length": 9}, {"max_length": 12}])
    settings |= chance.choice([{}, {"top_k": 1}, {"add_special_tokens": False}, {"batch_size": 1}])
    function = chance.choice([None, "sigmoid", "none"])
    pipeline = hf.pipeline(
        "text-classification", model, tokenizer=tokenizer, function_to_apply=function, **settings
    )
    as_it_is = function == "none" or (function is None and head == "regression")
    output = None if as_it_is else "probability"
    explainer = bench.Explainer(pipeline, method="perturbation", output=output, target=0)
    for texts in calls_of(chance, pairs=seed % 3 == 0):
        for one, text in zip(explainer(texts), texts, strict=True):
            given = {"text": text[0], "text_pair": text[1]} if text[1:] else text[0]
            scores = {score["label"]: score["score"] for score in pipeline(given, top_k=None)}
            assert one.output == pytest.approx(scores["LABEL_0"], abs=2e-4), (text, settings)


def test_padding_that_shows_only_at_odd_lengths_is_found():
    """Canine pools tokens in twos."""
    torch.manual_seed(0)
    settings = BERT | {"num_hash_buckets": 64, "downsampling_rate": 2, "initializer_range": 0.4}
    model = hf.CanineForSequenceClassification(hf.CanineConfig(**settings)).eval()
    tokenizer = tokenizer_of("<s> $A </s>", "<s> $A </s> $B", pad_token="<pad>")
    explainer = bench.Explainer(model, method="perturbation", tokenizer=tokenizer, target=1)
    for lengths in ([2, 4, 8], [3, 5, 6]):
        texts = [" ".join(WORDS[2 : 2 + length]) for length in lengths]
        inputs = [tokenizer(text, return_tensors="pt") for text in texts]
        expected = [own_call(model, one, "two", None)[1].item() for one in inputs]
        assert explainer(texts).output == pytest.approx(expected, abs=2e-4)


def test_padding_that_a_pipeline_adds_and_its_model_reads_is_refused():
    model, tokenizer, _ = built("fnet", random.Random(0))
    settings = {"padding": "max_length", "max_length": 8, "truncation": True}
    pipeline = hf.pipeline("text-classification", model, tokenizer=tokenizer, **settings)
    explainer = bench.Explainer(pipeline, method="perturbation")
    with pytest.warns(UserWarning, match="cut off"):
        explainer(["the film was very good and not dull"])
    with pytest.raises(bench.UsageError, match=r"for row 0 .* the model's own call gives"):
        explainer(["good"])
