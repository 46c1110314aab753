"""Cache keys for all that tracing a function can see: its arguments, and what it captures."""

import math
import sys
import types
from collections.abc import Hashable, Iterator
from typing import Any

from smalti.language._dtypes import dtype
from smalti.language._functions import Macro, TensorType

#: Values of these types are equal only if they trace alike. Floats are not: 0.0 == -0.0.
PLAIN_TYPES = frozenset({int, bool, str, bytes, type(None), dtype})
_LIBRARIES = frozenset({"smalti", "numpy", "torch", "ml_dtypes", *sys.stdlib_module_names})
_MAX_DEPTH = 8
#: The contents of a larger array are not compared.
_MAX_COMPARED = 1 << 16
_ABSENT = object()


class _Identity:
    """Equal only for the same object, which it keeps alive so that its address is not reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _is_library(value: object) -> bool:
    named = isinstance(value, (type, types.FunctionType))
    module = value.__name__ if isinstance(value, types.ModuleType) else None
    module = module or (value if named else type(value)).__module__ or ""
    return module.partition(".")[0] in _LIBRARIES


def _cell_value(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def freeze(value: Any, depth: int = 0) -> Hashable:
    """A snapshot that equals another only if the two values trace alike."""
    kind: Any = type(value)
    if kind in PLAIN_TYPES:
        return kind, value
    if kind is float:
        return kind, value.hex()
    if depth > _MAX_DEPTH or isinstance(value, (type, types.ModuleType)):
        return _Identity(value)
    if isinstance(value, (tuple, list, set, frozenset)):
        return kind, tuple(freeze(each, depth + 1) for each in value)
    if isinstance(value, (range, slice)):
        return kind, freeze((value.start, value.stop, value.step), depth + 1)
    if isinstance(value, dict):
        return kind, freeze(tuple(value.items()), depth + 1)
    if isinstance(value, TensorType):
        return kind, freeze((value.shape, value.strides, value.dtype), depth + 1)
    if isinstance(value, Macro):
        return kind, freeze(value.__wrapped__, depth + 1)
    if isinstance(value, types.FunctionType):
        cells = [_cell_value(cell) for cell in value.__closure__ or ()]
        state = (cells, value.__defaults__, value.__kwdefaults__)
        return _Identity(value.__code__), _Identity(value.__globals__), freeze(state, depth + 4)
    if hasattr(value, "tolist") and hasattr(value, "dtype"):
        if math.prod(value.shape) > _MAX_COMPARED:
            return _Identity(value), getattr(value, "_version", None)
        return kind, str(value.dtype), tuple(value.shape), repr(value.tolist())
    if isinstance(value, types.SimpleNamespace) or (
        hasattr(value, "__dict__") and not _is_library(value)
    ):
        return kind, freeze(vars(value), depth + 1)
    slots = getattr(kind, "__slots__", ())
    if slots and not _is_library(value):
        return kind, freeze([getattr(value, name, None) for name in slots], depth + 1)
    return _Identity(value)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


class Captures:
    """The globals, closure variables and attributes of the user's that some functions can reach."""

    def __init__(self, *roots: object) -> None:
        self._entries: list[tuple[Any, str, object]] = []
        self._cells: list[tuple[types.CellType, object]] = []
        self._containers: list[tuple[object, Hashable]] = []
        self._seen: set[Hashable] = set()
        for root in roots:
            self._follow(root, frozenset(), 0)

    def unchanged(self) -> bool:
        for namespace, name, value in self._entries:
            if namespace.get(name, _ABSENT) is not value:
                return False
        for cell, value in self._cells:
            if _cell_value(cell) is not value:
                return False
        return not self._containers or all(freeze(each) == was for each, was in self._containers)

    def forget_changed(self) -> None:
        """What tracing itself changed, such as a log or a counter, is no input of it."""
        self._entries = [e for e in self._entries if e[0].get(e[1], _ABSENT) is e[2]]
        self._cells = [(cell, value) for cell, value in self._cells if _cell_value(cell) is value]
        self._containers = [(each, was) for each, was in self._containers if freeze(each) == was]

    def _watch(self, namespace: Any, names: frozenset[str], depth: int) -> None:
        for name in names & namespace.keys():
            value = namespace[name]
            if (id(namespace), name) not in self._seen:
                self._seen.add((id(namespace), name))
                self._entries.append((namespace, name, value))
            self._follow(value, names, depth + 1)

    def _follow(self, value: Any, names: frozenset[str], depth: int) -> None:
        if depth > 4 * _MAX_DEPTH or (_Identity(value), names) in self._seen:
            return
        self._seen.add((_Identity(value), names))
        if isinstance(value, (tuple, list, set, dict)):
            if not isinstance(value, tuple):
                self._containers.append((value, freeze(value)))
            for each in value.values() if isinstance(value, dict) else value:
                if type(each) not in PLAIN_TYPES:
                    self._follow(each, names, depth + 1)
        elif isinstance(value, types.FunctionType) and not _is_library(value):
            own = frozenset(_names_in(value.__code__))
            self._watch(value.__globals__, own, depth)
            for cell in value.__closure__ or ():
                self._cells.append((cell, _cell_value(cell)))
                self._follow(_cell_value(cell), own, depth + 1)
        elif isinstance(value, (Macro, types.MethodType, staticmethod)) or (
            callable(value) and "__wrapped__" in getattr(value, "__dict__", ())
        ):
            inner = value.__func__ if isinstance(value, types.MethodType) else value.__wrapped__
            self._follow(inner, names, depth + 1)
        elif hasattr(value, "__dict__") and (
            not _is_library(value) or type(value).__name__ in ("SimpleNamespace", "Namespace")
        ):
            self._watch(vars(value), names, depth)
            self._follow(type(value), names, depth + 1)
