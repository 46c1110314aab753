"""A kernel that is written in CUDA: its entry becomes a device function that a T.Kernel calls."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from smalti._errors import refusal
from smalti.language._annotations import import_source
from smalti.language._functions import FunctionTrace
from smalti.language._launch import Kernel, get_thread_extents
from smalti.language._pointers import call_extern
from smalti.language._trace import current, unsupported

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_BOUNDS = re.compile(r"\b__launch_bounds__\s*\([^()]*\)")
_ENTRY = re.compile(r"\b__global__\b[^;{}()]*?\b(\w+)\s*\(([^()]*)\)\s*\{")


def _entry_of(source: str, wanted: str) -> tuple[str, list[str]]:
    """Its name, and those of its parameters."""
    entries = dict(_ENTRY.findall(_BOUNDS.sub("", _COMMENT.sub("", source))))
    name = next(iter(entries)) if len(entries) == 1 and wanted == "main_kernel" else wanted
    if name not in entries:
        raise refusal(
            f"the source defines no __global__ function {wanted}",
            f"Name one with entry_name. It has: {', '.join(entries) or 'none'}.",
        )
    declared = [re.findall(r"\w+", each) for each in entries[name].split(",")]
    return name, [words[-1] for words in declared if words and words != ["void"]]


def _as_device_functions(source: str, threads: Sequence[int]) -> str:
    """Blocks are launched with their threads in one row."""
    x, y, z = threads
    source = re.sub(r"\b__global__\b", "__device__ __forceinline__", _BOUNDS.sub("", source))
    if y * z == 1:
        return source
    return f"""TL_DEVICE uint3 thread_{x}_{y}_{z}() {{
  return {{threadIdx.x % {x}, threadIdx.x / {x} % {y}, threadIdx.x / {x * y}}};
}}
#define threadIdx thread_{x}_{y}_{z}()
#define blockDim (uint3{{{x}, {y}, {z}}})
{source}
#undef threadIdx
#undef blockDim"""


def CUDASourceCodeKernel(
    *blocks: Any,
    threads: int | Sequence[int] | None = None,
    source_code_or_path: str | os.PathLike[str],
    entry_name: str = "main_kernel",
    cluster_dims: int | Sequence[int] | None = None,
    prelude: str | None = None,
) -> None:
    """Launches a `__global__` function. Its parameters are the traced function's, by name."""
    given, trace = os.fspath(source_code_or_path), current()
    assert isinstance(trace, FunctionTrace)
    source = Path(given).read_text("utf-8") if os.path.isfile(given) else given
    entry, names = _entry_of(source, entry_name)
    known = {each.name: each for each in trace.parameters}
    for name in (each for each in names if each not in known):
        raise refusal(
            f"{entry} takes {name}, which is no parameter of the function",
            f"Name its parameters as the function does: {', '.join(known)}.",
        )
    if re.search(r"\bextern\s+__shared__", source):
        raise unsupported("`extern __shared__` in a kernel's source", "Give the array a size.")
    with Kernel(*blocks, threads=threads, prelude=prelude, cluster_dims=cluster_dims):
        if any(side > 1 for side in trace.launch._sides[1:]):
            raise unsupported("a cluster along y or z around CUDA source", "Lay it along x.")
        import_source(_as_device_functions(source, get_thread_extents()))
        call_extern("void", entry, *(known[name] for name in names))
