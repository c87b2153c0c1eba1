"""Tiny transformers with random weights, and tokenizers trained on a few lines."""

import pytest
import torch

TEXTS = [
    "the film was good",
    "a dull, slow and unbelievably bad story!",
    "good",
    "I don't like the food here",
]


@pytest.fixture(scope="session")
def texts():
    return TEXTS


@pytest.fixture(scope="session")
def pieces():
    """Like BERT's: [CLS] and [SEP] around a text, and a long word in pieces."""
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    special = {name: f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")}
    known = "the film was good a dull , slow and un ##believ ##ably bad story ! i don ' t like food"
    vocabulary = {token: at for at, token in enumerate([*special.values(), *known.split()])}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
        **{f"{name}_token": token for name, token in special.items()},
    )


@pytest.fixture(scope="session")
def byte_pairs():
    """Like GPT-2's: spaces inside tokens, and no token for padding or masking."""
    from tokenizers import ByteLevelBPETokenizer, Tokenizer
    from transformers import PreTrainedTokenizerFast

    trained = ByteLevelBPETokenizer()
    lines = [line.replace("unbelievably", "...") for line in TEXTS]
    trained.train_from_iterator(lines, 400, 1, show_progress=False, special_tokens=["<end>"])
    tokenizer = Tokenizer.from_str(trained.to_str())
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")


@pytest.fixture(scope="session")
def tiny(pieces, byte_pairs):
    """A name and any settings -> a model and its tokenizer."""
    import transformers as hf

    labels = {"id2label": {0: "bad", 1: "good"}}
    bert = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    bert |= {"max_position_embeddings": 32, **labels}
    gpt2 = {"n_embd": 16, "n_head": 2, "n_layer": 2, "n_positions": 32}
    gpt2 |= {"bos_token_id": 0, "eos_token_id": 0}
    kinds = {
        "bert": ("BertForSequenceClassification", bert | {"intermediate_size": 32}),
        "distilbert": ("DistilBertForSequenceClassification", bert | {"hidden_dim": 32}),
        "masked": ("BertForMaskedLM", bert | {"intermediate_size": 32}),
        "roberta": ("RobertaForSequenceClassification", bert | {"intermediate_size": 32}),
        "gpt2": ("GPT2LMHeadModel", gpt2),
        "gpt2-classifier": ("GPT2ForSequenceClassification", gpt2 | labels),
    }

    def build(name, **settings):
        kind, sizes = kinds[name]
        tokenizer, kind = byte_pairs if "gpt2" in name else pieces, getattr(hf, kind)
        config = kind.config_class(
            vocab_size=len(tokenizer), initializer_range=0.4, **sizes | settings
        )
        torch.manual_seed(0)
        return kind(config).eval(), tokenizer

    return build
