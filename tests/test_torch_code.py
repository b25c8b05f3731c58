"""PyTorch code under `@ow.op` means what it means in eager mode, or is refused at the user's line."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import opwright as ow


def normal(*shape, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)), dtype=dtype)


X, Y, WEIGHT = normal(4, 3, 5), normal(1, 4, 3, 5)[0], normal(2, 5).requires_grad_()
ROWS = torch.tensor([2, 0, -1])


def with_gradients(function, *args, order=1):
    """The results, and the gradients of the floating arguments and of WEIGHT, to an order."""
    args = [x.detach().requires_grad_(x.is_floating_point()) if torch.is_tensor(x) else x for x in args]
    variables = [x for x in (*args, WEIGHT) if torch.is_tensor(x) and x.requires_grad]
    found = latest = torch.utils._pytree.tree_leaves(function(*args))
    for _ in range(order):
        loss = sum(y.real.sin().sum() for y in latest if torch.is_tensor(y) and y.requires_grad)
        if torch.is_tensor(loss):
            latest = torch.autograd.grad(loss, variables, create_graph=True, materialize_grads=True)
            found = [*found, *latest]
    return found


def assert_as_eager(function, *args, order=1):
    fused = ow.op(function)
    for _ in range(2):
        assert_close(with_gradients(fused, *args, order=order), with_gradients(function, *args, order=order))


def assert_refused(function, *args, saying):
    with pytest.raises(TypeError, match="cannot be traced") as caught:
        with_gradients(ow.op(function), *args)
    assert saying in str(caught.value) and f"at {__file__}:" in str(caught.value)


def compiled(code):
    return eval(compile(f"lambda x, y: ({code})", __file__, "eval"))


EXPRESSIONS = """
x[0, :, ROWS], x[:, ROWS], x[..., None, 1::2], x[ROWS, ROWS], x[[True, False, True, True]], x[:, X[0] > 0], x[True]
x[x[:, 0, 0].argmax()], x[..., y[0, 0].argmin()], x[1:, y[0, :, 0].argmax(), ROWS], WEIGHT[(x[0, 0, 0] > 0).long()]
x.sum(dim=()), x.max(1), x.min(), x.var(1), x.std(), x.split(3), x.squeeze(1), x.repeat(2, 1, 1), x.mean(axis=1)
F.softplus(x * 3, 1, 1.5), F.softplus(x * 30), torch.where(x > 0, 0.0, -torch.inf), F.hardtanh(x.round())
x.view(x.size(0), -1) * x.size()[1], (x.dtype == torch.float64) * x, x * torch.ones(5, dtype=x.dtype), len(x) * y
torch.arange(5, device=x.device) * x, X - x, X[0].T @ x, F.linear(x, WEIGHT), x @ WEIGHT.T, x @ (WEIGHT * 2).mT
F.normalize(x), F.layer_norm(x, (3, 5), y[0], y[1]), F.rms_norm(x, (5,), y[0, 0]), F.group_norm(x, 3), torch.cdist(x, y)
F.cross_entropy(x, y.argmax(1), label_smoothing=0.1), F.mse_loss(x, y), F.one_hot(x.argmax(-1), 5)
F.scaled_dot_product_attention(x, y, y, is_causal=True), F.scaled_dot_product_attention(x[None], y[None], y[None])
x.to(torch.uint8) + 300, (x * 9).to(torch.int8) < 300, x.long() / 2, x.long() * 0.5
x.float() * y[0, 0, 0], x.long() ** -y.long()
torch.complex(x, y).exp().conj() * 1j, torch.view_as_real(torch.complex(x, y)), torch.complex(x, y).abs()
x.logsumexp(1) + ow.logsumexp(x, 1), hasattr(x, "astype"), F.dropout(x, 0.5, False)
x * np.float32(2), x * np.sqrt(x.shape[-1]), torch.vmap(torch.dot)(x[0], y[0]), torch.as_tensor(x), x.new_tensor([1, 2])
x + y if torch.is_tensor(y) else x, isinstance(x, np.ndarray)
x.requires_grad, (x > 0).requires_grad, (x * 2).requires_grad
x.is_contiguous(), x.mT.is_contiguous(), (x.mT * 2).stride(), x.mT.reshape(-1)
x.is_cuda, x.cpu(), x.type() == "torch.DoubleTensor", x.numel()
""".strip().splitlines()


@pytest.mark.parametrize("code", EXPRESSIONS)
@pytest.mark.sampled(3)
def test_expressions(code):
    assert_as_eager(compiled(code), X, Y)


def test_our_ops_are_methods_that_probes_do_not_find():
    found = ow.op(lambda x: (x.softplus().astype("float32"), hasattr(x, "astype")))(X)
    assert_close(found, (F.softplus(X).float(), False))


def test_functions_of_one_library_take_the_arrays_of_the_other():
    assert_close(ow.op(lambda x: np.exp(x) * 2)(X), X.exp() * 2)
    found = ow.op(lambda x: F.softmax(torch.tanh(x), dim=1).sum(axis=0))(X.numpy())
    np.testing.assert_allclose(found, X.tanh().softmax(1).sum(0).numpy(), strict=True)
    np.testing.assert_allclose(ow.grad(lambda x: torch.sin(x).sum())(X.numpy()), X.cos().numpy(), strict=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, p, n: (x * p + n, p - x, p / x, p**x, x**n, x.long() // n, torch.add(x, x, alpha=p), x.clamp(min=p)),
        lambda x, p, n: (F.leaky_relu(x, p), torch.where(x > p, p, 0.0), x.masked_fill(x > 0, p), torch.full((2,), p)),
        lambda x, p, n: (x[n], x[:, n], x[:n], x.sum(n), x.reshape(n, -1), torch.zeros(n) + x[0, 0, 0], x.long() * n),
        lambda x, p, n: (
            F.layer_norm(x, (5,), eps=p),
            F.dropout(x, p, False),
            x.norm(n),
            x * np.sqrt(p),
            x.lerp(-x, p),
        ),
    ],
)
def test_run_time_numbers(function):
    fused = ow.op(function)
    for p, n in [(0.25, 1), (0.75, 2), (0.5, 2), (0.25, 1)]:
        assert_close(with_gradients(fused, X.abs(), p, n), with_gradients(function, X.abs(), p, n))


def test_numbers_in_arithmetic_and_as_indices_share_one_trace(monkeypatch):
    fused = ow.op(lambda x, p, n: F.leaky_relu(x[n] * p, p) + n)
    fused(X, 0.5, 2)
    monkeypatch.setattr("opwright.dispatch.call.BoundCall.record", None)
    assert_close(fused(X, 0.25, 3), F.leaky_relu(X[3] * 0.25, 0.25) + 3)
    assert_close(fused(X, 0.1, 2), F.leaky_relu(X[2] * 0.1, 0.1) + 2)


def _no_grad(x):
    with torch.no_grad():
        constant, ours, view = x * 1, ow.exp(x), x[0]
    return x * constant * ours * view, constant


def _grad_modes(x):
    with torch.set_grad_enabled(False):
        constant = x.sin()
        with torch.enable_grad():
            variable = x.cos()
    with torch.inference_mode():
        frozen = x + 1
    return constant * variable * frozen.clone() * x.data * x.detach().requires_grad_(False)


def _clamped_without_grad(x):
    y = x + 1
    with torch.no_grad():
        y.clamp_(0, 1)
    return y * y


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient.neg() * ctx.scale, None


class Pair(torch.autograd.Function):
    """Its rule is not the true derivative, mixes its cotangents, and uses a saved result."""

    @staticmethod
    def forward(x, factor, w):
        return (x * w).tanh(), None, x.argmax(), ow.exp(x) * factor

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.save_for_backward(inputs[0], outputs[0])

    @staticmethod
    def backward(ctx, first, nothing, index, second):
        x, y = ctx.saved_tensors
        both = first * y + second * x
        return both, None, both * 3 if ctx.needs_input_grad[2] else None


class Once(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(torch.autograd.function.once_differentiable(lambda ctx, gradient: gradient * 2))


def _changed_after_a_function(x):
    y = x * 2
    z = Rounded.apply(y)
    y *= x
    z += y
    return z


GRADIENT_CONTROLS = [
    _no_grad,
    _grad_modes,
    _clamped_without_grad,
    _changed_after_a_function,
    lambda x: Rounded.apply(x) * x,
    lambda x: Rounded.apply(Reversed.apply(Rounded.apply(x * 3), 0.5)) ** 2,
    lambda x: Pair.apply(x, 2.0, WEIGHT[0] * 2),
    lambda x: Pair.apply(x, 2.0, x.detach())[3] + Rounded.apply(WEIGHT)[0],
    lambda x: Once.apply(x),
    lambda x: checkpoint(torch.sin, x * 2, use_reentrant=False),
    lambda x: torch.func.grad(lambda y: (y.sin() * y).sum())(x),
]


@pytest.mark.parametrize("function", GRADIENT_CONTROLS)
@pytest.mark.sampled(2)
def test_gradient_controls(function):
    assert_as_eager(function, X, order=2)


@pytest.mark.parametrize("function", GRADIENT_CONTROLS[:6])
@pytest.mark.sampled(3)
def test_our_own_gradients_follow_them_too_even_with_gradients_off(function):
    def loss(x):
        return sum(y.sin().sum() for y in torch.utils._pytree.tree_leaves(function(x)))

    expected = with_gradients(function, X)[-2]
    with torch.no_grad():
        assert_close(ow.grad(loss)(X), expected)
    assert_close(ow.jvp(loss, (X,), (Y,))[1], (expected * Y).sum())


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (x * 1, x * 2))
    backward = staticmethod(lambda ctx, first, second: (first + second).clamp(-0.5, 0.5))


def test_a_backward_method_that_is_not_linear_runs_once_on_all_its_cotangents():
    assert_as_eager(lambda x: [y * x + y for y in Clipped.apply(x)], X)


def test_a_function_gets_the_number_of_each_call():
    fused = ow.op(lambda x, scale: Reversed.apply(x, scale))
    for scale in (0.5, 2.0, 3.0):
        x = X.clone().requires_grad_()
        fused(x, scale).sum().backward()
        assert_close(x.grad, torch.full_like(x, -scale))


def _in_place_activation(x):
    y = x * 2
    F.relu(y, inplace=True)
    return y


def _aliases(x):
    y, moved = x * 2, x.mT * 2
    for same in (y.contiguous(), y.to(y.dtype), F.dropout(y, 0.5, False), moved.contiguous(), y.clone(), y.float()):
        same += 1
    return y, moved


def _writes(x):
    y = torch.zeros_like(x)
    y += x
    y[y < 0] = 0.5
    y.mul_(x).add_(1).masked_fill_(x > 1, 0)
    with torch.no_grad():
        z = torch.exp(x, out=torch.empty_like(x))
    return y * z, x.new_zeros(3, 5).index_add_(0, ROWS.abs(), x[0])


def _changed_concrete_tensor(x):
    c = torch.ones(5)
    y = (x + c).sin()
    c += 1
    return y + x * c


@pytest.mark.parametrize("function", [_in_place_activation, _aliases, _writes, _changed_concrete_tensor])
def test_writes_to_temporaries(function):
    assert_as_eager(function, X)


@pytest.mark.parametrize(
    "module",
    [
        nn.Sequential(nn.Linear(5, 8), nn.ReLU(inplace=True), nn.LayerNorm(8), nn.Dropout(), nn.GELU(), nn.Flatten()),
        nn.Sequential(nn.BatchNorm1d(3), nn.PReLU(), nn.GLU(0), nn.SELU(), nn.LogSoftmax(-1)),
        nn.TransformerEncoderLayer(5, 1, 8, batch_first=True),
    ],
)
def test_modules_and_their_parameters(module):
    module.double().eval()
    assert_as_eager(lambda x: module(x), X)
    found, expected = (f(X).sin().sum() for f in (ow.op(lambda x: module(x)), module))
    assert_close(*[torch.autograd.grad(loss, list(module.parameters())) for loss in (found, expected)])


def test_the_default_type_and_autocast_are_followed():
    def function(x, n):
        return x @ x.mT, torch.einsum("bij,bkj->bik", x, x), n / 2, n * torch.ones(3), F.linear(x, x[0]).softmax(-1)

    fused, args = ow.op(function), (X.float(), ROWS)
    for default, cast in [(torch.float32, None), (torch.float64, None), (torch.float32, torch.bfloat16)] * 2 + [
        (torch.float32, torch.float16)
    ]:
        torch.set_default_dtype(default)
        try:
            with torch.autocast("cpu", cast or torch.bfloat16, enabled=bool(cast)):
                assert_close(fused(*args), function(*args), **{"rtol": 0.03, "atol": 0.01} if cast else {})
        finally:
            torch.set_default_dtype(torch.float32)


def test_random_numbers_are_drawn_anew_as_eager_mode_draws_them():
    def noisy(x):
        return x + torch.empty(5).normal_() * torch.randn(x.shape)

    fused = ow.op(noisy)
    for seed in range(3):
        found, expected = (torch.manual_seed(seed) and f(X) for f in (fused, noisy))
        assert_close(found, expected)


class Constant(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: torch.ones(5, dtype=x.dtype))
    backward = staticmethod(lambda ctx, gradient: gradient.expand(4, 3, 5))


class Dirty(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: ctx.mark_dirty(x) or x.mul_(2))


HOOKED = nn.Tanh()
HOOKED.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 0,))


def _into_concrete(x):
    total = torch.from_numpy(np.zeros(5))
    total += x[0, 0]


@pytest.mark.parametrize(
    ("function", "saying"),
    [
        (lambda x: x if x.sum() > 0 else -x, "A branch"),
        (lambda x: x[x > 0], "torch.where"),
        (lambda x: x.tolist(), ".tolist()"),
        (lambda x: x[0, 0, 0].item(), ".item()"),
        (lambda x: float(x[0, 0, 0]), "Python number"),
        (lambda x: range(x.argmax()), "Python integer"),
        (lambda x: np.asarray(x), "NumPy array"),
        (lambda x: (x * 2).unfold(-1, 2, 1).add_(1), "share their memory"),
        (lambda x: torch.equal(x, x), "(a == b).all()"),
        (lambda x: (x * 2).unsqueeze_(0), "without the underscore"),
        (lambda x: x.view(torch.int64), "bits"),
        (lambda x: x.to("meta"), "another device"),
        (lambda x: x.to_sparse(), ".to_sparse()"),
        (lambda x: x.data_ptr(), ".data_ptr()"),
        (lambda x: x.register_hook(torch.neg), "ow.grad"),
        (lambda x: x.sum().backward(), "ow.grad"),
        (lambda x: torch.autograd.grad(x.sum(), x), "torch.autograd.grad"),
        (lambda x: x.requires_grad_(False), "x.detach()"),
        (lambda x: torch.tensor([x[0, 0, 0], x[0, 0, 1]]), "Python number"),
        (lambda x: HOOKED(x), "@op.vjp"),
        (lambda x: x + Constant.apply(x), "Constant.apply"),
        (lambda x: Dirty.apply(x * 2), "in place"),
        (lambda x: nn.BatchNorm1d(3).double()(x), "concrete tensor"),
        (_into_concrete, "a = a + b"),
    ],
)
def test_refusals(function, saying):
    assert_refused(function, X, saying=saying)


def test_gradients_cannot_be_turned_on_inside():
    with torch.no_grad(), pytest.raises(TypeError, match="Turning gradients on"):
        ow.op(torch.enable_grad()(lambda x: x * 2))(WEIGHT)


def test_every_attribute_of_a_tensor_is_right_or_refused():
    for name in [name for name in dir(torch.Tensor) if not name.startswith("_")]:
        if not callable(getattr(torch.Tensor, name)) and name not in ("volatile", "T", "H", "imag"):
            try:
                found = ow.op(lambda x, *, name: [getattr(x, name)])(X, name=name)[0]
            except TypeError as error:
                assert "cannot be traced" in str(error), name
            else:
                assert torch.equal(found, getattr(X, name)) if torch.is_tensor(found) else found == getattr(X, name), (
                    name
                )


def test_ordinary_code_does_not_import_the_compiler():
    script = """
import sys, torch, opwright as ow
ow.op(lambda x, p: torch.nn.functional.layer_norm((x * p).tanh().T @ x, (3,))[1:].softmax(-1))(torch.ones(2, 3), 0.5)
assert not {"torch._dynamo", "sympy"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
