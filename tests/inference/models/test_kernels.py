"""Torch's undocumented kernels are used where they work, and its public functions elsewhere."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shardwork.inference.models import kernels


@pytest.fixture(params=["present", "missing", "changed"])
def state(request, monkeypatch):
    def changed(x, *rest):
        return torch.zeros(())

    if request.param != "present":
        names = ["_linear_pointwise", "linear_prepack_fp16", "linear_dynamic_fp16", "gelu_"]
        ops = SimpleNamespace(**dict.fromkeys(names if request.param == "changed" else (), changed))
        monkeypatch.setattr(torch, "ops", SimpleNamespace(mkldnn=ops, quantized=ops, aten=ops))
        monkeypatch.setattr(torch, "mkldnn_convolution", getattr(ops, "gelu_", None))
    kernels._works.cache_clear()
    yield request.param
    kernels._works.cache_clear()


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
