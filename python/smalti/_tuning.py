"""The search of one call: compiling, checking and timing configurations, and recalling a winner."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import os
import sys
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from smalti import _core, _records, _timing
from smalti._agreement import Outcome, faults_among
from smalti._comparing import results_of, written_inputs
from smalti._errors import CheckError, CompileWarning, Error
from smalti._jit import JitFunction
from smalti._kernel import Kernel, resolve_target
from smalti._parameters import KernelParam
from smalti._samples import TensorSupplyType, copy_of, overwrite, with_copies
from smalti.carver import _ranking
from smalti.carver.arch import get_arch
from smalti.language._eager import MISSING
from smalti.language._values import Value

Config = Mapping[str, Any]

#: The seconds after which progress is shown where no terminal is watching.
_PATIENCE = 10

given_inputs: contextvars.ContextVar[Sequence[Any] | None] = contextvars.ContextVar(
    "autotune_inputs", default=None
)


@dataclasses.dataclass(frozen=True)
class Method:
    """How configurations are checked and timed."""

    warmup: float = 25
    rep: float = 100
    #: Seconds. A configuration whose first run takes longer is dropped.
    timeout: float = 100
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    #: Makes the inputs, given the kernel's input parameters.
    supply_prog: Callable[[list[KernelParam]], Sequence[Any]] | None = None
    ref_prog: Callable[..., Any] | None = None
    manual_check_prog: Callable[[list[Any], list[Any]], Any] | None = None
    rtol: float = 1e-2
    atol: float = 1e-2
    max_mismatched_ratio: float = 0.01
    skip_check: bool = False
    backend: str = "event"
    #: With `early_stop`, one that is this many times slower than the best gets no full timing.
    early_stop: bool = False
    early_stop_factor: float = 2.0
    #: How many to measure. None measures all.
    topk: int | None = 10
    #: Whether the winner is stored, and a stored one is used.
    record: bool = True
    #: None shows it on a terminal, in a notebook, or once tuning has taken long.
    progress: bool | None = None
    #: Arguments whose values neither start another tuning nor prevent one.
    do_not_specialize: Collection[str] = ()

    def updated(self, options: Mapping[str, Any]) -> Method:
        known = {field.name for field in dataclasses.fields(self)}
        for name in options.keys() - known - _WITHOUT_EFFECT:
            raise Error(f"the autotuner has no option {name}")
        topk = options.get("topk")
        if topk is not None and (type(topk) is not int or topk < 1):
            raise Error(f"topk is {topk!r}, and must be a whole number from 1, or None for all")
        if "do_not_specialize" in options:
            names = options["do_not_specialize"] or ()
            names = (names,) if isinstance(names, str) else tuple(names)
            options = {**options, "do_not_specialize": names}
        return dataclasses.replace(self, **{name: options[name] for name in options.keys() & known})


#: TileLang's options for arranging the tuner's own work.
_WITHOUT_EFFECT = frozenset(
    {
        "benchmark_devices",
        "benchmark_multi_gpu",
        "cache_input_tensors",
        "enable_grouped_compile",
        "group_compile_size",
        "use_pipeline",
    }
)


class _Candidate(NamedTuple):
    config: dict[str, Any]
    kernel: Kernel
    #: What to call for this configuration, and the arguments to add to the call.
    function: JitFunction
    arguments: dict[str, Any]
    #: The kernel's inputs, if the call gave them all.
    inputs: Sequence[Any] | None


def _compile(
    function: JitFunction, args: Sequence[Any], kwargs: Mapping[str, Any], config: Config
) -> _Candidate | Exception:
    function, arguments = _ranking.with_config(function, config)
    try:
        values, extra = function._bind(*function._replaced(args, kwargs, arguments))
        kernel, positions, _ = function._entry(values, extra)
    except Exception as error:  # A factory may reject a configuration in any way.
        return error
    inputs = [values[position] for position in positions]
    is_complete = inputs and all(
        hasattr(each, "__dlpack__") or (each is not MISSING and not hasattr(each, "shape"))
        for each in inputs
    )
    return _Candidate(dict(config), kernel, function, arguments, inputs if is_complete else None)


@contextlib.contextmanager
def _restoring(kernel: Kernel, inputs: Sequence[Any]) -> Iterator[None]:
    saved = [(each, copy_of(each)) for each in written_inputs(kernel, inputs)]
    try:
        yield
    finally:
        for tensor, contents in saved:
            overwrite(tensor, contents)


def fixed_shape(value: Any, dynamic: Collection[int]) -> tuple[Any, ...]:
    """With None along those axes."""
    shape = tuple(getattr(value, "shape", ()))
    return tuple(None if i in dynamic else n for i, n in enumerate(shape)) if dynamic else shape


def _outline(value: Any, dynamic: Collection[int] | None = None) -> Any:
    """What matters of an argument to a kernel's speed. `dynamic` is given for one of run time."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{value.dtype}{[str(size) for size in fixed_shape(value, dynamic or ())]}"
    return value if dynamic is None else type(value).__name__


class _Trial(NamedTuple):
    candidate: _Candidate
    latency: float
    #: What it gave, if there is no reference to judge that.
    outcome: Outcome | None


class _Progress:
    def __init__(self, name: str, is_wanted: bool | None) -> None:
        self._name, self._is_wanted, self._start = name, is_wanted, time.perf_counter()
        self._is_watched = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())

    def show(self, text: str, is_last: bool = False) -> None:
        elapsed = time.perf_counter() - self._start
        if self._is_wanted or (
            self._is_wanted is None and (self._is_watched or elapsed > _PATIENCE)
        ):
            line = f"tuning {self._name}, {elapsed:.1f} s: {text}"
            start, end = ("\r\x1b[K", "\n" * is_last) if self._is_watched else ("", "\n")
            print(start + line, end=end, file=sys.stderr, flush=True)


class Tuning:
    """The tuning of one call."""

    def __init__(
        self,
        function: JitFunction,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        configs: _ranking.Tunable,
        method: Method,
    ) -> None:
        self._function, self._args, self._kwargs, self._method = function, args, kwargs, method
        self._machine = _ranking.machine_for(function._target)
        self._facts = _core.machine_facts(self._machine)
        self._space = _ranking.space_of(function, configs, self._facts["kind"] == "cpu")
        self._compile = functools.partial(_compile, function, args, kwargs)
        self._progress = _Progress(function._func.__name__, method.progress)
        self._made_inputs: dict[str, Sequence[Any]] = {}
        self._draws = 0
        #: Those of one form had the same inputs, and have results of the same shapes.
        self._outcomes: dict[str, list[Outcome]] = {}
        self._failures: list[Exception] = []

    def run(self) -> _Candidate:
        """The winner's kernel gets its `latency`, `ref_latency` and `config`."""
        if not self._space:
            raise Error("the autotuner was given no configurations")
        is_recorded = self._method.record and _timing.emulated_timer is None
        key = self._key(self.dynamic_axes) if is_recorded else None
        if key and (winner := self._recalled(key) or self._recalled_exactly(key)):
            return winner
        winner = self._measure_best()
        kernel = winner.kernel
        if key and kernel.latency is not None:
            config = {name: repr(value) for name, value in winner.config.items()}
            program = _records.digest(kernel.prim_func.script())
            _records.store(
                key, _records.Record(config, program, kernel.latency, kernel.ref_latency)
            )
        return winner

    @functools.cached_property
    def dynamic_axes(self) -> dict[str, list[int]]:
        """By argument of the kernel, the axes whose sizes are not compiled in."""
        if not self._function._runtime:
            return {}
        for config in _ranking.each_of(self._space):
            function, arguments = _ranking.with_config(self._function, config)
            try:
                call = function._bind(*function._replaced(self._args, self._kwargs, arguments))
                func, positions, _ = function._trace(*call)
            except Exception:  # Compiling it will report why.
                continue
            return {
                function._names[position]: [
                    axis
                    for axis, size in enumerate(getattr(parameter, "shape", ()))
                    if isinstance(size, Value)
                ]
                for position, parameter in zip(positions, func.params, strict=False)
            }
        return {}

    def _key(self, dynamic: Mapping[str, list[int]]) -> dict[str, str]:
        func, method = self._function._func, self._method
        axes = itertools.chain(map(dynamic.get, self._function._names), itertools.repeat(None))
        given = [*map(_outline, self._args, axes), *map(_outline, given_inputs.get() or ())]
        keywords = {
            name: _outline(value, dynamic.get(name)) for name, value in sorted(self._kwargs.items())
        }
        settings = self._space, self._function._settings, method.topk, method.backend
        return {
            "version": _records.FIRST_RELEASE,
            "function": f"{func.__module__}.{getattr(func, '__qualname__', func.__name__)}",
            "arguments": repr([*given, keywords]),
            "target": resolve_target(self._function._target).name,
            "machine": f"{self._machine.name}: {self._facts['fingerprint']}",
            "search": _records.digest(repr([*settings, method.ref_prog is None])),
        }

    def _recalled_exactly(self, key: dict[str, str]) -> _Candidate | None:
        """The first release's records name the value of each dynamic size and scalar."""
        exact = self._key({})
        return None if exact == key else self._recalled(exact)

    def _recalled(self, key: dict[str, str]) -> _Candidate | None:
        """The recorded winner, if it is still the same program and still right."""
        if (record := _records.recall(key)) is None:
            return None
        space = self._space
        if isinstance(space, dict):
            space = {
                name: [each for each in values if repr(each) == record.config.get(name)]
                for name, values in space.items()
            }
        for config in _ranking.listed(space):
            if {name: repr(value) for name, value in config.items()} != record.config:
                continue
            winner = self._compile(config)
            if isinstance(winner, Exception):
                return None
            kernel = winner.kernel
            if _records.digest(kernel.prim_func.script()) != record.program:
                return None
            try:
                self._check(winner)
            except (AssertionError, Error):
                return None
            kernel.config, kernel.latency = winner.config, record.latency
            kernel.ref_latency = record.ref_latency
            return winner
        return None

    def _in_order(self) -> list[dict[str, Any]]:
        """The most promising first. The compiler gets to judge those that seem not to fit, last."""
        space, topk = self._space, self._method.topk
        is_short = isinstance(space, list) and topk is not None and len(space) <= topk
        if topk is None or is_short or self._facts["kind"] == "mesh":
            return _ranking.listed(space)
        self._progress.show("ranking the configurations")
        device, inputs = get_arch(self._machine), given_inputs.get()
        ranker = _ranking.Ranker(self._function, self._args, self._kwargs, device, inputs=inputs)
        ranker.add_all(space)
        return ranker.configs() + [config for config, _ in ranker.dropped]

    def _measure_best(self) -> _Candidate:
        waiting = self._in_order()
        wanted = min(self._method.topk or len(waiting), len(waiting))
        trials: list[_Trial] = []
        while waiting and len(trials) < wanted:
            batch, waiting = waiting[: wanted - len(trials)], waiting[wanted - len(trials) :]
            self._progress.show(f"compiling {len(batch)}")
            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
                compiled = list(pool.map(self._compile, batch))
            self._failures += [each for each in compiled if isinstance(each, Exception)]
            for candidate in (each for each in compiled if isinstance(each, _Candidate)):
                best = min((each.latency for each in trials), default=float("inf"))
                try:
                    trials.append(self._try(candidate, best))
                except (AssertionError, Error) as error:
                    self._reject(candidate, error)
                else:
                    latency = min(best, trials[-1].latency)
                    self._progress.show(
                        f"measured {len(trials)} of {wanted}, best {latency:.4g} ms"
                    )
        trials = self._trusted(trials)
        if not trials:
            self._progress.show("no configuration works", is_last=True)
            raise self._failures[0]
        winner, latency, *_ = min(trials, key=lambda each: each.latency)
        winner.kernel.latency, winner.kernel.config = latency, winner.config
        if self._method.ref_prog is not None:
            winner.kernel.ref_latency = self._bench(winner, self._method.ref_prog)
        self._progress.show(f"{winner.config} takes {latency:.4g} ms", is_last=True)
        return winner

    def _reject(self, candidate: _Candidate, error: Exception) -> None:
        self._failures.insert(0, error)  # It says more than one that did not even compile.
        if isinstance(error, (AssertionError, CheckError)):
            warnings.warn(f"{candidate.config} is wrong: {error}", CompileWarning, stacklevel=6)

    def _trusted(self, trials: list[_Trial]) -> list[_Trial]:
        faults: dict[Outcome | None, str] = {}
        for outcomes in self._outcomes.values():
            faults.update(faults_among(outcomes).items())
        trusted = [each for each in trials if each.outcome not in faults]
        if trials and not trusted:
            # Where atomics hand out places, say, no two runs are alike, whatever the configuration.
            reruns = (
                (self._run(each.candidate)[1], self._run(each.candidate)[1]) for each in trials
            )
            if not any(first.agrees_with(second) for first, second in reruns):
                return trials
            self._progress.show("no configuration can be trusted", is_last=True)
            raise Error(f"no configuration can be trusted: {[*faults.values()][-1]}")
        for candidate, _, outcome in trials:
            if outcome in faults:
                self._reject(candidate, AssertionError(faults[outcome]))
        return trusted

    def _run(self, candidate: _Candidate) -> tuple[str, Outcome]:
        """Also gives the outcome's form."""
        kernel, inputs = candidate.kernel, self._inputs_for(candidate)
        with _restoring(kernel, inputs):
            results = results_of(kernel, inputs)
            outcome = Outcome(results)
        return repr([self._draws, *(_outline(each.tensor) for each in results)]), outcome

    def _outcome_of(self, candidate: _Candidate) -> Outcome:
        form, outcome = self._run(candidate)
        known = self._outcomes.setdefault(form, [])
        if like := next((each for each in known if outcome.agrees_with(each)), None):
            outcome = like
        else:
            known.append(outcome)
        outcome.configs.append(candidate.config)
        return outcome

    def _inputs_for(self, candidate: _Candidate) -> Sequence[Any]:
        kernel, given, method = candidate.kernel, given_inputs.get(), self._method
        if (given is not None or method.supply_prog is None) and (
            name := _core.written_by_address(kernel.prim_func._function)
        ):
            raise Error(
                f"{kernel.prim_func.__name__} writes {name} through an address, and tuning could "
                "not undo that. Give autotune a supply_prog that makes inputs for it to spoil."
            )
        if given is not None:
            if len(given) == len(kernel.prim_func.params):
                return [each for i, each in enumerate(given) if i not in kernel.out_idx]
            return given
        if method.supply_prog is not None:
            parameters = [each for i, each in enumerate(kernel.params) if i not in kernel.out_idx]
            return self._made_once(kernel, functools.partial(method.supply_prog, parameters))
        make = kernel.get_profiler(method.supply_type)._get_inputs
        return candidate.inputs or self._made_once(kernel, make)

    def _made_once(self, kernel: Kernel, make: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        form = repr(
            [
                (each.dtype, getattr(each, "shape", 0), getattr(each, "strides", 0))
                for each in kernel._inputs
            ]
        )
        if form not in self._made_inputs:
            self._made_inputs = {form: make()}
            self._draws += 1
        return self._made_inputs[form]

    def _check(self, candidate: _Candidate) -> None:
        method = self._method
        if method.ref_prog is None or method.skip_check:
            return
        profiler, inputs = candidate.kernel.get_profiler(), self._inputs_for(candidate)
        with _restoring(candidate.kernel, inputs):
            if (check := method.manual_check_prog) is not None:
                profiler.manual_assert_close(method.ref_prog, inputs, manual_check_prog=check)
            else:
                tolerances = method.atol, method.rtol, method.max_mismatched_ratio
                profiler.assert_allclose(method.ref_prog, inputs, *tolerances)

    def _bench(self, candidate: _Candidate, func: Any = None, **counts: Any) -> float:
        method, inputs = self._method, self._inputs_for(candidate)
        if func is not None:  # A reference may write to any of them.
            inputs = with_copies(with_copies(inputs), written_inputs(candidate.kernel, inputs))
        bench = functools.partial(
            candidate.kernel.get_profiler().do_bench, func, method.warmup, method.rep
        )
        latency: float = bench(input_tensors=inputs, backend=method.backend, **counts)
        return latency

    def _try(self, candidate: _Candidate, best: float) -> _Trial:
        method, kernel, inputs = self._method, candidate.kernel, self._inputs_for(candidate)
        self._check(candidate)
        with _restoring(kernel, inputs):
            start = time.perf_counter()
            kernel(*inputs)
            if time.perf_counter() - start > method.timeout:
                raise Error(f"one run takes more than the timeout of {method.timeout} s")
            latency = self._bench(candidate, n_warmup=1, n_repeat=3) if method.early_stop else None
            if latency is None or latency <= best * method.early_stop_factor:
                latency = self._bench(candidate)
        is_judged = method.ref_prog is not None or method.skip_check
        return _Trial(candidate, latency, None if is_judged else self._outcome_of(candidate))
