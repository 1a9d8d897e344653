"""CHIEF's text branch: a vector for each organ, added to the pooled tiles."""

import zlib
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from histovault.plugin import InputError
from histovault_plugins.aggregators.attention import projection

ORGANS = (
    *("brain", "breast", "bladder", "kidney", "prostate", "testis", "lung", "pancreas", "liver", "skin"),
    *("ovary", "cervix", "uterus", "colon", "esophagus", "stomach", "thyroid", "adrenal gland"),
    "soft tissue",
)
"""The rows of the table in the published checkpoint."""

PROMPT = "This is a histopathological image of the {}"


def organ_key(organ: str) -> str:
    """Vectors are kept by name, so that they carry over to a cohort with other organs."""
    return "text of " + organ.casefold().replace(".", " ")


class OrganText(nn.Module):
    """An organ's vector is a checkpoint's, else CLIP's embedding of the prompt, else a code of its name."""

    def __init__(self, organs: Sequence[str], settings: Mapping[str, Any]) -> None:
        super().__init__()
        self.organs, self.width = [organ.casefold() for organ in organs], settings["text_width"]
        self.text_encoder = settings["text_encoder"]
        self.described = False
        self.project = projection(self.width, settings["hidden"], settings["dropout"])
        for organ in (*ORGANS, *self.organs):
            self.register_buffer(organ_key(organ), self._code(organ))

    def forward(self, organ: Tensor) -> Tensor:
        """(bags,) indices to (bags, hidden). A missing organ adds nothing."""
        # Not before training starts, so that a saved model loads without CLIP.
        if self.training and not self.described:
            self._describe()
        table = torch.stack([self.get_buffer(organ_key(name)) for name in self.organs])
        return self.project(table[organ]) * (organ >= 0)[:, None]

    def _code(self, organ: str) -> Tensor:
        # Unlike numpy's newer generators, RandomState promises the same numbers in every version.
        values = np.random.RandomState(zlib.crc32(organ.encode())).standard_normal(self.width)
        return torch.tensor(values / self.width**0.5, dtype=torch.float32)

    def _has_text(self, organ: str) -> bool:
        return not torch.equal(self.get_buffer(organ_key(organ)).cpu(), self._code(organ))

    def _describe(self) -> None:
        without = [organ for organ in self.organs if not self._has_text(organ)]
        if without and self.text_encoder:
            vectors = clip_embeddings(self.text_encoder, tuple(without))
            if vectors.shape[1] != self.width:
                raise InputError(
                    f"{self.text_encoder} gives vectors of {vectors.shape[1]} numbers, not {self.width}. "
                    f"Add the setting text_width={vectors.shape[1]}."
                )
            for organ, vector in zip(without, vectors, strict=True):
                self.get_buffer(organ_key(organ)).copy_(vector)
        elif without and (known := list(filter(self._has_text, ORGANS))):
            raise InputError(
                f"The pretrained model has no text vector for the organ '{without[0]}'. Use one of "
                f"{', '.join(known)}; or name a CLIP model in the setting text_encoder; or give no organ."
            )
        self.described = True


@cache
def clip_embeddings(model: str, organs: tuple[str, ...]) -> Tensor:
    """CLIP's text embedding of each organ's prompt."""
    try:
        from transformers import AutoTokenizer, CLIPModel
    except ImportError:
        raise InputError("text_encoder needs transformers: pip install 'histovault[transformers]'.") from None
    try:
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        clip, loading = CLIPModel.from_pretrained(model, output_loading_info=True)
    except (OSError, ValueError) as error:
        raise InputError(
            f"The text encoder {model} did not load ({str(error).splitlines()[0]}). Name a CLIP model or "
            "its folder in the setting text_encoder, or leave that out to train without text."
        ) from None
    if loading["missing_keys"]:
        raise InputError(f"{model} lacks some of CLIP's weights. Name a CLIP model in text_encoder.")
    prompts = tokenizer([PROMPT.format(organ) for organ in organs], padding=True, return_tensors="pt")
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        pooled = clip.text_model(prompts["input_ids"], prompts["attention_mask"]).pooler_output
        return clip.text_projection(pooled).float()
