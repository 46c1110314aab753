"""Smalti: a compiler of tile programs for GPUs and CPUs."""

import importlib
from types import ModuleType

from smalti import _core, autotuner, carver, language, layout, mesh, ops, profiler, quant
from smalti._errors import ArgumentError, CheckError, CompileError, CompileWarning, Error
from smalti._jit import JitFunction, jit
from smalti._kernel import Kernel, Machine, compile
from smalti._options import PassConfigKey
from smalti._samples import TensorSupplyType
from smalti._triton import from_helion, from_triton
from smalti.autotuner import autotune
from smalti.language._math import ceildiv as cdiv
from smalti.language._math import next_power_of_2

__version__ = _core.version

__all__ = [
    "ArgumentError",
    "CheckError",
    "CompileError",
    "CompileWarning",
    "Error",
    "JitFunction",
    "Kernel",
    "Machine",
    "PassConfigKey",
    "TensorSupplyType",
    "autotune",
    "autotuner",
    "carver",
    "cdiv",
    "compile",
    "from_helion",
    "from_triton",
    "jit",
    "language",
    "layout",
    "mesh",
    "next_power_of_2",
    "ops",
    "profiler",
    "quant",
]


def __getattr__(name: str) -> ModuleType:
    """`smalti.llm` and `smalti.torch` are imported at their first use."""
    if name in ("llm", "torch"):
        return importlib.import_module(f"smalti.{name}")
    raise AttributeError(f"module 'smalti' has no attribute {name!r}")
