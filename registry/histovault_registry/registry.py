"""Model versions, their audits and the gate in front of their aliases."""

import difflib
import getpass
import hashlib
import json
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from histovault_registry import names, runs, tags
from histovault_registry.errors import PromotionRefused, RegistryError
from histovault_registry.local import LocalBackend
from histovault_registry.records import Audit, AuditRecord, ModelFacts, Promotion
from histovault_registry.server import ServerBackend
from histovault_registry.session import unless_it_exists
from histovault_registry.ui import Ui, serve
from histovault_registry.verdict import Verdict
from histovault_registry.version import CHANGED_WEIGHTS, Version
from histovault_registry.weights import folder_digest

PATIENTS_FILE = "patients.json"
REPORT_FILE = "report.html"
MOST_DESCRIPTION_CHARACTERS = 5000
MOST_REASONS = 20


class Registry:
    """The registry of a project: MLflow on SQLite in `folder`, or the server at `server_url`."""

    def __init__(self, folder: Path, server_url: str | None = None) -> None:
        self.backend = ServerBackend(folder, server_url) if server_url else LocalBackend(folder)

    def check(self) -> None:
        """Fail now, not after hours of training, if the registry cannot be reached."""
        self.backend.read("")

    def versions(self) -> list[Version]:
        """Every version, by name and number. None is clear or promoted without a check of its files."""
        versions = self._read()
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
        report = self.audit_folder(audit) / REPORT_FILE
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
        version_tags = tags.facts_tags(
            facts,
            weights_digest=digest,
            patients=len(patients),
            slides=sum(map(len, patients.values())),
            patients_digest=hashlib.sha256(listed).hexdigest(),
        )
        with self.backend.writing() as client, tempfile.TemporaryDirectory() as scratch:
            with runs.new_run(client, name, {"mlflow.user": _user()}) as run:
                Path(scratch, PATIENTS_FILE).write_bytes(listed)
                Path(scratch, "model").mkdir()
                runs.write_mlmodel(Path(scratch, "model"), facts, run.run_id, digest)
                client.log_artifacts(run.run_id, scratch)
                client.log_artifacts(run.run_id, str(model_folder), "model/data")
                runs.log_training(client, run.run_id, facts)
            with unless_it_exists():
                client.create_registered_model(names.to_mlflow(name))
            source = f"{run.artifact_uri}/model"
            created = client.create_model_version(names.to_mlflow(name), source, run.run_id, version_tags)
        return self.resolve(f"{name}@{created.version}")

    def record_audit(self, version: Version, record: AuditRecord, folder: Path | None = None) -> Version:
        """Keep an audit as a run of its own, bound to the version's weights.

        Args:
            version: What was audited.
            record: What was found.
            folder: The report and its tables, which are copied.

        Returns:
            The version with its new verdict.
        """
        deleted = [audit.run_id for audit in self._look_up(str(version)).audits if audit.deleted]
        title = f"audit of {version}: {record.verdict}"
        links = {tags.AUDIT_OF: version.run_id, "mlflow.parentRunId": version.run_id, "mlflow.user": _user()}
        place = names.to_mlflow(version.name), str(version.number)
        with self.backend.writing() as client:
            with runs.new_run(client, title, links) as run:
                if folder is not None:
                    client.log_artifacts(run.run_id, str(folder), "audit")
                runs.log_audit(client, run.run_id, record, version.weights_digest)
                audit = Audit(
                    run_id=run.run_id,
                    created_ms=runs.now_ms(),
                    record=record,
                    weights_digest=version.weights_digest,
                    replaces=deleted,
                )
                for key, value in tags.audit_tags(audit).items():
                    client.set_model_version_tag(*place, key, value)
            page = f"#/experiments/{run.experiment_id}/runs/{run.run_id}/artifacts/audit/{REPORT_FILE}"
            link = f"- [Audit of {record.patients} patients: {record.verdict}]({page})"
            description = f"{client.get_model_version(*place).description or ''}\n{link}".lstrip()
            if len(description) <= MOST_DESCRIPTION_CHARACTERS:
                client.update_model_version(*place, description)
        return self.find(str(version))

    def promote(self, reference: str, alias: str, accept: str | None = None) -> Version:
        """Point an alias at a version, if it is clear or `accept` says why it need not be."""
        names.check_alias(alias)
        if accept is not None and not accept.strip():
            raise RegistryError("--accept needs a reason, which is kept with the version. Give one in words.")
        self._look_up(reference)  # a wrong name makes no registry
        with self.backend.writing() as client:
            version = self.find(reference)
            if version.damaged:
                raise PromotionRefused(f"{version} cannot be promoted, even with --accept. {CHANGED_WEIGHTS}")
            if version.verdict != Verdict.CLEAR and accept is None:
                raise PromotionRefused(_refusal(version, alias))
            promotion = Promotion(
                alias=alias,
                who=_user(),
                created_ms=runs.now_ms(),
                verdict=version.verdict,
                reason=(accept or "").strip(),
                audits=[audit.run_id for audit in version.audits],
            )
            # The history comes first, so that no kill leaves an override without its reason.
            name, number = names.to_mlflow(version.name), str(version.number)
            for key, value in tags.promotion_tags(promotion, uuid.uuid4().hex).items():
                client.set_model_version_tag(name, number, key, value)
            client.set_registered_model_alias(name, alias, number)
        return self._look_up(str(version))

    def serve(self, port: int | None = None) -> Ui:
        """Start MLflow's pages on loopback. With a team's server, only say where they are."""
        if isinstance(self.backend, LocalBackend):
            return serve(self.backend, port)
        self.check()
        return Ui(self.backend.address)

    def _read(self, name: str | None = None) -> list[Version]:
        stored, audit_runs = self.backend.read(None if name is None else names.to_mlflow(name))
        stored.sort(key=lambda found: (found.name, found.number))
        return [
            tags.read_version(
                found, audit_runs, names.from_mlflow(found.name), self.backend.files(found.run_id)
            )
            for found in stored
            if tags.FACTS in found.tags  # a team's server holds other people's models too
        ]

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
            return versions[-1]
        for version in versions:
            if which in (str(version.number), f"v{version.number}", *version.aliases):
                return version
        aliases = sorted(alias for version in versions for alias in version.aliases)
        raise RegistryError(
            f"The model '{name}' has no version or alias '{which}'. Its latest version is "
            f"{versions[-1].number}, and its aliases are: {', '.join(aliases) or 'none'}."
        )


def _refusal(version: Version, alias: str) -> str:
    reasons = version.judgement.reasons()
    more = [f"And {len(reasons) - MOST_REASONS} more."] if len(reasons) > MOST_REASONS else []
    return "\n".join(
        [
            f"{version} is {version.judgement.summary()}, so it is not promoted to '{alias}'.",
            *(f"  {reason}" for reason in reasons[:MOST_REASONS] + more),
            "To promote it all the same, give --accept REASON. The reason is kept with the version.",
        ]
    )


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container may run under a number that has no name
        return "unknown"
