"""The rules that turn a version's audits into one verdict."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from histovault_registry.judging import judge, validation_finding
from histovault_registry.records import Audit
from support.registries import finding, record

BOTH = [("MSI", "site"), ("MSI", "grade")]
SITE, GRADE = finding("site"), finding("grade")
UNSURE, CONFOUNDED = finding("site", "inconclusive"), finding("site", "confounded")
NOTHING_TO_TEST = finding("", "inconclusive", patients=0)


def judged(*records, deleted=(), replaces=(), targets=("MSI",)):
    audits = [
        Audit(
            run_id=str(at),
            created_ms=at,
            record=each,
            weights_digest="",
            deleted=at in deleted,
            replaces=replaces,
        )
        for at, each in enumerate(records)
    ]
    return judge(audits, targets)


CASES = {
    "no audit": ([], "unaudited"),
    "all clear": ([record(SITE, GRADE)], "clear"),
    "the worst finding": ([record(CONFOUNDED, GRADE)], "confounded"),
    "narrow": ([record(SITE, required=BOTH)], "inconclusive"),
    "narrow twice": ([record(SITE, required=BOTH), record(GRADE, required=BOTH)], "clear"),
    "narrow and confounded": ([record(CONFOUNDED, required=BOTH)], "confounded"),
    "later and larger": ([record(CONFOUNDED), record(finding(patients=900))], "confounded"),
    "later same-as": ([record(CONFOUNDED), record(finding(same_as=True), GRADE)], "confounded"),
    "same-as decides nothing": ([record(CONFOUNDED._replace(same_as=True), GRADE)], "clear"),
    "same-as alone": ([record(finding(same_as=True))], "inconclusive"),
    "more patients": ([record(UNSURE), record(finding(patients=101))], "clear"),
    "more patients earlier": ([record(finding(patients=101)), record(UNSURE)], "clear"),
    "another seed": ([record(UNSURE), record(SITE)], "inconclusive"),
    "another variable": ([record(UNSURE), record(finding("grade", patients=900))], "inconclusive"),
    "another class": (
        [record(UNSURE._replace(label="a")), record(finding(patients=900, label="b"))],
        "inconclusive",
    ),
    "a mended analysis": ([record(UNSURE._replace(patients=0)), record(SITE)], "clear"),
    "nothing to test": ([record(NOTHING_TO_TEST)], "inconclusive"),
    "no findings": ([record(required=[], findings=[])], "inconclusive"),
    "something to test later": ([record(NOTHING_TO_TEST), record(SITE)], "clear"),
    "nothing to test elsewhere": ([record(SITE), record(NOTHING_TO_TEST, external=True)], "clear"),
    "not the standard audit": ([record(SITE, standard=False)], "inconclusive"),
    "laxer on more patients": (
        [record(UNSURE), record(finding(patients=900), standard=False)],
        "inconclusive",
    ),
    "laxer and confounded": ([record(SITE), record(CONFOUNDED, standard=False)], "confounded"),
    "screened": ([record(SITE, required=BOTH, screened=BOTH[1:])], "clear"),
    "by an earlier rule": ([record(CONFOUNDED, outdated=True), record(SITE)], "clear"),
    "by an earlier rule, on another column": (
        [record(CONFOUNDED, outdated=True), record(GRADE)],
        "confounded",
    ),
    "by an earlier rule, and now same-as": (
        [record(CONFOUNDED, outdated=True), record(finding(same_as=True), GRADE)],
        "confounded",
    ),
    "external only": ([record(SITE, GRADE, external=True)], "inconclusive"),
    "external is no stand-in": ([record(GRADE, required=BOTH), record(SITE, external=True)], "inconclusive"),
    "narrow external": ([record(SITE, GRADE), record(SITE, required=BOTH, external=True)], "clear"),
    "confounded elsewhere": ([record(SITE), record(CONFOUNDED, external=True)], "confounded"),
}


@pytest.mark.parametrize(("records", "verdict"), CASES.values(), ids=CASES)
def test_verdict(records, verdict):
    judgement = judged(*records)
    assert judgement.verdict == verdict
    assert bool(judgement.reasons()) == (verdict != "clear")


def test_displays_name_the_variables_and_what_remains():
    assert judged(record(SITE, GRADE)).summary() == "clear of grade, site"
    assert "not tested by grade" in judged(record(SITE, required=BOTH)).reasons()[0]
    caught = judged(record(GRADE, finding("TP53", "confounded", auroc=0.873, adjusted_auroc=0.799)))
    assert caught.summary() == "confounded by TP53"
    assert caught.reasons() == ["MSI by TP53 is confounded: 0.873 overall, 0.799 within its levels."]
    shifted = finding("site", "confounded", auroc=0.857, adjusted_auroc=0.861, reason="It moves scores.")
    assert judged(record(shifted)).reasons()[0].endswith("0.861 within its levels. It moves scores.")


def test_every_target_needs_a_finding():
    assert judged(record(SITE), targets=["MSI", "BRAF"]).verdict == "inconclusive"


def test_a_deleted_audit_is_made_good_only_by_one_made_afterwards():
    twice = record(SITE), record(SITE)
    assert judged(*twice, deleted=[0]).verdict == "inconclusive"
    assert judged(*twice, deleted=[0], replaces=["0"]).verdict == "clear"
    assert judged(record(SITE, GRADE), record(SITE), deleted=[0], replaces=["0"]).verdict == "inconclusive"
    assert judged(record(UNSURE), record(SITE), deleted=[0], replaces=["0"]).verdict == "inconclusive"
    assert judged(record(CONFOUNDED), record(SITE), deleted=[0], replaces=["0"]).verdict == "confounded"


findings = st.builds(
    finding,
    st.sampled_from(["site", "grade"]),
    st.sampled_from(["clear", "clear", "clear", "inconclusive", "confounded"]),
    patients=st.integers(1, 3),
    same_as=st.sampled_from([False, False, True]),
)
records = st.builds(
    lambda own, external: record(*own, external=external),
    st.lists(findings, min_size=1, max_size=2),
    st.booleans(),
)


@given(st.lists(records, min_size=1, max_size=4), st.sets(st.integers(0, 3)))
def test_nothing_hides_confounding_and_no_deletion_leaves_clear(history, deleted):
    verdict = judged(*history, deleted=deleted).verdict
    assert (verdict == "confounded") == any(each.verdict == "confounded" for each in history)
    if deleted & set(range(len(history))):
        assert verdict != "clear"


@pytest.mark.parametrize(
    ("patients", "found", "verdict"),
    [
        (500, (0.85, 0.81, 0.88), "clear"),
        (500, (0.70, 0.65, 0.75), "confounded"),
        (40, (0.76, 0.55, 0.90), "clear"),
        (12, (0.50, 0.20, 0.80), "inconclusive"),
        (12, (0.05, 0.01, 0.30), "confounded"),
    ],
)
def test_external_validation_of_a_model_of_0_91(patients, found, verdict):
    assert validation_finding("MSI", patients, found, (0.91, 0.88, 0.93), "AUROC").verdict == verdict
