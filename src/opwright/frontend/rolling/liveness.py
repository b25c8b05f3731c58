"""Which of a function's variables the steps of a `for` statement read, and which they leave for later code."""

from __future__ import annotations

import dis
import functools
import inspect
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from types import CodeType, FrameType
from typing import NamedTuple

from opwright.frontend.bytecode import decompiled

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_ENDS = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_FOR_ITER = dis.opmap["FOR_ITER"]


class Statement(NamedTuple):
    """A `for` statement. Equal ones are the same."""

    code: CodeType
    offset: int  # of its FOR_ITER


class Names(NamedTuple):
    inputs: frozenset[str]  # that a step may read before it assigns to them. Any function may read a cell.
    outputs: frozenset[str]  # the others that a step assigns to, if later code may read them
    indexed: frozenset[str]  # the inputs of which a step only reads items
    mentioned: frozenset[str]  # the globals and attributes in its body
    aliased: frozenset[str]  # the variables and attributes whose values a step gives a second name


def has_loop(code: CodeType) -> bool:
    return _FOR_ITER in code.co_code[::2]


@functools.lru_cache(1024)
def _headers(code: CodeType) -> dict[int, Statement]:
    """By each offset at which a frame may be while it gets the iterator of a statement, or calls what makes that."""
    found: dict[int, Statement] = {}
    if code.co_flags & _SUSPENDS or not code.co_flags & inspect.CO_OPTIMIZED:
        return found
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for i, step in enumerate(steps):
        if step.opname == "FOR_ITER" and steps[i - 1].opname == "GET_ITER":
            first = i - 2 if steps[i - 2].opname.startswith("CALL") else i - 1
            first -= steps[first - 1].opname == "PRECALL"
            found |= dict.fromkeys(range(steps[first].offset, step.offset, 2), Statement(code, step.offset))
    return found


def statement_at(frame: FrameType) -> Statement | None:
    """The statement that will iterate over what the frame is computing now. A comprehension is none."""
    return _headers(frame.f_code).get(frame.f_lasti)


def is_getting_iterator(frame: FrameType) -> bool:
    """False if `iter` has been asked by a function that the frame is calling, as in `for row in sorted(x)`."""
    return frame.f_code.co_code[frame.f_lasti] == dis.opmap["GET_ITER"]


def _accesses(step: dis.Instruction) -> Iterator[tuple[str, str]]:
    """Each LOAD, STORE or DELETE of a local variable. From Python 3.13, an instruction may do two."""
    if step.opcode in dis.haslocal:
        actions = [word for word in step.opname.split("_") if word in ("LOAD", "STORE", "DELETE")]
        yield from zip(actions, step.argval if type(step.argval) is tuple else [step.argval], strict=False)


def _successors(code: CodeType, steps: Mapping[int, dis.Instruction]) -> dict[int, list[int]]:
    found: dict[int, list[int]] = {offset: [] for offset in steps}
    for (offset, step), following in zip(steps.items(), [*steps][1:], strict=False):
        if not step.opname.startswith(_ENDS):
            found[offset].append(following)
    blocks = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    for offset, step in steps.items():
        if step.opcode in _JUMPS:
            found[offset].append(step.argval)
        found[offset] += [block.target for block in blocks if block.start <= offset < block.end]
    return found


def _live(
    steps: Mapping[int, dis.Instruction], successors: Mapping[int, list[int]], among: Collection[int]
) -> dict[int, set[str]]:
    """Before each instruction, the variables that those `among` may read before they assign to them."""
    live: dict[int, set[str]] = defaultdict(set)
    has_changed = True
    while has_changed:
        has_changed = False
        for offset in sorted(among, reverse=True):
            names = set[str]().union(*[live[following] for following in successors[offset]])
            for action, name in reversed([*_accesses(steps[offset])]):
                (names.discard if action == "STORE" else names.add)(name)
            has_changed |= names != live[offset]
            live[offset] = names
    return live


def _body(head: int, successors: Mapping[int, list[int]]) -> set[int]:
    """The instructions from which the next step can be reached. A `break` leads to none of them."""
    predecessors = defaultdict(list)
    for offset, following in successors.items():
        for each in following:
            predecessors[each].append(offset)
    body: set[int] = set()
    pending = [offset for offset in predecessors[head] + predecessors[head - 2] if offset > head]  # or to its prefix
    while pending:
        if (offset := pending.pop()) > head and offset not in body:
            body.add(offset)
            pending += predecessors[offset]
    return body


def _indexed(code: CodeType, body: Collection[int]) -> set[str]:
    part = decompiled(code)[0]
    targets = {store.target for store in part.stores}
    wholes = {each.parts[0] for each in part.expressions if each.kind == "item" and each not in targets}
    uses = [each for each in (*part.expressions, *targets) if each.kind == "local" and each.offset in body]
    return {each.name for each in uses} - {each.name for each in uses if each not in wholes or each in part.copied}


@functools.lru_cache(1024)
def names_of(statement: Statement) -> Names:
    code, head = statement
    steps = {step.offset: step for step in dis.get_instructions(code)}
    successors = _successors(code, steps)
    body = _body(head, successors)
    inputs = {*_live(steps, successors, body)[successors[head][0]], *code.co_cellvars, *code.co_freevars}
    stored = {name for offset in body for action, name in _accesses(steps[offset]) if action != "LOAD"}
    outputs = stored & _live(steps, successors, steps)[head] - inputs
    mentioned = {steps[offset].argval for offset in body if steps[offset].opcode in dis.hasname}
    indexed = _indexed(code, body) & inputs - {*code.co_freevars}
    values = [store.value for store in decompiled(code)[0].stores if store.target.kind != "updated"]
    aliased = {each.name for each in values if each.kind in ("local", "free", "attribute") and each.offset in body}
    return Names(*map(frozenset, (inputs, outputs, indexed, mentioned, aliased)))
