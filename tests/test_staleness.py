"""An op never gives a stale result, and keeps its trace whenever that is safe."""

import abc
import collections
import contextlib
import cProfile
import dataclasses
import enum
import functools
import gc
import itertools
import logging
import math
import numbers
import operator
import os
import random
import sys
import threading
import time
import types
import warnings
import weakref
from typing import NamedTuple

import numpy as np
import pytest
import scipy
import scipy.io
import scipy.stats as st
from numpy import linalg
from numpy.random import rand as draw
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import opwright as ow
from opwright.transforms.captures import Captures

X = np.linspace(0.5, 2, 20)
SCALE = 2.0


def is_traced_again(f, *args, **attributes):
    f(*args, **attributes), f(*args, **attributes)
    traces, record = [], ow.dispatch.call.BoundCall.record
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ow.dispatch.call.BoundCall, "record", lambda *given: traces.append(1) or record(*given))
        f(*args, **attributes)
    return bool(traces)


def _helper(x):
    return x * SCALE


@pytest.mark.parametrize("transform", [ow.op, lambda f: ow.op(ow.op(f)), lambda f: ow.grad(ow.op(f))])
def test_a_changed_global_is_seen_through_helpers(transform, monkeypatch):
    f = transform(lambda x: _helper(x).sum())
    before = f(X)
    monkeypatch.setitem(globals(), "SCALE", 6.0)
    assert_allclose(f(X), 3 * before)
    monkeypatch.setattr(_helper, "__code__", (lambda x: x * 4).__code__)
    assert_allclose(f(X), 2 * before)


def _changing_things(monkeypatch):
    """Each is a function of x, and what triples its result."""
    number, array, listed, mapping = 1.0, np.ones(20), [1.0], {"factor": 1.0}
    namespace, module, nested = types.SimpleNamespace(factor=1.0), types.ModuleType("settings"), (np.ones(1),)
    module.factor, two, deep = 1.0, {"a": 1.0, "b": 3.0}, {"factors": listed}

    def rebind():
        nonlocal number
        number = 3.0

    class Settings:
        factor = 1.0

        @ow.op
        def method(self, x):
            return x * self.factor

    class Holder(NamedTuple):
        def factor(self):
            return number

    def defaulted(x, *, factor=1.0):
        return x * factor

    @functools.wraps(np.sum)
    def disguised(x):
        return x * number

    class Mode(enum.Enum):
        ONLY = 0

        def factor(self):
            return number

    def imports(x):
        from package.inner import factor

        return x * factor

    tagged, mode, vectorised = ow.op(lambda x: x), Mode.ONLY, np.frompyfunc(lambda _: number, 1, 1)
    tagged.factor = 1.0
    monkeypatch.setitem(sys.modules, "package", types.ModuleType("package"))
    monkeypatch.setitem(sys.modules, "package.inner", module)
    get, settings, holder = mapping.get, Settings(), Holder()
    bound = functools.partial(defaulted, factor=1.0)
    return {
        "closure": (ow.op(lambda x: x * number), rebind),
        "array": (ow.op(lambda x: x * (array + 0)), lambda: array.fill(3)),
        "array in a tuple": (ow.op(lambda x: x * float(nested[0][0])), lambda: nested[0].fill(3)),
        "list": (ow.op(lambda x: x * listed[0]), lambda: listed.insert(0, 3.0)),
        "item of a list": (ow.op(lambda x: x * listed[-1]), lambda: listed.__setitem__(0, 3.0)),
        "order of a dictionary": (ow.op(lambda x: x * next(iter(two.values()))), lambda: two.update(a=two.pop("a"))),
        "list in a dictionary": (ow.op(lambda x: x * deep["factors"][-1]), lambda: listed.append(3.0)),
        "bound method": (ow.op(lambda x: x * get("factor")), lambda: mapping.update(factor=3.0)),
        "object": (ow.op(lambda x: x * namespace.factor), lambda: setattr(namespace, "factor", 3.0)),
        "module": (ow.op(lambda x: x * module.factor), lambda: setattr(module, "factor", 3.0)),
        "class": (ow.op(lambda x: x * Settings.factor), lambda: setattr(Settings, "factor", 3.0)),
        "self": (settings.method, lambda: setattr(settings, "factor", 3.0)),
        "named tuple": (functools.partial(ow.op(lambda h, x: x * h.factor()), holder), rebind),
        "default": (ow.op(defaulted), lambda: defaulted.__kwdefaults__.update(factor=3.0)),
        "partial": (ow.op(functools.partial(np.multiply, array)), lambda: array.fill(3)),
        "keyword of a partial": (ow.op(lambda x: bound(x)), lambda: bound.keywords.update(factor=3.0)),
        "enum": (ow.op(lambda x: x * mode.factor()), rebind),
        "import": (ow.op(imports), lambda: setattr(module, "factor", 3.0)),
        "attribute of an op": (ow.op(lambda x: x * tagged.factor), lambda: setattr(tagged, "factor", 3.0)),
        "ufunc": (ow.op(lambda x: x * vectorised(0)), rebind),
        "wraps": (ow.op(lambda x: disguised(x)), rebind),
        "comprehension": (ow.op(lambda x: sum([x * number for _ in range(1)])), rebind),
    }


def test_results_are_never_stale(monkeypatch):
    for name in _changing_things(monkeypatch):
        f, triple = _changing_things(monkeypatch)[name]
        for _ in range(3):
            assert_array_equal(f(X), X, name)
        triple()
        assert_array_equal(f(X), 3 * X, name)


def test_unchanged_settings_and_attributes_are_not_traced_again(monkeypatch):
    settings = {"scales": [2.0, 3.0], "more": types.SimpleNamespace(shift=1.0)}
    f = ow.op(lambda x: x * settings["scales"][1] + settings["more"].shift)

    def calls():
        return f(X), ow.vjp(ow.sum, X, 0)[0], ow.kernel("sum_grad")(X, X.sum(), X.sum(), 0)

    calls(), calls()
    monkeypatch.setattr("opwright.dispatch.call.BoundCall.record", None)
    for found, expected in zip(calls(), (3 * X + 1, X.sum(), np.full_like(X, X.sum())), strict=True):
        assert_allclose(found, expected, rtol=1e-6)


def test_a_list_that_every_trace_changes():
    seen = []
    f = ow.op(lambda x: seen.append(0) or x * len(seen))
    for count in range(1, 20):
        assert_array_equal(f(X), count * X)


def test_a_list_that_a_trace_changes_and_the_caller_restores():
    queue = []
    f = ow.op(lambda x: x * queue.pop(0))
    for factor in (2.0, 2.0, 3.0):
        queue.append(factor)
        assert_array_equal(f(X), factor * X)


def test_an_op_on_a_familiar_structure_may_close_over_a_traced_value():
    weight = 2.0
    f = ow.op(lambda p: p["x"] * weight)
    f({"x": X}), f({"x": X})

    def loss(w):
        nonlocal weight
        weight = w
        total = f({"x": X}).sum()
        weight = 2.0
        return total

    assert_allclose(ow.grad(loss)(np.array(3.0)), X.sum(), rtol=1e-6)


def test_a_global_that_comes_to_hide_a_builtin(monkeypatch):
    f = ow.op(lambda x: abs(x))
    assert_array_equal(f(-X), X)
    monkeypatch.setitem(globals(), "abs", ow.square)
    assert_array_equal(f(-X), X * X)


def test_random_numbers_are_drawn_anew():
    noisy = ow.op(lambda x: x + np.random.default_rng().normal(size=20))
    assert (noisy(X) != noisy(X)).all()


def integrand(x):
    return x * x


def _with_module(xp, x):
    return xp.exp(x).sum(-1) / xp.linalg.norm(xp.ones(3))


def _imports(x):
    import numpy.linalg
    from scipy import special as functions

    return x * functions.gamma(3.5) * numpy.linalg.det(numpy.eye(2))


def _writes_inside(x):
    table = np.zeros((2, 20))
    for row in range(2):
        table[row] += np.arange(20) ** row
    with np.errstate(divide="ignore"), contextlib.nullcontext():
        return x * np.log(table).clip(0).sum(0)


def _checks(x, *, axis=0):
    if not isinstance(axis, numbers.Integral | threading.Thread) or type(axis) is not int:
        raise Unsuitable(f"{axis!r} is a {type(axis).__name__}")
    return x.sum(axis) if hasattr(x, "shape") else x


class Unsuitable(ValueError):
    pass


@dataclasses.dataclass(frozen=True)
class Interval:
    low: object
    high: object = 3.0

    @property
    def width(self):
        return self.high - self.low


class Point(NamedTuple):
    a: object
    b: object


class Colour(enum.Enum):
    RED = 1


LIMITS = np.finfo(np.float32)
PURE = {
    "a name with rand in it": lambda x: integrand(x).sum(),
    "ufuncs": lambda x: np.exp(x) * np.add.reduce(np.arange(3)) * expit(x) * np.pi,
    "array functions": lambda x: np.where(x > 1, np.linspace(0, 1, 20), np.cumsum(np.ones_like(np.arange(20)))),
    "a module by another name": lambda x: x * linalg.norm([3, 4]) * np.fft.fftfreq(20),
    "a module as a value": lambda x: _with_module(np, x),
    "a module as a default": lambda x, *, xp=np: xp.sqrt(x),
    "a choice of modules": lambda x: (np if x.ndim else math).sqrt(x),
    "a literal getattr": lambda x: getattr(np, "tanh")(x) * getattr(x, "scale", 2),  # noqa: B009
    "imports": _imports,
    "lazy modules": lambda x: (
        x * scipy.signal.windows.hann(20) * scipy.constants.golden * scipy.linalg.toeplitz([1])[0]
    ),
    "special functions": lambda x: x * scipy.special.comb(5, 2) * scipy.special.factorial(3),
    "polynomials": lambda x: x * np.polynomial.legendre.leggauss(20)[1] * np.polyval([1, 2], 3),
    "types": lambda x: (
        x.astype(np.float32) + np.float32(1) + np.finfo(x.dtype).eps + LIMITS.tiny * sys.float_info.dig + np.r_[0:20]
    ),
    "the standard library": lambda x: functools.reduce(operator.mul, itertools.repeat(x, 2)) * math.gamma(2.5),
    "builtins": lambda x: sum(x * n for n, _ in enumerate(zip(range(2), sorted({3, 4}), strict=True))) * max(1, len(x)),
    "containers": lambda x: (
        collections.OrderedDict(a=x)["a"] * collections.Counter("aab")["a"] * dict.fromkeys("a", 2)["a"]
    ),
    "our ops": lambda x: (
        ow.grad(lambda y: ow.logsumexp(ow.kernel("exp_grad")(y, y)))(x) + ow.jvp(ow.sin, (x,), (x,))[1]
    ),
    "writes": _writes_inside,
    "checks": _checks,
    "classes": lambda x: Interval(x).width * Point(x, 2).b * Colour.RED.value,
}


@pytest.mark.parametrize("name", PURE)
def test_pure_code_keeps_its_trace(name):
    assert not is_traced_again(ow.op(PURE[name]), X)


def _seeded_by(xp):
    return xp.random.random(20)


def _imports_random(x):
    from numpy import random as numbers

    return x + numbers.random(20)


def _counting():
    counter = itertools.count()
    return lambda x: x + next(counter)


def _generating():
    generator = (n for n in range(99))
    return lambda x: x + next(generator)


class Counted:
    made = 0

    def __init__(self):
        Counted.made += 1
        self.number = Counted.made


class Noisy:
    def __str__(self):
        return str(random.random())


class Drawing:
    def draw(self):
        return random.random()

    @property
    def number(self):
        return self.draw()


class Heir(Drawing):
    def draw(self):
        return super().draw()


def _matches(x):
    match Drawing():
        case Drawing(number=number):
            return x + number


lazy = types.ModuleType("lazy")
lazy.__getattr__ = lambda name: random.random()
CHANGING = {
    "scipy.stats": lambda x: x + st.norm.rvs(size=20),
    "a distribution made inside": lambda x: x + st.uniform(0, 1).rvs(20),
    "a lazy module": lambda x: x + scipy.sparse.random(1, 20, 1.0).toarray()[0],
    "a method of a class": lambda x: x + scipy.spatial.transform.Rotation.random().magnitude(),
    "an alias": lambda x: x + draw(20),
    "a module as a value": lambda x: x + _seeded_by(np),
    "an import": _imports_random,
    "getattr": lambda x: x + getattr(np, "random").random(20),  # noqa: B009
    "a computed name": lambda x: x + getattr(np, "modnar"[::-1]).random(20),
    "a module's __getattr__": lambda x: x + lazy.number,
    "a module's __getattr__, as a value": lambda x: x + [lazy][0].number,
    "the standard library": lambda x: x + random.random(),
    "the time": lambda x: x + time.perf_counter_ns() % 10**9,
    "the system": lambda x: x + int.from_bytes(os.urandom(6), "big"),
    "an iterator": _counting(),
    "a generator": _generating(),
    "a special method": lambda x: x + float(str(Noisy())),
    "a base class": lambda x: x + Heir().draw(),
    "a pattern": _matches,
    "a class": lambda x: x + Counted().number,
}


@pytest.mark.parametrize("name", CHANGING)
def test_what_changes_by_itself_is_read_on_each_call(name):
    f = ow.op(CHANGING[name])
    assert len({f(X).tobytes() for _ in range(4)}) == 4


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * id(x),
        lambda x: x * hash(object()),
        lambda x: x * np.ones(1).ctypes.data,
        lambda x: x * ow.get_num_threads(),
        lambda x: x * np.get_printoptions()["precision"],
        lambda x: x * len(np.geterr()["over"]),
        lambda x: x * len(scipy.special.geterr()),
        lambda x: x * scipy.fft.get_workers(),
        lambda x: x * np.datetime64("now").astype(int),
        lambda x: x * sys.getrecursionlimit(),
        lambda x: x * vars(math)["pi"],
    ],
)
def test_what_reads_a_setting_or_an_address_is_not_trusted(function):
    assert not Captures(function).is_fixed


def test_files_and_the_environment_are_read_on_each_call(tmp_path, monkeypatch):
    matrix, array = str(tmp_path / "a.mat"), str(tmp_path / "a.npy")
    readers = [
        ow.op(lambda x: x * scipy.io.loadmat(matrix)["a"][0]),
        ow.op(lambda x: x * np.load(array)),
        ow.op(lambda x: x * np.lib.format.open_memmap(array, "r")[0]),
        ow.op(lambda x: x * float(os.environ["FACTOR"])),
        ow.op(lambda x: x * float(os.getenv("FACTOR"))),
    ]
    for factor in (1.0, 1.0, 2.0):
        scipy.io.savemat(matrix, {"a": factor}), np.save(array, [factor]), monkeypatch.setenv("FACTOR", str(factor))
        for f in readers:
            assert_array_equal(f(X), factor * X)


def test_effects_happen_on_each_call(tmp_path, capsys, caplog):
    path, logger = str(tmp_path / "out.npy"), logging.getLogger("user")
    writers = [ow.op(lambda x: np.ones(1).tofile(path) or x), ow.op(lambda x: np.save(path, 1) or x)]
    talkers = [
        ow.op(lambda x: print("said") or x),
        ow.op(lambda x: warnings.warn("careful", stacklevel=1) or x),
        ow.op(lambda x: logger.error("%s", x) or x),
    ]
    with pytest.warns(UserWarning) as caught:
        for _ in range(3):
            for f in writers:
                f(X)
                os.remove(path)
            for f in talkers:
                f(X)
    assert capsys.readouterr().out.count("said") == len(caught) == len(caplog.records) == 3


def test_an_assignment_is_made_again_once_it_has_been_undone():
    state = types.ModuleType("state")

    @ow.op
    def f(x):
        state.has_run = True
        return x

    for _ in range(3):
        state.has_run = False
        f(X), f(X), f(X)
        assert state.has_run


def test_a_patched_library_is_followed(monkeypatch):
    functions = [ow.op(lambda x: x * np.sqrt(4.0)), ow.op(lambda x, *, xp=np: x * xp.sqrt(4.0))]
    constant, builtin = ow.op(lambda x: x * math.tau), ow.op(lambda x: x * round(2.2))
    for f in (*functions, constant, builtin):
        f(X), f(X)
    with monkeypatch.context() as patch:
        patch.setattr(math, "tau", 3.0)
        patch.setattr(np, "sqrt", lambda number: 3.0)
        patch.setattr("builtins.round", math.ceil)
        found = [f(X) for f in (*functions, constant, builtin)]
    assert_array_equal(found, [3 * X] * 4)
    assert_array_equal(functions[0](X), 2 * X)


def test_an_object_that_answers_to_any_name_is_only_called():
    class Doubling:
        def __getattr__(self, name):
            raise KeyError(name)

        def __call__(self, x):
            return 2 * x

    double = Doubling()
    assert_array_equal(ow.op(lambda x: double(x))(X), 2 * X)


def test_classes_are_watched():
    class Base:
        factor = 1.0

        @classmethod
        def scaled(cls, x):
            return x * cls.factor

    class Derived(Base):
        pass

    settings = types.ModuleType("settings")
    f = ow.op(lambda x: Derived.scaled(x) * getattr(settings, "more", 1))
    given = ow.op(lambda x, *, kind: kind.scaled(x))
    for holder, name, value, factor in [(Base, "factor", 2, 2), (Derived, "factor", 3, 3), (settings, "more", 2, 6)]:
        assert not is_traced_again(f, X)
        given(X, kind=Derived)
        setattr(holder, name, value)
        assert_array_equal(f(X), factor * X)
        assert_array_equal(given(X, kind=Derived), Derived.factor * X)


# Plans that are made during a change


@contextlib.contextmanager
def paused(monkeypatch, owner, name, call):
    """Runs `call` in a thread. It waits at each use of the function, until the value that is given has been called."""
    arrived, may_go, original = threading.Semaphore(0), threading.Semaphore(0), owner[name]
    thread, is_over = threading.Thread(target=call), threading.Event()

    def waiting(*args, **options):
        if threading.current_thread() is thread and not is_over.is_set():
            arrived.release()
            assert may_go.acquire(timeout=60)
        return original(*args, **options)

    def step():
        may_go.release()
        assert arrived.acquire(timeout=60)

    monkeypatch.setitem(owner, name, waiting)
    thread.start()
    try:
        assert arrived.acquire(timeout=60)
        yield step
    finally:
        is_over.set()
        may_go.release()
        thread.join()


TRACING, PLANNING = (ow.ir.node.OPS, "multiply"), (vars(ow.dispatch.call), "plan_for")


@pytest.mark.parametrize("stage", [TRACING, PLANNING])
@pytest.mark.parametrize("is_called_meanwhile", [False, True])
@pytest.mark.parametrize("flag", [0.0, 1.0])
def test_a_global_that_changes_while_another_thread_makes_a_plan(stage, is_called_meanwhile, flag, monkeypatch):
    f = ow.op(lambda x, p: x * SCALE if p > 0.5 else x * SCALE + 0)
    with paused(monkeypatch, *stage, lambda: f(X, flag)):
        monkeypatch.setitem(globals(), "SCALE", 5.0)
        if is_called_meanwhile:
            assert_array_equal(f(X, flag), 5 * X)
    for _ in range(2):
        assert_array_equal(f(X, flag), 5 * X)


@pytest.mark.parametrize("place", ["global", "cell", "list", "array"])
def test_a_change_that_is_undone_before_the_trace_ends(place, monkeypatch):
    number, listed, first = 2.0, [2.0], SCALE

    def assign(value):
        nonlocal number
        if place == "global":
            globals()["SCALE"] = value
        else:
            number = listed[0] = value

    f = ow.op({
        "global": lambda x: x * 1 * SCALE,
        "cell": lambda x: x * 1 * number,
        "list": lambda x: x * 1 * listed[0],
        "array": lambda x: x * 1 * np.full(20, number),
    }[place])  # fmt: skip
    assign(first)
    with paused(monkeypatch, *TRACING, lambda: f(X)) as step:
        assign(7.0)
        step()
        assign(first)
    assert_array_equal(f(X), 2 * X)
    assert not is_traced_again(f, X)


@pytest.mark.parametrize("stage", [TRACING, PLANNING])
def test_a_rule_that_is_set_while_another_thread_makes_a_plan(stage, monkeypatch):
    f = ow.op(lambda x: (x * 2).sum())
    gradient = ow.grad(f)
    with paused(monkeypatch, *stage, lambda: gradient(X)):
        f.vjp(lambda primals, result, cotangent: 7 * cotangent)
        assert_array_equal(gradient(X), 7)
    assert_array_equal(gradient(X), 7)


@pytest.mark.parametrize("function", [ow.tan, ow.op(lambda x: ow.tan(x))])
def test_a_kernel_that_is_registered_while_another_thread_makes_a_plan(function, monkeypatch):
    monkeypatch.setattr(ow.dispatch.overrides, "kernels", {})
    ow.empty_cache()
    try:
        with paused(monkeypatch, *PLANNING, lambda: function(X)):
            ow.register_kernel("tan")(lambda x: x + 1)
        assert_array_equal(function(X), X + 1)
    finally:
        ow.empty_cache()


@pytest.mark.parametrize("function", [ow.cos, ow.op(lambda x: x * X)])
@pytest.mark.parametrize("change", [ow.empty_cache, lambda: ow.set_num_threads(ow.get_num_threads() + 1)])
def test_a_plan_that_is_made_while_plans_are_forgotten_is_forgotten_too(function, change, monkeypatch):
    threads, plans, plan_for = ow.get_num_threads(), [], ow.dispatch.call.plan_for
    ow.empty_cache()
    with paused(monkeypatch, *PLANNING, lambda: function(X)):
        change()
    monkeypatch.setattr(ow.dispatch.call, "plan_for", lambda work: plans.append(work) or plan_for(work))
    function(X)
    ow.set_num_threads(threads)
    assert len(plans) == 1


# Enumerations, abstract classes and text


def test_the_attributes_of_an_enumerations_member_are_watched():
    class Mode(enum.IntEnum):
        A = 1

        def __init__(self, value):
            self.table = {"w": 1}

    Mode.A.w, Mode.v = 1, 1
    member = Mode.A
    functions = [
        ow.op(lambda x: x * Mode.A.w * Mode.A.table["w"] * Mode.A.v),
        ow.op(lambda x: x * member.w * member.table["w"] * member.v),
        ow.op(lambda x: sum(x * each.w * each.table["w"] * each.v for each in Mode)),
        functools.partial(ow.op(lambda x, *, mode: x * mode.w * mode.table["w"] * mode.v), mode=member),
    ]
    for space, name, factor in [(vars(member), "w", 2), (member.table, "w", 4), (vars(member), "v", 8)]:
        for f in functions:
            f(X), f(X)
        space[name] = 2
        assert_array_equal([f(X) for f in functions], [factor * X] * 4)
    assert not is_traced_again(functions[0], X)


def test_a_registration_with_an_abstract_class_is_followed():
    class Scalar(abc.ABC):  # noqa: B024
        pass

    kinds = (Scalar,)
    functions = [ow.op(lambda x: x * isinstance(1.5, Scalar)), ow.op(lambda x: x * issubclass(float, kinds))]
    assert not any(is_traced_again(f, X) for f in functions)
    Scalar.register(float)
    assert_array_equal([f(X) for f in functions], [X, X])


@pytest.mark.parametrize("text", [lambda a: str(a), lambda a: f"{a!r}", lambda a: "%s" % a, lambda a: "{}".format(a)])  # noqa: UP031, UP032
def test_print_options_are_followed(text):
    f = ow.op(lambda x: x * len(text(np.ones(1) / 3)))
    for precision in (8, 8, 8, 2):
        with np.printoptions(precision=precision):
            assert_array_equal(f(X), X * len(text(np.ones(1) / 3)))


def test_text_that_tells_the_time_is_read_on_each_call():
    day = "Today"
    assert is_traced_again(ow.op(lambda x: x * np.array("now", "M8[s]").astype(int)), X)
    assert is_traced_again(ow.op(lambda x: x * np.array([day], "M8[D]").astype(int)), X)


# Output

LOGGER = logging.getLogger("user")
TALKERS = {
    "print": lambda x: (x.ndim > 1 and print("said", f"{x.shape}")) or 2 * x,
    "unpacked": lambda x: (x.ndim > 1 and print(*["said"])) or 2 * x,
    "warning": lambda x: (x.ndim > 1 and warnings.warn("said", stacklevel=1)) or 2 * x,
    "logger": lambda x: (x.ndim > 1 and LOGGER.error("said")) or 2 * x,
    "logging": lambda x: (x.ndim > 1 and logging.getLogger("user").error("said")) or 2 * x,
}


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", TALKERS)
def test_output_costs_the_trace_only_if_it_happens(name, nested, capsys, caplog):
    inner = ow.op(TALKERS[name])
    f = ow.op(lambda x: x * inner(np.ones(x.shape))) if nested else inner
    assert not is_traced_again(f, X)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(4):
            assert_array_equal(f(X[None]), 2 * X[None])
    assert capsys.readouterr().out.count("said") + len(caught) + len(caplog.records) == 4
    assert not is_traced_again(f, X) and sys.getprofile() is None


def test_a_profiler_goes_on_after_a_trace():
    with cProfile.Profile() as profile:
        ow.op(TALKERS["print"])(X)
        integrand(2)
    assert any(entry.code is integrand.__code__ for entry in profile.getstats())


def test_the_type_of_a_number_does_not_depend_on_its_value(monkeypatch):
    f = ow.op(lambda x, p: x if type(p) is str else x * p)
    f(X, 1.0), f(X, 2.0)
    monkeypatch.setattr("opwright.dispatch.call.BoundCall.record", None)
    assert_array_equal(f(X, 3.0), 3 * X)


# Objects and arrays that are closed over


def test_an_object_is_watched(monkeypatch):
    class Config:
        factor = 1.0

        def __call__(self, x):
            return x * self.factor * self.inner.width

        def sum(self, **options):
            return SCALE

    class Other(Config):
        factor = 7.0

    config = Config()
    config.inner = Interval(1.0)
    function = lambda x: config(x) * np.sum(config)  # noqa: E731
    f = ow.op(function)
    for change in [
        lambda: setattr(Config, "factor", 2.0),
        lambda: setattr(config, "factor", 3.0),
        lambda: object.__setattr__(config.inner, "low", 0.0),
        lambda: setattr(config, "__dict__", {"inner": Interval(2.0)}),
        lambda: setattr(config, "__class__", Other),
        lambda: monkeypatch.setitem(globals(), "SCALE", 5.0),
    ]:
        assert not is_traced_again(f, X)
        change()
        assert_allclose(f(X), function(X))


@pytest.mark.parametrize("view", [lambda a: a, lambda a: a[::-1], lambda a: a.T])
def test_a_small_array_is_watched(view):
    owner = np.arange(20.0).reshape(4, 5).copy()
    array = view(owner)
    function = lambda x: x * array[1, 2] + (x[0] * array).sum(0)[1]  # noqa: E731
    f = ow.op(function)
    for change in [
        lambda: owner.__imul__(2),
        lambda: owner.__setitem__((3, 1), -1),
        lambda: setattr(array, "shape", (2, 10) if array is owner else array.shape),
        lambda: setattr(owner, "dtype", np.int64),
    ]:
        assert not is_traced_again(f, X)
        with warnings.catch_warnings(action="ignore"):  # NumPy means to stop allowing those assignments
            change()
        assert_allclose(f(X), function(X))


def test_what_is_referred_to_weakly_may_die():
    for make in (Drawing, lambda: np.ones(2)):
        thing = make()
        f = (lambda reference: ow.op(lambda x: x * (reference() is None)))(weakref.ref(thing))
        f(X), f(X)
        del thing
        gc.collect()
        assert_array_equal(f(X), X)


def test_only_the_attributes_that_may_be_read_are_watched():
    holder, interval = Drawing(), Interval(1.0)
    holder.w, holder.history = 1.0, list(range(1000))
    f = ow.op(lambda x: x * holder.w)
    unnamed = ow.op(lambda x: x * float("{h.w}".format(h=holder)) * dataclasses.astuple(interval)[0])  # noqa: UP032
    assert not is_traced_again(f, X)
    del holder.history
    for w, low in [(1.0, 1.0), (1.0, 1.0), (2.0, 1.0), (2.0, 3.0)]:
        holder.w, vars(interval)["low"] = w, low
        assert_array_equal([f(X), unnamed(X)], [w * X, w * low * X])


def test_a_literal_key_of_a_large_dictionary_is_watched():
    table = {n: [1.0] for n in range(1000)}
    f, whole = ow.op(lambda x: x * table[3][0]), ow.op(lambda x: x * table[3][0] * len(table))
    for change in [lambda: table[3].insert(0, 2.0), lambda: table.update({3: [3.0]}), lambda: table.pop(4)]:
        assert not is_traced_again(f, X)
        whole(X), whole(X)
        change()
        assert_allclose([f(X), whole(X) / len(table)], [X * table[3][0]] * 2)
