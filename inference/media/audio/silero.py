"""The Silero VAD network, implemented in numpy on the weights that its package ships.

The package's own entry points import torch or ONNX Runtime. The first costs every reading process
seconds to start, and the second sends usage reports.

Only its LSTM goes frame by frame, so that part takes many tracks at once. No track's values depend
on the others, even in the last bit.
"""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import distribution
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file

from shardwork.inference.media.audio.recording import Samples

FRAME = 512
"""The number of samples per speech probability."""

_CONTEXT = 64
_WIDTH = 128
_SPAN = 256
"""The samples of one step of the STFT. A frame has four, which overlap by half."""


class _Taps(NamedTuple):
    """One output step of a convolution, as a matrix over the input values that it reads."""

    columns: slice
    matrix: Samples


class _Network(NamedTuple):
    """The weights, laid out for matrix products. The LSTM's sigmoid gates come first, halved."""

    window: Samples
    convolutions: list[tuple[list[_Taps], Samples]]
    input_gates: Samples
    gate_bias: Samples
    recurrent_gates: Samples
    head: Samples
    head_bias: Samples


class SileroVad:
    """The model's state for one track, which is fed from its start."""

    def __init__(self) -> None:
        self._context = np.zeros(_CONTEXT, np.float32)
        self.memory = np.zeros((2, _WIDTH), np.float32)
        """The LSTM's output and cell."""

    def features(self, samples: Samples) -> Samples:
        """Return each frame's feature vector. Only the last call may end in a partial frame."""
        network = _network()
        signal = np.concatenate([self._context, samples, np.zeros(-len(samples) % FRAME, "f4")])
        self._context = signal[-_CONTEXT:].copy()
        frames = sliding_window_view(signal, _CONTEXT + FRAME)[::FRAME]
        padded = np.concatenate([frames, frames[:, -2 : -2 - _CONTEXT : -1]], axis=1)
        spans = sliding_window_view(padded, _SPAN, axis=1)[:, :: _SPAN // 2]
        x: Samples = np.abs(np.fft.rfft(spans * network.window)).reshape(len(frames), -1)
        for steps, bias in network.convolutions:
            x = np.concatenate([x[:, columns] @ matrix for columns, matrix in steps], axis=1)
            x += bias
            np.maximum(x, 0, out=x)
        return x


def speech_probabilities(tracks: Sequence[tuple[SileroVad, Samples]]) -> list[Samples]:
    """Advance each track over its next features, and return each frame's probability of speech."""
    network = _network()
    order = sorted(range(len(tracks)), key=lambda index: -len(tracks[index][1]))
    lengths = [len(tracks[index][1]) for index in order]
    gates = np.empty((len(order), lengths[0], 4 * _WIDTH), np.float32)
    outputs = np.empty((len(order), lengths[0] + 1, _WIDTH), np.float32)
    cells = np.empty((len(order), 1, _WIDTH), np.float32)
    for lane, index in enumerate(order):
        vad, features = tracks[index]
        own = np.matmul(features, network.input_gates, out=gates[lane, : len(features)])
        own += network.gate_bias
        outputs[lane, 0], cells[lane] = vad.memory
    start = 0
    for lanes, end in zip(range(len(order), 0, -1), reversed(lengths), strict=True):
        if end > start:
            _lstm(gates[:lanes, start:end], outputs[:lanes, start : end + 1], cells[:lanes])
        start = end
    found: dict[int, Samples] = {}
    for lane, (index, length) in enumerate(zip(order, lengths, strict=True)):
        tracks[index][0].memory[:] = outputs[lane, length], cells[lane, 0]
        logits = np.maximum(outputs[lane, 1 : length + 1], 0) @ network.head + network.head_bias
        found[index] = (1 + np.tanh(logits / 2)) / 2
    return [found[index] for index in range(len(tracks))]


def _lstm(inputs: Samples, outputs: Samples, cells: Samples) -> None:
    """Fill each track's `outputs` after the first, and update its cell."""
    recurrent, half = _network().recurrent_gates, np.float32(0.5)
    # As a stack of single rows, each track gets the same sums as it would alone.
    gates = np.empty((len(inputs), 1, 4 * _WIDTH), np.float32)
    sigmoids = gates[..., : 3 * _WIDTH]
    write, keep, show, new = np.split(gates, 4, axis=2)
    previous, *following = outputs.transpose(1, 0, 2)[:, :, None]
    for given, output in zip(inputs.transpose(1, 0, 2)[:, :, None], following, strict=True):
        np.matmul(previous, recurrent, out=gates)
        gates += given
        np.tanh(gates, out=gates)
        sigmoids *= half
        sigmoids += half
        cells *= keep
        new *= write
        cells += new
        previous = np.multiply(np.tanh(cells, out=new), show, out=output)


@cache
def _network() -> _Network:
    path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k.safetensors")
    weights = load_file(str(path))
    convolutions = []
    length = 4
    for name, stride in (("conv1", 1), ("conv2", 2), ("conv3", 2), ("conv4", 1)):
        steps = [_taps(weights[f"{name}.weight"], at, length) for at in range(0, length, stride)]
        length = len(steps)
        convolutions.append((steps, np.tile(weights[f"{name}.bias"], length)))

    def gates(values: Samples) -> Samples:
        write, keep, new, show = np.split(values, 4)
        return np.concatenate([write / 2, keep / 2, show / 2, new]).T.copy()

    return _Network(
        # The model's first layer is a Fourier transform, so its constant term is the window.
        weights["stft_conv.weight"][0, 0],
        convolutions,
        gates(weights["lstm_cell.weight_ih"]),
        gates(weights["lstm_cell.bias_ih"] + weights["lstm_cell.bias_hh"]),
        gates(weights["lstm_cell.weight_hh"]),
        weights["final_conv.weight"].ravel(),
        weights["final_conv.bias"],
    )


def _taps(kernel: Samples, centre: int, length: int) -> _Taps:
    """Of a kernel (outputs, channels, 3), without the taps that would read padding."""
    first, last = max(centre - 1, 0), min(centre + 2, length)
    taps = kernel[:, :, first - centre + 1 : last - centre + 1]
    channels = kernel.shape[1]
    return _Taps(slice(first * channels, last * channels), taps.T.reshape(-1, len(kernel)).copy())
