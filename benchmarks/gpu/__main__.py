"""Checks every CUDA path against transformers on random weights, and then races against it."""

import argparse
import sys
import traceback
import warnings
from contextlib import nullcontext

import torch
import transformers

from benchmarks.gpu import race
from benchmarks.gpu.checks import CHECKS, run_check
from benchmarks.gpu.pretend import pretend_gpu
from shardwork.inference.models.devices import open_gpu


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--pretend", action="store_true", help="only check, on a pretend GPU")
    parser.add_argument(
        "--whisper", nargs="*", choices=race.WHISPER_SIZES, default=["small", "turbo"]
    )
    parser.add_argument("--parakeet-layers", type=int, default=24, help="0 leaves it out")
    parser.add_argument("--clips", type=int, default=512)
    parser.add_argument(
        "--batches", type=int, nargs="+", default=[64, 128], help="to try on each side"
    )
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    if not (options.pretend or torch.cuda.is_available()):
        parser.error("torch has no GPU here. To run the checks without one, add --pretend.")

    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", module="transformers")
    open_gpu()
    device, failures = torch.device("cuda:0"), 0
    for name in CHECKS:
        try:
            with pretend_gpu() if options.pretend else nullcontext():
                run_check(name, device)
            print(f"ok      {name}", flush=True)
        except Exception:
            failures += 1
            print(f"FAILED  {name}\n{traceback.format_exc()}", flush=True)
    if not options.pretend:
        print(f"\nOn {torch.cuda.get_device_name()}, with torch {torch.__version__}:")
        field = race.Field(
            device, race.random_clips(options.clips), options.batches, options.rounds
        )
        for size in options.whisper:
            print(*race.whisper(field, size), sep="\n", flush=True)
        if options.parakeet_layers:
            print(*race.parakeet(field, options.parakeet_layers), sep="\n")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
