"""Ops inside torch.compile and torch.export."""

import functools
import gc

import numpy as np
import processes
import pytest
import torch
from test_torch import fused, normal, plain

import opwright as ow
from opwright.dispatch import overrides
from opwright.interop import torch_operators
from opwright.ir.elementwise import Elementwise
from opwright.ir.reducer import Reducer

SCALE = 2.0


compile_whole = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


def test_compile_has_no_graph_break():
    def step(x, y, op, softmax):
        distances, bounded = op(x.T * 2, y, -0.5)
        return softmax(distances, -1)[0] + bounded.sum()

    for rows in (20, 30):
        args = normal(3, rows, grad=True), normal(7, 3, grad=True)
        ours, theirs = compile_whole(step)(*args, fused, ow.softmax), step(*args, plain, torch.softmax)
        torch.testing.assert_close(
            (ours, *torch.autograd.grad(ours, args)), (theirs, *torch.autograd.grad(theirs, args))
        )


def test_ops_can_be_compiled_themselves():
    x = normal(6)
    for name in ("exp", "sin", "cos", "tan", "sinh", "cosh", "tanh", "atan", "asinh", "erf"):
        torch.testing.assert_close(compile_whole(getattr(ow, name), backend="eager")(x), getattr(x, name)())
    torch.testing.assert_close(compile_whole(torch.func.grad(lambda x: ow.sin(x).sum()))(x), x.cos())


def test_compile_does_not_skip_a_wrapper():
    @functools.wraps(ow.exp)
    def twice(x):
        return 2 * ow.exp(x)

    torch.testing.assert_close(compile_whole(lambda x: twice(x))(normal(3)), 2 * normal(3).exp())


def test_compile_keeps_the_form_of_a_result():
    fused = ow.op(lambda x: {"largest": x.max(1), "rest": [x.exp(), None, "label"]})

    def step(x):
        result = fused(x)
        return result["largest"].values.sum() + result["rest"][0].sum(), result["rest"][1:]

    x = normal(3, 4, grad=True)
    loss, rest = torch.compile(step, fullgraph=True, backend="aot_eager")(x)
    expected = x.max(1).values.sum() + x.exp().sum()
    assert rest == [None, "label"]
    torch.testing.assert_close((loss, *torch.autograd.grad(loss, x)), (expected, *torch.autograd.grad(expected, x)))


def digests(function, *args):
    """Of the steps in a function's graph."""

    class Module(torch.nn.Module):
        def forward(self, *args):
            return function(*args)

    nodes = torch.export.export(Module(), args).graph.nodes
    return tuple(node.args[2] for node in nodes if node.target is torch.ops.opwright.step.default)


def test_opcheck():
    torch.library.opcheck(torch_operators.step, ([normal(4, 5)], "log_softmax", *digests(ow.log_softmax, normal(4, 5))))


def test_a_digest_follows_all_that_a_step_does():
    def kinds():
        x, index = normal(4, 4), torch.tensor([1, 2])
        yield from (digests(ow.exp, each) for each in (x, x.T, x[:3], x.float()))
        yield from (digests(functools.partial(ow.add, y=number), x) for number in (0, 0.0, -0.0, 1, True))
        yield from (digests(functools.partial(ow.sum, axis=axis), x) for axis in (0, 1))
        yield from (digests(ow.op(lambda x, *, k=k: x * k), x) for k in (2.0, 3.0))
        yield from (digests(ow.op(lambda x, *, k=k: x * np.full(4, k)), x) for k in (2.0, 3.0))
        yield from (digests(ow.op(lambda x, i, *, k=k: (ow.take(x[:k], i, 0), x)[1] + 1), x, index) for k in (3, 4))

    first, count = list(kinds()), len(torch_operators.steps)
    assert len(set(first)) == len(first)
    assert list(kinds()) == first
    assert len(torch_operators.steps) == count


def test_a_registered_kernel_counts_by_its_body(monkeypatch):
    monkeypatch.setattr(overrides, "kernels", {})
    x, op, found = normal(3, 2, grad=True), ow.op(lambda x: x * 2), set()
    for kernel in (lambda x: np.add(x, 1), lambda x: np.add(x, 2), *[lambda x, k=k: np.add(x, k) for k in (3, 4, 4)]):
        ow.register_kernel(op)(kernel)
        assert digests(op, x.T) == digests(op, x.T)
        found.add(digests(op, x.T))
    assert len(found) == 5
    y = compile_whole(lambda x: op(x.T))(x)
    torch.testing.assert_close((y, *torch.autograd.grad(y.sum(), x)), (x.T + 4, torch.full_like(x, 2)))


def test_a_product_keeps_its_type_under_autocast():
    x = normal(20, 20, dtype=torch.float32)
    with torch.autocast("cpu"):
        y = compile_whole(lambda x: ow.matmul(x, x))(x)
    torch.testing.assert_close(y, x @ x)


def test_a_name_in_a_graph_stands_for_one_body():
    bodies = {}
    for record in gc.get_objects():
        if type(record) in (Elementwise, Reducer):
            body = record.body if type(record) is Elementwise else record.tile
            bodies.setdefault((type(record), record.name), set()).add(getattr(body, "__code__", body))
    assert [name for name, found in bodies.items() if len(found) > 1] == []


def test_a_changed_global_is_compiled_again(monkeypatch):
    x, twin = normal(4), ow.op(lambda x: x * 2.0)
    functions = [ow.op(lambda x: x * SCALE), ow.grad(lambda x: (x * x).sum() * (SCALE / 2))]
    functions = [compile_whole(function) for function in (*functions, twin)]
    for scale in (2.0, 3.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        torch.testing.assert_close([function(x) for function in functions], [x * scale, x * scale, x * 2])


def test_a_changed_rule_is_compiled_again():
    x, square = normal(3, grad=True), ow.op(lambda x: x * x)
    function = compile_whole(lambda x: square(x).sum())
    torch.testing.assert_close(torch.autograd.grad(function(x), x)[0], 2 * x)
    square.vjp(lambda primals, y, cotangent: 5 * cotangent)
    assert torch.autograd.grad(function(x), x)[0].tolist() == [5] * 3


def test_bools_and_settings_are_never_stale():
    function, x = compile_whole(ow.op(lambda x, flag: x + 1 if flag else x - 1)), torch.zeros(2)
    assert [function(x, flag).tolist() for flag in (True, False, True)] == [[1, 1], [-1, -1], [1, 1]]

    def halved(x):
        return x * torch.tensor(0.5)

    def product(x):
        return x @ x

    function, square = compile_whole(ow.op(product)), normal(3, 3, dtype=torch.float32)
    for dtype in (None, torch.bfloat16, torch.float16, None):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            torch.testing.assert_close(function(square), product(square))
    function, whole = compile_whole(ow.op(halved)), torch.arange(2)
    try:
        for dtype in (torch.float32, torch.float64):
            torch.set_default_dtype(dtype)
            torch.testing.assert_close(function(whole), halved(whole))
    finally:
        torch.set_default_dtype(torch.float32)


def test_tensors_that_an_op_makes_are_constants():
    def weighted(x):
        return (x * torch.arange(3) * torch.tensor([1.0, 2.0, 4.0])).sin().sum()

    x, op = normal(2, 3, grad=True), ow.op(weighted)
    ours, theirs = compile_whole(op)(x), weighted(x)
    torch.testing.assert_close((ours, *torch.autograd.grad(ours, x)), (theirs, *torch.autograd.grad(theirs, x)))
    torch.testing.assert_close(compile_whole(torch.func.grad(op))(x.detach()), torch.func.grad(weighted)(x.detach()))


def test_what_would_be_frozen_is_refused():
    weights = torch.ones(3)
    for function in (lambda x: x + torch.empty(3).normal_(), lambda x: x * weights):
        with pytest.raises(Exception, match=r"(Type|Trace)Error.* as arguments"):
            compile_whole(ow.op(function))(normal(3))
    with pytest.raises(TypeError, match="Drawing random numbers"):
        digests(ow.op(lambda x: x + torch.rand(()).item()), normal(3))


def test_an_operand_that_the_gradient_does_not_read_is_not_saved():
    x = normal(3, grad=True)
    h = x * 1
    h += compile_whole(lambda h: ow.multiply(h, 2.0))(h)
    assert torch.autograd.grad(h.sum(), x)[0].tolist() == [3] * 3


def test_an_export_that_holds_a_counter_is_refused():
    with pytest.raises(RuntimeError, match=r"earlier Opwright.*export it again"):
        torch.ops.opwright.run([normal(3)], 0)


def test_processes_that_share_a_cache_and_an_export_never_run_each_others_steps(tmp_path):
    def child(path, is_first):
        import pytest
        import torch
        from torch._dynamo.utils import counters

        x = torch.tensor([0.5, 1.0], requires_grad=True)

        def export(function):
            module = type("Module", (torch.nn.Module,), {"forward": lambda self, x: function(x)})
            return torch.export.export(module(), (x.detach(),))

        def check(scale, slope):
            torch.compiler.reset()
            op = ow.op(lambda x: ow.multiply(x, scale))
            op.vjp(lambda primals, y, cotangent: ow.multiply(cotangent, slope))
            y = torch.compile(op, fullgraph=True)(x)
            assert y.tolist() == [scale / 2, scale]
            assert torch.autograd.grad(y, x, torch.ones(2))[0].tolist() == [slope] * 2

        ow.register_kernel(ow.exp)(lambda x: np.exp(x))
        if is_first:
            check(2.0, 3.0)
            torch.export.save(export(ow.exp), path)
            return
        loaded = torch.export.load(path).module()  # before any op has been called
        check(4.0, 5.0)
        assert not counters["inductor"]["fxgraph_cache_hit"]
        check(2.0, 3.0)
        assert counters["inductor"]["fxgraph_cache_hit"] == 2
        check(2.0, 7.0)
        export(ow.sin)
        with pytest.raises(RuntimeError, match=r"exp: this process does not know.*export it again"):
            loaded(x.detach())
        export(ow.exp)
        torch.testing.assert_close(loaded(x.detach()), x.exp())

    for is_first in (True, False):
        processes.run(child, str(tmp_path / "exp.pt2"), is_first, TORCHINDUCTOR_CACHE_DIR=tmp_path / "inductor")


@pytest.mark.filterwarnings("ignore:Dynamo")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: ow.grad(lambda y: y.sin().sum())(x * 2) + 1,
        lambda x: ow.vjp(lambda y: y @ y, x)[1](x)[0] + 1,
        lambda x: ow.jvp(ow.op(torch.sin), (x,), (x,))[1] + 1,
    ],
)
def test_a_transform_that_is_called_in_compiled_code_breaks_the_graph(function):
    x, compiled = torch.rand(20, 20), torch.compile(function, backend="aot_eager")
    for _ in range(3):
        torch.testing.assert_close(compiled(x), function(x))
