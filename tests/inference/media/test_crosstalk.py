"""Split channels: each has its own speech, whatever it hears of the others."""

import io
import re

import numpy as np
import pytest
import soundfile

from shardwork.connectors.media import EmbeddedMedia
from shardwork.inference.media.audio.preprocess import AudioPreprocessor
from shardwork.inference.rows import RowInput
from shardwork.inference.settings import MediaLimits
from shardwork.jobs.commands.export.export import export
from shardwork.jobs.config.load import read_settings
from tests.jobs.worker.test_steps import stored_text
from tests.support.harness import rows, run
from tests.support.speech import samples_of

_SPLIT = AudioPreprocessor(MediaLimits(), True, True, ["agent", "customer"])


@pytest.fixture(scope="module")
def voices(data):
    """One talks from 0 s and one from 7 s, for 5.5 s each, and both again from 14 s."""
    names = ("1320-122617-0017", "2300-131720-0040", "4507-16021-0036", "1688-142285-0003")
    both = np.zeros((2, 21 * 16000), np.float32)
    for number, (name, start) in enumerate(zip(names, (0, 7, 14, 14), strict=True)):
        clip = samples_of(data / f"speech/{name}.flac")[:88_000]
        both[number % 2, start * 16000 :][: len(clip)] = 0.7 * clip / np.abs(clip).max()
    return both


def tracks(channels, format="WAV", noise=0):
    file = io.BytesIO()
    hiss = np.random.default_rng(0).normal(0, noise, np.shape(channels))
    soundfile.write(file, (channels + hiss).T, 16000, format=format)
    return _SPLIT.encode(RowInput({}), EmbeddedMedia(file.getvalue()), 1 << 30)[0].tracks


def seconds_by_turn(track):
    return [
        np.diff(track.speech.clip(at * 16000, (at + 7) * 16000)).sum() / 16000 for at in (0, 7, 14)
    ]


@pytest.mark.parametrize(
    ("leak", "delay", "level", "options"),
    [
        (-26, 0, 0, {}),
        (-12, 0, 0, {"format": "MP3"}),
        (-26, 0.3, 0, {"noise": 3e-4}),
        (-30, 0.004, -18, {"noise": 1e-4}),
    ],
)
def test_crosstalk_is_muted_and_overlapping_speech_is_not(voices, leak, delay, level, options):
    own = voices * [[1], [10 ** (level / 20)]]
    heard = np.roll(own[::-1], round(delay * 16000), axis=1) * 10 ** (leak / 20)
    clean, crossed = tracks(own), tracks(own + heard, **options)
    for alone, track, silent in zip(clean, crossed, (7, 0), strict=True):
        assert alone.muted is None
        assert seconds_by_turn(track) == pytest.approx(seconds_by_turn(alone), abs=1)
        samples = np.concatenate(list(track.blocks()))
        assert np.abs(samples[silent * 16000 :][: 5 * 16000]).max() < 2e-3
    assert [track.speaker for track in crossed] == ["agent", "customer"]


@pytest.mark.parametrize(("gain", "format"), [(1, "WAV"), (1, "OGG"), (0.8, "MP3"), (-1, "WAV")])
def test_dual_mono_is_one_channel_of_nobody(voices, gain, format):
    first, second = tracks(np.outer([1, gain], voices.sum(0) / 2), format)
    assert (first.muted, len(second.speech)) == (None, 0)
    assert (first.speaker, second.speaker) == (None, None)


def test_the_recipe_gives_redacted_calls_with_their_speakers(tmp_path):
    run(read_settings("configs/redacted-calls.yaml") | {"output": f"{tmp_path}/out"})
    (row,) = rows(tmp_path / "out").values()
    segments = row["segments"]
    turns = re.sub(r"(.)\1+", r"\1", "".join(one["speaker"][0] for one in segments))
    assert (turns, row["text"].count("Thank you")) == ("acaca", 2)
    assert "my name is [redacted] [redacted]" in row["text"]
    assert row["text"] == " ".join(one["text"] for one in segments)
    assert row["text"] == " ".join(word["text"] for one in segments for word in one["words"])
    export(f"{tmp_path}/out", f"{tmp_path}/captions", format="srt")
    assert "[customer] The number is [redacted]" in (tmp_path / "captions/order.srt").read_text()
    assert not re.search("(?i)maria|lopez|seven|47295", row["text"])
    assert "Lopez" not in stored_text(tmp_path)


def test_a_moment_of_dual_mono_is_heard_once(voices):
    first, second = tracks(np.stack([voices[0, 8000:18_000]] * 2))
    assert len(first.speech)
    assert not len(second.speech)
