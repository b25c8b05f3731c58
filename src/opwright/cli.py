"""The command line."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import opwright as ow
from opwright.backends import cache
from opwright.bench import SUITES


def _ops(arguments: argparse.Namespace) -> None:
    types: dict[tuple[str, str, str], list[str]] = {}
    for row in ow.support():
        types.setdefault((row.op, row.backend, row.layout), []).append(row.dtype)
    for (op, backend, layout), names in types.items():
        print(f"{op:24} {backend:8} {layout:11} {' '.join(names)}")


def _cache(arguments: argparse.Namespace) -> None:
    if arguments.clear:
        cache.trim(0)
    sizes = [status.st_size for _, status in cache.entries()]
    print(f"{cache.directory()}: {len(sizes)} kernels, {sum(sizes) / 2**20:.1f} of at most {cache.MAX_BYTES >> 20} MiB")


def _bench(arguments: argparse.Namespace) -> None:
    from opwright.bench.run import run

    if arguments.device == "cuda" and (arguments.suite or arguments.random is not None):
        raise ValueError("bench: --suite and --random are for the CPU; leave them out with --device cuda")
    suite = "cuda" if arguments.device == "cuda" else arguments.suite
    run(suite, arguments.pattern, arguments.seed, arguments.peers, arguments.json, arguments.random)


def _check(arguments: argparse.Namespace) -> None:
    from rich.progress import track

    passed = ow.testing.check_backend(arguments.device, arguments.pattern, lambda cases: track(cases, transient=True))
    print(f"all {len(passed)} cases passed on {arguments.device}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="opwright", description=ow.__doc__)
    parser.add_argument("--version", action="version", version=ow.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("ops", help="list the kernels and their types").set_defaults(run=_ops)

    check = commands.add_parser("check", help="check a device against the CPU")
    check.add_argument("device", help="such as opencl or cuda:1")
    check.add_argument("pattern", nargs="?", default="", help="a regular expression that picks cases")
    check.set_defaults(run=_check)

    stored = commands.add_parser("cache", help="show the compiled kernels on disk")
    stored.add_argument("--clear", action="store_true", help="delete them first")
    stored.set_defaults(run=_cache)

    bench = commands.add_parser("bench", help="time our ops beside other libraries")
    bench.add_argument("pattern", nargs="?", default="", help="a regular expression that picks cases")
    bench.add_argument("--seed", type=int, default=0, help="sizes and values come from it")
    instead = bench.add_mutually_exclusive_group()
    instead.add_argument("--suite", choices=SUITES, help="run these cases instead of the fixed families")
    instead.add_argument("--random", type=int, metavar="N", help="draw N cases of any op, type, layout and interface")
    bench.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="on CUDA the peer is PyTorch")
    peers = ["numpy", "scipy", "torch", "torch.compile", "jax", "paddle", "numba"]
    bench.add_argument("--peers", nargs="+", choices=peers, help="default: all that are installed")
    bench.add_argument("--json", type=Path, metavar="FILE", help="also write every time to this file")
    bench.set_defaults(run=_bench)
    return parser


def main(words: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(words)
    try:
        arguments.run(arguments)
    except BrokenPipeError:  # a reader such as `head` has seen enough
        sys.stderr.close()
    except (AssertionError, ValueError, OSError, ImportError, re.error) as error:
        sys.exit(f"opwright: {error}")
