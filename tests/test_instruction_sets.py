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


def test_an_unknown_instruction_set_is_an_error():
    def child():
        try:
            ow.exp(1.0)
        except ValueError as error:
            print(error)

    assert "OPWRIGHT_CPU is 'sse9'" in processes.run(child, OPWRIGHT_CPU="sse9")
