"""Quantises a tensor on its own device, to the very codes that src/quant gives on the host.

Each group's extremes go to the host, which says what scales to try. Only the codes follow.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from smalti import _core
from smalti._errors import ArgumentError
from smalti.quant._codes import pack_rows, unpack_rows
from smalti.quant._formats import Format

#: The elements that are worked on at once, some in float64.
_STRETCH = 1 << 23


class _Stored(NamedTuple):
    """Rows as they are stored: in order and, if sparse, without what is dropped."""

    #: Of (rows, groups, the length of one), with zeros after the last column.
    values: Tensor
    positions: Tensor | None
    dropped: Tensor


def _padded(rows: Tensor, multiple: int) -> Tensor:
    return torch.nn.functional.pad(rows, (0, -rows.shape[1] % multiple))


class _Quantiser:
    def __init__(self, source: Tensor, stated: Format, weight: _core.Weight, limit: float) -> None:
        self.format, self.weight, self.limit = stated, weight, limit
        self.device, columns = source.device, source.shape[-1]
        self.rows = source.detach().reshape(-1, columns)
        self.step = max(_STRETCH // columns, 1)
        self.bits = _core.type_bits(stated.dtype)
        self.order = self._moved(np.array(weight.order)) if weight.order else None
        self.kept = -(-columns // 4) * 2 if stated.sparse else columns
        group = stated.group_size
        self.length = self.kept if isinstance(group, str) else group // (1 + stated.sparse)
        levels = np.array(weight.levels, np.float64)
        ascending = np.lexsort((~np.signbit(levels), levels))
        self.levels = self._moved(levels)
        self.ascending = self._moved(ascending[np.isfinite(levels[ascending])])

    def _moved(self, array: Any) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def _stored(self, first: int, stop: int | None = None) -> _Stored:
        rows = self.rows[first:stop][: self.step].float()
        rows = rows if self.order is None else rows[:, self.order]
        positions, dropped = None, rows[:, :0]
        if self.format.sparse:
            fours = _padded(rows, 4).unflatten(1, (-1, 4))
            ranks = fours.abs().sort(dim=2, descending=True, stable=True).indices
            places = ranks[..., :2].sort(dim=2).values
            rows, positions = fours.gather(2, places).flatten(1), places.flatten(1).byte()
            dropped = fours.gather(2, ranks[..., 2:]).flatten(1)
        values = _padded(rows, self.length).unflatten(1, (-1, self.length))
        return _Stored(values, positions, dropped.double())

    def _extremes(self, first: int) -> Tensor:
        rows = self.rows[first : first + self.step].float()
        if not rows.isfinite().all():
            row, column = (~rows.isfinite()).nonzero()[0].tolist()
            kind = "NaN" if rows[row, column].isnan() else "infinity"
            raise ArgumentError(f"the weight holds {kind} in row {first + row}, column {column}")
        return torch.stack(self._stored(first).values.aminmax(dim=2), 2).cpu()

    def _errors(self, rows: range, table: Tensor, multipliers: Tensor, middles: Tensor) -> Tensor:
        """Of each trial of those rows' scales, as src/quant/scale_search.h defines them."""
        errors = torch.zeros_like(multipliers, dtype=torch.int64)
        for first in rows[:: self.step]:
            values = self._stored(first, rows.stop).values.unflatten(0, (len(errors), -1))
            for i in range(errors.shape[2]):
                entries = (values * multipliers[:, None, :, i, None]).int()
                entries += middles[:, None, :, None]
                found = table.index_select(0, entries.flatten()).view(entries.shape)
                found.flatten(2)[..., self.kept :] = 0
                errors[..., i] += found.sum((1, 3))
        return errors

    def _search(self, extremes: Tensor, zeros: Tensor) -> None:
        weight, search = self.weight, _core.ScaleSearch(self.weight, self.limit)
        table = self._moved(search.table.copy())
        middles = (zeros * search.resolution).int() + search.origin
        extremes = extremes.unflatten(0, (len(zeros), -1))
        low, high, sharing = extremes[..., 0].amin(1), extremes[..., 1].amax(1), extremes.shape[1]
        furthest = torch.where(high >= -low, high, low).numpy()
        count = max(self.step // sharing, 1)
        for first, turn in itertools.product(range(0, len(zeros), count), range(search.rounds)):
            own = slice(first, first + count)
            best = weight.scales[own]
            listed = np.empty((*best.shape, search.trial_count), np.float32)
            search.list_trials(turn, best, furthest[own], listed)
            trials = self._moved(listed).double()
            multipliers = torch.where(trials != 0, search.resolution / (trials * weight.factor), 0)
            rows = range(first * sharing, (first + len(best)) * sharing)
            errors = self._errors(rows, table, multipliers.float(), middles[own])
            costs = torch.where(trials != 0, errors * trials.square(), math.inf)
            winners = trials.gather(2, costs.argmin(2, keepdim=True))[..., 0].numpy(force=True)
            best[...] = np.where(winners != 0, winners, best)

    def _nearest(self, steps: Tensor, zeros: Tensor) -> Tensor:
        """On a tie the even code, and outside the range the last."""
        levels = self.levels[self.ascending]
        if "int" in self.format.dtype and not self.format.table:
            above = (steps.round() + zeros - levels[0]).clamp(0, len(levels) - 1)
            return self.ascending[above.long()]
        borders = (levels[:-1] + levels[1:]) / 2
        below = torch.searchsorted(borders, steps.contiguous())
        is_tie = (borders[below.clamp(max=len(borders) - 1)] == steps) & (below < len(borders))
        is_odd = self.ascending[below] % 2 == 1
        goes_up = torch.where(levels[below] == steps, ~steps.signbit(), is_odd)
        return self.ascending[below + (is_tie & goes_up)]

    def _round(self, first: int, scales: Tensor, zeros: Tensor) -> list[float]:
        """Gives the sums of the squares of the values and of the errors, and the largest error."""
        stored = self._stored(first)
        values = stored.values.double()
        steps = torch.where(scales != 0, values / scales, 0.0)
        codes = self._nearest(steps, zeros)
        overflows = ((self.levels[codes] - zeros) * scales).abs() > self.limit
        if overflows.any():
            own = [each.expand_as(steps)[overflows][:, None] for each in (steps, zeros, scales)]
            is_finite = ((self.levels - own[1]) * own[2]).abs() <= self.limit
            distances = torch.where(is_finite, (self.levels - own[1] - own[0]).abs(), math.inf)
            codes[overflows] = distances.argmin(1)
        errors = ((self.levels[codes] - zeros) * scales).float() - values
        errors = torch.cat([errors.flatten(1)[:, : self.kept], stored.dropped], 1)
        rows = slice(first, first + self.step)
        codes = codes.flatten(1)[:, : self.kept].byte()
        self.weight.codes[rows] = pack_rows(codes, self.bits).numpy(force=True)
        if stored.positions is not None:
            self.weight.positions[rows] = pack_rows(stored.positions, 2).numpy(force=True)
        squares = values.square().sum() + stored.dropped.square().sum()
        return [each.item() for each in (squares, errors.square().sum(), errors.abs().max())]

    def _zeros(self) -> Tensor:
        if not self.format.zero_point:
            return self.levels.new_zeros(self.weight.scales.shape)
        points = unpack_rows(self.weight.zeros, self.bits, self.weight.scales.shape[1])
        return self.levels[self._moved(points).long()]

    def run(self, searches: bool) -> tuple[float, float]:
        weight, firsts = self.weight, range(0, len(self.rows), self.step)
        extremes = torch.cat([*map(self._extremes, firsts)])
        weight.choose_scales(extremes.numpy(), self.limit)
        if searches:
            self._search(extremes, self._zeros())
        return self.round_all()

    def round_all(self) -> tuple[float, float]:
        weight, firsts, zeros = self.weight, range(0, len(self.rows), self.step), self._zeros()
        scales = self._moved(weight.scales).double() * weight.factor
        owners = torch.arange(len(self.rows), device=self.device) // (len(self.rows) // len(scales))
        losses = []
        for first in firsts:
            own = owners[first : first + self.step]
            losses.append(self._round(first, scales[own, :, None], zeros[own, :, None]))
        squares, errors, largest = zip(*losses, strict=True)
        return math.sqrt(sum(errors) / sum(squares)) if sum(squares) else 0.0, max(largest)


def quantize(
    source: Tensor, stated: Format, weight: _core.Weight, limit: float, searches: bool
) -> Any:
    """As `weight.quantize` does with the host's values."""
    if source.is_complex():
        raise ArgumentError("a tensor of real numbers is needed, not a complex one")
    weight.check_order()
    return _Quantiser(source, stated, weight, limit).run(searches)


def round_again(source: Tensor, stated: Format, weight: _core.Weight, limit: float) -> None:
    """Gives the weight the codes of other values, under the scales that it has."""
    _Quantiser(source, stated, weight, limit).round_all()
