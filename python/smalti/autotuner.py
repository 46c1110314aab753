"""Chooses among configurations of a kernel by compiling, checking and timing Carver's best few."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from smalti import _core, _tracing
from smalti._errors import Error
from smalti._jit import JitFunction, _is_on_cpu, jit
from smalti._kernel import Function, Kernel
from smalti._snapshots import freeze
from smalti._tuning import Method, Tuning, fixed_shape, given_inputs
from smalti.carver import _ranking
from smalti.language._eager import MISSING

__all__ = ["AutoTuner", "AutotuneResult", "autotune", "jit", "set_autotune_inputs"]

Configs = _ranking.Tunable | Callable[..., _ranking.Tunable]


@contextlib.contextmanager
def set_autotune_inputs(*tensors: Any) -> Iterator[None]:
    """Tuning inside the `with` block runs on these inputs, and leaves them as they were."""
    is_list = len(tensors) == 1 and isinstance(tensors[0], (list, tuple))
    token = given_inputs.set(tensors[0] if is_list else tensors)
    try:
        yield
    finally:
        given_inputs.reset(token)


@dataclasses.dataclass(frozen=True)
class AutotuneResult:
    """The fastest configuration. Times are in milliseconds."""

    kernel: Kernel
    config: dict[str, Any]
    latency: float
    ref_latency: float | None


def _kept(configs: _ranking.Tunable) -> Any:
    """In a form that can be read more than once."""
    return dict(configs) if isinstance(configs, Mapping) else list(configs)


class AutoTuner:
    """Tunes a function that takes a configuration's values by name, and returns a @T.prim_func."""

    def __init__(self, fn: Callable[..., Any], configs: Configs) -> None:
        self._function: JitFunction = fn if isinstance(fn, JitFunction) else jit(fn, mode="lazy")
        self.configs = _kept(configs() if callable(configs) else configs)
        self._method = Method()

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
        best = Tuning(self._function, (), {}, self.configs, self._method.updated(options)).run()
        assert best.kernel.latency is not None
        return AutotuneResult(
            best.kernel, best.config, best.kernel.latency, best.kernel.ref_latency
        )


class _Choice(NamedTuple):
    """The function to call, the arguments to add, and what tuning found."""

    function: JitFunction
    arguments: dict[str, Any]
    dynamic_axes: dict[str, list[int]]
    config: dict[str, Any] | None = None
    latency: float | None = None
    ref_latency: float | None = None

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The positional and the named arguments to call the function with."""
        return self.function._replaced(args, kwargs, self.arguments)

    def labelled(self, kernel: Kernel) -> Kernel:
        """The function may have dropped the kernel that was tuned, and compiled it again."""
        if kernel.config is None:
            kernel.config, kernel.latency, kernel.ref_latency = self[3:]
        return kernel


@dataclasses.dataclass(eq=False, repr=False)
class _TunedFunction:
    """A dataclass, as TileLang's is: libraries derive theirs from it, and copy its fields."""

    _function: JitFunction
    _configs: Configs
    _method: Method

    _traced_key = _core.traced_key

    def __post_init__(self) -> None:
        functools.update_wrapper(self, self._function._func)
        self._runtime = self._function._runtime
        self._configs = self._configs if callable(self._configs) else _kept(self._configs)
        self._choices: dict[Hashable, _Choice] = {}
        #: By the arguments of compile time: the dynamic axes of each argument of run time.
        self._dynamic_axes: dict[Hashable, dict[str, list[int]]] = {}
        self._ignored = frozenset(self._method.do_not_specialize)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _tracing.is_in_dynamo():
            from smalti._torch import dynamo

            return dynamo.call_function(self, args, kwargs)
        choice = self._choose(args, kwargs)
        positional, keywords = choice.call(args, kwargs)
        result = choice.function(*positional, **keywords)
        return choice.labelled(result) if isinstance(result, Kernel) else result

    def compile(self, *args: Any, **kwargs: Any) -> Kernel:
        choice = self._choose(args, kwargs)
        positional, keywords = choice.call(args, kwargs)
        return choice.labelled(choice.function.compile(*positional, **keywords))

    def backward(self, function: Function) -> Function:
        _tracing.rename(self)
        return self._function.backward(function)

    def _entry_for(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        choice = self._choose(args, kwargs)
        return choice.function._entry_for(*choice.call(args, kwargs))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def _choose(
        self, args: Sequence[Any], kwargs: dict[str, Any], is_plain: bool = False
    ) -> _Choice:
        function = self._function
        values, extra = function._bind(args, kwargs)
        if function._runtime and function._chooses_gpu and _is_on_cpu(values, function._runtime):
            function = function._on_cpu
        given = {*function._names[: len(args)], *kwargs} - self._ignored
        kept, named = values, extra
        if self._ignored:
            pairs = zip(function._names, values, strict=True)
            kept = [None if name in self._ignored else value for name, value in pairs]
            named = {name: value for name, value in extra.items() if name not in self._ignored}
        static = function._static_key(kept, named), freeze(sorted(given)), id(function)
        try:
            return self._choices[self._key(static, kept)]
        except (KeyError, TypeError):  # A tracer's symbolic size has no hash.
            static = _tracing.specialised(static)

        def remember(choice: _Choice) -> _Choice:
            self._dynamic_axes.setdefault(static, choice.dynamic_axes)
            return self._choices.setdefault(_tracing.specialised(self._key(static, kept)), choice)

        if not is_plain and (_core.needs_pytorch(*values) or _core.is_tracing()):
            from smalti._torch.examples import untraced

            with untraced(args, kwargs) as plain:
                choice = self._choose(*plain, is_plain=True)
            return remember(choice)
        configs = self._configs_for(values, extra)
        is_listed = isinstance(configs, list) and configs and isinstance(configs[0], Mapping)
        if given & set(configs[0] if is_listed else configs):
            return remember(_Choice(function, {}, {}))
        tuning = Tuning(function, args, kwargs, configs, self._method)
        best = tuning.run()
        found = best.config, best.kernel.latency, best.kernel.ref_latency
        return remember(_Choice(best.function, best.arguments, tuning.dynamic_axes, *found))

    def _key(self, static: Hashable, values: Sequence[Any]) -> Hashable:
        names, dynamic = self._function._names, self._dynamic_axes.get(static, {})
        shapes = [fixed_shape(values[i], dynamic.get(names[i], ())) for i in self._runtime]
        return static, tuple(shapes)

    def _configs_for(self, values: Sequence[Any], extra: dict[str, Any]) -> Any:
        """A function of configurations takes the call's arguments: by name, or else in order."""
        if not callable(self._configs):
            return self._configs
        named = zip(self._function._names, values, strict=True)
        known = {**{name: value for name, value in named if value is not MISSING}, **extra}
        wanted = inspect.signature(self._configs).parameters.values()
        needed = [p.name for p in wanted if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
        if known.keys() >= set(needed):
            takes_all = any(each.kind is each.VAR_KEYWORD for each in wanted)
            names = known if takes_all else [each.name for each in wanted if each.name in known]
            return _kept(self._configs(**{name: known[name] for name in names}))
        takes_all = any(each.kind is each.VAR_POSITIONAL for each in wanted)
        return _kept(self._configs(*list(known.values())[: None if takes_all else len(needed)]))


def autotune(*, configs: Configs, **options: Any) -> Callable[[JitFunction], Any]:
    """Goes above @smalti.jit, and tunes once for each set of compile-time arguments and sizes.

    Each configuration is a dict of the function's arguments, and may hold `pass_configs` and
    `plan`; `configs` may also be whatever else `smalti.carver.rank` takes. A call that gives any of
    those arguments itself is not tuned, unless `do_not_specialize` names it. docs/running.md lists
    the options.
    """
    method = Method().updated(options)

    def decorate(function: JitFunction) -> _TunedFunction:
        if not isinstance(function, JitFunction):
            raise Error("@autotune goes directly above @smalti.jit")
        has_all_names = not function._variadic and function._is_factory
        for name in set(method.do_not_specialize) - {*function._names} if has_all_names else ():
            raise Error(f"do_not_specialize names {name}, which is no parameter of the function")
        return _TunedFunction(function, configs, method)

    return decorate
