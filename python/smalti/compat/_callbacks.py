"""TileLang's callbacks that edit the generated CUDA.

Libraries register theirs on import, for the few kernels that they recognise. So a callback is shown
each kernel's source, and is an error only for one that it would change.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from smalti import _kernel
from smalti._errors import Error, refusal
from smalti.compat._compiling import Target

Callback = Callable[[str, Any], str]


def register_cuda_postproc(func: Callback, override: bool = True) -> Callback:
    def check(kernel: _kernel.Kernel) -> None:
        source = kernel.get_kernel_source()
        if func(source, Target(kernel.target)) != source:
            raise refusal(
                f"the callback {getattr(func, '__qualname__', func)} edits the CUDA of "
                f"{kernel.prim_func.__name__}, which is not supported",
                "Put device functions in T.import_source, and call them with T.call_extern.",
            )

    _kernel.cuda_checks.append(check)
    return func


def register_cuda_postproc_callback(func: Any = None, override: bool = True) -> Any:
    """The same as a decorator, which may also be called first."""
    return register_cuda_postproc(func) if callable(func) else register_cuda_postproc


def get_global_func(name: str, allow_missing: bool = False) -> None:
    """Programs ask for the callback before theirs, to call it. Here each is called anyway."""
    if not allow_missing:
        raise Error(f"TVM's function {name} is not there")
