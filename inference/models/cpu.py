"""What this machine's CPU can multiply quickly, found without importing torch."""

import platform
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

Precision = Literal["float32", "float16", "bfloat16", "int8"]
"""With `int8`, linear layers multiply integers, and all else is float32."""


class Cpu(NamedTuple):
    """The best instructions that a CPU has for each precision, or None."""

    int8: Literal["AMX", "VNNI", "AVX2"] | None = None
    bfloat16: Literal["AMX", "AVX-512"] | None = None

    @classmethod
    def with_flags(cls, flags: set[str]) -> "Cpu":
        """From the flags of /proc/cpuinfo."""
        if {"amx_int8", "amx_bf16"} <= flags:
            return cls("AMX", "AMX")
        if flags & {"avx512_vnni", "avx_vnni"}:
            return cls("VNNI", "AVX-512" if "avx512_bf16" in flags else None)
        return cls("AVX2" if "avx2" in flags else None)

    def describe(self, precision: str) -> str:
        """Such as `int8, with AMX`."""
        if instructions := self._asdict().get(precision):
            return f"{precision}, with {instructions}"
        return precision + ("" if precision == "float32" else ", which this CPU has to emulate")


@cache
def this_cpu() -> Cpu:
    return Cpu.with_flags(set(_cpuinfo("flags").split()))


def cpu_name() -> str:
    return _cpuinfo("model name") or platform.processor()


def _cpuinfo(key: str) -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return next((line.partition(":")[2].strip() for line in lines if line.startswith(key)), "")
    return ""
