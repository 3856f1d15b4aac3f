"""Trains a tiny model of every type in transformers, against plain transformers, and writes docs/families.md.

    python -m tools.families [TYPE ...]

With types, it only prints their rows. Many processors of images need torchvision, and SmolVLM2's num2words.
"""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as SEEING

from tests.support.families import FAILS, NOT_BUILT, REFUSED, TRAINS, try_family
from tests.support.image_families import try_images
from tests.support.ranks import close_pools, on_ranks

PAGE = Path(__file__).parents[1] / "docs" / "families.md"
TEXT = """\
# Model families

`make families` writes this page. With transformers {version}, {trains} of the {total} causal types train, `check`
refuses {refused}, and {fails} pass the check and then fail. Of {not_built}, no tiny model could be built from the
type's default config.

Each type is a tiny model with random weights, on one CPU rank at ZeRO stage 3. It *trains* if all of this holds, both
whole and with the default LoRA:

- `check` counts the parameters and the adapters that transformers and PEFT count.
- The loss and the gradient's norm of the first step, on packed documents, are those of transformers on each document
  alone.
- The export has the source's class and tensor names. transformers loads it, and it gives the loss of the trained model.
  So does the adapter, on the source.

An encoder such as BERT is tried with `is_decoder` set. [Fine-tuning](fine-tuning.md#packed-documents) explains the
routes.

On [images](images.md), {sees} of the {seeing} types with a tower train, `check` refuses {blind}, and {sees_fails}
pass it and then fail. There a type *trains* if packed chats with one, no and two images give transformers' loss and
gradient's norm, with the tower training too, and a miniature of the type's default size passes the check. The rest
were *not built*: no tiny model ran with a processor made from defaults. Some types need
torchvision. `check` tries the model that you name.

| Type | Text | Route, or cause | Images |
|---|---|---|---|
{table}
"""


Results = dict[str, tuple[str, str]]


def tried(attempt: Callable[..., tuple[str, str]], families: Iterable[str]) -> Results:
    results = {}
    for family in families:
        if family in sys.argv[1:] or not sys.argv[1:]:
            with TemporaryDirectory() as folder:
                results[family] = on_ranks(1, attempt, family, Path(folder))[0]
            print(family, attempt.__name__, *results[family], sep="  ", flush=True)
    return results


def page(text: Results, images: Results) -> str:
    def row(family: str) -> str:
        result, cause = images.get(family, ("", ""))
        cause = cause.removeprefix("This model cannot train on images. ").partition(". ")[0]
        seen = f"{result}: {cause}" if result in (REFUSED, FAILS) else result
        return f"| {' | '.join([family, *text.get(family, ('', '')), seen])} |"

    of_text, of_images = (Counter(result for result, _ in results.values()) for results in (text, images))
    return TEXT.format(
        version=transformers.__version__,
        total=len(text),
        trains=of_text[TRAINS],
        refused=of_text[REFUSED],
        fails=of_text[FAILS],
        not_built=of_text[NOT_BUILT],
        seeing=len(images),
        sees=of_images[TRAINS],
        blind=of_images[REFUSED],
        sees_fails=of_images[FAILS],
        table="\n".join(map(row, sorted(text | images))),
    )


def main() -> int:
    text, images = tried(try_family, CAUSAL), tried(try_images, SEEING)
    close_pools()
    if not sys.argv[1:]:
        PAGE.write_text(page(text, images))
    return int(any(result == FAILS for result, _ in (*text.values(), *images.values())))


if __name__ == "__main__":
    with TemporaryDirectory() as os.environ["TRAINYARD_CACHE"]:  # no answer is taken from an earlier run
        sys.exit(main())
