"""Makes the views of a photo that a detection model is shown, at the size that it takes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shardwork.connectors.errors import RowError, describe
from shardwork.connectors.heartbeat import beat
from shardwork.inference.media.images.picture import Photo, Pixels, View
from shardwork.inference.models.detection.tiles import tiles

_FAST_SCALE = 0.75

# A thinner strip would be resized to nothing, so it is widened with white.
_THINNEST = 1 / 20


class Framer:
    def __init__(self, processor: Any, fast: bool, tile: int | None) -> None:
        self._processor, self._tile = processor, tile
        self._size = {name: side for name, side in dict(processor.size).items() if side}
        # A model with a fixed height and width may have them built in.
        if fast and "shortest_edge" in self._size:
            self._size = {name: round(side * _FAST_SCALE) for name, side in self._size.items()}
        self.least_side = min(self._size.values()) if fast and not tile else None
        """How far a JPEG may be scaled down while it is decoded."""
        self.sample = self._view(np.full((48, 64, 3), 128, np.uint8), 0, 0, 64, 48)
        """Making it shows at once whether the processor can work."""

    def __call__(self, photo: Photo) -> Iterator[View]:
        regions = tiles(photo.width, photo.height, self._tile) if self._tile else []
        yield self._view(photo.pixels, 0, 0, photo.width, photo.height)
        for left, top, right, bottom in regions:
            yield self._view(photo.pixels[top:bottom, left:right], left, top, right, bottom)

    def _view(self, pixels: Pixels, left: int, top: int, right: int, bottom: int) -> View:
        beat()
        shape = np.array(pixels.shape[:2])
        # The long side of a very thin strip is thinned first, to keep the white part small.
        if shape.min() < _THINNEST * shape.max():
            pixels = np.ascontiguousarray(pixels[:: shape[0] // 4096 + 1, :: shape[1] // 4096 + 1])
        had = np.array(pixels.shape[:2])
        wide = np.maximum(had, round(_THINNEST * had.max()))
        if (wide > had).any():
            lacking = [(0, int(more)) for more in (*(wide - had), 0)]
            pixels = np.pad(pixels, lacking, constant_values=255)
        down, across = (wide / had).tolist()
        region = (left, top, left + (right - left) * across, top + (bottom - top) * down)
        return View(self._resized(pixels), region)

    def _resized(self, pixels: Pixels) -> Pixels:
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
