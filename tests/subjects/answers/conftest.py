"""Tiny language models with random weights, and a tokenizer with a chat template."""

import copy

import pytest
import torch

TEMPLATE = (
    "<s>{% for m in messages %}<turn>{{ m.role }}\n{{ m.content | trim }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
SOURCES = ["Dr. Lee paid 3.50 for tea.", "The hall is red!", "A user is here.", "The door is blue."]
DECODER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
DECODER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
KINDS = {
    "llama": ("LlamaForCausalLM", DECODER),
    "mistral": ("MistralForCausalLM", DECODER | {"sliding_window": 24}),
    "gemma2": ("Gemma2ForCausalLM", DECODER | {"sliding_window": 24}),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 256}),
    "bloom": ("BloomForCausalLM", {"hidden_size": 32, "n_head": 4, "n_layer": 2}),
    "lfm2": ("Lfm2ForCausalLM", DECODER | {"layer_types": ["conv", "full_attention"]}),
    "falcon-h1": (
        "FalconH1ForCausalLM",
        DECODER
        | {"mamba_d_ssm": 16, "mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 8},
    ),
    "mamba": ("MambaForCausalLM", {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4}),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4}
        | {"decoder_start_token_id": 0},
    ),
}


@pytest.fixture(scope="session")
def sources():
    return SOURCES


@pytest.fixture
def row():
    return {"context": " ".join(SOURCES), "question": "Is the door red?", "answer": "It is blue."}


@pytest.fixture(scope="session")
def chat():
    """It adds a start token to any text, as Llama's does, and its template spells one out."""
    from tokenizers import ByteLevelBPETokenizer, Tokenizer, processors
    from transformers import PreTrainedTokenizerFast

    trained = ByteLevelBPETokenizer()
    lines = [" ".join(SOURCES), "Context: Question: Is the door red? It is blue.\nassistant\nuser"]
    special = ["<s>", "<end>", "<turn>"]
    trained.train_from_iterator(lines, 500, 1, show_progress=False, special_tokens=special)
    core = Tokenizer.from_str(trained.to_str())
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="<end>", chat_template=TEMPLATE
    )


@pytest.fixture(scope="session")
def tiny(chat):
    """A name and any settings -> a model and its tokenizer. GPT-2 and T5 have no chat template."""
    import transformers as hf
    from tokenizers import processors

    def build(name="llama", **settings):
        kind, sizes = KINDS[name]
        kind, tokenizer = getattr(hf, kind), copy.deepcopy(chat)
        if name in ("gpt2", "t5"):
            tokenizer.chat_template = None
        if name == "t5":
            ending = processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", 1)])
            tokenizer.backend_tokenizer.post_processor = ending
        else:
            sizes = sizes | {"initializer_range": 0.2}
        ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
        config = kind.config_class(vocab_size=len(tokenizer), **ids | sizes | settings)
        torch.manual_seed(0)
        return kind(config).eval().requires_grad_(False), tokenizer

    return build
