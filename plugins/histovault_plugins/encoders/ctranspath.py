"""The one part in which CTransPath differs from Swin-T."""

from typing import Any

from torch import Tensor, nn

PATCH_PX = 4


class ConvolutionalStem(nn.Module):
    """Two strided convolutions in place of the patch projection, named as in the published checkpoints."""

    def __init__(self, img_size: int | tuple[int, int], embed_dim: int, norm_layer: Any, **_: Any) -> None:
        super().__init__()
        side_px = img_size if isinstance(img_size, int) else img_size[0]
        self.grid_size = (side_px // PATCH_PX, side_px // PATCH_PX)
        layers: list[nn.Module] = []
        for before, after in ((3, embed_dim // 8), (embed_dim // 8, embed_dim // 4)):
            layers += [
                nn.Conv2d(before, after, 3, stride=2, padding=1, bias=False),
                nn.BatchNorm2d(after),
                nn.ReLU(),
            ]
        self.proj = nn.Sequential(*layers, nn.Conv2d(embed_dim // 4, embed_dim, 1))
        self.norm = norm_layer(embed_dim)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.norm(self.proj(pixels).permute(0, 2, 3, 1))
