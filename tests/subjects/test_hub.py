"""Loading `hf:` models, against their libraries' own calls. The hub here is a local stand-in."""

import json
import logging
import os
import socket
import subprocess
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

import bench
from bench.subjects.models import hub, parcel

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word|save_embedding)")

LOAD = """
import sys, time
from bench.subjects.models import hub
time.sleep = lambda seconds: print("waits to retry")
for name in sys.argv[1:]:
    try:
        print(hub.load(name).model.config.num_labels)
    except ValueError as error:
        print(error)
"""
SIZES = {"vocab_size": 8, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 8, "initializer_range": 0.5}
TEXT = "the film was good"


@pytest.fixture(scope="module")
def tokenizer():
    words = ["[PAD]", "[MASK]", *TEXT.split()]
    core = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "[PAD]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]", mask_token="[MASK]")


def bert(kind=hf.BertForSequenceClassification, **settings):
    torch.manual_seed(0)
    return kind(hf.BertConfig(**SIZES, **settings)).eval()


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


def told(port, cache, *names):
    """In a process of its own, since the hub's client reads its address as it is imported."""
    settings = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "no_proxy": "127.0.0.1"}
    settings |= {"HF_HOME": str(cache), "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0"}
    root, environment = Path(bench.__file__).parents[1], os.environ | settings
    command = [sys.executable, "-c", LOAD, *names]
    return subprocess.check_output(command, cwd=root, env=environment, text=True).splitlines()


class Hub(BaseHTTPRequestHandler):
    """Has some/gated, and some/model with a revision for each folder of the server's `root`."""

    def do_HEAD(self):
        name, _, rest = self.path.partition("/resolve/")
        file, revision = self.server.root / rest, rest.split("/")[0]
        status, code = 200, ""
        if "some/gated" in name:
            status, code = 403, "GatedRepo"
        elif "some/model" not in name:
            status, code = 404, "RepoNotFound"
        elif not rest or not file.is_file():
            known = (self.server.root / revision).is_dir()
            status, code = 404, "EntryNotFound" if known else "RevisionNotFound"
        content = b"" if code else file.read_bytes()
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", sha1(revision.encode()).hexdigest())
        self.send_header("ETag", sha1(content).hexdigest())
        self.send_header("Content-Length", len(content))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def test_a_revision_is_loaded_and_each_refusal_of_the_hub_is_told(tmp_path):
    saved(tmp_path / "main", bert())
    saved(tmp_path / "v2", bert(num_labels=3))
    names = ["some/model", "some/model@v2", "some/model@v3", "some/gated", "some/other"]
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root = tmp_path
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        lines = told(server.server_port, tmp_path / "cache", *names)
        server.shutdown()
    assert lines == [
        "2",
        "3",
        "cannot load hf:some/model@v3: it has no branch, tag or commit of that name",
        "cannot load hf:some/gated: it is gated; accept its terms on its page, then run "
        "`hf auth login`",
        "cannot load hf:some/other: there is no such folder, and the hub has no public model of "
        "that name",
    ]


def test_no_network_is_told_without_retries(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        lines = told(deaf.getsockname()[1], tmp_path, "some/model")
    why = "the hub cannot be reached, and the model is not in its cache"
    assert lines == [f"cannot load hf:some/model: {why}"]


def test_a_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(bench.UsageError, match=r"need transformers: pip install .*\[hub\]"):
        hub.load("some/model")


def test_a_models_own_code_is_never_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = '{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}'
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(bench.UsageError, match="needs code of its own, which is never run"):
        hub.load(str(tmp_path))
    assert not (tmp_path / "ran").exists()


class Pooled(hf.BertForSequenceClassification):
    """Its weights are the stock class's, but it might do anything with them."""


def with_weights(*names):
    model = bert()
    for name in names:
        model.add_module(name, torch.nn.Linear(2, 2))
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: bert(Pooled), "saved from Pooled, which is not a class of transformers"),
        (lambda: with_weights("extra"), "BertForSequenceClassification does not use.* extra.bias"),
        (lambda: bert(hf.BertForMaskedLM), "it is a BertForMaskedLM; name a text classifier"),
        (lambda: hf.GenerationConfig(), "the folder has no config.json"),
    ],
)
def test_a_checkpoint_of_another_model_is_refused(tmp_path, build, message):
    with pytest.raises(bench.UsageError, match=message):
        hub.load(saved(tmp_path, build()))


@pytest.mark.parametrize("level", [logging.NOTSET, logging.INFO])
def test_loading_leaves_the_users_log_levels(tmp_path, tokenizer, caplog, level):
    names = "transformers", "huggingface_hub"
    for name in names:
        caplog.set_level(level, name)
    hub.load(saved(tmp_path, bert(), tokenizer))
    assert [logging.getLogger(name).level for name in names] == [level, level]


def test_a_spare_pooler_buffer_or_pretraining_head_is_fine(tmp_path, tokenizer):
    model = with_weights("pooler", "lm_head")
    model.cls = bert(hf.BertForPreTraining).cls
    model.register_buffer("position_ids", torch.arange(4))
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    model.cls.predictions.decoder.bias = None
    found = hub.load(saved(tmp_path, model)).model
    torch.testing.assert_close(found(ids).logits, model(ids).logits)


@pytest.mark.parametrize("kind", ["Bert", "Llama", "Roberta"])
def test_a_missing_tokenizer_is_told_unless_one_is_given(tmp_path, tokenizer, kind):
    kind = getattr(hf, f"{kind}ForSequenceClassification")
    model = kind(kind.config_class(**SIZES)).eval()
    address = f"hf:{saved(tmp_path, model)}"
    with pytest.raises(bench.UsageError, match="has no tokenizer; save the model's own beside it"):
        bench.explain(address, [TEXT])
    expected = bench.explain(model, [TEXT], tokenizer=tokenizer)
    torch.testing.assert_close(bench.explain(address, [TEXT], tokenizer=tokenizer), expected)


def test_a_missing_processor_is_told(tmp_path):
    from PIL import Image

    model = hf.ViTForImageClassification(hf.ViTConfig(**SIZES, image_size=8, patch_size=4))
    with pytest.raises(bench.UsageError, match="has no processor; save the model's own beside it"):
        bench.explain(f"hf:{saved(tmp_path, model)}", [Image.new("RGB", (8, 8))])


def lora(folder, tokenizer, task, **settings):
    """An adapter on a pretrained base, as its user holds it. It is saved in `folder`/adapter."""
    import peft

    llama = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, tie_word_embeddings=True))
    base = saved(folder / "base", bert(hf.BertForPreTraining) if settings else llama, tokenizer)
    auto = hf.AutoModelForSequenceClassification if settings else hf.AutoModelForCausalLM
    layers = ["query", "value"] if settings else ["q_proj", "lm_head"]  # which shares its weights
    config = peft.LoraConfig(task_type=task, target_modules=layers, init_lora_weights=False)
    model = peft.get_peft_model(auto.from_pretrained(base, **settings), config).eval()
    return model, saved(folder / "adapter", model)


@pytest.mark.parametrize(("task", "settings"), [("SEQ_CLS", {"num_labels": 3}), ("CAUSAL_LM", {})])
def test_an_adapter_is_merged_into_its_base(tmp_path, tokenizer, task, settings):
    model, folder = lora(tmp_path, tokenizer, task, **settings)
    found = hub.load(folder)
    ids = found.preparer(TEXT, return_tensors="pt").input_ids
    torch.testing.assert_close(found.model(ids).logits, model(ids).logits, atol=1e-4, rtol=1e-4)
    with model.disable_adapter():
        assert not torch.allclose(found.model(ids).logits, model(ids).logits, atol=1e-2)


def test_an_adapter_without_its_head_its_base_or_peft_is_told(tmp_path, tokenizer, monkeypatch):
    _, folder = lora(tmp_path, tokenizer, "CAUSAL_LM")
    file = Path(folder, "adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"task_type": "SEQ_CLS"}))
    with pytest.raises(bench.UsageError, match=r"no trained weights for score\.weight"):
        hub.load(folder)
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(bench.UsageError, match=r"adapter: .*base: there is no such folder"):
        hub.load(folder)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(bench.UsageError, match="it is an adapter, which needs peft"):
        hub.load(folder)


def test_a_timm_model_is_timms_own_with_its_transform_and_classes(tmp_path):
    import timm
    from PIL import Image

    model = timm.create_model("test_resnet", num_classes=3).eval()
    labels = {"label_names": ["ant", "bee", "cat"]}
    timm.models.save_for_hf(model, tmp_path, model_config=labels, safe_serialization=True)
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 70, 3), dtype="uint8"))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(transform(image)[None])[0]
    found = parcel.unpack(parcel.pack(hub.load(str(tmp_path))))
    torch.testing.assert_close(found.model(found.preparer(image)[None])[0], expected)
    assert bench.Explainer(f"hf:{tmp_path}")(image, "bee")[0].target == "bee"
