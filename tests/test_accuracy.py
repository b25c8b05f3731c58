"""The bounds of docs/accuracy.md."""

import csv
import functools
import itertools
import json
import math
from pathlib import Path

import ml_dtypes
import mpmath
import numpy as np
import pytest
from references import (
    ACTIVATIONS,
    BINARY,
    FLOATS,
    GELU_TANH,
    SLOPE_ULP,
    UNARY,
    assert_identical,
    operand_pairs,
    slope,
    type_name,
    widened,
)

import opwright as ow
from opwright.testing import sample, ulp_error

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="the references need a wide long double"),
]
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=type_name)
each_wide_float = pytest.mark.parametrize("dtype", [np.float32, np.float64], ids=type_name)


def assert_within(result, exact, bound, *inputs):
    errors = ulp_error(result, exact)
    worst = errors.argmax()
    assert errors[worst] <= bound, f"{result[worst]!r} for {exact[worst]!r} at {[x[worst] for x in inputs]!r}"
    is_zero = (result == 0) & ~np.isnan(exact)
    np.testing.assert_array_equal(np.signbit(widened(result))[is_zero], np.signbit(exact)[is_zero], "signs of 0")


@each_float
@pytest.mark.parametrize("name", [*UNARY, *ACTIVATIONS])
def test_values(name, dtype):
    reference = (UNARY | ACTIVATIONS)[name]
    x = sample(dtype, 4000 if name in ("erf", "gelu") and dtype is np.float64 else 200_000)
    result = getattr(ow, name)(x)
    assert result.dtype == dtype
    assert_within(result, reference.value(widened(x)), reference.bound(dtype), x)


@each_float
@pytest.mark.parametrize("name", UNARY)
def test_slopes(name, dtype):
    x = sample(dtype, 100_000, seed=1)
    x = x[~np.isnan(UNARY[name].value(widened(x)))]
    assert_within(slope(getattr(ow, name), x), UNARY[name].slope(widened(x)), SLOPE_ULP, x)


@each_float
@pytest.mark.parametrize("name", BINARY)
def test_two_inputs(name, dtype):
    x, y = operand_pairs(name, dtype, 100_000)
    assert_within(getattr(ow, name)(x, y), BINARY[name].value(widened(x), widened(y)), BINARY[name].bound(dtype), x, y)


@pytest.mark.parametrize("name", [*UNARY, *ACTIVATIONS, *BINARY])
def test_the_worst_inputs_of_the_sweep(name):
    reference, op = (UNARY | ACTIVATIONS | BINARY)[name], getattr(ow, name)
    measured = json.loads((Path(__file__).parents[1] / "docs" / "accuracy.json").read_text())[name]
    for kind in ("every float32", "float32", "float64") if name in UNARY else ("float32", "float64"):
        inputs = np.array(measured[kind]["at"], kind.split()[-1])[:, None]
        assert_within(op(*inputs), reference.value(*map(widened, inputs)), reference.bound(inputs.dtype), *inputs)


@each_float
@pytest.mark.parametrize("exponent", [2, 0.5, -1])
def test_the_powers_with_their_own_code(exponent, dtype):
    x = sample(dtype, 20_000)
    assert_within(ow.pow(x, exponent), np.power(widened(x), np.full(x.shape, exponent, widened(x).dtype)), 0.51, x)


@each_wide_float
def test_logaddexp_and_xlogy(dtype):
    x = sample(dtype, 50_000)
    y = np.random.default_rng(0).permutation(x)
    x, y = np.concatenate([x, x, np.zeros_like(x), x]), np.concatenate([y, x, y, x + dtype(0.25)])
    a, b = widened(x), widened(y)
    exact = np.logaddexp(a, b)
    # The sum of the larger operand and the logarithm may cancel, and their difference is rounded.
    scale = abs(exact) + abs(np.maximum(a, b)) + np.nan_to_num(abs(a - b) * np.exp(-abs(a - b)))
    result, limits, is_finite = ow.logaddexp(x, y), np.finfo(dtype), np.isfinite(exact)
    assert (abs(result - exact) <= 1.5 * limits.eps * scale + limits.smallest_subnormal)[is_finite].all()
    np.testing.assert_array_equal(result[~is_finite], exact[~is_finite])
    assert_within(ow.xlogy(x, y), np.where((a == 0) & ~np.isnan(b), 0, a * np.log(b)), 3, x, y)


@each_float
def test_exp2_and_log2_are_exact_on_powers_of_two(dtype):
    limits = ml_dtypes.finfo(dtype)
    n = np.arange(limits.minexp - limits.nmant, limits.maxexp)
    powers = np.ldexp(1.0, n).astype(dtype)
    assert_identical(ow.exp2(n.astype(dtype)), powers)
    assert_identical(ow.log2(powers), n.astype(dtype))


@each_wide_float
def test_cbrt_and_log10_are_exact_on_cubes_and_powers_of_ten(dtype):
    bits = np.finfo(dtype).nmant
    roots, n = np.arange(-(2 ** (bits // 3)), 2 ** (bits // 3), dtype=dtype), np.arange(int(bits / math.log2(5)) + 1)
    assert_identical(ow.cbrt(roots * roots * roots), roots)
    assert_identical(ow.log10((10.0**n).astype(dtype)), n.astype(dtype))


@each_wide_float
@pytest.mark.parametrize("name", ["exp", "exp2", "expm1", "sinh", "cosh"])
def test_the_last_finite_results(name, dtype):
    largest = np.longdouble(np.finfo(dtype).max)
    edge = dtype({"exp2": np.log2, "sinh": np.arcsinh, "cosh": np.arccosh}.get(name, np.log)(largest))
    x = edge + np.arange(-300, 300, dtype=dtype) * np.spacing(edge)
    result, exact = getattr(ow, name)(x), UNARY[name].value(widened(x))
    assert_within(result, exact, UNARY[name].bound(dtype), x)
    np.testing.assert_array_equal(np.isinf(result), exact > largest)


@each_wide_float
@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_the_angles_closest_to_multiples_of_a_right_angle(name, dtype):
    """In each binade they come from the continued fraction of the step between its numbers over pi/2."""
    limits, closest = np.finfo(dtype), []
    with mpmath.workprec(1400):
        for place in range(-limits.nmant, limits.maxexp - limits.nmant):
            rest, counts = mpmath.frac(mpmath.ldexp(2, place) / mpmath.pi), [0, 1]
            while counts[-1] < 2 << limits.nmant:
                whole, rest = int(1 / rest), mpmath.frac(1 / rest)
                counts.append(whole * counts[-1] + counts[-2])
            closest += [math.ldexp(count, place) for count in counts[-4:-1]]
    x = np.array(closest, dtype)
    assert_within(getattr(ow, name)(x), UNARY[name].value(widened(x)), UNARY[name].bound(dtype), x)


@pytest.mark.parametrize("name", UNARY)
def test_the_float64_references_agree_with_mpmath(name):
    function = {"exp2": lambda x: 2**x, "log2": lambda x: mpmath.log(x, 2), "rsqrt": lambda x: x**-0.5}.get(name)
    x = sample(np.float64, 150, seed=2)
    exact = UNARY[name].value(widened(x))
    usable = np.isfinite(x) & (abs(exact) > 1e-250) & (abs(exact) < 1e300)
    with mpmath.workprec(150):
        for given, wide in zip(x[usable], exact[usable], strict=True):
            truth = (function or getattr(mpmath, name))(mpmath.mpf(given))
            assert abs((mpmath.mpf(float(wide)) + float(wide - float(wide))) / truth - 1) < 2**-60


@pytest.mark.parametrize("name", sorted(set(UNARY) - {"sqrt", "rsqrt"}))
def test_numpys_validation_sets(name):
    spelled = f"arc{name[1:]}" if name.startswith("a") else name
    path = Path(np.__file__).parent / "_core" / "tests" / "data" / f"umath-validation-set-{spelled}.csv"
    if not path.exists():
        pytest.skip("this NumPy was installed without its tests")
    rows = list(csv.reader(line for line in path.read_text().splitlines() if line.startswith("np.")))
    assert len(rows) > 100
    for kind, group in itertools.groupby(sorted(rows), lambda row: row[0]):
        dtype, (_, inputs, outputs, tolerances) = np.dtype(kind[3:]), zip(*group, strict=True)
        x, expected = (np.array([int(h, 16) for h in c], f"u{dtype.itemsize}").view(dtype) for c in (inputs, outputs))
        assert (ulp_error(getattr(ow, name)(x), widened(expected)) <= np.array(tolerances, int)).all()


@each_wide_float
@pytest.mark.parametrize("name", ["sigmoid", "silu", "softplus", "erf", "gelu", "gelu tanh"])
def test_activations_are_at_least_as_accurate_as_pytorchs(name, dtype):
    torch = pytest.importorskip("torch")
    reference, options = (GELU_TANH, {"approximate": "tanh"}) if name == "gelu tanh" else (ACTIVATIONS[name], {})
    ours = functools.partial(getattr(ow, name.split()[0]), **options)
    theirs = getattr(torch.nn.functional, name.split()[0], torch.erf)
    random = np.random.default_rng(0)
    x = np.concatenate([random.standard_normal(2000) * 2, random.uniform(-30, 30, 2000)]).astype(dtype)
    tensor = torch.tensor(x, requires_grad=True)
    value = theirs(tensor, **options)
    value.sum().backward()
    pairs = [(slope(ours, x), tensor.grad.numpy(), reference.slope(widened(x)))]
    if "gelu" in name:
        pairs.append((ours(x), value.detach().numpy(), reference.value(widened(x))))
    for mine, other, exact in pairs:
        assert ulp_error(mine, exact).max() <= ulp_error(other, exact).max()
        assert ulp_error(mine, exact).mean() <= ulp_error(other, exact).mean()


@each_wide_float
@pytest.mark.parametrize("name", [name for name in ACTIVATIONS if name not in ("silu", "gelu")])
def test_the_slopes_of_activations_that_have_no_zero(name, dtype):
    x = sample(dtype, 50_000)
    exact = ACTIVATIONS[name].slope(widened(x))
    assert_within(slope(getattr(ow, name), x), exact, SLOPE_ULP, x)


@pytest.mark.parametrize(
    ("name", "x", "dtype", "value", "expected_slope"),
    [
        ("exp", -math.inf, np.float32, 0, 0),
        ("exp", -95, np.float32, 5.521e-42, 5.521e-42),
        ("exp2", 15, np.float32, 32768, 22713.05),
        ("exp2", 10, ml_dtypes.bfloat16, 1024, 708),
        ("sinh", 89.2, np.float32, 2.7418e38, 2.7418e38),
        ("cosh", 89.2, np.float32, 2.7418e38, 2.7418e38),
        ("relu", math.nan, np.float32, math.nan, 0),
        ("asinh", 2e25, np.float32, 58.951, 5e-26),
        ("atan", 300, np.float16, 1.5674, 1.10865e-5),
        ("atanh", 0.9998, np.float32, 4.6052, 2500.580),
    ],
)
def test_inputs_that_other_libraries_get_wrong(name, x, dtype, value, expected_slope):
    for length in (1, 8, 31, 32, 33):
        given = np.full(length, x, dtype)
        np.testing.assert_allclose(widened(getattr(ow, name)(given)), value, rtol=3e-5)
        np.testing.assert_allclose(widened(slope(getattr(ow, name), given)), expected_slope, rtol=4e-5)


def test_errors_are_measured_in_units_of_the_exact_values_last_place():
    result = np.array([1, 1, 0, math.inf, math.inf, math.nan, math.nan, 65504], np.float16)
    exact = np.array([1 + 2**-11, 1 - 2**-11, 2**-23, 65504, 1e9, math.nan, 1, math.inf])
    assert ulp_error(result, exact).tolist() == [0.5, 1, 2, 1, 0, 0, math.inf, 1e9]
