"""Tensors without values, which vLLM's loaders cut up and copy as they would floats.

Each of vLLM's models has its own way of giving a process its share of a checkpoint: heads are
repeated, matrices joined or transposed, experts dealt out. So none of that is written again here.
A `Source` stands for a quantised weight of the folder and a `Slot` for a layer's parameter. A view
of either knows the row and column that each of its elements came from, and a copy only notes them:

    slot[32:48].copy_(k_proj[16:32])   ->   rows 32 to 47 of the slot are rows 16 to 31 of k_proj

Afterwards the slot cuts those rows out of the codes.
"""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from smalti._errors import ArgumentError, Error
from smalti.quant import QuantizedWeight, _files
from smalti.quant._parts import Parts

_VIEWS = {
    *("alias", "detach", "expand", "permute", "select", "slice", "split", "split_with_sizes"),
    *("squeeze", "t", "transpose", "unbind", "unsqueeze"),
}
_UNFILLED, _FLOATS = -1, 0

Piece: TypeAlias = Parts | Tensor


class Source:
    """A weight's file. It stays in the checkpoint's mapped memory until a slot needs the codes."""

    def __init__(self, name: str, file: Tensor) -> None:
        self.name, self._file = name, file.numpy(force=True).data
        self.header, self._is_transposed = self._read(_files.describe)
        self.shape = self.header.shape

    def _read(self, reader: Any) -> Any:
        try:
            return reader(self._file)
        except ArgumentError as error:
            raise ArgumentError(f"{self.name} cannot be loaded: {error}") from None

    def weight(self) -> QuantizedWeight:
        header, core, _ = self._read(lambda file: _files.decode(bytes(file)))
        if header != self.header:
            raise Error(f"{self.name} was overwritten while loading: use the default --load-format")
        return QuantizedWeight(header, core)

    def stand_in(self) -> Tensor:
        """With the shape that the model's own floats had."""
        whole = StandIn.of(self, getattr(torch, self.header.source_dtype), "cpu")
        return whole.mT if self._is_transposed else whole


class Slot:
    """What one process holds of a layer's (out, in) or (experts, out, in)."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: Any) -> None:
        self.name, self.shape, self.dtype = name, shape, dtype
        self.device = torch.empty(0).device
        count = math.prod(shape[:-1])
        #: Each source, and the first column that is taken of it. They are numbered from 1.
        self._origins: dict[tuple[Source, int], int] = {}
        #: For each row, the number of its origin and its row there.
        self._origin_of = np.full(count, _UNFILLED, np.int32)
        self._row_of = np.arange(count, dtype=np.int32)
        #: Pages that nothing is written to take no memory.
        self._floats: Tensor | None = None
        self._is_open = True

    def parameter(self) -> Tensor:
        return torch.nn.Parameter(StandIn.of(self, self.dtype, self.device), requires_grad=False)

    def _check_open(self) -> None:
        if not self._is_open:
            raise Error(f"{self.name} is loaded already: start vLLM again for other weights")

    def receive(self, place: StandIn, given: Tensor) -> None:
        self._check_open()
        if place.numel() == 0:
            return
        given, width = given.expand(place.shape), self.shape[-1]
        runs = ((axis, place.runs_along(axis)) for axis in range(place.ndim))
        axis, run = next(((axis, run) for axis, run in runs if run), (0, None))
        if run is None or place.shape[axis] != width:
            raise Error(f"vLLM fills parts of the rows of {self.name}, which Smalti cannot follow")
        taken = given.runs_along(axis) if isinstance(given, StandIn) else None
        if taken is not None and isinstance(given.owner, Source):
            number = self._origins.setdefault((given.owner, taken[1]), len(self._origins) + 1)
            self._origin_of[run[0]], self._row_of[run[0]] = number, taken[0]
            return
        if self._floats is None:
            self._floats = torch.empty((len(self._row_of), width), dtype=self.dtype, device="cpu")
        values = _with_values(given).movedim(axis, -1).reshape(-1, width)
        self._floats[torch.from_numpy(run[0])] = values.to("cpu", self.dtype)
        self._origin_of[run[0]], self._row_of[run[0]] = _FLOATS, run[0]

    def take(self) -> list[Piece]:
        """Its rows in order, those of any experts in turn. No piece has rows of two experts."""
        self._check_open()
        if missing := np.count_nonzero(self._origin_of == _UNFILLED):
            raise ArgumentError(
                f"the folder has no values for {missing} of the {len(self._row_of)} rows of "
                f"{self.name}"
            )
        origins: dict[int, Any] = {_FLOATS: self._floats}
        for (source, first), number in self._origins.items():
            origins[number] = self._columns(source, first)
        pieces = [
            origins[self._origin_of[rows.start]][self._row_of[rows]] for rows in self._stretches()
        ]
        self._origins, self._floats, self._is_open = {}, None, False
        return pieces

    def _columns(self, source: Source, first: int) -> Parts:
        whole = Parts.of(source.weight())
        try:
            return whole.take_columns(first, first + self.shape[-1])
        except ArgumentError as error:
            raise ArgumentError(
                f"{source.name} cannot be shared among the processes: {error}. Lower "
                "--tensor-parallel-size, or use --pipeline-parallel-size"
            ) from None

    def _stretches(self) -> Iterator[slice]:
        changes = np.flatnonzero(np.diff(self._origin_of)) + 1
        borders = np.union1d(changes, range(0, len(self._row_of) + 1, self.shape[-2]))
        return itertools.starmap(slice, itertools.pairwise(borders))


class StandIn(Tensor):  # type: ignore[misc]
    """A view of a source or a slot. It always claims to be contiguous, so nothing makes it so."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, owner: Any, rows: Tensor, columns: Tensor, dtype: Any, device: Any) -> Any:
        with torch.inference_mode(False):  # A view and its base must agree in that.
            return Tensor._make_wrapper_subclass(cls, rows.shape, dtype=dtype, device=device)

    def __init__(self, owner: Any, rows: Tensor, columns: Tensor, dtype: Any, device: Any) -> None:
        self.owner: Source | Slot = owner
        #: Each element's row and column in the owner. Both are broadcast, and so small.
        self.rows, self.columns = rows, columns

    @classmethod
    def of(cls, owner: Source | Slot, dtype: Any, device: Any) -> Any:
        *outer, width = owner.shape
        rows = torch.arange(math.prod(outer), dtype=torch.int32, device="cpu").view(*outer, 1)
        columns = torch.arange(width, dtype=torch.int32, device="cpu")
        return cls(owner, rows.expand(owner.shape), columns.expand(owner.shape), dtype, device)

    def runs_along(self, axis: int) -> tuple[Any, int] | None:
        """The rows and the first column, if each line on that axis is the same run of one row."""
        rows, columns = (_unbroadcast(each.movedim(axis, -1)) for each in (self.rows, self.columns))
        first = int(columns.flatten()[0])
        run = torch.arange(first, first + self.shape[axis], device="cpu")
        if (rows != rows[..., :1]).any() or (columns != run).any():
            return None
        return self.rows.select(axis, 0).flatten().numpy(), first

    def untyped_storage(self) -> Any:
        """vLLM notes each parameter's address."""
        return torch.UntypedStorage()

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"<stand-in for {tuple(self.shape)} of {self.owner.name}>"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func._schema.name.removeprefix("aten::")
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if args and isinstance(args[0], StandIn):
            result = args[0]._followed(name, func, args[1:], kwargs)
        if result is NotImplemented:
            args, kwargs = pytree.tree_map_only(StandIn, _with_values, (args, kwargs))
            return func(*args, **kwargs)
        return result

    def _followed(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The operator's result, where that needs no values."""
        owner, dtype, device = self.owner, self.dtype, self.device
        if name in ("view", "_unsafe_view") and not isinstance(args[0], torch.dtype):
            name, func = "alias", torch.reshape
        if name in _VIEWS:
            views = (func(each, *args, **kwargs) for each in (self.rows, self.columns))
            return pytree.tree_map(lambda r, c: StandIn(owner, r, c, dtype, device), *views)
        if name in ("clone", "_to_copy"):
            dtype, device = kwargs.get("dtype") or dtype, kwargs.get("device") or device
            # vLLM keeps a copy of each parameter on the meta device.
            if dtype.is_floating_point and (isinstance(owner, Source) or device.type == "meta"):
                return StandIn(owner, self.rows, self.columns, dtype, device)
        if isinstance(owner, Slot) and name in ("copy_", "fill_", "zero_"):
            owner.receive(self, torch.as_tensor(args[0] if args else 0))
            return self
        if isinstance(owner, Slot) or func._schema.is_mutable:
            raise Error(
                f"vLLM applies {func} to {owner.name}, which a quantised weight does not allow. "
                "Weights cannot be offloaded, nor come from a --load-format that is not safetensors"
            )
        return NotImplemented


def _unbroadcast(tensor: Tensor) -> Tensor:
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())]


def _with_values(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, StandIn):
        return tensor
    source = tensor.owner
    if isinstance(source, Slot):
        raise Error(
            f"vLLM reads {source.name} while it is being loaded, which Smalti cannot follow"
        )
    logging.getLogger("smalti").warning(
        "%s is dequantised, since vLLM's model needs its floats", source.name
    )
    values = torch.from_numpy(source.weight().dequantize("float32")).flatten(0, -2)
    rows, columns = map(_unbroadcast, (tensor.rows, tensor.columns))
    return values[rows, columns].expand(tensor.shape).to(tensor.device, tensor.dtype).contiguous()
