"""The scalar IR as C statements, for one thread."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from opwright.backends.gpu.dialect import type_name
from opwright.backends.gpu.folds import Folds
from opwright.backends.gpu.source import Source
from opwright.dtypes import BOOL, FLOAT32, DType
from opwright.ir.reducer import Reducer
from opwright.maths import portable
from opwright.maths.scalar import Value, eager_args, walk

_WRAPPING = {"add": "+", "sub": "-", "mul": "*", "shl": "<<"}  # signed overflow is undefined in C
_OPERATORS = {
    **_WRAPPING,
    "div": "/",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shr": ">>",
    "lt": "<",
    "le": "<=",
    "eq": "==",
}
_FUNCTIONS = {name: name for name in ("fma", "sqrt", "floor", "rint", "copysign")} | {"abs": "fabs"}
_INNER_TILE = 4  # elements of an inlined reduction between merges


def literal(number: float, dtype: DType) -> str:
    if not dtype.is_float:
        return f"({type_name(dtype)}){number if 0 <= number < 1 << 31 else hex(int(number) % (1 << 64))}"
    if math.isfinite(number):
        return f"({float(number).hex()}{'f' * (dtype is FLOAT32)})"
    bits = 0x7FC00000 if math.isnan(number) else 0x7F800000 | (number < 0) << 31
    return f"({type_name(dtype)})as_f32({bits:#x}u)"


def outside_loops(value: Value) -> tuple[Value, ...]:
    """The arguments that are computed before the value itself, whichever way it branches or loops."""
    return value.args[: value.attr[1]] if value.op == "inner" else eager_args(value)


class Printer:
    """Prints each value once for as long as its scope lasts. `leaf` spells whatever is not a primitive."""

    def __init__(self, source: Source, leaf: Callable[[Value], str]) -> None:
        self.source, self._leaf = source, leaf
        self.known: dict[Value, str] = {}
        conversions = source.dialect.conversions
        self.expand = portable.expander(lambda v: v.op == "convert" and (v.args[0].dtype, v.dtype) in conversions)

    def __call__(self, root: Value) -> str:
        for value in walk((root,), self.known, outside_loops):
            if value not in self.known:
                self.known[value] = self._printed(value)
        return self.known[root]

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer = self.known
        self.known = dict(outer)
        yield
        self.known = outer

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        with self.source.block(f"if ({condition})"), self.scope():
            yield

    def given(self, name: str, dtype: DType) -> Value:
        """A value that stands for a C expression."""
        value = self.expand(Value("given", dtype, (), object()))
        self.known[value] = name
        return value

    def apply(
        self, function: Callable[..., Sequence[Value]], types: Sequence[DType], *groups: Sequence[str]
    ) -> list[str]:
        """Print a function of the scalar IR, each of whose arguments is a group of expressions of `types`."""
        arguments = [
            [
                self.given(self.source.let(type_name(dtype), name), dtype)
                for name, dtype in zip(group, types, strict=True)
            ]
            for group in groups
        ]
        return [self(self.expand(result)) for result in function(*arguments)]

    def assign(self, variables: Sequence[str], expressions: Sequence[str]) -> None:
        self.source.do(*[f"{variable} = {new}" for variable, new in zip(variables, expressions, strict=True)])

    def _printed(self, value: Value) -> str:
        if value.op == "constant":
            return literal(value.number, value.dtype)
        if value.op == "item":
            return self.known[value.args[0]].split()[value.attr]  # type: ignore[no-any-return]
        if value.op in ("rarely", "inner"):
            return " ".join(self._rarely(value) if value.op == "rarely" else self._inner(value))
        return self.source.let(type_name(value.dtype), self._expression(value, [self.known[a] for a in value.args]))

    def _expression(self, value: Value, args: Sequence[str]) -> str:
        op, dtype = value.op, value.dtype
        if op in _WRAPPING and not dtype.is_float:
            args = [f"({'u64' if dtype.bits == 64 else 'u32'}){arg}" for arg in args]
        if op in _OPERATORS:
            return f"{args[0]} {_OPERATORS[op]} {args[1]}"
        if op in _FUNCTIONS:
            return f"{_FUNCTIONS[op]}({', '.join(args)})"
        if op == "convert":
            return f"{self.source.dialect.conversions.get((value.args[0].dtype, dtype), '')}({args[0]})"
        if op == "bitcast":
            return f"as_{type_name(dtype)}({args[0]})"
        if op == "lookup":
            entries = ", ".join(literal(entry, dtype) for entry in value.attr)
            table = self.source.define(f"TABLE {type_name(dtype)} NAME[] = {{{entries}}};", "table")
            return f"{table}[{args[0]} & {len(value.attr) - 1}]"
        if op == "select":
            return "{} ? {} : {}".format(*args)
        return f"-{args[0]}" if op == "neg" else self._leaf(value)

    def _rarely(self, value: Value) -> list[str]:
        condition, *usual = eager_args(value)
        results = [self.source.let(type_name(side.dtype), self.known[side]) for side in usual]
        with self.when(self.known[condition]):
            self.assign(results, [self(side) for side in value.args[1 + len(usual) :]])
        return results

    def _inner(self, value: Value) -> list[str]:
        """A whole reduction in this thread. Its arguments are extents, as many counters, and the operands."""
        reducer, rank = value.attr
        extents = [self.known[extent] for extent in value.args[:rank]]
        counters, operands = value.args[rank : 2 * rank], value.args[2 * rank :]
        types, count = tuple([v.dtype for v in operands]), self.source.let("i64", " * ".join(extents) or "1")
        if reducer.takes_one_pass(types):
            folds = Folds(self, reducer, types)
            with self.source.loop(0, count, reducer.steps) as start:
                with self.source.loop(start, f"min({start} + {reducer.steps}, {count})") as k, self.scope():
                    self.known.update(zip(counters, self.source.unflattened(k, extents), strict=True))
                    folds.add("0", [*map(self, operands)])
                folds.end_runs(f"{start} == 0")
            return folds.state("0")
        running, size = Running(self, reducer, types), min(_INNER_TILE, reducer.steps)
        with self.source.loop(0, count, size) as start, self.scope():
            arrays = [self.source.array(type_name(operand.dtype), size) for operand in operands]
            with self.source.unrolled(size) as k, self.when(f"{start} + {k} < {count}"):
                self.known.update(zip(counters, self.source.unflattened(f"({start} + {k})", extents), strict=True))
                self.assign([f"{array}[{k}]" for array in arrays], [self(operand) for operand in operands])
            running.add_tile(arrays, size, 1, lambda step: f"({start} + {step} < {count})")
        return running.state


class Running:
    """A reducer's state over the tiles that one thread has seen."""

    def __init__(self, printer: Printer, reducer: Reducer, operands: Sequence[DType]) -> None:
        self._print, self._reducer, self._operands = printer, reducer, operands
        self.types = reducer.state_types(tuple(operands))
        self.state = [printer.source.let(type_name(dtype), "0", "state") for dtype in self.types]
        self._seen = printer.source.let(type_name(BOOL), "false", "seen")

    def merge(self, other: Sequence[str]) -> None:
        self._print.assign(self.state, self._print.apply(self._reducer.merge, self.types, self.state, other))

    def add_tile(self, arrays: Sequence[str], steps: int, width: int, filled: Callable[[str], str]) -> None:
        """Each array holds one operand, in pieces of `width`. `filled` has a bit for each element of a piece."""
        printer, source = self._print, self._print.source
        operands = [printer.given("", dtype) for dtype in self._operands]

        def bind(element: str) -> None:
            printer.known.update({operand: f"{a}[{element}]" for operand, a in zip(operands, arrays, strict=True)})

        fresh = [printer.expand(item) for item in self._reducer.tile(*operands)]
        for fold in [value for value in walk(fresh) if value.op == "fold"]:
            types = [term.dtype for term in fold.args]
            totals = [source.let(type_name(v.dtype), printer(v), "total") for v in fold.attr.start(fold.args)]
            with source.unrolled(steps) as step, printer.when(filled(step)), source.unrolled(width) as k:
                bind(f"{step} * {width} + {k}")
                combined = printer.apply(fold.attr.combine, types, totals, [printer(term) for term in fold.args])
                with source.block(f"if ({filled(step)} >> {k} & 1)"):
                    printer.assign(totals, combined)
            printer.known[fold] = " ".join(totals)
        bind("0")  # without a fold, the tile is one element
        names = [printer(item) for item in fresh]
        with printer.when(self._seen):
            self.merge(names)
        with source.block("else"):
            printer.assign([*self.state, self._seen], [*names, "true"])
