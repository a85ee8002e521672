"""Audio as programs really write it: wrong headers, tags, restarts, video and odd scales."""

import io

import numpy as np
import pytest
import soundfile

from shardwork.connectors.errors import RowError
from shardwork.jobs.commands.prepare import preparation
from tests.support import media
from tests.support.harness import changed, errors, job_file, listener_job, put, rows, run, wav
from tests.support.media import VIDEO, decoded, ffmpeg, pitch, sweep


def seconds(data, **options):
    return len(decoded(data, **options)) / 16000


@pytest.mark.parametrize(
    ("extension", "first", "second"),
    [
        ("aac", ("-ar", 16000), ("-ar", 44100, "-ac", 2)),
        ("aac", ("-ar", 44100), ("-ar", 48000)),
        ("aac", ("-ar", 48000), ("-ar", 16000)),
        ("mp3", ("-b:a", "64k"), ("-b:a", "128k")),
        ("mp3", ("-ar", 44100), ("-ar", 32000)),
        ("ogg", ("-c:a", "libvorbis"), ("-c:a", "libvorbis")),
        ("opus", (), ()),
        ("flac", (), ()),
        ("ts", (), ("-output_ts_offset", 500)),
        ("ts", (), ()),
    ],
)
def test_a_stream_that_changes_or_restarts_keeps_its_times(extension, first, second):
    data = ffmpeg(extension, *sweep(5), *first) + ffmpeg(extension, *sweep(5, 1000), *second)
    assert seconds(data) == pytest.approx(10, abs=0.3)
    assert pitch(decoded(data), 8) == pytest.approx(1120, abs=10)
    assert pitch(decoded(data, 7.5, 1), 0.5) == pytest.approx(1120, abs=10)


@pytest.mark.parametrize("extension", ["mkv", "mp4", "flv"])
def test_times_count_from_the_start_of_the_video(extension):
    data = ffmpeg(extension, *VIDEO, "-itsoffset", 4.9, *sweep(5), "-c:a", "aac")
    samples = decoded(data)
    assert np.flatnonzero(np.abs(samples) > 0.1)[0] / 16000 == pytest.approx(4.9, abs=0.1)
    for offset in (3, 7.5):
        assert pitch(decoded(data, offset), 8.9 - offset) == pytest.approx(360, abs=5)


@pytest.mark.parametrize("extension", ["mkv", "mp4"])
def test_the_default_track_is_read_unless_one_is_named(tmp_path, extension, http):
    tracks = (*sweep(1), *sweep(2), "-map", 0, "-map", 1)
    marks = ("-disposition:a:0", 0, "-disposition:a:1", "default")
    put(tmp_path / f"in/two.{extension}", ffmpeg(extension, *tracks, *marks))
    put(tmp_path / "in/one.wav", wav(3))
    job = listener_job(tmp_path, limits__max_failure_rate=1)

    def durations(job):
        run(job, overwrite=True)
        return [round(row["duration"] or 0) for _, row in sorted(rows(tmp_path / "out").items())]

    assert durations(job) == [3, 2]
    assert durations(changed(job, input__audio_track=1)) == [0, 2]
    assert errors(tmp_path / "out") == {"one.wav": "invalid_record"}
    first = changed(job, input__audio_track=0)
    assert durations(first) == [3, 1]
    run(preparation(str(job_file(tmp_path, first)), f"{tmp_path}/packed", ()).model_dump())
    assert durations(changed(job, input=f"{tmp_path}/packed")) == [3, 1]

    # A server would choose a track of its own.
    http.answer = lambda request: {"text": str(round(seconds(request.body)))}
    run(changed(job, backend=http.backend), overwrite=True)
    assert [one.body[:4] for one in http.requests] == [b"RIFF"] * 2
    assert rows(tmp_path / "out")[f"two.{extension}"]["text"] == "2"


@pytest.mark.parametrize(
    "length", [10**8, 999_999_999, 3 << 30, 15 * 10**8, 2 * 10**9, 0x7FFFF000, 120_000]
)
def test_a_wav_has_the_length_of_its_bytes(length):
    assert seconds(media.with_wav_length(wav(4), length)) == 4
    assert seconds(media.with_wav_length(wav(4), length, riff=False)) == 4


@pytest.mark.parametrize("length", [160_000, 115_200_000, 3_123_456_000])
def test_a_length_that_is_not_round_is_believed(length):
    with pytest.raises(RowError, match=r"ends after 4\.0 s, but its header declares"):
        decoded(media.with_wav_length(wav(4), length), max_seconds=1e6)


def test_a_wrong_length_costs_nothing_if_the_stream_is_whole(tmp_path):
    flac, webm = ffmpeg("flac", *sweep(8)), ffmpeg("webm", *sweep(8))
    for factor in (0.5, 3):
        assert seconds(media.with_flac_length(flac, factor)) == pytest.approx(8, abs=0.001)
        assert seconds(media.with_matroska_length(webm, factor)) == pytest.approx(8, abs=0.05)
    copied = ffmpeg("flac", "-i", put(tmp_path / "a.flac", flac), "-t", 3, "-c", "copy")
    assert seconds(copied) == pytest.approx(3, abs=0.15)
    with pytest.raises(RowError, match=r"ends after \d\.\d s, but its header declares 8\.0 s"):
        decoded(flac[: len(flac) // 2])
    with pytest.raises(RowError, match="damaged"):
        decoded(flac[: len(flac) // 3] + bytes(500) + flac[len(flac) // 3 + 500 :])


@pytest.mark.parametrize("extension", ["wav", "flac", "mp3", "aac", "ogg"])
def test_tags_around_a_stream_are_not_audio(extension):
    data = ffmpeg(extension, *sweep(3))
    for tagged in (
        media.id3v2() + data,
        2 * media.id3v2() + bytes(90) + data,
        data + media.id3v1(),
        data + media.ape_tag(),
    ):
        assert seconds(tagged) == pytest.approx(seconds(data), abs=0.1)


@pytest.mark.parametrize("extension", ["mkv", "avi", "wmv", "flv", "au", "w64", "caf", "opus"])
def test_a_container_that_is_cut_short_fails(extension):
    video = (*VIDEO, "-shortest", "-ar", 44100) if extension in ("mkv", "avi", "wmv", "flv") else ()
    data = ffmpeg(extension, *sweep(5), *video)
    assert seconds(data) == pytest.approx(5, abs=0.15)
    with pytest.raises(RowError, match="Was the copy interrupted"):
        decoded(data[: len(data) * 2 // 3])


@pytest.mark.parametrize("extension", ["flac", "mp3", "webm", "ogg"])
def test_so_does_one_whose_end_is_still_zeros(extension):
    data = ffmpeg(extension, *sweep(8))
    half = len(data) * 2 // 3
    with pytest.raises(RowError, match="Was the copy interrupted"):
        decoded(data[:half] + bytes(len(data) - half))


def test_a_chain_of_ogg_flac_is_not_read_at_the_wrong_rate():
    first, second = (ffmpeg("ogg", *sweep(2), "-c:a", "flac", "-ar", r) for r in (16000, 48000))
    with pytest.raises(RowError, match="rates differ"):
        decoded(first + second)


def test_a_flac_file_without_frames_fails():
    data = ffmpeg("flac", *sweep(3))
    with pytest.raises(RowError, match="Was the copy interrupted"):
        decoded(data[: data.index(b"\xff\xf8", 4096)])


def test_two_wav_files_that_were_joined_are_both_read():
    assert seconds(wav(2) + wav(3)) == pytest.approx(5, abs=0.01)


def test_a_long_recording_that_lacks_its_last_second_fails():
    with pytest.raises(RowError, match="Was the copy interrupted"):
        decoded(wav(100)[:-32000])


def test_ordinary_containers_are_rows_and_typescript_is_not(tmp_path):
    for extension in ("mpg", "flv", "wmv", "m4v", "ts", "MTS"):
        data = ffmpeg(extension, *VIDEO, *sweep(1), "-shortest", "-ar", 44100, "-r", 25)
        put(tmp_path / f"in/clip.{extension}", data)
        if extension in ("mpg", "flv"):
            put(tmp_path / f"in/really-{extension}.mp4", data)
    put(tmp_path / "in/voice.mpeg", ffmpeg("mp3", *sweep(1)))
    for name, text in {"a.ts": "export const G = 1;\n", "b.mts": "G" * 1880, "c.ts": ""}.items():
        put(tmp_path / f"in/{name}", text)
    summary = run(listener_job(tmp_path))
    assert (summary.succeeded, summary.failed) == (9, 0)
    assert [round(row["duration"]) for row in rows(tmp_path / "out").values()] == [1] * 9


def saved(samples, subtype, format="WAV"):
    file = io.BytesIO()
    soundfile.write(file, samples, 16000, subtype, format=format)
    return file.getvalue()


@pytest.mark.parametrize(
    ("scale", "dtype", "subtype", "format"),
    [
        (2**15, "f4", "FLOAT", "WAV"),
        (2**31, "f8", "DOUBLE", "AIFF"),
        (2**15, "f4", "FLOAT", "CAF"),
        (2**15, "i4", "PCM_32", "WAV"),
        (2**-15, "f4", "FLOAT", "WAV"),
    ],
)
def test_samples_at_another_scale_are_brought_to_ours(scale, dtype, subtype, format):
    tone = decoded(wav(2, level=0.7))
    samples = np.concatenate([np.zeros(12 * 16000), tone / 16, tone])
    data = saved((samples * scale).astype(dtype), subtype, format)
    assert np.abs(decoded(data) - samples).max() < 1e-4
    assert np.abs(decoded(data, 12, 1)).max() == pytest.approx(0.7 / 16, abs=1e-3)


def test_a_quiet_start_does_not_hide_the_scale():
    hiss = np.random.default_rng(0).normal(0, 0.7, 25 * 16000)
    samples = np.concatenate([hiss, decoded(wav(2, level=0.7)) * 2**15])
    assert np.abs(decoded(saved(samples, "FLOAT"))).max() == pytest.approx(0.7, abs=0.01)


def test_a_quiet_or_a_clipping_recording_keeps_its_level():
    tone = decoded(wav(1))
    spike = np.where(np.arange(len(tone)) == 5, 1e6, tone)
    for samples in (tone / 1000, tone * 3, spike):
        assert np.array_equal(decoded(saved(samples, "FLOAT")), samples.astype(np.float32))
