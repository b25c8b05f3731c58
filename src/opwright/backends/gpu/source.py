"""The text of one kernel, and the arguments that it is launched with."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from opwright.backends.gpu.dialect import Dialect
from opwright.dtypes import DType
from opwright.ir.nest import Buffer

ENTRY = "run"
THREADS = 256  # in a group
FULL = 1 << 18  # threads that keep a large GPU busy; fixed, so that no result depends on the model
# Room for this many groups at once caps the registers; more groups would spill, and fewer hide too little latency.
_RESIDENT = 4

# 64-bit division is several times slower, and most positions are small.
_DIVIDE = "FUNCTION i64 divide(i64 a, i64 b) { return (a | b) >> 32 ? a / b : (u32)a / (u32)b; }"


class GpuKernel(NamedTuple):
    """A kernel's text, and how it is launched. It takes the buffers, the bits of the numbers, and the words."""

    text: str
    groups: int
    threads: int
    buffers: list[Buffer]
    numbers: list[tuple[Buffer, DType]]  # inputs that arrive as Python numbers, and the type to pass
    words: list[int]
    summary: str


class Source:
    """No size appears in the text; sizes are words, so that one compiled kernel serves them all."""

    def __init__(self, dialect: Dialect, threads: int = THREADS, resident: int = _RESIDENT) -> None:
        self.dialect, self.threads, self._resident = dialect, threads, resident
        self._lines: list[str] = []
        self._depth = 1
        self._serials = itertools.count()
        self._globals: dict[str, str] = {}
        self._buffers: dict[Buffer, str] = {}
        self._numbers: dict[tuple[Buffer, DType], str] = {}
        self._words: list[int] = []
        self._keyed: dict[Hashable, str] = {}
        self._shared: dict[str, None] = {}

    def line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    def do(self, *statements: str) -> None:
        for statement in statements:
            self.line(f"{statement};")

    def fresh(self, stem: str = "v") -> str:
        return f"{stem}_{next(self._serials)}"

    def let(self, kind: str, expression: str, stem: str = "v") -> str:
        name = self.fresh(stem)
        self.do(f"{kind} {name} = {expression}")
        return name

    def array(self, kind: str, length: int, stem: str = "v") -> str:
        name = self.fresh(stem)
        self.do(f"{kind} {name}[{length}]")
        return name

    @contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    @contextmanager
    def loop(self, start: object, stop: object, step: object = 1, kind: str = "i64") -> Iterator[str]:
        counter = self.fresh("i")
        with self.block(f"for ({kind} {counter} = {start}; {counter} < {stop}; {counter} += {step})"):
            yield counter

    @contextmanager
    def unrolled(self, count: int, stem: str = "k") -> Iterator[str]:
        """Arrays that only such loops index stay in registers."""
        counter = self.fresh(stem)
        self.line("#pragma unroll")
        with self.block(f"for (i32 {counter} = 0; {counter} < {count}; {counter}++)"):
            yield counter

    def define(self, template: str, stem: str) -> str:
        """The name of something outside the kernel, which `template` declares as NAME."""
        return self._globals.setdefault(template, f"{stem}{len(self._globals)}")

    def shared(self, declaration: str) -> None:
        """OpenCL wants a group's memory declared at the top of the kernel."""
        self._shared[f"  SHARED {declaration};"] = None

    def buffer(self, buffer: Buffer) -> str:
        return self._buffers.setdefault(buffer, f"b{len(self._buffers)}")

    def pointer(self, buffer: Buffer, kind: str) -> str:
        """A variable that points to the buffer's elements."""
        return self.let(f"GLOBAL {kind}*", f"(GLOBAL {kind}*){self.buffer(buffer)}", "p")

    def number(self, buffer: Buffer, dtype: DType) -> str:
        return self._numbers.setdefault((buffer, dtype), f"n{len(self._numbers)}")

    def word(self, value: int, key: Hashable = None) -> str:
        """Words with the same key are passed once."""
        if key not in self._keyed or key is None:
            self._keyed[key] = f"WORD({len(self._words)})"
            self._words.append(value)
        return self._keyed[key]

    def unflattened(self, position: str, extents: Sequence[str]) -> list[str]:
        """The point with a row-major position in a box."""
        point = []
        for extent in extents[:0:-1]:
            quotient = self.let("i64", f"divide({position}, {extent})", "q")
            point.append(self.let("i64", f"{position} - {quotient} * {extent}", "i"))
            position = quotient
        return [position, *reversed(point)] if extents else []

    def launch(self, groups: int, summary: str) -> GpuKernel:
        words = self._words or [0]
        parameters = [f"BUFFER({name})" for name in self._buffers.values()]
        parameters += [*[f"i64 {name}" for name in self._numbers.values()], f"WORDS({len(words)})"]
        lines = [_DIVIDE, *[template.replace("NAME", name) for template, name in self._globals.items()]]
        lines += [f"KERNEL({self.threads}, {self._resident}) {ENTRY}({', '.join(parameters)}) {{", *self._shared]
        lines += [*[f"  LOCATE({name});" for name in self._buffers.values()], *self._lines, "}\n"]
        body = "\n".join(lines)
        text = f"{self.dialect.prelude(body)}\n{body}"
        return GpuKernel(text, groups, self.threads, [*self._buffers], [*self._numbers], words, summary)


def ceiling(a: int, b: int) -> int:
    return -(-a // b)
