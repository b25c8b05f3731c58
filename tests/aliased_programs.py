"""Random NumPy programs that make arrays, take views of them, and write to both."""

import numpy as np

SHAPES = {"x": (4, 6), "y": (6,), "z": (2, 3, 4)}
PARAMETERS = "x, y, z, index, i, p"


def arguments(seed):
    """The arrays lie in memory in several ways, which decides whether a reshape of one is a view."""
    random = np.random.default_rng(seed)
    layouts = [np.asarray, np.asfortranarray, lambda a: np.repeat(a, 2, -1)[..., ::2], lambda a: a[::-1]]
    arrays = [layouts[random.integers(4)](random.uniform(-1, 1, shape)) for shape in SHAPES.values()]
    return [*arrays, random.integers(-2, 2, 3), int(random.integers(2)), 0.75]


class Program:
    """Each line is run as it is drawn, and is kept if NumPy accepts it."""

    def __init__(self, seed, length):
        self.seed, self.random, self.lines = seed, np.random.default_rng(seed), []
        self.space = dict(zip(PARAMETERS.split(", "), arguments(seed), strict=True), np=np)
        self.names = list(SHAPES)
        while len(self.lines) < length:
            self.add(self.choice(self.view, self.view, self.new, self.write, self.write, self.write))

    @property
    def source(self):
        body = "".join(f"    {line}\n" for line in [*self.lines, f"return {', '.join(self.names)}"])
        return f"def program({PARAMETERS}):\n{body}"

    @property
    def function(self):
        space = {"np": np, "__name__": "program"}
        exec(self.source, space)
        return space["program"]

    def choice(self, *options):
        return options[self.random.integers(len(options))]

    def add(self, draw):
        name = self.choice(*self.names[-3:], *self.names)
        try:
            line = draw(name, self.space[name])
            exec(line, self.space)
        except (ValueError, IndexError, TypeError):
            return
        self.lines.append(line)
        made = f"a{len(self.lines) - 1}"
        if made in self.space and self.space[made].ndim and self.space[made].size:
            self.names.append(made)

    def basic_key(self, array):
        slices = [":", ":", "1:", ":-1", "::2", "::-1", "1:3"]
        items = [self.choice(*slices, "0", "-1", "i", "index[0]") for _ in range(self.random.integers(array.ndim) + 1)]
        extra = self.choice([], [], ["None"], ["..."])
        at = self.random.integers(len(items) + 1)
        return ", ".join([*items[:at], *extra, *items[at:]])

    def view(self, a, array):
        """Or a copy, as NumPy sees fit."""
        expression = self.choice(
            *[f"{a}[{self.basic_key(array)}]"] * 4,
            f"{a}.T",
            f"{a}.swapaxes(0, -1)",
            f"{a}.reshape(-1)",
            f"{a}.reshape(2, -1)",
            f"{a}.reshape(-1, 2, order='F')",
            f"{a}.ravel()",
            f"np.flip({a}, -1)",
            f"np.array_split({a}, 2)[1]",
            f"list({a})[-1]",
            f"np.ascontiguousarray({a})",
            f"np.diagonal({a})",
        )
        return f"a{len(self.lines)} = {expression}"

    def new(self, a, array):
        shape = self.choice(array.shape, *SHAPES.values())
        expression = self.choice(
            f"np.zeros({shape})",
            f"np.ones({shape}, order='{self.choice('C', 'F')}') * 2",
            f"np.arange({np.prod(shape)}, dtype=float).reshape({shape}) / 8",
            f"np.full({shape}, p)",
            f"np.zeros_like({a})",
            f"np.array({a})",
            f"np.array(np.broadcast_to({a}, {(2, *array.shape)}))",
            f"{a}.copy()",
            f"{a}.flatten()",
            f"np.sin({a})",
            f"{a} * {self.value(array.shape)}",
            f"{a}[index]",
        )
        return f"a{len(self.lines)} = {expression}"

    def value(self, shape):
        """Something that broadcasts to the shape."""
        options = ["0.5", "p", f"np.cos({self.choice(*self.names)}).mean()"]
        for name in self.names:
            array = self.space[name]
            if array.ndim <= len(shape) and all(np.greater_equal(array.shape, shape[len(shape) - array.ndim :])):
                part = f"{name}[{', '.join(f':{n}' for n in shape[len(shape) - array.ndim :])}]"
                # NumPy does not copy a row that overlaps its target, though their steps differ.
                options += [part if len(shape) > 1 else f"+{part}", f"np.tanh({part})"]
        return self.choice(*options)

    def write(self, a, array):
        key = self.choice(*[self.basic_key(array)] * 4, "index", "..., index", "[1, 0], ::2", "index, index")
        value, whole = self.value(np.shape(eval(f"{a}[{key}]", self.space))), self.value(array.shape)
        mask = self.choice(f"{a} > 0.1234", f"..., {a}[(0,) * {array.ndim - 1}] < 0.1234")
        return self.choice(
            *[f"{a}[{key}] {self.choice('=', '=', '+=', '*=', '-=')} {value}"] * 6,
            f"{a} += {whole}",
            f"{a}[{mask}] = {self.value(())}",
            f"{a}[{mask}] = np.sin({a}[{mask}]) * p",
            f"{a}[{mask}] -= {a}[{mask}].sum() / 8",
            f"np.cos({whole}, out={a}, where={a} < 0.1234)",
            f"np.add.at({a}, index, np.copy({self.value(array.shape[1:])}))",
            f"np.copyto({a}, {whole})",
            f"np.fill_diagonal({a}, p)",
            f"{a}.fill({self.value(())})",
            f"{a}.flat[index] = p",
        )
