"""Speech that a first pass leaves without words: quiet voices, other languages and repeats."""

import numpy as np
import pytest

from benchmarks import contenders, corpora
from benchmarks.conversations import right_speakers
from benchmarks.scores import wer as normalized_wer
from shardwork.inference.media.audio.recording import Recording, Track
from shardwork.inference.models.speech.missed_speech import missed_speech
from shardwork.inference.models.speech.recognizer import DecodeOptions, Hypothesis
from shardwork.inference.models.speech.transcriber import Transcriber
from tests.support.speech import CLIP, samples_of, transcribe, wer

NEAR = ["1320-122617-0017", "2300-131720-0040", "4507-16021-0036", "1688-142285-0003"]
FAR = ["6930-81414-0017", "5683-32866-0015", "1688-142285-0002", "672-122797-0011"]
PARAKEET = "nvidia/parakeet-tdt-0.6b-v3"
MODES = ["fast", pytest.param("exact", marks=pytest.mark.slow)]


@pytest.fixture(scope="module")
def clips(data):
    found = corpora.clips(data / "speech") + corpora.clips(data / "speech-extra")
    return {clip.name.rpartition(".")[0]: clip for clip in found}


def by_turn(conversation, row):
    words = [word for segment in row["segments"] for word in segment["words"]]
    return [
        " ".join(
            word["text"] for word in words if start <= word["start"] <= word["end"] <= end + 0.2
        )
        for start, end, _ in conversation.turns
    ]


@pytest.mark.parametrize("mode", MODES)
def test_a_quiet_second_voice_has_all_its_turns(clips, mode):
    turns = [clips[name] for pair in zip(NEAR, FAR, strict=True) for name in pair]
    conversation = corpora.conversation(turns, 18)
    row = transcribe(conversation.whole.samples, mode=mode, timestamps="words")
    for turn, text in zip(turns, by_turn(conversation, row), strict=True):
        assert wer(turn.text, text) < 0.4, turn.text
    right, words = right_speakers(conversation, row)
    assert right >= 0.98 * words > 70


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("german_first", [True, False])
def test_a_change_of_language_is_followed(clips, mode, german_first):
    turns = [clips[name] for name in (*NEAR[:2], "fleurs-de-004")]
    conversation = corpora.conversation(turns[::-1] if german_first else turns, 0, pause=1)
    row = transcribe(conversation.whole.samples, mode=mode)
    assert wer(conversation.whole.text, row["text"]) < 0.15


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("times", [4, 9])
def test_what_is_said_again_is_written_again(mode, times):
    once = samples_of(CLIP)[:-1600]
    assert transcribe(np.tile(once, times), mode=mode)["text"].count("next week") == times


def test_a_word_stays_on_its_side_of_hold_music(clips):
    notes = np.random.default_rng(0).integers(0, 12, 70).repeat(8000)
    phase = 2 * np.pi * np.cumsum(220 * 2 ** (notes / 12)) / 16000
    music = corpora.Clip("", sum(np.sin(k * phase) / k for k in (1, 2, 3)), "")
    for first, second in zip(NEAR, FAR, strict=True):
        conversation = corpora.conversation([clips[first], music, clips[second]], 12, pause=0)
        row = transcribe(conversation.whole.samples, mode="fast", timestamps="words")
        before, _, after = by_turn(conversation, row)
        assert f"{before} {after}" == row["text"]
        assert wer(clips[second].text, after) < 0.3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "mode"),
    [("openai/whisper-tiny", "fast"), (PARAKEET, "fast"), (PARAKEET, "exact")],
)
def test_conversations_are_nearly_as_accurate_as_their_turns(data, model, mode):
    conversations = corpora.conversations(data, seed=2)[: 2 if mode == "exact" else 6]
    wholes = [one.whole for one in conversations]
    turns = [clip for one in conversations for *_, clip in one.turns]
    speech = contenders.our_speech(model, mode, detect_speech=True)
    assert normalized_wer(wholes, speech(wholes)) < normalized_wer(turns, speech(turns)) + 3


@pytest.mark.parametrize(
    ("speech", "times", "missed"),
    [
        ([(0, 2), (3, 5)], [0.2, 1, 1.8, 3.1, 4, 4.9], []),
        ([(0, 2), (3, 4), (4.5, 5), (6, 7)], [0.2, 1, 1.8, 6.5], [(3, 5)]),
        ([(0, 2), (3, 3.2)], [0.2, 1, 1.8], []),
        ([(0, 6)], [0.2, 1, 1.8], [(2, 6)]),
        ([(1, 2)], [], [(1, 2)]),
    ],
)
def test_speech_with_no_token_near_it_is_missed(speech, times, missed):
    found = missed_speech((np.array(speech) * 16000).astype(int), times) / 16000
    assert found.tolist() == list(map(list, missed))


class FirstSecondsOnly:
    """Hears a window's first 3 s, and gives later pieces a scripted answer."""

    window = 30 * 16000

    def __init__(self, later):
        self.later = later

    def __call__(self, batch):
        first = Hypothesis("the first sentence", "en", confidence=0.9, token_times=[0, 1, 2, 3])
        return [self.later if window.offset else first for window in batch]


@pytest.mark.parametrize(
    ("later", "text"),
    [
        ({}, "the first sentence and more"),
        ({"confidence": 0.2}, "the first sentence"),
        ({"looped": True}, "the first sentence"),
        ({"text": ""}, "the first sentence"),
    ],
)
def test_only_credible_words_are_added(later, text):
    answer = Hypothesis("and more", "en", confidence=0.9, token_times=[0.5, 1.5])._replace(**later)
    noise = np.random.default_rng(0).normal(0, 0.1, 6 * 16000).astype(np.float32)
    track = Track(noise, speech=np.array([[0, 3], [4, 6]]) * 16000)
    transcriber = Transcriber(FirstSecondsOnly(answer), 16, DecodeOptions())
    assert transcriber([Recording(len(noise), None, [track])])[0]["text"] == text
