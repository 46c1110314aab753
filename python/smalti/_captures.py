"""Watches all that tracing a function can see, so that a change is noticed at the next call.

The search starts from the function and its arguments. It follows variables, the items of
containers, and each attribute whose name is in any code that it has reached.
"""

from __future__ import annotations

import array
import builtins
import collections
import contextlib
import contextvars
import ctypes
import dataclasses
import functools
import importlib.util
import operator
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from smalti._code_names import Names, names_in, names_in_annotations
from smalti._snapshots import (
    ABSENT,
    PLAIN_TYPES,
    cell_value,
    elements_of,
    form_of,
    is_array,
    library_of,
)
from smalti.language._functions import Macro

_SEQUENCES = (list, set, collections.deque)
_MAPPINGS = (dict, types.MappingProxyType)
_BUFFERS = (bytearray, memoryview, array.array, ctypes.Array, ctypes.Structure, ctypes._SimpleCData)
_WRAPPED = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    collections.UserList: ("data",),
    collections.UserDict: ("data",),
    collections.ChainMap: ("maps",),
    slice: ("start", "stop", "step"),
}
#: Of installed packages other than the kernel's own, the nearest few functions have their globals
#: watched, and no method has. Else one object of transformers would lead to all of its code.
_MOST_FOREIGN_FUNCTIONS = 32
#: Where a torch.nn.Module keeps some of its attributes.
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_CONSTRUCTORS = frozenset({"__init__", "__new__", "__post_init__"})
_ACCESSORS = {"__getattr__", "__getattribute__", "__getitem__", "__get__", "__call__", "__len__"}
_ACCESSORS |= {"__float__", "__int__", "__index__", "__bool__"}
_NOT_READERS = _CONSTRUCTORS | {"__setattr__", "__setitem__", "__delattr__", "__del__", "__repr__"}
_NOT_READERS |= {"__init_subclass__", "__getstate__", "__setstate__", "__reduce__", "__deepcopy__"}


#: What holds names: a dictionary or a class.
_Holder = dict[str, Any] | type
#: By holder and kind of owner, the attributes that only reading tells.
_Natives = dict[tuple[int, tuple[bool, bool]], list[str]]


def _namespace_of(holder: _Holder) -> Mapping[str, Any]:
    return vars(holder) if isinstance(holder, type) else holder


def _module_of(func: Any) -> str:
    return str(getattr(func, "__globals__", {}).get("__name__"))


def _is_alike(now: Any, was: Any) -> bool:
    if now is was:
        return True
    if type(now) is not type(was):
        return False
    if type(now) is tuple:
        return len(now) == len(was) and (
            all(map(operator.is_, now, was)) or all(map(_is_alike, now, was))
        )
    return now.hex() == was.hex() if type(now) is float else type(now) in PLAIN_TYPES and now == was


def _items_of(mapping: Mapping[Any, Any]) -> tuple[Any, ...]:
    """As they are stored: a subclass's own methods may do any amount of work."""
    kind: Any = type(mapping)
    if kind is not dict and issubclass(kind, dict):
        kind = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
    return (*kind.keys(mapping), *kind.values(mapping))


def _attribute(owner: object, name: str) -> object:
    try:
        return getattr(owner, name)
    except Exception:  # An extension's attribute may fail in any way.
        return ABSENT


def _is_native_attribute(member: object) -> bool:
    """A slot, or an attribute that compiled code gives: only reading it tells its value."""
    if isinstance(member, property):
        return not isinstance(member.fget, types.FunctionType)
    return isinstance(member, (types.MemberDescriptorType, types.GetSetDescriptorType))


class _HasNoNewName:
    """Compares two sizes of a namespace. It may gain names, but not these; with None, not any."""

    def __init__(self, namespace: Mapping[str, Any], names: set[str] | None) -> None:
        self._keys = namespace.keys()
        self._missing = None if names is None else names - self._keys

    def __call__(self, now: int, was: int) -> bool:
        return now == was or (self._missing is not None and self._keys.isdisjoint(self._missing))


class Captures:
    """What a function and its arguments could reach when this was made."""

    def __init__(self, func: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        search = _Search(func, arguments)
        #: Each is keyed by what it watches.
        self._entries, self._probes = search.entries, search.probes
        self._settle()

    def unchanged(self) -> bool:
        for namespace, name, value in self._entry_list:
            if namespace.get(name, ABSENT) is not value and not _is_alike(
                namespace.get(name, ABSENT), value
            ):
                return False
        for read, is_same, value in self._probe_list:
            now = read()
            if now is not value and not is_same(now, value):
                return False
        return True

    def forget_effects(self, before: Captures) -> None:
        """What tracing has changed since `before`, such as a log or a counter, is no input of it.

        What it set for the first time, as in a cache, is watched from now on.
        """
        for key, (namespace, name, value) in before._entries.items():
            is_first = value is None or value is ABSENT
            if not is_first and not _is_alike(namespace.get(name, ABSENT), value):
                self._entries.pop(key, None)
        for key, (read, is_same, value) in before._probes.items():
            if value is None or isinstance(is_same, _HasNoNewName) or is_same(read(), value):
                continue
            self._probes.pop(key, None)
            if isinstance(read, functools.partial) and read.func is _items_of:
                (mapping,) = read.args
                old = dict(zip(value[: len(value) // 2], value[len(value) // 2 :], strict=True))
                for name, now in list(mapping.items()):
                    if _is_alike(now, old.get(name, now)):
                        self._entries[id(mapping), name] = mapping, name, now
        self._settle()

    def _settle(self) -> None:
        self._entry_list = list(self._entries.values())
        self._probe_list = list(self._probes.values())


class _Search:
    def __init__(self, func: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        #: A namespace, a name in it, and its value.
        self.entries: dict[Hashable, tuple[Any, Any, object]] = {}
        #: A function that reads something, one that compares two readings, and the first reading.
        self.probes: dict[Hashable, tuple[Callable[[], Any], Callable[[Any, Any], Any], Any]] = {}
        self._package = _module_of(func).partition(".")[0]
        self._foreign_functions = 0
        self._names = Names()
        self._seen: dict[int, object] = {}
        self._classes: dict[int, list[_Holder]] = {}
        #: What has attributes. They are looked at again whenever there are more names.
        self._owners: dict[int, object] = {}
        #: With the variables and attributes that hold each; None for any other way to it.
        self._arrays: dict[int, tuple[Any, set[str | None]]] = {}
        self._pending = collections.deque[tuple[Any, str | None]]([(func, None)])
        self._pending += [(value, name) for name, value in arguments.items()]
        self._add_annotations(func)
        while self._pending:
            while self._pending:
                self._follow(*self._pending.popleft())
            named = self._names.attributes | self._names.strings
            natives: _Natives = {}  # Thousands of objects may share a class.
            for owner in list(self._owners.values()):
                self._watch_attributes(owner, named, natives)
        for owner in self._owners.values():
            self._watch_keys(owner, named)
        self._watch_arrays()
        self._watch_environment()

    def _is_foreign(self, module: str) -> bool:
        """Whether it is of an installed package other than the kernel's own."""
        file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
        return "-packages/" in str(file) and module.partition(".")[0] != self._package

    def _is_implicit_reader(self, method: types.FunctionType, name: str) -> bool:
        """Whether code that does not name a special method may get a value from it."""
        is_foreign = self._is_foreign(_module_of(method))
        return name in _ACCESSORS if is_foreign else name not in _NOT_READERS

    def _probe(self, read: Callable[..., Any], *arguments: Any, name: str | None = None) -> None:
        """The arguments are an object, and perhaps the name of its attribute."""
        key = read, id(arguments[0]), *arguments[1:]
        if key not in self.probes:
            value = read(*arguments)
            self.probes[key] = functools.partial(read, *arguments), _is_alike, value
            self._pending.append((value, name))

    def _watch(self, holder: _Holder, names: Iterable[Any]) -> None:
        namespace = _namespace_of(holder)
        for name in names:
            if (id(holder), name) not in self.entries:
                value = namespace.get(name, ABSENT)
                self.entries[id(holder), name] = namespace, name, value
                self._pending.append((value, name))

    def _follow(self, value: Any, name: str | None) -> None:
        kind = type(value)
        if kind is str and value.isidentifier():
            self._names.strings.add(value)
        if kind in PLAIN_TYPES or kind is float or value is ABSENT:
            return
        if is_array(value):
            self._arrays.setdefault(id(value), (value, set()))[1].add(name)
            return
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        for wrapper, parts in _WRAPPED.items():
            if issubclass(kind, wrapper):
                self._pending += [(getattr(value, part), None) for part in parts]
        if issubclass(kind, (tuple, frozenset)):
            self._pending += [(each, None) for each in value]
        elif issubclass(kind, _SEQUENCES):
            self._probe(tuple, value)
        elif issubclass(kind, _MAPPINGS):
            self._probe(_items_of, value)
        elif issubclass(kind, _BUFFERS):
            self._probe(bytes, value)
        elif kind is contextvars.ContextVar:
            self._probe(_context_value, value)
        elif kind is weakref.ReferenceType:
            self._pending.append((value(), None))
        elif kind is types.FunctionType and library_of(value) is None:
            self._follow_code(value)
        elif kind is Macro:
            self._add_annotations(value.__wrapped__)
        if issubclass(kind, type):
            for base in value.__mro__:
                if library_of(base) is None and not self._is_foreign(base.__module__):
                    self._watch(base, _CONSTRUCTORS & vars(base).keys())
        elif callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
            self._pending.append((value.__wrapped__, None))
        library = library_of(value)
        is_definition = issubclass(kind, (type, types.ModuleType, types.FunctionType))
        if library is None or (
            library != "smalti" and not is_definition and hasattr(value, "__dict__")
        ):
            self._owners[id(value)] = value

    def _add_annotations(self, func: Any) -> None:
        if isinstance(func, types.FunctionType):
            names = names_in_annotations(func)
            self._names.add(names)
            self._watch(func.__globals__, names.globals & func.__globals__.keys())

    def _follow_code(self, func: types.FunctionType) -> None:
        own, scope = names_in(func.__code__), func.__globals__
        names, imports = own.globals, own.imports
        if self._is_foreign(_module_of(func)):
            own, imports = dataclasses.replace(own, reflects=False), set()
            is_method = "." in func.__qualname__.rpartition("<locals>.")[2]
            self._foreign_functions += not is_method
            if is_method or self._foreign_functions > _MOST_FOREIGN_FUNCTIONS:
                names = set()
        self._names.add(own)
        if names & {"globals", "eval"}:
            names = names | (own.strings | self._names.strings) & scope.keys()
        self._watch(scope, [name for name in names if name in scope or name not in vars(builtins)])
        for name, cell in zip(func.__code__.co_freevars, func.__closure__ or (), strict=True):
            self._probe(cell_value, cell, name=name)
        self._pending += [(func.__defaults__, None), (func.__kwdefaults__, None)]
        for spelling in imports:
            with contextlib.suppress(ImportError):
                module = importlib.util.resolve_name(spelling, scope.get("__package__"))
                for each in {module, module.partition(".")[0]}:
                    self._pending.append((sys.modules.get(each), None))

    def _classes_of(self, kind: type) -> list[_Holder]:
        if id(kind) not in self._classes:
            self._classes[id(kind)] = [each for each in kind.__mro__ if library_of(each) is None]
        return self._classes[id(kind)]

    def _holders_of(self, owner: Any) -> list[_Holder]:
        found = self._classes_of(type(owner))
        if isinstance(owner, type):
            found = self._classes_of(owner) + found
        own = None if isinstance(owner, type) else getattr(owner, "__dict__", None)
        if not isinstance(own, dict) or (not own and isinstance(owner, types.FunctionType)):
            return found
        return [own, *(own[each] for each in _MODULE_TABLES if own.get(each)), *found]

    def _watch_attributes(self, owner: Any, named: set[str], natives: _Natives) -> None:
        if isinstance(owner, threading.local):
            for name in named & vars(owner).keys():
                self._probe(_attribute, owner, name, name=name)
            return
        kind = isinstance(owner, type), hasattr(type(owner), "__getitem__")
        for holder in self._holders_of(owner):
            if (id(holder), kind) not in natives:
                natives[id(holder), kind] = self._watch_holder(owner, holder, named)
            for name in natives[id(holder), kind]:
                self._probe(_attribute, owner, name, name=name)

    def _watch_holder(self, owner: Any, holder: _Holder, named: set[str]) -> list[str]:
        """Gives the attributes that have to be read from each instance."""
        natives = []
        for name, value in list(_namespace_of(holder).items()):
            if isinstance(value, types.FunctionType) and str(name).startswith("__"):
                if id(value) not in self._seen and (
                    name in named or self._is_implicit_reader(value, name)
                ):
                    self._pending.append((value, None))
            elif not self._may_read(owner, name, value, named):
                continue
            elif (
                isinstance(holder, type)
                and _is_native_attribute(value)
                and not isinstance(owner, type)
            ):
                natives.append(name)
            elif (id(holder), name) not in self.entries:
                self._watch(holder, [name])
        return natives

    def _may_read(self, owner: object, name: Any, value: object, named: set[str]) -> bool:
        if name in ("__dict__", "__weakref__"):
            return False
        if name in named or (name == "_modules" and hasattr(type(owner), "__getitem__")):
            return True
        is_code = isinstance(value, (types.FunctionType, types.ModuleType))
        is_hidden = str(name).startswith("__") or name in _MODULE_TABLES
        return self._names.reflects and not is_code and not is_hidden

    def _watch_keys(self, owner: Any, named: set[str]) -> None:
        """An attribute that is set later may hide a class's, or replace a default."""
        for holder in self._holders_of(owner):
            if (len, id(holder)) in self.probes:
                continue
            namespace = _namespace_of(holder)
            is_same = _HasNoNewName(namespace, None if self._names.reflects else named)
            self.probes[len, id(holder)] = namespace.__len__, is_same, len(namespace)

    def _watch_arrays(self) -> None:
        opened = {None, *self._names.opened, *self._names.strings}
        for key, (value, names) in self._arrays.items():
            reads_elements = self._names.reflects or not opened.isdisjoint(names)
            for read in (form_of, elements_of) if reads_elements else (form_of,):
                self.probes[read, key] = functools.partial(read, value), operator.eq, read(value)

    def _watch_environment(self) -> None:
        if {"environ", "getenv"} & (self._names.globals | self._names.attributes):
            for name in self._names.strings:
                read = functools.partial(os.environ.get, name)
                self.probes[os.getenv, name] = read, operator.eq, read()


def _context_value(variable: contextvars.ContextVar[Any]) -> object:
    try:
        return variable.get()
    except LookupError:
        return ABSENT
