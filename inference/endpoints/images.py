"""Detecting at an endpoint: a photo is sent upright and small enough, and its boxes mapped back."""

import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from PIL import Image

from shardwork.connectors.media import Media
from shardwork.inference.endpoints import detections
from shardwork.inference.endpoints.requests import Chunk, RequestEncoder, RowRequest, too_large
from shardwork.inference.endpoints.serialize import Blob
from shardwork.inference.media.images.decoding import decode, upright_format
from shardwork.inference.media.images.formats import MEDIA_TYPES
from shardwork.inference.rows import Answer, RowInput

_FORMATS = (Blob(b"", "image/jpeg", "jpg"), Blob(b"", "image/png", "png"))
_LONGEST_JPEG_SIDE = 65_500
# Below this, a model would answer about a smudge.
_LEAST_SHRUNK_SIDE = 128


@dataclass(frozen=True)
class ImageRequestEncoder(RequestEncoder):
    def examine(self, request: RowInput, media: Media) -> RowRequest:
        settings = self.wire.request
        # A JPEG is read to its end at an eighth of its size too.
        width, height, _ = decode(media, self.limits.max_image_pixels, min_side=1)
        format = upright_format(media)
        small = max(width, height) <= (settings.max_side or math.inf)
        usable = format in MEDIA_TYPES and small and not settings.transcode
        original = Blob(b"", *MEDIA_TYPES[format]) if format and usable else None
        return RowRequest(None, {"width": width, "height": height}, None, media, original)

    def chunks(self, upload: RowRequest, most: int) -> Iterator[Chunk]:
        assert upload.media
        assert upload.known
        size = upload.known["width"], upload.known["height"]
        if entry := self.as_it_is(upload, {}, most):
            yield Chunk(entry, size=size, original=True)
            return
        like = self.remade(_FORMATS)
        room, side = self.wire.room({}, like, most), max(size)
        side = min(side, self.wire.request.max_side or side, _LONGEST_JPEG_SIDE)
        whole = Image.fromarray(decode(upload.media, self.limits.max_image_pixels, side).pixels)
        while True:
            width, height = (max(round(length * side / max(size)), 1) for length in size)
            image, file = whole.resize((width, height), Image.Resampling.LANCZOS), io.BytesIO()
            image.save(file, "PNG" if like.extension == "png" else "JPEG", quality=92)
            if file.tell() <= room:
                break
            side = int(side * 0.97 * math.sqrt(max(room, 0) / file.tell()))
            if side < _LEAST_SHRUNK_SIDE:
                raise too_large(file.tell(), most)
        yield Chunk(self.wire.entry({}, like._replace(data=file.getvalue())), size=image.size)

    def read(self, answer: Any, upload: RowRequest, chunk: Chunk) -> Answer:
        assert upload.known
        full = upload.known["width"], upload.known["height"]
        found = detections.read(self.reader.response.get("detections"), answer, chunk.size, full)
        return {"detections": found, **self.reader.added(answer)}
