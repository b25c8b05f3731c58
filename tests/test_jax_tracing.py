"""Traced values that pass for JAX's arrays."""

import re

import jax
import jax.numpy as jnp
import methods
import numpy as np
import pytest

import opwright as ow
from opwright.frontend.jax import TracedJaxArray

pytestmark = pytest.mark.filterwarnings("ignore")
TYPES = ["float32", "float64", "bfloat16", "int32", "int8", "uint8", "bool", "complex64"]
UNARY = """all any max min argmax argmin sum prod mean var std conj conjugate ptp copy round trace diagonal
transpose squeeze ravel flatten"""
OPERATORS = ["+", "-", "*", "/", "//", "%", "<", "<=", ">", ">=", "==", "!=", "&", "|", "^"]
CASES = [
    *[f"x.{name}()" for name in UNARY.split()],
    *methods.operations(OPERATORS, ("x {} y", "3 {} x", "W {} x")),
    *methods.expressions("""
    -x; +x; ~x; abs(x); abs(x - x.max()); x ** 2; abs(x) ** 0.5; 2 ** (x % 4); abs(x) ** (y % 3); x @ y.T; x * 1j
    x * 2.5 * y; x * y.sum(); x > 2.5; x.T; x.mT; x.real; x.imag; x * np.float64(2); N * x; x * N; N[0] @ x.T
    jnp.asarray(x) * jnp.asarray(2.0); x.sum(0); x.sum(-1, keepdims=True); x.sum((0, 1)); x.sum(()); x.sum(0, 'float64')
    x.sum(dtype='int8'); x.mean(1, 'float16'); x.prod(0); x.max(1); x.min(axis=0, keepdims=True); x.all(0)
    x.any(-1, None, True); x.argmax(1); x.argmin(keepdims=True); x.var(0, ddof=1)
    x.std(1, correction=1, keepdims=True); x.ptp(0); x.astype('int32'); x.astype(float); x.astype(jnp.float16)
    x.astype('float64'); x.astype(int); x.clip(1, 2); x.clip(min=0.375); x.clip(None, y); x.round(1); x.dot(y.T)
    x.dot(2); x.trace(1); x.take(I); x.take(I, axis=-1); x.repeat(2); x.repeat(2, 1); x.diagonal(-1); x.reshape(4, 3)
    x.reshape((-1,)); x.reshape(-1); x.transpose(1, 0); x.transpose((2, 0, 1)); x.transpose(-2, -1); x.swapaxes(0, -1)
    x[:1].squeeze(0); x[0]; x[-1, 1]; x[::-1]; x[..., None]; x[I]; x[:, I]; x[I, I]; x[0, :, I]; x[I[0]]; x[I > 0]
    x[x.argmax(0) % 2]; [*x]
    """),
]


def compare(text, shape, types):
    """False if JAX itself cannot do it."""
    x, y = (jnp.asarray(methods.values(shape, dtype, i), dtype) for i, dtype in enumerate(types))
    if "//" in text and "bool" in types:  # an integer divided by 0 has no agreed value
        return False
    constants = {"np": np, "jnp": jnp, "I": jnp.array([1, 0, 1]), "N": np.full(shape, 2), "W": y}
    function, label = eval(f"lambda x, y: {text}", constants), f"{text} of {shape} {types}"
    try:
        expected = function(x, y)
    except (TypeError, ValueError, IndexError, NotImplementedError):
        return False
    try:
        got = ow.op(function)(x, y)
    except TypeError as error:
        if "take its real, imag or abs first" in str(error):  # our ops give complex numbers no order
            return False
        raise
    is_half = "16" in label
    for ours, theirs in zip(methods.leaves(got), methods.leaves(expected), strict=True):
        assert ours.dtype == theirs.dtype, label
        assert ours.weak_type == theirs.weak_type or ours.dtype == bool, label
        methods.assert_close(np.asarray(ours), np.asarray(theirs), is_half, label)
    if types == ("float32", "float32") and getattr(expected, "dtype", None) == "float32":
        weights = jnp.asarray(methods.values(expected.shape, "float32", 2), "float32")
        for ours, theirs in zip(*[m.vjp(function, x, y)[1](weights) for m in (ow, jax)], strict=True):
            methods.assert_close(np.asarray(ours), np.asarray(theirs), is_half, f"the gradient of {label}")
    return True


@pytest.mark.parametrize("text", CASES)
@pytest.mark.sampled(4)
def test_an_expression_means_what_it_does_in_jax(text):
    for x64 in (False, True) if methods.TRIES_ALL else [len(text) % 3 == 0]:
        with jax.enable_x64(x64):
            tried = (compare(text, *kind) for kind in methods.kinds(text, TYPES))
            assert any(list(tried) if methods.TRIES_ALL else tried)


def test_every_method_is_compared():
    assert methods.methods_in(CASES) >= {*TracedJaxArray._computing, *TracedJaxArray._copies}


def test_it_passes_for_an_array():
    def facts(x, seen):
        weak = x.astype("int8") * 2.0
        seen += [isinstance(x, jax.Array), isinstance(weak, jnp.ndarray), isinstance(x, np.ndarray), x.dtype, x.shape]
        seen += [x.size, x.nbytes, x.weak_type, weak.weak_type, x.argmax().dtype, jnp.result_type(x, 1), jnp.ndim(x)]
        return x

    x, ours, theirs = jnp.ones((2, 3)), [], []
    facts(x, theirs), ow.explain(lambda x: facts(x, ours), x)
    assert ours == theirs


def test_augmented_assignment_only_rebinds():
    def function(x):
        y = before = x * 2
        y += 0.5
        x *= 3
        return x + y + before

    np.testing.assert_array_equal(ow.op(function)(jnp.arange(3)), function(jnp.arange(3)), strict=True)


def test_a_real_array_with_a_traced_number():
    w = jnp.arange(3.0)
    np.testing.assert_array_equal(ow.op(lambda x, n: w * n + w**n + x)(w, 2.0), w * 3 + w**2, strict=True)


def test_numpys_functions_give_types_that_jax_has():
    x = jnp.arange(1, 4)
    for function in (np.sqrt, np.sum, np.mean, np.argmax, lambda x: np.add(x, np.ones(3))):
        result = ow.op(function)(x)
        assert result.dtype == jnp.asarray(function(x)).dtype
        np.testing.assert_allclose(result, function(x), rtol=1e-6)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: jnp.exp(x), "jnp.exp, .* ow.exp"),
        (lambda x: jnp.sum(x), r"jnp.sum, .* x.sum\("),
        (lambda x: jnp.array(x), "jnp.array, .* as it is"),
        (lambda x: jax.nn.softmax(x), "jax.nn.softmax, .* ow.softmax"),
        (lambda x: jax.lax.stop_gradient(x), "jax.lax.stop_gradient, .* ow.stop_gradient"),
        (lambda x: x.at[0].set(1, mode="clip"), "mode="),
        (lambda x: x.sum(where=x > 0), "where="),
        (lambda x: x.reshape(3, order="F"), "order="),
        (lambda x: x.take(x.argmax(), mode="wrap"), "mode="),
        (lambda x: x.sort(), "sort"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(TypeError, match=message) as caught:
        ow.op(function)(jnp.ones(3))
    assert __file__ in str(caught.value)


def test_jaxs_functions_are_right_or_refused():
    x = jnp.array([[0.5, 0.25], [0.125, 0.75]])
    names = [(module, name) for module in (jnp, jax.nn, jax.lax, jnp.linalg) for name in dir(module)]
    for module, name in names[:: 1 if methods.TRIES_ALL else 5]:
        function = getattr(module, name)
        if not callable(function) or re.match("_|save|load|from|.*print", name):
            continue
        for count in (1, 2):
            try:
                result, error = ow.op(lambda x: function(*[x] * count))(x), None  # noqa: B023  # called at once
            except Exception as raised:
                result, error = None, raised
            if isinstance(error, TypeError) and "cannot be traced" in str(error):
                continue
            try:
                expected = function(*[x] * count)
            except Exception:
                continue
            assert error is None, f"{name}: {error!r}"
            if isinstance(expected, jax.Array | bool | int):
                np.testing.assert_allclose(result, expected, rtol=1e-6, err_msg=name)


def test_a_list_beside_jax_arrays_keeps_its_numbers():
    def function(x, w):
        return ow.multiply(x * 2 if w[0] == 0.1 else x, w), w[1]

    for w in ([0.1, 0.3], [0.2, 0.7]):
        (found, number), (expected, _) = ow.op(function)(jnp.ones(2), w), function(jnp.ones(2), w)
        assert number == w[1] and found.dtype == expected.dtype and (found == expected).all()
