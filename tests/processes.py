"""Runs a test's body in a new interpreter, for whatever must not happen to the one that runs the tests."""

import inspect
import os
import subprocess
import sys
import textwrap

_SECONDS = 120  # only a hang takes this long


def start(function, *arguments, **environment):
    """The function sees its arguments, `np`, `ow`, and what it imports itself."""
    source = textwrap.dedent(inspect.getsource(function))
    program = f"import numpy as np, opwright as ow\n{source}\n{function.__name__}(*{arguments!r})"
    paths = os.pathsep.join([os.path.dirname(__file__), *filter(None, [os.environ.get("PYTHONPATH")])])
    variables = {**os.environ, "PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1", "OPWRIGHT_NUM_THREADS": "3"}
    variables |= {name: str(value) for name, value in environment.items()}
    return subprocess.Popen(
        [sys.executable, "-c", program], env=variables, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def finish(process):
    """What it printed to stdout and to stderr. It must succeed."""
    try:
        output, errors = process.communicate(timeout=_SECONDS)
    finally:
        process.kill()
    assert process.returncode == 0, f"exit status {process.returncode}\n{errors}"
    return output, errors


def run(function, *arguments, **environment):
    return finish(start(function, *arguments, **environment))[0]
