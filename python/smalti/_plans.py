"""Plans as users write and read them: mappings of fields. docs/plans.md lists those."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

from smalti import _core
from smalti._errors import refusal

Plan = Mapping[str, Any]
#: Fields to pin in every T.Kernel of a function, or those of each in turn.
Pins = Plan | Sequence[Plan] | None

_WITH_PANELS = ("rows", "columns", "compact")
_WITHOUT_PANELS = ("grid", "longest_first")


def _one_of(value: Any, allowed: Sequence[Any]) -> Any:
    if value not in allowed:
        raise ValueError
    return value


def _whole(least: int, most: int) -> Callable[[Any], int]:
    return lambda value: _one_of(
        None if isinstance(value, bool) else operator.index(value), range(least, most + 1)
    )


def _flag(value: Any) -> bool:
    return bool(_one_of(value, (False, True)))


def _cluster(value: Any) -> tuple[int, int]:
    x, y = (_one_of(_whole(1, 8)(side), (1, 2, 4, 8)) for side in value)
    _one_of(x * y, range(9))
    return x, y


def _order(value: Any) -> tuple[str, int]:
    if isinstance(value, str):
        return _one_of(value, _WITHOUT_PANELS), 0
    name, panel = value
    return _one_of(name, _WITH_PANELS), _whole(1, 256)(panel)


def _texts(value: Any) -> list[str]:
    texts = [value] if isinstance(value, str) else list(value)
    return [_one_of(each, [each] if isinstance(each, str) else []) for each in texts]


def _packing(value: Any) -> list[str]:
    return ["".join(sorted({_one_of(letter, "abc") for letter in each})) for each in _texts(value)]


def _blocking(value: Any) -> list[list[int]]:
    side = _whole(1, 4096)
    return [[side(rows), side(columns)] for rows, columns in value]


_FLAG = _flag, "True or False"
#: What reads each field, and what that takes.
_FIELDS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "threads": (_whole(1, 1024), "a whole number from 1 to 1024"),
    "stages": (_whole(0, 32), "a whole number from 0 to 32"),
    "producer": _FLAG,
    "persistent": _FLAG,
    "cluster": (_cluster, "a pair of powers of two, such as (2, 1), with 8 blocks at most"),
    "order": (
        _order,
        '"grid", "longest_first", or one of "rows", "columns" and "compact" with a panel of 1 to '
        '256, such as ("rows", 8)',
    ),
    "split": (_whole(1, 256), "a whole number from 1 to 256"),
    "tail": (_whole(0, 65535), "a whole number from 0 to 65535"),
    "cluster_merge": _FLAG,
    "realign": _FLAG,
    "shift": _FLAG,
    "overlap": _FLAG,
    "early_launch": _FLAG,
    "cover": (_texts, 'a name for each product, such as ["wgmma", "mma"]'),
    "packing": (_packing, 'some of the letters a, b and c for each product, such as ["ab"]'),
    "blocking": (_blocking, "rows and columns for each product, such as [(6, 64)]"),
}


def read_plan(fields: Plan) -> _core.Plan:
    """A field that is None stays open."""
    if not isinstance(fields, Mapping):
        raise refusal(f"a plan is a dict, and this is {fields!r}", 'Write it like {"split": 4}.')
    plan = _core.Plan()
    for name, value in fields.items():
        if name not in _FIELDS:
            raise refusal(f"a plan has no field {name!r}", f"Its fields are {', '.join(_FIELDS)}.")
        read, takes = _FIELDS[name]
        try:
            if value is not None:
                setattr(plan, name, read(value))
        except (TypeError, ValueError):
            raise refusal(f"the plan's {name} is {value!r}", f"It must be {takes}.") from None
    return plan


def _for_each_kernel(function: _core.Function, pins: Plan | Sequence[Plan]) -> list[_core.Plan]:
    count = function.kernel_count
    each: list[Any] = list(pins) if isinstance(pins, (list, tuple)) else [pins] * count
    if len(each) != count:
        raise refusal(
            f"{len(each)} plans were given, and {function.name} has {count} T.Kernel",
            "Give one dict for all, or a list with one for each.",
        )
    return [read_plan(fields) for fields in each]


def pinned(function: _core.Function, pins: Pins) -> _core.Function:
    """The function, with these fields over those that it pins itself."""
    return function if pins is None else function.with_plans(_for_each_kernel(function, pins))


def check_offered(function: _core.Function, pins: Pins, plans: Sequence[Plan], target: str) -> None:
    """A program's own pins lapse on a target that lacks what they name. A caller's do not."""
    if pins is None or target == "reference":
        return
    for wanted, plan in zip(
        _for_each_kernel(function, pins), chain(plans, repeat({})), strict=False
    ):
        for name, value in fields_of(wanted).items():
            got = plan.get(name)
            if name == "cover" and got is not None:
                is_kept = all(any(each in cover for cover in got) for each in value)
            else:
                is_kept = got == value
            if not is_kept:
                raise refusal(
                    f"the plan pins {name} to {value!r}, which {target} does not offer with these "
                    "options",
                    f"Leave it out. Here the plan is {dict(plan)}.",
                )


def fields_of(plan: _core.Plan) -> Plan:
    """Those that are set, in the form that `read_plan` takes."""

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, (list, tuple)) else value

    fields = {name: frozen(getattr(plan, name)) for name in _FIELDS}
    if fields["order"] is not None and fields["order"][1] == 0:
        fields["order"] = fields["order"][0]
    return {name: each for name, each in fields.items() if each not in (None, ())}
