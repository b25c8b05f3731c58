"""Runs PyTorch's own samples of its operators through `ow.op`, beside eager mode.

As a script it runs every sample and prints the counts: `python tests/torch_samples.py [REGEX [SAMPLES [FORMS]]]`.
Each sample has several forms, such as `in place` and `out=`, among which the last regular expression picks.
"""

import collections
import functools
import random
import re
import sys
import traceback
import warnings

import torch
from torch.testing._internal import common_methods_invocations as databases
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import opwright as ow
from opwright.ir.refusals import TraceError

TYPES = (torch.float32, torch.int64, torch.bool)
FOR_EACH = [op for name, ops in vars(databases).items() if re.fullmatch("foreach_.*_db", name) for op in ops]
OPERATORS = {op.full_name: op for op in (*databases.op_db, *FOR_EACH)}
UNINITIALISED = re.compile("empty")
PACKED_OUT = {"narrow_copy", "nn.functional.avg_pool3d"}  # eager mode ignores the strides of their `out`
UNWRITTEN_OUT = {"fft.ihfftn", "fft.ihfft2"}  # eager mode does not write to it if there is one axis
# A row that is masked altogether is all -inf. Its softmax is NaN there, and by design 0 here.
MASKED_ROWS = re.compile(r"masked\.(log_)?softm")
POLES = re.compile("polygamma|digamma")  # At negative integers, eager mode gives large finite numbers for infinity.
# PyTorch leaves it open which of several equal elements these pick, so they get no samples of the types with ties.
OPEN_TIES = {
    **dict.fromkeys(("topk", "kthvalue"), (torch.int64, torch.bool)),
    "sort": [torch.bool],
    "argsort": [torch.bool],
}


def _call(op, sample):
    """A function of the sample's tensors, and those."""
    leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [i for i, leaf in enumerate(leaves) if torch.is_tensor(leaf)]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=False))
        first, args, options = pytree.tree_unflatten([given.get(i, x) for i, x in enumerate(leaves)], structure)
        return op(first, *args, **options)

    return function, [leaves[i] for i in places] or [torch.ones(1)]  # the call must be on tensors


def _copy(tensor, change):
    """With its strides and its flag."""
    if tensor.layout is not torch.strided:
        return tensor
    values = change(tensor.detach()) if tensor.is_floating_point() else tensor.detach()
    if 0 in tensor.stride() and tensor.numel():
        return values.clone().requires_grad_(tensor.requires_grad)
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=values.dtype).copy_(values)
    return copy.requires_grad_(tensor.requires_grad)


def _run(function, tensors, change, wider=lambda x: x):
    """The results, the arguments afterwards, and the gradients."""
    tensors = [_copy(tensor, lambda x: wider(change(x))) for tensor in tensors]
    torch.manual_seed(0)
    results = pytree.tree_leaves(function(*tensors))
    variables = [x for x in tensors if x.requires_grad]
    flags = [torch.is_tensor(y) and y.requires_grad for y in results]
    outputs = [y for y, flag in zip(results, flags, strict=True) if flag]
    gradients = [None] * len(variables)
    if outputs and variables:
        weights = [torch.arange(y.numel()).add(1).sin().add(0.25).reshape(y.shape).to(y.dtype) for y in outputs]
        gradients = torch.autograd.grad(outputs, variables, weights, allow_unused=True)
    pairs = zip(gradients, variables, strict=True)
    return results, tensors, [torch.zeros_like(x) if g is None else g for g, x in pairs]


def _difference(ours, theirs, exact, is_gradient):
    """None if they agree. Where terms cancel, our error against float64 may be up to four times eager mode's."""
    if not torch.is_tensor(theirs):
        return None if type(ours) is type(theirs) and ours == theirs else f"{ours!r} for {theirs!r}"
    if not torch.is_tensor(ours) or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return f"{getattr(ours, 'dtype', ours)} {getattr(ours, 'shape', '')} for {theirs.dtype} {theirs.shape}"
    ours, theirs = ours.detach(), theirs.detach()
    if not (theirs.is_floating_point() or theirs.is_complex()):
        return None if torch.equal(ours, theirs) else f"{ours} for {theirs}"
    wide, bound = torch.complex128 if theirs.is_complex() else torch.float64, max(torch.finfo(theirs.dtype).eps, 2e-5)

    def is_close(reference):
        reference = reference.detach().to(wide)
        scale = reference.abs().nan_to_num(0, 0, 0).clamp(max=10).max() if reference.numel() else 0
        return torch.isclose(ours.to(wide), reference, 2 * bound, float(bound * scale) + 1e-7, equal_nan=True)

    agrees = is_close(theirs)
    if is_gradient:  # The unselected side of a where adds exactly 0 here, and NaN there.
        agrees |= theirs.isnan()
    if not agrees.all() and (reference := exact()) is not None:
        theirs_off = (theirs.to(wide) - reference.detach()).abs().nan_to_num(0, 0, 0).max()
        agrees |= is_close(reference) | ((ours.to(wide) - reference.detach()).abs() <= 4 * theirs_off)
    return None if agrees.all() else f"{ours[~agrees][:4].tolist()} for {theirs[~agrees][:4].tolist()}"


class _Draws(TorchDispatchMode):
    """OpInfo puts the generator back after a call, so only a look at each operator shows whether it drew."""

    has_drawn = False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        before, result = torch.get_rng_state(), operator(*args, **kwargs or {})
        self.has_drawn |= not torch.equal(before, torch.get_rng_state())
        return result


def outcome(name, function, tensors, change, calling=lambda function: function):
    """One of agrees, refused, invalid (eager mode raises an error), wrong and obscure, and an explanation.

    It is "random" if only values differ, and eager mode has drawn numbers. `test_torch_random.py` checks those.
    """
    try:
        expected = _run(calling(function), tensors, change)
    except Exception as error:
        return "invalid", repr(error)
    try:
        found = _run(calling(ow.op(function)), tensors, change)
    except TraceError as error:
        return "refused" if f"{__file__}:" in str(error) else "obscure", str(error).partition("\n")[0]
    except Exception as error:
        is_plain = all(x.layout is torch.strided for x in tensors)
        if isinstance(error, TypeError) and not is_plain and "plain memory" in str(error):
            return "refused", str(error)
        return "obscure", f"{error!r}\n{''.join(traceback.format_tb(error.__traceback__)[-2:])}"

    for part, label in enumerate(("result", "argument", "gradient")):
        if len(found[part]) != len(expected[part]):
            return "wrong", f"{len(found[part])} {label}s for {len(expected[part])}"
        for position, (ours, theirs) in enumerate(zip(found[part], expected[part], strict=True)):

            def exact(part=part, position=position):
                try:
                    return _run(calling(function), tensors, change, torch.Tensor.double)[part][position]
                except Exception:
                    return None

            if UNINITIALISED.search(name):
                ours, theirs = torch.zeros_like(ours), torch.zeros_like(theirs)
            if MASKED_ROWS.search(name) and label == "result":
                ours = ours.masked_fill(theirs.isnan(), torch.nan)
            if difference := _difference(ours, theirs, exact, label == "gradient"):
                with _Draws() as draws:
                    _run(calling(function), tensors, change)
                is_random = draws.has_drawn and (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
                return "random" if is_random else "wrong", f"{label} {position}: {difference}"
    return "agrees", ""


def _summary(sample):
    return re.sub(r'SampleInput|, device="cpu"|, dtype=torch|size=|, broadcasts_input.*', "", sample.summary())[:200]


def _on_a_view(in_place):
    """Of a temporary that is twice as large."""

    def function(x, *args, **options):
        wholes = pytree.tree_map_only(torch.Tensor, lambda x: torch.stack([x, x], -1), x)
        return in_place(pytree.tree_map_only(torch.Tensor, lambda x: x[..., 1], wholes), *args, **options), wholes

    return function


def _on_copies(function):
    """Autograd lets a function write to these, as it does not to leaves. They are returned with their versions."""

    def call(*tensors):
        copies = [x.clone() for x in tensors]
        return function(*copies), copies, [x._version > 0 for x in copies]

    return call


def _with_out(op, sample):
    """As `_call`, with strided tensors of the right shapes for `out`. None if eager mode gives no tensors."""
    function, tensors = _call(op.op, sample)
    tensors = [x.detach() for x in tensors]
    try:
        results, structure = pytree.tree_flatten(function(*[x.clone() for x in tensors]))
        outs = [torch.ones(*y.shape, 2, dtype=y.dtype)[..., 0] for y in results]
    except Exception:
        return None

    def with_out(*given):
        out = given[len(tensors) :]
        bound = functools.partial(op.op, out=out[0] if structure.is_leaf() else out)
        return _call(bound, sample)[0](*given[: len(tensors)])

    return with_out, [*tensors, *outs]


def _forms(op, sample, dtype):
    """For each, a label and the arguments of `outcome`. Corners and ties are at whole numbers."""
    # The gradient of a normalised pair is all cancellation, which eager mode does in float64 for every type.
    is_pair = "batch_norm" in op.name and sample.input.numel() == 2
    yield "plain", *_call(op.op, sample), torch.Tensor.double if is_pair else lambda x: x
    if dtype.is_floating_point and op not in FOR_EACH and torch.int64 not in OPEN_TIES.get(op.name, ()):
        yield "rounded", *_call(op.op, sample), (lambda x: x.round().abs()) if POLES.search(op.name) else torch.round
    if op.inplace_variant:
        yield "in place, on a view", *_call(_on_a_view(op.inplace_variant), sample), lambda x: x
        yield "in place, on an argument", *_call(op.inplace_variant, sample), lambda x: x, _on_copies
    if (
        op.supports_out
        and op not in FOR_EACH
        and op.name not in PACKED_OUT | UNWRITTEN_OUT
        and (call := _with_out(op, sample))
    ):
        yield "out=", *call, lambda x: x


def outcomes(name, most=None, types=TYPES, forms=""):
    """For `most` seeded samples of each type, or all, in the forms whose labels match."""
    op, chooser = OPERATORS[name], random.Random(name)
    for dtype in [dtype for dtype in types if dtype in op.supported_dtypes("cpu") - {*OPEN_TIES.get(name, ())}]:
        torch.manual_seed(0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            options = {"requires_grad": dtype.is_floating_point and op.supports_autograd}
            samples = list(
                op.sample_inputs("cpu", dtype, **options, **{"num_input_tensors": [3]} if op in FOR_EACH else {})
            )
            for sample in samples if most is None else chooser.sample(samples, min(most, len(samples))):
                for label, *arguments in [form for form in _forms(op, sample, dtype) if re.search(forms, form[0])]:
                    kind, explanation = outcome(name, *arguments)
                    yield kind, f"{name} {dtype} {label} {_summary(sample)}: {explanation}"
                    if kind in ("refused", "invalid") and label == "plain":
                        break


def main(pattern="", most=None, forms=""):
    by_sample, by_operator = collections.Counter(), collections.Counter()
    for name in filter(re.compile(pattern).search, OPERATORS):
        kinds = collections.Counter()
        for kind, explanation in outcomes(name, int(most) if most else None, forms=forms):
            kinds[kind] += 1
            if kind in ("wrong", "obscure", "refused") and kinds[kind] <= (1 if kind == "refused" else 2):
                print(kind.upper(), explanation, flush=True)
        by_sample += kinds
        by_operator[
            next((k for k in ("wrong", "obscure", "random", "agrees", "refused") if kinds[k]), "no sample")
        ] += 1
    print("calls:", dict(by_sample), "\noperators, by their worst outcome other than a refusal:", dict(by_operator))


if __name__ == "__main__":
    main(*sys.argv[1:])
