"""Random calls of everything that the NumPy front end accepts, and a judge of what an op makes of them.

A call is source text in terms of the arguments of `ARGUMENTS`: the arrays x and y, a mask m and indices i of the
shape of x, the Python numbers n and p, and a list w. C is a concrete array, and t is a temporary copy of x.
"""

import inspect
import re
import warnings
import zlib
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import ordering_calls
import scipy.fft
import scipy.linalg
import scipy.special

import opwright as ow
from opwright.frontend.numpy import dispatch, scipy_fft, scipy_linalg, scipy_special, ufuncs  # noqa: F401  # three enter functions
from opwright.ir import trees
from opwright.ir.refusals import TraceError

ARGUMENTS = "x, y, m, i, n, p, w"
FILE = "<the user's function>"
TYPES = [*map(np.dtype, "?bhilBHILefdFD"), np.dtype(ml_dtypes.bfloat16)]
SHAPES = [(), (1,), (3,), (5,), (0,), (3, 3), (4, 5), (4, 1), (2, 0), (2, 4, 3), (4, 4, 4), (1, 5, 2, 3)]
FACTORISES = re.compile(r"scipy\.linalg|linalg\.(eig|svd|pinv|lstsq|cond|matrix_rank)|polyfit|'nuc'|norm\(.*2")
# LAPACK chooses the phases of complex vectors and the columns that complete a basis. `test_linalg.py` covers the rest.
ARBITRARY = re.compile(r"linalg\.(eigh?|svd|qr)\(")

AXES = ["0", "-1", "1", "None", "(0, 1)", "(-1, 0)", "()", "n", "np.int64(0)", "3", "[0]", "1.0", "True"]
AXIS = ["0", "-1", "1", "-2", "n"]
DTYPES = ["float", "np.float32", "'float16'", "np.int32", "np.uint8", "bool", "complex", "y.dtype", "None", "object"]
NUMBERS = ["2", "-1", "0", "0.5", "2.5", "300", "n", "p", "True", "1j", "np.float32(1.5)", "np.int8(3)", "np.inf"]
OPERANDS = ["y"] * 9 + ["x", "C", "w", "[1, 2, 3]", "[p, x.size, y.sum()]", "None", *NUMBERS]
SEQUENCES = ["[x, y]", "(x, y, x)", "[x]", "[x, C]", "x", "[x, p]", "[w, x]", "[x.ravel(), y.ravel()]", "[x, []]"]
NEW_SHAPES = ["-1", "(-1, 1)", "x.shape[::-1]", "(2, *x.shape)", "(n, -1)", "[1, x.size]", "()", "(4, 5)", "None"]
FLAGS = ["True", "False", "1"]
OFFSETS = ["0", "1", "-1", "n", "-7", "4"]
# Random matrices are seldom square, and may be singular.
SQUARE = "(x.ravel()[np.arange(9) % x.size].reshape(3, 3))"
MATRICES = ["x", f"{SQUARE} + 9 * np.eye(3, dtype=x.dtype)", f"np.stack([{SQUARE}, -{SQUARE}]) + np.diag([30, 20, 9])"]
ROWS = ["x.ravel()", "x.ravel()", "y.ravel()[:2]", "w", "x"]

# What is passed for each parameter, by its name. A key with a dot is for one function alone.
VALUES = {
    **ordering_calls.VALUES,
    **dict.fromkeys(("b", "x2", "y", "values", "other", "where.x", "mean"), OPERANDS),
    **dict.fromkeys(("a_min", "a_max", "min", "max", "fill_value", "prepend", "append"), OPERANDS),
    **dict.fromkeys(("initial", "nan", "posinf", "neginf"), (*NUMBERS, "None", "y.sum()")),
    **dict.fromkeys(("keepdims", "subok", "copy", "returned", "equal_nan", "deg", "optimize"), FLAGS),
    **dict.fromkeys(("axis1", "axis2", "axisa", "axisb", "axisc"), AXIS),
    **dict.fromkeys(("source", "destination"), (*AXIS, "(0, 1)", "(-1, 0)")),
    **dict.fromkeys(("arrays", "tup"), SEQUENCES),
    **dict.fromkeys(("arys", "arrays_and_dtypes"), ("x", "x, y", "y, p, C", "w, x")),
    **dict.fromkeys(("shape", "newshape"), NEW_SHAPES),
    **dict.fromkeys(("offset", "k", "decimals"), OFFSETS),
    **dict.fromkeys(("ddof", "correction"), ("0", "1", "n", "0.5", "p", "7")),
    **dict.fromkeys(("rtol", "atol"), ("0", "0.5", "p", "abs(y)")),
    "axis": [*AXIS, *AXES],
    "dtype": DTYPES,
    "out": ["np.zeros_like(RESULT)"] * 3 + ["t", "np.zeros_like(RESULT, float)", "None", "C", "x"],
    "where": ["m", "m", "x == y", "True", "False", "C > 0", "i"],
    "condition": ["m", "m", "x", "True", "C > 0", "n"],
    "order": ["'C'", "'F'", "'K'", "'A'", "None", "'Z'"],
    "casting": ["'no'", "'equiv'", "'safe'", "'same_kind'", "'unsafe'"],
    "device": ["'cpu'", "None", "x.device", "'gpu'"],
    "signature": ["'dd->d'"],
    "weights": ["y", "abs(y) + 1", "C", "w", "[2, 3, 4]", "None", "m", "abs(x.T) + 1"],
    "ord": ["None", "1", "2", "0", "-1", "3", "0.5", "np.inf", "-np.inf", "'fro'", "'nuc'", "n"],
    "axes": ["None", "(1, 0)", "[2, 0, 1]", "(-2, -1)", "range(x.ndim)", "0"],
    "tensordot.axes": ["0", "1", "2", "n", "(0, 0)", "([0], [-1])", "([0, 1], [0, 1])", "((), ())", "-1"],
    "transpose.*axes": ["", "1, 0", "-2, -1", "(2, 0, 1)", "None", "0", "*range(x.ndim)"],
    "reshape.*shape": [*NEW_SHAPES, "-1, 1", "*x.shape[::-1]", "n, -1", ""],
    "subscripts": ["'...'", "'...i->...'", "'ij->ji'", "'ii->i'", "'...,...'", "'...i,...i'", "'ij,kj'", "'i,j'"],
    "operands": ["x", "x, y", "x, C", "x, p"],
    "multi_dot.arrays": [*SEQUENCES, "[x, y.T, x]", "[x.T, y, x.T, C]", "[x[0], y.T, x, y[0]]", "[x, x.T, x]"],
    "indices": ["i", "i", "i.ravel()", "n", "0", "-1", "[0, -1]", "[]", "m", "9", "i + 4", "y"],
    "indices_or_sections": ["1", "2", "n", "3", "[1]", "[1, 3, 9]", "[3, 1, -1]", "np.array([2])", "[]", "0", "i"],
    "mode": ["'raise'", "'wrap'", "'clip'", "'skip'"],
    "pad.mode": list(map(repr, ["constant", "constant", "edge", "reflect", "symmetric", "wrap", "mean", "median"])),
    "window_shape": ["2", "n", "(2, 1)", "[1] * x.ndim", "(2, 2)", "0", "9"],
    "writeable": ["False", "True"],
    "pad_width": ["1", "n", "(1, 2)", "((0, 1),)", "[(1, 0)] * x.ndim", "0", "-1", "1.5", "np.array([2, 0])"],
    "constant_values": [*NUMBERS, "(1, 2)"],
    "shift": ["1", "-2", "n", "0", "(1, 2)", "11", "i"],
    "repeats": ["2", "0", "n", "[2]", "[1, 0, 2]", "np.arange(x.size) % 3", "-1", "i"],
    "reps": ["2", "n", "(2, 1)", "[1, 2, 1, 2]", "0", "()", "-1"],
    **{f"{name}.a": MATRICES for name in "solve inv cholesky solve_triangular slogdet matrix_power eigh".split()},  # noqa: SIM905
    **dict.fromkeys(
        ("solve.b", "solve_triangular.b"), ("y", "w", "[1, 2, 3]", f"{SQUARE}[:, 1:]", "np.ones((2, 3, 1))")
    ),
    **dict.fromkeys(("upper", "lower", "full_matrices", "compute_uv", "hermitian", "eigvals_only"), FLAGS),
    **dict.fromkeys(("overwrite_a", "overwrite_b", "overwrite_x", "return_rank", "pivoting", "transposed"), ("False",)),
    **dict.fromkeys(("check_finite", "unit_diagonal"), FLAGS),
    **dict.fromkeys(("rcond", "tol", "pinv.rtol", "pinv.atol", "matrix_rank.rtol"), ("None", "1e-3", "0.3", "p / 9")),
    **dict.fromkeys(
        ("plan", "lwork", "driver", "subset_by_index", "subset_by_value", "eigh.b", "eigvalsh.b"), ("None",)
    ),
    **dict.fromkeys(("workers", "type"), ("1",)),
    "return_sign": FLAGS,
    **dict.fromkeys(("polygamma.x", "comb.k"), ("x", "x", "y", "p")),
    **dict.fromkeys(("factorial.n", "comb.N"), ("x", "abs(x) + 3")),
    **dict.fromkeys(("exact", "repetition"), ("False", "True")),
    "extend": ["'zero'", "'complex'"],
    "multigammaln.a": ["x", "abs(x) + 2"],
    "d": ["1", "3", "n", "0"],
    "lstsq.b": ["x[:, 0] ** 2", "x[::-1] + 1", "y"],
    "lapack_driver": ["'gesdd'", "'gesvd'"],
    "assume_a": ["None", "'gen'", "'pos'", "'sym'", "'her'", "'banded'"],
    "trans": ["0", "1", "2", "'T'", "'C'", "'N'"],
    "UPLO": ["'L'", "'U'", "'u'", "'X'"],
    "qr.mode": ["'reduced'", "'complete'", "'r'", "'raw'", "'full'", "'economic'"],
    "cond.p": ["None", "1", "2", "-2", "-1", "np.inf", "'fro'", "'nuc'"],
    "norm": ["None", "'backward'", "'ortho'", "'forward'", "'other'"],
    "s": ["None", "(2, 5)", "[4]", "(-1, 3)", "x.shape", "(0, 1)"],
    **dict.fromkeys(("v", "fp", "test_elements", "a2", "to_end", "to_begin", "stop", "trapezoid.x", "cov.y"), OPERANDS),
    **dict.fromkeys(("rowvar", "bias", "density", "sparse", "increasing", "invert", "assume_unique"), FLAGS),
    **dict.fromkeys(("endpoint", "retstep", "full", "cov"), FLAGS),
    **dict.fromkeys(("left", "right", "dx", "default", "discont", "period", "base"), NUMBERS),
    **dict.fromkeys(("convolve.mode", "correlate.mode"), ("'full'", "'same'", "'valid'", "'other'")),
    **dict.fromkeys(("convolve.a", "correlate.a", "vander.x", "polyadd.a1", "polysub.a1", "polyfit.x"), ROWS),
    **dict.fromkeys(("convolve.v", "correlate.v", "polyadd.a2", "polysub.a2", "polyder.p", "polyint.p"), ROWS),
    **dict.fromkeys(("fweights", "aweights"), ("None", "np.arange(x.shape[-1]) + 1", "abs(x[0]) + 1", "i[0] + 1")),
    **dict.fromkeys(("N", "num", "deg", "polyder.m", "polyint.m"), ("0", "1", "2", "n", "5", "-1")),
    **dict.fromkeys(("new_shape", "dims", "unravel_index.shape"), ("(2, 3)", "7", "(n, 4)", "(3, 0)", "[2, 2, 2]")),
    "polyval.p": [*ROWS, "x", "[1, 0, -2]"],
    "polyval.x": OPERANDS,
    "polyfit.x": ["np.arange(x.size) / 4 + x.ravel() / 99", "w"],
    "polyfit.y": ["x.ravel()", "np.stack([x.ravel(), x.ravel() ** 2], 1)", "w"],
    "polyfit.deg": ["0", "1", "n", "-1"],
    "w": ["None", "abs(x.ravel()) + 1"],
    "angle.deg": FLAGS,
    "varargs": ["", "2", "p", "0.5, 2", "np.arange(len(x)) ** 2", "np.arange(len(x))", "np.float32(3)", "w"],
    "edge_order": ["1", "2", "n", "3"],
    "xi": ["x", "x, y", "x, w, C", "w, p"],
    "indexing": ["'xy'", "'ij'", "'other'"],
    "block.arrays": [*SEQUENCES, "[[x, y], [y, x]]", "[[x], [C]]", "[[x, p]]", "[[[x]], [[y]]]", "[[x], y]"],
    "obj": ["0", "-1", "n", "[0]", "[1, 0, 1]", "slice(None, None, 2)", "np.array([0, -1])", "9", "[]", "i"],
    "condlist": ["[m]", "[m, x != y]", "[m, ~m]", "(C > 0, m)", "m", "[i]"],
    "choicelist": ["[x]", "[x, y]", "[1, x]", "[p, 300]", "[y, C]"],
    "funclist": ["[1, 2]", "[lambda v: v * v, p]", "[abs, np.exp, 3]", "[np.negative]"],
    "args": ["x", "x, y", "y, p, C", "w, x"],
    "piecewise.*args": [""],
    "choose.a": ["i", "i + 1", "m", "n"],
    "choices": ["[x, y, C]", "[1, x, p]", "(x, y)", "w", "x"],
    "xp": ["np.arange(x.size) - 2", "np.arange(x.size) ** 1.5 / 3", "np.sort(w)", "[p]"],
    "interp.period": ["None", "0", "37.3", "-5.77"],  # NumPy's order of points that fall together is arbitrary
    "interp.x": ["x", "y", "p"],
    "interp.fp": ["x.ravel()", "x.ravel()", "w", "[y.sum()]"],
    "bincount.x": ["abs(i.ravel())", "i.ravel()", "m.ravel()", "x"],
    "bincount.weights": ["x.ravel()", "None", "y"],
    "minlength": ["9", "n + 6", "0", "-1"],
    "bins": ["3", "n", "1", "8", "[-1, 0, 0.5, 2]", "np.sort(w)", "w", "'auto'", "0", "(2, 3)"],
    "range": ["None", "(-1, 2)", "(-2.5, p)", "[0, np.float32(1)]", "(1, 1)", "(2, 1)", "(0, abs(y).sum())"],
    "histogram2d.x": ["x.ravel()"],
    "histogram2d.y": ["C.ravel()", "x.ravel()[::-1]", "y"],
    "histogram2d.range": ["None", "[(-1, 2), (0, 1)]", "[None, (-2, p)]"],
    "histogram2d.weights": ["None", "x.ravel()"],
    "unravel_index.indices": ["i + 1", "abs(i) * 5", "i", "x"],
    "multi_index": ["(i + 1, abs(i))", "[i, 1]", "(m, i + 1, 0)"],
    "rollaxis.start": AXIS,
    "rot90.axes": ["(0, 1)", "(-1, 0)", "(1, 2)", "(0, 0)"],
    "kind": ["None"],
    "to": DTYPES,
    "common_type.*arrays": ["x", "x, y"],
    "n": ["0", "1", "2", "n", "6", "-1"],
}
# The keywords that a signature leaves to **kwargs
HIDDEN = {
    "reduce": ["keepdims", "initial", "where"],
    "clip": ["dtype", "where", "casting"],
    "pad": ["constant_values"],
    "einsum": ["dtype", "order", "casting"],
}
UFUNC_KEYWORDS = ["out", "where", "dtype", "casting", "order", "subok", "signature"]

BINARY = ["+", "-", "*", "/", "//", "%", "**", "@", "&", "|", "^", "<<", ">>"]
COMPARISONS = ["<", "<=", ">", ">=", "==", "!="]
KEYS = [
    "0", "-1", "n", "7", ":", "1:", "::-2", "n:", ":n:n", "3:1", "None", "...", "True", "False", "np.True_",
    "np.array(False)", "np.array(1)", "np.int8(0)", "[0, -1]", "(0, 1)", "[[0], [1]]", "[]", "[n, 0]", "range(2)",
    "np.arange(2)", "i", "i.ravel()[:2]", "i.sum() * 0", "C > 0", "[True, False, True]", "[[True] * 3] * 3", "m",
    "1.0", "p", "'a'", "[0.5]", "p:", "i.sum():",
]  # fmt: skip
OTHER_SYNTAX = [
    "-x", "+x", "~x", "abs(x)", "len(x)", "list(x)", "round(x.sum(), 1)", "round(x)", "1 in x", "x.shape", "x.ndim",
    "x.size", "x.itemsize", "x.nbytes", "x.dtype == y.dtype", "x == 'a'", "x != None", "x == object()",
    "np.r_[x, y]", "np.r_[0, x.ravel(), p, 1:3]", "np.r_[x.sum(), w, n]", "np.c_[x, y]", "np.c_[x.ravel(), C.ravel()]",
    "x[np.where(m)].sum()", "x[..., np.flatnonzero(m[0])].sum(-1)", "np.nonzero(x)[-1].sum()", "y[np.nonzero(m)].sum()",
    "x[np.where(m)[::-1]].sum()", "(x[np.where(m)[0] + 1]).sum()", "x[np.ix_(i[0], i[1])]",
    "x.__array_namespace__().square(x)", "sum(x)", "i.sum() * [1]", "x < 2**70", "abs(x) + 2**70", "i + 2**63",
]  # fmt: skip


@dataclass
class Case:
    call: str
    arguments: tuple
    concrete: np.ndarray
    before: str = "pass"
    after: str = "pass"

    def function(self, result="r, t"):
        """`t` is made only for a call that uses it."""
        used = any(word == "t" for word in _words(f"{self.before} {self.call} {self.after}"))
        temporary = "x.copy()" if used else "None"
        body = f"t = {temporary}; {self.before}; r = ({self.call}); {self.after}; return {result}"
        names = {"np": np, "scipy": scipy, "C": self.concrete.copy(), "outline": outline, "cleared": cleared}
        exec(compile(f"def f({ARGUMENTS}): {body}", FILE, "exec"), names)
        return names["f"]

    def __str__(self):
        x, y = (f"{type(a).__name__} {a.dtype}{list(a.shape)}" for a in self.arguments[:2])
        return f"{self.before}; {self.call}; {self.after}  with x {x}, y {y}, n, p = {self.arguments[4:6]}"


def _words(text):
    return "".join(c if c.isalnum() or c == "_" else " " for c in text).split()


def _pick(random, items):
    return items[random.integers(len(items))]


def _array(random, shape, dtype, is_special):
    """Eighths, on which half types round as wider ones do."""
    if dtype.kind == "c":
        array = np.empty(shape, dtype)
        array.real, array.imag = (_array(random, shape, array.real.dtype, is_special) for _ in range(2))
        return array
    if dtype.kind in "biu":
        ends = [0, 1] if dtype.kind == "b" else [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 100]
        usual = random.integers(-4 if dtype.kind == "i" else 0, 2 if dtype.kind == "b" else 6, shape)
    else:
        ends, usual = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0], random.integers(-20, 21, shape) / 8
    rare = random.choice(np.array(ends, dtype), shape)
    return np.where(random.random(shape) < 0.3 * is_special, rare, np.asarray(usual).astype(dtype))


def draw(random, call, dtype, **statements):
    shape, is_special = _pick(random, SHAPES), random.random() < 0.3
    is_special &= not FACTORISES.search(call)  # LAPACK may fail on an infinity, or never return
    other = _pick(random, [shape] * 5 + [shape[1:], shape[::-1], (), _pick(random, SHAPES)])
    x = _array(random, shape, dtype, is_special)
    y = _array(random, other, _pick(random, [dtype, _pick(random, TYPES)]), is_special)
    x = x[()] if random.random() < 0.5 else x  # a scalar, if it has no axes
    m, i = np.asarray(random.random(shape) < 0.6), np.asarray(random.integers(-1, 2, shape))
    numbers = _pick(random, [1, 2]), _pick(random, [1.5, -0.25]), [1.0, 2.5, -3.0]
    return Case(call, (x, y, m, i, *numbers), _array(random, shape, _pick(random, TYPES[:-1]), False), **statements)


def _with_out(template, arguments):
    """RESULT stands for the same call without `out`."""
    plain = [text for text in arguments if "RESULT" not in text and not text.startswith("where=")]
    return template.format(", ".join(arguments)).replace("RESULT", template.format(", ".join(plain)))


def _function_call(random, function, signature, number):
    """The number of the call chooses one optional parameter, and chance chooses further ones."""
    name, is_member = function.__name__, hasattr(function, "__objclass__")
    first = _pick(random, ["x"] * 12 + ([] if is_member else ["w", "p"]))
    if is_member and not callable(function):
        return f"x.{name}"
    parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    parameters += [inspect.Parameter(k, inspect.Parameter.KEYWORD_ONLY, default=None) for k in HIDDEN.get(name, ())]
    optional = [p.name for p in parameters if p.default is not p.empty and name != "where"]
    focus, arguments, in_order = [*optional, None][number % (len(optional) + 1)], [], True
    for position, p in enumerate(parameters):
        if p.name in optional and p.name != focus and random.random() > (0.5 if p.name == "axis" else 0.12):
            in_order = False
            continue
        star = "*" if p.kind is p.VAR_POSITIONAL else ""
        values = VALUES.get(f"{name}.{star}{p.name}") or VALUES.get(p.name)
        is_own = f"{name}.{p.name}" in VALUES or (values and p.name not in ("x", "v", "y", "m"))
        text = _pick(random, values) if position or is_own else first
        in_order = in_order and p.kind is not p.KEYWORD_ONLY and p.name != "out"
        in_order = in_order and (p.name not in optional or random.random() < 0.5)
        arguments += [text if in_order else f"{p.name}={text}"] if text else []
    if is_member:
        return _with_out(f"{ordering_calls.RECEIVERS.get(name, 'x')}.{name}({{}})", arguments[1:])
    return _with_out(label(function) + "({})", arguments)


def _ufunc_call(random, ufunc, name, number):
    arguments = ["x", _pick(random, OPERANDS)][: ufunc.nin] if random.random() < 0.9 else ["p", "n"][: ufunc.nin]
    arguments = arguments[::-1] if random.random() < 0.3 else arguments
    keywords = UFUNC_KEYWORDS + ["axis", "axes", "keepdims"] * bool(ufunc.signature)
    if name.startswith("scipy"):  # SciPy 1.17's own xlogy corrupts the heap when it is given a mask
        keywords.remove("where")
    chosen = [keywords[number // 3 % len(keywords)]] if number % 3 == 2 else []
    chosen += {"where": ["out"], "casting": [_pick(random, ["out", "dtype"])]}.get("".join(chosen), [])
    return _with_out(name + "({})", arguments + [f"{k}={_pick(random, VALUES[k])}" for k in chosen])


def label(function):
    return dispatch._name(function)


def _makers():
    """For each thing that we accept, a function from a generator and a number to a call and further statements."""
    ufuncs.enter_scipy()
    for ufunc in ufuncs.UFUNCS:
        for name in [label(ufunc), f"{label(ufunc)}.outer"][: 2 if ufunc.nin == 2 and not ufunc.signature else 1]:
            yield name, lambda r, k, ufunc=ufunc, name=name: (_ufunc_call(r, ufunc, name, k), {})
    signatures = {function: rule.signature for function, rule in dispatch.functions().items()}
    signatures[np.can_cast] = inspect.signature(lambda from_, to, casting="safe": None)
    signatures[np.result_type] = inspect.signature(lambda *arrays_and_dtypes: None)
    for function in [*dispatch.functions(), *sorted(dispatch.QUERIES, key=label)]:
        signature = signatures.get(function) or inspect.signature(function)
        yield label(function), lambda r, k, f=function, s=signature: (_function_call(r, f, s, k), {})
    for symbol in BINARY + COMPARISONS:
        yield f"x {symbol} y", lambda r, k, symbol=symbol: (f"x {symbol} ({_pick(r, OPERANDS)})", {})
        yield f"y {symbol} x", lambda r, k, symbol=symbol: (f"({_pick(r, OPERANDS)}) {symbol} x", {})
    for symbol in BINARY:
        yield f"x {symbol}= y", lambda r, k, s=symbol: ("u", {"before": f"u = t; u {s}= {_pick(r, OPERANDS)}"})
    for key in ("np.where(m)", "np.nonzero(y)", "np.flatnonzero(m[..., 0]), 0"):
        yield f"x[{key}] *= y", lambda r, k, key=key: ("t", {"before": f"t[{key}] *= {_pick(r, NUMBERS)}"})
    yield "divmod", lambda r, k: (f"divmod(x, {_pick(r, OPERANDS)})", {})
    for count in (1, 2, 3, 4):
        for variant in "abcd":
            yield f"{count} indices {variant}", lambda r, k, n=count: (f"x[{', '.join(r.choice(KEYS, n))}]", {})
    for text in OTHER_SYNTAX:
        yield text, lambda r, k, text=text: (text, {})


MAKERS = dict(_makers())


def cases(name, count, seed=0):
    """Every type comes up once in each run of as many cases as there are types."""
    random = np.random.default_rng([seed, zlib.crc32(name.encode())])
    start = random.integers(1000)
    for number in range(start, start + count):
        if not (number - start) % len(TYPES):
            order = random.permutation(len(TYPES))
        call, statements = MAKERS[name](random, number)
        yield draw(random, call, TYPES[order[(number - start) % len(TYPES)]], **statements)


def cleared(result):
    """Writes to each array in place."""
    for leaf in trees.flatten(result)[0]:
        if isinstance(leaf, np.ndarray):
            leaf *= False


def aliasing(case, target):
    """The call on a temporary, followed by a write to that or to the result."""
    call = "".join(_renamed(case.call))
    return Case(call, case.arguments, case.concrete, case.before, f"cleared({target})")


def _renamed(text):
    for before, c, after in zip(" " + text, text, text[1:] + " ", strict=False):
        yield "t" if c == "x" and not (before + after).replace("_", "a").strip(" ,()[].+-*~:").isalpha() else c


def outline(result):
    """All that is known about a result while tracing, as text."""
    leaves, structure = trees.flatten(list(result) if isinstance(result, list) else result)  # it may be a traced list
    kinds = [
        (isinstance(x, np.ndarray), x.shape, x.dtype.name) if isinstance(x, np.ndarray | np.generic) else x.__class__
        for x in leaves
    ]
    return f"{kinds} in {structure}"


def _attempt(function, *arguments):
    """The result or the error, and whether NumPy cast a number to an integer type that has no such value."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = function(*[a.copy() if isinstance(a, np.ndarray | list) else a for a in arguments])
        except Exception as error:
            result = error
    return result, any("invalid value encountered in cast" in str(warning.message) for warning in caught)


def _epsilon(dtype):
    return 0 if dtype.kind in "biuUO" else float(ml_dtypes.finfo(dtype).eps)


def _are_close(ours, theirs, epsilon):
    if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
        return False
    if not _epsilon(theirs.dtype):
        return np.array_equal(ours, theirs)
    ours, theirs = (a.astype(complex if a.dtype.kind == "c" else float) for a in (ours, theirs))
    finite = np.isfinite(theirs)
    if theirs.dtype.kind == "c":  # NumPy's complex infinities and NaNs depend on the processor and the C library
        ours, theirs = np.where(np.isfinite(ours), ours, np.nan), np.where(finite, theirs, np.nan)
    scale = max(np.abs(theirs[finite]).max(initial=0), 4)
    return np.allclose(ours, theirs, rtol=16 * epsilon, atol=4 * epsilon * scale, equal_nan=True)


def _verdict(found, expected):
    """The outcome if either side raised."""
    if isinstance(found, TraceError):
        places = [FILE, __file__] if "a += b" in str(found) else [FILE]  # `cleared` and its caller are users too
        return "refused" if any(f"at {place}:" in str(found) for place in places) else f"obscure: no line in {found}"
    if not isinstance(found, Exception):
        return f"wrong: NumPy raises {expected!r}" if isinstance(expected, Exception) else None
    is_ours = any(name in str(found) for name in ("Traced", "Node", "_StandIn", "opwright."))
    return "both raise" if isinstance(expected, Exception) and not is_ours else f"obscure: {found!r}"


def judge_types(case):
    """As `judge`, with no kernel to compile."""
    function = case.function("outline(r)")
    expected, found = (_attempt(f, *case.arguments)[0] for f in (function, ow.op(function)))
    return _verdict(found, expected) or ("agree" if found == expected else f"wrong: {found}, not {expected}")


def judge(case):
    """ "agree", "refused", "both raise", or what is wrong or obscure."""
    expected, is_undefined = _attempt(case.function("r, t, outline(r)"), *case.arguments)
    found, _ = _attempt(ow.op(case.function("r, t, outline(r)")), *case.arguments)
    if verdict := _verdict(found, expected):
        return verdict
    if found[2] != expected[2]:
        return f"wrong: {found[2]}, not {expected[2]}"
    pairs = [
        tuple(map(np.asarray, pair)) for pair in zip(*[trees.flatten(r)[0] for r in (found, expected)], strict=True)
    ]
    types = [a.dtype for a in (*case.arguments[:2], *[theirs for _, theirs in pairs])]
    if "out=" in case.call and any(a.dtype.itemsize == 1 for a in (*case.arguments[:2], case.concrete)):
        types.append(np.dtype(np.float16))  # in which NumPy computes a floating function of bytes
    types += [np.dtype(name) for name in ("float16", "float32") if name in case.call]
    types += [np.dtype(np.float32)] * ("scipy.linalg.det" in case.call)  # in which SciPy factorises small integers
    if (
        is_undefined
        or "empty_like" in case.call
        or all(_are_close(ours, theirs, max(map(_epsilon, types))) for ours, theirs in pairs)
    ):
        return "agree"
    return f"wrong: {found[:2]}, not {expected[:2]} from {case.arguments[:2]}"


def judge_gradient(case, random):
    """Against central differences in a random direction, where the function is smooth."""
    dtype = complex if case.arguments[0].dtype.kind == "c" else float

    def noise(shape, dtype=dtype):
        parts = random.normal(size=(2, *shape))
        return np.asarray(parts[0] + 1j * parts[1] if dtype is complex else parts[0])

    point, direction = ([noise(a.shape) for a in case.arguments[:2]] for _ in range(2))
    plain = case.function("r")

    def smooth_parts(x, y):
        leaves = trees.flatten(plain(x, y, *case.arguments[2:]))[0]
        return [leaf for leaf in leaves if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "fcV"]

    def at(step):
        return _attempt(smooth_parts, *[np.asarray(a + step * d) for a, d in zip(point, direction, strict=True)])[0]

    results = at(0)
    if isinstance(results, Exception) or not results or any(r.dtype.char not in "dD" for r in results):
        return "not smooth"
    if any((abs(r) > 1e6).any() for r in results):  # a difference would be lost in the rounding
        return "not smooth"
    weights = [noise(r.shape, complex if r.dtype.kind == "c" else float) for r in results]

    def loss(step):
        return sum(np.vdot(weight, r).real for weight, r in zip(weights, at(step), strict=True))

    with np.errstate(all="ignore"):
        slope, rougher = ((loss(h) - loss(-h)) / (2 * h) for h in (1e-6, 1e-5))
    if (
        not np.isfinite(slope)
        or not np.isclose(slope, rougher, 1e-6, 1e-6)
        or ARBITRARY.search(case.call)
        or {"float16", "empty_like"} & {*_words(case.call)}
    ):
        return "not smooth"
    found, _ = _attempt(lambda x, y: ow.vjp(smooth_parts, x, y)[1](weights), *point)
    if verdict := _verdict(found, results):
        return verdict
    ours = sum(np.vdot(gradient, d).real for gradient, d in zip(found, direction, strict=True))
    return "agree" if np.isclose(ours, slope, 1e-5, 1e-5) else f"wrong: the slope is {ours}, not {slope}"
