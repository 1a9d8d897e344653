"""The built-in tissue finders."""

from histovault.plugin import TissueFinderSpec, hookimpl
from histovault_plugins.lazy import Lazy


@hookimpl
def register_tissue_finders() -> list[TissueFinderSpec]:
    return [
        TissueFinderSpec(
            name="otsu",
            summary="What differs from the slide's own glass, less pen marks, coverslip edges and folds",
            find=Lazy("tissue.otsu:find"),
            settings={"remove_ink": True, "remove_folds": True},
        ),
        TissueFinderSpec(
            name="masks",
            summary="Your own outlines (QuPath, ASAP, ImageScope) or mask images",
            find=Lazy("tissue.masks:find"),
            inputs=Lazy("tissue.masks:mask_files"),
            settings={"folder": "", "classes": ""},
            path_settings=("folder",),
        ),
        TissueFinderSpec(
            name="network",
            summary="A segmentation network from an ONNX file",
            find=Lazy("tissue.network:find"),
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
