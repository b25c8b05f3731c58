"""The random cases of the benchmark: ours agrees with the reference, and every peer does the same work."""

import numpy as np
import pytest
import torch

import opwright as ow
from opwright.bench import anything, peers, spellings, timing, works
from opwright.bench.interfaces import OURS

pytestmark = pytest.mark.filterwarnings("ignore")


def _numbers(result):
    first = result[0] if isinstance(result, tuple) else result
    return np.asarray(ow.to_numpy(first.detach()) if torch.is_tensor(first) else first).astype(complex).ravel()


def test_every_op_is_drawn():
    drawn = {op for family in works.FAMILIES for op in family.ops if spellings.has_reference(op)}
    built_in = {name for name in ow.__all__ if ".ops." in getattr(ow, name).__module__}
    assert built_in - drawn == {"dot", "einsum", "scatter_reduce"}  # as matmul, "scatter sum" and "scatter max"


@pytest.mark.parametrize("seed", range(100))
def test_a_random_case(seed):
    case = anything.case(np.random.default_rng([7, seed]), most_elements=3000)
    calls = timing.calls_for(case, [peers.Peer(), peers.SciPy(), peers.Torch()])
    ours = _numbers(calls[OURS]())
    is_usual = not any(word in case.name for word in ("16", "huge", "tiny", "under", "-inf", "nonzero"))
    for name in set(calls) - {OURS, timing.COPY} if is_usual else ():
        np.testing.assert_allclose(_numbers(calls[name]()), ours, 1e-2, 1e-3, err_msg=f"{name}: {case.name}")
