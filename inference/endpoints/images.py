"""Requests for detection: a photo is sent upright and small enough, and its boxes mapped back."""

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
from shardwork.inference.media.images.decoding import decode, decode_with_format
from shardwork.inference.media.images.formats import MEDIA_TYPES
from shardwork.inference.rows import Answer, BadAnswer, RowInput

_FORMATS = (Blob(b"", "image/jpeg", "jpg"), Blob(b"", "image/png", "png"))
_MAX_JPEG_SIDE = 65_500
# Below this, too little detail is left for a model to detect anything.
_MIN_SHRUNK_SIDE = 128


@dataclass(frozen=True)
class ImageRequestEncoder(RequestEncoder):
    """The encoder for photos. It sends the original file where it can, or else transcodes."""

    def inspect(self, row: RowInput, media: Media) -> RowRequest:
        # A JPEG is read to its end at an eighth of its size too.
        (width, height, _), format = decode_with_format(media, self.limits.max_image_pixels, 1)
        fits = max(width, height) <= (self.settings.max_side or math.inf)
        original = None
        if format and format in MEDIA_TYPES and fits and not self.settings.transcode:
            original = Blob(b"", *MEDIA_TYPES[format])
        return RowRequest(None, {"width": width, "height": height}, media=media, original=original)

    def chunks(self, request: RowRequest, max_bytes: int) -> Iterator[Chunk]:
        assert request.media
        size = _full_size(request)
        record = request.input.record if request.input else {}
        if payload := self.original_payload(request, record, max_bytes):
            yield Chunk(payload, size=size, original=True)
            return
        format = self.transcode_format(_FORMATS)
        byte_budget = self.serializer.byte_budget(record, format, max_bytes)
        side = min(max(size), self.settings.max_side or _MAX_JPEG_SIDE, _MAX_JPEG_SIDE)
        decoded = Image.fromarray(decode(request.media, self.limits.max_image_pixels, side).pixels)
        while True:
            width, height = (max(round(length * side / max(size)), 1) for length in size)
            image = decoded.resize((width, height), Image.Resampling.LANCZOS)
            file = io.BytesIO()
            image.save(file, "PNG" if format.extension == "png" else "JPEG", quality=92)
            if file.tell() <= byte_budget:
                break
            side = int(side * 0.97 * math.sqrt(max(byte_budget, 0) / file.tell()))
            if side < _MIN_SHRUNK_SIDE:
                raise too_large(file.tell(), max_bytes)
        payload = self.serializer.payload(record, format._replace(data=file.getvalue()))
        yield Chunk(payload, size=image.size)

    def read(self, response: Any, request: RowRequest, chunk: Chunk) -> Answer | BadAnswer:
        column = self.reader.settings.get("detections")
        found = detections.read(column, response, chunk.size, _full_size(request))
        return {"detections": found, **self.reader.extra_columns(response)}


def _full_size(request: RowRequest) -> tuple[int, int]:
    assert request.measured
    return request.measured["width"], request.measured["height"]
