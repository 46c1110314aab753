"""The keys and values of every sequence, in pages from one pool."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from smalti.llm._kernels import PAGE
from smalti.llm._memory import require_room
from smalti.llm._network import Network


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Cache:
    """The pool grows to what is reserved, so that no sequence runs out of pages halfway."""

    def __init__(self, network: Network) -> None:
        self._device, self._heads = network.device, network.heads
        self.capacity = 0
        self._reserved = 0
        self._free: list[int] = []
        #: The keys and the values of each layer.
        self.layers = [self._allocate(0) for _ in network.layers]

    @property
    def nbytes(self) -> int:
        return sum(keys.nbytes + values.nbytes for keys, values in self.layers)

    def reserve(self, pages: int, before_moving: Callable[[], None]) -> None:
        if self._reserved + pages > self.capacity:
            self._check_room(self._reserved + pages)
            before_moving()
            self._grow(self._reserved + pages)
        self._reserved += pages

    def extend(self, pages: list[int], tokens: int) -> None:
        while len(pages) * PAGE < tokens:
            pages.append(self._free.pop())

    def release(self, pages: list[int], reserved: int) -> None:
        self._free += reversed(pages)
        self._reserved -= reserved

    def _check_room(self, capacity: int) -> None:
        """A pool that is in use moves a layer at a time, and that layer is then held twice."""
        heads, layers = self._heads, len(self.layers)
        page = 2 * heads.kv * PAGE * heads.size * self.layers[0][0].itemsize
        spare = self._device.spare_bytes() + page * self.capacity * (layers - bool(self._reserved))
        way_out = "give fewer or shorter prompts at once, or a lower max_new_tokens"
        require_room(
            f"a cache of {capacity * PAGE} tokens", page * capacity * layers, spare, way_out
        )

    def _grow(self, capacity: int) -> None:
        if not self._reserved:  # Nothing need be kept, so the old pool goes first.
            self.layers[:] = [self._allocate(0) for _ in self.layers]
            self.capacity, self._free = 0, []
            self._device.return_memory()
        for number, old in enumerate(self.layers):
            new = self._allocate(capacity)
            for source, destination in zip(old, new, strict=True):
                destination[: self.capacity] = source[: self.capacity]
            self.layers[number] = new
        self._free += reversed(range(self.capacity, capacity))
        self.capacity = capacity
        self._device.return_memory()

    def _allocate(self, pages: int) -> tuple[Any, Any]:
        shape = [pages, self._heads.kv, PAGE, self._heads.size]
        return self._device.zeros(shape), self._device.zeros(shape)
