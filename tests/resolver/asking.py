"""Shorthand for tests that enter where a user does."""

import trainyard

H100S = "cluster.gpu=h100_80gb cluster.procs_per_node=8"
# The embedded text is short, and some tests are not about it.
LLAMA = "model=llama3_8b precision=bf16 data.seq_len=2048"
# Tests of an estimate hold the layout still, and vary one thing. A later override wins.
PLAIN = (
    "parallel.cp=1 parallel.tp=1 parallel.pp=1 parallel.ep=1 parallel.sequence=false sharding.stage=1 "
    "sharding.overlap=false sharding.offload_optimizer=false sharding.offload_param=false train.recompute=false "
    "train.compile=false precision.main_grad=false"
)
SMALL_LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 300,
    "max_position_embeddings": 128,
}


def check(line: str = "", *more: str, **options):
    return trainyard.check([*line.split(), *more], **options)


def found(report, rule: str):
    (finding,) = (finding for finding in report.findings if finding.rule == rule)
    return finding


def rules(findings) -> list[str]:
    return [finding.rule for finding in findings]
