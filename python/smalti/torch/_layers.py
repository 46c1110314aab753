"""Linear layers with quantised weights."""

import fnmatch
import itertools
import tempfile
import weakref
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from smalti import ops, quant
from smalti._errors import ArgumentError
from smalti.torch._operators import matmul, registered

#: A custom operator takes no object, so it names a weight by its number here.
_weights: weakref.WeakValueDictionary[int, quant.QuantizedWeight] = weakref.WeakValueDictionary()
_numbers = itertools.count()


@registered("quant_matmul", lambda x, _, outputs: x.new_empty((*x.shape[:-1], outputs)))
def _quant_matmul(x: Tensor, weight: int, outputs: int) -> Tensor:
    return ops.quant_matmul(x, _weights[weight])


@registered("dequantize", lambda like, _, inputs: like.new_empty((like.shape[-1], inputs)))
def _dequantize(like: Tensor, weight: int, inputs: int) -> Tensor:
    return torch.as_tensor(_weights[weight].dequantize("float32")).to(like.device, like.dtype)


def _keep_weight(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.inputs, ctx.weight = inputs[0].shape[-1], inputs[1]


def _gradient(ctx: Any, given: Tensor) -> Any:
    return matmul(given, _dequantize(given, ctx.weight, ctx.inputs)), None, None


_quant_matmul.register_autograd(_gradient, setup_context=_keep_weight)


class QuantizedLinear(torch.nn.Module):  # type: ignore[misc]
    """`x @ packed.dequantize().T + bias`. The input and the bias have gradients."""

    __module__ = "smalti.torch"

    def __init__(self, packed: quant.QuantizedWeight, bias: Tensor | None = None) -> None:
        super().__init__()
        if not isinstance(packed, quant.QuantizedWeight) or len(packed.shape) != 2:
            raise ArgumentError("QuantizedLinear takes a quantised weight of (out, in)")
        self.out_features, self.in_features = packed.shape
        is_plain = bias is not None and not isinstance(bias, torch.nn.Parameter)
        self.bias = torch.nn.Parameter(bias) if is_plain else bias
        self._hold(packed)

    def forward(self, x: Tensor) -> Tensor:
        y = _quant_matmul(x, self._number, self.out_features)
        return y if self.bias is None else y + self.bias

    def extra_repr(self) -> str:
        return repr(self.packed)

    def get_extra_state(self) -> Tensor:
        """The weight's file, as bytes in a `state_dict`."""
        with tempfile.TemporaryDirectory() as folder:
            self.packed.save(Path(folder, "weight"))
            data = bytearray(Path(folder, "weight").read_bytes())
        return torch.frombuffer(data, dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "weight").write_bytes(state.numpy(force=True).tobytes())
            packed = quant.load(Path(folder, "weight"))
        if packed.shape != (self.out_features, self.in_features):
            raise ArgumentError(f"the saved weight is {packed.shape}, which this layer's is not")
        self._hold(packed)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "packed": self.get_extra_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.set_extra_state(state["packed"])

    def _hold(self, packed: quant.QuantizedWeight) -> None:
        self.packed, self._number = packed, next(_numbers)
        _weights[self._number] = packed


def _weight_of(layer: Any) -> Tensor | None:
    """As (out, in). A subclass may compute something else, and is left alone."""
    if type(layer) is torch.nn.Linear:
        return layer.weight
    is_gpt2 = type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith(
        "transformers."
    )
    return layer.weight.T if is_gpt2 else None


def quantize_(
    model: torch.nn.Module,
    dtype: Any,
    group_size: int | str | None = None,
    *,
    skip: Collection[str] = ("lm_head",),
    **options: Any,
) -> torch.nn.Module:
    """Swaps the model's linear layers for QuantizedLinear, in place, and returns the model.

    `skip` holds patterns for the names of layers to leave. The rest is for `smalti.quant.quantize`.
    """
    patterns = [skip] if isinstance(skip, str) else skip
    made: dict[int, QuantizedLinear] = {}
    swaps = []
    for name, layer in model.named_modules(remove_duplicate=False):
        weight = _weight_of(layer)
        skips = any(fnmatch.fnmatchcase(f".{name}", f"*.{pattern}") for pattern in patterns)
        if weight is None or not name or skips:
            continue
        if id(layer) not in made:
            try:
                packed = quant.quantize(weight.detach(), dtype, group_size, **options)
                # Repacks now, since a CUDA graph could not.
                ops.quant_matmul(weight.new_empty((0, weight.shape[1])), packed)
            except ArgumentError as error:
                raise ArgumentError(f"{name} cannot be quantised: {error}") from None
            made[id(layer)] = QuantizedLinear(packed, layer.bias).train(layer.training)
        swaps.append((name, made[id(layer)]))
    if not swaps:
        raise ArgumentError("the model has no linear layer inside it to quantise")
    for name, quantized in swaps:
        parent, _, own = name.rpartition(".")
        setattr(model.get_submodule(parent), own, quantized)
    return model
