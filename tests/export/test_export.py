import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests.support.commands import metrics, succeeded, trainyard
from tests.support.hf_models import Bigram, save_model
from tests.support.hf_runs import load, mean_loss, train
from tests.support.plans import SMALL
from trainyard.cli import main
from trainyard.runs.checkpoints import MANIFEST, read_manifest
from trainyard.storage import content_checksum, write_json

DECODER = ["model.hidden=32", "model.layers=3", "model.ffn=50", "model.rope_theta=50", "optimizer.lr=5"]


def export(*words):
    return main(["export", *map(str, words)])


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run = tmp_path_factory.mktemp("finished") / "run"
    train(run, 2, *DECODER, "train.steps=1")
    train(run, 2, *DECODER, "sharding.stage=3")
    return run


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.mark.parametrize(
    ("layout", "architecture"),
    [
        ("model.tie_embeddings=true parallel.pp=2", "LlamaForCausalLM"),
        ("model.vocab=301 parallel.tp=2", "LlamaForCausalLM"),
        ("model=tiny_moe model.aux_loss_weight=0 parallel.ep=2 sharding.stage=1", "MixtralForCausalLM"),
    ],
)
def test_the_built_in_decoder_gives_its_own_loss_in_transformers(tmp_path, capsys, layout, architecture):
    longer, steps = train(tmp_path / "longer", 2, *DECODER, *layout.split(), "train.steps=3")
    train(tmp_path / "run", 2, *DECODER, *layout.split())

    assert export(tmp_path / "run", tmp_path / "out", "--json") == 0

    model, stored = load(tmp_path / "out"), load_file(tmp_path / "out" / "model.safetensors")
    assert type(model).__name__ == architecture
    assert mean_loss(model, steps[2]).item() == pytest.approx(longer[2]["loss"], rel=1e-6)
    count = sum(tensor.numel() for tensor in stored.values())
    assert count == model.num_parameters() == json.loads(capsys.readouterr().out)["parameters"]


def test_the_bytes_tokenizer_loads_and_the_model_generates(run, tmp_path):
    text = "Ünïcode 火车 🚂\n\t two  spaces , it 's"
    assert export(run, tmp_path / "out") == 0

    tokenizer, model = AutoTokenizer.from_pretrained(tmp_path / "out"), load(tmp_path / "out")

    assert tokenizer(text)["input_ids"] == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text
    assert tokenizer.eos_token_id == model.generation_config.eos_token_id == 256
    generated = model.generate(**tokenizer("the", return_tensors="pt"), min_new_tokens=4, max_new_tokens=4)
    assert generated.shape == (1, 7)


def test_shards_keep_to_their_size_and_format(run, tmp_path):
    assert export(run, tmp_path / "whole") == export(run, tmp_path / "out", "--shard-gb=2e-5", "--dtype=bf16") == 0

    shards = [load_file(path) for path in (tmp_path / "out").glob("*.safetensors")]
    assert len(shards) > 3
    assert all(sum(tensor.nbytes for tensor in shard.values()) <= 20_000 for shard in shards)
    torch.testing.assert_close(load(tmp_path / "out").state_dict(), load(tmp_path / "whole").bfloat16().state_dict())


def test_the_newest_the_best_or_a_named_checkpoint_is_taken(run, tmp_path, capsys):
    manifest = read_manifest(first := run / "checkpoints" / "step-00000001")
    manifest["progress"]["eval_loss"] = 1.0
    write_json(first / MANIFEST, manifest | {"checksum": content_checksum(manifest)})

    for number, (words, step) in enumerate([([run], 2), ([run, "--best"], 1), ([first], 1)]):
        assert export(*words, tmp_path / str(number), "--json") == 0
        assert json.loads(capsys.readouterr().out)["step"] == step


def test_a_run_that_patience_ended_gives_its_best_checkpoint(tmp_path, capsys):
    worsening = ["train.steps=9", "train.eval_every=1", "train.patience=1", "optimizer.lr=3"]
    succeeded(trainyard("train", *SMALL, "data.eval_fraction=0.2", *worsening, f"run.dir={tmp_path / 'run'}"))
    held_out = [record["eval_loss"] for record in metrics(tmp_path / "run")]

    for number, (words, step) in enumerate([([], held_out.index(min(held_out)) + 1), (["--last"], len(held_out))]):
        assert export(tmp_path / "run", tmp_path / str(number), *words, "--json") == 0
        assert json.loads(capsys.readouterr().out)["step"] == step
    assert min(held_out) < held_out[-1]


def test_the_weights_keep_the_dtype_of_their_source(tmp_path):
    save_model(tmp_path / "start")
    load(tmp_path / "start").bfloat16().save_pretrained(tmp_path / "start")
    train(tmp_path / "run", 2, "model=hf", f"model.path={tmp_path / 'start'}")

    assert (
        export(tmp_path / "run", tmp_path / "out") == export(tmp_path / "run", tmp_path / "wide", "--dtype=fp32") == 0
    )

    for name, dtype in (("out", torch.bfloat16), ("wide", torch.float32)):
        assert {tensor.dtype for tensor in load_file(tmp_path / name / "model.safetensors").values()} == {dtype}
        assert f"torch.{json.loads((tmp_path / name / 'config.json').read_text())['dtype']}" == str(dtype)


def test_relative_paths_are_those_of_the_folder_where_the_run_started(tmp_path, monkeypatch):
    save_model(tmp_path / "start")
    monkeypatch.chdir(tmp_path)
    train(tmp_path / "run", 2, "model=hf", "model.path=start", "lora.rank=2", "data.tokenizer=null")
    monkeypatch.chdir(tmp_path / "run")

    assert export(".", "apart", "--adapter") == 0

    config = json.loads((tmp_path / "run" / "apart" / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(tmp_path / "start")


def test_a_model_whose_config_has_changed_since_is_refused(tmp_path, capsys):
    train(tmp_path / "run", 2, "model=hf", f"model.path={save_model(tmp_path / 'start')}")
    save_model(tmp_path / "start", attention_bias=True)

    assert export(tmp_path / "run", tmp_path / "out") == 2

    assert "start/config.json is not the file that the run had" in capsys.readouterr().err


def test_the_users_files_are_never_overwritten(run, tmp_path, capsys):
    (out := tmp_path / "out").mkdir()
    (out / "config.json").write_text("mine")

    assert export(run, out) == export(run, out / "config.json") == export(run, run) == 2

    assert "overwrites nothing" in capsys.readouterr().err
    assert [(path.name, path.read_text()) for path in out.iterdir()] == [("config.json", "mine")]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda run: shutil.rmtree(run), [], "Name a run folder"),
        (lambda run: shutil.rmtree(run / "checkpoints"), [], "holds no checkpoint"),
        (lambda run: max(run.glob("checkpoints/*/rank-*")).write_bytes(b"cut"), [], "is damaged"),
        (lambda run: None, ["--best"], "no best checkpoint"),
        (lambda run: None, ["--adapter"], "without LoRA"),
        (lambda run: None, ["--shard-gb=0"], "above 0"),
    ],
)
def test_a_refusal_says_why_and_leaves_nothing(run, tmp_path, capsys, change, options, message):
    change(run)

    assert export(run, tmp_path / "out", *options) == 2

    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_users_own_model_is_exported_as_its_state_dict(tmp_path):
    own = ["model._target_=tests.support.hf_models.Bigram", "~model.dropout", "sharding.stage=3"]
    longer, steps = train(tmp_path / "longer", 2, *own, "train.steps=3")
    train(tmp_path / "run", 2, *own)

    assert export(tmp_path / "run", tmp_path / "out") == 0

    (model := Bigram()).load_state_dict(load_file(tmp_path / "out" / "model.safetensors"))
    tokens, labels = (torch.cat([batch[name] for batch in steps[2]]).flatten() for name in ("input_ids", "labels"))
    assert torch.nn.functional.cross_entropy(model(tokens), labels).item() == pytest.approx(longer[2]["loss"])


def test_the_chat_template_that_the_run_had_is_the_one_exported(tmp_path):
    (template := tmp_path / "mine.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    chat = [{"role": "user", "content": "coal?"}, {"role": "assistant", "content": "north"}]
    (data := tmp_path / "chat.jsonl").write_text(f"{json.dumps({'messages': chat})}\n" * 20)
    train(tmp_path / "run", 2, *DECODER, "data=chat", f"data.path={data}", f"data.chat_template={template}")

    assert export(tmp_path / "run", tmp_path / "out") == 0

    assert AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template(chat, tokenize=False) == "[coal?][north]"
