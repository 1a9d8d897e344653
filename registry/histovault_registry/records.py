"""What the registry keeps about a version, its audits and its promotions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import nan
from typing import Any, NamedTuple

from histovault_registry.verdict import Verdict


@dataclass(frozen=True)
class TargetFacts:
    """One thing that a model predicts.

    Attributes:
        name: The cohort column.
        task: `binary`, `multiclass` or `survival`.
        metrics: `auroc` or `c_index` as the mean over the folds, and any others. The ends of a metric's
            95% interval are `NAME_low` and `NAME_high`.
        positive: The positive class of a binary target.
    """

    name: str
    task: str
    metrics: Mapping[str, float]
    positive: str = ""


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    """What can be asked about a version without opening it.

    Attributes:
        targets: What it predicts.
        aggregator: The aggregator's name.
        encoder: The encoder's name, or `unknown`.
        licence: The encoder's terms, where they are known.
        feature_set: The name of the feature set that it was trained on.
        cohort_digest: Identifies the training cohort.
        settings: Seed, folds and whatever else shaped the training. MLflow shows them as parameters.
        packages: The version of each package that the model needs besides histovault.
        parent: What it was fine-tuned from: `NAME@VERSION`, or a checkpoint's file name.
        cautions: Sentences to show wherever the version is used, such as a flag for leaked pretraining.
    """

    targets: Sequence[TargetFacts]
    aggregator: str
    encoder: str
    licence: str = ""
    feature_set: str
    cohort_digest: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    packages: Mapping[str, str] = field(default_factory=dict)
    parent: str = ""
    cautions: Sequence[str] = ()

    @property
    def leaked(self) -> bool:
        """Whether it builds on a model that saw its test patients. Release 0.1 kept only the caution."""
        return bool(self.settings.get("pretraining_overlap", self.cautions))


class Finding(NamedTuple):
    """What one audit found for one target and one possible confounder.

    For survival, each AUROC is a concordance. What is undefined is NaN.

    Attributes:
        target: The target's name, as in `TargetFacts`.
        by: The confounder's column. Empty for a finding about the whole audit, such as "nothing to test".
        verdict: `clear`, `inconclusive` or `confounded`.
        patients: How many patients it rests on, and 0 if it could not be computed.
        auroc: Pooled.
        adjusted_auroc: Among patients with the same level of `by`.
        worst_stratum: The lowest AUROC among the strata that are large enough to judge.
        unjudged_strata: How many strata are too small to judge, or have one class.
        gain: The model's AUROC less that of a model of `by` alone.
        q: Of the test of score dependence.
        reason: Why, in a sentence.
        label: The class that was set against the rest, for a multi-class target.
        same_as: The user declared `by` a near-synonym of the target, so the finding decides nothing.
        worst_level: The stratum that has `worst_stratum`.
        worst_unjudged: The lowest AUROC among the strata that are too small to judge.
        worst_unjudged_level: The stratum that has it.
    """

    target: str
    by: str
    verdict: str
    patients: int
    auroc: float = nan
    adjusted_auroc: float = nan
    worst_stratum: float = nan
    unjudged_strata: int = 0
    gain: float = nan
    q: float = nan
    reason: str = ""
    label: str = ""
    same_as: bool = False
    worst_level: str = ""
    worst_unjudged: float = nan
    worst_unjudged_level: str = ""

    @property
    def troubled(self) -> bool:
        """Whether it keeps a version from being clear."""
        return self.verdict in (Verdict.INCONCLUSIVE, Verdict.CONFOUNDED)


class Joint(NamedTuple):
    """One target's test against all its variables together.

    Attributes:
        target: The target's name.
        signal: `independent`, `unproven` or `none`.
        variables: What was held fixed.
        joint_auroc: Between patients who are alike in all of them.
        p: One-sided, that the scores tell nothing of the label beyond them.
        known_auroc: Of the variables alone, cross-validated.
        combined_auroc: Of the variables with the score, cross-validated.
    """

    target: str
    signal: str
    variables: Sequence[str] = ()
    joint_auroc: float = nan
    p: float = nan
    known_auroc: float = nan
    combined_auroc: float = nan


class Statements(NamedTuple):
    """What a user has stated about a training cohort, where its table does not tell.

    Attributes:
        site_column: The column of hospitals.
        single_site: All its patients come from one hospital.
        one_slide_per_patient: No two of its slides are one patient's.
    """

    site_column: str = ""
    single_site: bool = False
    one_slide_per_patient: bool = False

    def updated(self, later: "Statements") -> "Statements":
        """With what was stated later."""
        return self._replace(**{name: value for name, value in later._asdict().items() if value})


@dataclass(frozen=True, kw_only=True)
class AuditRecord:
    """The result of one audit of a version.

    Attributes:
        findings: One for each target and confounder.
        required: The (target, column) pairs that the standard audit of this cohort covers, whatever this
            audit did test. The version is not clear until each is covered.
        screened: The pairs in which a rank test found nothing, and which have no finding.
        passed_over: The pairs that it looked at, and had a reason not to judge.
        standard: Whether it is the standard audit. No other can clear anything.
        outdated: Whether release 0.1 made it in the usual way, so that the standard audit replaces it.
        sites: The variables that are sites.
        technical: Those that are sites, scanners or batches.
        statements: What the user had stated.
        joint: For each target, the test against all the variables together.
        cohort: What to call the cohort, such as its file's name.
        cohort_digest: Identifies the cohort.
        external: Whether its patients are new to the model.
        patients: How many were scored.
        auroc: Each target's AUROC, or concordance, over all of them.
        settings: Thresholds, permutations and seed.
    """

    findings: Sequence[Finding]
    required: Sequence[tuple[str, str]]
    screened: Sequence[tuple[str, str]] = ()
    passed_over: Sequence[tuple[str, str]] = ()
    standard: bool = True
    outdated: bool = False
    sites: Sequence[str] = ()
    technical: Sequence[str] = ()
    statements: Statements = field(default_factory=Statements)
    joint: Sequence[Joint] = ()
    cohort: str = ""
    cohort_digest: str = ""
    external: bool = False
    patients: int = 0
    auroc: Mapping[str, float] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def verdict(self) -> Verdict:
        """The worst finding that decides."""
        return Verdict.worst(finding.verdict for finding in self.findings if not finding.same_as)


@dataclass(frozen=True, kw_only=True)
class Audit:
    """An audit as the registry holds it.

    Attributes:
        run_id: Its MLflow run.
        created_ms: When it was recorded, since the epoch.
        record: What it found.
        weights_digest: The weights that it judged.
        replaces: The audits that had already been deleted when it was made.
        deleted: Whether its run, and so its evidence, is gone.
        format: That of its stored record. In format 1, only its files tell whether it is standard.
    """

    run_id: str
    created_ms: int
    record: AuditRecord
    weights_digest: str
    replaces: Sequence[str] = ()
    deleted: bool = False
    format: int = 2


@dataclass(frozen=True, kw_only=True)
class Promotion:
    """Who gave a version an alias, when, and what was known then.

    Attributes:
        alias: The alias.
        who: The user's login name.
        created_ms: When, since the epoch.
        verdict: The version's verdict then.
        reason: Why the gate was overridden. Empty if the version passed it.
        audits: The runs of the audits that it had then.
        policy: What the alias required then. Empty if it had no policy.
    """

    alias: str
    who: str
    created_ms: int
    verdict: str
    reason: str = ""
    audits: Sequence[str] = ()
    policy: str = ""


@dataclass(frozen=True, kw_only=True)
class Policy:
    """What an alias needs, and who said so when.

    Attributes:
        alias: The alias, for every model of the registry.
        require: An expression over the fields of the list of models. Empty where a policy was removed.
        who: The user's login name.
        created_ms: When, since the epoch.
    """

    alias: str
    require: str
    who: str
    created_ms: int
