"""The forward pass of an encoder. This module needs only torch and transformers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from shardwork.connectors.heartbeat import beat
from shardwork.inference.models.arithmetic import Arithmetic
from shardwork.inference.models.devices import AdaptiveBatcher, require_finite
from shardwork.inference.models.encoders.heads import Head

if TYPE_CHECKING:
    import pyarrow as pa

    from shardwork.inference.models.encoders.inputs import Arrays, EncoderInput

# On a CPU, a pass of more tokens no longer fits the caches.
_CPU_TOKENS = 1024
_GPU_TOKENS = 65_536
_CPU_IMAGES = 2
_MAX_PADDING = 1.15


class EncoderNetwork:
    """A loaded model with its head. Rows of about one length share a pass."""

    def __init__(
        self,
        forward: Callable[..., Any],
        head: Head,
        model: Any,
        batch_size: int,
        *,
        pad_id: int | None = None,
    ) -> None:
        """Without a `pad_id`, only rows of one shape share a pass."""
        self.batch_size = batch_size
        self._forward = forward
        self._head = head
        self._device, self._dtype = model.device, model.dtype
        self._pad_id = pad_id
        self._batcher = AdaptiveBatcher(batch_size)

    def __call__(self, items: Sequence[EncoderInput]) -> pa.RecordBatch:
        return self._head.columns(self.vectors([item.arrays() for item in items]))

    def vectors(self, rows: Sequence[Arrays]) -> np.ndarray:
        order = sorted(range(len(rows)), key=lambda row: _shape(rows[row]), reverse=True)
        vectors = []
        for some in self._passes([rows[row] for row in order]):
            vectors += self._batcher.map(self._run, some)
        return np.stack(vectors)[np.argsort(order)]

    def check_padding(self, short: Arrays, long: Arrays, tolerance: float) -> None:
        """Pad no more if that changes a row's answer, as a convolution over its tokens does."""
        if self._pad_id is not None and self.batch_size > 1:
            (alone,), (_, padded) = self._run([short]), self._run([long, short])
            if np.abs(padded - alone).max() > tolerance * np.abs(alone).max():
                self._pad_id = None

    def _passes(self, rows: list[Arrays]) -> Iterator[list[Arrays]]:
        """The rows come longest first."""
        some: list[Arrays] = []
        for row in rows:
            if some and not self._fits(some[0], row, len(some) + 1):
                yield some
                some = []
            some.append(row)
        yield some

    def _fits(self, first: Arrays, row: Arrays, count: int) -> bool:
        is_cpu = self._device.type == "cpu"
        if "input_ids" not in row:
            return _shape(first) == _shape(row) and (count <= _CPU_IMAGES or not is_cpu)
        longest, length = len(first["input_ids"]), len(row["input_ids"])
        if self._pad_id is None and length < longest:
            return False
        if not is_cpu:
            return count * longest <= _GPU_TOKENS
        return count * longest <= _CPU_TOKENS and longest <= _MAX_PADDING * length + 4

    @torch.inference_mode()
    def _run(self, rows: Sequence[Arrays]) -> list[np.ndarray]:
        beat()
        inputs = {name: self._tensor(name, [row[name] for row in rows]) for name in rows[0]}
        mask = None
        if "input_ids" in inputs:
            lengths = torch.tensor([len(row["input_ids"]) for row in rows], device=self._device)
            places = torch.arange(inputs["input_ids"].shape[1], device=self._device)
            mask = inputs["attention_mask"] = (places < lengths[:, None]).long()
        vectors = self._head.vectors(self._forward(**inputs), mask)
        return list(require_finite(vectors.float().cpu()).numpy())

    def _tensor(self, name: str, arrays: list[np.ndarray]) -> Tensor:
        if arrays[0].shape == arrays[-1].shape:
            batch = np.stack(arrays)
        else:
            padding = self._pad_id if name == "input_ids" else 0
            batch = np.full((len(arrays), len(arrays[0])), padding, arrays[0].dtype)
            for row, array in zip(batch, arrays, strict=True):
                row[: len(array)] = array
        tensor = torch.from_numpy(batch).to(self._device)
        return tensor.to(self._dtype if tensor.is_floating_point() else torch.long)


def _shape(row: Arrays) -> tuple[tuple[int, ...], ...]:
    return tuple(array.shape for array in row.values())


def model_dtype(arithmetic: Arithmetic) -> torch.dtype:
    """A CPU that lacks a precision's instructions runs the whole model in float32."""
    return torch.float32 if arithmetic.is_emulated else arithmetic.dtype


def use_kernels(model: nn.Module, arithmetic: Arithmetic) -> None:
    """Give a CPU model's linear layers the precision's kernels, in place.

    Only the layers of its repeated blocks are quantised. The others cost little, and matter most.
    """
    if not arithmetic.is_cpu:
        return
    if arithmetic.is_emulated:
        arithmetic = replace(arithmetic, precision="float32")
    for name, layer in model.named_modules():
        if type(layer) is nn.Linear:
            is_in_block = any(part.isdigit() for part in name.split(".")[:-1])
            bias = None if layer.bias is None else layer.bias.detach()
            kernel = arithmetic.linear(layer.weight.detach(), bias, quantise=is_in_block)
            layer.forward = kernel  # type: ignore[method-assign, assignment]
