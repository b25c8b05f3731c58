"""PyTorch tensors: memory, autograd and torch.func."""

import os
import subprocess
import sys

import numpy as np
import processes
import pytest
import torch

import opwright as ow
from opwright import dtypes
from opwright.runtime.exchange import Exchange

SCALE = 2.0


def normal(*shape, dtype=torch.float64, grad=False):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)), dtype=dtype, requires_grad=grad)


def plain(x, y, scale):
    return torch.logsumexp(((x[:, None] - y[None]) ** 2).sum(-1) * scale, 1), torch.tanh(x) * SCALE


fused = ow.op(plain)


def test_no_library_is_imported_before_its_arrays_arrive():
    check = "import sys, opwright as ow; ow.exp([1.0]); "
    check += "print({'torch', 'jax', 'paddle', 'dask', 'pyopencl'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "set()"


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
@pytest.mark.sampled(2)
def test_every_type_and_layout_goes_in_and_out(dtype):
    whole = torch.arange(60).reshape(6, 10).to(getattr(torch, dtype.name))
    for x in (whole, whole.T, whole[1:, ::3], whole[:1].expand(4, 10), whole[0, 1], whole[:0]):
        y = ow.positive(x)
        assert (y.dtype, y.shape, y.tolist()) == (x.dtype, x.shape, x.tolist())
    assert ow.positive(whole.T).stride() == (1, 10)


def test_types_follow_pytorchs_habit():
    whole, half = torch.arange(4), torch.ones(4, dtype=torch.bfloat16)
    assert [y.dtype for y in (ow.exp(whole), ow.add(whole, half), ow.multiply(whole, 0.5))] == [
        torch.float32,
        torch.bfloat16,
        torch.float32,
    ]


def test_out_is_written_in_place_and_autograd_sees_it():
    x = normal(5, grad=True)
    y = x.exp()
    with torch.no_grad():
        assert ow.sin(x[1:], out=y[:-1]).data_ptr() == y.data_ptr()
    torch.testing.assert_close(y[:-1], x[1:].sin())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    with pytest.raises(ValueError, match="cannot record a write to out"):
        ow.exp(x, out=torch.empty_like(x))


def test_a_repeated_call_with_out_still_sees_overlap_accumulation_and_inference():
    for _ in range(3):
        for start in (40, 20, 1, 0):
            for accumulate in (False, True):
                memory = torch.arange(80.0)
                x, out = memory[:20], memory[start : start + 20]
                expected, version = -x + out * accumulate, memory._version
                assert ow.negative(x, out=out, accumulate=accumulate) is out
                assert torch.equal(out, expected) and memory._version > version
        with torch.inference_mode():
            frozen = ow.negative(x, out=torch.empty(20))
        with torch.no_grad(), pytest.raises(ValueError, match="inference mode"):
            ow.negative(x, out=frozen)


def test_an_input_stays_resizable():
    x = normal(5)
    ow.exp(x)
    assert x.resize_(500).shape == (500,)


def test_a_lazily_negated_view():
    x = torch.tensor([1 + 2j, 3 - 4j])
    ow.positive(x.imag)
    assert x.conj().imag.is_neg()
    assert ow.positive(x.conj().imag).tolist() == [-2, 4]


def test_tensors_without_plain_memory_are_refused():
    ow.exp(torch.eye(3))
    for x in (torch.eye(3).to_sparse(), torch.eye(3, device="meta")):
        with pytest.raises(TypeError, match=r"no plain memory|no values"):
            ow.exp(x)
    with pytest.raises(ValueError, match=r"cpu \(NumPy\) and cpu \(PyTorch\)"):
        ow.add(torch.ones(3), np.ones(3))


@pytest.mark.parametrize(
    "function",
    [
        ow.sin,
        ow.gelu,
        ow.softmax,
        ow.prod,
        lambda x: ow.take(x, torch.tensor([3, 0, 3]), 1),
        lambda x: fused(x, x * 2, -0.5),
    ],
)
@pytest.mark.sampled(2)
def test_gradients_to_second_order(function):
    assert torch.autograd.gradcheck(function, normal(3, 4, grad=True), fast_mode=True)
    assert torch.autograd.gradgradcheck(function, normal(3, 4, grad=True), fast_mode=True)


def test_third_order():
    x = normal(grad=True)
    y = ow.sin(x)
    for _ in range(3):
        (y,) = torch.autograd.grad(y, x, create_graph=True)
    torch.testing.assert_close(y, -x.cos())


def test_modes_that_record_nothing():
    x = normal(4, grad=True)
    assert ow.exp(x).requires_grad
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not ow.exp(x).requires_grad
    assert not ow.argmax(x).requires_grad
    assert ow.exp(x).requires_grad


def test_a_saved_input_that_was_changed_is_caught():
    x = normal(4, grad=True) * 1
    y = ow.sin(x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_captured_parameters_get_gradients_as_they_were_at_the_call():
    layer, x, state = torch.nn.Linear(40, 30).double(), normal(50, 40), {"scale": 2.0}
    loss = ow.op(lambda x: ow.silu(x @ layer.weight.T + layer.bias).sum() * state["scale"])(x)
    state["scale"] = 100.0
    ours = torch.autograd.grad(loss, list(layer.parameters()))
    torch.testing.assert_close(
        ours, torch.autograd.grad(torch.nn.functional.silu(layer(x)).sum() * 2, list(layer.parameters()))
    )


def test_stop_gradient_is_not_confused_with_an_equal_graph():
    for function, slope in [(lambda x: x * x, 2), (lambda x: x * ow.stop_gradient(x), 1)]:
        x = normal(4, grad=True)
        ow.op(function)(x).sum().backward()
        torch.testing.assert_close(x.grad, slope * x.detach())


def test_autocast():
    layer = torch.nn.Linear(8, 8)
    with torch.autocast("cpu"):
        y = ow.gelu(layer(normal(4, 8, dtype=torch.float32)))
    y.float().sum().backward()
    assert (y.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32)


def test_torch_func():
    x = normal(5)
    second = torch.func.grad(lambda x: torch.func.grad(lambda x: ow.sin(x).sum())(x).sum())
    torch.testing.assert_close(second(x), -x.sin())
    torch.testing.assert_close(torch.func.vjp(ow.sin, x)[1](x)[0], x * x.cos())


def test_backward_never_uses_a_stale_rule():
    x, factor, settings = normal(3, grad=True), 2.0, {"factor": 4.0}
    square = ow.op(lambda x: x * x)

    def slopes():
        return [torch.autograd.grad(square(x).sum(), x)[0].tolist() for _ in range(3)]

    assert slopes() == [(2 * x).tolist()] * 3
    square.vjp(lambda primals, y, cotangent: cotangent * factor)
    assert slopes() == [[2] * 3] * 3
    factor = 3.0
    assert slopes() == [[3] * 3] * 3
    square.vjp(lambda primals, y, cotangent: cotangent * settings["factor"])
    assert slopes() == [[4] * 3] * 3
    settings["factor"] = 5.0
    assert slopes() == [[5] * 3] * 3


@pytest.mark.parametrize("is_attribute", [True, False])
def test_a_rule_that_ran_while_a_list_was_changed_leaves_no_stale_plan(is_attribute):
    x, factors = normal(3, grad=True), [2.0]
    f = ow.op(lambda x, *, given=None: x * x)
    if is_attribute:
        f.vjp(lambda primals, y, cotangent, *, given: cotangent * given[0])
    else:
        f.vjp(lambda primals, y, cotangent, *, given: cotangent * factors[0])

    def loss():
        return f(x, given=factors if is_attribute else None).sum()

    pending, factors[0] = [loss(), loss()], 3.0
    for earlier in pending:
        torch.autograd.grad(earlier, x)
    factors[0] = 2.0
    assert torch.autograd.grad(loss(), x)[0].tolist() == [2] * 3


def test_a_result_that_passes_no_gradient_is_outside_autograd():
    x = normal(3, grad=True)
    assert not ow.stop_gradient(x).requires_grad
    assert not ow.zeros_like(x).requires_grad
    assert torch.autograd.grad(ow.floor(x).sum(), x)[0].tolist() == [0] * 3
    y, statistic = ow.op(lambda x, k: (x * k, x.detach().mean() * k))(x, 2.0)
    assert not statistic.requires_grad
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [2] * 3


def test_backward_refuses_an_input_whose_data_was_replaced_by_less():
    x = normal(30, grad=True)
    y = ow.sum(ow.square(x))
    x.data = normal(2)
    with pytest.raises(ValueError, match=r"shape \(30,\) in the forward pass"):
        y.backward()


def test_results_and_their_memory_are_released():
    def child():
        import resource

        import torch

        x, index = torch.ones(5000), torch.tensor([0, 7])

        def calls():
            for _ in range(30_000):
                ow.exp(x), ow.take(x, index, 0), ow.nonzero(index), ow.vjp(ow.sin, x)[1](x)
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

        kept, before = ow.negative(x)[10:], calls()
        assert calls() - before < 1024
        assert (kept == -1).all()

    processes.run(child)


@pytest.mark.skipif(sys.platform != "linux", reason="threads are borrowed only there")
def test_a_library_whose_openmp_is_not_found_lends_no_threads():
    Exchange((torch.Tensor, torch.Tensor), [], []).borrow_threads("libm.so.6")


@pytest.mark.skipif(sys.platform != "linux", reason="looks at threads through /proc")
def test_work_on_tensors_borrows_pytorchs_threads_except_in_a_forked_child():
    script = """
import faulthandler, os, torch
torch.set_num_threads(2)
torch.set_flush_denormal(True)  # which its threads inherit
x = torch.full((1 << 20,), -95.0) + 0

def check():
    import opwright as ow
    assert (ow.exp(x).numpy().view("int32") == 3940).all()

def in_child(check=check):
    if (pid := os.fork()) == 0:
        faulthandler.dump_traceback_later(60, exit=True)
        check()
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0

in_child()  # which is the first to import ours
threads = len(os.listdir("/proc/self/task"))
for _ in range(20):
    check()
assert len(os.listdir("/proc/self/task")) == threads
in_child()
check()
in_child(lambda: (x + x).sum())  # PyTorch's own ops, which would hang if its threads had been left running
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"OPWRIGHT_NUM_THREADS": "2"})


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: ow.add(a[None], b),
        lambda a, b: ow.sum(torch.stack([a, b]), 0),
        lambda a, b: ow.concatenate([a, torch.ones(3)]) + ow.concatenate([b, torch.ones(3)]),
    ],
)
def test_two_parameters_never_share_the_memory_of_their_gradients(function):
    """They would if gradients were views of the cotangent, which autograd then adopts as they are."""
    a, b = (torch.zeros(40, requires_grad=True) for _ in range(2))
    for _ in range(2):
        (function(a, b) * 2).sum().backward()
    assert a.grad.tolist() == b.grad.tolist() == [4] * 40


@pytest.mark.parametrize("name", ["sum", "mean", "var", "prod", "norm", "logsumexp", "matmul"])
def test_an_empty_batch_still_goes_backward(name):
    x = torch.zeros(40, 0, requires_grad=True)
    getattr(ow, name)(x, x.T if name == "matmul" else 1).sum().backward()
    assert x.grad.shape == (40, 0)
