"""The `submit` command: it sends a job to a Ray cluster, and follows its log."""

import json
import logging
import os
import shlex
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import requests

from shardwork.connectors import uris
from shardwork.connectors.errors import FatalError, SetupError, describe
from shardwork.jobs.deploy import packaging
from shardwork.jobs.deploy.job_export import ExportedJob
from shardwork.jobs.deploy.ray_version import OLDEST_RAY, is_too_old
from shardwork.jobs.monitoring.logs import printable

_JOB_FILE = "shardwork-job.yaml"
_MAX_POLL_SECONDS = 15
_REQUEST_SECONDS = 60
_OUTAGE_SECONDS = 120
_ENDED = ("SUCCEEDED", "FAILED", "STOPPED")


class SubmittedJob:
    """A job on a Ray cluster, driven through the Jobs API at `address`."""

    def __init__(self, address: str) -> None:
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
        self._url = address.rstrip("/")
        with self._translate_errors():
            token = _token()
            # Any release of Ray's client sends this header as it is. With None it sends none.
            self._headers: dict[str, Any] = {"Authorization": token and f"Bearer {token}"}
            version = str(self._get("version")["ray_version"])
            if is_too_old(version):
                raise SetupError(
                    f"{self.address} runs Ray {version}, and Shardwork needs {OLDEST_RAY} or "
                    "later. Upgrade the cluster's Ray, or submit to another cluster."
                )
            from ray.job_submission import JobSubmissionClient

            self._client: Any = _within(
                _REQUEST_SECONDS,
                lambda: JobSubmissionClient(self._url, headers=dict(self._headers)),
            )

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
            Path(folder, _JOB_FILE).write_text(exported.text)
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
        summary = None
        lines_shown = 0
        began = last_reply = time.monotonic()
        while True:
            try:
                info = self._get(f"jobs/{self.id}")
                log = self._get(f"jobs/{self.id}/logs")["logs"]
                has_ended = info["status"] in _ENDED
            except (OSError, KeyError, SetupError) as error:
                if time.monotonic() - last_reply > _OUTAGE_SECONDS:
                    raise FatalError(
                        f"The cluster no longer answers for {self.id}. If its head was lost, "
                        f"submit the job again, and it resumes. {_reason(error)[:300]}"
                    ) from error
            else:
                last_reply = time.monotonic()
                *lines, unfinished_line = log.split("\n")
                if unfinished_line and has_ended:
                    lines.append(unfinished_line)
                for line in lines[lines_shown:]:
                    if found := _summary_in(line):
                        summary = found
                    else:
                        print(printable(line.expandtabs()), file=sys.stderr, flush=True)
                lines_shown = max(lines_shown, len(lines))
                if has_ended:
                    return self._exit_status(info, summary), summary
            # Each poll fetches the whole log.
            time.sleep(min(1 + (time.monotonic() - began) / 60, _MAX_POLL_SECONDS))

    def _exit_status(self, info: dict[str, Any], summary: dict[str, Any] | None) -> int:
        if info["status"] == "SUCCEEDED":
            return 0
        if summary and info.get("driver_exit_code") in (1, 2, 3):
            return int(info["driver_exit_code"])
        first, _, rest = (info.get("message") or "").strip().partition("\n")
        reason = first if "last available logs" in first else f"{first} {rest[-500:]}"
        raise FatalError(f"The job {self.id} ended as {info['status']}. {reason}")

    def _get(self, path: str) -> dict[str, Any]:
        """Ask the Jobs REST API. Ray's client has no timeout, and does not tell the version."""
        url = f"{self._url}/api/{path}"
        try:
            reply = requests.get(url, headers=self._headers, timeout=_REQUEST_SECONDS)
        except requests.ConnectionError as error:
            raise ConnectionError(f"Failed to connect to Ray at {self.address}.") from error
        if reply.status_code in (401, 403):
            raise self._needs_token()
        reply.raise_for_status()
        return dict(reply.json())

    def _needs_token(self) -> SetupError:
        return SetupError(
            f"{self.address} needs its token. Run `ray get-auth-token` on the head, and put it "
            "in RAY_AUTH_TOKEN or ~/.ray/auth_token here."
        )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        from ray.exceptions import AuthenticationError

        try:
            yield
        except AuthenticationError as error:
            raise self._needs_token() from error
        except (OSError, RuntimeError, ValueError, KeyError, TypeError) as error:
            reason = _reason(error)[:600]
            raise SetupError(f"The job was not submitted to {self.address}. {reason}") from error


def _token() -> str | None:
    """Ray's token, from the places that Ray documents. Its releases differ in when they look."""
    if os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled":
        return None
    token = os.environ.get("RAY_AUTH_TOKEN", "")
    default = Path.home() / ".ray/auth_token"
    if not token and (path := os.environ.get("RAY_AUTH_TOKEN_PATH")):
        token = Path(path).read_text()
    elif not token and default.exists():
        token = default.read_text()
    if len(token.split()) > 1:
        # The HTTP library's own error would print it.
        raise SetupError("Ray's token has a space or a line break in it. Copy it again.")
    return token.strip() or None


def _within(seconds: float, call: Callable[[], Any]) -> Any:
    """Return the result of a call that has no timeout of its own, or raise TimeoutError."""
    result: Future[Any] = Future()

    def run() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result.result(seconds)


def _reason(error: Exception) -> str:
    return uris.redact(describe(error))


def _summary_in(line: str) -> dict[str, Any] | None:
    """Parse a log line, if it is the summary that `run --json` prints."""
    if line.startswith('{"output": '):
        with suppress(ValueError):
            return dict(json.loads(line))
    return None
