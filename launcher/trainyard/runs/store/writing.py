"""Writes checkpoints to a store, with all that a run needs to go on from them, and removes the outdated ones."""

import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from trainyard.host.objects import ObjectStore
from trainyard.runs.basis import RECORD
from trainyard.runs.checkpoints import MANIFEST, Damaged, chunks_of, file_sizes, newest_step, outdated, read_manifest
from trainyard.runs.folder import RunFolder
from trainyard.runs.journal import end_of_step
from trainyard.runs.starts import kept_starts
from trainyard.runs.store.contents import (
    BASIS,
    CHECKPOINTS,
    HISTORY,
    LEASE,
    METRICS,
    SETTINGS,
    Contents,
    checkpoint_name,
    is_of_a_start,
)
from trainyard.runs.store.lease import Lease
from trainyard.storage import content_checksum, file_chunks, json_text

# Powers of two, so that each divides a chunk. A reader fetches whole blocks.
LEAST_BLOCK_BYTES, MOST_BLOCK_BYTES = 1 << 14, 1 << 18
Entries = dict[str, dict[str, Any]]  # the files of a manifest


def send_share(store: ObjectStore, checkpoint: Path, name: str, launch: str, rank: int, ranks: int) -> Entries:
    """Sends one rank's share of the files to the folder `name`, and returns their entries for the store's manifest.

    Their names hold the launch's, so that one which was frozen and replaced cannot overwrite its successor's.
    """
    files, sizes, sent = read_manifest(checkpoint)["files"], file_sizes(checkpoint), {}
    for number, file in list(enumerate(sorted(files)))[rank::ranks]:
        if file not in sizes:
            raise Damaged(f"{file} is missing")
        stem, blocks = f"rank-{number:05d}-{launch}", _Blocks(sizes[file])
        store.write_chunks(f"{name}/{stem}.safetensors", blocks.of(chunks_of(checkpoint, file)), sizes[file])
        if blocks.whole != files[file]["checksum"]:
            raise Damaged(f"{file} does not match its checksum")
        store.write(f"{name}/{stem}.crc", bytes(blocks.checksums))
        about = {"size": sizes[file], "blocks": {"file": f"{stem}.crc", "bytes": blocks.size}}
        sent[f"{stem}.safetensors"] = files[file] | about
    return sent


class _Blocks:
    """The CRC-32 of a file and of each of its blocks, by which a part of it can be verified alone."""

    def __init__(self, file_bytes: int) -> None:
        self.size = min(MOST_BLOCK_BYTES, max(LEAST_BLOCK_BYTES, 1 << (file_bytes // 2048).bit_length()))
        self.whole, self.checksums = 0, bytearray()

    def of(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self.whole, view = zlib.crc32(chunk, self.whole), memoryview(chunk)
            for start in range(0, len(chunk), self.size):
                self.checksums += zlib.crc32(view[start : start + self.size]).to_bytes(4, "little")
            yield chunk


class StoreWriter:
    """For the one rank that holds the lease."""

    def __init__(self, store: ObjectStore, lease: Lease, folder: RunFolder, contents: Contents) -> None:
        self.store, self.lease, self.folder = store, lease, folder
        self._progress: dict[int, Mapping[str, Any]] = {}
        self._files: dict[int, set[str]] = {}
        self._sent = set(contents.manifests) | contents.objects.keys() if contents.steps else set()
        self._stamps: dict[str, tuple[int, int]] = {}
        if not contents.steps:  # what an earlier launch has left may be of another config
            store.remove([name for name in contents.objects if name != LEASE])
        for step in contents.steps:
            self._recall(step)

    def _recall(self, step: int) -> None:
        found = self.store.read(f"{checkpoint_name(step)}/{MANIFEST}")
        try:
            self._note(json.loads(found[0] if found else b""), step)
        except (ValueError, KeyError, TypeError):  # it is left as it is, unless the run sends that step again
            self._files[step] = set()

    def _note(self, manifest: Mapping[str, Any], step: int) -> None:
        sums = [entry["blocks"]["file"] for entry in manifest["files"].values() if "blocks" in entry]
        self._progress[step], self._files[step] = manifest["progress"], {MANIFEST, *manifest["files"], *sums}

    def resume_after(self, step: int) -> None:
        """Later checkpoints were found damaged. They must not count among the newest, and push intact ones out."""
        self._progress = {saved: progress for saved, progress in self._progress.items() if saved <= step}

    def missing(self, local: Mapping[int, Mapping[str, Any]], keep: int) -> list[int]:
        """Returns those of the folder's steps that the store lacks and would keep, newest first."""
        unwanted = {*self._progress, *outdated({**local, **self._progress}, keep)}
        return sorted(local.keys() - unwanted, reverse=True)

    def missing_starts(self) -> dict[Path, str]:
        names = {start: f"{BASIS}/{start.name}" for start in kept_starts(self.folder.path)}
        return {start: name for start, name in names.items() if name not in self._sent}

    def commit_start(self, start: Path, name: str, files: Entries) -> None:
        self._write_manifest(start, name, files)
        self._sent.add(name)

    def commit(self, checkpoint: Path, step: int, files: Entries) -> None:
        self.lease.confirm()
        self._send_run_files()
        self._note(self._write_manifest(checkpoint, checkpoint_name(step), files), step)

    def _write_manifest(self, checkpoint: Path, name: str, files: Entries) -> dict[str, Any]:
        manifest = read_manifest(checkpoint) | {"files": files}
        self.lease.confirm()
        text = json_text(manifest | {"checksum": content_checksum(manifest)}, 1)
        self.store.write(f"{name}/{MANIFEST}", text.encode())
        return manifest

    def _send_run_files(self) -> None:
        root = self.folder.path
        if f"{BASIS}/{RECORD}" not in self._sent:
            basis = [str(path.relative_to(root)) for path in self.folder.basis.rglob("*") if path.is_file()]
            for name in sorted(basis, key=lambda name: name == f"{BASIS}/{RECORD}"):
                if not is_of_a_start(name):
                    self._send(name)
            self._sent.update(basis)
        for name in (*SETTINGS, *HISTORY):
            if (root / name).is_file():
                self._send(name)

    def _send(self, name: str) -> None:
        path = self.folder.path / name
        found = path.stat()
        # Later steps are still being appended, and a rollback may take them back.
        size = end_of_step(path, newest_step(self.folder.checkpoints) or 0) if name == METRICS else found.st_size
        if self._stamps.get(name) != (size, found.st_mtime_ns):
            self.store.write_chunks(name, file_chunks(path, size), size)
            self._stamps[name] = size, found.st_mtime_ns

    def prune(self, keep: int) -> None:
        """Also removes what uploads that were cut short have left."""
        self.lease.confirm()
        for step in outdated(self._progress, keep):
            self.store.remove([f"{checkpoint_name(step)}/{MANIFEST}"])
            del self._progress[step], self._files[step]
        kept = {checkpoint_name(step): files for step, files in self._files.items()}
        unused = []
        for name in self.store.list_below(CHECKPOINTS):
            path = PurePosixPath(name)
            files = kept.get(str(path.parent))
            if path.match(f"{CHECKPOINTS}/step-*/rank-*") and (files is None or (files and path.name not in files)):
                unused.append(name)
        self.store.remove(unused)
