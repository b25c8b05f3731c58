"""The cases of the benchmark: ours agrees with the reference, and every peer does the same work."""

import json
import os
import re

import numpy as np
import pytest
import torch

import opwright as ow
from opwright import cli
from opwright.bench import (
    SUITES,
    anything,
    attention,
    cliffs,
    convolutions,
    layers,
    new_sizes,
    peers,
    per_sample,
    products,
    spellings,
    throughput,
    timing,
    works,
)
from opwright.bench.interfaces import OURS

pytestmark = pytest.mark.filterwarnings("ignore")


def _numbers(result):
    first = result[0] if isinstance(result, tuple) else result
    return np.asarray(ow.to_numpy(first.detach()) if torch.is_tensor(first) else first).astype(complex).ravel()


def test_every_op_is_drawn():
    drawn = {op for family in works.FAMILIES for op in family.ops if spellings.has_reference(op)}
    built_in = {name for name in ow.__all__ if ".ops." in getattr(ow, name).__module__}
    built_in = {name for name in built_in if not getattr(ow, name).__module__.endswith((".nans", ".histograms"))}
    layers = {name for name in built_in if name.startswith("conv") or name.endswith(("_pool", "_window_view"))}
    built_in -= {
        name for name in built_in if getattr(ow, name).__module__.endswith(("cumulative", "ordering", "quantiles"))
    }
    # The first three are drawn as matmul and the two scatters. The last has a place in its own suite.
    assert built_in - drawn - layers == {"dot", "einsum", "scatter_reduce", "polygamma"}


@pytest.mark.parametrize("seed", range(100))
@pytest.mark.sampled(3)
def test_a_random_case(seed):
    case = anything.case(np.random.default_rng([7, seed]), most_elements=3000)
    calls = timing.calls_for(case, [peers.Peer(), peers.SciPy(), peers.Torch()])
    ours = _numbers(calls[OURS]())
    is_usual = not any(word in case.name for word in ("16", "huge", "tiny", "under", "-inf", "nonzero"))
    for name in set(calls) - {OURS, timing.COPY} if is_usual else ():
        np.testing.assert_allclose(_numbers(calls[name]()), ours, 1e-2, 1e-3, err_msg=f"{name}: {case.name}")


def _smallest_of_each_model():
    cases = per_sample.cases(np.random.default_rng(0), batches=[20])
    return {re.split(r" \d", case.name)[0]: case for case in reversed(list(cases))}


@pytest.mark.parametrize("case", _smallest_of_each_model().values(), ids=lambda case: case.name)
def test_per_sample_gradients_are_those_of_torch_func(case):
    arguments = case.arguments()
    ours = case.spellings[OURS](ow)(*arguments)
    theirs = peers.Torch().value(case, arguments)()
    assert len(ours) == len(theirs) > 1
    for gradient, expected in zip(ours, theirs, strict=True):
        assert len(gradient) == len(arguments[-1])
        np.testing.assert_allclose(gradient, expected, rtol=1e-4, atol=1e-6)


SMALL_PRODUCTS = [
    products.case("products", "batched", (3, 5, 20, 7), "float32", "a.T @ b", 0),
    products.case("products", "matrix-vector", (0, 1, 20, 7), "bfloat16", "a @ b.T", 0),
    *[attention.case(variant, (1, 2, 24, 4), variant == "bias", 0) for variant in attention.VARIANTS],
    layers.loss_case(20, 4, 30, True, 0),
    layers.loss_case(20, 4, 30, False, 0),
    layers.block_case(20, 5, 0),
    convolutions.case("ConvNeXt", convolutions.Layer(8, 3, 4, 2, 2), 2, False, 0),
    convolutions.case("MobileNet", convolutions.Layer(8, 4, 4, 3, 2, 4), 2, True, 0),
]


@pytest.mark.parametrize("case", SMALL_PRODUCTS, ids=lambda case: f"{case.group}: {case.name}")
@pytest.mark.sampled(3)
def test_jax_does_the_same_products(case, monkeypatch):
    jax = pytest.importorskip("jax")
    monkeypatch.setattr(jax.config, "update", lambda *args: None)  # The peer would turn on float64 for later tests.
    calls = throughput.calls_for(case, [peers.Jax()])  # It checks ours against PyTorch.
    timing.assert_agrees(case.name, throughput.as_arrays(calls[OURS]())[0], calls["jax"](), "jax")


@pytest.mark.parametrize("factor", [3, 1 / 3])
def test_a_sweep_finds_a_threshold_between_its_sizes(factor):
    def time(size):
        return max(size, 8) * (factor if size > 777 else 1)

    pair, seconds = cliffs.greatest_jump([1, 2, 8, 512, 1024, 4096], time)
    assert pair == (777, 778)
    assert cliffs.jump(pair, seconds) == pytest.approx(3, 0.01)
    assert cliffs.jump((1, 2), seconds) == 1


def test_a_stream_has_each_size_once_and_none_from_the_warm_up():
    counts = new_sizes.row_counts(np.random.default_rng(0))
    assert sorted([*counts, *new_sizes.WARM_UP]) == list(range(20, 1001))
    assert counts != sorted(counts)
    assert counts == new_sizes.row_counts(np.random.default_rng(0))


@pytest.mark.parametrize("stream", list(new_sizes.streams()), ids=lambda stream: f"{stream.group}: {stream.name}")
def test_the_peer_of_a_stream_does_the_same_work(stream):
    whole = new_sizes.whole_operands(np.random.default_rng(0))
    ours, theirs = (stream.prepared(whole, library, 37)() for library in stream.binders)
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


def test_a_wrong_part_of_a_result_is_noticed():
    right = np.ones(3), np.ones(2)
    timing.assert_agrees("pair", right, right, "numpy")
    for wrong in (right[0], right[1] * 1.01), (right[0], right[0]), right[0]:
        with pytest.raises(AssertionError, match="pair: the result differs from numpy's"):
            timing.assert_agrees("pair", wrong, right, "numpy")


@pytest.fixture
def own_environment(monkeypatch):
    """The command sets variables for the peers, which later tests' subprocesses should not inherit."""
    monkeypatch.setattr("os.environ", dict(os.environ))


def test_the_command_reports_a_stream(own_environment, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(new_sizes, "row_counts", lambda random: [40, 30])
    cli.main(["bench", "--suite", "new-sizes", "arrays: exp", "--json", str(tmp_path / "times.json")])
    (row,) = json.loads((tmp_path / "times.json").read_text())["results"]
    result = timing.Result(**row)
    assert (result.group, result.name, result.peers) == ("built-in ops on arrays", "exp", ["numpy"])
    mean = result.figures["mean repeat, µs"] + result.figures["mean extra, µs"]
    assert mean == pytest.approx(1e6 * result.seconds[OURS])
    assert "median extra" in capsys.readouterr().out


@pytest.mark.parametrize("suite", SUITES)
def test_each_suite_lists_its_cases(suite, own_environment):
    with pytest.raises(SystemExit, match=r"no case matches 'nothing such'; they are named like .+: .+"):
        cli.main(["bench", "--suite", suite, "nothing such"])
