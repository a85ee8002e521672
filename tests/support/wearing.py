"""Classes and `clean` functions that fail for reasons other than the row that they are given."""

import ctypes
import os
import re
import signal
import time
from pathlib import Path

from tests.support.models import Echo, Listener


class WearsOut(Echo):
    """After so many rows, every call fails in the given way until the process is restarted."""

    def __init__(self, how, rows, **options):
        super().__init__(**options)
        self.how, self.rows_left = how, rows

    def __call__(self, batch):
        if self.rows_left <= 0:
            self.answer({"do": self.how})
        self.rows_left -= len(batch)
        return super().__call__(batch)


class BrokenByARow(Echo):
    """Once a row has made it raise, it raises on all."""

    is_broken = False

    def answer(self, record):
        self.is_broken = self.is_broken or record["do"] == "raise"
        return super().answer({"do": "raise"} if self.is_broken else record)


class NeedsAService(Echo):
    """Its service is down for a while from row `down_at` on. `clock` is a file."""

    def __init__(self, clock, down_at, seconds):
        super().__init__()
        self.clock, self.down_at, self.down_for = Path(clock), down_at, seconds

    def answer(self, record):
        if record["id"] == self.down_at and not self.clock.exists():
            self.clock.write_text(str(time.time() + self.down_for))
        if self.clock.exists() and time.time() < float(self.clock.read_text()):
            raise ConnectionError("the service is down")
        return super().answer(record)


class HangsOnRestart(Echo):
    """Dies on its first call, and then hangs in its next `hangs` loads."""

    def __init__(self, loads, hangs):
        super().__init__()
        with open(loads, "a") as file:
            self.load = file.tell()
            file.write("x")
        if 0 < self.load <= hangs:
            time.sleep(1000)

    def __call__(self, batch):
        if not self.load:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__call__(batch)


class Timer(Listener):
    """Its transcript is the recording's length in tenths of a second."""

    def __call__(self, batch):
        return [{"text": str(len(item) // 1600)} for item in batch]


def fragile_clean(text):
    if text == "2":
        re.match(r"(a+)+$", "a" * 64 + "b")  # holds the GIL
    if text == "3":
        ctypes.string_at(0)
    if text == "4":
        raise ValueError("no")
    return f"<{text}>"


def broken_clean(text):
    raise ValueError("no word list")


def sleepy_clean(text):
    time.sleep(1000 * (text == "2"))
    return text
