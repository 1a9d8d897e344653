"""Runs the user's segmentation network. The file is ONNX, which holds no code to run."""

from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from histovault.plugin import InputError, SlideView, TissueMask

SCALINGS = {
    "unit": ((0.0, 0.0, 0.0), (1.0, 1.0, 1.0)),
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "bytes": ((0.0, 0.0, 0.0), (1 / 255, 1 / 255, 1 / 255)),
}
THRESHOLDS = {"logits": 0.0, "probabilities": 0.5}


def find(slide: SlideView, settings: Mapping[str, Any]) -> TissueMask:
    """Segment an overview patch by patch, keeping the middle of each, where the network sees all around."""
    for name, choices in (("scaling", SCALINGS), ("output", THRESHOLDS)):
        if settings[name] not in choices:
            raise InputError(f"The setting {name} is '{settings[name]}'. Choose from: {', '.join(choices)}.")
    model = Path(settings["model"])
    if not model.is_file():
        raise InputError("The `network` finder needs a model. Add --tissue-set model=FILE.onnx.")
    session = _session(model, model.stat().st_ctime_ns)

    fixed_px = session.get_inputs()[0].shape[-1]
    if isinstance(fixed_px, int) and fixed_px != settings["patch_px"]:
        raise InputError(f"{model} takes patches of {fixed_px} px. Add --tissue-set patch_px={fixed_px}.")

    overview, _ = slide.overview(settings["mpp"])
    downsample = settings["mpp"] / slide.mpp
    width, height = (max(1, round(side / downsample)) for side in (slide.width_px, slide.height_px))
    picture = np.asarray(Image.fromarray(overview).resize((width, height), Image.Resampling.BILINEAR))
    patch_px = settings["patch_px"]
    margin = patch_px // 8
    step = patch_px - 2 * margin
    padded = np.pad(picture, ((margin, patch_px), (margin, patch_px), (0, 0)), constant_values=255)
    pixels = np.zeros((height + step, width + step), bool)
    for y in range(0, height, step):
        for x in range(0, width, step):
            found = _segment(session, padded[y : y + patch_px, x : x + patch_px], settings)
            pixels[y : y + step, x : x + step] = found[margin : margin + step, margin : margin + step]
    return TissueMask(pixels[:height, :width], downsample)


@lru_cache(maxsize=1)
def _session(model: Path, changed_ns: int) -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise InputError("The `network` finder needs ONNX Runtime. Run: pip install onnxruntime") from None
    onnxruntime.disable_telemetry_events()
    try:
        return onnxruntime.InferenceSession(model.read_bytes(), providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no base class
        raise InputError(
            f"{model} is not an ONNX model ({error}). Save one with torch.onnx.export."
        ) from None


def _segment(session: Any, patch: np.ndarray, settings: Mapping[str, Any]) -> np.ndarray:
    mean, std = SCALINGS[settings["scaling"]]
    scaled = ((patch / 255 - mean) / std).astype(np.float32).transpose(2, 0, 1)[None]
    scores = session.run(None, {session.get_inputs()[0].name: scaled})[0]
    if scores.ndim != 4 or not np.isfinite(scores).all():
        raise InputError(f"The network gave {scores.shape}. It must give finite (1, classes, height, width).")
    if scores.shape[1] == 1:
        found = scores[0, 0] > THRESHOLDS[settings["output"]]
    else:
        found = scores[0].argmax(axis=0) == settings["tissue_class"]
    return np.asarray(Image.fromarray(found).resize(patch.shape[:2], Image.Resampling.NEAREST))
