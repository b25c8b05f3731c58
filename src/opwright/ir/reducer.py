"""The record of a reduction: how a tile of elements becomes a state, and how two states merge."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from opwright.dtypes import DType
from opwright.ir import kinds, shapes
from opwright.ir.elementwise import refuse_complex
from opwright.ir.node import Node
from opwright.maths.scalar import Rewriter, Value, constant, fma, rarely_each, walk

State: TypeAlias = Sequence[Value]


@dataclass(frozen=True, eq=False, repr=False)
class Monoid:
    """An associative way to combine tuples of values."""

    identity: Callable[[DType], Sequence[float]]  # given the first term's type
    combine: Callable[[State, State], State]
    extend: Callable[[State, State], State] | None = None  # a cheaper `combine`, for terms in order along one axis
    at_once: Callable[..., State] | None = None  # the fold by way of other monoids' folds, which cross lanes quicker
    fuses: bool = False  # whether it adds up products, each of which may be added with `fma`

    def start(self, terms: State) -> State:
        numbers = self.identity(terms[0].dtype)
        return [constant(number, term.dtype) for number, term in zip(numbers, terms, strict=True)]

    def with_next(self, total: State, terms: State) -> State:
        """`total` with the terms that come next in order."""
        if self.fuses:
            left, right = terms[0].args
            return [fma(left, right, total[0])]
        return (self.extend or self.combine)(total, terms)

    def fold(self, *terms: Value) -> State:
        """The combination of `terms` over the elements of a tile, in an order that the schedule chooses."""
        folded = Value("fold", terms[0].dtype, terms, self)
        return [Value("item", term.dtype, (folded,), position) for position, term in enumerate(terms)]


def monoid(identity: Callable[[DType], float], combine: Callable[[Value, Value], Value]) -> Monoid:
    """A monoid on single values."""
    return Monoid(lambda dtype: (identity(dtype),), lambda a, b: (combine(a[0], b[0]),))


@dataclass(frozen=True, eq=False, repr=False)
class Reducer:
    """A term of a fold may use earlier folds, which costs one more pass over the tile."""

    name: str
    tile: Callable[..., State]  # from an element of each operand, by way of `Monoid.fold`
    merge: Callable[[State, State], State]
    steps: int  # the most terms that one accumulator may take within a tile
    cost: int = 1  # roughly the instructions for each element
    is_final: Callable[[State], Value] | None = None  # whether a state stays as it is when any bits are merged into it
    is_settled: Callable[[State], Value] | None = None  # the same for later elements alone; asked only of truths
    # A quicker `tile` for floats, with one more item: whether it is in doubt. If not, it stands for the same value.
    guess: Callable[..., State] | None = None
    guesses_when_short: bool = False  # whether the guess saves enough to be written out beside `tile`
    repeated: Callable[[Sequence[Node], int], Sequence[Node]] | None = None  # the state if every element comes n times
    may_be_written_out: bool = True

    def __repr__(self) -> str:
        return self.name

    def __call__(self, axes: Sequence[int], *operands: Node) -> list[Node]:
        """The state over `axes`, which hold at least one element."""
        if operands[0].dtype.is_complex:
            refuse_complex(self.name, operands[0].dtype)
        shape = shapes.broadcast_shapes(self.name, [operand.shape for operand in operands])
        args = tuple(shapes.broadcast_to(operand, shape) for operand in operands)
        return kinds.Reduce(args, self, tuple(sorted(axes))).state()

    @functools.cache  # noqa: B019  # reducers live as long as the program
    def state_types(self, operands: tuple[DType, ...]) -> list[DType]:
        return [item.dtype for item in self.tile(*[Value("operand", dtype) for dtype in operands])]

    @functools.cache  # noqa: B019
    def takes_one_pass(self, operands: tuple[DType, ...]) -> bool:
        """Whether its state is made of folds alone, none of which needs another's result."""
        state = self.tile(*[Value("operand", dtype) for dtype in operands])
        outside = walk(state, (), lambda value: () if value.op == "fold" else value.args)
        inside = walk([term for value in outside if value.op == "fold" for term in value.args])
        return all(value.op != "operand" for value in outside) and all(value.op != "fold" for value in inside)

    def unrolled(self, elements: Sequence[State]) -> State:
        """The state of a few elements, as calls that are expanded only when a kernel is compiled."""
        args = tuple([value for element in elements for value in element])
        types = self.state_types(tuple([value.dtype for value in elements[0]]))
        return [Value("call", dtype, args, _Item(self, len(elements), i)) for i, dtype in enumerate(types)]

    def written_out(self, elements: Sequence[State]) -> State:
        """The state of a few elements, combined in their order."""
        operands = [Value("operand", value.dtype, (), i) for i, value in enumerate(elements[0])]
        state = self.tile(*operands)
        if self.guess and self.guesses_when_short:
            *guessed, in_doubt = self.guess(*operands)
            state = rarely_each(in_doubt, state, guessed)
        totals: dict[Value, State] = {}
        copies: list[dict[Value, Value]] = [dict(zip(operands, element, strict=True)) for element in elements]
        for value in walk(state, operands):
            if value.op == "fold":
                terms = [[copy[arg] for arg in value.args] for copy in copies]
                totals[value] = functools.reduce(value.attr.with_next, terms)
                continue
            for copy in copies:
                if value.op == "item" and value.args[0] in totals:
                    copy[value] = totals[value.args[0]][value.attr]
                else:
                    args = tuple([copy[arg] for arg in value.args])
                    copy[value] = Value(value.op, value.dtype, args, value.attr)
        share = Rewriter()
        return [share(copies[0][item]) for item in state]


class _Item(NamedTuple):
    """An item of the state of a few elements. The expander shares what the items have in common."""

    reducer: Reducer
    elements: int
    position: int

    def __repr__(self) -> str:
        return f"{self.reducer}_of_{self.elements}" + (f".{self.position}" if self.position else "")

    def body(self, *args: Value) -> Value:
        each = len(args) // self.elements
        return _written_out(self.reducer, tuple([args[i : i + each] for i in range(0, len(args), each)]))[self.position]


_written_out = functools.lru_cache(maxsize=1)(Reducer.written_out)  # the items of a state come one after the other


@functools.cache
def merging(reducer: Reducer) -> Reducer:
    """The reducer whose elements are states of `reducer`."""
    return Reducer(f"merge_{reducer}", lambda *state: state, reducer.merge, 1, 2 * reducer.cost)
