"""Traced values that pass for Paddle's tensors."""

import re

import methods
import numpy as np
import paddle
import processes
import pytest

import opwright as ow
from opwright.frontend.paddle_methods import COMPUTING, COPIES, VIEWS

pytestmark = pytest.mark.filterwarnings("ignore")
TYPES = ["float32", "float64", "float16", "int32", "int64", "uint8", "bool", "complex64"]
UNARY = """abs acos acosh asin asinh atan atanh conj cos cosh erf exp expm1 floor imag isfinite isinf isnan log log1p
log2 logical_not real rsqrt sigmoid sign sin sinh sqrt square tan tanh negative neg bitwise_invert bitwise_not ceil
trunc log10 deg2rad rad2deg reciprocal round nan_to_num sum mean prod max min amax amin all any logsumexp argmax argmin
var std norm nansum count_nonzero trace t matrix_transpose squeeze flatten ravel unbind diagonal detach contiguous clone
float double half bfloat16 long int bool tril triu diag diff numel"""
BINARY = """atan2 bitwise_and bitwise_or bitwise_xor divide div equal eq floor_divide greater gt greater_than
greater_equal ge less lt less_than less_equal le logaddexp logical_and logical_or logical_xor maximum minimum multiply
mul not_equal ne remainder mod floor_mod add subtract sub hypot isclose dot inner outer view_as expand_as type_as"""
LACKING = re.compile("(complex64|bool) is not supported|works out in that type|A NumPy float|a complex matrix")
OPERATORS = ["+", "-", "*", "/", "//", "%", "<", "<=", ">", ">=", "==", "!="]
OF_ANY_RANK = [
    *[f"x.{name}()" for name in UNARY.split()],
    *[f"x.{name}(y)" for name in BINARY.split()],
    *methods.operations(OPERATORS, ("x {} y", "x {} 3", "2.5 {} x", "W {} x")),
]
OF_RANK_3 = methods.expressions("""
    x.transpose(perm=[2, 0, 1]); x.flatten(1); x.flatten(0, 1); x.var([0, 2]); x[0, :, I]; x[I % 2, :, 0]
    x[I[1], :, I]; x[0, ..., I]; x[I % 2, :, I]; x[:, I, I]; x[0, I, None]; x.sum([-1, 0], keepdim=True)
    x.diagonal(0, 2, 1)
""")
CASES = [
    *OF_ANY_RANK,
    *OF_RANK_3,
    *methods.expressions("""
    x & y; x | y; x ^ y; W & x; 3 & x; -x; +x; ~x; abs(x); x ** 2; abs(x) ** 0.5; 2 ** (x % 4); abs(x).pow(y % 3)
    x.pow(2); x @ y.T; x * 1j; x * True; x * y.sum(); x.sum() * y; x > 2.5; x == 3.0; x / 2; x.T; x.mT
    x * np.float32(2); x * np.float64(2); N * x; x.sum(0); x.sum(-1, keepdim=True); x.sum([0, 1]); x.sum([])
    x.sum(0, 'float64'); x.sum(0, True); x.sum(dim=1); x.float().sum(dtype='int32'); x.mean(1, True)
    x.mean(dtype='float64'); x.prod(0, True); x.max(1); x.min(axis=0, keepdim=True); x.amax([0, 1]); x.all(0)
    x.any(-1, True); x.logsumexp(1, True); x.argmax(1); x.argmax(keepdim=True); x.argmin(0, True, 'int32'); x.var(0)
    x.var(1, False); x.var(axis=1, unbiased=False, keepdim=True); x.var(correction=2); x.std(0); x.std(1, False, True)
    x.norm(1, 0); x.norm(2, -1, True); x.norm(p=np.inf); x.norm('fro', [0, 1]); x.norm(1); x.softmax(-1)
    x.softmax(0, 'float64'); x.nansum(0, keepdim=True); x.count_nonzero(1); x.trace(1); x.round(1); x.add(y, alpha=2)
    x.subtract(other=y); x.clip(-1, 1); x.clip(min=0.375); x.clamp(max=1); x.clip(y.min(), y.max() / 2)
    x.masked_fill(y > 0, 2.5); (x > 0).where(x, y); (x > 0).where(x, 0.0); (x > 0).where(1.0, 0.0)
    x.log().nan_to_num(1.0); x.isclose(y, 0.5, 1.0); x.matmul(y, transpose_y=True); x.matmul(y, True); x.mm(y.T)
    x.mv(y[0]); x[None].bmm(y.T[None]); x.reshape([0, -1]); x.reshape([2, 2, -1]); x.reshape(4, 3)
    x.reshape(shape=[-1]); x.view([-1]); x.view(4, -1); x.transpose([1, 0]); x.transpose(-1, 0); x.swapaxes(0, 1)
    x.swapdims(0, 1); x.permute(1, 0); x.moveaxis(0, -1); x[None].squeeze(0); x.squeeze(0); x[:1, :1].squeeze([0, 1])
    x.unsqueeze(-1); x.unsqueeze([1, 0]); x.unsqueeze([-1, -1]); x.flatten(start_dim=1); x.unflatten(-1, [2, -1])
    x.expand([2, -1, -1]); x.expand(2, 3, 4); x.broadcast_to([2, 3, 4]); x.split(2, -1); x.split([1, -1], axis=1)
    x.split(3); x.chunk(2, -1); x.unbind(-1); x.narrow(-1, 1, 2); x.slice([0], [1], [9]); x.diagonal(1)
    x.astype('int32'); x.astype(paddle.float64); x.cast('float16'); x.cast(np.int64); x.to('float64')
    x.to(dtype=paddle.int32); x.to(y); x.to('cpu'); x.flip(0); x.flip([0, 1]); x.roll(1); x.roll([1, 2], [0, 1])
    x.tile([2, 1]); x.repeat(1, 2); x.repeat_interleave(2); x.repeat_interleave(2, 1); x.tril(-1); x.triu(1)
    x.diag(1); x.diff(2); x.diff(axis=0); x.cross(y); x.gather(I); x.gather(I, 1); x.index_select(I, -1)
    x.gather_nd(I[:, None]); x.take(I); x.take_along_axis(I[:, None], 1); x.scatter_nd_add(I[:, None], y)
    x.index_add(I, 0, y); x.new_full([2], 3); x.new_zeros(2, 3); x.new_ones([2], dtype='int32'); x[0]; x[-1, 1]; x[1:]
    x[::-1]; x[..., ::2]; x[None]; x[:, None, 1]; x[I]; x[:, I]; x[I, I]; x[[0, 2]]; x[I[0]]; x[..., I]; x[I, None]
    x[np.array([True, False, True])]; x[3:0:-2]; x[-9:9]; x[2:1]
    x.tensordot(y); x.tensordot(y.T, 1); x.true_divide(y); x.take_along_dim(I[:, None], 1); x / x.size
    x[x.argmax(0) % 2]; [*x]
    """),
]


def compare(text, shape, types):
    """False if Paddle itself cannot do it."""
    if text not in OF_ANY_RANK and len(shape) != (3 if text in OF_RANK_3 else 2):
        return False  # with axes or indices that do not fit, Paddle may write outside its memory
    constants = {"np": np, "paddle": paddle, "I": paddle.to_tensor([2, 0, 2]), "N": np.full(shape, 2, "float32")}
    constants["W"] = paddle.to_tensor(methods.values(shape, types[1], 1)).astype(types[1])
    function, outcomes = eval(f"lambda x, y: {text}", constants), []
    for run in (function, ow.op(function)):
        operands = [paddle.to_tensor(methods.values(shape, t, i)).astype(t) for i, t in enumerate(types)]
        for operand in operands:
            operand.stop_gradient = types != ("float32", "float32")
        try:
            results = methods.leaves(run(*operands))
            if text.startswith("N") and not isinstance(results[0], paddle.Tensor):
                return False
        except Exception as error:
            if run is function or (isinstance(error, TypeError) and LACKING.search(str(error))):
                return False
            raise
        watched = [r for r in results if not r.stop_gradient and r.is_floating_point() and r.size]
        weights = [paddle.to_tensor(methods.values(r.shape, "float32", 2)).astype(r.dtype) for r in watched]
        gradients = None
        try:
            found = paddle.grad(watched, operands, weights, allow_unused=True) if watched else [None, None]
            gradients = [np.zeros(shape) if g is None else g.numpy() for g in found]
        except Exception:
            if run is not function:
                raise
        outcomes.append((results, gradients))
    (expected, slopes), (got, our_slopes), label = *outcomes, f"{text} of {shape} {types}"
    assert [r.dtype for r in got] == [r.dtype for r in expected], label
    for ours, theirs in zip(got, expected, strict=True):
        is_half = "float16" in types or theirs.dtype in (paddle.float16, paddle.bfloat16)
        methods.assert_close(
            *[(r.astype("float32") if r.dtype == paddle.bfloat16 else r).numpy() for r in (ours, theirs)],
            is_half,
            label,
        )
    for ours, theirs in zip(our_slopes, slopes or (), strict=False):
        is_defined = np.isfinite(theirs) & np.isfinite(ours)
        methods.assert_close(ours[is_defined], theirs[is_defined], is_half, f"the gradient of {label}")
    return True


@pytest.mark.parametrize("text", CASES)
@pytest.mark.sampled(3)
def test_an_expression_means_what_it_does_in_paddle(text):
    tried = (compare(text, *kind) for kind in methods.kinds(text, TYPES))
    assert any(list(tried) if methods.TRIES_ALL else tried)


def test_every_method_is_compared():
    assert methods.methods_in(CASES) >= {*COMPUTING, *VIEWS, *COPIES}


def tensor(*values):
    return paddle.to_tensor(values or [1.0, 2.0], stop_gradient=False)


def without_gradient(x):
    with paddle.no_grad():
        s = ow.exp(x) + x[::-1] * 1
    return x * s


def switched_off_and_on(x):
    with paddle.set_grad_enabled(False):
        s, same = x * x, x.astype("float32").reshape([2])
        with paddle.enable_grad():
            t = x * s
    return t * s * same


def stopped_later(x):
    y = ow.sin(x)
    z = y * 3
    y.stop_gradient = True
    return z * y * (2 if y.stop_gradient and not z.stop_gradient else 5)


@pytest.mark.parametrize("function", [without_gradient, switched_off_and_on, stopped_later, lambda x: x * x.detach()])
def test_gradient_controls(function):
    x, fused = tensor(), ow.op(function)
    (expected,) = paddle.grad(function(x).sum(), x)
    with paddle.no_grad():
        assert function is switched_off_and_on or fused(x).stop_gradient
        found = [ow.grad(lambda x: fused(x).sum())(x)]
    for gradient in *found, *paddle.grad(fused(x).sum(), x), ow.grad(lambda x: function(x).sum())(x.detach()):
        np.testing.assert_allclose(gradient.numpy(), expected.numpy(), rtol=1e-5)


@pytest.mark.parametrize(
    "text",
    methods.expressions("""
    x[:]; x[...]; x[0:]; x[:2]; x[::-1]; x[0]; +x; x.T; x.t(); x.float(); x.cast('float32'); x.to('float32')
    x.to('cpu'); x.contiguous(); x.reshape([2]); x.reshape((2,)); x.reshape([-1]); x.flatten(); x.type_as(x)
    """),
)
def test_what_changes_nothing_under_no_grad(text):
    step = eval(f"lambda x: {text}")

    def function(x):
        with paddle.no_grad():
            same = step(x)
        return (x * same).sum()

    x = tensor()
    assert paddle.grad(ow.op(function)(x), x)[0].tolist() == paddle.grad(function(x), x)[0].tolist()


def test_a_limit_of_clip_gets_no_gradient():
    def function(x):
        return x.clip(max=x[:1] * 1.5).sum()

    x = tensor()
    assert paddle.grad(ow.op(function)(x), x)[0].tolist() == paddle.grad(function(x), x)[0].tolist()


def test_a_parameter_gets_its_gradient_after_a_call_without():
    weight, x = tensor(3.0, 4.0), tensor().detach()
    fused = ow.op(lambda x: weight * x)
    for _ in range(2):
        with paddle.no_grad():
            assert fused(x).stop_gradient
        assert paddle.grad(fused(x).sum(), weight)[0].tolist() == [1, 2]


def test_it_passes_for_a_tensor():
    def facts(x, seen):
        seen += [
            isinstance(x, paddle.Tensor),
            paddle.is_tensor(x * 2),
            x.dtype,
            x.shape,
            type(x.shape),
            x.shape[1:],
        ]
        seen += [x.size, x.size(0), x.ndim, x.dim(), len(x), str(x.place), x.stop_gradient, (x > 0).stop_gradient]
        return x * 1

    for x in tensor([1.0, 2.0]), paddle.ones([2, 3], "int32"):
        ours, theirs = [], []
        facts(x, theirs), ow.explain(lambda x, ours=ours: facts(x, ours), x)
        assert ours == theirs


def test_the_default_type_is_followed():
    def function(x):
        return x.astype(paddle.get_default_dtype()) + x * 0.5

    x, fused = paddle.arange(1, 4), ow.op(function)
    try:
        for dtype in ("float32", np.float64, "float32", "float64"):
            paddle.set_default_dtype(dtype)
            assert fused(x).dtype == function(x).dtype
    finally:
        paddle.set_default_dtype("float32")


def test_a_real_tensor_on_the_left_and_afterwards():
    w, before = paddle.to_tensor([1.0, 5.0]), paddle.Tensor.__eq__
    equal, quotient = ow.op(lambda x, n: (w == x, w / n))(tensor(), 2.0)
    assert (equal.tolist(), quotient.tolist()) == ([True, False], [0.5, 2.5])
    assert paddle.Tensor.__eq__ is before


class Rounding(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x, rounds):
        return x.round() if rounds else x

    @staticmethod
    def backward(context, gradient):
        return -gradient


def stopping_an_argument(x):
    x.stop_gradient = True


def starting_a_gradient(x):
    x.detach().stop_gradient = False


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: paddle.exp(x), r"paddle.exp, .* x.exp\("),
        (lambda x: paddle.nn.functional.gelu(x), "paddle.nn.functional.gelu, .* ow.gelu"),
        (lambda x: paddle.concat([x, x]), "paddle.concat, .* ow.concatenate"),
        (lambda x: Rounding.apply(x, True), "PyLayer"),
        (lambda x: Rounding.apply(x, False), "PyLayer"),
        (lambda x: x.register_hook(print), "A gradient hook"),
        (lambda x: x.divide(x, rounding_mode="trunc"), "rounding_mode="),
        (lambda x: x.add_(x), "add_"),
        (lambda x: x.cumsum(), "cumsum"),
        (lambda x: x.to("gpu"), r"\.to\("),
        (stopping_an_argument, "detach"),
        (starting_a_gradient, "Turning on"),
        (lambda x: paddle.set_grad_enabled(False), "Leaving gradients"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(TypeError, match=message) as caught:
        ow.op(function)(tensor())
    assert __file__ in str(caught.value) or "Leaving" in message
    assert paddle.is_grad_enabled()


def test_gradients_cannot_be_switched_on_under_no_grad():
    with paddle.no_grad(), pytest.raises(TypeError, match="switch them on around the call"):
        ow.op(switched_off_and_on)(tensor())


def _sweep():
    """Real tensors are tried only after traced ones have given a result, since bad arguments can crash Paddle."""
    import inspect

    import paddle

    x, refused, faults = paddle.to_tensor([[0.5, 0.25], [0.125, 0.75]]), 0, []
    names = [(m, name) for m in (paddle, paddle.nn.functional, paddle.linalg) for name in sorted(m.__all__)]
    for module, name in names:
        function = getattr(module, name)
        parameters = inspect.signature(function).parameters.values() if inspect.isfunction(function) else ()
        needed = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
        if not needed or needed[0] not in ("x", "input") or name.startswith(("empty", "rand")):
            continue
        others = [{"axis": 0, "dim": 0, "shape": [4], "dtype": "float64"}.get(p) for p in needed]

        def call(x, function=function, others=others):
            return function(*[x * 1 if other is None else other for other in others])

        try:
            result = ow.op(call)(x)
        except TypeError as error:
            refused += 1
            faults += [] if "cannot be traced" in str(error) else [(name, error)]
        else:
            faults += [] if repr(result) == repr(call(x)) or np.allclose(result, call(x)) else [name]
    assert not faults, faults
    print(refused)


def test_paddles_functions_are_right_or_refused():
    assert int(processes.run(_sweep).split()[-1]) > 300


def _assigning(x):
    y = x * 2
    y[1:, ::2] = 3
    y[0] += x[1]
    y[y > 12] = 0
    return y


def test_assignments():
    outcomes = []
    for function in _assigning, ow.op(_assigning):
        x = paddle.to_tensor(np.arange(12.0).reshape(3, 4), stop_gradient=False)
        y = function(x)
        y.square().sum().backward()
        outcomes.append([y.numpy(), x.grad.numpy()])
    np.testing.assert_allclose(*outcomes)
