"""Tokenises text once, whatever the length of a sequence, with its units shared out among the cores."""

import math
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import Any

from trainyard.config.schema import Config
from trainyard.errors import Refused
from trainyard.host.cores import usable_cores
from trainyard.host.hub import tokenizer_name
from trainyard.plan.data import DataFacts, RecordCounts
from trainyard.plan.streams import TEXTS, Unit
from trainyard_plugins.data.prepare.progress import Advance, reading_progress
from trainyard_plugins.data.prepare.summary import Streams, Tokens, digest_of
from trainyard_plugins.data.prepare.text_unit import HELD_OUT, OWN, UnitTokeniser, read_unit, unit_folder
from trainyard_plugins.data.rows import WORD
from trainyard_plugins.data.streams import Piece

# What one process can read keeps so many of a tokenizer's threads busy. More processes would only take memory.
CORES_FOR_A_TOKENIZER = 4
LEAST_SHARED_BYTES = 16 << 20  # less is done before the processes would have started
WORKER = (sys.executable, "-P", "-m", "trainyard_plugins.data.prepare.text_unit")


def tokenise_texts(config: Config, facts: DataFacts) -> Streams:
    units = {unit.name: unit for unit in facts.units}.values()
    missing = [unit for unit in units if not read_unit(unit_folder(facts, unit))]
    cores = usable_cores()
    workers = min(len(missing), cores if tokenizer_name(config) == "bytes" else cores // CORES_FOR_A_TOKENIZER)
    with reading_progress([file for unit in missing for file in unit.files]) as advance:
        is_worth_it = sum(file.stat().st_size for unit in missing for file in unit.files) > LEAST_SHARED_BYTES
        if workers > 1 and is_worth_it:
            _in_processes(config, facts, missing, workers, advance)
        else:
            tokeniser = UnitTokeniser(config, facts)
            for unit in missing:
                tokeniser.fill(unit, advance)
    return _streams(facts)


def _in_processes(config: Config, facts: DataFacts, units: Sequence[Unit], workers: int, advance: Advance) -> None:
    waiting = iter(units)

    def feed(process: subprocess.Popen[bytes], waiting: Iterator[Unit]) -> None:
        assert process.stdin and process.stdout
        try:
            process.stdin.write(pickle.dumps((config, facts)))
            for unit in waiting:
                process.stdin.write(pickle.dumps(unit))
                process.stdin.flush()
                if refusal := pickle.load(process.stdout):
                    raise Refused(refusal)
                advance(sum(file.stat().st_size for file in unit.files))
        except (EOFError, BrokenPipeError) as error:
            raise Refused(
                "A process that tokenises the data was killed. The same command goes on from there."
            ) from error

    environment = {"RAYON_NUM_THREADS": str(math.ceil(usable_cores() / workers)), **os.environ}
    with ThreadPoolExecutor(workers) as pool, ExitStack() as stack:
        feeding = []
        for _ in range(workers):
            pipe = subprocess.PIPE
            process = subprocess.Popen(WORKER, stdin=pipe, stdout=pipe, env=environment, start_new_session=True)
            stack.callback(process.wait)
            stack.callback(process.kill)
            feeding.append(pool.submit(feed, process, waiting))
        for future in as_completed(feeding):
            future.result()


def _streams(facts: DataFacts) -> Streams:
    train, held_out = [Tokens() for _ in facts.sources], [Tokens() for _ in facts.held_out_groups or facts.sources]
    streams = Streams(facts=facts, vocab=0, train=train, held_out=held_out, lengths=[], longest=0)
    for unit in facts.units:
        summary = read_unit(unit_folder(facts, unit))
        if summary is None:
            raise Refused(f"{unit_folder(facts, unit)} was removed while the data was being prepared. Run again.")
        streams.vocab = summary["data"]["vocab"]
        streams.files += [_from_summary(unit, name) for name in summary["sizes"]]
        own, about = (held_out if unit.is_held_out else train)[unit.source], summary["files"][OWN]
        cut = about["tokens"] - round(summary["held_out_end"] * about["tokens"])
        _add(own, unit, OWN, about, range(cut), summary["counts"][OWN])
        if not facts.held_out_groups:
            apart, taken = held_out[unit.source], summary["files"][HELD_OUT]
            _add(apart, unit, OWN, about | {"documents": 1}, range(cut, about["tokens"]), {})
            _add(apart, unit, HELD_OUT, taken, range(taken["tokens"]), summary["counts"][HELD_OUT])
        streams.lengths += about["lengths"]
        streams.longest = max(streams.longest, *(file["longest"] for file in summary["files"].values()))
    return streams


def _from_summary(unit: Unit, name: str) -> str:
    return str(Path("..", TEXTS, unit.name, name))


def _add(tokens: Tokens, unit: Unit, name: str, about: dict[str, Any], span: range, counts: dict[str, Any]) -> None:
    piece = Piece((_from_summary(unit, name), about["tokens"] * WORD.itemsize, ""), span.start, len(span))
    tokens.add(piece, digest_of(about["digest"], span.start, span.stop), about["documents"])
    tokens.counts = _summed(tokens.counts, RecordCounts(**counts))


def _summed(first: RecordCounts, second: RecordCounts) -> RecordCounts:
    values: dict[str, Any] = {}
    for name in (member.name for member in fields(RecordCounts)):
        one, other = getattr(first, name), getattr(second, name)
        if name == "notices":
            values[name] = {notice: one.get(notice, 0) + other.get(notice, 0) for notice in one | other}
        elif isinstance(one, dict):
            values[name] = other | one
        else:
            values[name] = (one or other) if isinstance(one, bool | str) else one + other
    return RecordCounts(**values)
