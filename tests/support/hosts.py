"""What a program that calls `shardwork.run` can see of its own process."""

import faulthandler
import logging
import os
import resource
import signal
import sys

PROGRESS = r"Executor: |Running .* on |[\d,]+/[\d,]+\+? rows|[A-Z][a-z ]+\.\.\.$"
"""The start of each line that a healthy run prints."""


def process_state():
    loggers = [logging.getLogger(name) for name in ("", "shardwork", "ray", "ray.data")]
    return {
        "loggers": {log.name: (log.level, log.propagate, log.handlers[:]) for log in loggers},
        "record factory": logging.getLogRecordFactory(),
        "signals": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "environment": dict(os.environ),
        "streams": (sys.stdin, sys.stdout, sys.stderr),
        "descriptors": sorted(os.listdir("/dev/fd")),
        "open files": resource.getrlimit(resource.RLIMIT_NOFILE),
        "hooks": (sys.excepthook, faulthandler.is_enabled()),
        "folder": os.getcwd(),
    }
