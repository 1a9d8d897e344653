"""The checks of an aggregator that is a torch module."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from histovault.plugin.aggregator import AggregatorSpec, BagOutput, Bags, ModelShape
from histovault.plugin.checks.trial import Trial, alike, check, require
from histovault.training.settings import split_settings

WIDTH, TILE_UM = 24, 128.0
LENGTHS = (40, 1, 7, 300)
MASK_ADVICE = "Leave out the tiles where `bags.mask` is false from every sum, mean, maximum and softmax."
BATCH_ADVICE = "Reduce over tiles (dimension 1), never over bags, and use LayerNorm in place of BatchNorm."


def made_up_bags(
    spec: AggregatorSpec, shape: ModelShape, lengths: Sequence[int], padding: int = 0, filling: float = 0.0
) -> Bags:
    """Bags whose tiles follow from their length alone, so that one bag can be put into any batch."""
    counts = torch.tensor([1 if spec.pooled else length for length in lengths])
    place = torch.arange(int(counts.max()) + padding).expand(len(counts), -1)
    mask = place < counts[:, None]
    features = filling * torch.randn(*mask.shape, shape.width, generator=torch.Generator().manual_seed(0))
    for row, (length, count) in enumerate(zip(lengths, counts.tolist(), strict=True)):
        features[row, :count] = torch.randn(
            count, shape.width, generator=torch.Generator().manual_seed(length)
        )
    # Two levels and a missing value.
    covariates = {name: torch.tensor(lengths) // 2 % 3 - 1 for name in shape.covariates}
    if not (spec.needs_coordinates or spec.spatial):
        return Bags(features, mask, covariates=covariates)
    coords_um = torch.stack([place % 9, place // 9], -1) * TILE_UM * mask[..., None]
    return Bags(features, mask, coords_um, ((place >= 200) & mask).long(), covariates)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Fix torch's random numbers, and leave the caller's as they were."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        yield


class AggregatorTrial(Trial[AggregatorSpec]):
    """What holds for every aggregator."""

    @check("trainer settings", "Give `training` as a dict of the trainer's settings.")
    def names_trainer_settings(self) -> None:
        split_settings(self.spec, self.options.settings)


class ModuleTrial(AggregatorTrial):
    """Runs a module on made-up bags, for one target of three classes and one of two."""

    @cached_property
    def shape(self) -> ModelShape:
        return ModelShape(WIDTH, 4, (3, 1), dict.fromkeys(self.spec.covariates, ("a", "b")), TILE_UM)

    @cached_property
    def module(self) -> nn.Module:
        # Layers that start at zero would hide what the others do.
        module = self._build()
        with seeded(0), torch.no_grad():
            for parameter in module.parameters():
                if parameter.requires_grad and not nn.parameter.is_lazy(parameter):
                    parameter.add_(torch.randn_like(parameter), alpha=0.05)
        return module

    def answer(self) -> dict[str, Any]:
        return self._results(self.module, LENGTHS)

    @check("shapes", "`build(shape, settings)` returns a module that takes Bags and returns a BagOutput.")
    def gives_outputs(self) -> None:
        require(not self.spec.estimator, "Give `build` or `estimator`, not both.")
        self.answer()
        plain = ModelShape(WIDTH + 8, 1, (1,))
        self._forward(self._build(shape=plain).eval(), made_up_bags(self.spec, plain, LENGTHS), outputs=1)

    @check("determinism", "It must run twice in one process.")
    def repeats(self) -> None:
        require(
            alike(self.answer(), self.answer()),
            "Two predictions differ. Use random numbers only where `self.training` is true.",
        )
        require(
            alike(self._results(self._build(), LENGTHS), self._results(self._build(), LENGTHS)),
            "One seed builds two different modules. Draw starting weights from torch's own generator.",
        )

    @check("independence of padding", MASK_ADVICE)
    def ignores_padding(self) -> None:
        for length in () if self.spec.pooled else (7, 300):
            padded = self._results(self.module, [length], padding=25, filling=3.0)
            require(alike(self._results(self.module, [length]), padded), f"Padding changes it. {MASK_ADVICE}")

    @check("independence of batch", BATCH_ADVICE)
    def ignores_the_batch(self) -> None:
        alone: dict[str, Any] = {}
        for length in LENGTHS:
            padding = 0 if self.spec.pooled else max(LENGTHS) - length
            alone |= self._results(self.module, [length], padding=padding)
        require(alike(alone, self.answer()), f"A bag's output depends on the other bags. {BATCH_ADVICE}")

    @check(
        "bags of one tile",
        "A batch may be one bag of one tile: cap topk, and avoid squeeze, std and BatchNorm.",
    )
    def takes_one_tile(self) -> None:
        self._results(self.module, [1])
        self._step(copy.deepcopy(self.module), [1])

    @check(
        "gradients", "Keep `forward` and `auxiliary_loss(bags, output, labels)` in torch, and out of place."
    )
    def learns(self) -> None:
        module = self._build()
        for _ in range(2):
            self._step(module, LENGTHS)
        idle = [name for name, each in module.named_parameters() if each.requires_grad and each.grad is None]
        require(
            not idle,
            f"No gradient reaches {', '.join(idle[:4])}. Look for a detach(), or set requires_grad to False.",
        )
        self._step(module, LENGTHS, labelled=False)

    @check("bfloat16", "Training may run under autocast: call .float() where two dtypes meet.")
    def trains_under_autocast(self) -> None:
        self._step(self._build(), LENGTHS, reduced=True)

    @check("saving and loading", "Keep all state in parameters and buffers, so that it copies and saves.")
    def comes_back(self) -> None:
        module = copy.deepcopy(self.module)
        self._step(module, LENGTHS)
        saved = safetensors.torch.save(
            {name: each.contiguous().clone() for name, each in module.state_dict().items()}
        )
        loaded = self._build(seed=1)
        loaded.load_state_dict(safetensors.torch.load(saved))
        require(
            alike(self._results(module, LENGTHS), self._results(loaded, LENGTHS)),
            "Loaded from its state_dict, it predicts differently. Keep layers in an nn.ModuleList, "
            "not a list, and other tensors in register_buffer.",
        )

    def _build(self, seed: int = 0, shape: ModelShape | None = None) -> nn.Module:
        assert self.spec.build
        with seeded(seed):
            module = self.spec.build(shape or self.shape, dict(self.settings))
        require(
            isinstance(module, nn.Module), f"`build` gave a {type(module).__name__}. Return an nn.Module."
        )
        return module

    def _forward(self, module: nn.Module, bags: Bags, outputs: int = 4) -> BagOutput:
        features = bags.features.clone()
        output = module(replace(bags, features=features))
        require(torch.equal(features, bags.features), "It changes `bags.features` in place. Work on a copy.")
        require(
            isinstance(output, BagOutput), f"It gave a {type(output).__name__}. Return BagOutput(logits)."
        )
        count, tiles = bags.mask.shape
        allowed: dict[str, list[tuple[int, ...]]] = {
            "logits": [(count, outputs)],
            "tile_scores": [(count, tiles), (count, tiles, outputs)],
            "tile_logits": [(count, tiles, outputs)],
            "embedding": [(count, output.embedding.shape[-1] if output.embedding is not None else 0)],
        }
        for name, shapes in allowed.items():
            if (part := getattr(output, name)) is None and name != "logits":
                continue
            require(
                isinstance(part, Tensor) and tuple(part.shape) in shapes,
                f"For {count} bags of {tiles} tiles and {outputs} outputs, `{name}` is "
                f"{tuple(getattr(part, 'shape', ()))}. Make it {' or '.join(map(str, shapes))}.",
            )
            real = part[bags.mask] if name.startswith("tile") else part
            require(
                real.isfinite().all(), f"`{name}` has NaN or infinity. Mind padding and bags of one tile."
            )
        return output

    def _results(self, module: nn.Module, lengths: Sequence[int], **padding: Any) -> dict[str, Any]:
        """Every output for each bag's real tiles."""
        bags = made_up_bags(self.spec, self.shape, lengths, **padding)
        with torch.no_grad():
            output = self._forward(module.eval(), bags)
        return {
            f"{name} of {length}": (
                part[row, bags.mask[row]] if name.startswith("tile") else part[row]
            ).numpy()
            for name in ("logits", "tile_scores", "tile_logits", "embedding")
            if (part := getattr(output, name)) is not None
            for row, length in enumerate(lengths)
        }

    def _step(
        self, module: nn.Module, lengths: Sequence[int], labelled: bool = True, reduced: bool = False
    ) -> None:
        """One step of training. Without labels it is a survival task's."""
        bags = made_up_bags(self.spec, self.shape, lengths)
        labels = torch.tensor([[1, 0, 0, 1], [0, 1, 0, torch.nan], [1, 0, 0, 0], [0, 0, 1, 1]])[
            : len(lengths)
        ]
        labels = labels if labelled else torch.full_like(labels, torch.nan)
        module.train().zero_grad()
        with seeded(0), torch.autocast("cpu", torch.bfloat16, enabled=reduced):
            output = self._forward(module, bags)
            loss = (output.logits.float() - labels.nan_to_num()).square().mean()
            if callable(auxiliary_loss := getattr(module, "auxiliary_loss", None)):
                extra = torch.as_tensor(auxiliary_loss(bags, output, labels))
                require(extra.ndim == 0, "Make `auxiliary_loss` return one number.")
                require(extra.isfinite(), "`auxiliary_loss` is not finite. Leave out labels that are NaN.")
                loss = loss + extra
        require(
            output.logits.requires_grad, "No gradient reaches the logits. Look for a detach() or no_grad."
        )
        loss.backward()
        for name, parameter in module.named_parameters():
            if parameter.grad is not None:
                require(
                    parameter.grad.isfinite().all(),
                    f"The gradient of {name} is not finite. Mask before, not after, a log, root or division.",
                )
                parameter.data -= 0.01 * parameter.grad.sign()
