"""How records are kept as the tags of an MLflow model version.

A version's facts are written in the call that creates it, and an audit's head after its findings, so
a job that is killed leaves either a whole record or none. The records stay when a run is deleted.
"""

import json
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from histovault_registry.errors import RegistryError
from histovault_registry.records import (
    Audit,
    AuditRecord,
    Finding,
    Joint,
    ModelFacts,
    Policy,
    Promotion,
    Statements,
    TargetFacts,
)
from histovault_registry.version import Version

# MLflow's pages hide tags that start with "mlflow.", which keeps them from being edited by accident.
PREFIX = "mlflow.histovault."
FACTS, AUDIT, PROMOTION = f"{PREFIX}facts", f"{PREFIX}audit.", f"{PREFIX}promotion."
POLICY = f"{PREFIX}policy."
"""On the experiment."""
FORMATS = {FACTS: 1, AUDIT: 2, PROMOTION: 2, POLICY: 1}
SHOWN = f"{PREFIX}shown"
"""A hash of what MLflow's pages were last given to show."""
AUDIT_OF = f"{PREFIX}auditOf"
"""On an audit's run: the id of the run that trained the version."""
TAG_CHARACTERS = 60_000
"""A server on MySQL holds 65,535 bytes in a tag, so longer records are split."""


@dataclass
class StoredVersion:
    """A model version as MLflow holds it. `in_experiment` says whether its files are in histovault's."""

    name: str
    number: int
    run_id: str
    created_ms: int
    in_experiment: bool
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
    return _split(FACTS, "", {"facts": asdict(facts), **counts_and_digests})


def audit_tags(audit: Audit) -> dict[str, str]:
    """The tags of an audit, in the order in which to write them."""
    head = {"created_ms": audit.created_ms, "weights_digest": audit.weights_digest}
    return _split(AUDIT, audit.run_id, {**head, "replaces": audit.replaces, "record": vars(audit.record)})


def promotion_tags(promotion: Promotion, key: str) -> dict[str, str]:
    """The tags of a promotion, in the order in which to write them."""
    return _split(PROMOTION, key, asdict(promotion))


def policy_tags(policy: Policy, key: str) -> dict[str, str]:
    """The experiment's tag for a policy. Earlier ones stay, as its history."""
    return _split(POLICY, key, asdict(policy))


def read_policies(tags: Mapping[str, str]) -> list[Policy]:
    """Decode an experiment's tags, the oldest first."""
    try:
        policies = [Policy(**_join(tags, POLICY, key)[1]) for key in _keys(tags, POLICY)]
    except RegistryError as error:
        raise RegistryError(f"A policy {error}") from None
    except (KeyError, TypeError, ValueError) as error:
        raise RegistryError(
            f"A policy in MLflow is damaged ({error!r}). Restore the registry from a backup."
        ) from None
    return sorted(policies, key=lambda policy: policy.created_ms)


def read_version(
    stored: StoredVersion, runs: AuditRuns, name: str, files: str, rebuild: Callable[[str], dict[str, Any]]
) -> Version:
    """Decode a version's tags. `rebuild` gives, from a run's files, what the tag of its facts held.

    An audit whose tags are not all there counts as lost, and such a promotion as never made.
    """
    try:
        head, audits, promotions = None, [], []
        with suppress(KeyError, json.JSONDecodeError):
            head = _join(stored.tags, FACTS, "")[1]
            targets = [TargetFacts(**target) for target in head["facts"]["targets"]]
            head["facts"] = ModelFacts(**head["facts"] | {"targets": targets})
        for run_id in _keys(stored.tags, AUDIT):
            with suppress(json.JSONDecodeError):
                audits.append(_read_audit(stored.tags, run_id, runs.alive))
        for key in _keys(stored.tags, PROMOTION):
            with suppress(json.JSONDecodeError):
                promotions.append(Promotion(**_join(stored.tags, PROMOTION, key)[1]))
        begun = {*_keys(stored.tags, AUDIT), *runs.finished.get(stored.run_id, ())}
        return Version(
            name=name,
            number=stored.number,
            run_id=stored.run_id,
            created_ms=stored.created_ms,
            files=files,
            aliases=sorted(stored.aliases),
            audits=sorted(audits, key=lambda audit: audit.created_ms),
            promotions=sorted(promotions, key=lambda promotion: promotion.created_ms),
            lost_records=len(begun) - len(audits),
            shown=stored.tags.get(SHOWN, ""),
            rebuilt=head is None,
            **head or rebuild(stored.run_id),
        )
    except RegistryError as error:
        raise RegistryError(f"{name}@{stored.number} {error}") from None
    except (KeyError, TypeError, ValueError, OSError) as error:
        raise RegistryError(
            f"The records of {name}@{stored.number} in MLflow are damaged ({error!r}). "
            "Restore the registry from a backup, or delete that version in `histovault ui`."
        ) from None


def _read_audit(tags: Mapping[str, str], run_id: str, alive: Set[str]) -> Audit:
    version, audit = _join(tags, AUDIT, run_id)
    record = {"standard": False, "statements": (), "joint": (), **audit.pop("record")}
    record["findings"] = [Finding(*values) for values in record["findings"]]
    record["joint"] = [Joint(*values) for values in record["joint"]]
    record["statements"] = Statements(*record["statements"])
    for name in ("required", "screened", "passed_over"):
        record[name] = [tuple(pair) for pair in record.get(name, ())]
    return Audit(
        run_id=run_id, record=AuditRecord(**record), deleted=run_id not in alive, format=version, **audit
    )


def _keys(tags: Mapping[str, str], kind: str) -> Sequence[str]:
    return [key.removeprefix(kind) for key in tags if key.startswith(kind) and "/" not in key]


def _split(kind: str, key: str, document: Mapping[str, Any]) -> dict[str, str]:
    text = json.dumps({"format": FORMATS[kind], **document}, separators=(",", ":"), default=_plain)
    first, *rest = (text[start : start + TAG_CHARACTERS] for start in range(0, len(text), TAG_CHARACTERS))
    return {**{f"{kind}{key}/{number}": part for number, part in enumerate(rest, 1)}, kind + key: first}


def _join(tags: Mapping[str, str], kind: str, key: str) -> tuple[int, dict[str, Any]]:
    """A record's format, and the rest of it."""
    parts = [tags[kind + key]]
    while part := tags.get(f"{kind}{key}/{len(parts)}"):
        parts.append(part)
    document: dict[str, Any] = json.loads("".join(parts))
    if (found := document.pop("format")) > FORMATS[kind]:
        raise RegistryError(
            f"has registry format {found}, and this reads {FORMATS[kind]}. Upgrade histovault."
        )
    return found, document


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
