"""Operations on whole tiles. Arguments that only tune TileLang's passes have no effect."""

from __future__ import annotations

import enum
from typing import Any

from smalti import _core
from smalti._errors import refusal
from smalti.language._buffers import slice_of
from smalti.language._local_reductions import reduce_locally
from smalti.language._loops import Annotations, copy_in_loop
from smalti.language._trace import builder, current, unsupported
from smalti.language._values import constant_flag, constant_int, node_of


class GemmWarpPolicy(enum.IntEnum):
    """How the warps of a block share the result of T.gemm."""

    Square = 0
    FullRow = 1
    FullCol = 2


#: In the order of TileLang's numbers for them.
_EVICTIONS = ("evict_normal", "evict_first", "evict_last")


def eviction_of(policy: str | int | None, annotations: Annotations = None) -> str:
    given = (annotations or {}).get("eviction_policy", policy) or 0
    if given in range(len(_EVICTIONS)):
        return _EVICTIONS[given]
    if given not in _EVICTIONS:
        raise refusal(f"there is no eviction policy {given!r}", f"Use {', '.join(_EVICTIONS)}.")
    return str(given)


def copy(
    src: Any,
    dst: Any,
    *,
    coalesced_width: int | None = None,
    disable_tma: bool = False,
    eviction_policy: str | None = None,
    prefer_instruction: str | None = None,
    annotations: Annotations = None,
    loop_layout: Any = None,
) -> None:
    """Copies and casts. An element stands for the tile of the other side's shape from there."""
    path = "no_tma" if disable_tma or (annotations or {}).get("disable_tma") else "any"
    source, destination = slice_of(src, "T.copy"), slice_of(dst, "T.copy")
    if not copy_in_loop(source, destination, loop_layout, False):
        builder().copy(source, destination, path, None, eviction_of(eviction_policy, annotations))


def fill(buffer: Any, value: Any, annotations: Annotations = None) -> None:
    builder().fill(slice_of(buffer, "T.fill"), node_of(value, "float64"))


def clear(buffer: Any, annotations: Annotations = None) -> None:
    builder().fill(slice_of(buffer, "T.clear"), node_of(0))


def multiply(
    operands: tuple[Any, Any, Any],
    transposes: tuple[Any, Any],
    policy: Any,
    clear: Any,
    self_timed: bool,
    metadata: tuple[_core.Slice | None, bool] = (None, False),
) -> None:
    a, b, c = (slice_of(each, "T.gemm") for each in operands)
    transpose_a, transpose_b = (constant_flag(each, "a transpose") for each in transposes)
    warps = GemmWarpPolicy(policy).name
    builder().gemm(a, b, c, transpose_a, transpose_b, node_of(clear), warps, self_timed, *metadata)


def gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    k_pack: int = 1,
    mbar: Any = None,
    annotations: Annotations = None,
    wg_wait: int = 0,
) -> None:
    """`C += A @ B`, or `C = A @ B` where `clear_accum` holds."""
    if mbar is not None:
        raise unsupported("a T.gemm that signals a barrier", "That form is Blackwell's.")
    multiply((A, B, C), (transpose_A, transpose_B), policy, clear_accum, self_timed=False)


def _axis(source: _core.Slice, dim: Any) -> int:
    """A tensor that is found by its address has one more axis in front."""
    axis = constant_int(dim, "dim")
    return axis + (axis >= 0 and source.buffer.id in current().addressed)


#: The operator of each reduction, and whether it takes absolute values first.
_REDUCTIONS = {
    "sum": ("add", False),
    "abssum": ("add", True),
    "prod": ("mul", False),
    "max": ("max", False),
    "absmax": ("max", True),
    "min": ("min", False),
    "bitand": ("bitand", False),
    "bitor": ("bitor", False),
    "bitxor": ("bitxor", False),
}


def reduce(
    buffer: Any,
    out: Any,
    reduce_type: str,
    dim: int = -1,
    clear: bool = True,
    batch: int = 1,
    nan_propagate: bool = False,
    annotations: Annotations = None,
) -> None:
    """Reduces axis `dim` in the type of `out`. With `clear=False`, the old `out` counts once."""
    if reduce_type not in _REDUCTIONS:
        raise refusal(f"there is no reduction {reduce_type!r}", f"Use {', '.join(_REDUCTIONS)}.")
    op, absolute = _REDUCTIONS[reduce_type]
    source, destination = (slice_of(each, f"T.reduce_{reduce_type}") for each in (buffer, out))
    asked = nan_propagate, (annotations or {}).get("nan_propagate", False)
    keeps_nan = any(constant_flag(each, "nan_propagate") for each in asked)
    flags = constant_flag(clear, "clear"), absolute, keeps_nan
    run = reduce_locally if source.buffer.scope == "local" else builder().reduce
    run(op, source, destination, _axis(source, dim), *flags)


def _reduction(kind: str) -> Any:
    def plain(
        buffer: Any,
        out: Any,
        dim: int = -1,
        clear: bool = True,
        batch: int = 1,
        annotations: Annotations = None,
    ) -> None:
        reduce(buffer, out, kind, dim, clear)

    def extreme(
        buffer: Any,
        out: Any,
        dim: int = -1,
        clear: bool = True,
        batch: int = 1,
        nan_propagate: bool = False,
        annotations: Annotations = None,
    ) -> None:
        reduce(buffer, out, kind, dim, clear, batch, nan_propagate, annotations)

    function = extreme if kind in ("max", "min", "absmax") else plain
    function.__name__ = function.__qualname__ = f"reduce_{kind}"
    function.__doc__ = reduce.__doc__
    return function


reduce_sum, reduce_max, reduce_min, reduce_absmax = map(_reduction, ("sum", "max", "min", "absmax"))
reduce_bitand, reduce_bitor, reduce_bitxor = map(_reduction, ("bitand", "bitor", "bitxor"))


def reduce_abssum(
    buffer: Any, out: Any, dim: int = -1, batch: int = 1, annotations: Annotations = None
) -> None:
    reduce(buffer, out, "abssum", dim)


def _scan(op: str, src: Any, dst: Any, dim: int, reverse: bool) -> None:
    source, destination = slice_of(src, "a scan"), slice_of(src if dst is None else dst, "a scan")
    builder().scan(op, source, destination, _axis(source, dim), constant_flag(reverse, "reverse"))


def scan(src: Any, dst: Any, scan_type: str, dim: int = 0, reverse: bool = False) -> None:
    """An inclusive scan along `dim` with one of T.reduce's operators; in place if `dst` is None."""
    kinds = [kind for kind, (_, absolute) in _REDUCTIONS.items() if not absolute]
    if scan_type not in kinds:
        raise refusal(f"there is no scan {scan_type!r}", f"Use {', '.join(kinds)}.")
    _scan(_REDUCTIONS[scan_type][0], src, dst, dim, reverse)


def cumsum(
    src: Any, dst: Any = None, dim: int = 0, reverse: bool = False, annotations: Annotations = None
) -> None:
    """Inclusive running sums along `dim`; in place without a `dst`."""
    _scan("add", src, dst, dim, reverse)


def cummax(
    src: Any, dst: Any = None, dim: int = 0, reverse: bool = False, annotations: Annotations = None
) -> None:
    """Inclusive running maxima along `dim`; in place without a `dst`."""
    _scan("max", src, dst, dim, reverse)
