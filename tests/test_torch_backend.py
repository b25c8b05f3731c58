"""`torch.compile(backend="opwright")` against eager mode."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import opwright as ow
from opwright.ir import limits
from opwright.torch_compile import program


@pytest.fixture(autouse=True)
def afresh():
    torch._dynamo.reset()
    torch.manual_seed(0)


@pytest.fixture
def traces(monkeypatch):
    """The graphs of the pieces, as often as each is traced."""
    seen, traced = [], program._traced
    monkeypatch.setattr(program, "_traced", lambda graph, operands: seen.append(graph) or traced(graph, operands))
    return seen


def compiled(function, **options):
    return torch.compile(function, backend="opwright", **options)


def left_to_pytorch(function, *args):
    lines = ow.explain(function, *args).splitlines()
    return [line.removeprefix("call PyTorch's ") for line in lines if line.startswith("call PyTorch's")]


def outcome(function, *args):
    """The results, the arguments afterwards, and the gradients."""
    args = [x.detach().clone().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in args]
    results = torch.utils._pytree.tree_leaves(function(*args))
    leaves = [x for x in (*args, *getattr(function, "parameters", tuple)()) if getattr(x, "requires_grad", False)]
    flags = [getattr(y, "requires_grad", False) for y in results]
    total = sum(y.float().sin().sum() for y, flag in zip(results, flags, strict=True) if flag)
    return results, flags, args, torch.autograd.grad(total, leaves, allow_unused=True) if any(flags) else ()


def assert_agrees(function, *args, **options):
    ours = compiled(function, **options)
    for _ in range(2):  # the second call has a plan
        assert_close(outcome(ours, *args), outcome(function, *args), rtol=1e-4, atol=1e-5)
    return ours


def test_a_transformer_layer_runs_wholly_on_our_kernels_and_is_traced_once(traces):
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True), torch.randn(2, 5, 8)
    ours = assert_agrees(layer, x, fullgraph=True)
    assert len(traces) == 1
    assert left_to_pytorch(ours, x) == []


def test_a_small_gpt2_gives_eager_modes_logits_with_its_cache():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[3, 1, 4, 1]])
    with torch.no_grad():
        cache = model(ids[:, :-1]).past_key_values
        assert_close(compiled(model)(ids[:, -1:], past_key_values=cache).logits, model(ids).logits[:, -1:])
    assert cache.get_seq_length() == 4


def test_training_updates_buffers_and_follows_parameters():
    theirs = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(inplace=True))
    model, batches = copy.deepcopy(theirs), torch.randn(4, 8, 4)
    for module, run in (theirs, theirs), (model, compiled(model)):
        optimiser = torch.optim.SGD(module.parameters(), 0.1)
        for step, x in enumerate(batches):
            if step == 2:
                module[0].bias = nn.Parameter(torch.ones(6))
            optimiser.zero_grad()
            run(x).square().mean().backward()
            optimiser.step()
    assert_close(model.state_dict(), theirs.state_dict())
    with torch.no_grad():
        assert_close(compiled(model).eval()(batches[0]), theirs.eval()(batches[0]))


def test_sizes_that_vary_share_a_plan(traces):
    def causal(x, scale):
        positions = torch.arange(x.shape[0])
        return (x * scale).masked_fill(positions[:, None] < positions, 0).reshape(x.shape[0] * x.shape[1]), len(x) + 1

    ours = compiled(causal, dynamic=True)
    for n in range(20, 30):
        x = torch.randn(n, n)
        assert_close(ours(x, n / 7), causal(x, n / 7))
    assert len(traces) <= 3


def test_dropout_is_fresh_and_seeded_and_its_gradient_has_its_mask():
    ours, x = compiled(lambda x: F.dropout(x, 0.25) + 0), torch.ones(4096, requires_grad=True)
    torch.manual_seed(1)
    first, second = ours(x), ours(x)
    torch.manual_seed(1)
    assert torch.equal(ours(x), first) and not torch.equal(first, second)
    assert first.mean().item() == pytest.approx(1, abs=0.04)
    assert_close(torch.autograd.grad(first.sum(), x)[0], first.detach())


def test_random_tensors_from_nothing_are_eager_modes_own():
    def noisy(x):
        return (x * 2 + torch.randn(x.shape)).tanh()

    found = []
    for function in noisy, compiled(noisy):
        torch.manual_seed(2)
        found.append([function(torch.ones(5)) for _ in range(2)])
    assert_close(*found)


def test_modes_hold_inside_the_graph_and_after_it():
    def switching(x, w):
        with torch.no_grad():
            scale = x.abs().max()
        with torch.autocast("cpu"):
            y = x @ w
        torch.set_grad_enabled(False)
        return y, x / scale

    x, w = torch.randn(3, 4, requires_grad=True), torch.randn(4, 4)
    for function in switching, *[compiled(switching)] * 2:
        with torch.enable_grad():
            y, z = function(x, w)
            assert not torch.is_grad_enabled()
        assert (y.dtype, y.requires_grad, z.requires_grad) == (torch.bfloat16, True, False)
        assert_close(y, (x.bfloat16() @ w.bfloat16()))


def test_results_share_memory_as_in_eager_mode():
    def views(x):
        y = x.exp()
        return x.t(), x.add_(1), x.contiguous(), y, y[1:], y.split(1)[1]

    x = torch.zeros(2, 3)
    transposed, added, same, y, rows, row = compiled(views)(x)
    assert added is x and same is x and transposed._base is x and x.tolist() == [[1] * 3] * 2
    assert rows._base is y and row._base is y and y.tolist() == [[1] * 3] * 2


def test_arguments_that_overlap_are_left_to_pytorch():
    def shift(a, b):
        a.mul_(2)
        return a + b

    ours, x = compiled(shift), torch.arange(4.0)
    assert ours(torch.ones(3), torch.ones(3)).tolist() == [3, 3, 3]
    assert ours(x[1:], x[:-1]).tolist() == [2, 6, 10]


def test_what_we_lack_runs_between_our_kernels(traces):
    def lacking(x):
        y = x.exp()
        z = torch.special.zeta(torch.full_like(x, 2), y)
        return z.as_strided((2, 2), (1, 1)) + y[:2]

    x = torch.rand(4, requires_grad=True)
    ours = assert_agrees(lacking, x)
    assert left_to_pytorch(ours, x) == ["torch.special.zeta", ".as_strided()"]
    traces.clear()
    ours(x)
    assert not traces


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


@torch.library.custom_op("opwright_tests::increment", mutates_args=["x"])
def increment(x: torch.Tensor) -> None:
    x += 1


def with_a_custom_op(x):
    y = x.detach() * 2
    view = y[1:]
    increment(y)
    return view * 2


def with_a_graph_break(x):
    y = x * 2
    return y[y > 0] * 2 if y.sum() > -100 else y


def with_changed_metadata(x):
    y = x * 2
    view = y[1:]
    y.unsqueeze_(0)
    return y * 2, view * 2


ROUGH = [
    with_a_custom_op,
    with_a_graph_break,
    with_changed_metadata,
    lambda x: Doubling.apply(x * 2) * 2,
    lambda x: checkpoint(lambda y: y * y, x * 2, use_reentrant=False) * 2,
    lambda x: torch.vmap(lambda y: y * torch.arange(2))(x * 2) * 2,
    lambda x: torch.cond(x.sum() > 0, lambda y: y * 2, lambda y: y * 3, (x,)) * 2,
    lambda x: (x.detach() * 2).to(torch.float8_e4m3fn).float() * 2,
    lambda x: (torch.ones(3) * 2, x.shape),
]


@pytest.mark.parametrize("function", ROUGH, ids=range(len(ROUGH)))
@pytest.mark.sampled(2)
def test_programs_that_no_op_could_run_whole(function):
    assert_agrees(function, torch.randn(4, requires_grad=True))


def test_shapes_that_depend_on_the_data():
    def positives(x):
        return (x[(x > 0).nonzero()[:, 0]] * 2).sum() * x.max().item()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        ours = compiled(positives, fullgraph=True)
        for x in torch.randn(2, 6):
            assert_close(ours(x), positives(x))


def test_an_index_out_of_range_is_an_error():
    with pytest.raises(IndexError):
        compiled(nn.Embedding(3, 2))(torch.tensor([3]))


def test_a_graph_too_large_for_one_plan_is_cut(monkeypatch, traces):
    monkeypatch.setattr(limits, "MOST_CODE", 60)
    assert_agrees(lambda x: ((x * 2).sum(0) * 3).sum(0).max(), torch.randn(20, 20, 20))
    assert len(set(traces)) > 1


@ow.op
def gated(x):
    return x * x.sigmoid()


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.gate, self.scale = ow.op(nn.Linear(4, 4)), gated, nn.Parameter(torch.ones(4))

    def forward(self, x):
        return self.gate(self.inner(x)) * self.scale


class Decorated(nn.Linear):
    @ow.op
    def forward(self, x):
        return F.linear(x, self.weight, self.bias).relu()


class Ruled(nn.Module):
    @ow.op
    def forward(self, x):
        return x.round()

    forward.vjp(lambda primals, result, cotangent: (None, 3 * cotangent))


def test_a_compiled_method_keeps_its_rule():
    model, x = compiled(nn.Sequential(nn.ReLU(), Ruled(), nn.ReLU())), torch.ones(2, requires_grad=True)
    for _ in range(2):
        assert torch.autograd.grad(model(x).sum(), x)[0].tolist() == [3, 3]


@pytest.mark.parametrize("make", [Holder, lambda: nn.Sequential(Decorated(4, 4))], ids=["holder", "decorated"])
def test_modules_that_hold_ops_pickle_save_and_compile(make):
    model, x, file = make(), torch.randn(3, 4), io.BytesIO()
    expected = outcome(model, x)
    torch.save(model, file)
    file.seek(0)
    for other in pickle.loads(pickle.dumps(model)), torch.load(file, weights_only=False), compiled(model):
        assert_close(outcome(other, x), expected)
    loaded = make()
    loaded.load_state_dict(model.state_dict())
    assert_close(outcome(loaded, x), expected)
