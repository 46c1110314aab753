"""Runs programs that were written for TileLang. docs/compatibility.md says what they may use."""

import sys

from smalti._errors import Error

__all__ = ["alias_tilelang"]


def alias_tilelang() -> None:
    """Makes `import tilelang` give Smalti, and `import tvm` the little of TVM that kernels use."""
    from smalti.compat._modules import ALIASES

    for name in ("tilelang", "tvm"):
        if sys.modules.get(name, ALIASES[name]) is not ALIASES[name]:
            raise Error(f"{name} is already imported: call alias_tilelang() before importing it")
    sys.modules.update(ALIASES)
