import pytest
from fuzzing import fuzz


@pytest.mark.parametrize("first", range(0, 200, 50))
@pytest.mark.sampled(2)
def test_random_calls_are_right_or_clearly_refused(first):
    for seed in range(first, first + 50):
        fuzz(seed)
