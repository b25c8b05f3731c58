"""Arithmetic, comparisons, logic and conversions against NumPy, for every type.

Most tests trace many ops into one kernel, since a kernel for each op and type would take minutes to compile.
"""

import itertools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from references import EVERY_TYPE, FLOATS, INTEGERS, UNARY, assert_identical, type_name, widened

import opwright as ow
from opwright.testing import sample

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
each_type = pytest.mark.parametrize("dtype", EVERY_TYPE, ids=type_name)
BFLOAT16 = ml_dtypes.bfloat16

COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
LOGICAL = ["logical_and", "logical_or", "logical_xor"]
ARITHMETIC = ["add", "subtract", "multiply", "divide", "maximum", "minimum"]
OF_TWO = [*ARITHMETIC, "floor_divide", "remainder", *COMPARISONS, *LOGICAL, "bitwise_and", "bitwise_or", "bitwise_xor"]
OF_TWO += ["fmod", "fmax", "fmin", "copysign", "nextafter", "bitwise_left_shift", "bitwise_right_shift"]
OF_ONE = ["negative", "abs", "sign", "square", "floor", "real", "imag", "logical_not", "bitwise_invert"]
OF_ONE += ["isnan", "isinf", "isfinite", "signbit", "ceil", "trunc"]
if np.floor(1).dtype.kind == "f":  # NumPy has kept an integer's type, as we do, since 2.1
    OF_ONE = [name for name in OF_ONE if name not in ("floor", "ceil", "trunc")]
_EITHER_ZERO = ("maximum", "minimum", "fmax", "fmin", "nextafter")  # NumPy's choice depends on the CPU or the type
NUMBERS = [True, 3, 2.5]


def assorted(dtype, count=30):
    random = np.random.default_rng(0)
    if dtype is np.bool_:
        return np.array([False, True])
    if dtype in INTEGERS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        edges = [n for n in (low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, high // 2 + 1, high - 1, high) if n >= low]
        return np.concatenate([np.array(edges, dtype), random.integers(low, high, count, dtype)])
    limits = ml_dtypes.finfo(dtype)
    edges = np.array([0, 0.1, 0.5, 1, 2, 3, 7.5, 100, math.inf, math.nan, limits.max, limits.smallest_subnormal], dtype)
    return np.concatenate([edges, -edges, random.choice(sample(dtype, 1000), count)])


def pairs(first, second):
    return [np.ascontiguousarray(grid).ravel() for grid in np.meshgrid(assorted(first), assorted(second))]


def by_numpy(names, *operands):
    """The results of those ops that NumPy has for these types."""
    found = {}
    for name in names:
        try:
            found[name] = np.asarray(getattr(np, name)(*operands))
        except TypeError:
            continue
    return found


def compare(expected, *operands):
    names = tuple(expected)
    results = ow.op(lambda *given: [getattr(ow, name)(*given) for name in names])(*operands)
    for name, result in zip(names, results, strict=True):
        if name in _EITHER_ZERO:
            result, expected[name] = (np.where(a == 0, np.zeros_like(a), a) for a in (result, expected[name]))
        try:
            assert_identical(result, expected[name])
        except AssertionError as error:
            raise AssertionError(name) from error


def traced_types(cases, *operands):
    """The type of each (op, positions of its operands), or None if it is refused. Nothing is compiled for them."""
    found = {}

    def trace(*given):
        for name, positions in cases:
            try:
                found[name, positions] = np.dtype(getattr(ow, name)(*[given[i] for i in positions]).dtype)
            except TypeError as error:
                assert name in str(error)
                found[name, positions] = None
        return given[0] != 0

    ow.op(trace)(*operands)
    return found


def test_result_types_are_numpys():
    operands = [np.ones(2, dtype) for dtype in EVERY_TYPE if dtype is not BFLOAT16]
    arrays = range(len(operands))
    operands += [np.ones((), np.int32), np.ones((), np.float64), *NUMBERS]
    two = [pair for pair in itertools.product(range(len(operands)), repeat=2) if min(pair) in arrays]
    cases = [(name, pair) for name in (*OF_TWO, "pow", "atan2", "logaddexp", "hypot") for pair in two]
    cases += [(name, (i,)) for name in (*OF_ONE, *UNARY) for i in arrays if name != "rsqrt"]
    wrong = []
    for (name, positions), dtype in traced_types(cases, *operands).items():
        expected = by_numpy([name], *[operands[i] for i in positions]).get(name)
        if str(dtype) != str(None if expected is None else expected.dtype):
            wrong.append((name, [getattr(operands[i], "dtype", operands[i]) for i in positions], dtype))
    assert not wrong


def test_bfloat16_mixes_as_float16_does_and_gives_float32_with_it():
    others = [np.bool_, np.int8, np.uint8, np.int16, np.int32, np.float16, BFLOAT16, np.float32, np.float64]
    operands = [np.ones(2, BFLOAT16), *[np.ones(2, dtype) for dtype in others], *NUMBERS]
    found = traced_types([("add", (0, i)) for i in range(1, len(operands))], *operands)
    wide = [np.float32, np.float64, np.float32, BFLOAT16, np.float32, np.float64]
    assert list(found.values()) == [*[BFLOAT16] * 3, *wide, *[BFLOAT16] * 3]


@each_type
@pytest.mark.sampled(3)
def test_ops_of_one_operand(dtype):
    x = assorted(dtype, 200)
    expected = by_numpy(OF_ONE, x.astype(np.float32) if dtype is BFLOAT16 else x)
    expected = {name: y.astype(dtype) if y.dtype.kind == "f" else y for name, y in expected.items()}
    expected |= {"positive": x, "conj": x, "relu": np.where(x <= dtype(0), dtype(0), x)}
    compare(expected, x)


@each_type
@pytest.mark.sampled(3)
def test_ops_of_two_operands(dtype):
    x, y = pairs(dtype, dtype)
    if dtype is BFLOAT16:
        expected = by_numpy(OF_TWO, x.astype(np.float32), y.astype(np.float32))
        expected = {name: z.astype(dtype) if z.dtype.kind == "f" else z for name, z in expected.items()}
        expected["nextafter"] = np.nextafter(x, y)
    else:
        expected = by_numpy(OF_TWO, x, y)
    compare(expected, x, y)


@pytest.mark.parametrize(
    "names",
    ["int8 uint8", "int64 uint64", "uint64 int8", "uint32 int16", "bool int8", "int8 float16", "int32 float32",
     "float32 uint64", "float16 float64", "float16 float32", "int64 float64"],
)  # fmt: skip
@pytest.mark.sampled(3)
def test_operands_of_different_types(names):
    x, y = pairs(*[np.dtype(name).type for name in names.split()])
    compare(by_numpy([*ARITHMETIC, *COMPARISONS, *LOGICAL], x, y), x, y)


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int32, np.uint64, np.float32, np.float64], ids=type_name)
@pytest.mark.sampled(3)
def test_python_numbers(dtype):
    x = assorted(dtype)
    for number in (True, 3, 100, 0.1, -0.0, 1e300, math.nan):
        compare(by_numpy([*ARITHMETIC, *COMPARISONS, *LOGICAL], x, number), x, number)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64, np.uint64], ids=type_name)
def test_an_integer_beyond_the_type_compares_by_value_and_does_no_arithmetic(dtype):
    x, limits = assorted(dtype), np.iinfo(dtype)
    for number in (limits.min - 1, limits.max + 1, 10**30, -(10**400)):
        assert ow.less(x, number).tolist() == [n < number for n in x.tolist()]
        assert ow.equal(number, x).tolist() == [False] * x.size
        with pytest.raises(OverflowError, match=f"add: the Python integer {number} does not fit {type_name(dtype)}"):
            ow.add(x, number)
    assert_identical(ow.subtract(x, limits.max), x - limits.max)
    assert_identical(ow.clip(x, limits.min - 1, limits.max + 1), x)
    assert_identical(ow.divide(x, limits.max + 1), x / float(limits.max + 1))
    assert_identical(ow.logical_and(x, limits.max + 1), x != 0)


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16], ids=type_name)
def test_a_half_type_is_compared_with_a_number_as_it_would_hold_it(dtype):
    x = np.array([0.1, 0.2, 1000.3], dtype)
    assert ow.equal(x, 0.1).tolist() == [True, False, False]
    assert ow.less_equal(1000.3, x).tolist() == [False, False, True]


def test_numbers_and_lists_alone():
    assert_identical(ow.add(1, 2), 3)
    assert_identical(ow.add(1, 0.5), 1.5)
    assert_identical(ow.exp(0), 1.0)
    assert_identical(ow.logical_not(True), False)
    assert_identical(ow.multiply([[1, 2]], [[3], [4.0]]), [[3.0, 6], [4, 8]])
    assert_identical(ow.add(np.float32(1), 2), np.float32(3))
    assert_identical(ow.add(np.ones(2, np.float32), np.float64(2)), [3.0, 3])
    assert_identical(ow.sqrt(2**70), 2.0**35)


@each_type
def test_clip_and_where(dtype):
    x, low = pairs(dtype, dtype)
    high = np.random.default_rng(0).permutation(x)

    @ow.op
    def selections(x, low, high):
        return ow.clip(x, low, high), ow.clip(x, low), ow.clip(x, None, high), ow.where(x, low, high)

    *clipped, chosen = selections(x, low, high)
    assert_identical(chosen, np.where(x, low, high))
    wanted = np.minimum(np.maximum(x, low), high), np.maximum(x, low), np.minimum(x, high)
    for result, expected in zip(clipped, wanted, strict=True):
        assert result.dtype == dtype
        np.testing.assert_array_equal(*[widened(a) if dtype in FLOATS else a for a in (result, expected)])


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64, np.uint64], ids=type_name)
def test_integer_powers_wrap_and_refuse_negative_exponents(dtype):
    x, y = pairs(dtype, dtype)
    assert_identical(ow.pow(x[y >= 0], y[y >= 0]), np.power(x[y >= 0], y[y >= 0]))
    if y.min() < 0:
        out = np.zeros_like(x)
        for exponent in (y, -1, -3):
            with pytest.raises(ValueError, match="pow: an integer cannot be raised to the power -"):
                ow.pow(x, exponent, out=out)
        assert not out.any()


def nearest(number, dtype):
    """Rounded once, from the exact value."""
    if number == 0 or not math.isfinite(number):
        return number
    limits = ml_dtypes.finfo(dtype)
    place = (abs(number).bit_length() if isinstance(number, int) else math.frexp(number)[1]) - 1
    step = Fraction(2) ** (max(place, limits.minexp) - limits.nmant)
    size = round(abs(Fraction(number)) / step) * step
    return math.copysign(math.inf if size > float(limits.max) else float(size), number)


@each_type
@pytest.mark.sampled(2)
def test_astype_rounds_once(dtype):
    x = assorted(dtype, 300)
    if np.dtype(dtype).itemsize >= 4:  # a hair from a tie of each shorter type
        ties = [
            2**top + 2 ** (top - bits) + hair for top in (14, 30, 50, 62) for bits in (8, 11, 24) for hair in (-1, 1)
        ]
        ties += [1 + 2**-bits + hair for bits in (8, 11, 24) for hair in (-1e-15, 0, 1e-15)] + [65519.999, 2**-25]
        x = np.concatenate([x, np.array([tie for tie in ties if dtype in FLOATS or tie < np.iinfo(dtype).max], dtype)])
    numbers = widened(x).astype(np.float64).tolist() if dtype in FLOATS else [int(n) for n in x]
    results = ow.op(lambda x: [ow.astype(x, target) for target in tuple(EVERY_TYPE)])(x)
    for target, result in zip(EVERY_TYPE, results, strict=True):
        if target in FLOATS:
            assert_identical(result, np.array([nearest(number, target) for number in numbers]).astype(target))
        elif dtype in FLOATS and target in INTEGERS:
            defined = np.array([np.iinfo(target).min - 1 < number < np.iinfo(target).max + 1 for number in numbers])
            assert_identical(result[defined], x[defined].astype(target))
            assert not result[np.isnan(x)].any()
        else:
            assert_identical(result, x.astype(target))


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16], ids=type_name)
def test_every_half_value_and_every_tie_between_them(dtype):
    halves = sample(dtype, 0)
    singles = halves.astype(np.float32)
    assert_identical(ow.astype(halves, np.float32), singles)
    ties = (singles[:-1] / 2 + singles[1:] / 2).view(np.int32)
    x = np.concatenate([singles, *[(ties + step).view(np.float32) for step in (-1, 0, 1)], sample(np.float32, 9999)])
    assert_identical(ow.astype(x, dtype), x.astype(dtype))


def test_half_values_are_rounded_only_as_results_and_by_astype():
    x = np.array([60000, 1], np.float16)
    assert ow.op(lambda x: (x * x + 2**-12 - x * x) * 2**12)(x).tolist() == [0, 1]
    assert ow.op(lambda x: x * 4 / 8)(x).tolist() == [30000, 0.5]
    assert ow.op(lambda x: ow.astype(x * 4, np.float16) / 8)(x).tolist() == [math.inf, 0.5]


def test_any_byte_but_zero_is_true():
    x = np.array([0, 1, 2, 255], np.uint8).view(np.bool_)
    assert ow.astype(x, np.int32).tolist() == [0, 1, 1, 1]
    assert ow.equal(x, True).tolist() == [False, True, True, True]


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16], ids=type_name)
def test_a_single_float64_is_rounded_to_a_half_type(dtype):
    """LLVM would make one step of the two roundings, for which it needs a helper that the process lacks."""
    assert_identical(ow.tanh(-1.5, out=np.empty(40, dtype)), np.full(40, math.tanh(-1.5), dtype))
    for shape in ((), (1,), (40,)):
        x = np.full(shape, 1 + 2**-11 + 1e-10)
        assert_identical(ow.positive(x, out=np.empty(shape, dtype)), np.full(shape, nearest(x.flat[0], dtype), dtype))
        assert_identical(ow.astype(x, dtype), np.full(shape, nearest(x.flat[0], dtype), dtype))


@pytest.mark.parametrize("dtype", ["int16", "int32", "uint32", "int64", "uint64"])
def test_integer_quotients_next_to_a_whole_number(dtype):
    random, info = np.random.default_rng(0), np.iinfo(dtype)
    for bits in {info.bits - 1, min(53, info.bits - 2), min(54, info.bits - 3)}:
        divisors = (2 ** random.uniform(0, bits - 1, 3000)).astype(dtype)
        multiples = random.integers(1 << bits - 1, 1 << bits, 3000).astype(dtype) // divisors * divisors
        for x in (multiples, multiples - 1, -multiples + 1):
            assert_identical(ow.floor_divide(x, divisors), x // divisors)


@pytest.mark.parametrize("exponent", [2, 3, 0.5, -0.5, -1])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_quick_powers_are_as_right_as_the_others(dtype, exponent):
    x = sample(dtype, 20_000)
    exact = np.power(x.astype(np.longdouble), np.full(x.shape, exponent, np.longdouble))
    found = ow.pow(x, exponent)
    assert ow.testing.ulp_error(found, exact).max() <= (2 if dtype == "float32" else 1)
    assert_identical(np.signbit(found[found == found]), np.signbit(exact[exact == exact]))
    usual = np.linspace(0.25, 9, 50, dtype=dtype)
    slope = ow.grad(lambda x: (x**exponent).sum())(usual)
    np.testing.assert_allclose(slope, exponent * usual.astype(np.longdouble) ** (exponent - 1), 4 * np.finfo(dtype).eps)


def test_a_negative_integer_exponent_is_found_in_every_packed_shape():
    for shape in ((5,), (3, 7), (400_000,), (2, 3, 50_000)):
        x, y, out = np.full(shape, 2), np.full(shape, 3), np.zeros(shape, int)
        assert (ow.pow(x, y) == 8).all() and (ow.pow(x, y, out=out) == 8).all() and (ow.pow(2, y) == 8).all()
        y.flat[-1] = -4
        for arguments in ((x, y), (2, y), (x, np.array(-4))):
            for target in (None, out):
                with pytest.raises(ValueError, match="power -4"):
                    ow.pow(*arguments, out=target)
        assert (out == 8).all()


@pytest.mark.parametrize("dtype", [np.int32, np.float32, np.float64, np.complex128], ids=type_name)
def test_round(dtype):
    x = (np.array([0.5, 1.5, -2.5, -0.25, 1234.567, 25, 35]) * (1 - 2j if dtype is np.complex128 else 1)).astype(dtype)
    for decimals, found in zip((0, 2, -1), ow.op(lambda x: [ow.round(x, n) for n in (0, 2, -1)])(x), strict=True):
        assert_identical(found, np.round(x, decimals))
    with pytest.raises(TypeError, match=r"round: decimals is 0\.5"):
        ow.round(x, 0.5)


def test_reciprocal_is_a_division():
    for x in assorted(np.float32), assorted(np.int16):
        assert_identical(ow.reciprocal(x), 1 / x)


def test_the_standards_options_of_astype():
    x = np.ones(3)
    assert ow.astype(x, float, copy=False) is x
    assert ow.astype(x, float, device=x.device) is not x
    assert ow.astype(x, np.float32, copy=False).dtype == np.float32
    with pytest.raises(ValueError, match="astype: x is not on the device 'cuda'"):
        ow.astype(x, float, device="cuda")
