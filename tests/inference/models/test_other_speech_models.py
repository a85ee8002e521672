"""wav2vec2 with its real weights, and another architecture with random ones."""

import difflib
import json

import numpy as np
import pytest
import soundfile
import torch
import transformers

from shardwork import JobError, ShardworkError
from shardwork.inference.models.speech.ctc import CtcRecognizer
from tests.support.harness import TINY, errors, put, rows, run
from tests.support.speech import CLIP, WAV2VEC2, heard, references, samples_of, wer, whisper_job


def test_wav2vec2_gives_a_clip_the_text_that_it_has_alone(data, tmp_path, monkeypatch):
    # As on a GPU, the two are padded into one batch.
    batching = property(lambda _: True, lambda *_: None)
    monkeypatch.setattr(CtcRecognizer, "_together", batching, raising=False)
    by_length = sorted((data / "speech").glob("*.flac"), key=lambda p: soundfile.info(p).frames)
    clips = [by_length[0], by_length[-1]]
    run(whisper_job(tmp_path, clips, backend__model=WAV2VEC2, resources__unit_rows=2))
    alone = transformers.pipeline("automatic-speech-recognition", WAV2VEC2)
    for clip in clips:
        row = rows(tmp_path / "out")[clip.name]
        assert row["text"] == alone(samples_of(clip))["text"]
        assert (row["language"], row["confidence"] > 0.8) == (None, True)


def test_a_sliver_gives_no_text_and_spares_its_batch(data, tmp_path):
    name = "121-123859-0002.flac"
    soundfile.write(tmp_path / name, samples_of(data / "speech-extra" / name)[:480_032], 16000)
    corpus = [data / "formats/audio/f64-extensible-10ms.wav", tmp_path / name]
    backend = {"model": WAV2VEC2, "speech_detection": False}
    run(whisper_job(tmp_path, corpus, backend=backend, resources__unit_rows=2))
    assert not errors(tmp_path / "out")
    sliver, text = sorted(row["text"] for row in rows(tmp_path / "out").values())
    assert sliver == ""
    assert wer(references(data / "speech-extra/manifest.jsonl", "audio")[name]["text"], text) < 0.2


def test_two_models_agree_on_when_words_are_said(data, tmp_path):
    clip = data / "speech/1688-142285-0000.flac"
    timed = [
        [word for segment in row["segments"] for word in segment["words"]]
        for row in (heard(tmp_path, clip, model=m, timestamps="words") for m in (WAV2VEC2, TINY))
    ]
    spelled = [[word["text"].lower().strip(".,?!") for word in words] for words in timed]
    apart = [
        abs(timed[0][a + step]["end"] - timed[1][b + step]["end"])
        for a, b, size in difflib.SequenceMatcher(None, *spelled).get_matching_blocks()
        for step in range(size)
    ]
    assert len(apart) > 20
    assert np.quantile(apart, 0.9) < 0.3


def test_another_architecture_runs_through_its_pipeline(tmp_path):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(WAV2VEC2)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.Wav2Vec2BertConfig(vocab_size=32, num_attention_heads=2, **sizes)
    extractor, folder = transformers.SeamlessM4TFeatureExtractor(), str(tmp_path / "model")
    for part in (transformers.Wav2Vec2BertForCTC(config), tokenizer, extractor):
        part.save_pretrained(folder)
    expected = transformers.pipeline("automatic-speech-recognition", folder)(samples_of(CLIP))
    row = heard(tmp_path, CLIP, model=folder, timestamps="words")
    assert row["text"] == expected["text"].strip() != ""
    assert row["segments"][-1]["words"][-1]["end"] <= row["duration"]


def save_small(kind, folder):
    torch.manual_seed(0)
    config = transformers.Wav2Vec2Config(
        hidden_size=48, intermediate_size=32, num_hidden_layers=1, conv_dim=[8] * 7, vocab_size=6
    )
    for part in (kind(config), transformers.Wav2Vec2FeatureExtractor()):
        part.save_pretrained(folder)


def test_a_model_may_write_phonemes(tmp_path):
    save_small(transformers.Wav2Vec2ForCTC, tmp_path / "model")
    names = ["<pad>", "<s>", "</s>", "<unk>", "\u0259", "\u0283"]
    vocabulary = put(tmp_path / "v.json", json.dumps({name: i for i, name in enumerate(names)}))
    tokenizer = transformers.Wav2Vec2PhonemeCTCTokenizer(str(vocabulary), do_phonemize=False)
    tokenizer.save_pretrained(tmp_path / "model")
    row = heard(tmp_path, CLIP, model=str(tmp_path / "model"), timestamps=True)
    assert "\u0283" in row["text"].split()
    assert [segment["text"] for segment in row["segments"]] == [row["text"]]


def test_a_model_that_was_never_tuned_to_transcribe_is_refused(tmp_path):
    save_small(transformers.Wav2Vec2Model, tmp_path / "model")
    with pytest.raises(ShardworkError, match=r"lm_head.*fine-tuned"):
        run(whisper_job(tmp_path, CLIP, backend__model=str(tmp_path / "model")))
    assert not rows(tmp_path / "out")


@pytest.mark.parametrize(
    "setting", [{"translate": True}, {"prompt": "Shardwork"}, {"generate": {"num_beams": 2}}]
)
def test_what_wav2vec2_cannot_do_is_refused_before_work(tmp_path, setting):
    with pytest.raises(JobError, match=f"backend.{next(iter(setting))}"):
        run(whisper_job(tmp_path, CLIP, backend={"model": WAV2VEC2, **setting}))
