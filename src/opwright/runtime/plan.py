"""A plan for the CPU: its words, and the objects that they refer to."""

from __future__ import annotations

import array
import functools
from collections.abc import Callable, Sequence
from typing import Any

from opwright.backends.cpu import jit, launches, loading
from opwright.backends.cpu.target import host_target
from opwright.backends.device import Repetition
from opwright.compiler.pipeline import Lowered
from opwright.ir.nest import Buffer
from opwright.ir.nest_printer import spell_nest
from opwright.runtime import threads
from opwright.runtime.encode import WriteCheck, encode, with_writes
from opwright.runtime.native import runtime
from opwright.runtime.words import Header
from opwright.symbolic.size import active


class CpuPlan:
    def __init__(
        self,
        lowered: Lowered,
        form: Any,
        on_failure: Callable[..., Any],
        captured: Sequence[Any],
        flat_length: int | None,
        exchange: Any = None,  # if the operands and the results are another library's tensors
        check: WriteCheck | None = None,
        repetition: Repetition | None = None,
    ) -> None:
        self._lowered, self._threads, scope = lowered, threads.count(), active.get()
        self._schedule = launches.launches(lowered.nests, self._threads, flat_length)
        addresses = [each.ctypes.data for each in captured]
        words = encode(self._schedule, lowered, addresses, form, self._threads, flat_length, exchange, repetition)
        if check:
            words = with_writes(words, check, lowered.inputs - len(captured), captured)
        libraries = [call.library for step in self._schedule.steps for call in step.calls]
        filling = None
        if scope:
            from opwright.symbolic import program  # start-up does without it

            filling = program.filling(scope, words)
            words, on_failure = list(map(scope.value, words)), scope.with_values(on_failure)
        kept_alive = form, captured, check, libraries + self._schedule.spares
        self.words = array.array("q", words).tobytes()
        self.holder = self.words, b"", on_failure, kept_alive, filling, None  # see `Holder`
        self.direct = functools.partial(runtime().run, self.holder)  # a call without any Python

    def __call__(self, static: Any, out: Any, accumulate: bool, *operands: Any) -> Any:
        return self.direct(static, out, accumulate, *operands)

    @property
    def outline(self) -> list[int | str]:
        """The words that the executor reads, with each kernel's text for its address, so that no process differs."""
        words = array.array("q", self.words)
        calls = [call for step in self._schedule.steps for call in step.calls]
        texts = {call.library[loading.ENTRY]: call.scheduled.program.text for call in calls}
        return [texts.get(word, word) for word in words[: words[Header.ARRAYS_AT]]]

    def explain(self, code: bool) -> str:
        target, schedule = host_target(), self._schedule
        results = sum(buffer.nbytes for buffer in self._lowered.arrays.values())
        lines = [
            f"backend: cpu ({target.name}), {self._threads} threads",
            f"kernels: {len(schedule.steps)}",
            f"bytes allocated: {results} for results, {schedule.arena_bytes} for temporaries, "
            f"{schedule.scratch_bytes} for each thread's tiles",
        ]
        names: dict[Buffer, int] = {}
        for number, step in enumerate(schedule.steps):
            tile = " x ".join(f"{cut.tile} of {cut.extent}" for cut in step.tiling.cuts) or "everything"
            lines.append(f"kernel {number}: {step.tiling.blocks} blocks, in tiles of {tile}")
            for (scheduled, loops), _, _ in step.calls:
                lines.append(f"  {spell_nest(loops.nest, names)}; {scheduled.lanes} lanes along {loops.extents[-1]}")
                if code:
                    from opwright.backends.cpu import emit

                    lines += [scheduled.text, jit.assembly(emit.module_for(scheduled, target, loading.ENTRY), target)]
        return "\n".join(lines)
