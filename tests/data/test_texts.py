"""Text is tokenised once, on all cores, as far as the run needs, and a kill loses little of that."""

import subprocess
import sys

import pytest

from tests.data.preparing import corpus_of, learned, plan_of, spelt, write_lines
from trainyard import check
from trainyard.errors import Refused
from trainyard.launch.start import check_and_prepare
from trainyard.resolver.checker import Checker
from trainyard_plugins.data.corpus import Corpus
from trainyard_plugins.data.prepare import text_unit, texts


def numbered(letter, count):
    return [{"text": f"{letter}{number:06d} " * 20} for number in range(count)]


def written(cache):
    return {file: file.stat().st_mtime_ns for file in cache.glob("texts/*/tokens.bin")}


def test_another_length_or_mixture_tokenises_only_what_is_new(tmp_path):
    first, second, third = (write_lines(tmp_path / f"{letter}.jsonl", numbered(letter, 9)) for letter in "abc")
    cache = f"data.cache_dir={tmp_path}/cache"
    plan_of("text", [first, second], "data.weights=[1,1]", cache)
    before = written(tmp_path / "cache")

    plan_of("text", first, cache, seq_len=50)
    plan_of("text", [third, second, first], "data.weights=[1,2,3]", cache, seq_len=33)

    after = written(tmp_path / "cache")
    assert (len(before), len(after)) == (2, 3)
    assert before.items() <= after.items()


def test_several_processes_give_the_tokens_of_one_and_its_refusals(tmp_path, monkeypatch):
    (folder := tmp_path / "web").mkdir()
    for letter in "abcde":
        write_lines(folder / f"{letter}.jsonl", numbered(letter, 30))
    alone = learned(corpus_of("text", folder))
    monkeypatch.setattr("trainyard.plan.streams.UNIT_BYTES", 1)
    monkeypatch.setattr(texts, "LEAST_SHARED_BYTES", 0)
    monkeypatch.setattr(texts, "usable_cores", lambda: 2)
    monkeypatch.setattr(texts, "UnitTokeniser", None)  # of this process

    assert learned(corpus_of("text", folder, f"data.cache_dir={tmp_path}/cache")) == alone
    for letter in "fg":
        (folder / f"{letter}.jsonl").write_text('{"text": "a"}\n{"text": \n')
    with pytest.raises(Refused, match=r"[fg]\.jsonl:2: this record is not valid JSON"):
        plan_of("text", folder, f"data.cache_dir={tmp_path}/cache")


KILLED_AT_THE_SIXTH_BATCH = """
import itertools, os, sys, time
from trainyard.cli import main
from trainyard_plugins.data.prepare import text_unit
count, words = itertools.count(1), text_unit.text_words
text_unit.SAVE_SECONDS = text_unit.BATCHES_AHEAD = 0
text_unit.text_words = lambda *given: os.kill(os.getpid(), 9) if next(count) == 6 else words(*given)
main(sys.argv[1:])
"""


def test_a_kill_loses_only_the_last_batch(tmp_path, monkeypatch):
    path, cache = write_lines(tmp_path / "a.jsonl", numbered("a", 30_000)), f"data.cache_dir={tmp_path}/cache"
    batches, words = [], text_unit.text_words
    monkeypatch.setattr(text_unit, "text_words", lambda *given: batches.append(1) or words(*given))
    unbroken, all_batches = plan_of("text", path), len(batches)
    command = [sys.executable, "-c", KILLED_AT_THE_SIXTH_BATCH, "data", "data=text", f"data.path={path}", cache]
    assert subprocess.run(command).returncode == -9
    with next(tmp_path.glob("cache/texts/*/tokens.bin")).open("ab") as file:
        file.write(b"half a batch")

    assert plan_of("text", path, cache).data.digest == unbroken.data.digest
    assert len(batches) - all_batches == all_batches - 5


def test_data_sets_mix_as_files_do_and_are_read_as_far_as_asked(tmp_path):
    for letter in "ab":
        (tmp_path / letter).mkdir()
        write_lines(tmp_path / letter / "train.jsonl", numbered(letter, 20_000 if letter == "a" else 9))
    words = ["data=text", f"data.dataset=[{tmp_path}/a,{tmp_path}/b]", "data.weights=[3,1]", "data.seq_len=16"]

    whole, part = (
        check_and_prepare(Checker(launching=True), [*words, *more]).plan for more in ([], ["data.max_tokens=999"])
    )

    files = plan_of("text", [tmp_path / letter / "train.jsonl" for letter in "ab"], "data.weights=[3,1]")
    assert (whole.data.sources, whole.course) == (files.data.sources, files.course)
    assert 999 / 16 <= part.data.sources[0][0] < whole.data.sources[0][0] / 2
    assert spelt(Corpus(part).batch([0])["input_ids"][0].tolist()) == "a000000 a000000 "


def test_the_check_counts_the_cache(tmp_path):
    with (path := tmp_path / "vast.txt").open("w") as file:
        file.write("words " * 9999)
        file.truncate(4 * 10**12)

    refused = check(["data=text", f"data.path={path}", "train.steps=9"])

    assert [finding.rule for finding in refused.errors] == ["cache-space"]
