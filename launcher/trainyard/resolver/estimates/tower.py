"""The work and the memory of the tower for images."""

from dataclasses import dataclass

from trainyard.resolver.draft import Draft

# Values for each patch, in widths of the tower: what a layer keeps for backward, and what one holds while it runs.
KEPT_WIDTHS, RUNNING_WIDTHS = 16, 12
PATCHES_OF_A_TOKEN = 4  # until the images are read, each token is taken to be an image's
STEPS_IN_MEMORY = 3  # the one that trains, the next, and the one that is being decoded


@dataclass(frozen=True, kw_only=True)
class Tower:
    layers: int
    hidden: int
    parameters: int
    patch: int  # values
    trains: bool
    values: int  # of an average row's images
    most_values: int

    def flops(self, rows: int, passes: float) -> float:
        return 2 * self.parameters * rows * self.values / self.patch * (passes if self.trains else 1)

    def kept_bytes(self, rows: int, each: int, recomputes: bool) -> int:
        """What stays until backward: the pixels and, if it trains, its activations."""
        widths = self.layers * (1 if recomputes else KEPT_WIDTHS) * self.trains
        return rows * self.most_values * each + widths * self._stream(rows) * each

    def running_bytes(self, rows: int, each: int) -> int:
        return (KEPT_WIDTHS if self.trains else RUNNING_WIDTHS) * self._stream(rows) * each

    def _stream(self, rows: int) -> int:
        return rows * self.most_values // self.patch * self.hidden


def tower_of(draft: Draft) -> Tower | None:
    survey, prepared, config = draft.facts.survey, draft.prepared, draft.config
    if not (config.model.sees and survey and survey.tower and draft.facts.data.has_images):
        return None
    guess = config.data.seq_len * PATCHES_OF_A_TOKEN * survey.tower["patch"]
    return Tower(
        **survey.tower,
        trains="tower" in (config.model.train_vision or ()),
        values=prepared.image_values if prepared else guess,
        most_values=prepared.most_image_values if prepared else guess,
    )
