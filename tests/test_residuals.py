"""What a forward pass keeps for PyTorch's backward pass, so that it need not multiply matrices again."""

import gc
import weakref

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import opwright as ow


def block(x, up, down):
    return functional.gelu(x @ up) @ down


def operands(rows=40, dtype=torch.float64):
    generator = torch.Generator().manual_seed(rows)
    shapes = (rows, 80), (80, 96), (96, 24)
    return [(torch.randn(shape, generator=generator, dtype=dtype) / 4).requires_grad_() for shape in shapes]


def gradients(function, given, **options):
    return torch.autograd.grad(function(*given).sin().sum(), given, **options)


def saved_shapes(function, *given):
    """Of what the op saves besides its operands."""
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.squeeze().shape) or x, lambda x: x):
        ow.op(function)(*given)
    return shapes[len(given) :]


def test_a_product_that_the_gradient_reads_is_kept():
    assert saved_shapes(block, *operands()) == [(40, 96)]


def test_a_product_that_the_gradient_does_not_read_is_not_kept():
    x, up, down = operands()
    assert saved_shapes(lambda x, up: (x @ up * 2).sum(0), x, up) == []
    assert saved_shapes(block, x.detach(), up.detach(), down.detach()) == []


def test_of_a_product_that_is_quick_to_repeat_only_the_states_of_its_rows_are_kept():
    x, weight = torch.randn(50, 32, requires_grad=True), torch.randn(300, 32, requires_grad=True)
    assert set(saved_shapes(lambda x, weight: torch.logsumexp(x @ weight.T, 1).sum(), x, weight)) == {(50,)}


def test_the_backward_pass_reads_the_residual():
    """A hook that spoils it must show."""
    given = operands()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x * 0 if x.shape[:2] == (40, 96) else x):
        y = ow.op(block)(*given)
    assert not torch.autograd.grad(y.sum(), given[2])[0].any()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_gradients_agree_at_each_new_size(dtype):
    op = ow.op(block)
    for rows in 40, 57, 131, 3, 0:
        given = operands(rows, dtype)
        exact = gradients(block, [x.detach().double().requires_grad_() for x in given])
        for got, expected in zip(gradients(op, given), exact, strict=True):
            assert (got - expected).norm() <= 16 * torch.finfo(dtype).eps * expected.norm()


def test_a_second_derivative_goes_through_the_residual():
    def second(function):
        given = operands()
        return torch.autograd.grad(sum((g * g).sum() for g in gradients(function, given, create_graph=True)), given)

    torch.testing.assert_close(second(ow.op(block)), second(block))


def test_a_retained_graph_gives_the_same_gradients_again():
    given = operands()
    y = ow.op(block)(*given).sum()
    first = torch.autograd.grad(y, given, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(y, given), first, rtol=0, atol=0)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(is_reentrant):
    given, op = operands(), ow.op(block)
    checkpoint(op, *given, use_reentrant=is_reentrant).sin().sum().backward()
    torch.testing.assert_close([x.grad for x in given], gradients(block, given))


def test_torch_func():
    given, op = operands(), ow.op(block)
    got = torch.func.grad(lambda *x: op(*x).sin().sum(), (0, 1, 2))(*given)
    torch.testing.assert_close(got, gradients(block, given))


def test_an_operand_that_was_changed_is_still_noticed():
    x, up, down = operands()
    h = x * 1
    y = ow.op(block)(h, up, down)
    h += 1
    with pytest.raises(RuntimeError, match="changed in place"):
        y.sum().backward()


def test_a_result_that_is_the_residual_may_be_changed():
    def both(x, up):
        h = x @ up
        return h, (h * h).sum()

    x, up, _ = operands()
    h, total = ow.op(both)(x, up)
    h += 1
    torch.testing.assert_close(torch.autograd.grad(total, [x, up]), torch.autograd.grad(both(x, up)[1], [x, up]))


def test_an_op_that_writes_to_an_argument():
    def adding(y, x, up, down):
        y += block(x, up, down)
        return y

    def run(function):
        return gradients(lambda *given: function(torch.ones(40, 24, dtype=torch.float64), *given), operands())

    torch.testing.assert_close(run(ow.op(adding)), run(adding))


def test_the_backward_pass_frees_the_residual():
    y = ow.op(block)(*operands())
    memory = weakref.ref(y.grad_fn.saved_tensors[-1].untyped_storage())
    assert memory() is not None
    y.sum().backward()
    gc.collect()
    assert memory() is None
