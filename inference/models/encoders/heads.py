"""What is made of an encoder's output: an embedding, or labels. Only `columns` needs Arrow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shardwork.inference.models.encoders.sentence_config import SentenceConfig

if TYPE_CHECKING:
    import pyarrow as pa


class Head(Protocol):
    """The end of a forward pass."""

    def vectors(self, output: Any, mask: Tensor | None) -> Tensor:
        """One for each row. `mask` marks a text's tokens, which are padded on the right."""

    def columns(self, vectors: np.ndarray) -> pa.RecordBatch: ...


class PooledOutput:
    """A model's own vector for a whole input or, if it has no pooler, its first token's."""

    def vectors(self, output: Any, mask: Tensor | None) -> Tensor:
        pooled = output if isinstance(output, Tensor) else output.get("pooler_output")
        if pooled is not None:
            return pooled.flatten(1)
        states: Tensor = output.last_hidden_state
        return states.mean((2, 3)) if states.dim() == 4 else states[:, 0]

    def columns(self, vectors: np.ndarray) -> pa.RecordBatch:
        import pyarrow as pa

        offsets = np.arange(0, vectors.size + 1, vectors.shape[1], dtype=np.int32)
        return pa.record_batch({"embedding": pa.ListArray.from_arrays(offsets, vectors.ravel())})


@dataclass(frozen=True)
class PooledTokens(PooledOutput):
    """A text's token vectors, pooled as sentence-transformers does it."""

    config: SentenceConfig
    layers: Sequence[Callable[[Tensor], Tensor]] = ()
    skipped_tokens: int = 0

    def vectors(self, output: Any, mask: Tensor | None) -> Tensor:
        assert mask is not None
        states = output[0].float()
        weights = mask.float()
        weights[:, : self.skipped_tokens] = 0
        pooled = torch.cat([_pool(mode, states, weights) for mode in self.config.pooling], 1)
        for layer in self.layers:
            pooled = layer(pooled)
        return pooled[:, : self.config.dimensions]


def _pool(mode: str, states: Tensor, weights: Tensor) -> Tensor:
    places = torch.arange(1, weights.shape[1] + 1, device=weights.device)
    if mode in ("cls", "lasttoken"):
        chosen = (weights if mode == "cls" else weights * places).argmax(1)
        return states[torch.arange(len(states), device=states.device), chosen]
    if mode == "max":
        return states.masked_fill(weights[..., None] == 0, -torch.inf).amax(1)
    if mode == "weightedmean":
        weights = weights * places
    total = weights.sum(1, keepdim=True).clamp(min=1e-9)
    sums = (weights[:, None] @ states)[:, 0]
    return sums / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class TopLabels:
    """The best labels, with the scores that the transformers pipeline gives them."""

    def __init__(self, config: Any, top_k: int) -> None:
        self._names = np.array([str(config.id2label[n]) for n in range(config.num_labels)], object)
        self._top_k = min(top_k, config.num_labels)
        self._problem = config.problem_type

    def vectors(self, output: Any, mask: Tensor | None) -> Tensor:
        logits: Tensor = output.logits.float()
        if self._problem == "regression":
            return logits
        if self._problem == "multi_label_classification" or len(self._names) == 1:
            return logits.sigmoid()
        return F.softmax(logits, 1)

    def columns(self, vectors: np.ndarray) -> pa.RecordBatch:
        import pyarrow as pa

        best = np.argsort(-vectors, 1, kind="stable")[:, : self._top_k]
        scores = np.take_along_axis(vectors, best, 1).astype(np.float64)
        pairs = pa.StructArray.from_arrays(
            [pa.array(self._names[best.ravel()]), scores.ravel()], ["label", "score"]
        )
        offsets = np.arange(0, best.size + 1, self._top_k, dtype=np.int32)
        return pa.record_batch(
            {
                "label": pa.array(self._names[best[:, 0]]),
                "score": scores[:, 0].copy(),
                "labels": pa.ListArray.from_arrays(offsets, pairs),
            }
        )
