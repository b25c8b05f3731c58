import numpy as np
import pytest
from programs import random_program

import opwright as ow


@pytest.mark.parametrize("seed", range(36))
def test_fused_values_and_gradients_agree_with_numpy(seed):
    program, arguments = random_program(seed)
    expected = program(*arguments)
    results, pullback = ow.vjp(program, *arguments)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-10, atol=1e-10, strict=False)
        assert result.shape == wanted.shape

    random = np.random.default_rng(seed)
    cotangents = tuple(random.standard_normal(wanted.shape) for wanted in expected)
    tangents = [random.standard_normal(argument.shape) for argument in arguments]

    def along(step):
        moved = program(*[a + step * t for a, t in zip(arguments, tangents, strict=True)])
        return sum(np.vdot(c, y) for c, y in zip(cotangents, moved, strict=True))

    slope = (along(1e-7) - along(-1e-7)) / 2e-7
    backward = sum(np.vdot(g, t) for g, t in zip(pullback(cotangents), tangents, strict=True))
    assert backward == pytest.approx(slope, rel=1e-4, abs=1e-4)

    def loss(*given):
        return sum((c * y).sum() for c, y in zip(cotangents, program(*given), strict=True))

    if seed % 2:
        other = ow.jvp(loss, arguments, tangents)[1]
    else:
        other = sum(np.vdot(g, t) for g, t in zip(ow.grad(loss, (0, 1, 2))(*arguments), tangents, strict=True))
    assert other == pytest.approx(backward, rel=1e-8, abs=1e-8)
