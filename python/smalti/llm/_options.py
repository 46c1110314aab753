"""Reads the options in a model's files. A value of the wrong kind is refused by its key."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn

from smalti._errors import ArgumentError

_REQUIRED: Any = object()


def read_text(path: Path) -> str:
    """In any Unicode encoding, with or without a byte-order mark."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except (OSError, ValueError) as error:
        raise ArgumentError(f"{path.name} cannot be read: {error}") from None


def read_json(path: Path, default: Any = None) -> Any:
    if not path.is_file() and default is not None:
        return default
    try:
        found = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ArgumentError(f"{path.name} cannot be read: {error}") from None
    if not isinstance(found, dict):
        raise ArgumentError(f"{path.name} holds no JSON object")
    return found


def _is_whole(value: Any) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer())


class Options:
    """Remembers which options have been read."""

    def __init__(self, values: Mapping[str, Any], where: str) -> None:
        if not isinstance(values, Mapping):
            raise ArgumentError(f"{where} is not a set of options")
        self._left = dict(values)
        self._where = where

    def assume(self, defaults: Mapping[str, Any]) -> None:
        """For options that are absent, and have not been read."""
        self._left = {**defaults, **self._left}

    def refuse(self, name: str, value: Any, wanted: str) -> NoReturn:
        raise ArgumentError(f"{self._where} has {name} = {value!r:.200}; {wanted}")

    def take(self, name: str, default: Any = _REQUIRED, if_null: Any = _REQUIRED) -> Any:
        value = self._left.pop(name, default)
        if value is None:
            value = default if if_null is _REQUIRED else if_null
        if value is _REQUIRED:
            raise ArgumentError(f"{self._where} lacks {name}")
        return value

    def one_of(self, name: str, allowed: Collection[Any], default: Any = _REQUIRED) -> Any:
        value = self.take(name, default)
        if value not in list(allowed):
            self.refuse(name, value, f"supported: {', '.join(map(repr, allowed))}")
        return value

    def flag(self, name: str, default: bool) -> bool:
        value = self.take(name, default)
        if value not in (True, False):
            self.refuse(name, value, "it must be true or false")
        return bool(value)

    def count(
        self, name: str, default: Any = _REQUIRED, if_null: Any = _REQUIRED, least: int = 1
    ) -> int:
        value = self.take(name, default, if_null)
        if not _is_whole(value) or value < least:
            self.refuse(name, value, f"it must be a whole number from {least} on")
        return int(value)

    def number(self, name: str, default: Any = _REQUIRED, may_be_zero: bool = False) -> float:
        value = self.take(name, default)
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            found = float(value)
            if type(value) is not bool and (0 < found < math.inf or (may_be_zero and found == 0)):
                return found
        self.refuse(name, value, "it must be a positive number")

    def cap(self, name: str, default: float) -> float:
        """Zero where the file says that there is none."""
        self._left[name] = self.take(name, default, if_null=0)
        return self.number(name, may_be_zero=True)

    def section(self, name: str) -> Mapping[str, Any]:
        value = self.take(name, {})
        if not isinstance(value, Mapping):
            self.refuse(name, value, "it must be a set of options")
        return value

    def tokens(self, name: str, default: Collection[int] = ()) -> frozenset[int]:
        """The ids of one token or of several."""
        value = self.take(name, list(default), if_null=[])
        ids = value if isinstance(value, list) else [value]
        if not all(map(_is_whole, ids)):
            self.refuse(name, value, "it must be a token's id, or a list of them")
        return frozenset(map(int, ids))

    def finish(self, idle: Collection[str], prefixes: tuple[str, ...] = ()) -> None:
        unknown = [
            name
            for name, value in self._left.items()
            if value is not None and name not in idle and not name.startswith(prefixes)
        ]
        if unknown:
            raise ArgumentError(
                f"{self._where} has unknown options: {', '.join(unknown)}. If they do not change "
                "what the model computes, name them in ignore_options"
            )
