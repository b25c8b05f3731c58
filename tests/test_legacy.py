"""`run_op` with the slots and attributes that Paddle's op tests give."""

import subprocess
import sys

import numpy as np
import pytest

import opwright as ow
from opwright.ir.node import Node

X, DY = np.random.default_rng(0).uniform(0.5, 2, (2, 3, 4))


def named(*numbers):
    return [(f"x{i}", np.array([n], np.int32)) for i, n in enumerate(numbers)]


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "expected"),
    [
        ("reduce_prod", {"X": np.array(2.0)}, {}, np.array(2.0)),
        ("logsumexp", {"X": np.array(2.0)}, {"axis": [-1], "keepdim": True}, np.array(2.0)),
        ("fill_constant", {"ShapeTensorList": named(2, 1)}, {"shape": [-1, -1], "value": 1.0}, np.ones((2, 1), "f4")),
        ("fill_constant", {"ValueTensor": np.ones(1)}, {"shape": [2], "str_value": "7"}, np.ones(2, "f4")),
        ("fill_any_like", {"X": X}, {}, X * 0),
        ("slice", {"Input": X, "StartsTensorList": named(1)}, {"axes": [1], "starts": [-1], "ends": [3]}, X[:, 1:3]),
        ("sum", {"X": [("a", X), ("b", DY)]}, {}, X + DY),
        ("elementwise_mul", {"X": X, "Y": DY}, {}, X * DY),
        ("softplus", {"X": X}, {"beta": 2.0, "threshold": 20.0}, np.log1p(np.exp(2 * X)) / 2),
    ],
)
def test_forward(op, inputs, attributes, expected):
    np.testing.assert_allclose(ow.run_op(op, inputs, attributes)["Out"], expected, rtol=1e-14, strict=True)


@pytest.mark.parametrize("op", ["tanh", "sigmoid", "sqrt", "rsqrt", "expm1", "softmax", "log_softmax"])
def test_gradients_from_the_result(op):
    y, pullback = ow.vjp(getattr(ow, op), X)
    found = ow.run_op(f"{op}_grad", {"Out": y, "Out@GRAD": DY})["X@GRAD"]
    np.testing.assert_allclose(found, pullback(DY)[0], rtol=1e-12)


def test_named_arrays_have_named_gradients():
    found = ow.run_op("concat_grad", {"X": [("a", X[:1]), ("b", X[1:])], "Out@GRAD": DY}, {"axis": 0})["X@GRAD"]
    assert [(name, dx.tolist()) for name, dx in found] == [("a@GRAD", DY[:1].tolist()), ("b@GRAD", DY[1:].tolist())]


def test_paddles_mul_is_not_taken_for_an_elementwise_product():
    with pytest.raises(ValueError, match="no op named 'mul'"):
        ow.run_op("mul", {"X": X, "Y": X})


def test_double_gradients_follow_the_attributes():
    x, dout, ddx = np.random.default_rng(0).standard_normal((3, 20))
    slope = 1 / (1 + np.exp(-2 * x))
    found = ow.run_op("softplus_double_grad", {"X": x, "DOut": dout, "DDX": ddx}, {"beta": 2})
    np.testing.assert_allclose(found["DX"], 2 * slope * (1 - slope) * dout * ddx, rtol=1e-12)
    np.testing.assert_allclose(found["DDOut"], slope * ddx, rtol=1e-12)
    alone = ow.run_op("gelu_double_grad", {"X": x, "DDX": ddx}, {"approximate": True})["DDOut"]
    np.testing.assert_array_equal(alone, ow.vjp(ow.gelu, x, approximate="tanh")[1](ddx)[0])


WHOLE = np.array([7, -7, 6], np.int32)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "expected"),
    [
        ("dot", {"X": X, "Y": DY}, {}, (X * DY).sum(1)),
        ("norm", {"X": X}, {"axis": 1, "epsilon": 0.0}, X / np.linalg.norm(X, axis=1, keepdims=True)),
        ("sum", {"X": X}, {}, X),
        ("elementwise_div", {"X": WHOLE, "Y": np.array(2, np.int32)}, {}, np.array([3, -3, 3], np.int32)),
        ("logsumexp", {"X": X}, {}, np.log(np.exp(X).sum())),
        ("matmul", {"X": X, "Y": DY}, {"transpose_X": True, "alpha": 2.0}, 2 * X.T @ DY),
        ("clip", {"X": X, "Min": None, "Max": []}, {"min": 0.7, "max": 1.1}, X.clip(0.7, 1.1)),
        ("fill_constant", {}, {"shape": [1], "dtype": 3, "str_value": str(2**53 + 1)}, np.array([2**53 + 1])),
        ("reduce_sum", {"X": [X]}, {"dim": np.array([1]), "use_mkldnn": False}, X.sum(1)),
        ("reduce_sum", {"X": np.ones((0, 3))}, {}, np.zeros(3)),
        ("tanh", {"X": X.T[::-2]}, {}, np.tanh(X.T[::-2])),
    ],
)
def test_paddles_meaning(op, inputs, attributes, expected):
    np.testing.assert_allclose(ow.run_op(op, inputs, attributes)["Out"], expected, rtol=1e-14, strict=True)


def test_a_second_gradient_from_the_result():
    y, ddx = np.tanh(X), X - DY
    found = ow.run_op("tanh_grad_grad", {"Out": y, "DOut": DY, "DDX": ddx})
    np.testing.assert_allclose(found["DOutNew"], -2 * y * DY * ddx, rtol=1e-14)
    np.testing.assert_allclose(found["DDOut"], (1 - y * y) * ddx, rtol=1e-13)


def test_the_cotangent_of_a_number_may_have_one_axis():
    found = ow.run_op("mean_grad", {"X": X, "Out@GRAD": np.array([6.0])})["X@GRAD"]
    np.testing.assert_allclose(found, np.full_like(X, 0.5), strict=True)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "error", "message"),
    [
        ("reduce_softmax", {"X": X}, {}, ValueError, "no op named 'reduce_softmax'"),
        ("equal_grad", {"X": X}, {}, ValueError, "no op named 'equal_grad'"),
        ("exp", {"X": X, "Y": X}, {}, TypeError, "exp has no slot 'Y'; its slots are X"),
        ("dot", {"X": X}, {}, TypeError, "dot needs the slot Y"),
        ("exp", {"X": [X, X]}, {}, TypeError, "takes one array, but got 2"),
        ("mean", {"X": X}, {"axis": 1}, TypeError, "'axis' among its attributes; it has none"),
        ("norm", {"X": X}, {}, TypeError, "norm needs the attribute axis"),
        ("softmax", {"X": X}, {"axis": 0.5}, ValueError, "axis of softmax is 0.5; it must be an integer"),
        ("gelu", {"X": X}, {"approximate": "none"}, ValueError, "it must be True or False"),
        ("cast", {"X": X}, {"out_dtype": 7}, ValueError, "out_dtype of cast is 7"),
        ("arg_max", {"X": X}, {"axis": 0, "dtype": 5}, ValueError, "it must be int32 or int64"),
        ("matmul", {"X": X, "Y": X.T}, {"Scale_x": 2.0}, ValueError, "only 1 is handled"),
        ("swish", {"X": X}, {"beta": 2.0}, ValueError, "only 1 is handled"),
        ("elementwise_add", {"X": X, "Y": X[0]}, {"axis": 2}, ValueError, "it must be from -1 to 1"),
        ("dot", {"X": X, "Y": X.T}, {}, ValueError, "of one shape"),
        ("sum", {"X": [X, X[0]]}, {}, ValueError, "must have one shape"),
        ("clip", {"X": X}, {"min": 2, "max": 1}, ValueError, "above its max"),
        ("pad", {"X": X}, {"paddings": [1, 1]}, ValueError, "two for each of the 2 axes"),
        ("gather", {"X": X, "Index": np.zeros((2, 2), int)}, {}, ValueError, "a vector or a single column"),
        ("slice", {"Input": X}, {"axes": [], "decrease_axis": [0]}, ValueError, "only name axes of size 1"),
        ("fill_constant", {}, {"str_value": "one"}, ValueError, "it must spell a number"),
        ("frobenius_norm", {"X": X * 1j}, {}, TypeError, "takes real arrays"),
        ("square_grad", {"X": WHOLE, "Out@GRAD": WHOLE}, {}, TypeError, "int32, which has no gradient"),
    ],
)
def test_what_is_not_in_the_table_is_refused(op, inputs, attributes, error, message):
    with pytest.raises(error, match=message):
        ow.run_op(op, inputs, attributes)


CALLS = [
    ("elementwise_div", {"X": WHOLE, "Y": WHOLE[::-1] - 2}, {}),
    ("elementwise_mul", {"X": X, "Y": X[:, 0]}, {"axis": 0}),
    ("norm", {"X": X}, {"axis": 0}),
    ("slice", {"Input": X, "StartsTensorList": [WHOLE[:1] - 6]}, {"axes": [1], "ends": [2], "decrease_axis": [1]}),
    ("fill_constant", {"ValueTensor": X[0, :1]}, {"shape": [2]}),
    ("matmul_grad", {"X": X, "Y": DY, "Out@GRAD": X[:, :3]}, {"transpose_Y": True}),
    ("softplus_double_grad", {"X": X, "grad_out": DY, "grad_x@GRAD": X}, {"beta": 2.0}),
]


@pytest.mark.parametrize("library", ["torch", "paddle", "jax.numpy"])
@pytest.mark.parametrize(("op", "inputs", "attributes"), CALLS, ids=[call[0] for call in CALLS])
def test_other_libraries_get_their_own_arrays(library, op, inputs, attributes):
    module = pytest.importorskip(library)
    make = module.to_tensor if library == "paddle" else module.asarray

    def converted(x, make):
        if isinstance(x, list):
            return [converted(each, make) for each in x]
        return make(x.astype("float32" if x.dtype.kind == "f" else x.dtype))

    found, expected = (
        ow.run_op(op, {slot: converted(x, each) for slot, x in inputs.items()}, attributes) for each in (make, np.array)
    )
    for slot, x in expected.items():
        assert type(found[slot]) is type(make(WHOLE))
        np.testing.assert_array_equal(ow.to_numpy(found[slot]), x, strict=True)


@pytest.mark.parametrize(("op", "inputs", "attributes"), CALLS, ids=[call[0] for call in CALLS])
def test_a_repeated_call_is_not_traced_again(op, inputs, attributes, monkeypatch):
    for _ in range(2):
        ow.run_op(op, inputs, attributes)
    monkeypatch.setattr(Node, "__init__", lambda *_: pytest.fail("it was traced again"))
    ow.run_op(op, inputs, attributes)


def test_paddle_is_not_imported():
    code = "import sys, numpy, opwright; opwright.run_op('exp', {'X': numpy.ones(2)}); print('paddle' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
