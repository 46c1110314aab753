"""The state of tracing one function: its builder, its open blocks and the current line."""

from __future__ import annotations

import contextlib
import dis
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from smalti import _core
from smalti._errors import CompileError, Error, refusal


class OutsideTraceError(CompileError):
    """Part of the language was used where no function is being traced."""


@dataclass(frozen=True)
class Site:
    """A statement of the user's."""

    location: _core.Location
    #: The name that it assigns, which names what it allocates.
    target: str | None = None


@dataclass(eq=False)
class Block:
    """A loop or branch that is decided at run time."""

    serial: int
    is_loop: bool
    is_open: bool = True
    is_parallel: bool = False
    #: Whether it is a T.If that has not reached its T.Else.
    takes_sides: bool = False
    #: For the first side of an `if`: its condition. For the second: the first side.
    condition: _core.Expr | None = None
    first_side: Block | None = None
    #: A loop's counters, each from 0, with their extents; None if it has none.
    counters: Callable[[], list[tuple[Any, Any]] | None] = lambda: None
    #: What to trace once the loop has ended.
    afterwards: list[Callable[[], None]] = field(default_factory=list)
    #: By the id of a Python object that the block names: what checks it when the block ends.
    watches: dict[int, Callable[[], None]] = field(default_factory=dict)


class Trace:
    def __init__(self, name: str, location: _core.Location) -> None:
        self.builder = _core.Builder(name, location)
        self.site = Site(location)
        self.blocks = [Block(0, is_loop=False)]
        self.blocks_opened = 0
        #: The loops that `with` statements have opened.
        self.open_turns: list[Iterator[Any]] = []
        self.python_iterations = 0
        self.macro_depth = 0
        self.macro_calls = 0
        #: The open T.Kernel, if any.
        self.launch: Any = None
        self.pass_configs: dict[str, Any] = {}
        self.compile_flags: list[str] = []
        #: Source that was imported outside a kernel, for every kernel that follows.
        self.sources: list[str] = []
        #: Whether a buffer is a tfloat32, which allows the instructions for that type.
        self.uses_tfloat32 = False
        #: Whether it asks for a correctly rounded quotient or root, which rules out fast maths.
        self.must_be_exact = False
        self.has_mbarriers = False
        self.prints = False
        self.calls_out = False
        #: The names of the T.ptr parameters, for which a call may give addresses.
        self.pointers: set[str] = set()
        #: By buffer: each reducer's operator, and the tiles whose layouts are annotated.
        self.reducers: dict[int, str] = {}
        self.laid_out: set[int] = set()
        #: Those of them that are not just swizzled, and the mbarriers that other blocks signal.
        self.reordered: set[int] = set()
        self.cluster_barriers: set[int] = set()
        #: By buffer: each tensor that is found by an address, and that address.
        self.addressed: dict[int, tuple[_core.Buffer, _core.Expr]] = {}
        #: The layouts of smalti.layout, by the id of their fragment or view.
        self.explicit_layouts: dict[int, Any] = {}
        #: By id: each list or dict that got items inside a block that has ended.
        self.filled_in_blocks: dict[int, Any] = {}
        #: By fingerprint: each variable of a T.Let, or result that depends on one, with what makes
        #: it and from which operands. None until it is bound.
        self.pending: dict[int, tuple[Callable[..., _core.Expr], Sequence[_core.Expr]] | None] = {}
        #: The function of the enclosing T.comm_reducer.
        self.thread_merge: Callable[..., Any] | None = None

    def at(self, site: Site) -> None:
        self.site = site
        self.builder.at(site.location)

    def name(self, otherwise: str) -> str:
        return self.site.target or otherwise

    def push(self, is_loop: bool) -> None:
        self.blocks_opened += 1
        self.blocks.append(Block(self.blocks_opened, is_loop))

    def pop(self) -> None:
        block = self.blocks.pop()
        block.is_open = False
        for check in block.watches.values():
            check()

    def before_kernel(self) -> None:
        """Refuses what must be settled before a kernel opens."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Makes this the current trace, and states its failures at the user's line."""
        outer, _state.trace = _state.trace, self
        try:
            yield
        except CompileError as error:
            if error.filename is not None:
                raise
            raise located(self.site.location, error.cause, error.way_out) from None
        except (Error, Warning):
            raise
        except Exception as error:
            if isinstance(error, AssertionError) or _was_raised_by_user(error):
                raise
            raise located(self.site.location, _describe(error)) from error
        finally:
            _state.trace = outer


class _State(threading.local):
    trace: Trace | None = None


_state = _State()


def _was_raised_by_user(error: Exception) -> bool:
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None:
        return False
    package = last.tb_frame.f_globals.get("__name__", "").partition(".")[0]
    if package == "smalti" or package in sys.stdlib_module_names:
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _describe(error: Exception) -> str:
    if "incompatible function arguments" in str(error):
        return "an argument has the wrong type or is out of range"
    return f"{type(error).__name__}: {error}"


def located(location: _core.Location, cause: str, way_out: str = "") -> CompileError:
    cause = cause.encode(errors="replace").decode()
    message = location.diagnostic(cause, way_out)
    return CompileError(message, cause, way_out, location.file, location.line)


def current_or_none() -> Trace | None:
    return _state.trace


def current() -> Trace:
    if _state.trace is None:
        raise OutsideTraceError(
            "this part of the language works only inside a @T.prim_func or a @smalti.jit function"
        )
    return _state.trace


def builder() -> _core.Builder:
    return current().builder


def unsupported(what: str, way_out: str = "") -> CompileError:
    return refusal(f"{what} is not supported", way_out)
