"""The Silero VAD network, implemented in numpy on the weights that its package ships.

The package's own entry points import torch or ONNX Runtime. The first costs every reading process
seconds to start, and the second sends usage reports.
"""

from functools import cache
from importlib.metadata import distribution

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file

from shardwork.inference.media.audio.recording import Samples

FRAME = 512
"""The number of samples per speech probability."""

_CONTEXT = 64
_WIDTH = 128


class SileroVad:
    """A stateful voice activity model. Use one per track, and feed it from the start."""

    def __init__(self) -> None:
        self._weights = _weights()
        self._context = np.zeros(_CONTEXT, np.float32)
        self._hidden = np.zeros(_WIDTH, np.float32)
        self._cell = np.zeros(_WIDTH, np.float32)

    def __call__(self, samples: Samples) -> Samples:
        """Return each frame's speech probability. Only the last call may end in a partial frame."""
        signal = np.concatenate([self._context, samples, np.zeros(-len(samples) % FRAME, "f4")])
        self._context = signal[-_CONTEXT:]
        frames = sliding_window_view(signal, _CONTEXT + FRAME)[::FRAME]
        hidden = self._lstm(self._features(frames))
        weights = self._weights
        logits = np.maximum(hidden, 0) @ weights["final_conv.weight"].ravel()
        return _sigmoid(logits + weights["final_conv.bias"])

    def _features(self, frames: Samples) -> Samples:
        """Return one feature vector per frame: an STFT followed by four convolutions."""
        weights = self._weights
        padded = np.pad(frames, ((0, 0), (0, _CONTEXT)), "reflect")
        spans = sliding_window_view(padded, 256, axis=1)[:, ::128].reshape(-1, 256)
        real, imaginary = np.split(spans @ weights["stft_conv.weight"][:, 0].T, 2, axis=1)
        x: Samples = np.sqrt(real**2 + imaginary**2).reshape(len(frames), 4, -1)
        for name, stride in (("conv1", 1), ("conv2", 2), ("conv3", 2), ("conv4", 1)):
            kernel = weights[f"{name}.weight"]
            taps = sliding_window_view(np.pad(x, ((0, 0), (1, 1), (0, 0))), 3, axis=1)[:, ::stride]
            x = taps.reshape(-1, kernel[0].size) @ kernel.reshape(len(kernel), -1).T
            x = np.maximum(x + weights[f"{name}.bias"], 0).reshape(len(frames), -1, len(kernel))
        return x[:, 0]

    def _lstm(self, features: Samples) -> Samples:
        """Advance the LSTM over the frames, and return its output after each."""
        weights = self._weights
        inputs = features @ weights["lstm_cell.weight_ih"].T
        inputs += weights["lstm_cell.bias_ih"] + weights["lstm_cell.bias_hh"]
        recurrent = weights["lstm_cell.weight_hh"]
        outputs = np.empty_like(features)
        for index, frame_input in enumerate(inputs):
            gates = (frame_input + recurrent @ self._hidden).reshape(4, _WIDTH)
            input_gate, forget_gate, _, output_gate = _sigmoid(gates)
            self._cell = forget_gate * self._cell + input_gate * np.tanh(gates[2])
            outputs[index] = self._hidden = output_gate * np.tanh(self._cell)
        return outputs


def _sigmoid(x: Samples) -> Samples:
    result: Samples = 0.5 + 0.5 * np.tanh(0.5 * x)
    return result


@cache
def _weights() -> dict[str, Samples]:
    path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k.safetensors")
    return load_file(str(path))
