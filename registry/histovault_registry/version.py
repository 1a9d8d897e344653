"""A model version with everything that the registry knows of it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from histovault_registry.judging import Judgement, describe, judge
from histovault_registry.records import Audit, ModelFacts, Promotion
from histovault_registry.verdict import Verdict

log = logging.getLogger("histovault.registry")

CHANGED_WEIGHTS = (
    "Its files have changed or gone since it was registered, so no audit holds for them. "
    "Restore them from a backup, or train it again."
)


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
        judgement = judge(audits, [target.name for target in self.facts.targets], self.lost_records)
        if not self.damaged:
            return judgement
        standing = [pair for pair in judgement.standing if pair[1].verdict != Verdict.CLEAR]
        return Judgement(Verdict.worst(f.verdict for _, f in standing), standing, [CHANGED_WEIGHTS])

    @property
    def verdict(self) -> Verdict:
        """The worst finding of all its audits."""
        return self.judgement.verdict

    @property
    def warnings(self) -> list[str]:
        """What to say wherever the version is listed or used."""
        notes = [*self.facts.cautions, *([CHANGED_WEIGHTS] if self.damaged else [])]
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
            if finding.verdict == Verdict.CONFOUNDED
        }
        return sorted(text for known, text in found if not known and (True, text) not in found)
