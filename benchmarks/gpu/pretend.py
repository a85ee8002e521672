"""A pretend GPU for a CPU build of torch. It computes real values, and keeps to CUDA's rules.

It refuses mixed devices, counts the host's waits, and replays a captured graph with the very
tensors and numbers that it was captured with. It knows nothing of kernels, streams or time.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("cuda:0")
MEMORY = 1 << 30
"""No one tensor can be larger."""

_READS = {"__bool__", "__float__", "__index__", "__int__", "item", "tolist"}
# The shape of their result depends on the values, or they return a Python value.
_WAITS = {*_READS, "allclose", "equal", "masked_select", "nonzero", "unique", "unique_consecutive"}
_BOOKKEEPING = {"__set__", "_has_compatible_shallow_copy_type", "_parse_to", "device"}

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any], Any]


class _Graph:
    """The calls of one capture, each with its result."""

    gpu: "PretendGpu"

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._capture = ExitStack()

    def capture_begin(self, **options: object) -> None:
        self._capture.enter_context(self.gpu.capture(self))

    def capture_end(self) -> None:
        self._capture.close()

    def replay(self) -> None:
        self.gpu.replays += 1
        fresh: dict[int, Tensor] = {}

        def current(old: Tensor) -> Tensor:
            return fresh.get(id(old), old)

        for function, *given, result in self.calls:
            args, kwargs = tree_map_only(Tensor, current, given)
            again = _tensors(function(*args, **kwargs))
            fresh |= dict(zip(map(id, _tensors(result)), again, strict=True))


class PretendGpu(TorchFunctionMode):
    """Keeps all tensors on the CPU, and remembers which storages count as the GPU's."""

    def __init__(self) -> None:
        super().__init__()
        self.waits = 0
        self.replays = 0
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._capturing: _Graph | None = None
        self._before_capture: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

    @contextmanager
    def capture(self, graph: _Graph) -> Iterator[None]:
        """A real capture computes nothing, so what this one has changed is put back."""
        self._capturing = graph
        try:
            yield
        finally:
            self._capturing = None
            with torch._C.DisableTorchFunction():
                for storage, before in self._before_capture.items():
                    storage.copy_(before)
            self._before_capture = {}

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__" and self._holds(args[0]):
            attribute = getattr(function.__self__, "__name__", "")
            answers = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
            if attribute in answers:
                return answers[attribute]
        if name in _BOOKKEEPING:
            return function(*args, **kwargs)
        tensors = _tensors((args, kwargs))
        if self._capturing:
            for storage in {tensor.untyped_storage() for tensor in tensors}:
                if storage not in self._before_capture:
                    self._before_capture[storage] = storage.clone()
        if name in ("to", "cuda", "cpu"):
            result = self._transfer(name, *args, **kwargs)
        else:
            result = self._compute(function, name, args, kwargs, tensors)
        if self._capturing:
            self._capturing.calls.append((function, args, kwargs, result))
        return result

    def _compute(
        self, function: Any, name: str, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Any:
        is_there = any(map(self._holds, tensors))
        if (device := kwargs.get("device")) is not None:
            is_there = torch.device(device).type == "cuda"
            if is_there:
                kwargs = {**kwargs, "device": "cpu"}
            if is_there and name in ("tensor", "as_tensor"):
                self._wait("an upload")
        elif is_there:
            self._check(name, args, tensors)
        result = function(*args, **kwargs)
        if is_there:
            self._place(result)
        return result

    def _check(self, name: str, args: Any, tensors: list[Tensor]) -> None:
        if name in ("numpy", "__array__"):
            raise TypeError("A tensor on the GPU cannot become a numpy array.")
        if name in _WAITS:
            self._wait(name)
        if name in ("__getitem__", "__setitem__") and self._holds(args[0]):
            for index in args[1] if isinstance(args[1], tuple) else [args[1]]:
                is_tensor = isinstance(index, Tensor)
                is_mask = is_tensor and index.dtype == torch.bool
                if is_mask or isinstance(index, list) or (is_tensor and not self._holds(index)):
                    self._wait("an index from the host, or a mask")
            tensors = _tensors(args[2:])
        arrays = [tensor for tensor in tensors if tensor.dim() and tensor.numel()]
        if strays := [tensor for tensor in arrays if not self._holds(tensor)]:
            if name not in ("copy_", "__setitem__"):
                raise RuntimeError(f"{name}: a tensor of {strays[0].shape} is on the CPU.")
            self._wait("a copy between devices")

    def _transfer(self, name: str, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        must_copy, was_there = kwargs.pop("copy", False), self._holds(tensor)
        is_there, dtype, layout = name == "cuda", None, None
        if name == "to":
            device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
            is_there = was_there if device is None else device.type == "cuda"
            is_there = self._holds(args[0]) if args and isinstance(args[0], Tensor) else is_there
        if is_there != was_there:
            self._wait("a copy between devices")
        result = tensor.to(
            dtype or tensor.dtype,
            copy=must_copy or is_there != was_there,
            memory_format=layout or torch.preserve_format,
        )
        if is_there:
            self._place(result)
        return result

    def _wait(self, reason: str) -> None:
        if self._capturing:
            raise RuntimeError(f"The host waits during a capture: {reason}.")
        self.waits += 1

    def _place(self, result: Any) -> None:
        for tensor in _tensors(result):
            if tensor.untyped_storage().nbytes() > MEMORY:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            self._storages.add(tensor.untyped_storage())

    def _holds(self, tensor: Tensor) -> bool:
        return not tensor.is_mkldnn and tensor.untyped_storage() in self._storages


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and not leaf.is_mkldnn]


@contextmanager
def pretend_gpu() -> Iterator[PretendGpu]:
    """Inside, `cuda:0` exists."""
    # Some of what transformers imports late would take the stand-ins below for the real classes.
    import transformers.modeling_utils  # noqa: F401

    gpu = PretendGpu()
    functions = {
        "CUDAGraph": type("Graph", (_Graph,), {"gpu": gpu}),
        "Stream": mock.Mock,
        "current_stream": mock.Mock,
        "graph_pool_handle": tuple,
        "is_current_stream_capturing": bool,
        "mem_get_info": lambda: (MEMORY, MEMORY),
        "stream": nullcontext,
        "device": nullcontext,
        "_lazy_init": bool,
    }
    with mock.patch.multiple(torch.cuda, **functions), gpu:
        yield gpu
