"""The `transcribe` task: speech recognition."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from shardwork.connectors.errors import RowError
from shardwork.inference.endpoints.requests import RequestEncoder
from shardwork.inference.languages import code_or_name
from shardwork.inference.media.audio.preprocess import AudioPreprocessor
from shardwork.inference.media.audio.recording import Recording
from shardwork.inference.media.kinds import AUDIO
from shardwork.inference.models.source import ModelSource
from shardwork.inference.rows import Answer, RowInput
from shardwork.inference.settings import MediaLimits
from shardwork.inference.steps.clean import RAW_TEXT, spaces
from shardwork.inference.tasks.base import ModelLoader, RemoteSupport, Task, TorchSupport
from shardwork.inference.tasks.extra_keys import known_keys_only
from shardwork.inference.unit_size import UnitSize

_WORD = pa.struct([("start", pa.float64()), ("end", pa.float64()), ("text", pa.string())])
_SEGMENT = pa.struct([*_WORD, ("channel", pa.int32()), ("words", pa.list_(_WORD))])
_COLUMNS = pa.schema(
    [
        ("text", pa.string()),
        ("language", pa.string()),
        ("duration", pa.float64()),
        ("confidence", pa.float64()),
        ("segments", pa.list_(_SEGMENT)),
    ]
)
_SPEAKER_COLUMNS = _COLUMNS.set(
    _COLUMNS.get_field_index("segments"),
    pa.field("segments", pa.list_(pa.struct([*_SEGMENT, ("speaker", pa.string())]))),
)


def _complete(item: Recording, answer: Answer) -> Answer:
    segments = known_keys_only(answer.get("segments"), _COLUMNS.field("segments"))
    if names := {track.channel: track.speaker for track in item.tracks if track.speaker}:
        segments = [{**segment, "speaker": names.get(segment["channel"])} for segment in segments]
    return {"language": item.language, **answer, "segments": segments, "duration": item.seconds}


def _unit_size(gpu: bool, has_media: bool) -> UnitSize:
    if gpu:
        # About 50 minutes, which leaves a shard room for a unit that turns out longer.
        return UnitSize(32, 512, 32 << 20, max_decoded_bytes=192 << 20)
    return UnitSize(4, 32, 8 << 20)


def _loader() -> ModelLoader:
    from shardwork.inference.models.speech import loading

    return loading


def _preprocessor(source: ModelSource, limits: MediaLimits) -> AudioPreprocessor:
    settings = source.settings
    return AudioPreprocessor(
        limits,
        split_channels=settings.channels == "split",
        detect_speech=settings.speech_detection,
        channel_names=settings.channel_names,
    )


def _encoder() -> type[RequestEncoder]:
    from shardwork.inference.endpoints.audio import AudioRequestEncoder

    return AudioRequestEncoder


def _read_parameters(parameters: Mapping[str, Any]) -> RowInput:
    language = parameters.get("language")
    try:
        return RowInput({}, language=code_or_name(language) if language else None)
    except ValueError as error:
        raise RowError("invalid_record", f"language: {error}") from None


def _served_answer(row: RowInput, answer: Answer) -> Answer:
    """Adds the text before and after cleaning, under the names that many clients read."""
    text = answer.get("text")
    if RAW_TEXT in answer:
        return {**answer, "transcript": answer[RAW_TEXT], "processed_transcript": text}
    return {**answer, "transcript": text, "processed_transcript": text and spaces(text)}


TASK = Task(
    name="transcribe",
    media=AUDIO,
    columns=_COLUMNS,
    complete=_complete,
    batch_size=16,
    unit_size=_unit_size,
    can_clean=True,
    speaker_columns=_SPEAKER_COLUMNS,
    torch=TorchSupport(
        default_model="openai/whisper-small",
        settings=(
            "language",
            "timestamps",
            "channels",
            "channel_names",
            "translate",
            "prompt",
            "speech_detection",
            "generate",
        ),
        loader=_loader,
        preprocessor=_preprocessor,
    ),
    remote=RemoteSupport(_encoder, measured=("duration",)),
    read_parameters=_read_parameters,
    served_answer=_served_answer,
)
