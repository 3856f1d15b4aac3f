"""Shards of tokens are read where they lie. The reference is numpy on the whole file."""

import os
import struct
import time
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.preparing import END, IGNORED, corpus_of, everything, plan_of, refusal, report_for
from tests.support.commands import losses, succeeded, trainyard
from tests.support.plans import SMALL
from trainyard.errors import Refused, RunFailed
from trainyard.plan.streams import stamped
from trainyard_plugins.data import shard_files
from trainyard_plugins.data.corpus import Corpus
from trainyard_plugins.data.order import Order

SEQ_LEN, WIDTH = 16, "data.token_dtype=uint16"


def documents(count, seed=0):
    generator = np.random.default_rng(seed)
    return [np.append(generator.integers(256, size=generator.integers(1, 40)), END) for _ in range(count)]


def write_shard(stem, form, texts):
    tokens = np.concatenate(texts).astype("<u2")
    if form == "npy":
        np.save(stem.with_suffix(".npy"), tokens)
        return
    header = struct.pack("<256i", 20240520, 1, len(tokens), *[0] * 253) if form == "llm.c" else b""
    stem.with_suffix(".bin").write_bytes(header + tokens.tobytes())
    if form == "megatron":  # with each document in two sentences
        lengths = np.array([size for text in texts for size in (1, len(text) - 1)], "<i4")
        write_index(stem, lengths, np.arange(0, len(lengths) + 1, 2))


def write_index(stem, lengths, starts):
    offsets = 2 * (np.cumsum(lengths, dtype="<i8") - lengths)
    head = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, len(lengths), len(starts))
    stem.with_suffix(".idx").write_bytes(head + lengths.tobytes() + offsets.tobytes() + starts.tobytes())


def assert_holds(corpus, texts):
    tokens, found = np.concatenate(texts), everything(corpus)
    size, starts = len(tokens) - 1, np.cumsum([len(text) for text in texts])[:-1]
    labels = tokens[1:].copy()
    labels[starts - 1] = IGNORED
    assert found["input_ids"].ravel()[:size].tolist() == tokens[:-1].tolist()
    assert found["labels"].ravel()[:size].tolist() == labels.tolist()
    assert set(found["labels"].ravel()[size:]) <= {IGNORED}
    restarts = np.flatnonzero(found["position_ids"].ravel()[:size] == 0)
    assert set(restarts) == {*range(0, size, SEQ_LEN), *starts}


def cached_bytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize("form", ["bare", "npy", "llm.c", "megatron"])
def test_every_token_is_learned_once_within_its_document_and_none_is_copied(tmp_path, form):
    texts = documents(3000)
    (folder := tmp_path / "shards").mkdir()
    for number, (low, high) in enumerate(pairwise((0, 1, 1400, 3000))):
        write_shard(folder / f"part-{number}", form, texts[low:high])

    corpus = corpus_of("tokens", folder, *[WIDTH] * (form == "bare"), f"data.cache_dir={tmp_path}/cache")

    assert_holds(corpus, texts)
    assert cached_bytes(tmp_path / "cache") < 0.3 * cached_bytes(folder)


def test_a_npy_with_no_header_needs_its_type(tmp_path):
    np.concatenate(texts := documents(99)).astype("<u4").tofile(path := tmp_path / "part-0-00000.npy")

    assert "data.token_dtype" in refusal("tokens", path)
    assert_holds(corpus_of("tokens", path, "data.token_dtype=uint32"), texts)


def test_an_index_and_not_the_end_token_divides_documents(tmp_path):
    texts = [np.array([1, END, 2, 3]), np.array([4, 5, 6])] * 9
    write_shard(tmp_path / "a", "megatron", texts)

    assert_holds(corpus_of("tokens", tmp_path / "a"), texts)


def test_an_end_token_that_never_comes_is_reported_and_another_can_be_named(tmp_path):
    texts = [np.append(text[:-1] % 200 + 1, 0) for text in documents(2000)]
    write_shard(tmp_path / "a", "npy", texts)

    assert any("data.end_token" in found.message for found in report_for("tokens", tmp_path / "a.npy").warnings)
    assert_holds(corpus_of("tokens", tmp_path / "a.npy", "data.end_token=0"), texts)


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.lists(st.sampled_from([0, 1, 7, 10**6]), min_size=1, max_size=60), st.data())
def test_an_index_is_searched_as_numpy_would(tmp_path_factory, gaps, data):
    numbers, path = np.cumsum(gaps, dtype="<i8"), tmp_path_factory.mktemp("index") / "numbers"
    numbers.tofile(path)
    low, high = sorted(data.draw(st.tuples(*[st.sampled_from([*numbers, *(numbers + 1), 0])] * 2)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shard_files, "BLOCK_NUMBERS", 4)
        ascending = shard_files.Ascending(shard_files.ShardFile(stamped(path)), 0, len(numbers), int(numbers[-1]))
        first, found = ascending.between(int(low), int(high))

    assert first == numbers.searchsorted(low)
    assert found.tolist() == numbers[(low <= numbers) & (numbers < high)].tolist()


def test_more_shards_than_may_be_open(tmp_path):
    texts, before = documents(3 * shard_files.MOST_OPEN), len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    for number, text in enumerate(texts):
        write_shard(tmp_path / f"{number:04d}", "npy", [text])

    assert_holds(corpus_of("tokens", tmp_path), texts)
    assert len(os.listdir("/proc/self/fd")) <= before + shard_files.MOST_OPEN + 8  # noqa: PTH208


@pytest.mark.parametrize("has_index", [False, True])
def test_terabytes_are_neither_read_nor_listed(tmp_path, has_index):
    tail = np.concatenate(documents(9)).astype("<u2")
    with (path := tmp_path / "vast.bin").open("wb") as file:
        file.seek(2 * 10**12)
        file.write(tail.tobytes())
    if has_index:
        lengths = np.array([*[10**9] * 1000, 5, len(tail) - 5], "<i4")
        write_index(path, lengths, np.arange(len(lengths) + 1))
    tracemalloc.start()

    plan = plan_of("tokens", path, WIDTH, "train.tokens=1e11", f"data.cache_dir={tmp_path}/cache")
    corpus = Corpus(plan)
    drawn = Order(plan, len(corpus)).batch(plan.steps - 1)
    last = corpus.batch([10**12 // SEQ_LEN, *drawn])

    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert last["input_ids"][0].tolist() == tail[:SEQ_LEN].tolist()
    assert (last["position_ids"][0, 5] == 0) == has_index
    assert max(drawn) > 2**32
    assert plan.steps == -(-(10**11) // (SEQ_LEN * plan.batch.global_size))
    assert peak < 100e6
    assert cached_bytes(tmp_path / "cache") < 20_000


def test_a_shard_that_is_written_to_ends_the_run(tmp_path):
    write_shard(tmp_path / "a", "npy", documents(50))
    corpus = corpus_of("tokens", tmp_path / "a.npy")
    time.sleep(0.02)

    with (tmp_path / "a.npy").open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\1\0")

    with pytest.raises(RunFailed, match=r"a\.npy has changed"):
        corpus.batch([0])


def test_a_token_beyond_the_vocabulary_is_named_though_no_sample_held_it(tmp_path):
    with (path := tmp_path / "a.bin").open("wb") as file:
        file.truncate(10**8)
        file.seek(2 * 1_000_003)
        file.write(struct.pack("<H", 60_000))
    corpus = corpus_of("tokens", path, WIDTH)

    with pytest.raises(Refused, match=r"a\.bin holds token 60000 as its token 1,000,004"):
        corpus.batch([1_000_000 // SEQ_LEN])


def test_a_fraction_holds_out_whole_documents_from_the_end_of_each_shard(tmp_path):
    texts = documents(200)
    write_shard(tmp_path / "a", "npy", texts)

    corpus = corpus_of("tokens", tmp_path / "a.npy", "data.eval_fraction=0.1")

    ends = np.cumsum([len(text) for text in texts])
    kept = abs(ends - 0.9 * ends[-1]).argmin() + 1
    assert_holds(corpus, texts[:kept])
    assert_holds(corpus.held_out, texts[kept:])


@pytest.mark.slow
def test_a_resume_sees_a_change_that_the_samples_miss(tmp_path):
    with (path := tmp_path / "a.bin").open("wb") as file:
        file.truncate(10**8)
    words = [*SMALL, "data=tokens", f"data.path={path}", WIDTH, f"run.dir={tmp_path}/run"]
    succeeded(trainyard("train", *words, "train.steps=2"))

    with path.open("r+b") as file:
        file.seek(2_000_000)
        file.write(b"\1\0")

    refused = trainyard("train", *words, "train.steps=3")
    assert refused.returncode == 2
    assert "a.bin" in refused.stdout + refused.stderr


@pytest.mark.slow
def test_shards_in_a_store_train_as_on_a_disk_in_any_layout(tmp_path, bucket):
    (folder := tmp_path / "shards").mkdir()
    for seed, form in enumerate(("megatron", "npy", "llm.c")):
        write_shard(folder / f"part-{seed}", form, documents(500, seed))
    for file in folder.iterdir():
        bucket.write(f"corpus/{file.name}", file.read_bytes())
    words, far = ["train", *SMALL, "data=tokens", "schedule=constant"], f"data.path={bucket.url}/corpus"

    succeeded(trainyard(*words, f"data.path={folder}", "train.steps=6", f"run.dir={tmp_path}/near"))
    succeeded(trainyard(*words, far, "train.steps=3", "cluster.procs_per_node=2", f"run.dir={tmp_path}/far"))
    succeeded(trainyard(*words, far, "train.steps=6", f"run.dir={tmp_path}/far"))

    assert losses(tmp_path / "far") == pytest.approx(losses(tmp_path / "near"), rel=1e-5)
    assert_holds(corpus_of("tokens", f"{bucket.url}/corpus/part-0"), documents(500))
    corpus = corpus_of("tokens", f"{bucket.url}/corpus/*.npy")
    assert_holds(corpus, documents(500, 1))
    assert "names no .bin or .npy" in refusal("tokens", f"{bucket.url}/corpse")
    assert "Only shards of tokens" in refusal("text", f"{bucket.url}/corpus")
    bucket.write("corpus/part-1.npy", bucket.read("corpus/part-1.npy")[:-2] + b"\1\0")
    with pytest.raises(RunFailed, match="has changed"):
        corpus.batch([0])
