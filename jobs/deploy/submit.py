"""The `submit` command: it sends a job to a Ray cluster, and follows its log."""

import json
import logging
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from shardwork.connectors import uris
from shardwork.connectors.errors import FatalError, SetupError, describe, needs_extra
from shardwork.jobs.deploy import packaging
from shardwork.jobs.deploy.job_export import ExportedJob
from shardwork.jobs.monitoring.logs import printable

_JOB_FILE = "shardwork-job.yaml"
_MAX_POLL_SECONDS = 15
_REQUEST_SECONDS = 60
_OUTAGE_SECONDS = 120


class SubmittedJob:
    """A job on a Ray cluster, driven through the Jobs API at `address`."""

    def __init__(self, address: str) -> None:
        with needs_extra("cluster", "shardwork submit"):
            import ray.dashboard.optional_deps  # noqa: F401
            from ray.job_submission import JobSubmissionClient
        if uris.scheme(address) not in ("http", "https"):
            raise SetupError(
                "--address must be the dashboard's URL, such as http://127.0.0.1:8265."
            )
        logging.disable(logging.INFO)
        # Ray lets these win over an address that it is given.
        for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
            os.environ.pop(name, None)
        self.address = uris.redact(address)
        self.id = ""
        with self._translate_errors():
            self._client: Any = JobSubmissionClient(address.rstrip("/"))

    def send(
        self,
        exported: ExportedJob,
        flags: Sequence[str],
        include: Sequence[str],
        env: Sequence[str],
    ) -> None:
        """Upload the job with its code, and start it.

        `flags` are for `run`. `env` names variables of this process to pass on.
        """
        if unset := [name for name in env if name not in os.environ]:
            raise SetupError(f"--env {unset[0]} is not set here. Give its name, not its value.")
        job = exported.job
        files = [packaging.included_path("--include", name) for name in include]
        files += [
            packaging.included_path("container.include", name) for name in job.container.include
        ]
        with tempfile.TemporaryDirectory() as folder, self._translate_errors():
            for file in (*packaging.python_files(job), *files):
                packaging.copy(file, folder / file)
            packaging.copy_shardwork(Path(folder, "shardwork"))
            Path(folder, _JOB_FILE).write_text(yaml.safe_dump(exported.settings, sort_keys=False))
            self.id = self._client.submit_job(
                entrypoint=shlex.join(["python", "-m", "shardwork", "run", _JOB_FILE, *flags]),
                runtime_env={"working_dir": folder, "env_vars": {n: os.environ[n] for n in env}},
                metadata={"shardwork_output": uris.display(job.output)},
            )

    @property
    def how_to_follow(self) -> str:
        """The commands that follow and stop the job."""
        target = f"--address {shlex.quote(self.address)} {self.id}"
        return f"Follow it:  ray job logs --follow {target}\nStop it:    ray job stop {target}"

    def follow(self) -> tuple[int, dict[str, Any] | None]:
        """Copy the job's log to stderr. Return its exit status, and its summary if it made one."""
        # Ray's client would wait forever on a head that stops responding.
        self._client._do_request = partial(self._client._do_request, timeout=_REQUEST_SECONDS)
        summary = None
        lines_shown = 0
        began = last_reply = time.monotonic()
        while True:
            try:
                info = self._client.get_job_info(self.id)
                log = self._client.get_job_logs(self.id)
            except (OSError, RuntimeError) as error:
                if time.monotonic() - last_reply > _OUTAGE_SECONDS:
                    raise FatalError(
                        f"The cluster no longer answers for {self.id}. If its head was lost, "
                        f"submit the job again, and it resumes. {describe(error)[:300]}"
                    ) from error
            else:
                last_reply = time.monotonic()
                *lines, unfinished_line = log.split("\n")
                if unfinished_line and info.status.is_terminal():
                    lines.append(unfinished_line)
                for line in lines[lines_shown:]:
                    if found := _summary_in(line):
                        summary = found
                    else:
                        print(printable(line.expandtabs()), file=sys.stderr, flush=True)
                lines_shown = max(lines_shown, len(lines))
                if info.status.is_terminal():
                    return self._exit_status(info, summary), summary
            # Each poll fetches the whole log.
            time.sleep(min(1 + (time.monotonic() - began) / 60, _MAX_POLL_SECONDS))

    def _exit_status(self, info: Any, summary: dict[str, Any] | None) -> int:
        if info.status == "SUCCEEDED":
            return 0
        if summary and info.driver_exit_code in (1, 2, 3):
            return int(info.driver_exit_code)
        first, _, rest = (info.message or "").strip().partition("\n")
        reason = first if "last available logs" in first else f"{first} {rest[-500:]}"
        raise FatalError(f"The job {self.id} ended as {info.status}. {reason}")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        from ray.exceptions import AuthenticationError

        try:
            yield
        except AuthenticationError as error:
            raise SetupError(
                f"{self.address} needs its token. Run `ray get-auth-token` on the head, and put it "
                "in RAY_AUTH_TOKEN or ~/.ray/auth_token here. For a cluster with none, set "
                "RAY_AUTH_MODE=disabled."
            ) from error
        except (OSError, RuntimeError, ValueError, KeyError) as error:
            reason = uris.redact(describe(error))[:600]
            raise SetupError(f"The job was not submitted to {self.address}. {reason}") from error


def _summary_in(line: str) -> dict[str, Any] | None:
    """Parse a log line, if it is the summary that `run --json` prints."""
    if line.startswith('{"output": '):
        with suppress(ValueError):
            return dict(json.loads(line))
    return None
