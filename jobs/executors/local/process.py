"""Starts a worker's process, in such a way that it cannot outlive the driver.

It is a new interpreter, and not one from `multiprocessing`, which would import an unguarded script
again, and refuses to start from a daemonic process.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing import Pipe
from typing import IO, Any
from weakref import WeakSet

# The child's standard input is a pipe that nothing writes to. When the driver ends, the kernel
# closes it and signals the child's process group, so even a call that holds the GIL is ended.
_PROGRAM = """
import sys
descriptors, sys.path[:] = sys.argv[1], sys.argv[2:]
del sys.argv[1:]
import fcntl, os, signal
lifeline = os.dup(0)
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
if hasattr(fcntl, "F_SETSIG"):
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
from shardwork.jobs.executors.local.child import main
main([int(descriptor) for descriptor in descriptors.split()])
"""

_lifelines = WeakSet[IO[bytes]]()


def _close_lifelines() -> None:
    """A fork of the driver would keep them open after the driver has ended."""
    for lifeline in _lifelines:
        lifeline.close()


os.register_at_fork(after_in_child=_close_lifelines)


class ChildProcess:
    """A running child, with the driver's ends of its connections."""

    def __init__(self, connections: int, threads: int, log: IO[Any]) -> None:
        pipes = [Pipe() for _ in range(connections)]
        self.connections = [ours for ours, _ in pipes]
        descriptors = [theirs.fileno() for _, theirs in pipes]
        arguments = [" ".join(map(str, descriptors)), *map(os.path.abspath, sys.path)]
        try:
            # In a session of its own, it leaves Ctrl-C to the driver.
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _PROGRAM, *arguments],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=descriptors,
                start_new_session=True,
                env={"OMP_NUM_THREADS": str(threads), **os.environ},
            )
        finally:
            for _, theirs in pipes:
                theirs.close()
        assert self._process.stdin
        _lifelines.add(self._process.stdin)
        self._reaper = threading.Thread(target=self._reap, daemon=True)
        self._reaper.start()

    def kill(self) -> None:
        self._process.kill()

    def wait(self) -> int:
        self._reaper.join()
        return self._process.returncode

    def _reap(self) -> None:
        """When the child ends, end what it has forked, which would keep its connections open."""
        self._process.wait()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        assert self._process.stdin
        self._process.stdin.close()
