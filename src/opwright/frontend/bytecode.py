"""Turns bytecode back into rough expressions: enough to tell what a function reads, calls and assigns to."""

from __future__ import annotations

import dis
from types import CodeType
from typing import Any, NamedTuple

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_ENDS = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_GIVE_NOTHING = (
    "POP_", "JUMP", "RETURN_", "RAISE_", "RERAISE", "NOP", "NOT_TAKEN", "RESUME", "END_", "MAKE_CELL", "COPY_FREE_VARS",
)  # fmt: skip
_SCOPES = {"GLOBAL": "global", "NAME": "global", "GLOBALS": "global", "DEREF": "local", "CLASSDEREF": "local"}
_COMPUTED = ("BINARY_OP", "COMPARE_OP", "UNARY_", "BUILD_")
_TAKEN = {
    "LOAD_ATTR": 1, "LOAD_METHOD": 1, "LOAD_SUPER_ATTR": 3, "IMPORT_NAME": 2, "LOAD_FROM_DICT_OR_GLOBALS": 1,
    "LOAD_FROM_DICT_OR_DEREF": 1,
}  # fmt: skip


class Expression:
    """One value on the interpreter's stack.

    | kind                | name                     | parts                              |
    |---------------------|--------------------------|------------------------------------|
    | global, free, local | the variable's           |                                    |
    | constant            | its value                |                                    |
    | import              | (the module's, the dots) |                                    |
    | attribute           | the attribute's          | the object                         |
    | item                |                          | the object, the key                |
    | call                | the keywords, or None    | the function, the arguments        |
    | new                 | True for a container     | its operands, or its items         |
    | updated             |                          | the two sides of `+=` and the like |
    | other               |                          | what it may have come from         |
    """

    __slots__ = ("kind", "name", "offset", "parts")

    def __init__(self, kind: str, name: Any = None, parts: tuple[Expression, ...] = (), offset: int = 0) -> None:
        self.kind, self.name, self.parts, self.offset = kind, name, parts, offset


class Store(NamedTuple):
    """An assignment or a deletion. Its target is a variable, an attribute or an item, or is updated in place."""

    target: Expression
    value: Expression
    line: int


_NULL = Expression("null")  # CPython puts this beside a function that it is about to call


class Decompiled:
    """`free` names the variables that come from outside the whole function, of which `code` may be a part."""

    def __init__(self, code: CodeType, free: frozenset[str]) -> None:
        self.code, self._free = code, free
        self.expressions: list[Expression] = []
        self.stores: list[Store] = []
        self.copied: list[Expression] = []  # used twice, as `a` is in `a.b += 1`
        self.identity_tests: list[list[Expression]] = []  # the two sides of each `is`
        self.formats = False  # whether it has an f-string
        self._stack: list[Expression] = []
        self._keywords: tuple[str, ...] = ()
        self._offset, self._line = 0, code.co_firstlineno
        arriving: dict[int, list[list[Expression]]] = {}
        is_reached, is_prefixed = True, False
        for step in dis.get_instructions(code):
            if others := arriving.pop(step.offset, None):
                self._join([self._stack, *others] if is_reached else others)
            self._offset = self._offset if is_prefixed else step.offset
            self._line = (step.positions and step.positions.lineno) or self._line
            if is_prefixed := step.opname == "EXTENDED_ARG":
                continue
            if step.opcode in _JUMPS:
                before = list(self._stack)
                self._apply(step, jump=True)
                arriving.setdefault(step.argval, []).append(self._stack)
                self._stack = before
            self._apply(step)
            if not (is_reached := not step.opname.startswith(_ENDS)):
                self._stack = []  # a handler of exceptions may follow, whose stack holds nothing that we know

    def _new(self, kind: str, name: Any = None, *parts: Expression) -> Expression:
        self.expressions.append(Expression(kind, name, parts, self._offset))
        return self.expressions[-1]

    def _pop(self, count: int) -> list[Expression]:
        taken = [self._stack.pop() if self._stack else Expression("other") for _ in range(count)]
        return taken[::-1]

    def _join(self, stacks: list[list[Expression]]) -> None:
        slots = [list(dict.fromkeys(slot)) for slot in zip(*map(reversed, stacks), strict=False)]
        self._stack = [slot[0] if len(slot) == 1 else self._new("other", None, *slot) for slot in reversed(slots)]

    def _variable(self, operation: str, name: str) -> Expression:
        scope = _SCOPES.get(operation.rpartition("_")[2], "local")
        return self._new("free" if scope == "local" and name in self._free else scope, name)

    def _apply(self, step: dis.Instruction, jump: bool = False) -> None:
        operation, name = step.opname, step.argval
        effect = dis.stack_effect(step.opcode, step.arg, jump=jump)
        if operation == "KW_NAMES":
            self._keywords = self.code.co_consts[step.arg or 0]
        elif operation in ("CALL", "CALL_KW"):
            keywords = self._pop(1)[0].name if operation == "CALL_KW" else self._keywords
            self._call(keywords, name)
        elif operation == "CALL_FUNCTION_EX":
            self._stack.append(self._new("call", None, *[x for x in self._pop(1 - effect) if x is not _NULL]))
        elif operation in ("COPY", "SWAP"):
            self._shuffle(operation, self._pop(name))
        elif operation.startswith(("STORE_", "DELETE_")):
            self._store(operation, name, effect)
        elif operation.startswith(("LOAD_", "IMPORT_", "PUSH_NULL")):
            self._load(operation, name, effect)
        elif operation.startswith(_GIVE_NOTHING):
            self._pop(-effect)
        elif operation != "PRECALL":  # `_call` takes the arguments off the stack in its place
            self._compute(step, effect)

    def _call(self, keywords: tuple[str, ...], count: int) -> None:
        first, second, *arguments = self._pop(count + 2)
        self._stack.append(self._new("call", keywords, *[x for x in (first, second) if x is not _NULL], *arguments))
        self._keywords = ()

    def _shuffle(self, operation: str, top: list[Expression]) -> None:
        if operation == "COPY":
            self.copied.append(top[0])
            top.append(top[0])
        else:
            top[0], top[-1] = top[-1], top[0]
        self._stack += top

    def _store(self, operation: str, name: Any, effect: int) -> None:
        if isinstance(name, tuple):  # two instructions in one
            self._store("STORE_FAST", name[0], -1)
            is_load = "LOAD" in operation
            (self._load if is_load else self._store)(operation.partition("FAST_")[2], name[1], 1 if is_load else -1)
            return
        taken = self._pop(-effect)
        value = taken.pop(0) if operation.startswith("STORE_") else Expression("constant")
        if operation.endswith(("_ATTR", "_SUBSCR", "_SLICE")):
            target = self._new("attribute" if operation.endswith("_ATTR") else "item", name, *taken)
        else:
            target = self._variable(operation, name)
        self.stores.append(Store(target, value, self._line))

    def _load(self, operation: str, name: Any, effect: int) -> None:
        taken = _TAKEN.get(operation, 0)
        parts = self._pop(taken)
        if operation in ("LOAD_CONST", "LOAD_SMALL_INT"):
            loaded = [Expression("constant", name)]
        elif operation in ("LOAD_ATTR", "LOAD_METHOD"):
            loaded = [self._new("attribute", name, *parts)]
        elif operation in ("LOAD_SUPER_ATTR", "IMPORT_FROM"):
            loaded = [self._new("attribute", name, Expression("other"))]
        elif operation == "IMPORT_NAME":
            loaded = [self._new("import", (name, parts[0].name))]
        elif name is None:
            loaded = [_NULL if operation == "PUSH_NULL" else Expression("other")]
        else:
            loaded = [self._variable(operation, each) for each in (name if isinstance(name, tuple) else [name])]
        self._stack += [_NULL] * (effect + taken - len(loaded)) + loaded

    def _compute(self, step: dis.Instruction, effect: int) -> None:
        parts = self._pop(max(1 - effect, 0 if step.opname.startswith("BUILD_") else 1))
        if step.opname == "MATCH_CLASS":  # as in `case Point(x=0)`
            for name in parts[-1].name or ():
                self._new("attribute", name, Expression("other"))
        if step.opname == "IS_OP":
            self.identity_tests.append(parts)
        self.formats |= step.opname.startswith("FORMAT_")
        kind = "new" if step.opname.startswith(_COMPUTED) else "other"
        if step.opname in ("BINARY_SUBSCR", "BINARY_SLICE"):
            kind = "item"
        elif step.opname == "BINARY_OP" and step.argrepr.endswith("="):
            kind = "updated"
        made = self._new(kind, step.opname.startswith("BUILD_") or None, *parts)
        if kind == "updated":
            self.stores.append(Store(made, parts[1], self._line))
        self._stack += [made] * (len(parts) + effect)


def decompiled(code: CodeType, free: frozenset[str] | None = None) -> list[Decompiled]:
    """The code, and that of each function, class and comprehension in it."""
    free = frozenset(code.co_freevars) if free is None else free.intersection(code.co_freevars)
    inner = [part for each in code.co_consts if isinstance(each, CodeType) for part in decompiled(each, free)]
    return [Decompiled(code, free), *inner]
