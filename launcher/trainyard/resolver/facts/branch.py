"""The checkpoint that train.branch_from names. A new branch is checked as a resume of it would be."""

from dataclasses import replace

from trainyard.errors import Refused
from trainyard.resolver.facts.earlier import RunFacts, facts_of, verified_manifest
from trainyard.runs.checkpoints import Damaged, find_checkpoint
from trainyard.runs.folder import RunFolder
from trainyard.runs.store.fetching import local_path, run_url
from trainyard.storage import is_url


def gather_branch(source: str) -> RunFacts:
    try:
        checkpoint = find_checkpoint(local_path(source)).resolve()
        parent = RunFolder(checkpoint.parent.parent)
        if not parent.plan.is_file():
            raise Refused(f"{checkpoint} lies in no run's folder, and a branch needs that run's plan.json.")
        facts = facts_of(parent, verified_manifest(checkpoint))
    except Damaged as error:
        return RunFacts(branch_problem=f"{error} Restore it, or name an earlier checkpoint.")
    except (Refused, OSError, RuntimeError, ValueError, KeyError) as error:
        return RunFacts(branch_problem=str(error)[:500])
    run = run_url(source) if is_url(source) else str(parent.path)
    branch = {"run": run, "checkpoint": f"{run}/checkpoints/{checkpoint.name}", "step": facts.saved_step}
    return replace(facts, branch=branch)


def with_branch(own: RunFacts, parent: RunFacts) -> RunFacts:
    return replace(
        parent,
        problem=own.problem,
        free_bytes=own.free_bytes,
        device=own.device,
        store_problem=own.store_problem,
        run_id=own.run_id,
    )
