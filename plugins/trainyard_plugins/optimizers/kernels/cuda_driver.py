"""Loads and launches machine code through the CUDA driver, in torch's context and on its current stream."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import torch
from cuda.bindings import driver

from .protocol import KernelUnavailable

# Several times what fits at once, so that the last wave of blocks is a small part of the whole.
BLOCKS_PER_MULTIPROCESSOR = 16


class DriverModule:
    def __init__(self, cubin: bytes, device: torch.device) -> None:
        multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
        self.max_blocks = BLOCKS_PER_MULTIPROCESSOR * multiprocessors
        self._device = device
        self._functions: dict[str, Any] = {}
        self._cubin = cubin  # with lazy loading, the driver may read it as late as the first launch
        _call("cuInit", 0)
        self._context = _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", device.index))
        with self._in_context():
            self._module = _call("cuModuleLoadData", self._cubin)

    def launch(self, name: str, blocks: int, threads: int, arguments: ctypes.Structure) -> None:
        stream = driver.CUstream(torch.cuda.current_stream(self._device).cuda_stream)
        parameters = (ctypes.c_void_p * 1)(ctypes.addressof(arguments))  # copied by the launch
        with self._in_context():
            if name not in self._functions:
                self._functions[name] = _call("cuModuleGetFunction", self._module, name.encode())
            shape = (blocks, 1, 1, threads, 1, 1)
            _call("cuLaunchKernel", self._functions[name], *shape, 0, stream, ctypes.addressof(parameters), 0)

    @contextlib.contextmanager
    def _in_context(self) -> Iterator[None]:
        # This thread's current context may be another device's, or none.
        _call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()


def _call(function: str, *arguments: Any) -> Any:
    status, *values = getattr(driver, function)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise KernelUnavailable(f"the CUDA driver answered {function} with {status.name}.")
    return values[0] if values else None
