"""The built-in encoders, as data."""

from dataclasses import replace
from typing import Any

from histovault.plugin import EncoderFamily, EncoderSpec, Preprocessing, hookimpl
from histovault_plugins.encoders.checkpoint import Checkpoint
from histovault_plugins.lazy import Lazy

IMAGENET = Preprocessing(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
IMAGENET_BICUBIC = replace(IMAGENET, interpolation="bicubic")
HALF = Preprocessing(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))
OPTIMUS = Preprocessing(
    mean=(0.707223, 0.578729, 0.703617), std=(0.211883, 0.230117, 0.177517), interpolation="bicubic"
)
LAYER_SCALE = {"init_values": 1e-5, "img_size": 224}
SWIGLU = {**LAYER_SCALE, "swiglu": True}
NON_COMMERCIAL = "non-commercial"


def _encoder(name: str, summary: str, checkpoint: Checkpoint, width: int, **facts: Any) -> EncoderSpec:
    return EncoderSpec(
        name=name,
        summary=summary,
        build=checkpoint,
        width=width,
        source=checkpoint.source,
        pooling=checkpoint.pooling,
        **{"preprocessing": IMAGENET, "licence": NON_COMMERCIAL, **facts},
    )


def _kaiko(size: str, patch_px: int, width: int) -> EncoderSpec:
    architecture = f"vit_{size}_patch{patch_px}_224"
    checkpoint = Checkpoint(
        "timm", f"1aurent/{architecture}.kaiko_ai_towards_large_pathology_fms", architecture
    )
    summary = f"Kaiko ViT-{size[0].upper()}/{patch_px}"
    return _encoder(f"kaiko-{size[0]}{patch_px}", summary, checkpoint, width, preprocessing=HALF)


ENCODERS = [
    _encoder(
        "resnet50",
        "ImageNet ResNet-50, cut after its third stage",
        Checkpoint(
            "timm",
            "timm/resnet50.tv_in1k",
            "resnet50",
            {"features_only": True, "out_indices": (3,)},
            pooling="mean",
            unused=("layer4.",),
        ),
        1024,
        licence="BSD-3-Clause",
    ),
    _encoder(
        "shufflenet",
        "ImageNet ShuffleNet V2",
        Checkpoint("torchvision", "torchvision", "shufflenet_v2_x1_0", pooling="own"),
        1024,
        preprocessing=replace(IMAGENET, input_px=None),
        tile_px=512,
        licence="BSD-3-Clause",
    ),
    _encoder(
        "dinov2-small",
        "DINOv2 ViT-S/14, trained on photographs",
        Checkpoint(
            "timm", "timm/vit_small_patch14_dinov2.lvd142m", "vit_small_patch14_dinov2", {"img_size": 224}
        ),
        384,
        preprocessing=IMAGENET_BICUBIC,
        tile_px=224,
        licence="Apache-2.0",
    ),
    _encoder(
        "ctranspath",
        "CTransPath, a Swin-T with a convolutional stem",
        Checkpoint(
            "ctranspath",
            "1aurent/swin_tiny_patch4_window7_224.CTransPath",
            "swin_tiny_patch4_window7_224",
            pooling="own",
            revision="59c740e4ed91dda4ebe094b64e4cd2e015c31810",
        ),
        768,
        mpp=1.0,
        licence="GPL-3.0, non-commercial academic use",
    ),
    _encoder(
        "uni",
        "UNI ViT-L/16",
        Checkpoint(
            "timm", "MahmoodLab/UNI", "vit_large_patch16_224", {**LAYER_SCALE, "dynamic_img_size": True}
        ),
        1024,
        gated=True,
    ),
    _encoder(
        "uni2",
        "UNI2 ViT-H/14",
        Checkpoint(
            "timm",
            "MahmoodLab/UNI2-h",
            "vit_giant_patch14_224",
            SWIGLU
            | {"depth": 24, "num_heads": 24, "embed_dim": 1536, "mlp_ratio": 2.66667 * 2}
            | {"no_embed_class": True, "reg_tokens": 8},
        ),
        1536,
        gated=True,
    ),
    _encoder(
        "virchow2",
        "Virchow2 ViT-H/14",
        Checkpoint(
            "timm",
            "paige-ai/Virchow2",
            "vit_huge_patch14_224",
            {**SWIGLU, "mlp_ratio": 5.3375, "reg_tokens": 4},
            pooling="class+mean",
        ),
        2560,
        preprocessing=IMAGENET_BICUBIC,
        tile_px=224,
        gated=True,
    ),
    _encoder(
        "h-optimus-0",
        "H-optimus-0 ViT-g/14",
        Checkpoint("timm", "bioptimus/H-optimus-0", "vit_giant_patch14_reg4_dinov2", LAYER_SCALE),
        1536,
        preprocessing=OPTIMUS,
        tile_px=224,
        gated=True,
        licence="Apache-2.0",
    ),
    _encoder(
        "h0-mini",
        "H0-mini ViT-B/14",
        Checkpoint(
            "timm", "bioptimus/H0-mini", "vit_base_patch14_reg4_dinov2", {**SWIGLU, "mlp_ratio": 2.66667 * 2}
        ),
        768,
        preprocessing=OPTIMUS,
        tile_px=224,
        gated=True,
    ),
    _encoder(
        "gigapath",
        "Prov-GigaPath ViT-g/16",
        Checkpoint(
            "timm",
            "prov-gigapath/prov-gigapath",
            "vit_giant_patch14_dinov2",
            {**LAYER_SCALE, "patch_size": 16},
        ),
        1536,
        preprocessing=replace(IMAGENET_BICUBIC, resize_px=256),
        gated=True,
        licence="the publisher's terms",
    ),
    *(
        _kaiko(size, patch_px, width)
        for size, width in (("small", 384), ("base", 768))
        for patch_px in (8, 16)
    ),
    _encoder("phikon", "Phikon ViT-B/16", Checkpoint("transformers", "owkin/phikon"), 768, tile_px=224),
    _encoder(
        "phikon-v2", "Phikon-v2 ViT-L/16", Checkpoint("transformers", "owkin/phikon-v2"), 1024, tile_px=224
    ),
    _encoder(
        "midnight",
        "Midnight-12k ViT-g/14",
        Checkpoint("transformers", "kaiko-ai/midnight", pooling="class+mean"),
        3072,
        preprocessing=HALF,
        tile_px=224,
        licence="MIT",
    ),
    _encoder(
        "conch-v1.5",
        "CONCH v1.5, the tile encoder of TITAN",
        Checkpoint("conch", "MahmoodLab/TITAN", pooling="own"),
        768,
        preprocessing=replace(IMAGENET, input_px=448),
        tile_px=512,
        gated=True,
        remote_code=True,
    ),
]


@hookimpl
def register_encoders() -> list[EncoderSpec | EncoderFamily]:
    family = EncoderFamily(
        name="timm",
        summary="Any timm model, as timm:NAME",
        licence="the model's own",
        member=Lazy("encoders.timm_family:member"),
    )
    return [*ENCODERS, family]
