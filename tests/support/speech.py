"""What the tests of speech models share."""

import json

import jiwer
import soundfile
from transformers.models.whisper.english_normalizer import BasicTextNormalizer

from tests.support.harness import TINY, changed, listener_job, rows, run
from tests.support.loopback import ROOT

WAV2VEC2 = "facebook/wav2vec2-base-960h"
CLIP = ROOT / "demo/clips/meetings/launch.flac"
SAID = "The launch has moved to next week."


def whisper_job(base, corpus, **settings):
    corpus = list(map(str, corpus)) if isinstance(corpus, list) else str(corpus)
    return changed(listener_job(base, input=corpus, backend={"model": TINY}), **settings)


def heard(base, sound, **backend):
    """The row of one recording: a file, or samples at 16 kHz."""
    if hasattr(sound, "shape"):
        soundfile.write(base / "sound.flac", sound, 16000)
        sound = base / "sound.flac"
    run(whisper_job(base, sound, backend={"model": TINY, **backend}), overwrite=True)
    (row,) = rows(base / "out").values()
    assert not row["error"], row["error_message"]
    return row


def samples_of(path):
    return soundfile.read(path, dtype="float32")[0]


def wer(reference, text):
    return jiwer.wer(*(BasicTextNormalizer()(words).strip() for words in (reference, text)))


def references(manifest, key):
    return {row[key]: row for row in map(json.loads, manifest.read_text().splitlines())}
