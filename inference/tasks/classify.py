"""The `classify` task: the likeliest labels of each image or text."""

from typing import Any

import pyarrow as pa

from shardwork.inference.models.encoders.image_loading import ImageLabelling
from shardwork.inference.models.encoders.text_loading import TextLabelling
from shardwork.inference.rows import Answer
from shardwork.inference.tasks.encoders import encoder_task, on_torch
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


TASK = encoder_task(
    "classify",
    _COLUMNS,
    _complete,
    images=on_torch("google/vit-base-patch16-224", ImageLabelling(), "top_k"),
    texts=on_torch(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", TextLabelling(), "top_k"
    ),
)
