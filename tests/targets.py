"""The targets that tests run on, each called with NumPy arrays."""

import functools
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import smalti

HOST_TARGETS = ["reference", "cpu", "emulator:sm_90a", "emulator:sm_80"]


@functools.cache
def gpu_targets() -> list[str]:
    """The present GPU's own target, then the older ones whose code it runs.

    Another process asks, since one that has started CUDA cannot fork.
    """
    script = "import smalti; print(smalti._core.Target.parse('auto').name)"
    environment = {**os.environ, "PYTHONPATH": str(Path(smalti.__file__).parents[1])}
    environment.pop("SMALTI_TARGET", None)
    name = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    if not name.startswith("cuda:sm_"):
        return []
    capability = int(name.removeprefix("cuda:sm_").rstrip("a\n"))
    return ["cuda", *[f"cuda:sm_{older}" for older in (89, 80) if older < capability]]


def require_hopper(target: str) -> None:
    name = smalti._core.Target.parse("cuda").name if target == "cuda" else target
    if not name.endswith("sm_90a"):
        pytest.skip("it has neither clusters nor TMA")


def owner_of(array: np.ndarray) -> np.ndarray:
    """All the bytes of the allocation that an array is a view of."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array.reshape(-1, order="A").view(np.uint8)


class Target(str):
    """A target's name."""

    @property
    def device(self) -> str:
        """Where PyTorch must put the tensors."""
        return "cuda" if self.startswith("cuda") else "cpu"

    def run(self, func: Any, *arguments: Any, **options: Any) -> smalti.Kernel:
        """Compiles a function and calls it. It writes its results into the arrays."""
        kernel = smalti.compile(func, target=str(self), **options)
        self.call(kernel, *arguments)
        return kernel

    def call(self, kernel: smalti.Kernel, *arguments: Any) -> None:
        """A GPU gets views with the same strides and offsets, over copies of the allocations."""
        if self.device == "cpu":
            kernel(*arguments)
            return
        import torch

        copies: dict[int, tuple[np.ndarray, torch.Tensor]] = {}

        def moved(array: np.ndarray) -> torch.Tensor:
            dtype = getattr(torch, array.dtype.name)
            if array.size == 0:
                return torch.empty(array.shape, dtype=dtype, device="cuda")
            owner = owner_of(array)
            if owner.ctypes.data not in copies:
                copies[owner.ctypes.data] = owner, torch.from_numpy(owner).cuda()
            offset = (array.ctypes.data - owner.ctypes.data) // array.itemsize
            strides = [stride // array.itemsize for stride in array.strides]
            return copies[owner.ctypes.data][1].view(dtype).as_strided(array.shape, strides, offset)

        kernel(*[moved(each) if isinstance(each, np.ndarray) else each for each in arguments])
        for owner, copy in copies.values():
            owner[:] = copy.cpu().numpy()
