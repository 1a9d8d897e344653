"""A published model as a data entry. Calling it builds the module."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from histovault.plugin import EncoderRequest

if TYPE_CHECKING:
    from torch import nn

Pooling = Literal["own", "mean", "class", "class+mean"]


@dataclass(frozen=True)
class Checkpoint:
    """Where a model's weights are, and how to build the network around them.

    Attributes:
        library: What defines the network.
        repository: Its name on the Hugging Face hub.
        architecture: The library's name for the network. Without one, the repository's config states it.
        arguments: For the library's constructor. `swiglu` stands for the packed SwiGLU feed-forward block.
        pooling: The network's `own` output, the `mean` of its last feature map, its `class` token, or that
            token followed by the mean of the patch tokens.
        revision: A commit in the repository.
        unused: The starts of keys in the file that the network has no use for, beside the classifier's.
    """

    library: Literal["timm", "ctranspath", "torchvision", "transformers", "conch"]
    repository: str
    architecture: str = ""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    pooling: Pooling = "class"
    revision: str | None = None
    unused: tuple[str, ...] = ()

    @property
    def source(self) -> str:
        return f"{self.repository}@{self.revision}" if self.revision else self.repository

    def __call__(self, request: EncoderRequest) -> nn.Module:
        from histovault_plugins.encoders.networks import build

        return build(self, request.weights)
