"""Embeds a short clip or a small photo of a row's input in its card."""

import base64
import io
from dataclasses import replace

import numpy as np

from shardwork.connectors.errors import RowError, describe
from shardwork.connectors.formats.registry import format_of
from shardwork.connectors.media import EmbeddedMedia, Media, fetch
from shardwork.connectors.stores.outage import OutageProbe
from shardwork.inference.media.audio.recording import RATE
from shardwork.inference.rows import RowInput
from shardwork.jobs.commands.review.cards import Card, clipped
from shardwork.jobs.commands.scoring.top_rows import Row
from shardwork.jobs.output import source_column
from shardwork.jobs.output.reader import UNIT, OutputReader
from shardwork.jobs.worker.media_rows import split_rows

_CLIP_SECONDS = 30
_PHOTO_PIXELS = 640


def add_thumbnail(card: Card, reader: OutputReader) -> None:
    """Add the row's clip or photo, or a note on why it cannot be shown."""
    try:
        if reader.task_media == "image":
            _, media = _read_input(reader, card.row)
            card.image_url = _photo_url(media, reader.job.limits.max_image_pixels)
        elif reader.task_media == "audio":
            request, media = _read_input(reader, card.row)
            card.audio_url = _clip_url(media, request)
            if (card.row.get("duration") or 0) > _CLIP_SECONDS:
                card.media_note = f"The first {_CLIP_SECONDS} s."
    # Decoders raise all kinds of errors, and a page is still useful without its media.
    except Exception as error:
        reason = error if isinstance(error, RowError) else describe(error)
        card.media_note = clipped(f"Its input cannot be shown. {reason}", 300)


def _read_input(reader: OutputReader, row: Row) -> tuple[RowInput, Media]:
    """Find an output row in the corpus again."""
    stores = reader.output.stores.with_attempts(2)
    plan = reader.state.plan
    splits = plan.splits(row[UNIT])
    file = source_column.file_finder(splits)(row["source"])
    split = next(split for split in splits if split.uri == file)
    # A retry reads a media file as it is at that time, and the plan records that version.
    version = plan.version(split) if format_of(split).is_one_row else split.version
    current = stores.stat(split.uri)
    if not current or current.version != version:
        raise RowError("missing", "The file has changed since, or is gone.")
    inputs = (
        one
        for of_file in splits
        if of_file.uri == file
        for one in split_rows(stores, reader.job, of_file)
    )
    parsed = next(parsed for parsed in inputs if parsed.source == row["source"])
    if not isinstance(parsed.input, RowInput):
        raise parsed.input
    if not isinstance(parsed.media, str):
        return parsed.input, EmbeddedMedia(parsed.media or b"")
    stores = replace(reader.output.stores, outage_timeout=2)
    media = fetch(stores, OutageProbe(stores, list), parsed.media)
    if isinstance(media, RowError):
        raise media
    return parsed.input, media


def _clip_url(media: Media, request: RowInput) -> str:
    import soundfile

    from shardwork.inference.media.audio.decoding import Slice, decode

    seconds = min(request.duration or _CLIP_SECONDS, _CLIP_SECONDS)
    blocks = decode(media, Slice(request.offset, seconds, request.audio_track), 2 * _CLIP_SECONDS)
    samples = np.concatenate([[0.0], *blocks])
    file = io.BytesIO()
    soundfile.write(file, samples.clip(-1, 1), RATE, format="MP3")
    return _data_url("audio/mpeg", file)


def _photo_url(media: Media, max_pixels: int) -> str:
    from PIL import Image

    from shardwork.inference.media.images.decoding import decode

    image = Image.fromarray(decode(media, max_pixels, _PHOTO_PIXELS).pixels)
    image.thumbnail((_PHOTO_PIXELS, _PHOTO_PIXELS))
    file = io.BytesIO()
    image.save(file, "JPEG", quality=75)
    return _data_url("image/jpeg", file)


def _data_url(mime_type: str, file: io.BytesIO) -> str:
    return f"data:{mime_type};base64,{base64.b64encode(file.getvalue()).decode()}"
