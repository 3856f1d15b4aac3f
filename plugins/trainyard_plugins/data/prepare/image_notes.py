"""Turns what the packer knows of a row's images into the note that the cache keeps."""

import base64
import json
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from trainyard.plan.image_files import IMAGE_FILES, stamp
from trainyard_plugins.data.notes import WHERE
from trainyard_plugins.data.prepare.image_sources import Found, ImageSources
from trainyard_plugins.data.prepare.packing import SEEN, Seen


class ImageNotes:
    """An image that a record holds goes into the note as it is encoded. One that has a file stays there."""

    def __init__(self, folder: Path, sources: ImageSources, stack: ExitStack) -> None:
        self.folder, self.sources, self.stack = folder, sources, stack
        self.stamps: IO[str] | None = None
        self.images = self.values = self.most_values = 0

    def stored(self, note: dict[str, Any]) -> dict[str, Any]:
        if SEEN not in note:
            return note
        documents: list[Seen] = note[SEEN]
        values = sum(seen.values for seen in documents)
        self.images += sum(len(seen.images) for seen in documents)
        self.values, self.most_values = self.values + values, max(self.most_values, values)
        return {
            "images": [[image.digest for image in seen.images] for seen in documents],
            "processor": self.sources.signature,
            WHERE: [list(map(self._where, seen.images)) for seen in documents],
        }

    def _where(self, image: Found) -> dict[str, str]:
        self.stamps = self.stamps or self.stack.enter_context((self.folder / IMAGE_FILES).open("w"))
        if image.path is None:
            return {"place": image.place, "base64": base64.b64encode(self.sources.content(image)).decode()}
        print(json.dumps(stamp(image.path) or [image.path]), file=self.stamps)
        return {"place": image.place, "path": image.path}

    def counts(self, rows: int) -> dict[str, int]:
        return {
            "images": self.images,
            "image_values": self.values // max(rows, 1),
            "most_image_values": self.most_values,
        }
