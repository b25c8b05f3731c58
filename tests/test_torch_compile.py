"""Ops inside torch.compile and torch.export."""

import functools
import gc
import os

import numpy as np
import processes
import pytest
import torch
from stored_programs import every_kind, exported, inputs_for
from stored_samples import FOLDER
from test_torch import fused, normal, plain
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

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
    nodes = make_fx(lambda *args: function(*args), tracing_mode="fake")(*args).graph.nodes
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


def attention(x):
    scores, positions = x @ x.T, torch.arange(x.shape[0])
    return scores.masked_fill(positions[:, None] < positions, -torch.inf).softmax(-1) @ x


def recurrent(x):
    return ow.scan(lambda h, row: ((h + row).tanh(), h * row), x[0], x)[1]


DYNAMIC = {
    "moments": lambda x: x.var(1, keepdim=True) * x.logsumexp(0) / x.shape[0],
    "attention": attention,
    "loop": recurrent,
    "sorting": lambda x: x.sort(0).values.cumsum(1)[1:],
    "gather": lambda x: torch.nn.functional.cross_entropy(x, x.argmin(1)),
    "linalg": lambda x: torch.linalg.slogdet(x.T @ x + torch.diag(x[0].exp()))[1],
    "strided": lambda x: x.T.exp().reshape(-1),
}


def compiled_for_sizes(function, reference, sizes):
    """How often it was compiled. Its results and gradients are compared for each size."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = compile_whole(lambda x: function(x), backend=counter, dynamic=True)
    for shape in sizes:
        x = normal(*shape, grad=True)
        ours, theirs = ((y, *torch.autograd.grad(y.sin().sum(), x)) for y in (compiled(x), reference(x)))
        torch.testing.assert_close(ours, theirs)
    return counter.frame_count


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", DYNAMIC)
def test_dynamic_sizes_are_compiled_once(name):
    assert compiled_for_sizes(ow.op(DYNAMIC[name]), DYNAMIC[name], [(6, 7), (40, 19)]) == 1


def test_a_size_may_be_an_operand_or_an_attribute():
    def function(xp, x):
        return xp.multiply(xp.reshape(x * 2, (x.shape[1], x.shape[0])), x.shape[0])

    assert compiled_for_sizes(*[functools.partial(function, xp) for xp in (ow, torch)], [(2, 3), (9, 4)]) == 1


def test_a_gradient_that_cannot_be_stored_fixes_the_sizes():
    triple, external = ow.op(lambda x: x * 3), ow.external(result=lambda x: (x.shape, x.dtype))(lambda x: x * 3)
    triple.vjp(lambda primals, y, cotangent: external(cotangent))
    op = ow.op(lambda x: ow.scan(lambda total, row: (total + triple(row).sin(), total), x[0], x)[0])
    assert compiled_for_sizes(op, lambda x: x[0] + (x * 3).sin().sum(0), [(5, 4), (6, 4)]) == 2


def test_a_branch_on_a_dynamic_size_is_guarded():
    def function(x):
        return x * 2 if len(x) % 2 else -x

    assert compiled_for_sizes(ow.op(function), function, [(5,), (6,), (7,)]) == 2


def test_a_size_that_passes_for_no_int_is_fixed():
    def function(x):
        return x * (2 if {*map(type, x.shape)} == {int} else 3)

    program = exported(ow.op(function), normal(5), dims={0: torch.export.Dim.AUTO}).module()
    torch.testing.assert_close(program(normal(5)), function(normal(5)))


def test_an_export_is_traced_for_the_sizes_0_and_1_too():
    def function(x):
        return x.exp() * (max(len(x) - 1, 0) if len(x) != 1 else 7)

    program = exported(ow.op(function), normal(2, 3), dims={0: torch.export.Dim("rows")}).module()
    for rows in (0, 1, 2, 5):
        torch.testing.assert_close(program(normal(rows, 3)), function(normal(rows, 3)))


def test_an_export_refuses_sizes_that_it_does_not_hold_for():
    dims = {0: torch.export.Dim.AUTO}
    squeezed, by_parity = (lambda x: ow.squeeze(x, 0) if len(x) == 1 else x), (lambda x: x if len(x) % 2 else x[0])
    for function, rows in ((squeezed, 1), (by_parity, 6)):
        with pytest.raises(ValueError, match=r"it was saved for other sizes.*export it for these"):
            exported(ow.op(function), normal(5, 3), dims=dims).module()(normal(rows, 3))
    with pytest.raises(AssertionError, match="== 5"):
        exported(lambda x: ow.divide(x, x.shape[0] ** 0.5), normal(5), dims=dims).module()(normal(6))


def test_an_export_holds_parameters_writes_and_checks():
    layer = torch.nn.Linear(3, 2, dtype=torch.float64)

    def function(x, index, layer):
        x.mul_(2)
        return layer(x)[index]

    op, x, index = ow.op(function), normal(5, 3), torch.tensor([4, 0])
    program = exported(lambda x, index: op(x, index, layer), x.clone(), index, layer=layer).module()
    with torch.no_grad():
        program.get_parameter("layer.bias").add_(1)
    layer.load_state_dict({name.removeprefix("layer."): value for name, value in program.state_dict().items()})
    ours, theirs = x.clone(), x.clone()
    torch.testing.assert_close((program(ours, index), ours), (function(theirs, index, layer), theirs))
    with pytest.raises(IndexError, match=r"\[1\] is 5, but axis 0 of x has size 5"):
        program(x, torch.tensor([4, 5]))
    with pytest.raises(RuntimeError, match="holds no gradients"):
        program(x, index).sum().backward()


def test_an_export_follows_the_buffers_of_a_module():
    ours, theirs, x = torch.nn.BatchNorm1d(3).double(), torch.nn.BatchNorm1d(3).double(), normal(5, 3)
    program = torch.export.export(ow.op(ours), (x,)).module()
    torch.testing.assert_close((program(x), dict(program.state_dict())), (theirs(x), dict(theirs.state_dict())))

    def counting(x):
        os.getpid()
        ours.running_mean.add_(1)
        return x * 2

    with pytest.raises(TypeError, match="as counting is, a write to a tensor that is no argument"):
        exported(ow.op(counting), x, part=ours)


def test_an_export_draws_a_new_key_for_each_call():
    dropout = ow.op(lambda x: torch.nn.functional.dropout(x, 0.5))
    program = exported(dropout, torch.ones(5, 200), dims={0: torch.export.Dim.DYNAMIC}).module()
    first, second = program(torch.ones(6, 200)), program(torch.ones(6, 200))
    assert first.unique().tolist() == [0, 2]
    assert not torch.equal(first, second)


def test_what_no_file_can_hold_is_refused():
    with pytest.raises(TypeError, match="cannot hold a shape that depends on the data"):
        exported(ow.argwhere, normal(3))
    with pytest.raises(TypeError, match=r"cannot hold .* which is not traced"):
        exported(ow.external(result=lambda x: (x.shape, x.dtype))(lambda x: x + 1), normal(3))
    with pytest.raises(TypeError, match="Drawing random numbers"):
        exported(ow.op(lambda x: x + torch.rand(()).item()), normal(3))


def test_processes_share_a_cache_and_saved_programs(tmp_path):
    def child(folder, is_first):
        import torch

        def check(scale, slope):
            torch.compiler.reset()
            x, op = torch.tensor([0.5, 1.0], requires_grad=True), ow.op(lambda x: ow.multiply(x, scale))
            op.vjp(lambda primals, y, cotangent: ow.multiply(cotangent, slope))
            y = torch.compile(op, fullgraph=True)(x)
            assert y.tolist() == [scale / 2, scale]
            assert torch.autograd.grad(y, x, torch.ones(2))[0].tolist() == [slope] * 2

        if is_first:
            return check(2.0, 3.0)
        for path, x, expected in torch.load(f"{folder}/calls.pt"):  # before any op has been called
            torch.testing.assert_close(torch.export.load(path).module()(*x), expected)
        from torch._dynamo.utils import counters

        check(4.0, 5.0)
        assert not counters["inductor"]["fxgraph_cache_hit"]
        check(2.0, 3.0)
        assert counters["inductor"]["fxgraph_cache_hit"] == 2
        check(2.0, 7.0)

    static, dynamic, x = str(tmp_path / "static.pt2"), str(tmp_path / "dynamic.pt2"), normal(6, 3)
    torch.export.save(exported(ow.op(attention), x), static)
    torch.export.save(exported(ow.op(attention), normal(5, 3), dims={0: torch.export.Dim.DYNAMIC}), dynamic)
    calls = [(static, (x,), attention(x)), (dynamic, (x,), attention(x))]
    calls += [(str(FOLDER / "version_1.pt2"), inputs_for(7), every_kind(*inputs_for(7)))]
    torch.save(calls, tmp_path / "calls.pt")
    for is_first in (True, False):
        processes.run(child, str(tmp_path), is_first, TORCHINDUCTOR_CACHE_DIR=tmp_path / "inductor")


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
