"""Fast mode, times, channels, translation, prompts and guards, with the real whisper-tiny."""

import copy
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest
import soundfile

from shardwork import ShardworkError
from shardwork.jobs.commands.status import job_to_retry
from tests.support.harness import changed, errors, jsonl, put, rows, run
from tests.support.loopback import ROOT
from tests.support.speech import (
    CLIP,
    SAID,
    RecordingEncoder,
    generated,
    job_row,
    references,
    samples_of,
    short_clips,
    tiny_whisper,
    transcribe,
    transcribe_all,
    wer,
    whisper_job,
)

SECOND = np.zeros(16000, np.float32)


@pytest.fixture
def encoder():
    return RecordingEncoder()


class LoopingDecoder:
    """The decoder of whisper-tiny, which repeats " the" throughout its first batches."""

    def __init__(self, batches=1):
        _, _, self.decoder = tiny_whisper()
        self.batches, self.batch_sizes = batches, []

    def __getattr__(self, name):
        return getattr(self.decoder, name)

    def prefill(self, audio, tokens, cache=None, probe=None):
        if cache is None:
            self.batch_sizes.append(len(tokens))
        return self.decoder.prefill(audio, tokens, cache, probe)

    def logits(self, hidden):
        logits = self.decoder.logits(hidden)
        if len(self.batch_sizes) <= self.batches:
            logits[:, 264] += 100
        return logits


def test_fast_mode_encodes_less_and_keeps_the_words_in_any_batch(data, encoder):
    clips = short_clips(data, 5)
    truth = references(data / "speech/manifest.jsonl", "audio")
    together, alone = (
        [row["text"] for row in transcribe_all(clips, encoder=encoder, mode="fast", batch_size=n)]
        for n in (16, 1)
    )
    assert together == alone
    assert wer(" ".join(truth[clip.name]["text"] for clip in clips), " ".join(together)) < 0.2
    assert sum(encoder.positions) < 2 * len(clips) * 1500 / 2


def test_an_unreliable_window_is_decoded_again_with_all_its_padding(encoder):
    twice = np.tile(samples_of(CLIP), 2)
    text = transcribe(twice, encoder=encoder, mode="fast")["text"]
    assert encoder.positions[0] < encoder.positions[1] == 1500
    assert text == transcribe(twice)["text"]


def test_what_is_not_speech_costs_no_model_time(encoder):
    time, random = np.arange(12 * 16000) / 16000, np.random.default_rng(0)
    pitch = np.cumsum(220 * 2 ** (random.integers(0, 12, 24).repeat(8000) / 12)) / 16000
    sounds = {
        "hiss": random.normal(0, 0.05, len(time)),
        "hum": 0.2 * np.sin(100 * np.pi * time) + 0.1 * np.sin(300 * np.pi * time),
        "ring": 0.1 * (np.sin(880 * np.pi * time) + np.sin(960 * np.pi * time)) * (time % 6 < 2),
        "tune": sum(np.sin(2 * np.pi * k * pitch) / k for k in (1, 2, 3)) * 0.1,
        "clicks": 0.5 * (random.random(len(time)) < 3e-4),
    }
    results = transcribe_all(sounds.values(), encoder=encoder, timestamps=True)
    columns = [(row["text"], row["segments"], row["confidence"]) for row in results]
    assert columns == [("", [], None)] * len(sounds)
    assert not encoder.positions


@pytest.mark.parametrize("mode", ["exact", "fast"])
def test_times_count_the_silence_that_was_skipped(data, encoder, mode):
    first, second = samples_of(CLIP), samples_of(data / "speech/1089-134686-0033.flac")
    sound = np.concatenate([np.tile(SECOND, 40), first, np.tile(SECOND, 50), second, SECOND])
    row = transcribe(sound, encoder=encoder, timestamps="words", mode=mode)
    assert len(encoder.positions) == 1
    resumes = 90 + len(first) / 16000
    one, *rest = row["segments"]
    assert wer(SAID, one["text"]) == 0
    assert (one["start"], one["end"]) == pytest.approx((40, resumes - 50), abs=0.5)
    assert (rest[0]["start"], rest[-1]["end"]) == pytest.approx(
        (resumes + 0.3, resumes + 3), abs=0.5
    )
    words = [word for segment in row["segments"] for word in segment["words"]]
    assert " ".join(word["text"] for word in words) == row["text"]
    assert all(a["start"] <= a["end"] <= b["start"] for a, b in pairwise(words))


@pytest.mark.slow
def test_segments_meet_the_utterances_of_a_chapter(data, tmp_path):
    chapter = data / "speech-extra/chapter-121-121726.flac"
    row = job_row(tmp_path, chapter, timestamps=True)
    segments = row["segments"]
    assert " ".join(segment["text"] for segment in segments) == row["text"]
    assert all(s["words"] is None and 0 <= s["end"] - s["start"] <= 12 for s in segments)
    truth = references(data / "speech-extra/manifest.jsonl", "audio")[chapter.name]["segments"]
    placed = [
        " ".join(
            s["text"] for s in segments if u["start"] <= (s["start"] + s["end"]) / 2 < u["end"]
        )
        for u in truth
    ]
    assert np.median([wer(u["text"], text) for u, text in zip(truth, placed, strict=True)]) < 0.3


def test_channels_are_transcribed_apart_in_one_row(data, tmp_path):
    left, right = samples_of(CLIP), samples_of(data / "speech/1089-134686-0033.flac")
    call = np.zeros((14 * 16000, 3), np.float32)
    call[: len(left), 0] = call[-len(left) :, 0] = left
    call[5 * 16000 : 5 * 16000 + len(right), 1] = right
    row = job_row(tmp_path, call, channels="split", mode="fast")
    assert [s["channel"] for s in row["segments"]] in ([0, 1, 0], [0, 1, 1, 0])
    assert wer(f"{SAID} a great saint saint francis xavier {SAID}", row["text"]) < 0.15
    assert row["duration"] == 14

    soundfile.write(tmp_path / "many.wav", np.zeros((160, 17)), 16000)
    run(
        whisper_job(
            tmp_path, tmp_path / "many.wav", backend__channels="split", limits__max_failure_rate=1
        ),
        overwrite=True,
    )
    assert errors(tmp_path / "out") == {"many.wav": "too_large"}


def test_a_slices_times_count_from_its_start_also_on_a_retry(tmp_path):
    put(tmp_path / "m.jsonl", jsonl([{"audio": "late.flac", "at": 20}]))
    settings = {"input__media": "audio", "input__offset": "at", "backend__timestamps": True}
    job = whisper_job(tmp_path, tmp_path / "m.jsonl", backend__mode="fast", **settings)
    assert run(changed(job, limits__max_failure_rate=1)).causes == {"missing": 1}
    soundfile.write(tmp_path / "late.flac", np.pad(samples_of(CLIP), (25 * 16000, 0)), 16000)
    run(job_to_retry(job["output"], ()).model_dump(), retry=True)
    ((segment,),) = (row["segments"] for row in rows(tmp_path / "out").values())
    assert segment["start"] == pytest.approx(5, abs=0.4)


@pytest.mark.slow
def test_translation_equals_generate(data):
    spanish = samples_of(data / "speech-extra/fleurs-es-002.ogg")
    row = transcribe(spanish, translate=True)
    assert row["language"] == "es"
    assert [row["text"]] == generated([spanish], language="es", task="translate")
    assert " the " in row["text"].lower()


@pytest.mark.slow
def test_a_prompt_sets_the_spelling_as_generate_does(data):
    clip, prompt = data / "speech/1089-134686-0033.flac", "We speak of St. Paul and St. Luke."
    text = transcribe(clip, prompt=prompt)["text"]
    assert [text] == generated([samples_of(clip)], prompt, language="en")
    assert "St. Francis" in text
    assert "Saint Francis" in transcribe(clip)["text"]
    assert wer(SAID, transcribe(CLIP, prompt="<|endoftext|><|de|> \u00e4")["text"]) < 0.3


def test_confidence_falls_in_noise():
    speech = samples_of(CLIP)
    noise = np.random.default_rng(0).normal(0, 1.2 * speech.std(), len(speech))
    clean, noisy = transcribe_all([speech, speech + noise])
    assert clean["confidence"] > noisy["confidence"]


@pytest.mark.slow
def test_a_looping_window_is_decoded_again_in_halves(data):
    clip, decoder = data / "speech/1688-142285-0000.flac", LoopingDecoder()
    truth = references(data / "speech/manifest.jsonl", "audio")[clip.name]["text"]
    assert wer(truth, transcribe(clip, decoder=decoder, language="en")["text"]) < 0.25
    assert decoder.batch_sizes == [1, 2]


def test_a_loop_that_no_retry_ends_is_truncated():
    assert transcribe(CLIP, decoder=LoopingDecoder(batches=100), language="en")["text"] == "the"


@pytest.mark.slow
def test_a_window_that_fills_the_decoder_is_decoded_again_in_halves(data, encoder):
    clip = data / "speech/1688-142285-0000.flac"
    truth = references(data / "speech/manifest.jsonl", "audio")[clip.name]["text"]
    _, _, decoder = tiny_whisper()
    small = copy.copy(decoder)
    small.max_positions = 32
    assert wer(truth, transcribe(clip, encoder=encoder, decoder=small)["text"]) < 0.2
    assert len(encoder.positions) >= 3


@pytest.mark.slow
def test_beams_go_through_transformers(data, tmp_path):
    clip = data / "speech/1688-142285-0000.flac"
    row = job_row(tmp_path, clip, generate={"num_beams": 3}, timestamps=True)
    (expected,) = generated([samples_of(clip)], language="en", num_beams=3)
    assert wer(expected, row["text"]) < 0.1
    assert (row["language"], row["confidence"]) == ("en", None)
    assert 13 < row["segments"][-1]["end"] <= row["duration"]


@pytest.mark.parametrize(
    ("generate", "words"),
    [({"num_beam": 5}, "num_beam"), ({"task": "translate"}, "use backend.tr")],
)
def test_a_mistake_in_generate_costs_no_row(tmp_path, generate, words):
    with pytest.raises(ShardworkError, match=f"backend.generate.*{words}"):
        run(whisper_job(tmp_path, CLIP, backend__generate=generate))
    assert not rows(tmp_path / "out")


@pytest.mark.slow
def test_ten_hours_run_in_bounded_memory(tmp_path):
    speech = samples_of(CLIP)
    with soundfile.SoundFile(tmp_path / "day.flac", "w", 16000, 1) as file:
        for _ in range(100):
            file.write(np.pad(speech, (360 * 16000 - len(speech), 0)))
    job = whisper_job(tmp_path, tmp_path / "day.flac", backend__timestamps=True)
    program = f"from tests.support.harness import run; run({job!r});"
    program += "print(open('/proc/self/status').read())"
    status = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    peak = int(status.partition("VmHWM:")[2].split()[0]) << 10
    assert peak < 10 * 3600 * 16000 * 4 / 2, "half of what the samples alone would take"
    (row,) = rows(tmp_path / "out").values()
    assert row["duration"] == 36_000
    assert row["segments"][-1]["end"] > 35_600
