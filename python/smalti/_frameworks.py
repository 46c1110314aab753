"""What the launcher needs from NumPy, PyTorch and other DLPack frameworks.

PyTorch is imported only for a GPU kernel that has no tensor of another framework to follow.
"""

import functools
import importlib
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from smalti import _core
from smalti._errors import ArgumentError, Error

_DLPACK_CUDA = (2, 13)
_LEGACY_DEFAULT_STREAM = 1
_NO_ORDERING = -1
#: The packages whose arrays never change, though DLPack does not say so.
_IMMUTABLE = ("jax", "jaxlib", "tensorflow")
_CACHE_LINE = 64
_WORTH_ALIGNING = 1 << 14
_NAMED_FLOAT8 = ("float8_e3m4", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu")


def require(module: str, purpose: str) -> Any:
    """Imports an optional dependency, or says how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Error(f"{purpose} needs {module}: pip install {module}") from error


def is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _is_from(kind: type, *packages: str) -> bool:
    return any(str(base.__module__).partition(".")[0] in packages for base in kind.__mro__)


def _is_cupy_array(value: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


class Traits(NamedTuple):
    """How the launcher treats the objects of one type."""

    is_numpy: bool
    is_torch: bool
    #: A subclass of PyTorch's tensor that handles operators itself.
    is_wrapper: bool
    is_immutable: bool
    #: It must pass through `export_tensor` and `stream_of`.
    needs_export: bool


def traits_of(kind: Any) -> Traits:
    torch = sys.modules.get("torch")
    plain = torch.Tensor if torch is not None and issubclass(kind, torch.Tensor) else None
    return Traits(
        issubclass(kind, np.ndarray),
        plain is not None,
        plain is not None and kind.__torch_dispatch__ is not plain.__torch_dispatch__,
        _is_from(kind, *_IMMUTABLE),
        _is_from(kind, *_IMMUTABLE, "cupy"),
    )


def version_bumper() -> Callable[[Iterable[Any]], object]:
    """Tells autograd that the tensors were written."""
    torch = sys.modules["torch"]
    bump: Callable[[Any], object] = torch._C._increment_version
    return bump if torch.__version__ >= "2.6" else lambda tensors: [*map(bump, tensors)]


def guard_for(tensors: tuple[Any, ...], fixes_sizes: bool) -> Callable[..., bool] | None:
    """Tells whether other tensors are like these in all but their memory.

    Their sizes and strides may differ too, unless `fixes_sizes`. None if one is negated lazily.
    The guard never admits a tensor that is given twice.
    """
    make = _of_guards("TensorGuards")
    if make is None or any(each.is_neg() for each in tensors):
        return None
    sizes = [[*each.shape] if fixes_sizes else [None] * each.ndim for each in tensors]
    strides = [[*each.stride()] if fixes_sizes else [None] * each.ndim for each in tensors]
    return make(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore[no-any-return]


def address_reader() -> int:
    """The address of PyTorch's C function from a tensor to its `data_ptr()`, or 0."""
    address = _of_guards("_torchinductor_pyobject_tensor_data_ptr")
    return address if type(address) is int else 0


def _of_guards(name: str) -> Any:
    """One of the quick functions that code from `torch.compile` calls, or None."""
    guards = getattr(getattr(sys.modules["torch"]._C, "_dynamo", None), "guards", None)
    return getattr(guards, name, None)


def is_on_gpu(tensor: Any) -> bool:
    return hasattr(tensor, "__dlpack_device__") and tensor.__dlpack_device__()[0] in _DLPACK_CUDA


def strides_of(tensor: Any) -> tuple[Any, ...]:
    """In elements."""
    if is_torch_tensor(tensor):
        return tuple(tensor.stride())
    strides = getattr(tensor, "strides", None)
    if strides is None:
        return tuple(math.prod(tensor.shape[axis + 1 :]) for axis in range(len(tensor.shape)))
    return tuple(stride // getattr(tensor, "itemsize", 1) for stride in strides)


@functools.cache
def torch_type(name: str) -> Any:
    """What holds elements of that type: bytes, where PyTorch has nothing closer."""
    torch = sys.modules["torch"]
    if name == "float4_e2m1fn":
        name += "_x2"
    elif _core.type_bits(name) < 8:
        name = "int8" if name.startswith("int") else "uint8"
    return getattr(torch, name, torch.uint8)


@functools.cache
def numpy_type(name: str) -> np.dtype[Any]:
    """The same for NumPy."""
    if _core.type_bits(name) < 8 or (name.startswith("float8") and name not in _NAMED_FLOAT8):
        return np.dtype(np.uint8)
    if name == "bfloat16" or name.startswith("float8"):
        require("ml_dtypes", f"a NumPy array of {name}")  # It registers the names.
    return np.dtype(name)


def on_host(tensor: Any, dtype: Any = None) -> np.ndarray[Any, np.dtype[Any]]:
    """The values of any tensor, as a contiguous array."""
    if is_on_gpu(tensor) and not is_torch_tensor(tensor):
        tensor = require("torch", "reading a tensor on the GPU").from_dlpack(tensor)
    if is_torch_tensor(tensor):
        is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
        tensor = (tensor.float() if is_narrow else tensor).numpy(force=True)
    array = np.asarray(tensor)
    if array.dtype.kind in "cOSU":
        raise ArgumentError(f"a tensor of real numbers is needed, not {type(tensor).__name__}")
    with np.errstate(over="ignore"):
        return np.asarray(array, dtype, order="C")


def like_tensor(like: Any, array: np.ndarray[Any, np.dtype[Any]]) -> Any:
    """The array where `like` is: a PyTorch tensor if that is one, or is on a GPU."""
    if not is_torch_tensor(like) and not is_on_gpu(like):
        return array
    device = like.device if is_torch_tensor(like) else f"cuda:{like.__dlpack_device__()[1]}"
    return require("torch", "copying to the GPU").from_numpy(array).to(device)


def export_tensor(tensor: Any) -> object:
    """A DLPack capsule, or None for what is no tensor."""
    if is_torch_tensor(tensor):
        return sys.modules["torch"].utils.dlpack.to_dlpack(tensor.detach())
    if not hasattr(tensor, "__dlpack__"):
        return None
    stream = None
    if _is_cupy_array(tensor):
        stream = _NO_ORDERING
    elif is_on_gpu(tensor):
        stream = _LEGACY_DEFAULT_STREAM
    try:
        return tensor.__dlpack__(stream=stream, max_version=(1, 2), copy=False)
    except TypeError:
        return tensor.__dlpack__(stream=stream)


def stream_of(like: Any, device: int) -> int | None:
    """The current stream of the tensor's framework, or None if it shows none, as JAX does not.

    `export_tensor` has then ordered that framework's work before the default stream.
    """
    torch = sys.modules.get("torch")
    if torch is not None and (like is None or isinstance(like, torch.Tensor)):
        return int(torch.cuda.current_stream(device).cuda_stream)
    if _is_cupy_array(like):
        with like.device:
            return int(sys.modules["cupy"].cuda.get_current_stream().ptr)
    return 0 if like is None else None


def _allocate_numpy(shape: list[int], name: str) -> Any:
    dtype = numpy_type(name)
    size = math.prod(shape) * dtype.itemsize
    if size < _WORTH_ALIGNING:
        return np.empty(shape, dtype)
    block = np.empty(size + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, block, -block.ctypes.data % _CACHE_LINE)


def direct_allocator(like: Any, name: str, on_gpu: bool) -> tuple[Any, ...] | None:
    """What the code from `torch.compile` allocates with, past the dispatcher; and the type.

    For NumPy it is `np.empty`, the type, and the bytes from which `allocate` aligns an array.
    """
    if isinstance(like, np.ndarray):
        return None if on_gpu else (np.empty, numpy_type(name), _WORTH_ALIGNING)
    torch = sys.modules.get("torch")
    if torch is None or type(like) is not torch.Tensor:
        return None
    function = _of_guards("_empty_strided_cuda" if on_gpu else "_empty_strided_cpu")
    return function and (function, torch_type(name))


def allocate(like: Any, shape: list[int], name: str, device: int) -> Any:
    """An output in the framework of `like`. `device` is a GPU's ordinal, or -1 for the CPU."""
    if isinstance(like, np.ndarray):
        return _allocate_numpy(shape, name)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(like, torch.Tensor):
        # PyTorch parses a named size in half the time.
        return like.new_empty(size=shape, dtype=torch_type(name))
    if _is_cupy_array(like):
        with like.device:
            return sys.modules["cupy"].empty(tuple(shape), numpy_type(name))
    if hasattr(like, "__array_namespace__"):
        namespace = like.__array_namespace__()
        dtype = getattr(namespace, name if _core.type_bits(name) >= 8 else "uint8", namespace.uint8)
        return namespace.empty(tuple(shape), dtype=dtype, device=like.device)
    if device < 0:
        return _allocate_numpy(shape, name)
    torch = require("torch", "allocating an output on the GPU")
    return torch.empty(shape, dtype=torch_type(name), device=f"cuda:{device}")
