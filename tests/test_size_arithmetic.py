"""Expressions of sizes, their guards, and the generated code that evaluates them, against Python's own numbers."""

import array
import math
import operator
import random

import pytest

from opwright.runtime.native import runtime
from opwright.symbolic import program
from opwright.symbolic.scope import Scope
from opwright.symbolic.size import maximum, minimum, one_if_less, resolved

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.truediv]
ARITHMETIC += [minimum, maximum, one_if_less, lambda a, b: math.ceil(a / 7), lambda a, b: abs(a), lambda a, b: -a]
TESTS = [operator.lt, operator.le, operator.eq, operator.ne, operator.ge, lambda a, b: bool(a)]


def run(seed, n, m):
    """The answers to some questions, and the values that were computed."""
    chooser, values, answers = random.Random(seed), [n, m, n, m, 1, 4, -3, 40, 0.3], []
    for _ in range(8):
        a, b = chooser.choices(values, k=2)
        if chooser.random() < 0.25:
            answers.append(chooser.choice(TESTS)(a, b))
        else:
            values.append(chooser.choice(ARITHMETIC)(a, b))
    return answers, values


def variant(scope, key):
    return array.array("q", [0] * 2 * len(key)).tobytes(), program.guarding(scope, key), True


def passes(variant, *sizes):
    return bool(runtime().first_serving([variant], array.array("q", sizes).tobytes()))


def test_sizes_that_pass_the_guards_take_the_same_path_to_the_same_values():
    passed = 0
    for seed in range(400):
        with Scope().entered() as scope:
            key = [scope.symbol(value, position, 17, 1 << 60) for position, value in enumerate((40, 57))]
            try:
                answers, values = run(seed, *key)
            except ZeroDivisionError:
                continue
            guards = variant(scope, key)
        assert passes(guards, 40, 57)
        for sizes in (41, 57), (17, 17), (57, 40), (120, 40), (39, 1000):
            if passes(guards, *sizes):
                other, passed = scope.at(sizes), passed + 1
                assert (answers, [*map(other.value, values)]) == run(seed, *sizes)
    assert passed > 1000


@pytest.mark.parametrize("function", ARITHMETIC)
def test_generated_code_computes_as_python_does(function):
    for a, b, scale in (23, 5, 1), (-23, 5, 1), (23, -5, 1), (-20, -5, 1), (23, 5, 0.1), (-23, 7, 0.1):
        if scale != 1 and function in (operator.floordiv, operator.mod):
            continue
        with Scope().entered() as scope:
            key = [scope.symbol(value, position, -100, 100) for position, value in enumerate((31, 3))]
            found = function(key[0] * scale, key[1])
            scope.guards.append((scope.apply("is_equal", found * 1.0, float(function(a * scale, b))), 1))
            guards = variant(scope, key)
        assert passes(guards, a, b)
        assert not passes(guards, 99, 2) or function(99 * scale, 2) == function(a * scale, b)


def test_a_program_fails_where_64_bits_would_overflow():
    with Scope().entered() as scope:
        n = scope.symbol(20, 0, 17, 1 << 60)
        assert n * n * n > n
        guards = variant(scope, [n])
    assert passes(guards, 2_000_000)
    assert not passes(guards, 1 << 22)


def test_slices_are_resolved_as_ranges_are():
    ends = [None, -70, -20, -1, 0, 3, 25, 70]
    for part in [slice(start, stop, step) for start in ends for stop in ends for step in (None, 3, -1, -2)]:
        with Scope().entered() as scope:
            found = resolved(part, n := scope.symbol(30, 0, 17, 1 << 60))
            guards = variant(scope, [n])
        for extent in filter(lambda extent: passes(guards, extent), (17, 24, 30, 31, 100)):
            start, step, length = map(scope.at([extent]).value, found)
            assert range(start, start + step * length, step) == range(extent)[part]


def test_generated_code_gives_powers_the_bits_that_python_does():
    for exponent in 0.5, -0.5, 1 / 3, -2:
        for value in 17, 1000, 123_457:
            with Scope().entered() as scope:
                n = scope.symbol(20, 0, 17, 1 << 60)
                scope.guards.append((scope.apply("is_equal", n**exponent, value**exponent), 1))
                guards = variant(scope, [n])
            assert passes(guards, value)
            assert not passes(guards, value + 1)
