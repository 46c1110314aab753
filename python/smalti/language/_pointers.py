"""TileLang's ways to write a pointer, and calls of imported CUDA functions."""

from __future__ import annotations

import math
from typing import Any

from smalti import _core
from smalti._errors import refusal
from smalti.language._bindings import Operands, when_bound
from smalti.language._buffers import Buffer, Pointer, access_ptr
from smalti.language._descriptors import Descriptor
from smalti.language._trace import current, unsupported
from smalti.language._values import Value, constant_int, node_of
from smalti.language._values import dtype as dtype_of

_NO_RESULT = ("handle", "void", "")


def address_of(obj: Any) -> Pointer:
    return access_ptr(obj)


def tvm_access_ptr(ptype: Any, data: Any, offset: Any, extent: Any, rw_mask: Any) -> Pointer:
    """A pointer to element `offset` of a buffer's `.data`, whose type `ptype` must have."""
    pointer = access_ptr(data, offset=offset)
    if dtype_of(getattr(ptype, "dtype", ptype)) != pointer.buffer.dtype:
        raise unsupported(f"a pointer of another type than {pointer.buffer}", "Use T.view on it.")
    return pointer


def type_annotation(dtype: Any) -> dtype_of:
    return dtype_of(dtype)


def _argument(value: Any) -> _core.Expr:
    if isinstance(value, Descriptor):
        # The function may read or write the tensor, which the descriptor does not show.
        call_extern("void", "reached_by_descriptor", value.tensor)
        return value.address
    if isinstance(value, Value) and value._node.op == "load":
        box = _core.Slice.point(value._node)
        return value._node.address() if box.buffer.is_barrier else value._node
    if isinstance(value, (Buffer, _core.Buffer)):
        value = access_ptr(value)
    if not isinstance(value, Pointer):
        return node_of(value)
    if value.buffer._handle.id in current().laid_out:
        raise unsupported(
            f"passing a pointer into {value.buffer.name}, whose layout is annotated,",
            "Copy the elements to a T.alloc_local first.",
        )
    return value.element.address()


def warpgroup_fence_operand(
    buffer_or_ptr: Any, offset: Any = 0, num_regs: Any = None, dtype: Any = None
) -> None:
    """Keeps accesses to a local array on their side of the wgmmas that imported functions issue.

    Smalti does so itself for the fragments of its own products.
    """
    pointer = access_ptr(buffer_or_ptr, offset=offset)
    array = pointer.buffer
    if array.scope() == "local" and current().calls_out:
        words = math.prod(array.shape) * array.dtype.bits // 32 if num_regs is None else num_regs
        call_extern("void", f"pin_words<{constant_int(words, 'num_regs')}>", pointer)


def call_extern(*args: Any, dtype: Any = None) -> Value | None:
    """`T.call_extern(result_type, name, *arguments)` calls a function of the imported source.

    The result's type may also be given as `dtype`; "handle" or "void" is none.
    """
    result, *rest = args if dtype is None else (dtype, *args)
    if not rest or not isinstance(rest[0], str):
        raise refusal(
            "T.call_extern takes the result's type, the function's name, then its arguments"
        )
    current().calls_out = True
    returned = None if result in _NO_RESULT else dtype_of(result)
    arguments = [_argument(each) for each in rest[1:]]

    def call(operands: Operands) -> Any:
        return current().builder.call_extern(rest[0], list(operands), returned)

    return call(arguments) if returned is None else when_bound(call, arguments, returned)
