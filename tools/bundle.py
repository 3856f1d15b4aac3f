"""Writes the wheels that a GPU host with torch and transformers lacks to dist/bundle/."""

import argparse
import io
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
BUNDLE = ROOT / "dist" / "bundle"
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"]
# These hold no compiled code, so a wheel that is built here runs on any host. The host has their other needs.
PURE = ["deepspeed", "hjson", "hydra-core", "omegaconf", "antlr4-python3-runtime==4.9.*", "peft", "accelerate"]
# These come with all that they need, as built for the host.
COMPILED = ["plotly", "xopen", "pydantic>=2", "torchao"]
# This is compiled too, and needs only torch.
WITHOUT_ITS_NEEDS = ["bitsandbytes"]


def as_the_project_asks(names: list[str]) -> list[str]:
    """Adds the bounds that pyproject.toml gives."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (
        project["dependencies"] + project["optional-dependencies"]["fp8"] + project["optional-dependencies"]["qlora"]
    )
    asked = {re.split("[<>=]", line)[0]: line for line in lines}
    return [asked.get(name, name) for name in names]


def gather_wheels(folder: str, python: str, machine: str) -> None:
    platforms = [f"--platform=manylinux{glibc}_{machine}" for glibc in ("_2_28", "_2_24", "2014")]
    download = [*PIP, "download", "--only-binary=:all:", f"--python-version={python}", *platforms, "--dest", folder]
    subprocess.run([*download, *as_the_project_asks(COMPILED)], check=True)
    subprocess.run([*download, "--no-deps", *as_the_project_asks(WITHOUT_ITS_NEEDS)], check=True)
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", folder, ROOT, *as_the_project_asks(PURE)], check=True)


def keep_one_cuda(wheel: Path, major: str) -> None:
    """bitsandbytes carries a library for each version of CUDA and ROCm, which would be most of the bundle."""
    other = re.compile(rf"bitsandbytes/libbitsandbytes_(?!cpu|cuda{major})\w+\.so")
    with zipfile.ZipFile(io.BytesIO(wheel.read_bytes())) as whole, zipfile.ZipFile(wheel, "w") as kept:
        for entry in (entry for entry in whole.infolist() if not other.match(entry.filename)):
            content = whole.read(entry)
            if entry.filename.endswith("/RECORD"):
                content = "".join(line for line in content.decode().splitlines(True) if not other.match(line)).encode()
            kept.writestr(entry, content)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="the host's Python, such as 3.12")
    parser.add_argument("--machine", required=True, help="the host's processor: x86_64 or aarch64")
    parser.add_argument("--cuda", choices=["12", "13"], default="13", help="that the host's torch was built for")
    parser.add_argument("--folder", type=Path, default=BUNDLE, help="its wheels are replaced")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            gather_wheels(scratch, arguments.python, arguments.machine)
        except subprocess.CalledProcessError:
            sys.exit(
                f"pip could not get the wheels for Python {arguments.python} on {arguments.machine}, and says why "
                "above. Check BUNDLE_PYTHON and BUNDLE_MACHINE, and that this machine reaches a package index."
            )
        keep_one_cuda(next(Path(scratch).glob("bitsandbytes-*.whl")), arguments.cuda)
        for wheel in arguments.folder.glob("*.whl"):
            wheel.unlink()
        shutil.copytree(scratch, arguments.folder, dirs_exist_ok=True)
    sizes = [wheel.stat().st_size for wheel in arguments.folder.glob("*.whl")]
    print(f"{len(sizes)} wheels, {sum(sizes) / 2**20:.1f} MiB, in {arguments.folder}")


if __name__ == "__main__":
    main()
