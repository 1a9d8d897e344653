"""Model versions, their audits and the gate in front of their aliases."""

import difflib
import getpass
import hashlib
import json
import os
import tempfile
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from histovault_registry import display, gate, names, runs, tags
from histovault_registry.errors import PromotionRefused, RegistryError
from histovault_registry.local import LocalBackend
from histovault_registry.records import Audit, AuditRecord, ModelFacts, Policy, Promotion
from histovault_registry.server import ServerBackend
from histovault_registry.session import unless_it_exists
from histovault_registry.ui import Ui, serve
from histovault_registry.verdict import Verdict
from histovault_registry.version import CHANGED_WEIGHTS, Version
from histovault_registry.weights import DIGEST_FILE, folder_digest

PATIENTS_FILE = "patients.json"
MAX_POLICY_CHARACTERS = 2000


class Inspector(Protocol):
    """What takes a knowledge of saved models or of the query language, which the registry lacks."""

    def facts(self, model_folder: Path) -> ModelFacts:
        """A saved model's facts."""

    def upgraded(self, version: Version, audit: Audit, fetch: Callable[[str, str], Path]) -> AuditRecord:
        """A record of format 1, with what its files add. `fetch` gives a run's file."""

    def outcomes(self, expression: str, versions: Sequence[Version]) -> Sequence[gate.Outcome]:
        """Whether each target of each version meets an expression. One that cannot be read is refused."""


class Registry:
    """The registry of a project: MLflow on SQLite in `folder`, or the server at `server_url`."""

    def __init__(self, folder: Path, server_url: str | None, inspector: Inspector) -> None:
        self.backend = ServerBackend(folder, server_url) if server_url else LocalBackend(folder)
        self._inspector = inspector

    def check(self) -> None:
        """Fail now, not after hours of training, if the registry cannot be written."""
        self.backend.check()

    def versions(self) -> list[Version]:
        """Every version, by name and number. None is clear or promoted without a check of its files."""
        versions = list(map(self._upgraded, self._read()))
        trusted = [i for i, v in enumerate(versions) if v.verdict == Verdict.CLEAR or v.aliases]
        for index, intact in zip(
            trusted, self.backend.all_intact([versions[i] for i in trusted]), strict=True
        ):
            if not intact:
                versions[index] = replace(versions[index], damaged=True)
        return versions

    def versions_using(self, feature_set: str) -> list[Version]:
        """The versions that were trained on a feature set."""
        return [version for version in self.versions() if version.facts.feature_set == feature_set]

    def find(self, reference: str) -> Version:
        """The version `NAME` (its latest), `NAME@NUMBER` or `NAME@ALIAS`, even if its files are damaged."""
        version = self._look_up(reference)
        return version if self.backend.intact(version) else replace(version, damaged=True)

    def resolve(self, reference: str) -> Version:
        """The same, for use: its `folder` holds the very files that were registered."""
        version = self.find(reference)
        if version.damaged:
            raise RegistryError(f"{version} cannot be used. {CHANGED_WEIGHTS}")
        return version

    def patients(self, version: Version) -> dict[str, list[str]]:
        """The patients that a version was trained on, each with their slides."""
        path = self.backend.fetch(version.run_id, PATIENTS_FILE)
        content = path.read_bytes() if path.exists() else b""
        if hashlib.sha256(content).hexdigest() != version.patients_digest:
            raise RegistryError(
                f"The list of the patients of {version} has changed or gone. "
                "Restore it from a backup, or delete that version in `histovault ui`."
            )
        return dict(json.loads(content))

    def audit_folder(self, audit: Audit) -> Path:
        """The files that were recorded with an audit."""
        return self.backend.fetch(audit.run_id, "audit")

    def audit_report(self, audit: Audit) -> Path | None:
        """An audit's report, if it has one."""
        report = self.audit_folder(audit) / display.REPORT_FILE
        return report if report.exists() else None

    def register(
        self, name: str, model_folder: Path, facts: ModelFacts, patients: Mapping[str, Sequence[str]]
    ) -> Version:
        """Copy a saved model into a new run, and then make it the next version of `name` in one step.

        Args:
            name: The model's name.
            model_folder: The saved model.
            facts: What can be asked about it.
            patients: Each patient that it was trained on, with their slides.
        """
        names.check_model_name(name)
        digest = folder_digest(model_folder)
        listed = json.dumps({patient: list(slides) for patient, slides in patients.items()}).encode()
        head = _head(facts, digest, listed)
        with self.backend.writing() as client, tempfile.TemporaryDirectory() as scratch:
            with runs.new_run(client, name, {"mlflow.user": _user()}) as run:
                Path(scratch, PATIENTS_FILE).write_bytes(listed)
                Path(scratch, "model").mkdir()
                runs.write_mlmodel(Path(scratch, "model"), facts, run.run_id, digest)
                client.log_artifacts(run.run_id, scratch)
                client.log_artifacts(run.run_id, str(model_folder), "model/data")
                runs.log_training(client, run.run_id, facts)
            # Training is repeatable, and the same files do not get a second chance under another number.
            failed = {
                audit.run_id: audit for twin in self._twins(digest) for audit in twin.failed_validations
            }
            draft = Version(
                name=name, number=0, run_id="", created_ms=0, files="", audits=[*failed.values()], **head
            )
            own = {key: value for key, value in display.shown_tags(draft).items() if value}
            own |= {tags.SHOWN: display.shown_digest(draft), **tags.facts_tags(**head)}
            for audit in draft.audits:
                own |= tags.audit_tags(audit)
            with unless_it_exists():
                client.create_registered_model(names.to_mlflow(name))
            created = client.create_model_version(
                names.to_mlflow(name),
                f"{run.artifact_uri}/model",
                run.run_id,
                own,
                description=display.description(draft, run.experiment_id),
            )
            version = self.resolve(f"{name}@{created.version}")
            display.show_as_latest(client, version)
        return version

    def record_audit(self, version: Version, record: AuditRecord, folder: Path | None = None) -> Version:
        """Keep an audit as a run of its own, bound to the version's weights.

        Args:
            version: What was audited.
            record: What was found.
            folder: The report and its tables, which are copied.

        Returns:
            The version with its new verdict.
        """
        current = replace(self._look_up(str(version)), weights_digest=version.weights_digest)
        title = f"audit of {version}: {current.with_audit(record).verdict}"
        links = {tags.AUDIT_OF: version.run_id, "mlflow.parentRunId": version.run_id, "mlflow.user": _user()}
        place = names.to_mlflow(version.name), str(version.number)
        with self.backend.writing() as client:
            with runs.new_run(client, title, links) as run:
                if folder is not None:
                    client.log_artifacts(run.run_id, str(folder), "audit")
                runs.log_audit(client, run.run_id, record, version.weights_digest)
                written = tags.audit_tags(current.with_audit(record, run.run_id).audits[-1])
                if current.rebuilt:
                    written |= tags.facts_tags(**self._rebuilt_head(version.run_id))
                for key, value in written.items():
                    client.set_model_version_tag(*place, key, value)
            version = self.find(str(version))
            self._show(client, version)
            if run.run_id in (audit.run_id for audit in version.failed_validations):
                for twin in (one for one in self._twins(version.weights_digest) if str(one) != str(version)):
                    for key, value in tags.audit_tags(version.audits[-1]).items():
                        client.set_model_version_tag(names.to_mlflow(twin.name), str(twin.number), key, value)
                    self._show(client, self._look_up(str(twin)))
        return version

    def promote(self, reference: str, alias: str, accept: str | None = None) -> Version:
        """Point an alias at a version, if it passes the gate or `accept` says why it need not."""
        names.check_alias(alias)
        if accept is not None and not accept.strip():
            raise RegistryError("--accept needs a reason, which is kept with the version. Give one in words.")
        self._look_up(reference)  # a wrong name makes no registry
        with self.backend.writing() as client:
            version, policy = self.find(reference), self.policy(alias)
            if version.damaged:
                raise PromotionRefused(f"{version} cannot be promoted, even with --accept. {CHANGED_WEIGHTS}")
            if accept is None and (refusal := self.refusal(version, alias, policy)):
                raise PromotionRefused(refusal)
            promotion = Promotion(
                alias=alias,
                who=_user(),
                created_ms=runs.now_ms(),
                verdict=version.verdict,
                reason=(accept or "").strip(),
                audits=[audit.run_id for audit in version.audits],
                policy=policy.require if policy else "",
            )
            replaced = [one for one in self._read(version.name) if alias in one.aliases]
            # The history comes first, so that no kill leaves an override without its reason.
            name, number = names.to_mlflow(version.name), str(version.number)
            for key, value in tags.promotion_tags(promotion, uuid.uuid4().hex).items():
                client.set_model_version_tag(name, number, key, value)
            client.set_registered_model_alias(name, alias, number)
            for changed in dict.fromkeys(map(str, [*replaced, version])):
                self._show(client, self._look_up(changed))
        return self._look_up(str(version))

    def refusal(self, version: Version, alias: str, policy: Policy | None) -> str | None:
        """Why the gate, with this policy or none, would keep a version from an alias."""
        outcomes = self._inspector.outcomes(policy.require, [version]) if policy else ()
        return gate.refusal(version, alias, policy, outcomes)

    def policies(self) -> list[Policy]:
        """Every policy that was ever set or removed, the oldest first."""
        return tags.read_policies(self.backend.experiment_tags())

    def policy(self, alias: str) -> Policy | None:
        """What an alias needs now, if that is anything but a clear version."""
        last = {policy.alias: policy for policy in self.policies()}.get(alias)
        return last if last and last.require else None

    def set_policy(self, alias: str, require: str) -> None:
        """Record what an alias needs from now on. An empty expression removes its policy."""
        names.check_alias(alias)
        if len(require) > MAX_POLICY_CHARACTERS:
            raise RegistryError(f"A policy has at most {MAX_POLICY_CHARACTERS:,} characters. Shorten it.")
        if require:
            self._inspector.outcomes(require, [])
        with self.backend.writing() as client:
            after_ms = max((policy.created_ms + 1 for policy in self.policies()), default=0)
            policy = Policy(
                alias=alias, require=require, who=_user(), created_ms=max(runs.now_ms(), after_ms)
            )
            for key, value in tags.policy_tags(policy, uuid.uuid4().hex).items():
                client.set_experiment_tag(runs.experiment_id(client), key, value)

    def serve(self, port: int | None = None) -> Ui:
        """Start MLflow's pages on loopback. With a team's server, only say where they are."""
        local = self.backend if isinstance(self.backend, LocalBackend) else None
        if local is None or os.access(local.database, os.W_OK):
            with self.backend.writing() as client:
                for version in self.versions():
                    self._show(client, version)
        return serve(local, port) if local else Ui(self.backend.address)

    def _twins(self, weights_digest: str) -> list[Version]:
        return [self._upgraded(one) for one in self._read() if one.weights_digest == weights_digest]

    def _show(self, client: Any, version: Version) -> None:
        if version.shown != display.shown_digest(version):
            if self._read(version.name)[-1].number == version.number:
                display.show_as_latest(client, version)
            display.show(client, version)

    def _read(self, name: str | None = None) -> list[Version]:
        stored, audit_runs = self.backend.read(None if name is None else names.to_mlflow(name))
        stored.sort(key=lambda found: (found.name, found.number))
        return [
            tags.read_version(
                found,
                audit_runs,
                names.from_mlflow(found.name),
                self.backend.files(found.run_id),
                self._rebuilt_head,
            )
            for found in stored
            # A team's server holds other people's models too.
            if found.tags
            or (found.in_experiment and self.backend.fetch(found.run_id, PATIENTS_FILE).exists())
        ]

    def _rebuilt_head(self, run_id: str) -> dict[str, Any]:
        digest = self.backend.fetch(run_id, f"model/{DIGEST_FILE}").read_text(encoding="ascii")
        facts = self._inspector.facts(self.backend.fetch(run_id, "model/data"))
        return _head(facts, digest, self.backend.fetch(run_id, PATIENTS_FILE).read_bytes())

    def _upgraded(self, version: Version) -> Version:
        """The version with its audits of format 1 as today's rule needs them."""
        if all(audit.format > 1 for audit in version.audits):
            return version
        audits = [
            replace(audit, record=self._inspector.upgraded(version, audit, self.backend.fetch))
            if audit.format == 1
            else audit
            for audit in version.audits
        ]
        return replace(version, audits=audits)

    def _look_up(self, reference: str) -> Version:
        name, at, which = reference.partition("@")
        versions = self._read(name)
        if not versions:
            known = list(dict.fromkeys(version.name for version in self._read()))
            near = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean '{near[0]}'?" if near else "`histovault models list` shows them all."
            empty = f"The registry at {self.backend.address} has none: check --project, or train one."
            raise RegistryError(f"There is no model '{name}'. {hint if known else empty}")
        if not at or which == "latest":
            return self._upgraded(versions[-1])
        for version in versions:
            if which in (str(version.number), f"v{version.number}", *version.aliases):
                return self._upgraded(version)
        aliases = sorted(alias for version in versions for alias in version.aliases)
        raise RegistryError(
            f"The model '{name}' has no version or alias '{which}'. Its latest version is "
            f"{versions[-1].number}, and its aliases are: {', '.join(aliases) or 'none'}."
        )


def _head(facts: ModelFacts, weights_digest: str, listed_patients: bytes) -> dict[str, Any]:
    """What the tag of a version's facts holds."""
    patients = json.loads(listed_patients)
    return {
        "facts": facts,
        "weights_digest": weights_digest,
        "patients": len(patients),
        "slides": sum(map(len, patients.values())),
        "patients_digest": hashlib.sha256(listed_patients).hexdigest(),
    }


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container may run under a number that has no name
        return "unknown"
