"""From an image's file to its pixels, upright and in RGB."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from trainyard.errors import Refused, first_line
from trainyard.versions import install_command

MOST_BYTES, MOST_PIXELS = 256 << 20, 160_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # others start programs, or have no pixels


class BadImage(Exception):
    """The message completes "the image ...", with the fix."""


def read_file(path: str) -> bytes:
    file = Path(path)
    try:
        if file.stat().st_size > MOST_BYTES or not file.is_file():
            raise BadImage(f"is no plain file of at most {MOST_BYTES >> 20} MiB. Save it as one.")
        return file.read_bytes()
    except FileNotFoundError:
        raise BadImage("does not exist. A relative path starts at the data file, or at data.image_folder.") from None
    except (OSError, ValueError) as error:
        raise BadImage(f"cannot be read: {getattr(error, 'strerror', error)}. Mend or remove the record.") from None


def decode(content: bytes) -> Any:
    try:
        from PIL import Image, ImageOps
    except ImportError as error:
        raise Refused(f"Images need Pillow. Run: {install_command('hf')}") from error
    too_large = BadImage(f"has more than {MOST_PIXELS:,} pixels. Shrink it.")
    Image.init()
    try:
        image: Any = Image.open(io.BytesIO(content), formats=[name for name in FORMATS if name in Image.OPEN])
        if image.width * image.height > MOST_PIXELS:
            raise too_large
        if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":  # a phone keeps a preview in a second frame
            raise BadImage("has several frames or pages, and only the first would be seen. Save each as an image.")
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # 16 bits, which Pillow would clip at 255
            image = Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
        if image.has_transparency_data:  # what lies under its clear parts is mostly black, as its lines are
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise BadImage(f"is none of {', '.join(FORMATS)}. Convert it, or remove the record.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise BadImage(f"is broken: {first_line(error)}. Copy it again, or remove the record.") from None
