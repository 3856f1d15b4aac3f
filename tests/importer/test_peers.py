"""The YAML of Axolotl, LLaMA-Factory and TRL. The files are our own, in their forms."""

import json

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.data.preparing import chat, corpus_of, learned, refusal, shown, spelt, write_lines
from tests.support.commands import losses, succeeded, trainyard
from tests.support.hf_models import save_model
from trainyard.cli import main
from trainyard.config.settings import flatten
from trainyard.config.validate import validate
from trainyard.errors import Refused
from trainyard.importer import import_config
from trainyard.resolver.checker import Checker

AXOLOTL = {
    "base_model": "yard/base",
    "datasets": [{"path": "yard/tasks", "type": "alpaca"}],
    "adapter": "qlora",
    "load_in_4bit": True,
    "lora_r": 16,
    "lora_alpha": 8,
    "lora_target_linear": True,
    "micro_batch_size": 2,
    "gradient_accumulation_steps": 4,
    "learning_rate": "2e-4",
    "warmup_ratio": 0.1,
    "bf16": "auto",
    "wandb_project": None,
}
FACTORY = {
    "model_name_or_path": "yard/base",
    "dataset": "few, many",
    "template": "chatml",
    "bf16": True,
    "max_samples": 5,
}
TRL = {"model_name_or_path": "yard/base", "dataset_name": "yard/tasks", "use_peft": True}


@pytest.fixture
def written(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "examples").mkdir()
    described = {name: {"file_name": f"{name}.jsonl"} for name in ("few", "many")}
    described["seen"] = {"file_name": "few.jsonl", "columns": {"images": "images"}}
    described["heard"] = {"file_name": "few.jsonl", "columns": {"audios": "audios"}}
    (tmp_path / "data/dataset_info.json").write_text(json.dumps(described))
    for name, count in (("few", 2), ("many", 9)):
        write_lines(tmp_path / f"data/{name}.jsonl", [{"instruction": "Say", "input": "it", "output": "It."}] * count)

    def write(content):
        (path := tmp_path / "examples/job.yml").write_text(yaml.safe_dump(content))
        return path

    return write


def config_of(path):
    job = import_config(path)
    assert not job.refusals
    (path.parent / "ours.yaml").write_text(yaml.safe_dump(job.config()))
    composed = Checker([path.parent], "ours").composer.compose([])[0]
    validated = validate(composed)
    assert not (validated.unknown_keys or validated.bad_values)
    return validated.config


def test_axolotls_defaults_and_its_batch_are_kept(written):
    config = config_of(written(AXOLOTL))

    assert (config.model.quantize, config.lora.alpha, config.data.chat_template) == ("nf4", 8, "alpaca")
    assert (config.data.seq_len, config.data.packing, config.data.overlong) == (512, False, "drop")
    assert (config.batch.micro_size, config.batch.accumulation, config.batch.global_size) == (2, 4, None)
    assert (config.schedule.kind, config.schedule.final_fraction, config.optimizer.lr) == ("cosine", 0, 2e-4)


def test_llama_factorys_data_sets_are_found_and_each_is_limited(written, tmp_path):
    config = config_of(written(FACTORY))

    assert config.data.paths == tuple(str(tmp_path / f"data/{name}.jsonl") for name in ("few", "many"))
    assert (config.data.max_records, config.data.weights, config.data.input_separator) == (5, (2, 5), "newline")
    assert (config.lora.rank, config.train.epochs, config.schedule.kind, config.optimizer.lr) == (8, 3, "linear", 5e-5)


SEEING = {"base_model": "yard/base", "processor_type": "AutoProcessor", "skip_prepare_dataset": True}
SEEING |= {"datasets": [{"path": "yard/pictures", "type": "chat_template"}], "learning_rate": 1e-4}
ADAPTED, BOTH = SEEING | {"adapter": "lora"}, ("tower", "projector")
THAWED = FACTORY | {"dataset": "seen, few", "freeze_vision_tower": False, "freeze_multi_modal_projector": False}


@pytest.mark.parametrize(
    ("content", "trained"),
    [
        (SEEING, BOTH),
        (SEEING | {"freeze_mm_modules": True}, ()),
        (ADAPTED | {"lora_target_modules": ["q_proj"]}, BOTH),
        (ADAPTED | {"lora_target_modules": r"model.language_model.layers.\d+.(mlp|self_attn).(up|q)_proj"}, ()),
        (ADAPTED | {"lora_target_modules": "model.language_model.*q_proj|model.visual.*qkv"}, BOTH),
        (FACTORY | {"dataset": "seen"}, ()),
        (THAWED, ("tower",)),
        (THAWED | {"finetuning_type": "full"}, BOTH),
        (THAWED | {"dataset": "few"}, None),
    ],
)
def test_the_parts_for_images_train_as_they_did(written, content, trained):
    assert config_of(written(content)).model.train_vision == trained


def test_images_keep_their_folder_their_bound_and_their_records_whole(written, tmp_path):
    theirs = config_of(written(FACTORY | {"dataset": "seen", "template": "qwen3_vl_nothink"})).data

    assert (theirs.image_folder, theirs.max_pixels) == (str(tmp_path / "data"), 768 * 768)
    assert theirs.chat_template == "Qwen/Qwen3-VL-4B-Instruct"
    assert "data.seq_len" not in import_config(written(SEEING | {"sequence_len": 64})).values


def test_the_balancing_loss_comes_along(written):
    assert config_of(written(AXOLOTL | {"model_config": {"output_router_logits": True}})).model.balancing_loss


def test_the_deepspeed_file_that_it_names_comes_along(written, tmp_path):
    zero = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}, "gradient_clipping": 0.5}
    (tmp_path / "zero.json").write_text(json.dumps(zero | {"bf16": {"enabled": "auto"}, "train_batch_size": "auto"}))

    config = config_of(written(AXOLOTL | {"deepspeed": "zero.json", "bf16": True}))

    assert (config.sharding.stage, config.sharding.offload_optimizer, config.clipping.max_norm) == (2, True, 0.5)
    assert (config.precision.dtype, config.batch.micro_size, config.schedule.kind) == ("bf16", 2, "cosine")


@pytest.mark.parametrize("content", [AXOLOTL, FACTORY, TRL], ids=["axolotl", "factory", "trl"])
def test_every_key_is_accounted_for(written, content):
    remarked = {remark.key.partition(".")[0] for remark in import_config(written(content)).remarks}

    assert content.keys() <= remarked


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (AXOLOTL | {"rl": "kto"}, "training by kto"),
        (AXOLOTL | {"peft_use_dora": True}, "DoRA"),
        (AXOLOTL | {"lora_dropuot": 0.1}, "Did you mean lora_dropout"),
        (AXOLOTL | {"micro_batch_size": "two"}, "micro_batch_size: it must be"),
        (AXOLOTL | {"deepspeed": "gone.json"}, "gone.json: cannot be read"),
        (
            AXOLOTL | {"datasets": [{"path": "a/b", "type": "alpaca"}, {"path": "a/c", "type": "completion"}]},
            "another way",
        ),
        (
            AXOLOTL | {"datasets": [{"path": "a/b", "type": "chat_template", "roles_to_train": ["user"]}]},
            "roles_to_train",
        ),
        (FACTORY | {"dataset": "heard"}, "sound"),
        (FACTORY | {"dataset": "seen", "tensor_model_parallel_size": 2}, "tp, pp or cp with images"),
        (FACTORY | {"dataset": "seen", "freeze_language_model": True}, "frozen text side"),
        (AXOLOTL | {"processor_type": "AutoProcessor", "image_size": 512}, "one size"),
        (FACTORY | {"use_galore": True}, "another optimizer"),
        (TRL | {"num_generations": 4}, "rollouts"),
        ({"bf16": True, "num_processes": 8}, "no training job"),
    ],
)
def test_what_would_be_another_job_is_refused_by_its_feature(written, capsys, content, said):
    assert main(["import", str(written(content))]) == 2

    printed = capsys.readouterr()
    assert (printed.out, said in printed.err) == ("", True)


def test_their_text_stays_text_and_their_token_stays_out(written, capsys):
    path = written(TRL | {"output_dir": "out/${oc.env:HOME}", "hub_token": "hf_" + "a" * 34})

    assert config_of(path).run.dir == "out/${oc.env:HOME}"
    assert main(["import", str(path), "--json"]) == 0
    assert "hf_aaa" not in capsys.readouterr().out


ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.floats() | st.sampled_from(["", "a", "auto", "~x", "a\0"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["path", "type", "a"]), inner),
    max_leaves=3,
)


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck), max_examples=200)
@given(st.sampled_from([AXOLOTL, FACTORY, TRL]), st.data())
def test_any_value_gives_a_config_or_a_refusal(written, content, data):
    known = sorted({*import_config(written(content))._asked, *content})
    changed = content | data.draw(st.dictionaries(st.sampled_from(known), ANYTHING, min_size=1, max_size=3))

    try:
        job = import_config(written(changed))
    except Refused:
        return
    assert job.refusals or "model.path" in dict(flatten(job.config()))


def test_the_alpaca_template_is_stanfords(tmp_path):
    records = [{"instruction": "Add.", "input": given, "output": "2"} for given in ("1+1", "")]

    texts, _ = shown("chat", write_lines(tmp_path / "a.jsonl", records), "data.chat_template=alpaca")

    task, ask = (
        "Below is an instruction that describes a task",
        "Write a response that appropriately completes the request.",
    )
    assert texts == [
        f"{task}, paired with an input that provides further context. {ask}\n\n### Instruction:\nAdd."
        "\n\n### Input:\n1+1\n\n### Response:\n[2$]",
        f"{task}. {ask}\n\n### Instruction:\nAdd.\n\n### Response:\n[2$]",
    ]


@pytest.mark.parametrize("packing", ["data.packing=true", "data.packing=false"])
def test_a_whole_text_is_cut_and_not_carried_on(tmp_path, packing):
    path = write_lines(tmp_path / "a.jsonl", [{"text": "a" * 40_000}, {"text": "bb"}])

    assert (
        spelt(learned(corpus_of("text", path, "data.whole_texts=true", "data.overlong=cut", packing)))
        == "a" * 16 + "b$"
    )
    assert "longer than a sequence" in refusal("text", path, "data.whole_texts=true", packing)


def test_reasoning_that_the_template_drops_is_refused_under_trls_reading_too(tmp_path):
    shown_of = "{{ m.role }}: {{ m.content.split('</think>')[-1] }}{{ eos_token }}"
    (template := tmp_path / "a.jinja").write_text("{% for m in messages %}" + shown_of + "{% endfor %}")
    path = write_lines(tmp_path / "a.jsonl", [chat("Why?", "<think>Let me see.</think>Because.")])

    assert "reasoning" in refusal("chat", path, f"data.chat_template={template}", "data.learn=as_in_trl", seq_len=64)


def asked(number):
    return f"What follows {number}{'?' * (number % 5)}", f"It is {number + 1}{'!' * (number % 7)}"


RECORDS = {
    "messages": lambda n: chat(*asked(n)),
    "turns": lambda n: dict(zip(("prompt", "completion"), ([one] for one in chat(*asked(n))["messages"]), strict=True)),
    "plain": lambda n: {"prompt": asked(n)[0], "completion": " " + asked(n)[1]},
    "text": lambda n: {"text": " ".join(asked(n))},
    "pairs": lambda n: {"prompt": asked(n)[0], "chosen": " " + asked(n)[1], "rejected": " No idea."},
}


@pytest.mark.slow
@pytest.mark.parametrize("form", RECORDS)
def test_an_imported_job_gives_trls_losses(tmp_path, form):
    from transformers import AutoTokenizer
    from trl.scripts import dpo, sft

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(save_model(tmp_path / "model", vocab_size=len(tokenizer)))
    (tmp_path / "set").mkdir()
    write_lines(tmp_path / "set/train.jsonl", map(RECORDS[form], range(12)))
    job = {"model_name_or_path": str(tmp_path / "model"), "dataset_name": str(tmp_path / "set"), "max_length": 64}
    job |= {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "warmup_steps": 2,
    }
    job |= {"learning_rate": 0.01, "weight_decay": 0.1, "bf16": False, "use_cpu": True, "logging_steps": 1}
    script, job = (dpo, job | {"beta": 0.3}) if form == "pairs" else (sft, job)
    (path := tmp_path / "job.yaml").write_text(yaml.safe_dump(job | {"output_dir": str(tmp_path / "theirs")}))
    script.main(*script.make_parser().parse_args_and_config(["--config", str(path)]))
    logged = json.loads((tmp_path / "theirs/checkpoint-6/trainer_state.json").read_text())["log_history"]

    (tmp_path / "ours.yaml").write_text(succeeded(trainyard("import", path)).stdout)
    done = succeeded(trainyard("train", tmp_path / "ours.yaml", f"run.dir={tmp_path}/ours"))

    assert losses(tmp_path / "ours") == pytest.approx([line["loss"] for line in logged], rel=1e-4)
    assert done.stderr == ""
