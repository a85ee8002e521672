"""Fast mode, times, channels, translation, prompts and guards, with the real whisper-tiny."""

import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest
import soundfile
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from shardwork import ShardworkError
from shardwork.inference.models.whisper import network
from shardwork.inference.models.whisper.recognizer import WhisperRecognizer
from shardwork.jobs.commands.status import job_to_retry
from tests.support.harness import TINY, errors, jsonl, put, rows, run
from tests.support.loopback import ROOT
from tests.support.speech import CLIP, SAID, heard, references, samples_of, wer, whisper_job

SECOND = np.zeros(16000, np.float32)


@pytest.fixture
def encoded(monkeypatch):
    """How many positions the encoder is run on, call by call."""
    counts, encode = [], network.Encoder.__call__

    def counting(*arguments):
        audio = encode(*arguments)
        counts.append(audio.states.shape[1])
        return audio

    monkeypatch.setattr(network.Encoder, "__call__", counting)
    return counts


def generated(samples, prompt=None, **options):
    processor = WhisperProcessor.from_pretrained(TINY)
    features = processor(samples, sampling_rate=16000, return_tensors="pt").input_features
    if prompt:
        options["prompt_ids"] = processor.get_prompt_ids(prompt, return_tensors="pt")
    tokens = WhisperForConditionalGeneration.from_pretrained(TINY).generate(features, **options)
    return processor.decode(tokens[0], skip_special_tokens=True).strip()


def test_fast_mode_encodes_less_and_keeps_the_words_in_any_batch(data, tmp_path, encoded):
    clips = sorted((data / "speech").glob("*.flac"))[::22]
    said, texts = references(data / "speech/manifest.jsonl", "audio"), []
    for size in (16, 1):
        settings = {"backend__batch_size": size, "resources__unit_rows": 16}
        run(whisper_job(tmp_path, clips, backend__mode="fast", **settings), overwrite=True)
        texts.append([rows(tmp_path / "out")[clip.name]["text"] for clip in clips])
    assert texts[0] == texts[1]
    assert wer(" ".join(said[clip.name]["text"] for clip in clips), " ".join(texts[0])) < 0.2
    assert sum(encoded) < 2 * len(clips) * 1500 / 2


def test_a_doubtful_window_is_heard_again_with_all_its_padding(tmp_path, encoded):
    twice = np.tile(samples_of(CLIP), 2)
    text = heard(tmp_path, twice, mode="fast")["text"]
    assert encoded[0] < encoded[1] == 1500
    assert text == heard(tmp_path, twice)["text"]


def test_what_is_not_speech_costs_no_model_time(tmp_path, encoded):
    time, random = np.arange(12 * 16000) / 16000, np.random.default_rng(0)
    pitch = np.cumsum(220 * 2 ** (random.integers(0, 12, 24).repeat(8000) / 12)) / 16000
    sounds = {
        "hiss": random.normal(0, 0.05, len(time)),
        "hum": 0.2 * np.sin(100 * np.pi * time) + 0.1 * np.sin(300 * np.pi * time),
        "ring": 0.1 * (np.sin(880 * np.pi * time) + np.sin(960 * np.pi * time)) * (time % 6 < 2),
        "tune": sum(np.sin(2 * np.pi * k * pitch) / k for k in (1, 2, 3)) * 0.1,
        "clicks": 0.5 * (random.random(len(time)) < 3e-4),
    }
    (tmp_path / "in").mkdir()
    for name, samples in sounds.items():
        soundfile.write(tmp_path / f"in/{name}.wav", samples, 16000)
    run(whisper_job(tmp_path, tmp_path / "in", backend__timestamps=True))
    landed = [(r["text"], r["segments"], r["confidence"]) for r in rows(tmp_path / "out").values()]
    assert landed == [("", [], None)] * len(sounds)
    assert not encoded


@pytest.mark.parametrize("mode", ["exact", "fast"])
def test_times_count_the_silence_that_was_skipped(data, tmp_path, encoded, mode):
    first, second = samples_of(CLIP), samples_of(data / "speech/1089-134686-0033.flac")
    sound = np.concatenate([np.tile(SECOND, 40), first, np.tile(SECOND, 50), second, SECOND])
    row = heard(tmp_path, sound, timestamps="words", mode=mode)
    assert len(encoded) == 1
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
    row = heard(tmp_path, chapter, timestamps=True)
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
    row = heard(tmp_path, call, channels="split", mode="fast")
    assert [s["channel"] for s in row["segments"]] in ([0, 1, 0], [0, 1, 1, 0])
    assert wer(f"{SAID} a great saint saint francis xavier {SAID}", row["text"]) < 0.15
    assert row["duration"] == 14

    soundfile.write(tmp_path / "many.wav", np.zeros((160, 17)), 16000)
    run(whisper_job(tmp_path, tmp_path / "many.wav", backend__channels="split"), overwrite=True)
    assert errors(tmp_path / "out") == {"many.wav": "too_large"}


def test_a_slices_times_count_from_its_start_also_on_a_retry(tmp_path):
    put(tmp_path / "m.jsonl", jsonl([{"audio": "late.flac", "at": 20}]))
    settings = {"input__media": "audio", "input__offset": "at", "backend__timestamps": True}
    job = whisper_job(tmp_path, tmp_path / "m.jsonl", backend__mode="fast", **settings)
    assert run(job).causes == {"missing": 1}
    soundfile.write(tmp_path / "late.flac", np.pad(samples_of(CLIP), (25 * 16000, 0)), 16000)
    run(job_to_retry(job["output"], ()).model_dump(), retry=True)
    ((segment,),) = (row["segments"] for row in rows(tmp_path / "out").values())
    assert segment["start"] == pytest.approx(5, abs=0.4)


def test_translation_equals_generate(data, tmp_path):
    spanish = samples_of(data / "speech-extra/fleurs-es-001.ogg")
    row = heard(tmp_path, spanish, translate=True)
    assert row["language"] == "es"
    stored = samples_of(tmp_path / "sound.flac")
    assert row["text"] == generated(stored, language="es", task="translate")
    assert " the " in row["text"].lower()


def test_a_prompt_sets_the_spelling_as_generate_does(data, tmp_path):
    clip, prompt = data / "speech/1089-134686-0033.flac", "We speak of St. Paul and St. Luke."
    text = heard(tmp_path, clip, prompt=prompt)["text"]
    assert text == generated(samples_of(clip), prompt, language="en")
    assert "St. Francis" in text
    assert "Saint Francis" in heard(tmp_path, clip)["text"]
    assert wer(SAID, heard(tmp_path, CLIP, prompt="<|endoftext|><|de|> \u00e4")["text"]) < 0.3


def test_confidence_falls_in_noise(tmp_path):
    speech = samples_of(CLIP)
    noise = np.random.default_rng(0).normal(0, 1.2 * speech.std(), len(speech))
    assert heard(tmp_path, speech)["confidence"] > heard(tmp_path, speech + noise)["confidence"]


def test_a_loop_is_cut_and_the_speech_is_heard_in_halves(data, tmp_path, monkeypatch):
    clip, logits, tries = data / "speech/1688-142285-0000.flac", network.Decoder.logits, []
    expected, hear = heard(tmp_path, clip)["text"], WhisperRecognizer.__call__

    def counting(self, batch):
        tries.append(len(batch))
        return hear(self, batch)

    def stuck_at_first(self, hidden):
        found = logits(self, hidden)
        found[:, 264] += 100 * (len(tries) == 1)
        return found

    monkeypatch.setattr(WhisperRecognizer, "__call__", counting)
    monkeypatch.setattr(network.Decoder, "logits", stuck_at_first)
    assert wer(expected, heard(tmp_path, clip)["text"]) < 0.25
    tries.clear()
    assert heard(tmp_path, CLIP, language="en")["text"] == "the"


def test_out_of_memory_halves_the_batch_of_one_recording(data, tmp_path, monkeypatch):
    chapter, hear, sizes = (
        data / "speech-extra/chapter-121-121726.flac",
        WhisperRecognizer._hear,
        [],
    )
    expected = heard(tmp_path, chapter)["text"]

    def short_of_memory(self, batch, thin):
        sizes.append(len(batch))
        if len(batch) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return hear(self, batch, thin)

    monkeypatch.setattr(WhisperRecognizer, "_hear", short_of_memory)
    assert heard(tmp_path, chapter)["text"] == expected
    assert sizes in ([3, 1, 1, 1], [4, 2, 1, 1, 1, 1])


@pytest.mark.slow
def test_beams_go_through_transformers(data, tmp_path):
    clip = data / "speech/1688-142285-0000.flac"
    row = heard(tmp_path, clip, generate={"num_beams": 3}, timestamps=True)
    assert wer(generated(samples_of(clip), language="en", num_beams=3), row["text"]) < 0.1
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
    program = f"from tests.support.harness import run; run({job!r}); print(open('/proc/self/status').read())"
    status = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    peak = int(status.partition("VmHWM:")[2].split()[0]) << 10
    assert peak < 10 * 3600 * 16000 * 4 / 2, "half of what the samples alone would take"
    (row,) = rows(tmp_path / "out").values()
    assert row["duration"] == 36_000
    assert row["segments"][-1]["end"] > 35_600
