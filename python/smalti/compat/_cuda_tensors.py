"""PyTorch's CUDA tensors under `--emulate`: CPU tensors whose storage has a label.

The label passes from an operation's inputs to its results. It answers `is_cuda` and `device`, and
tells when a move between the devices has to copy.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._device as default_device
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from smalti.compat._cuda_module import names_gpu
from smalti.compat._repeats import Repeats

_Tensor: Any = torch.Tensor
_ANSWERS = {
    _Tensor.is_cuda.__get__: True,
    _Tensor.is_cpu.__get__: False,
    _Tensor.device.__get__: torch.device("cuda", 0),
    _Tensor.get_device: 0,
    _Tensor.record_stream: None,
}
#: They take a device, and make no tensor.
_PARSERS = (torch.device, torch._C._nn._parse_to)
#: They may share the memory of what they are given.
_WRAPPERS = (torch.as_tensor, torch.asarray)
#: PyTorch's CPU code for these is a hundred times slower in 16 bits than in 32.
_PRODUCTS = frozenset(
    [getattr(torch, name) for name in ("addmm", "baddbmm", "bmm", "matmul", "mm")]
    + [getattr(_Tensor, name) for name in ("__matmul__", "bmm", "matmul", "mm")]
    + [torch.conv1d, torch.conv2d, torch.conv3d, torch.einsum, torch.nn.functional.linear]
)
_BACKEND_KEYS = ("", "CPU", "CUDA", "CompositeExplicitAutograd", "CompositeImplicitAutograd")


def _storages(values: Any) -> list[Any]:
    tensors = [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]
    return [each.untyped_storage() for each in tensors if torch._C._has_storage(each)]


def is_labelled(values: Any) -> bool:
    return any(hasattr(each, "is_emulated") for each in _storages(values))


def label(results: Any, inputs: Any = ()) -> Any:
    """What shares an input's memory stays where that is."""
    old = _storages(inputs)
    for storage in _storages(results):
        if not any(storage is each for each in old):
            storage.is_emulated = True
    return results


def _moved(tensor: Any, to_gpu: bool, *args: Any, copy: bool = False, **kwargs: Any) -> Any:
    result = tensor.to("cpu", *args, copy=copy or to_gpu != is_labelled(tensor), **kwargs)
    return label(result) if to_gpu else result


def _to(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], torch.Tensor) and args[0].is_cpu:
        return _moved(tensor, is_labelled(args[0]), args[0].dtype, *args[1:], **kwargs)
    is_first = bool(args) and isinstance(args[0], (str, int, torch.device))
    device = args[0] if is_first else kwargs.get("device")
    if device is None:
        result = tensor.to(*args, **kwargs)
        return label(result) if is_labelled(tensor) else result
    if not names_gpu(device) and torch.device(device).type != "cpu":
        return tensor.to(*args, **kwargs)
    kwargs.pop("device", None)
    return _moved(tensor, names_gpu(device), *args[is_first:], **kwargs)


def _cuda(tensor: Any, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
    return _to(tensor, "cuda" if device is None else device, **kwargs)


_MOVES: dict[Any, Callable[..., Any]] = {
    _Tensor.to: _to,
    _Tensor.type_as: lambda tensor, other: _to(tensor, other),
    _Tensor.cuda: _cuda,
    _Tensor.cpu: lambda tensor, **kwargs: _moved(tensor, False, **kwargs),
    _Tensor.pin_memory: lambda tensor: tensor.clone(),
}


class _Emulation(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, repeats: Repeats) -> None:
        super().__init__()
        self._repeats = repeats

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in _PARSERS:
            return func(*args, **kwargs)
        if func in _MOVES:
            return _MOVES[func](*args, **kwargs)
        inputs = args, [*kwargs.values()]
        on_gpu = was_on_gpu = is_labelled(inputs)
        if on_gpu and func in _ANSWERS:
            return _ANSWERS[func]
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        device = kwargs.get("device")
        if device is None and func in default_device._device_constructors():
            device = default_device.CURRENT_DEVICE
        if device is not None and (on_gpu := names_gpu(device)):
            kwargs["device"] = "cpu"
        if on_gpu and func in _PRODUCTS:
            results = self._product(func, args, kwargs)
        else:
            results = func(*args, **kwargs)
        if func in _WRAPPERS and on_gpu != was_on_gpu:
            results = results.clone()
        return label(results, inputs) if on_gpu else results

    def _product(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Sums in float32, as a GPU does."""
        values = [*args, *kwargs.values()]
        kind, *others = {
            each.dtype for each in tree_leaves(values) if isinstance(each, torch.Tensor)
        }
        is_narrow = kind in (torch.float16, torch.bfloat16) and not others
        is_typed = "out" in kwargs or any(isinstance(each, torch.dtype) for each in values)
        if not is_narrow or is_typed or torch.is_autocast_enabled("cpu"):
            return func(*args, **kwargs)

        def widened() -> Any:
            wide = [each.float() if isinstance(each, torch.Tensor) else each for each in values]
            named = dict(zip(kwargs, wide[len(args) :], strict=True))
            return func(*wide[: len(args)], **named).to(kind)

        return self._repeats.run((func, *kwargs), f"PyTorch's {func.__name__}", widened, values)


def install(repeats: Repeats) -> None:
    """PyTorch leaves a mode while it runs an operation, so the program's own gradients and
    operators, which it calls from there, enter the mode again."""
    mode: Any = _Emulation(repeats)
    mode.__enter__()
    # The launcher would allocate the operators' results with this, past the mode.
    torch._C._dynamo.guards._empty_strided_cpu = None
    gradient_node: Any = torch.autograd.function.BackwardCFunction
    library: Any = torch.library.Library
    run_gradient, register = gradient_node.apply, library.impl
    by_device: dict[tuple[str, str], tuple[Any, dict[str, Any]]] = {}

    def apply(node: Any, *gradients: Any) -> Any:
        with torch._C.DisableTorchFunction():
            label(gradients)
        with mode:
            return run_gradient(node, *gradients)

    def impl(self: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> Any:
        key = dispatch_key or self.dispatch_key
        if self.ns in ("aten", "prims") or key not in _BACKEND_KEYS:
            return register(self, op_name, fn, dispatch_key, **options)

        name = self.ns, (op_name if isinstance(op_name, str) else op_name.name()).split("::")[-1]
        functions = {key: fn}
        if key in ("CPU", "CUDA"):
            # The CPU's key holds both, for as long as the library that registered it lives.
            owner, earlier = by_device.get(name, (None, {}))
            if owner is not None and owner.m is not None and key not in earlier:
                earlier[key] = fn
                return None
            by_device[name], key = (self, functions), "CPU"

        @functools.wraps(fn)
        def in_mode(*args: Any, **kwargs: Any) -> Any:
            device = "CUDA" if is_labelled((args, kwargs)) else "CPU"
            with mode:
                return functions.get(device, fn)(*args, **kwargs)

        return register(self, op_name, in_mode, key, **options)

    gradient_node.apply, library.impl = apply, impl
