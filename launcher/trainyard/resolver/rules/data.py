"""The data files, and what became of them once they are prepared."""

import io
import math
import posixpath
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import islice

from trainyard.host.hub import TOKENIZER_FILES
from trainyard.plan.data import FORMAT_3, Notice
from trainyard.plan.data_files import COMPRESSED, file_format
from trainyard.resolver.draft import Draft
from trainyard.resolver.estimates.disk import cache_bytes_to_come
from trainyard.resolver.findings import ERROR, NOTE, WARNING, Changes, Problem
from trainyard.resolver.rules.records import ALLOWED_BY, noticed, unless_allowed
from trainyard.resolver.rules.rule import rule
from trainyard.resolver.submitter import is_remote
from trainyard.units import format_bytes
from trainyard.versions import install_command


@rule("data-path", keys=("data.kind", "data.path"))
def data_path(draft: Draft) -> Iterator[Problem]:
    """The data must exist, be readable and hold something."""
    data, found = draft.config.data, draft.facts.data
    if not data.is_built_in:
        return
    if data.kind == "sample" and data.paths:
        yield Problem(
            "data=sample is the embedded text, and would ignore data.path. Choose data=text, chat or another.",
            [{"data": found.likely_kind}] if found.likely_kind else [],
        )
    elif data.kind == "sample" and data.dataset:
        yield Problem(
            "data=sample is the embedded text, and would ignore data.dataset. Choose data=text, chat or preference.",
            keys=("data.kind", "data.dataset"),
        )
    elif data.paths and data.dataset:
        message = "data.path and data.dataset both name the data. Keep one or, to mix them, use save_to_disk."
        yield Problem(message, keys=("data.path", "data.dataset"))
    elif data.kind != "sample" and not (data.paths or data.dataset):
        yield Problem(f"data={data.kind} needs data.path: a file, a folder or a glob. Or name a data.dataset.")
    elif found.problem:
        yield Problem(found.problem, keys=("data.dataset",) if data.dataset else None)


@rule("data-cache", keys=("data.cache_dir",))
def data_cache(draft: Draft) -> Iterator[Problem]:
    """Tokens are written to a folder before any rank starts."""
    if draft.facts.data.cache_problem:
        fixes: list[Changes] = [{"data.cache_dir": None}] if draft.config.data.cache_dir else []
        yield Problem(f"{draft.facts.data.cache_problem} Name a folder in data.cache_dir.", fixes)


@rule("data-beside-run", keys=("data.path", "run.dir"))
def data_beside_run(draft: Draft) -> Iterator[Problem]:
    """Run folders inside a folder of data are passed over. One that is that very folder could not be."""
    data, directory = draft.config.data, draft.config.run.dir
    if directory and draft.facts.data.files and data.kind != "sample":
        run = posixpath.normpath(posixpath.join(draft.facts.machine.working_dir, directory))
        named = [posixpath.join(draft.facts.machine.working_dir, path) for path in (*data.paths, *data.eval_paths)]
        if run in map(posixpath.normpath, named):
            message = "run.dir is the data's own folder, so a resume would read the run's files as data."
            yield Problem(message, [{"run.dir": posixpath.join(directory, "run")}])


@rule("files-passed-over", keys=("data.path", "data.allow_missing"))
def files_passed_over(draft: Draft) -> Iterator[Problem]:
    """A file's name decides how it is read. One that may be meant otherwise is refused."""
    found = draft.facts.data
    if found.left_out:
        yield unless_allowed(
            draft,
            "files",
            f"{len(found.left_out)} file(s) in the data's folders are not read, such as {found.left_out[0]}: by its "
            "name it holds no records. To read it as JSON lines, end its name in .jsonl, or list it in data.path.",
        )
    if found.records_in_text:
        yield unless_allowed(
            draft,
            "files",
            f"{found.records_in_text} starts with a JSON record, and is learned as plain text, braces and all. "
            "To learn its records' texts, end its name in .jsonl.",
        )


@rule("records-unread", keys=("data.path",), severity=NOTE)
def records_unread(draft: Draft) -> Iterator[Problem]:
    """The check itself prepares only a few megabytes under the bytes tokenizer, and the data of a run that resumes."""
    found = draft.facts.data
    if found.sources and not found.prepared and draft.config.data.kind != "sample" and not draft.facts.launching:
        yield Problem("Not checked: the records, and their tokens. `trainyard data` with these settings does that.")


@rule("cache-space", keys=("data.cache_dir",), waivable=True)
def cache_space(draft: Draft) -> Iterator[Problem]:
    """A token takes four bytes in the cache, which may share its disk with the checkpoints. Shards take none."""
    free, needed = draft.facts.data.cache_free_bytes, cache_bytes_to_come(draft)
    if free is not None and needed > free and (draft.runs_here or draft.facts.launching):
        yield Problem(
            f"The tokens will take about {format_bytes(needed)}, going by the size of the files, and the cache's disk "
            f"has {format_bytes(free)} free. Free some space, or name a folder on another disk in data.cache_dir."
        )


@rule("shards-unchanged", keys=("data.path",), waivable=True)
def shards_unchanged(draft: Draft) -> Iterator[Problem]:
    """Large shards are compared by samples. So one that was written to since the run saw it may have changed."""
    before = (draft.facts.run.plan.get("data") or {}).get("stamps", {})
    now = draft.prepared.stamps if draft.prepared else {}
    touched = [name for name in now if before.get(name, now[name]) != now[name]]
    if touched and draft.prepared and draft.prepared.digest == draft.facts.run.learning.get("data.path"):
        yield Problem(
            f"{len(touched)} shard(s) have been written to or replaced since the run saw them, such as {touched[0]}. "
            "Put the run's own back, unless you know that these are copies."
        )


@rule("end-token", keys=("data.end_token",), severity=WARNING)
def end_token(draft: Draft) -> Iterator[Problem]:
    """In a shard with no index, a document ends at the end token. Without one, attention reaches across documents."""
    for _, first in noticed(draft, Notice.NO_END_TOKEN):
        yield Problem(f"No end of a document was found in {first}. Name the token that ends one in data.end_token.")


@rule("data-format", keys=("data.kind", "data.path"))
def data_format(draft: Draft) -> Iterator[Problem]:
    """Each file must be of a format that this kind of data can be read from, with a library that is installed."""
    data, found = draft.config.data, draft.facts.data
    draft.require("data.encoding", "data.token_dtype")
    example = {file_format(file): file for file in (*found.files, *found.held_out_files)}
    lacking = WARNING if is_remote(draft) else ERROR  # the job's image may have it
    if "parquet" in example and find_spec("pyarrow") is None:
        message = f"Reading {example['parquet']} needs pyarrow. Run: {install_command('parquet')}"
        yield Problem(message, severity=lacking)
    if (data.dataset or "arrow" in example) and not found.prepared and find_spec("datasets") is None:
        message = f"Reading {data.dataset or example['arrow']} needs datasets. Run: {install_command('datasets')}"
        yield Problem(message, severity=lacking)
    array = example.get("npy") or example.get("bin")
    if array and data.kind != "tokens":
        yield Problem(f"{array} holds numbers, which only data=tokens reads.", [{"data": "tokens"}])
    elif not (found.prepared and found.prepared.format == FORMAT_3):
        yield from islice(_token_widths(draft), 1)
    if example and data.encoding:
        try:
            io.TextIOWrapper(io.BytesIO(), data.encoding)
        except LookupError:
            message = "data.encoding is not the name of a text encoding, such as utf-8, cp1252 or shift_jis."
            yield Problem(message, [{"data.encoding": None}], ("data.encoding",))


def _token_widths(draft: Draft) -> Iterator[Problem]:
    asked = draft.config.data.token_dtype
    for file, stated in draft.facts.data.token_dtypes.items():
        if not (stated or asked or file.suffix.lower() in COMPRESSED):
            yield Problem(f"{file} does not say how wide its tokens are. Set data.token_dtype=uint16 or uint32.")
        elif stated and asked and stated.lstrip("u") != asked.lstrip("u"):
            message = f"By its header or its .idx file, {file} holds {stated}, and data.token_dtype says {asked}."
            yield Problem(message, [{"data.token_dtype": None}], ("data.token_dtype", "data.path"))


@rule("data-option-unused", keys=("data.path",), severity=WARNING)
def data_option_unused(draft: Draft) -> Iterator[Problem]:
    """A key that says how to read one format changes nothing when no file has that format."""
    config, found = draft.config, draft.facts.data
    formats = {file_format(file) for file in (*found.files, *found.held_out_files)}
    if config.data.dataset:  # whose files may be of any format
        return
    unused = {
        "data.column": formats <= {"npy", "bin"} or (formats == {"text"} and config.data.kind == "text"),
        "data.fields": formats <= {"npy", "bin"} or (formats == {"text"} and config.data.kind == "text"),
        "data.encoding": formats <= {"npy", "bin", "parquet", "arrow"},
        "data.quoted": formats.isdisjoint({"csv", "tsv"}),
        "data.token_dtype": formats.isdisjoint({"bin", "npy"}),
        "data.end_token": not found.shards,
    }
    for name, is_unused in unused.items():
        if formats and is_unused and config[name] not in (None, {}) and config.has_effect(name):
            message = f"{name} has no effect on files that are read as {' or '.join(sorted(formats))}."
            yield Problem(message, [{f"~{name}": None}], (name, "data.path"))


@rule("chat-template", keys=("data.chat_template",))
def chat_template(draft: Draft) -> Iterator[Problem]:
    """A chat template other than the tokenizer's is `plain`, a file, or another model's."""
    if problem := draft.facts.data.template_problem:
        yield Problem(
            f"{problem} data.chat_template is plain, or a file with a Jinja template, or a model that has one."
        )


@rule("tokenizer-path", keys=("data.tokenizer",))
def tokenizer_path(draft: Draft) -> Iterator[Problem]:
    """A tokenizer is `bytes`, a folder with tokenizer files, or a name that the hub knows."""
    data, found = draft.config.data, draft.facts.tokenizer
    if not data.is_built_in or not found:
        return
    if found.problem and data.tokenizer:
        yield Problem(found.problem)
    elif found.folder and found.files.isdisjoint(TOKENIZER_FILES) and (data.tokenizer or found.config):
        yield Problem(f"{found.folder} holds no tokenizer. Name one in data.tokenizer.")


@rule("added-tokens", keys=("data.added_tokens",))
def added_tokens(draft: Draft) -> Iterator[Problem]:
    """An added token replaces its text wherever that stands, so it cannot be a single character or blank."""
    added = draft.config.data.added_tokens
    sound = [text for text in added if len(text) > 1 and not text.isspace()]
    if len(sound) < len(added):
        unsound = next(text for text in added if text not in sound)
        yield Problem(f"{unsound!r} is too short or too blank for a special token.", [{"data.added_tokens": sound}])


@rule("tokens-fit-vocab", keys=("data.path", "model.vocab"))
def tokens_fit_vocab(draft: Draft) -> Iterator[Problem]:
    """Each token of a pre-tokenised file needs a row in the model's embedding."""
    if draft.config.data.kind != "tokens" or not draft.facts.data.counts:
        return
    largest = max(counts.largest_token for counts in draft.facts.data.counts)
    if largest >= draft.shape.vocab:
        is_largest = not (draft.prepared and draft.prepared.stamps)  # or only samples of the shards were read
        yield Problem(
            f"The data holds token {largest}, and the model's vocabulary has {draft.shape.vocab}. "
            "Name the tokenizer that made it in data.tokenizer, or use a model with a larger vocabulary.",
            [{"model.vocab": largest + 1}] if is_largest and not draft.config.model.path else [],
        )


def why_no_sample(draft: Draft, source: int) -> str:
    counts, seq_len = draft.facts.data.counts[source], draft.config.data.seq_len
    if counts.dropped:
        return f"No answer starts within {seq_len} tokens; the longest record has {counts.longest}. Raise data.seq_len."
    if counts.records == counts.skipped and Notice.DROPPED_ANSWER in counts.notices:
        return "The chat template leaves out every answer. Name another in data.chat_template."
    if counts.records == counts.skipped:
        return "It is empty, or none of its records has anything to learn from. Name other files."
    return f"It does not fill one sequence of {seq_len} tokens. Add text, or lower data.seq_len."


@rule("enough-data", keys=("data.path", "data.seq_len", "batch.global_size"))
def enough_data(draft: Draft) -> Iterator[Problem]:
    """The data must give one sample. With less than one global batch, a step sees samples twice."""
    data, found = draft.config.data, draft.facts.data
    if has_overlong(draft) or (not draft.samples and _lacks_answers(draft)):  # which other rules refuse
        return
    if found.prepared:
        samples = found.prepared.samples
    elif found.most_tokens and data.packing and not data.weights:
        samples, tail = divmod(found.most_tokens - 1, data.seq_len)
        samples += bool(tail and data.keep_tail and data.kind != "sample")
    else:
        return
    if samples == 0 and found.prepared and data.eval_fraction and found.prepared.held_out_samples:
        yield Problem("The data gives no sample. All of it is held out. Add data, or lower data.eval_fraction.")
    elif samples == 0 and found.prepared:
        yield Problem(f"The data gives no sample. {why_no_sample(draft, 0)}")
    elif samples == 0:
        yield Problem(f"The data does not fill one sequence of {data.seq_len} tokens. Add text, or lower data.seq_len.")
    elif samples < draft.global_size:
        yield Problem(
            f"The data gives {'' if found.prepared else 'at most '}{samples} sequence(s), "
            f"less than one global batch of {draft.global_size}.",
            severity=NOTE if draft.was_chosen("batch.global_size") and data.kind != "sample" else WARNING,
        )


def _lacks_answers(draft: Draft) -> bool:
    causes = (Notice.DROPPED_ANSWER, Notice.NO_ANSWER, Notice.RIVAL_FIELDS)
    refused = {notice for notice in causes if ALLOWED_BY[notice] not in draft.config.data.allow_missing}
    return any(not refused.isdisjoint(counts.notices) for counts in draft.facts.data.counts)


def has_overlong(draft: Draft) -> bool:
    return draft.config.data.overlong == "refuse" and any(counts.truncated for counts in draft.facts.data.counts)


@rule("overlong-records", keys=("data.path", "data.seq_len", "data.overlong"))
def overlong_records(draft: Draft) -> Iterator[Problem]:
    """A conversation or a pair stays in one sequence. It is cut or left out only if data.overlong says so."""
    data, sources = draft.config.data, draft.facts.data.counts
    records, split_off, overlong, dropped = (
        sum(getattr(counts, name) for counts in sources) for name in ("records", "split_off", "truncated", "dropped")
    )
    if not overlong:
        return
    among = f"{records + split_off:,} samples" if split_off else f"{records:,} records"
    start = f"{overlong:,} of {among} are longer than a sequence"
    longest, context = max(counts.longest for counts in sources) - 1, draft.context_length or math.inf
    context -= draft.config.row_tokens - data.seq_len  # which a completion takes
    holds = f"data.seq_len={longest} would hold the longest."
    if longest > context:
        holds = f"The longest has {longest:,} tokens, and the model's context {context:,}"
        holds += " beside rollout.max_tokens." if data.has_prompts else "."
    if data.overlong == "refuse":
        first = next((f"; the first is at {counts.first_overlong}" for counts in sources if counts.first_overlong), "")
        cut = ", and data.overlong=cut learns their beginnings, which do not teach the model to stop"
        yield Problem(
            f"{start}{first}. {holds} data.overlong=drop leaves them out{'' if data.has_prompts else cut}.",
            [{"data.seq_len": longest}] if longest <= context else [],
        )
    elif data.overlong == "drop":
        yield Problem(f"{start}, and are left out. {holds}", severity=NOTE)
    else:
        left_out = f"; {dropped:,} of them keep no answer and are left out" if dropped else ""
        yield Problem(f"{start} and lose their end{left_out}. {holds}", severity=NOTE)


@rule("records-lost", keys=("data.path",), severity=WARNING)
def records_lost(draft: Draft) -> Iterator[Problem]:
    """A record with nothing to learn from is left out."""
    records, skipped = (
        sum(getattr(counts, name) for counts in draft.facts.data.counts) for name in ("records", "skipped")
    )
    if skipped and draft.samples:
        yield Problem(
            f"{skipped:,} of {records:,} records are empty or have no answer to learn from, and are left out."
        )
