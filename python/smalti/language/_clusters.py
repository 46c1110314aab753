"""Clusters: neighbouring blocks that run at the same time, and so can wait for each other."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from smalti import _core
from smalti._errors import refusal
from smalti.language._allocate import alloc_local
from smalti.language._asynchronous import alloc_barrier, as_multicast, issue, mbarrier_arrive
from smalti.language._buffers import Buffer, slice_of
from smalti.language._launch import (
    Kernel,
    flat_thread,
    get_block_binding,
    get_block_extent,
    open_kernel,
)
from smalti.language._loops import Annotations, Parallel, vectorized
from smalti.language._tiles import copy
from smalti.language._trace import builder, current, unsupported
from smalti.language._values import Value, constant_int, node_of, nodes_of

_PIECE_BYTES = 16


class ClusterKernel(Kernel):
    """A T.Kernel that must name its `cluster_dims`."""

    __module__ = "smalti.language"

    def __init__(self, *blocks: Any, cluster_dims: int | Sequence[int], **options: Any) -> None:
        super().__init__(*blocks, cluster_dims=cluster_dims, **options)


def get_cluster_dims() -> list[int]:
    return list(open_kernel()._sides)


def get_cluster_size() -> int:
    return math.prod(get_cluster_dims())


def get_cluster_id(dim: int = 0) -> Value:
    """The cluster's place in the grid of clusters."""
    return get_block_binding(dim) // get_cluster_dims()[dim]


def get_cluster_ids() -> list[Value]:
    return [get_cluster_id(axis) for axis in range(len(open_kernel()._blocks))]


def get_cluster_extent(dim: int = 0) -> Any:
    return get_block_extent(dim) // get_cluster_dims()[dim]


def get_cluster_extents() -> list[Any]:
    return [get_cluster_extent(axis) for axis in range(3)]


def alloc_cluster_barrier(arrive_count: int | Sequence[int]) -> Buffer:
    """As T.alloc_barrier. A thread that has waited for it sees what another block stored before
    it arrived."""
    barriers = alloc_barrier(arrive_count)
    current().cluster_barriers.add(barriers._handle.id)
    return barriers


def copy_cluster(
    src: Any,
    dst: Any,
    *,
    dst_block: Any = None,
    cluster_mask: int | None = None,
    remote_barrier: Any = None,
    eviction_policy: str | None = None,
    coalesced_width: int | None = None,
    annotations: Annotations = None,
    loop_layout: Any = None,
) -> None:
    """Copies into the tile `dst` of the block of rank `dst_block`, and then arrives once at that
    block's `remote_barrier`. Or, with `cluster_mask`, loads the same box into those blocks."""
    given = annotations or {}
    dst_block, mask = given.get("dst_block", dst_block), given.get("cluster_mask", cluster_mask)
    if dst_block is None:
        if remote_barrier is not None:
            raise refusal("a remote_barrier needs a dst_block")
        source = as_multicast(slice_of(src, "T.copy_cluster"), mask)
        return copy(source, dst, eviction_policy=eviction_policy, annotations=annotations)
    if mask is not None:
        raise refusal("T.copy_cluster takes a dst_block or a cluster_mask, and not both")
    _send(slice_of(src, "T.copy_cluster"), slice_of(dst, "T.copy_cluster"), dst_block)
    if remote_barrier is not None:
        issue("cluster.fence")
        builder().barrier(False)
        builder().begin_if(node_of(flat_thread() == builder().threads[0]))
        mbarrier_arrive(remote_barrier, dst_block)
        builder().end()


def _send(source: _core.Slice, destination: _core.Slice, block: Any) -> None:
    tile = Buffer(destination.buffer)
    source, destination, falls_short = source.paired_with(destination)
    if destination.buffer.scope != "shared" or falls_short:
        raise refusal(f"the copy to another block needs a shared tile of the extents of {source}")
    if (rank := node_of(block).value) is not None and not 0 <= rank < get_cluster_size():
        raise refusal(f"there is no block {rank} in a cluster of {get_cluster_size()}")
    *rows, columns = [constant_int(Value(each), "an extent") for each in source.long_extents] or [1]
    lanes = _PIECE_BYTES * 8 // tile.dtype.bits
    start = Value(builder().expand(destination.origin[-1]))
    # A piece lies in one row, and no swizzle parts it.
    sizes = start, tile.shape[-1], Value(destination.extents[-1])
    while lanes > 1 and any(node_of(each % lanes).simplified().value != 0 for each in sizes):
        lanes //= 2
    if tile._handle.id in current().reordered:
        lanes = 1
    if tile.dtype.bits < 8 or lanes * tile.dtype.bits < 16:
        raise unsupported(f"sending single bytes of {tile}", "Copy whole pairs of them.")
    held = alloc_local(lanes, tile.dtype)
    with Parallel(*rows, columns // lanes) as point:
        *row, piece = point

        def element(box: _core.Slice, lane: Any) -> _core.Expr:
            offsets = [*row, piece * lanes + lane]
            return box.element(nodes_of(offsets[: len(box.long_extents)]))

        with vectorized(lanes) as lane:
            held[lane] = Value(element(source, lane))
        operands = element(destination, 0).address(), held[0]._node.address(), block
        issue(f"cluster.store.{lanes * tile.dtype.bytes}", *operands)


def _together(name: str) -> None:
    if any(block.is_parallel for block in current().blocks):
        raise refusal(
            f"T.cluster_{name} needs all the threads together, and stands inside T.Parallel",
            "Move it out of the loop, or make the loop T.serial.",
        )
    issue(f"cluster.{name}")


def cluster_sync() -> None:
    """Waits for every thread of the cluster. All then see what each has stored to tensors."""
    _together("sync")


def cluster_arrive() -> None:
    """The first half of T.cluster_sync, which does not wait."""
    _together("arrive")


def cluster_arrive_relaxed() -> None:
    """As T.cluster_arrive, but the other threads need not see what this one has stored."""
    _together("arrive_relaxed")


def cluster_wait() -> None:
    """Waits until every thread of the cluster has arrived, as this one must have."""
    _together("wait")
