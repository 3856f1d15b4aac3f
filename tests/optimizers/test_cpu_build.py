"""The build cache on shared, damaged and read-only folders, and the portable build."""

import os
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.optimizers.arena import Arena
from tests.optimizers.back_ends import CPU
from tests.optimizers.reference import ADAMW, HYPER
from trainyard_plugins.optimizers.kernels import cpu
from trainyard_plugins.optimizers.kernels.cpu_build import cache_folder, find_compiler, load_library
from trainyard_plugins.optimizers.shards import Scaling

SOURCE = 'extern "C" int answer() { return 42; }'


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINYARD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


@pytest.fixture
def wrap_compiler(tmp_path, monkeypatch):
    """Sets CXX to a script that runs some shell and then the real compiler, always under one name."""
    real, script = shlex.join(find_compiler()), tmp_path / "compiler"

    def wrap(prelude="", flags=""):
        script.write_text(f'#!/bin/sh\n{prelude}\nexec {real} "$@" {flags}\n')
        script.chmod(0o755)
        monkeypatch.setenv("CXX", str(script))

    return wrap


def test_where_the_cache_is(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("TRAINYARD_CACHE", str(tmp_path / "own"))
    assert cache_folder() == tmp_path / "own/kernels"
    monkeypatch.delenv("TRAINYARD_CACHE")
    assert cache_folder() == tmp_path / "xdg/trainyard/kernels"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_folder() == tmp_path / ".cache/trainyard/kernels"


def test_a_second_load_does_not_build(cache, wrap_compiler):
    wrap_compiler()
    load_library("test", SOURCE)
    wrap_compiler('case "$*" in *-shared*) exit 1;; esac')
    assert load_library("test", SOURCE).answer() == 42


def test_another_source_cpu_or_compiler_gets_its_own_build(cache, wrap_compiler):
    wrap_compiler()
    assert load_library("test", SOURCE).answer() == 42
    assert load_library("test", SOURCE.replace("42", "43")).answer() == 43
    # The same command on another node: only what the compiler predefines there differs.
    for difference in ("-D__SOME_CPU_FEATURE__", "-U__GNUC_MINOR__ -D__GNUC_MINOR__=99"):
        wrap_compiler(flags=difference)
        load_library("test", SOURCE)
    assert len(list(cache.iterdir())) == 4


def test_builds_that_start_together_all_finish(cache):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: load_library("test", SOURCE).answer(), range(4))) == [42] * 4
    assert {path.suffix for path in cache.iterdir()} == {".so"}


def test_a_truncated_library_is_rebuilt(cache, tmp_path, monkeypatch):
    load_library("test", SOURCE)
    (built,) = cache.iterdir()
    damaged = tmp_path / "damaged" / "kernels" / built.name  # a new path, which is not loaded already
    damaged.parent.mkdir(parents=True)
    damaged.write_bytes(built.read_bytes()[:2000])
    monkeypatch.setenv("TRAINYARD_CACHE", str(tmp_path / "damaged"))
    assert load_library("test", SOURCE).answer() == 42


def test_an_unwritable_cache(cache):
    cache.parent.write_text("a file where the folder should be stops even root")
    assert load_library("test", SOURCE).answer() == 42


@pytest.mark.slow
def test_a_killed_build_does_not_block_the_next(cache, wrap_compiler, tmp_path):
    wrap_compiler('case "$*" in *-shared*) for out; do :; done; echo half > "$out"; kill -9 $PPID; exit;; esac')
    code = f"from {load_library.__module__} import load_library; load_library('test', {SOURCE!r})"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(tmp_path)}
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == -signal.SIGKILL
    wrap_compiler()
    assert load_library("test", SOURCE).answer() == 42


def test_a_compiler_without_openmp_or_native_flags_gives_the_same_bits(cache, wrap_compiler, monkeypatch):
    def after_a_step(make):
        arena, total = Arena(), CPU.total()
        kernel = make(ADAMW, [arena.shard(ADAMW, 40_001, torch.float16)])
        grads = [arena.tensor(40_001, torch.float16)]
        kernel.sum_squares(grads, total)
        kernel.update(grads, total, Scaling(max_norm=1.0), HYPER, 1)
        return torch.cat([arena.snapshot(), total.view(torch.uint8)])

    native = after_a_step(CPU.kernel)
    wrap_compiler('case "$*" in *native*|*openmp*) exit 1;; esac')
    monkeypatch.setattr(cpu, "library_for", cpu.library_for.__wrapped__)
    assert torch.equal(after_a_step(cpu.CpuKernel), native)
