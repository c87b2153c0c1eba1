"""Tiny models of the common architectures, with random weights."""

import pytest
import torch
from torch import nn

import bench
from bench.core.calling import attribute
from bench.registry.entries import METHODS
from bench.registry.specs import resolve_one

SIZE = (32, 32)
WIDTHS = {"hidden_size": 16, "intermediate_size": 24}
DEPTHS = {"num_hidden_layers": 2, "num_attention_heads": 2}
ARCHITECTURES = {
    "ResNet": {
        "embedding_size": 4,
        "hidden_sizes": [4, 8],
        "depths": [1, 1],
        "layer_type": "basic",
    },
    "ConvNext": {"hidden_sizes": [4, 6], "depths": [1, 1], "num_stages": 2},
    "ViT": {"image_size": 32, "patch_size": 8, **WIDTHS, **DEPTHS},
    "Swin": {"embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
    "Bert": {**WIDTHS, **DEPTHS},
    "DistilBert": {"dim": 16, "hidden_dim": 24, "n_layers": 2, "n_heads": 2},
    "GPT2": {"n_embd": 16, "n_layer": 2, "n_head": 2},
    "Llama": {"num_key_value_heads": 1, **WIDTHS, **DEPTHS},
}
OF_IMAGES = ("ResNet", "ConvNext", "ViT", "Swin")


class Logits(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, rows, attention_mask=None):
        if attention_mask is None:
            return self.net(rows).logits
        logits = self.net(inputs_embeds=rows, attention_mask=attention_mask).logits
        if logits.ndim == 2:
            return logits
        return logits[torch.arange(len(rows)), attention_mask.sum(1) - 1]


@pytest.fixture
def build():
    """An architecture's name -> a problem of three rows. Texts have 6, 4 and 5 tokens."""
    transformers = pytest.importorskip("transformers")

    def problem(name, attention="eager", **more):
        torch.manual_seed(0)
        head = "ForCausalLM" if name in ("GPT2", "Llama") else "ForSequenceClassification"
        head = "ForImageClassification" if name in OF_IMAGES else head
        sizes = {"num_labels": 3, "vocab_size": 3, "bos_token_id": 0, "eos_token_id": 0}
        config = getattr(transformers, f"{name}Config")(
            **sizes | ARCHITECTURES[name] | more, attn_implementation=attention
        )
        kind = "GPT2LMHeadModel" if name == "GPT2" else name + head
        model = Logits(getattr(transformers, kind)(config)).eval().requires_grad_(False)
        for weights in model.parameters():  # or else biases are 0 and attention is even
            weights.add_(0.3 * torch.randn_like(weights))
        if name in OF_IMAGES:
            return bench.Problem(model, torch.randn(3, 3, *SIZE))
        mask = (torch.arange(6) < torch.tensor([[6], [4], [5]])).long()
        return bench.Problem(bench.WithArguments(model, attention_mask=mask), torch.randn(3, 6, 16))

    return problem


@pytest.fixture
def run():
    """A method's answer, by default with target i for row i."""

    def answer(spec, problem, targets="own"):
        targets = torch.arange(len(problem.inputs)) if targets == "own" else targets
        return attribute(resolve_one(METHODS, spec), problem, targets=targets)

    return answer


class TorchViT(nn.Module):
    """A vision transformer of torch's own layers, as torchvision's and CLIP's are."""

    def __init__(self, batch_first):
        super().__init__()
        self.patches = nn.Conv2d(3, 8, 4, stride=4)
        self.token = nn.Parameter(torch.randn(1, 1, 8))
        options = {"activation": "gelu", "norm_first": True, "batch_first": batch_first}
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(8, 2, 16, **options) for _ in range(2))
        )
        self.head = nn.Linear(8, 5)
        self.axis = int(batch_first)

    def forward(self, images):
        tokens = self.patches(images).flatten(2).mT
        tokens = torch.cat([self.token.expand(len(images), -1, -1), tokens], 1)
        return self.head(self.blocks(tokens.movedim(1, self.axis)).select(self.axis, 0))


@pytest.fixture
def torch_vit():
    """batch_first -> a problem with as many rows as tokens, on the same weights either way."""

    def problem(batch_first):
        torch.manual_seed(0)
        return bench.Problem(TorchViT(batch_first).eval(), torch.randn(5, 3, 8, 8))

    return problem
