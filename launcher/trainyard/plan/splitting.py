"""What a family's plans in transformers allow, as the survey finds it."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple


class Cut(NamedTuple):
    """One parameter of a block."""

    elements: int
    width: int  # of the dimension that tp cuts, or 0 if it stays whole
    is_stack: bool  # of experts, which ep shares out


class BlockKind(NamedTuple):
    blocks: int  # how many are like this
    cuts: list[Cut]


@dataclass(frozen=True, kw_only=True)
class Splitting:
    tp_problem: str | None = None  # why tp cannot split the model
    sequence_problem: str | None = None  # why it cannot split the residual stream too
    ep_problem: str | None = None
    pp_problem: str | None = None
    tp_divides: int = 0  # the greatest common divisor of what must be cut evenly, or 0 if nothing must
    experts: int = 0  # of a layer
    splits_heads: bool = False  # a rank attends with its own heads alone. Some plans gather them
    splits_mlp: bool = False  # likewise for the MLP's inner width
    cut_dimensions: dict[str, int] = field(default_factory=dict)  # of the weights of linear layers
    blocks: list[BlockKind] = field(default_factory=list)
    order: list[int] = field(default_factory=list)  # each block's kind, as its place in `blocks`

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Splitting":
        blocks = [BlockKind(count, [Cut(*cut) for cut in cuts]) for count, cuts in stored["blocks"]]
        return replace(cls(**stored), blocks=blocks)

    @property
    def narrowest(self) -> int | None:
        return min((cut.width for kind in self.blocks for cut in kind.cuts if cut.width), default=None)

    def refusals(self, family: str, tp: int, ep: int, pp: int, splits_stream: bool) -> dict[str, str]:
        """Says why the model cannot be split so, by the key to change. The check and the ranks both ask."""
        found = {}
        if tp > 1 and self.tp_problem:
            found["parallel.tp"] = f"This {family} model cannot be split by tp: {self.tp_problem}."
        elif self.tp_divides % tp:
            uneven = f"Some heads or layers of this model cannot be split evenly over {tp} ranks."
            found["parallel.tp"] = f"{uneven} tp must divide {self.tp_divides}."
        if splits_stream and self.sequence_problem:
            cause = self.sequence_problem
            found["parallel.sequence"] = f"The residual stream of this {family} model cannot be split: {cause}."
        if ep > 1 and self.ep_problem:
            found["parallel.ep"] = f"This {family} model cannot be split by ep: {self.ep_problem}."
        elif self.experts % ep:
            found["parallel.ep"] = f"{self.experts} experts cannot be shared evenly by {ep} ranks."
        if pp > 1 and self.pp_problem:
            found["parallel.pp"] = f"This {family} model cannot be cut into pipeline stages: {self.pp_problem}."
        return found
