"""Parakeet in whole jobs: a small one with random weights, and in the full suite the real ones."""

import json

import numpy as np
import pytest
import soundfile
import torch
import transformers

from benchmarks.gpu.random_models import small_parakeet, tones, windows
from shardwork import JobError
from shardwork.inference.models.arithmetic import Arithmetic
from shardwork.inference.models.cpu import Cpu
from shardwork.inference.models.speech.parakeet.recognizer import ParakeetRecognizer
from shardwork.inference.models.speech.recognizer import DecodeOptions
from shardwork.inference.models.weights import Weights
from shardwork.jobs.config.load import build_job
from shardwork.jobs.deploy.serve import load_service
from tests.support.harness import changed, errors, jsonl, put, rows, run, wav
from tests.support.speech import (
    CLIP,
    edit_json,
    job_row,
    parakeet_text,
    references,
    samples_of,
    save_small_parakeet,
    short_clips,
    transcribe,
    wer,
    whisper_job,
)

pytestmark = pytest.mark.filterwarnings("ignore:Using the model-agnostic default")

V3 = "nvidia/parakeet-tdt-0.6b-v3"


def words_of(row):
    return [word for segment in row["segments"] for word in segment["words"]]


@pytest.mark.parametrize("head", ["TDT", "CTC", pytest.param("RNNT", marks=pytest.mark.slow)])
def test_a_job_gives_transformers_text_with_times(tmp_path, head):
    expected = save_small_parakeet(tmp_path / "model", head)
    (tmp_path / "in").mkdir()
    for number, clip in enumerate(tones(3, 0.05, 1.5, 7)):
        soundfile.write(tmp_path / f"in/{number}.wav", clip, 16000, "FLOAT")
    backend = {"model": str(tmp_path / "model"), "timestamps": "words", "speech_detection": False}
    run(whisper_job(tmp_path, tmp_path / "in", backend=backend, resources__unit_rows=4))
    written = rows(tmp_path / "out")
    assert written.pop("1.wav")["text"] == ""
    for name, row in written.items():
        assert row["text"] == expected(samples_of(tmp_path / "in" / name)) != ""
        assert [word["text"] for word in words_of(row)] == row["text"].split()
        times = [word[edge] for word in words_of(row) for edge in ("start", "end")]
        assert [0, *times, row["duration"]] == sorted([0, *times, row["duration"]])
        assert 0 < row["confidence"] < 1


def test_each_channel_of_a_long_recording_is_heard_to_its_end(tmp_path):
    save_small_parakeet(tmp_path / "model", "CTC")
    backend = {"model": str(tmp_path / "model"), "channels": "split", "speech_detection": False}
    segments = job_row(tmp_path, np.stack(tones(70, 70), axis=1), **backend)["segments"]
    for channel in (0, 1):
        assert max(one["end"] for one in segments if one["channel"] == channel) > 65


def test_the_server_gives_the_same_text(tmp_path):
    expected = save_small_parakeet(tmp_path / "model")
    job = whisper_job(tmp_path, CLIP, backend__model=str(tmp_path / "model"))
    service = load_service(build_job(changed(job, resources__cpus_per_worker=1)))
    (answer,) = service.answer(service.dialect.parse(CLIP.read_bytes(), "audio/flac"))
    assert json.loads(answer)["text"] == expected(samples_of(CLIP))


def test_a_setting_that_only_transformers_has_is_honoured(tmp_path):
    plain = save_small_parakeet(tmp_path / "model")(samples_of(CLIP))
    edit_json(tmp_path / "model/generation_config.json", max_new_tokens=6)
    text = job_row(tmp_path, CLIP, model=str(tmp_path / "model"))["text"]
    assert plain.startswith(text)
    assert 0 < len(text) < len(plain)


def test_a_language_that_its_card_lacks_is_refused_by_name(tmp_path):
    save_small_parakeet(tmp_path / "model")
    put(tmp_path / "model/README.md", "\ufeff---\r\nlanguage:\r\n- no\r\n- sv\r\n---\r\n# Ours")
    job = whisper_job(tmp_path, CLIP, backend__model=str(tmp_path / "model"))
    with pytest.raises(JobError, match=r"does not support 'ja'. It supports no, sv\."):
        run(changed(job, backend__language="ja"))
    put(tmp_path / "m.jsonl", jsonl({"audio": str(CLIP), "id": code} for code in ("no", "ja")))
    manifest = {"uri": str(tmp_path / "m.jsonl"), "media": "audio", "id": "id", "language": "id"}
    run(changed(job, input=manifest, limits__max_failure_rate=1))
    assert errors(tmp_path / "out") == {"ja": "invalid_record"}


@pytest.mark.parametrize("cpu", [Cpu("AVX2"), Cpu("VNNI"), Cpu()])
def test_in_int8_no_bit_of_a_row_depends_on_its_neighbours(cpu):
    (model, checkpoint), clips = small_parakeet("TDT"), tones(2, 0.4, 6.01, 1, 3.3)
    weights = Weights(model.state_dict(), Arithmetic(torch.device("cpu"), "int8", cpu))
    recognizer = ParakeetRecognizer(checkpoint, weights, DecodeOptions(timestamps=True))
    for clip, frames in zip(clips, recognizer.encode(clips), strict=True):
        assert torch.equal(frames, recognizer.encode([clip])[0])
    alone = [recognizer([window])[0] for window in windows(clips)]
    assert [one.words for one in recognizer(windows(clips))] == [one.words for one in alone]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "head"), [(V3, "TDT"), ("nvidia/parakeet-ctc-0.6b", "CTC")])
def test_the_real_model_gives_transformers_text(data, tmp_path, name, head):
    clips = short_clips(data, 4)
    run(whisper_job(tmp_path, clips, backend__model=name, resources__unit_rows=4))
    model = getattr(transformers, f"ParakeetFor{head}").from_pretrained(name, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(name)
    expected = [parakeet_text(model, processor, samples_of(clip)) for clip in clips]
    assert [rows(tmp_path / "out")[clip.name]["text"] for clip in clips] == expected


@pytest.mark.slow
def test_the_real_model_in_fast_mode(data, tmp_path):
    folder, clip = data / "speech-extra", data / "speech/1688-142285-0000.flac"
    names = ["chapter-121-121726.flac", "fleurs-de-004.ogg", "fleurs-fr-002.ogg"]
    silence = put(tmp_path / "silence.wav", wav(3, level=0))
    backend = {"model": V3, "mode": "fast", "timestamps": "words"}
    job = whisper_job(tmp_path, [clip, silence, *(folder / n for n in names)], backend=backend)
    with pytest.raises(JobError, match="does not support 'ja'"):
        run(changed(job, backend__language="ja"))
    run(job)
    written = {id.rpartition("/")[2]: row for id, row in rows(tmp_path / "out").items()}
    truth = references(folder / "manifest.jsonl", "audio")
    for name in names:
        assert wer(truth[name]["text"], written[name]["text"]) < 0.15, name
    assert written["silence.wav"]["text"] == ""
    ours, whispers = (
        {word["text"].strip(".,?!"): word["start"] for word in words_of(row)}
        for row in (written[clip.name], transcribe(clip, timestamps="words"))
    )
    apart = [abs(ours[word] - whispers[word]) for word in ours.keys() & whispers.keys()]
    assert len(apart) > 15
    assert np.quantile(apart, 0.8) < 0.3
