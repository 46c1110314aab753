"""Checks and times one piece of work as Smalti and its peers do it."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Work = Callable[[], Any]

TURN_SECONDS = 0.05
WAKING_SECONDS = 0.015
#: The GPU's pause for each queued call, and the most of those in a turn.
HEAD_START_CYCLES = 1_200_000
MOST_QUEUED = 64


class WrongResult(SystemExit):
    """Ends a benchmark with its message, unless the caller goes on to other contests."""


@dataclass(frozen=True)
class Contest:
    """The contenders return the same tensors, to within `tolerance` of each row's largest value.

    A row whose values are unusually small is held to the mean of those.
    """

    smalti: Work
    peers: dict[str, Work]
    expected: torch.Tensor | tuple[torch.Tensor, ...]
    tolerance: float
    operations: float | None = None
    bytes: int | None = None
    """The fewest that the work must move, where that is what bounds it."""
    alike: bool = True
    """If not, the peers compute something else, and are not checked."""
    pooled_rows: int = 1
    """So many neighbours count as one row."""
    is_queued: bool = False
    """If so, the GPU's own time counts, since some peers' calls are slow on the host."""

    def checked_error(self, result: Any, label: str) -> float:
        error = relative_error(result, self.expected, self.pooled_rows)
        if not error <= self.tolerance:
            raise WrongResult(f"{label} is wrong, by {error:.3g}")
        return error


@dataclass(frozen=True)
class Result:
    name: str
    device: str
    peer: str
    """The fastest of them."""
    ratio: float
    """The peer's time over Smalti's: above 1, Smalti is faster."""
    seconds: dict[str, float]
    operations: float | None = None
    error: float | None = None
    bytes: int | None = None


def relative_error(
    result: Any, expected: torch.Tensor | tuple[torch.Tensor, ...], pooled_rows: int = 1
) -> float:
    if isinstance(expected, tuple):
        errors = [relative_error(*pair, pooled_rows) for pair in zip(result, expected, strict=True)]
        return float(torch.tensor(errors).max())

    def peaks(values: torch.Tensor) -> torch.Tensor:
        return values.abs().amax(-1).reshape(-1, pooled_rows).amax(-1)

    wanted = expected.double()
    gap, largest = peaks(torch.as_tensor(result).double() - wanted), peaks(wanted)
    return float((gap / largest.clamp(min=largest.mean())).max())


def wait_for_idle_threads() -> None:
    """A library's threads spin for a while after a call, and would slow whoever comes next."""
    nap = 0.02
    for _ in range(20):
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < nap / 10:
            return


def seconds_per_call(work: Work, calls: int, device: str) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    # One thread is timed by its own clock, which stops while other programs have the core.
    alone = device == "cpu" and torch.get_num_threads() == 1
    clock = time.thread_time if alone else time.perf_counter
    if device == "cpu" and not alone:
        wait_for_idle_threads()
        # Sleeping threads take a while to join in, and not every library's call waits for them.
        awake = clock() + WAKING_SECONDS
        while clock() < awake:
            work()
    else:
        work()
    wait()
    start = clock()
    for _ in range(calls):
        work()
    wait()
    return max(clock() - start, 1e-9) / calls


def device_seconds(work: Work, calls: int = 8, is_queued: bool = True) -> float:
    """Queued calls wait behind a pause, so that their launches cost nothing."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    if is_queued:
        torch.cuda._sleep(calls * HEAD_START_CYCLES)
    work()
    start.record()
    for _ in range(calls):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / calls


def compare(
    name: str, device: str, contest: Contest, rounds: int, turn: float = TURN_SECONDS
) -> Result:
    """The contenders take turns, so that each meets the same clocks and heat."""
    contenders = {"smalti": contest.smalti, **contest.peers}
    checked = contenders if contest.alike else {"smalti": contest.smalti}
    errors = {
        who: contest.checked_error(work(), f"{name}: the result of {who}")
        for who, work in checked.items()
    }
    calls = {
        who: max(1, round(turn / seconds_per_call(work, 3 if device == "cuda" else 1, device)))
        for who, work in contenders.items()
    }
    turns: dict[str, list[float]] = {who: [] for who in contenders}
    for _ in range(rounds):
        for who, work in contenders.items():
            turns[who].append(
                device_seconds(work, min(calls[who], MOST_QUEUED))
                if contest.is_queued
                else seconds_per_call(work, calls[who], device)
            )
    seconds = {who: statistics.median(times) for who, times in turns.items()}
    peer = min(contest.peers, key=lambda who: seconds[who])
    ratio = seconds[peer] / seconds["smalti"]
    return Result(
        name, device, peer, ratio, seconds, contest.operations, errors["smalti"], contest.bytes
    )
