"""TileLang's pass options and compiler flags, as Smalti's compile options."""

import enum
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from smalti import _core
from smalti._errors import refusal


class PassConfigKey(str, enum.Enum):
    """The keys of `pass_configs`. docs/compatibility.md says which have an effect."""

    TL_ENABLE_FAST_MATH = "tl.enable_fast_math"
    TL_DISABLE_FAST_MATH = "tl.disable_fast_math"
    TL_DISABLE_TMA_LOWER = "tl.disable_tma_lower"
    TL_DISABLE_WARP_SPECIALIZED = "tl.disable_warp_specialized"
    TL_DISABLE_WGMMA = "tl.disable_wgmma"
    TL_DISABLE_THREAD_STORAGE_SYNC = "tl.disable_thread_storage_sync"
    TL_EMIT_LINE_DIRECTIVES = "tl.emit_line_directives"

    ARITH_Z3_RLIMIT = "arith.z3_rlimit"
    CUDA_KERNELS_OUTPUT_DIR = "cuda.kernels_output_dir"
    TL_CPU_PARALLEL = "tl.cpu_parallel"
    TL_CPU_PARALLEL_MIN_TRIP = "tl.cpu_parallel_min_trip"
    TL_CUDA_COMPILER = "tl.cuda_compiler"
    TL_DISABLE_BUFFER_INIT_CHECK = "tl.disable_buffer_init_check"
    TL_ENABLE_AUTO_SCHEDULE = "tl.enable_auto_schedule"
    TL_ENABLE_AUTO_WARP_SPECIALIZATION = "tl.enable_auto_warp_specialization"
    TL_ENABLE_FP32X2_REDUCTION = "tl.enable_fp32x2_reduction"
    TL_ENABLE_REDUCER_PLAN_VERBOSE = "tl.enable_reducer_plan_verbose"
    TL_LAYOUT_COST_MODEL = "tl.layout_cost_model"
    TL_REDUCER_FORCE_BASELINE = "tl.reducer_force_baseline"
    TL_AST_PRINT_ENABLE = "tl.ast_print_enable"
    TL_CONFIG_INDEX_BITWIDTH = "tl.config_index_bitwidth"
    TL_DEBUG_MERGE_SHARED_MEMORY_ALLOCATIONS = "tl.debug_merge_shared_memory_allocations"
    TL_DEVICE_COMPILE_FLAGS = "tl.device_compile_flags"
    TL_DISABLE_DATA_RACE_CHECK = "tl.disable_data_race_check"
    TL_DISABLE_DYNAMIC_TAIL_SPLIT = "tl.disable_dynamic_tail_split"
    TL_DISABLE_LOOP_UNSWITCHING = "tl.disable_loop_unswitching"
    TL_DISABLE_OUT_OF_BOUND_WARNING = "tl.disable_out_of_bound_warning"
    TL_DISABLE_PRELOWER_SEMANTIC_CHECK = "tl.disable_prelower_semantic_check"
    TL_DISABLE_SAFE_MEMORY_ACCESS = "tl.disable_safe_memory_legalize"
    TL_DISABLE_SHARED_MEMORY_REUSE = "tl.disable_shared_memory_reuse"
    TL_DISABLE_SHUFFLE_ELECT = "tl.disable_shuffle_elect"
    TL_DISABLE_VECTORIZE_256 = "tl.disable_vectorize_256"
    TL_DUMP_IR_DIR = "tl.dump_ir_path"
    TL_DYNAMIC_ALIGNMENT = "tl.dynamic_alignment"
    TL_ENABLE_AGGRESSIVE_SHARED_MEMORY_MERGE = "tl.enable_aggressive_shared_memory_merge"
    TL_ENABLE_ASYNC_COPY = "tl.enable_async_copy"
    TL_ENABLE_DUMP_IR = "tl.enable_dump_ir"
    TL_ENABLE_LOWER_LDGSTG = "tl.enable_lower_ldgstg"
    TL_ENABLE_LOWER_LDGSTG_PREDICATED = "tl.enable_lower_ldgstg_predicated"
    TL_ENABLE_PTXAS_VERBOSE_OUTPUT = "tl.enable_ptxas_verbose_output"
    TL_ENABLE_VECTORIZE_PLANNER_VERBOSE = "tl.enable_vectorize_planner_verbose"
    TL_FORCE_LET_INLINE = "tl.force_let_inline"
    TL_IF_STMT_BINDING_INLINE_REPLAYABLE_BINDS = "tl.if_stmt_binding_inline_replayable_binds"
    TL_LAYOUT_VISUALIZATION_ENABLE = "tl.layout_visualization_enable"
    TL_LAYOUT_VISUALIZATION_FORMATS = "tl.layout_visualization_formats"
    TL_LOOP_UNSWITCHING_ALLOW_NON_TRIVIAL_ELSE = "tl.loop_unswitching_allow_non_trivial_else"
    TL_PASS_PROFILE = "tl.pass_profile"
    TL_PASS_PROFILE_THRESHOLD_MS = "tl.pass_profile_threshold_ms"
    TL_PTXAS_REGISTER_USAGE_LEVEL = "tl.ptxas_register_usage_level"
    TL_SIMPLIFY = "tl.Simplify"
    TL_SIMPLIFY_APPLY_CONSTRAINTS_TO_BOOLEAN_BRANCHES = "apply_constraints_to_boolean_branches"
    TL_SIMPLIFY_CONVERT_BOOLEAN_TO_AND_OF_ORS = "convert_boolean_to_and_of_ors"
    TL_SIMPLIFY_ENABLE_LET_INLINE = "enable_simplify_let_inline"
    TL_SIMPLIFY_PROPAGATE_KNOWNS_TO_PROVE_CONDITIONAL = "propagate_knowns_to_prove_conditional"
    TL_SIMPLIFY_PROPAGATE_KNOWNS_TO_SIMPLIFY_EXPRESSIONS = (
        "propagate_knowns_to_simplify_expressions"
    )
    TL_SIMPLIFY_TRANSITIVELY_PROVE_INEQUALITIES = "transitively_prove_inequalities"
    TL_STORAGE_REWRITE_DETECT_INPLACE = "tl.storage_rewrite_detect_inplace"
    TIR_DISABLE_CSE = "tir.disable_cse_tir"
    TIR_DISABLE_STORAGE_REWRITE = "tir.disable_storage_rewrite"
    TIR_DISABLE_VECTORIZE = "tir.disable_vectorize"
    TIR_ENABLE_DEBUG = "tir.enable_debug"
    TIR_ENABLE_EQUIV_TERMS_IN_CSE = "tir.enable_equiv_terms_in_cse_tir"
    TIR_MERGE_STATIC_SMEM = "tir.merge_static_smem"
    TIR_SIMPLIFY = "tir.Simplify"
    TIR_USE_ASYNC_COPY = "tir.use_async_copy"

    @classmethod
    def _missing_(cls, value: object) -> "PassConfigKey | None":
        """TVM's keys start with "tirx." in its later versions."""
        return next((key for key in cls if key.value.replace("tir.", "tirx.") == value), None)


#: The option that each key turns off.
_DISABLES = {
    PassConfigKey.TL_DISABLE_FAST_MATH: "approximate_functions",
    PassConfigKey.TL_DISABLE_TMA_LOWER: "tensor_maps",
    PassConfigKey.TL_DISABLE_WARP_SPECIALIZED: "warp_specialisation",
    PassConfigKey.TL_DISABLE_WGMMA: "warpgroup_matrices",
    PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: "automatic_barriers",
}
_FAST_MATH_FLAGS = ("--use_fast_math", "-use_fast_math")
_LINE_INFO_FLAGS = ("-lineinfo", "--generate-line-info")
#: How flags start that cannot change what a kernel computes.
_TUNING_FLAGS = (
    "-O",
    "-U__CUDA_NO_",
    "-DENABLE_BF16",
    "-DNDEBUG",
    "-Wno-",
    "-std=",
    "--expt-",
    "--ptxas-options",
    "--verbose",
)
#: The assembler ignores it in a kernel with launch bounds, which all have, as TileLang's do.
_REGISTER_FLAGS = ("--maxrregcount", "-maxrregcount")
#: Those whose value may be the next word, and how each is written with its value.
_JOINED = {
    "-include": "--pre-include=",
    "--pre-include": "--pre-include=",
    "-D": "-D",
    **dict.fromkeys(_REGISTER_FLAGS, "--maxrregcount="),
}
_REGISTERS = re.compile(r"--?maxrregcount=\d+")
_INCLUDE = re.compile(r"--pre-include=([^\n>]+)")
_DEFINE = re.compile(r"-D([A-Za-z_]\w*)(?:=([^\n]*))?")


def flag_list(flags: str | Iterable[str] | None) -> list[str]:
    given = [flags] if isinstance(flags, str) else flags or []
    found: list[str] = []
    for each in given:
        # A path that is an item of its own may have spaces.
        is_path = _INCLUDE.fullmatch(each) or (found and _JOINED.get(found[-1]) == "--pre-include=")
        for word in [each] if is_path else each.split():
            found.append(_JOINED[found.pop()] + word if found and found[-1] in _JOINED else word)
    return found


def _all_flags(pass_configs: Mapping[str, Any], flags: list[str]) -> list[str]:
    return flags + flag_list(pass_configs.get(PassConfigKey.TL_DEVICE_COMPILE_FLAGS.value))


def prelude(pass_configs: Mapping[str, Any], flags: list[str]) -> str:
    """What -D and -include put before the source that a function imports."""
    definitions, headers = "", ""
    for flag in _all_flags(pass_configs, flags):
        if (macro := _DEFINE.fullmatch(flag)) and not flag.startswith(_TUNING_FLAGS):
            definitions += f"#define {macro[1]} {1 if macro[2] is None else macro[2]}\n"
        elif header := _INCLUDE.fullmatch(flag):
            # A file's text goes into the source, so that the cache sees a change to it.
            path = Path(header[1])
            headers += (path.read_text("utf-8") if path.is_file() else f"#include <{path}>") + "\n"
    return definitions + headers


def compile_options(
    pass_configs: Mapping[str, Any], flags: list[str], fast_math: bool = False, mix: bool = True
) -> _core.Options:
    try:
        configs = {PassConfigKey(key): value for key, value in pass_configs.items()}
    except ValueError as error:
        raise refusal(f"pass_configs: {error}", "See smalti.PassConfigKey.") from None
    flags = _all_flags(pass_configs, flags)
    for flag in flags:
        is_known = flag in _FAST_MATH_FLAGS + _LINE_INFO_FLAGS or flag.startswith(_TUNING_FLAGS)
        if not is_known and not any(
            each.fullmatch(flag) for each in (_REGISTERS, _INCLUDE, _DEFINE)
        ):
            raise refusal(
                f"the compiler flag {flag} could change the kernel's meaning, and is not supported",
                "Remove it. docs/compatibility.md lists the flags.",
            )
    options = _core.Options()
    options.fast_math = bool(fast_math)
    options.mix = bool(mix)
    options.approximate_functions = bool(
        fast_math
        or configs.get(PassConfigKey.TL_ENABLE_FAST_MATH)
        or any(flag in _FAST_MATH_FLAGS for flag in flags)
    )
    options.line_info = bool(configs.get(PassConfigKey.TL_EMIT_LINE_DIRECTIVES)) or any(
        flag in _LINE_INFO_FLAGS for flag in flags
    )
    for key, option in _DISABLES.items():
        if configs.get(key):
            setattr(options, option, False)
    return options
