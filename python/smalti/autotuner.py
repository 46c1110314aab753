"""Chooses among configurations of a kernel by compiling, checking and timing each."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from smalti._captures import freeze
from smalti._errors import CheckError, CompileWarning, Error
from smalti._jit import JitFunction, jit
from smalti._kernel import Kernel
from smalti._samples import TensorSupplyType, copy_of, overwrite
from smalti.language._eager import MISSING

__all__ = ["AutoTuner", "AutotuneResult", "autotune", "jit", "set_autotune_inputs"]

Config = Mapping[str, Any]
Configs = Iterable[Config] | Callable[..., Iterable[Config]]

_given_inputs: contextvars.ContextVar[Sequence[Any] | None] = contextvars.ContextVar(
    "autotune_inputs", default=None
)


@contextlib.contextmanager
def set_autotune_inputs(*tensors: Any) -> Iterator[None]:
    """Tuning inside the `with` block runs on these inputs, and leaves them as they were."""
    is_list = len(tensors) == 1 and isinstance(tensors[0], (list, tuple))
    token = _given_inputs.set(tensors[0] if is_list else tensors)
    try:
        yield
    finally:
        _given_inputs.reset(token)


@dataclasses.dataclass(frozen=True)
class AutotuneResult:
    """The fastest configuration. Times are in milliseconds."""

    kernel: Kernel
    config: dict[str, Any]
    latency: float
    ref_latency: float | None


@dataclasses.dataclass(frozen=True)
class _Method:
    """How configurations are checked and timed."""

    warmup: float = 25
    rep: float = 100
    #: Seconds. A configuration whose first run takes longer is dropped.
    timeout: float = 100
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    #: Makes the inputs, given the kernel's input parameters.
    supply_prog: Callable[[list[Any]], Sequence[Any]] | None = None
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

    def updated(self, options: Mapping[str, Any]) -> _Method:
        known = {field.name for field in dataclasses.fields(self)}
        for name in options.keys() - known - _WITHOUT_EFFECT:
            raise Error(f"the autotuner has no option {name}")
        return dataclasses.replace(self, **{name: options[name] for name in options.keys() & known})


#: TileLang's options for arranging the tuner's own work.
_WITHOUT_EFFECT = frozenset(
    {
        "benchmark_devices",
        "benchmark_multi_gpu",
        "cache_input_tensors",
        "do_not_specialize",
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
    arguments = dict(config)
    if "pass_configs" in arguments and "pass_configs" not in function._names:
        merged = {**(function._settings["pass_configs"] or {}), **arguments.pop("pass_configs")}
        function = function._with(pass_configs=merged)
    try:
        values, extra = function._bind(args, {**kwargs, **arguments})
        kernel, positions, _ = function._entry(values, extra)
    except Exception as error:  # A factory may reject a configuration in any way.
        return error
    inputs = [values[position] for position in positions]
    is_complete = inputs and all(
        hasattr(each, "__dlpack__") or (each is not MISSING and not hasattr(each, "shape"))
        for each in inputs
    )
    return _Candidate(dict(config), kernel, function, arguments, inputs if is_complete else None)


def _inputs_for(candidate: _Candidate, method: _Method) -> Sequence[Any]:
    kernel, given = candidate.kernel, _given_inputs.get()
    if given is not None:
        if len(given) == len(kernel.prim_func.params):
            return [each for position, each in enumerate(given) if position not in kernel.out_idx]
        return given
    if method.supply_prog is not None:
        return method.supply_prog(kernel._inputs)
    return candidate.inputs or kernel.get_profiler(method.supply_type)._get_inputs()


def _measure(kernel: Kernel, inputs: Sequence[Any], method: _Method, best: float) -> float:
    profiler = kernel.get_profiler()
    bench = functools.partial(profiler.do_bench, input_tensors=inputs, backend=method.backend)
    if method.ref_prog is not None and not method.skip_check:
        if method.manual_check_prog is not None:
            check = method.manual_check_prog
            profiler.manual_assert_close(method.ref_prog, inputs, manual_check_prog=check)
        else:
            tolerances = method.atol, method.rtol, method.max_mismatched_ratio
            profiler.assert_allclose(method.ref_prog, inputs, *tolerances)
    start = time.perf_counter()
    kernel(*inputs)
    if time.perf_counter() - start > method.timeout:
        raise Error(f"one run takes more than the timeout of {method.timeout} s")
    if method.early_stop:
        glimpse: float = bench(n_warmup=1, n_repeat=3)
        if glimpse > best * method.early_stop_factor:
            return glimpse
    return float(bench(warmup=method.warmup, rep=method.rep))


@contextlib.contextmanager
def _restoring(kernel: Kernel, inputs: Sequence[Any]) -> Iterator[None]:
    positions = range(min(len(inputs), len(kernel._inputs)))
    saved = [(inputs[i], copy_of(inputs[i])) for i in positions if kernel._writes(i)]
    try:
        yield
    finally:
        for tensor, contents in saved:
            overwrite(tensor, contents)


def _tune(
    function: JitFunction,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    configs: Sequence[Config],
    method: _Method,
) -> _Candidate:
    """The winner's kernel gets its `latency`, `ref_latency` and `config`."""
    if not configs:
        raise Error("the autotuner was given no configurations")
    with ThreadPoolExecutor() as pool:
        compiled = list(pool.map(functools.partial(_compile, function, args, kwargs), configs))
    failures = [each for each in compiled if isinstance(each, Exception)]
    best, latency = None, float("inf")
    for candidate in (each for each in compiled if isinstance(each, _Candidate)):
        inputs = _inputs_for(candidate, method)
        try:
            with _restoring(candidate.kernel, inputs):
                measured = _measure(candidate.kernel, inputs, method, latency)
        except (AssertionError, Error) as error:
            failures.append(error)
            if isinstance(error, (AssertionError, CheckError)):
                warnings.warn(f"{candidate.config} is wrong: {error}", CompileWarning, stacklevel=4)
            continue
        if measured < latency:
            best, latency = candidate, measured
    if best is None:
        raise failures[0]
    kernel = best.kernel
    kernel.latency, kernel.config = latency, best.config
    if method.ref_prog is not None:
        inputs = _inputs_for(best, method)
        with _restoring(kernel, inputs):
            kernel.ref_latency = kernel.get_profiler().do_bench(
                method.ref_prog,
                method.warmup,
                method.rep,
                input_tensors=inputs,
                backend=method.backend,
            )
    return best


class AutoTuner:
    """Tunes a function that takes a configuration's values by name, and returns a @T.prim_func."""

    def __init__(self, fn: Callable[..., Any], configs: Configs) -> None:
        self._function: JitFunction = fn if isinstance(fn, JitFunction) else jit(fn, mode="lazy")
        self.configs = list(configs() if callable(configs) else configs)
        self._method = _Method()

    @classmethod
    def from_kernel(cls, kernel: Callable[..., Any], configs: Configs) -> AutoTuner:
        return cls(kernel, configs)

    def set_compile_args(self, **options: Any) -> AutoTuner:
        """Takes the options of `smalti.compile`."""
        given = jit(self._function._func, **options)
        settings = {name: value for name, value in given._settings.items() if name in options}
        self._function = self._function._with(
            **settings, target=options.get("target", self._function._target)
        )
        return self

    def set_profile_args(self, **options: Any) -> AutoTuner:
        """Takes the options of `autotune`."""
        self._method = self._method.updated(options)
        return self

    def run(self, *timing: float, **options: Any) -> AutotuneResult:
        """Positional arguments are `warmup`, `rep` and `timeout`."""
        options.update(zip(("warmup", "rep", "timeout"), timing, strict=False))
        best = _tune(self._function, (), {}, self.configs, self._method.updated(options))
        assert best.kernel.latency is not None
        return AutotuneResult(
            best.kernel, best.config, best.kernel.latency, best.kernel.ref_latency
        )


class _TunedFunction:
    def __init__(self, function: JitFunction, configs: Configs, method: _Method) -> None:
        functools.update_wrapper(self, function._func)
        self._function = function
        self._configs = configs if callable(configs) else list(configs)
        self._method = method
        #: The function to call, and the arguments to add.
        self._choices: dict[Hashable, tuple[JitFunction, dict[str, Any]]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function, chosen = self._choose(args, kwargs)
        return function(*args, **kwargs, **chosen)

    def compile(self, *args: Any, **kwargs: Any) -> Kernel:
        function, chosen = self._choose(args, kwargs)
        return function.compile(*args, **kwargs, **chosen)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def _choose(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[JitFunction, dict[str, Any]]:
        function = self._function
        values, extra = function._bind(args, kwargs)
        given = {*function._names[: len(args)], *kwargs}
        shapes = tuple(tuple(getattr(values[each], "shape", ())) for each in function._runtime)
        key = function._static_key(values, extra), shapes, freeze(sorted(given))
        if key not in self._choices:
            configs = self._configs_for(values, extra)
            if configs and given & configs[0].keys():
                self._choices[key] = function, {}
            else:
                best = _tune(function, args, kwargs, configs, self._method)
                self._choices[key] = best.function, best.arguments
        return self._choices[key]

    def _configs_for(self, values: Sequence[Any], extra: dict[str, Any]) -> list[Config]:
        """A function of configurations takes the call's arguments: by name, or else in order."""
        if not callable(self._configs):
            return list(self._configs)
        named = zip(self._function._names, values, strict=True)
        known = {**{name: value for name, value in named if value is not MISSING}, **extra}
        wanted = inspect.signature(self._configs).parameters.values()
        needed = [p.name for p in wanted if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
        if known.keys() >= set(needed):
            takes_all = any(each.kind is each.VAR_KEYWORD for each in wanted)
            names = known if takes_all else [each.name for each in wanted if each.name in known]
            return list(self._configs(**{name: known[name] for name in names}))
        takes_all = any(each.kind is each.VAR_POSITIONAL for each in wanted)
        return list(self._configs(*list(known.values())[: None if takes_all else len(needed)]))


def autotune(*, configs: Configs, **options: Any) -> Callable[[JitFunction], Any]:
    """Goes above @smalti.jit, and tunes once for each set of arguments and shapes.

    Each configuration is a dict of the function's arguments, and may hold `pass_configs` too. A
    call that gives any of those arguments itself is not tuned. docs/running.md lists the options.
    """
    method = _Method().updated(options)

    def decorate(function: JitFunction) -> _TunedFunction:
        if not isinstance(function, JitFunction):
            raise Error("@autotune goes directly above @smalti.jit")
        return _TunedFunction(function, configs, method)

    return decorate
