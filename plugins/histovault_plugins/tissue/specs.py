"""The built-in tissue finders."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from histovault.plugin import SlideView, TissueFinderSpec, TissueMask, hookimpl


def _otsu(slide: SlideView, settings: Mapping[str, Any]) -> TissueMask:
    from histovault_plugins.tissue.otsu import find

    return find(slide, settings)


def _masks(slide: SlideView, settings: Mapping[str, Any]) -> TissueMask:
    from histovault_plugins.tissue.masks import find

    return find(slide, settings)


def _mask_files(slide_id: str, settings: Mapping[str, Any]) -> list[Path]:
    from histovault_plugins.tissue.masks import mask_file

    return [mask_file(slide_id, settings)]


def _network(slide: SlideView, settings: Mapping[str, Any]) -> TissueMask:
    from histovault_plugins.tissue.network import find

    return find(slide, settings)


@hookimpl
def register_tissue_finders() -> list[TissueFinderSpec]:
    return [
        TissueFinderSpec(
            name="otsu",
            summary="Stained areas, less pen marks, coverslip edges and folds",
            find=_otsu,
            settings={"remove_ink": True, "remove_folds": True},
        ),
        TissueFinderSpec(
            name="masks",
            summary="Your own GeoJSON or mask images",
            find=_masks,
            inputs=_mask_files,
            settings={"folder": "", "classes": ""},
            path_settings=("folder",),
        ),
        TissueFinderSpec(
            name="network",
            summary="A segmentation network from an ONNX file",
            find=_network,
            settings={
                "model": "",
                "mpp": 8.0,
                "patch_px": 512,
                "scaling": "unit",
                "output": "logits",
                "tissue_class": 1,
            },
            path_settings=("model",),
        ),
    ]
