"""Pretrained models from the Hugging Face hub or a folder. Their own code is never run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from bench.errors import UsageError, describe

PREFIX = "hf:"
_HEADS = {
    "ForSequenceClassification": "AutoModelForSequenceClassification",
    "ForImageClassification": "AutoModelForImageClassification",
    "ForImageClassificationWithTeacher": "AutoModelForImageClassification",
    "ForCausalLM": "AutoModelForCausalLM",
    "LMHeadModel": "AutoModelForCausalLM",
}


@dataclass(frozen=True)
class Pretrained:
    """A model with the tokenizer or the processor that makes its inputs."""

    model: Any
    preparer: Any
    takes: Literal["tokenizer", "processor"]


def load(name: str) -> Pretrained:
    try:
        import transformers
    except ImportError:
        raise UsageError('hf: models need transformers: pip install ".[hub]"') from None
    if not name.strip():
        raise UsageError("give a model's name or folder after hf:")
    with _quiet(transformers), _named(name):
        how = {"trust_remote_code": False, "local_files_only": _is_local(name)}
        config = transformers.AutoConfig.from_pretrained(name, **how)
        built = [*(config.architectures or ()), ""][0]
        loader = next((auto for end, auto in _HEADS.items() if built.endswith(end)), None)
        if loader is None:
            raise UsageError(
                f"hf:{name} is a {built or config.model_type}; name a text classifier, a causal "
                "language model or an image classifier"
            )
        model, report = getattr(transformers, loader).from_pretrained(
            name, output_loading_info=True, dtype="float32", **how
        )
        if missing := sorted(report["missing_keys"]):
            raise UsageError(f"hf:{name} has no trained weights for {missing[0]}")
        if "Image" in loader:
            processor = transformers.AutoImageProcessor.from_pretrained(name, **how)
            return Pretrained(model, processor, "processor")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **how)
        # Without its files, transformers makes up a tokenizer to which every word is unknown.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise UsageError(f"hf:{name} has no tokenizer; save the model's own beside it")
        return Pretrained(model, tokenizer, "tokenizer")


def _is_local(name: str) -> bool:
    """Whether it is a folder, or the hub is out of reach: its client would retry for 20 seconds."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    if Path(name).is_dir():
        return True
    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json"), timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:
        # Where the hub has answered, or the name is malformed, loading will say what is wrong.
        return not isinstance(error, ValueError) and getattr(error, "response", None) is None
    return False


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    log, tools = logging.getLogger("huggingface_hub"), transformers.utils.logging
    level, verbosity, bars = log.level, tools.get_verbosity(), tools.is_progress_bar_enabled()
    log.setLevel(logging.ERROR)
    tools.set_verbosity_error()
    tools.disable_progress_bar()
    try:
        yield
    finally:
        log.setLevel(level)
        tools.set_verbosity(verbosity)
        if bars:
            tools.enable_progress_bar()


@contextmanager
def _named(name: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        text = str(error)
        if "trust_remote_code" in text:
            why = "it needs code of its own, which is never run; load it yourself in FILE.py"
        elif Path(name).is_dir():
            why = describe(error)
        elif "couldn't connect" in text or "offline" in text.lower():
            why = "the hub cannot be reached, and the model is not in its cache"
        elif isinstance(error, OSError):
            why = "there is no such folder, and the hub has no public model of that name"
        else:
            why = describe(error)
        raise UsageError(f"cannot load hf:{name}: {why}") from error
