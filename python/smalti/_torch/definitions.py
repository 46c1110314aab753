"""What the definitions of `torch.ops.smalti` share."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from smalti import _core
from smalti._errors import ArgumentError
from smalti._kernel import Kernel, compile
from smalti._torch.autograd import refuse_tangents

_Function = Callable[..., Any]


def registered(name: str, shapes: _Function) -> Callable[[_Function], Any]:
    """`shapes` gives empty results like the operator's."""

    def register(function: _Function) -> Any:
        operator = torch.library.custom_op(f"smalti::{name}", function, mutates_args=())
        operator.register_fake(shapes)
        return operator

    return register


def apply(operator: Any, name: str, tensors: Sequence[Any], *options: Any) -> Any:
    """`tensors` may hold None, and those of another framework."""
    for each in tensors:
        if not isinstance(each, Tensor) and each is not None and not hasattr(each, "__dlpack__"):
            raise ArgumentError(f"{name} takes tensors, and was given a {type(each).__name__}")
    own = [t if t is None or isinstance(t, Tensor) else torch.from_dlpack(t) for t in tensors]
    refuse_tangents(name, own)
    return operator(*own, *options)


def like_first(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def name_of_type(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def widened(dtype: Any) -> Any:
    """The type in which sums are kept."""
    return torch.float64 if dtype == torch.float64 else torch.float32


@functools.cache
def _compiled(
    target: str, program: _Function, options: tuple[Hashable, ...], outputs: int
) -> Kernel:
    return compile(program(*options), list(range(-outputs, 0)), target)


def launch(program: _Function, options: tuple[Any, ...], *values: Any, outputs: int = 1) -> Any:
    """Runs `program(*options)` inside an operator, where the first value is."""
    target = _core.imposed_target() or values[0].device.type
    names = tuple(name_of_type(each) if isinstance(each, torch.dtype) else each for each in options)
    return _compiled(target, program, names, outputs)._launch_directly(values)
