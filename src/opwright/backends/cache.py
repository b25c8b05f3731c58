"""Compiled code on disk: hashed, checksummed, written atomically, private to the user and capped.

The cache is only ever an optimisation, so a folder that cannot be used costs a compile and nothing else.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import operator
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

MAX_BYTES = 256 << 20
_SUFFIX = ".owk"
_CHECKSUM_BYTES = 32
# Listing the folder costs as much as a small compile, so it is done about once for each such share of the cap written.
_TRIM_SHARE = 1 / 256


def directory() -> Path:
    if chosen := os.environ.get("OPWRIGHT_CACHE_DIR"):
        return Path(chosen)
    import platformdirs  # slow to import

    return Path(platformdirs.user_cache_dir("opwright"))


def _sources(folder: str) -> Iterator[bytes]:
    """Every process waits for this, and `Path.rglob` and `Path.read_bytes` are slower."""
    with os.scandir(folder) as found:
        listed = sorted(found, key=operator.attrgetter("name"))
    for each in listed:
        if each.name.endswith(".py"):
            with open(each.path, "rb", buffering=0) as file:
                yield file.read()
        elif each.name != "__pycache__" and each.is_dir():
            yield from _sources(each.path)


@functools.cache
def _version() -> bytes:
    """A digest of the package's source, so that no other version's entries are ever looked at."""
    package, hashed, size = Path(__file__).parents[1], hashlib.sha256(), 0
    for source in _sources(str(package)) if package.is_dir() else ():
        hashed.update(source)
        size += len(source)
    return hashed.digest() if size else os.urandom(32)  # a frozen program has no source


def _is_private(status: os.stat_result) -> bool:
    """Whether only this user can write there. Windows has access lists instead, inherited from the profile."""
    return os.name == "nt" or (status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


@functools.cache
def _warn_once(folder: Path) -> None:
    import logging  # slow to import

    logging.getLogger("opwright").warning(
        "opwright: compiled kernels are not cached, because other users can write to %s; "
        "run chmod go-w on it, or set OPWRIGHT_CACHE_DIR to a folder of your own",
        folder,
    )


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def _read(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        if not _is_private(path.parent.stat()):
            return None
        with path.open("rb") as file:
            checksum, payload = file.read(_CHECKSUM_BYTES), file.read()
            if _is_private(os.fstat(file.fileno())) and checksum == _checksum(path.name, payload):
                return payload
    return None


def _write(path: Path, payload: bytes) -> None:
    partial = path.with_name(f"{os.urandom(8).hex()}.partial{_SUFFIX}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(path.parent.stat()):
            _warn_once(path.parent)
            return
        try:
            with open(partial, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
                file.write(_checksum(path.name, payload) + payload)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        # By chance, with the entry's name as the die, so that processes which each write little also take turns.
        if int(path.name[:8], 16) / 16**8 < len(payload) / (MAX_BYTES * _TRIM_SHARE):
            trim(MAX_BYTES)


def entries() -> list[tuple[Path, os.stat_result]]:
    """The stored entries, oldest first."""
    found = []
    for path in directory().glob(f"*{_SUFFIX}"):
        with contextlib.suppress(OSError):  # another process may trim at the same time
            found.append((path, path.stat()))
    return sorted(found, key=lambda entry: entry[1].st_mtime)


def trim(max_bytes: int) -> None:
    """Delete the oldest entries until the rest fit."""
    stored = entries()
    total = sum(status.st_size for _, status in stored)
    for path, status in stored:
        if total <= max_bytes:
            return
        path.unlink(missing_ok=True)
        total -= status.st_size


def digest(text: str) -> str:
    """A name for what the text describes, which is the same in every process that runs this source, and in no other."""
    return hashlib.sha256(_version() + text.encode()).hexdigest()[:40]


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """The bytes stored under `key`, built and stored if they are missing or damaged."""
    path = directory() / (digest(key) + _SUFFIX)
    payload = _read(path)
    if payload is None:
        payload = build()
        _write(path, payload)
    return payload
