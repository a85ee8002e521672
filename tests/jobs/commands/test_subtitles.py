"""Subtitles that can be read, and RTTM."""

import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwork.jobs.commands.export.cues import Layout
from shardwork.jobs.commands.export.subtitles import render
from tests.jobs.worker.test_steps import calls
from tests.support.harness import invoke, run


def segment(text, start=0.0, pace=0.35, timed=True, **fields):
    words = [
        {"start": start + pace * n, "end": start + pace * (n + 1), "text": word}
        for n, word in enumerate(text.split())
    ]
    times = {"start": start, "end": words[-1]["end"]}
    return {**times, "text": text, "words": words if timed else None, **fields}


def subtitles(*segments, **limits):
    """Each one's start, end and lines."""
    found = []
    for block in render({"segments": segments}, "srt", Layout(**limits)).split("\n\n"):
        _, times, *lines = block.strip("\n").split("\n")
        start, end = (
            3600 * int(h) + 60 * int(m) + int(s) + int(ms) / 1000
            for h, m, s, ms in re.findall(r"(\d+):(\d+):(\d+),(\d+)", times)
        )
        found.append((start, end, lines))
    return found


_WORDS = st.sampled_from(["a", "word,", "sentence.", "extraordinarily", "x" * 60, "字" * 50 + "。"])
_SEGMENTS = st.builds(
    segment,
    st.lists(_WORDS, min_size=1, max_size=30).map(" ".join),
    st.floats(0, 40),
    st.sampled_from([0, 0.1, 0.4, 3]),
    st.booleans(),
    speaker=st.sampled_from([None, "agent", "a customer with a very long name indeed"]),
)


@given(st.lists(_SEGMENTS, min_size=1, max_size=5), st.integers(10, 50), st.integers(1, 3))
def test_every_subtitle_fits_lasts_and_keeps_its_turn(segments, width, count):
    found = subtitles(*segments, max_line_chars=width, max_lines=count)
    for start, end, lines in found:
        assert len(lines) <= count
        assert all(0 < len(line) <= width for line in lines)
        assert end - start > 0.998 or start > min(one["start"] for one in segments) + 3
        assert end > start
    assert all(first[1] <= second[0] for first, second in pairwise(found))
    shown = "".join(re.sub(r"^\[.*?\]", "", "".join(lines)) for _, _, lines in found)
    said = "".join(one["text"] for one in segments)
    assert sorted(shown.replace(" ", "")) == sorted(said.replace(" ", ""))


def test_breaks_fall_at_punctuation_and_pauses():
    text = "When the train finally came in, we had been waiting for three hours, and nobody had"
    found = subtitles(segment(f"{text} thought of bringing anything to eat."))
    assert [lines for _, _, lines in found] == [
        ["When the train finally came in,", "we had been waiting for three hours,"],
        ["and nobody had thought of", "bringing anything to eat."],
    ]
    paused = segment("well I never thought of that")
    for word in paused["words"][3:]:
        word["start"] += 5
        word["end"] += 5
    (_, end, first), (start, _, _) = subtitles(paused)
    assert (first, end, start) == (["well I never"], 1.05, 6.05)


def test_short_sentences_share_a_subtitle_and_speakers_do_not():
    found = subtitles(
        segment("Yes.", speaker="agent"),
        segment("Of course.", 0.4, speaker="agent"),
        segment("Thanks.", 0.9, speaker="customer"),
    )
    assert [lines for _, _, lines in found] == [["[agent] Yes. Of course."], ["[customer] Thanks."]]


def test_the_text_is_the_segments_and_never_that_of_its_words():
    redacted = segment("I am Jo Ann") | {"text": "I am [name]"}
    assert subtitles(redacted)[0][2] == ["I am [name]"]


@pytest.fixture
def output(tmp_path):
    steps = [{"type": "speakers", "function": "tests.support.steps:halves"}]
    return run(calls(tmp_path, steps=steps)).output


def test_rttm_has_a_line_for_each_segment(output, tmp_path):
    assert invoke("export", output, tmp_path / "all.rttm").returncode == 0
    assert (tmp_path / "all.rttm").read_text().splitlines()[:2] == [
        "SPEAKER 1 1 0.000 2.000 <NA> <NA> A <NA> <NA>",
        "SPEAKER 1 1 2.000 2.000 <NA> <NA> 7 <NA> <NA>",
    ]
    mixed = run(calls(tmp_path, output=f"{tmp_path}/mixed")).output
    assert "No row has speakers" in invoke("export", mixed, tmp_path / "none.rttm").stderr
    assert not (tmp_path / "none.rttm").exists()


def test_the_limits_are_flags(output, tmp_path):
    flags = ("--max-line-chars", 16, "--max-lines", 1)
    assert invoke("export", output, tmp_path / "vtt", "--format", "vtt", *flags).returncode == 0
    lines = re.findall("<v (.*)>(.*)", (tmp_path / "vtt/8.vtt").read_text())
    assert lines == [("A", "Hello, Mr."), ("7", "Rumpelstiltskin."), ("7", "8")]
    assert invoke("export", output, tmp_path / "a.csv", *flags).returncode == 2


def test_subtitles_keep_up_with_two_people_who_talk_at_once():
    said = "So then we looked at the account and found that the order was never sent out."
    segments = []
    for start in range(0, 400, 4):
        segments.append(segment(said, start, 0.24, speaker="agent"))
        segments += [segment("Okay.", start + at, speaker="customer") for at in (1, 3)]
    assert subtitles(*segments)[-1][1] < 407


def test_long_names_that_begin_alike_stay_apart():
    names = [f"Customer service agent {number}" for number in (1, 2)]
    first, second = subtitles(*(segment("Yes.", 3 * n, speaker=names[n]) for n in (0, 1)))
    assert first[2] != second[2]
