"""Rounds a weight's columns one by one, and moves the later ones to make up for each error.

This is GPTQ (Frantar et al., 2022), with the columns of the largest inputs first. The scales are
chosen beforehand and stay, so any type serves, and the columns keep their places.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from smalti import _core
from smalti._errors import ArgumentError
from smalti._frameworks import is_torch_tensor, on_host
from smalti.quant import _on_device
from smalti.quant._codes import unpack_rows
from smalti.quant._formats import Format

#: The columns whose errors reach the rest in one product.
_BLOCK = 128
#: The most elements of the experts that are worked on at once, or of their moments.
_STRETCH = 1 << 27
#: Of the mean moment, which is added to each column's own. Less overfits a narrow text.
_DAMPING = 0.05


class _Grid:
    """The values that each element of a weight can take."""

    def __init__(self, stated: Format, weight: _core.Weight, shape: Any, device: Any) -> None:
        experts, _, columns = self._shape = shape
        bits, groups = _core.type_bits(stated.dtype), weight.scales.shape[1]
        every = np.array(weight.levels, np.float32)
        length = columns if isinstance(stated.group_size, str) else stated.group_size
        zeros = np.zeros_like(weight.scales)
        if stated.zero_point:
            zeros = every[unpack_rows(weight.zeros, bits, groups)]
        #: Where each column is stored.
        places = np.argsort(weight.order) if weight.order else np.arange(columns)
        self._kept = None
        if stated.sparse:
            count = -(-columns // 4) * 2
            stored = unpack_rows(weight.positions, 2, count) + np.arange(count) // 2 * 4
            kept = np.zeros((len(stored), 2 * count), bool)
            np.put_along_axis(kept, stored, True, 1)
            self._kept = torch.from_numpy(kept[:, places].reshape(shape)).to(device)
        self._groups = torch.from_numpy(places // length).to(device)
        self._scales, self._zeros = (
            torch.from_numpy(each.reshape(experts, -1, groups)).to(device)
            for each in (weight.scales * np.float32(weight.factor), zeros)
        )
        self._levels = torch.from_numpy(np.unique(every[np.isfinite(every)])).to(device)
        self._borders = (self._levels[1:] + self._levels[:-1]) / 2

    def of(self, experts: slice, columns: Tensor) -> tuple[Tensor, Tensor]:
        """The scales and zero points of (experts, columns), each with an axis of rows after those.

        What sparsity drops has a scale of 0.
        """
        groups = self._groups[columns]
        scales, zeros = (_taken(each[experts], groups) for each in (self._scales, self._zeros))
        return scales if self._kept is None else scales * _taken(
            self._kept[experts], columns
        ), zeros

    def nearest(self, values: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        steps = torch.addcdiv(zeros, values, scales).nan_to_num_()
        return (self._levels[torch.bucketize(steps, self._borders)] - zeros) * scales


def _taken(matrices: Tensor, columns: Tensor) -> Tensor:
    """Each matrix's own columns, as rows."""
    return matrices.mT[torch.arange(len(matrices), device=columns.device)[:, None], columns]


def _spread(moments: Tensor) -> tuple[Tensor, Tensor]:
    """The order of the columns, and in it how much of each one's error each later one takes."""
    energies = moments.diagonal(dim1=1, dim2=2)
    order = energies.argsort(dim=1, descending=True, stable=True)
    mean = energies.mean(1)[:, None, None]
    # Reversed, the lower factor of the moments is the inverse of the upper factor of their inverse.
    backwards = order.flip(1)
    moments = _taken(_taken(moments, backwards), backwards) / torch.where(mean > 0, mean, 1)
    identity = torch.eye(order.shape[1], device=order.device)
    factor, failures = torch.linalg.cholesky_ex(moments + _DAMPING * identity)
    if failures.any():
        raise ArgumentError("the moments are no x.T @ x: they are not positive semidefinite")
    upper = torch.linalg.solve_triangular(factor.flip(1, 2), identity, upper=True)
    return order, upper / upper.diagonal(dim1=1, dim2=2)[..., None]


def _compensated(source: Tensor, moments: Tensor, grid: _Grid, experts: slice) -> Tensor:
    order, spread = _spread(moments)
    columns = _taken(source, order).float().contiguous()
    for first in range(0, order.shape[1], _BLOCK):
        own, rest = slice(first, first + _BLOCK), slice(first + _BLOCK, None)
        block, within = columns[:, own], spread[:, own, own]
        scales, zeros = grid.of(experts, order[:, own])
        errors = torch.empty_like(block)
        for i in range(block.shape[1]):
            rounded = grid.nearest(block[:, i], scales[:, i], zeros[:, i])
            errors[:, i] = block[:, i] - rounded
            block[:, i] = rounded
            block[:, i + 1 :].addcmul_(within[:, i, i + 1 :, None], errors[:, i, None], value=-1)
        columns[:, rest] -= spread[:, own, rest].mT @ errors
    return _taken(columns.mT, order.argsort(1)).mT


def compensate(
    source: Any, moments: Any, stated: Format, weight: _core.Weight, limit: float
) -> tuple[float, float]:
    """Gives new codes to `weight`, which has been made from `source`, and returns its errors."""
    values = source.detach() if is_torch_tensor(source) else torch.tensor(source)
    given = moments if is_torch_tensor(moments) else torch.tensor(on_host(moments, np.float32))
    columns = values.shape[-1]
    if given.shape not in ((columns, columns), (*values.shape[:-2], columns, columns)):
        raise ArgumentError(
            f"the moments are {tuple(given.shape)}, not {columns}×{columns} for all experts or each"
        )
    if not given.isfinite().all():
        raise ArgumentError("the moments hold NaN or infinity")
    values = values.reshape(-1, *values.shape[-2:])
    given = given.detach().expand(len(values), columns, columns)
    grid = _Grid(stated, weight, values.shape, values.device)
    rounded = torch.empty_like(values, dtype=torch.float32)
    step = max(_STRETCH // (max(values.shape[1:]) * columns), 1)
    for first in range(0, len(values), step):
        own = slice(first, first + step)
        rounded[own] = _compensated(values[own], given[own].to(rounded), grid, own)
    _on_device.round_again(rounded.clamp_(-limit, limit), stated, weight, limit)
    errors = rounded.sub_(values)
    norms = [
        torch.linalg.vector_norm(each, dtype=torch.float64).item() for each in (errors, values)
    ]
    return norms[0] / (norms[1] or 1), errors.abs().max().item()
