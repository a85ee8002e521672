"""What the tasks share that run an encoder on images, or on the text in `input.text`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pyarrow as pa

from shardwork.inference.endpoints.api import TaskApi
from shardwork.inference.media.kinds import IMAGE, TEXT
from shardwork.inference.models.encoders.loading import EncoderLoader, unit_size
from shardwork.inference.rows import Answer
from shardwork.inference.tasks.base import Task, TorchSupport


def on_torch(default_model: str, loader: EncoderLoader, *settings: str) -> TorchSupport:
    return TorchSupport(default_model, settings, lambda: loader, loader.preprocessor, "float32")


def encoder_task(
    name: str,
    columns: pa.Schema,
    complete: Callable[[Any, Answer], Answer],
    *,
    images: TorchSupport,
    texts: TorchSupport,
    text_api: TaskApi | None = None,
) -> Task:
    task = Task(name, IMAGE, columns, complete, batch_size=8, unit_size=unit_size, torch=images)
    of_text = replace(task, media=TEXT, batch_size=64, torch=texts, api=text_api)
    return replace(task, of_text=of_text)
