"""Calls one of our implementations in place of a function or a method of NumPy's.

The call is bound to the real signature, and a parameter that the implementation does not take is refused. The real
function then runs on tiny stand-ins, which gives NumPy's own errors and the type of each result.

An implementation takes NumPy's leading parameters as positional-only ones, and others by NumPy's names. It leaves out
`out`, and may ask for the `result_type`. Its annotations say how each argument is read:

| Annotation    | The argument                                                                         |
|---------------|--------------------------------------------------------------------------------------|
| `Node`        | an array, as `np.asarray` reads it; also what an unannotated positional-only one is  |
| `Weak`        | the same, except that a Python number takes its type from the arrays                 |
| `list[Node]`  | a sequence of arrays                                                                 |
| `list[Weak]`  | the same, with each read as `Weak`                                                   |
| `Bins`        | an array of edges, or else a Python value                                            |
| `Limits`      | the two ends of a range, each read as `Weak`                                         |
| `DType`       | a type                                                                               |
| anything else | a Python value, for which the plan is kept                                           |
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from opwright.dispatch.call import NUMBERS
from opwright.dtypes import DType
from opwright.frontend.arrays import OTHER_OPS, TracedArray, refuse_branch, refuse_number
from opwright.frontend.numbers import TracedNumber
from opwright.frontend.numpy import layouts
from opwright.frontend.numpy.arrays import TracedNdarray, boxed
from opwright.frontend.numpy.operands import (
    WITHOUT_IT,
    Unhandled,
    concrete,
    our_type,
    read_type,
    require_traced_target,
    strong,
    weak,
)
from opwright.frontend.opacity import tests_identity
from opwright.frontend.rebinding import current_reach
from opwright.ir import aliasing, context, numbers, trees
from opwright.ir.elementwise import cast
from opwright.ir.kinds import Reshape, View
from opwright.ir.node import Node, Shape
from opwright.ir.refusals import TraceError
from opwright.ir.traced import Traced, Variable
from opwright.symbolic.size import Size, active, example, pinning_on_error

Weak: TypeAlias = Node
Bins: TypeAlias = Any
Limits: TypeAlias = tuple[Node, Node]
Correction: TypeAlias = float  # taken off a count of elements, of which a stand-in has too few for it

IDENTITY = -1  # as a `fill`, it makes a stand-in of identity matrices, which every factorisation takes

_TINY = 3  # elements along an axis of a stand-in; np.cross needs as many
_WRITEABLE = 0x400  # among an array's flags; asking by name gives a warning for a result of np.broadcast_arrays
_MOST_ANSWERS = 4096  # that are kept
_RAVELS = (np.ravel, np.ndarray.ravel)  # which copy a stand-in, as they do whatever is not packed
_OUT = object()  # among the arguments for the real function
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Implementation:
    """How one function, method or property is traced."""

    def __init__(
        self,
        implementation: Callable[..., Any],
        model: Any,
        views: bool = False,
        exact: bool = False,
        fill: int = 0,
        order: str | None = None,
    ) -> None:
        self.implementation = implementation
        self.model = model  # the function whose signature the call is bound to
        self.views = views  # whether a result that only rearranges an operand may share its memory
        self.exact = exact  # whether the real function needs the real shapes, and takes no time on them
        self.order = order  # of a new result in memory, as `layouts.note_result` takes it
        self.fill = fill  # the value of each element of a stand-in

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        try:
            return inspect.signature(self.model)
        except ValueError:  # NumPy's C functions have none before 2.4, so ours lists the parameters in NumPy's order
            return inspect.signature(OLD_SIGNATURES[self.model])

    @functools.cached_property
    def positional(self) -> tuple[list[str], str | None]:
        """The names of NumPy's positional parameters, and that of the one that takes any further arguments."""
        parameters = self.signature.parameters.values()
        rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), None)
        return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD], rest

    @functools.cached_property
    def leading(self) -> list[str]:
        """NumPy's names for the implementation's positional-only parameters."""
        return list(self.signature.parameters)[: self.implementation.__code__.co_posonlyargcount]

    @functools.cached_property
    def taken(self) -> dict[str, str]:
        """The implementation's annotations, by NumPy's names."""
        code, written = self.implementation.__code__, self.implementation.__annotations__
        ours = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        found = {theirs: written.get(name, "Node") for theirs, name in zip(self.leading, ours, strict=False)}
        found |= {name: written.get(name, "Any") for name in ours[len(self.leading) :]}
        return {name: annotation.removesuffix(" | None") for name, annotation in found.items()}

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        return {name: p.default for name, p in self.signature.parameters.items() if name not in self.leading}

    @property
    def unhandled(self) -> list[str]:
        """The named parameters that must keep their defaults."""
        named = [p.name for p in self.signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        return [name for name in named if name != "out" and name not in self.taken]

    def is_default(self, name: str, value: Any) -> bool:
        default = self.defaults.get(name, inspect.Parameter.empty)
        return value is default or (type(value) is type(default) and value == default)

    def apply(self, function: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
        return _Invocation(function, self, args, options).result()


class Rewrite(Implementation):
    """A function that is written with others of NumPy's, on traced arrays. It has NumPy's names for its parameters."""

    @functools.cached_property
    def taken(self) -> dict[str, str]:
        return dict.fromkeys(inspect.signature(self.implementation).parameters, "Any")

    def apply(self, function: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
        bound = self.signature.bind(*args, **options)
        for name in [name for name in bound.arguments if name not in self.taken]:
            if not self.is_default(name, bound.arguments.pop(name)):
                raise Unhandled(f"with the parameter {name}", WITHOUT_IT)
        return self.implementation(*bound.args, **bound.kwargs)


FUNCTIONS: dict[Any, Implementation] = {}
OLD_SIGNATURES: dict[Any, Callable[..., None]] = {
    np.concatenate: lambda arrays, /, axis=0, out=None, *, dtype=None, casting="same_kind": None,
    np.dot: lambda a, b, out=None: None,
    np.empty_like: lambda prototype, dtype=None, order="K", subok=True, shape=None, *, device=None: None,
    np.inner: lambda a, b, /: None,
    np.vdot: lambda a, b, /: None,
    np.where: lambda condition, x=None, y=None, /: None,
}


def implements(*functions: Any, like: Any = None, **traits: Any) -> Callable[[_Function], _Function]:
    """Enters an implementation. A method has the signature of the first function listed, unless `like` has it."""

    def enter(implementation: _Function) -> _Function:
        for function in functions:
            is_member = hasattr(function, "__objclass__")
            FUNCTIONS[function] = Implementation(
                implementation, like or (functions[0] if is_member else function), **traits
            )
        return implementation

    return enter


def rewrites(function: Any) -> Callable[[_Function], _Function]:
    def enter(implementation: _Function) -> _Function:
        FUNCTIONS[function] = Rewrite(implementation, function)
        return implementation

    return enter


def as_array(thing: Any) -> Any:
    """A traced array that is only to be read, whatever `thing` is."""
    node = thing if isinstance(thing, Node) else strong(thing)
    return boxed(node, [thing] if isinstance(thing, TracedNdarray) else (), False)


class _StandIn(NamedTuple):
    """All that the real function is told about an operand."""

    shape: Shape
    dtype: DType
    kind: type  # np.ndarray, np.generic, list, or the type of a Python number
    number: Any

    def made(self, fill: int, is_tiny: bool) -> Any:
        if self.kind in NUMBERS:
            return self.kind(self.number)
        element = np.full((), abs(fill), self.dtype.numpy)
        if self.kind is np.generic:
            return element[()]
        shape = tuple([min(n, _TINY) for n in self.shape]) if is_tiny else self.shape
        array = np.ndarray(shape, element.dtype, element, strides=(0,) * len(shape))
        if fill == IDENTITY and len(shape) > 1:
            array = np.broadcast_to(np.eye(shape[-2], shape[-1], dtype=element.dtype), shape)
        return array if self.kind is np.ndarray else list(array) if array.size else array.tolist()


class _Result(NamedTuple):
    """What the real function gave in one place of its result."""

    dtype: DType
    kind: type
    operand: int | None  # the position of the operand that it is, if it was handed back
    is_view: bool
    is_read_only: bool


def _examples(value: Any) -> Any:
    """NumPy is asked about the present sizes. The implementation's own checks leave the guards for others."""
    return type(value)(map(_examples, value)) if type(value) in (tuple, list) else example(value)


def _spelling(value: Any) -> Any:
    """Equal only for arguments that behave alike, which 1, 1.0 and True do not."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind, *map(_spelling, value)
    if kind is np.ndarray:
        return value.shape, value.dtype, value.tobytes()
    return kind, (value if getattr(kind, "__hash__", None) else repr(value))


# The structure and the parts of a result, and whether tiny stand-ins had failed
_answers: dict[Hashable, tuple[trees.Structure, list[_Result], bool]] = {}


class _Invocation:
    """One call, with its arguments both for the implementation and for the real function."""

    def __init__(self, function: Any, rule: Implementation, args: Sequence[Any], options: dict[str, Any]) -> None:
        self.function, self.rule = function, rule
        self.operands: list[tuple[Any, Node]] = []
        self.values: dict[str, Any] = {}
        self.out: Any = None
        names, rest = rule.positional
        self.args = [self._read(name, value) for name, value in zip(names, args, strict=False)]
        if rest:
            self.args += self._read(rest, args[len(names) :])
        elif len(args) > len(names):
            raise Unhandled(f"with {len(args)} arguments", "pass the last ones by name")
        self.options = {name: self._read(name, value) for name, value in options.items()}

    def _operand(self, thing: Any, read: Callable[[Any], Node]) -> tuple[Node, _StandIn]:
        node = read(thing)
        self.operands.append((thing, node))
        if type(thing) in (*NUMBERS, TracedNumber, Size):
            number = example(weak(thing).number)
            # NumPy checks whether a type holds a weak number. Of a traced integer, we know enough for that.
            is_known = read is weak and (type(thing) is not TracedNumber or type(number) is int)
            return node, _StandIn((), node.dtype, type(number), number if is_known else abs(self.rule.fill))
        kind = list if isinstance(thing, list | tuple) else np.generic if isinstance(thing, np.generic) else np.ndarray
        return node, _StandIn(_examples(node.shape), node.dtype, kind, None)

    def _read(self, name: str, value: Any) -> Any:
        """Keeps the argument for the implementation, and returns the one for the real function."""
        annotation = self.rule.taken.get(name)
        if self.rule.is_default(name, value):
            return value
        if name == "out":
            self.out = value
            return _OUT
        if annotation is None:
            raise Unhandled(f"with the parameter {name}", WITHOUT_IT)
        ours: Any
        theirs: Any
        if value is None and name not in self.rule.leading:
            ours = theirs = None
        elif annotation in ("Node", "Weak"):
            ours, theirs = self._operand(value, strong if annotation == "Node" else weak)
        elif annotation == "Bins" and (isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0):
            ours, theirs = self._operand(value, strong)
        elif annotation in ("list[Node]", "list[Weak]", "Limits"):
            pairs = [self._operand(item, strong if annotation == "list[Node]" else weak) for item in value]
            ours, theirs = [node for node, _ in pairs], [stand_in for _, stand_in in pairs]
            if annotation == "Limits":  # Whether they are in order is known only at run time.
                theirs = [stand_in._replace(number=self.rule.fill) for stand_in in theirs]
        elif annotation == "DType":
            ours = read_type(value)
            theirs = ours.numpy
        else:
            ours = concrete(value)
            theirs = min(example(ours), 1) if annotation == "Correction" else _examples(ours)
        self.values[name] = ours
        return theirs

    def _really(self, is_tiny: bool, out: Any) -> tuple[Any, list[Any]]:
        """What the real function gives, and the operands that it was given."""
        made: list[Any] = []

        def real(value: Any) -> Any:
            if type(value) is _StandIn:
                made.append(value.made(self.rule.fill, is_tiny))
                return made[-1]
            return list(map(real, value)) if type(value) is list else out if value is _OUT else value

        args, options = real(self.args), {name: real(value) for name, value in self.options.items()}
        if not hasattr(self.function, "__objclass__"):
            return self.function(*args, **options), made
        member = getattr(args[0], self.function.__name__)  # a scalar has its own method or property of this name
        return member(*args[1:], **options) if callable(self.function) else member, made

    def _ask(self, is_tiny: bool, with_out: bool = False) -> tuple[trees.Structure, list[_Result]]:
        with np.errstate(all="ignore"):
            answer, made = self._really(is_tiny, None)
            if with_out:
                answer, made = self._really(is_tiny, np.array(answer, order="C"))
        leaves, structure = ([answer], None) if any(answer is given for given in made) else trees.flatten(answer)
        return structure, [
            _Result(
                our_type(np.asarray(leaf).dtype),
                type(leaf),
                next((position for position, given in enumerate(made) if given is leaf), None),
                type(leaf) is np.ndarray and any(np.may_share_memory(leaf, x) for x in made if type(x) is np.ndarray),
                type(leaf) is np.ndarray and not leaf.flags.num & _WRITEABLE,
            )
            for leaf in leaves
        ]

    def _answer(self, with_out: bool) -> tuple[trees.Structure, list[_Result]]:
        key = self.function, with_out, *self.options, *map(_spelling, [*self.args, *self.options.values()])
        answer: Any = _answers.get(key)
        if answer is None:
            with contextlib.suppress(Exception):  # the error may be due to the small shapes, and would quote them
                answer = None if self.rule.exact else self._ask(True, with_out)
            if len(_answers) >= _MOST_ANSWERS:
                _answers.clear()
            with pinning_on_error():
                structure, results = answer or self._ask(False, with_out)
            answer = _answers[key] = structure, results, not (answer or self.rule.exact)
        if answer[2] and (scope := active.get()):  # only NumPy knows which other sizes it would take
            scope.pin_all()
        return answer[0], answer[1]

    def _computed(self, result_type: DType) -> Any:
        values = dict(self.values)
        leading = [values.pop(name) for name in self.rule.leading]
        if "result_type" in self.rule.taken:
            values["result_type"] = result_type
        try:
            return self.rule.implementation(*leading, **values)
        except TraceError:
            raise
        except (TypeError, ValueError, IndexError, OverflowError) as error:
            reason = str(error)
        self._ask(is_tiny=False)  # if the call is a mistake, NumPy says so
        raise Unhandled(f"with these arguments ({reason.partition(';')[0]})", reason.partition("; ")[2] or OTHER_OPS)

    def _base(self, result: Node) -> tuple[Variable, Node] | None:
        """The memory that a result may share, and the node that it holds."""
        for node in _sources(result):
            for thing, operand in self.operands:
                if node is operand and not isinstance(thing, (*NUMBERS, np.generic, list, tuple)):
                    return thing.variable if isinstance(thing, Traced) else Variable(operand, is_argument=True), operand
        return None

    def _boxed(self, node: Node, things: Sequence[Any], answer: _Result) -> Any:
        is_scalar, is_ravel = answer.kind is not np.ndarray, self.function in _RAVELS
        if self.function.__name__ in aliasing.PARTS and answer.is_view and isinstance(things[0], TracedArray):
            return boxed(node, things, is_scalar, things[0].variable, aliasing.PARTS[self.function.__name__])
        found = self._base(node) if self.rule.views and not is_scalar and (answer.is_view or is_ravel) else None
        shares = found and layouts.is_view(found[0], aliasing.steps_between(found[1], node), is_ravel)
        order = self.rule.order
        if asked := self.values.get("order"):
            order = asked.upper() if asked in "CFKcfk" else "?"
        result = boxed(node, things, is_scalar, found[0] if found and shares else None, order=order)
        if found and shares is None:
            result.variable.pair_with(found[0])
            layouts.set_strides(result.variable, layouts.UNKNOWN)
        if answer.is_read_only:
            result.variable.is_read_only = True
        return result

    def _is_unchanged(self, thing: Any, operand: Node, result: Node) -> bool:
        """A stand-in may be handed back by chance, since small integers and bools exist only once."""
        return result is operand if isinstance(thing, (*NUMBERS, np.generic)) else result.shape == operand.shape

    def _written(self, result: Node, things: Sequence[Any]) -> Any:
        """NumPy's functions each have their own way with an `out` of another type, so that is refused."""
        require_traced_target(self.out)
        if (self.out.node.shape, self.out.node.dtype) != (result.shape, result.dtype):
            raise Unhandled(f"with an out that is not {result.dtype} of shape {result.shape}", "use the result instead")
        is_scalar = self._answer(with_out=True)[1][0].kind is not np.ndarray
        self.out.write("out", result)
        return boxed(result, things, True) if is_scalar else self.out

    def result(self) -> Any:
        structure, expected = self._answer(with_out=False)
        found = self._computed(expected[0].dtype) if expected else []
        nodes = [found] if isinstance(found, Node) else found
        things = [thing for thing, _ in self.operands]
        leaves = []
        for node, answer in zip(nodes, expected, strict=True):
            dtype, kind, position = answer[:3]
            if self.out is not None:
                leaves.append(self._written(cast(node, dtype), things))
            elif position is not None and self._is_unchanged(*self.operands[position], node):
                leaves.append(things[position])
            elif kind is int:
                leaves.append(_count(node, self.operands[0][1].size))
            elif kind is bool:
                leaves.append(_truth(node))
            else:
                leaves.append(self._boxed(cast(node, dtype), things, answer))
        return trees.unflatten(structure, leaves) if structure else leaves[0]


def _count(node: Node, most: int) -> TracedNumber:
    """Before NumPy 2.3, count_nonzero gives a Python integer, which takes its type from the arrays that it meets."""
    number = numbers.as_number(+node, 0, lambda operands: refuse_number())
    context.current().bounds[number] = 0, most
    return TracedNumber(Variable(number))


def _truth(node: Node) -> TracedNumber:
    """Python's bool, as np.allclose gives it."""
    if tests_identity(current_reach().functions):
        raise Unhandled("in a function that uses `is`", "compare the elements, and call .all() on the result")
    return TracedNumber(Variable(numbers.as_number(+node, False, lambda operands: refuse_branch())))


def _sources(node: Node) -> Iterator[Node]:
    """A node and those that it only rearranges."""
    yield node
    while isinstance(node, View | Reshape):
        node = node.args[0]
        yield node
