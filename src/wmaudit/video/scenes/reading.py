"""Opening the images and text files that scenes are made of, within limits."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from wmaudit.core.errors import blamed
from wmaudit.core.files import read

FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF")  # for some others, Pillow starts a program
MOST_PIXELS, LONGEST_SIDE, MOST_TEXT = 64_000_000, 16_384, 10_000_000


@contextmanager
def opened(file: Path, what: str) -> Iterator[Image.Image]:
    """Pillow decodes lazily, so damage may show anywhere in the block."""
    with blamed(f"{file} cannot be read as {what}"), Image.open(file, formats=FORMATS) as image:
        if image.width * image.height > MOST_PIXELS or max(image.size) > LONGEST_SIDE:
            raise ValueError(
                f"it is {image.width}×{image.height}, over the limit of {MOST_PIXELS:,} pixels "
                f"or {LONGEST_SIDE:,} on a side"
            )
        yield image


def text(file: Path) -> str:
    with blamed(f"{file} must be saved as UTF-8"):
        return read(file, MOST_TEXT).decode("utf-8-sig")
