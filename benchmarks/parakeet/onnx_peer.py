"""The peer: Parakeet TDT exported to ONNX Runtime, with int8 weights and dynamic quantisation.

Its pointwise convolutions are exported as matrix products, so that they are quantised too.
"""

import shutil
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.corpora import Clip
from benchmarks.race import Model


class _Pointwise(nn.Module):
    """A convolution of width 1, as a linear layer."""

    def __init__(self, convolution: nn.Conv1d) -> None:
        super().__init__()
        self.weight = nn.Parameter(convolution.weight.data[:, :, 0])
        self.bias = convolution.bias

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x.transpose(1, 2), self.weight, self.bias).transpose(1, 2)


class _Graphs(nn.Module):
    """One of the model's three parts: `encode`, `predict` or `join`."""

    def __init__(self, model: Any, part: str) -> None:
        super().__init__()
        self.model, self.forward = model, getattr(self, part)

    def encode(self, features: Tensor) -> Tensor:
        return self.model.encoder_projector(self.model.encoder(features).last_hidden_state)

    def predict(self, token: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, ...]:
        decoder = self.model.decoder
        output, state = decoder.lstm(decoder.embedding(token), (hidden, cell))
        return decoder.decoder_projector(output)[0], *state

    def join(self, frame: Tensor, prediction: Tensor) -> Tensor:
        return self.model.joint(prediction, frame)


@torch.no_grad()
def export(name: str, folder: Path) -> None:
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from transformers import ParakeetForTDT

    warnings.simplefilter("ignore")
    model = ParakeetForTDT.from_pretrained(name, attn_implementation="eager")
    for block in model.encoder.layers:
        for layer in ("pointwise_conv1", "pointwise_conv2"):
            setattr(block.conv, layer, _Pointwise(getattr(block.conv, layer)))
    config = model.config
    state = torch.zeros(config.num_decoder_layers, 1, config.decoder_hidden_size)
    examples = {
        "encode": {"features": torch.randn(1, 203, config.encoder_config.num_mel_bins)},
        "predict": {"token": torch.zeros(1, 1).long(), "hidden": state, "cell": state + 1},
        "join": {"frame": state[0], "prediction": state[0] + 1},
    }
    for part, inputs in examples.items():
        (wide := folder / "float32").mkdir(parents=True)
        torch.onnx.export(
            _Graphs(model, part).eval(),
            tuple(inputs.values()),
            str(wide / "model.onnx"),
            input_names=list(inputs),
            dynamic_axes={"features": {1: "steps"}} if part == "encode" else None,
            dynamo=False,
        )
        quantize_dynamic(
            wide / "model.onnx",
            folder / f"{part}.onnx",
            op_types_to_quantize=["MatMul", "LSTM"],
            per_channel=True,
            reduce_range=True,
            weight_type=QuantType.QInt8,
        )
        shutil.rmtree(wide)


def load(name: str, folder: Path) -> Model:
    """One clip at a time, since its activations' scale would otherwise depend on the batch."""
    import onnxruntime
    from transformers import AutoConfig, AutoProcessor

    torch.set_num_threads(1)
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    encode, predict, join = (
        onnxruntime.InferenceSession(folder / f"{part}.onnx", options).run
        for part in ("encode", "predict", "join")
    )
    config, processor = AutoConfig.from_pretrained(name), AutoProcessor.from_pretrained(name)
    zeros = np.zeros((config.num_decoder_layers, 1, config.decoder_hidden_size), np.float32)

    def after(token: int, hidden: Any, cell: Any) -> Any:
        return predict(None, {"token": np.array([[token]]), "hidden": hidden, "cell": cell})

    def text(clip: Clip) -> str:
        features = processor(clip.samples, sampling_rate=16000, return_tensors="pt").input_features
        (frames,) = encode(None, {"features": features[:, :-1].numpy()})[0]
        prediction, *state = after(config.blank_token_id, zeros, zeros)
        tokens: list[int] = []
        frame = 0
        while frame < len(frames) and len(tokens) < config.max_symbols_per_step * len(frames):
            (logits,) = join(None, {"frame": frames[frame, None], "prediction": prediction})[0]
            token, skip = logits[: config.vocab_size].argmax(), logits[config.vocab_size :].argmax()
            if token != config.blank_token_id:
                tokens.append(int(token))
                prediction, *state = after(token, *state)
            frame += max(skip, token == config.blank_token_id)
        return str(processor.decode(tokens, skip_special_tokens=True)).strip()

    def transcribe(clips: Sequence[Clip]) -> list[str]:
        return list(map(text, clips))

    return transcribe


if __name__ == "__main__":
    export(sys.argv[1], Path(sys.argv[2]))
