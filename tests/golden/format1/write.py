"""Wrote the outputs beside this file, with the release of format 1. They are never written again.

    PYTHONPATH=<a checkout of f6ab408> python tests/golden/format1/write.py

It imports that checkout's code and test support, and no other. Local corpora lie in
/proc/self/cwd, so that an output opens in any folder with none of its bytes changed.
"""

import gzip
import io
import json
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import tempfile
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

from tests.loopback import ROOT, confine

confine(Path(tempfile.mkdtemp()))

import pyarrow as pa  # noqa: E402
import pyarrow.parquet as pq  # noqa: E402
from PIL import Image  # noqa: E402

from shardwork import ShardworkError, TooManyFailures  # noqa: E402
from shardwork.connectors import listing  # noqa: E402
from shardwork.connectors.stores import Stores  # noqa: E402
from shardwork.jobs import inspection, lease, planner  # noqa: E402
from shardwork.jobs.review import report, verify  # noqa: E402
from tests import batch_services, endpoints, servers  # noqa: E402
from tests.harness import changed, jsonl, put, rows, run, wait_for, wav  # noqa: E402

HERE, CWD = Path(__file__).resolve().parent, "/proc/self/cwd"
OUT = f"{CWD}/out"
WORDS = {
    "task": "predict",
    "input": {"uri": f"{CWD}/in", "id": "id", "keep": ["text"]},
    "output": OUT,
    "backend": {"class": "golden_model:Words"},
    "resources": {"unit_rows": 4},
    "limits": {"max_failure_rate": 0.5},
}
CLIPS = changed(
    WORDS, task="transcribe", input=f"{CWD}/in", backend={"class": "golden_model:Length"}
)
REMOTE = changed(WORDS, limits={"max_failure_rate": 0.5}, input__keep=[])


def records(prefix, count, fails=None):
    texts = ("raise" if row == fails else "word " * (row + 1) for row in range(count))
    return [{"id": f"{prefix}{row}", "text": text} for row, text in enumerate(texts)]


def every_format():
    put(Path("in/a.jsonl"), jsonl(records("a", 6, fails=2)) + b"{not json\n")
    put(Path("in/b.jsonl.gz"), gzip.compress(jsonl(records("b", 5)), mtime=0))
    put(Path("in/c.csv"), "id,text\nc0,one\nc1,raise\nc2,one two\n")
    put(Path("in/d.tsv"), "id\ttext\nd0\tone\n")
    pq.write_table(pa.Table.from_pylist(records("e", 5)), "in/e.parquet")
    put(Path("in/f.jsonl.gz"), gzip.compress(jsonl(records("f", 2)), mtime=0)[:-4])


def small_files():
    for name in "abcd":
        put(Path(f"in/{name}.jsonl"), jsonl(records(name, 2, fails=1 if name == "d" else None)))


def clips():
    for number in range(1, 8):
        put(Path(f"in/{number}.wav"), wav(number / 100))
    put(Path("in/broken.wav"), "not audio")


def killed(job, method, when, nth=1, **options):
    """Runs the job in a process that dies before the nth such change to a store."""

    def doomed():
        signal.alarm(15)
        original, seen = getattr(Stores, method), []

        def dying(self, uri, *arguments):
            seen.extend([uri] if when in f"{uri} {arguments}" else [])
            if len(seen) == nth:
                os.kill(os.getpid(), signal.SIGKILL)
            return original(self, uri, *arguments)

        setattr(Stores, method, dying)
        run(job, **options)

    process = multiprocessing.get_context("fork").Process(target=doomed)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def complete(stack):
    every_format()
    run(WORDS)
    report.report(OUT, None, None, None, False, False)
    return WORDS


def limited(stack):
    every_format()
    run(WORDS, limit=6)
    return WORDS


def changed_files(stack):
    """A dropped file, an accepted one, a removed one and an allowed change of settings."""
    small_files()
    run(WORDS)
    put(Path("in/a.jsonl"), jsonl(records("A", 3)))
    run(changed(WORDS, input__on_change="replace"))
    put(Path("in/b.jsonl"), jsonl(records("B", 3)))
    Path("in/c.jsonl").unlink()
    job = changed(WORDS, backend__version="second")
    run(changed(job, input__on_change="keep"), allow_change=True)
    put(Path("in/e.jsonl"), jsonl(records("e", 2)))
    return job


def killed_purging(stack):
    small_files()
    run(WORDS)
    put(Path("in/a.jsonl"), jsonl(records("A", 3)))
    job = changed(WORDS, input__on_change="replace")
    killed(job, "move", "part-")
    return job


def killed_overwriting(stack):
    small_files()
    run(WORDS)
    killed(WORDS, "delete", "plan/", overwrite=True)
    return WORDS


def killed_before_any_part(stack):
    small_files()
    killed(WORDS, "move", "part-")
    return WORDS


def killed_publishing(stack):
    every_format()
    killed(WORDS, "move", "part-", nth=3)
    return WORDS


def killed_planning(stack):
    """The listing has not ended, and a file is split only in part."""
    put(Path("in/a.jsonl.gz"), gzip.compress(jsonl(records("a", 18, fails=1)), mtime=0))
    usual = planner.SEGMENT_PIECES, listing.BATCH_FILES
    planner.SEGMENT_PIECES = listing.BATCH_FILES = 2
    planner.Planner._go_on, go_on = lambda self, writer: None, planner.Planner._go_on
    killed(WORDS, "move", "part-", nth=2)
    (planner.SEGMENT_PIECES, listing.BATCH_FILES), planner.Planner._go_on = usual, go_on
    return WORDS


def repaired(stack):
    small_files()
    run(WORDS)
    min(Path("out").glob("part-*")).write_bytes(b"damaged")
    verify.verify(OUT, True, False)
    return WORDS


def transcribe(stack):
    clips()
    job = changed(CLIPS, clean=["lower", "punctuation"])
    run(job, limit=5)
    return job


def detect(stack):
    for width in range(1, 7):
        Image.new("RGB", (width, 2)).save(file := io.BytesIO(), "PNG")
        put(Path(f"in/{width}.png"), file.getvalue())
    put(Path("in/0.png"), "not an image")
    job = changed(CLIPS, task="detect", backend={"class": "golden_model:Corner"})
    run(job, limit=3)
    return job


def whisper(stack):
    for name in ("refund", "thanks"):
        put(Path(f"in/{name}.mp3"), (ROOT / f"demo/clips/calls/{name}.mp3").read_bytes())
    job = changed(CLIPS, backend={"model": "openai/whisper-tiny", "language": "en"})
    run(job, limit=1)
    return job


def prepare(stack):
    clips()
    job = changed(CLIPS, backend={"type": "prepare"})
    run(job, limit=5)
    return job


def from_prepared(stack):
    clips()
    run(changed(CLIPS, backend={"type": "prepare"}, output=f"{CWD}/prepared"))
    job = changed(CLIPS, input=f"{CWD}/prepared")
    run(job, limit=5)
    return job


def in_s3(stack):
    BUCKETS["s3"].put("in/a.jsonl", jsonl(records("a", 9, fails=2)))
    job = changed(WORDS, input__uri="s3://golden/in")
    run(job, limit=6)
    return job


def endpoint(stack):
    """Stopped by limits.max_requests, in the middle of a unit."""
    put(Path("in/a.jsonl"), jsonl(records("a", 10)))
    job = changed(REMOTE, backend=stack.enter_context(endpoints.SageMaker()).backend)
    with suppress(ShardworkError):
        run(changed(job, limits__max_requests=6))
    return job


def open_batch(stack, service, job, when, nth):
    SERVICE.append(stack.enter_context(service))
    job = changed(job, backend={**service.backend, **job["backend"]})
    killed(job, "write", when, nth)
    wait_for(lambda: not any(map(json.dumps(service.jobs).count, ("InProgress", "RUNNING"))))
    return job


def sagemaker_batch(stack):
    """Its first cloud job lost a file, and the second has not been collected."""
    put(Path("in/a.jsonl"), jsonl(records("a", 10, fails=5)))
    service = batch_services.Transform(BUCKETS["s3"])
    return open_batch(stack, service, changed(REMOTE, backend={}), "batch.json", 7)


def sagemaker_staged(stack):
    """Its requests are staged, and no cloud job exists."""
    put(Path("in/a.jsonl"), jsonl(records("a", 6)))
    service = batch_services.Transform(BUCKETS["s3"])
    return open_batch(stack, service, changed(REMOTE, backend={}), "batch.json", 2)


def vertex_batch(stack):
    """Its cloud job was created, and the run died before it recorded that."""
    clips()
    backend = {"response": {"text": "to_string(length(b64))"}}
    service = batch_services.Prediction(BUCKETS["gs"])
    return open_batch(stack, service, changed(CLIPS, backend=backend), "batch.json", 3)


def store(case):
    target = HERE / case.__name__
    os.chdir(tempfile.mkdtemp())
    SERVICE.clear()
    with ExitStack() as stack:
        job = case(stack)
        Path("calls.log").unlink(missing_ok=True)
        shutil.copytree(".", target / "files")
        files = sorted(path for path in Path().rglob("*") if path.is_file())
        for scheme, bucket in BUCKETS.items():
            for key in bucket.keys():  # noqa: SIM118
                put(target / scheme / key, bucket.get(key))
        about = {
            "job": job,
            "mtimes": {str(path): path.stat().st_mtime_ns for path in files},
            "cloud_jobs": json.loads(json.dumps(SERVICE[0].jobs)) if SERVICE else {},
        }
        with suppress(Exception):
            about["status"] = inspection.status(OUT).model_dump()
            about["faults"] = [fault.kind for fault in verify.verify(OUT, False, False).faults]
        # What the release itself goes on to do.
        for step, options in (("resumed", {}), ("retried", {"retry": True})):
            try:
                processed = run(job, **options).processed
            except TooManyFailures as error:
                processed = error.summary.processed
            found = [rows("out")[id] | {"processed_at": None} for id in sorted(rows("out"))]
            about[step] = {"processed": processed, "rows": found}
            Path("fixed").touch()
            if case is from_prepared:
                job = inspection.job_to_retry(OUT, []).model_dump()
    put(target / "case.json", json.dumps(about, indent=1, default=len) + "\n")
    for key in BUCKETS["s3"].keys():  # noqa: SIM118
        BUCKETS["s3"].client.delete_object(Bucket="golden", Key=key)


SERVICE, BUCKETS = [], {}
if __name__ == "__main__":
    sys.dont_write_bytecode = True
    socket.gethostname, lease._machine = lambda: "golden", lambda: uuid.uuid4().hex
    lease.SILENCE_SECONDS, lease.RENEW_SECONDS, lease.TRUST_SECONDS = 0.5, 0.1, 0.2
    with servers.moto() as s3, servers.gcs() as gcs:
        os.environ.update(AWS_ENDPOINT_URL=s3, STORAGE_EMULATOR_HOST=gcs)
        BUCKETS.update(s3=servers.S3Bucket("golden"), gs=servers.GcsBucket("golden"))
        for case in (
            *(complete, limited, changed_files, repaired, killed_purging, killed_overwriting),
            *(killed_before_any_part, killed_publishing, killed_planning, transcribe, detect),
            *(prepare, from_prepared, in_s3, sagemaker_batch, sagemaker_staged, vertex_batch),
            # Last, since no process can be forked after their threads have started.
            *(endpoint, whisper),
        ):
            store(case)
