"""A quantised weight as one tensor of bytes and a string that describes them, which is all that an
operator may take. So a graph that multiplies by a weight holds the whole of it.

On a CPU the bytes hold the arrays of a weight's file, and a product keeps a repacked copy aside. On
a GPU, where memory is short, they hold the codes only once, in the order that its product reads.
"""

from __future__ import annotations

import functools
import json
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from smalti import _core
from smalti._errors import Error
from smalti._frameworks import torch_type
from smalti._operator_calls import operators_for
from smalti._torch import code_kernels
from smalti._torch.code_kernels import UNIT_COLUMNS, UNIT_ROWS
from smalti._torch.definitions import launch
from smalti.quant._codes import pack_rows
from smalti.quant._files import Header
from smalti.quant._formats import Format
from smalti.quant._weight import QuantizedWeight, largest_of

_ALIGNMENT = 128
_TYPES = {
    "errors": torch.float64,
    "factor": torch.float32,
    "levels": torch.float32,
    **dict.fromkeys(("stored_at", "code_places", "position_places"), torch.int32),
}

_aside: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def kept_aside(data: Tensor) -> dict[Hashable, Any]:
    """What has been derived from these bytes. It lasts as long as they do, unchanged."""
    state = data.storage_offset(), None if data.is_inference() else data._version
    kept = _aside.setdefault(data.untyped_storage(), {})
    if kept.get("state") != state:
        kept.clear()
        kept["state"] = state
    return kept


def runs_gpu_programs(device: Any) -> bool:
    """The emulator runs them on a CPU's tensors."""
    return (_core.imposed_target() or device.type).startswith(("cuda", "emulator"))


def _repack(weight: _core.Weight, x: Tensor, has_experts: bool) -> _core.RepackedWeight:
    """Into arrays of the host."""
    return operators_for(x).repack(weight, x, None, has_experts, np.asarray)


class Layout:
    """Where each of a weight's arrays lies among its bytes."""

    def __init__(self, description: str) -> None:
        fields = json.loads(description)
        self.description = description
        self.format = Format(*fields["format"])
        self.shape = tuple(fields["shape"])
        self.has_order: bool = fields["has_order"]
        self.source_dtype: str = fields["source_dtype"]
        #: The type of x for which a GPU's product finds the weight ready, or None.
        self.repacked_for = fields["repacked_for"] and getattr(torch, fields["repacked_for"])
        if self.repacked_for and fields["release"] != _core.version:
            raise Error(
                f"this weight was laid out for a GPU by Smalti {fields['release']}, and this is "
                f"{_core.version}: load the model from its state_dict or its folder"
            )
        self.experts, self.rows, self.columns = (1, *self.shape)[-3:]
        self.bits = _core.type_bits(self.format.dtype)
        is_wide = _core.type_bits(self.format.scale_dtype) >= 16
        self.scale_type = torch_type(self.format.scale_dtype if is_wide else "bfloat16")
        self.kept = -(-self.columns // 4) * 2 if self.format.sparse else self.columns
        self.sections: dict[str, tuple[int, int]] = {}
        self.end = 0
        for name, size in self._sizes().items():
            self.sections[name] = self.end, size
            self.end += -(-size // _ALIGNMENT) * _ALIGNMENT
        self._offsets: list[int] = []
        self._template: _core.RepackedWeight | None = None

    def _sizes(self) -> dict[str, int]:
        """In bytes. The codes come last, since the rest of a repacked weight follows them."""
        group, all_rows = self.format.group_size, self.experts * self.rows
        scale_rows = self.experts if group == "tensor" else all_rows
        groups = 1 if isinstance(group, str) else -(-self.columns // group)
        width = UNIT_COLUMNS // (1 + self.format.sparse)
        places = 4 * UNIT_ROWS * width if self.repacked_for else 0

        def plane(bits: int) -> int:
            if not self.repacked_for:
                return int(all_rows * -(-self.kept * bits // 8))
            units = self.experts * -(-self.rows // UNIT_ROWS) * -(-self.kept // width)
            return int(units * UNIT_ROWS * width * bits // 8)

        return {
            "errors": 16,
            "factor": 4,
            "levels": 4 * (2 << self.bits),
            "scales": scale_rows * groups * self.scale_type.itemsize,
            "zeros": scale_rows * -(-groups * self.bits // 8) * self.format.zero_point,
            "stored_at": 4 * self.columns * self.has_order,
            "code_places": places,
            "position_places": places * self.format.sparse,
            "codes": plane(self.bits),
            "positions": plane(2) * self.format.sparse,
        }

    def section(self, data: Tensor, name: str) -> Tensor:
        start, size = self.sections[name]
        dtype = self.scale_type if name == "scales" else _TYPES.get(name, torch.uint8)
        return data[start : start + size].view(dtype)

    def place(self, repacked: _core.RepackedWeight) -> list[int]:
        """The offset of each of a repacked weight's tensors, and then their end."""
        offsets = [self.sections["codes"][0]]
        for each in repacked.tensors:
            offsets.append(offsets[-1] + -(-each.size // _ALIGNMENT) * _ALIGNMENT)
        self._offsets, self._template = offsets[:-1], repacked.without_tensors()
        return offsets

    def repacked(self, data: Tensor, x: Tensor) -> _core.RepackedWeight:
        """For an x of the type `repacked_for`."""
        if self._template is None:  # The bytes come from another process.
            blank = self.format.empty(self.shape)
            blank.order = list(range(self.columns)) if self.has_order else []
            self.place(_repack(blank, x, len(self.shape) == 3))
        assert self._template is not None
        return self._template.inside(data, self._offsets)


layout_of = functools.cache(Layout)


def _recoding(stated: Format, x: Tensor) -> Any:
    """The code that a GPU's product has for each of the format's, read from a unit full of it."""
    bits = _core.type_bits(stated.dtype)
    probe = stated._replace(sparse=False).empty((UNIT_ROWS << bits, UNIT_COLUMNS))
    codes = np.arange(1 << bits, dtype=np.uint8).repeat(UNIT_ROWS * UNIT_COLUMNS)
    probe.codes[...] = pack_rows(codes.reshape(-1, UNIT_COLUMNS), bits)
    return _repack(probe, x, False).tensors[0].reshape(1 << bits, -1)[:, 0] & (1 << bits) - 1


@functools.cache
def _places(find: Callable[..., list[list[int]]], *kind: int) -> Any:
    first, last, shift = np.array(find(*kind), np.int32).T
    return first | last << 10 | shift << 20


def _decoding(layout: Layout, x: Tensor) -> Any:
    """The reverse of `_recoding`. Of two codes for zero, it gives the first."""
    decoding = np.zeros(1 << layout.bits, np.uint8)
    for code, recoded in reversed(list(enumerate(_recoding(layout.format, x)))):
        decoding[recoded] = code
    return decoding


def stored(weight: QuantizedWeight, device: Any, dtype: Any) -> tuple[Tensor, str]:
    """The bytes on that device, for rows of that type, and their description."""
    header, core, device = weight._header, weight._weight, torch.device(device)
    fields = {
        "format": header.format,
        "shape": header.shape,
        "has_order": bool(core.order),
        "source_dtype": header.source_dtype,
        "repacked_for": None,
    }
    if device.type != "meta" and runs_gpu_programs(device):
        ready = "float16" if dtype == torch.float16 else "bfloat16"
        fields.update(repacked_for=ready, release=_core.version)
    layout = layout_of(json.dumps(fields))
    levels = np.array(core.levels, np.float32)
    arrays: dict[str, Any] = {
        "errors": np.array([header.error, header.max_error]),
        "factor": np.array([core.factor]),
        "levels": np.concatenate([levels, levels]),
        "scales": core.scales,
        "zeros": core.zeros,
        "stored_at": np.argsort(core.order),
    }
    pieces, offsets = [], [layout.end]
    if layout.repacked_for:
        x = torch.empty(0, dtype=layout.repacked_for, device=device)
        repacked = _repack(core, x, len(header.shape) == 3)
        pieces, offsets = repacked.tensors, layout.place(repacked)
        arrays["levels"] = np.concatenate([levels, levels[_decoding(layout, x)]])
        arrays["code_places"] = _places(_core.gpu_code_places, layout.bits, header.format.sparse)
        if header.format.sparse:
            arrays["position_places"] = _places(_core.gpu_position_places)
    else:
        arrays.update(codes=core.codes, positions=core.positions)
    data = torch.zeros(offsets[-1], dtype=torch.uint8, device="cpu")
    for name, array in arrays.items():
        if array.size:
            layout.section(data, name).copy_(torch.from_numpy(array.reshape(-1)))
    for piece, offset in zip(pieces, offsets, strict=False):
        data[offset : offset + piece.size] = torch.from_numpy(piece)
    return data.to(device), layout.description


def _plain_plane(data: Tensor, layout: Layout, name: str, decoding: Any) -> Tensor:
    bits = len(decoding).bit_length() - 1
    extent = data[:1].as_strided((layout.experts, layout.rows, layout.kept), (0, 0, 0))
    parts = layout.section(data, f"{name}s"), layout.section(data, f"{name}_places")
    codes = launch(code_kernels.repacked_codes, (bits, layout.format.sparse), extent, *parts)
    table = torch.from_numpy(decoding).to(data.device)
    step = max((1 << 24) // layout.kept, 1)
    return torch.cat([pack_rows(table[each.int()], bits) for each in codes.split(step)])


def restored(data: Tensor, description: str) -> QuantizedWeight:
    """The reverse of `stored`."""
    layout = layout_of(description)
    if data.is_meta:
        raise Error("a quantised weight on the meta device has no values")
    sections = {name: layout.section(data, name) for name in layout.sections}
    if layout.repacked_for:
        sections["codes"] = _plain_plane(data, layout, "code", _gpu_decoding(layout, data))
        if layout.format.sparse:
            same = np.arange(4, dtype=np.uint8)
            sections["positions"] = _plain_plane(data, layout, "position", same)
    core = layout.format.empty(layout.shape)
    sections["scales"] = sections["scales"].float()
    for name in ("codes", "positions", "zeros", "scales"):
        array = getattr(core, name)
        array[...] = sections[name].numpy(force=True).reshape(array.shape)
    core.factor = sections["factor"].item()
    core.order = sections["stored_at"].argsort().tolist()
    header = Header(layout.format, layout.shape, layout.source_dtype, *sections["errors"].tolist())
    return QuantizedWeight(header, core, data.new_empty(0))


def _gpu_decoding(layout: Layout, data: Tensor) -> Any:
    """From the levels, so that it needs no GPU."""
    own, recoded = layout.section(data, "levels").view(torch.int32).view(2, -1).numpy(force=True)
    return (recoded[:, None] == own).argmax(1).astype(np.uint8)


def dequantized(data: Tensor, layout: Layout, rows: Tensor, dtype: Any) -> Tensor:
    """Those rows, counted through all the experts, where the bytes are."""
    stated = layout.format
    options = (
        *(layout.bits, stated.group_size, stated.zero_point, stated.sparse, layout.has_order),
        *(bool(layout.repacked_for), layout.scale_type, dtype),
    )
    names = "codes", "code_places", "positions", "position_places", "zeros", "scales", "levels"
    parts = [layout.section(data, name) for name in (*names, "factor", "stored_at")]
    extent = data[:1].as_strided((layout.rows, layout.columns), (0, 0))
    limit = largest_of(layout.source_dtype)
    return launch(code_kernels.dequantize, options, rows, extent, *parts, limit)
