"""Tensor parallelism: each process has some heads and some of the feed-forward layers' width."""

from __future__ import annotations

import atexit
import os
from typing import Any

import numpy as np

from smalti._errors import ArgumentError
from smalti._frameworks import require, torch_type
from smalti.llm._device import Device


class Team:
    """One process, alone."""

    rank = 0
    size = 1

    def share(self, count: int, what: str, units: tuple[int, ...] = (1,)) -> range:
        """This process's part, cut at a multiple of the first unit that leaves each one some."""
        for unit in units:
            if count % unit == 0 and count // unit >= self.size:
                start, stop = (count // unit * i // self.size for i in (self.rank, self.rank + 1))
                return range(start * unit, stop * unit)
        raise ArgumentError(f"{self.size} processes cannot share the model's {count} {what}")

    def add_up(self, tensor: Any) -> Any:
        """Over the processes, in place."""
        return tensor

    def agree_on(self, number: int) -> int:
        return number


def _stop(distributed: Any) -> None:
    """Gloo's threads abort the process if they let go of a tensor while Python is finalised."""
    if distributed.is_initialized():
        distributed.destroy_process_group()


class Distributed(Team):
    """The default process group, which is started from torchrun's variables if need be."""

    def __init__(self, device: Device) -> None:
        self._torch = require("torch", "tensor parallelism")
        self._distributed = distributed = require("torch.distributed", "tensor parallelism")
        self._device = device
        if not distributed.is_initialized():
            if "RANK" not in os.environ:
                raise ArgumentError("tensor parallelism needs processes that torchrun started")
            if device.torch:
                self._torch.cuda.set_device(device.name)
            distributed.init_process_group("nccl" if device.torch else "gloo")
            if not device.torch:
                atexit.register(_stop, distributed)
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()

    def add_up(self, tensor: Any) -> Any:
        shared = tensor
        if isinstance(tensor, np.ndarray):
            shared = self._torch.from_numpy(tensor.view(np.uint8))
        self._distributed.all_reduce(shared.view(torch_type(self._device.dtype)))
        return tensor

    def agree_on(self, number: int) -> int:
        tensor = self._torch.tensor([number], device=self._device.name)
        self._distributed.broadcast(tensor, 0)
        return int(tensor)
