"""Their data sets and chat templates, as our keys."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainyard.host.hub import HUB_NAME
from trainyard.importer.peers.job import Job
from trainyard.importer.result import Outcome

# The tools keep their own copies of these models' templates, under these names.
_TEMPLATES = {
    "chatml qwen3_5_nothink qwen3_vl_nothink": "chatml",
    "llama3": "NousResearch/Meta-Llama-3-8B-Instruct",
    "llama4": "meta-llama/Llama-4-Scout-17B-16E-Instruct",
    "qwen qwen_25": "Qwen/Qwen2.5-7B-Instruct",
    "qwen3 qwen3_vl": "Qwen/Qwen3-8B",
    "qwen3_nothink": "Qwen/Qwen3-4B-Instruct-2507",
    "qwen3_5": "Qwen/Qwen3.5-9B",
    "gemma gemma2": "google/gemma-2-9b-it",
    "gemma3": "google/gemma-3-4b-it",
    "gemma3n": "google/gemma-3n-E2B-it",
    "gemma4 gemma4_unified": "google/gemma-4-31B-it",
    "phi_3": "microsoft/Phi-3-mini-4k-instruct",
    "falcon_h1": "tiiuae/Falcon-H1-7B-Instruct",
    "jamba": "ai21labs/AI21-Jamba-1.5-Large",
    "cohere": "CohereLabs/c4ai-command-r-v01",
    "deepseek deepseek_v2": "deepseek-ai/DeepSeek-V2-Lite-Chat",
    "deepseek3 deepseek_v3": "deepseek-ai/DeepSeek-V3",
    "qwen2_vl": "Qwen/Qwen2-VL-7B-Instruct",
}
# Those that stand in above show no image. None is the model's own, which its processor has.
_WITH_IMAGES: dict[str, str | None] = {
    "qwen3_vl": "Qwen/Qwen3-VL-4B-Thinking",
    "qwen3_vl_nothink": "Qwen/Qwen3-VL-4B-Instruct",
    **dict.fromkeys(("llava", "pixtral", "llama3_2_vision")),
}
TEMPLATES = {name: template for names, template in _TEMPLATES.items() for name in names.split()}
_READERS = ("json", "csv", "parquet", "text", "arrow")


@dataclass(kw_only=True)
class Source:
    key: str  # under which the file names it
    name: str
    files: Sequence[str] = ()
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    reading: dict[str, Any] = field(default_factory=dict)  # our keys that say how its records are read


def listed_source(job: Job, entry: str, also: Mapping[str, str] | None = None) -> Source:
    """Reads the arguments of `load_dataset`. `also` has other names for some."""
    values = {}
    for argument, kind in (
        ("path", str),
        ("name", str),
        ("split", str),
        ("revision", str),
        ("data_files", str | tuple[str, ...]),
    ):
        name = f"{entry}.{(also or {}).get(argument, argument)}"
        values[argument] = job.get(name, kind)
        if argument != "path" and name in job.pending:
            job.remark(name, Outcome.MAPPED, "with its data set")
    files = values["data_files"] or ()
    return Source(
        key=f"{entry}.path",
        name=values["path"] or "",
        files=[files] if isinstance(files, str) else files,
        subset=values["name"],
        split=values["split"],
        revision=values["revision"],
    )


def local_files(job: Job, source: Source) -> list[str] | None:
    """Returns None for what only `datasets` can open."""
    if source.files and (source.name in _READERS or job.find(source.name)):
        inside = [str(Path("" if source.name in _READERS else source.name, file)) for file in source.files]
        return [str(job.find(file) or file) for file in inside]
    found = job.find(source.name)
    if found:
        return None if found.is_dir() else [str(found)]
    is_on_hub = HUB_NAME.fullmatch(source.name) and Path(source.name).suffix[1:] not in (*_READERS, "jsonl", "txt")
    return None if is_on_hub else [source.name]


def _one_or_list(values: Sequence[Any], default: Any = None) -> Any:
    if not any(values):
        return None
    values = [value or default for value in values]
    return values[0] if len(set(values)) == 1 else values


def put_sources(job: Job, sources: Sequence[Source], key: str) -> None:
    """Several are read one after another, as there."""
    if not sources or not all(source.name for source in sources):
        job.refuse(key, "it needs a data set")
        return
    first, files = sources[0], [local_files(job, source) for source in sources]
    for source, own in zip(sources, files, strict=True):
        if source.reading != first.reading:
            job.refuse(source.key, "it needs data sets that are each read in another way")
        elif (own is None) != (files[0] is None):
            job.refuse(source.key, "it needs files and data sets from the hub in one run")
        elif source.files and own is None:
            job.refuse(source.key, "it needs single files of a data set on the hub. Download them, and name them")
        elif own and source.split not in (None, "train"):
            job.refuse(source.key, "it needs a slice of a file. Name the file's folder")
        elif source.key != first.key:
            job.remark(source.key, Outcome.MAPPED, "with the first")
    names = [str(job.find(source.name) or source.name) for source in sources]
    paths = [file for some in files for file in some or ()]
    changes: dict[str, Any] = (
        {"data.path": paths if paths[1:] else paths[0]}
        if paths
        else {
            "data.dataset": names if names[1:] else names[0],
            "data.subset": _one_or_list([source.subset for source in sources], "default"),
            "data.split": _one_or_list([source.split for source in sources], "train"),
            "data.revision": _one_or_list([source.revision for source in sources], "main"),
        }
    )
    job.put(first.key, first.reading | changes)


def put_held_out(job: Job, sources: Sequence[Source]) -> None:
    for source in sources:
        if files := local_files(job, source):
            job.put(source.key, {"data.eval_path": [*job.values.get("data.eval_path", ()), *files]})
        elif len(sources) == 1 and job.values.get("data.dataset") == str(job.find(source.name) or source.name):
            job.put(source.key, {"data.eval_split": source.split or "train"})
        else:
            job.refuse(source.key, "it needs held-out data from another data set on the hub. Download it, and name it")


def put_share(job: Job, name: str) -> None:
    share = job.get(name, float, 0)
    if share >= 1:
        job.refuse(name, "it needs a number of held-out records. Give their share, as in 0.05")
    elif share:
        job.put(name, {"data.eval_fraction": share}, differs="other records are held out")


def holds_out(job: Job) -> bool:
    return not job.values.keys().isdisjoint(("data.eval_fraction", "data.eval_path", "data.eval_split"))


def put_template(job: Job, name: str) -> None:
    asked = job.get(name, str, "tokenizer_default")
    if asked.startswith("tokenizer_default"):
        job.put(name, {})
    elif job.has_images and asked in _WITH_IMAGES:
        job.put(name, {"data.chat_template": _WITH_IMAGES[asked]})
    elif asked in TEMPLATES:
        job.put(name, {"data.chat_template": TEMPLATES[asked]})
    else:
        job.refuse(name, f"it needs the template {asked}. Without this key, the model's own is taken")


def put_length(job: Job, name: str, default: int, overlong: str, applies: bool = True) -> None:
    """Call it once the kind of data and the packing are known."""
    length, kind = job.get(name, int, default), job.groups.get("data")
    is_kept_whole = kind != "text" or job.values.get("data.whole_texts")
    changes = {"data.seq_len": length, "data.overlong": overlong if is_kept_whole else None}
    if not applies:
        job.dismiss(name, Outcome.UNNEEDED, f"{job.tool} keeps these records whole, and so data.seq_len is chosen")
    elif kind == "preference":
        job.put(name, changes | {"data.seq_len": 2 * length}, why="as one sequence holds both sides of a pair")
    else:
        job.put(name, changes)
    if kind == "chat":
        job.put("each conversation", {"data.split_turns": False}, why="so that it is one sample, as it was")
