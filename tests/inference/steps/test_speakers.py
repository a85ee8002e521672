"""The `speakers` step: turns to words, and transformers' diarization models on random weights."""

import json

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from shardwork import JobError
from shardwork.connectors.errors import RowError
from shardwork.inference.models.speech.diarization import Diarizer
from shardwork.inference.steps.speaker_turns import Turn, with_speakers
from shardwork.inference.word_pieces import text_by_word
from shardwork.jobs.commands.report.report import report
from shardwork.jobs.config.load import build_job
from shardwork.jobs.deploy.render import container
from tests.jobs.worker.test_steps import calls, stored_text
from tests.support.harness import changed, errors, put, rows, run, wav
from tests.support.speech import edit_json, tiny_snapshot
from tests.support.steps import SECRET, transcript


@pytest.mark.parametrize(
    ("turns", "speakers"),
    [
        ([(0, 1.4, "a"), (1.4, 4, "b")], "abbb"),
        ([(0, 4, "a"), (1, 2, "b")], "aaaa"),
        ([(0, 1, "b"), (0.9, 4, "a"), (0.9, 2.1, "b")], "bbaa"),
        ([(0, 0.5, "a"), (3.6, 4, "b")], "aabb"),
        ([(900, 901, "a")], "aaaa"),
        ([], [None] * 4),
    ],
)
def test_a_word_goes_to_who_talks_longest_in_it_or_nearest(turns, speakers):
    answer = transcript(1)
    segments = with_speakers(answer["segments"], [Turn(*turn) for turn in turns])
    assert [one["speaker"] for one in segments for _ in one["words"]] == list(speakers)
    assert " ".join(one["text"] for one in segments) == answer["text"]
    for one in segments:
        assert (one["start"], one["end"]) == (one["words"][0]["start"], one["words"][-1]["end"])


@pytest.mark.parametrize(
    ("text", "words", "pieces"),
    [
        ("Yes, I do.", "yes I do", ["Yes,", " I", " do."]),
        ("你好。是的", "你 好。 是 的", ["你", "好。", "是", "的"]),
        ("I am [name] now", "I am Jo Ann Lee now", ["I", " am", " [name]", "", "", " now"]),
    ],
)
def test_a_text_is_cut_where_its_words_begin(text, words, pieces):
    assert text_by_word(text, words.split()) == pieces


@given(st.text("ab. ", max_size=20), st.lists(st.text("ab. ", max_size=3), min_size=1))
def test_the_pieces_are_the_text(text, words):
    pieces = text_by_word(text, words)
    assert ("".join(pieces), len(pieces)) == (text, len(words))


def test_a_function_that_gives_no_turns_is_told_so(tmp_path):
    steps = [{"type": "speakers", "function": "tests.support.steps:no_turns"}]
    run(calls(tmp_path, steps=steps, limits__max_failure_rate=1))
    assert "(start, end, speaker)" in rows(tmp_path / "out")["1"]["error_message"]
    assert SECRET not in stored_text(tmp_path / "out")


@pytest.fixture(scope="module")
def nemotron(tmp_path_factory):
    """Its folder, and transformers' own turns for some samples."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.Nemotron3DiarizationConfig(
        audio_config={**sizes, "num_attention_heads": 2},
        head_config={"hidden_size": 16, "audio_hidden_size": 32},
    )
    model = transformers.Nemotron3DiarizationForAudioFrameClassification(config).eval()
    extractor = transformers.NemotronAsrStreamingFeatureExtractor(feature_size=128)
    processor = transformers.Nemotron3DiarizationProcessor(extractor)
    folder = tmp_path_factory.mktemp("nemotron")
    for part in (model, processor):
        part.save_pretrained(folder)

    @torch.inference_mode()
    def turns(samples):
        inputs = processor(samples, sampling_rate=16000)
        (found,) = processor.extract_speaker_dict(model(**inputs).logits, inputs.attention_mask)
        return [(one["Start"], one["End"], f"speaker_{one['Speaker']}") for one in found]

    return folder, turns


def test_a_long_recording_has_the_turns_of_transformers(nemotron):
    folder, turns = nemotron
    samples = np.random.default_rng(0).normal(0, 0.1, 130 * 16000).astype(np.float32)
    ours = [(round(a, 2), round(b, 2), who) for a, b, who in Diarizer(folder, 1, False)(samples)]
    assert len(ours) > 10
    assert sorted(ours) == sorted(turns(samples))


def test_a_model_that_cannot_follow_its_speakers_refuses_a_long_recording(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.WavLMConfig(**sizes, intermediate_size=16, conv_dim=[8] * 7)
    transformers.WavLMForAudioFrameClassification(config).save_pretrained(tmp_path)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    diarizer, noise = Diarizer(tmp_path, 1, False), np.random.default_rng(0).normal(size=32000)
    assert max(end for _, end, _ in diarizer(noise.astype(np.float32))) == pytest.approx(2, abs=0.3)
    with pytest.raises(RowError, match="cannot follow speakers for over 120 s"):
        diarizer(np.zeros(121 * 16000, np.float32))


def test_a_steps_model_is_pinned_reported_and_packed(tmp_path, nemotron):
    folder, _ = nemotron
    job = calls(tmp_path, steps=[{"type": "speakers", "model": folder}])
    run(job)
    assert not errors(tmp_path / "out")
    assert rows(tmp_path / "out")["8"]["segments"][0]["speaker"].startswith("speaker_")
    assert "Segments by speaker" in report(job["output"], media=False)["distributions"]
    assert "<dt>speaker_" in (tmp_path / "out/_shardwork/report.html").read_text()
    assert (
        "steps.0.model" in json.loads((tmp_path / "out/_shardwork/job.json").read_text())["files"]
    )

    container.render(build_job(job), tmp_path / "image")
    assert "./model/steps.0" in (tmp_path / "image/job.yaml").read_text()
    assert (tmp_path / "image/model/steps.0/model.safetensors").exists()

    edit_json(folder / "config.json", note="edited")
    put(tmp_path / "in/9.wav", wav())
    with pytest.raises(JobError, match=r"steps\.0\.model: its files have changed"):
        run(job)
    other = [{"type": "speakers", "model": str(tiny_snapshot())}]
    with pytest.raises(JobError, match="no transformers diarization model"):
        run(changed(job, steps=other), overwrite=True)


def test_speakers_imply_word_times():
    step = {"type": "speakers", "function": "mine:diarize"}
    job = {"task": "transcribe", "input": "in", "output": "out", "steps": [step]}
    assert build_job(job).backend.timestamps == "words"
    openai = build_job(job | {"backend": {"type": "openai", "model": "whisper-1"}}).backend
    assert "word" in openai.request.params["timestamp_granularities"]
