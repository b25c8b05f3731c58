"""`ow.external` runs a function on real arrays, on every call, and takes its derivatives from rules."""

import numpy as np
import pytest
import scipy.linalg
import scipy.special
import torch
from numpy.testing import assert_allclose, assert_array_equal

import opwright as ow

X = np.linspace(0.5, 3, 6)


def alike(x):
    return x.shape, x.dtype


@ow.external(result=alike)
def bessel(x, *, order=0):
    return scipy.special.jv(order, np.asarray(x))


@bessel.jvp
def _(primals, tangents, result, *, order):
    return (bessel(primals[0], order=order - 1) - bessel(primals[0], order=order + 1)) / 2 * tangents[0]


@ow.external(result=lambda a, b: alike(b))
def solve(a, b):
    return scipy.linalg.solve(np.asarray(a), np.asarray(b))


@solve.vjp
def _(primals, result, cotangent):
    back = solve(primals[0].T, cotangent)
    return -back[:, None] * result, back


def recording(calls, name="call"):
    return ow.external(result=alike)(lambda x: calls.append((name, x)) or x + len(calls))


def test_it_works_outside_and_inside_an_op():
    fused = ow.op(lambda x: np.exp(bessel(2 * x)).sum() + bessel(x, order=1))
    for x in (X, X + 1, np.linspace(0, 1, 40), np.linspace(0, 1, 50), X[:0], X[::-2]):
        assert_array_equal(bessel(x), scipy.special.jv(0, x))
        assert_array_equal(bessel(x=x, order=2), scipy.special.jv(2, x))
        assert_allclose(fused(x), np.exp(scipy.special.j0(2 * x)).sum() + scipy.special.j1(x))


def test_every_call_runs_in_order_and_what_it_reads_costs_no_trace(traces):
    calls = []
    first, second = recording(calls, "first"), recording(calls, "second")

    @ow.op
    def fused(x):
        second(x)  # its result is not used
        return first(x) - first(x) + second(np.ones(6))  # equal calls, and one on a constant

    for turn in range(3):
        traces.clear()
        assert_allclose(fused(X), np.full(6, 4 * turn + 4))
        assert [name for name, _ in calls] == ["second", "first", "first", "second"] * (turn + 1)
        assert not turn or not traces


def test_a_function_without_arguments_or_results():
    generator, seen = np.random.default_rng(0), []
    noise = ow.external(result=lambda: ((6,), float))(lambda: generator.random(6))
    log = ow.external(result=lambda x: ())(seen.append)
    fused = ow.op(lambda x: log(x * 2) or x + noise())
    assert_array_equal([fused(X) for _ in range(3)], X + np.random.default_rng(0).random((3, 6)))
    assert_array_equal(seen, [2 * X] * 3)


def test_numbers_containers_and_attributes_arrive_as_they_were():
    seen, marker = [], object()

    @ow.external(result=lambda x, n, *others: ((n,), x.dtype))
    def head(x, n, *others, **attributes):
        seen.append((n, *others, attributes))
        return x[:n]

    fused = ow.op(lambda x, n, p: head(x, n + 1, p * 2, 3, True, {"a": None}, "text", mode=(1, "b"), thing=marker))
    for n in (2, 3, 2):
        assert_array_equal(fused(X, n, 0.5), X[: n + 1])
        expected = n + 1, 1.0, 3, True, {"a": None}, "text", {"mode": (1, "b"), "thing": marker}
        assert repr(seen.pop()) == repr(expected)
    head(X, 2, np.float32(2), [1.0, 2.0], np.ones(()))
    assert repr(seen.pop()) == repr((2, np.float32(2), [1.0, 2.0], np.ones(()), {}))


def test_several_results():
    @ow.external(result=lambda a: (((len(a),), a.dtype), alike(a), ((), int)))
    def spectrum(a):
        return *np.linalg.eigh(a), len(a)

    @ow.op
    def rebuilt(a):
        values, vectors, count = spectrum(a)
        return (vectors * values) @ vectors.T, count

    a = np.outer(X, X) + np.diag(X)
    assert_allclose(rebuilt(a)[0], a)
    assert rebuilt(a)[1] == 6


def test_the_body_shares_no_memory_with_the_plan():
    buffer, x = np.zeros(6), X.copy()
    with pytest.raises(ValueError, match="read-only"):
        ow.external(result=alike)(lambda x: x.__imul__(2))(x)
    into_buffer = ow.external(result=alike)(lambda x: np.negative(x, out=buffer))
    assert_array_equal(ow.op(lambda x: (into_buffer(x), into_buffer(2 * x)))(x), [-X, -2 * X])
    tensor = torch.tensor(X)
    assert_array_equal(ow.external(result=alike)(lambda x: x.mul_(2))(tensor), 2 * X)
    assert_array_equal(tensor, X)


@pytest.mark.parametrize(
    ("result", "body", "message"),
    [
        (alike, lambda x: x[1:], r"returned float64 of shape \(5,\), but result= declares float64 of shape \(6,\)"),
        (alike, lambda x: x.astype("f4"), "returned float32 of shape"),
        (alike, lambda x: None, "returned a NoneType"),
        (lambda x: (alike(x), alike(x)), lambda x: x, "returned a ndarray, but result= declares 2"),
        (lambda x: (alike(x), alike(x)), lambda x: (x,) * 3, "returned 3 results"),
        (lambda x: x.shape, lambda x: x, r"must give \(shape, dtype\)"),
        (None, lambda x: x, "say what it returns"),
    ],
)
def test_a_result_is_checked(result, body, message):
    with pytest.raises(TypeError, match=message):
        ow.external(result=result)(body)(X)


@pytest.mark.parametrize("library", ["torch", "jax.numpy", "paddle", "dask.array"])
def test_the_body_gets_arrays_of_the_callers_library(library):
    module, calls = pytest.importorskip(library), []
    x = (module.to_tensor if library == "paddle" else module.asarray)(X.astype("f4"))
    recorded, through_numpy = recording(calls), ow.external(result=alike)(lambda x: np.sort(np.asarray(x)))
    y = ow.op(lambda x: through_numpy(-recorded(x * 2)) * 3)(x)
    assert type(y) is type(x) is type(calls[0][1])
    assert_allclose(np.asarray(y), -3 * (2 * X[::-1] + 1), rtol=1e-6)


def test_a_forward_rule_gives_both_directions_to_second_order():
    slope, curvature = scipy.special.jvp(0, X), scipy.special.jvp(0, X, 2)
    gradient = ow.grad(lambda x: bessel(x).sum())
    assert_allclose(gradient(X), slope)
    assert_allclose(ow.grad(bessel)(0.5), slope[0])
    assert_allclose(ow.jvp(bessel, (X,), (X,))[1], slope * X)
    assert_allclose(ow.vjp(bessel, X)[1](X)[0], slope * X)
    assert_allclose(ow.grad(lambda x: gradient(x).sum())(X), curvature)
    assert_allclose(ow.jvp(gradient, (X,), (X,))[1], curvature * X)


def test_a_backward_rule_that_is_itself_external_agrees_with_autograd():
    a = torch.tensor(np.random.default_rng(0).normal(size=(6, 6)) + 3 * np.eye(6), requires_grad=True)
    b = torch.tensor(X, requires_grad=True)

    def derivatives(function):
        first = torch.autograd.grad(function(a, b).sum(), (a, b), create_graph=True)
        return *first, *torch.autograd.grad(first[0].square().sum() + first[1].sum(), (a, b))

    expected = derivatives(lambda a, b: torch.linalg.solve(a, 2 * b).sin())
    torch.testing.assert_close(derivatives(ow.op(lambda a, b: solve(a, 2 * b).sin())), expected)
    function, plain = lambda a, b: ow.sin(solve(a, 2 * b)).sum(), (a.detach().numpy(), X)
    assert_allclose(ow.grad(function)(*plain), expected[0].detach())
    assert_allclose(ow.jvp(function, plain, (None, X))[1], expected[1].detach().numpy() @ X)


def test_a_pullback_does_not_run_the_body_again():
    calls = []
    recorded = recording(calls)
    recorded.vjp(lambda primals, result, cotangent: cotangent)
    assert_allclose(ow.vjp(lambda x: recorded(x) ** 2, X)[1](np.ones(6))[0], 2 * (X + 1))
    assert len(calls) == 1


def test_a_derivative_without_a_rule_is_refused():
    @ow.external(result=alike)
    def opaque(x):
        return x * 2

    for attempt in (
        lambda: ow.grad(lambda x: opaque(x).sum())(X),
        lambda: ow.jvp(opaque, (X,), (X,)),
        lambda: opaque(torch.tensor(X, requires_grad=True)).sum().backward(),
    ):
        with pytest.raises(TypeError, match=r"@opaque\.jvp or @opaque\.vjp"):
            attempt()
    assert_allclose(ow.grad(lambda x: (x * opaque(ow.stop_gradient(x))).sum())(X), 2 * X)


def test_vmap_calls_it_once_for_each_example():
    calls, batch = [], np.outer([1, 2, 3], X)
    recorded = recording(calls)
    assert_array_equal(ow.vmap(lambda x: (recorded(x), recorded(-x))[0])(batch), batch + np.array([[1], [2], [3]]))
    assert_array_equal([x for _, x in calls], [*batch, *-batch])
    assert_allclose(ow.vmap(ow.vmap(bessel))(batch), scipy.special.j0(batch))
    assert_allclose(ow.vmap(ow.grad(lambda x: bessel(x).sum()))(batch), -scipy.special.j1(batch))
    assert_allclose(ow.grad(lambda x: ow.vmap(bessel)(x).sum())(batch), -scipy.special.j1(batch))
    assert_allclose(ow.hessian(lambda x: bessel(x).sum())(X), np.diag(scipy.special.jvp(0, X, 2)), atol=1e-15)
    a = np.outer(X, X) + np.diag(X)
    assert_allclose(ow.vmap(solve, (None, 0))(a, batch), np.linalg.solve(a, batch.T).T)
    assert_allclose(ow.jacobian(solve, 1)(a, X), np.linalg.inv(a))


def test_a_loop_calls_it_on_every_step():
    calls = []
    first, second = recording(calls, "first"), recording(calls, "second")

    def step(carry, x):
        second(np.zeros(()))  # it has nothing to do with the step, and its result is not used
        return carry + first(x), None

    assert_allclose(ow.scan(step, 0.0, X)[0], X.sum() + 2 * sum(range(1, 7)))
    assert [name for name, _ in calls] == ["second", "first"] * 6


def test_a_python_loop_calls_it_on_every_step():
    generator = np.random.default_rng(0)
    noise = ow.external(result=lambda: ((), float))(lambda: generator.random())

    @ow.op
    def walk(x):
        for _ in range(100):
            x = x * 0.5 + noise()
        return x

    expected = X
    for value in np.random.default_rng(0).random(100):
        expected = expected * 0.5 + value
    assert_allclose(walk(X), expected)


def test_only_the_branch_that_is_taken_calls_it():
    calls = []
    first, second = recording(calls, "first"), recording(calls, "second")
    fused = ow.op(lambda x: ow.cond(x[0] > 0, lambda: first(x), lambda: second(np.ones(6))))
    assert_allclose([fused(X), fused(-X)], [X + 1, np.full(6, 3)])
    assert [name for name, _ in calls] == ["first", "second"]


def test_a_gradient_goes_through_a_loop():
    def total(x):
        return ow.fori_loop(0, 3, lambda _, y: bessel(y), x).sum()

    inner, middle = scipy.special.j0(X), scipy.special.j0(scipy.special.j0(X))
    assert_allclose(ow.grad(total)(X), -scipy.special.j1(X) * scipy.special.j1(inner) * scipy.special.j1(middle))


def test_an_op_that_already_has_a_plan_still_calls_it_from_another():
    calls = []
    recorded = recording(calls)
    inner = ow.op(lambda x: recorded(x) * 2)
    inner(X), recorded(X)
    fused = ow.op(lambda x: x + inner(np.zeros(6)) + recorded(np.zeros(6)))
    assert_allclose([fused(X), fused(X)], [X + 10, X + 16])


def test_torch_compile_calls_it():
    calls, x = [], torch.tensor(X)
    recorded = recording(calls)
    compiled = torch.compile(lambda x: recorded(x.sin()) * 2, fullgraph=True, backend="aot_eager")
    for turn in (1, 2):
        assert_allclose(compiled(x), (np.sin(X) + turn) * 2)
        assert type(calls[-1][1]) is torch.Tensor


LOOPS = {
    "nested": lambda step, x: ow.fori_loop(0, 2, lambda _, y: y + ow.fori_loop(0, 3, lambda _, z: step(z), 0.0), x),
    "while": lambda step, x: ow.while_loop(lambda s: s[0] < 6, lambda s: (s[0] + 1, step(s[1])), (0, x))[1],
    "branch": lambda step, x: ow.fori_loop(0, 6, lambda _, y: y + ow.cond(x[0] > 0, step, lambda z: z, 0.0), x),
    "gradient": lambda step, x: ow.value_and_grad(lambda s: ow.fori_loop(0, 6, lambda _, y: step(y), s))(0.0)[0] + x,
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_call_that_reads_nothing_of_the_step_stays_in_its_loop(name):
    counter = iter(range(1, 13))
    count = ow.external(result=lambda: ((), float))(lambda: next(counter) * 1.0)
    fused = ow.op(lambda x: LOOPS[name](lambda y: y + count(), x))
    assert_allclose([fused(X), fused(X)], [X + sum(range(1, 7)), X + sum(range(7, 13))])


def test_a_gradient_through_a_loop_reads_what_the_forward_pass_got():
    counter = iter(range(1, 100))
    count = ow.external(result=lambda: ((), float))(lambda: next(counter) * 1.0)
    assert ow.value_and_grad(lambda x: ow.fori_loop(0, 4, lambda _, y: y * count(), x))(2.0) == (48, 24)


@pytest.mark.parametrize("library", ["torch", "paddle"])
def test_autograd_reads_what_the_forward_pass_got(library):
    module, counter = pytest.importorskip(library), iter(range(2, 100))
    count = ow.external(result=lambda: ((), float))(lambda: next(counter) * 1.0)
    fused = ow.op(lambda x: (x**3 * count()).sum())
    x = module.tensor(X, requires_grad=True) if library == "torch" else module.to_tensor(X, stop_gradient=False)
    grad = torch.autograd.grad if library == "torch" else module.grad
    for factor, total in [(factor, fused(x)) for factor in (2, 3, 4)]:
        (slope,) = grad(total, x, create_graph=library == "torch")
        assert_allclose(slope.detach(), 3 * X**2 * factor)
        if library == "torch":
            assert_allclose(grad(slope.sum(), x)[0], 6 * X * factor)
    assert next(counter) == 5


def test_autograd_goes_through_a_loop_of_calls():
    batch = np.outer([1, 2], X)
    x = torch.tensor(batch, requires_grad=True)
    (found,) = torch.autograd.grad((ow.vmap(bessel)(x) ** 2).sum(), x)
    assert_allclose(found, -2 * scipy.special.j0(batch) * scipy.special.j1(batch))


def test_it_may_be_given_a_function_that_reads_a_global_array():
    applied = ow.external(result=lambda function, x: alike(x))(lambda function, x: function(x))
    fused = ow.op(lambda x: applied(lambda y: y * X, x) + X)
    assert_allclose([fused(X + 1), fused(X + 1)], [(X + 2) * X] * 2)


def test_a_body_cannot_miss_a_write_to_an_array_that_it_closes_over():
    state = np.zeros(6)
    peek = ow.external(result=alike)(lambda x: x + np.sort(state))

    def step(x):
        state[:] = 2 * x
        return peek(x)

    with pytest.raises(TypeError, match="pass it the array as an argument"):
        ow.op(step)(X)
    assert_array_equal(ow.op(lambda x: peek(x) + state)(X), X)


def test_a_body_may_change_only_arrays_that_the_op_does_not_use():
    state, weights = np.zeros(6), np.ones(6)

    @ow.external(result=alike)
    def keep(x):
        state[:] = x * weights
        return x

    assert_array_equal(ow.op(lambda x: keep(x) * weights)(X), X)
    with pytest.raises(TypeError, match="return the new values"):
        ow.op(lambda x: keep(2 * x) + state)(X)
