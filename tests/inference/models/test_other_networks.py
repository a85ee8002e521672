"""Batched CTC and detection networks against transformers' own, on random weights.

This file needs only torch and transformers, so it also runs on a bare GPU machine:
python -m pytest --noconftest tests/inference/models/test_other_networks.py
"""

import copy

import numpy as np
import pytest
import torch
import transformers

from shardwork.inference.models.detection.network import DetectionNetwork, PixelScaling
from shardwork.inference.models.devices import AdaptiveBatcher
from shardwork.inference.models.speech.ctc import CtcNetwork

CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PLACES = [
    ("cpu", torch.float32, 1e-4),
    pytest.param("cuda", torch.float32, 1e-2, marks=CUDA),
    pytest.param("cuda", torch.float16, 5e-2, marks=CUDA),
]


@pytest.mark.parametrize(("device", "dtype", "tolerance"), PLACES)
@pytest.mark.parametrize("norm", ["group", "layer"])
@pytest.mark.parametrize("kind", ["wav2vec2", "hubert", "wavlm", "unispeech", "unispeech-sat"])
@torch.inference_mode()
def test_a_ctc_batch_gives_each_clip_its_own_logits(kind, norm, device, dtype, tolerance):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind,
        hidden_size=48,
        intermediate_size=64,
        num_hidden_layers=2,
        conv_dim=[16] * 7,
        feat_extract_norm=norm,
        do_stable_layer_norm=norm == "layer",
    )
    model = transformers.AutoModelForCTC.from_config(config).eval()
    clips = [torch.randn(length) for length in (800, 16_000, 5_555)]
    expected = [model(clip[None]).logits[0] for clip in clips]
    network = CtcNetwork(model.to(device, dtype))
    assert network.can_batch
    for logits, alone in zip(network(clips), expected, strict=True):
        torch.testing.assert_close(logits.float().cpu(), alone, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("device", "dtype", "tolerance"), PLACES)
@torch.no_grad()
def test_a_streamlined_detr_gives_the_same_boxes(device, dtype, tolerance):
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(depths=[1] * 4, hidden_sizes=[16] * 4, embedding_size=8)
    config = transformers.DetrConfig(
        backbone_config=backbone, encoder_layers=1, decoder_layers=1, init_std=0.2, d_model=32
    )
    model = transformers.DetrForObjectDetection(config).eval()
    for buffer in model.buffers():
        buffer.uniform_(0.5, 1.5)
    views = list(np.random.default_rng(0).integers(256, size=(3, 96, 128, 3), dtype=np.uint8))
    network = DetectionNetwork(
        copy.deepcopy(model).to(device, dtype), PixelScaling(1 / 255, 0.5, 0.25)
    )
    output = network(views)
    for row, view in enumerate(views):
        alone = model((torch.from_numpy(view).permute(2, 0, 1)[None] / 255 - 0.5) / 0.25)
        for name in ("logits", "pred_boxes"):
            ours = getattr(output, name)[row]
            torch.testing.assert_close(ours, alone[name][0], atol=tolerance, rtol=tolerance)


@CUDA
def test_a_batch_that_does_not_fit_the_gpu_is_halved():
    share = int(torch.cuda.mem_get_info()[0] / 2.5)

    def model(items):
        return [len(torch.empty(len(items), share, dtype=torch.uint8, device="cuda"))] * len(items)

    assert AdaptiveBatcher(8).map(model, range(8)) == [2] * 8
