"""The kernel that a command line names."""

from __future__ import annotations

import argparse
import ast
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from smalti._cli._command import Options
from smalti._errors import ArgumentError
from smalti._figures import inputs_for
from smalti._jit import JitFunction, jit
from smalti._kernel import Kernel, Machine, TargetName, resolve_target
from smalti.autotuner import _TunedFunction
from smalti.compat import alias_tilelang
from smalti.language._functions import PrimFunc

_KERNELS = (JitFunction, _TunedFunction, PrimFunc, Kernel)


def add_program(parser: argparse.ArgumentParser, targets: str | None = None) -> None:
    parser.add_argument(
        "program",
        metavar="FILE[:NAME]",
        help="a Python file, and in it a @smalti.jit function, a @T.prim_func or a function that "
        "returns one; NAME may be left out if the file has one kernel",
    )
    parser.add_argument(
        "values", nargs="*", metavar="NAME=VALUE", help="the function's arguments and its T.const"
    )
    parser.add_argument(
        "-s",
        "--size",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a dynamic size or a scalar, which only a call gives; may be repeated",
    )
    parser.add_argument(
        "-t",
        "--target",
        help=targets or "cpu, cuda, cuda:sm_90a, a machine file...; by default the kernel's own",
    )
    parser.add_argument("--fast-math", action="store_true", help="allow changes of rounding")


def add_reference(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--reference", metavar="NAME", help="a function of the file that gives the right results"
    )


def add_tunables(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tune",
        action="append",
        default=[],
        metavar="NAME[=A,B...]",
        help="an argument to vary, over these values or over Carver's; may be repeated",
    )


def _literal(text: str) -> Any:
    """A bare word is a string."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def named_values(words: Iterable[str]) -> dict[str, Any]:
    values = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not (equals and name.isidentifier()):
            raise ArgumentError(f"{word!r} is not of the form NAME=VALUE")
        values[name] = _literal(value)
    return values


def tunables(words: Iterable[str]) -> dict[str, list[Any] | None]:
    parts = (word.partition("=") for word in words)
    return {name: [*map(_literal, text.split(","))] if text else None for name, _, text in parts}


def target_named(name: str) -> TargetName:
    return Machine.load(name) if name.endswith(".toml") else name


def _import(path: Path) -> ModuleType:
    """Runs the file, though not as the main program."""
    if "tilelang" in path.read_text(errors="replace"):
        alias_tilelang()
    namesake = getattr(sys.modules[path.stem], "__file__", "") if path.stem in sys.modules else None
    name = path.stem if namesake in (None, str(path.resolve())) else f"{path.stem}_program"
    spec = importlib.util.spec_from_file_location(name, path.resolve())
    if spec is None or spec.loader is None:
        raise ArgumentError(f"{path} is no Python file")
    sys.path[:0] = [str(path.resolve().parent), os.getcwd()]
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    arguments, sys.argv = sys.argv, [str(path)]
    try:
        spec.loader.exec_module(module)
    finally:
        sys.argv = arguments
    return module


class Program:
    def __init__(self, options: Options, target: TargetName = None) -> None:
        """`target` stands in for --target."""
        path, colon, name = options.program.rpartition(":")
        path, name = (path, name) if colon else (name, "")
        self.arguments = named_values(options.values)
        self.sizes = named_values(options.size)
        for size, value in self.sizes.items():
            if not isinstance(value, (int, float)):
                raise ArgumentError(f"--size {size} is {value!r}, and must be a number")
        if target := target or options.target:
            os.environ.pop("SMALTI_TARGET", None)
        self._path, self._names = path, vars(_import(Path(path)))
        self.found = self._find(name)
        reference = getattr(options, "reference", None)
        self.reference: Callable[..., Any] | None = self._find(reference) if reference else None

        changes: dict[str, Any] = {"fast_math": True} if options.fast_math else {}
        if target:
            changes["target"] = target_named(target) if isinstance(target, str) else target
        self.function = self._as_function()._with(**changes)

    def compile(self) -> Kernel:
        return self.function.compile(**self.arguments)

    def inputs(self, parameters: list[Any]) -> list[Any]:
        if self.reference:
            try:
                inspect.signature(self.reference).bind(*parameters)
            except TypeError:
                names = ", ".join(each.name for each in parameters)
                raise ArgumentError(
                    f"the reference must take the kernel's inputs: {names}"
                ) from None
        return inputs_for(parameters, resolve_target(self.function._target).on_gpu, self.sizes)

    def _find(self, name: str) -> Any:
        own = {
            key: each
            for key, each in self._names.items()
            if isinstance(each, _KERNELS) or getattr(each, "__globals__", None) is self._names
        }
        if name in self._names and callable(self._names[name]):
            return self._names[name]
        kernels = [each for each in own.values() if isinstance(each, _KERNELS)] or [*own.values()]
        if not name and len(kernels) == 1:
            return kernels[0]
        problem = f"has no function {name}" if name else "needs :NAME after it"
        raise ArgumentError(f"{self._path} {problem}. It defines: {', '.join(own) or 'nothing'}")

    def _as_function(self) -> JitFunction:
        found = self.found
        if isinstance(found, _TunedFunction):
            return found._function
        if isinstance(found, JitFunction):
            return found
        settings = found._settings if isinstance(found, Kernel) else {}
        if isinstance(found, (Kernel, PrimFunc)):
            traced = found.prim_func if isinstance(found, Kernel) else found

            def factory() -> Any:
                return traced

            factory.__name__ = traced.__name__
            found = factory
        function: JitFunction = jit(found, **settings)
        return function
