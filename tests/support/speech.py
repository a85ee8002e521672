"""Support for the tests of speech models.

A real model is loaded once per process. `transcribe` calls it directly, for tests of what the
model does. `job_row` runs a whole job, which loads the model again.
"""

import json
import shutil
from functools import cache, partial
from pathlib import Path

import jiwer
import numpy as np
import soundfile
import torch
import transformers
from huggingface_hub import snapshot_download
from transformers.models.whisper.english_normalizer import BasicTextNormalizer

from benchmarks.gpu import random_models
from shardwork.inference.media.audio.recording import Recording, Track
from shardwork.inference.media.audio.vad import SpeechDetector
from shardwork.inference.models.arithmetic import Arithmetic
from shardwork.inference.models.checkpoint import weight_files
from shardwork.inference.models.files import HubFiles
from shardwork.inference.models.speech.loading import decode_options
from shardwork.inference.models.speech.transcriber import Transcriber
from shardwork.inference.models.speech.whisper.checkpoint import WhisperCheckpoint
from shardwork.inference.models.speech.whisper.network import WhisperDecoder, WhisperEncoder
from shardwork.inference.models.speech.whisper.recognizer import WhisperRecognizer
from shardwork.inference.models.weights import Weights
from shardwork.jobs.config.load import build_job
from tests.support.harness import TINY, changed, listener_job, rows, run
from tests.support.loopback import ROOT

WAV2VEC2 = "facebook/wav2vec2-base-960h"
CLIP = ROOT / "demo/clips/meetings/launch.flac"
SAID = "The launch has moved to next week."


def whisper_job(base, corpus, **settings):
    corpus = list(map(str, corpus)) if isinstance(corpus, list) else str(corpus)
    return changed(listener_job(base, input=corpus, backend={"model": TINY}), **settings)


def job_row(base, sound, **backend):
    """Run a job on one recording, a file or samples at 16 kHz, and return its row."""
    if hasattr(sound, "shape"):
        soundfile.write(base / "sound.flac", sound, 16000)
        sound = base / "sound.flac"
    run(whisper_job(base, sound, backend={"model": TINY, **backend}), overwrite=True)
    (row,) = rows(base / "out").values()
    assert not row["error"], row["error_message"]
    return row


def backend_settings(task, **backend):
    return build_job({"task": task, "input": "in", "output": "out", "backend": backend}).backend


@cache
def tiny_whisper():
    """Return the checkpoint, encoder and decoder of the real whisper-tiny."""
    files = HubFiles(TINY, None)
    files.pin()
    checkpoint = WhisperCheckpoint.read(files.file)
    weights = Weights.read(weight_files(files.file), Arithmetic(torch.device("cpu")))
    config = checkpoint.config
    return checkpoint, WhisperEncoder(weights, config), WhisperDecoder(weights, config)


@cache
def tiny_snapshot():
    return Path(snapshot_download(TINY, allow_patterns=["*.json", "*.txt", "*.safetensors"]))


def linked_copy(snapshot, folder):
    """Copy a model's folder, with a link in place of its weights."""
    shutil.copytree(snapshot, folder, ignore=shutil.ignore_patterns("*.safetensors", "*.bin"))
    (folder / "model.safetensors").symlink_to(snapshot / "model.safetensors")
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_small_parakeet(folder, head="TDT"):
    """Save one with random weights, and return a function that gives transformers' text."""
    model, checkpoint = random_models.small_parakeet(head)
    tokenizer = transformers.ParakeetTokenizer(
        tokenizer_object=checkpoint.tokenizer, pad_token="<blank>"
    )
    processor = transformers.ParakeetProcessor(transformers.ParakeetFeatureExtractor(), tokenizer)
    for part in (model, processor):
        part.save_pretrained(folder)
    return partial(parakeet_text, model, processor)


def parakeet_text(model, processor, samples):
    output = model.generate(**processor(samples, sampling_rate=16000, return_tensors="pt"))
    is_ctc = isinstance(output, torch.Tensor)
    tokens = output[0] if is_ctc else output.sequences[0]
    return processor.decode(tokens, skip_special_tokens=True, group_tokens=is_ctc).strip()


class RecordingEncoder:
    """The encoder of whisper-tiny, which records how many positions each call encodes."""

    device = torch.device("cpu")

    def __init__(self):
        self.positions = []

    def __call__(self, features, layouts):
        _, encoder, _ = tiny_whisper()
        audio = encoder(features, layouts)
        self.positions.append(audio.states.shape[1])
        return audio


def recording(sound, *, vad=True):
    """Return the model's input for a 16 kHz file or for samples."""
    samples = sound.astype(np.float32) if hasattr(sound, "shape") else samples_of(sound)
    speech = None
    if vad:
        detector = SpeechDetector()
        detector.add(samples)
        speech = detector.finish()
    return Recording(len(samples), None, [Track(samples, speech=speech)])


def transcribe_all(sounds, *, encoder=None, decoder=None, **backend):
    """Return whisper-tiny's columns for each sound, under the given backend settings."""
    settings = backend_settings("transcribe", model=TINY, **backend)
    options = decode_options(settings)
    checkpoint, real_encoder, real_decoder = tiny_whisper()
    whisper = WhisperRecognizer(
        checkpoint, encoder or real_encoder, decoder or real_decoder, options
    )
    transcriber = Transcriber(whisper, options.batch_size, options, checkpoint.languages)
    return transcriber([recording(sound, vad=settings.speech_detection) for sound in sounds])


def transcribe(sound, **arguments):
    (row,) = transcribe_all([sound], **arguments)
    return row


@cache
def _reference_whisper():
    model = transformers.WhisperForConditionalGeneration.from_pretrained(TINY)
    return model, transformers.WhisperProcessor.from_pretrained(TINY)


def generated(clips, prompt=None, **options):
    """Return the text that transformers' own `generate` gives for each clip's samples."""
    model, processor = _reference_whisper()
    features = processor(clips, sampling_rate=16000, return_tensors="pt").input_features
    if prompt:
        options["prompt_ids"] = processor.get_prompt_ids(prompt, return_tensors="pt")
    tokens = model.generate(features, **options)
    return [text.strip() for text in processor.batch_decode(tokens, skip_special_tokens=True)]


def short_clips(data, count):
    """Return English clips of evenly spread lengths, from the shortest to about 8 seconds."""
    clips = sorted((data / "speech").glob("*.flac"), key=lambda clip: soundfile.info(clip).frames)
    short = [clip for clip in clips if soundfile.info(clip).duration < 8]
    return [short[index] for index in np.linspace(0, len(short) - 1, count, dtype=int)]


def samples_of(path):
    return soundfile.read(path, dtype="float32")[0]


def wer(reference, text):
    return jiwer.wer(*(BasicTextNormalizer()(words).strip() for words in (reference, text)))


def references(manifest, key):
    return {row[key]: row for row in map(json.loads, manifest.read_text().splitlines())}
