"""Each model's paths on a device, against transformers on the CPU or against our own CPU path.

Tokens are compared in float32, and in half precision the numbers that they are chosen from.
"""

import copy
import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from logging.handlers import BufferingHandler
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers

from benchmarks.gpu import random_models
from benchmarks.gpu.random_models import tones, whisper_features, windows
from shardwork.inference.models.arithmetic import Arithmetic
from shardwork.inference.models.cpu import Precision
from shardwork.inference.models.detection.network import DetectionNetwork, PixelScaling
from shardwork.inference.models.devices import AdaptiveBatcher
from shardwork.inference.models.encoders.heads import PooledTokens, TopLabels
from shardwork.inference.models.encoders.network import EncoderNetwork
from shardwork.inference.models.encoders.sentence_config import SentenceConfig
from shardwork.inference.models.graphs import StepGraphs
from shardwork.inference.models.speech.ctc import CtcNetwork
from shardwork.inference.models.speech.parakeet.recognizer import ParakeetRecognizer
from shardwork.inference.models.speech.pipeline import PipelineRecognizer
from shardwork.inference.models.speech.recognizer import DecodeOptions, Hypothesis
from shardwork.inference.models.speech.whisper.features import LogMel
from shardwork.inference.models.speech.whisper.network import WhisperDecoder, WhisperEncoder
from shardwork.inference.models.speech.whisper.recognizer import WhisperRecognizer
from shardwork.inference.models.weights import Weights

CPU = torch.device("cpu")
_GRAPHS_LOG = StepGraphs.__module__
# More clips than slots, and in no order.
_SECONDS = (2, 0.4, 6.01, 1, 3.337, 5, 0.11)
_OPTIONS = DecodeOptions(batch_size=3, timestamps=True)
_TOLERANCES = {"float32": 2e-3, "float16": 0.15, "bfloat16": 0.8, "int8": 0.8}


def _weights(model: Any, device: torch.device, precision: Precision = "float32") -> Weights:
    return Weights(model.state_dict(), Arithmetic(device, precision))


def _assert_close(ours: torch.Tensor, expected: torch.Tensor, precision: Precision) -> None:
    torch.testing.assert_close(ours.float().cpu(), expected, atol=_TOLERANCES[precision], rtol=0)


def _assert_same(ours: Sequence[Hypothesis], expected: Sequence[Hypothesis]) -> None:
    assert len({one.text for one in expected}) > 2, "the model must say different things"
    for one, other in zip(ours, expected, strict=True):
        assert one._replace(confidence=0) == other._replace(confidence=0), (one, other)
        assert abs((one.confidence or 0) - (other.confidence or 0)) < 1e-3


def whisper_logits(precision: Precision, device: torch.device) -> None:
    """Rows that are at different positions share each step."""
    (model, checkpoint), clips = random_models.small_whisper(), tones(1, 7.3, 2)
    tokens = torch.randint(len(checkpoint.tokens), (len(clips), 8))
    expected = model(whisper_features(clips), decoder_input_ids=tokens).logits
    weights = _weights(model, device, precision)
    audio = WhisperEncoder(weights, checkpoint.config)(LogMel(80, 3000, device)(clips))
    decoder = WhisperDecoder(weights, checkpoint.config)
    cache, rows = decoder.new_cache(len(clips)).zero_(), torch.arange(len(clips))
    hidden = decoder.prefill(audio, tokens[:, :4].to(device), cache)
    _assert_close(decoder.logits(hidden), expected[:, 3], precision)
    for step in range(4):
        positions = torch.tensor([4, 1, 3]) + step
        given = tokens[rows, positions].to(device), positions.to(device)
        logits = decoder.logits(decoder.step(audio, *given, cache))
        _assert_close(logits, expected[rows, positions], precision)


def whisper_tokens(device: torch.device) -> None:
    """Slots are refilled, and are used again by a second call."""
    (model, checkpoint), clips = random_models.small_whisper(), tones(*_SECONDS)
    generated = model.generate(whisper_features(clips), language="de").tolist()
    expected = [checkpoint.detokenizer()(row).strip() for row in generated]
    assert len(set(map(len, expected))) > 2, "rows must finish at different steps"
    recognizer = WhisperRecognizer.build(checkpoint, _weights(model, device), _OPTIONS)
    for rows in (slice(None), slice(2, 4)):
        assert [one.text for one in recognizer(windows(clips[rows], "de"))] == expected[rows]


def whisper_batches(fast: bool, device: torch.device) -> None:
    """Languages, tokens and word times are those of each window alone."""
    (model, checkpoint), clips = random_models.small_whisper(), tones(*_SECONDS[:5], 25)
    options = _OPTIONS._replace(fast=fast)
    alone = WhisperRecognizer.build(checkpoint, _weights(model, CPU), options)
    together = WhisperRecognizer.build(checkpoint, _weights(model, device), options)
    _assert_same(together(windows(clips)), [alone([window])[0] for window in windows(clips)])


def whisper_beams(device: torch.device) -> None:
    (model, checkpoint), clips = random_models.small_whisper(), tones(1, 2, 3, 4)
    beams = {"num_beams": 2, "max_new_tokens": 12}
    generated = model.generate(whisper_features(clips), language="de", **beams).tolist()
    special = [name for name in checkpoint.tokens if name.startswith("<|")]
    tokenizer = transformers.WhisperTokenizer(
        checkpoint.tokens, [], pad_token=special[0], extra_special_tokens=special
    )
    pipeline = transformers.AutomaticSpeechRecognitionPipeline(
        model, transformers.WhisperFeatureExtractor(), tokenizer, device=device
    )
    recognizer = PipelineRecognizer(pipeline, DecodeOptions(batch_size=3), beams, checkpoint)
    texts = [one.text for one in recognizer(windows(clips, "de"))]
    assert texts == [checkpoint.detokenizer()(row).strip() for row in generated]


def parakeet_frames(precision: Precision, device: torch.device) -> None:
    """Packed clips get the frames that each gets alone."""
    (model, checkpoint), clips = random_models.small_parakeet("CTC"), tones(*_SECONDS)
    recognizer = ParakeetRecognizer(checkpoint, _weights(model, device, precision), _OPTIONS)
    for clip, logits in zip(clips, recognizer.encode(clips), strict=True):
        inputs = random_models.parakeet_inputs(model, [clip])
        frames = int(model.encoder(**inputs).attention_mask.sum())
        _assert_close(logits, model(**inputs).logits[0, :frames], precision)
    model, checkpoint = random_models.small_parakeet("TDT")
    recognizer = ParakeetRecognizer(checkpoint, _weights(model, device, precision), _OPTIONS)
    assert any(one.text for one in recognizer(windows(clips[:2])))


def parakeet_tokens(head: str, device: torch.device) -> None:
    plain = dict.fromkeys(("attention_bias", "convolution_bias", "scale_input"), head != "TDT")
    (model, checkpoint), clips = random_models.small_parakeet(head, **plain), tones(*_SECONDS)
    expected = []
    for clip in clips:
        output = model.generate(**random_models.parakeet_inputs(model, [clip]))
        if head == "CTC":
            tokens = [token for token, _ in groupby(output[0].tolist())]
        else:
            tokens = output.sequences[0].tolist()
        expected.append(checkpoint.tokenizer.decode(tokens))
    ours = ParakeetRecognizer(checkpoint, _weights(model, device), _OPTIONS)(windows(clips))
    assert [one.text for one in ours] == expected
    alone = ParakeetRecognizer(checkpoint, _weights(model, CPU), _OPTIONS)
    _assert_same(ours, [alone([window])[0] for window in windows(clips)])


def wav2vec2_family(precision: Precision, device: torch.device) -> None:
    """A batch gives each clip its own logits."""
    dtype, clips = getattr(torch, precision), [torch.randn(n) for n in (800, 16_000, 5_555)]
    for kind in ("wav2vec2", "hubert", "wavlm", "unispeech", "unispeech-sat"):
        for norm in ("group", "layer"):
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
            expected = [model(clip[None]).logits[0] for clip in clips]
            network = CtcNetwork(model.to(device, dtype))
            assert network.can_batch
            tolerance = 1e-4 if precision == "float32" else 5e-2
            for logits, alone in zip(network(clips), expected, strict=True):
                torch.testing.assert_close(logits.float().cpu(), alone, atol=tolerance, rtol=0)


def detr(precision: Precision, device: torch.device) -> None:
    backbone = transformers.ResNetConfig(depths=[1] * 4, hidden_sizes=[16] * 4, embedding_size=8)
    config = transformers.DetrConfig(
        backbone_config=backbone, encoder_layers=1, decoder_layers=1, init_std=0.2, d_model=32
    )
    model = transformers.DetrForObjectDetection(config).eval()
    for buffer in model.buffers():
        buffer.uniform_(0.5, 1.5)
    views = list(np.random.default_rng(0).integers(256, size=(3, 96, 128, 3), dtype=np.uint8))
    moved = copy.deepcopy(model).to(device, getattr(torch, precision))
    output = DetectionNetwork(moved, PixelScaling(1 / 255, 0.5, 0.25))(views)
    tolerance = 1e-4 if precision == "float32" else 5e-2
    for row, view in enumerate(views):
        alone = model((torch.from_numpy(view).permute(2, 0, 1)[None] / 255 - 0.5) / 0.25)
        for name in ("logits", "pred_boxes"):
            ours = getattr(output, name)[row]
            torch.testing.assert_close(ours, alone[name][0], atol=tolerance, rtol=tolerance)


def encoders(precision: Precision, device: torch.device) -> None:
    """Padded texts are pooled, and images labelled, as each is alone on the CPU."""
    sizes: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    bert = transformers.BertModel(transformers.BertConfig(num_hidden_layers=2, **sizes)).eval()
    vit = transformers.ViTForImageClassification(
        transformers.ViTConfig(num_hidden_layers=2, image_size=32, num_labels=5, **sizes)
    ).eval()
    rng = np.random.default_rng(0)
    texts = [{"input_ids": rng.integers(1, 999, length, np.int32)} for length in (3, 40, 9)]
    images = [{"pixel_values": rng.random((3, 32, 32), np.float32)} for _ in range(3)]
    pooled = PooledTokens(SentenceConfig(("mean", "cls", "max", "lasttoken")))
    for model, head, rows in ((bert, pooled, texts), (vit, TopLabels(vit.config, 2), images)):
        expected = EncoderNetwork(model, head, model, 1).vectors(rows)
        moved = copy.deepcopy(model).to(device, getattr(torch, precision))
        ours = EncoderNetwork(moved, head, moved, 8, pad_id=0).vectors(rows)
        np.testing.assert_allclose(ours, expected, atol=1e-4 if precision == "float32" else 5e-2)


def out_of_memory(device: torch.device) -> None:
    """The batch is halved until it fits, and grows back once there is room."""
    share = int(torch.cuda.mem_get_info()[0] / 2.5)

    def model(items: Sequence[int]) -> list[int]:
        return [len(torch.empty(len(items), share, dtype=torch.uint8, device=device))] * len(items)

    batcher = AdaptiveBatcher(8)
    assert batcher.map(model, range(8)) == [2] * 8
    share = 1
    assert batcher.map(model, range(56))[-8:] == [8] * 8


def failed_capture(device: torch.device) -> None:
    """A step that cannot be captured still runs, once each time. Its warning is expected."""
    total, graphs = torch.zeros(1, device=device), StepGraphs(device)
    with mock.patch.object(logging.getLogger(_GRAPHS_LOG), "warning") as warning:
        for _ in range(4):
            graphs.run(lambda: total.add_(1).tolist())
    assert (total.item(), warning.call_count) == (4, 1)


_HALVES: tuple[Precision, ...] = ("float32", "float16")
_ALL: tuple[Precision, ...] = (*_HALVES, "bfloat16", "int8")
CHECKS: dict[str, Callable[[torch.device], None]] = {
    **{f"Whisper's logits in {one}": partial(whisper_logits, one) for one in _ALL},
    "Whisper's tokens": whisper_tokens,
    "Whisper's batches in exact mode": partial(whisper_batches, False),
    "Whisper's batches in fast mode": partial(whisper_batches, True),
    "Whisper's beams": whisper_beams,
    **{f"Parakeet's frames in {one}": partial(parakeet_frames, one) for one in _ALL},
    **{f"Parakeet's {h} tokens": partial(parakeet_tokens, h) for h in ("TDT", "RNNT", "CTC")},
    **{f"wav2vec2's family in {one}": partial(wav2vec2_family, one) for one in _HALVES},
    **{f"DETR in {one}": partial(detr, one) for one in _HALVES},
    **{f"Encoders in {one}": partial(encoders, one) for one in _HALVES},
    "Running out of memory": out_of_memory,
    "A capture that fails": failed_capture,
}


def run_check(name: str, device: torch.device) -> None:
    """Raise if the check fails, or if a step could not be captured as a graph."""
    warnings, log = BufferingHandler(1000), logging.getLogger(_GRAPHS_LOG)
    log.addHandler(warnings)
    torch.manual_seed(0)
    # By default, a GPU rounds the inputs of a float32 convolution to 10 bits.
    try:
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            CHECKS[name](device)
    finally:
        log.removeHandler(warnings)
    assert not warnings.buffer, warnings.buffer[0].getMessage()
