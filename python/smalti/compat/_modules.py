"""The modules of TileLang and TVM that programs import, made of Smalti's parts."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import logging
import os
import types
from collections.abc import Callable
from typing import Any, NoReturn

import smalti
import smalti.language as T
from smalti import _core
from smalti._errors import refusal
from smalti._parameters import KernelParam
from smalti.compat import (
    _callbacks,
    _compiling,
    _device,
    _emitters,
    _testing,
    _tools,
    _tvm_expressions,
    _tvm_ir,
)
from smalti.language import _sparse
from smalti.language._buffers import Buffer, slice_of
from smalti.language._layouts import swizzled
from smalti.language._values import node_of

TILELANG_VERSION = "0.1.16"

#: By the name that each is imported under.
ALIASES: dict[str, types.ModuleType] = {}


def _module(name: str, **contents: Any) -> types.ModuleType:
    """Makes or extends an alias, and the packages around it."""
    if name not in ALIASES:
        made = ALIASES[name] = types.ModuleType(name)
        made.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=True)
        made.__path__ = []
        package, _, last = name.rpartition(".")
        if package and package != "tilelang.language":
            _module(package, **{last: made})
    vars(ALIASES[name]).update(contents)
    return ALIASES[name]


def _public(module: types.ModuleType) -> dict[str, Any]:
    return {name: getattr(module, name) for name in module.__all__}


def _refused(name: str, way_out: str = "") -> Callable[..., NoReturn]:
    """A name that can be imported, since many programs import it and seldom use it."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise refusal(f"{name} is not supported", way_out)

    return refuse


def _unchanged(value: Any) -> Any:
    return value


def _without_effect(*args: Any, **kwargs: Any) -> None:
    """Smalti's cache is keyed on all that a kernel depends on, so no program needs it cleared."""


def _constant(value: Any, dtype: Any = None) -> T.Value:
    return T.Value(node_of(value)) if dtype is None else T.cast(value, dtype)


def _fp8_type(fp8_format: str = "e4m3") -> T.dtype:
    return T.dtype(f"float8_{fp8_format}")


def _set_log_level(level: str | int) -> None:
    logging.getLogger("tilelang").setLevel(level.upper() if isinstance(level, str) else level)


def _buffer_of(operand: Any) -> Buffer:
    return operand if isinstance(operand, Buffer) else Buffer(slice_of(operand, "this").buffer)


def _in_scope(scope: str) -> Callable[[Any], bool]:
    return lambda operand: slice_of(operand, f"is_{scope}").buffer.scope == scope


def _replicated(buffer: Any, threads: int) -> T.Fragment:
    def thread(*index: Any) -> Any:
        return index[-1] if threads > 1 else 0

    return T.Fragment(_buffer_of(buffer).shape, forward_thread_fn=thread, replicate=threads)


def _in_8x8(row: Any, column: Any) -> tuple[Any, Any]:
    return row * 4 + column // 2, column % 2


class _TorchTypeNames:
    def __getitem__(self, torch_type: Any) -> T.dtype:
        return T.dtype(torch_type)


def _alias_tvm() -> None:
    same = "And Cast Max Min Not Or PrimExpr Select ceildiv floordiv floormod if_then_else max min"
    same += " abs exp exp2 log log2 sqrt rsqrt reinterpret max_value min_value truncdiv truncmod"
    expressions = {name: getattr(T, name) for name in same.split()}
    for name in ("tvm.tir", "tvm.tirx"):
        _module(name, **expressions, **_tvm_expressions.NAMES, const=_constant)
        _module(f"{name}.op", **expressions, **_tvm_expressions.NAMES)
        _module(name, Buffer=Buffer, PrimFunc=T.PrimFunc, all=T.And, any=T.Or)
        _module(name, IndexMap=_emitters.IndexMap)
    for place, names in _tvm_ir.NAMES.items():
        for name in {place, place.replace("tvm.tirx", "tvm.tir")}:
            _module(name, **{each: _tvm_ir.refused(f"{name}.{each}") for each in names.split()})
    _module("tvm", DataType=T.dtype)
    _module("tvm.ir", PrimExpr=T.PrimExpr, Op=_tvm_expressions.NAMES["Op"])
    _module("tvm.runtime", DataType=T.dtype, const=_constant, convert=_unchanged)
    _module("tvm.target", Target=_compiling.Target)
    _module("tvm.testing", requires_package=_testing.requires_package)


def _alias_tilelang() -> None:
    _module(
        "tilelang",
        **{
            name: value
            for name, value in _public(smalti).items()
            if name not in ("autotuner", "profiler")
        },
        __version__=TILELANG_VERSION,
        __file__=smalti.__file__,
        tvm=ALIASES["tvm"],
        DataType=T.dtype,
        is_cache_enabled=lambda: True,
        Profiler=smalti.profiler.Profiler,
        lazy_jit=smalti.jit,
        clear_cache=_without_effect,
        disable_cache=_without_effect,
        enable_cache=_without_effect,
        set_log_level=_set_log_level,
    )
    compilers = {
        name: getattr(_compiling, name) for name in ("JITKernel", "compile", "par_compile")
    }
    _module("tilelang.jit", **compilers, jit=smalti.jit, JITImpl=smalti.JitFunction)
    _module("tilelang.jit.kernel", JITKernel=_compiling.JITKernel)
    # No kernel has such an adapter, so a program that looks for one calls the kernel itself.
    _module("tilelang.jit.adapter.tvm_ffi", TVMFFIKernelAdapter=type("TVMFFIKernelAdapter", (), {}))
    _module("tilelang", **compilers, jit=smalti.jit, lower=_compiling.lower)
    _module("tilelang.engine.lower", lower=_compiling.lower)
    for name in ("tilelang.engine", "tilelang.engine.param"):
        _module(name, KernelParam=KernelParam, CompiledArtifact=_compiling.JITKernel)
    _module("tilelang.engine", lower=_compiling.lower)
    for name in ("tilelang.backend.target", "tilelang.utils.target"):
        _module(name, determine_target=_compiling.determine_target)
    ALIASES["tilelang.language"] = T
    for part in ("", ".param", ".tuner"):
        _module(f"tilelang.autotuner{part}", **_public(smalti.autotuner))
    _module("tilelang.autotuner.tuner", AutoTuneImpl=smalti.autotuner._TunedFunction)
    _module("tilelang.profiler", **_public(smalti.profiler))
    _module("tilelang.profiler.bench", do_bench=smalti.profiler.do_bench)
    _module("tilelang.cache", clear_cache=_without_effect)
    _module("tilelang.env", TILELANG_CACHE_DIR=os.path.join(_core.cache_folder(), "tilelang"))
    _module("tilelang.math", cdiv=smalti.cdiv, next_power_of_2=smalti.next_power_of_2)
    _module("tilelang.transform", PassConfigKey=smalti.PassConfigKey, simplify_prim_func=_unchanged)
    _module("tilelang.tileop.base", GemmWarpPolicy=T.GemmWarpPolicy)
    named = {name: value for name, value in vars(T).items() if isinstance(value, T.dtype)}
    for name in ("tilelang.dtypes", "tilelang.language.dtypes"):
        _module(name, **named, dtype=T.dtype, _TORCH_DTYPE_TO_STR=_TorchTypeNames())
    _module(
        "tilelang.language.fp8",
        determine_fp8_type=_fp8_type,
        determine_torch_fp8_type=lambda fp8_format="e4m3": _fp8_type(fp8_format).as_torch(),
    )
    _module("tilelang.language.kernel", Kernel=T.Kernel, KernelLaunchFrame=T.KernelLaunchFrame)
    for name in ("tilelang", "tilelang.engine", "tilelang.engine.callback"):
        _module(
            name,
            register_cuda_postproc=_callbacks.register_cuda_postproc,
            register_cuda_postproc_callback=_callbacks.register_cuda_postproc_callback,
        )
    # Other packages need the real one, where it is installed.
    if importlib.util.find_spec("tvm_ffi") is None:
        _module("tvm_ffi", get_global_func=_callbacks.get_global_func)


def _alias_layouts() -> None:
    def swizzle(*widths: int) -> Callable[..., T.Layout]:
        return lambda buffer, *args, **kwargs: swizzled(_buffer_of(buffer), widths)

    widest = swizzle(128, 64, 32)
    _module(
        "tilelang.layout",
        Layout=T.Layout,
        Fragment=T.Fragment,
        make_linear_layout=swizzle(),
        make_swizzled_layout=widest,
        make_wgmma_swizzled_layout=widest,
        make_volta_swizzled_layout=widest,
        make_gemm_fragment_8x8=lambda: T.Fragment((8, 8), _in_8x8),
        make_gemm_fragment_8x8_transposed=lambda: T.Fragment((8, 8), lambda i, j: _in_8x8(j, i)),
        make_fully_replicated_layout_fragment=_replicated,
        make_full_bank_swizzled_layout=swizzle(128),
        make_half_bank_swizzled_layout=swizzle(64),
        make_quarter_bank_swizzled_layout=swizzle(32),
    )
    _module("tilelang", Layout=T.Layout, Fragment=T.Fragment)
    tools = "AnalysisResult Analyzer plot_layout"
    _module("tilelang.tools", **{name: getattr(_tools, name) for name in tools.split()})
    names = "TensorCoreIntrinEmitter get_mma_micro_size get_swizzle_layout"
    intrinsics = {name: getattr(_emitters, name) for name in names.split()}
    intrinsics.update(_emitters.OPERAND_LAYOUTS, make_mma_swizzle_layout=widest)
    intrinsics["INT4TensorCoreIntrinEmitter"] = _refused("the emitter for int4", "Unpack to int8.")
    for module in ("", ".layout.mma_layout", ".layout.utils", ".macro.mma_macro_generator"):
        _module(f"tilelang.cuda.intrinsics{module}", **intrinsics)
    for module in ("", ".mma_layout", ".utils", ".mma_macro_generator"):
        _module(f"tilelang.intrinsics{module}", **intrinsics)
    _module(
        "tilelang.cuda.intrinsics.macro.wgmma_macro_generator",
        TensorCoreIntrinEmitter=_refused("the emitter for wgmma", "Use T.gemm or T.wgmma_gemm."),
    )
    sparse = "float32 float16 bfloat16 int8 uint8 float8_e4m3fn float8_e5m2"
    _module(
        "tilelang.cuda.intrinsics.sparse_layout",
        GROUP_CONFIG={T.dtype(name): _sparse.group_of(name) for name in sparse.split()},
        get_e_factor=_sparse.get_e_factor,
        get_e_replicate_factor=lambda a_dtype: 1 if T.dtype(a_dtype).bits <= 8 else 2,
    )
    ALIASES["tilelang.cuda.language"] = T
    _module("tilelang.cuda", language=T)


def _alias_testing() -> None:
    names = "main requires_cuda requires_cuda_compute_version requires_package set_random_seed"
    _module("tilelang.testing", **{name: getattr(_testing, name) for name in names.split()})
    _module(
        "tilelang.testing", **_testing.VERSION_MARKS, torch_assert_close=_testing.torch_assert_close
    )
    for hardware in ("rocm", "metal", "gfx950", "cdna"):
        _module("tilelang.testing", **{f"requires_{hardware}": _testing.requires_other_hardware})
    for name in ("tilelang.utils", "tilelang.utils.tensor"):
        _module(
            name,
            TensorSupplyType=smalti.TensorSupplyType,
            get_tensor_supply=_testing.get_tensor_supply,
            map_torch_type=lambda name: T.dtype(name).as_torch(),
            torch_assert_close=_testing.torch_assert_close,
        )
    scopes = {
        f"is_{scope}": _in_scope(scope) for scope in ("global", "shared", "fragment", "local")
    }
    for name in ("tilelang.utils", "tilelang.utils.language"):
        _module(name, **scopes)


def _alias_device() -> None:
    _module("tilelang.utils.device", get_current_device=_device.get_current_device)
    _module(
        "tilelang.carver.arch.driver",
        get_num_sms=_device.get_num_sms,
        get_max_dynamic_shared_size_bytes=_device.get_max_dynamic_shared_size_bytes,
    )
    _module(
        "tilelang.contrib.nvcc",
        get_target_compute_version=_device.get_target_compute_version,
        parse_compute_version=_device.parse_compute_version,
    )


def _alias_carver() -> None:
    carver = smalti.carver
    modules = "arch", "roller", "template"
    names = {name: getattr(carver, name) for name in carver.__all__ if name not in modules}
    parts = ".utils .matmul_analysis .roller .roller.hint .roller.node .roller.rasterization"
    parts += " .roller.policy .roller.policy.default .roller.policy.tensorcore"
    for part in ("", *parts.split()):
        _module(f"tilelang.carver{part}", **{**names, **_public(carver.roller)})
    for part in ("", ".arch_base", ".cdna", ".cpu", ".cuda", ".metal", ".rdna"):
        _module(f"tilelang.carver.arch{part}", **_public(carver.arch))
    parts = "base conv elementwise flashattention gemv general_reduce matmul"
    for part in ("", *(f".{each}" for each in parts.split())):
        _module(f"tilelang.carver.template{part}", **_public(carver.template))
    _module("tvm.te", **_public(carver.te))


_alias_tvm()
_alias_tilelang()
_alias_layouts()
_alias_testing()
_alias_device()
_alias_carver()
