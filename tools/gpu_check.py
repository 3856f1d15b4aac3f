"""Checks Trainyard on this host's GPUs, with no network. Run it from the root of the repository."""

import argparse
import importlib.util
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from tools.bundle import BUNDLE, PIP, ROOT
from tools.timed_checks import Check, run_checks

INSTALLED = ROOT / "dist" / "installed"
BENCHMARKS = ("step-speed", "optimizer-speed")  # which run only when they are named
CPU_PATIENCE = 4  # the limits on the CPU, over those on a GPU
# The project's own pythonpath would put the checkout's code before the bundle's.
PYTEST = [sys.executable, "-m", "pytest", "-o", "pythonpath=.", "-p", "no:cacheprovider", "--tb=short"]
VERSIONS = "import trainyard.versions as v; print(v.recorded_versions(), 'from', v.__file__.rpartition('/')[0])"


def list_checks(device: str, has_several: bool) -> list[Check]:
    """Returns the checks, the most important first."""
    if device == "cuda":
        patience, kernels = 1, ["tests/optimizers", "-m", "gpu and not huge"]
        step_size, update_size = [], "2e8"
    else:
        patience, kernels = CPU_PATIENCE, ["tests/optimizers/test_step.py", "-k", "cpu"]
        step_size, update_size = ["--quick"], "1e6"

    def tests(name: str, seconds: int, *chosen: str) -> Check:
        return Check(name, [*PYTEST, *chosen], seconds * patience)

    def benchmark(name: str, seconds: int, module: str, *more: str) -> Check:
        return Check(
            name, [sys.executable, "-m", f"benchmarks.{module}", "--device", device, *more], seconds * patience
        )

    checks = [
        tests("defaults", 110, "-v", "tests/engines/test_defaults_on_gpu.py"),
        tests("tasks", 80, "-v", "tests/engines/test_tasks_on_gpu.py"),
        tests("kernels", 80, "-v", "tests/models/test_kernels_on_gpu.py"),
        tests("optimizer", 65, "-q", *kernels),
        tests("training", 140, "-v", "tests/engines/test_on_gpu.py"),
        tests("memory-and-waits", 65, "-v", "-rA", "tests/engines/test_costs_on_gpu.py"),
    ]
    if has_several:
        checks.append(tests("several-gpus", 240, "-v", "tests/engines/test_on_several_gpus.py"))
    return [
        *checks,
        benchmark("step-speed", 420, "against_fsdp", *step_size),
        benchmark("optimizer-speed", 120, "bare_update", "--cases", update_size),
    ]


def install_bundle() -> None:
    """Installs into a folder of our own, and makes child processes look there first."""
    wheels = sorted(BUNDLE.glob("*.whl"))
    if not wheels:
        sys.exit(f"{BUNDLE} holds no wheels. Run `make bundle` on a machine with a network, and copy that folder here.")
    shutil.rmtree(INSTALLED, ignore_errors=True)
    command = [*PIP, "install", "--no-index", "--no-deps", "--no-compile", "--target", INSTALLED, *wheels]
    if subprocess.run(command, env=os.environ | {"PIP_ROOT_USER_ACTION": "ignore"}).returncode:
        version = ".".join(platform.python_version_tuple()[:2])
        sys.exit(
            f"pip could not install {BUNDLE}, and says why above. The bundle for this host is made by "
            f"`make bundle BUNDLE_PYTHON={version} BUNDLE_MACHINE={platform.machine()}`."
        )
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(INSTALLED), os.environ.get("PYTHONPATH")]))


def find_gpus() -> list[str]:
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no CUDA device. `make gpu-check DEVICE=cpu` checks the CPU instead.")
    return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]


def describe(gpus: list[str]) -> str:
    versions = subprocess.run([sys.executable, "-c", VERSIONS], stdout=subprocess.PIPE, text=True).stdout.strip()
    return f"# Trainyard on {', '.join(gpus) or 'the CPU'}\n\nPython {platform.python_version()}, {versions}"


def main() -> None:
    started = time.monotonic()
    names = [check.name for check in list_checks("cuda", has_several=True)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--from-bundle", action="store_true", help="install dist/bundle/ first, and check that")
    parser.add_argument("--only", nargs="+", choices=names, default=[], help="run these checks alone")
    parser.add_argument("--report", type=Path, default=ROOT / "dist" / "gpu-check.md")
    arguments = parser.parse_args()
    for package in ("torch", "transformers", "pytest"):
        if not importlib.util.find_spec(package):
            sys.exit(f"{sys.executable} has no {package}. Name a Python that has it: make gpu-check PYTHON=...")

    gpus = find_gpus() if arguments.device == "cuda" else []
    has_several = len(gpus) != 1  # two ranks on the CPU stand in for two GPUs
    chosen = arguments.only or set(names) - set(BENCHMARKS)
    checks = [check for check in list_checks(arguments.device, has_several) if check.name in chosen]
    if "several-gpus" in arguments.only and not has_several:
        parser.error("several-gpus needs two GPUs, and torch sees one. Leave it out of --only.")
    if arguments.from_bundle:
        install_bundle()
    os.environ.update(
        GPU_CHECK_DEVICE=arguments.device,
        HF_HUB_OFFLINE="1",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",  # a host's own plugins can take seconds to import
        PYTHONUNBUFFERED="1",
        PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),  # for ninja
    )
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))  # unwinds, which ends the running check
    passed = run_checks(checks, describe(gpus), arguments.report)
    print(f"{time.monotonic() - started:.0f} s in all. The report is {arguments.report}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
