"""Processes that prepare cases side by side, and then time them one at a time.

A case that fails, crashes or hangs is reported, and the others go on.
"""

import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Failure:
    reason: str


def _serve(
    pipe: Connection, other_end: Connection, make_bench: Callable[[], Any], log: Path
) -> None:
    other_end.close()  # So that it ends if the parent does.
    os.setpgrp()  # So that the compilers that it starts end with it.
    file = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(file, stream)
    bench = None
    while True:
        method, number = pipe.recv()
        try:
            bench = bench or make_bench()
            pipe.send((getattr(bench, method)(number), True))
        except Exception as error:
            traceback.print_exc()
            failure = Failure(f"{type(error).__name__}: {error}"[:1000])
            pipe.send((failure, bench is not None and bench.is_usable()))


class _Worker:
    def __init__(self, compiler: str, make_bench: Callable[[], Any], log: Path) -> None:
        self.compiler = compiler
        self.pipe, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=_serve, args=(theirs, self.pipe, make_bench, log))
        self._process.start()
        theirs.close()
        #: The cases that it has prepared, and the one that it is at.
        self.held: list[int] = []
        self.task: int | None = None
        self.deadline = 0.0
        self.is_alive = True

    def ask(self, method: str, number: int, deadline: float) -> None:
        self.task, self.deadline = number, deadline
        self.pipe.send((method, number))

    def answer(self) -> Any:
        """Waits for it until the deadline."""
        result, goes_on = Failure("out of time"), False
        try:
            if self.pipe.poll(max(self.deadline - time.monotonic(), 0)):
                result, goes_on = self.pipe.recv()
        except (EOFError, ConnectionError):
            result = Failure("the process crashed")
        self.task = None
        if not goes_on:
            self.end()
        return result

    def end(self) -> None:
        if self.is_alive and self._process.pid is not None:
            self._process.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self.is_alive = False


class Workers:
    """`make_bench(compiler)` runs in each process, and `counts` says how many each compiler gets.

    This process must not have used the GPU, since they are forked from it.
    """

    def __init__(
        self,
        make_bench: Callable[[str], Any],
        counts: Mapping[str, int],
        patience: float,
        log: Path,
    ) -> None:
        self._make_bench, self._counts, self._patience, self._log = (
            make_bench,
            counts,
            patience,
            log,
        )
        self._workers: list[_Worker] = []

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.end()

    def _idle(self, compiler: str) -> _Worker | None:
        alive = [each for each in self._workers if each.compiler == compiler and each.is_alive]
        idle = next((each for each in alive if each.task is None), None)
        if idle is None and len(alive) < self._counts[compiler]:
            idle = _Worker(compiler, lambda: self._make_bench(compiler), self._log)
            self._workers.append(idle)
        return idle

    def prepare(self, count: int, deadline: float) -> dict[tuple[str, int], Any]:
        """By compiler and case, its result or Failure. None is begun after the deadline, or once
        another compiler has failed at it."""
        waiting = {compiler: deque(range(count)) for compiler in self._counts}
        results: dict[tuple[str, int], Any] = {}
        while True:
            now = time.monotonic()
            for compiler, queue in waiting.items():
                while queue and now < deadline and (worker := self._idle(compiler)):
                    number = queue.popleft()
                    if not any(
                        isinstance(results.get((each, number)), Failure) for each in waiting
                    ):
                        # What is still at work some time after the deadline is left to its fate.
                        limit = min(now + self._patience, deadline + self._patience / 3)
                        worker.ask("prepare", number, limit)
            busy = [each for each in self._workers if each.task is not None]
            if not busy:
                return results
            ready = wait([each.pipe for each in busy], min(each.deadline for each in busy) - now)
            for worker in busy:
                if worker.pipe in ready or worker.deadline <= time.monotonic():
                    assert worker.task is not None
                    number, result = worker.task, worker.answer()
                    # A second compile would find the first one's cache.
                    results.setdefault((worker.compiler, number), result)
                    if not isinstance(result, Failure):
                        worker.held.append(number)
                    if not worker.is_alive:
                        waiting[worker.compiler].extendleft(worker.held)

    def time(self, compiler: str, number: int) -> Any:
        for worker in self._workers:
            if worker.compiler == compiler and worker.is_alive and number in worker.held:
                worker.ask("time", number, time.monotonic() + self._patience / 6)
                return worker.answer()
        return Failure("its process was lost to another case")
