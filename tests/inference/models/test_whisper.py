"""The torch backend with the real whisper-tiny."""

import json
import re
import shutil

import numpy as np
import pytest
import soundfile
import torch
from huggingface_hub import get_session
from safetensors.torch import load_file

from shardwork import JobError, ShardworkError
from shardwork.jobs.commands.status import status
from tests.support.harness import changed, errors, jsonl, put, rows, run
from tests.support.speech import (
    CLIP,
    SAID,
    generated,
    linked_copy,
    references,
    samples_of,
    short_clips,
    tiny_snapshot,
    transcribe,
    transcribe_all,
    wer,
    whisper_job,
)


@pytest.fixture(scope="module")
def snapshot():
    return tiny_snapshot()


def test_transcripts_equal_generate(data, tmp_path):
    clips = [*short_clips(data, 3), data / "speech/1688-142285-0000.flac"]
    run(whisper_job(tmp_path, clips, backend__language="en", resources__unit_rows=4))
    expected = generated([samples_of(clip) for clip in clips], language="en")
    assert [rows(tmp_path / "out")[clip.name]["text"] for clip in clips] == expected


@pytest.mark.slow
def test_every_awkward_recording_gives_its_words(data, tmp_path):
    run(whisper_job(tmp_path, data / "formats/audio-speech", input__root=str(data / "formats")))
    expected = references(data / "formats/expected.jsonl", "file")
    written = rows(tmp_path / "out")
    assert len(written) == 26
    for name, row in written.items():
        text = expected[name]["text"]
        assert wer(text, row["text"]) < 0.2 if text else row["text"] == "", name


def test_an_m4a_with_its_index_at_the_end_is_read_from_a_bucket(data, s3):
    name = "audio-speech/moov-at-end.m4a"
    s3.put("in/a.m4a", (data / "formats" / name).read_bytes())
    run(whisper_job(s3.uri, f"{s3.uri}/in", backend__mode="fast"))
    (row,) = s3.rows("out")
    assert wer(references(data / "formats/expected.jsonl", "file")[name]["text"], row["text"]) < 0.2


def test_each_row_has_its_own_language(data):
    folder = data / "speech-extra"
    clips = {"de": "004", "es": "003", "fr": "002", "pt": "001"}
    names = [f"fleurs-{code}-{number}.ogg" for code, number in clips.items()]
    results = transcribe_all([folder / name for name in names])
    assert [row["language"] for row in results] == list(clips)
    truth = references(folder / "manifest.jsonl", "audio")
    for name, row in zip(names, results, strict=True):
        assert wer(truth[name]["text"], row["text"]) < 0.7, name


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 16])
def test_a_ring_tone_does_not_set_the_language(data, batch_size):
    german = soundfile.read(data / "speech-extra/fleurs-de-001.ogg")[0]
    time = np.arange(28 * 16000) / 16000
    ringing = 0.1 * (np.sin(880 * np.pi * time) + np.sin(960 * np.pi * time)) * (time % 6 < 2)
    row = transcribe(np.concatenate([ringing, german]), batch_size=batch_size)
    assert row["language"] == "de"
    assert "Wasser" in row["text"]


def test_a_row_can_name_its_language(tmp_path):
    tags = {"a": "EN-us", "b": None, "c": "xx", "d": "English", "e": "de"}
    put(
        tmp_path / "m.jsonl", jsonl({"id": k, "audio": str(CLIP), "in": v} for k, v in tags.items())
    )
    fields = {"input__media": "audio", "input__id": "id", "input__language": "in"}
    run(whisper_job(tmp_path, tmp_path / "m.jsonl", **fields, limits__max_failure_rate=1))
    written = rows(tmp_path / "out")
    assert [written[id]["language"] for id in "abe"] == ["en", "en", "de"]
    assert written["a"]["text"] == written["b"]["text"] == SAID
    assert errors(tmp_path / "out") == dict.fromkeys("cd", "invalid_record")


def test_nothing_after_30_seconds_is_lost(data, tmp_path):
    folder = data / "speech-extra"
    names = ["121-123859-0002.flac", "4507-16021-0047.flac", "chapter-121-121726.flac"]
    run(whisper_job(tmp_path, [folder / name for name in names], resources__unit_rows=3))
    expected = references(folder / "manifest.jsonl", "audio")
    assert len(rows(tmp_path / "out")) == 3
    for name, row in rows(tmp_path / "out").items():
        truth, words = expected[name]["text"].split(), row["text"].split()
        assert row["duration"] == pytest.approx(expected[name]["seconds"], abs=0.01)
        assert len(words) == pytest.approx(len(truth), rel=0.06), name
        assert wer(" ".join(truth), row["text"]) < 0.25, name
        assert wer(" ".join(truth[-8:]), " ".join(words[-8:])) <= 0.5, name


@pytest.mark.parametrize("speech_detection", [True, False])
def test_silence_gives_no_words(tmp_path, speech_detection):
    speech, hiss = soundfile.read(CLIP)[0], np.random.default_rng(0).normal(0, 0.002, 80_000)
    sounds = {
        "zeros": hiss * 0,
        "offset": hiss * 0 + 0.1,
        "hiss": hiss * (np.arange(len(hiss)) > 16000),
        "quiet": speech / 100,
        "late": np.concatenate([np.zeros(70 * 16000), speech]),
    }
    (tmp_path / "in").mkdir()
    for name, samples in sounds.items():
        soundfile.write(tmp_path / f"in/{name}.wav", samples, 16000)
    run(whisper_job(tmp_path, tmp_path / "in", backend__speech_detection=speech_detection))
    texts = {id.removesuffix(".wav"): row["text"] for id, row in rows(tmp_path / "out").items()}
    assert [texts[name] for name in ("zeros", "offset", "hiss")] == ["", "", ""]
    assert max(wer(SAID, texts[name]) for name in ("quiet", "late")) < 0.3


def test_a_job_skips_non_speech_unless_detection_is_off(tmp_path):
    # Only the model rejects this language, so the row fails exactly if its audio reaches the model.
    soundfile.write(tmp_path / "hiss.wav", np.random.default_rng(0).normal(0, 0.05, 48_000), 16000)
    put(tmp_path / "m.jsonl", jsonl([{"audio": "hiss.wav", "in": "xx"}]))
    job = whisper_job(tmp_path, tmp_path / "m.jsonl", input__media="audio", input__language="in")
    assert run(job).succeeded == 1
    without_vad = changed(job, backend__speech_detection=False, limits__max_failure_rate=1)
    assert run(without_vad, overwrite=True).causes == {"invalid_record": 1}


def test_all_columns_are_declared(tmp_path):
    run(whisper_job(tmp_path, CLIP))
    (row,) = rows(tmp_path / "out").values()
    assert list(row) == [
        *("id", "source", "error", "error_message", "processed_at"),
        *("text", "language", "duration", "confidence", "segments"),
    ]
    assert (row["text"], row["segments"]) == (SAID, None)
    assert 0.5 < row["confidence"] < 1


@pytest.fixture
def requested_revisions():
    """The revisions that this process requests from the hub. A cached commit needs no request."""
    revisions = set()

    def record(request):
        revisions.update(re.findall(r"/(?:resolve|revision|tree)/([^/]+)", request.url.path))

    hooks = get_session().event_hooks["request"]
    hooks.insert(0, record)
    yield revisions
    hooks.remove(record)


def test_later_runs_stay_on_the_pinned_commit(tmp_path, snapshot, requested_revisions):
    job = whisper_job(tmp_path, tmp_path / "in", backend__mode="fast")
    shutil.copy(CLIP, put(tmp_path / "in/a.flac", b""))
    run(job)
    assert json.loads((tmp_path / "out/_shardwork/job.json").read_text())["commit"] == snapshot.name
    assert "main" in requested_revisions

    requested_revisions.clear()
    shutil.copy(CLIP, tmp_path / "in/b.flac")
    assert run(job).succeeded == 2
    assert requested_revisions <= {snapshot.name}


def test_a_model_in_a_bucket(tmp_path, snapshot, s3):
    for file in snapshot.iterdir():
        s3.put(f"models/tiny/{file.name}", file.read_bytes())
    run(whisper_job(tmp_path, CLIP, backend__model=f"{s3.uri}/models/tiny"))
    assert rows(tmp_path / "out")["launch.flac"]["text"] == SAID


def test_a_folder_in_the_older_layout(tmp_path, snapshot):
    model = tmp_path / "model"
    model.mkdir()
    for name in ("config.json", "vocab.json", "added_tokens.json"):
        shutil.copy(snapshot / name, model)
    job = whisper_job(tmp_path, CLIP, backend__model=str(model))
    with pytest.raises(ShardworkError, match=r"weights .* are missing"):
        run(job)
    assert status(job["output"]).pending == 1
    torch.save(load_file(snapshot / "model.safetensors"), model / "pytorch_model.bin")
    run(job)
    assert rows(tmp_path / "out")["launch.flac"]["text"] == SAID


@pytest.mark.slow
def test_a_models_own_code_runs_only_when_asked_for(tmp_path, snapshot):
    model, trace = linked_copy(snapshot, tmp_path / "model"), tmp_path / "ran"
    config = json.loads((model / "config.json").read_text())
    config["auto_map"] = {"AutoModelForSpeechSeq2Seq": "own.Own"}
    put(model / "config.json", json.dumps(config))
    source = "from transformers import WhisperForConditionalGeneration\n"
    source += f"open({str(trace)!r}, 'w').close()\nclass Own(WhisperForConditionalGeneration): ..."
    put(model / "own.py", source)
    job = whisper_job(tmp_path, CLIP, backend__model=str(model), backend__language="en")
    assert run(job).succeeded == 1
    assert not trace.exists()
    run(changed(job, backend__trust_remote_code=True), overwrite=True)
    assert trace.exists()
    assert rows(tmp_path / "out")["launch.flac"]["text"] == SAID

    put(model / "config.json", json.dumps({**config, "model_type": "own"}))
    with pytest.raises(JobError, match="trust_remote_code"):
        run(job, overwrite=True)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"backend__model": "./no/such/folder"}, "no config.json"),
        ({"backend__model": "not a name"}, "nor a hub model"),
        ({"backend__language": "xx"}, "does not support 'xx'"),
        ({"backend__prompt": "word " * 300}, "has 300 tokens, and this model takes 223"),
        ({"backend__model": "facebook/detr-resnet-50"}, "shardwork detect"),
    ],
)
def test_a_model_that_cannot_work_is_refused_before_work(tmp_path, settings, words):
    with pytest.raises(JobError, match=words):
        run(whisper_job(tmp_path, CLIP, **settings))
    assert not list((tmp_path / "out").rglob("*"))
