"""Built-in ops on JAX arrays against jax.numpy: types, weakness and devices."""

import itertools

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import processes
import pytest

import opwright as ow
from opwright.dispatch.call import BoundCall, is_bare
from opwright.interop import jax as jax_hosts
from opwright.ir import context
from opwright.ir.elementwise import as_node
from opwright.ir.node import OPS
from opwright.ops.define import ELEMENTWISE

pytestmark = pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
SAMPLES = 12  # of the types of each op's operands; 400 covers them all
VALUES = np.array([[1, 2], [3, 1]])
# Whether JAX's result is weak follows from how it happens to write these, and ours may differ.
ANY_WEAKNESS = {"log2", "log10", "gamma", "hypot", "sinc", "logaddexp", "pow", "zeros_like", "ones_like"}
NARROW = ["bool", "uint8", "int8", "uint32", "int32", "bfloat16", "float16", "float32", "complex64"]
_SPECIAL = ("gamma", "digamma", "betaln", "erfc", "erfinv", "i0", "i0e", "i1", "i1e")
THEIRS = {
    **{name: getattr(jax.scipy.special, name) for name in _SPECIAL},
    **dict.fromkeys(("erfcinv", "erfcx", "logit", "ndtri", "log_ndtr", "ndtr"), jnp.exp),  # JAX's take fewer types,
    "lgamma": jax.scipy.special.gammaln,
    "log_sigmoid": lambda x: jnp.log1p(jnp.exp(x)),
    "erf": jax.scipy.special.erf,
    "xlogy": jax.scipy.special.xlogy,
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + 1 / jnp.exp(x)),
    "silu": lambda x: jnp.exp(x) * 0 + x / (1 + 1 / jnp.exp(x)),
    "gelu": jnp.exp,  # for its type
    "softplus": lambda x: jnp.log1p(jnp.exp(x)),
    "relu": lambda x: jnp.maximum(x, x),
    "norm": lambda x: jnp.linalg.vector_norm(jnp.sqrt(x)),
    "logsumexp": jax.nn.logsumexp,
    "softmax": lambda x: jax.nn.softmax(jnp.sqrt(x) ** 2),
    "log_softmax": lambda x: jax.nn.log_softmax(jnp.sqrt(x) ** 2),
}
UNARY = [name for name, listing in ELEMENTWISE.items() if listing.arity == 1]
BINARY = [name for name, listing in ELEMENTWISE.items() if listing.arity == 2]
REDUCTIONS = ["sum", "prod", "mean", "var", "std", "max", "min", "any", "all", "argmax", "argmin"]
ONE_ARRAY = [*UNARY, *REDUCTIONS, "norm", "logsumexp", "softmax", "log_softmax", "zeros_like", "ones_like"]
# Each takes the library and two arrays of shape (2, 2).
OTHERS = {
    "where": lambda m, x, y: m.where(VALUES > 1, x, y),
    "clip": lambda m, x, y: m.clip(x, y, y),
    "matmul": lambda m, x, y: m.matmul(x, y),
    "dot": lambda m, x, y: m.dot(x, y),
    "einsum": lambda m, x, y: m.einsum("ij,ij->i", x, y),
    "concatenate": lambda m, x, y: m.concatenate([x, y]),
    "stack": lambda m, x, y: m.stack([x, y], -1),
}


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def x64(request):
    with jax.enable_x64(request.param):
        yield request.param


def samples(x64):
    names = NARROW + ["uint64", "int64", "float64", "complex128"] * x64
    weak = [jnp.full((2, 2), 2), jnp.full((2, 2), 2.0)]
    return [*[jax.device_put(VALUES.astype(jnp.dtype(name))) for name in names], *weak]


def our_type(function, *operands):
    """The type and weakness of a result, from its graph alone, since thousands of kernels would take too long."""
    host, found = jax_hosts.host_of(next(x for x in operands if not is_bare(x))), []

    def traced(*nodes):
        result = function(
            *[as_node(x) if type(x) is complex else node for x, node in zip(operands, nodes, strict=True)]
        )
        found.append((context.promotion().stored(result.dtype).numpy, context.promotion().is_weak(result)))

    BoundCall("test", host, None, False, operands).record(traced)
    return found[0]


def differences(ours, theirs, cases, weakness=True):
    """Types that either side lacks are skipped."""
    found, compared = [], 0
    for operands in cases:
        try:
            expected, got = jax.eval_shape(theirs, *operands), our_type(ours, *operands)
        except (TypeError, ValueError):
            continue
        compared += 1
        if got[0] != expected.dtype or (weakness and got[0] != np.bool_ and got[1] != expected.weak_type):
            found.append(f"{[str(jax.typeof(x)) for x in operands]}: {got}, not {expected}")
    assert compared
    return found


def assert_same(ours, theirs):
    assert isinstance(ours, jax.Array)
    assert (ours.dtype, ours.weak_type, ours.shape) == (theirs.dtype, theirs.weak_type, theirs.shape)
    np.testing.assert_allclose(np.asarray(ours, complex), np.asarray(theirs, complex), rtol=1e-6)


def counterpart(name):
    return THEIRS.get(name) or getattr(jnp, name)


def some(cases, count, name):
    return [cases[i] for i in np.random.default_rng(list(name.encode())).permutation(len(cases))[:count]]


@pytest.mark.parametrize("name", ONE_ARRAY)
@pytest.mark.sampled(2)
def test_types_of_ops_of_one_array(name, x64):
    cases = some([[x] for x in samples(x64)], 20 if name in REDUCTIONS else SAMPLES // 2, name)
    assert not differences(OPS[name], counterpart(name), cases, name not in ANY_WEAKNESS)


@pytest.mark.parametrize("name", BINARY)
@pytest.mark.sampled(3)
def test_types_of_ops_of_two_arrays(name, x64):
    arrays = [*samples(x64), jnp.float32(2), jnp.asarray(2.0)]
    pairs = list(itertools.product(arrays, [*arrays, True, 2, 2.0, 2j]))
    cases = pairs if name == "add" else some(pairs, SAMPLES * (3 if "bitwise" in name else 1), name)
    assert not differences(OPS[name], counterpart(name), cases, name not in ANY_WEAKNESS)


@pytest.mark.parametrize("name", OTHERS)
def test_types_of_other_ops(name, x64):
    cases, call = some(list(itertools.product(samples(x64), repeat=2)), SAMPLES, name), OTHERS[name]
    assert not differences(lambda x, y: call(ow, x, y), lambda x, y: call(jnp, x, y), cases)


CALLS = {
    "argmax": lambda m, x: m.argmax(x),
    "argmin": lambda m, x: m.argmin(x, 1),
    "nonzero": lambda m, x: m.nonzero(x > 1)[1],
    "argwhere": lambda m, x: m.argwhere(x > 1),
    "sum": lambda m, x: m.sum(x.astype("uint8")),
    "mean": lambda m, x: m.mean(x.astype("int16"), 0),
    "wide sum": lambda m, x: m.sum(x, dtype="float64"),
    "to float64": lambda m, x: m.astype(x, "float64"),
    "to complex128": lambda m, x: m.astype(x, "complex128"),
    "to int64": lambda m, x: m.astype(x * 1e9, "int64"),
    "to strong": lambda m, x: m.astype(x.astype("int8") * 1.5, float),
    "fill": lambda m, x: m.full_like(x, 3, "int64"),
    "fill with an array": lambda m, x: m.full((3,), x[0, 0]),
    "choice of floats": lambda m, x: m.where(x > 1, 0.5, -1.0),
    "choice of integers": lambda m, x: m.where(x > 1, 1, 0),
    "weak product": lambda m, x: m.multiply(m.multiply(x.astype("int8"), 0.5), x.astype("float16")),
    "weak complex": lambda m, x: m.multiply(x.astype("int8"), 0.5j),
    "weak gather": lambda m, x: m.take(x.astype("int8") * 0.5, np.array([3, 0])),
    "gather": lambda m, x: m.take_along_axis(x, m.argmax(x, 1, keepdims=True), 1),
    "pad": lambda m, x: m.pad(x.astype("int8"), 1),
    "NumPy operand": lambda m, x: m.add(x.astype("float16"), VALUES / 2),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.sampled(3)
def test_results(name, x64):
    x, call = jnp.asarray(VALUES, "float32"), CALLS[name]
    assert_same(call(ow, x), call(jnp, x))
    if name not in ("nonzero", "argwhere"):
        assert_same(ow.op(lambda x: call(ow, x))(x), call(jnp, x))


def test_plans_follow_x64_and_weakness():
    def scaled(x, factor):
        return x * factor, x.argmax(), factor[None]

    fused, x = ow.op(scaled), jnp.asarray(VALUES, "float16")
    for x64, is_weak in list(itertools.product([False, True], repeat=2)) * 2:
        factor = jnp.asarray(2.0) if is_weak else jnp.float32(2)
        with jax.enable_x64(x64):
            for function in (fused, ow.op(scaled)):
                for ours, theirs in zip(function(x, factor)[:2], scaled(x, factor)[:2], strict=True):
                    assert_same(ours, theirs)
            assert fused(x, factor)[2].weak_type is is_weak
            assert_same(ow.multiply(x, factor), x * factor)
            assert_same(ow.argmax(x), x.argmax())
            assert_same(ow.sum(x > 1), (x > 1).sum())


def test_an_integer_that_jax_cannot_hold_is_an_error():
    x = jnp.ones(2)
    for function in (lambda x, n: ow.where(x > 0, n * n, 0), lambda x, n: (x, ow.multiply(n, n))):
        fused = ow.op(function)
        assert int(jax.tree.leaves(fused(x, 40_000))[-1].max()) == 1_600_000_000
        with pytest.raises(OverflowError, match="2500000000 does not fit"):
            fused(x, 50_000)


def test_gradients_of_python_numbers(x64):
    def f(x, scale):
        return x.max(1) * x.var(1) * scale

    x, ones = jnp.asarray(VALUES, "float32"), jnp.ones(2, "float32")
    expected = jax.vjp(f, x, 2.0)[1](ones)
    for found in ow.vjp(f, x, 2.0)[1](ones), ow.grad(lambda *args: f(*args).sum(), (0, 1))(x, 2.0):
        for ours, theirs in zip(found, expected, strict=True):
            assert_same(ours, theirs)


def _on_three_devices():
    import jax
    import jax.numpy as jnp
    import pytest

    first, second, third = jax.devices()
    free = jnp.ones((300, 300))
    here, there = (jax.device_put(free, device) for device in (first, second))
    pairs = [(free, free), (here, free), (free, there), (there, there), (there, np.ones(300)), (free, free)]
    for default in (None, third):
        with jax.default_device(default):
            for x, y in pairs:
                expected = x + y
                gradient = ow.grad(lambda x, y: (x * y).sum())(x, y)
                closure = ow.op(lambda x, y=y: ow.add(x, y))
                for z in ow.add(x, y), ow.matmul(x, y), gradient, closure(x):
                    assert (z.device, z.committed) == (expected.device, expected.committed)
    assert ow.nonzero(there)[0].device == ow.vjp(ow.exp, there)[1](free)[0].device == second
    with pytest.raises(ValueError, match="on cpu:0 and cpu:1; move them"):
        ow.add(here, there)
    mesh = jax.sharding.Mesh(np.array([first, second]), "i")
    with pytest.raises(ValueError, match="must be on one CPU"):
        ow.add(jax.device_put(free, jax.NamedSharding(mesh, jax.P("i"))), free)


def test_results_stay_on_their_device():
    processes.run(_on_three_devices, XLA_FLAGS="--xla_force_host_platform_device_count=3")
