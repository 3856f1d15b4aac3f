"""The cache is never stale, never half-written, and needs no more memory for more data."""

import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from tests.data.preparing import chat, corpus_of, learned, plan_of, refusal, spelt, write_lines
from tests.support.commands import start
from trainyard.errors import Refused, RunFailed
from trainyard.storage import read_json
from trainyard_plugins.data.corpus import Corpus
from trainyard_plugins.data.prepare import packing, text_unit

OF_TOKENS = ("train.bin", "tokens.bin")


@pytest.fixture
def book(tmp_path):
    (path := tmp_path / "book.txt").write_text("a" * 100)
    return path


@pytest.fixture(params=["data.packing=true", "data.packing=false"], ids=["stream", "rows"])
def form(request):
    return request.param


def tokens_of(plan):
    folder = Path(plan.data.folder)
    return next(folder / name for name in read_json(folder / "summary.json")["sizes"] if name.endswith(OF_TOKENS))


def test_prepared_data_is_used_again(book, form):
    plan = plan_of("text", book, form)
    written = tokens_of(plan).stat().st_mtime_ns

    assert plan_of("text", book, form, "train.seed=3").data.folder == plan.data.folder
    assert tokens_of(plan).stat().st_mtime_ns == written


def test_an_edit_that_keeps_size_and_date_is_seen(book):
    before, stamp = plan_of("text", book), book.stat()

    book.write_text("b" * 100)
    os.utime(book, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))

    assert set(spelt(learned(corpus_of("text", book)))) == {"b", "$"}
    assert plan_of("text", book).learning != before.learning


def test_an_edited_template_is_seen(tmp_path):
    path, template, digests = write_lines(tmp_path / "a.jsonl", [chat("q", "a")]), tmp_path / "mine.jinja", set()
    for separator in ":=":
        template.write_text("{% for m in messages %}" + separator + "{{ m.content }}{% endfor %}")
        digests.add(plan_of("chat", path, f"data.chat_template={template}").data.digest)

    assert len(digests) == 2


def test_moved_data_can_be_resumed(book):
    before = plan_of("text", book)

    assert plan_of("text", book.rename(book.with_name("moved.txt"))).learning == before.learning


def test_a_damaged_cache_is_prepared_again(book, form):
    plan = plan_of("text", book, form)
    os.truncate(tokens_of(plan), 68)

    assert len(corpus_of("text", book, form)) == 7
    shutil.rmtree(plan.data.folder)
    with pytest.raises(Refused, match="a folder that every node sees"):
        Corpus(plan)


def test_a_cache_that_cannot_be_written_is_refused(book):
    assert "is a file. Name a folder in data.cache_dir" in refusal("text", book, f"data.cache_dir={book}/cache")


def test_two_launches_at_once_clear_up_after_one_that_was_killed(tmp_path):
    path, cache = write_lines(tmp_path / "a.jsonl", [chat("question", "answer")] * 1000), tmp_path / "cache"
    words = ["data", "--json", "data=chat", f"data.path={path}", f"data.cache_dir={cache}"]
    dies_before_its_summary = (
        "import os, sys; from trainyard.cli import main; from trainyard_plugins.data.prepare import preparation; "
        "preparation.write_summary = lambda *_: os.kill(os.getpid(), 9); main(sys.argv[1:])"
    )
    assert subprocess.run([sys.executable, "-c", dies_before_its_summary, *words]).returncode == -9
    assert list(cache.glob(".*/train.bin"))
    assert not list(cache.glob("[!.]*/"))

    launches = [start(*words) for _ in range(2)]
    first, second = (launch.communicate(timeout=120)[0] for launch in launches)

    assert [launch.returncode for launch in launches] == [0, 0]
    assert first == second
    assert [folder.name for folder in cache.glob(".*")] == [".locks"]
    assert len(list(cache.glob("*/summary.json"))) == 1


@pytest.mark.parametrize("name", ["a.txt", "a.json", "a.csv"])
def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch, name):
    monkeypatch.setattr(packing, "WINDOW_WORDS", 1 << 16)
    monkeypatch.setattr(text_unit, "BATCHES_AHEAD", 0)  # or the peak would depend on how the threads meet
    head, line = {"a.txt": ("", "{}\n"), "a.json": ("[", '{{"text": "{}"}},'), "a.csv": ("text\n", "{}\n")}[name]
    peaks = []
    for records in (600, 1800):
        (tmp_path / name).write_text(head + line.format("word " * 1000) * records + "]")
        tracemalloc.start()
        plan_of("text", tmp_path / name, f"data.cache_dir={tmp_path}/cache", seq_len=512)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    assert peaks[1] < 1.2 * peaks[0]


def zero(path):
    path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize("ending", [".bin", ".crc"])
def test_a_small_cache_that_was_zeroed_is_prepared_again(tmp_path, form, ending):
    (book := tmp_path / "book.txt").write_text("words " * 99)
    before = learned(corpus_of("text", book, form))

    zero(tokens_of(plan_of("text", book, form)).with_suffix(ending))

    assert learned(corpus_of("text", book, form)) == before


def test_a_large_one_fails_the_step_that_reads_it_and_the_next_launch_prepares_it(tmp_path, monkeypatch, form):
    monkeypatch.setattr("trainyard.plan.data.SMALL_BYTES", 0)
    (book := tmp_path / "book.txt").write_text("words " * 99)
    before = learned(corpus_of("text", book, form))
    zero(tokens_of(plan_of("text", book, form)))

    with pytest.raises(RunFailed, match=r"are damaged, at (row|token) 0"):
        learned(corpus_of("text", book, form))
    assert learned(corpus_of("text", book, form)) == before
