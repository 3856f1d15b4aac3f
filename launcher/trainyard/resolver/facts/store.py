"""What checkpoint.store holds already. Of it and the run folder, the one that is further on is the run to resume."""

import uuid
from dataclasses import replace

from trainyard.errors import Refused
from trainyard.host.objects import ObjectStore
from trainyard.resolver.facts.earlier import RunFacts, gather_run
from trainyard.runs.store.contents import Contents
from trainyard.runs.store.fetching import mirror


def gather_store(url: str) -> RunFacts:
    try:
        store = ObjectStore(url, in_haste=True)
        contents = Contents.of(store)
        if contents.foreign:
            raise Refused(f"{url} is not a run's store, and its {contents.foreign} would be lost. Add a prefix to it.")
        store.try_writing()
        found = gather_run(str(mirror(store.url, contents))) if contents.steps else RunFacts()
    except Refused as error:
        return RunFacts(store_problem=str(error))
    return RunFacts(store_problem=f"{url} cannot be resumed. {found.problem}") if found.problem else found


def with_store(own: RunFacts, stored: RunFacts) -> RunFacts:
    if own.folder and stored.folder and not _is_one_run(own, stored):
        problem = "run.dir and checkpoint.store hold different runs. To go on with one, give the other key a new place."
        return replace(own, store_problem=problem)
    if stored.folder and not own.problem and (not own.folder or stored.saved_step > own.saved_step):
        own = replace(stored, free_bytes=own.free_bytes)
    return replace(own, store_problem=stored.store_problem, run_id=own.run_id or uuid.uuid4().hex)


def _is_one_run(own: RunFacts, stored: RunFacts) -> bool:
    """A folder that was copied into the store by hand has no id."""
    return own.run_id == stored.run_id if stored.run_id else own.learning == stored.learning
