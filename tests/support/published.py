"""Stand-ins for published models that cannot be downloaded: their layout, with random weights."""

import json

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

TITAN_CODE = """
import os
from pathlib import Path

import torch
from transformers import PretrainedConfig, PreTrainedModel

Path(os.environ["STAND_IN_RAN"]).touch()


class Config(PretrainedConfig):
    model_type = "titan-stand-in"


class Model(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.scale = torch.nn.Parameter(torch.ones(768))
        self.post_init()

    def encode_slide_from_patch_features(self, features, coords, patch_size_lv0):
        assert features.shape == (1, coords.shape[1], 768) and features.dtype == torch.float32
        assert coords.shape == (1, features.shape[1], 2) and coords.dtype == torch.int64
        cells = (coords - coords.amin(1)) // patch_size_lv0
        # The last three numbers tell the grid that it saw: its columns, rows and occupied cells.
        grid = torch.tensor([[*(cells[0].amax(0) + 1), len(cells[0].unique(dim=0))]])
        return torch.cat([(features.mean(1) * self.scale)[:, :-3], grid], 1)
"""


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
    """A model folder with remote code. When that code runs, it touches the file named by STAND_IN_RAN."""
    folder.mkdir(exist_ok=True)
    (folder / "modeling.py").write_text(TITAN_CODE)
    classes = {"AutoConfig": "modeling.Config", "AutoModel": "modeling.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "titan-stand-in", "auto_map": classes}))
    safetensors.torch.save_file({"scale": torch.full((768,), scale)}, folder / "model.safetensors")
    return folder
