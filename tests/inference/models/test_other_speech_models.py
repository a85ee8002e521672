"""wav2vec2 with its real weights, and another architecture with random ones."""

import copy
import difflib
import json

import numpy as np
import pytest
import soundfile
import torch
import transformers

from benchmarks.gpu import random_models
from shardwork import JobError, ShardworkError
from shardwork.inference.models.speech.ctc import CtcRecognizer
from shardwork.inference.models.speech.recognizer import DecodeOptions
from shardwork.inference.models.speech.transcriber import Transcriber
from tests.support.harness import errors, put, rows, run
from tests.support.speech import (
    CLIP,
    SAID,
    WAV2VEC2,
    job_row,
    recording,
    samples_of,
    short_clips,
    transcribe,
    wer,
    whisper_job,
)


@pytest.fixture(scope="module")
def reference():
    return transformers.pipeline("automatic-speech-recognition", WAV2VEC2)


@pytest.fixture(scope="module")
def transcribe_batch(reference):
    """Runs wav2vec2 in padded batches, as on a GPU. Returns the rows and the batch sizes."""
    model, sizes = copy.deepcopy(reference.model), []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    ctc = CtcRecognizer(model, reference.feature_extractor, reference.tokenizer, 16)

    def call(sounds):
        sizes.clear()
        recordings = [recording(sound, vad=False) for sound in sounds]
        return Transcriber(ctc, 16, DecodeOptions())(recordings), list(sizes)

    return call


def test_wav2vec2_gives_a_clip_the_text_that_it_has_alone(data, reference, transcribe_batch):
    clips = short_clips(data, 2)
    results, batch_sizes = transcribe_batch(clips)
    assert batch_sizes == [2]
    for clip, row in zip(clips, results, strict=True):
        assert row["text"] == reference(samples_of(clip))["text"]
        assert (row["language"], row["confidence"] > 0.8) == (None, True)


def test_very_short_audio_gives_no_text_and_spares_its_batch(transcribe_batch):
    speech = samples_of(CLIP)
    (too_short, whole), batch_sizes = transcribe_batch([speech[8000:8160], speech])
    assert batch_sizes == [1]
    assert too_short["text"] == ""
    assert wer(SAID, whole["text"]) < 0.2


def test_a_job_takes_audio_of_10_ms_and_of_just_over_one_window(data, tmp_path):
    save_small(transformers.Wav2Vec2ForCTC, tmp_path / "model")
    transformers.AutoTokenizer.from_pretrained(WAV2VEC2).save_pretrained(tmp_path / "model")
    soundfile.write(tmp_path / "long.flac", np.resize(samples_of(CLIP), 480_032), 16000)
    corpus = [data / "formats/audio/f64-extensible-10ms.wav", tmp_path / "long.flac"]
    backend = {"model": str(tmp_path / "model"), "speech_detection": False}
    run(whisper_job(tmp_path, corpus, backend=backend, resources__unit_rows=2))
    assert not errors(tmp_path / "out")
    too_short, long = sorted(row["text"] for row in rows(tmp_path / "out").values())
    assert too_short == "" != long


@pytest.mark.slow
def test_two_models_agree_on_when_words_are_said(data, tmp_path):
    clip = data / "speech/1688-142285-0000.flac"
    ctc = job_row(tmp_path, clip, model=WAV2VEC2, timestamps="words")
    whisper = transcribe(clip, timestamps="words")
    timed = [
        [word for segment in row["segments"] for word in segment["words"]] for row in (ctc, whisper)
    ]
    spelled = [[word["text"].lower().strip(".,?!") for word in words] for words in timed]
    apart = [
        abs(timed[0][a + step]["end"] - timed[1][b + step]["end"])
        for a, b, size in difflib.SequenceMatcher(None, *spelled).get_matching_blocks()
        for step in range(size)
    ]
    assert len(apart) > 20
    assert np.quantile(apart, 0.9) < 0.3


def test_another_ctc_model_gives_its_pipelines_text_and_word_times(tmp_path):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(WAV2VEC2)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.Wav2Vec2BertConfig(vocab_size=32, num_attention_heads=2, **sizes)
    extractor, folder = transformers.SeamlessM4TFeatureExtractor(), str(tmp_path / "model")
    for part in (transformers.Wav2Vec2BertForCTC(config), tokenizer, extractor):
        part.save_pretrained(folder)
    expected = transformers.pipeline("automatic-speech-recognition", folder)(samples_of(CLIP))
    row = job_row(tmp_path, CLIP, model=folder, timestamps="words")
    assert row["text"] == expected["text"].strip() != ""
    assert row["segments"][-1]["words"][-1]["end"] <= row["duration"]


def test_a_ctc_model_of_subwords_gives_word_times(tmp_path):
    torch.manual_seed(0)
    _, checkpoint = random_models.small_parakeet("CTC")
    tokenizer = transformers.ParakeetTokenizer(
        tokenizer_object=checkpoint.tokenizer, pad_token="<blank>"
    )
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.Wav2Vec2BertConfig(
        vocab_size=13, pad_token_id=12, num_attention_heads=2, **sizes
    )
    extractor, folder = transformers.SeamlessM4TFeatureExtractor(), str(tmp_path / "model")
    for part in (transformers.Wav2Vec2BertForCTC(config), tokenizer, extractor):
        part.save_pretrained(folder)
    row = job_row(tmp_path, CLIP, model=folder, timestamps="words")
    words = [word for segment in row["segments"] for word in segment["words"]]
    assert [word["text"] for word in words] == row["text"].split() != []
    assert all(0 <= word["start"] < word["end"] <= row["duration"] + 1e-3 for word in words)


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
    row = job_row(tmp_path, CLIP, model=str(tmp_path / "model"), timestamps=True)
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
