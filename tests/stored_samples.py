"""What the files in `stored/` hold. Run this file to add a sample for each new name; it never changes an old one."""

import contextlib
import itertools
import json
import pathlib

import numpy as np

from opwright import dtypes
from opwright.ir import context
from opwright.ir.kinds import Input
from opwright.stored import Program, vocabulary
from opwright.stored.reading import Reader

FOLDER = pathlib.Path(__file__).with_name("stored")
SAMPLES = FOLDER / "ops.jsonl"
_FAMILIES = (vocabulary.CONVERSIONS, vocabulary.BY_TYPE, vocabulary.SAMPLERS, vocabulary.BY_ORDER)
NAMES = {
    "map": [*vocabulary.MAPS, *itertools.chain(*_FAMILIES)],
    "reduce": list(vocabulary.REDUCERS),
    "cumulate": list(vocabulary.ACCUMULATORS),
}
_FIELDS = {"map": {"shape": [4]}, "reduce": {"axes": [0]}, "cumulate": {"axis": 0, "reverse": False}}
_TYPES = {"f": "float64", "r": "float64", "b": "bool", "w": "uint32", "c": "complex128"} | dict.fromkeys("ile", "int64")


def samples():
    """Each has a node, the types of its operands, and the results that they gave when the name was added."""
    return list(map(json.loads, SAMPLES.read_text().splitlines()))


def graph(inputs, nodes, outputs):
    """The data for arrays of one axis, given as pairs of a type and a length. The last arrays are the results."""
    count = len(inputs) + len(nodes) - 1
    case = {"conditions": [], "nodes": nodes, "outputs": list(range(count, count + len(outputs))), "checks": []}
    return {
        "format": "opwright.graph",
        "version": 1,
        "name": "sample",
        "inputs": [{"type": dtype, "shape": [n]} for dtype, n in inputs],
        "outputs": [{"type": dtype, "shape": [n], "order": [0]} for dtype, n in outputs],
        "cases": [case],
    }


def program(node, operands, results):
    outputs = [(dtype, 1 if node["kind"] == "reduce" else 4) for dtype in results]
    return Program(json.dumps(graph([(dtype, 4) for dtype in operands], [node], outputs)))


def operand(dtype, position):
    values = {"f": [0.5, 2, -0.25, 4], "c": [0.5 + 1j, 2, -0.25j, 4 - 2j], "b": [1, 0, 0, 1]}
    return np.roll(np.array(values.get(np.dtype(dtype).kind, [1, 3, 2, 5]), dtype), position)


def _new_sample(kind, name):
    tables = {"map": (vocabulary.MAPS, *_FAMILIES[1:]), "reduce": [vocabulary.REDUCERS]}
    words = [table[name] for table in tables.get(kind, [vocabulary.ACCUMULATORS]) if name in table]
    signatures = words[0].signature if words and words[0].signature else "f ff fff ffff bff bf l ll b bb c"
    fields = {"kind": kind, "op": name, **_FIELDS[kind], **({"order": 2} if name in vocabulary.BY_ORDER else {})}
    results = ["float16"] if name == "astype" else ["float64", "bool", "int64", "int32", "uint32", "complex128"]
    for letters, result in itertools.product(signatures.split(), results):
        operands = [_TYPES[letter] for letter in letters]
        node = {**fields, **({"type": result} if kind == "map" else {}), "args": list(range(len(operands)))}
        with (
            contextlib.suppress(Exception),
            context.building(),
        ):
            inputs = [Input((4,), dtypes.BY_NAME[dtype], position) for position, dtype in enumerate(operands)]
            types = [y.dtype.name for y in Reader([]).arrays([node], inputs)[len(inputs) :]]
            break
    else:
        raise LookupError(f"no operands suit {name}")
    found = program(node, operands, types)(*map(operand, operands, range(len(operands))))
    return {"node": node, "operands": operands, "results": [[y.dtype.name, *map(repr, y.tolist())] for y in found]}


if __name__ == "__main__":
    known = {(sample["node"]["kind"], sample["node"]["op"]) for sample in samples()}
    with SAMPLES.open("a") as file:
        for pair in [(kind, name) for kind in NAMES for name in NAMES[kind] if (kind, name) not in known]:
            print(json.dumps(_new_sample(*pair), separators=(",", ":")), file=file)
