"""Preprocessing of image rows. Decoders are imported on first use."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from shardwork.connectors.media import Media
from shardwork.inference.media.images.picture import (
    DecodedImage,
    Framing,
    ImageItem,
    View,
    whole_image,
)
from shardwork.inference.media.raw import read_whole
from shardwork.inference.rows import Answer, RowInput
from shardwork.inference.settings import MediaLimits


@dataclass(frozen=True)
class ImagePreprocessor:
    """Decodes a row to a `ImageItem`. A large one is decoded again when the model reads it."""

    limits: MediaLimits
    framing: Framing = whole_image
    min_side: int | None = None
    """Lets a large JPEG be decoded at a smaller scale."""

    def encode(self, row: RowInput, media: Media | None, byte_budget: int) -> tuple[ImageItem, int]:
        assert media is not None
        photo = self._decode(media)
        views: list[View] = []
        source: list[View] | Callable[[], Iterable[View]] = views
        for view in self.framing(photo):
            byte_budget -= view.pixels.nbytes
            if byte_budget < 0:
                source = partial(self._views, media.without_cache())
                break
            views.append(view)
        # Pictures of one shape can share a batch.
        aspect_ratio = 10_000 * photo.width // photo.height
        return ImageItem(photo.width, photo.height, source, row.threshold), aspect_ratio

    def _decode(self, media: Media) -> DecodedImage:
        from shardwork.inference.media.images.decoding import decode

        return decode(media, self.limits.max_image_pixels, self.min_side)

    def _views(self, media: Media) -> Iterable[View]:
        return self.framing(self._decode(media))


def pack(row: RowInput, media: Media | None, limits: MediaLimits) -> tuple[bytes, Answer]:
    """The file's bytes, once they have been decoded."""
    from shardwork.inference.media.images.decoding import decode

    assert media is not None
    # At its smallest scale, a JPEG is still read to its end.
    decode(media, limits.max_image_pixels, 1)
    return read_whole(media), {}
