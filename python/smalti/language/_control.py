"""`if`, `for` and `while`: added to the program, or run by Python while tracing."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from smalti._errors import refusal
from smalti.language._buffers import Buffer, Region
from smalti.language._loops import LoopRange, traced_turn
from smalti.language._trace import Trace, current
from smalti.language._values import BoundIndex, Value, node_of, not_a_scalar

MAX_PYTHON_ITERATIONS = 20_000


def is_traced(condition: Any) -> bool:
    """Whether only the running kernel can decide a condition."""
    if isinstance(condition, (Buffer, Region)):
        raise not_a_scalar(condition)
    return isinstance(condition, Value) and condition._node.value is None


class Branch:
    def __init__(self, trace: Trace, condition: Any) -> None:
        self._trace = trace
        self._site = trace.site
        self._taken = None if is_traced(condition) else bool(condition)
        if self._taken is None:
            trace.builder.begin_if(node_of(condition))
            trace.push(is_loop=False)
            self._first_side = trace.blocks[-1]
            self._first_side.condition = node_of(condition)

    def then(self) -> bool:
        return self._taken is not False

    def otherwise(self) -> bool:
        if self._taken is None:
            self._trace.pop()
            self._trace.builder.begin_else()
            self._trace.push(is_loop=False)
            self._trace.blocks[-1].first_side = self._first_side
        return self._taken is not True

    def end(self) -> None:
        if self._taken is None:
            self._trace.at(self._site)
            self._trace.pop()
            self._trace.builder.end()


@contextlib.contextmanager
def If(condition: Any) -> Iterator[None]:
    """TVM's `if`, whose sides are `with T.Then():` and `with T.Else():`. Both are traced."""
    trace = current()
    trace.builder.begin_if(node_of(condition))
    trace.push(is_loop=False)
    trace.blocks[-1].takes_sides = True
    yield
    trace.pop()
    trace.builder.end()


def sblock(name: str = "") -> contextlib.AbstractContextManager[None]:
    """`with T.sblock()` only groups statements."""
    return contextlib.nullcontext()


def _side(name: str) -> Trace:
    trace = current()
    if not trace.blocks[-1].takes_sides:
        raise refusal(f"T.{name} does not stand directly in a T.If, or follows its T.Else")
    return trace


@contextlib.contextmanager
def Then() -> Iterator[None]:
    _side("Then")
    yield


@contextlib.contextmanager
def Else() -> Iterator[None]:
    trace = _side("Else")
    trace.pop()
    trace.builder.begin_else()
    trace.push(is_loop=False)
    yield


class Loop(abc.ABC):
    """Iterating gives one turn for a loop of the kernel, and every turn for one of Python's."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._site = trace.site
        self._depth = len(trace.blocks)
        self._is_traced = False

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Any]: ...

    def jump(self, is_break: bool) -> bool:
        """Handles `break` or `continue`, and says whether Python should jump too."""
        if self._is_traced:
            builder = self._trace.builder
            builder.break_loop() if is_break else builder.continue_loop()
            return False
        if len(self._trace.blocks) > self._depth:
            raise refusal(
                "a loop that Python runs while tracing cannot be left on a run-time condition",
                "Loop with `range` or T.serial, or on a T.alloc_var counter.",
            )
        return True

    def _traced_turn(
        self, value: Any, blocks: int = 1, over: LoopRange | None = None
    ) -> Iterator[Any]:
        self._is_traced = True
        self._trace.at(self._site)
        return traced_turn(self._trace, value, blocks, over)

    def _count_python_turn(self) -> None:
        self._trace.at(self._site)
        self._trace.python_iterations += 1
        if self._trace.python_iterations > MAX_PYTHON_ITERATIONS:
            raise refusal(
                f"loops that Python runs pass the limit of {MAX_PYTHON_ITERATIONS} turns",
                "In a kernel, `range` and a `while` on a T.alloc_var run on the device.",
            )


class ForLoop(Loop):
    def __init__(self, trace: Trace, over: Any, names: tuple[str, ...]) -> None:
        super().__init__(trace)
        self._over = over
        self._names = names

    def __iter__(self) -> Iterator[Any]:
        over = self._over
        if isinstance(over, LoopRange):
            turns = None if self._trace.builder.in_kernel else over._outside_kernel()
            if turns is None:
                return self._traced_turn(*over._begin(self._names), over)
            over = turns
        if isinstance(over, (Value, Buffer, Region)) and not isinstance(over, BoundIndex):
            raise refusal(f"{over} cannot be looped over", "Loop over indices, with `range`.")
        return self._python_turns(over)

    def _python_turns(self, over: Iterable[Any]) -> Iterator[Any]:
        for item in over:
            self._count_python_turn()
            yield item


class WhileLoop(Loop):
    def __init__(self, trace: Trace, condition: Callable[[], Any], forever: bool) -> None:
        super().__init__(trace)
        self._condition = condition
        self._forever = forever

    def __iter__(self) -> Iterator[Any]:
        builder = self._trace.builder
        while True:
            self._count_python_turn()
            builder.begin_expression()
            condition = self._condition()
            if is_traced(condition) or (self._forever and builder.in_kernel):
                builder.begin_while(node_of(condition))
                yield from self._traced_turn(None)
                return
            builder.end_expression(node_of(0))
            if not condition:
                return
            yield None
