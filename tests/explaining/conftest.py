import runpy
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

EXAMPLE = Path(__file__).parents[2] / "examples" / "tables"
WORDS = "the film was good a dull slow and bad story i like food here not very"


@pytest.fixture(scope="session")
def raw():
    """The path of a table with text and missing cells, and a column `label`."""
    return EXAMPLE / "raw.csv"


@pytest.fixture
def loans(raw):
    return pd.read_csv(raw).drop(columns="label")


@pytest.fixture(scope="session")
def saved_pipeline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        runpy.run_path(str(EXAMPLE / "train.py"))
    return folder / "pipeline.joblib"


@pytest.fixture
def pipeline(saved_pipeline):
    return joblib.load(saved_pipeline)


@pytest.fixture
def mlp():
    """(features) -> a network with three outputs."""

    def build(features):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(features, 16), nn.Tanh(), nn.Linear(16, 3))

    return build


@pytest.fixture(scope="session")
def texts():
    return [
        "the film was not very good and the story was dull and slow and i like food",
        "good",
        "a dull slow and very bad story here and not a very good film",
        "i like the food here",
    ]


@pytest.fixture(scope="session")
def bert():
    """A tiny classifier with random weights, and its tokenizer."""
    hf = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    special = {name: f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")}
    vocabulary = {token: at for at, token in enumerate([*special.values(), *WORDS.split()])}
    pieces = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    pieces.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    pieces.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokens = {f"{name}_token": token for name, token in special.items()}
    config = hf.BertConfig(
        **{"vocab_size": len(vocabulary), "hidden_size": 8, "intermediate_size": 8},
        **{"num_attention_heads": 2, "num_hidden_layers": 1, "initializer_range": 0.5},
        id2label={0: "bad", 1: "good"},
    )
    torch.manual_seed(0)
    model = hf.BertForSequenceClassification(config).eval()
    return model, hf.PreTrainedTokenizerFast(tokenizer_object=pieces, **tokens)


@pytest.fixture(scope="session")
def photos():
    coarse = np.random.default_rng(0).integers(256, size=(4, 3, 4, 3), dtype=np.uint8)
    return [Image.fromarray(one).resize((35, 35), Image.Resampling.BICUBIC) for one in coarse]


@pytest.fixture(scope="session")
def cnn():
    """A network and its processor."""
    torch.manual_seed(0)
    maps = nn.Conv2d(3, 4, 3, stride=2), nn.ReLU(), nn.Conv2d(4, 6, 3, stride=2), nn.ReLU()
    model = nn.Sequential(*maps, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(24, 3))

    def process(image):
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 32 - 4

    return model, process


@pytest.fixture(scope="session")
def vit():
    hf = pytest.importorskip("transformers")
    config = hf.ViTConfig(
        **{"image_size": 35, "patch_size": 7, "hidden_size": 8, "intermediate_size": 8},
        **{"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.3},
        num_labels=3,
    )
    torch.manual_seed(0)
    return hf.ViTForImageClassification(config).eval()
