"""CUDA, through NVRTC and the driver."""

from __future__ import annotations

import array
import functools
import threading
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver, nvrtc

from opwright.backends import cache
from opwright.backends.capabilities import Capabilities
from opwright.backends.device import Place
from opwright.backends.gpu.dialect import CUDA, CUDA_BEFORE_AMPERE
from opwright.backends.gpu.driver import Launcher
from opwright.backends.gpu.source import ENTRY, GpuKernel

# Only the first differs from NVRTC's defaults, but the same bits on every device depend on all four.
_EXACT = (b"--fmad=false", b"--ftz=false", b"--prec-div=true", b"--prec-sqrt=true")


def _checked(result: Sequence[Any]) -> Any:
    if result[0]:
        error = MemoryError if "OUT_OF_MEMORY" in result[0].name else RuntimeError
        raise error(f"CUDA reported {result[0].name}")
    return result[-1]


def compiled(text: str, architecture: str, form: str = "CUBIN") -> bytes:
    """Machine code for an architecture such as "sm_90", or its "PTX". It needs no GPU."""
    program = _checked(nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], []))
    try:
        options = [f"--gpu-architecture={architecture}".encode(), *_EXACT]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC rejected a kernel:\n{log.decode()}")
        code = bytes(_checked(getattr(nvrtc, f"nvrtcGet{form}Size")(program)))
        _checked(getattr(nvrtc, f"nvrtcGet{form}")(program, code))
        return code
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def count() -> int:
    """0 without a driver."""
    try:
        _checked(driver.cuInit(0))
    except RuntimeError:
        return 0
    return int(_checked(driver.cuDeviceGetCount()))


class CudaDriver:
    """It works in the device's primary context, as PyTorch and CuPy do. A queue is a stream's handle."""

    backend, capabilities = "cuda", Capabilities()

    def __init__(self, index: int) -> None:
        _checked(driver.cuInit(0))
        handle, attribute = _checked(driver.cuDeviceGet(index)), driver.CUdevice_attribute
        major = _checked(driver.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle))
        minor = _checked(driver.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle))
        self.name, self.architecture = f"cuda:{index}", f"sm_{major}{minor}"
        self.dialect = CUDA if major >= 8 else CUDA_BEFORE_AMPERE
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(handle))
        self._functions: dict[str, Any] = {}

    def entered(self) -> CudaDriver:
        return self

    def __enter__(self) -> None:
        _checked(driver.cuCtxPushCurrent(self._context))

    def __exit__(self, *exception: object) -> None:
        driver.cuCtxPopCurrent()

    def _function(self, text: str) -> Any:
        """Modules are never unloaded: a CUDA graph that captured a launch may replay it after its plan has gone."""
        if text not in self._functions:
            key = f"{nvrtc.nvrtcVersion()[1:]} {self.architecture} {text}"
            module = _checked(driver.cuModuleLoadData(cache.cached(key, lambda: compiled(text, self.architecture))))
            self._functions[text] = _checked(driver.cuModuleGetFunction(module, ENTRY.encode()))
        return self._functions[text]

    def launcher(self, kernel: GpuKernel) -> Launcher:
        function, lock = self._function(kernel.text), threading.Lock()
        changing = len(kernel.buffers) + len(kernel.numbers)
        values = array.array("q", [0] * changing + kernel.words)
        pointers = array.array("Q", [values.buffer_info()[0] + 8 * position for position in range(changing + 1)])
        shape = (kernel.groups, 1, 1, kernel.threads, 1, 1, 0)

        def run(queue: Any, buffers: Sequence[Place], numbers: Sequence[int]) -> None:
            with lock:  # the driver copies the values before it returns
                for position, (_, address) in enumerate(buffers):
                    values[position] = address
                for position, bits in enumerate(numbers, len(buffers)):
                    values[position] = bits
                _checked(driver.cuLaunchKernel(function, *shape, queue, pointers.buffer_info()[0], 0))

        return run

    def clear_word(self, queue: Any, place: Place) -> None:
        _checked(driver.cuMemsetD32Async(place[1], 0, 2, queue))

    def read_word(self, queue: Any, place: Place) -> int:
        word = array.array("q", [0])
        _checked(driver.cuMemcpyDtoHAsync(word.buffer_info()[0], place[1], 8, queue))
        _checked(driver.cuStreamSynchronize(queue))
        return word[0]

    def synchronize(self) -> None:
        with self:
            _checked(driver.cuCtxSynchronize())


driver_at = functools.cache(CudaDriver)
