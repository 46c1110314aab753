"""Quantised models in PyTorch and transformers, and Smalti's operators. See docs/pytorch.md."""

import importlib.metadata
import importlib.util
from typing import Any

from smalti._errors import Error
from smalti._frameworks import require

require("torch", "smalti.torch")

# A saved graph may name the operators that these define.
from smalti._torch import kernels as _kernels  # noqa: E402, F401
from smalti._torch.attention_operators import attention  # noqa: E402
from smalti._torch.operators import (  # noqa: E402
    conv2d,
    gated_matmul,
    grouped_matmul,
    layer_norm,
    matmul,
    rms_norm,
    softmax,
)
from smalti.torch import _products  # noqa: E402, F401
from smalti.torch._layers import QuantizedLinear, dequantize_, quantize_  # noqa: E402
from smalti.torch._tensor import QuantizedTensor  # noqa: E402


def _has_transformers() -> bool:
    if importlib.util.find_spec("transformers") is None:
        return False
    return [*map(int, importlib.metadata.version("transformers").split(".")[:2])] >= [5, 17]


__all__ = [
    "QuantizedLinear",
    "QuantizedTensor",
    "attention",
    "conv2d",
    "dequantize_",
    "gated_matmul",
    "grouped_matmul",
    "layer_norm",
    "matmul",
    "quantize_",
    "rms_norm",
    "softmax",
]

if _has_transformers():
    from smalti.torch._transformers import SmaltiConfig

    __all__ += ["SmaltiConfig"]


def __getattr__(name: str) -> Any:
    if name == "SmaltiConfig":
        raise Error("SmaltiConfig needs a recent transformers: pip install 'transformers>=5.17'")
    raise AttributeError(f"module 'smalti.torch' has no attribute {name!r}")
