"""Wrote the partitioned outputs beside it, once. It is kept to show how they were made.

They were run in /tmp/golden, from which the tests move them.
"""

import os
import shutil
from pathlib import Path

import shardwork

HERE, WORK = Path(__file__).parent, Path("/tmp/golden")
MTIME = 1_700_000_000
DAYS = ("day=2026-01-01", "day=a%20b", "loose")


def job(folder):
    return {
        "task": "predict",
        "input": {"uri": f"{folder}/in", "id": "id"},
        "output": {"uri": f"{folder}/out", "partition_by": ["day"]},
        "backend": {"class": "tests.support.models:Echo"},
        "resources": {"unit_rows": 2, "workers": 1},
        "limits": {"max_failure_rate": 1},
    }


def write_input(folder):
    for number, day in enumerate(DAYS):
        path = Path(folder, "in", day, "a.jsonl")
        path.parent.mkdir(parents=True)
        actions = enumerate(["", "raise", ""])
        path.write_text("".join(f'{{"id": "{number}-{n}", "do": "{do}"}}\n' for n, do in actions))
        os.utime(path, (MTIME, MTIME))


if __name__ == "__main__":
    for name, limit in (("complete", None), ("limited", 4)):
        write_input(WORK)
        shardwork.run(job(WORK), limit=limit)
        shutil.move(WORK / "out", HERE / name)
        shutil.rmtree(WORK)
