"""The whole job on slides that are drawn on the spot."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import NamedTuple

from histovault.errors import InputError, PromotionRefused
from histovault.project.embedding import EmbeddingVerbs
from histovault.project.models import ModelVerbs
from histovault.project.training import TrainingVerbs

log = logging.getLogger(__name__)

FEATURES = "demo"
ALIAS = "production"
TARGETS = {
    "tumour": "which can be seen in the tissue",
    "marker": "which cannot: it only goes with the site, whose stain differs",
}


class DemoModel(NamedTuple):
    """What became of one of the demo's models. `refusal` is empty if it was promoted."""

    model: str
    auroc: float
    verdict: str
    promoted: bool
    refusal: str
    report: Path


class DemoVerbs(TrainingVerbs, ModelVerbs, EmbeddingVerbs):
    """The whole job on slides that are drawn on the spot."""

    def demo(self) -> list[DemoModel]:
        """Draw a cohort in the project's `demo` folder, embed it, and take two models to the audit gate."""
        from histovault.demo.drawing import PATIENTS, draw_cohort

        slides = self.path / "demo" / "slides"
        log.info("Drawing %d slides from two sites.", PATIENTS)
        cohort = draw_cohort(slides)
        log.info("Embedding them with resnet50. Its weights, 100 MB, are downloaded once.")
        table = self.embed(slides, encoder="resnet50", features=FEATURES)
        for slide, reason in table.loc[table["status"] == "failed", ["slide", "reason"]].to_numpy():
            raise InputError(f"The demo slide {slide} failed. {reason}")
        return [self._demo_model(cohort, target) for target in TARGETS]

    def _demo_model(self, cohort: Path, target: str) -> DemoModel:
        log.info("Training and auditing a model for '%s', %s.", target, TARGETS[target])
        trained = self.train(cohort, features=FEATURES, target=target, model=f"demo-{target}")
        assert trained.audit is not None
        assert trained.audit.report is not None
        version, refusal = f"{trained.model}@{trained.version}", ""
        try:
            self.promote(version, ALIAS)
        except PromotionRefused as error:
            refusal = str(error)
        auroc = trained.metrics["auroc"]
        return DemoModel(version, auroc, str(trained.verdict), not refusal, refusal, trained.audit.report)
