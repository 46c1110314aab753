"""Binds a Triton kernel's arguments, and imports it."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from smalti import _core
from smalti._errors import ArgumentError, refusal
from smalti._explanation import Explanation
from smalti._frameworks import require, strides_of
from smalti._kernel import Kernel
from smalti._triton._accesses import Tensor, View, dense_strides
from smalti._triton._elementwise import Value, constant
from smalti._triton._importer import Importer
from smalti._triton._symbols import INDEX, Symbol, Variable, make, number
from smalti._triton._tiles import TileWriter, WrapMattersError
from smalti._triton._ttir import Operation, definition_of, lower
from smalti.language._dtypes import dtype as dtype_of
from smalti.language._functions import FunctionTrace, PrimFunc, TensorType, dynamic
from smalti.language._trace import Trace
from smalti.language._values import nodes_of

Grid = int | Sequence[Any] | Callable[[dict[str, Any]], Any]

_TYPES = {
    "i1": "bool",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
    "fp8e4nv": "float8_e4m3fn",
    "fp8e5": "float8_e5m2",
    **{
        f"{sign[:1] or 'i'}{bits}": f"{sign}int{bits}"
        for sign in ("", "u")
        for bits in (8, 16, 32, 64)
    },
}
_TRITON_NAMES = {own: name for name, own in _TYPES.items()}
_OPTIONS = {"num_warps": 4, "num_stages": 3}


@dataclass(frozen=True)
class _Argument:
    dtype: str
    is_pointer: bool = False
    #: Of a pointer, where they are known.
    shape: tuple[int, ...] | None = None
    strides: tuple[int, ...] | None = None
    #: Of a scalar that is fixed.
    value: float | None = None


def _argument(name: str, given: Any) -> _Argument:
    """From an entry of the signature."""
    if isinstance(given, TensorType) or hasattr(given, "__dlpack__"):
        if not all(
            isinstance(size, int)
            for size in (*given.shape, *(getattr(given, "strides", None) or ()))
        ):
            raise refusal(
                f"{name} has a dynamic size",
                'Give its shape in numbers, or write its type as "*fp32" is.',
            )
        shape = tuple(given.shape)
        strides = (
            (given.strides or dense_strides(shape))
            if isinstance(given, TensorType)
            else strides_of(given)
        )
        dense = dense_strides(shape)
        strides = tuple(
            own if size > 1 else usual
            for own, usual, size in zip(strides, dense, shape, strict=True)
        )
        argument = _Argument(str(dtype_of(given.dtype)), True, shape, strides)
    elif isinstance(given, str):
        word = given.split(":")[0].removeprefix("*")
        argument = _Argument(_TYPES.get(word, word), given.startswith("*"))
    else:
        argument = _Argument(str(dtype_of(given)) if given in (int, float, bool) else repr(given))
    if argument.dtype not in _TRITON_NAMES:
        raise refusal(
            f"the signature gives {name} the type {argument.dtype}",
            'A scalar is "i32", "fp32" or the like. A pointer is a tensor, a T.Tensor or "*fp16".',
        )
    return argument


def _fixed(value: Any) -> _Argument | None:
    """A number, in the type that a launch would give it."""
    if isinstance(value, bool):
        return _Argument("bool", value=value)
    if hasattr(value, "__index__"):
        return _Argument(
            "int32" if -(2**31) <= value < 2**31 else "int64", value=operator.index(value)
        )
    return _Argument("float32", value=value) if isinstance(value, float) else None


@dataclass(frozen=True)
class _Launch:
    kernel: Any
    function: Operation
    grid: Grid
    arguments: dict[str, _Argument]
    constants: dict[str, Any]
    gathers: bool

    def build(self) -> PrimFunc:
        with contextlib.suppress(WrapMattersError):
            return self._build(unwraps=True)
        return self._build(unwraps=False)

    def _build(self, unwraps: bool) -> PrimFunc:
        trace = FunctionTrace(self.kernel.__name__, definition_of(self.kernel))
        with trace.running():
            meta = {**_OPTIONS, **self.constants}
            values = [
                self._declare(trace, name, each, meta) for name, each in self.arguments.items()
            ]
            grid = self.grid(meta) if callable(self.grid) else self.grid
            extents = list(grid) if isinstance(grid, Sequence) else [grid]
            if not 1 <= len(extents) <= 3:
                raise refusal(f"the grid is {grid!r}", "It has one, two or three sizes.")
            tiles = TileWriter(trace.builder, self.gathers, unwraps)
            importer = Importer(trace, self.function, tiles, meta["num_stages"])
            importer.run(values, nodes_of([*extents, 1, 1][:3]), 32 * meta["num_warps"])
            func = trace.finish(trace.parameters, None)
        if any(each.is_pointer and each.shape is None for each in self.arguments.values()):
            return _WithBarePointers(func, trace, self)
        return func

    @staticmethod
    def _declare(
        trace: FunctionTrace, name: str, argument: _Argument, meta: dict[str, Any]
    ) -> Value:
        signless = argument.dtype.removeprefix("u")
        if argument.value is not None:
            meta[name] = argument.value
            return Value(constant(signless, argument.value), (), signless)
        if not argument.is_pointer:
            meta[name] = scalar = trace.declare(name, dtype_of(argument.dtype))
            is_index = argument.dtype in ("int32", "int64")
            symbol = Symbol(
                "variable",
                INDEX if is_index else argument.dtype,
                data=Variable(nodes_of([scalar])[0]),
            )
            return Value(symbol if is_index else make("cast", signless, (symbol,)), (), signless)
        shape, strides = argument.shape, argument.strides
        declared = TensorType(
            (dynamic(f"{name}_size", "int64"),) if shape is None else shape,
            dtype_of(argument.dtype),
            None if shape is None or strides == dense_strides(shape) else strides,
        )
        meta[name] = parameter = trace.declare(name, declared)
        buffer = parameter._handle  # type: ignore[union-attr]
        own = None if shape is None or strides is None else View(buffer, shape, strides)
        return Value(
            Symbol("pointer", "pointer", (number(0),), Tensor(trace.builder, buffer, own)),
            (),
            "pointer",
        )


class _WithBarePointers(PrimFunc):
    """Its IR takes flat tensors, element by element. Tiles are found when it is called."""

    def __init__(self, func: PrimFunc, trace: Trace, launch: _Launch) -> None:
        super().__init__(func._function, func.params, [], trace)
        self.launch = launch
        self._kernel_type = _ShapeFollowingKernel


class _ShapeFollowingKernel(Kernel):
    """Imports and compiles the kernel for the shapes, strides and integers of each call."""

    def __init__(
        self, func: PrimFunc, outputs: list[int], target: _core.Target, options: _core.Options
    ) -> None:
        super().__init__(func, outputs, target, options)
        assert isinstance(func, _WithBarePointers)
        self._launch = func.launch
        self._kernels: dict[Hashable, Kernel] = {}
        self._latest: Kernel | None = None

    def __call__(self, *values: Any, **keywords: Any) -> Any:
        values = self._in_order(values, keywords) if keywords else values
        names = [name for name, each in self._launch.arguments.items() if each.value is None]
        if len(values) != len(names):
            return super().__call__(*values)
        known: dict[str, _Argument] = {}
        for name, value in zip(names, values, strict=True):
            declared = self._launch.arguments[name]
            if declared.is_pointer and declared.shape is None:
                if not hasattr(value, "__dlpack__"):
                    raise ArgumentError(
                        f"{self.prim_func.__name__}: {name} is a {type(value).__name__}, "
                        "and the kernel takes a tensor"
                    )
                known[name] = replace(_argument(name, value), dtype=declared.dtype)
            elif (
                declared.dtype in ("int32", "int64")
                and not declared.is_pointer
                and hasattr(value, "__index__")
            ):
                known[name] = replace(declared, value=operator.index(value))
        key = tuple(known.items())
        if key not in self._kernels:
            func = replace(self._launch, arguments={**self._launch.arguments, **known}).build()
            self._kernels[key] = Kernel(func, [], self._target, self._options)
        self._latest = kernel = self._kernels[key]
        return kernel(
            *(
                value
                for name, value in zip(names, values, strict=True)
                if name not in known or known[name].is_pointer
            )
        )

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        return Kernel.get_kernel_source(self._latest or self, kernel_only)

    def explain(self) -> Explanation:
        return Kernel.explain(self._latest or self)


def from_triton(
    kernel: Any,
    grid: Grid,
    signature: Mapping[str, Any] | Sequence[Any],
    constants: Mapping[str, Any] | None = None,
    *,
    gathers: bool = False,
) -> PrimFunc:
    """A @triton.jit kernel as a function for `smalti.compile` and `smalti.mesh.plan`.

    `grid` is as in a launch. `constants` gives the tl.constexpr arguments, any other scalars that
    are to be fixed, and `num_warps` and `num_stages`. `signature` gives the type of each of the
    rest, by name or in order, and those are the function's parameters: "i32" or "fp32" for a
    scalar, and for a pointer an example tensor, a T.Tensor, or "*fp16". `gathers` allows addresses
    that are read from memory.
    """
    triton = require("triton", "smalti.from_triton")
    constants = dict(constants or {})
    while isinstance(kernel, (triton.runtime.Autotuner, triton.runtime.Heuristics)):
        first = getattr(kernel, "configs", [None])[0]
        if first is not None:
            constants = {
                "num_warps": first.num_warps,
                "num_stages": first.num_stages,
                **first.kwargs,
                **constants,
            }
        kernel = kernel.fn
    if not isinstance(kernel, triton.runtime.JITFunction):
        raise refusal(
            f"only a @triton.jit function can be imported, and this is a {type(kernel).__name__}"
        )
    with Trace(kernel.__name__, definition_of(kernel)).running():
        arguments, fixed = _bind(kernel, signature, constants)
    types = {
        name: "*" * each.is_pointer + _TRITON_NAMES[each.dtype] for name, each in arguments.items()
    }
    return _Launch(
        kernel, lower(kernel, types, fixed), grid, arguments, {**fixed, **constants}, gathers
    ).build()


def _bind(
    kernel: Any, signature: Mapping[str, Any] | Sequence[Any], constants: Mapping[str, Any]
) -> tuple[dict[str, _Argument], dict[str, Any]]:
    """The arguments that Triton takes at run time, and those that it compiles in."""
    if not isinstance(signature, Mapping):
        names = [
            each.name
            for each in kernel.params
            if each.name not in constants and not each.is_constexpr
        ]
        entries = signature.replace(",", " ").split() if isinstance(signature, str) else signature
        if len(entries) != len(names):
            raise refusal(
                f"the signature has {len(entries)} entries",
                f"It needs one for each of: {', '.join(names)}.",
            )
        signature = dict(zip(names, entries, strict=True))
    for name in ({*signature} | {*constants} - {*_OPTIONS}) - {*kernel.arg_names}:
        raise refusal(
            f"{kernel.__name__} has no argument {name!r}", f"It has: {', '.join(kernel.arg_names)}."
        )
    arguments: dict[str, _Argument] = {}
    fixed: dict[str, Any] = {}
    for parameter in kernel.params:
        name, entry = parameter.name, signature.get(parameter.name)
        is_constexpr = parameter.is_constexpr or (isinstance(entry, str) and entry == "constexpr")
        if name not in constants and entry is not None and not is_constexpr:
            arguments[name] = _argument(name, entry)
            continue
        if name not in constants and not parameter.has_default:
            raise refusal(
                f"{name} has no value",
                "Give it in constants."
                if is_constexpr
                else "Give its type in the signature, or its value in constants.",
            )
        value = constants.get(name, parameter.default)
        argument = None if is_constexpr else _fixed(value)
        if argument is None:
            fixed[name] = value
        else:
            arguments[name] = (
                argument if entry is None else replace(_argument(name, entry), value=argument.value)
            )
    return arguments, fixed


def from_helion(
    kernel: Any, *arguments: Any, config: Any = None, gathers: bool = False
) -> PrimFunc:
    """A @helion.kernel, by way of the Triton that Helion generates for those example arguments.

    The function's parameters are the tensors that the Triton kernel takes, outputs included.
    `config` is a helion.Config; without one it is the kernel's first, or Helion's default.
    """
    helion = require("helion", "smalti.from_helion")
    if not isinstance(kernel, helion.Kernel):
        raise refusal(
            f"only a @helion.kernel can be imported, and this is a {type(kernel).__name__}"
        )
    bound = kernel.bind(arguments)
    config = config or next(iter(kernel.configs), None) or bound.config_spec.default_config()
    launches = []

    def launcher(function: Any, grid: Grid, *values: Any, **options: Any) -> None:
        given = {**dict(zip(function.arg_names, values, strict=False)), **options}
        tensors = {name: value for name, value in given.items() if hasattr(value, "__dlpack__")}
        rest = {
            name: given[name]
            for name in given.keys() - tensors.keys()
            if name in (*function.arg_names, *_OPTIONS)
        }
        launches.append(from_triton(function, grid, tensors, rest, gathers=gathers))

    bound.compile_config(config)(*arguments, _launcher=launcher)
    if len(launches) != 1:
        raise refusal(
            f"{kernel.name} launches {len(launches)} kernels", "Import one that launches one."
        )
    return launches[0]
