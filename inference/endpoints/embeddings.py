"""Requests for the embeddings of texts, several to a call."""

import base64
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwork.connectors.endpoints.calls import Call, Demand, Tokens
from shardwork.connectors.media import Media
from shardwork.inference.endpoints.api import usage_in
from shardwork.inference.endpoints.requests import Chunk, RequestEncoder, RowRequest, too_large
from shardwork.inference.endpoints.serialize import json_bytes
from shardwork.inference.media.texts import text_in
from shardwork.inference.rows import Answer, RowInput


@dataclass(frozen=True)
class EmbeddingRequestEncoder(RequestEncoder):
    """The encoder for `embed`."""

    prefix: str = ""

    def encode(
        self, row: RowInput, media: Media | None, byte_budget: int
    ) -> tuple[RowRequest, int]:
        body = json_bytes(self.prefix + text_in(row))
        if (size := self.serializer.body_size(len(body))) > self.max_bytes:
            raise too_large(size, self.max_bytes)
        payload = Call(body, self.settings.content_type or "application/json")
        return RowRequest([Chunk(payload)], demand=Demand(len(body))), 0

    def tokens(self, reply: Any) -> Tokens | None:
        return usage_in(reply)

    def responses(self, reply: Any, count: int) -> list[Any]:
        """A server may list them in any order."""
        found = super().responses(reply, count)
        indices = [one.get("index") if isinstance(one, dict) else None for one in found]
        if set(indices) == {None}:
            return found
        if set(indices) != set(range(count)):
            raise ValueError("The reply's indices are not those of the texts.")
        return sorted(found, key=lambda one: one["index"])

    def read(self, response: Any, request: RowRequest, chunk: Chunk) -> Answer:
        if "embedding" in self.reader.settings:
            given = self.reader.value("embedding", response)
        else:
            given = response.get("embedding") if isinstance(response, dict) else response
        if isinstance(given, str):
            given = np.frombuffer(base64.b64decode(given, validate=True), "<f4")
        numbers = np.asarray(given)
        if numbers.dtype.kind not in "fi" or numbers.ndim != 1 or not len(numbers):
            raise ValueError("The reply's embedding is not a list of numbers.")
        with np.errstate(over="ignore"):
            embedding = numbers.astype(np.float32)
        if not np.isfinite(embedding).all():
            raise ValueError("The reply's embedding is not finite.")
        return {"embedding": embedding, **self.reader.extra_columns(response)}
