"""Compiles C++ for this CPU and caches the result.

There is no lock for a killed build to leave behind. Ranks that start together each build, which takes
seconds, and publish by an atomic rename.
"""

import contextlib
import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from trainyard.storage import cache_root, drafting

from .protocol import KernelUnavailable

# No contraction into FMA: results are then the same on every CPU, and in vector loops and their tails.
COMMON_FLAGS = ("-std=c++17", "-O3", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off", "-fPIC")
COMPILER_TIMEOUT_SECONDS = 300


def cache_folder() -> Path:
    return cache_root() / "kernels"


def find_compiler() -> list[str]:
    if chosen := shlex.split(os.environ.get("CXX", "")):
        return chosen
    for name in ("g++", "c++", "clang++"):
        if shutil.which(name):
            return [name]
    raise KernelUnavailable("no C++ compiler was found. Install g++, or set CXX.")


def load_library(name: str, source: str) -> ctypes.CDLL:
    """Load `source` as built with the best flags that the compiler accepts."""
    compiler = find_compiler()
    for flags in _flag_choices():
        try:
            return _load(name, source, [*compiler, *COMMON_FLAGS, *flags])
        except (OSError, subprocess.TimeoutExpired) as error:
            failure = str(error)
        except subprocess.CalledProcessError as error:
            failure = error.stderr.strip()[-500:] or f"exit status {error.returncode}"
    raise KernelUnavailable(f"the C++ compiler `{shlex.join(compiler)}` could not build it: {failure}")


def _flag_choices() -> Iterator[list[str]]:
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    yield from ([native, "-fopenmp"], ["-fopenmp"], [native], [])


def _load(name: str, source: str, command: list[str]) -> ctypes.CDLL:
    # The predefined macros spell out the compiler's version and each CPU feature that it will use.
    macros = sorted(_run([*command, "-dM", "-E", "-x", "c++", "-"], "").splitlines())
    identity = [source, *command, *macros, *platform.libc_ver()]
    stem = f"{name}-{_digest(repr(identity).encode())}"

    # RuntimeError: the user has no home folder.
    with contextlib.suppress(OSError, RuntimeError):
        for cached in cache_folder().glob(f"{stem}-*.so"):
            # Loading a truncated library would crash the process, so its name holds its checksum.
            if cached.stem.endswith(_digest(cached.read_bytes())):
                return ctypes.CDLL(str(cached))

    with tempfile.TemporaryDirectory(prefix="trainyard-build-", ignore_cleanup_errors=True) as scratch:
        built = Path(scratch) / f"{stem}.so"
        _run([*command, "-shared", "-x", "c++", "-", "-o", str(built)], source)
        with contextlib.suppress(OSError, RuntimeError):
            return ctypes.CDLL(str(_publish(stem, built.read_bytes())))
        return ctypes.CDLL(str(built))  # the cache is read-only, full or mounted noexec


def _publish(stem: str, library: bytes) -> Path:
    path = cache_folder() / f"{stem}-{_digest(library)}.so"
    path.parent.mkdir(parents=True, exist_ok=True)
    with drafting(path) as draft:
        draft.write_bytes(library)
    return path


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _run(command: list[str], source: str) -> str:
    return subprocess.run(
        command, input=source, capture_output=True, text=True, check=True, timeout=COMPILER_TIMEOUT_SECONDS
    ).stdout
