"""A loaded encoder: from the pixels of tiles to vectors."""

import threading
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from histovault.embedding.method import EncoderIdentity
from histovault.embedding.scaling import Scaling
from histovault.embedding.tuning import tune
from histovault.errors import InputError, MachineError
from histovault.hardware import USE_THE_CPU, choose_device, device_name, disable_tf32, gpu_faults
from histovault.plugin.encoder import EncoderRequest, EncoderSpec, Preprocessing
from histovault_stores.recipe import MIN_PROBE_COSINE

# Small batches stay in a processor's cache.
DEFAULT_BATCH = {"cpu": 4, "cuda": 64}
PROBE_PX = 256


class Engine:
    """Runs an encoder. Any number of threads may call it at once."""

    @gpu_faults()
    def __init__(
        self,
        spec: EncoderSpec,
        weights: Path | None = None,
        *,
        device: str = "auto",
        precision: str = "auto",
        batch: int | None = None,
    ) -> None:
        self.spec = spec
        self.device = choose_device(device, tf32=precision == "auto")
        self.device_name = device_name(self.device)
        self.batch = batch or DEFAULT_BATCH[self.device.type]
        # On a GPU, threads take turns to queue their work, and read the next tiles meanwhile.
        self._turn = threading.Lock() if self.device.type == "cuda" else nullcontext()

        module = spec.build(EncoderRequest(weights)).eval().float().requires_grad_(False)
        digest = weights_digest(module)
        module.to(self.device)
        for layer in module.modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
        pixels = self._on_device(self._stacked([self.prepare(probe_image(), PROBE_PX)]))
        scaling = Scaling(spec.preprocessing).to(self.device)
        with torch.no_grad():
            expected = self._checked(module(scaling(pixels)))
            self._forward, self.precision, self.rounding_error = tune(
                module, scaling, pixels, expected, precision == "auto"
            )
        if self.precision == "float32":
            disable_tf32()
        self.identity = EncoderIdentity(digest, tuple(expected[0].tolist()))

    def embed(self, tiles: Sequence[np.ndarray]) -> np.ndarray:
        """Float32 vectors for square RGB tiles of one size."""
        return self.run([self.prepare(tile, len(tile)) for tile in tiles])

    def check(self) -> None:
        """Raise unless it still gives its output on the probe. cuDNN and cuBLAS fail with plain errors."""
        try:
            vectors = torch.tensor(self.run([self.prepare(probe_image(), PROBE_PX)]))
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
        else:
            if torch.cosine_similarity(vectors, torch.tensor([self.identity.probe])) >= MIN_PROBE_COSINE:
                return
            cause = "its output on a test image has changed"
        raise MachineError(f"The encoder no longer works on {self.device_name}: {cause}. Check that device.")

    def prepare(self, region: np.ndarray, tile_px: int) -> Tensor:
        """Bring what was read for a tile to the size that the encoder takes."""
        return resize(region, self.spec.preprocessing, tile_px)

    @gpu_faults()
    def run(self, tiles: Sequence[Tensor]) -> np.ndarray:
        """Float32 vectors for prepared tiles. When the GPU runs out of memory, the batch is halved."""
        pixels, parts, done = self._stacked(tiles), [], 0
        with torch.inference_mode():
            while done < len(pixels):
                part = pixels[done : done + self.batch]
                try:
                    with self._turn:
                        vectors = self._forward(self._on_device(part)).float()
                    parts.append(vectors.cpu().numpy())
                    done += len(part)
                except torch.OutOfMemoryError:
                    if len(part) == 1:
                        raise MachineError(
                            f"The GPU has no room for one tile. Free its memory. {USE_THE_CPU}"
                        ) from None
                    self.batch = min(self.batch, len(part) // 2)
        return np.concatenate(parts)

    def _stacked(self, tiles: Sequence[Tensor]) -> Tensor:
        stack = torch.empty(
            (len(tiles), *tiles[0].shape), dtype=torch.uint8, pin_memory=self.device.type == "cuda"
        )
        return torch.stack(list(tiles), out=stack)

    def _on_device(self, pixels: Tensor) -> Tensor:
        return pixels.to(self.device, non_blocking=True).permute(0, 3, 1, 2)

    def _checked(self, output: object) -> Tensor:
        name, width = self.spec.name, self.spec.width
        if not isinstance(output, Tensor) or output.ndim != 2 or len(output) != 1:
            given = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise InputError(
                f"The encoder '{name}' gave {given} for one tile. Its module must give (tiles, width)."
            )
        if width not in (None, output.shape[1]):
            raise InputError(
                f"The encoder '{name}' gives {output.shape[1]} values, not {width}. Check its weights."
            )
        if not output.isfinite().all():
            raise InputError(
                f"The encoder '{name}' gives NaN or infinity for a test image. Check its weights."
            )
        return output.float()


def resize(tile: np.ndarray, how: Preprocessing, tile_px: int) -> Tensor:
    """One antialiased resize and the centre crop, on bytes with channels last, where torch is fastest."""
    pixels = torch.from_numpy(tile)
    side_px = how.resize_px or how.input_px or tile_px
    if side_px != len(tile):
        planes = pixels[None].permute(0, 3, 1, 2)
        planes = nn.functional.interpolate(planes, (side_px, side_px), mode=how.interpolation, antialias=True)
        pixels = planes.permute(0, 2, 3, 1)[0]
    if how.resize_px and how.input_px:
        margin = round((how.resize_px - how.input_px) / 2)
        pixels = pixels[margin : margin + how.input_px, margin : margin + how.input_px]
    return pixels


def weights_digest(module: nn.Module) -> str:
    """A hash of the values alone, so that neither the file's format nor the layers' names matter."""
    tensors = (
        each for each in module.state_dict().values() if isinstance(each, Tensor) and each.is_floating_point()
    )
    digests = sorted(
        xxhash.xxh3_128_digest(each.cpu().contiguous().view(-1).numpy().data) for each in tensors
    )
    return "xxh128:" + xxhash.xxh3_128_hexdigest(b"".join(digests))


@cache
def probe_image() -> np.ndarray:
    """Purple discs on grainy pink. Stored recipes depend on it, so it must never change."""
    random = np.random.RandomState(0)  # the one generator whose numbers NumPy has frozen
    rows, columns = np.indices((PROBE_PX, PROBE_PX))
    image = np.full((PROBE_PX, PROBE_PX, 3), (215, 140, 185))
    for colour, count, radii in (((240, 235, 240), 10, (8, 24)), ((85, 45, 130), 90, (3, 9))):
        for _ in range(count):
            row, column, radius = random.randint(PROBE_PX), random.randint(PROBE_PX), random.randint(*radii)
            image[(rows - row) ** 2 + (columns - column) ** 2 <= radius**2] = colour
    return (image + random.randint(-15, 16, (PROBE_PX, PROBE_PX, 1))).astype(np.uint8)
