"""An export works wherever its source did, and the line that it prints loads it."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.resolver.asking import check, found
from tests.support import hf_runs
from tests.support.hf_models import save_model
from tests.support.pairs import text_pairs, write_pairs


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """As transformers 4 saved it."""
    folder = save_model(tmp_path_factory.mktemp("source"), vocab_size=257)
    config = read(folder / "config.json")
    del config["rope_parameters"], config["dtype"]
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 500.0, "torch_dtype": "float32"}))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "special_tokens_map.json").write_text('{"eos_token": "<|endoftext|>"}')
    return folder


def test_files_that_training_did_not_change_are_copied(source, tmp_path, cli):
    hf_runs.train(tmp_path / "run", 1, "model=hf", f"model.path={source}", "data.tokenizer=null")

    assert cli("export", tmp_path / "run", tmp_path / "out")[0] == 0

    def others(folder):
        return {file.name: file.read_bytes() for file in folder.iterdir() if file.suffix != ".safetensors"}

    (tmp_path / "out/README.md").unlink()  # its card
    assert others(tmp_path / "out") == others(source)


def test_the_decoder_is_written_for_earlier_readers_too(tmp_path, cli):
    hf_runs.train(tmp_path / "run", 1, "model.hidden=32", "model.layers=1", "model.rope_theta=50")

    assert "llama.cpp" in cli("export", tmp_path / "run", tmp_path / "out")[1]

    assert read(tmp_path / "out/config.json")["rope_theta"] == 50
    assert read(tmp_path / "out/tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["", "lora.rank=32", "lora.rank=2 data.added_tokens=[train]", "task=reward", "task=reward lora.rank=2"]
)
def test_the_printed_line_loads_the_trained_model(source, tmp_path, cli, kind):
    has_score_head, words = "reward" in kind, ["model=hf", f"model.path={source}", "data.tokenizer=null", *kind.split()]
    if has_score_head:
        words += [*write_pairs(tmp_path / "pairs.jsonl", text_pairs(9)), "data.seq_len=128"]
    hf_runs.train(tmp_path / "run", 1, *words)
    records, steps = hf_runs.train(tmp_path / "longer", 1, *words, f"train.steps={hf_runs.STEPS + 1}")

    for options in ([], ["--adapter"]) if "lora" in kind else ([],):
        out = tmp_path / f"out{len(options)}"
        done = json.loads(cli("export", tmp_path / "run", out, "--json", *options)[1])
        model = eval(done["load_with"], {"transformers": transformers, "peft": peft}).eval()
        with torch.no_grad():
            loss = pair_loss(model, steps[-1]) if has_score_head else hf_runs.mean_loss(model, steps[-1])

        assert loss.item() == pytest.approx(records[-1]["loss"], rel=1e-4)
        assert any("vLLM" in remark for remark in done["remarks"]) == bool(options and not has_score_head)
        assert read(out / "tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert read(tmp_path / "out0/config.json")["rope_theta"] == 500
    if "added_tokens" in kind:
        assert read(out / "added_tokens.json") == {"train": 257}
        assert read(out / "tokenizer_config.json")["added_tokens_decoder"]["257"]["content"] == "train"
        assert transformers.AutoTokenizer.from_pretrained(out)("a train").input_ids == [97, 32, 257]


def pair_loss(model, batches):
    rows = [pair for batch in batches for pair in zip(batch["input_ids"], batch["sides"], strict=True)]
    sides = [tokens[numbers == side] for tokens, numbers in rows for side in range(numbers.max() + 1)]
    scores = torch.cat([model(side[None]).logits[0] for side in sides])
    return -torch.nn.functional.logsigmoid(scores[::2] - scores[1::2]).mean()


@pytest.mark.parametrize(("head", "is_tied"), [(0.0, True), (1.0, False), (None, False)])
def test_an_adapter_that_unties_the_output_layer_is_refused(tmp_path, head, is_tied):
    model = save_model(tmp_path / "model", tie_word_embeddings=True)
    shapes = {"lora_A": (2, 32), "lora_B": (32, 2)}
    tensors = {f"model.layers.{n}.self_attn.q_proj.{m}.weight": torch.zeros(shapes[m]) for n in (0, 1) for m in shapes}
    tensors["model.embed_tokens.weight"] = torch.zeros(261, 32)
    tensors |= {} if head is None else {"lm_head.weight": torch.full((261, 32), head)}
    peft.LoraConfig(r=2, lora_alpha=4).save_pretrained(tmp_path)
    save_file({f"base_model.model.{name}": tensors[name] for name in tensors}, tmp_path / "adapter_model.safetensors")

    report = check(
        "model=hf lora.rank=2 lora.targets=[q_proj] lora.modules=[embed_tokens]",
        f"model.path={model}",
        f"lora.init_from={tmp_path}",
    )

    assert report.ok if is_tied else "ties lm_head.weight" in found(report, "lora-init-from").message
