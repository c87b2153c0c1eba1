"""Pretrained models from the Hugging Face hub or a folder. Their own code is never run."""

import copy
import logging
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, NoReturn, Self

from bench.core.isolation import claim
from bench.errors import UsageError, describe

PREFIX = "hf:"
_HEADS = {
    "ForSequenceClassification": "AutoModelForSequenceClassification",
    "ForImageClassification": "AutoModelForImageClassification",
    "ForImageClassificationWithTeacher": "AutoModelForImageClassification",
    "ForCausalLM": "AutoModelForCausalLM",
    "LMHeadModel": "AutoModelForCausalLM",
}
_ADAPTER_TASKS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
}
# What a checkpoint may hold although its own class never used it.
_SPARE = re.compile(
    r"(^|\.)(pooler"
    # Buffers, which older releases saved
    r"|position_ids|token_type_ids|inv_freq|masked_bias|(attn|attention)\.bias|causal_mask"
    r"|attn_mask|relative_position_index|num_batches_tracked"
    # Pretraining heads
    r"|lm_head|lm_loss|pred_layer|(\w+_)?predictions|seq_relationship|sop_classifier|mask_token"
    r"|generator_lm_head|vocab_(transform|layer_norm|projector))(\.|$)"
)
_HUB_ERRORS = {
    "GatedRepoError": "it is gated; accept its terms on its page, then run `hf auth login`",
    "RevisionNotFoundError": "it has no branch, tag or commit of that name",
    "RepositoryNotFoundError": (
        "there is no such folder, and the hub has no public model of that name"
    ),
    "LocalEntryNotFoundError": "the hub cannot be reached, and the model is not in its cache",
}


@dataclass(frozen=True)
class Pretrained:
    """A model with the tokenizer or the processor that makes its inputs."""

    model: Any
    preparer: Any
    takes: Literal["tokenizer", "processor"]


@dataclass(frozen=True)
class Absent:
    """Stands for a tokenizer or processor that was not saved, since the user may give their own."""

    message: str

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageError(self.message)


@dataclass(frozen=True)
class _Repository:
    """A folder, or a model of the hub. is_local: nothing is to be downloaded."""

    name: str
    revision: str | None
    is_local: bool

    @classmethod
    def at(cls, address: str) -> Self:
        """`address` is a folder, NAME or NAME@REVISION."""
        if Path(address).is_dir():
            return cls(address, None, True)
        name, _, revision = address.partition("@")
        if Path(name).is_dir():
            raise UsageError("a folder has no revisions")
        if Path(name).is_absolute() or name.startswith((".", "~")):
            raise UsageError("there is no such folder")
        return cls(name, revision or None, not _hub_answers(name))

    @property
    def _where(self) -> dict[str, Any]:
        return {"revision": self.revision, "local_files_only": self.is_local}

    def read(self, loader: str, **settings: Any) -> Any:
        """What a class of transformers, such as AutoConfig, loads from here."""
        auto = getattr(import_module("transformers"), loader)
        return auto.from_pretrained(self.name, trust_remote_code=False, **self._where, **settings)

    def file(self, name: str) -> Path | None:
        from transformers.utils import cached_file

        found = cached_file(
            self.name, name, _raise_exceptions_for_missing_entries=False, **self._where
        )
        return None if found is None else Path(found)


def load(address: str) -> Pretrained:
    transformers = _needed("transformers", "hf: models need transformers", '".[hub]"')
    if not address.strip():
        raise UsageError("give a model's name or folder after hf:")
    with _quiet(transformers), _named(address):
        repository = _Repository.at(address)
        if adapter := repository.file("adapter_config.json"):
            return _merged(repository, adapter.parent)
        if Path(address).is_dir() and not repository.file("config.json"):
            raise UsageError("the folder has no config.json; save the model with save_pretrained")
        config = repository.read("AutoConfig")
        if config.model_type == "timm_wrapper":
            return _from_timm(repository, config)
        loader = _loader(config)
        model, missing = _model(repository, loader, config)
        _require_trained(missing)
        return _with_preparer(claim(model), loader, repository)


def _loader(config: Any) -> str:
    """The Auto class for the class that was saved, which must be one of transformers' own."""
    saved = [*(config.architectures or ()), ""][0].removeprefix("FSDP")
    loader = next((auto for end, auto in _HEADS.items() if saved.endswith(end)), None)
    if config.is_encoder_decoder and saved.endswith(("ForConditionalGeneration", "MTModel")):
        loader = "AutoModelForSeq2SeqLM"
    if saved and saved.lower() not in map(str.lower, dir(import_module("transformers"))):
        raise UsageError(
            f"it was saved from {saved}, which is not a class of transformers; load it with that "
            "class in FILE.py"
        )
    if loader is None:
        raise UsageError(
            f"it is a {saved or config.model_type}; name a text classifier, a causal language "
            "model, an encoder-decoder or an image classifier"
        )
    return loader


def _model(repository: _Repository, loader: str, config: Any, **more: Any) -> tuple[Any, set[str]]:
    """The model, and the names of its weights that the checkpoint does not hold."""
    model, report = repository.read(
        loader, config=config, output_loading_info=True, dtype="float32", **more
    )
    if unused := sorted(key for key in report["unexpected_keys"] if not _SPARE.search(key)):
        raise UsageError(
            f"it holds weights that {type(model).__name__} does not use, such as {unused[0]}; "
            "load it with its own class in FILE.py"
        )
    return model, {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}


def _require_trained(missing: Collection[str]) -> None:
    if missing:
        raise UsageError(f"it has no trained weights for {min(missing)}")


def _with_preparer(model: Any, loader: str, *repositories: _Repository) -> Pretrained:
    """With the tokenizer or processor of the first repository that has one."""
    takes: Any = "processor" if "Image" in loader else "tokenizer"
    for repository in repositories:
        if takes == "processor":
            if any(map(repository.file, ("preprocessor_config.json", "processor_config.json"))):
                return Pretrained(model, repository.read("AutoImageProcessor"), takes)
        elif repository is repositories[-1] or repository.file("tokenizer_config.json"):
            tokenizer = _tokenizer(repository)
            if tokenizer is not None:
                return Pretrained(model, tokenizer, takes)
    fix = f"save the model's own beside it, or give {takes}= in Python"
    return Pretrained(model, Absent(f"hf:{repositories[0].name} has no {takes}; {fix}"), takes)


def _tokenizer(repository: _Repository) -> Any:
    """None without its files, where transformers fails, or makes up one that knows no word."""
    try:
        tokenizer = repository.read("AutoTokenizer")
    except Exception:
        if repository.file("tokenizer_config.json"):
            raise
        return None
    files = {"tokenizer.json", *tokenizer.vocab_files_names.values(), "tokenizer_config.json"}
    return tokenizer if any(map(repository.file, files)) else None


def _merged(repository: _Repository, folder: Path) -> Pretrained:
    """A peft adapter, merged into the weights of its base model."""
    peft = _needed("peft", "it is an adapter, which needs peft", "peft")
    own = peft.PeftConfig.from_pretrained(str(folder))
    if own.is_prompt_learning:
        raise UsageError("an adapter of learnt prompts cannot be merged; load it in FILE.py")
    if not any(map(repository.file, ("adapter_model.safetensors", "adapter_model.bin"))):
        raise UsageError("it has no adapter_model.safetensors")
    weights = peft.load_peft_weights(str(folder), device="cpu")
    saved = {key.removeprefix("base_model.model."): value for key, value in weights.items()}
    if not (address := own.base_model_name_or_path):
        raise UsageError("its adapter_config.json names no base model")
    address += f"@{own.revision}" if own.revision else ""
    with _named(address):
        base = _Repository.at(address)
        config = (repository if repository.file("config.json") else base).read("AutoConfig")
        loader = _ADAPTER_TASKS.get(own.task_type) or _loader(config)
        # An adapter saves its head, but not the number of classes that it was built with.
        for head in ("classifier.weight", "classifier.out_proj.weight", "score.weight"):
            if head in saved and len(saved[head]) != config.num_labels:
                config.num_labels = len(saved[head])
        model, missing = _model(base, loader, config, ignore_mismatched_sizes=True)
    _require_trained(missing - saved.keys())
    with warnings.catch_warnings(action="ignore"):  # of the tied weights that are parted here
        adapted = peft.get_peft_model(model, own)
        if unused := peft.set_peft_model_state_dict(adapted, weights).unexpected_keys:
            raise UsageError(f"its base model has no place for {unused[0]}")
        # A head that shares the embeddings' weights would otherwise be merged into those too.
        for layer in adapted.modules():
            if hasattr(layer, "base_layer") and hasattr(layer.base_layer, "weight"):
                layer.base_layer.weight = copy.deepcopy(layer.base_layer.weight)
        return _with_preparer(adapted.merge_and_unload().eval(), loader, repository, base)


def _from_timm(repository: _Repository, config: Any) -> Pretrained:
    """timm's own module and evaluation transform. transformers only finds the classes' names."""
    import timm

    if not config.num_labels:
        raise UsageError("it gives features, and has no classifier")
    weights = repository.file("model.safetensors") or repository.file("pytorch_model.bin")
    if weights is None:
        raise UsageError("it has no model.safetensors or pytorch_model.bin")
    model: Any = timm.create_model(f"local-dir:{weights.parent}", pretrained=True).eval()
    model.config = SimpleNamespace(id2label=config.id2label, problem_type=config.problem_type)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return Pretrained(model, transform, "processor")


def _needed(package: str, why: str, install: str) -> Any:
    try:
        return import_module(package)
    except ImportError:
        raise UsageError(f"{why}: pip install {install}") from None


def _hub_answers(name: str) -> bool:
    """Asked once, since the hub's client would retry for 20 seconds."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json"), timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:
        # Where the hub has answered, or the name is malformed, loading will say what is wrong.
        return isinstance(error, ValueError) or getattr(error, "response", None) is not None
    return True


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    tools, hub_tools = transformers.utils.logging, import_module("huggingface_hub.utils")
    with ExitStack() as undo:
        for log in map(logging.getLogger, ("huggingface_hub", "transformers")):
            undo.callback(log.setLevel, log.level)
            log.setLevel(logging.ERROR)
        if hub_tools.are_progress_bars_disabled():  # the switch of transformers moves the hub's too
            undo.callback(hub_tools.disable_progress_bars)
        if tools.is_progress_bar_enabled():
            undo.callback(tools.enable_progress_bar)
            tools.disable_progress_bar()
        yield


@contextmanager
def _named(address: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UsageError(f"cannot load hf:{address}: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    if isinstance(error, UsageError):
        return str(error)
    if "trust_remote_code" in str(error):
        return "it needs code of its own, which is never run; load it yourself in FILE.py"
    if isinstance(error, ImportError) and "timm" in str(error):
        return 'it needs timm: pip install ".[hub]"'
    # transformers raises an OSError from each of the hub's errors.
    return _HUB_ERRORS.get(type(error.__cause__ or error).__name__) or describe(error)
