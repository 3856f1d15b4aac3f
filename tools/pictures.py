"""Runs the README's two examples, and saves what they print as pictures."""

import os
import pty
import re
import shlex
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from rich.console import Console
from rich.text import Text

FOLDER = Path(__file__).parents[1] / "docs" / "pictures"
CHECK = "trainyard check cluster.procs_per_node=8 parallel.tp=8 parallel.pp=2 sharding.stage=2 clipping.max_nrom=1"
TRAIN = "trainyard train cluster.procs_per_node=2 sharding.stage=2 run.dir=runs/first"


def on_a_terminal(command, folder):
    ours, theirs = pty.openpty()
    subprocess.run(shlex.split(command), stdout=theirs, cwd=folder, env=os.environ | {"TERM": "xterm"}, check=False)
    return os.read(ours, 1 << 16).decode().replace("\r", "")


def save(name, command, output):
    with Path(os.devnull).open("w") as nowhere:
        console = Console(record=True, width=112, file=nowhere, color_system="standard")
        console.print(Text(f"$ {command}", style="bold"), Text.from_ansi(output.rstrip()), sep="\n")
    picture = console.export_svg(title="")
    FOLDER.mkdir(exist_ok=True)
    # Without the web fonts that rich links to: the picture fetches nothing.
    (FOLDER / f"{name}.svg").write_text(re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL))


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        save("check", CHECK, on_a_terminal(CHECK, scratch))
        save("train", TRAIN, subprocess.check_output(shlex.split(TRAIN), cwd=scratch, text=True))
