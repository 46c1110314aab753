"""Functions and macros, and the annotations of their parameters."""

from __future__ import annotations

import abc
import copy
import functools
import inspect
import math
import re
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from smalti import _core
from smalti._errors import refusal
from smalti._plans import Pins, pinned
from smalti.language._buffers import Buffer, Region, fixed_element, snapshot
from smalti.language._frame import Frame
from smalti.language._refused import tvm_ir_error
from smalti.language._rewrite import Rewritten, defining_scope
from smalti.language._trace import Site, Trace, current, unsupported
from smalti.language._values import Read, Ref, Value, element_of, nodes_of, size_variable
from smalti.language._values import dtype as dtype_of

MAX_MACRO_DEPTH = 200
MAX_MACRO_CALLS = 20_000


def shape_tuple(shape: Any) -> tuple[Any, ...]:
    return tuple(shape) if isinstance(shape, Sequence) else (shape,)


class ptr:
    """As a parameter's annotation, a tensor that gets its shape later; as a type, an address."""

    __module__ = "smalti.language"

    def __init__(self, dtype: Any = None, storage_scope: str = "global") -> None:
        if storage_scope != "global":
            raise unsupported(f"a pointer to the scope {storage_scope!r}")


def is_pointer(annotation: Any) -> bool:
    is_handle = isinstance(annotation, str) and annotation == "handle"
    return is_handle or annotation is ptr or isinstance(annotation, ptr)


def stored_type(dtype: Any) -> dtype_of:
    """An address is kept as an int64."""
    return dtype_of("int64" if is_pointer(dtype) else dtype)


@dataclass(frozen=True)
class Undeclared:
    """A run-time argument before its annotation. Its value must not shape the kernel."""

    name: str

    def __getattr__(self, attribute: str) -> Any:
        raise refusal(
            f"{self.name}.{attribute} is used before the annotation of {self.name}",
            "Name its sizes with T.const, and pass its type as an argument.",
        )

    def __getitem__(self, key: Any) -> Any:
        raise refusal(f"{self.name} is used before its annotation")

    __bool__ = functools.partialmethod(__getitem__, None)


@dataclass(frozen=True, eq=False)
class TensorType:
    """What T.Tensor and T.StridedTensor make. No strides means dense and row-major."""

    shape: tuple[Any, ...]
    dtype: dtype_of
    strides: tuple[Any, ...] | None = None


class Parameters(abc.ABC):
    """An annotation that stands for several tensors, which a call passes one after the other."""

    @abc.abstractmethod
    def _declare(self) -> tuple[Any, list[Buffer]]:
        """Gives what the function's body sees, and the tensors."""


def _unless_dense(tensor: TensorType) -> tuple[Any, ...]:
    """Its strides; none if they say row-major, since only a dense tensor has views or packing."""
    strides, inner = tensor.strides or (), tensor.shape[1:]
    if not all(isinstance(each, int) for each in (*strides, *inner)):
        return strides
    dense = tuple(math.prod(inner[axis:]) for axis in range(len(tensor.shape)))
    return () if strides == dense else strides


def size_names(names: str) -> list[str]:
    return re.split(r"[\s,]+", names.strip(" ,"))


def dynamic(name: str, dtype: Any = "int32") -> Any:
    """A size that is read from the tensors on each call. "m, n" gives a tuple."""
    sizes = tuple(size_variable(each, dtype) for each in size_names(name))
    return sizes[0] if len(sizes) == 1 else sizes


class _NamedSizes:
    """`T.dyn["n"]` is a dynamic size, and the same one wherever it has that name."""

    __getitem__ = staticmethod(functools.cache(dynamic))


dyn = _NamedSizes()


def annotations_of(func: Any, scope: dict[str, Any]) -> dict[str, Any]:
    """Those that were left as text are evaluated, where their names can be found."""
    found = {}
    for name, annotation in getattr(func, "__annotations__", {}).items():
        found[name] = annotation
        if type(annotation) is str:
            try:
                found[name] = eval(annotation, func.__globals__, scope)
            except Exception as error:  # Only a parameter of the kernel needs its annotation.
                found[name] = _Unresolved(annotation, error)
    return found


@dataclass(frozen=True)
class _Unresolved:
    text: str
    error: Exception

    def __repr__(self) -> str:
        return f"{self.text!r} ({self.error})"


class FunctionTrace(Trace):
    """A trace that also declares parameters."""

    def __init__(self, name: str, location: _core.Location) -> None:
        super().__init__(name, location)
        #: In the builder's order.
        self.parameters: list[Buffer | Value] = []
        self.inputs: dict[str, Buffer | Value] = {}
        self.outputs: list[Buffer] = []

    def declare_input(self, name: str, annotation: Any) -> Buffer | Value:
        if name in self.inputs:
            raise refusal(
                f"the parameter {name} is given a shape twice", "Use T.view for the second."
            )
        self.inputs[name] = self.declare(name, annotation)
        return self.inputs[name]

    def declare(self, name: str, annotation: Any) -> Buffer | Value:
        parameter: Buffer | Value
        if isinstance(annotation, TensorType):
            shape, strides = nodes_of(annotation.shape), nodes_of(_unless_dense(annotation))
            self.uses_tfloat32 |= annotation.dtype == "tfloat32"
            parameter = Buffer(self.builder.tensor(name, annotation.dtype, shape, strides))
        elif isinstance(annotation, dtype_of) or annotation in (int, float, bool):
            parameter = Value(self.builder.scalar(name, dtype_of(annotation)))
        else:
            given = "no annotation" if annotation is None else f"the annotation {annotation!r}"
            raise refusal(
                f"the parameter {name} has {given}",
                "Annotate it with T.Tensor(shape, dtype), or a scalar type such as T.int32.",
            )
        self.parameters.append(parameter)
        return parameter

    def finish(self, inputs: Sequence[Buffer | Value], returned: Any) -> PrimFunc:
        """The parameters of the result are `inputs`, then the outputs in the order returned."""
        results = [] if returned is None else returned
        results = list(results) if isinstance(results, (tuple, list)) else [results]
        if sorted(map(id, results)) != sorted(map(id, self.outputs)):
            raise refusal(
                "a function returns each tensor that it makes with T.empty once, and nothing else",
                "To hand back a scalar or a tile, store it in such a tensor.",
            )
        positions = {id(each): position for position, each in enumerate(self.parameters)}
        params = [*inputs, *results]
        function = self.builder.finish([positions[id(each)] for each in params])
        return PrimFunc(function, params, list(range(len(inputs), len(params))), self)


class FunctionFrame(Frame):
    """The frame of a function, in whose body a parameter may get its annotation."""

    trace: FunctionTrace

    def declare(self, name: str, value: Any, annotation: Any) -> Any:
        if not isinstance(value, Undeclared):
            return value
        return self.bind(name, self.trace.declare_input(name, annotation))


class PrimFunc:
    """A traced function, ready for `smalti.compile`. Printing it shows its IR."""

    __module__ = "smalti.language"

    #: Set by a front end whose kernels need the shapes of each call.
    _kernel_type: Any = None
    #: What `_pinned` was last given.
    _pins: Pins = None
    #: What `_after` was last given.
    _prelude = ""

    def __init__(
        self, function: _core.Function, params: list[Any], outputs: list[int], trace: Trace
    ) -> None:
        self.__name__ = function.name
        self.params = params
        self._function = function
        self._outputs = outputs
        self._uses_tfloat32 = trace.uses_tfloat32
        self._must_be_exact = trace.must_be_exact
        self._pass_configs = trace.pass_configs
        self._compile_flags = trace.compile_flags
        self._calls_out = trace.calls_out
        self._pointers = frozenset(trace.pointers)
        #: Whether a call reads and changes nothing else.
        self._uses_only_arguments = not (trace.addressed or trace.prints)

    def _with(self, function: _core.Function) -> PrimFunc:
        """The same program, as a function that has other plans."""
        other = copy.copy(self)
        other._function = function
        return other

    def _after(self, prelude: str) -> PrimFunc:
        """With CUDA source before what it imports. Only a T.call_extern can tell."""
        if not self._calls_out or prelude == self._prelude:
            return self
        other = self._with(self._function.with_prelude(self._prelude, prelude))
        other._prelude = prelude
        return other

    def _pinned(self, pins: Pins) -> PrimFunc:
        if pins is None:
            return self
        other = self._with(pinned(self._function, pins))
        other._pins = pins
        return other

    @staticmethod
    def _of(function: _core.Function, outputs: list[int], approximate: bool = False) -> PrimFunc:
        """For a function that C++ has built. `approximate` allows the fast exp, log and so on."""
        trace = Trace(function.name, _core.Location("", 0, 0, ""))
        if approximate:
            trace.pass_configs["tl.enable_fast_math"] = True
        params = [
            Buffer(each) if isinstance(each, _core.Buffer) else Value(each)
            for each in function.parameters
        ]
        return PrimFunc(function, params, outputs, trace)

    @property
    def buffer_map(self) -> dict[Any, Buffer]:
        """Each tensor among `params` is its own buffer."""
        return {each: each for each in self.params if isinstance(each, Buffer)}

    def with_attr(self, attr_key_or_dict: Any, attr_value: Any = None) -> PrimFunc:
        """Takes "global_symbol", the attribute that names a function, without effect."""
        keys = [attr_key_or_dict] if isinstance(attr_key_or_dict, str) else attr_key_or_dict
        for key in set(keys) - {"global_symbol", "tir.noalias", "tirx.noalias"}:
            raise unsupported(f"the attribute {key!r}", "Pass options to smalti.compile.")
        return self

    @property
    def body(self) -> NoReturn:
        raise tvm_ir_error("PrimFunc.body")

    def with_body(self, new_body: Any, span: Any = None) -> NoReturn:
        raise tvm_ir_error("PrimFunc.with_body")

    def script(self) -> str:
        return str(self._function)

    def show(self) -> None:
        print(self.script())

    __repr__ = script

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise refusal(
            f"{self.__name__} is a @T.prim_func, and is called before it is compiled",
            "Call smalti.compile on it first; to call it from a kernel, make it a @T.macro.",
        )


def prim_func(func: Callable[..., Any] | None = None) -> Any:
    """Traces a function whose parameters are all annotated as tensors or scalars."""
    if func is None:
        return prim_func
    scope = defining_scope(func)
    rewritten = Rewritten(func, scope)
    trace = FunctionTrace(func.__name__, rewritten.location)
    with trace.running():
        annotations = annotations_of(func, scope)
        signature = inspect.signature(func)
        arguments: dict[str, Any] = {}
        several: dict[str, list[Any]] = {}
        for name, parameter in signature.parameters.items():
            trace.at(Site(rewritten.parameters[name]))
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise unsupported(f"`{parameter}`", "Name each of the function's parameters.")
            annotation = annotations.get(name)
            if isinstance(annotation, Parameters):
                arguments[name], several[name] = annotation._declare()
                trace.parameters += several[name]
                continue
            is_later = is_pointer(annotation)
            arguments[name] = (
                Undeclared(name) if is_later else trace.declare_input(name, annotation)
            )
        bound = inspect.BoundArguments(signature, arguments)
        body = rewritten.bound_to(FunctionFrame(trace, rewritten.sites))
        returned = body(*bound.args, **bound.kwargs)
        for name in arguments.keys() - trace.inputs.keys() - several.keys():
            trace.at(Site(rewritten.parameters[name]))
            raise refusal(
                f"the parameter {name} never gets a shape", "Give it one with T.match_buffer."
            )
        inputs = [each for name in arguments for each in several.get(name) or [trace.inputs[name]]]
        return trace.finish(inputs, returned)


def empty(*shape: Any, dtype: Any = "float32") -> Buffer:
    """An output that each call allocates. The function must return it."""
    trace = current()
    assert isinstance(trace, FunctionTrace)
    if (len(shape) == 2 and isinstance(shape[0], Sequence)) or (
        shape and isinstance(shape[-1], str)
    ):
        *sizes, dtype = shape
        shape = tuple(sizes)
    if len(shape) == 1:
        shape = shape_tuple(shape[0])
    output = trace.declare(trace.name("output"), TensorType(shape, dtype_of(dtype)))
    assert isinstance(output, Buffer)
    trace.outputs.append(output)
    return output


class _MacroFrame(Frame):
    def __init__(self, trace: Trace, sites: list[Site], references: frozenset[str]) -> None:
        super().__init__(trace, sites)
        self._references = references

    def parameter(self, name: str, value: Any) -> Any:
        if name not in self._references or isinstance(value, (Buffer, Region)):
            return self.bind(name, snapshot(name, value))
        element = element_of(value)
        if element is None or not (value._node.op == "load" or isinstance(value, (Read, Ref))):
            raise refusal(
                f"{name} is a T.Ref, and {value!r} is no place that can be stored to",
                "Pass a T.alloc_var, or an element such as tile[i].",
            )
        return self.bind(name, Ref(fixed_element(element)))


class Macro:
    """A function that is traced into the kernel at each call."""

    __module__ = "smalti.language"
    __wrapped__: Callable[..., Any]

    def __init__(self, func: Callable[..., Any]) -> None:
        functools.update_wrapper(self, func)
        self._rewritten = Rewritten(func)
        self._references = frozenset(
            name
            for name, annotation in func.__annotations__.items()
            if annotation is Ref
            or (type(annotation) is str and annotation.split(".")[-1] in ("Ref", "Var"))
        )

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trace = current()
        trace.macro_calls += 1
        if trace.macro_depth >= MAX_MACRO_DEPTH or trace.macro_calls > MAX_MACRO_CALLS:
            raise refusal(
                f"macros pass the limit of {MAX_MACRO_CALLS} calls, {MAX_MACRO_DEPTH} deep",
                "A recursion must end on Python values: both sides of a run-time `if` are traced.",
            )
        site = trace.site
        trace.macro_depth += 1
        frame = _MacroFrame(trace, self._rewritten.sites, self._references)
        result = self._rewritten.bound_to(frame)(*args, **kwargs)
        trace.macro_depth -= 1
        trace.at(site)
        return _by_value(result)


def _by_value(result: Any) -> Any:
    """A later call in the same expression may overwrite what the result reads."""
    if type(result) is tuple:
        return tuple(_by_value(each) for each in result)
    is_new = isinstance(result, Ref) and result._is_new
    reads = isinstance(result, Value) and result._node.reads_memory
    return snapshot("result", result) if reads and not is_new else result


def macro(func: Callable[..., Any] | None = None) -> Any:
    """Lets a function use the language. Scalars are passed by value unless annotated `T.Ref`."""
    return macro if func is None else Macro(func)
