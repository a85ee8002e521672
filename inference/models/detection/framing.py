"""Detection preprocessing: resizes a photo, and its tiles, to the model's input size."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shardwork.connectors.errors import RowError, describe
from shardwork.connectors.heartbeat import beat
from shardwork.inference.media.images.picture import DecodedImage, Pixels, View
from shardwork.inference.models.detection.tiles import tiles

_FAST_SCALE = 0.75

# A thinner strip would be resized to nothing, so it is padded with white.
_MIN_ASPECT_RATIO = 1 / 20


class Framer:
    """A callable that yields a photo's views: the whole image, then any tiles."""

    def __init__(self, processor: Any, *, fast: bool, tile: int | None) -> None:
        self._processor = processor
        self._tile = tile
        self._size = {name: side for name, side in dict(processor.size).items() if side}
        # A model with a fixed height and width may have them built in.
        if fast and "shortest_edge" in self._size:
            self._size = {name: round(side * _FAST_SCALE) for name, side in self._size.items()}
        self.min_side = min(self._size.values()) if fast and not tile else None
        """The minimum side to which a JPEG may be downscaled while it is decoded."""
        self.sample = self._view(np.full((48, 64, 3), 128, np.uint8), 0, 0, 64, 48)
        """A blank view. Making it here exposes a broken processor before any row is read."""

    def __call__(self, photo: DecodedImage) -> Iterator[View]:
        regions = tiles(photo.width, photo.height, self._tile) if self._tile else []
        yield self._view(photo.pixels, 0, 0, photo.width, photo.height)
        for left, top, right, bottom in regions:
            yield self._view(photo.pixels[top:bottom, left:right], left, top, right, bottom)

    def _view(self, pixels: Pixels, left: int, top: int, right: int, bottom: int) -> View:
        beat()
        shape = np.array(pixels.shape[:2])
        # Subsample the long side of a very thin strip first, to keep the padding small.
        if shape.min() < _MIN_ASPECT_RATIO * shape.max():
            pixels = np.ascontiguousarray(pixels[:: shape[0] // 4096 + 1, :: shape[1] // 4096 + 1])
        size = np.array(pixels.shape[:2])
        padded_size = np.maximum(size, round(_MIN_ASPECT_RATIO * size.max()))
        if (padded_size > size).any():
            padding = [(0, int(amount)) for amount in (*(padded_size - size), 0)]
            pixels = np.pad(pixels, padding, constant_values=255)
        y_scale, x_scale = (padded_size / size).tolist()
        region = (left, top, left + (right - left) * x_scale, top + (bottom - top) * y_scale)
        return View(self._resize(pixels), region)

    def _resize(self, pixels: Pixels) -> Pixels:
        try:
            resized = self._processor(
                pixels,
                input_data_format="channels_last",
                size=self._size,
                do_rescale=False,
                do_normalize=False,
                do_pad=False,
                return_tensors="pt",
            )["pixel_values"][0]
        except (ValueError, TypeError, RuntimeError) as error:
            raise RowError("model_error", describe(error)) from error
        return np.ascontiguousarray(resized.permute(1, 2, 0).byte())
