"""A store that refuses or fails: one bad object fails one row, and an outage fails none."""

import errno
import gzip
import os
import random
import threading

import pytest

from shardwork import JobError, Stopped
from tests.support import harness
from tests.support.drivers import Intercept
from tests.support.harness import (
    InProcessExecutor,
    changed,
    echo_job,
    jsonl,
    listener_job,
    numbered,
    tuned,
    wav,
)


def run(job, stores=None, **options):
    return harness.run(job, stores=stores or quick(), **options)


def quick(**tuning):
    """Stores that retry almost at once."""
    return tuned(backoff_scale=0.01, **tuning)


@pytest.fixture
def job(s3, proxy):
    for name in "abcd":
        s3.put(f"in/{name}.wav", wav())
    return listener_job(s3.uri, resources__unit_rows=1)


def causes(s3):
    return {row["id"]: row["error"] for row in s3.rows("out")}


def test_bad_objects_are_written_with_their_cause_and_can_be_retried(job, s3, proxy):
    s3.put("in/d.wav", wav(), StorageClass="GLACIER")
    faults = {"a.wav": (403, "AccessDenied"), "b.wav": (500, "InternalError")}
    job = changed(job, limits__max_failure_rate=1)
    proxy.fault = lambda method, path: faults.get(path.rpartition("/")[2])
    run(job)
    assert causes(s3) == {
        "a.wav": "denied",
        "b.wav": "unavailable",
        "c.wav": None,
        "d.wav": "archived",
    }
    faults.clear()
    assert run(job, retry=True).causes == {"archived": 1}


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ((403, "AccessDenied"), "no other input can be read"),
        ((400, "ExpiredToken"), "credentials"),
        ((503, "SlowDown"), "kept failing for 0.5 s"),
        ("reset", "kept failing"),
    ],
)
def test_when_nothing_can_be_read_the_rows_stay_pending(job, s3, proxy, fault, words):
    proxy.fault = lambda method, path: fault if path.endswith(".wav") else None
    with pytest.raises(Stopped, match=words) as stopped:
        run(changed(job, limits__outage_timeout=0.5))
    assert (stopped.value.summary.pending, causes(s3)) == (4, {})


def test_random_failures_cost_no_row(job, s3, proxy):
    chance = random.Random(0)
    proxy.fault = lambda method, path: chance.choice([None] * 6 + ["reset", (503, "SlowDown")])
    assert run(job).succeeded == len(causes(s3)) == 4


def test_a_failure_inside_a_decoder_is_not_taken_for_damage(job, s3, proxy):
    stores = quick(media_head_bytes=10, range_bytes=2000)
    # The head and the size are served, and then the first range is not.
    served = iter([None, None])
    proxy.fault = lambda method, path: next(served, "reset") if path.endswith(".wav") else None
    with pytest.raises(Stopped, match="kept failing"):
        run(changed(job, limits__outage_timeout=0.2), stores)
    assert not causes(s3)


@pytest.mark.parametrize(("status", "cause"), [(403, "denied"), (500, "unavailable")])
def test_an_unreadable_record_file_is_one_row_until_it_is_retried(s3, proxy, status, cause):
    s3.put("in/a.jsonl", numbered(3, "a"))
    s3.put("in/b.jsonl", numbered(3, "b"))
    proxy.fault = lambda method, path: (status, "Fault") if path.endswith("a.jsonl") else None
    run(echo_job(s3.uri, limits__max_failure_rate=1))
    assert causes(s3) == {"a.jsonl": cause, "b0": None, "b1": None, "b2": None}
    proxy.fault = lambda method, path: None
    run(echo_job(s3.uri), retry=True)
    assert causes(s3) == dict.fromkeys(["a0", "a1", "a2", "b0", "b1", "b2"])


def test_a_file_that_was_denied_only_while_limit_counted_it_loses_no_row(s3, proxy):
    s3.put("in/a.jsonl", numbered(3, "a"))
    s3.put("in/b.jsonl", numbered(3, "b"))
    proxy.fault = lambda method, path: (403, "Fault") if path.endswith("a.jsonl") else None

    def allow_before_each(work_items):
        for work in work_items:
            proxy.fault = lambda method, path: None
            yield work

    class AllowingExecutor(InProcessExecutor):
        def run(self, context, work_items, *arguments):
            return super().run(context, allow_before_each(work_items), *arguments)

    assert run(echo_job(s3.uri), executor=AllowingExecutor(), limit=4).rows == 4
    assert run(echo_job(s3.uri)).succeeded == 6


def test_objects_are_fetched_at_once(job, s3, proxy):
    together = threading.Barrier(4, timeout=20)

    def hold_until_all_are_asked_for(method, path):
        if method == "GET" and path.endswith(".wav"):
            together.wait()

    proxy.fault = hold_until_all_are_asked_for
    assert run(changed(job, resources__unit_rows=4, limits__outage_timeout=1)).succeeded == 4


def test_a_bucket_that_does_not_exist(job):
    with pytest.raises(JobError, match="NoSuchBucket"):
        run(changed(job, input="s3://no-such-bucket/in"))
    with pytest.raises(JobError, match="NoSuchBucket"):
        run(changed(job, output="s3://no-such-bucket/out"))


def test_a_full_disk_stops_the_run(local, monkeypatch):
    local.put("in/a.jsonl", numbered(8))
    job = echo_job(local.uri, resources__unit_rows=4)
    run(job, limit=4)

    def full(descriptor):
        if os.fstat(descriptor).st_size > 1500:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(Stopped, match="No space left"):
            run(job)
    assert run(job).processed == 4


def test_an_object_with_a_content_encoding_is_refused_by_name(s3):
    s3.put("in/a.jsonl", gzip.compress(numbered(3)), ContentEncoding="gzip")
    assert (
        "Content-Encoding" in run(echo_job(s3.uri, limits__max_failure_rate=1)).examples["corrupt"]
    )


def test_media_is_fetched_by_its_head_and_then_by_ranges(local):
    local.put("in/a.wav", wav(10))
    driver = Intercept()
    stores = quick(connect=driver, media_head_bytes=1000, range_bytes=200_000)
    assert run(listener_job(local.uri), stores).succeeded == 1
    reads = [
        call.arguments
        for call in driver.calls
        if call.method == "read" and call.uri.endswith("a.wav")
    ]
    assert reads[:2] == [(0, 1000), (1000, 200_000)]


def test_the_slices_of_a_large_recording_share_their_requests(s3, proxy):
    s3.put("in/a.wav", wav(60))
    s3.put("in/m.jsonl", jsonl({"audio": "a.wav", "at": at, "for": 1} for at in range(50)))
    requested = []
    proxy.fault = lambda method, path: requested.append(path)
    slices = {"input__media": "audio", "input__offset": "at", "input__duration": "for"}
    job = listener_job(s3.uri, resources__unit_rows=50, **slices)
    assert run(job, quick(media_head_bytes=1000)).succeeded == 50
    assert sum(path.endswith("a.wav") for path in requested) == 3
