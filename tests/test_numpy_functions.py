"""Everything that the NumPy front end accepts agrees with NumPy, and everything else is refused at the user's line.

OPWRIGHT_TEST_FULL=1 runs many more cases; add -s to see how many had each outcome.
"""

import collections
import os
import runpy
from pathlib import Path

import everyday_calls
import numpy as np
import numpy_calls
import pytest
import scipy.special
from numpy.testing.overrides import get_overridable_numpy_array_functions
from numpy_calls import MAKERS, aliasing, cases, judge, judge_gradient, judge_types

import opwright as ow
from opwright.frontend.numpy import dispatch, ufuncs, writes
from opwright.ir.refusals import TraceError

IS_FULL = bool(os.environ.get("OPWRIGHT_TEST_FULL"))
X = np.arange(1.0, 10.0).reshape(3, 3)


@pytest.fixture(scope="module")
def counts():
    found = collections.defaultdict(collections.Counter)
    yield found
    for kind, outcomes in found.items():
        print(f"\n{kind}: {dict(outcomes)}")


def check(counts, judged):
    outcomes = [(outcome.partition(":")[0], f"{case}\n    {outcome}") for case, outcome in judged]
    counts.update(kind for kind, _ in outcomes)
    faults = [text for kind, text in outcomes if kind in ("wrong", "obscure")]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.sampled(6)
def test_types_shapes_and_errors(name, counts):
    check(counts["types"], [(case, judge_types(case)) for case in cases(name, 60 if IS_FULL else 7)])


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.sampled(2)
def test_values(name, counts):
    """A quick run compiles only the first call that NumPy accepts."""
    chosen = list(cases(name, 20 if IS_FULL else 15, seed=1))
    if not IS_FULL:
        chosen = next(([case] for case in chosen if judge_types(case) == "agree"), [])
    check(counts["values"], [(case, judge(case)) for case in chosen])


@pytest.mark.parametrize("name", list(MAKERS)[:: 1 if IS_FULL else 5])
@pytest.mark.sampled(3)
def test_gradients(name, counts):
    random = np.random.default_rng(0)
    chosen = cases(name, 6 if IS_FULL else 2, seed=2)
    check(counts["gradients"], [(case, judge_gradient(case, random)) for case in chosen])


VIEWS = [numpy_calls.label(function) for function, rule in dispatch.functions().items() if rule.views]


@pytest.mark.parametrize("name", MAKERS if IS_FULL else [*VIEWS, ".astype()", ".conj()", "1 indices a", "2 indices a"])
@pytest.mark.sampled(2)
def test_a_write_in_place_never_goes_astray(name, counts):
    chosen = [aliasing(case, "rt"[k % 2]) for k, case in enumerate(cases(name, 8 if IS_FULL else 2, seed=3))]
    check(counts["writes"], [(case, judge(case)) for case in chosen])


def refusal(function, *arguments):
    with pytest.raises(TraceError) as caught:
        ow.op(function)(*arguments)
    assert f"at {__file__}:" in str(caught.value)
    return str(caught.value)


def test_every_other_function_is_refused_by_its_name():
    import numpy.fft  # noqa: F401  # a function is listed once its module is imported

    others = get_overridable_numpy_array_functions() - {*dispatch.functions(), *dispatch.QUERIES, *dispatch.WRITERS}
    assert len(others) > 50
    for function in others:
        message = refusal(lambda x: x.__array_function__(function, (), (x,), {}), X)  # noqa: B023
        assert message.startswith(("np.", "numpy")), message
        assert message.split()[0].rstrip(",").endswith(f".{function.__name__}")


@pytest.mark.parametrize("module", [np, scipy.special])
def test_every_other_ufunc_and_method_of_one_is_refused(module):
    for ufunc in {each for each in vars(module).values() if isinstance(each, np.ufunc)}:
        calls = {} if ufunc in ufuncs.UFUNCS else {"": lambda x, ufunc=ufunc: ufunc(*[x] * ufunc.nin)}
        if (ufunc.nin, ufunc.nout, ufunc.signature) == (2, 1, None):
            if ufunc.accumulate not in dispatch.functions():
                calls[".accumulate"] = lambda x, ufunc=ufunc: ufunc.accumulate(x)
            calls[".reduceat"] = lambda x, ufunc=ufunc: ufunc.reduceat(x, [0])
            if ufunc not in writes.COMBINES:
                calls[".at"] = lambda x, ufunc=ufunc: ufunc.at(+x, [0], 1)
            if ufunc.reduce not in dispatch.functions():
                calls[".reduce"] = lambda x, ufunc=ufunc: ufunc.reduce(x)
        for method, call in calls.items():
            assert f"{ufunc.__name__}{method}" in refusal(call, X)


def _outcome(function, x):
    """A scalar may be given as itself, so that its methods work."""
    try:
        return np.asarray(function(x)).tolist()
    except Exception as error:
        return type(error)


@pytest.mark.parametrize("x", [X, np.float32(1), np.float64(1), np.int8(1)], ids=lambda x: type(x).__name__)
def test_every_other_attribute_is_refused(x):
    static = {"shape", "ndim", "size", "dtype", "itemsize", "nbytes", "device", "flat", "fill", "put", "sort"}
    for name in dir(x):
        if not name.startswith("_") and name not in static and getattr(np.ndarray, name, 0) not in dispatch.functions():

            def use(x, name=name):
                return getattr(x, name)()

            if x is X:
                assert refusal(use, x).startswith(f".{name}")
            else:
                assert _outcome(ow.op(use), x) in (TraceError, _outcome(use, x)), name


def test_a_list_times_an_integer_scalar():
    assert judge(numpy_calls.draw(np.random.default_rng(0), "w * i.sum()", np.dtype(int))) in ("agree", "refused")


def test_nine_in_ten_everyday_calls_trace_and_none_is_wrong():
    """A quick run compares types and shapes alone."""
    compare = judge if IS_FULL else judge_types
    outcomes = {call: compare(everyday_calls.case(call)) for call in everyday_calls.WEIGHTS}
    assert {call: outcome for call, outcome in outcomes.items() if outcome not in ("agree", "refused")} == {}
    traced = sum(weight for call, weight in everyday_calls.WEIGHTS.items() if outcomes[call] == "agree")
    assert traced > 0.9 * sum(everyday_calls.WEIGHTS.values())


def test_the_table_of_what_traces_is_current():
    root = Path(__file__).parent.parent
    written, page = (
        (root / "docs" / "numpy-functions.md").read_text(),
        runpy.run_path(root / "tools" / "manual.py")["what_traces"](),
    )
    if written.splitlines()[2] != page.splitlines()[2]:
        pytest.skip("the table is for other versions of NumPy and SciPy")
    assert written == page, "run python -m tools.manual"
