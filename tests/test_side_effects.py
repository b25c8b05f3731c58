"""What a function changes while it is traced: arrays that it has used, the user's objects, and its arguments."""

import collections
import dataclasses
import functools
import inspect
import operator
import os
import sys
import threading
import tracemalloc
import types

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opwright as ow
from opwright.frontend.reach import Reach

X = np.array([1.0, -2.0])
LARGE = 40_000  # elements, which are too many to be copied without a reason
LAST = None


def _updated(x):
    c = np.ones(len(x))
    y = x * c
    c += 1
    return y + x * c


def _list(x):
    c = [1.0] * len(x)
    y = x * c
    c[0] = 5.0
    return y + x * c


def _buffer(x):
    buffer, total = np.empty(len(x)), 0
    for step in range(3):
        buffer.fill(step)
        total = total + x * buffer
    return total


def _view(x):
    c = np.ones((2, len(x)))
    row, spread = c[0], np.broadcast_to(c[1], (3, len(x)))
    y = x * row + x * spread
    c[:] = 4
    return y + x * row + x * spread


def _index(x):
    index = np.zeros(len(x), int)
    y = x[index]
    np.add(index, 1, index)
    return y + 2 * x[index]


def _after_the_last_use(x):
    c = np.ones(len(x))
    y = x * c
    np.negative(c, out=c)
    return y


def _sign_of_zero(x):
    c = np.zeros(len(x))
    y = np.arctan2(c, -x * x)
    c *= -1
    return y + np.arctan2(c, -x * x)


@pytest.mark.parametrize("size", [2, LARGE])
@pytest.mark.parametrize("function", [_updated, _list, _buffer, _view, _index, _after_the_last_use, _sign_of_zero])
def test_an_array_counts_as_it_was_when_it_was_used(function, size):
    x, f = np.resize(X, size), ow.op(function)
    for _ in range(2):
        assert_array_equal(f(x), function(x))


def _assign(c):
    c[...] = 3


def _add(c):
    c += 2


class Filler:
    def __init__(self, c):
        self.c = c

    def __call__(self):
        self.c.T.fill(3)


def _refilling(c):
    while True:
        c[:] = 3
        yield


def _writers(c):
    fill, copy, bound, filler, steps = c.fill, np.copyto, functools.partial(np.add, 1, 2), Filler(c), _refilling(c)
    return [
        lambda: _assign(c), lambda: _add(c[:]), lambda: fill(3), lambda: copy(c, 3), lambda: np.add(c, 2, c),
        lambda: np.multiply(c, 3, out=c), lambda: c.clip(3, 4, c), lambda: np.clip(c, 3, 4, c), lambda: bound(c),
        lambda: np.add.at(c, ..., 2), lambda: [f(c, 2, c) for f in [np.add]], filler, lambda: next(steps),
        lambda: np.add(*(c, 2, c)),
    ]  # fmt: skip


@pytest.mark.parametrize("position", range(len(_writers(np.ones(1)))))
def test_every_way_of_writing_to_a_large_array_is_seen(position):
    c = np.ones(LARGE)
    write = _writers(c)[position]

    def f(x):
        y = x * c
        write()
        return y + x * c

    assert_array_equal(ow.op(f)(np.ones(LARGE)), 4)


def test_an_attribute_counts_as_it_was_when_it_was_used():
    @ow.op
    def f(x, *, c):
        y = x * c
        c += 1
        return y + x * c

    c = np.ones(2)
    assert_array_equal([f(X, c=c), f(X, c=c)], [3 * X, 5 * X])


def test_a_large_array_that_is_only_read_is_not_copied():
    class Model:
        def __init__(self):
            self.table = np.ones((1000, 1000))

        def step(self):
            self.table -= 1

        def loss(self, x):
            rows, total = [], 0
            for _ in range(2):
                h = np.tanh(x * self.table.T)
                h += 1
                total += h.sum()
                rows.append(total)
            return rows[-1]

    f, x = ow.op(Model().loss), np.ones(1000)
    f(x)
    tracemalloc.start()
    f(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000


def test_a_kept_plan_shares_nothing_with_a_result():
    f = ow.op(lambda x: (c := np.ones(2), x * c, types.SimpleNamespace(c=c)))
    for _ in range(3):
        c, y, holder = f(X)
        assert_array_equal([c, y, holder.c], [[1, 1], X, [1, 1]])
        c += 1
        holder.c += 1


def test_a_pullback_has_a_buffer_as_it_was():
    buffer = np.ones(2)
    pullback = ow.vjp(lambda x: x * buffer, X)[1]
    buffer += 1
    assert_array_equal(pullback(X)[0], X)


def refused(function, *args, **attributes):
    """The message, and the text of the line that it points at."""
    with pytest.raises(TypeError, match="cannot be traced") as caught:
        ow.op(function)(*args, **attributes)
    message, _, place = str(caught.value).rpartition("\n  at ")
    assert place.startswith(os.path.dirname(__file__))
    return message, place.partition(": ")[2]


@pytest.mark.parametrize("size", [2, LARGE])
def test_an_argument_that_is_changed_by_another_name_is_refused(size):
    shared = np.ones(size)

    def f(x):
        y = x * 2
        shared[:] += 1
        return y + x

    assert "another name" in refused(f, shared[::-1])[0]
    assert_array_equal(ow.op(f)(np.ones(size)), 3)


def test_a_dictionary_that_is_changed_by_another_name_is_refused():
    shared = {"x": X}

    def f(d):
        shared["x"] = shared["x"] + 1
        return d["x"]

    for _ in range(2):
        assert "argument" in refused(f, shared)[0]


class Plain:
    shared = 0

    def __init__(self):
        self.ema, self.steps, self.history = np.zeros(2), 0, [1]

    def update(self, x):
        self.steps += 1
        self.ema = 0.9 * self.ema + x
        return x


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object = 0


def _to_global(x):
    global LAST
    LAST = x


def _escapes():
    """Each has a function, a part of the line that is to blame, and what must stay as it is."""
    plain, slotted, module = Plain(), Slotted(), types.ModuleType("module")
    cell, listed, mapping, queue, objects = 0, [1], {"a": {}}, collections.deque([1], 1), np.zeros(1, object)

    local, many = threading.local(), [Slotted() for _ in range(1000)]

    empty = types.SimpleNamespace()

    def to_namespace(x):
        empty.value = x

    def to_thread(x):
        local.value = x

    def to_one_of_many(x):
        many[700].value = x

    def to_cell(x):
        nonlocal cell
        cell = x

    def to_class(x):
        Plain.shared = x

    def to_slot(x):
        slotted.value = x

    def to_module(x):
        module.value = x

    def to_function(x):
        to_function.last = x

    def to_dictionary(x):
        y = x + 1
        mapping["a"]["b"] = Slotted([y])
        return y

    def to_objects(x):
        objects[0] = Slotted(x)

    def to_default(x, *, seen=collections.deque()):  # noqa: B006
        seen.append(x)

    def through_helpers(x):
        return ow.grad(lambda y: ow.op(plain.update)(y).sum())(x)

    def state():
        simple = cell, LAST, Plain.shared, slotted.value, listed, mapping, queue, objects, to_default.__kwdefaults__
        return repr((simple, vars(plain), list(vars(module)), vars(to_function), vars(local), many, empty))

    return state, {
        "self.ema =": plain.update,
        "0.9 * self.ema": through_helpers,
        "empty.value": to_namespace,
        "local.value": to_thread,
        "many[700]": to_one_of_many,
        "LAST = x": _to_global,
        "cell = x": to_cell,
        "Plain.shared = x": to_class,
        "slotted.value = x": to_slot,
        "module.value = x": to_module,
        "to_function.last = x": to_function,
        'mapping["a"]': to_dictionary,
        "objects[0]": to_objects,
        "seen.append": to_default,
        "listed.append": lambda x: listed.append(lambda: x),
        "queue.append": lambda x: queue.append(x),
        "history.insert": lambda x: plain.history.insert(0, x),
        "setattr": lambda x: setattr(plain, "new", x),
    }


@pytest.mark.parametrize("argument", [X, 2.5])
@pytest.mark.parametrize("line", _escapes()[1])
def test_no_traced_value_is_left_in_the_users_objects(line, argument):
    state, functions = _escapes()
    before = state()
    message, found = refused(functions[line], argument)
    assert "outlives the call" in message and line in found
    assert state() == before


def test_objects_that_are_arguments_are_left_as_they_were():
    def f(holder, x, *, other):
        other.value = holder.ema = x

    plain, slotted = Plain(), Slotted()
    assert "other.value" in refused(f, plain, X, other=slotted)[1]
    assert type(plain.ema) is np.ndarray and slotted.value == 0


def test_objects_are_left_as_they_were_when_the_trace_fails():
    plain = Plain()
    with pytest.raises(ZeroDivisionError):
        ow.op(lambda x: (plain.update(x), 1 / 0))(X)
    assert type(plain.ema) is np.ndarray and plain.steps == 0


def test_other_changes_to_objects_are_made_on_each_call():
    plain = Plain()

    @ow.op
    def f(x):
        plain.steps += 1
        plain.history.append(x)
        return plain.history.pop() * plain.steps

    assert_array_equal([f(X), f(X), f(X)], [X, 2 * X, 3 * X])


def test_a_cached_function_may_be_given_a_traced_number():
    table = functools.cache(lambda n: np.arange(n))
    f = ow.op(lambda x, n: x * table(n).sum())
    assert_array_equal([f(X, 3), f(X, 3), f(X, 4)], [3 * X, 3 * X, 6 * X])
    assert len(table(3)) == 3


@pytest.mark.parametrize("wrap", [Slotted, lambda y: types.SimpleNamespace(y=[y]), lambda y: lambda: y])
def test_a_result_that_hides_traced_values_is_refused(wrap):
    assert "named tuple" in refused(lambda x: (x, wrap(x + 1)), X)[0]


def _sets_a_key(d):
    y = d["x"] * 2
    d["y"] = y


def _appends(d):
    d["xs"].append(1.0)


def _pops(d):
    return d.pop("x")


@pytest.mark.parametrize("function", [_sets_a_key, _appends, _pops])
@pytest.mark.parametrize("nest", [lambda f: f, lambda f: lambda d: ow.op(f)(d)])
def test_a_change_to_a_container_that_is_an_argument_is_refused(function, nest):
    d = {"x": X, "xs": [X]}
    message, line = refused(nest(function), d)
    assert "that is an argument" in message and line == inspect.getsourcelines(function)[0][-1].strip()
    assert list(d) == ["x", "xs"] and len(d["xs"]) == 1


def test_a_change_to_a_list_that_is_an_attribute_is_refused():
    assert "that is an argument" in refused(lambda x, *, log: log.append("ran") or x, X, log=[])[0]


def _is_array(x):
    return type(x) is np.ndarray


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (type(x) is np.ndarray),
        lambda x: x * _is_array(x),
        lambda x: x * (type(x + 1) == np.ndarray),  # noqa: E721
        lambda x: x * (type(x.sum()).__name__ == "float64"),
        lambda x: x * (type([x][0]) is np.ndarray),
        lambda x: x * all(type(each) is np.ndarray for each in (x, x)),
        lambda x: x * (np.ndarray in map(type, [x])),
        lambda *args: args[0] * (type(args[0]) is np.ndarray),
    ],
)
def test_the_type_of_a_traced_array_is_refused(function):
    tracer = sys.gettrace()
    message, line = refused(function, X)
    assert "isinstance" in message and "type" in line
    assert sys.gettrace() is tracer


def test_the_type_of_a_number_that_is_differentiated():
    assert ow.grad(lambda p: p * p if type(p) is float else p)(3.0) == 6


def test_types_of_numbers_and_attributes_are_right():
    def f(x, p, *, axis):
        y = x.sum(axis) if type(axis) is int and type(x.shape[0]) is type(len(x)) else x
        y = y * p if type(p) is float else y + p if type(p) in (int, bool) else None
        return type((x, p))([y])

    fused = ow.op(f)
    for p, axis in [(2.5, 0), (3.5, 0), (2, 0), (3, None), (True, None), (2.5, None)]:
        assert_array_equal(fused(X, p, axis=axis), f(X, p, axis=axis))


@pytest.mark.parametrize("nest", [lambda f: f, lambda f: lambda a, b: ow.op(f)(a, b)])
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a * 2 if a is b else a - b,
        lambda a, b: a * 2 if operator.is_(a, b) else a - b,
        lambda *both: both[0] * len({id(each) for each in both}),
    ],
)
def test_arguments_that_are_one_object(function, nest):
    f = ow.op(nest(function))
    for args in [(X, X), (X, X.copy()), (X, X[:]), (X, X), (2.5, 2.5), (2.5, 1.5)] * 2:
        assert_array_equal(f(*args), function(*args))


def test_an_argument_that_is_a_global():
    f = ow.op(lambda x, p: x if p is np.nan else x * p)
    for p, expected in [(2.0, 2 * X), (np.nan, X), (float("nan"), np.nan), (np.nan, X), (3.0, 3 * X)]:
        assert_array_equal(f(X, p), expected)
    assert_array_equal(ow.op(lambda x, p, q=np.nan: x * (p is q))(X, np.nan), X)
    assert_array_equal(ow.op(lambda x: x * (x is X))(X.copy()), 0)
    assert "`is`" in refused(lambda x: x * (x is X), X)[0]


def test_one_object_with_two_derivatives_is_refused():
    assert "`is`" in refused(ow.grad(lambda a, b: (a * b * (a is b)).sum()), X, X)[0]


@pytest.mark.parametrize("make", [lambda p: [p], np.float32, lambda p: {"x": X * p}, lambda p: (X * p,)])
def test_arguments_that_may_have_been_one_object_are_refused(make):
    assert_array_equal(ow.op(lambda x, a, b: x * (a is not b))(X, make(1.0), make(2.0)), X)
    assert "`is`" in refused(lambda x, a, b: x * (a is not b), X, *[make(1.0)] * 2)[0]


def test_other_identity_tests_read_nothing():
    unset = object()

    def f(a, b, *, mode=unset):
        return a if mode is unset or b is None or a.dtype is b.dtype or type(mode) is str else b

    assert not Reach(f).tests_identity


def test_the_search_passes_over_data_that_cannot_be_stored_into():
    plain, rows = Plain(), [{"a": [n]} for n in range(1000)]

    def counts(x):
        plain.steps += 1
        plain.history.append(x.shape)
        return x * len(rows)

    def stores(x):
        rows[700]["a"].append(x)

    def renames(x):
        plain.history = rows
        plain.history.append(x)

    assert "outlives" in refused(renames, X)[0]
    assert len(Reach(counts).seen) < 50
    assert "outlives" in refused(stores, X)[0] and rows[700] == {"a": [700]}
    assert "outlives" in refused(lambda x: rows.append(x), X)[0] and len(rows) == 1000
