"""The `predict` task: a record in, and whatever columns the backend declares out."""

import pyarrow as pa

from shardwork.inference.endpoints.requests import RequestEncoder
from shardwork.inference.media.kinds import RECORD
from shardwork.inference.tasks.base import RemoteSupport, Task


def _encoder() -> type[RequestEncoder]:
    return RequestEncoder


TASK = Task(
    name="predict",
    media=RECORD,
    columns=pa.schema([]),
    remote=RemoteSupport(_encoder, columns=pa.schema([("prediction", pa.string())])),
)
