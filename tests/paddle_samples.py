"""Random inputs and attributes for each of Paddle's operators that `run_op` has."""

import numpy as np

CODES = {
    "bool": 0, "int16": 1, "int32": 2, "int64": 3, "float16": 4, "float32": 5, "float64": 6, "uint8": 20, "int8": 21,
    "bfloat16": 22, "complex64": 23, "complex128": 24,
}  # fmt: skip
ANYWHERE, POSITIVE, WITHIN_ONE = (-3, 3), (0.5, 4), (-0.9, 0.9)


class Draw:
    """The style is "smooth", "tied" for few distinct values, or "special" for those with NaN and infinities too."""

    def __init__(self, random, dtype, style="smooth"):
        self.random, self.dtype, self.style = random, np.dtype(dtype), style

    def integer(self, low, high):
        return int(self.random.integers(low, high + 1))

    def one_of(self, *choices):
        return choices[self.integer(0, len(choices) - 1)]

    def flag(self):
        return self.one_of(False, True)

    def some(self, **attributes):
        """Each is left at its default now and then."""
        return {name: value for name, value in attributes.items() if self.integer(0, 2)}

    def shape(self, least=0, most=3):
        return tuple(self.one_of(1, 2, 3, 3, 4, 5) for _ in range(self.integer(least, most)))

    def axis(self, rank):
        return self.integer(-max(rank, 1), max(rank, 1) - 1)

    def axes(self, rank, least=0):
        chosen = self.random.permutation(max(rank, 1))[: self.integer(least, max(rank, 1))]
        return [int(axis) - max(rank, 1) * self.flag() for axis in chosen]

    def array(self, shape, span=ANYWHERE, nonzero=False, dtype=None):
        dtype = np.dtype(dtype or self.dtype)
        if dtype.kind in "biu":
            low, high = (0, 1) if dtype.kind == "b" else (int(np.ceil(span[0])), int(3 * span[1]))
            values = self.random.integers(max(low, 0) if dtype.kind == "u" else 3 * low, high + 1, shape)
        else:
            values = self.random.uniform(*span, shape)
            if dtype.kind == "c":
                values = values + 1j * self.random.uniform(0.1, 1, shape) * self.random.choice([-1, 1], shape)
            elif self.style != "smooth":
                values = np.round(values) if span == ANYWHERE else np.trunc(values * 2) / 2
            if self.style == "special":
                special = self.random.choice([np.nan, np.inf, -np.inf, 0.0, -1.0], shape)
                values = np.where(self.random.random(shape) < 0.3, special, values)
        return np.array(np.where(values == 0, 1, values) if nonzero else values).astype(dtype)

    def index(self, shape, extent, negative=True):
        found = self.random.integers(-np.array(extent) * (negative and self.flag()), extent, shape)
        return np.array(found, self.one_of("int32", "int64"))

    def held(self, inputs, attributes, name, slot, lists=True):
        """Now and then, give an attribute as a tensor or a list of them, and a useless value in its own place."""
        value, kind = attributes.get(name), self.integer(0, 3)
        if value is None or value == [] or kind > lists:
            return
        numbers = np.array(value, self.one_of("int32", "int64")).reshape(-1)
        inputs[slot + "List" * kind] = list(numbers[:, None]) if kind else numbers
        attributes[name] = [-1] * len(numbers) if isinstance(value, list) else 0
        if "axes" in attributes:
            attributes["infer_flags"] = [-1] * len(numbers)


def unary(span=ANYWHERE, **choices):
    def sample(d):
        return {"X": d.array(d.shape(), span)}, d.some(**{name: d.one_of(*each) for name, each in choices.items()})

    return sample


def _broadcast_shapes(d):
    shape = d.shape()
    return [tuple(d.one_of(n, n, n, 1) for n in part) for part in (shape, shape[d.integer(0, len(shape)) :])]


def binary(left=ANYWHERE, right=ANYWHERE, nonzero=False, has_axis=True, slots="XY", broadcasts=True, is_cube=False):
    def sample(d):
        shapes, attributes = _broadcast_shapes(d) if broadcasts else [d.shape()] * 2, {}
        if has_axis and d.flag():
            shape = (3,) * d.integer(2, 3) if is_cube else d.shape(2, 4)
            start = d.integer(0, len(shape) - 2)
            shapes, attributes = [shape, shape[start : start + d.one_of(0, 1, 1, 2, 2)]], {"axis": start}
        shapes = shapes[:: d.one_of(1, 1, -1)]
        return dict(zip(slots, [d.array(shapes[0], left), d.array(shapes[1], right, nonzero)], strict=True)), attributes

    return sample


def reduction(axis="dim", keep="keep_dim", has_tensor=False, **choices):
    def sample(d):
        inputs = {"X": d.array(shape := d.shape())}
        attributes = d.some(**{axis: d.axes(len(shape)), keep: d.flag()})
        attributes |= d.some(**{name: d.one_of(*each) for name, each in choices.items()})
        if has_tensor and d.flag():
            inputs["AxisTensor"] = np.array([0])
        return inputs, attributes

    return sample


_ALL = {"reduce_all": (False, False, True)}
_TYPED = _ALL | {"out_dtype": (-1, -1, 5, 6)}


def reduce_sum(d):
    inputs, attributes = reduction(**_ALL)(d)
    if d.dtype.kind != "c" and d.style != "special" and not d.integer(0, 2):
        attributes |= {"in_dtype": CODES[d.dtype.name], "out_dtype": CODES[d.one_of("float32", "float64", "int64")]}
    return inputs, attributes


def variance(d):
    inputs, attributes = reduction("axis", "keepdim", unbiased=(False, True), correction=(0.0, 1.0, 0.5))(d)
    return {"x": inputs["X"]}, attributes


def position(d):
    x = d.array(d.shape())
    attributes = d.some(keepdims=d.flag(), flatten=d.flag(), dtype=d.one_of(2, 3))
    # With other attributes, the wheel reads the size of an axis that an array of rank 0 does not have.
    return {"X": x}, {"axis": d.axis(x.ndim)} | (attributes if x.ndim else d.some(flatten=True))


def along_axis(d):
    x = d.array(d.shape())
    return {"X": x}, d.some(axis=d.axis(x.ndim))


def norm(d):
    x = d.array(d.shape(1), d.one_of(POSITIVE, (-4, -0.5)))  # Near 0, the wheel's gradient is mostly rounding.
    return {"X": x}, {"axis": d.axis(x.ndim)} | d.some(epsilon=d.one_of(0.25, 2.0), is_test=not d.integer(0, 3))


def cast(d):
    wanted = d.one_of(*CODES)
    is_whole = np.dtype(wanted).kind in "iu"  # C does not say what a number beyond the range becomes.
    x = Draw(d.random, d.dtype, "tied" if is_whole and d.style == "special" else d.style)
    span = POSITIVE if wanted == "uint8" else ANYWHERE
    return {"X": x.array(d.shape(), span)}, {"in_dtype": CODES[d.dtype.name], "out_dtype": CODES[wanted]}


def clip(d):
    inputs, attributes = {"X": d.array(d.shape())}, {"min": d.one_of(-1.0, -1.5, 0.0), "max": d.one_of(0.0, 1.0, 2.5)}
    for slot, value in (("Min", -2), ("Max", 2)):
        if not d.integer(0, 3):
            inputs[slot] = np.full(d.one_of((), 1), value, d.dtype)
    return inputs, attributes


def power(d):
    # The wheel never ends on a negative power of an integer.
    factor = d.one_of(0.0, 1.0, 2.0, 3.0, 0.5, 2.5, *[-1.0, -2.0] * (d.dtype.kind != "i"))
    inputs = {"X": d.array(d.shape(), POSITIVE if factor % 1 else ANYWHERE, nonzero=factor < 0)}
    if not d.integer(0, 3):
        inputs["FactorTensor"] = np.array([3], "float32")
    return inputs, d.some(factor=factor)


def where(d):
    shape = d.shape()
    return {"Condition": d.array(shape, dtype=bool), "X": d.array(shape), "Y": d.array(shape)}, {}


def dot(d):
    shape = d.shape(1, 2)
    return {"X": d.array(shape), "Y": d.array(shape)}, {}


def matmul(flags, **choices):
    def sample(d):
        attributes = d.some(**{name: d.flag() for name in flags}, **{k: d.one_of(*v) for k, v in choices.items()})
        (m, k, n), batch, inputs = d.shape(3, 3), d.shape(0, 2), {}
        for slot, flag, sides in zip("XY", flags, ((m, k), (k, n)), strict=True):
            leading = d.one_of(batch, batch, (), tuple(d.one_of(extent, 1) for extent in batch))
            inputs[slot] = d.array((*leading, *sides[:: -1 if attributes.get(flag) else 1]) if d.integer(0, 3) else k)
        return inputs, attributes

    return sample


def einsum(d):
    equation = d.one_of("ij,jk->ik", "bij,bjk->bik", "i,i->", "ij->ji", "ij->i", "i,j->ij", "ii->i", "ij,ij->j")
    extents = dict(zip("bijk", d.shape(4, 4), strict=True))
    terms = equation.partition("->")[0].split(",")
    return {"Operands": [d.array([extents[label] for label in term]) for term in terms]}, {"equation": equation}


def several(least, spare, has_tensor=True):
    def sample(d):
        shape = d.shape(least)
        attributes = {} if spare is None else d.some(axis=d.axis(len(shape) + spare))
        shapes = [list(shape) for _ in range(d.integer(1, 3))]
        inputs = {}
        if spare == 0:
            for each in shapes:
                each[attributes.get("axis", 0)] = d.integer(1, 3)
            if has_tensor:
                d.held(inputs, attributes, "axis", "AxisTensor", lists=False)
        return inputs | {"X": list(map(d.array, shapes))}, attributes

    return sample


def fill_constant(d):
    inputs = {}
    attributes = d.some(shape=list(d.shape()), value=d.one_of(0.0, 2.5, 7.0), dtype=CODES[d.dtype.name])
    d.held(inputs, attributes, "shape", "ShapeTensor")
    if not d.integer(0, 2):
        attributes["str_value"] = d.one_of("3", "1.5", *["-inf", "nan", "1e-3"] * (d.dtype.kind == "f"))
    if not d.integer(0, 3):
        inputs["ValueTensor"] = np.array([5.5]).astype(d.one_of(d.dtype, "float32"))
    return inputs, attributes


def pad(d):
    x = d.array(d.shape(1))
    return {"X": x}, {"paddings": [d.integer(0, 2) for _ in range(2 * x.ndim)]} | d.some(pad_value=d.one_of(1.0, -2.5))


def slicing(*lists):
    def sample(d):
        x = d.array(d.shape(1))
        axes = [axis % x.ndim for axis in d.axes(x.ndim, 1)]  # A negative one can crash the wheel.
        attributes = {"axes": axes, "infer_flags": [1] * len(axes)} | {name: [] for name in lists}
        for axis in axes:
            extent, step = x.shape[axis], d.one_of(1, 2, 3, -1, -2) if "strides" in lists else 1
            ends = [d.one_of(*[d.integer(-extent - 1, extent + 1)] * 4, -100, 100) for _ in range(2)]
            if d.integer(0, 3):  # Most slices should have elements.
                ends = sorted(ends, key=lambda n, extent=extent: n + extent * (n < 0), reverse=step < 0)
            if not d.integer(0, 3):
                start = d.integer(-extent, extent - 1)
                if "strides" in lists:  # The wheel's strided_slice leaves its result unwritten for -1.
                    start %= extent
                ends, step = [start, start + 1], 1
                attributes["decrease_axis"] = [*attributes.get("decrease_axis", []), axis]
            for name, value in zip(lists, (*ends, step), strict=False):
                attributes[name].append(value)
        inputs = {"Input": x}
        for name in lists:
            d.held(inputs, attributes, name, f"{name.capitalize()}Tensor")
        return inputs, attributes

    return sample


def gather(name, slot=None):
    def sample(d):
        x, count = d.array(d.shape(1)), d.integer(1, 4)
        attributes = d.some(**{name: d.axis(x.ndim)})
        shape = d.one_of(count, count, (count, 1), ()) if slot else count
        # A column or a negative index can crash the wheel's index_select_grad.
        inputs = {"X": x, "Index": d.index(shape, x.shape[attributes.get(name, 0)], negative=bool(slot))}
        if slot:
            d.held(inputs, attributes, name, slot, lists=False)
        return inputs, attributes

    return sample


def gather_nd(d):
    x = d.array(d.shape(1))
    depth = d.integer(1, x.ndim)
    return {"X": x, "Index": d.index((*d.shape(0, 2), depth), x.shape[:depth])}, {}


def scatter_nd_add(d):
    inputs = gather_nd(d)[0]
    *leading, depth = inputs["Index"].shape
    return inputs | {"Updates": d.array((*leading, *inputs["X"].shape[depth:]))}, {}


def take_along_axis(d):
    x = d.array(d.shape(1))
    axis = d.integer(0, x.ndim - 1)  # With a negative one, the wheel reads outside x.
    shape = [d.one_of(n, n, d.integer(1, n)) for n in x.shape]
    shape[axis] = d.integer(1, 4)
    return {"Input": x, "Index": d.index(shape, x.shape[axis])}, {"Axis": axis}


def scatter_nd(d):
    inputs = scatter_nd_add(d)[0]
    return inputs, {"shape": list(inputs.pop("X").shape)}


def take(d):
    x = d.array(d.shape(1))
    attributes = d.some(axis=d.integer(0, x.ndim - 1), mode="raise")
    return {"X": x, "Index": d.index(d.integer(1, 4), x.shape[attributes.get("axis", 0)], False)}, attributes


def scatter_reduce(d):
    inputs, attributes = take(d)
    updates = d.array(inputs["X"].take(inputs["Index"], attributes.get("axis", 0)).shape)
    return inputs | {"Updates": updates}, attributes | d.some(reduce=d.one_of("sum", "max", "min"))


def _each(names, sample):
    return dict.fromkeys(names.split(), sample)


LEGACY = {
    **_each("abs asinh assign atan bitwise_not conj cos cosh erf exp expm1 floor imag isfinite_v2 isinf_v2", unary()),
    **_each("isnan_v2 logical_not mean real relu sigmoid sign silu sin sinh square swish tanh", unary()),
    **_each("acos asin atanh tan", unary(WITHIN_ONE)),
    **_each("log log1p log2 rsqrt sqrt", unary(POSITIVE)),
    **_each("elementwise_add elementwise_sub elementwise_mul elementwise_max elementwise_min", binary()),
    # The wheel finds the shape of a comparison without the axis, and so gets it right only for a cube.
    **_each("equal not_equal less_than less_equal greater_than greater_equal", binary(is_cube=True)),
    **_each("elementwise_div elementwise_floordiv elementwise_mod", binary(nonzero=True)),
    **_each("bitwise_and bitwise_or bitwise_xor logical_and logical_or logical_xor", binary(has_axis=False)),
    **_each("frobenius_norm reduce_max reduce_mean reduce_min reduce_prod", reduction(**_TYPED)),
    **_each("reduce_all reduce_any", reduction(has_tensor=True, **_TYPED)),
    **_each("arg_max arg_min", position),
    **_each("softmax log_softmax", along_axis),
    "acosh": unary((1.5, 4)),
    "atan2": binary(has_axis=False, slots=("X1", "X2"), nonzero=True, broadcasts=False),
    "cast": cast,
    "clip": clip,
    "concat": several(1, 0),
    "dot": dot,
    "einsum": einsum,
    "elementwise_pow": binary(POSITIVE),
    "fill_any_like": unary(value=(0.0, 2.5, 1.0), dtype=(-1, 0, 2, 3, 5, 6)),
    "fill_constant": fill_constant,
    "gather": gather("axis", "Axis"),
    "gather_nd": gather_nd,
    "gelu": unary(approximate=(False, True)),
    "index_select": gather("dim"),
    "logsumexp": reduction("axis", "keepdim", **_ALL),
    "matmul": matmul(("transpose_X", "transpose_Y"), alpha=(1.0, 0.5, -2.0)),
    "matmul_v2": matmul(("trans_x", "trans_y")),
    "norm": norm,
    "pad": pad,
    "pow": power,
    "reduce_sum": reduce_sum,
    "scatter_nd_add": scatter_nd_add,
    "slice": slicing("starts", "ends"),
    "softplus": unary(beta=(1.0, 2.0, 0.5, -1.0), threshold=(20.0, 1.0)),
    "stack": several(0, 1),
    "strided_slice": slicing("starts", "ends", "strides"),
    "sum": several(0, None),
    "take_along_axis": take_along_axis,
    "var": variance,
    "where": where,
    "where_index": lambda d: ({"Condition": d.array(d.shape())}, {}),
}
