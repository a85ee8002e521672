"""CUDA graphs, which replay a decoding step's hundreds of launches as one."""

import logging
from collections.abc import Callable

import torch

from shardwork.connectors.errors import describe
from shardwork.inference.models.devices import is_out_of_memory

_log = logging.getLogger(__name__)


class StepGraphs:
    """Runs a step, with a graph for each of its shapes. Off CUDA, or if capture fails, eagerly.

    The step must work in place on tensors that outlive it, and never wait for the device.
    """

    def __init__(self, device: torch.device) -> None:
        self._is_enabled = device.type == "cuda"
        self._graphs: dict[tuple[int, ...], torch.cuda.CUDAGraph | None] = {}
        if self._is_enabled:
            self._stream = torch.cuda.Stream()
            self._pool = torch.cuda.graph_pool_handle()

    def run(self, step: Callable[..., None], *shape: int) -> None:
        if not self._is_enabled:
            step(*shape)
        elif shape not in self._graphs:
            self._warm_up(step, shape)
        elif graph := self._graphs[shape] or self._capture(step, shape):
            graph.replay()
        else:
            step(*shape)

    def _warm_up(self, step: Callable[..., None], shape: tuple[int, ...]) -> None:
        """A real step on the capturing stream, in which the libraries set themselves up."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step(*shape)
        torch.cuda.current_stream().wait_stream(self._stream)
        self._graphs[shape] = None

    def _capture(
        self, step: Callable[..., None], shape: tuple[int, ...]
    ) -> "torch.cuda.CUDAGraph | None":
        graph = torch.cuda.CUDAGraph()
        try:
            # torch.cuda.graph would empty the allocator's cache, in the middle of decoding.
            with torch.cuda.stream(self._stream):
                graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
                try:
                    step(*shape)
                finally:
                    graph.capture_end()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            _log.warning("Decoding without CUDA graphs, which is slower. %s", describe(error))
            self._is_enabled = False
            return None
        self._graphs[shape] = graph
        return graph
