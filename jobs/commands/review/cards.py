"""A row as a page shows it: its answer, beside its own clip or photo."""

import base64
import io
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from shardwork.connectors.errors import RowError, describe
from shardwork.connectors.formats.registry import format_of
from shardwork.connectors.media import EmbeddedMedia, Media, fetch
from shardwork.connectors.stores.outage import OutageProbe
from shardwork.inference.media.audio.recording import RATE
from shardwork.inference.tasks.base import RowInput
from shardwork.jobs.output import row_keys
from shardwork.jobs.output.reader import UNIT, OutputReader
from shardwork.jobs.output.schema import kept_column
from shardwork.jobs.worker.read import split_rows

_CLIP_SECONDS = 30
_PHOTO_PIXELS = 640
_MOST_BOXES = 100
_NAMED_BOXES = 5
_MOST_CHARACTERS = 700
_MOST_STRETCHES = 120


class Box(NamedTuple):
    """In percent of the upright photo."""

    left: float
    top: float
    width: float
    height: float
    label: str
    kind: str
    is_named: bool = False
    """Only a few show their label, or the labels would hide the photo."""


@dataclass
class Card:
    id: str
    note: str = ""
    text: str | None = None
    stretches: Sequence[tuple[str, str]] = ()
    fields: list[tuple[str, str]] = field(default_factory=list)
    boxes: list[Box] = field(default_factory=list)
    audio: str | None = None
    image: str | None = None
    aside: str = ""
    """What there is to say about its media."""


def clipped(value: object, most: int = _MOST_CHARACTERS) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= most else text[:most] + "…"


def labels_of(detections: Sequence[dict[str, Any]] | None) -> str:
    counts = Counter(one["label"] or "(none)" for one in detections or ()).most_common()
    return clipped(", ".join(name + f" ({count})" * (count > 1) for name, count in counts), 300)


def card(landed: OutputReader, row: dict[str, Any], with_media: bool) -> Card:
    """Besides its columns, a row may have a `note`, `stretches` of words and `truth` boxes."""
    made = Card(clipped(row["id"], 200), row.get("note", ""))
    if row.get("stretches"):
        made.stretches = [
            (kind, clipped(words, 200)) for kind, words in row["stretches"][:_MOST_STRETCHES]
        ]
    if landed.task == "transcribe":
        made.text = clipped(row["text"] or "")
        facts = (
            ("duration", "{:.1f} s"),
            ("language", "{:.20}"),
            ("confidence", "confidence {:.2f}"),
        )
        told = (form.format(row[name]) for name, form in facts if row.get(name) is not None)
        made.note = made.note or " · ".join(told)
    elif landed.task == "detect":
        for kind, name in (("truth", "truth"), ("found", "detections")):
            made.boxes += [_box(one, row, kind) for one in (row.get(name) or [])[:_MOST_BOXES]]
        wide = [at for at, box in enumerate(made.boxes) if box.kind == "found" and box.width > 12]
        for at in wide[:_NAMED_BOXES]:
            made.boxes[at] = made.boxes[at]._replace(is_named=True)
        made.text = labels_of(row["detections"]) or "Nothing was found."
    else:
        # A page gets forwarded, so of a record it shows only the fields that were kept.
        names = [*map(kept_column, landed.kept[:6]), *landed.answers[:12]]
        made.fields = row.get("fields") or [(name, clipped(row[name], 300)) for name in names]
    if with_media and landed.task != "predict":
        try:
            _add_input(landed, row, made)
        # Decoders raise all manner of errors, and a page is of use without its media.
        except Exception as error:
            reason = error if isinstance(error, RowError) else describe(error)
            made.aside = clipped(f"Its input cannot be shown. {reason}", 300)
    return made


def _box(detection: dict[str, Any], row: dict[str, Any], kind: str) -> Box:
    size = np.array([row["width"] or 1, row["height"] or 1] * 2)
    corners = np.nan_to_num(100 * np.array(detection["box"], np.float64) / size).clip(0, 100)
    left, top, right, bottom = corners.round(2).tolist()
    score = "" if detection.get("score") is None else f" {detection['score']:.2f}"
    label = clipped(detection.get("label") or "", 40) + score
    return Box(left, top, round(right - left, 2), round(bottom - top, 2), label, kind)


def _add_input(landed: OutputReader, row: dict[str, Any], made: Card) -> None:
    stores, plan, job = landed.output.stores.with_attempts(2), landed.state.plan, landed.job
    splits = plan.splits(row[UNIT])
    file = row_keys.file_finder(splits)(row["source"])
    split = next(split for split in splits if split.uri == file)
    # A retry reads a recording as it is then.
    version = plan.version(split) if format_of(split).is_one_row else split.version
    if not (now := stores.stat(split.uri)) or now.version != version:
        raise RowError("missing", "The file has changed since, or is gone.")
    found = next(one for one in split_rows(stores, job, split) if one.source == row["source"])
    if not isinstance(request := found.request, RowInput):
        raise request
    media: Media | RowError
    if isinstance(found.media, str):
        hasty = replace(landed.output.stores, outage_timeout=2)
        media = fetch(hasty, OutageProbe(hasty, list), found.media)
    else:
        media = EmbeddedMedia(found.media or b"")
    if isinstance(media, RowError):
        raise media
    if landed.task == "detect":
        made.image = _photo(media, job.limits.max_image_pixels)
    else:
        made.audio = _clip(media, request)
        made.aside = f"The first {_CLIP_SECONDS} s." * ((row["duration"] or 0) > _CLIP_SECONDS)


def _clip(media: Media, request: RowInput) -> str | None:
    import soundfile

    from shardwork.inference.media.audio.decoding import Slice, decode

    part = Slice(request.offset, min(request.duration or _CLIP_SECONDS, _CLIP_SECONDS))
    samples, file = np.concatenate([[0.0], *decode(media, part, 2 * _CLIP_SECONDS)]), io.BytesIO()
    soundfile.write(file, samples.clip(-1, 1), RATE, format="MP3")
    return _data_url("audio/mpeg", file)


def _photo(media: Media, max_pixels: int) -> str:
    from PIL import Image

    from shardwork.inference.media.images.decoding import decode

    image, file = Image.fromarray(decode(media, max_pixels, _PHOTO_PIXELS).pixels), io.BytesIO()
    image.thumbnail((_PHOTO_PIXELS, _PHOTO_PIXELS))
    image.save(file, "JPEG", quality=75)
    return _data_url("image/jpeg", file)


def _data_url(type: str, file: io.BytesIO) -> str:
    return f"data:{type};base64,{base64.b64encode(file.getvalue()).decode()}"
