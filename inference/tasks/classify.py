"""The `classify` task: the likeliest labels of each image or text."""

from dataclasses import replace
from typing import Any

import pyarrow as pa

from shardwork.inference.media.kinds import IMAGE, TEXT
from shardwork.inference.models.encoders import image_loading, loading, text_loading
from shardwork.inference.rows import Answer
from shardwork.inference.tasks.base import Task, TorchSupport
from shardwork.inference.tasks.extra_keys import known_keys_only

_LABEL = pa.struct([("label", pa.string()), ("score", pa.float64())])
_COLUMNS = pa.schema([*_LABEL, ("labels", pa.list_(_LABEL))])


def _complete(item: Any, answer: Answer) -> Answer:
    """A user's class may give the best label, the list, or both."""
    labels = known_keys_only(answer.get("labels"), _COLUMNS.field("labels"))
    best = {key: answer.get(key) for key in _LABEL.names}
    if best["label"] is None and labels:
        best = max(labels, key=lambda one: one.get("score") or 0)
    if best.get("label") is None:
        raise ValueError("an answer needs a label, or a list of labels")
    return {**answer, **best, "labels": labels or [best]}


def _on_torch(model: str, loader: loading.EncoderLoader) -> TorchSupport:
    return TorchSupport(model, ("top_k",), lambda: loader, loader.preprocessor, "float32")


_OF_IMAGES = Task(
    name="classify",
    media=IMAGE,
    columns=_COLUMNS,
    complete=_complete,
    batch_size=8,
    unit_size=loading.unit_size,
    torch=_on_torch("google/vit-base-patch16-224", image_loading.ImageLabelling()),
)

TASK = replace(
    _OF_IMAGES,
    of_text=replace(
        _OF_IMAGES,
        media=TEXT,
        batch_size=64,
        torch=_on_torch(
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            text_loading.TextLabelling(),
        ),
    ),
)
