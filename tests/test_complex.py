"""complex64 and complex128, against the C library in long double, cmath, mpmath, NumPy and PyTorch."""

import cmath
import itertools
import math

import mpmath
import numpy as np
import pytest
from layouts import LAYOUTS, held
from references import COMPLEX, COMPLEX_FUNCTIONS, COMPLEX_ULP, complex_error, complex_sample, type_name

import opwright as ow

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
each_complex = pytest.mark.parametrize("dtype", COMPLEX, ids=type_name)
needs_long_double = pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="it is the reference")
IN_CMATH = [name for name in COMPLEX_FUNCTIONS if hasattr(cmath, name)]
SPECIAL = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 2.5, -2.5, math.inf, -math.inf, math.nan]
GRID = np.array([complex(re, im) for re, im in itertools.product(SPECIAL, SPECIAL)])


def drawn(*shape, dtype=np.complex128, seed=0):
    random = np.random.default_rng(seed)
    return np.asarray(random.standard_normal(shape) + 1j * random.standard_normal(shape)).astype(dtype)


def assert_close(result, expected, tolerance=1e-13):
    np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance, strict=True)


def assert_within_bound(result, exact, *inputs):
    errors = complex_error(result, exact)
    worst = errors.argmax()
    assert errors[worst] <= COMPLEX_ULP, f"{result[worst]} for {exact[worst]} at {[z[worst] for z in inputs]}"


@needs_long_double
@each_complex
@pytest.mark.parametrize("name", COMPLEX_FUNCTIONS)
@pytest.mark.sampled(3)
def test_values(name, dtype):
    z = complex_sample(name, dtype, 20_000)
    assert_within_bound(getattr(ow, name)(z), COMPLEX_FUNCTIONS[name](z.astype(np.clongdouble)), z)


@needs_long_double
@each_complex
@pytest.mark.parametrize("name", ["multiply", "divide"])
def test_products_and_quotients(name, dtype):
    z = complex_sample(name, dtype, 20_000)
    w = np.random.default_rng(0).permutation(z)
    z, w = z[w != 0], w[w != 0]
    assert_within_bound(getattr(ow, name)(z, w), getattr(np, name)(z.astype(np.clongdouble), w), z, w)


@pytest.mark.parametrize("name", IN_CMATH)
def test_values_against_mpmath(name):
    z = drawn(60) * np.logspace(-3, 2, 60)
    with mpmath.workprec(120):
        exact = np.array([complex(getattr(mpmath, name)(mpmath.mpc(each))) for each in z])
    assert_within_bound(getattr(ow, name)(z), exact, z)


@each_complex
@pytest.mark.parametrize("name", IN_CMATH)
def test_branch_cuts_and_special_values(name, dtype):
    """cmath raises where C signals an invalid operation or a pole, so there the C library is the reference."""
    for z, result in zip(GRID.tolist(), getattr(ow, name)(GRID.astype(dtype)).tolist(), strict=True):
        try:
            expected = getattr(cmath, name)(z)
        except ValueError:
            expected = complex(COMPLEX_FUNCTIONS[name](np.clongdouble(z)))
            expected = complex(math.nan, math.nan) if name in ("tan", "tanh") else expected  # C11 changed these
        # Annex G leaves some signs open where the argument is not finite.
        is_open = cmath.isnan(z) or cmath.isnan(expected) or (name[:3] in ("exp", "tan") and expected.imag == 0)
        is_open = (is_open or (name == "tan" and expected.real == 0)) and not cmath.isfinite(z)
        for got, wanted in ((result.real, expected.real), (result.imag, expected.imag)):
            got, wanted = (abs(got), abs(wanted)) if is_open else (got, wanted)
            assert got == pytest.approx(wanted, rel=1e-6, abs=0, nan_ok=True), (z, result, expected)
            assert math.isnan(got) or math.copysign(1, got) == math.copysign(1, wanted), (z, result, expected)


def test_infinities_in_products_and_quotients():
    infinite, finite = GRID[np.isinf(GRID)][:, None], GRID[np.isfinite(GRID) & (GRID != 0)]
    assert np.isinf(ow.multiply(infinite, finite)).all() and np.isinf(ow.multiply(infinite, infinite.T)).all()
    assert np.isinf(ow.divide(infinite, finite)).all() and np.isinf(ow.divide(finite, 0j)).all()
    assert (ow.divide(finite, infinite) == 0).all() and (ow.abs(infinite) == math.inf).all()
    assert np.isnan(ow.divide(0j, 0j)) and np.isnan(ow.multiply(infinite, 0j)).all()


@each_complex
def test_arithmetic_and_logic(dtype):
    z, w = (grid.ravel().astype(dtype) for grid in np.meshgrid(GRID, GRID))
    ones = ("negative", "conj", "real", "imag", "isnan", "isinf", "isfinite", "logical_not")
    twos = ("add", "subtract", "equal", "not_equal", "logical_and")

    def everything(library):
        return lambda z, w: [
            *[getattr(library, name)(z) for name in ones],
            *[getattr(library, name)(z, w) for name in twos],
            library.where(z, z, w.real),
        ]

    for result, expected in zip(ow.op(everything(ow))(z, w), everything(np)(z, w), strict=True):
        assert result.dtype == expected.dtype
        np.testing.assert_array_equal([result.real, result.imag], [expected.real, expected.imag])
    assert not ow.op(lambda z: (z * z.conj()).imag)(drawn(99, dtype=dtype)).any()


def test_powers():
    z, w = drawn(2, 200)
    for exponent in (2, 0.5, -1, 0, 3, -7, 2.5, 100, 1 + 2j, w):
        np.testing.assert_allclose(ow.pow(z, exponent), (z.astype(np.clongdouble) ** exponent), rtol=1e-13)
    assert ow.pow(np.array([1j, 0, 0, 2]), np.array([3, 0, 2.5, 10])).tolist() == [-1j, 1, 0, 1024]


def test_result_types_and_conversions():
    operands = [np.ones(2, kind) for kind in "?bhqefdFD"] + [np.complex64(1), np.complex128(1), 1, 1.0, 1j]
    found = []

    def trace(*given):
        found.extend((a + b).dtype for a in given[:9] for b in given)
        return -given[1]

    ow.op(trace)(*operands)
    assert found == [(a + b).dtype for a in operands[:9] for b in operands]
    z = np.array([0, 1.5j, -2.75 + 1j])
    assert_close(ow.astype(z, np.complex64), z.astype(np.complex64))
    assert_close(ow.astype(z, np.float16), z.real.astype(np.float16))
    assert ow.astype(z, np.int8).tolist() == [0, 0, -2] and ow.astype(z, bool).tolist() == [False, True, True]
    assert_close(ow.astype(np.arange(3), complex), np.arange(3) + 0j)


def test_python_numbers():
    x, rotate = np.ones(3, np.float32), ow.op(lambda x, factor: x * factor + 0.25j + np.complex64(1j))
    for number in (2j, 1.5 - 3j):
        assert_close(ow.multiply(x, number), x * number)
        assert_close(rotate(x, number), x * number + 1.25j)
    assert_close(ow.exp(1j), np.exp(np.array(1j)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_out(layout):
    z = drawn(23, 41, dtype=np.complex64)
    np.testing.assert_array_equal(ow.square(held(z, layout)), ow.square(z))
    out = held(z, layout)
    assert ow.square(out, out=out, accumulate=True) is out
    np.testing.assert_array_equal(out, z + ow.square(z))


def test_overlap_and_memory_order():
    z = drawn(30, 40)
    assert ow.conj(z.T).strides == z.T.strides
    ours = z.copy()
    ow.add(ours.imag, ours[::-1], out=ours)
    ow.abs(ours, out=ours.imag)
    expected = z.imag + z[::-1]
    assert_close(ours, expected.real + 1j * abs(expected))


@pytest.mark.parametrize("axis", [None, 0, 1, 2])
@pytest.mark.sampled(2)
def test_reductions(axis):
    z = drawn(3, 50, 700)
    z /= abs(z) ** 0.999
    for name in ("sum", "mean", "prod", "var", "any", "all"):
        assert_close(getattr(ow, name)(z, axis), np.asarray(getattr(np, name)(z, axis)), 1e-11)
    assert_close(ow.norm(z, axis), np.asarray(np.linalg.norm(z, axis=axis)))


def test_reductions_at_the_edges():
    factors = np.array([1e30j] * 100 + [1e-30j] * 100 + [2 + 1j], np.complex64)
    assert_close(ow.prod(factors), np.array(2 + 1j, np.complex64), 1e-5)
    assert ow.prod(factors[:0]) == 1 and ow.sum(factors[:0]) == 0 and ow.prod(np.array([0, 1j])) == 0
    assert_close(ow.sum(factors[-1:], dtype=complex), np.array(2 + 1j))
    assert_close(ow.sum(np.full((200_000, 2), 0.1j, np.complex64), 0), np.full(2, 20_000j, np.complex64), 1e-6)


@each_complex
def test_indexing_and_creation(dtype):
    z, index = drawn(40, 30, dtype=dtype), np.random.default_rng(0).integers(-30, 30, (500, 2))
    z[3, 4], z[5, 6] = 0, 1j
    assert_close(ow.gather_nd(z, index), z[tuple(index.T)])
    assert_close(ow.take(z, index[:, 0], 0), z[index[:, 0]])
    assert ow.take(z[0], np.array([-1, 99]), 0, mode="skip").tolist() == [0, 0]
    for width in (1, 2):
        updates, expected = drawn(500, *z.shape[width:], dtype=dtype, seed=1), z.copy()
        np.add.at(expected, tuple(index[:, :width].T), updates)
        assert_close(ow.scatter_nd_add(z, index[:, :width], updates), expected, 1e-5)
    np.testing.assert_array_equal(ow.argwhere(z), np.argwhere(z))
    assert_close(ow.concatenate([z, z.real], 1), np.concatenate([z, z.real], 1))
    assert_close(ow.stack([z, -z], 2), np.stack([z, -z], 2))
    assert_close(ow.pad(z, 2, 1j), np.pad(z, 2, constant_values=1j))
    assert_close(ow.strided_slice(z, [0], [30], [2], [-3]), z[30:2:-3])
    assert_close(ow.full((2, 3), 0.1 + 2j, dtype), np.full((2, 3), 0.1 + 2j, dtype))
    assert_close(ow.full_like(z, 3), np.full_like(z, 3))
    assert_close(ow.ones_like(z), np.ones_like(z))
    assert_close(ow.zeros_like(z, np.float32), np.zeros_like(z, np.float32))
    assert_close(ow.matmul(z, z.T), z @ z.T, 1e-4)


def test_a_fused_fourier_transform():
    @ow.op
    def transform(signal, times, frequencies):
        return (signal * ow.exp(-2j * math.pi * frequencies[:, None] * times)).sum(1)

    signal, arguments = drawn(256), (np.arange(256.0), np.arange(256) / 256)
    result, pullback = ow.vjp(transform, signal, *arguments)
    assert_close(result, np.fft.fft(signal), 1e-10)
    assert_close(pullback(result)[0], 256 * signal, 1e-9)


Z = drawn(4)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *[(name, [Z]) for name in ("relu", "floor", "erf", "max", "argmin", "logsumexp", "softmax", "log_softmax")],
        *[(name, [Z, 1]) for name in ("less", "maximum", "clip", "atan2", "remainder", "bitwise_and", "logaddexp")],
        ("clip", [Z.real, 1j]),
        ("full", [3, 1j, float]),
        ("take", [Z, Z, 0]),
        ("scatter_nd_add", [Z.real, [[0]], [1j]]),
    ],
)
def test_ops_that_need_real_numbers_say_so(name, arguments):
    with pytest.raises(TypeError, match=f"{name}: .*complex"):
        getattr(ow, name)(*arguments)


def test_nothing_drops_an_imaginary_part_silently():
    for call in (
        lambda: ow.exp(Z, out=np.empty(4)),
        lambda: ow.sum(Z, dtype=float),
        lambda: ow.scatter_reduce(Z, np.arange(4), Z, reduce="max"),
        lambda: ow.grad(ow.sum)(Z),
        lambda: ow.jvp(ow.exp, (Z.real,), (Z,)),
        lambda: ow.vjp(ow.abs, Z)[1](Z),
        lambda: ow.logsumexp(Z.real, b=Z),
        lambda: ow.pad(Z.real, 1, Z[0, ...]),
        lambda: ow.full_like(Z.real, Z),
    ):
        with pytest.raises(TypeError, match="complex"):
            call()


GRADIENTS = {
    **{
        name: lambda library, z, w, name=name: getattr(library, name)(z) for name in COMPLEX_FUNCTIONS if name != "sign"
    },
    "sign": lambda library, z, w: (ow.sign if library is ow else library.sgn)(z),
    "arithmetic": lambda library, z, w: (z * w - 2j * z.conj()) / (w + z.real) + z.imag * w.imag,
    "pow": lambda library, z, w: z**w + z**3,
    "where": lambda library, z, w: library.where(z.real > 0, z * z, w[0]),
    "reductions": lambda library, z, w: z.prod() * w.sum() + z.mean() * w[1:].prod(),
}


@pytest.mark.parametrize("name", GRADIENTS)
@pytest.mark.sampled(3)
def test_gradients_are_pytorchs_to_second_order(name):
    torch = pytest.importorskip("torch")
    z, w, weights = drawn(3, 7)

    def loss(library, z, w, weights):
        return (GRADIENTS[name](library, z, w) * weights).real.sum()

    @ow.op
    def ours(z, w, weights):
        gradient = ow.grad(lambda z, w: loss(ow, z, w, weights), (0, 1))
        second = ow.grad(lambda z: (gradient(z, w)[0] * weights).real.sum())(z)
        return *gradient(z, w), second, ow.jvp(lambda z: loss(ow, z, w, weights), (z,), (w,))[1]

    tensors = [torch.tensor(array, requires_grad=True) for array in (z, w, weights)]
    first = torch.autograd.grad(loss(torch, *tensors), tensors[:2], create_graph=True, materialize_grads=True)
    second = torch.autograd.grad((first[0] * tensors[2]).real.sum(), tensors[0])
    expected = [tensor.numpy(force=True) for tensor in (*first, *second)]
    for result, wanted in zip(ours(z, w, weights), [*expected, np.array(np.vdot(expected[0], w).real)], strict=True):
        assert_close(result, wanted, 1e-11)


def test_a_stored_pullback_with_a_sum_can_be_differentiated():
    z = drawn(50)
    pullback = ow.vjp(lambda factor: factor * z, np.array(2j))[1]
    assert_close(ow.grad(lambda cotangent: pullback(cotangent)[0].real)(z), z)


def test_the_gradient_of_acosh_left_of_the_axis_and_gradient_kernels():
    z = np.array([-2 + 1j])
    assert_close(ow.vjp(ow.acosh, z)[1](np.ones_like(z))[0], np.array([-0.402 + 0.249j]), 1e-3)
    assert_close(ow.kernel("sin_grad")(Z, 2j), 2j * np.cos(Z).conj())
    assert_close(ow.kernel("exp_grad")(Z, Z[::-1]), Z[::-1] * Z.conj())
    assert ow.grad(lambda z: ow.abs(z).sum())(np.array([0, 3 + 4j])).tolist() == [0, 0.6 + 0.8j]
    assert ow.grad(lambda z: ow.prod(z).real)(np.array([3j, 0, 5])).tolist() == [0, -15j, 0]
