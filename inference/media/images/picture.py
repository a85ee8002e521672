"""The image types that backends receive: a picture and its RGB views."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
"""Height x width x 3."""

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels of the upright picture."""


class DecodedImage(NamedTuple):
    """A decoded image file. `pixels` may be downscaled from the full `width` and `height`."""

    width: int
    height: int
    pixels: Pixels


class View(NamedTuple):
    """One input for a model: the whole picture or a tile of it, possibly resized."""

    pixels: Pixels
    region: Box
    """The area of the picture that the pixels show, whatever their resolution."""


Framing = Callable[[DecodedImage], Iterable[View]]
"""A function that makes a model's input views from a decoded image."""


def whole_image(photo: DecodedImage) -> list[View]:
    """Return the whole image, unchanged, as the only view."""
    return [View(photo.pixels, (0, 0, photo.width, photo.height))]


@dataclass(frozen=True, slots=True)
class ImageItem:
    """One row's image: its full size and its views."""

    width: int
    height: int
    source: Sequence[View] | Callable[[], Iterable[View]]
    """The views or, if they are too large for a shard, a function that makes them again."""
    threshold: float | None = None
    """A minimum detection score that overrides the backend's, for this picture."""

    @property
    def nbytes(self) -> int:
        return 0 if callable(self.source) else sum(view.pixels.nbytes for view in self.source)

    def views(self) -> Iterable[View]:
        return self.source() if callable(self.source) else self.source
