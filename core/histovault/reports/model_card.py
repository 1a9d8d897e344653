"""A version's model card: what it is, how well it does, and how far it can be trusted."""

import os
import time
from dataclasses import dataclass
from html import escape
from math import isnan, nan
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import quote

import pandas as pd

from histovault.auditing.wording import signal_sentence
from histovault.errors import printable
from histovault.reports.page import render
from histovault.training.saved import SavedModel
from histovault_registry import tables
from histovault_registry.records import Joint
from histovault_registry.registry import Registry
from histovault_registry.version import Version

# The cohort's section gives these, as whole numbers.
COUNTS = ("patients", "positives", "events")


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelCard:
    """All that is known of one version.

    Attributes:
        name: The model's name.
        version: The version's number.
        aliases: The aliases that point to it.
        verdict: The worst finding of all its audits.
        signal: Whether the image adds to the cohort's other columns.
        summary: Both, with the variables that the verdict is about.
        joint: For each target, the test behind the signal.
        notes: That test in words, the reasons for overrides, and what the verdict takes on trust.
        reasons: Why it is not clear.
        warnings: What has gone wrong since it was registered or promoted.
        model: Aggregator, settings and packages.
        cohort: The training patients.
        recipe: How its features were made, with the encoder's licence.
        metrics: Each target's figures over the folds, with 95% intervals where there are any.
        audits: One row for each, with the path of its report.
        findings: Those of all its audits.
        promotions: Who gave it which alias, when and why.
    """

    name: str
    version: int
    aliases: list[str]
    verdict: str
    signal: str | None
    summary: str
    joint: pd.DataFrame
    notes: list[str]
    reasons: list[str]
    warnings: list[str]
    model: dict[str, Any]
    cohort: dict[str, Any]
    recipe: dict[str, Any]
    metrics: pd.DataFrame
    audits: pd.DataFrame
    findings: pd.DataFrame
    promotions: pd.DataFrame
    strata_note: ClassVar[str] = (
        "The worst stratum is the worst of those that are large enough to judge. Smaller ones are left out "
        "of it; `too small` counts them, and names the lowest."
    )

    def __repr__(self) -> str:
        aliases = f" ({', '.join(self.aliases)})" if self.aliases else ""
        lines = [f"  {printable(line)}" for line in (*self.notes, *self.reasons, *self.warnings)]
        return "\n".join([f"{self.name}@{self.version}{aliases} is {self.summary}.", *lines])

    def _repr_html_(self) -> str:
        # A frame keeps the page's style from the notebook's.
        page = escape(self._page(None))
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:640px;border:0"></iframe>'

    def findings_of(self, audit: str) -> pd.DataFrame:
        """The findings of one audit, for people."""
        rows = self.findings[self.findings["audit"] == audit]
        target = rows["target"].where(rows["label"] == "", rows["target"] + " (" + rows["label"] + ")")
        note = (
            pd.Series("", rows.index)
            .mask(~rows["counts"], "does not count")
            .mask(rows["same_as"], "same as the target")
        )
        survival = set(self.metrics["target"][self.metrics["metric"] == "c_index"])
        kinds = {"concordance" if name in survival else "auroc" for name in rows["target"]}
        metric = " or ".join(sorted(kinds))
        shown = pd.DataFrame(
            {
                "target": target,
                **rows[["by", "patients"]],
                metric: rows["auroc"],
                "adjusted": rows["adjusted_auroc"],
                "worst stratum": list(map(_stratum, rows["worst_stratum"], rows["worst_level"])),
                "too small": list(map(_too_small, rows.itertuples())),
                **rows[["gain", "q", "verdict"]],
            }
        )
        return (shown.assign(note=note) if note.any() else shown)[rows["by"] != ""]

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the card as one HTML file, and return its path."""
        path = Path(path).expanduser().absolute()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self._page(path.parent), encoding="utf-8")
        return path

    def _page(self, folder: Path | None) -> str:
        links = {
            audit.audit: quote(Path(os.path.relpath(audit.report, folder)).as_posix())
            for audit in self.audits.itertuples()
            if folder and audit.report
        }
        now = tables.local_time(time.time_ns() // 1_000_000)
        return render("model_card.html", title=f"{self.name}@{self.version}", card=self, links=links, now=now)


def make_card(version: Version, saved: SavedModel | None, registry: Registry) -> ModelCard:
    """Gather a card. `saved` is `None` if the version's files are damaged."""
    facts, judgement = version.facts, version.judgement
    reports = [None if a.deleted else registry.audit_report(a) for a in version.audits]
    signals = [
        f"{target.name}: " * (len(facts.targets) > 1) + signal_sentence(joint._asdict(), target.task)
        for target in facts.targets
        if (joint := judgement.joint.get(target.name))
    ]
    return ModelCard(
        name=version.name,
        version=version.number,
        aliases=list(version.aliases),
        verdict=str(version.verdict),
        signal=version.signal,
        summary=judgement.summary(),
        joint=pd.DataFrame(list(judgement.joint.values()), columns=Joint._fields),
        notes=[*version.overrides, *signals, *version.premises],
        reasons=[reason for reason in judgement.reasons() if reason not in version.warnings],
        warnings=version.warnings,
        model=_known(
            {
                "aggregator": facts.aggregator,
                "fine-tuned from": facts.parent,
                "trained": tables.local_time(version.created_ms),
                "settings": _pairs(facts.settings),
                "packages": _pairs(facts.packages),
                "weights": version.weights_digest,
                "MLflow run": version.run_id,
            }
        ),
        cohort=_cohort(version, saved),
        recipe=_recipe(version, saved),
        metrics=_metrics(version),
        audits=tables.audits_table(version).assign(report=[str(report or "") for report in reports]),
        findings=tables.findings_table([version]).drop(columns=["name", "version"]),
        promotions=tables.promotions_table(version),
    )


def _stratum(auroc: float, level: str) -> str:
    return "" if isnan(auroc) else f"{auroc:.3f} ({level})" if level else f"{auroc:.3f}"


def _too_small(finding: Any) -> str:
    lowest = _stratum(finding.worst_unjudged, finding.worst_unjudged_level)
    return f"{finding.unjudged_strata}{f', from {lowest}' * bool(lowest)}" * bool(finding.unjudged_strata)


def _cohort(version: Version, saved: SavedModel | None) -> dict[str, Any]:
    facts: dict[str, Any] = {"patients": version.patients, "slides": version.slides}
    if saved:
        facts["table"] = saved.cohort.source
        for target in saved.targets:
            if target.task == "survival":
                events = saved.predictions[target.event].dropna()
                counts = f"{int(events.sum())} events, {int((events == 0).sum())} censored"
            else:
                labels = saved.predictions[target.name].dropna()
                if target.task == "binary":
                    labels = labels.map({0: target.classes[0], 1: f"{target.positive} (the positive class)"})
                counts = ", ".join(f"{count} are {label}" for label, count in labels.value_counts().items())
            facts[f"target {target.name}"] = counts
        facts["left out"] = "; ".join(
            f"{n}: {why}" for why, n in saved.lost["reason"].value_counts().head(8).items()
        )
    return _known({**facts, "digest": version.facts.cohort_digest})


def _recipe(version: Version, saved: SavedModel | None) -> dict[str, Any]:
    facts = version.facts
    known = {
        "feature set": facts.feature_set,
        "encoder": facts.encoder,
        "licence": facts.licence or "unknown",
    }
    if not saved:
        return known
    recipe = saved.recipe
    stride = f", every {recipe.stride_um:g} µm" if recipe.stride_um else ""
    pixels = f" as {recipe.tile_px} px" if recipe.tile_px else ""
    return _known(
        {
            **known,
            "source": recipe.source,
            "weights": recipe.weights_digest or "unknown",
            "width": recipe.width,
            "tiles": f"{recipe.tile_um:g} µm{pixels}{stride}" if recipe.tile_um else "unknown",
            "preprocessing": _pairs(recipe.preprocessing) or "unknown",
            "tissue": _pairs(recipe.tissue) or "unknown",
        }
    )


def _metrics(version: Version) -> pd.DataFrame:
    rows = [
        (target.name, name, value, *(target.metrics.get(f"{name}_{end}", nan) for end in ("low", "high")))
        for target in version.facts.targets
        for name, value in target.metrics.items()
        if isinstance(value, float) and name not in COUNTS and not name.endswith(("_low", "_high"))
    ]
    return pd.DataFrame(rows, columns=["target", "metric", "value", "low", "high"])


def _pairs(values: Any) -> str:
    return ", ".join(f"{key} {value}" for key, value in _known(values or {}).items())


def _known(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value not in (None, "", [], {})}
