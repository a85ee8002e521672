"""Runs as many histories as fit in some time, or replays one: `python -m tests.simulation`."""

import argparse
import itertools
import sys
import time
from collections import Counter

from tests.simulation.history import check_history
from tests.simulation.sources import SOURCES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, help="Replay this history, and print all of it.")
    parser.add_argument("--first", type=int, default=0, help="The first seed.")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument(
        "--source", choices=SOURCES, help="The kind of input. Default: all in turn."
    )
    options = parser.parse_args()
    if options.seed is not None:
        check_history(options.seed, SOURCES.get(options.source), print_all=True)
        return 0
    deadline = time.monotonic() + 60 * options.minutes
    counts = Counter()
    for seed in itertools.count(options.first):
        if time.monotonic() > deadline:
            break
        try:
            history = check_history(
                seed, SOURCES[options.source or list(SOURCES)[seed % len(SOURCES)]]
            )
        except AssertionError as error:
            print(error, end="\n\n", flush=True)
            counts["failed"] += 1
        else:
            counts.update({history.kind: 1, history.SOURCE: 1, "runs": len(history.traces)})
        counts["histories"] += 1
    print(dict(counts))
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main())
