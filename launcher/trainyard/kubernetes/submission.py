"""What a remote job is to do. It travels in the job's environment, as the submitter may not see the run folder."""

import base64
import json
import os
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path

from trainyard.errors import Refused
from trainyard.host.cluster import SUBMISSION_VARIABLE

VERSION = 1
LONGEST_BYTES = 120_000  # Linux takes 128 KiB in one variable


@dataclass(frozen=True, kw_only=True)
class Submission:
    launch: str  # tells this submission from earlier ones into the same folder
    directory: str
    is_sweep: bool
    nodes: int  # of one team
    overrides: list[str]
    config_dirs: list[str]
    config_name: str
    files: dict[str, str]  # the user's config files, by their paths on the machine that submitted
    now: str  # the moment that ${now:...} stands for
    variables: list[str]  # that the config reads
    code: dict[str, str]  # digests of the submitter's Trainyard

    def encode(self) -> str:
        text = base64.b64encode(zlib.compress(json.dumps({"version": VERSION, **asdict(self)}).encode())).decode()
        if len(text) > LONGEST_BYTES:
            raise Refused(
                f"The overrides and config files take {len(text):,} bytes when packed, and a job carries at most "
                f"{LONGEST_BYTES:,}. Move long values into files on the volume."
            )
        return text

    @classmethod
    def from_environment(cls) -> "Submission":
        stored = json.loads(zlib.decompress(base64.b64decode(os.environ[SUBMISSION_VARIABLE])))
        if stored.pop("version") > VERSION:
            raise Refused("A newer Trainyard than the image's submitted this job. Build cluster.image from that one.")
        return cls(**stored)

    def unpack(self, root: Path) -> list[Path]:
        """Writes the config files below `root`, and returns the folders that stand for `config_dirs`."""
        folders = [root / name.lstrip("/") for name in self.config_dirs]
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
        for name, text in self.files.items():
            path = root / name.lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        return folders


def launch_folder(directory: str | Path, launch: str) -> Path:
    """Names the folder through which the nodes of one launch talk to each other."""
    return Path(directory, ".pods", launch)
