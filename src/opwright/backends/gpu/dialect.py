"""The few ways in which CUDA C and OpenCL C differ. Kernels are written in the names that these define."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from opwright import dtypes
from opwright.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, DType

_OPENCL_TYPES = {
    "i8": "char", "i16": "short", "i32": "int", "i64": "long", "u8": "uchar", "u16": "ushort", "u32": "uint",
    "u64": "ulong", "f32": "float", "f64": "double",
}  # fmt: skip
_CUDA_TYPES = {
    "i8": "signed char", "i16": "short", "i32": "int", "i64": "long long", "u8": "unsigned char",
    "u16": "unsigned short", "u32": "unsigned", "u64": "unsigned long long", "f32": "float", "f64": "double",
}  # fmt: skip


def type_name(dtype: DType) -> str:
    """Half types are held as their bits; nothing computes with them."""
    if dtype is BOOL:
        return "bool"
    return "u16" if dtype.is_half else f"{dtype.name[0]}{dtype.bits}"


def stored_name(dtype: DType) -> str:
    return type_name(dtypes.UINT8 if dtype is BOOL else dtype)


@dataclass(frozen=True, eq=False)
class Dialect:
    types: Mapping[str, str]
    macros: Mapping[str, str]
    header: str
    reinterpreter: str  # the function that reads bits as the type {0}
    conversions: Mapping[tuple[DType, DType], str]  # those of half types that the device has

    def prelude(self, body: str) -> str:
        """A device without float64 rejects its very name, so only what `body` uses is defined."""
        has_float64 = re.search(r"\b(as_)?f64\b", body)
        used = {name: spelling for name, spelling in self.types.items() if name != "f64" or has_float64}
        lines = [f"typedef {spelling} {name};" for name, spelling in used.items()]
        lines += [f"#define as_{name} {self.reinterpreter.format(spelling)}" for name, spelling in used.items()]
        lines += [f"#define {name} {text}" for name, text in self.macros.items()]
        return "\n".join([*lines, self.header])


_FLOAT16_CONVERSIONS = {(FLOAT16, FLOAT32): "widen_half", (FLOAT32, FLOAT16): "round_half"}

CUDA = Dialect(
    _CUDA_TYPES,
    {
        "KERNEL(threads, resident)": 'extern "C" __global__ __launch_bounds__(threads, resident) void',
        "FUNCTION": "static __device__ __forceinline__",
        "GLOBAL": "",
        "SHARED": "__shared__",
        "TABLE": "static __device__ const",
        "ALIGNED(bytes)": "__align__(bytes)",
        "BUFFER(name)": "char* name",
        "LOCATE(name)": "",
        "WORDS(count)": "const __grid_constant__ Words<count> words",
        "WORD(position)": "words.at[position]",
        "THREAD": "threadIdx.x",
        "GROUP": "blockIdx.x",
        "BARRIER": "__syncthreads()",
        "BARRIER_AMONG(threads)": "if ((threads) > 32) __syncthreads(); else __syncwarp()",
        "popcount": "__popc",
    },
    "template <int count> struct Words { i64 at[count]; };\n"
    "template <class To, class From> FUNCTION To reinterpret(From x) { To y; memcpy(&y, &x, sizeof y); return y; }\n"
    'FUNCTION f32 widen_half(u16 x) { f32 y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }\n'
    'FUNCTION u16 round_half(f32 x) { u16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }\n'
    'FUNCTION u16 round_bfloat(f32 x) { u16 y; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }',
    "reinterpret<{0}>",
    {**_FLOAT16_CONVERSIONS, (FLOAT32, BFLOAT16): "round_bfloat"},
)
CUDA_BEFORE_AMPERE = replace(CUDA, conversions=_FLOAT16_CONVERSIONS)

OPENCL = Dialect(
    _OPENCL_TYPES,
    {
        "KERNEL(threads, resident)": "__kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void",
        "FUNCTION": "static inline",
        "GLOBAL": "__global",
        "SHARED": "__local",
        "TABLE": "__constant",
        "ALIGNED(bytes)": "__attribute__((aligned(bytes)))",
        "BUFFER(name)": "__global char* name, i64 name##_offset",
        "LOCATE(name)": "name += name##_offset",
        "WORDS(count)": "__constant i64* words",
        "WORD(position)": "words[position]",
        "THREAD": "get_local_id(0)",
        "GROUP": "get_group_id(0)",
        "BARRIER": "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)",
        "BARRIER_AMONG(threads)": "BARRIER",
    },
    "#pragma OPENCL FP_CONTRACT OFF",
    "as_{0}",
    {},
)
