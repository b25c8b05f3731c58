"""The instruction set that kernels are compiled for."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass

import llvmlite.binding as llvm

LINE = 64  # bytes in a cache line
_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq")


@dataclass(frozen=True)
class Target:
    name: str  # "avx512", "avx2" or "generic"
    vector_bytes: int
    triple: str
    cpu: str
    features: str

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_fma(self) -> bool:
        """Without the instruction, `fma` is a call for each lane."""
        return self.name != "generic" or not self.is_x86


@functools.cache
def host_target() -> Target:
    """The best that this CPU runs, or less if OPWRIGHT_CPU asks for it."""
    limit = os.environ.get("OPWRIGHT_CPU", "")
    if limit not in ("", "avx512", "avx2", "generic"):
        raise ValueError(f"OPWRIGHT_CPU is {limit!r}; set it to 'avx2' or 'generic', or leave it unset")
    triple = llvm.get_process_triple()
    has = llvm.get_host_cpu_features()

    def enabled(features: tuple[str, ...]) -> str:
        return ",".join(f"+{feature}" for feature in features)

    if limit in ("", "avx512") and all(map(has.get, _AVX512)):
        return Target("avx512", 64, triple, llvm.get_host_cpu_name(), has.flatten())
    if limit != "generic" and all(map(has.get, _AVX2)):
        return Target("avx2", 32, triple, "x86-64-v3", enabled(_AVX2))
    return Target("generic", 16, triple, "generic", "")
