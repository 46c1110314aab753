"""Where a model runs. Its tensors are NumPy's on a CPU, and PyTorch's on a GPU."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smalti import _core
from smalti._errors import ArgumentError
from smalti._frameworks import allocate, numpy_type, require, torch_type
from smalti._kernel import Kernel, compile
from smalti._operator_calls import operators_on
from smalti._options import PassConfigKey
from smalti.llm._memory import host_spare_bytes
from smalti.quant._codes import type_name

_TYPES = ("float32", "float16", "bfloat16")


@functools.cache
def compiled(
    target: str, outputs: int, is_approximate: bool, program: Callable[..., Any], *fixed: Hashable
) -> Kernel:
    """A program's last parameters are its outputs."""
    on_gpu = target.startswith(("cuda", "emulator"))
    options: Any = {PassConfigKey.TL_ENABLE_FAST_MATH: is_approximate}
    last = list(range(-outputs, 0))
    return compile(program(on_gpu, *fixed), last, target, pass_configs=options)


class Device:
    def __init__(self, name: Any, dtype: Any, stored_dtype: str | None) -> None:
        name = "auto" if name is None else str(name)
        kind, _, ordinal = name.partition(":")
        if kind not in ("auto", "cpu", "cuda") or not (ordinal or "0").isdecimal():
            raise ArgumentError(f'the device is "cpu", "cuda" or "cuda:N", not {name!r}')
        target = _core.Target.parse(os.environ.get("SMALTI_TARGET") or kind)
        if ordinal and target.on_gpu and not _core.imposed_target():
            target = _core.Target.of_gpu(int(ordinal))
        self.target = target.name
        self.operators = operators_on(self.target)
        #: The emulator runs a GPU's programs on the CPU's memory.
        self.has_gpu_programs = self.target.startswith(("cuda", "emulator"))
        self.torch = require("torch", "running a model on a GPU") if target.on_gpu else None
        self._ordinal = int(ordinal or self.torch.cuda.current_device()) if self.torch else -1
        self.name = f"cuda:{self._ordinal}" if self.torch else "cpu"
        self.cores = target.machine.cores if self.has_gpu_programs else _core.thread_count()
        half = "float16" if stored_dtype == "float16" else "bfloat16"
        self.dtype = type_name(dtype or (half if self.has_gpu_programs else "float32"))
        if self.dtype not in _TYPES:
            raise ArgumentError(f"the dtype is one of {', '.join(_TYPES)}, not {self.dtype}")

    def kernel(
        self,
        program: Callable[..., Any],
        *fixed: Hashable,
        outputs: int = 1,
        is_exact: bool = False,
    ) -> Kernel:
        """Functions are approximate for results of 16 bits, which hide that."""
        is_approximate = self.dtype != "float32" and not is_exact
        return compiled(self.target, outputs, is_approximate, program, *fixed, self.dtype)

    def zeros(self, shape: Sequence[int]) -> Any:
        tensor = allocate(None, list(shape), self.dtype, self._ordinal)
        tensor[...] = 0
        return tensor

    def spare_bytes(self) -> int:
        """What could be allocated now."""
        if self.torch is None:
            return host_spare_bytes()
        cuda = self.torch.cuda
        kept = cuda.memory_reserved(self.name) - cuda.memory_allocated(self.name)
        return int(cuda.mem_get_info(self.name)[0] + kept)

    def return_memory(self) -> None:
        """What PyTorch keeps of freed tensors, which a larger one could not use."""
        if self.torch:
            self.torch.cuda.empty_cache()

    def upload(self, array: NDArray[Any] | None, dtype: str | None = None) -> Any:
        """A dense, aligned copy."""
        if array is None:
            return None
        name = dtype or array.dtype.name
        if self.torch is None:
            copy = allocate(None, list(array.shape), name, -1)
            copy[...] = array
            return copy
        raw = np.require(array, numpy_type(name), ["C", "W"]).view(np.uint8)
        return self.torch.from_numpy(raw).to(self.name).view(torch_type(name))

    def download(self, tensor: Any) -> NDArray[Any]:
        array: NDArray[Any] = tensor.numpy(force=True) if self.torch else tensor
        return array

    def download_later(self, tensor: Any) -> Callable[[], NDArray[Any]]:
        """Queues a copy, and gives what waits for that alone."""
        if self.torch is None:
            return tensor.copy().view  # type: ignore[no-any-return]
        copy = tensor.to("cpu", non_blocking=True)
        event = self.torch.cuda.current_stream(self.name).record_event()

        def wait() -> NDArray[Any]:
            event.synchronize()
            return self.download(copy)

        return wait
