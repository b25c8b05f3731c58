"""Random programs of writes whose reads and writes meet in every way, to try what is done in place."""

import numpy as np

import opwright as ow

NAMES = ("a", "b", "c")


def _slice(random, extent, length):
    step = random.choice([step for step in (1, 1, 1, 2, -1) if abs(step) * (length - 1) < extent])
    start = random.randrange(extent - abs(step) * (length - 1))
    stop = start + abs(step) * (length - 1)
    return f"{start}:{stop + 1}:{step}" if step > 0 else f"{stop}:{start - 1 if start else ''}:-1"


def _key(random, n, shape):
    """A subscript of an array of n by n that gives `shape`. There are n // 2 `rows`, and `i` is one integer."""
    if len(shape) == 2:
        rows = "rows" if shape[0] == n // 2 and random.random() < 0.6 else _slice(random, n, shape[0])
        return f"{rows}, {_slice(random, n, shape[1])}"
    parts = [random.choice(["i", str(random.randrange(n)), "0"]) for _ in range(2)]
    if shape:
        parts[random.randrange(2)] = _slice(random, n, shape[0])
    return ", ".join(parts)


def source(random, n):
    """The text of a function of three arrays of n by n, `rows` and `i`. Its arithmetic is exact."""
    arrays, kept, lines = list(NAMES), {}, []
    shapes = [(), (n,), (n - 1,), (n, n), (n - 2, n - 2), (n - 1, n), (n // 2, n), (2, 3)]
    shapes = random.sample(shapes, 3)

    def operand(shape, key):
        if (earlier := [name for name in kept if kept[name] == shape]) and random.random() < 0.4:
            return random.choice(earlier)
        return f"{random.choice(arrays)}[{key if random.random() < 0.3 else _key(random, n, shape)}]"

    for number in range(random.randrange(2, 8)):
        shape, target, name = random.choice(shapes), random.choice(arrays), f"t{number}"
        key = _key(random, n, shape)
        x, y, other = operand(shape, key), operand(shape, key), random.choice(arrays)
        value = random.choice([f"{x} + 0", f"{x} - {y}", f"2 * {x} + {y}", "3", f"{x} + {other}[1].sum()"])
        match random.randrange(10):
            case 0:
                lines.append(
                    f"{name} = {random.choice([f'{other}.copy()', f'{other}.T + 1', f'np.zeros_like({other})'])}"
                )
                arrays.append(name)
            case 1 | 2:
                lines.append(f"{name} = {x} - 2 * {y}")
                kept[name] = shape
            case 3:
                whole = [f"{other}.T", f"{other}.sum(axis=0)", f"({other}[:, None] - {other}).max(axis=2)", other]
                lines.append(f"{target}[...] += {random.choice(whole)}")
            case 4 | 5:
                lines.append(f"{target}[{key}] += {value}")
            case _:
                lines.append(f"{target}[{key}] = {value}")
    results = random.sample([*arrays, *kept], random.randrange(3))
    return "\n    ".join(["def program(a, b, c, rows, i):", *lines, f"return ({''.join(f'{x}, ' for x in results)})"])


def arguments(seed, n, dtype):
    random = np.random.default_rng(seed)
    a, b, c = (random.integers(-4, 5, shape).astype(dtype) for shape in [(n, n), (n, n), (2 * n, n + 1)])
    return a, b.T, c[::-2, 1:], random.integers(-n, n, n // 2), np.array(random.integers(n))


def check(text, make_arguments, move=lambda array: array):
    """The op must leave in its arguments, and return, what the function does."""
    names = {"np": np}
    exec(text, names)
    ours, theirs = tuple(map(move, make_arguments())), make_arguments()
    found, expected = ow.op(names["program"])(*ours), names["program"](*theirs)
    for a, b in zip((*found, *ours), (*expected, *theirs), strict=True):
        np.testing.assert_array_equal(ow.to_numpy(a), b, err_msg=text)
