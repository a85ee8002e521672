"""The kinds of input that a task can read: audio, images, records, and a record's text."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from shardwork.connectors.media import Media
from shardwork.inference.media import records, texts
from shardwork.inference.media.audio import formats as audio_formats
from shardwork.inference.media.audio import preprocess as audio
from shardwork.inference.media.images import formats as image_formats
from shardwork.inference.media.images import preprocess as images
from shardwork.inference.rows import Answer, Preprocessor, RowInput
from shardwork.inference.settings import MediaLimits


@dataclass(frozen=True)
class MediaKind:
    """All that depends on what a row is, whatever is asked of it."""

    name: str
    """Also the JSON key that holds the media in a request."""
    extensions: frozenset[str]
    """The files of a folder that are rows. Empty where a row is always a record."""
    preprocessor: Callable[[MediaLimits], Preprocessor]
    """Makes the items that a user's class gets."""
    pack: Callable[[RowInput, Media | None, MediaLimits], tuple[bytes | None, Answer]]
    """For `prepare`: validates a row, and returns its media and its `packed_columns`."""
    packed_columns: tuple[str, ...]

    content_types: tuple[str, ...]
    """The beginnings of the content types that `serve` takes as a file's own bytes."""
    example_content_type: str = ""
    mixed_content_type: str = "application/octet-stream"
    """For a cloud job whose files differ in format."""
    request_settings: tuple[str, ...] = ()
    """The settings under `backend.request` that apply only to this kind."""
    transcodes: tuple[str, ...] = ()
    shared_extensions: tuple[str, ...] = ()
    """Those that other kinds of file have too. `is_media` tells from a file's first kilobyte."""
    is_media: Callable[[bytes], bool] = bool
    is_timed: bool = False
    """Whether a row can be a slice of a file, and has a duration and a language."""

    @property
    def is_record(self) -> bool:
        return not self.extensions


AUDIO = MediaKind(
    name="audio",
    extensions=audio_formats.EXTENSIONS,
    preprocessor=audio.AudioPreprocessor,
    pack=audio.pack,
    packed_columns=("language",),
    content_types=("audio/", "video/", "application/ogg", "application/octet-stream"),
    example_content_type="audio/wav",
    # Hugging Face's containers take these for any format, and so does `serve`.
    mixed_content_type="audio/x-audio",
    request_settings=("max_seconds",),
    transcodes=("wav", "flac"),
    shared_extensions=audio_formats.SHARED_EXTENSIONS,
    is_media=audio_formats.is_transport_stream,
    is_timed=True,
)

IMAGE = MediaKind(
    name="image",
    extensions=image_formats.EXTENSIONS,
    preprocessor=images.ImagePreprocessor,
    pack=images.pack,
    packed_columns=(),
    content_types=("image/", "application/x-image", "application/octet-stream"),
    example_content_type="image/jpeg",
    mixed_content_type="image/x-image",
    request_settings=("max_side",),
    transcodes=("jpeg", "png"),
)

DECODED = {kind.name: kind for kind in (AUDIO, IMAGE)}
"""The values of `input.kind`."""

RECORD = MediaKind(
    name="record",
    extensions=frozenset(),
    preprocessor=records.RecordPreprocessor,
    pack=records.pack,
    packed_columns=("record",),
    content_types=("audio/", "video/", "image/", "application/pdf", "application/octet-stream"),
)

TEXT = replace(RECORD, name="text", preprocessor=texts.TextPreprocessor)
