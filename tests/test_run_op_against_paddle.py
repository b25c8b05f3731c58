"""Every name that `run_op` accepts, beside the installed Paddle's static graphs.

OPWRIGHT_TEST_FULL=1 draws many samples of every type, and `pytest -s` prints the counts.
"""

import functools
import os
import zlib
from collections import Counter

import numpy as np
import pytest

import opwright as ow
from opwright import legacy
from opwright.legacy.attributes import FIXED, HINTS
from opwright.legacy.record import REQUIRED

paddle = pytest.importorskip("paddle")

import paddle_graphs as graphs  # noqa: E402
import paddle_samples as samples  # noqa: E402
from paddle_graphs import Legacy, Refused, Step  # noqa: E402

IS_FULL = os.environ.get("OPWRIGHT_TEST_FULL") == "1"
SUFFIXES = ("", "_grad", "_grad_grad", "_double_grad")
TOLERANCES = {
    "bfloat16": 4e-2,
    "float16": 5e-3,
    "float32": 5e-5,
    "complex64": 5e-5,
    "float64": 1e-9,
    "complex128": 1e-9,
}
HALVES, REALS = ["bfloat16", "float16"], ["float32", "float64"]
NUMBERS = [*REALS, "int32", "int64"]

# Our kernels refuse complex arrays for these.
REAL_ONLY = {
    "sigmoid", "silu", "softplus", "less_than", "less_equal", "greater_than", "greater_equal", "elementwise_mod",
    "frobenius_norm",
}  # fmt: skip
# Here we pass NaN on where the wheel drops it, and give the limit at an infinity where it gives NaN.
FINITE_ONLY = {"relu", "silu", "swish", "gelu", "softmax", "log_softmax", "logsumexp", "arg_max", "arg_min"}
FINITE_ONLY |= {"argmax", "argmin", "logaddexp", "xlogy", "scatter_reduce", "sqrt", "norm"}
# The wheel's gradient of a product is NaN at a zero, and its gradients at ties are not those of our own ops.
SMOOTH_GRADIENTS = {"reduce_prod", "prod", "scatter_reduce", "xlogy"}
# The wheel computes these in single precision.
IMPRECISE = {("exp", "complex128"), ("atan2", "int32"), ("atan2", "int64")}

C = graphs.core.pir.ops
IGNORING_AXIS = {
    "elementwise_max": C.maximum, "elementwise_min": C.minimum, "elementwise_mod": C.remainder,
    "elementwise_pow": C.elementwise_pow,
}  # fmt: skip


def _reduction(function, **choices):
    def build(x, axis=(), keepdim=False, **rest):
        return function(x, list(axis), keepdim, *[rest.get(name, False) for name in choices])

    return samples.reduction("axis", "keepdim", **choices), build


def _position(function):
    def build(x, axis, keepdims=False, flatten=False, dtype=3):
        return function(x, None if flatten else axis, keepdims, {2: "int32", 3: "int64"}[dtype])

    return samples.position, build


def _scatter_reduce(x, index, updates, axis=0, reduce="sum", mode=None):
    index = paddle.expand(index.reshape([-1 if i == axis else 1 for i in range(x.ndim)]), updates.shape)
    return paddle.put_along_axis(
        x, index, updates, axis, {"sum": "add", "max": "amax", "min": "amin"}[reduce], True, False
    )


def _full(d):
    return {}, {"shape": list(d.shape()), "value": d.one_of(0.0, 2.5)} | d.some(dtype=d.dtype.name)


def _like(**more):
    return samples.unary(dtype=(*NUMBERS, "bool"), **more)


_PAIR, _DIVISION = samples.binary(has_axis=False), samples.binary(nonzero=True, has_axis=False)
_INTEGERS = ["bool", "int8", "uint8", "int32", "int64"]

# The operators that only PIR has, and our own names with what Paddle has for them: a sample, its graph, and the types
IN_PIR = {
    **{name: (_PAIR, getattr(C, name), NUMBERS) for name in ("add", "subtract", "multiply", "maximum", "minimum")},
    **{name: (_DIVISION, getattr(C, name), NUMBERS) for name in ("divide", "floor_divide", "remainder")},
    **{name: (samples.unary(), getattr(C, name), NUMBERS) for name in ("isfinite", "isinf", "isnan")},
    **{name: (*_reduction(getattr(C, name)), NUMBERS) for name in ("all", "any", "max", "min")},
    **{name: (*_position(getattr(paddle, name)), NUMBERS) for name in ("argmax", "argmin")},
    **{name: (_like(), getattr(paddle, name), NUMBERS) for name in ("ones_like", "zeros_like")},
    "full": (_full, lambda shape, value, dtype=None: paddle.full(shape, value, dtype), NUMBERS),
    "full_like": (_like(value=(2.5, 1.0)), lambda x, value=0.0, dtype=None: paddle.full_like(x, value, dtype), NUMBERS),
    "nonzero": (samples.LEGACY["where_index"], C.nonzero, NUMBERS),
    "prod": (*_reduction(C.prod, reduce_all=(False, False, True)), NUMBERS),
    "argwhere": (samples.unary(), C.nonzero, NUMBERS),
    "astype": (lambda d: ({"X": d.array(d.shape())}, {"dtype": d.one_of(*REALS)}), paddle.cast, NUMBERS),
    "bitwise_invert": (samples.unary(), paddle.bitwise_invert, _INTEGERS),
    "concatenate": (samples.several(1, 0, False), lambda *arrays, axis=0: paddle.concat(arrays, axis), NUMBERS),
    "exp2": (samples.unary(), lambda x: 2**x, REALS),
    "fill_zeros_like": (samples.unary(), paddle.zeros_like, NUMBERS),
    "greater": (_PAIR, paddle.greater_than, NUMBERS),
    "less": (_PAIR, paddle.less_than, NUMBERS),
    "logaddexp": (_PAIR, lambda x, y: (x.exp() + y.exp()).log(), REALS),
    "negative": (samples.unary(), paddle.neg, NUMBERS),
    "positive": (samples.unary(), paddle.assign, NUMBERS),
    "scatter_nd": (samples.scatter_nd, paddle.scatter_nd, NUMBERS),
    "scatter_reduce": (samples.scatter_reduce, _scatter_reduce, REALS),
    "stop_gradient": (samples.unary(), paddle.assign, NUMBERS),
    "take": (samples.take, lambda x, index, axis=0, mode=None: paddle.index_select(x, index, axis), NUMBERS),
    "xlogy": (samples.binary(right=samples.POSITIVE, has_axis=False), lambda x, y: x * y.log(), REALS),
}
# Only PIR has their operators named *_double_grad.
SECOND_IN_PIR = {"log", "relu", "rsqrt", "sigmoid", "sqrt", "square", "tanh"}

_PADDLE_2_INPUTS = {"DOut": "grad_out", "DX": "grad_x", "DDX": "grad_x_grad", "DDY": "grad_y_grad"}
_PADDLE_2_OUTPUTS = {
    "DDOut": "grad_out_grad",
    "DX": "x_grad",
    "DY": "y_grad",
    "DOutNew": "out_grad",
    "DOut": "out_grad",
}


def meaning(slot, older):
    """One name for the spellings of a slot."""
    return older.get(slot, slot.lower().replace("@grad", "_grad"))


@pytest.fixture(scope="module")
def counts():
    found = Counter()
    yield found
    print(f"\n{len(legacy.OPERATORS)} names: {dict(found)}")


class Comparison:
    """Of one forward operator and its gradients."""

    def __init__(self, name, counts):
        self.name, self.counts, self.random = name, counts, np.random.default_rng(zlib.crc32(name.encode()))
        self.tolerance, self.refusals = 0, []
        self.unseen = {
            (name + suffix, id(form)) for suffix in SUFFIXES for form in legacy.OPERATORS.get(name + suffix, ())
        }

    def like(self, shape, dtype):
        return samples.Draw(self.random, dtype).array(shape)

    def run(self, compare, types):
        """Quickly, it compares float64 until it has met every form, and then one other type."""
        types = [name for name in types if "complex" not in name or self.name not in REAL_ONLY]
        first = next(dtype for dtype in ("float64", "complex128", "int64") if dtype in types)
        styles = ["tied", "special"][: 1 if self.name in FINITE_ONLY else 2]
        others = [(dtype, "smooth") for dtype in types]
        others += [(dtype, style) for dtype in types if "float" in dtype for style in styles]
        others = others * 3 if IS_FULL else [others[self.random.integers(len(others))]]
        for count in range(30):
            if self.unseen or count < 12 * IS_FULL:
                self._draw(compare, first, "smooth")
        assert not self.unseen, f"some forms were never compared; Paddle said {self.refusals[-1:]}"
        for dtype, style in others:
            self._draw(compare, dtype, style)

    def _draw(self, compare, dtype, style):
        self.tolerance = 1e-6 if (self.name, dtype) in IMPRECISE else TOLERANCES.get(dtype, 0)
        self.counts["samples"] += 1
        try:
            compare(samples.Draw(self.random, dtype, style))
        except Refused as refusal:
            self.refusals.append(refusal)
            self.counts["of which Paddle refused a step"] += 1

    def has_gradient(self, d):
        if d.style == "special" or (d.style == "tied" and self.name in SMOOTH_GRADIENTS):
            return False
        if d.dtype.kind == "c" and self.name in ("einsum", "elementwise_pow"):
            return False  # The wheel conjugates the cotangent too.
        return f"{self.name}_grad" in legacy.OPERATORS and d.dtype.kind in "fc" and d.dtype.itemsize > 2

    def check(self, step, tolerance=0):
        found = ow.run_op(step.op, step.inputs, step.attributes)
        assert set(found) == set(step.outputs), step
        for slot, arrays in step.outputs.items():
            ours = found[slot] if isinstance(found[slot], list) else [found[slot]]
            for x, expected in zip(ours, arrays, strict=True):
                assert (x.dtype, x.shape) == (expected.dtype, expected.shape), (slot, step)
                bound = max(tolerance, self.tolerance, TOLERANCES.get(x.dtype.name, 0)) * (x.dtype.kind not in "biu")
                x, expected = (a.astype("float32") if a.dtype.name in HALVES else a for a in (x, expected))
                np.testing.assert_allclose(x, expected, bound, bound, err_msg=f"{slot} of {step}")
        self.unseen.discard((step.op, id(legacy._form_for(step.op, [slot for slot, x in step.inputs.items() if x]))))
        self.counts[("forward", "gradient", "second gradient")[step.op.count("_grad") + step.op.count("_double")]] += 1

    def check_forms(self, op, known, attributes, expected, tolerance=0):
        """Give each form of the operator the slots that it needs, out of those that are known."""
        pool = {meaning(slot, _PADDLE_2_INPUTS): arrays for slot, arrays in known.items()}
        results = {meaning(slot, _PADDLE_2_OUTPUTS): arrays for slot, arrays in expected.items()}
        for form in legacy.OPERATORS.get(op, ()):
            inputs = {slot: pool.get(meaning(slot, _PADDLE_2_INPUTS), []) for slot in form.inputs.split()}
            inputs |= {slot: known[slot] for slot in form.tensors if slot in known}
            outputs = {slot: results[meaning(slot, _PADDLE_2_OUTPUTS)] for slot in form.outputs.split()}
            self.check(Step(op, inputs, attributes, outputs), tolerance)

    def check_by_differences(self, first, known, attributes):
        """A function of one array has second gradients under names that Paddle lacks. `first(x, dy)` is Paddle's."""
        x, dy = known["X"][0], known["Out@GRAD"][0]
        if f"{self.name}_double_grad" not in legacy.OPERATORS or x.dtype.name not in ("float64", "complex128"):
            return
        ddx, h = self.like(x.shape, x.dtype), 1e-6

        def gradient(function, at):
            def slope(unit):
                change = function(np.asarray(at + h * unit)) - function(np.asarray(at - h * unit))
                return (ddx.conj() * change).real / (2 * h)

            return np.asarray(sum(unit * slope(unit) for unit in (1, 1j)[: 1 + (at.dtype.kind == "c")]))

        dx, slope = gradient(lambda x: first(x, dy), x), first(x, np.ones_like(dy))
        expected = {
            "X@GRAD": [dx],
            "Out@GRAD": [np.asarray(dx / np.where(slope == 0, 1, slope))],
            "grad_out@GRAD": [gradient(lambda dy: first(x, dy), dy)],
        }
        known = known | {"grad_out": [dy], "grad_x": [first(x, dy)], "grad_x@GRAD": [ddx]}
        for suffix in SUFFIXES[2:]:
            self.check_forms(self.name + suffix, known, attributes, expected, 1e-6)


def _listed(inputs):
    return {slot: x if isinstance(x, list) else [x] for slot, x in inputs.items()}


def _converted(slots, old, new):
    return {slot: [x.astype(new) if x.dtype == old else x for x in arrays] for slot, arrays in slots.items()}


def _gradients_when_aligned(name, known, attributes):
    """The wheel's gradient kernels for these ignore the axis, and only PIR has the one for a remainder."""
    (x,), (y,), (dz,), axis = known["X"], known["Y"], known["Out@GRAD"], attributes.get("axis", -1)
    moved = [a.reshape(a.shape + (1,) * (dz.ndim - axis - a.ndim) * (axis >= 0)) for a in (x, y)]
    dx, dy = graphs.run_pir(IGNORING_AXIS[name], moved, lambda *_: dz, 1)[0][2:]
    return {"X": [dx.reshape(x.shape)], "Y": [dy.reshape(y.shape)]}


def _second_of_matmul(comparison, known, attributes):
    """The wheel has no kernel for matmul_grad_grad, so it is matmul_v2's times alpha."""
    flags = {"trans_x": attributes.get("transpose_X", False), "trans_y": attributes.get("transpose_Y", False)}
    (first,), _ = Legacy("matmul_v2", {slot: known[slot] for slot in "XY"}, flags).backward({"Out": known["Out@GRAD"]})
    (second,), _ = first.backward(_cotangents(comparison, first.step))
    expected = {slot: [np.asarray(x * attributes.get("alpha", 1))] for slot, (x,) in second.step.outputs.items()}
    comparison.check_forms("matmul_grad_grad", second.step.inputs, attributes, expected)


def _cotangents(comparison, step):
    return {slot: [comparison.like(x.shape, x.dtype) for x in arrays] for slot, arrays in step.outputs.items()}


def _compare_second(comparison, first, known, attributes):
    (desc,) = first.gradient_descriptions()
    form = legacy._form_for(desc.type(), desc.input_names())
    assert set(form.outputs.split()) == set(desc.output_names())
    if comparison.name == "acos":  # The wheel has no kernel for it, so the differences must do.
        return
    if comparison.name == "matmul":
        _second_of_matmul(comparison, known, attributes)
        return
    if comparison.name == "elementwise_sub" and known["X"][0].ndim < known["Y"][0].ndim:
        return  # The wheel then subtracts the wrong way round.
    cotangents = _cotangents(comparison, first.step)
    if len(cotangents) > 1 and not comparison.random.integers(3):
        del cotangents[comparison.random.choice(list(cotangents))]
    for second in first.backward(cotangents)[0]:
        comparison.check(step := second.step)
        if len(first.step.outputs) > 1:
            comparison.check_forms(step.op, step.inputs, step.attributes, step.outputs)


def _compare_gradients(comparison, forward, d):
    name, inputs, attributes, outputs = forward.step
    result, cotangent = next(iter(_cotangents(comparison, forward.step).items()))
    known = inputs | outputs | {f"{result}@GRAD": cotangent, "x_shape": inputs.get("Operands")}
    if name == "elementwise_mod" or (name in IGNORING_AXIS and "axis" in attributes):
        ran, gradients = [], _gradients_when_aligned(name, known, attributes)
    elif name == "einsum":  # Its gradient operator needs what the forward one has cached.
        build = functools.partial(paddle.einsum, attributes["equation"])
        ran, gradients = [], {"Operands": graphs.run_pir(build, inputs["Operands"], lambda *_: cotangent[0], 1)[0][2:]}
    else:
        ran, gradients = forward.backward({result: cotangent})
    comparison.check_forms(f"{name}_grad", known, attributes, {f"{slot}@GRAD": x for slot, x in gradients.items()})
    if d.style == "smooth" and (name, d.dtype.name) not in IMPRECISE and "X" in inputs and result == "Out":

        def first(x, dy):
            return Legacy(name, inputs | {"X": [x]}, attributes).backward({"Out": [dy]})[1]["X"][0]

        comparison.check_by_differences(first, known, attributes)
    if name in SECOND_IN_PIR and d.dtype.kind == "f":
        wanted = f"{name}_double_grad"
        (step,) = graphs.run_pir(getattr(C, name), inputs["X"], comparison.like, 2, wanted.__eq__)[1]
        comparison.check(step)
    if ran and ran[0].step.op == f"{name}_grad":
        comparison.check(ran[0].step)
        # The wheel's second gradients of complex arrays leave out a conjugate, so differences stand in for them.
        if d.dtype.kind == "f" and {name + suffix for suffix in SUFFIXES[2:]} & graphs.LEGACY_NAMES:
            _compare_second(comparison, ran[0], known, attributes)


@pytest.mark.parametrize("name", samples.LEGACY)
@pytest.mark.sampled(4)
def test_an_operator_of_the_original_graph_agrees(name, counts):
    comparison, types = Comparison(name, counts), graphs.kernel_types(name)

    def compare(d):
        inputs, attributes = samples.LEGACY[name](d)
        inputs = _listed(inputs)
        if d.dtype.name not in types:  # Only Paddle's GPU kernels take this half type.
            outputs = Legacy(name, _converted(inputs, d.dtype, "float32"), attributes).step.outputs
            return comparison.check(Step(name, inputs, attributes, _converted(outputs, "float32", d.dtype)))
        forward = Legacy(name, inputs, attributes)
        comparison.check(forward.step)
        if name == "var":
            comparison.check_forms(name, inputs, attributes, forward.step.outputs)
        if comparison.has_gradient(d) and not attributes.get("is_test"):
            _compare_gradients(comparison, forward, d)

    usable = [dtype for dtype in types if dtype not in ("uint16", "uint32", "uint64")]  # Paddle cannot be fed these.
    comparison.run(compare, sorted({*usable, *HALVES * ("float32" in types)}))


@pytest.mark.parametrize("name", IN_PIR)
@pytest.mark.sampled(2)
def test_an_operator_of_pir_or_of_our_own_agrees(name, counts):
    comparison, (sample, build, types) = Comparison(name, counts), IN_PIR[name]

    def compare(d):
        inputs, attributes = sample(d)
        inputs, order = _listed(inputs), int(comparison.has_gradient(d))

        def run(arrays, cotangent_for):
            wanted = {name, f"{name}_grad"}.__contains__
            return graphs.run_pir(lambda *x: build(*x, **attributes), arrays, cotangent_for, order, wanted)

        (result, *rest), steps = run([x for arrays in inputs.values() for x in arrays], comparison.like)
        comparison.check(Step(name, inputs, attributes, {"Out": [result]}))
        for step in steps if inputs else ():
            comparison.check(step)
        if name in ("ones_like", "zeros_like"):  # Paddle's functions of these names make another operator.
            comparison.check_forms(name, inputs, attributes, {"Out": [result]})
        if order:
            known, found = inputs | {"Out": [result], "Out@GRAD": rest[:1]}, iter(rest[1:])
            gradients = {f"{slot}@GRAD": [next(found) for _ in x] for slot, x in inputs.items() if slot != "Index"}
            comparison.check_forms(f"{name}_grad", known, attributes, gradients)
            if list(inputs) == ["X"] and len(inputs["X"]) == 1:
                comparison.check_by_differences(lambda x, dy: run([x], lambda *_: dy)[0][2], known, attributes)

    comparison.run(compare, types)


def test_every_accepted_name_is_compared():
    assert set(legacy.OPERATORS) <= {name + suffix for name in (*samples.LEGACY, *IN_PIR) for suffix in SUFFIXES}
    assert set(samples.LEGACY) == set(legacy.OPERATORS) & set(graphs.PROTOS)


@pytest.mark.parametrize("name", samples.LEGACY)
def test_the_slots_and_the_defaults_are_paddles(name):
    proto, form = graphs.PROTOS[name], legacy.OPERATORS[name][-1]
    assert {slot.name for slot in proto.inputs} == set(legacy._taken(form))
    assert [slot.name for slot in proto.outputs if slot.name not in graphs.CACHES] == form.outputs.split()
    defaults = graphs.core.get_op_extra_attrs(name) | graphs.core.get_op_attrs_default_value(name.encode())
    theirs = {attribute.name for attribute in proto.attrs} | set(defaults)
    assert set(form.attributes) <= theirs <= {*form.attributes, *HINTS, *FIXED}
    for key, attribute in form.attributes.items():
        expected = attribute.read(defaults[key]) if key in defaults else REQUIRED
        assert attribute.default == (pytest.approx(expected, 1e-7, 0) if type(expected) is float else expected), key
    assert all(defaults[key] == FIXED[key] for key in theirs & set(FIXED))
