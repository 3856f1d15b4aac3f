"""Data through the `datasets` library, from folders and from a stand-in for the hub."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote, urlsplit

import datasets
import pytest

from tests.data.preparing import chat, learned, plan_of, refusal, shown, spelt, write_lines
from tests.support.commands import succeeded
from tests.support.hf_models import save_model
from tests.support.plans import plan_for
from trainyard.errors import Refused
from trainyard_plugins.data.corpus import Corpus

SPLITS = {"train": [chat("Why?", letter) for letter in "abcdefghij"], "test": [chat("Why?", letter) for letter in "xy"]}


@pytest.fixture(autouse=True)
def private_datasets(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


def saved(folder):
    datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in SPLITS.items()}).save_to_disk(folder)
    return []


def repository(folder):
    folder.mkdir()
    for name, rows in SPLITS.items():
        write_lines(folder / f"{name}.jsonl", rows)
    files = [{"split": name, "path": f"{name}.jsonl"} for name in SPLITS]
    configs = [{"config_name": "all", "data_files": files}, {"config_name": "few", "data_files": "test.jsonl"}]
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    return ["data.subset=all"]


def answers(samples):
    return "".join(sorted(spelt(learned(samples)).replace("$", "")))


@pytest.mark.parametrize("write", [saved, repository])
def test_splits_and_slices_of_a_folder(tmp_path, write):
    words = [*write(tmp_path / "set"), "data=chat", f"data.dataset={tmp_path / 'set'}"]

    corpus = Corpus(plan_for(*words, "data.split='train[:20%]+train[-1:]'", "data.eval_split=test"))

    assert (answers(corpus), answers(corpus.held_out)) == ("abj", "xy")
    assert answers(Corpus(plan_for(*words, "data.max_records=3"))) == "abc"
    with pytest.raises(Refused, match=r"valid.*Check data\.dataset"):
        plan_for(*words, "data.split=valid")


def test_a_saved_split_is_a_path_like_any_other(tmp_path):
    saved(tmp_path / "set")

    corpus = Corpus(plan_of("chat", tmp_path / "set/train", f"data.eval_path={tmp_path / 'set/test'}", seq_len=64))

    assert (answers(corpus), answers(corpus.held_out)) == ("abcdefghij", "xy")
    assert "holds the splits test, train" in refusal("chat", tmp_path / "set")


def test_a_chat_template_comes_from_another_model(tmp_path):
    template = "{% for m in messages %}<{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    (save_model(tmp_path / "other") / "chat_template.jinja").write_text(
        template + "{{ '<a:' if add_generation_prompt }}"
    )

    texts, _ = shown(
        "chat", write_lines(tmp_path / "a.jsonl", SPLITS["test"][:1]), f"data.chat_template={tmp_path / 'other'}"
    )

    assert texts == ["<u:Why?$<a:[x$]"]


COMMITS = {"main": "1" * 40, "v0": "0" * 40}


@pytest.fixture
def hub(tmp_path):
    """Serves each revision's folder, as a data set or a model. Yields a runner, and the files that were sent."""
    sent = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            asked = next(
                (path.split(mark)[1].split("/")[0] for mark in ("/revision/", "/tree/", "/resolve/") if mark in path),
                "main",
            )
            revision = next((name for name, commit in COMMITS.items() if asked in (name, commit)), None)
            files = {file.name: file.read_bytes() for file in (tmp_path / revision).iterdir()} if revision else {}
            name, commit = path.rpartition("/")[2], COMMITS.get(revision, "")
            body = files.get(name) if "/resolve/" in path else None
            if body and self.command == "GET":
                sent.append(name)
            if files and "/tree/" in path and name == asked:
                body = json.dumps(
                    [{"type": "file", "path": n, "size": len(files[n]), "oid": commit} for n in files]
                ).encode()
            elif files and path.startswith("/api/") and "/tree/" not in path:
                body = json.dumps(
                    {"id": "yard/set", "sha": commit, "siblings": [{"rfilename": n} for n in files]}
                ).encode()
            self.send_response(200 if body else 404)
            if not body:
                self.send_header("X-Error-Code", "EntryNotFound" if revision else "RevisionNotFound")
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body or b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    def run(*words):
        """The library would also ask the hub's other hosts, for statistics and converted copies."""
        program = (
            "import datasets.config as c, sys, trainyard.cli as t; c.USE_PARQUET_EXPORT = False; sys.exit(t.main())"
        )
        variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "hf")}
        variables |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-c", program, *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, env=variables, cwd=tmp_path)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield run, sent
        server.shutdown()


@pytest.mark.slow
def test_a_data_set_is_fetched_once_at_its_revision(tmp_path, hub):
    run, sent = hub
    for revision in COMMITS:
        (tmp_path / revision).mkdir()
        write_lines(tmp_path / revision / "train.jsonl", [chat("Which?", f"It is {revision}.")])
    words = ["data", "data=chat", "data.dataset=yard/set"]

    first, again = (succeeded(run(*words, "data.revision=v0")).stdout for _ in range(2))

    assert first == again
    assert "It is v0." in first
    assert f"revision   {COMMITS['v0']}" in first
    assert sent == ["train.jsonl"]
    moved = {"main": "2" * 40}
    before = succeeded(run(*words)).stdout
    write_lines(tmp_path / "main/train.jsonl", [chat("Which?", "It is new.")])
    with mock.patch.dict(COMMITS, moved):
        assert "It is main." in before and "It is new." in succeeded(run(*words)).stdout
    missing = run(*words, "data.revision=v9")
    assert (missing.returncode, "Traceback" in missing.stderr) == (2, False)


@pytest.mark.matrix
def test_a_large_data_set_is_fetched_only_as_far_as_the_run_needs(tmp_path, hub):
    run, sent = hub
    (tmp_path / "main").mkdir()
    for number in range(4):
        write_lines(tmp_path / f"main/train-{number}.jsonl", [{"text": "words " * 1000}] * 500)

    done = succeeded(run("train", "data=text", "data.dataset=yard/set", "train.tokens=2000", "data.seq_len=16"))

    assert sent == ["train-0.jsonl"]
    assert "data.max_tokens=[2200]" in done.stdout


@pytest.mark.slow
def test_a_model_trains_and_exports_at_its_revision(tmp_path, hub):
    run, _ = hub
    save_model(tmp_path / "main")
    save_model(tmp_path / "v0", num_hidden_layers=1)
    words = ["model=hf", "model.path=yard/set", "train.steps=1", "lora.rank=1", "run.dir=run"]

    succeeded(run("train", *words, "model.revision=v0"))
    succeeded(run("export", "run", "out"))

    assert json.loads((tmp_path / "run/plan.json").read_text())["learning"]["model.revision"] == COMMITS["v0"]
    assert json.loads((tmp_path / "out/config.json").read_text())["num_hidden_layers"] == 1
    succeeded(run("check", *words, f"model.revision='{COMMITS['v0']}'"))
    assert "has no revision v9" in run("check", *words, "model.revision=v9").stdout


@pytest.mark.slow
def test_a_run_keeps_its_commit_when_the_branch_moves(tmp_path, hub):
    run, _ = hub
    save_model(tmp_path / "main")
    words = ["model=hf", "model.path=yard/set", "lora.rank=1", "batch.global_size=2", "run.dir=run"]
    succeeded(run("train", *words, "train.steps=1"))
    shutil.move(tmp_path / "main", tmp_path / "v0")
    save_model(tmp_path / "main", num_hidden_layers=1)

    with mock.patch.dict(COMMITS, {"main": "2" * 40, "v0": COMMITS["main"]}):
        (tmp_path / "hf/hub/models--yard--set/refs/main").write_text(COMMITS["main"])  # as another download leaves it
        resumed = json.loads(succeeded(run("check", *words, "train.steps=2", "--json")).stdout)
        succeeded(run("export", "run", "out"))

    assert resumed["plan"]["config"]["model"]["revision"] == COMMITS["main"]
    assert json.loads((tmp_path / "out/config.json").read_text())["num_hidden_layers"] == 2
