"""For kernels that schedule themselves: mbarriers, and copies and products that they await.

These are single instructions of the machine, so they run on CUDA and in the emulator only.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from smalti import _core
from smalti._errors import refusal
from smalti.language import _tiles
from smalti.language._buffers import Buffer, Region, access_ptr, first_element, slice_of
from smalti.language._functions import shape_tuple
from smalti.language._launch import block_rank_in_cluster, open_kernel
from smalti.language._loops import Annotations, copy_in_loop
from smalti.language._trace import builder, current, unsupported
from smalti.language._values import Value, apply, constant_int, node_of

_REGISTER_COUNTS = range(24, 257, 8)
_WARP = 32


def issue(instruction: str, *operands: Any) -> None:
    nodes = [each if isinstance(each, _core.Expr) else node_of(each) for each in operands]
    builder().issue(instruction, nodes)


def alloc_barrier(arrive_count: int | Sequence[int]) -> Buffer:
    """An mbarrier for each count. A phase of one ends when that many threads have arrived."""
    counts = [constant_int(each, "arrive_count") for each in shape_tuple(arrive_count)]
    current().has_mbarriers = True
    return Buffer(builder().barriers(current().name("barrier"), counts))


def mbarrier_address(given: Any) -> _core.Expr:
    if not slice_of(given, "a barrier operation").buffer.is_barrier:
        raise refusal(f"{given} is not a barrier", "Allocate one with T.alloc_barrier.")
    return first_element(given, "a barrier operation").address()


def mbarrier_wait_parity(mbarrier: Any, parity: Any) -> None:
    """Waits until the phase with that parity has ended."""
    is_remote = slice_of(mbarrier, "a barrier operation").buffer.id in current().cluster_barriers
    issue(
        "mbarrier.acquire_remote" if is_remote else "mbarrier.wait",
        mbarrier_address(mbarrier),
        parity,
    )


def mbarrier_arrive(mbarrier: Any, cta_id: Any = None) -> None:
    """With `cta_id`, at that barrier in the cluster's block of that rank."""
    if cta_id is None:
        issue("mbarrier.arrive", mbarrier_address(mbarrier))
    else:
        issue("mbarrier.release_remote", mbarrier_address(mbarrier), cta_id)


def mbarrier_expect_tx(mbarrier: Any, tx: Any) -> None:
    """Makes the phase wait for `tx` more bytes."""
    issue("mbarrier.expect", mbarrier_address(mbarrier), tx)


def mbarrier_arrive_expect_tx(mbarrier: Any, tx: Any) -> None:
    issue("mbarrier.arrive_expect", mbarrier_address(mbarrier), tx)


def fence_proxy_async() -> None:
    """Orders the thread's accesses to shared memory before later TMA and wgmma."""
    issue("fence.proxy")


def as_multicast(source: _core.Slice, mask: Any) -> Region:
    """What a block loads: if its rank is in the mask, the box that the mask's first block names."""
    if mask is None:
        return Region(source)
    build, size = builder(), math.prod(open_kernel()._sides)
    ranks = constant_int(mask, "cluster_mask")
    if not 0 < ranks < 1 << size or source.buffer.scope != "global":
        raise refusal(
            f"a multicast loads from a tensor, with a mask of the cluster's {size} blocks"
        )
    if not all(map(build.is_position, source.origin)):
        raise unsupported(
            "a multicast from indices that are read or passed in", "Let each block load its own."
        )
    build.note("each block of the cluster_mask loads the box itself", False)
    own, rank = Value(build.block[0]), block_rank_in_cluster()
    first = (ranks & -ranks).bit_length() - 1
    leader = own - rank + first
    if ranks + 1 != 1 << size:
        leader = apply("select", (ranks >> rank & 1) != 0, leader, own)
    origin = [_given(each, own._node, leader) for each in source.origin]
    return Region(_core.Slice.box(source.buffer, origin, source.extents))


def tma_copy(
    src: Any,
    dst: Any,
    *,
    barrier: Any = None,
    cluster_mask: Any = None,
    leader_scope_threads: int | None = None,
    eviction_policy: str | None = None,
    annotations: Annotations = None,
) -> None:
    """A load adds its bytes to the phase of `barrier`, and does not wait. A store is a T.copy.

    With `leader_scope_threads`, each group of that many threads makes a copy of its own, at the
    indices that its first thread has.
    """
    mask = (annotations or {}).get("cluster_mask", cluster_mask)
    source = as_multicast(slice_of(src, "T.tma_copy"), mask)._as_slice()
    destination, eviction = (
        slice_of(dst, "T.tma_copy"),
        _tiles.eviction_of(eviction_policy, annotations),
    )
    scopes = source.buffer.scope, destination.buffer.scope
    group = (annotations or {}).get("leader_scope_threads", leader_scope_threads)
    if scopes == ("shared", "global"):
        _copy_by_groups(source, destination, None, group, eviction)
    elif scopes != ("global", "shared") or source.buffer.dtype != destination.buffer.dtype:
        raise refusal("T.tma_copy moves one type between a tensor and a shared tile", "Use T.copy.")
    elif barrier is None:
        raise refusal("a T.tma_copy into shared memory needs a barrier", "Pass one, or use T.copy.")
    else:
        _copy_by_groups(source, destination, mbarrier_address(barrier), group, eviction)


def _given(node: _core.Expr, variable: _core.Expr, value: Any) -> _core.Expr:
    return (
        builder().expand(node).given(lambda each: node_of(value) if each.same(variable) else None)
    )


def _for_thread(node: _core.Expr, thread: int) -> _core.Expr:
    return _given(node, builder().thread, thread)


def _copy_by_groups(
    source: _core.Slice,
    destination: _core.Slice,
    barrier: _core.Expr | None,
    group: Any,
    eviction: str,
) -> None:
    build, path = builder(), "any" if barrier is None else "tma"
    first, count = build.threads
    size = count if group is None else constant_int(group, "leader_scope_threads")
    if group is not None and (size < 1 or size % _WARP != 0):
        raise refusal(f"leader_scope_threads is {size}", f"Give a multiple of {_WARP}.")
    indices = [*source.origin, *destination.origin, *([] if barrier is None else barrier.args)]
    if (
        group is None
        or (build.active_threads() or count) <= size
        or all(_for_thread(each, first).same(build.expand(each)) for each in indices)
    ):
        build.copy(source, destination, path, barrier, eviction)
        return
    source, destination, falls_short = source.paired_with(destination)
    if falls_short:
        raise refusal(f"the copy from {source} to {destination} needs the same extents on both")
    thread = Value(build.thread)
    for leader in range(first - first % size, first + count, size):
        if barrier is None:
            build.begin_if(node_of((thread >= leader) & (thread < leader + size)))
        else:
            build.begin_if(node_of(thread == leader))
        own_source, own_destination = (
            _core.Slice.box(box.buffer, [_for_thread(at, leader) for at in box.origin], box.extents)
            for box in (source, destination)
        )
        build.copy(
            own_source,
            own_destination,
            path,
            None if barrier is None else _for_thread(barrier, leader),
            eviction,
        )
        build.end()


def tma_store_arrive() -> None:
    """Closes a group of the TMA stores that the thread has started in imported functions."""
    issue("tma.commit")


def tma_store_wait(count: int = 0, read: bool = True) -> None:
    """Waits until all but `count` groups have read their tiles, or without `read` are complete."""
    issue("tma.wait_read" if read else "tma.wait", constant_int(count, "the number of groups"))


def _prefetch(level: str, element: Any) -> None:
    place = first_element(element, "a prefetch")
    if slice_of(element, "a prefetch").buffer.scope == "global":
        issue(f"prefetch.{level}", place.address())


def prefetch_l1(addr: Any) -> None:
    """Starts to bring an element of a tensor into the L1 cache."""
    _prefetch("L1", addr)


def prefetch_l2(addr: Any, eviction_policy: str | None = None) -> None:
    """Starts to bring an element of a tensor into the L2 cache."""
    if eviction_policy not in (None, "evict_normal", "evict_last"):
        raise refusal(f"a prefetch takes evict_normal or evict_last, and not {eviction_policy!r}")
    _prefetch("L2" if eviction_policy is None else f"L2::{eviction_policy}", addr)


def async_copy(
    src: Any,
    dst: Any,
    *,
    coalesced_width: int | None = None,
    annotations: Annotations = None,
    loop_layout: Any = None,
) -> None:
    """Starts a group of cp.async copies, which T.ptx_wait_group waits for."""
    source, destination = slice_of(src, "T.async_copy"), slice_of(dst, "T.async_copy")
    scopes = source.buffer.scope, destination.buffer.scope
    if scopes != ("global", "shared") or source.buffer.dtype != destination.buffer.dtype:
        raise refusal("T.async_copy moves one type from a tensor to a shared tile", "Use T.copy.")
    if not copy_in_loop(source, destination, loop_layout, True):
        builder().copy(source, destination, "async", None)
    ptx_commit_group()


def ptx_cp_async(
    dst_access_ptr: Any, src_access_ptr: Any, num_elems: Any, predicate: Any = None
) -> None:
    """Copies 4, 8 or 16 bytes; zeros where the predicate is false or the source is outside."""
    target, source = access_ptr(dst_access_ptr), access_ptr(src_access_ptr)
    tensor, count = source.buffer, constant_int(num_elems, "num_elems")
    size = count * tensor.dtype.bytes
    if size not in (4, 8, 16) or (tensor.scope(), target.buffer.scope()) != (
        "global",
        "shared.dyn",
    ):
        raise refusal("T.ptx_cp_async moves 4, 8 or 16 bytes from a tensor to a shared tile")
    valid = Value(node_of(True if predicate is None else predicate))
    indices = [Value(builder().let("index", each)) for each in source.element.args]
    for index, extent in zip(indices, tensor.shape, strict=True):
        valid = apply("and", valid, (index >= 0) & (index < extent))
    elements = apply("select", valid, apply("min", tensor.shape[-1] - indices[-1], count), 0)
    operands = target.element.address(), tensor[indices]._node.address()
    issue(f"cp.async.{size}", *operands, elements * tensor.dtype.bytes)


def ptx_commit_group() -> None:
    issue("cp.async.commit")


def ptx_wait_group(num: Any) -> None:
    """Waits until at most `num` of the thread's groups of copies are pending."""
    issue("cp.async.wait", constant_int(num, "the number of groups"))


def cp_async_barrier_noinc(barrier: Any) -> None:
    """Arrives at the barrier once the thread's copies are complete."""
    builder().note("the thread waits for its copies here, and then arrives", False)
    ptx_commit_group()
    ptx_wait_group(0)
    fence_proxy_async()
    mbarrier_arrive(barrier)


def wgmma_gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: _tiles.GemmWarpPolicy = _tiles.GemmWarpPolicy.Square,
    clear_accum: Any = False,
    annotations: Annotations = None,
) -> None:
    """A T.gemm that only T.wait_wgmma waits for."""
    _tiles.multiply((A, B, C), (transpose_A, transpose_B), policy, clear_accum, self_timed=True)


def wait_wgmma(id: Any) -> None:
    """Waits until at most `id` of the warpgroup's products are pending."""
    issue("wgmma.wait", constant_int(id, "the number of products"))


def warpgroup_wait(num_mma: Any) -> None:
    wait_wgmma(num_mma)


def warpgroup_arrive() -> None:
    """Orders the warpgroup's accesses to registers before its later products."""
    issue("wgmma.fence")


def warpgroup_commit_batch() -> None:
    """Closes a group of products. T.wgmma_gemm closes its own, so this one is empty."""
    issue("wgmma.commit")


def set_max_nreg(reg_count: int, is_inc: int) -> None:
    """Moves registers to or from the warpgroup, so that each of its threads has `reg_count`."""
    if constant_int(reg_count, "reg_count") not in _REGISTER_COUNTS:
        raise refusal(
            f"a thread cannot have {reg_count} registers", "Give a multiple of 8 from 24 to 256."
        )
    builder().resident_blocks(1)
    issue("registers.grow" if is_inc else "registers.shrink", reg_count)


def inc_max_nreg(reg_count: int) -> None:
    set_max_nreg(reg_count, 1)


def dec_max_nreg(reg_count: int) -> None:
    set_max_nreg(reg_count, 0)
