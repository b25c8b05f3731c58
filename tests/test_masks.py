"""Neither a masked array's mask nor a `where`'s is lost on the way."""

import numpy as np
import pytest

import opwright as ow
from opwright.dispatch import entry, overrides


def test_a_masked_array_deep_in_a_list_is_refused():
    with pytest.raises(TypeError, match="would lose its mask"):
        ow.exp([[np.ma.array([1.0, 2.0], mask=[False, True])]])


def test_where_masks_a_registered_gradient_kernel(monkeypatch):
    monkeypatch.setattr(overrides, "kernels", {})
    monkeypatch.setattr(overrides, "gradients", {})
    ow.register_kernel("log_grad")(lambda x, dout: ow.divide(dout, x))
    try:
        assert ow.grad(lambda x: ow.where(x > 0, ow.log(x), 0).sum())(np.array([0.0, 4.0])).tolist() == [0, 0.25]
    finally:
        entry.forget_plans()
