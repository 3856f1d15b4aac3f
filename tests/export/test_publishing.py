"""The model card, and its way to a hub on loopback."""

import base64
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from tests.data.preparing import write_lines
from tests.support.commands import metrics, succeeded, trainyard
from tests.support.hf_models import save_model
from tests.support.pages import Page
from tests.support.plans import SMALL

pytestmark = pytest.mark.slow
ODD_NAME = "<img src=x>|`[a](b)*c*.jsonl"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private-folder")
    write_lines(folder / ODD_NAME, [{"text": f"line {number} " * 6} for number in range(60)])
    words = [*SMALL, "data=text", f"data.path='{folder / ODD_NAME}'", "data.eval_fraction=0.1", "train.steps=2"]
    succeeded(trainyard("train", *words, f"run.dir={folder}/run"))
    return folder / "run"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Each model is its privacy and its files."""
    models = {}

    class Handler(BaseHTTPRequestHandler):
        def answer(self, content, status=200):
            body = json.dumps(content).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def do_GET(self):
            _, _, _, owner, name, *rest = urlsplit(self.path).path.split("/")
            model = models[f"{owner}/{name}"]
            files = [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in model["files"]]
            self.answer(
                files if "tree" in rest else {"id": f"{owner}/{name}", "private": model["private"], "sha": "0" * 40}
            )

        def do_POST(self):
            path, body = urlsplit(self.path).path, self.rfile.read(int(self.headers["Content-Length"]))
            name, address = "/".join(path.split("/")[3:5]), f"http://127.0.0.1:{self.server.server_port}"
            if path == "/api/validate-yaml":
                self.answer({})
            elif self.headers["Authorization"] != "Bearer made-up":
                self.answer({"error": "Invalid credentials"}, 401)
            elif path == "/api/repos/create":
                asked = json.loads(body)
                name, is_private = f"{asked['organization']}/{asked['name']}", asked.get("visibility") == "private"
                status = 409 if name in models else 200
                models.setdefault(name, {"private": asked.get("private", is_private), "files": {}})
                self.answer({"url": f"{address}/{name}"}, status)
            elif "/preupload/" in path:
                files = json.loads(body)["files"]
                self.answer(
                    {"files": [{"path": one["path"], "uploadMode": "regular", "shouldIgnore": False} for one in files]}
                )
            else:
                for line in map(json.loads, body.splitlines()):
                    if line["key"] == "file":
                        models[name]["files"][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                    elif line["key"] == "deletedFile":
                        del models[name]["files"][line["value"]["path"]]
                self.answer({"commitUrl": f"{address}/{name}/commit/{'1' * 40}", "commitOid": "1" * 40})

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name in [name for name in os.environ if name.startswith("HF_")]:
            monkeypatch.delenv(name)
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "hf")}
        for name, value in (variables | {"HF_TOKEN": "made-up", "HF_HUB_DISABLE_TELEMETRY": "1"}).items():
            monkeypatch.setenv(name, value)
        yield models
        server.shutdown()


def test_the_card_has_the_data_the_settings_and_the_results_as_text(run, tmp_path):
    succeeded(trainyard("export", run, tmp_path / "out"))

    card = ModelCard.load(tmp_path / "out/README.md")
    page = Page(MarkdownIt().enable("table").render(card.text))
    assert card.data.library_name == "transformers"
    assert f"\n{ODD_NAME}\n" in page.text
    assert {tag for tag, _ in page.tags}.isdisjoint(("img", "a", "em"))
    assert f"{metrics(run)[-1]['eval_loss']:.5g}" in page.text
    assert "optimizer.lr" in page.text
    assert "private-folder" not in card.content


def test_a_folder_is_never_named_as_a_base_on_the_hub(tmp_path):
    (tmp_path / "models").mkdir()
    save_model(tmp_path / "models/base")
    words = ["model=hf", "model.path=models/base", "lora.rank=1", "train.steps=1", "batch.global_size=2", "run.dir=run"]
    succeeded(trainyard("train", *words, cwd=tmp_path))

    succeeded(trainyard("export", "run", "out", "--adapter", cwd=tmp_path))

    card = ModelCard.load(tmp_path / "out/README.md")
    assert (card.data.base_model, card.data.library_name, "from `base`" in card.text) == (None, "peft", True)


@pytest.mark.cold
def test_a_push_is_private_and_replaces_the_earlier_weights(run, tmp_path, hub):
    succeeded(trainyard("export", run, tmp_path / "first", "--push=yard/model", "--shard-gb=0.00005"))
    assert "model.safetensors.index.json" in hub["yard/model"]["files"]

    done = succeeded(trainyard("export", run, tmp_path / "out", "--push=yard/model"))

    files = {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    assert hub == {"yard/model": {"private": True, "files": files}}
    assert done.stderr == ""


@pytest.mark.cold
def test_nothing_becomes_public_unless_asked(run, tmp_path, hub, monkeypatch):
    hub["yard/open"] = {"private": False, "files": {}}

    refused = trainyard("export", run, tmp_path / "out", "--push=yard/open")
    assert (refused.returncode, hub["yard/open"]["files"], "--public" in refused.stderr) == (2, {}, True)
    succeeded(trainyard("export", run, tmp_path / "out", "--push=yard/new", "--public"))
    assert hub["yard/new"]["private"] is False

    monkeypatch.setenv("HF_TOKEN", "another")
    refused = trainyard("export", run, tmp_path / "never", "--push=yard/third")
    assert (refused.returncode, "hf auth login" in refused.stderr, (tmp_path / "never").exists()) == (2, True, False)
