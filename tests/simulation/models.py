"""A model, a `clean` function and an endpoint, which fail on some rows and for other reasons."""

import asyncio
import json
from dataclasses import dataclass

import pyarrow as pa
from yarl import URL

from shardwork.connectors.endpoints.calls import CallError
from shardwork.connectors.endpoints.http import HttpClient, HttpReply
from shardwork.jobs.worker import watchdog
from tests.simulation.store import PAGE

MODEL_FAULTS = {
    "raise": "model_error",
    "segfault": "worker_crash",
    "kill": "worker_crash",
    "hang": "timeout",
    "oom": "unavailable",
    "break": "model_error",
}
"""What a bad row does to a model, and the cause that it must be written with."""
CLEAN_FAULTS = {f"clean {fault}": MODEL_FAULTS[fault] for fault in ("raise", "hang", "segfault")}
ENDPOINT_FAULTS = {"400": "rejected", "404": "rejected", "429": "unavailable", "500": "unavailable"}
ENDPOINT_OUTAGES = ("503", "404", "429", "page", "reset", "cut short", "empty")
ACTIONS = ["good", *MODEL_FAULTS, *CLEAN_FAULTS]
"""A recording's length tells which."""


@dataclass
class Weather:
    """What goes wrong in one run, through no fault of any row."""

    machine: object
    chance: object
    wear: tuple[str, int] | None = None
    """How a worker wears out, and after how many rows."""
    outage: tuple[str, int, float] | None = None
    """How the model or endpoint fails, from which call on, and for how long."""
    bad_loads: tuple[str, ...] = ()
    """What happens at the first loads of the model."""
    failure_rate: float = 0
    calls: int = 0
    outage_ends: float | None = None

    def current_outage(self):
        self.calls += 1
        if not self.outage or self.calls < self.outage[1]:
            return None
        if self.outage_ends is None:
            self.outage_ends = self.machine.now + self.outage[2]
        return self.outage[0] if self.machine.now < self.outage_ends else None


weather = None
"""That of the current run."""


def _do(action):
    match action:
        case "raise" | "break":
            raise ValueError("no")
        case "oom":
            raise MemoryError
        case "segfault":
            weather.machine.segfault()
        case "hang":
            weather.machine.hang()
        case "kill":
            watchdog._exit(1)


class Model:
    """For records and recordings. Its answer names the row, so that a mix-up shows."""

    columns = pa.schema([("answer", pa.string())])

    def __init__(self):
        self.rows, self.is_broken = 0, False
        weather.machine.sleep(1)
        if weather.bad_loads:
            action, *weather.bad_loads = weather.bad_loads
            _do(action)

    def __call__(self, batch):
        weather.machine.sleep(0.01)
        _do("raise" if self.is_broken else weather.current_outage())
        if weather.wear and self.rows >= weather.wear[1]:
            _do(weather.wear[0])
        self.rows += len(batch)
        return list(map(self._answer, batch))

    def _answer(self, item):
        if isinstance(item, dict):
            action, answer = item["do"], {"answer": item["id"]}
        else:
            number, action = divmod(len(item), len(ACTIONS))
            action = ACTIONS[action]
            answer = {"answer": str(number), "text": action}
        self.is_broken = action == "break"
        _do(action)
        return answer


def clean(text):
    if text in CLEAN_FAULTS:
        _do(text.removeprefix("clean "))
    return text


class Client(HttpClient):
    """The real client, but for its socket."""

    def __init__(self):
        self.secrets, self._max_bytes, self._url = [], 1 << 20, URL("http://endpoint")

    async def post(self, call, extra_headers):
        record = json.loads(call.body)
        action = weather.current_outage() or record["do"]
        if weather.chance.random() < weather.failure_rate:
            action = weather.chance.choice(["503", "reset", "cut short", "429"])
        await asyncio.sleep(weather.chance.uniform(0.01, 0.1))
        if action == "reset":
            raise CallError("unavailable", "The connection was reset.")
        body = json.dumps({"answer": record["id"]}).encode()
        weather.machine.billed += action == "good"
        if action.isdigit():
            body = b'{"error": "no"}'
        body = {"page": PAGE, "cut short": body[:-4], "empty": b""}.get(action, body)
        headers = {} if action == "cut short" else {"content-length": str(len(body))}
        return HttpReply(int(action) if action.isdigit() else 200, headers, body, self._url)

    async def close(self):
        pass
