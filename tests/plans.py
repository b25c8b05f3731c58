"""What the compiler decides for a call, as plain records. No kernel is compiled or run.

Tests of decisions know the compiler only through this file, so a change of its IR is a change here alone.
"""

import functools
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pytest

import opwright as ow
from opwright.backends.cpu import counting, emit, launches, tiled
from opwright.backends.cpu.target import Target
from opwright.dispatch.entry import forget_plans
from opwright.interop.numpy import NUMPY
from opwright.maths.scalar import walk

_X86 = "x86_64-unknown-linux-gnu"
AVX512 = Target("avx512", 64, _X86, "znver4", "+avx512bf16,+avx512vbmi2")
AVX2 = Target("avx2", 32, _X86, "x86-64-v3", "")
THREADS = 4


@dataclass
class Loop:
    """A nest of loops, as it is scheduled."""

    kind: str  # store, reduce, scatter, require or compact
    extents: tuple  # outermost first; the last is on the lanes, and unrolled axes are left out
    lanes: int
    unrolled: int  # copies of the body
    vectors: int  # in a step of the main loop; 0 if one masked loop does everything
    fixed_row: int  # the extent of the last axis, if it is compiled in
    batched: int  # the extent of a second axis that takes a turn on the lanes, or 0
    reads: list  # the step of each stream along the lanes, in elements: None if it is far, "index" if it is gathered
    writes: list
    staged: int  # streams that are transposed block by block
    checks: int
    ends_early: bool
    may_bypass_cache: bool
    prefetches_rows: bool
    read_bytes: int  # by which it decides whether to prefetch its streams
    ops: Counter = field(repr=False)  # of the elementwise ops in one copy of the body
    identity: str = field(repr=False)  # equal for loops that share their machine code
    emit: Callable = field(repr=False, compare=False)

    @functools.cached_property
    def code(self):
        """In LLVM's IR, before LLVM has changed anything."""
        return str(self.emit())

    def count(self, pattern):
        """How many instructions match."""
        return sum(bool(re.search(pattern, line)) for line in self.code.splitlines() if line.startswith(" "))


@dataclass
class Kernel:
    """Loops that take turns on each tile."""

    loops: list
    tiles: dict  # the size of a tile for the extent of each axis that is cut
    blocks: int  # which the threads share


@dataclass
class Plan:
    kernels: list = field(default_factory=list)
    temporary_bytes: int = 0
    tile_bytes: int = 0  # for each thread
    host_calls: int = 0  # such as NumPy's matrix product
    result_strides: list = field(default_factory=list)  # in elements
    loaded: set = field(default_factory=set, repr=False)  # the identities of all its code, even for other sizes

    @property
    def loops(self):
        return [loop for kernel in self.kernels for loop in kernel.loops]

    @property
    def loop(self):
        assert len(self.loops) == 1, self.kinds
        return self.loops[0]

    @property
    def kinds(self):
        """Of each kernel's loops."""
        return [" ".join(loop.kind for loop in kernel.loops) for kernel in self.kernels]

    @property
    def ops(self):
        return sum([loop.ops for loop in self.loops], Counter())


def _loop(call, target):
    program, loops = call.scheduled
    steps = ["index" if stream.indirect else stream.step for stream in program.streams]
    _, streamed_bytes, read_bytes, is_far = call.arguments[len(loops.extents) :][:4]
    return Loop(
        kind=program.effect.kind,
        extents=tuple(loops.extents),
        lanes=program.lanes,
        unrolled=len(program.copies),
        vectors=program.registers,
        fixed_row=program.row,
        batched=loops.extents[program.second_axis] if program.second_axis >= 0 else 0,
        reads=steps[: len(loops.reads)],
        writes=steps[len(loops.reads) :],
        staged=sum(stream.is_staged for stream in program.streams),
        checks=sum([len(copy.faults) for copy in program.copies[:1]]),
        ends_early=program.ends_early,
        may_bypass_cache=bool(streamed_bytes.constant or streamed_bytes.terms),
        prefetches_rows=bool(is_far.constant),
        read_bytes=read_bytes.constant,
        ops=Counter(
            str(value.attr) for copy in program.copies[:1] for value in walk(copy.values) if value.op == "call"
        ),
        identity=program.text,
        emit=lambda: emit.module_for(program, target, "loop"),
    )


class _Stub:
    """Stands for a plan, and stops the call that tries to run it."""

    class Stopped(Exception):
        pass

    def __call__(self, *arguments):
        raise self.Stopped

    def explain(self, code):
        return ""


def plan_of(function, *arguments, target=AVX2, traced=True):
    """The plan of `function(*arguments)` on a fixed CPU.

    Without `traced`, it is that of the first op that the function calls, which may then have `out` or be `argwhere`.
    """
    plan = Plan()

    def record(work):
        planned = launches.launches(work.lowered.nests, THREADS, work.flat_length)
        for tiling, calls in planned.steps:
            tiles = {cut.extent: cut.tile for cut in tiling.cuts if cut.tile < cut.extent}
            plan.kernels.append(Kernel([_loop(call, target) for call in calls], tiles, tiling.blocks))
        plan.temporary_bytes += planned.arena_bytes
        plan.tile_bytes = max(plan.tile_bytes, planned.scratch_bytes)
        plan.result_strides = [tuple(s // b.dtype.itemsize for s in b.strides) for b in work.lowered.arrays.values()]
        return _Stub()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(NUMPY, "plan", record)
        patch.setattr(launches, "compiled", lambda program: plan.loaded.add(program.text))
        patch.setattr(tiled, "_merge_program", tiled._merge_program.__wrapped__)  # its cache is for the real CPU
        for module in tiled, counting:
            patch.setattr(module, "host_target", lambda: target)
        if traced:
            plan.host_calls = ow.explain(function, *arguments).count("from Python")
        else:
            forget_plans()
            try:
                with pytest.raises(_Stub.Stopped):
                    function(*arguments)
            finally:
                forget_plans()  # the op has kept the stub
    return plan


def floats(*shape):
    """Its pages are never touched, so it may be large."""
    return np.empty(shape, np.float32)


def indices(*shape):
    return np.empty(shape, np.int64)
