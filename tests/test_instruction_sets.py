import json

import numpy as np
import processes
import pytest

import opwright as ow
from opwright.backends.cpu.target import host_target


def digests():
    import hashlib
    import json

    import ml_dtypes
    from references import ACTIVATIONS, UNARY, complex_sample

    from opwright.testing import sample

    def digest(result):
        with np.errstate(invalid="ignore"):
            return hashlib.sha256(np.where(result != result, result.dtype.type(77), result).tobytes()).hexdigest()

    found, random = {}, np.random.default_rng(0)
    for dtype in ("float32", "float64"):
        x = sample(dtype, 30_000)
        y = random.permutation(x)
        found |= {f"{name} {dtype}": digest(getattr(ow, name)(x)) for name in (*UNARY, *ACTIVATIONS, "floor")}
        found |= {f"{name} {dtype}": digest(getattr(ow, name)(x, y)) for name in ("pow", "atan2", "remainder")}
        for target in (np.float16, ml_dtypes.bfloat16, np.int32, np.uint64):
            found[f"{dtype} as {target}"] = digest(ow.astype(x, target))
    for dtype in (np.float16, ml_dtypes.bfloat16):
        found[f"exp {dtype}"] = digest(ow.exp(sample(dtype, 0)))
    for name, dtype in (("sqrt", np.complex64), ("exp", np.complex64), ("log", np.complex128)):
        with np.errstate(all="ignore"):
            z = complex_sample(name, dtype, 3000)
        found[f"{name} {dtype}"] = digest(getattr(ow, name)(z))
    print(json.dumps({"backend": ow.explain(ow.exp, x), "digests": found}))


@pytest.fixture(scope="module")
def native():
    return json.loads(processes.run(digests))["digests"]


@pytest.mark.parametrize("name", ["avx2", "generic"])
def test_every_instruction_set_gives_the_same_bits(name, native):
    if host_target().name in (name, "generic"):
        pytest.skip("this CPU has nothing better to compare it with")
    other = json.loads(processes.run(digests, OPWRIGHT_CPU=name))
    assert name in other["backend"]
    assert [case for case in native if native[case] != other["digests"][case]] == []


def tails_and_short_rows():
    from layouts import assert_same, fenced

    random = np.random.default_rng(0)
    for dtype in ("uint8", "int16", "float32", "complex64"):
        for side in ("before", "after"):
            for shape in [*range(1, 70), 513, 1030, (19, 3), (19, 7), (19, 13), (19, 16), (19, 37)]:
                x = fenced(random.integers(1, 9, shape).astype(dtype), side)
                for part in (x, x[..., ::-1], x[..., -1 if x.ndim == 1 else 0 :: 2]):
                    assert_same(ow.negative(part, out=fenced(np.zeros_like(part), side)), -part)
                assert_same(ow.add(x, x[:1], out=fenced(np.zeros_like(x), side)), x + x[:1])
                assert ow.sum(x) == x.sum() and ow.all(x)
                if x.ndim > 1:
                    joined = np.concatenate([x, x], 1)
                    assert_same(ow.concatenate([x, x], 1, out=fenced(np.zeros_like(joined), side)), joined)


def blocks_and_batches():
    from layouts import assert_same, fenced

    random = np.random.default_rng(0)
    for dtype in ("bool", "uint8", ">i2", "float32", "int64", "complex64", "complex128"):
        for side in ("before", "after"):
            for shape in [(17, 17), (63, 65), (64, 19), (129, 131), (300, 257), (3, 70, 33)]:
                x, y = (fenced(random.integers(0, 5, s).astype(dtype), side) for s in (shape, shape[::-1]))
                assert_same(ow.multiply(x, y.T, out=fenced(np.zeros_like(x * x), side)), x * y.T)
                assert_same(ow.sum(x, -1, out=fenced(0 * x.sum(-1), side)), x.sum(-1))


@pytest.mark.parametrize("name", ["", "avx2", "generic"])
@pytest.mark.parametrize("check", [tails_and_short_rows, blocks_and_batches])
@pytest.mark.sampled(3)
def test_no_instruction_set_reaches_past_an_array(name, check):
    processes.run(check, OPWRIGHT_CPU=name)


def test_an_unknown_instruction_set_is_an_error():
    def child():
        try:
            ow.exp(1.0)
        except ValueError as error:
            print(error)

    assert "OPWRIGHT_CPU is 'sse9'" in processes.run(child, OPWRIGHT_CPU="sse9")


def products_and_windows():
    import torch
    from product_programs import check_product

    for seed in range(100, 106):
        check_product(seed)
    random = np.random.default_rng(0)
    for groups in 1, 21:
        x, w = (random.integers(-9, 9, shape).astype("f") for shape in ((2, 21, 23, 19), (21, 21 // groups, 5, 5)))
        expected = torch.conv2d(torch.tensor(x), torch.tensor(w), padding=2, groups=groups)
        np.testing.assert_array_equal(ow.conv(x, w, padding=2, groups=groups), expected)


@pytest.mark.parametrize("name", ["avx2", "generic"])
def test_products_and_windows_with_fewer_registers(name):
    if host_target().name in (name, "generic"):
        pytest.skip("the other tests run on it")
    processes.run(products_and_windows, OPWRIGHT_CPU=name)
