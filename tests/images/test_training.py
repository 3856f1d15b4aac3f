"""Packed chats with images, against transformers on each chat alone."""

import json

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForImageTextToText

from tests.resolver.asking import check, found
from tests.support import hf_runs
from tests.support.commands import losses, metrics, succeeded, trainyard
from tests.support.families import TRAINS
from tests.support.image_families import try_images
from tests.support.plans import plan_for
from tests.support.ranks import on_ranks
from tests.support.vision import FAMILIES, loss_in_transformers, write_chats
from trainyard_plugins.base.batch import FILLER
from trainyard_plugins.data.images.processor import Processor, _loaded
from trainyard_plugins.models.hf.survey.image_probe import ImageProbe
from trainyard_plugins.training.trainer import Trainer
from trainyard_plugins.verification.comparison import compare, gather_weights
from trainyard_plugins.verification.verdict import plan_faults

SGD = [word for word in hf_runs.SETTINGS if not word.startswith(("batch.", "data.", "clipping.", "train."))]
SGD += ["clipping=none", "model=hf", "train.steps=1"]
EVERYTHING = "model.train_vision=[tower,projector]"
slow = pytest.mark.slow


def steps(plan):
    trainer = Trainer(plan)
    records = [trainer.step() for _ in range(plan.steps)]
    weights, fills = gather_weights(trainer), [FILLER in batch for batch in trainer.batches]
    trainer.close()
    return records, weights, fills


def one_epoch_in_a_step(ranks, *asked):
    """All rows in one global batch."""
    rows = plan_for(*SGD, *asked).data.samples
    return plan_for(*SGD, *asked, f"batch.global_size={rows}", f"cluster.procs_per_node={ranks}")


@pytest.mark.parametrize("family", [pytest.param(name, marks=[slow] * (name != "qwen3_vl")) for name in FAMILIES])
def test_packed_rows_give_transformers_loss_and_gradients(family, vision_model, tmp_path):
    (records, data), folder = write_chats(tmp_path), vision_model(family)
    plan = one_epoch_in_a_step(1, *data, f"model.path={folder}", EVERYTHING, "data.seq_len=192")

    (record,), after, _ = on_ranks(1, steps, plan)[0]

    model = AutoModelForImageTextToText.from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager"
    )
    loss = loss_in_transformers(model, _loaded(str(folder)), records, tmp_path)
    loss.backward()
    assert 1 < plan.data.samples < len(records) / 2
    assert record["loss"] == pytest.approx(loss.item(), rel=1e-5)
    for is_text in (True, False):
        own = {name: one for name, one in model.named_parameters() if ("language_model" in name) == is_text}
        theirs = torch.cat([(one * 0 if one.grad is None else one.grad).flatten() for one in own.values()])
        ours = torch.cat([(one - after[name]).flatten() / hf_runs.LR for name, one in own.items()])
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.parametrize(
    ("family", "keys", "layouts"),
    [
        ("gemma3", EVERYTHING, ["sharding.stage=3"]),
        pytest.param("llava", EVERYTHING, ["sharding.stage=3", "sharding.stage=2", "sharding.stage=0"], marks=slow),
        pytest.param("qwen2_5_vl", "lora.rank=2 " + EVERYTHING, ["sharding.stage=3 train.recompute=true"], marks=slow),
        pytest.param(
            "qwen3_vl", EVERYTHING, ["sharding.stage=3", "sharding.stage=1 sharding.overlap=true"], marks=slow
        ),
        pytest.param("qwen3_5", "", ["sharding.stage=3"], marks=slow),
        pytest.param("qwen3_vl_moe", "", ["parallel.ep=2"], marks=slow),
    ],
)
def test_two_ranks_match_one_when_only_one_has_an_image(family, keys, layouts, vision_model, tmp_path):
    asked = [*write_chats(tmp_path, (2, 0))[1], f"model.path={vision_model(family)}", "data.packing=false"]
    asked += [*keys.split(), "train.steps=3", "optimizer.lr=0.05"]

    records, weights, _ = on_ranks(1, steps, one_epoch_in_a_step(1, *asked))[0]

    for layout in layouts:
        first, second = on_ranks(2, steps, one_epoch_in_a_step(2, *asked, *layout.split()))
        assert hf_runs.measures(first[0]) == pytest.approx(hf_runs.measures(records), rel=1e-4)
        torch.testing.assert_close(first[1], weights, atol=1e-5, rtol=0)
        assert first[2] != second[2] or "ep" in layout


def test_the_tower_is_frozen_unless_it_is_named_and_may_have_its_own_rate(vision_model, tmp_path):
    asked = [*write_chats(tmp_path)[1], f"model.path={(folder := vision_model('qwen3_vl'))}"]
    start = dict(AutoModelForImageTextToText.from_pretrained(folder).named_parameters())

    def changes(*more):
        weights = on_ranks(1, steps, one_epoch_in_a_step(1, *asked, *more))[0][1]
        return {name: (values - start[name]).norm().item() for name, values in weights.items() if "visual" in name}

    assert changes() == {}
    assert {name.split(".")[2] for name in changes("model.train_vision=[projector]")} == {
        "merger",
        "deepstack_merger_list",
    }
    plain, slower = changes(EVERYTHING), changes(EVERYTHING, f"optimizer.tower_lr={hf_runs.LR / 4}")
    expected = {name: change / (1 if "merger" in name else 4) for name, change in plain.items()}
    assert slower == pytest.approx(expected, rel=1e-2, abs=1e-6)


@slow
@pytest.mark.parametrize(
    "keys", ["model.quantize=nf4 model.train_vision=[projector] precision=bf16", "task=dpo data=preference"]
)
def test_qlora_and_dpo_train_as_a_plain_process(keys, vision_model, tmp_path):
    records, data = write_chats(tmp_path, (1, 0, 1, 1))
    if "dpo" in keys:
        pairs = (
            {"prompt": one["messages"][:1], "chosen": "yes", "rejected": "no", "images": one.get("images")}
            for one in records
        )
        (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    asked = [*data, f"model.path={vision_model('qwen2_5_vl')}", *keys.split(), "optimizer.lr=0.02", "train.steps=9"]
    plan = plan_for(*SGD, *asked, "cluster.procs_per_node=2", "sharding.stage=3", "batch.global_size=2")

    assert plan.data.images == (6 if "dpo" in keys else 3)
    assert plan_faults(on_ranks(2, compare, plan, 2)[0], plan) == []


@pytest.mark.parametrize("keys", ["", "lora.rank=2"])
def test_the_export_is_the_whole_model_with_its_processor(keys, vision_model, tmp_path, cli):
    (records, data), run = write_chats(tmp_path), tmp_path / "run"
    asked = [*data, f"model.path={vision_model('qwen3_5')}", EVERYTHING, "data.max_pixels=1024", *keys.split()]
    expected = on_ranks(1, steps, one_epoch_in_a_step(1, *asked, "train.steps=2"))[0][0][1]["loss"]
    on_ranks(1, hf_runs.train_on_rank, one_epoch_in_a_step(1, *asked, f"run.dir={run}"))

    for name in ("out", *["adapter"] * bool(keys)):
        done = json.loads(cli("export", run, tmp_path / name, "--json", *["--adapter"] * (name != "out"))[1])
        model = eval(done["load_with"], {"transformers": transformers, "peft": peft})
        loss = loss_in_transformers(model, _loaded(str(tmp_path / "out")), records, tmp_path)
        assert loss.item() == pytest.approx(expected, rel=1e-4)

    _, loading = AutoModelForImageTextToText.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(loading.values())
    assert "trainyard" not in (tmp_path / "out/config.json").read_text()


@pytest.mark.parametrize(
    ("keys", "rule"),
    [
        ("parallel.tp=2", "images-layout"),
        ("parallel.pp=2", "images-layout"),
        ("parallel.cp=2", "images-layout"),
        ("data.learn=all", "images-fit-task"),
        ("model=tiny ~model.path", "sees-images"),
        (f"{EVERYTHING} optimizer.tower_lr=1e-6 optimizer.groups=[{{pattern:embed,lr:1e-5}}]", "vision-parts"),
    ],
)
def test_the_check_refuses_what_images_do_not_go_with(keys, rule, vision_model, tmp_path):
    report = check("model=hf", *write_chats(tmp_path)[1], f"model.path={vision_model('llava')}", *keys.split())

    assert found(report, rule).severity == "error"


def test_the_check_refuses_a_family_whose_packed_rows_would_differ(vision_model, tmp_path, monkeypatch):
    from trainyard_plugins.models.hf import sight

    monkeypatch.setattr(sight, "masks_followed", torch.no_grad)  # Gemma's images are then read causally
    monkeypatch.setenv("TRAINYARD_CACHE", str(tmp_path / "cache"))

    report = check("model=hf", *write_chats(tmp_path)[1], f"model.path={vision_model('gemma3')}")

    assert "gives a chat other probabilities than alone" in found(report, "sees-images").message


def test_the_estimate_counts_the_towers_activations(vision_model, tmp_path):
    asked = [*SGD, *write_chats(tmp_path)[1], f"model.path={vision_model('llava')}", "batch.micro_size=1"]
    asked += ["batch.global_size=2"]

    frozen, trained = (plan_for(*asked, *more) for more in ([], [EVERYTHING]))

    assert trained.estimated_memory["activations"] > frozen.estimated_memory["activations"]
    assert trained.estimated_memory["gradients"] > frozen.estimated_memory["gradients"]


@slow
@pytest.mark.parametrize("family", ["idefics2", "qwen2_vl"])
def test_a_sample_of_the_table_of_families(family, tmp_path):
    assert on_ranks(1, try_images, family, tmp_path) == [(TRAINS, "")]


def test_a_model_that_sees_its_answer_beside_an_image_is_refused(vision_model):
    """As a prefix model does, if its processor marks the whole chat as the prefix."""

    def build(**options):
        model = AutoModelForImageTextToText.from_pretrained(vision_model("llava"), **options)
        model.lm_head.register_forward_hook(lambda _module, _inputs, logits: logits + logits[:, -1:])
        return model

    probe = ImageProbe(build, Processor(str(vision_model("llava")), None), None, torch.device("cpu"))

    assert "sees later ones" in probe.problem("packed", probe.own_logits())


@slow
def test_a_run_resumes_in_another_layout_and_is_evaluated(vision_model, tmp_path):
    asked = [*write_chats(tmp_path)[1], "model=hf", f"model.path={vision_model('llava')}", EVERYTHING]
    asked += ["data.eval_fraction=0.3", "batch.global_size=2", "schedule=constant", "schedule.warmup_steps=0"]
    whole, broken = tmp_path / "whole", tmp_path / "broken"

    succeeded(trainyard("train", *asked, "train.steps=3", f"run.dir={whole}"))
    succeeded(trainyard("train", *asked, "train.steps=1", f"run.dir={broken}"))
    succeeded(
        trainyard("train", *asked, "train.steps=3", f"run.dir={broken}", "cluster.procs_per_node=2", "sharding.stage=3")
    )

    assert losses(broken) == pytest.approx(losses(whole), rel=1e-5)
    assert metrics(broken)[-1]["eval_loss"] == pytest.approx(metrics(whole)[-1]["eval_loss"], rel=1e-5)
