"""TVM's classes of expressions, which programs both call and ask `isinstance` about."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import smalti.language as T
from smalti.language._bindings import free_variable
from smalti.language._intrinsics import Op


def _kind(name: str, make: Callable[..., Any], holds: Callable[[T.Value], bool]) -> type:
    class Kind(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return make(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, T.Value) and holds(instance)

    return Kind(name, (), {})


def _constants(name: str, are_floats: bool) -> type:
    return _kind(
        name, T.Cast, lambda x: x._node.op == "constant" and x.dtype.is_float() == are_floats
    )


def _variable(name: str, dtype: Any = "int32") -> T.Value:
    return free_variable(name, dtype)


NAMES = {
    "Var": _kind("Var", _variable, lambda x: x._node.op == "variable"),
    "IntImm": _constants("IntImm", False),
    "FloatImm": _constants("FloatImm", True),
    "Let": T.Let,
    "call_intrin": T.call_intrin,
    "call_extern": T.call_extern,
    "call_pure_extern": T.call_pure_extern,
    "Op": Op,
}
