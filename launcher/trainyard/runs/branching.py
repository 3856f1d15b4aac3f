"""Gives a new branch its parent's checkpoint as its own first one. From then on it is a run that resumes."""

import shutil

from trainyard.errors import Refused
from trainyard.plan import Plan
from trainyard.runs.checkpoints import (
    MANIFEST,
    MILESTONE,
    REFERENCE,
    Damaged,
    checkpoint_path,
    newest_step,
    read_manifest,
)
from trainyard.runs.folder import RunFolder
from trainyard.runs.starts import link_or_copy
from trainyard.runs.store.fetching import local_path
from trainyard.storage import content_checksum, drafting, write_json


def begin_branch(plan: Plan, folder: RunFolder) -> None:
    if not plan.parent or newest_step(folder.checkpoints) is not None:
        return
    source = local_path(plan.parent["checkpoint"])
    parent = RunFolder(source.parent.parent)
    try:
        manifest = read_manifest(source)
    except Damaged as error:
        raise Refused(f"{source} is gone or damaged since the check: {error}. Branch from a milestone.") from error
    manifest["progress"].pop(MILESTONE, None)  # the parent keeps it
    if parent.basis.is_dir():
        with drafting(folder.basis) as draft:
            shutil.copytree(parent.basis, draft, copy_function=link_or_copy)
    if (parent.path / REFERENCE).is_file():
        shutil.copyfile(parent.path / REFERENCE, folder.path / REFERENCE)
    folder.metrics.unlink(missing_ok=True)
    with drafting(checkpoint_path(folder.checkpoints, plan.parent["step"]), last=MANIFEST) as draft:
        shutil.copytree(source, draft, copy_function=link_or_copy, ignore=shutil.ignore_patterns(MANIFEST))
        write_json(draft / MANIFEST, manifest | {"checksum": content_checksum(manifest)})
