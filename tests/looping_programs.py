"""Random programs with plain loops, as source that runs on NumPy's arrays and on PyTorch's tensors alike."""

import math
import random
import re

import numpy as np

ROWS = 16
VECTORS = ("a", "b", "c")
_START = """
def program(x, w, Y, rate):
    a, b, c, s, k, z = {a}, {b}, {c}, {s}, 0, 0.5
    Z, out, pair = xp.zeros_like(x), {out}, {{"v": w * 1}}
    row, t = w * 1, 0
    table = [0.25 * n for n in range(ROWS)]
"""


class Writer:
    """Every product and function reads copies, since PyTorch cannot differentiate past a write to what it has saved.

    A `regular` program has only statements that leave its steps alike, so each of its loops must be rolled.
    """

    def __init__(self, seed, regular, is_ragged):
        self.is_ragged = is_ragged  # whether the length of a slice may follow a counter, which rolls only in NumPy code
        self.random, self.regular, self.lines, self.counters = random.Random(seed), regular, [], []
        self.written = self.pick(VECTORS)  # in a regular program, the only vector that is changed in place

    def pick(self, *choices):
        return self.random.choice(choices[0] if len(choices) == 1 else choices)

    def allowed(self, forms):
        return [form for form in forms if self.is_ragged or not re.search(r"\[(1 )?: ?[tu]|[tu]( \+ 1 )?:[],]", form)]

    def index(self):
        """The counters go from 2 to ROWS - 3."""
        counter = self.pick(self.counters)
        forms = [counter] * 3 + [f"{counter} - 1", f"{counter} - 2", f"{counter} + 1", f"ROWS - {counter}", "0"]
        return self.pick([*forms, f"-{counter}", f"{counter} // 2", f"{counter} % 5", "k % ROWS"])

    def number(self):
        t = self.pick(self.counters)
        return self.pick(f"0.01 * {t}", f"math.sin({t} * 0.3)", f"0.9 ** {t}", f"table[{t}]", "z", "rate", "0.01 * k")

    def vector(self, depth=2):
        if depth:
            a, b = self.vector(depth - 1), self.vector(self.random.randrange(depth))
            return self.pick(
                f"(0.5 * {a} - 0.25 * {b})",
                f"xp.sin({a} + {b})",
                f"xp.tanh(({a} + 0) * ({b} + 0))",
                f"(0.5 * {a} + {self.number()})",
                f"xp.cos({a} + s)",
            )
        t, array = self.pick(self.counters), self.pick("x", "x", "Y", "Z")
        rows = [f"{array}[{self.index()}]"] * 4 + [
            f"{array}[{t} - 1 : {t} + 2, 1]",
            f"({array}[{t}][{t} % 3] + w)",
        ]
        other = self.pick(self.counters)
        rows += [f"(0.1 * x[:{t}, 0] @ {array}[:{t}])", f"(0.1 * w * xp.sin(x[{t}:, 1] - {array}[{t}:, 2]).sum())"]
        rows += (
            [f"(w * 0.1 * (x[1 : {t} + 1, 0] * {array}[:{other}, 1][:{t}].sum()).sum())"] if not self.regular else []
        )
        return self.pick([*VECTORS, *VECTORS, *self.allowed(rows), "w", "pair['v']", "row"])

    def statement(self):
        v, other, array, t = self.pick(VECTORS), self.pick(VECTORS), self.pick("Y", "Z"), self.pick(self.counters)
        target = self.written if self.regular else v
        value = self.vector()
        forms = [
            f"{v} = {value}",
            f"{v} = {value}",
            f"{target} += 0.1 * {value}",
            f"{target}[1] = {value}[0]",
            f"{array}[{t}] = {value}",
            f"{array}[{self.index()}] = {value}",
            f"{array}[{t} + 1, 1:] += 0.1 * {value}[1:]",
            f"{array}[{t}][{self.pick(0, 1, 2)}] = {value}.sum()",
            f"{array}[{t} - 1 : {t} + 2, 0] = {value}",
            f"{array}[{self.pick(f':{t}', f'{t} + 1 :')}] {self.pick('=', '*=')} xp.sin({value} + 0)",
            f"{array}[:{t}, 1] += 0.1 * x[1 : {t} + 1, 2] * {value}[0]",
            f"s = 0.5 * s + {value}.sum()",
            f"pair['v'] = {value}",
            f"out.append({value})",
            "k += 1",
            self.pick("z += rate", "z = 0.5 * z + 0.25", f"z = 0.1 * {t}"),
        ]
        if not self.regular:
            forms += [
                f"{v} = {other}",
                f"{v}[:] = {value}; {v}, {other} = {other}, {v}",
                f"a[1:] = {value}[1:]; a, b, c = b, c, a",
                f"{v}, {other} = {other}, {v}",
                f"{v}, {other} = {other}, {value}",
                f"{v} = {self.pick('x', array)}[{self.index()}]",
                f"{v} = {value}[:]",
                f"out.append({v})",
                f"out.append(0.5 * out[{self.pick(-1, -2, 0)}] + {value}) if out and len(x) and out[1:] else None",
                f"out.append(0.5 * out[-1] + {value}) if out else out.append(w * 1)",
                f"pair = {{'v': {self.pick(v, value)}}}",
                f"z = 0.01 * {self.pick('len(out)', f'int({t} / 2)')}",
                f"{v} = (lambda: {value})()",
                f"{v} = sum([{value} * n for n in (0.25, 0.5)])",
            ]
        return self.pick(self.allowed(forms))

    def triangles(self):
        ranges = ["2, t", "t, ROWS - 2", "t, 1, -1", "2, t, 3", "t, t + 1"]
        return [f"u in range({ends})" for ends in ranges if self.counters]

    def loop(self, indent):
        t = "tu"[len(self.counters)]
        headers = [
            f"{t} in range(2, ROWS - 2)",
            f"{t} in range(ROWS - 3, 1, -1)",
            f"{t} in reversed(range(2, ROWS - 2, 2))",
            f"{t}, row in enumerate(x[4:], 2)",
            f"{t}, row in zip(range(2, ROWS - 2), x)",
        ]
        if not self.regular:
            headers += [f"{t}, row in enumerate(Y[4:], 2)", *self.triangles() * 2]
        self.lines.append(f"{indent}for {self.pick(headers)}:")
        self.counters.append(t)
        inner = indent + "    "
        for _ in range(self.random.randint(1, 5)):
            chance = self.random.random()
            if chance < 0.15 and len(self.counters) == 1:
                self.loop(inner)
            elif chance < 0.25 and not self.regular:
                counter = self.pick([*self.counters, "k"])
                test = self.pick(
                    f"> {self.random.randrange(ROWS)}", f"== {self.random.randrange(ROWS)}", "% 9 == 0", "% 2"
                )
                action = self.pick("break", "continue", self.statement(), self.statement())
                self.lines.append(f"{inner}if {counter} {test}: {action}")
            else:
                self.lines.append(inner + self.statement())
        if not self.counters[:-1]:
            self.lines.append(f"{inner}s = s + 0.01 * {self.vector(1)}.sum()")
        self.counters.pop()

    def source(self):
        fresh = ["w * 1", "w + 1", "xp.zeros_like(w)"]
        starts = {v: self.pick(fresh if self.regular else [*fresh, "w", "x[0]", "Y[1]"]) for v in VECTORS}
        head = _START.format(**starts, s=self.pick("0.0", "0", "w.sum()"), out=self.pick("[]", "[w * 2]"))
        for _ in range(self.random.randint(1, 2)):
            self.loop("    ")
            if not self.regular and self.random.random() < 0.4:
                self.lines.append("    " + self.pick("a += 1", "b[0] = 2.0", "Y *= 0.5", "Z[3] = w", "x[5] = 1.0"))
        arrays = self.random.sample([*VECTORS, "Z", "pair['v']", "row", "xp.stack([w, *out])", "sum(out, w)"], 5)
        numbers = self.random.sample(["t", "k", "z", "len(out)"], 2)
        results = f"[s * 1, {', '.join(f'{each} * 1' for each in arrays)}], [{', '.join(numbers)}]"
        return head + "\n".join([*self.lines, f"    return {results}\n"])


def program(seed, xp, is_regular=False, is_ragged=True):
    """The function, and its source."""
    source = Writer(seed, is_regular, is_ragged).source()
    space = {"xp": xp, "math": math, "ROWS": ROWS, "__name__": __name__}
    exec(compile(source, f"<program {seed}>", "exec"), space)
    return space["program"], source


def arguments(seed):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(ROWS, 3)), rng.normal(size=3), rng.normal(size=(ROWS, 3)), 0.125
