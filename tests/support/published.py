"""Stand-ins for published models that cannot be downloaded: their layout, with random weights."""

import json
import sys

import huggingface_hub.constants
import pytest
import safetensors.torch
import torch
from torch.nn.functional import linear

CHIEF_LAYERS = {
    "attention_net.0": (512, 768),
    "attention_net.3.attention_a.0": (256, 512),
    "attention_net.3.attention_b.0": (256, 512),
    "attention_net.3.attention_c": (1, 256),
    "classifiers": (2, 512),
    "text_to_vision.0": (512, 768),
    "att_head.fc1": (256, 512),
    "att_head.fc2": (1, 256),
    "instance_classifiers.0": (2, 512),
    "instance_classifiers.1": (2, 512),
}

# TITAN's code, reduced to its interface and to what makes it hard to load. It never calls `post_init()`,
# reads a tensor while it is being built, imports einops_exts, and fetches two files by the hub's name.
TITAN_CODE = {
    "configuration_titan.py": """
from transformers import PretrainedConfig


class ConchConfig(PretrainedConfig):
    model_type = "conch"

    def __init__(self, embed_dim=768, **options):
        self.embed_dim = embed_dim
        super().__init__(**options)


class TitanConfig(PretrainedConfig):
    model_type = "titan"

    def __init__(self, conch_config=None, **options):
        self.conch_config = ConchConfig(**(conch_config or {}))
        super().__init__(**options)
""",
    "conch_v1_5.py": """
import torch
from einops_exts import rearrange_many


def build_conch(config):
    from huggingface_hub import hf_hub_download

    layers = torch.nn.AvgPool2d(448), torch.nn.Conv2d(3, config.embed_dim, 1), torch.nn.Flatten()
    tiles = torch.nn.Sequential(*layers)
    file = hf_hub_download("MahmoodLab/TITAN", filename="conch_v1_5_pytorch_model.bin")
    tiles.load_state_dict(torch.load(file))
    return tiles, None
""",
    "modeling_titan.py": """
import os
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from .configuration_titan import TitanConfig
from .conch_v1_5 import build_conch

Path(os.environ["STAND_IN_RAN"]).touch()


class Titan(PreTrainedModel):
    config_class = TitanConfig

    def __init__(self, config):
        super().__init__(config)
        self.scale = torch.nn.Parameter(torch.ones(768))
        self.drop_rates = [rate.item() for rate in torch.linspace(0, 0, 6)]
        self.tokenizer = PreTrainedTokenizerFast.from_pretrained("MahmoodLab/TITAN")

    def return_conch(self):
        return build_conch(self.config.conch_config)

    def encode_slide_from_patch_features(self, features, coords, patch_size_lv0):
        assert features.shape == (1, coords.shape[1], 768) and features.dtype == torch.float32
        assert coords.shape == (1, features.shape[1], 2) and coords.dtype == torch.int64
        cells = (coords - coords.amin(1)) // patch_size_lv0
        # The last three numbers tell the grid that it saw: its columns, rows and occupied cells.
        grid = torch.tensor([[*(cells[0].amax(0) + 1), len(cells[0].unique(dim=0))]])
        return torch.cat([(features.mean(1) * self.scale)[:, :-3], grid], 1)
""",
}


def chief_checkpoint():
    """The tensors of CHIEF's pretrained checkpoint."""
    random = torch.Generator().manual_seed(0)
    tensors = {"organ_embedding": torch.randn(19, 768, generator=random)}
    for name, shape in CHIEF_LAYERS.items():
        tensors[f"{name}.weight"] = torch.randn(shape, generator=random) * 2 / shape[1] ** 0.5
        tensors[f"{name}.bias"] = torch.randn(shape[0], generator=random) / 10
    return tensors


def chief_forward(tensors, features, organ_row=None):
    """The logits and the slide embedding, by the paper's formulas."""

    def layer(name, values):
        return linear(values, tensors[f"{name}.weight"], tensors[f"{name}.bias"])

    tiles = layer("attention_net.0", features).relu()
    content, gate = (layer(f"attention_net.3.attention_{branch}.0", tiles) for branch in "ab")
    attention = layer("attention_net.3.attention_c", content.tanh() * gate.sigmoid())[:, 0].softmax(0)
    text = 0 if organ_row is None else layer("text_to_vision.0", tensors["organ_embedding"][organ_row]).relu()
    return layer("classifiers", attention @ tiles + text), attention @ features


def write_titan(folder, scale=2.0):
    """A copy of TITAN's repository. When its code runs, it touches the file named by STAND_IN_RAN."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, code in TITAN_CODE.items():
        (folder / name).write_text(code)
    classes = {"AutoConfig": "configuration_titan.TitanConfig", "AutoModel": "modeling_titan.Titan"}
    (folder / "config.json").write_text(json.dumps({"model_type": "titan", "auto_map": classes}))
    words = {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "added_tokens": [], "model": words}))
    safetensors.torch.save_file({"scale": torch.full((768,), scale)}, folder / "model.safetensors")
    conch = {"1.weight": torch.zeros(768, 3, 1, 1), "1.bias": torch.arange(768.0)}
    torch.save(conch, folder / "conch_v1_5_pytorch_model.bin")
    return folder


def put_in_cache(folder, repository, cache):
    """Move a folder's files to where the hub's client keeps a repository that it has downloaded."""
    home, commit = cache / f"models--{repository.replace('/', '--')}", "0" * 40
    for part in ("blobs", "refs", f"snapshots/{commit}"):
        (home / part).mkdir(parents=True)
    (home / "refs" / "main").write_text(commit)
    for number, file in enumerate(sorted(folder.iterdir())):
        (home / "snapshots" / commit / file.name).symlink_to(file.rename(home / "blobs" / str(number)))


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """An empty cache of the hub, and no network."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


@pytest.fixture
def titan(tmp_path, monkeypatch, hub_cache):
    """The folder of `write_titan`, on a machine that cannot reach the hub."""
    modules = pytest.importorskip("transformers.dynamic_module_utils")
    monkeypatch.setattr(modules, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setenv("STAND_IN_RAN", str(tmp_path / "ran"))
    monkeypatch.syspath_prepend(tmp_path)
    yield write_titan(tmp_path / "titan")
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]
