import os
import stat

import numpy as np
import processes
import pytest

import opwright as ow
from opwright.backends import cache

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sets permission bits")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPWRIGHT_CACHE_DIR", str(tmp_path / "missing" / "kernels"))
    return cache.directory()


def fetched(built, key="key"):
    return cache.cached(key, lambda: built)


def exponentials():
    assert abs(ow.exp(np.ones(40)) - np.e).max() < 1e-15


def test_an_entry_is_built_once_and_is_private(folder):
    assert [fetched(b"first"), fetched(b"second"), fetched(b"other", "other key")] == [b"first", b"first", b"other"]
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert [stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()] == [0o600, 0o600]


@pytest.mark.parametrize("kept", [0, 10, 32, 36, "altered", "swapped"])
def test_a_damaged_entry_is_replaced(folder, kept):
    fetched(b"some machine code")
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    fetched(b"another kernel", "other key")
    (other,) = set(folder.iterdir()) - {path}
    damaged = {"altered": whole[:-1] + b"!", "swapped": other.read_bytes()}
    path.write_bytes(damaged.get(kept) or whole[:kept])
    assert [fetched(b"rebuilt"), fetched(b"again")] == [b"rebuilt", b"rebuilt"]


def test_another_version_has_its_own_entries(folder, monkeypatch):
    fetched(b"old")
    monkeypatch.setattr(cache, "_version", lambda: b"next")
    assert fetched(b"new") == b"new"


def test_another_cpu_has_its_own_entries(folder):
    processes.run(exponentials, OPWRIGHT_CPU="")
    before = set(folder.iterdir())
    processes.run(exponentials, OPWRIGHT_CPU="generic")
    has_only_generic_code = "(generic)" in ow.explain(ow.exp, np.ones(40))
    assert len(set(folder.iterdir())) == 2 * len(before) or has_only_generic_code


@pytest.mark.parametrize("mode", [0o720, 0o702, 0o1777])
def test_a_folder_that_others_can_write_is_not_used(folder, mode, caplog):
    fetched(b"planted")
    (path,) = folder.iterdir()
    folder.chmod(mode)
    assert [fetched(b"built"), fetched(b"built", "other key")] == [b"built", b"built"]
    path.unlink()
    os.mkfifo(path)  # opening it would hang
    assert fetched(b"built") == b"built"
    assert list(folder.iterdir()) == [path]
    assert caplog.text.count("chmod go-w") == 1


def test_an_entry_that_others_can_write_is_not_used(folder):
    fetched(b"planted")
    next(folder.iterdir()).chmod(0o666)
    assert fetched(b"built") == b"built"


def test_another_users_folder_is_not_used(folder, monkeypatch):
    fetched(b"planted")
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert fetched(b"built") == b"built"


def test_a_read_only_folder_is_still_read(folder):
    fetched(b"stored")
    folder.chmod(0o500)
    assert [fetched(b"unused"), fetched(b"built", "other key")] == [b"stored", b"built"]
    folder.chmod(0o700)


def test_a_folder_that_cannot_exist_costs_only_a_compile(folder):
    folder.parent.write_text("a file")
    assert [fetched(b"first"), fetched(b"second")] == [b"first", b"second"]


def test_a_full_disk_leaves_nothing_behind(folder):
    def child():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        assert ow.negative(np.ones(3)).tolist() == [-1, -1, -1]

    processes.run(child, PYTHONDONTWRITEBYTECODE=1)
    assert not list(folder.iterdir())


def test_the_folder_is_capped_and_keeps_other_files(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 50_000)
    fetched(b"oldest", "oldest")
    (folder / "notes.txt").write_text("not ours")
    for number in range(300):
        fetched(bytes(1000), str(number))
        assert sum(status.st_size for _, status in cache.entries()) < 1.1 * cache.MAX_BYTES
    assert [fetched(b"rebuilt", "oldest"), fetched(b"unused", "299")] == [b"rebuilt", bytes(1000)]
    assert (folder / "notes.txt").exists()


def test_many_processes_share_a_cold_folder_and_a_warm_one_compiles_nothing(folder):
    def warm():
        import sys

        ow.exp(np.ones(1000))
        print("opwright.backends.cpu.emit" in sys.modules, "opwright.runtime.dispatch" in sys.modules)

    for process in [processes.start(exponentials) for _ in range(4)]:
        processes.finish(process)
    assert not list(folder.glob("*partial*"))
    assert processes.run(warm) == "False False\n"
