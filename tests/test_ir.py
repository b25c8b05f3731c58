"""The graph's kinds, subgraphs, verifiers and printer, and that each transform takes what any other gives."""

import dataclasses
import itertools

import numpy as np
import pytest
from programs import random_program

import opwright as ow
from opwright.compiler import pipeline
from opwright.compiler.lower import lower
from opwright.compiler.target import Target
from opwright.dispatch import overrides
from opwright.dispatch.entry import forget_plans
from opwright.dtypes import BOOL, FLOAT32, FLOAT64, INT64
from opwright.frontend.calling import call_traced
from opwright.ir import context, kinds, shapes, traced
from opwright.ir.batching import Batch
from opwright.ir.differentiate import pull_back, push_forward
from opwright.ir.elementwise import as_node
from opwright.ir.external import Destination
from opwright.ir.graph import Graph, Output
from opwright.ir.kinds.derived import Closure
from opwright.ir.nest import Buffer, Index
from opwright.ir.nest_verify import verify_nests
from opwright.ir.node import Node, Pick, walk
from opwright.ir.printer import spell_graph
from opwright.ir.promotion import NUMPY
from opwright.ir.rewrite import substitute
from opwright.ir.simplify import simplify
from opwright.ir.subgraph import Subgraph, cut_out
from opwright.ir.verify import InvalidIR, verify_graph

X, W = np.random.default_rng(0).standard_normal((2, 20, 20))


@pytest.fixture
def tracing():
    with context.tracing(context.Trace(NUMPY, as_node)):
        yield


@pytest.fixture
def no_kernels(monkeypatch):
    monkeypatch.setattr(overrides, "kernels", {})
    yield
    forget_plans()


def given(position, *shape, dtype=FLOAT64):
    return kinds.Input(shape, dtype, position)


def kinds_in(roots):
    return {node.kind for node in walk(roots)}


# Transforms in any order. Each takes the input and the output of a graph, and gives another output of that shape.


def _gradient(x, y):
    return pull_back([y], [ow.cos(x)], [x])[0]


def _tangent(x, y):
    found = push_forward([x], [ow.cos(x)], [y])[0]
    return shapes.zeros_like(y) if found is None else found


def _batched(x, y):
    """The first of a batch of two."""
    batch = Batch(2)
    with batch.checking():
        (each,) = substitute([y], {x: batch.example(ow.stack([x, -x]))})
    return shapes.view(batch.of(each), [Pick(), *[Pick(0, axis) for axis in range(y.ndim)]], y.shape)


def _simplified(x, y):
    return simplify([y], {x: x})[0]


def _inlined(x, y):
    body, args = cut_out([x], [y])
    return body.applied([ow.negative(-x), *args[1:]])[0]


DERIVATIVES, IDENTITIES = (_gradient, _tangent), (_batched, _simplified, _inlined)


def transformed(function, transforms):
    def run(array):
        x = traced.unboxed(array)
        y = call_traced(function, [x], {})
        for transform in transforms:
            y = transform(x, y)
            verify_graph([y], transform.__name__)
        return traced.boxed(y)

    return run


def evaluated(function, x):
    """By the array API's backend, which compiles nothing."""
    import array_api_strict

    return np.from_dlpack(ow.op(function)(array_api_strict.asarray(np.array(x, np.float64))))


def assert_composes(function, x, order):
    """The transforms that keep values change nothing, wherever they come among the derivatives."""
    expected = evaluated(transformed(function, [each for each in order if each in DERIVATIVES]), x)
    assert np.any(expected)
    found = evaluated(transformed(function, order), x)
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9 * abs(expected).max())


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.sampled(3)
def test_transforms_compose_on_random_programs(seed):
    program, (x, *others) = random_program(seed, 5)

    def function(x):
        return np.sin(x) * sum(np.tanh(y).mean() for y in program(x, *others))

    # Over the seeds, each transform comes directly after each other one.
    transforms = (*DERIVATIVES, *IDENTITIES)
    orders = [[transforms[(start + step * i) % 5] for i in range(5)] for start in range(2) for step in range(1, 5)]
    assert_composes(function, x, orders[seed])


@pytest.mark.parametrize("identity", IDENTITIES)
@pytest.mark.parametrize("direction", ["jvp", "vjp"])
def test_a_users_rule_survives_a_transform(identity, direction):
    """The rule is not the true derivative, and reads a value that it was not given."""

    def function(x):
        slope = np.exp(x)
        pair = ow.op(lambda a: (a * a, a + 1))
        if direction == "jvp":
            pair.jvp(lambda primals, tangents, result: (tangents[0] * slope, tangents[0] * result[0]))
        else:
            pair.vjp(lambda primals, result, cotangents: cotangents[0] * slope + cotangents[1] * result[0])
        first, second = pair(x)
        return first + second

    found = evaluated(transformed(function, [identity, _gradient]), X)
    np.testing.assert_allclose(found, np.cos(X) * (np.exp(X) + X * X), rtol=1e-12)
    assert_composes(function, X, [identity, _tangent, identity, _gradient])
    at_half = evaluated(transformed(function, [lambda x, y: substitute([y], {x: x / 2})[0], identity, _gradient]), X)
    np.testing.assert_allclose(at_half, np.cos(X) * (np.exp(X / 2) + X * X / 4) / 2, rtol=1e-12)


WITH_RULES = {
    "sum": lambda x: ow.sum(x, 1),
    "max": lambda x: ow.max(x, 1),
    "prod": lambda x: ow.prod(x, 1),
    "var": lambda x: ow.var(x, 1),
    "std": lambda x: ow.std(x + x * x * 1j, 1),
    "norm": lambda x: ow.norm(x, 1),
    "softmax": ow.softmax,
    "log_softmax": ow.log_softmax,
    "logsumexp": lambda x: ow.logsumexp(x, 1) + ow.logsumexp(x, 1, b=x * x),
    "stack": lambda x: ow.stack([x, -x], -1),
    "scatter": lambda x: ow.scatter_reduce(x, given(1, 4, dtype=INT64), x * x, 0, reduce="max"),
}


@pytest.mark.parametrize("name", WITH_RULES)
def test_a_built_in_rule_reads_only_its_node(name, tracing):
    x = given(0, 4, 5)
    y = WITH_RULES[name](x)
    ruled = [node for node in walk([y, *pull_back([y], [y], [x])]) if isinstance(node, kinds.Derived)]
    assert ruled and not any(isinstance(node.rule, Closure) for node in ruled)
    for node in [node for node in ruled if node.operands]:
        copy = node.with_args(tuple([given(0, *arg.shape, dtype=arg.dtype) for arg in node.args]))
        tangent = copy.tangent([shapes.zeros_like(operand) for operand in copy.operands])
        shares = pull_back([copy], [copy], copy.operands)
        assert min(each.serial for each in walk([tangent, *shares])) > node.serial
        assert x not in walk([tangent, *shares])


@pytest.mark.parametrize("function", [lambda x: ow.prod(x, 1), lambda x: ow.max(x, 1), lambda x: ow.std(x, 1)])
def test_a_pullback_keeps_the_rules_of_any_reduction_in_it(function):
    """Here the backward pass itself applies the reduction to its cotangent."""
    first_column = ow.op(lambda x: x[:, 0])
    first_column.vjp(lambda primals, result, cotangent: function(cotangent[:, None] * primals[0])[:, None])
    pullback = ow.vjp(first_column, X)[1]
    expected = ow.grad(lambda ct: 20 * function(ct[:, None] * X).sum())(W[0])
    np.testing.assert_allclose(ow.grad(lambda ct: pullback(ct)[0].sum())(W[0]), expected, rtol=1e-12)


# Nodes that wait for a target


def specialised(root, backend, has_matmul=True, is_packed=True):
    graph = Graph(None, [Output(root)])
    inputs = [Buffer((30,), root.dtype, (8 if is_packed else 16,))] * 2
    return pipeline.specialise(graph, Target(Destination(backend, has_matmul), inputs)).computed


def test_one_trace_of_a_product_serves_every_target(tracing):
    product = given(0, 30, 40) @ given(1, 40, 50)
    assert "product" in kinds_in([product])
    assert kinds_in(specialised(product, "cuda")) == {"input", "external"}
    assert kinds_in(specialised(product, "cpu")) == {"input", "view", "product"}
    assert kinds_in(specialised(product, "opencl", has_matmul=False)) == {"input", "view", "product"}
    assert kinds_in(specialised(product, "plug-in", has_matmul=False)) == {"input", "view", "reduce", "state"}


def test_a_fused_product_leaves_out_each_term_that_a_where_did():
    import dask.array as da

    b = W.copy()
    b[0, 5] = np.nan  # only the rows from 5 on select the column that this spoils
    gradient = ow.grad(lambda a, b, mask: np.where(mask, a @ b, 0).sum())
    found = gradient(*map(da.from_array, (X, b, np.tri(20, dtype=bool)))).compute()
    np.testing.assert_allclose(found[:5], (np.tri(20) @ W.T)[:5], rtol=1e-12)


def test_stencils_are_gathered_only_for_the_cpu(tracing):
    x = given(0, 100)
    pieces = [shapes.view(x, [Pick(start, 0)], (98,)) for start in range(3)]
    (gradient,) = pull_back([pieces[0] * pieces[1] * pieces[2]], [given(1, 98)], [x])
    assert ["iota" in kinds_in(specialised(gradient, backend)) for backend in ("cpu", "cuda")] == [True, False]


def test_one_trace_of_an_op_with_a_kernel_serves_every_target(no_kernels, tracing):
    ow.register_kernel("tanh", backend="cuda", layout="contiguous")(np.tanh)
    y = ow.tanh(given(0, 30))
    assert spell_graph([y]).splitlines()[2:5] == [
        "    %1.0 = placeholder : float64[30]",
        "    %1.1 = map[tanh] %1.0 : float64[30]",
        "    %1.0 -> %1.1",
    ]
    assert kinds_in(specialised(y, "cuda")) == {"input", "external"}
    assert kinds_in(specialised(y, "cuda", is_packed=False)) == kinds_in(specialised(y, "cpu")) == {"input", "map"}


@pytest.mark.parametrize("order", list(itertools.permutations([_gradient, _tangent, _batched, _inlined], 2)))
def test_a_node_with_a_subgraph_has_the_derivatives_of_its_body(order, no_kernels):
    def function(x, registers):
        outside = np.cos(x)
        both = ow.op(lambda a, b: (ow.softmax(a * outside), a * b))
        if registers:
            ow.register_kernel(both, backend="cuda")(lambda a, b: None)
        first, second = both(x, x)
        assert ("composite" in kinds_in([first.node])) == registers
        return first * second

    found, expected = (evaluated(transformed(lambda x, r=r: function(x, r), order), X) for r in (True, False))
    np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-14)


def test_a_variable_that_a_subgraph_closes_over_keeps_its_gradient(no_kernels):
    def inner(w, x):
        scaled = ow.op(lambda a: a * np.sin(w))
        ow.register_kernel(scaled, backend="cuda")(lambda a: None)
        return scaled(x).sum()

    found = evaluated(lambda x: ow.grad(lambda w: inner(w, x))(2 * x), X)
    np.testing.assert_allclose(found, X * np.cos(2 * X), rtol=1e-12)


# Kinds, the verifiers and the printer


class Unknown(Node):
    kind = "unknown"


def test_a_kind_without_a_rule_is_an_error(tracing):
    x, batch = given(0, 5), Batch(2)
    node, result = Unknown((5,), FLOAT64, (x,)), Buffer((5,), FLOAT64, None, "result")
    uses = {
        "lowering": lambda: lower([Buffer((5,), FLOAT64, (8,), "input")], [(node, result)], []),
        "differentiation": lambda: pull_back([node], [x], [x]),
        "batching": lambda: batch.of(Unknown((5,), FLOAT64, (batch.example(given(0, 2, 5)),))),
        "copying": lambda: simplify([node]),
    }
    for rule, use in uses.items():
        with pytest.raises(NotImplementedError, match=f"Unknown has no rule for {rule}"):
            use()
    with pytest.raises(TypeError, match="Unknown has no rule for differentiation"):
        specialised(push_forward([x], [x], [node])[0], "cpu")


def _open_subgraph(x):
    inside = kinds.Placeholder(x, "")
    return kinds.Composite((x,), Subgraph((inside,), (inside + x,)), None)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: shapes.view(x, [Pick(1, 0), Pick()], (4,)), "a pick is out of range"),
        (lambda x: shapes.view(x, [Pick(indirect=True), Pick()], (4,)), "an index array for each indirect pick"),
        (lambda x: kinds.Reshape(x, (7,)), "another number of elements"),
        (lambda x: kinds.Map((5, 4), FLOAT64, (x,), (-x).record), "does not broadcast"),
        (lambda x: kinds.State(walk([ow.max(x)])[1], 1, FLOAT64), "no such item"),
        (lambda x: shapes.scatter(x, given(1, 4, dtype=FLOAT32), [Pick(0, 0), Pick()], "sum"), "another type"),
        (lambda x: -kinds.Compact(given(1, 4, dtype=BOOL), 0), "only the data knows"),
        (lambda x: x + given(0, 5), "the same operand is also"),
        (_open_subgraph, "not among that subgraph's inputs"),
    ],
)
def test_the_verifier_finds_a_broken_graph(make, message, tracing):
    with pytest.raises(InvalidIR, match=message):
        verify_graph([make(given(0, 4, 5))])


def test_the_verifier_finds_broken_nests(tracing):
    x, result = given(0, 40, 50), Buffer((40, 50), FLOAT64, None, "result")
    roots = simplify([x - ow.max(x, 0)], keeps_rules=False)
    first, last = lower([Buffer(x.shape, FLOAT64, (400, 8), "input")], [(roots[0], result)], [])
    verify_nests([first, last])
    shifted = first.reads[0]._replace(indices=(Index(1, ((0, 1),)), Index(0, ((1, 1),))))
    broken = {
        "no earlier nest writes": [last, first],
        "from 1 to 40 along a dimension of 40": [dataclasses.replace(first, reads=[shifted])],
        "a read that the nest lacks": [dataclasses.replace(first, reads=[])],
        "cannot be written": [first, dataclasses.replace(last, writes=[])],
    }
    for message, nests in broken.items():
        with pytest.raises(InvalidIR, match=message):
            verify_nests(nests)


def test_observers_see_each_pass_that_runs(monkeypatch):
    seen = []
    monkeypatch.setattr(pipeline, "observers", [lambda name, ir: seen.append(name)])
    ow.explain(lambda x: x @ x + 1, X)
    expected = ["tracing", "drop_rules", "choose_products", "drop_repeats", "fuse", "drop_idle_copies", "lay_out"]
    assert [name for name in seen if name in expected][:7] == expected


def test_explain_shows_the_graph():
    text = ow.explain(lambda x: (x[1:, ::-1] * 2).max(0), X, code=True)
    assert text.partition("graph:\n")[2].splitlines() == [
        "%0 = input[0] : float64[20, 20]",
        "%1 = constant[2] : float64[]",
        "%2 = view[i0+1, -1*i1+19] %0 : float64[19, 20]",
        "%3 = map[multiply] %2 %1 : float64[19, 20]",
        "%4 = reduce[max, (0)] %3 : float64[1, 20]",
        "%5 = state[0] %4 : float64[1, 20]",
        "%6 = view[0, i0] %5 : float64[20]",
        "-> %6",
    ]
