import sys

import numpy as np
import processes
import pytest

import opwright as ow

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="relies on how Linux places mappings")


def test_a_kernel_loads_when_the_free_addresses_are_far_apart():
    """Code reaches its constants by 32-bit offsets, so the two must not be mapped separately."""

    def child():
        import ctypes
        import mmap

        library, address, size = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t
        library.mmap.restype = address

        def reserve(length):
            return library.mmap(None, size(length), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, size(0))

        x = np.linspace(0, 1, 50)
        ow.negative(x)
        for name, pages in (("exp", 1), ("sin", 2), ("tanh", 3)):
            wall = reserve(8 << 30)
            for bits in range(30, 11, -1):  # fill every gap above the wall
                while reserve(1 << bits) > wall:
                    pass
            library.munmap(address(wall + (7 << 30)), size(pages * mmap.PAGESIZE))
            np.testing.assert_allclose(getattr(ow, name)(x), getattr(np, name)(x), rtol=1e-15)

    processes.run(child)


def test_unloaded_code_gives_its_memory_back():
    def child():
        import pathlib

        from opwright.backends.cpu import loading

        def executable_bytes():
            rows = [line.split() for line in pathlib.Path("/proc/self/maps").read_text().splitlines()]
            spans = [[int(end, 16) for end in row[0].split("-")] for row in rows if "x" in row[1] and len(row) == 5]
            return sum(end - start for start, end in spans)

        found = []
        for _ in range(30):
            assert ow.exp(np.zeros(3)).tolist() == [1, 1, 1]
            ow.empty_cache()
            loading._load.cache_clear()
            found.append(executable_bytes())
        assert 0 < found[-1] <= found[1]

    processes.run(child)
