"""The work and the memory of the tower for images."""

from dataclasses import dataclass

from trainyard.resolver.draft import Draft

RUNNING_SHARE = 0.75  # of what a layer would keep for backward, which a frozen one holds while it runs
PATCHES_OF_A_TOKEN = 4  # until the images are read, each token is taken to be an image's
STEPS_IN_MEMORY = 3  # the one that trains, the next, and the one that is being decoded


@dataclass(frozen=True, kw_only=True)
class Tower:
    layers: int
    hidden: int
    parameters: int
    patch: int  # values
    # Values for each patch: what a layer keeps for backward, the results of its products, and the widest of those.
    kept: int
    products: int
    widest: int
    projector_layers: int
    trains: bool
    projector_trains: bool
    values: int  # of an average row's images
    most_values: int

    def flops(self, rows: int, passes: float) -> float:
        return 2 * self.parameters * rows * self.values / self.patch * (passes if self.trains else 1)

    def kept_bytes(self, rows: int, each: int, recompute: bool | str) -> int:
        """What stays until backward: the pixels, and the activations of all that has a gradient."""
        values = self.layers * self._kept_by_layer(recompute) if self.trains else 0
        if self.trains or self.projector_trains:  # each of its layers keeps an input and a result
            values += 2 * self.hidden * self.projector_layers
        return (rows * self.most_values + self._patches(rows) * values) * each

    def running_bytes(self, rows: int, each: int, recompute: bool | str) -> int:
        """What one layer adds: in backward, what it recomputes and the gradients of its widest tensors."""
        if not self.trains:
            return int(self._patches(rows) * RUNNING_SHARE * self.kept * each)
        return self._patches(rows) * (self.kept - self._kept_by_layer(recompute) + self.widest + self.hidden) * each

    def _kept_by_layer(self, recompute: bool | str) -> int:
        if not recompute:
            return self.kept
        return self.hidden + (self.products if recompute == "selective" else 0)

    def _patches(self, rows: int) -> int:
        return rows * self.most_values // self.patch


def tower_of(draft: Draft) -> Tower | None:
    survey, prepared, config = draft.facts.survey, draft.prepared, draft.config
    if not (config.model.sees and survey and survey.tower and draft.facts.data.has_images):
        return None
    guess = config.data.seq_len * PATCHES_OF_A_TOKEN * survey.tower["patch"]
    return Tower(
        **survey.tower,
        trains="tower" in (config.model.train_vision or ()),
        projector_trains="projector" in (config.model.train_vision or ()),
        values=prepared.image_values if prepared else guess,
        most_values=prepared.most_image_values if prepared else guess,
    )
