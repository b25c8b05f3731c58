"""A device for Opwright that lives in its own memory, and interprets kernels with NumPy. Copy it to start yours.

It has no float64, so that it also shows the fallback to the CPU.
"""

import functools

import numpy as np

import opwright as ow
from opwright import dtypes, plugin


class Memory:
    def __init__(self, size):
        self.bytes = np.zeros(size, np.uint8)


class ToyArray:
    __opwright_device__ = None  # set by `devices`

    def __init__(self, view):
        self.view, self.shape, self.dtype = view, view.shape, dtypes.BY_NAME[view.dtype].numpy


def _fma(a, b, c):
    """The product is exact in float64. An inexact sum is made odd, so that rounding it again is harmless."""
    product, addend = np.multiply(a, b, dtype=np.float64), np.asarray(c, np.float64)
    total = np.asarray(product + addend)
    part = total - product
    error = (product - (total - part)) + (addend - part)
    must_move = (error != 0) & np.isfinite(total) & (total.view(np.int64) % 2 == 0)
    return np.where(must_move, np.nextafter(total, np.copysign(np.inf, error)), total)


def _divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_FUNCTIONS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _divide, "fma": _fma, "neg": np.negative,
    "abs": np.abs, "sqrt": np.sqrt, "floor": np.floor, "rint": np.rint, "copysign": np.copysign, "and": np.bitwise_and,
    "or": np.bitwise_or, "xor": np.bitwise_xor, "shl": np.left_shift, "shr": np.right_shift, "lt": np.less,
    "le": np.less_equal, "eq": np.equal, "select": np.where, "convert": np.asarray,
}  # fmt: skip


def _evaluate(program, arguments, read=None):
    """Runs a program at all points at once."""
    values = []
    for op, name, operands, attribute in program.instructions:
        dtype, args = dtypes.BY_NAME[name].numpy, [values[operand] for operand in operands]
        if op in ("constant", "argument"):
            value = np.asarray(attribute if op == "constant" else arguments[attribute], dtype)
        elif op in ("load", "position"):
            value = read(attribute, args)
        elif op == "bitcast":
            value = args[0].view(dtype)
        elif op == "lookup":
            value = np.array(attribute, dtype)[args[0].astype(np.int64) % len(attribute)]
        else:
            value = _FUNCTIONS[op](*args)
        values.append(np.asarray(value).astype(dtype, copy=False))
    return [values[result] for result in program.results]


def _merge_runs(merge, keys, states):
    """Combines the states that have equal keys, by pairs of neighbours."""
    order = np.argsort(keys, kind="stable")
    keys, states = keys[order], [state[order] for state in states]
    while (same := keys[1:] == keys[:-1]).any():
        ranks = np.arange(len(keys)) - np.searchsorted(keys, keys)
        firsts = np.flatnonzero(same & (ranks[:-1] % 2 == 0))
        merged = _evaluate(merge, [state[firsts + side] for side in (0, 1) for state in states])
        for state, new in zip(states, merged, strict=True):
            state[firsts] = new
        keys, states = keys[ranks % 2 == 0], [state[ranks % 2 == 0] for state in states]
    return keys, states


def _run(kernel, buffers, numbers):
    point = np.indices(kernel.extents, sparse=True)

    def distances(access, indices=()):
        steps = zip((*point, *indices), (*access.strides, *access.indirect), strict=True)
        return np.asarray(access.offset + sum(index * stride for index, stride in steps if stride))

    def elements(access, distance):
        """The buffer as an array of the access's type, and positions in it."""
        (memory, start), dtype = buffers[access.buffer], dtypes.BY_NAME[access.dtype].numpy
        return memory.bytes.view(dtype), (start + distance) // dtype.itemsize

    def read(which, indices):
        access = kernel.reads[which]
        if access.buffer is None:
            return distances(access, indices)
        array, positions = elements(access, distances(access, indices))
        return array[positions]

    def everywhere(values):
        return np.broadcast_to(values, kernel.extents).ravel()

    results = [*map(everywhere, _evaluate(kernel.body, numbers, read))]
    if kernel.kind == "require":
        return results[0].any()
    if kernel.kind == "scatter":
        indices = [index.reshape(kernel.extents) for index in results[1:]]
        array, positions = elements(kernel.writes[0], everywhere(distances(kernel.writes[0], indices)))
        kept = np.min(results[1:], axis=0) >= 0
        positions, (totals,) = _merge_runs(kernel.merge, positions[kept], [results[0][kept]])
        array[positions] = _evaluate(kernel.merge, [array[positions], totals])[0]
        return False
    chosen = slice(None)
    if kernel.kind == "reduce":
        outputs = everywhere(distances(kernel.writes[0]))
        chosen, results = np.unique(outputs, return_index=True)[1], _merge_runs(kernel.merge, outputs, results)[1]
    for write, result in zip(kernel.writes, results, strict=True):
        array, positions = elements(write, everywhere(distances(write))[chosen])
        array[positions] = result
    return False


class ToyDevice:
    version = 1
    capabilities = plugin.Capabilities(dtypes=[dtype for dtype in dtypes.ALL if dtype is not dtypes.FLOAT64])
    allocate, array = Memory, ToyArray

    def view(self, array):
        return array.view

    def write(self, memory, data):
        memory.bytes[:] = np.frombuffer(data, np.uint8)

    def read(self, memory, offset, size):
        return memory.bytes[offset : offset + size].tobytes()

    def compile(self, kernel):
        return np.errstate(all="ignore")(functools.partial(_run, kernel))

    def synchronize(self):
        """Every kernel has finished when it returns."""


def _tuned_negative(x):
    """A hand-tuned kernel: it flips the sign bits of a packed float32 array."""
    memory = Memory(x.dtype.itemsize * int(np.prod(x.shape)))
    memory.bytes[:] = x.view.memory.bytes[x.view.offset :][: memory.bytes.size]
    memory.bytes.view(np.uint32)[:] ^= 1 << 31
    return ToyArray(x.view._replace(memory=memory, offset=0))


def devices():
    """The entry point. It is called once."""
    ToyArray.__opwright_device__ = ToyDevice()
    ow.register_kernel("negative", backend="toy", dtypes="float32", layout="contiguous")(_tuned_negative)
    return [ToyArray.__opwright_device__]
