"""A picture as backends see it: one or more views of it, in RGB."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
"""Height x width x 3."""

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels of the upright picture."""


class Photo(NamedTuple):
    """A decoded file. Its pixels may be fewer than its size says."""

    width: int
    height: int
    pixels: Pixels


class View(NamedTuple):
    pixels: Pixels
    region: Box
    """What the pixels show. They may be of any size."""


Framing = Callable[[Photo], Iterable[View]]


def as_it_is(photo: Photo) -> list[View]:
    return [View(photo.pixels, (0, 0, photo.width, photo.height))]


@dataclass(frozen=True, slots=True)
class Picture:
    width: int
    height: int
    source: Sequence[View] | Callable[[], Iterable[View]]
    """The views or, where they are too large to carry, a way to make them again."""
    threshold: float | None = None
    """In place of the model's own, for this picture."""

    def views(self) -> Iterable[View]:
        return self.source() if callable(self.source) else self.source
