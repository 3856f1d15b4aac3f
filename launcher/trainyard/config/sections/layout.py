from dataclasses import dataclass

from trainyard.config.keys import LAYOUT, LEARNING, Needs, chosen, key

UNDETERMINED = Needs(
    "a global batch that the other batch keys leave open",
    lambda c: not c.batch.global_size and not (c.batch.micro_size and c.batch.accumulation),
)


@dataclass(frozen=True, kw_only=True)
class Parallel:
    """How the ranks share one model."""

    dp: int | None = key(None, "Copies of the model. Unset: ranks / (cp * tp * pp).", LAYOUT, at_least=1)
    cp: int = chosen(1, "Ranks that share each sequence, and hold a part of its tokens each.", LAYOUT, at_least=1)
    tp: int = chosen(1, "Ranks that split each layer. Fastest within one node.", LAYOUT, at_least=1)
    pp: int = chosen(1, "Pipeline stages, each holding consecutive layers.", LAYOUT, at_least=1)
    ep: int = chosen(1, "Ranks among the dp * cp that share out a layer's experts.", LAYOUT, at_least=1)
    sequence: bool = chosen(
        False,
        "Split the norms and the residual stream over the tp ranks too, along the sequence.",
        LAYOUT,
        Needs("parallel.tp above 1", lambda c: c.parallel.tp > 1),
    )

    @property
    def splits_stream(self) -> bool:
        return self.sequence and self.tp > 1


@dataclass(frozen=True, kw_only=True)
class Sharding:
    """What ZeRO spreads over the dp * cp ranks."""

    stage: int = chosen(
        1, "0: nothing. 1: optimizer state. 2: gradients too. 3: weights too.", LAYOUT, at_least=0, at_most=3
    )
    group_size: int | None = chosen(
        None,
        "Shard within groups of this many ranks, such as a node's, and replicate across the groups.",
        LAYOUT,
        Needs("sharding.stage=3", lambda c: c.sharding.stage == 3),
        at_least=1,
    )
    overlap: bool = chosen(
        False,
        "Reduce gradients while backward still runs.",
        LAYOUT,
        Needs("parallel.pp=1: a pipeline reduces after its last backward", lambda c: c.parallel.pp == 1),
    )
    offload_optimizer: bool = chosen(False, "Keep masters and moments on the host, and update there.", LAYOUT)
    offload_param: bool = chosen(False, "Keep stage 3's weight shards on the host.", LAYOUT)


@dataclass(frozen=True, kw_only=True)
class BatchConfig:
    """global_size = micro_size * accumulation * dp."""

    global_size: int | None = chosen(None, "Sequences, or prompts, in one optimizer step.", LEARNING, at_least=1)
    micro_size: int | None = chosen(None, "Sequences in one forward pass on one rank.", LAYOUT, at_least=1)
    accumulation: int | None = key(None, "Forward passes a step on each rank.", LAYOUT, at_least=1)
    trim_padding: bool = key(
        False,
        "End each micro-batch after its longest record. The estimates still count whole sequences.",
        LAYOUT,
        Needs(
            "data.packing=false, parallel.pp=1 and train.compile=false",
            lambda c: c.has_effect("data.packing") and not (c.data.packing or c.train.compile) and c.parallel.pp == 1,
        ),
    )
    default_size: int = key(
        48,
        "The global batch if no other key decides it. Unset, it serves the sample text and a dataset of your own.",
        LEARNING,
        UNDETERMINED,
        at_least=1,
    )
