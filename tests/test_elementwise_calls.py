"""How elementwise ops take their operands and write their results."""

import inspect
import itertools
import pickle

import numpy as np
import pytest
from layouts import LAYOUTS, held, held_somehow, random_shape, random_values
from references import ACTIVATIONS, FLOATS, UNARY, assert_identical, type_name, widened

import opwright as ow
from opwright.ops.define import ELEMENTWISE
from opwright.testing import sample


@pytest.mark.parametrize("dtype", FLOATS, ids=type_name)
@pytest.mark.parametrize("name", [*UNARY, *ACTIVATIONS])
def test_a_result_depends_on_neither_its_position_nor_its_neighbours(name, dtype):
    random, op = np.random.default_rng(0), getattr(ow, name)
    x = np.sort(widened(random.choice(sample(dtype, 3000), 3000))).astype(dtype)
    expected, order = op(x), random.permutation(x.size)
    assert_identical(op(x[order]), expected[order])
    starts = itertools.accumulate(range(1, 70), initial=0)
    pieces = [op(x[order[start:end]]) for start, end in itertools.pairwise(starts)]
    assert_identical(np.concatenate(pieces), expected[order][: 69 * 35])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("name", "dtype"), [("sin", np.float32), ("log", np.float64), ("exp", np.float16)])
def test_a_result_does_not_depend_on_the_layout(name, dtype, layout):
    x, op = np.random.default_rng(0).choice(sample(dtype, 1000), (37, 45)), getattr(ow, name)
    assert_identical(op(held(x, layout)), op(x))
    out = held(np.zeros_like(x), layout)
    assert op(x, out=out) is out
    assert_identical(out.astype(dtype), op(x))


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.sampled(2)
def test_broadcasting_in_any_layouts(seed):
    random = np.random.default_rng(seed)
    shape, dtype = random_shape(random, random.integers(5)), [np.float32, np.float64, np.int16, np.uint8][seed % 4]

    def operand():
        own = [1 if random.random() < 0.25 else n for n in shape][random.integers(2) :]
        return held_somehow(random_values(random, own, dtype), random)

    x, y = operand(), operand()
    with np.errstate(over="ignore"):
        expected = np.asarray(x - y)
        if seed % 3 == 0:
            return assert_identical(ow.subtract(x, y), expected)
        before = random_values(random, shape, dtype)
        out = held_somehow(before, random)
        assert ow.subtract(x, y, out=out, accumulate=seed % 3 == 2) is out
        assert_identical(out.astype(dtype), before + expected if seed % 3 == 2 else np.broadcast_to(expected, shape))


@pytest.mark.parametrize("order", [*itertools.permutations(range(3))], ids=str)
def test_a_result_keeps_the_memory_order(order):
    x = np.ones((5, 20, 30), np.float32).transpose(order)
    assert ow.negative(x).strides == x.strides
    assert ow.subtract(np.ones(x.shape[-1], np.float32), x).strides == x.strides
    assert ow.negative(x[::-1, ::2]).strides == (-x[::-1, ::2]).strides


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,), (1,) * 40, (2,) * 12], ids=str)
def test_odd_shapes(shape):
    x = np.asarray(np.random.default_rng(0).standard_normal(shape))
    assert_identical(ow.negative(x), -x)
    assert_identical(ow.subtract(x, 1.0, out=np.ones(shape), accumulate=True), 1 + (x - 1))


def test_read_only_mapped_and_repeated_data(tmp_path):
    values = np.arange(600.0).reshape(20, 30)
    np.save(tmp_path / "x.npy", values)
    assert_identical(ow.negative(np.load(tmp_path / "x.npy", mmap_mode="r")), -values)
    out = np.load(tmp_path / "x.npy", mmap_mode="r+")
    assert ow.negative(np.broadcast_to(values[0], (20, 30)), out=out) is out
    out.flush()
    assert_identical(np.load(tmp_path / "x.npy"), np.tile(-values[0], (20, 1)))


OVERLAPS = {
    "same": (lambda b: b, lambda b: b),
    "ahead": (lambda b: b[:-1], lambda b: b[1:]),
    "behind": (lambda b: b[1:], lambda b: b[:-1]),
    "reversed": (lambda b: b, lambda b: b[::-1]),
    "spread": (lambda b: b[: b.size // 2], lambda b: b[::2]),
    "interleaved": (lambda b: b[::2], lambda b: b[1::2]),
    "transposed": (lambda b: b.reshape(2 * [int(b.size**0.5)]), lambda b: b.reshape(2 * [int(b.size**0.5)]).T),
    "one element": (lambda b: b[3, ...], lambda b: b),
    "one row": (lambda b: b.reshape(2, -1)[0], lambda b: b.reshape(2, -1)),
    "narrower": (lambda b: b.view(np.float32)[: b.size], lambda b: b),
    "wider": (lambda b: b, lambda b: b.view(np.float32)[: b.size]),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("overlap", OVERLAPS)
def test_out_may_overlap_an_operand_in_any_way(overlap, accumulate):
    source, target = OVERLAPS[overlap]
    for length in (36, 36, 400**2, 36):
        ours = np.random.default_rng(0).integers(1, 100, length).astype(np.float64)
        apart = ours.copy()
        ow.exp(source(ours.copy()), out=target(apart), accumulate=accumulate)
        ow.exp(source(ours), out=target(ours), accumulate=accumulate)
        assert ours.tobytes() == apart.tobytes()


def test_out_of_another_type_gets_the_result_converted():
    x = np.array([0.1, 1.5, -3], np.float32)
    assert_identical(ow.exp(x, out=np.empty(3)), ow.exp(x).astype(np.float64))
    assert_identical(ow.less(x, 1, out=np.ones(3, np.int8), accumulate=True), np.array([2, 1, 2], np.int8))
    halves = np.ones(3, np.float16)
    assert_identical(ow.multiply(x, x, out=halves, accumulate=True), (1 + x * x).astype(np.float16))


X = np.ones((2, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda out: ow.add(X, np.ones(4), out=out), ValueError, r"add: .*\(2, 3\).*\(4,\)"),
        (lambda out: ow.exp(np.ones(4), out=out), ValueError, r"exp: .*out.*\(2, 3\)"),
        (lambda out: ow.exp(X, out=out[0]), ValueError, r"exp: .*out.*\(3,\)"),
        (lambda out: ow.exp(X, out=out.view(np.int64)), TypeError, "exp: .*int64"),
        (lambda out: ow.exp(X, out=np.broadcast_to(out, (2, 3))), ValueError, "exp: out is read-only"),
        (lambda out: ow.exp(X, out=np.ndarray((2, 3), float, out, 0, (8, 8))), ValueError, "exp: .*share"),
        (lambda out: ow.exp(X, out=[out]), TypeError, "exp: out must be .* list"),
        (lambda out: ow.exp(X, accumulate=True), ValueError, "exp: .*pass out"),
        (lambda out: ow.exp(np.ma.masked_less(X, 0), out=out), TypeError, "exp: .*mask"),
        (lambda out: ow.exp(X, out=np.ma.masked_array(out)), TypeError, "exp: .*mask"),
        (lambda out: ow.exp("text", out=out), TypeError, "exp: .*not supported"),
        (lambda out: ow.exp(X.astype(object), out=out), TypeError, "exp: .*object"),
        (lambda out: ow.exp(X.astype("m8[s]"), out=out), TypeError, "exp: .*timedelta"),
        (lambda out: ow.exp(None, out=out), TypeError, "exp: .*None"),
        (lambda out: ow.add(X, None, out=out), TypeError, "add: .*None"),
        (lambda out: ow.where(X, None, X, out=out), TypeError, "where: .*None"),
        (lambda out: ow.clip(None, 0, 1, out=out), TypeError, "clip: .*None"),
        (lambda out: ow.less(X, None, out=out), TypeError, "less: .*None"),
        (lambda out: ow.astype(None, "float32", out=out), TypeError, "astype: .*None"),
        (lambda out: ow.pow(None, 2, out=out), TypeError, "pow: .*None"),
        (lambda out: ow.negative(X > 0, out=out), TypeError, "negative: bool is not supported"),
        (lambda out: ow.bitwise_and(X, X, out=out), TypeError, "bitwise_and: float64 is not supported"),
        (lambda out: ow.astype(X, "float33", out=out), TypeError, "astype: .*float33"),
        (lambda out: ow.astype(X, None, out=out), TypeError, "astype: .*None"),
        (lambda out: ow.gelu(X, "fast", out=out), ValueError, "gelu: approximate is 'fast'"),
        (lambda out: ow.gelu(np.ones(4), out=out), ValueError, "gelu: .*out"),
    ],
)
def test_a_bad_call_says_what_is_wrong_and_writes_nothing(call, error, message):
    out = np.zeros((2, 3))
    ow.exp(X, out=np.empty_like(out))  # a plan for a similar call must not let it through
    for _ in range(2):
        with pytest.raises(error, match=message):
            call(out)
    assert not out.any()


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_an_op_is_a_plain_function(name):
    op = getattr(ow, name)
    assert inspect.isfunction(op) and op.__name__ == name and op.__doc__
    assert pickle.loads(pickle.dumps(op)) is op
    parameters = inspect.signature(op).parameters
    assert list(parameters)[-2:] == ["out", "accumulate"]
    assert all(parameter.annotation is not parameter.empty for parameter in parameters.values())


def test_operands_may_be_named():
    assert_identical(ow.subtract(y=1, x=X), X - 1)
    assert_identical(ow.clip(X, max=0.5), X / 2)
