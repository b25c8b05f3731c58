"""A plan for the CPU: its words, and the objects that they refer to."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from opwright.backends.cpu import jit, launches, loading
from opwright.backends.cpu.target import host_target
from opwright.compiler.nest import Buffer
from opwright.compiler.pipeline import Lowered
from opwright.compiler.printer import spell_nest
from opwright.runtime import threads
from opwright.runtime.encode import encode
from opwright.runtime.native import runtime


class CpuPlan:
    def __init__(
        self,
        lowered: Lowered,
        form: Any,
        on_failure: Callable[..., Any],
        captured: Sequence[Any],
        flat_length: int | None,
        exchange: Any = None,  # if the operands and the results are another library's tensors
    ) -> None:
        self._lowered, self._on_failure, self._threads = lowered, on_failure, threads.count()
        self._work = launches.launches(lowered.nests, self._threads, flat_length)
        addresses = [array.ctypes.data for array in captured]
        self._words = encode(self._work, lowered, addresses, form, self._threads, flat_length, exchange)
        libraries = [call.library for step in self._work.steps for call in step.calls]
        self._kept_alive = (form, captured, libraries + self._work.spares)
        self.direct = functools.partial(runtime().run, self.holder(b""))  # a call without any Python

    def holder(self, key: bytes) -> tuple[Any, ...]:
        """What the generated code runs; see `words.Plan`."""
        return self._words, key, self._on_failure, self._kept_alive

    def __call__(self, static: Any, out: Any, accumulate: bool, *operands: Any) -> Any:
        return self.direct(static, out, accumulate, *operands)

    def explain(self, code: bool) -> str:
        target, work = host_target(), self._work
        results = sum(buffer.nbytes for buffer in self._lowered.arrays.values())
        lines = [
            f"backend: cpu ({target.name}), {self._threads} threads",
            f"kernels: {len(work.steps)}",
            f"bytes allocated: {results} for results, {work.arena_bytes} for temporaries, "
            f"{work.scratch_bytes} for each thread's tiles",
        ]
        names: dict[Buffer, int] = {}
        for number, step in enumerate(work.steps):
            tile = " x ".join(f"{cut.tile} of {cut.extent}" for cut in step.tiling.cuts) or "everything"
            lines.append(f"kernel {number}: {step.tiling.blocks} blocks, in tiles of {tile}")
            for (program, loops), _, _ in step.calls:
                lines.append(f"  {spell_nest(loops.nest, names)}; {program.lanes} lanes along {loops.extents[-1]}")
                if code:
                    from opwright.backends.cpu import emit

                    lines += [program.text, jit.assembly(emit.module_for(program, target, loading.ENTRY), target)]
        return "\n".join(lines)
