"""Finds the bytes of a record's images: in a file, in a data URL, or in the record itself."""

import base64
import binascii
import hashlib
import os
import re
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

from trainyard_plugins.data.images.decoding import BadImage, read_file
from trainyard_plugins.data.prepare.records import BadRecord, Record, described

_HOLDERS = ("bytes", "image", "image_url", "url", "path", "base64", "source", "data", "value")
_BASE64_OF_AN_IMAGE = ("/9j/", "iVBORw0KGgo", "R0lGOD", "UklGR")


class Found(NamedTuple):
    place: str  # of its record
    digest: str
    path: str | None
    span: tuple[int, int] = (0, 0)  # of its bytes in the spool, if it has no file

    @property
    def name(self) -> str:
        return f"the image {self.path}" if self.path else "an image"


def source_in(value: Any) -> Any:
    """Returns the text or the bytes in one of the many objects that tools put around them, if there are any."""
    while isinstance(value, dict):
        value = next((value[name] for name in _HOLDERS if value.get(name)), None)
    return value


class ImageSources:
    """Bytes from records wait in a private file, so that memory stays flat."""

    def __init__(self, cache: Path, image_folder: str | None) -> None:
        self.cache, self.image_folder = cache, image_folder
        self.signature = 0  # of the processor's settings, once it is loaded
        self.are_used = False
        self._spool: IO[bytes] | None = None

    def find(self, source: Any, record: Record) -> Found:
        source, self.are_used = source_in(source), True
        if isinstance(source, str) and source.startswith(("data:", *_BASE64_OF_AN_IMAGE)):
            try:
                source = base64.b64decode(source.rpartition(",")[2])
            except (binascii.Error, ValueError):
                raise BadRecord("an image's base64 is broken or cut short. Mend or remove the record.") from None
        if isinstance(source, bytes):
            return Found(record.place, hashlib.sha256(source).hexdigest(), None, self._spooled(source))
        if not isinstance(source, str) or not source:
            raise BadRecord(f"{described(source)} is no image. Give a path, a data URL or bytes.")
        if re.match(r"(?!file:)[a-zA-Z]\w+://", source):
            raise BadRecord("an image has a web address, and none is fetched. Download it, and give its path.")
        name = unquote(source.removeprefix("file://")) if source.startswith("file://") else source
        start = Path(self.image_folder or (record.file if record.file.is_dir() else record.file.parent))
        path = str((start.expanduser() / os.path.expanduser(name)).absolute())  # noqa: PTH111 - Path raises for an unknown user
        try:
            return Found(record.place, hashlib.sha256(read_file(path)).hexdigest(), path)
        except BadImage as error:
            raise BadRecord(f"the image {path[:300]} {error}") from None

    def _spooled(self, content: bytes) -> tuple[int, int]:
        self._spool = self._spool or TemporaryFile(dir=self.cache)  # noqa: SIM115 - it lasts as long as this object
        start = self._spool.tell()
        self._spool.write(content)
        self._spool.flush()
        return start, len(content)

    def content(self, image: Found) -> bytes:
        if image.path:
            return read_file(image.path)
        assert self._spool is not None
        return os.pread(self._spool.fileno(), image.span[1], image.span[0])
