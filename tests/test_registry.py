"""Kernels by name, registered kernels, the support table, and Paddle's names."""

import inspect

import numpy as np
import pytest
import scipy.special

import opwright as ow
from opwright.dispatch import overrides

X, Y = np.random.default_rng(0).uniform(0.2, 0.9, (2, 4, 6))
INDEX = np.array([[3], [0], [3]])


@pytest.fixture(autouse=True)
def _unregistered(monkeypatch):
    ow.support()  # plug-ins register their kernels for good
    monkeypatch.setattr(overrides, "kernels", {})
    monkeypatch.setattr(overrides, "gradients", {})
    yield
    ow.empty_cache()


def test_the_exact_layout_wins_and_then_any_and_then_the_generated_kernel():
    ow.exp(X)
    ow.register_kernel("exp", dtypes="float64", layout="contiguous")(lambda x: np.full(x.shape, 1.0))
    np.testing.assert_array_equal(ow.exp(X), 1)
    np.testing.assert_allclose(ow.exp(X[:, ::2]), np.exp(X[:, ::2]))
    ow.register_kernel(ow.exp, dtypes=[np.float64])(lambda x: np.full(x.shape, 2.0))
    assert (ow.exp(X)[0, 0], ow.exp(X.T)[0, 0]) == (1, 2)
    np.testing.assert_allclose(ow.exp(X.astype(np.float32)), np.exp(X), rtol=1e-6)
    np.testing.assert_array_equal(ow.exp(X, out=np.ones_like(X), accumulate=True), 2)
    assert ("exp", "cpu", "contiguous", "float64") in ow.support()


def test_a_contiguous_kernel_gets_packed_arrays_inside_a_trace():
    @ow.register_kernel("sin", layout="contiguous")
    def sine(x):
        assert x.flags.c_contiguous
        return np.sin(x) + 1

    value, gradient = ow.value_and_grad(lambda x: ow.sin((x * 2).T).sum())(X)
    assert value == pytest.approx(np.sin(2 * X).sum() + X.size)
    np.testing.assert_allclose(gradient, 2 * np.cos(2 * X))


def test_a_gradient_kernel_is_used_by_differentiation():
    ow.register_kernel("exp_grad")(lambda out, dout: out * dout + 1)
    np.testing.assert_allclose(ow.grad(lambda x: ow.exp(x).sum())(X), np.exp(X) + 1)


def test_a_users_op_with_two_results():
    calls = []

    @ow.op
    def pair(x, scale, *, power):
        return {"scaled": x * scale, "total": (x**power).sum()}

    @ow.register_kernel(pair)
    def tuned(x, scale, *, power):
        calls.append((scale, power))
        return {"scaled": x * scale, "total": np.sum(x**power)}

    def loss(x):
        results = pair(x, 3.0, power=2)
        return results["scaled"].sum() * results["total"]

    np.testing.assert_allclose(ow.grad(loss)(X), 3 * (X**2).sum() + 6 * X.sum() * X)
    assert calls == [(3.0, 2)]


CALLS = {
    "pow": (X, 2), "clip": (X, None, 0.5), "astype": (X, "float32"), "gelu": (X, "tanh"), "softmax": (X, 0),
    "var": (X, 1), "logsumexp": (X, 1), "argmax": (X, 1), "concatenate": ([X, Y], 1), "einsum": ("ij,kj", X, Y),
    "scatter_nd": (INDEX, Y[:3], (4, 6)), "scatter_reduce": (X, INDEX[:, 0], Y[:3], 0), "take": (X, INDEX, 1),
    "pad": (X, 1, 2.5), "full_like": (X, 2.5, "float32"), "sum": (X, 0),
}  # fmt: skip


@pytest.mark.parametrize("name", CALLS)
def test_a_kernel_gets_the_ops_own_arguments(name):
    op, seen = getattr(ow, name), []
    expected, signature = op(*CALLS[name]), inspect.signature(op)
    ow.register_kernel(name)(lambda *args, **options: seen.append(signature.bind(*args, **options)) or expected)
    op(*CALLS[name])
    wanted = signature.bind(*CALLS[name])
    wanted.apply_defaults()
    for parameter, value in seen[0].arguments.items():
        np.testing.assert_array_equal(value, wanted.arguments[parameter], parameter)


def test_a_kernel_cannot_change_the_type():
    ow.register_kernel("exp")(lambda x: np.exp(x, dtype=np.float32))
    with pytest.raises(TypeError, match=r"returned float32 .* must return float64"):
        ow.exp(X)


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        ("exq", {}, "no kernel named 'exq' .exp"),
        (print, {}, "must be a kernel's name"),
        ("exp", {"backend": "tpu"}, "there are cpu, cuda"),
        ("exp", {"layout": "NCHW"}, "'any' or 'contiguous'"),
        ("exp_grad", {"dtypes": "int8"}, "it takes float16, bfloat16, float32, float64"),
    ],
)
def test_a_bad_registration_says_what_there_is(op, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ow.register_kernel(op, **options)


def test_an_ops_floating_types_are_those_of_its_gradient():
    floating = {row for row in ow.support() if "float" in row.dtype and row.layout == "any"}
    gradients = {row for row in floating if row.op.endswith("_grad") and "double" not in row.op}
    names = {row.op for row in gradients}
    assert gradients == {row._replace(op=f"{row.op}_grad") for row in floating if f"{row.op}_grad" in names}


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "expected"),
    [
        ("exp", {"X": X}, None, np.exp(X)),
        ("reduce_prod", {"X": X}, {"dim": [1], "keep_dim": True}, X.prod(1, keepdims=True)),
        ("reduce_sum", {"X": X}, {}, X.sum(0)),
        ("reduce_max", {"X": X}, {"dim": [1], "reduce_all": True}, X.max()),
        (
            "logsumexp",
            {"X": X},
            {"axis": [0, -1], "keepdim": True, "reduce_all": False},
            scipy.special.logsumexp(X, keepdims=True),
        ),
        ("where_index", {"Condition": X > 0.5}, {}, np.argwhere(X > 0.5)),
        ("where", {"Condition": X > 0.5, "X": X, "Y": Y}, {}, np.where(X > 0.5, X, Y)),
        ("fill_constant", {}, {"shape": [2, 3], "value": 3.5}, np.full((2, 3), 3.5, np.float32)),
        (
            "fill_constant",
            {"ShapeTensor": np.array([2])},
            {"dtype": 3, "str_value": str(2**63 - 1)},
            np.full(2, 2**63 - 1),
        ),
        ("fill_any_like", {"X": X}, {"value": 2.0, "dtype": -1}, np.full_like(X, 2)),
        (
            "slice",
            {"Input": X},
            {"axes": [0, 1], "starts": [1, 2], "ends": [2, 99], "decrease_axis": [0], "infer_flags": [1, 1]},
            X[1, 2:],
        ),
        ("strided_slice", {"Input": X}, {"axes": [1], "starts": [5], "ends": [0], "strides": [-2]}, X[:, 5:0:-2]),
        ("gather_nd", {"X": X, "Index": INDEX}, {}, X[[3, 0, 3]]),
        ("index_select", {"X": X, "Index": INDEX[:, 0]}, {"dim": 1}, X[:, [3, 0, 3]]),
        ("elementwise_sub", {"X": X, "Y": Y[:, 0]}, {"axis": 0}, X - Y[:, :1]),
        ("elementwise_max", {"X": X, "Y": Y}, {"axis": -1}, np.maximum(X, Y)),
        ("cast", {"X": X}, {"in_dtype": 6, "out_dtype": 4}, X.astype(np.float16)),
        ("concat", {"X": [("x0", X), ("x1", Y)]}, {"axis": 1}, np.hstack([X, Y])),
        ("arg_max", {"X": X}, {"axis": 1, "dtype": 2}, X.argmax(1).astype(np.int32)),
        ("pad", {"X": X}, {"paddings": [0, 1, 2, 3], "pad_value": 9.0}, np.pad(X, [(0, 1), (2, 3)], constant_values=9)),
        ("matmul_v2", {"X": X, "Y": Y}, {"trans_y": True}, X @ Y.T),
    ],
)
def test_paddles_names(op, inputs, attributes, expected):
    np.testing.assert_allclose(ow.run_op(op, inputs, attributes)["Out"], expected, rtol=1e-13, strict=True)


def test_paddles_gradient_ops():
    def results(op, inputs, **attributes):
        return {slot: array.tolist() for slot, array in ow.run_op(op, inputs, attributes).items()}

    assert results("exp_grad", {"Out": X, "Out@GRAD": Y}) == {"X@GRAD": (X * Y).tolist()}
    assert results("relu_grad_grad", {"Out": X - 0.5, "DDX": Y}) == {"DDOut": (Y * (X > 0.5)).tolist()}
    factors = {"X": np.array([[3.0, 0, 5]]), "Out@GRAD": np.ones(1)}
    assert results("reduce_prod_grad", factors, dim=[1]) == {"X@GRAD": [[0, 15, 0]]}
    scattered = results("scatter_nd_add_grad", {"Index": INDEX, "Updates": X[:3], "Out@GRAD": Y})
    assert scattered == {"X@GRAD": Y.tolist(), "Updates@GRAD": Y[[3, 0, 3]].tolist()}
    sliced = results(
        "slice_grad", {"Input": X[:2], "Out@GRAD": Y[0]}, axes=[0], starts=[1], ends=[2], decrease_axis=[0]
    )
    assert sliced == {"Input@GRAD": [[0] * 6, Y[0].tolist()]}


def test_unknown_paddle_names_are_errors():
    with pytest.raises(ValueError, match="no op named 'conv2d'"):
        ow.run_op("conv2d", {"X": X})
    with pytest.raises(TypeError, match="unexpected keyword argument 'gamma'"):
        ow.run_op("softplus", {"X": X}, {"gamma": 2})
