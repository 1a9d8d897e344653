"""A model version with everything that the registry knows of it."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from histovault_registry.judging import Judgement, describe, judge
from histovault_registry.records import Audit, AuditRecord, ModelFacts, Promotion, Statements
from histovault_registry.verdict import VALIDATION, Verdict

log = logging.getLogger("histovault.registry")

CHANGED_WEIGHTS = (
    "Its files have changed or gone since it was registered, so no audit holds for them. "
    "Restore them from a backup, or train it again."
)
REBUILT = "Its record was deleted in MLflow, and has been rebuilt from its files. Audit it again."


@dataclass(frozen=True, kw_only=True)
class Version:
    """One version of a model. `str(version)` is `NAME@NUMBER`.

    Attributes:
        name: The model's name.
        number: Counts from 1.
        run_id: The MLflow run that trained it.
        created_ms: When it was registered, since the epoch.
        facts: What it is.
        weights_digest: Of all the saved model's files, when it was registered.
        patients: How many patients it was trained on.
        slides: How many slides they have.
        patients_digest: Identifies the list of those patients and slides.
        files: Where its run's files are on this machine, once `Registry.resolve` has given it.
        aliases: The aliases that point to it.
        audits: The oldest first.
        promotions: The oldest first.
        lost_records: Finished audit runs of this version whose record is gone.
        shown: Identifies what MLflow's pages show of it.
        rebuilt: Whether its own record is gone, so that its facts were read from its files.
        damaged: Whether its files were found to differ from `weights_digest`.
    """

    name: str
    number: int
    run_id: str
    created_ms: int
    facts: ModelFacts
    weights_digest: str
    patients: int
    slides: int
    patients_digest: str
    files: str
    aliases: Sequence[str] = ()
    audits: Sequence[Audit] = ()
    promotions: Sequence[Promotion] = ()
    lost_records: int = 0
    shown: str = ""
    rebuilt: bool = False
    damaged: bool = False

    def __str__(self) -> str:
        return f"{self.name}@{self.number}"

    def __repr__(self) -> str:
        return f"<Version {self}: {self.judgement.summary()}>"

    @property
    def folder(self) -> Path:
        """The saved model."""
        return Path(self.files, "model", "data")

    @cached_property
    def judgement(self) -> Judgement:
        """The verdict, with its reasons."""
        audits = [audit for audit in self.audits if audit.weights_digest == self.weights_digest]
        lost = f"The record of {self.lost_records} audit(s) was deleted in MLflow. Train the model again."
        troubles = [*[lost] * bool(self.lost_records), *[REBUILT] * self.rebuilt]
        judgement = judge(audits, [target.name for target in self.facts.targets], self.facts.leaked, troubles)
        if not self.damaged:
            return judgement
        standing = [pair for pair in judgement.standing if pair[1].troubled]
        return Judgement(Verdict.worst(f.verdict for _, f in standing), standing, [CHANGED_WEIGHTS])

    @property
    def verdict(self) -> Verdict:
        """The worst finding of all its audits."""
        return self.judgement.verdict

    @property
    def signal(self) -> str | None:
        """`independent`, `unproven` or `none`, once it has the standard audit."""
        return self.judgement.signal

    @cached_property
    def sites(self) -> set[str]:
        """The variables of its audits that are sites."""
        return {name for audit in self.audits for name in audit.record.sites}

    @property
    def statements(self) -> Statements:
        """What was stated about its cohort, in training or in an audit."""
        settings = self.facts.settings
        stated = Statements(**{name: settings[name] for name in Statements._fields if name in settings})
        for audit in self.audits:
            stated = stated if audit.record.external else stated.updated(audit.record.statements)
        return stated

    @property
    def synonyms(self) -> list[str]:
        """The columns that were declared the same as a target, in an audit that could clear it."""
        audits = (a for a in self.audits if not a.record.external and (a.record.standard or a.format == 1))
        return sorted(
            {finding.by for audit in audits for finding in audit.record.findings if finding.same_as}
        )

    @property
    def failed_validations(self) -> list[Audit]:
        """The external audits in which it did not hold up."""
        failed = (
            a for a, f in self.judgement.standing if (f.by, f.verdict) == (VALIDATION, Verdict.CONFOUNDED)
        )
        return list({audit.run_id: audit for audit in failed}.values())

    @property
    def overrides(self) -> list[str]:
        """Why it has each alias that the gate would have refused it."""
        last = {promotion.alias: promotion for promotion in self.promotions}
        return [
            f"{last[alias].who} promoted it to '{alias}' with --accept: {last[alias].reason}"
            for alias in self.aliases
            if alias in last and last[alias].reason
        ]

    @property
    def premises(self) -> list[str]:
        """What its verdict takes on trust."""
        stated, judged = self.statements, set(self.judgement.variables())
        synonyms = [name for name in self.synonyms if name not in judged]
        return [
            *["It is stated to come from a single site."] * (stated.single_site and not self.sites),
            *[f"Its sites are stated to be in '{stated.site_column}'."] * bool(stated.site_column),
            *["Each of its slides is stated to be a patient."] * stated.one_slide_per_patient,
            *[f"Left out as the same as the target: {', '.join(synonyms)}."] * bool(synonyms),
        ]

    @property
    def notes(self) -> list[str]:
        """All that belongs beside its verdict, wherever there is room."""
        return list(dict.fromkeys([*self.overrides, *self.warnings, *self.judgement.gaps, *self.premises]))

    def with_audit(self, record: AuditRecord, run_id: str = "") -> "Version":
        """The version as it stands once this audit is recorded."""
        audit = Audit(
            run_id=run_id,
            created_ms=time.time_ns() // 1_000_000,
            record=record,
            weights_digest=self.weights_digest,
            replaces=[audit.run_id for audit in self.audits if audit.deleted],
        )
        return replace(self, audits=[*self.audits, audit], rebuilt=False)

    @property
    def warnings(self) -> list[str]:
        """What to say wherever the version is listed or used."""
        notes = [*self.facts.cautions, *([CHANGED_WEIGHTS] if self.damaged else [])]
        failed = (pair for pair in self.judgement.standing if pair[1].by == VALIDATION)
        notes += dict.fromkeys(describe(*pair) for pair in failed if pair[1].troubled)
        last = {promotion.alias: promotion for promotion in self.promotions}
        for alias in self.aliases if self.verdict != Verdict.CLEAR else ():
            if alias not in last:
                notes.append(f"The alias '{alias}' was set outside the audit gate, and it is {self.verdict}.")
            elif new := self._confounded_since(last[alias]):
                notes.append(f"New since it was promoted to '{alias}': {' '.join(new)}")
            elif last[alias].verdict == Verdict.CLEAR:
                notes.append(f"It was clear when it was promoted to '{alias}', and is {self.verdict} now.")
        return notes

    def log_warnings(self) -> None:
        """Say them."""
        for warning in self.warnings:
            log.warning("%s: %s", self, warning)

    def _confounded_since(self, promotion: Promotion) -> list[str]:
        found = {
            (audit.run_id in promotion.audits, describe(audit, finding))
            for audit, finding in self.judgement.standing
            if finding.verdict == Verdict.CONFOUNDED and finding.by != VALIDATION
        }
        return sorted(text for known, text in found if not known and (True, text) not in found)
