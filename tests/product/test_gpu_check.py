"""`make bundle`, and the runner behind `make gpu-check`."""

import os
import subprocess
import sys
import zipfile
from importlib.metadata import PathDistribution

import psutil
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.commands import succeeded, wait_until
from tools.bundle import ROOT
from tools.gpu_check import BENCHMARKS, list_checks
from tools.timed_checks import Check, run_checks

# docs/gpu-hosts.md lists these.
ON_THE_HOST = "einops jinja2 msgpack ninja numpy packaging psutil py-cpuinfo pyyaml rich safetensors torch tqdm"
ON_THE_HOST += " transformers huggingface-hub"


def python(name, program, limit_seconds=60):
    return Check(name, [sys.executable, "-c", program], limit_seconds)


def tool(name, *words, **environment):
    command = [sys.executable, "-m", f"tools.{name}", *map(str, words)]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)


def run(folder, checks):
    passed = run_checks(checks, "# Heading", folder / "report.md")
    return passed, (folder / "report.md").read_text()


@pytest.mark.parametrize(("code", "verdict"), [(0, "passed"), (3, "FAILED with exit code 3")])
def test_later_checks_run_whatever_the_first_gives(code, verdict, tmp_path):
    passed, report = run(tmp_path, [python("first", f"exit({code})"), python("second", "print(6 * 7)")])

    assert passed == (code == 0)
    assert f"| first | {verdict} |" in report
    assert "| second | passed |" in report
    assert "\n42\n" in report


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_a_check_that_hangs_ends_with_its_children(tmp_path):
    # A shell's background job ignores SIGINT, as a rank inside a collective does.
    hanging = Check("hanging", ["sh", "-c", f"sleep 300 & echo $! > {tmp_path / 'pid'}; wait"], 2)

    passed, report = run(tmp_path, [hanging, python("next", "")])

    assert not passed
    assert "| hanging | FAILED: out of time |" in report
    assert "| next | passed |" in report
    wait_until(lambda: has_ended(int((tmp_path / "pid").read_text())), seconds=10)


def test_the_checks_and_the_benchmarks_each_fit_ten_minutes_and_the_defaults_come_first():
    checks = list_checks("cuda", has_several=False)

    assert checks[0].name == "defaults"
    for is_benchmark in (False, True):
        assert sum(check.limit_seconds for check in checks if (check.name in BENCHMARKS) == is_benchmark) <= 540


def test_without_a_gpu_nothing_runs(tmp_path):
    result = tool("gpu_check", "--report", tmp_path / "report.md", CUDA_VISIBLE_DEVICES="")

    assert result.returncode == 1
    assert "DEVICE=cpu" in result.stderr
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "report.md").exists()


@pytest.mark.slow
def test_the_bundle_is_small_and_meets_every_need_that_the_host_does_not(tmp_path):
    succeeded(tool("bundle", "--python", "3.12", "--machine", "x86_64", "--folder", tmp_path))
    wheels = list(tmp_path.iterdir())
    held = []
    for wheel in wheels:
        held += [
            PathDistribution(entry) for entry in zipfile.Path(wheel).iterdir() if entry.name.endswith(".dist-info")
        ]
    versions = {canonicalize_name(package.name): package.version for package in held}

    assert sum(wheel.stat().st_size for wheel in wheels) < 40 << 20
    libraries = zipfile.ZipFile(next(tmp_path.glob("bitsandbytes-*"))).namelist()
    assert {"bitsandbytes/libbitsandbytes_cpu.so", "bitsandbytes/libbitsandbytes_cuda130.so"} <= {*libraries}
    assert versions.keys() >= {"trainyard", "peft", "bitsandbytes"}
    host = {"python_version": "3.12", "platform_machine": "x86_64", "extra": ""}
    for need in (Requirement(line) for package in held for line in package.requires or ()):
        name = canonicalize_name(need.name)
        if name not in ON_THE_HOST.split() and (not need.marker or need.marker.evaluate(host)):
            assert versions[name] in need.specifier, need
