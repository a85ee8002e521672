"""Prints what tar shards gain over loose files, and what a manifest that has grown costs."""

import argparse
import os
import random
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from benchmarks.race import machine
from benchmarks.scale import corpora
from benchmarks.scale.running import answers, measure, shardwork, slow_store
from tests.support import servers
from tests.support.loopback import ROOT, confine

_FILES_IN_A_TAR = 1000
_NEW_IDS = 1000
_IN_TARS = "--set=input.media=wav"


def packed(files: Path, folder: Path) -> Path:
    folder.mkdir()
    clips = sorted(files.rglob("*.wav"))
    for start in range(0, len(clips), _FILES_IN_A_TAR):
        with tarfile.open(folder / f"{start:07}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            for clip in clips[start : start + _FILES_IN_A_TAR]:
                archive.add(clip, clip.name)
    return folder


def tars(scratch: Path, count: int) -> Iterator[str]:
    files = corpora.clips(scratch / "loose", count)
    shards, output = packed(files, scratch / "tars"), scratch / "output"
    (scratch / "weed").mkdir()
    with servers.seaweedfs(scratch / "weed") as url:
        with mock.patch.dict(os.environ, AWS_ENDPOINT_URL=url), ThreadPoolExecutor(8) as pool:
            paths = [*files.rglob("*.wav"), *shards.iterdir()]
            keys = [str(path.relative_to(scratch)) for path in paths]
            list(pool.map(servers.S3Bucket("corpus").put, keys, map(Path.read_bytes, paths)))
        with (
            slow_store("relay", url.rpartition(":")[2]) as slow,
            mock.patch.dict(os.environ, AWS_ENDPOINT_URL=slow),
        ):
            loose = shardwork("s3://corpus/loose", output, "Loudness")
            script = [sys.executable, "-m", "benchmarks.scale.ray_script", "tars"]
            in_tars = [*loose, "--set=input.uri=s3://corpus/tars", _IN_TARS]
            commands = {
                "loose files": loose,
                "tars": in_tars,
                "tars, on Ray": [*in_tars, "--set=resources.executor=ray"],
                "read_webdataset": [*script, "s3://corpus/tars", output, 10, 2],
            }
            for name, command in commands.items():
                seconds = measure(command).seconds
                yield f"S3, {name}: {seconds:.1f} s; rows and their sum: {answers(output)}"
    for corpus in (shards, corpora.linked(shards, scratch / "more", 10)):
        run = measure([*shardwork(corpus, output, "Loudness"), _IN_TARS], weigh=True)
        rows = answers(output)[0]
        yield f"{rows:,} members, local: {run.seconds:.1f} s, {run.all_bytes / 1e9:.2f} GB in all"


def by_id(scratch: Path, count: int) -> Iterator[str]:
    """The manifest is written anew, in another order."""
    manifest, output, notes = scratch / "m.jsonl", scratch / "grown", scratch / "calls"
    command = shardwork(manifest, output, "CountedWords", notes=str(notes))
    command.append("--set=input.on_change=by_id")
    for size in (count // 10, count):
        ids = list(range(size))
        for name in ("first run", f"{_NEW_IDS:,} more"):
            random.Random(len(ids)).shuffle(ids)
            with manifest.open("w") as file:
                file.writelines(f'{{"id": "row-{n}", "text": "call number {n}"}}\n' for n in ids)
            notes.write_text("")
            run = measure(command, weigh=True)
            yield (
                f"{size:,} ids, {name}: {run.seconds:.1f} s, the model saw "
                f"{sum(map(int, notes.read_text().split())):,} rows, driver "
                f"{run.driver_bytes / 1e9:.2f} GB, {run.all_bytes / 1e9:.2f} GB in all"
            )
            ids += range(size, size + _NEW_IDS)
        yield f"rows and their sum: {answers(output)}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale.sources", description=__doc__)
    parser.add_argument("--only", choices=["tars", "by_id"])
    parser.add_argument("--scale", type=float, default=1, help="multiplies each corpus's size")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        confine(Path(folder))
        os.environ["PATH"] += f":{ROOT}/.tools/bin"
        print(machine())
        for part, count in ((tars, 20_000), (by_id, 5_000_000)):
            if options.only in (None, part.__name__):
                for line in part(Path(folder), round(count * options.scale)):
                    print(line, flush=True)


if __name__ == "__main__":
    main()
