"""The example plug-in, which `make test` installs."""

import numpy as np
import opwright_toy
import pytest

import opwright as ow
from opwright import plugin
from opwright.interop import plugins
from opwright.interop.foreign import FallbackWarning

X = np.random.default_rng(0).standard_normal((20, 30)).astype(np.float32)


def test_it_is_found_through_its_entry_point():
    assert "toy:0" in ow.devices()
    rows = ow.support()
    assert {("exp_grad", "toy", "any", "float32"), ("negative", "toy", "contiguous", "float32")} <= set(rows)
    assert not [row for row in rows if (row.backend, row.dtype) == ("toy", "float64")]


def test_it_passes_the_device_check():
    pattern = r"^(sin|pow|less|exp_grad|astype float16|multiply|pad|sum|softmax|prod|argm|gather|scat|nonz|bad|pair"
    pattern += "|mess|norma)"
    assert len(ow.testing.check_backend("toy", pattern + r".*(float32|bfloat16|int64)$")) > 50


def test_it_gets_only_the_listed_primitives():
    lines = ow.explain(ow.grad(lambda x: ow.logsumexp(ow.tan(x))), ow.to_device(X, "toy"), code=True).splitlines()
    used = {line.split("'")[1] for line in lines if line.startswith("Instruction")}
    assert {"fma", "lookup"} <= used <= set(plugin.PRIMITIVES)


def test_its_own_kernel_is_used_under_differentiation():
    function, x = ow.value_and_grad(lambda x: ow.exp(-(x * 0.3)).sum()), ow.to_device(X, "toy")
    assert "registered negative" in ow.explain(function, x)
    for got, expected in zip(function(x), function(X), strict=True):
        np.testing.assert_allclose(ow.to_numpy(got), expected, rtol=1e-6)


def test_float64_falls_back_and_says_so_once(recwarn):
    x, out = ow.to_device(X.astype(np.float64), "toy"), ow.to_device(np.ones(X.shape), "toy")
    for _ in range(2):
        assert ow.cosh(x, out=out, accumulate=True) is out
    assert [warning.category for warning in recwarn] == [FallbackWarning]
    np.testing.assert_allclose(ow.to_numpy(out), 1 + 2 * np.cosh(X.astype(np.float64)), rtol=1e-14)


def test_another_version_is_refused(monkeypatch):
    monkeypatch.setattr(opwright_toy, "devices", lambda: [type("Later", (), {"version": 2})])
    with pytest.raises(ImportError, match="written for version 2"):
        plugins.devices.__wrapped__("toy")


@pytest.mark.parametrize(
    ("primitive", "fault", "case"),
    [
        ("fma", lambda a, b, c: a * b + c, "^exp float32"),
        ("le", np.less, "^less_equal int8"),
        ("add", np.maximum, "^sum axis 0 float32"),
    ],
)
def test_the_device_check_catches_a_planted_fault(monkeypatch, primitive, fault, case):
    monkeypatch.setitem(opwright_toy._FUNCTIONS, primitive, fault)
    with pytest.raises(AssertionError, match="1 of 1 cases failed on toy:0"):
        ow.testing.check_backend("toy", case)
