"""Format 1: how records are kept as the tags of an MLflow model version.

A version's facts are written in the call that creates it, and an audit's head after its findings, so
a job that is killed leaves either a whole record or none. The records stay when a run is deleted.
"""

import json
from collections.abc import Mapping, Sequence, Set
from dataclasses import asdict, dataclass, field
from typing import Any

from histovault_registry.errors import RegistryError
from histovault_registry.records import Audit, AuditRecord, Finding, ModelFacts, Promotion, TargetFacts
from histovault_registry.version import Version

FORMAT = 1
# MLflow's pages hide tags that start with "mlflow.", which keeps them from being edited by accident.
PREFIX = "mlflow.histovault."
FACTS, AUDIT, PROMOTION = f"{PREFIX}facts", f"{PREFIX}audit.", f"{PREFIX}promotion."
AUDIT_OF = f"{PREFIX}auditOf"
"""On an audit's run: the id of the run that trained the version."""
TAG_CHARACTERS = 60_000
"""A server on MySQL holds 65,535 bytes in a tag, so longer records are split."""


@dataclass
class StoredVersion:
    """A model version as MLflow holds it."""

    name: str
    number: int
    run_id: str
    created_ms: int
    tags: dict[str, str] = field(default_factory=dict)
    aliases: list[str] = field(default_factory=list)


@dataclass
class AuditRuns:
    """The ids of the audit runs that are not deleted, and of the finished ones by their training run."""

    alive: set[str] = field(default_factory=set)
    finished: dict[str, set[str]] = field(default_factory=dict)

    def add(self, run_id: str, training_run_id: str, status: str) -> None:
        """Note one run."""
        self.alive.add(run_id)
        if status == "FINISHED":
            self.finished.setdefault(training_run_id, set()).add(run_id)


def facts_tags(facts: ModelFacts, **counts_and_digests: object) -> dict[str, str]:
    """The tags of a new version."""
    return _split(FACTS, {"facts": asdict(facts), **counts_and_digests})


def audit_tags(audit: Audit) -> dict[str, str]:
    """The tags of an audit, in the order in which to write them."""
    record = {**asdict(audit.record), "findings": [list(finding) for finding in audit.record.findings]}
    head = {"created_ms": audit.created_ms, "weights_digest": audit.weights_digest}
    return _split(AUDIT + audit.run_id, {**head, "replaces": audit.replaces, "record": record})


def promotion_tags(promotion: Promotion, key: str) -> dict[str, str]:
    """The tags of a promotion, in the order in which to write them."""
    return _split(PROMOTION + key, asdict(promotion))


def read_version(stored: StoredVersion, runs: AuditRuns, name: str, files: str) -> Version:
    """Decode a version's tags."""
    try:
        head = _join(stored.tags, FACTS)
        facts = head.pop("facts")
        facts["targets"] = [TargetFacts(**target) for target in facts["targets"]]
        audits = [_read_audit(stored.tags, key, runs.alive) for key in _heads(stored.tags, AUDIT)]
        promotions = [Promotion(**_join(stored.tags, key)) for key in _heads(stored.tags, PROMOTION)]
        recorded = {audit.run_id for audit in audits}
        return Version(
            name=name,
            number=stored.number,
            run_id=stored.run_id,
            created_ms=stored.created_ms,
            facts=ModelFacts(**facts),
            files=files,
            aliases=sorted(stored.aliases),
            audits=sorted(audits, key=lambda audit: audit.created_ms),
            promotions=sorted(promotions, key=lambda promotion: promotion.created_ms),
            lost_records=len(runs.finished.get(stored.run_id, recorded) - recorded),
            **head,
        )
    except RegistryError as error:
        raise RegistryError(f"{name}@{stored.number} {error}") from None
    except (KeyError, TypeError, ValueError) as error:
        raise RegistryError(
            f"The records of {name}@{stored.number} in MLflow are damaged ({error!r}). "
            "Restore the registry from a backup, or delete that version in `histovault ui`."
        ) from None


def _read_audit(tags: Mapping[str, str], key: str, alive: Set[str]) -> Audit:
    audit, run_id = _join(tags, key), key.removeprefix(AUDIT)
    record = audit.pop("record")
    record["findings"] = [Finding(*values) for values in record["findings"]]
    record["required"] = [tuple(pair) for pair in record["required"]]
    return Audit(run_id=run_id, record=AuditRecord(**record), deleted=run_id not in alive, **audit)


def _heads(tags: Mapping[str, str], prefix: str) -> Sequence[str]:
    return [key for key in tags if key.startswith(prefix) and "/" not in key]


def _split(key: str, document: Mapping[str, Any]) -> dict[str, str]:
    text = json.dumps({"format": FORMAT, **document}, separators=(",", ":"), default=_plain)
    first, *rest = (text[start : start + TAG_CHARACTERS] for start in range(0, len(text), TAG_CHARACTERS))
    return {**{f"{key}/{number}": part for number, part in enumerate(rest, 1)}, key: first}


def _join(tags: Mapping[str, str], key: str) -> dict[str, Any]:
    parts = [tags[key]]
    while part := tags.get(f"{key}/{len(parts)}"):
        parts.append(part)
    document: dict[str, Any] = json.loads("".join(parts))
    if (found := document.pop("format")) > FORMAT:
        raise RegistryError(f"has registry format {found}, and this reads {FORMAT}. Upgrade histovault.")
    return document


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
