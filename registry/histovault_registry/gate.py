"""Whether a version may have an alias, and if not, why and what could help."""

import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from histovault_registry.judging import describe
from histovault_registry.records import Finding, Policy
from histovault_registry.verdict import VALIDATION, Verdict
from histovault_registry.version import Version

MAX_REASONS = 20
MAX_ADJUSTED = 3


class Condition(NamedTuple):
    """One test of a policy, on one target.

    Attributes:
        text: As the policy has it.
        met: Whether it is true.
        values: By field, what the version has, in words.
    """

    text: str
    met: bool
    values: Mapping[str, str]


class Outcome(NamedTuple):
    """Whether one target of a version meets a policy."""

    target: str
    met: bool
    conditions: Sequence[Condition]


def refusal(version: Version, alias: str, policy: Policy | None, outcomes: Sequence[Outcome]) -> str | None:
    """Why a version cannot have an alias. `outcomes` are its targets' under the alias's policy, if any."""
    judgement, asked = version.judgement, _fields(outcomes)
    if policy is None:
        if version.verdict == Verdict.CLEAR:
            return None
        head, reasons = (
            f"{version} is {judgement.summary()}. It is not promoted to '{alias}'.",
            judgement.reasons(),
        )
    else:
        reasons = [*judgement.gaps, *_not_spoken_to(version, asked)]
        if not reasons and all(outcome.met for outcome in outcomes):
            return None
        head = f"{version} is {judgement.summary()}. It does not meet the policy of '{alias}'."
    more = [f"And {len(reasons) - MAX_REASONS} more."] if len(reasons) > MAX_REASONS else []
    conditions = [
        f"{'met    ' if condition.met else 'not met'}  {f'{outcome.target}: ' * (len(outcomes) > 1)}"
        f"{condition.text}  ({', '.join(f'{name} is {value}' for name, value in condition.values.items())})"
        for outcome in outcomes
        for condition in outcome.conditions
    ]
    steps = _next_steps(version, _fields(outcomes, unmet=True) if policy else None)
    return "\n".join(
        [
            head,
            *(f"  {line}" for line in conditions + reasons[:MAX_REASONS] + more),
            *["What could help:"] * bool(steps),
            *(f"  {step}" for step in steps),
            "To promote it all the same, give --accept REASON. The reason is kept with the version.",
        ]
    )


def _fields(outcomes: Sequence[Outcome], unmet: bool = False) -> set[str]:
    conditions = (one for outcome in outcomes for one in outcome.conditions if not (unmet and one.met))
    return {name.casefold() for condition in conditions for name in condition.values}


def _not_spoken_to(version: Version, asked: set[str]) -> list[str]:
    """Leaning on a site, scanner or batch, or failing elsewhere, passes only a policy that names it."""
    reasons = []
    for audit, finding in version.judgement.standing:
        is_site = finding.by in version.sites
        if finding.by == VALIDATION and finding.troubled:
            field, allowed = "external_auroc", "external_auroc" in asked
        elif (is_site or finding.by in audit.record.technical) and finding.verdict == Verdict.CONFOUNDED:
            field = f"verdict.{'site' if is_site else finding.by}"
            allowed = bool(asked & {"verdict", field.casefold(), f"verdict.{finding.by.casefold()}"})
        else:
            continue
        if not allowed:
            reasons.append(f"{describe(audit, finding)} A policy admits that only if it names `{field}`.")
    return reasons


def _next_steps(version: Version, unmet: set[str] | None) -> list[str]:
    """What could change the answer. With a policy, `unmet` has the fields of the conditions that fail."""

    def matters(*fields: str) -> bool:
        return unmet is None or any(name.partition(".")[0] in fields for name in unmet)

    def blocks(finding: Finding) -> bool:
        names = {finding.by.casefold(), *["site"] * (finding.by in version.sites), ""}
        wanted = (name.partition(".") for name in unmet or ())
        return (
            unmet is None
            or finding.by in version.sites
            or any(
                field in ("verdict", "confounded_by", "worst_stratum") and by in names
                for field, _, by in wanted
            )
        )

    judgement, steps = version.judgement, []
    troubled = [f for _, f in judgement.standing if f.troubled and f.by != VALIDATION and blocks(f)]
    troubled.sort(
        key=lambda finding: (finding.by not in version.sites, finding.adjusted_auroc - finding.auroc)
    )
    if leaning := list(dict.fromkeys(f.by for f in troubled if f.verdict == Verdict.CONFOUNDED)):
        options = " ".join(f"--adjust-for {shlex.quote(name)}" for name in leaning[:MAX_ADJUSTED])
        steps.append(f"Train it again with {options}.")
    elif troubled:
        steps.append("Train it on more patients, or audit it on a larger cohort.")
    if any(f.by == VALIDATION and f.verdict == Verdict.CONFOUNDED for _, f in judgement.standing):
        steps.append("Check that cohort's labels and slides, or train on patients from more hospitals.")
    elif unmet is not None and matters("external", "external_auroc"):
        steps.append(
            f"Audit it on an external cohort: histovault audit {shlex.quote(str(version))} --cohort TABLE"
        )
    if (
        judgement.signal is None
        and unmet is not None
        and matters("signal", "joint_auroc")
        and not judgement.gaps
    ):
        steps.append(f"Give it a signal: histovault audit {shlex.quote(str(version))}")
    elif judgement.signal == "unproven" and matters("signal", "joint_auroc"):
        steps.append("Only more patients, or better features, can show that the image adds to the variables.")
    elif judgement.signal == "independent" and leaning and unmet is None and not judgement.gaps:
        steps.append(
            "Its signal is independent. To let that be enough, see `histovault models policy --help`."
        )
    return steps
