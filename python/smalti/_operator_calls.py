"""What `smalti.ops` and `torch.ops.smalti` share: the choice of a target, and their arguments."""

import contextvars
import functools
import operator
from typing import Any

import numpy as np

from smalti import _core
from smalti._errors import ArgumentError
from smalti._frameworks import is_on_gpu, is_torch_tensor, like_tensor, on_host, torch_type
from smalti.quant import QuantizedWeight
from smalti.quant._codes import type_name

_Pair = tuple[int, int]
#: Causal, the scale, the window's two sides, and the cap.
Scoring = tuple[bool, float | None, int, int, float]

#: While `smalti.ops.kernels` makes a call: what lists its launches, and runs none.
listing: contextvars.ContextVar[_core.LaunchList | None] = contextvars.ContextVar(
    "listing", default=None
)


@functools.cache
def operators_on(target: str, fast_math: bool = False) -> _core.Operators:
    return _core.Operators(_core.Target.parse(target), fast_math)


@functools.cache
def _gpu_name(ordinal: int) -> str:
    return _core.Target.of_gpu(ordinal).name


def operators_for(tensor: Any, fast_math: bool = False) -> _core.Operators:
    if (launches := listing.get()) is not None:
        return launches.operators(fast_math)
    # PyTorch answers this far sooner than DLPack.
    on_gpu = type(tensor) is not np.ndarray and getattr(tensor, "is_cuda", None)
    if on_gpu is None:
        on_gpu = is_on_gpu(tensor)
    target = _core.imposed_target() or ("cuda" if on_gpu else "cpu")
    if on_gpu and target == "cuda" and _core.gpus_differ():
        target = _gpu_name(tensor.__dlpack_device__()[1])
    return operators_on(target, True) if fast_math else operators_on(target)


def _pair(name: str, value: Any) -> _Pair:
    try:
        down, across = value if isinstance(value, tuple | list) else (value, value)
        return operator.index(down), operator.index(across)
    except (TypeError, ValueError):
        raise ArgumentError(f"conv2d: {name} must be an integer or two, not {value!r}") from None


def window_of(stride: Any, padding: Any, dilation: Any) -> tuple[_Pair, _Pair, _Pair]:
    return _pair("stride", stride), _pair("padding", padding), _pair("dilation", dilation)


def scoring_of(causal: Any, scale: Any, window: Any, softcap: Any) -> Scoring:
    """Attention's options, as the operators take them."""
    left = right = -1
    if window is not None:
        try:
            if isinstance(window, tuple | list):
                left, right = (-1 if side is None else operator.index(side) for side in window)
            elif (left := (right := operator.index(window) - 1)) < 0:
                raise ValueError
        except (TypeError, ValueError):
            raise ArgumentError(
                f"attention: window is (left, right), or a number of keys from 1 up, not {window!r}"
            ) from None
    return bool(causal), None if scale is None else float(scale), left, right, float(softcap or 0)


def check_weight(w: QuantizedWeight, has_counts: bool) -> None:
    if not isinstance(w, QuantizedWeight):
        raise ArgumentError("quant_matmul: w must come from smalti.quant.quantize or load")
    if has_counts != (len(w.shape) == 3):
        raise ArgumentError("quant_matmul: counts go with a weight of (experts, out, in)")


def rounding_of(activations: Any) -> str:
    name = "float8_e4m3" if activations == "fp8" else activations
    return "int8_blocks" if name == "int8_blocks" else type_name(name)


def repacked_weight(
    operators: _core.Operators, x: Any, w: QuantizedWeight, activations: Any, has_counts: bool
) -> _core.RepackedWeight:
    key = operators, getattr(x, "dtype", None), getattr(x, "device", None), activations, has_counts
    if not isinstance(w, QuantizedWeight) or key not in w._repacked:
        check_weight(w, has_counts)
        rounded = None if activations is None else rounding_of(activations)
        upload = functools.partial(like_tensor, x)
        repacked = operators.repack(w._weight, x, rounded, has_counts, upload)
        if listing.get() is not None:
            return repacked
        w._repacked[key] = repacked
    return w._repacked[key]


def as_indices(x: Any, table: Any, name: str) -> Any:
    """Integers of any kind, as int32 beside `x`."""
    if is_on_gpu(table):
        is_wide = is_torch_tensor(table) and table.dtype == torch_type("int64")
        return table.int() if is_wide else table
    given = on_host(table)
    if given.dtype.kind not in "iu" and given.size:
        raise ArgumentError(f"{name}: the tables must hold integers, not {given.dtype}")
    if given.dtype != np.int32:
        given = np.clip(given.astype(np.int64), -1, np.iinfo(np.int32).max).astype(np.int32)
    return like_tensor(x, given) if is_on_gpu(x) else given


def checked_counts(x: Any, counts: Any, name: str = "quant_matmul") -> Any:
    """As int32 beside `x`. Counts on a GPU are not checked, since that would wait for it."""
    if is_on_gpu(counts):
        return as_indices(x, counts, name)
    given, rows = on_host(counts), np.prod(x.shape[:-1], dtype=int)
    if given.dtype.kind not in "iu" or (given < 0).any() or given.sum() != rows:
        raise ArgumentError(f"{name}: counts must be whole numbers that add up to {rows}")
    return like_tensor(x, given.astype(np.int32))
