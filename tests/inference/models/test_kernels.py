"""Torch's undocumented kernels are used where they work, and its public functions elsewhere."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shardwork.inference.models import int8, kernels
from shardwork.inference.models.arithmetic import Arithmetic
from shardwork.inference.models.cpu import Cpu, this_cpu


@pytest.fixture(params=["present", "missing", "changed"])
def state(request, monkeypatch):
    def changed(x, *rest):
        return torch.zeros(())

    if request.param != "present":
        names = [
            "_linear_pointwise",
            "_reorder_linear_weight",
            "linear_prepack_fp16",
            "linear_dynamic_fp16",
            "gelu_",
        ]
        ops = SimpleNamespace(**dict.fromkeys(names if request.param == "changed" else (), changed))
        monkeypatch.setattr(
            torch, "ops", SimpleNamespace(mkldnn=ops, onednn=ops, quantized=ops, aten=ops)
        )
        monkeypatch.setattr(torch, "mkldnn_convolution", getattr(ops, "gelu_", None))
    kernels.works.cache_clear()
    yield request.param
    kernels.works.cache_clear()


@torch.inference_mode()
def test_the_values_are_the_same_with_and_without_the_kernels(state):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Conv2d(3, 5, 1), nn.Linear(8, 6)), torch.randn(2, 3, 8, 8)
    fast = copy.deepcopy(model)
    kernels.use_onednn(fast)
    torch.testing.assert_close(fast(x), model(x))
    weight, bias = torch.randn(6, 8).half().float(), torch.randn(6)
    layer = kernels.linear(weight, bias)
    torch.testing.assert_close(layer(x), F.linear(x, weight, bias))
    torch.testing.assert_close(kernels.gelu_in_place(x.clone()), F.gelu(x))
    if kernels.is_x86_float32(weight):
        used = [*("forward" in vars(one) for one in fast), not hasattr(layer, "func")]
        assert used == [state == "present"] * 3
        assert (kernels.gelu_in_place(x) is x) == (state == "present")


@pytest.mark.parametrize(("is_masked", "scale"), [(True, None), (False, 1)])
@torch.inference_mode()
def test_so_are_those_of_attention(state, is_masked, scale):
    torch.manual_seed(0)
    queries, (keys, values) = torch.randn(2, 3, 600, 8), torch.randn(2, 2, 3, 50, 8)
    mask = torch.randint(3, (2, 1, 1, 50)).log() if is_masked else None
    attend = Arithmetic(torch.device("cpu"), "float32", Cpu("VNNI", "AVX-512")).attention()
    expected = F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
    torch.testing.assert_close(attend(queries, keys, values, mask, scale=scale), expected)
    if kernels.is_x86_float32(keys):
        assert (attend is kernels.attention) == (state == "present")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("asimd", (None, None)),
        ("avx2 fma", ("AVX2", None)),
        ("avx2 avx512f", ("AVX2", None)),
        ("avx2 avx_vnni", ("VNNI", None)),
        ("avx2 avx512_vnni avx512_bf16", ("VNNI", "AVX-512")),
        ("avx2 avx512_vnni avx512_bf16 amx_int8 amx_bf16", ("AMX", "AMX")),
    ],
)
def test_a_cpus_flags_give_its_instructions(flags, expected):
    assert Cpu.with_flags(set(flags.split())) == expected


@pytest.mark.parametrize("cpu", [Cpu(), Cpu("AVX2"), Cpu("VNNI")])
@torch.inference_mode()
def test_int8_is_the_same_on_every_kernel_and_beside_any_rows(state, cpu):
    torch.manual_seed(0)
    weight, bias, x = torch.randn(48, 64), torch.randn(48), torch.randn(2, 20, 64)
    x[0, 0], x[0, 1] = 1000 * x[0, 0], 0
    name, kernel = int8.best_kernel(cpu)
    if this_cpu().int8:
        expected = {"AVX2": "FBGEMM", "VNNI": "oneDNN"}.get(
            state == "present" and cpu.int8, "plain"
        )
        assert name.startswith(expected)
    layer = int8.linear(weight, bias, kernel)
    plain = Arithmetic(torch.device("cpu"), "int8", Cpu()).linear(weight, bias)
    torch.testing.assert_close(layer(x), plain(x), atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(layer(x[1]), F.linear(x[1], weight, bias), atol=0.6, rtol=0)
    assert torch.equal(layer(x[0, 2:5]), layer(x)[0, 2:5])


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@torch.inference_mode()
def test_a_cpu_that_lacks_half_precision_gives_its_values(precision):
    torch.manual_seed(0)
    arithmetic = Arithmetic(torch.device("cpu"), precision, Cpu())
    weight, bias, x = (torch.randn(size).to(arithmetic.dtype) for size in ((6, 8), 6, (3, 8)))
    torch.testing.assert_close(arithmetic.linear(weight, bias)(x), F.linear(x, weight, bias))
    assert "as float32" in arithmetic.describe()
