from histovault.plugin import TissueMask


def find(slide, settings):
    pixels, downsample = slide.overview(mpp=8.0)
    return TissueMask(pixels.mean(axis=2) < settings["threshold"], downsample)
