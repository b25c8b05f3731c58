"""The format of saved graphs, which every later release must read. `test_torch_compile.py` runs whole programs."""

import importlib
import json
import pkgutil
import zipfile

import numpy as np
import processes
import pytest
from stored_samples import FOLDER, NAMES, graph, operand, program, samples

import opwright as ow
from opwright import dtypes
from opwright.ir.accumulator import Accumulator
from opwright.ir.elementwise import Elementwise
from opwright.ir.kinds import External
from opwright.ir.node import Node
from opwright.ir.reducer import Reducer
from opwright.stored import Program, reading, vocabulary, writing
from opwright.symbolic import expressions

SAMPLES = {f"{sample['node']['kind']}-{sample['node']['op']}": sample for sample in samples()}
# The names besides those of the samples. Add to these, and never take one out.
OTHER_NAMES = [
    (
        reading.KINDS,
        "constant empty iota map reshape view scatter reduce cumulate sort argsort top search "
        "product loop cond routine",
    ),
    (
        expressions.OPS,
        "add subtract multiply divide floor_divide remainder power minimum maximum less less_equal equal floor",
    ),
    (
        vocabulary.ROUTINES,
        "solve inv det slogdet eig svdvals expm residuals inverse_or_nan adjugate eigh eigvalsh solve_triangular fft "
        "ifft rfft irfft cholesky svd qr lstsq",
    ),
    (vocabulary.LIBRARIES, "numpy scipy torch"),
    (
        vocabulary.ERRORS,
        "LinAlgError RangeError IndexError ZeroDivisionError ValueError TypeError AssertionError RuntimeError",
    ),
    (
        dtypes.BY_NAME,
        "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64 complex128",
    ),
]


def modules_in(*packages):
    paths = {package: importlib.import_module(f"opwright.{package}").__path__ for package in packages}
    names = [m.name for package, path in paths.items() for m in pkgutil.walk_packages(path, f"opwright.{package}.")]
    return list(map(importlib.import_module, names))


def test_no_stored_name_disappears_and_each_has_a_sample():
    """If a name is new, run `stored_samples.py`."""
    assert set(SAMPLES) == {f"{kind}-{name}" for kind, names in NAMES.items() for name in names}
    for table, names in OTHER_NAMES:
        assert set(table) == set(names.split())
    for sample in SAMPLES.values():
        types = [result[0] for result in sample["results"]]
        program(sample["node"], sample["operands"], types).validate([[4]] * len(sample["operands"]))


@pytest.mark.sampled(10)
@pytest.mark.parametrize("name", SAMPLES)
def test_a_stored_name_keeps_its_meaning(name):
    node, operands, results = SAMPLES[name].values()
    found = program(node, operands, [dtype for dtype, *_ in results])(*map(operand, operands, range(len(operands))))
    for y, (dtype, *texts) in zip(found, results, strict=True):
        if y.dtype.kind in "fc":
            np.testing.assert_allclose(y, list(map(complex, texts)), rtol=1e-13, atol=1e-15)
        else:
            assert (y.dtype, list(map(repr, y.tolist()))) == (dtype, texts)


def records_in(thing):
    """Among the values of a module, and in its tables."""
    if type(thing) in (Elementwise, Reducer, Accumulator):
        yield from filter(None, [thing, getattr(thing, "on_complex", None)])
    elif isinstance(thing, dict | tuple | list):
        for item in thing.values() if isinstance(thing, dict) else thing:
            yield from records_in(item)


def print_unnamed_records():
    """It needs a new process, since the tables also keep the records that passes have made."""
    from test_stored_graphs import modules_in, records_in, writing

    modules = [*modules_in("ops", "ir"), ow.random]
    values = [thing for module in modules for name, thing in vars(module).items() if not name.startswith("__")]
    print(*[record.name for record in records_in(values) if record not in writing.NAMES])


def test_each_op_and_reducer_has_a_stored_name():
    """A new one needs a line in `stored/vocabulary.py`, unless only a pass makes it."""
    unnamed = set(processes.run(print_unnamed_records).split())
    assert unnamed == {"products", "times", "repeated_low", "nextafter"}  # The last one is named by its type.


def test_each_routine_has_a_stored_name():
    for library in vocabulary.LIBRARIES:
        assert importlib.import_module(f"opwright.interop.{library}_routines").ROUTINES.keys() <= {*vocabulary.ROUTINES}


def test_each_kind_of_node_is_stored_or_refused():
    """A new one needs a function in `stored/writing.py` and `stored/reading.py`, unless only a pass makes it."""

    def below(kind):
        return [each for sub in kind.__subclasses__() for each in (sub, *below(sub))]

    modules_in("ir")
    own = [kind for kind in below(Node) if kind.__module__.startswith("opwright.") and not issubclass(kind, External)]
    abstract, of_passes = {"Compound", "Rowwise", "Results"}, {"Recurrence"}
    implicit = {"Input", "Derived", "State", "Item"}
    assert {kind.__name__ for kind in own if kind not in writing.KINDS} == abstract | of_passes | implicit


def saved_text():
    with zipfile.ZipFile(FOLDER / "version_1.pt2") as archive:
        model = json.loads(archive.read("version_1/models/model.json"))
    (call,) = [node for node in model["graph_module"]["graph"]["nodes"] if "opwright" in node["target"]]
    return call["inputs"][1]["arg"]["as_string"]


def test_the_saved_file_has_every_kind_of_node():
    text = saved_text()
    assert json.loads(text)["version"] == 1
    assert [kind for kind in OTHER_NAMES[0][1].split() if f'"kind":"{kind}"' not in text] == []


def with_node(dtype="float64", **node):
    return graph([("float64", 4), ("int64", 4)], [node], [(dtype, 4)])


def run(data):
    return Program(data if type(data) is str else json.dumps(data))(np.arange(4.0), np.array([3, -7, 1 << 40, 1]))


EXP = {"kind": "map", "op": "exp", "type": "float64", "shape": [4], "args": [0]}
FOURIER = {"kind": "routine", "library": "numpy", "op": "fft", "results": [{"type": "complex128", "shape": [4]}]}
MALFORMED = [
    ("not a stored graph", "import os"),
    ("not a stored graph", "[" * 100_000),
    ("another format", with_node(**EXP) | {"format": "other"}),
    ("has version 2.*upgrade", with_node(**EXP) | {"version": 2}),
    ("the field 'cases' is missing", {k: v for k, v in with_node(**EXP).items() if k != "cases"}),
    ("each axis once", with_node(**EXP) | {"outputs": [{"type": "float64", "shape": [4], "order": [1]}]}),
    (r"saved for float32\[4\]", with_node(**EXP) | {"inputs": [{"type": "float32", "shape": [4]}]}),
    ("knows no kind of node 'call'", with_node(**EXP | {"kind": "call"})),
    ("knows no op 'exit", with_node(**EXP | {"op": "exit(1)"})),
    ("knows no type", with_node(**EXP | {"type": "object"})),
    ("knows no op 'eval' on sizes", with_node(**EXP | {"shape": [["eval", 0, 0]]})),
    ("too large", with_node(**EXP | {"shape": [1 << 70]})),
    ("not one of the 2 places", with_node(**EXP | {"args": [2]})),
    ("not one of the 2 places", with_node(**EXP | {"args": [-1]})),
    ("exp cannot make float64 of int64", with_node(**EXP | {"args": [1]})),
    ("does not broadcast", with_node(**EXP | {"shape": [5]})),
    ("not as declared", with_node("float32", **EXP)),
    ("out of range", with_node(kind="view", shape=[4], picks=[[1, 0, 1]], args=[0])),
    ("out of range", with_node(kind="scatter", op="set", picks=[[0, 0, 2]], args=[0, 0])),
    ("another number of elements", with_node(kind="reshape", shape=[8], args=[0])),
    ("any cannot take float64", with_node(kind="reduce", op="any", axes=[0], args=[0])),
    ("at least k elements", with_node(kind="top", axis=0, descending=True, k=5, args=[0, 1])),
    ("int8 cannot hold", with_node(kind="constant", type="int8", shape=[4], value=300)),
    ("knows no library", with_node(**FOURIER | {"library": "os"}, options={}, args=[0])),
    ("takes the options", with_node(**FOURIER, options={"out": 1}, args=[0])),
]


@pytest.mark.parametrize(("message", "data"), MALFORMED, ids=range(len(MALFORMED)))
def test_malformed_data_is_refused(message, data):
    with pytest.raises(ValueError, match=message):
        run(data)


def test_a_stored_index_is_never_trusted():
    assert run(with_node(kind="view", shape=[4], picks=["index"], args=[0, 1]))[0].tolist() == [3, 0, 0, 1]


def test_the_results_of_a_stored_routine_are_checked():
    with pytest.raises(TypeError, match=r"returned complex128 of shape \(3,\)"):
        run(with_node("complex128", **FOURIER | {"op": "rfft"}, options={"axes": [-1], "power": 0}, args=[0]))


def test_text_from_a_file_reaches_no_generated_code(traces):
    run(with_node(**EXP) | {"name": '"); abort(); //'})
    assert traces == ["stored graph"]


def test_a_damaged_file_raises_only_value_errors():
    text, random = saved_text(), np.random.default_rng(0)
    digits = [position for position, letter in enumerate(text) if letter.isdigit()]
    refused = 0
    for position in random.choice(digits[: len(digits) // 2], 60):
        try:
            Program(f"{text[:position]}{random.integers(10)}{text[position + 1 :]}").validate(
                [[7, 3], [2], [3, 3], [1, 1]]
            )
        except ValueError:
            refused += 1
    assert 0 < refused < 60
