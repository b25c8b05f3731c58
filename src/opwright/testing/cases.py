"""What every device must get right. Each case is named, and is checked against the CPU."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opwright import dtypes
from opwright import random as keyed
from opwright.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT8, INT32, INT64, UINT8, UINT32, UINT64, DType
from opwright.interop.foreign import ForeignHost
from opwright.ir.elementwise import floating
from opwright.ir.node import OPS
from opwright.ops.convolution import conv
from opwright.ops.define import ELEMENTWISE
from opwright.ops.pooling import avg_pool, max_pool
from opwright.ops.reduction import REDUCTIONS
from opwright.placement import to_numpy
from opwright.registry.named import kernel, supported_types
from opwright.testing.accuracy import sample, ulp_error
from opwright.testing.operators import check_op
from opwright.transforms.op import op

_SAMPLES = 20_000
_WHOLE_TYPES = (BOOL, INT8, INT32, UINT64)
_SPAN = (-40, 40)  # of the operands for a device with a tolerance
# These or their slopes have zeros elsewhere, near which a device with a tolerance cannot keep it.
_SPANS = dict.fromkeys(("lgamma", "gamma", "digamma", "betaln"), (0, 40)) | {"sinc": (-1, 1)}


class Case(NamedTuple):
    name: str
    dtype: DType
    run: Callable[[ForeignHost], None]


def _values(dtype: DType, shape: Any, seed: int = 0) -> Any:
    random = np.random.default_rng(seed)
    if dtype.is_float:
        return random.standard_normal(shape).astype(dtype.numpy)
    return random.integers(dtype.smallest, dtype.largest, shape, dtype.numpy, endpoint=True)


def _any_values(dtype: DType, seed: int) -> Any:
    """From the whole domain; for a half type, all of it."""
    if dtype.is_float:
        return np.random.default_rng(seed).permutation(sample(dtype.name, _SAMPLES, seed))
    small = np.random.default_rng(seed).integers(-3, 70, _SAMPLES // 2).astype(dtype.numpy)
    return np.concatenate([small, _values(dtype, _SAMPLES // 2, seed)])


def _is_subnormal(array: Any) -> Any:
    dtype = dtypes.BY_NAME[array.dtype.name]
    if dtype not in (BFLOAT16, FLOAT32, FLOAT64):
        return np.False_
    # Just above the subnormals, what was flushed on the way may still show.
    return (array != 0) & (abs(array.astype(np.float64)) < 2.0 ** (2 * dtype.fraction_bits - dtype.bias))


def _same_as_cpu(
    function: Callable[..., Any],
    make: Callable[[], Sequence[Any]],
    host: ForeignHost,
    span: tuple[float, float] = _SPAN,
) -> None:
    """The same bits, NaN payloads aside, unless the device declares a tolerance."""
    args, capabilities = make(), host.capabilities
    tolerates = bool(capabilities.tolerances)
    if tolerates:  # a vendor's library has its own idea of what happens at the ends of the range
        args = [np.clip(a, *span).astype(a.dtype) if a.dtype.name in capabilities.tolerances else a for a in args]
    got = to_numpy(function(*[host.adopt("check", arg) for arg in args]))
    expected = function(*args)
    if got.dtype != expected.dtype:
        raise AssertionError(f"the result is {got.dtype}, but on the CPU it is {expected.dtype}")
    with np.errstate(all="ignore"):
        bits = f"u{got.itemsize}"
        agrees = (got.view(bits) == expected.view(bits)) | ((got != got) & (expected != expected))
        if got.dtype.name in capabilities.tolerances:
            agrees |= ulp_error(got, expected.astype(np.longdouble)) <= capabilities.tolerances[got.dtype.name]
        for array in () if capabilities.subnormals else (expected, *args):
            agrees |= _is_subnormal(array)
    if not agrees.all():
        at = int(agrees.argmin())
        raise AssertionError(f"{[arg[at] for arg in args]} gives {got[at]}, but on the CPU it gives {expected[at]}")


def _operands(name: str, dtype: DType, count: int) -> list[Any]:
    args = [_any_values(dtype, seed) for seed in range(count)]
    if name == "pow" and dtype.kind == "signed":
        args[1] = args[1] & dtype.largest
    return args


def _elementwise() -> Iterator[Case]:
    def case(name: str, label: str, function: Callable[..., Any], dtype: DType, count: int) -> Case:
        operands = functools.partial(_operands, name, dtype, count)
        return Case(
            f"{label} {dtype}",
            dtype,
            functools.partial(_same_as_cpu, function, operands, span=_SPANS.get(name, _SPAN)),
        )

    for name, (record, arity, _) in ELEMENTWISE.items():
        for dtype in supported_types(name):
            if dtype.is_float or (dtype in _WHOLE_TYPES and record.types is not floating and name != "divide"):
                yield case(name, name, OPS[name], dtype, arity)
        if arity == 1 and any(record.partials) and name != "gelu":
            yield case(name, f"{name}_grad", kernel(f"{name}_grad"), FLOAT32, 2)
    for source in (*dtypes.FLOATING, INT64, UINT8):
        for target in (*dtypes.FLOATING, BOOL, INT8, INT32, UINT64):
            convert = functools.partial(OPS["astype"], dtype=target.name)
            found = case("astype", f"astype {target} from", convert, source, 1)
            yield found._replace(dtype=FLOAT64 if target is FLOAT64 else source)


def _checked(name: str, dtype: DType, f: Any, make: Callable[[], Sequence[Any]], **options: Any) -> Case:
    def run(host: ForeignHost) -> None:
        check_op(f, *make(), device=host, **options)

    return Case(f"{name} {dtype}", dtype, run)


def _arrays(dtype: DType, *shapes: Any) -> Callable[[], list[Any]]:
    return lambda: [_values(dtype, shape, seed) for seed, shape in enumerate(shapes)]


def _maps() -> Iterator[Case]:
    for dtype in (FLOAT32, FLOAT16, INT8):
        for shapes in [((1029,), (1029,)), ((37, 1, 50), (19, 50)), ((300, 3), (3,)), ((0, 4), (4,)), ((), ())]:
            yield _checked(f"multiply {shapes}", dtype, OPS["multiply"], _arrays(dtype, *shapes))
    yield _checked("pad", BFLOAT16, OPS["pad"], _arrays(BFLOAT16, (30, 41)), pad_width=((1, 2), (0, 5)), value=2.5)
    yield _checked("full_like", INT64, OPS["full_like"], _arrays(INT64, (70, 3)), value=INT64.largest, checks=())


_REDUCED = [((300, 257), 1), ((300, 257), 0), ((5000, 3), 1), ((5000, 3), 0), ((2, 70001), 1), ((21, 33, 40), (0, 2))]


def _reductions() -> Iterator[Case]:
    checks: Sequence[str]
    for shape, axis in _REDUCED:
        for name in ("sum", "logsumexp", "softmax"):
            checks = ("layouts", "out", "gradients") if (shape, axis) == _REDUCED[0] else ("gradients",)
            yield _checked(
                f"{name} {shape} {axis}", FLOAT32, OPS[name], _arrays(FLOAT32, shape), axis=axis, checks=checks
            )
    for name in [name for name in (*REDUCTIONS, "argmax", "argmin") if name not in ("logsumexp", "softmax")]:
        integers = [] if name in ("mean", "var", "std", "norm", "log_softmax") else [INT32]
        for dtype in (FLOAT64, FLOAT32, BFLOAT16, *integers):
            checks = ("gradients",) * (dtype is not BFLOAT16)
            for axis in (0, 1):
                yield _checked(
                    f"{name} axis {axis}", dtype, OPS[name], _arrays(dtype, (45, 70)), axis=axis, checks=checks
                )
    edges = np.array([[-np.inf] * 40, [np.inf, 1] * 20, [np.nan, 0] * 20, [0, *[-45] * 39], [-1e9] * 40], np.float32)
    for name in ("logsumexp", "softmax", "log_softmax", "max", "argmax"):
        yield _checked(f"{name} at the edges", FLOAT32, OPS[name], lambda: [edges], axis=1, checks=())
    steps = np.tile([1.0, 2, 4, 7], (3, 10))
    for kind, rows in ("tiny", steps * 1e-25), ("huge", steps * 4e37), ("offset", steps + 1e7):
        given: Callable[[], list[Any]] = functools.partial(list, [rows.astype(np.float32)])
        for name in ("mean", "var", "std", "norm"):
            yield _checked(f"{name} of {kind} values", FLOAT32, OPS[name], given, axis=1, checks=())


def _indexed(dtype: DType, places: int, count: int, row: tuple[int, ...]) -> list[Any]:
    index = np.random.default_rng(2).integers(-places, places, (count, 1))
    return [_values(dtype, (places, *row)), index, _values(dtype, (count, *row), 1)]


def _refuses_bad_indices(host: ForeignHost) -> None:
    x, index, updates = _indexed(FLOAT32, 50, 300, (7,))
    index[17] = 50
    placed, out = [host.adopt("check", array) for array in (x, index, updates)], host.adopt("check", x + 1)
    for name, args, options in [("scatter_nd_add", placed, {"out": out}), ("gather_nd", placed[:2], {})]:
        try:
            OPS[name](*args, **options)
        except IndexError as error:
            if "index[17, 0] is 50" not in str(error):
                raise AssertionError(f"the error does not say where: {error}") from error
        else:
            raise AssertionError("a bad index raised nothing")
    if not np.array_equal(to_numpy(OPS["positive"](out)), x + 1):
        raise AssertionError("a call that failed has changed its out")


def _repeats_itself(host: ForeignHost) -> None:
    placed = [host.adopt("check", array) for array in _indexed(FLOAT32, 9, 40_000, (5,))]
    for name, args in [("scatter_nd_add", placed), ("sum", placed[2:])]:
        if len({to_numpy(OPS[name](*args)).tobytes() for _ in range(5)}) > 1:
            raise AssertionError("the bits differ between runs")


def _indexing() -> Iterator[Case]:
    sizes = [(50, 3000, (7,)), (70_000, 20_000, ()), (1, 9000, ()), (300, 1000, (64,)), (4, 1, (2, 3))]
    for dtype, size in [*[(FLOAT32, size) for size in sizes], (BFLOAT16, sizes[0]), (INT64, sizes[0])]:
        make = functools.partial(_indexed, dtype, *size)
        checks = ("layouts", "out", "gradients") if (dtype, size) == (FLOAT32, sizes[0]) else ()
        yield _checked(f"scatter_nd_add {size}", dtype, OPS["scatter_nd_add"], make, checks=checks)
        yield _checked(
            f"gather_nd {size}", dtype, OPS["gather_nd"], functools.partial(lambda m: m()[:2], make), checks=checks
        )
    pairs = np.random.default_rng(3).integers(-2, 33, (900, 2)).astype(np.int32)
    x, column = _values(FLOAT32, (30, 30)), _values(FLOAT32, 900)
    yield _checked(
        "scatter_nd_add skipping", FLOAT32, OPS["scatter_nd_add"], lambda: [x, pairs, column], mode="skip", checks=()
    )
    for how in ("max", "min"):
        args = [x, pairs[:30, 0] % 9, _values(FLOAT32, (30, 30), 1)]
        yield _checked(
            f"scatter_reduce {how}", FLOAT32, OPS["scatter_reduce"], args.copy, axis=1, reduce=how, checks=["gradients"]
        )
    picks = pairs.reshape(30, 60) % 30
    yield _checked("take_along_axis", FLOAT32, OPS["take_along_axis"], lambda: [x, picks], checks=["gradients"])
    for name in ("nonzero", "argwhere"):
        for shape, share in [((90_001,), 0.3), ((31, 5, 44), 0.02), ((40, 50), 0)]:
            kept = (np.random.default_rng(4).random(shape) < share).astype(np.float32)
            yield _checked(f"{name} {shape}", FLOAT32, OPS[name], [kept].copy, checks=["layouts"])
    yield Case("bad indices", FLOAT32, _refuses_bad_indices)
    yield Case("repeatability", FLOAT32, _repeats_itself)


@op
def _soft_distances(x: Any, y: Any, scale: float) -> Any:
    return OPS["logsumexp"](((x[:, None] - y[None]) ** 2).sum(-1) * scale, 1)


@op
def _messages(nodes: Any, weights: Any, edges: Any) -> Any:
    return OPS["scatter_reduce"](nodes, edges[1], np.tanh(nodes[edges[0]] * weights[:, None]))


@op
def _normalised(x: Any, gain: Any) -> Any:
    scaled = x * OPS["rsqrt"]((x * x).mean(-1, keepdims=True) + 1e-3) * gain
    return scaled.reshape(-1, 4).T, OPS["max"](scaled @ x.T, 1)


@op
def _attention(q: Any, k: Any, v: Any) -> Any:
    is_earlier = np.arange(k.shape[-2]) <= np.arange(q.shape[-2])[:, None]
    return OPS["softmax"](OPS["where"](is_earlier, q @ k.mT / 5, -np.inf), -1) @ v


def _fused() -> Iterator[Case]:
    heads = _arrays(FLOAT32, (2, 1100, 24), (2, 2000, 24), (2, 2000, 20))  # too many scores for the host's product
    yield _checked("attention", FLOAT32, _attention, heads, checks=["gradients"])
    yield _checked("matmul", INT32, OPS["matmul"], _arrays(INT32, (3, 70, 45), (45, 33)), checks=["layouts"])
    for depth in (2, 40):
        clouds = [*_arrays(FLOAT32, (150, depth), (210, depth))(), -0.3]
        yield _checked(
            f"pairwise op in {depth} dimensions", FLOAT32, _soft_distances, clouds.copy, checks=["gradients"]
        )
    graph = [*_arrays(FLOAT32, (60, 24), 500)(), np.random.default_rng(5).integers(0, 60, (2, 500))]
    yield _checked("message passing", FLOAT32, _messages, graph.copy, checks=["gradients"])
    yield _checked("normalisation", FLOAT32, _normalised, _arrays(FLOAT32, (50, 36), 36), checks=["gradients"])


def _windows() -> Iterator[Case]:
    image, options = (2, 6, 19, 22), {"stride": 2, "padding": 1, "checks": ["gradients"]}
    yield _checked("conv", FLOAT32, conv, _arrays(FLOAT32, image, (20, 6, 3, 3), 20), **options)
    yield _checked("conv depthwise", FLOAT32, conv, _arrays(FLOAT32, image, (6, 1, 5, 3)), groups=6, **options)
    for name, pool in ("max_pool", max_pool), ("avg_pool", avg_pool):
        yield _checked(name, FLOAT32, pool, _arrays(FLOAT32, image), kernel_size=3, ceil_mode=True, **options)
    yield _checked("pad reflect", INT32, OPS["pad"], _arrays(INT32, (30, 41)), pad_width=3, mode="reflect", checks=())


def _random() -> Iterator[Case]:
    """A device needs the type of a key for these."""

    def case(name: str, dtype: DType, *arguments: Any) -> Case:
        def draw(key: Any) -> Any:
            return getattr(keyed, name)(key, *arguments)

        return Case(f"random {name} {dtype}", UINT32, functools.partial(_same_as_cpu, draw, lambda: [keyed.key(7)]))

    for dtype in (FLOAT32, FLOAT64, BFLOAT16):
        yield from (case(name, dtype, (70, 301), dtype.name) for name in ("uniform", "normal"))
    yield case("split", UINT32, 5)
    yield case("bernoulli", FLOAT64, 0.3, 5000)
    yield case("integers", INT32, -5, 1000, 5000, "int32")
    yield case("integers", INT64, 0, 3 << 61, 5000)


def _complex() -> Iterator[Case]:
    def pairs(part: DType) -> list[Any]:
        return [_values(part, (45, 70)) + 1j * _values(part, (45, 70), 1)]

    for part in (FLOAT32, FLOAT64):
        for name in ("exp", "log", "asin", "abs", "sum"):
            make = functools.partial(pairs, part)
            yield _checked(f"complex {name} with parts of", part, OPS[name], make, checks=["gradients"])


def cases() -> Iterator[Case]:
    for family in (_elementwise, _maps, _reductions, _indexing, _fused, _windows, _random, _complex):
        yield from family()
