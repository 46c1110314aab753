"""Statements that describe a kernel or a function, and compute nothing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from smalti._errors import refusal
from smalti._options import compile_options, flag_list
from smalti._plans import read_plan
from smalti.language._buffers import buffer_of
from smalti.language._trace import builder, current
from smalti.language._values import constant_int, node_of


def use_swizzle(panel_size: int, order: str = "row", enable: bool = True) -> None:
    """Starts the blocks in panels of rows or columns, so that neighbours share the cache."""
    panel = constant_int(panel_size, "panel_size")
    if order not in ("row", "col", "column") or panel < 0:
        raise refusal('T.use_swizzle takes a positive panel size, and the order "row" or "column"')
    if enable:
        builder().order_blocks(panel, order != "row")


def annotate_plan(fields: Mapping[str, Any]) -> None:
    """Pins fields of the kernel's plan, as `plan=` does, which overrides it."""
    builder().pin(read_plan(fields))


def launch_early() -> None:
    """Lets the kernel's launch overlap the end of the stream's previous kernel, and the next one's
    overlap this one. It touches only constant tensors until the previous one has ended."""
    annotate_plan({"early_launch": True})


def pdl_trigger() -> None:
    """The same, but the next kernel starts only once the previous one has ended."""
    launch_early()
    builder().release_late()


def annotate_safe_value(safe_value_map: Mapping[Any, Any]) -> None:
    """Sets what a load outside each tensor gives."""
    for tensor, value in safe_value_map.items():
        handle = buffer_of(tensor, "T.annotate_safe_value")._handle
        builder().safe_value(handle, node_of(value, "float64"))


def annotate_constant(*tensors: Any) -> None:
    """Promises that no earlier kernel that may still be running writes these, as for weights. A
    kernel that launches early then reads them before the previous one has ended."""
    for tensor in tensors:
        builder().constant(buffer_of(tensor, "T.annotate_constant")._handle)


def annotate_restrict_buffers(*buffers: Any) -> None:
    """Allows these tensors to overlap each other."""
    for tensor in buffers:
        builder().may_alias(buffer_of(tensor, "T.annotate_restrict_buffers")._handle)


def annotate_min_blocks_per_sm(n: int) -> None:
    """Limits the kernel's registers so that `n` blocks fit on a multiprocessor."""
    builder().resident_blocks(max(constant_int(n, "the number of blocks"), 0))


def annotate_pass_configs(configs: Mapping[str, Any]) -> None:
    """As `pass_configs`, which overrides it."""
    compile_options(configs, [])  # Refuses here what a compile would.
    current().pass_configs.update(configs)


def annotate_compile_flags(flags: str | Iterable[str]) -> None:
    compile_options({}, flag_list(flags))
    current().compile_flags.extend(flag_list(flags))


def import_source(source: str | None = None) -> None:
    """Adds CUDA C++ to the kernel, for T.call_extern to call."""
    trace = current()
    if source and trace.builder.in_kernel:
        trace.builder.import_source(source)
    elif source:
        trace.sources.append(source)


def without_effect(*args: Any, **kwargs: Any) -> None:
    """A hint to TileLang's own passes."""
