"""What the check says of optimizer.groups and of Muon."""

import pytest

from tests.resolver.asking import check
from trainyard.config.overrides import merge_overrides
from trainyard.plan import Plan

pytestmark = pytest.mark.usefixtures("machine")


def assert_fixed(asked, rule, words):
    (finding,) = check("", *asked).errors
    assert finding.rule == rule and words in finding.message
    report = check("", *merge_overrides(asked, finding.fix))
    assert finding.fix and report.findings == []
    return report.plan.config.optimizer


@pytest.mark.parametrize(
    ("groups", "rule", "words"),
    [
        ("[{pattern:'*.bias',lr:1}]", "optimizer-groups", "is no regular expression"),
        ("[{pattern:wte,lr:1}]", "optimizer-groups", "Their names are like model.embed_tokens.weight"),
        ("[{pattern:norm,rule:muon}]", "optimizer-groups", "matches no matrix"),
        ("[{pattern:norm,lr:1e300}]", "optimizer-groups", "fp32"),
        ("[{pattern:layers,rule:adamw}]", "muon-has-matrices", "No trained matrix"),
        ("[{pattern:norm,lr:-1}]", "bad-value", "whose lr is at least 0"),
        ("[{pattern:norm,weight_decai:0}]", "bad-value", "Did you mean weight_decay?"),
        ("[{lr:1}]", "bad-value", "with a pattern"),
        ("norm", "bad-value", "a mapping of pattern, lr"),
    ],
)
def test_a_group_that_cannot_work_is_refused(groups, rule, words):
    assert_fixed(["optimizer=muon", f"optimizer.groups={groups}"], rule, words)


def test_a_rule_needs_muon_and_the_list_is_set_whole():
    assert_fixed(["optimizer.groups=[{pattern:mlp,rule:muon}]"], "optimizer-groups", "needs optimizer=muon")
    assert_fixed(["optimizer.groups.0.lr=1"], "unknown-key", "is set as a whole")


def test_a_shadowed_group_is_moved_up():
    asked = ["optimizer.groups=[{pattern:layers,lr:1},{pattern:mlp,lr:2}]"]

    fixed = assert_fixed(asked, "optimizer-groups", "the first match wins")

    assert [group["pattern"] for group in fixed.groups] == ["mlp", "layers"]


def test_a_file_and_the_command_line_give_the_same_groups_and_the_plan_keeps_them(tmp_path):
    listed = "  - {pattern: 1.10, lr: '${optimizer.lr}'}\n  - pattern: 'norm\\.weight$'\n    weight_decay: 1e-2\n"
    (tmp_path / "mine.yaml").write_text(f"model._target_: a.B\noptimizer:\n  groups:\n{listed}")
    typed = r"optimizer.groups=[{pattern:1.10,lr:3e-4},{pattern:'norm\.weight$',weight_decay:0.01}]"

    plan = check(config_dir=tmp_path, config_name="mine").plan
    plan.save(tmp_path / "plan.json")

    wanted = ({"pattern": "1.10", "lr": 3e-4}, {"pattern": r"norm\.weight$", "weight_decay": 0.01})
    assert Plan.load(tmp_path / "plan.json").config.optimizer.groups == wanted
    assert check("model._target_=a.B", typed).plan.config.optimizer.groups == wanted


@pytest.mark.parametrize("target", ["torch.optim.Muon", "torch.optim._muon:Muon"])
def test_torchs_muon_is_sent_to_ours(target):
    asked = [f"optimizer._target_={target}", "optimizer.args.ns_steps=3", "sharding.stage=2", "parallel.dp=2"]

    fixed = assert_fixed(asked, "own-optimizer", "optimizer=muon")

    assert (fixed.kind, fixed.lr, fixed.weight_decay, fixed.momentum) == ("muon", 1e-3, 0.1, 0.95)


def test_the_kind_alone_has_momentum():
    assert check("optimizer.kind=muon").plan.config.optimizer.momentum == 0.95
    assert check("optimizer=muon optimizer.momentum=0").findings == []
