"""PyTorch's own samples of its operators give eager mode's values, types and gradients, or are refused.

Every twelfth operator runs on one seeded sample of one type here. With OPWRIGHT_TEST_FULL=1, all run on every sample.
"""

import os
import random

import pytest
import torch_samples

IS_FULL = bool(os.environ.get("OPWRIGHT_TEST_FULL"))
NAMES = list(torch_samples.OPERATORS)[:: 1 if IS_FULL else 12]
GROUPS = 6 if IS_FULL else 1


@pytest.mark.parametrize("group", range(GROUPS))
def test_no_sample_is_wrong_or_fails_obscurely(group):
    found = []
    for name in NAMES[group::GROUPS]:
        types = random.Random(name).choices(torch_samples.TYPES, [6, 1, 1])
        found += torch_samples.outcomes(name) if IS_FULL else torch_samples.outcomes(name, 1, types)
    assert [explanation for kind, explanation in found if kind in ("wrong", "obscure")] == []
    assert sum(kind == "agrees" for kind, _ in found) > sum(kind == "refused" for kind, _ in found)
