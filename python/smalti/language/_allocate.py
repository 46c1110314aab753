"""Tiles, variables, workspaces and views."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

from smalti._errors import refusal
from smalti.language._buffers import Buffer, buffer_of
from smalti.language._functions import shape_tuple, stored_type
from smalti.language._layouts import give_layout, view_registers
from smalti.language._loops import Annotations
from smalti.language._trace import builder, current, unsupported
from smalti.language._values import Ref, VectorVariable, nodes_of, split_type, store
from smalti.language._values import dtype as dtype_of
from smalti.language._vectors import VectorBuffer

_SCOPES = {
    "shared": "shared",
    "shared.dyn": "shared",
    "local.fragment": "fragment",
    "local": "local",
    "local.var": "local",
}


def alloc_buffer(
    shape: Any, dtype: Any = "float32", scope: str = "global", annotations: Annotations = None
) -> Buffer:
    """A buffer in the memory that `scope` names."""
    element, lanes = split_type(dtype)
    if lanes > 1:
        return VectorBuffer(alloc_buffer((*shape_tuple(shape), lanes), element, scope)._handle)
    dtype = stored_type(dtype)
    trace, sizes = current(), nodes_of(shape_tuple(shape))
    trace.uses_tfloat32 |= dtype_of(dtype) == "tfloat32"
    if scope == "global":
        return Buffer(trace.builder.workspace(trace.name("workspace"), dtype_of(dtype), sizes))
    if scope not in _SCOPES:
        raise unsupported(f"the scope {scope!r}", f"The scopes are global, {', '.join(_SCOPES)}.")
    return Buffer(
        trace.builder.allocate(trace.name("tile"), dtype_of(dtype), _SCOPES[scope], sizes)
    )


def alloc_shared(shape: Any, dtype: Any, scope: str = "shared.dyn") -> Buffer:
    """A tile in the block's shared memory. It starts undefined."""
    return alloc_buffer(shape, dtype, scope)


def alloc_fragment(
    shape: Any, dtype: Any, scope: str = "local.fragment", *, layout: Any = None
) -> Buffer:
    """A tile that is spread over the registers of the block's threads. It starts undefined.

    Its layout is inferred, unless one of `smalti.layout` is given.
    """
    fragment = alloc_buffer(shape, dtype, scope)
    if layout is not None:
        give_layout(fragment, layout)
    return fragment


def alloc_local(shape: Any, dtype: Any, scope: str = "local") -> Buffer:
    """An array for each thread. It starts undefined."""
    return alloc_buffer(shape, dtype, scope)


def alloc_global(shape: Any, dtype: Any, scope: str = "global") -> Buffer:
    """A tensor that lasts for one call, and that all its kernels share. It starts undefined."""
    return alloc_buffer(shape, dtype, scope)


def alloc_var(dtype: Any, *args: Any, scope: str = "local.var", init: Any = None) -> Any:
    """A variable for each thread: assigning to its name stores. It starts at `init`, or zero."""
    values = [each for each in (*args, init) if each is not None and not isinstance(each, str)]
    scope = next((each for each in args if isinstance(each, str)), scope)
    if len(values) > 1 or _SCOPES.get(scope) != "local":
        raise refusal("T.alloc_var takes a type and one initial value, and is local to a thread")
    element, lanes = split_type(dtype)
    if lanes > 1:
        held = alloc_local(lanes, element)
        vector = VectorVariable([held[lane]._node for lane in range(lanes)], is_new=True)
        vector._store(values[0] if values else 0)
        return vector
    variable = Ref(alloc_local(1, dtype)[0]._node, is_new=True)
    store(variable, values[0] if values else 0)
    return variable


def view(
    src: Any, shape: Any = None, dtype: Any = None, strides: Any = None, *, layout: Any = None
) -> Buffer:
    """The same bytes with another shape or type. By default the last axis makes up the size.

    With a layout, it is each thread's slots of a fragment that are the same bits.
    """
    buffer = buffer_of(src, "a view")
    element = buffer.dtype if dtype is None else dtype_of(dtype)
    before, after = (each.bits * each.lanes for each in (buffer.dtype, element))
    if layout is not None:
        made = view_registers(buffer, element, layout)
        if shape is not None and tuple(shape_tuple(shape)) != layout.shape:
            raise refusal(f"the view's shape is not that of its layout, {layout.shape}")
        return made
    if shape is None:
        shape = [*buffer.shape[:-1], buffer.shape[-1] * before // after]
    sizes = list(shape_tuple(shape))
    free = [axis for axis, size in enumerate(sizes) if isinstance(size, int) and size == -1]
    if len(free) == 1:
        bits = functools.reduce(operator.mul, buffer.shape, before)
        sizes[free[0]] = bits // functools.reduce(operator.mul, sizes, -after)
    dense = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    if strides is not None and [str(each) for each in strides] != [str(each) for each in dense]:
        raise unsupported(
            "a view that is not dense", "Index the buffer itself, with those strides."
        )
    scalar, lanes = split_type(element)
    if lanes > 1:
        return VectorBuffer(builder().view(buffer._handle, scalar, nodes_of([*sizes, lanes])))
    return Buffer(builder().view(buffer._handle, element, nodes_of(sizes)))


def reshape(src: Any, shape: Any) -> Buffer:
    """The same elements, in row-major order, with another shape."""
    return view(src, shape)
