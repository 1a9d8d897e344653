"""What MLflow's pages show of a version. None of it is read back: the records in `tags` decide."""

from __future__ import annotations

import hashlib
import re
from math import isnan, nan
from typing import TYPE_CHECKING

from histovault_registry import names
from histovault_registry.tags import SHOWN
from histovault_registry.version import Version

if TYPE_CHECKING:
    from mlflow import MlflowClient

REPORT_FILE = "report.html"
MAX_CHARACTERS = 5000
MAX_NOTES, MAX_LINKS = 4, 10
FOOTER = "*histovault rewrites the text above this line.*"
_EARLIER_LINK = re.compile(r"^- \[Audit of \d+ patients: \w+\]\(#/experiments/.*\n?", re.MULTILINE)


def shown_tags(version: Version) -> dict[str, str]:
    """The tags that MLflow's lists have as columns. An empty one is to be removed."""
    judgement, tags = version.judgement, {}
    for metric in ("auroc", "c_index"):
        values = (target.metrics.get(metric, nan) for target in version.facts.targets)
        tags[metric] = ", ".join(f"{value:.3f}" for value in values if not isnan(value))
    tags |= {
        "verdict": judgement.summary().removesuffix(f"; signal: {judgement.signal}"),
        "signal": judgement.signal or "",
        "target": ", ".join(target.name for target in version.facts.targets),
        "override": " ".join(version.overrides),
    }
    return {key: value[:MAX_CHARACTERS] for key, value in tags.items()}


def shown_digest(version: Version) -> str:
    """Tells whether the pages are up to date, without asking MLflow."""
    return hashlib.sha256(repr((shown_tags(version), description(version, ""))).encode()).hexdigest()


def show(client: MlflowClient, version: Version) -> None:
    """Bring the pages of a version and of its run up to date."""
    name, number = names.to_mlflow(version.name), str(version.number)
    found = client.get_model_version(name, number)
    for key, value in _changes(shown_tags(version), found.tags).items():
        if value:
            client.set_model_version_tag(name, number, key, value)
        else:
            client.delete_model_version_tag(name, number, key)
    run = client.get_run(version.run_id)
    if run.info.lifecycle_stage == "active":
        wanted = {"verdict": shown_tags(version)["verdict"], "signal": version.signal or ""}
        for key, value in _changes(wanted, run.data.tags).items():
            client.set_tag(version.run_id, key, value)
    theirs = _EARLIER_LINK.sub("", (found.description or "").rpartition(FOOTER)[2]).strip()
    text = f"{description(version, run.info.experiment_id)}\n\n{theirs}".rstrip()
    if text != found.description and len(text) <= MAX_CHARACTERS:
        client.update_model_version(name, number, text)
    client.set_model_version_tag(name, number, SHOWN, shown_digest(version))


def show_as_latest(client: MlflowClient, version: Version) -> None:
    """Give a model, in the list of all models, the tags of its latest version."""
    name = names.to_mlflow(version.name)
    for key, value in _changes(shown_tags(version), client.get_registered_model(name).tags).items():
        if value:
            client.set_registered_model_tag(name, key, value)
        else:
            client.delete_registered_model_tag(name, key)


def _changes(wanted: dict[str, str], present: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in wanted.items() if present.get(key, "") != value}


def description(version: Version, experiment_id: str) -> str:
    """The verdict, what belongs beside it, and links to the audits' reports, as Markdown."""
    links = [
        f"- [Audit of {audit.record.patients} patients{', external' * audit.record.external}: "
        f"{audit.record.verdict}{', not the standard audit' * (not audit.record.standard)}]"
        f"(#/experiments/{experiment_id}/runs/{audit.run_id}/artifacts/audit/{REPORT_FILE})"
        for audit in version.audits[-MAX_LINKS:]
        if not audit.deleted
    ]
    summary, *notes = (_as_text(line) for line in (version.judgement.summary(), *version.notes[:MAX_NOTES]))
    return "\n\n".join(filter(None, [f"**Verdict: {summary}**", *notes, "\n".join(links), FOOTER]))


def _as_text(text: str) -> str:
    """Users' words, with whatever Markdown or HTML would act on spelt as character references."""
    return re.sub(
        r"[^\w ,;'.%-]|_|(?<=www)\.", lambda match: f"&#{ord(match[0])};", " ".join(text.split())[:300]
    )
