"""The `detect` task: object detection."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from shardwork.connectors.errors import RowError
from shardwork.inference.endpoints.requests import RequestEncoder
from shardwork.inference.media.images.picture import DecodedImage, ImageItem, View
from shardwork.inference.media.images.preprocess import ImagePreprocessor
from shardwork.inference.media.kinds import IMAGE
from shardwork.inference.models.source import ModelSource
from shardwork.inference.rows import Answer, RowInput
from shardwork.inference.settings import MediaLimits
from shardwork.inference.tasks.base import ModelLoader, RemoteSupport, Task, TorchSupport
from shardwork.inference.tasks.extra_keys import known_keys_only
from shardwork.inference.unit_size import UnitSize

if TYPE_CHECKING:
    from shardwork.inference.models.detection.framing import Framer

DEFAULT_DETECTOR = "facebook/detr-resnet-50"

# A box is not a list of fixed size, which Parquet readers cannot all read back under a null.
_DETECTION = pa.struct(
    [("label", pa.string()), ("score", pa.float64()), ("box", pa.list_(pa.float64()))]
)
_COLUMNS = pa.schema(
    [("width", pa.int32()), ("height", pa.int32()), ("detections", pa.list_(_DETECTION))]
)


def _complete(item: ImageItem, answer: Answer) -> Answer:
    detections = known_keys_only(answer.get("detections"), _COLUMNS.field("detections"))
    for found in detections or ():
        if not isinstance(found, dict):
            raise ValueError(f"a detection is a dict of label, score and box, not {found!r:.80}")
        if found.get("box") is None or len(found["box"]) != 4:
            raise ValueError("a detection's box must be [x_min, y_min, x_max, y_max]")
    return {**answer, "detections": detections, "width": item.width, "height": item.height}


def _unit_size(gpu: bool, has_media: bool) -> UnitSize:
    return UnitSize(16, 80, 256 << 20) if gpu else UnitSize(2, 16, 64 << 20)


def _loader() -> ModelLoader:
    from shardwork.inference.models.detection import loading

    return loading


@dataclass(frozen=True)
class _ModelFraming:
    """The model's own resizing. It travels with a picture, and loads once in each process."""

    source: ModelSource

    def __call__(self, photo: DecodedImage) -> Iterator[View]:
        return self.framer()(photo)

    def framer(self) -> "Framer":
        from shardwork.inference.models.detection import loading

        source = self.source
        key = (source.settings.model_dump_json(), source.pin)
        if key not in _framers:
            _framers[key] = loading.framer(source.settings, source.files())
        return _framers[key]


_framers: dict[tuple[str, str | None], "Framer"] = {}


def _preprocessor(source: ModelSource, limits: MediaLimits) -> ImagePreprocessor:
    framing = _ModelFraming(source)
    return ImagePreprocessor(limits, framing, framing.framer().min_side)


def _encoder() -> type[RequestEncoder]:
    from shardwork.inference.endpoints.images import ImageRequestEncoder

    return ImageRequestEncoder


def _read_parameters(parameters: Mapping[str, Any]) -> RowInput:
    threshold = parameters.get("threshold")
    if threshold is None:
        return RowInput({})
    if type(threshold) not in (int, float) or not 0 <= threshold <= 1:
        raise RowError("invalid_record", "threshold must be a number from 0 to 1.")
    return RowInput({}, threshold=float(threshold))


def _served_answer(row: RowInput, answer: Answer) -> Answer:
    """Applies a request's threshold, which a user's class is not told of."""
    if row.threshold is None or not answer.get("detections"):
        return answer
    kept = [
        found
        for found in answer["detections"]
        if found["score"] is None or found["score"] > row.threshold
    ]
    return {**answer, "detections": kept}


TASK = Task(
    name="detect",
    media=IMAGE,
    columns=_COLUMNS,
    complete=_complete,
    batch_size=8,
    unit_size=_unit_size,
    torch=TorchSupport(
        default_model=DEFAULT_DETECTOR,
        settings=("threshold", "tile"),
        loader=_loader,
        preprocessor=_preprocessor,
    ),
    remote=RemoteSupport(_encoder, measured=("width", "height"), boxes="detections"),
    read_parameters=_read_parameters,
    served_answer=_served_answer,
)
