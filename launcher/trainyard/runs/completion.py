"""Whether a run has come to its end."""

from trainyard.plan import Plan
from trainyard.runs.checkpoints import Damaged, list_checkpoints, read_manifest
from trainyard.runs.folder import RunFolder
from trainyard.runs.journal import record_of


def has_finished(folder: RunFolder, plan: Plan) -> bool:
    """Says whether its newest checkpoint is of the last step, or of one at which train.patience had run out."""
    if not plan.keeps_result:
        return record_of(folder.metrics, plan.steps) is not None
    checkpoints = list_checkpoints(folder.checkpoints)
    return bool(checkpoints) and (checkpoints[-1].step >= plan.steps or is_out_of_patience(folder, plan))


def is_out_of_patience(folder: RunFolder, plan: Plan) -> bool:
    checkpoints, patience = list_checkpoints(folder.checkpoints), plan.config.train.patience
    if not (checkpoints and patience):
        return False
    try:
        progress = read_manifest(checkpoints[-1].path)["progress"]
    except Damaged:
        return False
    return progress.get("plateau", {}).get("evaluations", 0) >= patience
