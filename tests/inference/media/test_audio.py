"""Decoding, its limits, and chunking at pauses."""

import io
import json
import struct
from http.server import BaseHTTPRequestHandler
from unittest import mock

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwork.connectors.errors import RowError
from shardwork.connectors.media import EmbeddedMedia
from shardwork.inference.media.audio import containers
from shardwork.inference.media.audio.chunking import split_into_windows
from shardwork.inference.media.audio.decoding import Slice, decode
from shardwork.inference.media.audio.preprocess import AudioPreprocessor
from shardwork.inference.rows import RowInput
from shardwork.inference.settings import MediaLimits
from tests.support.harness import errors, listener_job, put, rows, run, wav
from tests.support.servers import WebServer


def decoded(data, max_seconds=86400):
    return np.concatenate([np.empty(0), *decode(EmbeddedMedia(data), Slice(), max_seconds)])


def cause(data, **options):
    with pytest.raises(RowError) as raised:
        decoded(data, **options)
    return raised.value.cause


def encoded(path, codec, seconds, **options):
    noise = np.random.default_rng(0).uniform(-0.3, 0.3, (1, seconds * 48000)).astype(np.float32)
    frame = av.AudioFrame.from_ndarray(noise, "flt", "mono")
    frame.sample_rate, frame.pts = 48000, 0
    with av.open(str(path), "w", options=options) as file:
        stream = file.add_stream(codec, 48000, layout="mono")
        file.mux(stream.encode(frame) + stream.encode(None))
    return path.read_bytes()


def test_every_awkward_file_has_its_length_or_its_cause(data, tmp_path):
    lines = (data / "formats/expected.jsonl").read_text().splitlines()
    expected = {row["file"]: row for row in map(json.loads, lines) if row["kind"] == "audio"}
    run(listener_job(tmp_path, input=str(data / "formats"), limits__max_failure_rate=1))
    written = rows(tmp_path / "out")
    assert written.keys() == expected.keys()
    assert errors(tmp_path / "out") == {n: "corrupt" for n in expected if not expected[n]["valid"]}
    for name, row in expected.items():
        if row["valid"]:
            assert written[name]["duration"] == pytest.approx(row["seconds"], abs=0.1), name
            assert written[name]["samples"] == round(written[name]["duration"] * 16000)


@settings(max_examples=150)
@given(
    frames=st.sampled_from([0, 1, 801, 90_001]),
    channels=st.integers(1, 2),
    title=st.booleans(),
    damage=st.lists(st.tuples(st.integers(4, 43), st.integers(0, 255)), max_size=2),
    cut=st.sampled_from([0, 0, 1, 500, 100_000]),
    part=st.builds(Slice, st.sampled_from([0, 0.05, 10.5, 99]), st.sampled_from([None, 0.02])),
)
def test_a_plain_wav_reads_as_libsndfile_reads_it(frames, channels, title, damage, cut, part):
    file = io.BytesIO()
    with soundfile.SoundFile(file, "w", 8000, channels, "PCM_16", format="WAV") as sound:
        if title:
            sound.title = "A call"
        sound.write(np.random.default_rng(0).uniform(-1, 1, (frames, channels)))
    data = bytearray(file.getvalue())
    for position, value in damage:
        data[position] = value
    media = EmbeddedMedia(bytes(data[: max(len(data) - cut, 44)]))

    def outcome():
        try:
            return np.concatenate([np.empty(0), *decode(media, part, 20)]).tobytes()
        except RowError as error:
            return error.cause

    with mock.patch.object(containers, "plain_wav", return_value=None):
        expected = outcome()
    assert outcome() == expected


@pytest.mark.parametrize("format", ["WAV", "RF64", "AIFF", "NIST", "FLAC", "MP3"])
def test_an_interrupted_copy_is_corrupt(format):
    whole = wav(10, format=format)
    assert len(decoded(whole)) == pytest.approx(160_000, abs=800)
    assert cause(whole[: len(whole) // 2]) == "corrupt"


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [("a.m4a", "aac", {"movflags": "faststart"}), ("a.webm", "libopus", {})],
)
def test_an_interrupted_container_is_corrupt(tmp_path, name, codec, options):
    whole = encoded(tmp_path / name, codec, 6, **options)
    assert len(decoded(whole)) == pytest.approx(96_000, abs=800)
    assert cause(whole[: len(whole) // 2]) == "corrupt"


def test_a_recorder_that_never_wrote_its_length_loses_nothing():
    whole = wav(4)
    for length in (0, 16_000, 0xFFFFFFFF):
        header = (
            whole[:4]
            + struct.pack("<I", min(length + 36, 2**32 - 1))
            + whole[8:40]
            + struct.pack("<I", length)
        )
        assert len(decoded(header + whole[44:])) == 64_000
    assert cause(whole[:44]) == "corrupt"


@pytest.mark.parametrize("name", ["a.webm", "a.ogg"])
def test_a_gap_in_the_time_stamps_keeps_its_time(tmp_path, name):
    encoded(tmp_path / "whole.webm", "libopus", 8)
    with av.open(tmp_path / "whole.webm") as whole, av.open(str(tmp_path / name), "w") as muted:
        stream = muted.add_stream_from_template(whole.streams.audio[0])
        for packet in whole.demux():
            if packet.pts is not None and not 2 <= packet.pts * packet.time_base < 5:
                packet.stream = stream
                muted.mux(packet)
    assert len(decoded((tmp_path / name).read_bytes())) == pytest.approx(128_000, abs=800)


def test_a_bad_packet_keeps_its_time(tmp_path):
    whole = bytearray(encoded(tmp_path / "a.m4a", "aac", 6))
    intact = len(decoded(bytes(whole)))
    whole[len(whole) // 3 : len(whole) // 2] = b"\xff" * (len(whole) // 2 - len(whole) // 3)
    damaged = decoded(bytes(whole))
    assert (damaged == 0).sum() > 8000
    assert len(damaged) == pytest.approx(intact, abs=400)


@pytest.mark.parametrize(("gains", "peak"), [((1, 1), 0.5), ((1, -1), 0.5), ((0, 1), 0.25)])
def test_channels_never_cancel(gains, peak):
    file = io.BytesIO()
    soundfile.write(file, np.outer(decoded(wav()), gains), 16000, format="WAV")
    assert np.abs(decoded(file.getvalue())).max() == pytest.approx(peak, abs=0.01)


def test_audio_past_the_limit_is_too_large(tmp_path):
    assert len(decoded(wav(3), max_seconds=3)) == 48_000
    assert cause(wav(3), max_seconds=2) == "too_large"
    # This container does not state its length.
    assert cause(encoded(tmp_path / "a.aac", "aac", 3), max_seconds=2) == "too_large"
    # A header that promises 50 days is refused without decoding.
    flac = bytearray(wav(1, format="FLAC"))
    flac[21] |= 0x0F
    assert cause(bytes(flac)) == "too_large"


def test_long_audio_travels_undecoded():
    media = EmbeddedMedia(wav(700, level=0, rate=8000, format="FLAC"))
    recording, _ = AudioPreprocessor(MediaLimits()).encode(RowInput({}), media, byte_budget=1 << 30)
    (track,) = recording.tracks
    assert callable(track.source)
    sizes = [len(block) for block in track.blocks()]
    assert sum(sizes) == recording.length == 700 * 16000
    assert max(sizes) < 12 * 16000


def test_a_playlist_opens_no_other_file_or_url(tmp_path, monkeypatch):
    requests = []

    class Counting(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    monkeypatch.chdir(tmp_path)
    put(tmp_path / "other.wav", wav())
    concat = b"ffconcat version 1.0\nfile other.wav\n"
    assert av.open(io.BytesIO(concat)).streams.audio, "FFmpeg alone would follow it"
    with WebServer(Counting) as server:
        hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{server.url}/a.ts\n#EXT-X-ENDLIST\n"
        assert [cause(concat), cause(hls.encode())] == ["corrupt", "corrupt"]
    assert not requests


@settings(max_examples=40)
@given(length=st.integers(0, 100 * 16000), block=st.integers(8000, 50 * 16000))
def test_windows_are_the_audio_however_it_is_blocked(length, block):
    audio = np.random.default_rng(length).normal(size=length).astype(np.float32)
    chunks = list(
        split_into_windows((audio[i : i + block] for i in range(0, length, block)), 480_000)
    )
    assert np.array_equal(np.concatenate([audio[:0], *chunks]), audio)
    assert [len(window) for window in chunks] == [
        len(window) for window in split_into_windows([audio], 480_000)
    ]
    assert all(min(length, 32_000) <= len(window) <= 480_000 for window in chunks)


def test_the_split_falls_in_the_pause():
    audio = np.random.default_rng(0).normal(size=45 * 16000).astype(np.float32)
    audio[22 * 16000 : 22 * 16000 + 8000] *= 0.01
    assert 22.1 < len(next(split_into_windows([audio], 480_000))) / 16000 < 22.4
