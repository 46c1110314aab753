"""TMA descriptors that a program writes out, in the terms of CUDA's cuTensorMapEncodeTiled."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from smalti import _core
from smalti._errors import refusal
from smalti.language._asynchronous import issue, mbarrier_address
from smalti.language._buffers import Buffer, access_ptr
from smalti.language._tiles import eviction_of
from smalti.language._trace import builder, unsupported
from smalti.language._values import Value, constant_int, nodes_of

#: By CUtensorMapDataType.
_TYPE_BITS = (8, 16, 32, 32, 64, 64, 16, 32, 64, 16)
_SWIZZLE_BYTES = (0, 32, 64, 128)
_LONGEST_BOX = 256


@dataclass(frozen=True, eq=False)
class Descriptor:
    address: _core.Expr
    tensor: Buffer
    rank: int


def create_tma_descriptor(data_type: Any, rank: Any, global_addr: Any, *fields: Any) -> Descriptor:
    """`fields` are `rank` sizes, strides in bytes, extents of the box and steps, each with the
    innermost axis first; then the interleave, swizzle, L2 promotion and fill."""
    rank, code = constant_int(rank, "a descriptor's rank"), constant_int(data_type, "its type")
    if not 1 <= rank <= 5 or len(fields) != 4 * rank + 4:
        raise refusal("a descriptor has 1 to 5 axes, and takes 7 arguments and 4 for each axis")
    sizes, strides = fields[:rank], fields[rank : 2 * rank]
    *numbers, interleave, swizzle, _, fill = (
        constant_int(each, "a descriptor's box and modes") for each in fields[2 * rank :]
    )
    box, steps = numbers[:rank], numbers[rank:]
    pointer = access_ptr(global_addr)
    tensor = pointer.buffer
    if tensor.scope() != "global" or any(index.value != 0 for index in pointer.element.args):
        raise refusal("a descriptor starts at the start of a tensor", "Pass the tensor's `.data`.")
    if code not in range(len(_TYPE_BITS)) or _TYPE_BITS[code] != tensor.dtype.bits:
        raise unsupported(f"the descriptor's type {code} for a tensor of {tensor.dtype}")
    if interleave or fill or set(steps) != {1} or swizzle not in range(len(_SWIZZLE_BYTES)):
        raise unsupported("a descriptor with an interleave, steps, a NaN fill or that swizzle")
    row, width = box[0] * tensor.dtype.bytes, _SWIZZLE_BYTES[swizzle]
    if not all(1 <= each <= _LONGEST_BOX for each in box) or row % 16 or row > (width or math.inf):
        raise refusal(
            f"TMA cannot move a box of {box}",
            f"Its extents are at most {_LONGEST_BOX}, and its rows a multiple of 16 bytes that is "
            "no wider than the swizzle.",
        )
    address = builder().tensor_map(
        tensor._handle, nodes_of(sizes), nodes_of(strides[1:]), box, width
    )
    return Descriptor(address, tensor, rank)


def tma_load(descriptor: Descriptor, mbarrier: Any, smem_addr: Any, *rest: Any) -> None:
    """The thread starts to load one box, at the coordinates in `rest`. Its last item is the
    eviction policy. The program tells the barrier how many bytes to expect."""
    *coordinates, policy = rest
    tile = access_ptr(smem_addr)
    if not isinstance(descriptor, Descriptor) or len(coordinates) != descriptor.rank:
        raise refusal("T.tma_load takes a descriptor, and a coordinate for each of its axes")
    if tile.buffer.scope() != "shared.dyn":
        raise refusal(f"T.tma_load writes to a shared tile, and was given {tile.buffer}")
    eviction = eviction_of(int(policy) if isinstance(policy, Value) else policy)
    hint = "" if eviction == "evict_normal" else f".{eviction}"
    operands = tile.element.address(), descriptor.address, mbarrier_address(mbarrier), *coordinates
    issue(f"tma.load{hint}.{descriptor.rank}d", *operands)
