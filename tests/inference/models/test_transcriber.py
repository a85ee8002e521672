"""Chunking and batching in the transcriber, with a scripted recognizer."""

import numpy as np
import pytest
import torch

from shardwork.inference.models.devices import AdaptiveBatcher
from shardwork.inference.models.speech.recognizer import DecodeOptions, Hypothesis
from shardwork.inference.models.speech.transcriber import Transcriber
from tests.support.speech import recording


class SampleCounter:
    """A recognizer whose text is each window's sample range. Large batches run out of memory."""

    window = 30 * 16000

    def __init__(self, max_batch=16):
        self.max_batch = max_batch
        self.batch_sizes = []

    def __call__(self, batch):
        self.batch_sizes.append(len(batch))
        if len(batch) > self.max_batch:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return [Hypothesis(f"{w.offset} {w.offset + len(w.samples)}", "en") for w in batch]


def transcribed(recognizer, length):
    noise = recording(np.random.default_rng(0).normal(0, 0.1, length), vad=False)
    (row,) = Transcriber(recognizer, 16, DecodeOptions())([noise])
    return row["text"]


@pytest.mark.parametrize("length", [480_000, 480_032, 600 * 16000])
def test_every_sample_reaches_the_model_once_and_in_order(length):
    starts, ends = np.array(transcribed(SampleCounter(), length).split(), int).reshape(-1, 2).T
    assert [*starts, length] == [0, *ends]
    assert (ends - starts).min() >= 2 * 16000


def test_out_of_memory_halves_the_batch_of_one_recording():
    small = SampleCounter(max_batch=1)
    assert transcribed(small, 100 * 16000) == transcribed(SampleCounter(), 100 * 16000)
    assert small.batch_sizes == [4, 2, 1, 1, 1, 1]


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"),
        torch.AcceleratorError("CUDA error: out of memory"),
    ],
)
def test_a_batch_that_never_fits_is_tried_ever_more_seldom(error, caplog):
    sizes = []

    def model(items):
        sizes.append(len(items))
        if len(items) > 2:
            raise error
        return list(items)

    assert AdaptiveBatcher(4).map(model, range(120)) == list(range(120))
    failures = [index for index, size in enumerate(sizes) if size > 2]
    assert np.diff(failures).tolist() == [9, 17, 33]
    assert "gets 2 inputs in place of 4" in caplog.text
