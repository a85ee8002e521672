"""Kernels that compute the same values faster, chiefly for float32 layers on an x86 CPU.

By default, torch sends linear layers, and on one thread 1 x 1 convolutions too, to its BLAS.
Torch does not document these kernels, so each is tried once against the public function.
"""

from collections.abc import Callable
from functools import cache, partial
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Layer = Callable[[Tensor], Tensor]

# oneDNN lays a matrix out for about so many rows of input. It takes any number.
_USUAL_ROWS = 256
# So many queries' scores stay in the cache.
_QUERIES_AT_ONCE = 512


def is_x86_float32(weight: Tensor) -> bool:
    return (
        weight.device.type == "cpu"
        and weight.dtype == torch.float32
        and torch.backends.quantized.engine in ("x86", "fbgemm")
    )


def use_onednn(model: nn.Module) -> None:
    """Switch the model's eligible linear layers and 1 x 1 convolutions to oneDNN, in place."""
    if not torch.backends.mkldnn.is_available():
        return
    for layer in model.modules():
        if type(layer) is nn.Linear and is_x86_float32(layer.weight):
            if works(_try_linear):
                layer.forward = partial(_linear, layer)  # type: ignore[method-assign]
        elif type(layer) is nn.Conv2d and _is_pointwise(layer) and works(_try_pointwise):
            layer.forward = partial(_pointwise, layer)  # type: ignore[method-assign]


def linear(weight: Tensor, bias: Tensor | None) -> Layer:
    """Build a linear layer on a CPU, with its matrix laid out once for the kernel.

    That is FBGEMM where it can store the matrix as float16 without loss. OpenAI trained Whisper in
    float16, so nothing is rounded. Decoding is bound by memory bandwidth, and this halves it.
    """
    is_lossless = is_x86_float32(weight) and all(
        torch.equal(rows.half().float(), rows) for rows in (weight[:1], weight)
    )
    if is_lossless and works(_try_packed):
        return _packed(weight, bias)
    is_bfloat16 = weight.dtype == torch.bfloat16
    if (is_x86_float32(weight) or is_bfloat16) and works(_PREPACKED_TRIALS[weight.dtype]):
        return _prepacked(weight, bias)
    return partial(F.linear, weight=weight, bias=bias)


def attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float | None = None
) -> Tensor:
    """`scaled_dot_product_attention` on oneDNN, for a mask of (rows, 1, 1, positions)."""
    queries = queries * (queries.shape[-1] ** -0.5 if scale is None else scale)
    attended = torch.empty_like(queries)
    for row, head in product(*map(range, queries.shape[:2])):
        bias = None if mask is None else mask[row, 0, 0]
        for start in range(0, queries.shape[2], _QUERIES_AT_ONCE):
            some = row, head, slice(start, start + _QUERIES_AT_ONCE)
            weights = _onednn_linear(queries[some], keys[row, head], bias).softmax(-1)
            attended[some] = _onednn_linear(weights, values[row, head].T, None)
    return attended


def has_attention(dtype: torch.dtype) -> bool:
    return dtype in _ATTENTION_TRIALS and works(_ATTENTION_TRIALS[dtype])


def gelu_in_place(x: Tensor) -> Tensor:
    """GELU, which may overwrite its input."""
    y: Tensor = torch.ops.aten.gelu_(x) if works(_try_gelu) else F.gelu(x)
    return y


def _is_pointwise(layer: nn.Conv2d) -> bool:
    return is_x86_float32(layer.weight) and layer.kernel_size == (1, 1) and layer.padding == (0, 0)


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return y


def _linear(layer: nn.Linear, x: Tensor) -> Tensor:
    return _onednn_linear(x, layer.weight, layer.bias)


def _pointwise(layer: nn.Conv2d, x: Tensor) -> Tensor:
    return torch.mkldnn_convolution(
        x, layer.weight, layer.bias, (0, 0), layer.stride, layer.dilation, layer.groups
    )


def _prepacked(weight: Tensor, bias: Tensor | None) -> Layer:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _USUAL_ROWS)
    return lambda x: _onednn_linear(x, packed, bias)


def _packed(weight: Tensor, bias: Tensor | None) -> Layer:
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    return lambda x: torch.ops.quantized.linear_dynamic_fp16(x, packed)


@cache
def works(trial: Callable[[], tuple[Tensor, Tensor]]) -> bool:
    """Whether a kernel exists in this torch, and gives what the public function does."""
    try:
        with torch.inference_mode(), torch.random.fork_rng(devices=[]):
            return torch.allclose(*trial(), atol=1e-4)
    except Exception:
        return False


def _try_linear() -> tuple[Tensor, Tensor]:
    layer, x = nn.Linear(4, 3), torch.randn(2, 4)
    return _linear(layer, x), layer(x)


def _try_pointwise() -> tuple[Tensor, Tensor]:
    layer, x = nn.Conv2d(4, 3, 1), torch.randn(1, 4, 2, 2)
    return _pointwise(layer, x), layer(x)


def _try_packed() -> tuple[Tensor, Tensor]:
    weight, bias, x = torch.randn(3, 4).half().float(), torch.randn(3), torch.randn(2, 4)
    return _packed(weight, bias)(x), F.linear(x, weight, bias)


def _try_prepacked(dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    # Small integers, which no precision rounds.
    weight, bias, x = (torch.randint(-3, 4, size).to(dtype) for size in ((3, 4), (3,), (2, 4)))
    return _prepacked(weight, bias)(x), F.linear(x, weight, bias)


def _try_attention(dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    # The mask leaves one position, so that no precision rounds its weight.
    queries, keys, values = torch.randint(-3, 4, (3, 1, 2, 3, 4)).to(dtype)
    given = queries, keys, values, torch.tensor([[[[0, 1, 0]]]], dtype=dtype).log()
    return attention(*given), F.scaled_dot_product_attention(*given)


_ONEDNN_DTYPES = torch.float32, torch.bfloat16
_PREPACKED_TRIALS = {dtype: partial(_try_prepacked, dtype) for dtype in _ONEDNN_DTYPES}
_ATTENTION_TRIALS = {dtype: partial(_try_attention, dtype) for dtype in _ONEDNN_DTYPES}


def _try_gelu() -> tuple[Tensor, Tensor]:
    x = torch.randn(4)
    return torch.ops.aten.gelu_(x.clone()), F.gelu(x)
