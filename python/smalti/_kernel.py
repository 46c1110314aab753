"""Compiled kernels."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from smalti import _core, _tracing
from smalti._addresses import with_tensors
from smalti._block_sample import Blocks, BlockSample, sample_of
from smalti._compiled import CompiledFunction
from smalti._errors import ArgumentError, Error, refusal
from smalti._gradient import Gradient, Registration
from smalti._options import compile_options, flag_list, prelude
from smalti._parameters import KernelParam
from smalti._plans import Pins, Plan, check_offered, fields_of
from smalti._traffic import LineTraffic, Traffic
from smalti.language._buffers import Buffer
from smalti.language._functions import PrimFunc
from smalti.profiler import Profiler, TensorSupplyType

Machine = _core.Machine
TargetName = str | Machine | None
Function = TypeVar("Function", bound=Callable[..., Any])

#: What launches each kernel under `python -m smalti.compat --emulate`.
emulated_call: Callable[[Kernel, tuple[Any, ...]], Any] | None = None
#: What a program of TileLang's has registered to see each kernel that is compiled to CUDA.
cuda_checks: list[Callable[[Kernel], None]] = []


def resolve_target(target: TargetName) -> _core.Target:
    """Also reads TileLang's spellings: "llvm", "c" and "cuda -arch=sm_90"."""
    if isinstance(target, Machine):
        return _core.Target.of(target)
    if isinstance(target, Mapping):
        target = ":".join(str(target[key]) for key in ("kind", "arch") if key in target)
    name = "auto" if target is None else str(target)
    name = re.sub(r"^cuda\s+-+arch[= ]", "cuda:", name)
    return _core.Target.parse("cpu" if name in ("llvm", "c") else name)


class Kernel(CompiledFunction):
    """A compiled function. Call it with its inputs; it returns its outputs."""

    __module__ = "smalti"

    #: Set by @autotune: milliseconds for this kernel and the reference, and the chosen arguments.
    latency: float | None = None
    ref_latency: float | None = None
    config: dict[str, Any] | None = None
    #: The arguments of `compile` that would make it again for another target.
    _settings: dict[str, Any]
    _traced_key = _core.traced_key

    @property
    def params(self) -> list[KernelParam]:
        """The function's tensors and scalars, outputs included."""
        return [
            KernelParam.from_buffer(each)
            if isinstance(each, Buffer)
            else KernelParam.from_var(each)
            for each in self.prim_func.params
        ]

    @property
    def plans(self) -> list[Plan]:
        """How each T.Kernel is scheduled. The reference and a mesh have no such plans."""
        return [fields_of(each) for each in self._plans()]

    @property
    def plan(self) -> Plan:
        """That of the first T.Kernel. `plan=` takes it, whole or in part."""
        return next(iter(self.plans), {})

    def backward(self, function: Function) -> Function:
        """Registers the function that gives the kernel's gradients in PyTorch.

        It takes the gradient of each output, that of each written argument, and then the call's
        arguments. It returns the arguments' gradients in order. See docs/pytorch.md.
        """
        registration = Registration()
        registration.set(function)
        self._gradient = Gradient(registration, self._gradient.constants)
        _tracing.rename(self)
        return function

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        """The generated CUDA or C++, or the IR on a target that runs IR. There is no host code."""
        return self._source()

    kernel_source = property(get_kernel_source)

    def print_source_code(self) -> None:
        print(self.get_kernel_source())

    def traffic(self) -> Traffic:
        """The bytes, bank conflicts and uncoalesced accesses of each line, in the last call."""
        lines = _core.traffic_of(self)
        if lines is None:
            if self.target.startswith("emulator"):
                raise Error("traffic is not counted where the host runs a loop around T.sync_grid")
            raise Error(f'only target="emulator" counts traffic, and this is {self.target}')
        return Traffic(LineTraffic(*line) for line in lines)

    def sample(self, *inputs: Any, blocks: Blocks = 4) -> BlockSample:
        """Runs and checks only some blocks in the emulator, and leaves the inputs as they were.

        `blocks` is how many to spread over the grid, or a list of their indices.
        """
        return sample_of(self, inputs, blocks)

    def get_profiler(self, tensor_supply_type: TensorSupplyType | None = None) -> Profiler:
        """Checks and times the kernel on random inputs."""
        return Profiler(self, tensor_supply_type)

    def export(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> str:
        """Writes a shared library that needs no Smalti, Python or compiler, and its C header.

        "out/libgemm.so" defines `gemm`, which "out/gemm.h" declares. Returns the header's path.
        A header that Smalti did not write, or that was edited, is replaced only with `overwrite`.
        """
        function = self._function()
        return str(_core.export_library(function, self._target, self._options, path, overwrite))

    def to_python(self) -> str:
        """The text of a module in the public language, whose `build(target)` gives this kernel."""
        pointers = list(self.prim_func._pointers)
        function = self._function()
        return _core.python_source(function, self._target, self._options, self.out_idx, pointers)

    def report(
        self,
        path: str | os.PathLike[str] | None = None,
        sizes: Mapping[str, float] | None = None,
        measure: bool = False,
    ) -> str:
        """One self-contained page of HTML about the kernel, also written to `path` if given.

        `sizes` gives its dynamic sizes and scalars. With `measure`, it is timed on random inputs.
        """
        from smalti._report import page_of

        page = page_of(self, sizes or {}, measure)
        if path is not None:
            _core.write_file(path, page.encode(errors="replace"))
        return page

    def __repr__(self) -> str:
        return f"<smalti.Kernel {self.prim_func.__name__} on {self.target}>"

    @functools.cached_property
    def _twins(self) -> dict[int, Kernel]:
        return {}

    def _twin(self, ordinal: int) -> Kernel:
        """What the launcher calls on the tensors of a GPU with another architecture than the
        target's, or with -1 on CPU tensors where "auto" chose a GPU."""
        if ordinal not in self._twins:
            target = _core.Target.host() if ordinal < 0 else _core.Target.of_gpu(ordinal)
            self._twins[ordinal] = Kernel(self.prim_func, self.out_idx, target, self._options)
        return self._twins[ordinal]

    def _call_in_pytorch(self, values: tuple[Any, ...]) -> Any:
        """What the launcher calls when autograd or a tracer has to see the call."""
        from smalti._torch import kernels

        return kernels.call(self, values)

    def _in_order(self, positional: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
        """What the launcher calls on keyword arguments."""
        names = [each.name for each in self._inputs[len(positional) :]]
        if sorted(names) != sorted(keywords):
            raise ArgumentError(
                f"{self.prim_func.__name__}: after {len(positional)} positional arguments it takes "
                f"({', '.join(names)}), and was given ({', '.join(keywords)})"
            )
        return (*positional, *(keywords[name] for name in names))


def _visible_call(self: Kernel, /, *values: Any, **keywords: Any) -> Any:
    """What torch.compile takes for `Kernel.__call__`. A plain call goes straight to C++."""
    if _tracing.is_in_dynamo():
        from smalti._torch import dynamo

        return dynamo.call(self, values, keywords)
    return _core.Launcher.__call__(self, *values, **keywords)


_core.show_call(Kernel, _visible_call)


class _KernelWithPrelude(Kernel):
    """One that takes addresses, or is emulated. Other kernels' calls run no Python."""

    def __call__(self, /, *values: Any, **keywords: Any) -> Any:
        if _tracing.is_in_dynamo():
            return _visible_call(self, *values, **keywords)
        values = with_tensors(self, self._in_order(values, keywords) if keywords else values)
        if emulated_call is not None:
            return emulated_call(self, values)
        return _core.Launcher.__call__(self, *values)


def compile(
    func: PrimFunc,
    out_idx: int | Sequence[int] | None = None,
    target: TargetName = "auto",
    *,
    plan: Pins = None,
    fast_math: bool = False,
    mix: bool = True,
    line_info: bool = False,
    pass_configs: Mapping[str, Any] | None = None,
    compile_flags: str | Iterable[str] | None = None,
    execution_backend: str | None = None,
    target_host: object = None,
    verbose: bool | None = None,
) -> Kernel:
    """Compiles a @T.prim_func.

    `out_idx` names the parameters that each call allocates and returns. `plan` pins fields of the
    plan, as in `{"split": 4}`. `fast_math` allows instructions that change rounding, and
    `mix=False` keeps an operation to one kind of instruction. `line_info` tells profilers which
    line of the program each instruction is from.
    `execution_backend`, `target_host` and `verbose` are TileLang's, and do nothing.
    """
    chosen = resolve_target(target)
    return compile_for(
        chosen, func, out_idx, pass_configs, compile_flags, fast_math, mix, line_info, plan
    )


def compile_for(
    target: _core.Target,
    func: PrimFunc,
    out_idx: int | Sequence[int] | None,
    pass_configs: Mapping[str, Any] | None,
    compile_flags: str | Iterable[str] | None,
    fast_math: bool,
    mix: bool,
    line_info: bool = False,
    plan: Pins = None,
) -> Kernel:
    if not isinstance(func, PrimFunc):
        raise refusal(
            f"only a @T.prim_func can be compiled, and this is a {type(func).__name__}",
            "Decorate it with @T.prim_func; a @smalti.jit function has its own .compile().",
        )
    outputs = [out_idx] if isinstance(out_idx, int) else list(out_idx or [])
    if not all(isinstance(index, int) and abs(index) < 1 << 31 for index in outputs):
        raise refusal(f"out_idx is {out_idx!r}", "It is a parameter's position, or a list of them.")
    if outputs and func._outputs:
        raise refusal(
            f"{func.__name__} returns its outputs, and out_idx names some too", "Remove out_idx."
        )
    flags = flag_list(compile_flags)
    asked = {**func._pass_configs, **(pass_configs or {})}, func._compile_flags + flags
    options = compile_options(*asked, fast_math, mix)
    func = func._after(prelude(*asked))
    options.fast_math |= func._uses_tfloat32
    if func._must_be_exact:
        options.fast_math = options.approximate_functions = False
    options.line_info |= bool(line_info)
    has_prelude = func._pointers or emulated_call is not None
    kind: type[Kernel] = func._kernel_type or (_KernelWithPrelude if has_prelude else Kernel)
    kernel = kind(func._pinned(plan), outputs or func._outputs, target, options)
    check_offered(func._function, plan, kernel.plans if plan else [], kernel.target)
    for check in cuda_checks if target.on_gpu else ():
        check(kernel)
    kernel._settings = {
        "out_idx": outputs,
        "pass_configs": pass_configs,
        "compile_flags": flags,
        "fast_math": fast_math,
        "mix": mix,
    }
    return kernel
