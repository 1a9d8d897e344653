"""The rules that turn all the audits of a version into one verdict."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import isnan, nan

from histovault_registry.records import Audit, AuditRecord, Finding, Joint
from histovault_registry.verdict import SIGNALS, VALIDATION, Verdict, headline, worst_signal

VISIBLE_GAP = 0.02
"""A smaller fall does not show by itself why a finding is confounded, so its reason is added."""
EXTERNAL_DROP = 0.10
MIN_PATIENTS_TO_FAIL = 30
"""A failure stands for good, so a pilot of a few patients cannot give one by a mere drop."""
NO_SITE = (
    "It was not tested by site. Give the patients' hospitals in a column `site`, or name their column with "
    "--site-column, or state that there is only one with --single-site."
)
LONE_SLIDES = (
    "Its table names no patients, so one patient's slides may lie on both sides of a split. Train it with a "
    "column of patients, or state that each slide is one with --one-slide-per-patient."
)
SPLIT_PATIENTS = (
    "It took two ids of one patient for two patients, who may lie on both sides of a split. "
    "Train it again, with one id for each patient."
)
NOT_STANDARD = (
    "Its training cohort lacks the standard audit. Run `histovault audit` on it with the default settings "
    "and without --by."
)
LEAKED = (
    "It builds on a model that saw its test patients, so its own figures prove nothing. "
    "Audit it on unseen patients, with `histovault audit --cohort`."
)


@dataclass(frozen=True)
class Judgement:
    """A version's verdict, and what it rests on.

    Attributes:
        verdict: The worst of `standing`, and never `clear` while there is a gap.
        standing: The findings that count, each with its audit. One whose run is deleted is not `clear`,
            and one that is `clear` in any but the standard audit has its figures and no verdict.
        gaps: What is missing from the evidence, in sentences that name the remedy. No policy admits any.
        joint: For each target, the worst of its tests against all variables together.
    """

    verdict: Verdict
    standing: Sequence[tuple[Audit, Finding]] = ()
    gaps: Sequence[str] = ()
    joint: Mapping[str, Joint] = field(default_factory=dict)

    @property
    def signal(self) -> str | None:
        """The worst of its targets' signals."""
        return worst_signal(joint.signal for joint in self.joint.values())

    def variables(self, verdict: Verdict | None = None) -> list[str]:
        """The variables that were tested, or only those with a finding of this verdict."""
        return sorted({f.by for _, f in self.standing if verdict in (None, f.verdict)})

    def reasons(self) -> list[str]:
        """Why the version is not clear, the worst first."""
        troubled = [pair for pair in self.standing if pair[1].troubled]
        troubled.sort(key=lambda pair: pair[1].verdict != Verdict.CONFOUNDED)
        return [*dict.fromkeys(describe(*pair) for pair in troubled), *self.gaps]

    def summary(self) -> str:
        """The verdict with its variables and the signal, in a few words."""
        return headline(self.verdict, self.variables(self.verdict), self.signal)


def judge(
    audits: Sequence[Audit], targets: Sequence[str], leaked: bool = False, troubles: Sequence[str] = ()
) -> Judgement:
    """Judge a version by its audits, the oldest first. `troubles` are what is wrong with its records."""
    if not audits:
        return Judgement(
            Verdict.UNAUDITED, gaps=[*troubles, "It has no audit. Run `histovault audit` on it."]
        )
    clearing = [audit.record for audit in audits if audit.record.standard and not audit.deleted]
    standing = list(_standing(audits, clearing))
    gaps = [*troubles, *_deletions(audits), *_untested(audits, clearing)]
    passed = {
        f.target for record in clearing for f in record.findings if (f.by, f.verdict) == (VALIDATION, "clear")
    }
    if leaked and not passed.issuperset(targets):
        gaps.append(LEAKED)
    if not gaps and not {f.target for _, f in standing if f.verdict and f.by != VALIDATION}.issuperset(
        targets
    ):
        gaps.append("A target has no finding that decides. Audit it by a variable such as site.")
    verdict = Verdict.worst([*(finding.verdict for _, finding in standing), *["inconclusive"] * bool(gaps)])
    return Judgement(verdict, standing, gaps, _joint(audits, standing, external=leaked))


def validation_finding(
    target: str, patients: int, found: Sequence[float], trained: Sequence[float] | None, metric: str
) -> Finding:
    """Whether a model holds up on new patients.

    `found` is their AUROC with the ends of its interval, and `trained` that of cross-validation.
    A version that has leaked has none to be held to.
    """
    (auroc, low, high), (expected, expected_low, *_) = found, trained or (nan, nan)
    figure = (
        f"On {patients:,} new patients the {metric} is {auroc:.2f} (95% interval {low:.2f} to {high:.2f})"
    )
    if high < 0.5:
        verdict, reason = "confounded", f"{figure}, which is below chance."
    elif high < expected_low and auroc <= expected - EXTERNAL_DROP and patients >= MIN_PATIENTS_TO_FAIL:
        verdict, reason = "confounded", f"{figure}, against {expected:.2f} in training."
    elif not low > 0.5:
        verdict, reason = "inconclusive", f"{figure}, which is not shown to beat chance."
    else:
        verdict, reason = "clear", f"{figure}."
    return Finding(target, VALIDATION, verdict, patients, auroc, reason=reason)


def describe(audit: Audit, finding: Finding) -> str:
    """One finding in a sentence: the variable, and the AUROC that remains after it."""
    subject = f"{finding.target} ({finding.label})" if finding.label else finding.target
    place = f" in {audit.record.cohort or 'an external cohort'}" if audit.record.external else ""
    if finding.by == VALIDATION:
        outcome = "failed" if finding.verdict == Verdict.CONFOUNDED else "did not pass"
        return f"{subject} {outcome} {VALIDATION}{place}. {finding.reason}"
    text = f"{subject} by {finding.by}{place} is {finding.verdict}"
    if not isnan(finding.adjusted_auroc):
        text += f": {finding.auroc:.3f} overall, {finding.adjusted_auroc:.3f} within its levels"
    if finding.verdict == Verdict.CONFOUNDED and finding.worst_stratum < min(
        finding.adjusted_auroc, finding.auroc
    ):
        worst = f"where it is {finding.worst_level}" if finding.worst_level else "in the worst"
        text += f", {finding.worst_stratum:.3f} {worst}"
    explained = (
        finding.verdict == Verdict.CONFOUNDED and finding.auroc - finding.adjusted_auroc >= VISIBLE_GAP
    )
    return f"{text}." if explained else f"{text}. {finding.reason}".rstrip()


def _standing(audits: Sequence[Audit], clearing: Sequence[AuditRecord]) -> Iterator[tuple[Audit, Finding]]:
    clear: dict[tuple[str, str, str], int] = {}
    retested: set[tuple[str, str]] = set()
    excused = {
        (f.target, f.by) for record in clearing for f in record.findings if f.same_as and not record.external
    }
    for record in clearing:
        for finding in _deciding(record):
            if finding.verdict == Verdict.CLEAR:
                key = finding.target, finding.label, finding.by
                clear[key] = max(clear.get(key, 0), finding.patients)
        if not record.external and not record.outdated:
            retested |= {
                *record.passed_over,
                *((finding.target, finding.by) for finding in _deciding(record)),
            }
    for audit in audits:
        record = audit.record
        for finding in _deciding(record):
            if record.outdated and (finding.target, finding.by) in retested:
                continue
            is_clear = finding.verdict == Verdict.CLEAR
            if finding.verdict == Verdict.CONFOUNDED:
                yield audit, finding
            elif (finding.target, finding.by) in excused:
                continue
            elif is_clear and not audit.deleted:
                yield audit, finding if record.standard else finding._replace(verdict="")
            # A deleted clear finding needs a repeat on as many patients, and an inconclusive one on more.
            elif clear.get((finding.target, finding.label, finding.by), -1) < finding.patients + (
                not is_clear
            ):
                reason = "The run of its audit was deleted." if audit.deleted else finding.reason
                yield audit, finding._replace(verdict=Verdict.INCONCLUSIVE, reason=reason)


def _deciding(record: AuditRecord) -> Iterator[Finding]:
    yield from (finding for finding in record.findings if finding.by and not finding.same_as)
    yield from (Finding(target, by, "clear", record.patients) for target, by in record.screened)


def _deletions(audits: Sequence[Audit]) -> list[str]:
    replaced = {run_id for audit in audits if not audit.deleted for run_id in audit.replaces}
    if any(audit.deleted and audit.run_id not in replaced for audit in audits):
        return ["The run of one of its audits was deleted. Restore it in MLflow, or repeat that audit."]
    return []


def _untested(audits: Sequence[Audit], clearing: Sequence[AuditRecord]) -> list[str]:
    """No other audit may stand in for the standard one of the training cohort, nor leave a column out."""
    at_home = [record for record in clearing if not record.external]
    if not at_home:
        return [NOT_STANDARD]
    # A finding without a variable says what its audit lacked. One audit that lacked nothing is enough.
    lacking = min(([f.reason for f in record.findings if not f.by] for record in reversed(at_home)), key=len)

    def covered(records: Sequence[AuditRecord]) -> set[tuple[str, str]]:
        found = ((finding.target, finding.by) for record in records for finding in record.findings)
        return {*found, *(pair for record in records for pair in (*record.screened, *record.passed_over))}

    pairs = {False: covered(at_home), True: covered([audit.record for audit in audits])}
    missing = {
        column
        for audit in audits
        for target, column in audit.record.required
        if (target, column) not in pairs[audit.record.external]
    }
    remedy = "Run `histovault audit` on it, with the table that has them and without --by."
    return [
        *dict.fromkeys(lacking),
        *[f"It was not tested by {', '.join(sorted(missing))}. {remedy}"] * bool(missing),
    ]


def _joint(
    audits: Sequence[Audit], standing: Sequence[tuple[Audit, Finding]], external: bool
) -> dict[str, Joint]:
    """From the training cohort, which is the largest, unless that has leaked."""
    own = [audit for audit in audits if audit.record.external == external]
    known = {joint.target for a in own if a.record.standard and not a.deleted for joint in a.record.joint}
    excused = {f.by for a in own if a.record.standard for f in a.record.findings if f.same_as}
    excused -= {finding.by for _, finding in standing}
    tests = [joint for audit in own for joint in audit.record.joint if joint.target in known]
    tests = [joint for joint in tests if excused.isdisjoint(joint.variables)]
    tests.sort(key=lambda joint: (list(SIGNALS).index(joint.signal), len(joint.variables)))
    return {joint.target: joint for joint in tests}
