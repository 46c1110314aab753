"""Smalti's operators as PyTorch's custom operators, and quantised layers. See docs/llm.md."""

from smalti._frameworks import require

require("torch", "smalti.torch")

from smalti.torch._layers import QuantizedLinear, quantize_  # noqa: E402
from smalti.torch._operators import (  # noqa: E402
    attention,
    conv2d,
    gated_matmul,
    layer_norm,
    matmul,
    rms_norm,
    softmax,
)

__all__ = [
    "QuantizedLinear",
    "attention",
    "conv2d",
    "gated_matmul",
    "layer_norm",
    "matmul",
    "quantize_",
    "rms_norm",
    "softmax",
]
