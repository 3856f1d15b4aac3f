import json
import shlex
from itertools import product

import pytest

from tests.resolver.asking import H100S, LLAMA, check, rules
from trainyard.resolver.checker import Checker
from trainyard.resolver.estimates.run_time import run_time

pytestmark = pytest.mark.usefixtures("machine")
LARGE = f"model=llama3_70b precision=bf16 data.seq_len=2048 {H100S} cluster.nodes=128"


@pytest.fixture
def layouts(cli):
    def plan(line):
        code, text, _ = cli("plan", "--json", *line.split())
        assert code == 0, text
        return json.loads(text)["layouts"]

    return plan


@pytest.mark.parametrize(
    "asked",
    [
        LARGE,
        f"model=mixtral_8x7b precision=bf16 data.seq_len=2048 {H100S} cluster.nodes=8",
        "model=tiny_moe cluster.procs_per_node=4",
        "parallel.dp=2 parallel.tp=2",
        "experiment=quick batch.global_size=8",
    ],
)
def test_each_layout_passes_fits_and_learns_the_same(layouts, asked):
    start, listed = check(asked).draft, layouts(asked)

    seconds = [layout["estimated_step_seconds"] for layout in listed]
    assert len(listed) > 1 and seconds == sorted(seconds)
    for layout in listed:
        report = check(asked, *layout["overrides"])
        derived = report.to_json()["plan"]
        assert report.ok and not {"device-memory", "tp-across-nodes"} & set(rules(report.findings))
        assert (report.plan.learning, report.plan.world_size) == (start.learning, start.world_size)
        assert (derived["parallel"], derived["batch"]) == (layout["parallel"], layout["batch"])
        assert derived["memory"]["total_bytes"] == layout["memory"]["total_bytes"]
        if derived["time"]:
            assert derived["time"]["step_seconds"] == pytest.approx(layout["estimated_step_seconds"])


def test_a_global_batch_that_was_derived_is_kept(layouts, tmp_path):
    (tmp_path / "config.yaml").write_text("batch: {micro_size: 2, accumulation: 3}\ncluster: {procs_per_node: 4}\n")

    listed = layouts(f"--config-dir {tmp_path} --top 30")

    assert len({layout["parallel"]["dp"] for layout in listed}) > 1
    assert {check("", *layout["overrides"], config_dir=tmp_path).plan.batch.global_size for layout in listed} == {24}


def test_keys_on_the_command_line_are_held(layouts):
    listed = layouts(f"{LARGE} parallel.tp=8 train.recompute=true")

    assert {(layout["parallel"]["tp"], layout["recompute"]) for layout in listed} == {(8, True)}


def test_a_slower_network_favours_less_data_parallel_traffic(layouts):
    fast, slow = (layouts(f"{LLAMA} {H100S} cluster.nodes=32 --network-gbit {speed}")[0] for speed in (400, 5))

    assert slow["parallel"]["dp"] < fast["parallel"]["dp"]


def test_offload_is_a_last_resort(layouts):
    def offloads(asked):
        return {check(asked, *each["overrides"]).plan.config.sharding.offload_optimizer for each in layouts(asked)}

    assert offloads(f"{LLAMA} {H100S}") == {False}
    assert offloads(f"{LLAMA} cluster.gpu=a100_40gb") == {True}


def test_the_text_labels_its_times_and_ends_with_a_command(cli):
    _, text, _ = cli("plan", *LARGE.split())

    assert "Times are estimates" in text
    assert cli(*shlex.split(text.splitlines()[-1])[1:])[0] == 0


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ("model=llama3_70b data.seq_len=2048", "No valid layout"),
        ("cluster.procs_per_node=3 parallel.tp=3", "leave parallel.tp to the search"),
        ("data=text", "needs data.path"),
        ("--steps 5", "--steps needs --measure"),
        ("--fewest-gpus", "Set cluster.gpu"),
        (f"model=llama3_70b precision=bf16 {H100S} sharding.offload_optimizer=false", "--fewest-gpus` finds"),
        ("lora.rank=8", "LoRA needs model=hf"),
        ("paralel.tp=2", "Did you mean parallel.tp?"),
    ],
)
def test_without_a_layout_it_says_why(cli, asked, words):
    code, *output = cli("plan", *asked.split())

    assert code == 2
    assert words in "".join(output)


def test_the_sample_text_rules_out_no_layout_but_the_users_data_does(cli, tmp_path):
    asked = f"model=llama3_8b precision=bf16 model.context=131072 data.seq_len=131072 {H100S}".split()
    (tmp_path / "short.txt").write_text("Too short.")

    code, text, _ = cli("plan", *asked)
    refused, refusal, _ = cli("plan", *asked, "data=text", "data.keep_tail=false", f"data.path={tmp_path}/short.txt")

    assert code == 0 and "add your own data" in text
    assert refused == 2 and "enough-data" in refusal


def test_no_layout_that_the_check_likes_beats_the_first(layouts):
    """The search skips most layouts, so here all are tried, through the check."""
    asked, checker, times = f"{LLAMA} {H100S} cluster.nodes=2 batch.global_size=32", Checker(), []
    switches = ([1, 2], [1, 2], [1, 3], [1, 2], [False, "selective"])
    for tp, pp, stage, micro, recompute in product(*switches):
        line = f"{asked} parallel.tp={tp} parallel.pp={pp} sharding.stage={stage} batch.micro_size={micro}"
        line += f" train.recompute={recompute} parallel.sequence={tp > 1} sharding.overlap={pp == 1}"
        resolution = checker.resolve(line.split())
        if not resolution.errors and "device-memory" not in rules(resolution.findings):
            times.append(run_time(resolution.draft).step_seconds)

    assert len(times) > 10
    assert layouts(f"{asked} --top 1")[0]["estimated_step_seconds"] <= min(times)


def test_overlap_is_searched_and_each_layout_names_its_limit(layouts):
    asked = f"{LLAMA} {H100S} cluster.nodes=16 parallel.pp=1 parallel.tp=1 cluster.network_gbit=10 --top 1"

    (free,), (held,) = layouts(asked), layouts(f"{asked} sharding.overlap=false")

    assert (free["overlap"], held["overlap"]) == (True, False)
    assert free["estimated_step_seconds"] < held["estimated_step_seconds"]
    assert held["limited_by"].startswith("dp traffic")


@pytest.mark.parametrize(("model", "gpus"), [("llama3_8b", 2), ("llama3_70b", 16)])
def test_the_fewest_gpus_fit_and_one_size_less_does_not(cli, model, gpus):
    asked = f"model={model} precision=bf16 precision.main_grad=false data.seq_len=2048 {H100S}"
    smaller = "cluster.procs_per_node=1" if gpus == 2 else "cluster.nodes=1"

    answer = json.loads(cli("plan", "--json", "--fewest-gpus", "--top", 1, *asked.split())[1])

    report = check(asked, *answer["layouts"][0]["overrides"])
    assert answer["nodes"] * answer["procs_per_node"] == report.plan.world_size == gpus
    assert "device-memory" not in rules(report.findings)
    assert cli("plan", *asked.split(), smaller, "sharding.offload_optimizer=false")[0] == 2


QWEN3_235B = {
    "model_type": "qwen3_moe", "hidden_size": 4096, "intermediate_size": 12288, "moe_intermediate_size": 1536,
    "num_hidden_layers": 94, "num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128,
    "num_experts_per_tok": 8, "vocab_size": 151936, "max_position_embeddings": 40960,
}  # fmt: skip
LONG = "model.context=131072 data.seq_len=131072"
FROM_FOLDER = "model.pretrained=false data.tokenizer=bytes data.seq_len=4096 batch.global_size=4096"


@pytest.mark.parametrize(
    ("asked", "config", "billions"),
    [
        (f"model=llama3_70b {LONG} batch.global_size=128 cluster.nodes=64", None, 71),
        (f"model=llama {FROM_FOLDER} cluster.nodes=32", QWEN3_235B, 235),
        pytest.param(
            f"model=hf {FROM_FOLDER} cluster.nodes=128", {"model_type": "deepseek_v3"}, 671, marks=pytest.mark.slow
        ),
    ],
)
def test_large_jobs_get_a_layout_that_fits(layouts, model_folder, asked, config, billions):
    asked += f" precision=bf16 {H100S}" + (f" model.path={model_folder(**config)}" if config else "")

    (fastest,) = layouts(f"{asked} --top 1")

    report = check(asked, *fastest["overrides"])
    assert set(rules(report.errors)) <= {"enough-data"} and "device-memory" not in rules(report.findings)
    assert round(report.draft.shape.parameters / 1e9) == billions
