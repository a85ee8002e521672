"""Speech detection, excerpts, loops, alignment and segments, with no speech model."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from silero_vad import load_silero_vad

from shardwork.inference.media.audio.excerpt import Excerpt
from shardwork.inference.media.audio.silero import SileroVad, speech_probabilities
from shardwork.inference.media.audio.vad import SpeechDetector
from shardwork.inference.models.speech.recognizer import (
    DecodeOptions,
    Hypothesis,
    LanguageTracker,
    Word,
)
from shardwork.inference.models.speech.repeats import find_loop_start
from shardwork.inference.models.speech.segments import group_into_segments, to_track_times
from shardwork.inference.models.speech.transcript import Passage, Transcript, transcript_columns
from shardwork.inference.models.speech.whisper.alignment import dynamic_time_warp, timed_words
from tests.support.speech import CLIP, samples_of


def detected(samples, block=1 << 30):
    detector = SpeechDetector()
    for start in range(0, len(samples), block):
        detector.add(samples[start : start + block].astype(np.float32))
    return detector.finish().tolist()


def test_silero_in_numpy_equals_its_makers_model():
    speech, ours = samples_of(CLIP), SileroVad()
    expected = load_silero_vad().audio_forward(torch.from_numpy(speech)[None], 16000)[0]
    halves = speech[:10_240], speech[10_240:]
    probabilities = np.hstack([speech_probabilities([(ours, ours.features(h))])[0] for h in halves])
    np.testing.assert_allclose(probabilities, expected, atol=1e-3)


def test_a_tracks_probabilities_do_not_depend_on_the_other_tracks():
    def tracks():
        sounds = [samples_of(CLIP)[start:] for start in (9000, 0, 20_000, 9000)]
        return [(vad := SileroVad(), vad.features(sound)) for sound in sounds]

    alone = [speech_probabilities([track])[0].tolist() for track in tracks()]
    assert [one.tolist() for one in speech_probabilities(tracks())] == alone


def test_many_detectors_finish_as_each_would_alone():
    speech = samples_of(CLIP)
    sounds = [np.tile(np.pad(speech, (gap * 16000, 0)), gap % 5) for gap in range(0, 40, 3)]
    detectors = [SpeechDetector() for _ in sounds]
    for detector, sound in zip(detectors, sounds, strict=True):
        detector.add(sound)
    together = [spans.tolist() for spans in SpeechDetector.finish_all(detectors)]
    assert together == list(map(detected, sounds))
    assert len(set(map(len, together))) > 3


@pytest.mark.parametrize("gain", [1, 0.003])
@pytest.mark.parametrize("noise", [0, 1])
def test_speech_is_found_where_it_is_however_faint_or_blocked(gain, noise):
    speech = samples_of(CLIP)
    sound = np.pad(speech, (7 * 16000, 5 * 16000))
    sound = gain * (sound + np.random.default_rng(0).normal(0, noise * speech.std(), len(sound)))
    spans = detected(sound)
    assert spans == detected(sound, block=7001)
    assert (spans[0][0], spans[-1][1]) == pytest.approx((112_000, 112_000 + len(speech)), abs=8000)


@given(st.lists(st.integers(0, 600), unique=True, max_size=12), st.integers(5, 700))
def test_an_excerpt_keeps_all_speech_and_knows_where_it_was(tenths, block):
    speech = 1600 * np.array(sorted(tenths)[: len(tenths) // 2 * 2], np.int64).reshape(-1, 2)
    track, size = np.arange(960_000, dtype=np.float32), 997 * block
    excerpt = Excerpt.around_speech(speech, len(track))
    kept = np.concatenate([[], *excerpt.extract(np.split(track, range(size, len(track), size)))])
    assert (np.diff(kept) > 0).all()
    for start, end in speech:
        assert np.diff(kept.searchsorted([start, end])) == end - start
    assert len(kept) <= np.diff(speech).sum() + 32_000 * (len(speech) + bool(len(speech)))
    assert all(excerpt.to_track_position(at) == kept[at] for at in range(0, len(kept), 7919))


@pytest.mark.parametrize(
    ("tokens", "kept"),
    [
        ("so " + "ha" * 40, "so ha"),
        ("I said " + "thank you all. " * 4, "I said thank you all."),
        ("no no no no no no, never", None),
        ("thank you all. " * 3, None),
    ],
)
def test_a_loop_is_truncated_to_its_first_repetition(tokens, kept):
    end = find_loop_start(tokens)
    assert (end and tokens[:end]) == kept


@given(st.lists(st.integers(1, 9), min_size=1, max_size=12))
def test_warping_finds_where_each_token_starts(lengths):
    owner = np.repeat(np.arange(len(lengths)), lengths)
    gain = np.where(owner == np.arange(len(lengths))[:, None], 1.0, -1.0)
    assert dynamic_time_warp(gain) == np.cumsum([0, *lengths[:-1]]).tolist()


@pytest.mark.parametrize(
    ("pieces", "spaced", "expected"),
    [
        (
            [b" \xc2\xbf", b"Qu", b"\xc3", b"\xa9", b" tal", b"?"],
            True,
            [(1, 4, " \u00bfQu\u00e9"), (4, 5, " tal?")],
        ),
        (
            [b"\xe4\xbd", b"\xa0", b"\xe5\xa5\xbd", b"\xe3\x80\x82"],
            False,
            [(0, 2, "\u4f60"), (2, 3, "\u597d\u3002")],
        ),
    ],
)
def test_words_split_no_character_and_carry_their_punctuation(pieces, spaced, expected):
    def detokenize(tokens):
        return b"".join(pieces[token] for token in tokens).decode(errors="replace")

    assert (
        timed_words(range(len(pieces)), range(len(pieces) + 1), detokenize, spaced=spaced)
        == expected
    )


def test_segments_end_at_sentences_and_pauses_and_stay_short():
    texts = [" Ask", " Mr.", " Gray.", " Then", " wait", *[" on"] * 60]
    starts = [0, 0.5, 1, 1.5, 2, *np.arange(60) / 2 + 4]
    words = [Word(start, start + 0.5, text) for start, text in zip(starts, texts, strict=True)]
    groups = list(group_into_segments(words))
    assert [word for group in groups for word in group] == words
    assert [len(group) for group in groups[:2]] == [3, 2]
    assert all(4 < group[-1].end - group[0].start <= 12 for group in groups[2:])
    assert all(a[-1].end <= b[0].start for a, b in pairwise(groups))


def test_a_word_on_a_seam_does_not_span_the_silence():
    speech = 16000 * np.array([[0, 2], [600, 602]])
    excerpt = Excerpt.around_speech(speech, 602 * 16000)

    def times(*words):
        return [word[:2] for word in to_track_times(words, 0, excerpt, speech)][-1]

    before = Word(0, 1, "one")
    assert times(before, Word(2.3, 2.8, "a")) == (599.5, 599.8)
    assert times(before, Word(1.9, 3.5, "a")) == pytest.approx((600, 600.5), abs=0.1)
    assert times(before, Word(1.8, 3.5, "end.")) == (1.8, 2)
    assert times(before._replace(text="End."), Word(1, 3.2, "A"))[1] == 600.2


def test_a_window_decoded_again_takes_no_later_windows_language():
    tracker = LanguageTracker(None)
    windows = [(0, "en", False), (1, "de", True), (2, "nl", False)]
    for _ in range(2):
        chosen = [tracker.choose(offset, code, confident=flag) for offset, code, flag in windows]
        assert chosen == ["en", "de", "de"]


def test_only_unspaced_text_is_joined_without_spaces():
    texts = ["\u4f60", "\u597d", "thank you", "very much"]
    transcript = Transcript(None, None, [Passage(0, 1, Hypothesis(text, "zh")) for text in texts])
    assert (
        transcript_columns([transcript], None, DecodeOptions())["text"]
        == "\u4f60\u597d thank you very much"
    )
