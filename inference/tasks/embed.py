"""The `embed` task: a vector for each image or text."""

from typing import Any

import pyarrow as pa

from shardwork.inference.endpoints.api import ApiSettings, TaskApi
from shardwork.inference.endpoints.config import RequestSettings
from shardwork.inference.endpoints.embeddings import EmbeddingRequestEncoder
from shardwork.inference.endpoints.requests import RequestEncoder
from shardwork.inference.endpoints.responses import ResponseReader
from shardwork.inference.endpoints.serialize import BodySerializer
from shardwork.inference.models.encoders.image_loading import ImageEmbedding
from shardwork.inference.models.encoders.text_loading import TextEmbedding
from shardwork.inference.rows import Answer
from shardwork.inference.settings import MediaLimits
from shardwork.inference.tasks.encoders import encoder_task, on_torch

_COLUMNS = pa.schema([("embedding", pa.list_(pa.float32()))])
# Text Embeddings Inference takes no more by default.
_TEXTS_PER_REQUEST = 32


class EmbeddingsApi(TaskApi):
    """OpenAI's embeddings."""

    route = "/embeddings"
    settings = ("model", "prompt")

    def request(self, settings: ApiSettings, request: RequestSettings) -> RequestSettings:
        if "input" in request.params:
            raise ValueError("backend.request.params.input: the texts come from input.text")
        form = {
            "list_field": "input",
            "batch_size": request.batch_size or _TEXTS_PER_REQUEST,
            "params": ({"model": settings.model} if settings.model else {}) | request.params,
        }
        return request.model_copy(update=form)

    def encoder(
        self, settings: ApiSettings, request: RequestSettings, limits: MediaLimits, *, quotes: bool
    ) -> RequestEncoder:
        reader = ResponseReader(
            settings.response,
            request,
            _COLUMNS,
            pa.schema([]),
            keep_response=settings.keep_response,
            quotes=quotes,
        )
        serializer = BodySerializer(request, None)
        return EmbeddingRequestEncoder(serializer, reader, limits, prefix=settings.prompt or "")


def _complete(item: Any, answer: Answer) -> Answer:
    if answer.get("embedding") is None:
        raise ValueError("an answer needs an embedding")
    return answer


TASK = encoder_task(
    "embed",
    _COLUMNS,
    _complete,
    images=on_torch("facebook/dinov2-small", ImageEmbedding()),
    texts=on_torch("sentence-transformers/all-MiniLM-L6-v2", TextEmbedding(), "prompt"),
    text_api=EmbeddingsApi(),
)
