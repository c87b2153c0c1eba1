import numpy as np
import pytest
import torch
from torch import nn

import bench
from bench.core.seeding import seeded
from bench.storage import provenance
from tests.devices.simulation import simulated

COSTS = ("cpu_seconds", "wall_seconds", "peak_memory_mb", "model_rows")


@pytest.fixture
def card():
    with simulated() as found:
        yield found
    provenance.machine.cache_clear()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(2, 8, batch_first=True), nn.Linear(8, 2)

    def forward(self, rows):
        return self.head(self.lstm(rows)[0][:, -1])


def lstm(rows, full_size):
    return {"model": Recurrent(), "data": torch.randn(rows, 3, 2), "baseline": "zero"}


def resnet(rows, full_size):
    import transformers

    tiny = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    config = transformers.ResNetConfig(**{} if full_size else tiny)
    model, side = transformers.ResNetForImageClassification(config), 224 if full_size else 32
    with torch.no_grad():  # statistics for its batch norms, without which its outputs explode
        for _ in range(20):
            model(torch.randn(2, 3, side, side))
    data = torch.randn(rows, 3, side, side)
    return {"model": model, "data": data, "baseline": "zero", "by": f"patch:{side // 2}"}


def bert(rows, full_size, words=4):
    import tokenizers
    import transformers

    special = {f"{name}_token": f"[{name}]" for name in ("pad", "unk", "mask")}
    known = [*special.values(), *"abcdefghijklmnopqrstuvwxyz"]
    lookup = tokenizers.models.WordLevel({word: at for at, word in enumerate(known)}, "[unk]")
    tokenizer = tokenizers.Tokenizer(lookup)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tiny = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    tiny |= {"intermediate_size": 32, "initializer_range": 0.4}
    config = transformers.BertConfig(vocab_size=len(known), **{} if full_size else tiny)
    return {
        "model": transformers.BertForSequenceClassification(config),
        "data": [" ".join(np.random.choice(known[3:], words - row % 2)) for row in range(rows)],
        "tokenizer": transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special),
    }


@pytest.fixture
def own_model():
    """A name -> the arguments of `bench.run` for that model, with random weights."""

    def build(name, rows=2, *, full_size=False, **sizes):
        with seeded(0):
            return {"lstm": lstm, "resnet": resnet, "bert": bert}[name](rows, full_size, **sizes)

    return build


@pytest.fixture
def on_both(tmp_path):
    """Run on the GPU and on the CPU, check that scores agree, and return the GPU's results."""

    def run(share, **arguments):
        # The GPU first, so that it finds no reference in the cache.
        gpu, cpu = (
            bench.run(
                **arguments, seeds=1, device=device, jobs=0, quiet=True, out=tmp_path / device
            )
            for device in ("cuda", "cpu")
        )
        assert gpu.cells.query("status == 'failed'").values.tolist() == []
        assert [task.reason for task in gpu.prepared.values() if task.failed] == []
        assert gpu.cells.status.tolist() == cpu.cells.status.tolist()
        ours, right = mean_scores(gpu), mean_scores(cpu)
        assert len(right) and ours.index.equals(right.index)
        typical = right.abs().groupby(["task", "metric"]).transform("mean")
        apart = (ours - right).abs() > share * (right.abs() + typical) + 1e-5
        assert ours[apart].to_dict() == right[apart].to_dict()
        return gpu

    return run


def mean_scores(results):
    frame = results.frame
    steady = frame[~frame.metric.isin(COSTS)]
    return steady.groupby(["task", "metric", "method"]).value.mean()
