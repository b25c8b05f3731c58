"""Runs single operators in Paddle's two static graphs, and gives what went into each and what came out."""

import contextlib
import functools
import re
from typing import NamedTuple

import ml_dtypes
import numpy as np
import paddle
from paddle.base import core
from paddle.base.framework import OpProtoHolder

PROTOS = OpProtoHolder.instance().op_proto_map
LEGACY_NAMES = frozenset(core.get_all_op_names())
CACHES = ("InnerCache", "XShape")  # These outputs of einsum are the kernel's own, and hold no result.
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_C_TYPES = {
    "float": "float32", "double": "float64", "int": "int32", "complex<float>": "complex64",
    "complex<double>": "complex128",
}  # fmt: skip


class Refused(Exception):
    """Paddle does not run the sample."""


class Step(NamedTuple):
    """One operator as Paddle ran it. Each slot has a list of arrays."""

    op: str
    inputs: dict
    attributes: dict
    outputs: dict


@functools.cache
def _kernels():
    return core._get_all_register_op_kernels("all")


def kernel_types(op):
    """The types of the operator's plain CPU kernels."""
    found = [re.search(r"data_type\[(?:[\w:]*::)?(.*?)\]", key)[1] for key in _kernels()[op] if "PLAIN" in key]
    return sorted({_C_TYPES.get(name, name.removesuffix("_t")) for name in found if "float8" not in name})


@contextlib.contextmanager
def _refusals():
    try:
        yield
    except (ValueError, TypeError, RuntimeError, IndexError, OSError, AssertionError) as error:
        raise Refused(str(error)) from None


@contextlib.contextmanager
def _static(graph):
    with graph:
        paddle.enable_static()
        try:
            yield
        finally:
            paddle.disable_static()


def _fed(array):
    """Paddle keeps bfloat16 in NumPy's uint16."""
    return array.view(np.uint16) if array.dtype == BFLOAT16 else array


def _executed(program, feed, fetch):
    with _refusals(), paddle.static.scope_guard(paddle.static.Scope()):
        found = paddle.static.Executor(paddle.CPUPlace()).run(program, {k: _fed(x) for k, x in feed.items()}, fetch)
    return [x.view(BFLOAT16) if x.dtype == np.uint16 else x for x in map(np.asarray, found)]


def _run_legacy(op, inputs, counts, attributes=None, model=None):
    """`counts` has the number of arrays of each output slot. A gradient operator is copied from its `model`."""
    with _static(paddle.pir_utils.OldIrGuard()):
        program = paddle.static.Program()
        block = program.global_block()
        sources = {slot: [f"in.{slot}.{i}" for i in range(len(arrays))] for slot, arrays in inputs.items()}
        targets = {slot: [f"out.{slot}.{i}" for i in range(count)] for slot, count in counts.items()}
        feed = {name: x for slot in inputs for name, x in zip(sources[slot], inputs[slot], strict=True)}
        for name, x in feed.items():
            block.create_var(name=name, shape=x.shape, dtype=_fed(x).dtype)
        hidden = [*CACHES, "Norm" if attributes.get("is_test") else None]
        fetch = [name for slot, names in targets.items() for name in names if slot not in hidden]
        for names in targets.values():
            for name in names:
                block.create_var(name=name)
        with _refusals():
            if model is None:
                desc = block.append_op(type=op, inputs=sources, outputs=targets, attrs=dict(attributes)).desc
            else:
                desc = block.desc.append_op()
                desc.copy_from(model)
                for slot, names in sources.items():
                    desc.set_input(slot, names)
                for slot, names in targets.items():
                    desc.set_output(slot, names)
                block._sync_with_cpp()
        found = dict(zip(fetch, _executed(program, feed, fetch), strict=True))
    outputs = {slot: [found[name] for name in names] for slot, names in targets.items() if names and names[0] in found}
    return outputs, desc, program


class Legacy:
    """An operator of the original graph that has been run."""

    def __init__(self, op, inputs, attributes, counts=None, model=None):
        if counts is None:
            counts = {slot.name: len(inputs["Operands"]) if slot.duplicable else 1 for slot in PROTOS[op].outputs}
        outputs, self.desc, self._owner = _run_legacy(op, inputs, counts, attributes, model)
        self.step = Step(op, inputs, attributes, outputs)
        self.values = {
            name: x
            for names, slots in ((self.desc.input, inputs), (self.desc.output, outputs))
            for slot, arrays in slots.items()
            for name, x in zip(names(slot), arrays, strict=True)
        }

    def gradient_descriptions(self):
        if not core.has_non_empty_grad_op_maker(self.step.op):
            return []
        return core.get_grad_op_desc(self.desc, set(), [])[0]

    def backward(self, cotangents):
        """Run the operators that Paddle makes for the gradient, given a list of cotangents for some output slots.

        It gives them, and the gradients by the input slots of this operator.
        """
        values = dict(self.values)
        for slot, arrays in cotangents.items():
            values.update({f"{name}@GRAD": x for name, x in zip(self.desc.output(slot), arrays, strict=True)})
        ran = []
        for desc in self.gradient_descriptions():
            inputs = {slot: [values[n] for n in desc.input(slot) if n in values] for slot in desc.input_names()}
            counts = {slot: len(desc.output(slot)) for slot in desc.output_names()}
            attributes = {name: desc.attr(name) for name in desc.attr_names()}
            ran.append(Legacy(desc.type(), inputs, attributes, counts, desc))
            for slot, arrays in ran[-1].step.outputs.items():
                values.update(zip(desc.output(slot), arrays, strict=True))
        gradients = {slot: [values.get(f"{name}@GRAD") for name in self.desc.input(slot)] for slot in self.step.inputs}
        return ran, {slot: arrays for slot, arrays in gradients.items() if arrays and arrays[0] is not None}


def run_pir(build, arrays, cotangent_for, order=0, wanted=lambda name: False):
    """Run `build(*arrays)` in PIR, with its gradients up to an order.

    It gives the result, its cotangent, the floating arrays' gradients, and a step for each operator that is wanted.
    """
    with _static(paddle.pir_utils.IrGuard()), paddle.static.program_guard(program := paddle.static.Program()):
        feed = {}

        def data(x):
            feed[name := f"x{len(feed)}"] = x
            value = paddle.static.data(name, x.shape, x.dtype.name)
            value.stop_gradient = not order or x.dtype.kind in "biu"
            return value

        def cotangent(value):
            return data(cotangent_for(tuple(value.shape), value.dtype.name.lower()))

        with _refusals():
            inputs = list(map(data, arrays))
            variables = [x for x in inputs if not x.stop_gradient]
            fetch = [result := build(*inputs)]
            if order:
                fetch.append(first := cotangent(result))
                fetch += paddle.static.gradients(result, variables, first)
            if order > 1:
                paddle.static.gradients(fetch[2:], [*variables, first], list(map(cotangent, fetch[2:])))
        operators = [op for op in program.global_block().ops if wanted(op.name().removeprefix("pd_op."))]
        slots = [
            [
                {slot: value for slot, value in zip(names, values, strict=True) if value.initialized()}
                for names, values in (
                    (op.get_input_names(), op.operands_source()),
                    (op.get_output_names(), op.results()),
                )
            ]
            for op in operators
        ]
        everything = [*fetch, *[value for pair in slots for side in pair for value in side.values()]]
        found = iter(_executed(program, feed, everything))
        results, steps = [next(found) for _ in fetch], []
        for op, pair in zip(operators, slots, strict=True):
            given, made = ({slot: [next(found)] for slot in side} for side in pair)
            attributes = {name: op.attrs()[name] for name in op.get_attr_names()}
            steps.append(Step(op.name().removeprefix("pd_op."), given, attributes, made))
    return results, steps
