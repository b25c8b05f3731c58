"""`torch.autograd.Function` inside an op.

Its forward pass is traced like any code that runs with gradients off. PyTorch then gives the results a `grad_fn`, and
when one of them is next used, that becomes their derivative rule.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch.autograd.function import BackwardCFunction

from opwright.dtypes import FLOAT32
from opwright.frontend.calling import call_traced
from opwright.frontend.operands import operand
from opwright.frontend.torch.dialect import Detached, TorchDialect, current
from opwright.frontend.torch.tensor import TracedTensor, plainly
from opwright.ir import context, shapes
from opwright.ir.cotangents import unbroadcast
from opwright.ir.elementwise import cast
from opwright.ir.kinds import Derived
from opwright.ir.kinds.derived import Closure, Rule
from opwright.ir.node import Node, Tangents
from opwright.ir.refusals import refuse
from opwright.ir.traced import Variable

_OWN_RULE = "give an ow.op its own rule with @op.vjp"


def _name(history: Any) -> str:
    return f"{history._forward_cls.__name__}.apply" if isinstance(history, BackwardCFunction) else str(history.name())


def _source(dialect: TorchDialect, history: Any, edge: tuple[Any, int]) -> Any:
    """The tensor that an edge of autograd's graph stands for."""
    if hasattr(edge[0], "variable"):
        return edge[0].variable
    for tensors in (dialect.tensors, dialect.trace.captured, dialect.real_tensors):
        for tensor in reversed(tensors):
            if torch.is_tensor(tensor) and (tensor.grad_fn, tensor.output_nr) == edge:
                return tensor
    refuse(f"{_name(history)} of a real tensor that it does not read", "pass that tensor as an argument of the op")


def _sources(dialect: TorchDialect, history: Any) -> list[Any]:
    return [_source(dialect, history, edge) for edge in history.next_functions if edge[0] is not None]


def _no_rule(*_: Any) -> NoReturn:
    refuse("The derivative of an autograd function that is written in C++", _OWN_RULE)


def _give_derivative(tensor: TracedTensor, ruled: Node) -> None:
    """A view keeps it apart from its base's, so that it outlasts a write to either."""
    if tensor.variable is tensor.variable.root:
        tensor.variable.latest = ruled
    else:
        tensor.variable = Variable(ruled, tensor.variable, access=Detached.of(ruled))


def adopt_history(tensor: TracedTensor) -> None:
    """Give its node the derivative that its `grad_fn` stands for."""
    history, value = tensor.grad_fn, tensor.variable.read()
    tensor.seen_history = history
    if isinstance(history, BackwardCFunction):
        if "opwright" not in history.metadata:
            history.metadata["opwright"] = _ruled_results(current(), history)
        _give_derivative(tensor, history.metadata["opwright"][tensor.output_nr])
    elif history is not None and tensor.is_unrecorded and value.dtype.is_inexact:
        # PyTorch's own autograd ran, as it does under torch.func, and this may be its saved copy of a result.
        edge = history, tensor.output_nr
        twins = [x for x in current().tensors if not x.is_unrecorded and (x.grad_fn, x.output_nr) == edge]
        operands = [] if twins else list(map(operand, _sources(current(), history)))
        _give_derivative(tensor, twins[0].node if twins else Derived(value, operands, Rule(_no_rule, _no_rule)))


def _ruled_results(dialect: TorchDialect, history: Any) -> dict[int, Derived]:
    """The nodes of a Function's results by their positions, with its backward method as their rule."""
    if history._forward_cls.__module__ == "torch.utils.checkpoint":
        refuse("Checkpointing with use_reentrant=True", "drop it, since an op keeps no intermediate results anyway")
    sources = _sources(dialect, history)
    if stand_ins := dialect.trace.stand_ins:  # it may have saved the real tensor, which a later call has changed
        saved = history._raw_saved_tensors
        dialect.trace.is_repeatable &= not any(each.unpack_hook or id(each.data) in stand_ins for each in saved)
    operands, origin = list(map(operand, sources)), dialect.trace.identity
    first = max([source.serial for source in sources if isinstance(source, TracedTensor)], default=0)
    # The oldest is the result itself, and any other is a copy that the Function has saved.
    results = {tensor.output_nr: tensor for tensor in reversed(dialect.tensors[first:]) if tensor.grad_fn is history}
    values = {position: tensor.variable.read() for position, tensor in sorted(results.items())}
    ruled: dict[int, Derived] = {}
    held = {each.data.variable.root for each in history._raw_saved_tensors if isinstance(each.data, TracedTensor)}
    log, logged = dialect.trace.written, len(dialect.trace.written)

    def backward(cotangents: Tangents) -> Tangents:
        if held and any(root in held for root, _ in log[logged:]):
            raise RuntimeError(f"{_name(history)} saved a tensor that was then modified by an inplace operation")
        context.current().resumed.add(origin)
        given = {position: ct for position, ct in zip(values, cotangents, strict=True) if ct is not None}
        zeros = [
            None if _takes_none(history) else _zeros(values.get(i), x) for i, x in enumerate(history._input_metadata)
        ]
        filled = [given.get(position, zero) for position, zero in enumerate(zeros)]
        return _shares(history, call_traced(history.apply, filled, {}, differentiates=True), operands)

    def backward_alone(node: Node, cotangent: Node) -> Tangents:
        return backward([cotangent if result is node else None for result in ruled.values()])

    together: list[Derived] = []
    for position, value in values.items():
        ruled[position] = Derived(value, operands, Closure(vjp=backward_alone, together=(together, backward)))
        together.append(ruled[position])
    for position, tensor in results.items():
        tensor.seen_history = history
        _give_derivative(tensor, ruled[position])
    backward.keeps = results  # type: ignore[attr-defined]  # autograd frees what a Function saved with its results
    return ruled


def _takes_none(history: Any) -> bool:
    """As an unused result's gradient. The setting cannot be read back, so this looks for the call that makes it."""
    methods = history._forward_cls.forward, history._forward_cls.setup_context
    return any("set_materialize_grads" in inspect.unwrap(method).__code__.co_names for method in methods)


def _zeros(result: Node | None, about: Any) -> Node:
    return shapes.constant(0, FLOAT32, tuple(about.shape)) if result is None else shapes.zeros_like(result)


def _shares(history: Any, returned: Any, operands: Sequence[Node]) -> Tangents:
    """What a backward method returned, as autograd would take it."""
    returned, needs = returned if isinstance(returned, tuple) else (returned,), history.needs_input_grad
    if len(returned) < len(needs) or any(extra is not None for extra in returned[len(needs) :]):
        raise TypeError(
            f"{_name(history)} took {len(needs)} arguments, but its backward gave {len(returned)} gradients"
        )
    shares = [share for share, is_needed in zip(returned, needs, strict=False) if is_needed]
    for share, x in zip(shares, operands, strict=True):
        if share is not None and shapes.broadcast_shapes(_name(history), [share.shape, x.shape]) != share.shape:
            raise TypeError(f"{_name(history)} took the shape {x.shape}, but its backward gave {share.shape}")
    pairs = zip(shares, operands, strict=True)
    return [None if share is None else cast(unbroadcast(share, x.shape), x.dtype) for share, x in pairs]


def _takes_traced(history: Any) -> bool:
    edges = [edge for edge, _ in history.next_functions if edge is not None]
    return any(isinstance(getattr(e, "variable", None), TracedTensor) or "opwright" in e.metadata for e in edges)


@contextlib.contextmanager
def checked(dialect: TorchDialect) -> Iterator[None]:
    """Around a user's function, to refuse the Functions whose derivative would be lost."""
    try:
        yield
    except RuntimeError as error:
        if "custom_function_call" in str(error):
            refuse("A torch.autograd.Function under a transform of torch.func", "use ow.grad, or " + _OWN_RULE)
        if "leaf Variable that requires grad" not in str(error):
            raise
        refuse("A Function that changes its input in place", "return a new tensor from its forward method")
    with plainly():
        for history in [tensor.grad_fn for tensor in dialect.real_tensors if not isinstance(tensor, TracedTensor)]:
            if isinstance(history, BackwardCFunction) and _takes_traced(history):
                refuse(f"{_name(history)}, whose result is not computed from its inputs,", _OWN_RULE)
