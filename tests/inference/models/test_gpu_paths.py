"""The checks of `python -m benchmarks.gpu`, and the pretend GPU that they run on in CI."""

import re
import subprocess
import sys

import pytest
import torch

from benchmarks.gpu import race
from benchmarks.gpu.checks import CHECKS, run_check
from benchmarks.gpu.pretend import DEVICE, pretend_gpu
from benchmarks.gpu.random_models import small_parakeet, tones, windows
from shardwork.inference.models.arithmetic import Arithmetic
from shardwork.inference.models.graphs import StepGraphs
from shardwork.inference.models.speech.parakeet.recognizer import ParakeetRecognizer
from shardwork.inference.models.speech.parakeet.transducer import Transducer
from shardwork.inference.models.speech.recognizer import DecodeOptions
from shardwork.inference.models.weights import Weights
from tests.support.loopback import ROOT


def slow_if(words, names):
    marks = {True: pytest.mark.slow, False: ()}
    return [pytest.param(name, marks=marks[bool(re.search(words, name))]) for name in names]


@pytest.mark.parametrize(
    "name", slow_if("bfloat16|int8|RNNT|exact mode|beams|(?<!s) in float32", CHECKS)
)
def test_on_a_pretend_gpu(name):
    with pretend_gpu() as gpu:
        run_check(name, DEVICE)
    if name.endswith(("Whisper's tokens", "T tokens", "mode")):
        assert gpu.replays


@pytest.mark.parametrize(
    "name",
    slow_if("RNNT|mode|beams|in float", [n for n in CHECKS if n.startswith(("Whisper", "Para"))]),
)
def test_on_the_cpu(name):
    run_check(name, torch.device("cpu"))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", CHECKS)
def test_on_a_gpu(name):
    run_check(name, DEVICE)


def test_the_pretend_gpu_refuses_mixed_devices():
    with pretend_gpu():
        there = torch.ones(3, device=DEVICE)
        with pytest.raises(RuntimeError, match="is on the CPU"):
            there + torch.ones(3)
        with pytest.raises(TypeError, match="numpy"):
            (there * 2).numpy()


def test_a_replay_keeps_the_numbers_of_its_capture():
    with pretend_gpu():
        total, graphs, numbers = (
            torch.zeros(1, device=DEVICE),
            StepGraphs(DEVICE),
            iter([1, 10, 99]),
        )
        for _ in range(3):
            graphs.run(lambda: total.add_(next(numbers)))
        assert total.item() == 21


def texts_and_waits(*seconds):
    model, checkpoint = small_parakeet("TDT")
    with pretend_gpu() as gpu:
        weights = Weights(model.state_dict(), Arithmetic(DEVICE))
        recognizer = ParakeetRecognizer(checkpoint, weights, DecodeOptions())
        gpu.waits = 0
        return [one.text for one in recognizer(windows(tones(*seconds)))], gpu.waits, gpu.replays


def test_a_step_that_waits_is_caught_and_then_run_eagerly(monkeypatch, caplog):
    expected, waits, steps = texts_and_waits(4, 4)
    assert waits < steps
    predict = Transducer.predict
    monkeypatch.setattr(Transducer, "predict", lambda *given: given[1].tolist() and predict(*given))
    texts, _, replays = texts_and_waits(4, 4)
    assert (texts, replays) == (expected, 0)
    assert "without CUDA graphs" in caplog.text
    with pretend_gpu(), pytest.raises(AssertionError, match="waits during a capture"):
        run_check("Parakeet's TDT tokens", DEVICE)


@pytest.mark.slow
def test_both_sides_of_the_race_give_the_same_tokens():
    field = race.Field(torch.device("cpu"), race.random_clips(3), batches=[2], rounds=1)
    _, exact, *_ = race.whisper(field, "tiny")
    _, parakeet = race.parakeet(field, layers=1)
    assert (exact[-16:], parakeet[-16:]) == ("3 of 3 identical",) * 2


@pytest.mark.slow
def test_the_command_needs_only_torch_and_transformers():
    absent = "av duckdb msgspec pandas pyarrow pydantic ray soundfile soxr librosa pytest peft"
    program = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({absent.split()}))
sys.argv[1:] = ["--pretend"]
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, cwd=ROOT)
    assert printed.count("ok ") == len(CHECKS)
