"""What a served layer computes. Nothing waits for a GPU, so a CUDA graph can hold all of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from smalti._errors import ArgumentError
from smalti._torch import operators, quant_operators, storage
from smalti._torch.definitions import name_of_type
from smalti._vllm.stand_ins import Piece, Slot
from smalti.quant import QuantizedWeight
from smalti.quant._files import Header
from smalti.quant._parts import Parts

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


def _can_join(first: Piece, second: Piece) -> bool:
    if isinstance(first, Parts) and isinstance(second, Parts):
        return first.can_join(second)
    return isinstance(first, Tensor) and isinstance(second, Tensor)


class _Run(nn.Module):  # type: ignore[misc]
    """Rows of one format."""

    def __init__(self, pieces: Sequence[Any], slot: Slot) -> None:
        super().__init__()
        experts, (first, *others) = slot.shape[:-2], pieces
        self.description = None
        if isinstance(first, Parts):
            parts = first.join(others) if others else first
            shape = slot.shape if experts else parts.shape
            header = Header(parts.format, shape, name_of_type(slot.dtype), 0.0, 0.0)
            weight = QuantizedWeight(header, parts.weight(*experts))
            data, self.description = storage.stored(weight, slot.device, slot.dtype)
        else:
            data = torch.cat(pieces).to(slot.device).view(*experts, -1, slot.shape[-1])
        self.register_buffer("data", data)

    def forward(self, x: Tensor, counts: Tensor | None) -> Tensor:
        if self.description is not None:
            return quant_operators.product(x, self.data, self.description, counts, None, False)
        if counts is None:
            return operators.matmul(x, self.data.mT)
        return operators.grouped_matmul(x, self.data.mT, counts)


class Product(nn.Module):  # type: ignore[misc]
    """By a slot's weight. Neighbours of one format, such as q, k and v, take one launch."""

    def __init__(self, pieces: Sequence[Piece], slot: Slot) -> None:
        super().__init__()
        self.device, has_experts = slot.device, len(slot.shape) == 3
        if has_experts and len({getattr(each, "factor", 1) for each in pieces}) > 1:
            pieces = [each.without_factor() if isinstance(each, Parts) else each for each in pieces]
        runs: list[list[Piece]] = []
        for piece in pieces:
            if not runs or not _can_join(runs[-1][0], piece):
                runs.append([])
            runs[-1].append(piece)
        if has_experts and len(runs) > 1:
            raise ArgumentError(
                f"the experts of {slot.name} differ in format or in activation order, so one "
                "product cannot take them: quantise them all to one type"
            )
        self.runs = nn.ModuleList(_Run(run, slot) for run in runs)

    @property
    def traced_facts(self) -> list[Any]:
        """What a graph that calls it has as constants."""
        return [[run.description, list(run.data.shape)] for run in self.runs]

    def forward(self, x: Tensor, counts: Tensor | None = None) -> Tensor:
        results = [run(x, counts) for run in self.runs]
        return results[0] if len(results) == 1 else torch.cat(results, -1)


class Activation(NamedTuple):
    """Between an expert's two products. The names and options are vLLM's."""

    name: str
    limit: float | None = None
    alpha: float | None = None
    beta: float | None = None

    def check(self, layer: str) -> None:
        plain = *_FUNCTIONS, *(f"{name}_no_mul" for name in (*_FUNCTIONS, "relu2"))
        if self.name != "swigluoai" and (self.name not in plain or self[1:] != (None,) * 3):
            raise ArgumentError(f"Smalti cannot run the experts of {layer}, which have {self}")

    def __call__(self, x: Tensor) -> Tensor:
        if self.name == "swigluoai":  # Of gpt-oss, whose gates and ups alternate.
            limit, alpha = self.limit or 7.0, self.alpha or 1.702
            gate, up = x[:, ::2].clamp(max=limit), x[:, 1::2].clamp(-limit, limit)
            return gate * (alpha * gate).sigmoid() * (up + (1 if self.beta is None else self.beta))
        if self.name == "relu2_no_mul":
            return x.relu().square()
        if self.name.endswith("_no_mul"):
            return _FUNCTIONS[self.name.removesuffix("_no_mul")](x)
        gate, up = x.chunk(2, -1)
        return _FUNCTIONS[self.name](gate) * up


class Mixture(nn.Module):  # type: ignore[misc]
    """This process's experts, or its part of each."""

    def __init__(self, up: Slot, down: Slot, activation: Activation, scales_input: bool) -> None:
        super().__init__()
        self.up, self.down = (Product(slot.take(), slot) for slot in (up, down))
        self.count, self.activation, self.scales_input = up.shape[0], activation, scales_input

    def forward(
        self,
        x: Tensor,
        shares: Tensor,
        choices: Tensor,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> Tensor:
        """`shares` and `choices` are (tokens, chosen). A choice below 0 adds nothing."""
        is_own, shares = choices >= 0, shares.to(x.dtype)
        # Those sort last, where a GPU's product skips the rows that no count covers.
        owners, order = torch.where(is_own, choices, self.count).flatten().long().sort()
        counts = owners.new_zeros(self.count + 1, dtype=torch.int32)
        counts.index_add_(0, owners, counts.new_ones(owners.shape))
        if not x.is_cuda:  # On the host, the counts must cover all the rows.
            counts[-2] += counts[-1]
        rows = x[order // choices.shape[1]]
        if self.scales_input:
            rows = rows * shares.flatten()[order, None]

        def product(by: Product, rows: Tensor, bias: Tensor | None) -> Tensor:
            results = by(rows, counts[:-1])
            return results if bias is None else results + bias[owners.clamp(max=self.count - 1)]

        rows = product(self.down, self.activation(product(self.up, rows, up_bias)), down_bias)
        rows = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, choices.shape)
        if not self.scales_input:
            rows = rows * shares[..., None]
        return torch.where(is_own[..., None], rows, 0).sum(1)
