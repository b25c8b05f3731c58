"""An op that closes over PyTorch's tensors or modules keeps its trace, and is never stale for that."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import opwright as ow

X = torch.linspace(-1, 1, 12).reshape(3, 4).double()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.LayerNorm(4))
        self.gain, self.scale = nn.Parameter(torch.randn(4, 4)), 2.0
        self.register_buffer("mask", torch.ones(8, 8).tril())
        self.double()

    def forward(self, x):
        y = self.layers(x) @ self.gain.T * self.mask[:3, :4] * ow.exp(self.gain[0]) + ow.sum(self.gain)
        return y * self.scale if self.training else y


def step(function, module):
    return (y := function(X)), *torch.autograd.grad(y.sin().sum(), list(module.parameters()))


def test_training_a_module_traces_it_once(traces):
    module = Block()
    fused, optimiser = ow.op(module), torch.optim.SGD(module.parameters(), 0.001)
    for turn in range(6):
        expected = step(module, module)
        traces.clear()
        assert_close(step(fused, module), expected)
        assert turn < 3 or not traces
        fused(X).sum().backward()
        optimiser.step()


CHANGES = [
    lambda m: m.gain.data.mul_(2),
    lambda m: setattr(m.gain, "data", torch.ones(4, 4).double().T),
    lambda m: setattr(m, "gain", nn.Parameter(torch.eye(4).double())),
    lambda m: setattr(m, "scale", 3.0),
    lambda m: m.mask.fill_(0.5),
    lambda m: m.eval(),
    lambda m: m.load_state_dict(Block().state_dict()),
    lambda m: m.layers.append(nn.Tanh()),
    lambda m: m.layers.__setitem__(1, nn.ReLU()),
    lambda m: setattr(m.layers[2], "eps", 1.0),
    lambda m: m.layers.register_forward_hook(lambda module, inputs, y: -y),
    lambda m: setattr(m.layers[1], "forward", torch.sin),
    lambda m: nn.utils.parametrize.register_parametrization(m.layers[0], "weight", nn.Tanh()),
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_module_is_seen(change):
    module = Block()
    fused = ow.op(lambda x: module(x))
    before = [fused(X) for _ in range(3)][-1]
    change(module)
    assert not torch.allclose(module(X), before)
    assert_close(step(fused, module), step(module, module))


def test_changes_to_classes_and_global_hooks_are_seen(monkeypatch):
    module = Block()
    fused = ow.op(module)
    fused(X), fused(X)
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, y: y + 1):
        assert_close(fused(X), module(X))
    for kind in nn.GELU, Block:
        fused(X), fused(X)
        monkeypatch.setattr(kind, "forward", lambda self, x: -x)
        assert_close(fused(X), module(X))


def test_a_module_may_change_its_mode_any_number_of_times(traces):
    module = Block()
    fused = ow.op(module)
    for turn in range(12):
        module.train(turn % 2 == 0)
        expected = module(X)
        fused(X), traces.clear()
        assert_close(fused(X), expected)
        assert not traces


@pytest.mark.parametrize(
    "use",
    [
        lambda w: w.tolist()[0],
        lambda w: w[0].item(),
        lambda w: float(np.asarray(w)[0]),
        lambda w: w.cumsum(0)[0],
        lambda w: 2.0 if w.sum() > 5 else 1.0,
        lambda w: ow.max(w),
        lambda w: ow.op(lambda tree: tree[0].max())([w]),
        lambda w: torch.tensor([w[0], w[1]])[0],
        lambda w: copy.deepcopy(w)[0],
        lambda w: torch.Tensor(w)[0],
    ],
)
def test_values_that_are_read_in_any_way_are_never_stale(use):
    w = torch.ones(4)
    fused = ow.op(lambda x: x * use(w))
    for value in (1.0, 1.0, 1.0, 2.0, 1.0):
        w.fill_(value)
        assert_close(fused(X), X * value)


def test_a_backward_method_that_closes_over_a_tensor_is_never_stale():
    factor = torch.ones(())

    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: gradient * factor)

    fused, x = ow.op(lambda x: Scaled.apply(x)), X.clone().requires_grad_()
    for value in (1.0, 1.0, 1.0, 2.0):
        factor.fill_(value)
        assert_close(torch.autograd.grad(fused(x).sum(), x)[0], torch.full_like(X, value))


def test_transforms_and_calls_without_a_tensor_argument():
    w = torch.ones(4).double()
    fused = ow.op(lambda x: (x * x * w).sum())
    for value in (1.0, 1.0, 2.0):
        w.fill_(value)
        for gradient in ow.grad(fused)(X), ow.vjp(fused, X)[1](1.0)[0], ow.vmap(ow.grad(fused))(X):
            assert_close(gradient, 2 * X * value)
        assert_close(fused(3.0), 36 * w[0])


class Fused(Block):
    forward = ow.op(Block.forward)


def test_a_method_has_traces_for_each_module_and_keeps_none_alive(traces):
    modules = [Fused(), Fused().eval()]
    modules.append(copy.deepcopy(modules[0]))
    for turn in range(3):
        for module in modules:
            module.scale = 3.0 if turn else 2.0
            expected = Block.forward(module, X)
            traces.clear()
            assert_close(module(X), expected)
            assert turn < 2 or not traces
    references = [weakref.ref(thing) for thing in (modules[0], modules[0].gain)]
    del modules[0]
    gc.collect(), gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("is_leaf", [True, False])
def test_a_rule_cannot_give_the_gradient_of_a_tensor_that_its_op_closes_over(is_leaf):
    w = torch.ones(4, requires_grad=True)
    used = w if is_leaf else w * 2
    scaled = ow.op(lambda x: x * used)
    scaled.vjp(lambda primals, y, cotangent: cotangent)
    with pytest.raises(TypeError, match="closes over"):
        scaled(X).sum().backward()


def test_a_tensor_is_refused_in_a_call_on_numpy_arrays():
    with pytest.raises(TypeError, match="pass one as an argument"):
        ow.op(lambda n: torch.arange(n) * 2)(3)
