"""`run_op` with the slots and attributes that Paddle's op tests give."""

import numpy as np
import pytest

import opwright as ow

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
