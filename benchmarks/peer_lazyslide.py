"""Run by the Python of LazySlide's own environment: its rate on one slide, as shipped and at its best."""

import json
import sys
import time
from importlib import metadata

import lazyslide
import timm
import torch
from torchvision.transforms import v2
from wsidata import open_wsi

TILES = 192
SETTINGS = [
    {"batch_size": 4},
    {"batch_size": 8, "num_workers": 1},
    {"batch_size": 4, "compile": True},
    {"batch_size": 8, "compile": True, "num_workers": 1},
]


class ThirdStageMean(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = timm.create_model(
            "resnet50.tv_in1k", pretrained=True, features_only=True, out_indices=(3,)
        )

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.backbone(pixels)[0].float().mean((2, 3))


if __name__ == "__main__":
    slide = open_wsi(sys.argv[1], store=None)
    lazyslide.pp.find_tissues(slide)
    lazyslide.pp.tile_tissues(slide, 256, mpp=0.5)
    slide.shapes["tiles"] = slide.shapes["tiles"].iloc[:TILES]
    scaling = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    transform = v2.Compose([v2.ToImage(), v2.Resize(224), v2.ToDtype(torch.float32, scale=True), scaling])

    def rate(**settings: object) -> float:
        torch.compiler.reset()
        model = ThirdStageMean().eval()
        for _ in range(2):  # the first run warms up and compiles
            started_s = time.perf_counter()
            lazyslide.tl.feature_extraction(slide, model, transform=transform, pbar=False, **settings)
        return len(slide.shapes["tiles"]) / (time.perf_counter() - started_s)

    tuned = {
        ", ".join(f"{key}={value}" for key, value in settings.items()): rate(
            amp=True, autocast_dtype=torch.bfloat16, **settings
        )
        for settings in SETTINGS
    }
    name, best = f"LazySlide {metadata.version('lazyslide')}", max(tuned, key=tuned.__getitem__)
    print(json.dumps({f"{name} as shipped": rate(), f"{name} at its best (bfloat16, {best})": tuned[best]}))
