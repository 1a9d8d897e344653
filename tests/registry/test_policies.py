"""A lab's own gate, and what MLflow's pages show."""

import getpass

import pytest

from histovault import InputError, PromotionRefused
from histovault_registry.records import Joint, TargetFacts
from support.registries import finding, record, register

POLICY = "signal == 'independent' and verdict.site == 'clear' and external_auroc > 0.75"
SITE, TP53 = finding("Medical Center"), finding("TP53", "confounded", auroc=0.873, adjusted_auroc=0.799)


def audited(registry, *findings, signal="independent", name="m", **facts):
    joint = [Joint("MSI", signal, ["TP53"], 0.7)]
    return registry.record_audit(
        register(registry, name), record(*findings, joint=joint, sites=[SITE.by], **facts)
    )


def validated(registry, version, auroc, verdict="clear"):
    found = finding("external validation", verdict, auroc=auroc)
    return registry.record_audit(version, record(found, external=True, auroc={"MSI": auroc}, required=[]))


def test_a_policy_is_kept_with_who_and_when_and_admits_what_meets_it(cli, project, registry):
    version = audited(registry, SITE, TP53)
    assert cli("models", "promote", "m", "production").status == 3
    assert cli("models", "policy", "production", "--require", POLICY).status == 0
    (kept,) = cli("models", "policy", "production", "--json").json["policies"]
    assert (kept["require"], kept["who"], kept["current"]) == (POLICY, getpass.getuser(), True) and kept[
        "time"
    ]

    refused = cli("models", "promote", "m", "production")
    lines = [" ".join(line.split()) for line in refused.err.splitlines()]
    assert refused.status == 3 and lines[1:4] == [
        "met signal == 'independent' (signal is independent)",
        "met verdict.site == 'clear' (verdict.site is clear)",
        "not met external_auroc > 0.75 (external_auroc is missing)",
    ]
    assert "histovault audit m@1 --cohort" in refused.err and "--adjust-for" not in refused.err

    validated(registry, version, 0.8)
    (promotion,) = project.promote("m", "production").promotions
    assert (promotion.policy, promotion.reason, promotion.verdict) == (POLICY, "", "confounded")
    assert cli("models", "promote", "m", "staging").status == 3

    removed = cli("models", "policy", "production", "--remove")
    assert "has no policy" in removed.out and "m@1 keeps the alias" in removed.err
    assert project.policy()["current"].tolist() == [False, False]
    assert cli("models", "promote", "m", "production").status == 3


def test_a_policy_can_refuse_a_clear_version_and_accept_overrides_it(project, registry):
    audited(registry, SITE, signal="unproven")
    project.policy("production", "signal == 'independent'")
    with pytest.raises(PromotionRefused, match="signal is unproven"):
        project.promote("m", "production")
    assert project.promote("m", "production", accept="a pilot").overrides[0].endswith("a pilot")


def test_no_policy_admits_what_lacks_the_standard_audit_or_has_changed(project, registry):
    project.policy("any", "auroc > 0")
    register(registry, "unaudited"), audited(registry, SITE, name="lax", standard=False)
    (audited(registry, SITE, name="changed").folder / "weights.safetensors").write_bytes(b"other")
    for name, words in {"unaudited": "no audit", "lax": "standard audit", "changed": "have changed"}.items():
        with pytest.raises(PromotionRefused, match=words):
            project.promote(name, "any")


def test_a_policy_admits_a_site_effect_or_a_failure_elsewhere_only_by_name(project, registry):
    audited(registry, SITE._replace(verdict="confounded"), name="leans")
    validated(registry, audited(registry, SITE, name="fails"), 0.6, "confounded")
    project.policy("research", "signal == 'independent'")
    for name, words in {"leans": "--adjust-for 'Medical Center'", "fails": "names `external_auroc`"}.items():
        with pytest.raises(PromotionRefused, match=words):
            project.promote(name, "research")
    project.policy("research", "verdict.site != 'unaudited' and (not external or external_auroc > 0.55)")
    assert [project.promote(name, "research").verdict for name in ("leans", "fails")] == ["confounded"] * 2


def test_a_scanner_needs_naming_too(project, registry):
    audited(registry, SITE, finding("scanner", "confounded"), technical=["scanner"])
    project.policy("research", "verdict.site == 'clear' and gain.scanner is missing")
    with pytest.raises(PromotionRefused, match=r"names `verdict\.scanner`"):
        project.promote("m", "research")


def test_a_variable_that_no_version_has_is_pointed_out(cli, registry):
    audited(registry, SITE)
    assert "audited by 'stie'" in cli("models", "policy", "best", "--require", "verdict.stie == 'clear'").err


def test_every_target_must_meet_it(project, registry):
    targets = [TargetFacts(name, "binary", {"auroc": auroc}) for name, auroc in (("MSI", 0.9), ("BRAF", 0.6))]
    registry.record_audit(register(registry, targets=targets), record(SITE, SITE._replace(target="BRAF")))
    project.policy("production", "auroc > 0.7")
    with pytest.raises(PromotionRefused, match="not met  BRAF: auroc"):
        project.promote("m", "production")


@pytest.mark.parametrize("expression", ["signal == 'independant'", "aurok > 0.7", "auroc >", " "])
def test_a_policy_that_cannot_be_read_is_not_kept(project, expression):
    with pytest.raises(InputError):
        project.policy("production", expression)
    assert project.policy().empty


def test_mlflows_pages_show_the_standing_verdict(cli, project, registry):
    version = audited(registry, SITE)
    with registry.backend.writing() as client:
        notes = f"{client.get_model_version('m', '1').description}\n\nOur own note."
        client.update_model_version("m", "1", notes)
    registry.record_audit(version, record(TP53))
    registry.record_audit(version, record(SITE, standard=False))
    project.promote("m", "production", accept="[see](http://example.org) <b>this</b>")
    with registry.backend.writing() as client:
        shown, model = client.get_model_version("m", "1"), client.get_registered_model("m")
        assert client.get_run(version.run_id).data.tags["verdict"] == "confounded by TP53"
    expected = {"verdict": "confounded by TP53", "signal": "independent", "target": "MSI", "auroc": "0.850"}
    assert shown.tags.items() >= expected.items() and model.tags.items() >= expected.items()
    assert shown.description.startswith("**Verdict: confounded by TP53") and shown.description.endswith(
        "own note."
    )
    assert "this" in shown.description and "<b>" not in shown.description and "[see]" not in shown.description
    assert "[see]" in shown.tags["override"] and "[see]" in cli("models", "list").out

    project.promote(str(audited(registry, SITE)), "production")
    with registry.backend.writing() as client:
        assert "override" not in client.get_model_version("m", "1").tags
        assert client.get_registered_model("m").tags["verdict"] == "clear of Medical Center"
