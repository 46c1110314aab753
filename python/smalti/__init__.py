"""Smalti: a compiler of tile programs for GPUs and CPUs."""

from smalti import _core, language
from smalti._errors import ArgumentError, CheckError, CompileError, CompileWarning, Error
from smalti._jit import JitFunction, jit
from smalti._kernel import Kernel, Machine, compile
from smalti._options import PassConfigKey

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
    "compile",
    "jit",
    "language",
]
