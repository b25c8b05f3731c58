"""What a training loop sees of an op besides its values: autograd's graph, strides, errors and copies of the model."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import opwright as ow


def leaf(*shape):
    return torch.randn(shape or (2,), requires_grad=True)


def as_eager(program):
    """A program takes the decorator, and gives what to compare."""

    def test():
        found = []
        for decorate in (ow.op, lambda function: function):
            torch.manual_seed(0)
            found.append(program(decorate))
        assert_close(*found)

    return test


@as_eager
def test_a_teacher_gets_no_gradient_and_so_does_not_decay(decorate):
    student, teacher = nn.Linear(2, 2), nn.Linear(2, 2)

    @decorate
    def loss(x):
        with torch.no_grad():
            target = teacher(x)
        return F.mse_loss(student(x), target)

    optimizer = torch.optim.AdamW([*student.parameters(), *teacher.parameters()], 0.1, weight_decay=0.5)
    for _ in range(2):
        loss(leaf()).backward()
        optimizer.step()
    return teacher.bias.grad, teacher.bias, student.bias


@as_eager
def test_a_detached_state_ends_the_graph(decorate):
    weight, state = leaf(2, 2), torch.ones(2)
    step = decorate(lambda h: torch.tanh(h.detach() @ weight))
    for _ in range(3):
        state = step(state)
        state.sum().backward()
    return weight.grad


@as_eager
def test_only_what_a_gradient_passes_through_requires_one(decorate):
    layer, x, y = nn.Linear(2, 2), leaf(), leaf()
    results = decorate(lambda x, c: (x * 2, c * layer.in_features, torch.zeros(2), x > 0))(x, torch.ones(2))
    decorate(lambda x, y: (x * 2, y * 3))(x, y)[0].sum().backward()
    return [result.requires_grad for result in results], x.grad, y.grad


@as_eager
def test_a_function_may_save_a_tensor_that_changes_between_steps(decorate):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(context, x, factor):
            context.save_for_backward(factor)
            return x * factor

        @staticmethod
        def backward(context, cotangent):
            return cotangent * context.saved_tensors[0], None

    factor, x = torch.ones(2), leaf()
    scaled = decorate(lambda x: Scale.apply(x, factor))
    for _ in range(3):
        scaled(x).sum().backward()
        factor.add_(1)
    return x.grad


@as_eager
def test_a_function_may_ask_for_none_in_place_of_zeros(decorate):
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.set_materialize_grads(False)
            return x * 2, x * 3

        @staticmethod
        def backward(context, first, second):
            return first * 5 if second is None else first + second

    return torch.autograd.grad(decorate(lambda x: Pair.apply(x)[0])(x := leaf()).sum(), x)


@as_eager
def test_an_operand_may_come_from_inference_mode(decorate):
    with torch.inference_mode():
        shift = torch.ones(2)
    return torch.autograd.grad(decorate(lambda x, c: (x + c).exp())(x := leaf(), shift).sum(), x)


@as_eager
def test_numpy_scalars_on_the_left_keep_the_type(decorate):
    function = decorate(lambda x: (np.sqrt(2 / np.pi) * x, np.float32(2) - x, np.int64(2) ** x, np.float64(0.1) < x))
    return function(torch.ones(2)), function(torch.ones(2).half())


@as_eager
def test_a_half_precision_bound_compares_equal_to_its_number(decorate):
    return decorate(lambda h: (h.clamp(max=0.1) == 0.1, F.hardtanh(h, -0.1, 0.1) == 0.1))(torch.ones(2).half())


@as_eager
def test_an_argument_shows_its_class_and_attributes(decorate):
    function = decorate(lambda x: x * getattr(x, "scale", 1) + isinstance(x, nn.Parameter))
    given = [torch.ones(2, requires_grad=True), nn.Parameter(torch.ones(2)), *[leaf() for _ in range(2)]]
    given[2].scale, given[3].scale = 3, 4.0
    return [function(x) for x in given * 2]


@as_eager
def test_a_closed_over_tensor_can_be_formatted(decorate):
    c = torch.tensor(1.0)
    return decorate(lambda x: x * float(f"{c * 2:.1f}") * len(str(c + 1)))(torch.ones(2))


@as_eager
def test_a_running_total_changes_under_all_its_names(decorate):
    @decorate
    def totals(x):
        total, count = torch.zeros(2), torch.tensor(1.0)
        alias = total
        for row in x:
            total += row * row
            count.mul_(row.sum())
        return alias * count

    results = [totals(x := leaf(3, 2)) for _ in range(2)]
    return results, torch.autograd.grad(results[1].sum(), x)


def test_a_total_whose_memory_is_shared_unseen_is_refused():
    array = np.zeros(2, np.float32)

    def with_strides(x):
        view = (total := torch.zeros(2)).as_strided((1,), (1,))
        return total.add_(x) + view

    def with_numpy(x):
        view = (total := torch.zeros(2)).numpy()
        return total.add_(x) + view[0]

    for function in (with_strides, with_numpy, lambda x: torch.from_numpy(array).add_(x)):
        with pytest.raises(TypeError, match="cannot be traced"):
            ow.op(function)(torch.ones(2))
    assert not array.any()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.transpose(1, 2).contiguous(),
        lambda x: ow.exp(x.transpose(1, 2)).contiguous() * 2,
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.permute(3, 1, 0, 2) * 2,
        lambda x: x.transpose(1, 3).sum(2),
        lambda x: torch.cat([x.mT, x.mT], 1).softmax(-1).add_(1),
        lambda x: (x.flatten(0, 2).repeat(1, 4).mT @ x.flatten(0, 2).repeat(1, 4)).mT.contiguous(),
    ],
)
def test_results_have_eager_strides(function):
    for x in (torch.randn(2, 3, 4, 5), leaf(2, 3, 4, 5)):
        assert_close(ow.op(function)(x), function(x), check_stride=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: F.cross_entropy(x, i),
        lambda x, i: F.embedding(i, x),
        lambda x, i: x.gather(1, i[:, None]),
        lambda x, i: x.index_select(0, i),
        lambda x, i: F.one_hot(i, 2),
        lambda x, i: x.index_add(0, i, x),
        lambda x, i: x.scatter_add(1, i[:, None], x),
        lambda x, i: F.binary_cross_entropy(i.float(), x[0]),
    ],
)
def test_what_pytorch_rejects_for_its_values_is_rejected(function):
    x, good, bad = torch.eye(2), torch.tensor([0, 1]), torch.tensor([0, -1])
    fused = ow.op(function)
    assert_close(fused(x, good), function(x, good))
    for each in (function, fused):
        with pytest.raises((IndexError, RuntimeError)):
            each(x, bad)


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2, bias=False)
        self.method, self.module = ow.op(self.doubled), ow.op(self.layer)

    def doubled(self, x):
        return self.layer(x) * 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_model_uses_its_own_weights(duplicate):
    model, x = Holder(), torch.ones(2)
    before, other = model.method(x), duplicate(model)
    nn.init.ones_(other.layer.weight)
    assert_close((other.method(x), other.module(x), model.method(x)), (x * 4, x * 2, before))


def test_the_op_of_a_method_is_like_any_other():
    class Scaler:
        def scaled(self, x):
            return x * 3

    scaled = ow.op(Scaler().scaled)
    scaled.vjp(lambda primals, result, cotangent: (cotangent * 7,))
    assert scaled.__name__ == "scaled" and ow.explain(scaled, np.ones(2)).startswith("scaled")
    assert [ow.grad(each)(1.0) for each in (scaled, copy.deepcopy(scaled))] == [7, 7]


@pytest.mark.parametrize(
    ("function", "saying"),
    [
        (lambda x: checkpoint(torch.sin, x, use_reentrant=True), "use_reentrant"),
        (lambda x: nn.BatchNorm1d(2)(x), "batch_norm, which writes"),
        (lambda x: torch.distributions.Normal(x, 1.0, validate_args=True).log_prob(x), "validate_args=False"),
        (lambda x: f"{x.sum():.2f}", "Formatting"),
    ],
)
def test_a_refusal_names_the_cause(function, saying):
    with pytest.raises(TypeError, match=saying):
        ow.op(function)(leaf(3, 2))
