"""An op that closes over NumPy's arrays keeps its trace, and is never stale for that."""

import collections
import dataclasses
import functools
import gc
import types
import weakref

import numpy as np
import pytest
import scipy.optimize
import scipy.special
import torch
from numpy.testing import assert_allclose, assert_array_equal

import opwright as ow
from opwright.dispatch.planner import Planner

P = np.array([0.25, 1.5])
SMALL, LARGE = 20, 40_000
DATA = None


def sample(size=SMALL, seed=0):
    return np.random.default_rng(seed).uniform(1, 2, size)


def loss(p, data):
    return (((data - data.mean() - p[0]) * p[1]) ** 2).sum() + np.log(data[0])


def slopes(p, data):
    residuals = data - data.mean() - p[0]
    return [-2 * p[1] ** 2 * residuals.sum(), 2 * p[1] * (residuals**2).sum()]


def by_global(p):
    return loss(p, DATA)


class Model:
    def __init__(self, data):
        self.data = data

    def __call__(self, p):
        return loss(p, self.data)

    def method(self, p):
        return self(p)

    fused = ow.op(method)

    def of_global(self, p):
        return loss(p, DATA)


@dataclasses.dataclass(frozen=True)
class Problem:
    data: np.ndarray


@dataclasses.dataclass(slots=True)
class Slotted:
    data: np.ndarray
    calls: int = 0


def _held_by(make, read):
    return lambda data: (lambda holder: lambda p: loss(p, read(holder)))(make(data))


def _calling(make):
    return lambda data: (lambda inner: lambda p: inner(p) + 0)(make(data))


def _module(data):
    module = types.ModuleType("settings")
    module.data = data
    return module


def _in_a_cycle(data):
    model = Model(data)
    model.family = [model, {"again": model}]
    return lambda p: model.family[1]["again"](p)


Pair = collections.namedtuple("Pair", "name data")
CLOSURES = {
    "global": lambda data: by_global,
    "cell": lambda data: lambda p: loss(p, data),
    "default": lambda data: lambda p, data=data: loss(p, data),
    "keyword default": lambda data: lambda p, *, data=data: loss(p, data),
    "partial": lambda data: functools.partial(loss, data=data),
    "view": lambda data: functools.partial(loss, data=data[None][0]),
    "bound method": lambda data: Model(data).method,
    "callable object": Model,
    "decorated method": lambda data: Model(data).fused,
    "dataclass": _held_by(Problem, lambda holder: holder.data),
    "slots": _held_by(Slotted, lambda holder: holder.data),
    "namespace": _held_by(lambda data: types.SimpleNamespace(data=data), lambda holder: holder.data),
    "named tuple": _held_by(lambda data: Pair("", data), lambda holder: holder.data),
    "dict": _held_by(lambda data: {"a": [1, data]}, lambda holder: holder["a"][1]),
    "module": _held_by(_module, lambda holder: holder.data),
    "cycle": _in_a_cycle,
    "another op": _calling(lambda data: ow.op(lambda p: loss(p, data))),
    "an object's op": _calling(lambda data: ow.op(Model(data))),
}


@pytest.mark.parametrize("name", CLOSURES)
def test_an_array_is_an_operand_however_it_is_reached(name, traces, monkeypatch):
    data = sample(LARGE)
    monkeypatch.setitem(globals(), "DATA", data)
    function = CLOSURES[name](data)
    fused = function if name == "decorated method" else ow.op(function)
    gradient, both = ow.grad(fused), ow.value_and_grad(function)
    for turn in range(4):
        data[:] = sample(LARGE, turn)
        traces.clear()
        assert_allclose([fused(P), both(P)[0]], loss(P, data))
        assert_allclose([gradient(P), both(P)[1]], [slopes(P, data)] * 2)
        assert turn < 2 or not traces


def _change(model, turn):
    """Each of the ways in which an array can come to be another."""
    if turn % 4 == 0:
        model.data *= 1.5
    elif turn % 4 == 1:
        model.data = sample(len(model.data) + turn // 4 % 2, turn)
    elif turn % 4 == 2:
        model.data[3] += 1
    else:
        model.data = model.data.astype("f4")[::-1]


NEEDS_VALUES = {
    "branch": lambda data: 2.0 if data[0] > 1.6 else data[3],
    "number": lambda data: float(data.sum()),
    "list": lambda data: data[:5].tolist()[3],
    "SciPy": lambda data: scipy.special.j0(data).sum(),
    "conversion": lambda data: np.asarray(data, object)[3],
    "text": lambda data: sum(map(ord, str(data[:4]))),
    "type": lambda data: (type(data) is np.ndarray) * data[3],
    "flags": lambda data: data.flags.c_contiguous + data[3],
    "nothing": lambda data: data.max() - data[3],
}


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("name", NEEDS_VALUES)
def test_a_function_that_needs_the_values_keeps_its_trace_while_they_last(name, size, traces):
    model, use = Model(sample(size)), NEEDS_VALUES[name]
    fused = ow.op(lambda p: p * use(model.data))
    for turn in range(5):
        for _ in range(2):
            traces.clear()
            assert_allclose(fused(P), P * use(model.data), rtol=1e-5)
        assert name == "text" or not traces
        _change(model, turn)


def test_an_array_that_a_copy_cannot_do_without_is_compared(traces, monkeypatch):
    class Shared:
        data = sample(LARGE)

    model, view, other = Model(sample(LARGE)), Shared.data[::2], sample(LARGE)
    monkeypatch.setitem(globals(), "DATA", model.data)

    def function(p):
        return model.of_global(p) + model(p) + loss(p, Shared.data) + loss(p, view) + loss(p, other)

    fused = ow.op(function)
    fused(P)
    for array in model.data, Shared.data, other:
        array[2] += 100
        traces.clear()
        assert_allclose([fused(P), fused(P)], function(P))
        assert bool(traces) == (array is not other)


def test_an_array_that_is_too_large_to_compare_is_never_stale():
    data = np.ones(3_000_000)
    fused = ow.op(lambda p: p * float(data[-1]))
    for value in (1, 1, 1, 2):
        data[-1] = value
        assert_array_equal(fused(P), P * value)


def test_what_keeps_changing_is_not_planned_until_it_settles(traces, monkeypatch):
    plans, plan = [], Planner.plan
    monkeypatch.setattr(Planner, "plan", lambda *args: plans.append(1) or plan(*args))
    model = Model(sample())
    fused = ow.op(lambda p: model(p) * model.scale)
    for model.scale in range(15):
        plans.clear()
        assert_allclose(fused(P), model(P) * model.scale)
    assert not plans
    for _ in range(5):
        traces.clear()
        assert_allclose(fused(P), model(P) * 14)
    assert not traces


def test_an_op_on_constants_within_another_reads_the_array_on_each_call():
    data = sample()
    inner = ow.op(lambda y: y * data)
    holder = type("Holder", (), {"inner": staticmethod(inner)})
    outers = [ow.op(lambda p: p[0] * inner(np.ones(SMALL))), ow.op(lambda p: p[0] * holder.inner(np.ones(SMALL)))]
    for _ in range(3):
        data += 1
        inner(np.ones(SMALL))
        assert_allclose([outer(P) for outer in outers], [P[0] * data] * 2)


COUNT = 0


@pytest.mark.parametrize("needs_values", [False, True])
def test_side_effects_happen_once_for_each_call(needs_values, capsys, monkeypatch):
    monkeypatch.setitem(globals(), "COUNT", 0)
    model, log, count = Model(sample()), [], 0
    model.calls = 0

    def tally():
        global COUNT
        COUNT += 1

    def counting(p):
        nonlocal count
        count += 1
        model.calls += 1
        log.append("called")
        tally()
        return model(p) * (float(model.data[0]) if needs_values else model.data[0]) + model.calls + COUNT + count

    def printing(p):
        print(model.data[:2])
        return p * (float(model.data[0]) if needs_values else 1)

    fused, printer = ow.op(counting), ow.op(printing)
    for turn in range(1, 13):
        assert_allclose(fused(P), model(P) * model.data[0] + 3 * turn)
        assert count == model.calls == len(log) == COUNT == turn
    for _ in range(3):
        printer(P)
    assert capsys.readouterr().out == f"{model.data[:2]}\n" * 3


def test_slots_are_watched_and_assigned(traces):
    holder = Slotted(sample())

    def counting(p):
        holder.calls += 1
        return loss(p, holder.data)

    reader, counter = ow.op(lambda p: loss(p, holder.data) + holder.calls), ow.op(counting)
    for turn in range(1, 4):
        holder.data = sample(seed=turn)
        assert_allclose([reader(P) + 1, counter(P) + turn, reader(P), reader(P)], loss(P, holder.data) + turn)
        assert holder.calls == turn


def test_a_transform_differentiates_through_a_buffer_and_leaves_it_alone(traces):
    data, buffer, count = sample(), np.zeros(SMALL), np.zeros(1)

    def buffered(p):
        np.multiply(data, p[0], out=buffer)
        return (buffer**2).sum()

    gradient, counting = ow.grad(buffered), ow.grad(lambda p: np.add(count, 1, out=count)[0] * p[0])
    for turn in range(1, 4):
        traces.clear()
        assert_allclose(gradient(P), [2 * P[0] * (data**2).sum(), 0])
        assert_array_equal(counting(P), [turn, 0])
    assert "grad(buffered)" not in traces
    assert_allclose(ow.hessian(buffered)(P)[0, 0], 2 * (data**2).sum())
    assert_allclose(ow.vmap(gradient)(np.stack([P, 2 * P]))[:, 0], np.array([2, 4]) * P[0] * (data**2).sum())
    assert not buffer.any()


def test_what_a_function_keeps_is_made_of_the_real_arrays():
    model = Model(sample())
    model.centred = None

    def function(p):
        if model.centred is None:
            model.centred, model.later = model.data - 1, lambda: model.data
        return p[0] * model.centred

    fused = ow.op(function)
    assert_allclose([fused(P) for _ in range(3)], [P[0] * (model.data - 1)] * 3)
    assert type(model.centred) is np.ndarray and model.later() is model.data


def test_a_traced_index_reads_it_and_a_write_reaches_it(traces):
    table, total = sample(), np.zeros(2)

    @ow.op
    def fused(index):
        np.add(total, table[index], out=total)
        return total * 2

    for turn in range(1, 4):
        traces.clear()
        assert_allclose(fused(np.array([3, 1])), 2 * turn * table[[3, 1]])
        assert_allclose(total, turn * table[[3, 1]])
        assert turn == 1 or not traces


def test_arrays_that_share_memory_see_each_others_writes():
    def make():
        whole = np.zeros(4)
        part = whole[2:]
        return lambda p: (np.add(whole, 1, out=whole), p + part)[1]

    fused, function = ow.op(make()), make()
    assert_array_equal([fused(P) for _ in range(3)], [function(P) for _ in range(3)])


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_out_may_be_an_array_that_it_closes_over(size):
    data, x = sample(size), sample(size, 1)
    fused = ow.op(lambda x: x * data[::-1])
    for out in (data, np.empty(size), np.empty(size), data, data):
        expected = x * data[::-1]
        assert fused(x, out=out) is out
        assert_array_equal(out, expected)


def test_a_result_is_never_the_array_itself():
    data = sample()
    fused = ow.op(lambda p: (data, data[1:], p))
    for _ in range(3):
        assert not any(np.may_share_memory(result, data) for result in fused(P))


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_other_hosts_compare_it(library, traces):
    module, data = pytest.importorskip(library), sample(LARGE)
    own = module.ones(1)
    fused, x = ow.op(lambda x: (x * own * data).sum()), module.ones(LARGE)
    for _ in range(2):
        data += 1
        for _ in range(3):
            traces.clear()
            assert_allclose(float(fused(x)), data.sum(), rtol=1e-5)
        assert not traces


def test_a_method_has_traces_for_each_object_and_keeps_none_alive(traces):
    models = [Model(sample(seed=seed)) for seed in range(3)]
    for turn in range(4):
        traces.clear()
        assert_allclose([model.fused(P) for model in models], [model(P) for model in models])
        assert turn < 2 or not traces
    references = [weakref.ref(models[0]), weakref.ref(models[0].data)]
    del models[0]
    gc.collect(), gc.collect()
    assert [reference() for reference in references] == [None, None]
    for seed in range(5):  # these tend to have the same address
        assert_allclose(Model(sample(seed=seed)).fused(P), loss(P, sample(seed=seed)))


def test_a_backward_pass_may_outlive_the_object():
    class Scaler:
        @ow.op
        def apply(self, x):
            return x * x * self.scale

    scaler, x = Scaler(), torch.tensor(P, requires_grad=True)
    scaler.scale = 3.0
    y = [scaler.apply(x) for _ in range(3)][-1]
    del scaler
    gc.collect()
    assert_allclose(torch.autograd.grad(y.sum(), x)[0], 6 * P)


def test_an_optimiser_traces_its_objective_only_at_the_start(traces):
    data = sample(LARGE)
    objective = ow.value_and_grad(lambda p: ((data - p[0]) ** 2).mean() / p[1] ** 2 / 2 + np.log(p[1]))
    found = scipy.optimize.minimize(objective, P, jac=True, bounds=[(0, 9), (0.01, 9)])
    assert_allclose(found.x, [data.mean(), data.std()], rtol=1e-3)
    assert len(traces) <= 3 < found.nfev


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x.reshape(n, -1).sum(0),
        lambda x, n: x[0] + np.zeros(n),
        lambda x, n: x[:n].sum(),
        lambda x, n: x[n] * 2,
        lambda x, n: sum(x * i for i in range(n)),
    ],
)
def test_an_integer_that_is_a_size_a_bound_or_an_index_keeps_its_trace(function, traces):
    fused, x = ow.op(function), sample()
    for turn in range(3):
        traces.clear()
        for n in (4, 5, np.int64(2)):
            assert_allclose(fused(x, n), function(x, n))
        assert not turn or not traces


def test_explain_shows_the_work_on_the_array():
    data = sample()
    assert "log" in ow.explain(ow.op(lambda x: x * np.log(data)), data + 1)


def test_a_loop_outside_an_op_reads_it_on_each_call(traces):
    data = sample()

    def step(position, total):
        return total + data[position] * data.mean()

    for turn in range(4):
        data += 1
        traces.clear()
        assert_allclose(ow.fori_loop(0, SMALL, step, 0.0), data.sum() * data.mean())
        assert turn < 2 or not traces


def test_the_refusal_is_that_of_the_attempt_that_got_further():
    buffer = np.ones(2)

    def writes_first(p):
        buffer[0] = p[0]
        return p if p[1] > 0 else -p

    def reads_first(p):
        scale = float(buffer[0])
        return p.tolist()[0] * scale

    with pytest.raises(TypeError, match=r"^A branch on a traced value"):
        ow.op(writes_first)(P)
    with pytest.raises(TypeError, match=r"^.tolist"):
        ow.op(reads_first)(P)


def test_an_op_that_is_made_during_a_trace_follows_later_changes(monkeypatch):
    made = []
    monkeypatch.setitem(globals(), "DATA", sample())

    @ow.op
    def outer(p):
        if not made:
            made.append(ow.op(lambda p: loss(p, DATA)))
        return made[0](p)

    for seed in range(3):
        assert_allclose([outer(P), outer(P), made[0](P), made[0](P)], loss(P, DATA))
        monkeypatch.setitem(globals(), "DATA", sample(seed=seed + 1))


def test_a_loop_that_indexes_it_is_rolled():
    class Filter:
        def __init__(self, length):
            self.series, self.levels = sample(length), np.empty(length)

        def error(self, p):
            self.levels[0] = self.series.mean()
            for t in range(1, len(self.series)):
                self.levels[t] = p[0] * self.levels[t - 1] + self.series[t - 1] / p[1]
            return ((self.series - self.levels) ** 2).sum()

    model, step = Filter(300), np.array([1e-6, 0])
    both = ow.value_and_grad(model.error)
    assert_allclose(both(P)[0], model.error(P))
    assert_allclose(both(P)[1][0], (model.error(P + step) - model.error(P - step)) / 2e-6, rtol=1e-6)
    assert len(ow.explain(both, P)) < 2 * len(ow.explain(ow.value_and_grad(Filter(100).error), P))


def test_other_arrays_under_the_same_names_need_no_new_trace(traces):
    model = Model(sample())
    model.parameters = [{"shift": np.zeros(2)}]

    def function(p, n):
        return model(p + model.parameters[0]["shift"]) * np.arange(n).sum()

    fused, gradient = ow.op(function), ow.grad(function)
    for turn in range(20):
        model.data, model.parameters = sample(SMALL + turn % 2, turn), [{"shift": sample(2, turn)}]
        n = 3 if turn < 19 else 4
        traces.clear()
        assert_allclose(fused(P, n), function(P, n))
        expected = np.multiply(slopes(P + model.parameters[0]["shift"], model.data), n * (n - 1) / 2)
        assert_allclose(gradient(P, n), expected)
        assert bool(traces) == (turn == 19) or turn < 4


def test_random_changes_never_leave_it_stale():
    random = np.random.default_rng(0)
    pool = [sample(seed=seed) for seed in range(3)]
    model, fixed = Model(pool[0]), functools.partial(loss, data=pool[0])
    model.others, model.scale = [pool[1], (pool[2], 1.0)], 1.0

    def function(p):
        first, (second, weight) = model.others
        return model(p) + 2 * fixed(p) + (first * p[0] - second * weight).sum() * model.scale

    def drawn():
        fresh = [sample(seed=random.integers(99)), sample(2 * SMALL)[::2], sample().astype(">f8")]
        return [*pool, *fresh][random.integers(6)]

    changes = [
        lambda: setattr(model, "data", drawn()),
        lambda: setattr(model, "others", [drawn(), (drawn(), float(random.integers(2)))]),
        lambda: model.others.__setitem__(0, drawn()),
        lambda: pool[random.integers(3)].__iadd__(0.1),
        lambda: setattr(model, "scale", float(random.integers(2))),
        lambda: None,
    ]
    fused = ow.op(function)
    for change in random.choice(changes, 150):
        change()
        assert_allclose(fused(P), function(P))
