"""What `plan` says that a job will take, beside what it then takes as a whole process."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tests.support.loopback import DATA, confine
from tests.support.servers import free_port, serving

_QUOTA = 40


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        confine(scratch := Path(folder))
        records, port = scratch / "records.jsonl", free_port()
        records.write_text("".join(json.dumps({"id": row}) + "\n" for row in range(1600)))
        server = [
            sys.executable,
            Path(__file__).with_name("counting_server.py"),
            str(port),
            str(_QUOTA),
            "",
        ]
        print("| Job | Estimate | Range | Real | Real over estimate |\n|---|---|---|---|---|")
        speech = {"task": "transcribe", "input": str(DATA / "speech")}
        _measure(
            "128 clips, whisper-tiny",
            speech | {"backend": {"model": "openai/whisper-tiny"}},
            scratch,
        )
        _measure("48 photos, DETR", {"task": "detect", "input": str(DATA / "detection")}, scratch)
        with serving(server, port) as url:
            for title, rate, sample in (
                ("stated", {"requests_per_second": _QUOTA}, 32),
                ("`auto`", "auto", 32),
                ("`auto`, `--sample 500`", "auto", 500),
            ):
                backend = {"type": "http", "url": url, "rate": rate}
                job = {"task": "predict", "input": str(records), "backend": backend}
                _measure(f"1,600 records at {_QUOTA} a second, {title}", job, scratch, sample)


def _measure(title: str, job: dict[str, Any], scratch: Path, sample: int = 32) -> None:
    path = scratch / "job.yaml"
    path.write_text(json.dumps(job | {"output": tempfile.mkdtemp(dir=scratch)}))

    def command(name: str, *more: str) -> Any:
        given = [sys.executable, "-m", "shardwork", name, path, "--json", *more]
        return json.loads(
            subprocess.run(given, stdout=subprocess.PIPE, check=True, timeout=1800).stdout
        )

    low, expected, high = command("plan", f"--sample={sample}")["seconds"].values()
    began = time.perf_counter()
    if not command("run")["complete"]:
        sys.exit(f"{title} did not end.")
    real = time.perf_counter() - began
    told = f"{expected:.0f} s | {low:.0f} to {high:.0f} s"
    print(f"| {title} | {told} | {real:.0f} s | **{real / expected:.2f}** |", flush=True)


if __name__ == "__main__":
    main()
