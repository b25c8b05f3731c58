"""OpenCL, through PyOpenCL, which also keeps the compiled kernels on disk."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from opwright import dtypes
from opwright.backends import loaded
from opwright.backends.capabilities import Capabilities
from opwright.backends.device import Place
from opwright.backends.gpu.dialect import OPENCL
from opwright.backends.gpu.driver import Launcher
from opwright.backends.gpu.source import ENTRY, GpuKernel

_LOOSE_DIVISION_ULP = 8  # OpenCL allows 2.5 for a quotient and 3 for a root, on top of our own error


def every_device() -> list[Any]:
    try:
        return [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error:  # no driver is installed
        return []


@dataclass
class _Built:
    """The driver frees a kernel once it has been released here and has left every queue."""

    kernel: Any


class OpenCLDriver:
    backend, dialect = "opencl", OPENCL

    def __init__(self, context: Any, device: Any) -> None:
        self.context, self._device = context, device
        self.name = f"opencl:{every_device().index(device)}" if device in every_device() else "opencl"
        self.rounds_division = bool(device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT)
        self.capabilities = Capabilities(
            [dtype for dtype in dtypes.ALL if dtype is not dtypes.FLOAT64 or device.double_fp_config],
            bool(device.single_fp_config & cl.device_fp_config.DENORM),
            {} if self.rounds_division else {"float32": _LOOSE_DIVISION_ULP, "float16": 1, "bfloat16": 1},
        )
        self._lock = threading.Lock()  # a kernel object holds its arguments until it is queued

    def entered(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def _build(self, text: str) -> _Built:
        options = ["-w", "-cl-fp32-correctly-rounded-divide-sqrt"] if self.rounds_division else ["-w"]
        return _Built(cl.Kernel(cl.Program(self.context, text).build(options, [self._device]), ENTRY))

    def launcher(self, kernel: GpuKernel) -> Launcher:
        built = loaded.shared((self, kernel.text), lambda: self._build(kernel.text))
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        words = cl.Buffer(self.context, flags, hostbuf=np.array(kernel.words, np.int64))

        def run(queue: Any, buffers: Sequence[Place], numbers: Sequence[int]) -> None:
            located = [part for memory, offset in buffers for part in (memory, np.int64(offset))]
            with self._lock:
                for position, argument in enumerate([*located, *map(np.int64, numbers), words]):
                    built.kernel.set_arg(position, argument)
                cl.enqueue_nd_range_kernel(queue, built.kernel, (kernel.groups * kernel.threads,), (kernel.threads,))
            if queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
                cl.enqueue_barrier(queue)

        return run

    def clear_word(self, queue: Any, place: Place) -> None:
        cl.enqueue_fill_buffer(queue, place[0], np.int64(0), place[1], 8)
        cl.enqueue_barrier(queue)

    def read_word(self, queue: Any, place: Place) -> int:
        word = np.zeros(1, np.int64)
        cl.enqueue_copy(queue, word, place[0], src_offset=place[1])
        return int(word[0])
