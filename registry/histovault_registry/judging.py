"""The rules that turn all the audits of a version into one verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import isnan

from histovault_registry.records import Audit, Finding
from histovault_registry.verdict import Verdict

VISIBLE_GAP = 0.02
"""A smaller fall does not show by itself why a finding is confounded, so its reason is added."""


@dataclass(frozen=True)
class Judgement:
    """A version's verdict, and what it rests on.

    Attributes:
        verdict: The worst of `standing`, and never `clear` while there is a gap.
        standing: The findings that count, each with its audit. One whose run is deleted is not `clear`.
        gaps: What is missing from the evidence, in sentences that name the remedy.
    """

    verdict: Verdict
    standing: Sequence[tuple[Audit, Finding]] = ()
    gaps: Sequence[str] = ()

    def variables(self, verdict: Verdict | None = None) -> list[str]:
        """The variables that were tested, or only those with a finding of this verdict."""
        return sorted({f.by for _, f in self.standing if f.by and verdict in (None, f.verdict)})

    def reasons(self) -> list[str]:
        """Why the version is not clear, the worst first."""
        troubled = [pair for pair in self.standing if pair[1].verdict != Verdict.CLEAR]
        troubled.sort(key=lambda pair: pair[1].verdict != Verdict.CONFOUNDED)
        return [*dict.fromkeys(describe(*pair) for pair in troubled), *self.gaps]

    def summary(self) -> str:
        """The verdict with its variables, in a few words."""
        if self.verdict == Verdict.CLEAR:
            return f"clear of {', '.join(self.variables())}"
        variables = self.variables(self.verdict)
        word = "by" if self.verdict == Verdict.CONFOUNDED else "for"
        return f"{self.verdict} {word} {', '.join(variables)}" if variables else str(self.verdict)


def judge(audits: Sequence[Audit], targets: Sequence[str], lost_records: int = 0) -> Judgement:
    """Judge a version by its audits, the oldest first, and the number of audit runs that have no record."""
    lost = [f"The record of {lost_records} audit(s) was deleted in MLflow. Train the model again."]
    gaps = lost if lost_records else []
    if not audits:
        return Judgement(Verdict.UNAUDITED, gaps=[*gaps, "It has no audit. Run `histovault audit` on it."])
    deciding = [(audit, f) for audit in audits for f in audit.record.findings if not f.same_as]
    standing = list(_standing(audits, deciding))
    gaps += _untested(audits)
    replaced = {run_id for audit in audits if not audit.deleted for run_id in audit.replaces}
    if any(audit.deleted and audit.run_id not in replaced for audit in audits):
        gaps.append("The run of one of its audits was deleted. Restore it in MLflow, or repeat that audit.")
    verdicts = {finding.verdict for _, finding in standing}
    if gaps or not {finding.target for _, finding in standing}.issuperset(targets):
        verdicts.add(Verdict.INCONCLUSIVE)
        gaps = gaps or ["A target has no finding that decides. Audit it by a variable such as site."]
    return Judgement(Verdict.worst(verdicts), standing, gaps)


def describe(audit: Audit, finding: Finding) -> str:
    """One finding in a sentence: the variable, and the AUROC that remains after it."""
    subject = f"{finding.target} ({finding.label})" if finding.label else finding.target
    text = f"{subject} by {finding.by}" if finding.by else subject
    text += f" in {audit.record.cohort or 'an external cohort'}" if audit.record.external else ""
    text += f" is {finding.verdict}"
    if not isnan(finding.adjusted_auroc):
        text += f": {finding.auroc:.3f} overall, {finding.adjusted_auroc:.3f} within its levels"
    if finding.verdict == Verdict.CONFOUNDED and finding.worst_stratum < finding.adjusted_auroc:
        text += f", {finding.worst_stratum:.3f} in the worst"
    explained = (
        finding.verdict == Verdict.CONFOUNDED and finding.auroc - finding.adjusted_auroc >= VISIBLE_GAP
    )
    return f"{text}." if explained else f"{text}. {finding.reason}".rstrip()


def _standing(
    audits: Sequence[Audit], deciding: Sequence[tuple[Audit, Finding]]
) -> Iterator[tuple[Audit, Finding]]:
    clear: dict[tuple[str, str, str], list[int]] = {}
    for audit, finding in deciding:
        if finding.verdict == Verdict.CLEAR and not audit.deleted:
            clear.setdefault((finding.target, finding.label, finding.by), []).append(finding.patients)
    for audit, finding in deciding:
        if finding.verdict == Verdict.CONFOUNDED or (finding.verdict == Verdict.CLEAR and not audit.deleted):
            yield audit, finding
        elif not finding.by:
            if not any(_repeats(later, audit) for later in audits):
                yield audit, finding._replace(verdict=Verdict.INCONCLUSIVE)
        else:
            rivals = clear.get((finding.target, finding.label, finding.by), ())
            # A deleted clear finding needs a repeat on as many patients, and an inconclusive one on more.
            least = finding.patients + (finding.verdict != Verdict.CLEAR)
            if any(patients >= least for patients in rivals):
                continue
            reason = "The run of its audit was deleted." if audit.deleted else finding.reason
            yield audit, finding._replace(verdict=Verdict.INCONCLUSIVE, reason=reason)


def _repeats(later: Audit, audit: Audit) -> bool:
    """Whether a later audit did all that this one set out to do, with no trouble of its own."""
    tested = {(finding.target, finding.by) for finding in later.record.findings}
    return (
        later.created_ms > audit.created_ms
        and not later.deleted
        and later.record.external == audit.record.external
        and later.record.patients >= audit.record.patients
        and all(f.by or f.verdict == Verdict.CLEAR for f in later.record.findings)
        and all((f.target, f.by) in tested for f in audit.record.findings if f.by)
    )


def _untested(audits: Sequence[Audit]) -> list[str]:
    """A narrow audit must not open the gate, nor may another cohort stand in for the training cohort."""
    if all(audit.record.external for audit in audits):
        return ["Its training cohort has no audit. Run `histovault audit` on it without --cohort."]
    anywhere = {(f.target, f.by) for audit in audits for f in audit.record.findings}
    at_home = {(f.target, f.by) for a in audits if not a.record.external for f in a.record.findings}
    missing = {
        column
        for audit in audits
        for target, column in audit.record.required
        if (target, column) not in (anywhere if audit.record.external else at_home)
    }
    if not missing:
        return []
    return [f"It was not tested by {', '.join(sorted(missing))}. Run `histovault audit` on it without --by."]
