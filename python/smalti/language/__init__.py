"""The tile language: `import smalti.language as T`. docs/language.md describes it."""

from smalti.language._allocate import (
    alloc_buffer,
    alloc_fragment,
    alloc_global,
    alloc_local,
    alloc_shared,
    alloc_var,
    reshape,
    view,
)
from smalti.language._annotations import (
    annotate_compile_flags,
    annotate_min_blocks_per_sm,
    annotate_pass_configs,
    annotate_restrict_buffers,
    annotate_safe_value,
    import_source,
    use_swizzle,
)
from smalti.language._atomics import (
    atomic_add,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_store,
)
from smalti.language._diagnostics import assume, device_assert, evaluate, print
from smalti.language._dtypes import dtype
from smalti.language._eager import const, match_buffer, ptr
from smalti.language._functions import (
    PrimFunc,
    StridedTensor,
    Tensor,
    dynamic,
    empty,
    macro,
    prim_func,
)
from smalti.language._launch import (
    Kernel,
    get_block_binding,
    get_block_bindings,
    get_block_extent,
    get_block_extents,
    get_lane_idx,
    get_thread_binding,
    get_thread_bindings,
    get_thread_extent,
    get_thread_extents,
    get_warp_group_idx,
    get_warp_idx,
    shuffle_elect,
    ws,
)
from smalti.language._loops import (
    Parallel,
    Persistent,
    Pipelined,
    grid,
    loop_break,
    serial,
    unroll,
    vectorized,
)
from smalti.language._math import (
    And,
    Cast,
    Not,
    Or,
    abs,
    acos,
    align_up,
    asin,
    atan,
    atan2,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    cast,
    ceil,
    ceildiv,
    clamp,
    clz,
    copysign,
    cos,
    cosh,
    div,
    erf,
    exp,
    exp2,
    exp10,
    expm1,
    floor,
    floordiv,
    floormod,
    fma,
    hypot,
    if_then_else,
    index_to_coordinates,
    infinity,
    isfinite,
    isinf,
    isnan,
    log,
    log1p,
    log2,
    log10,
    max,
    max_value,
    min,
    min_value,
    nearbyint,
    popcount,
    pow,
    reinterpret,
    round,
    rsqrt,
    shift_left,
    shift_right,
    sigmoid,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    trunc,
    truncdiv,
    truncmod,
)
from smalti.language._tiles import (
    GemmWarpPolicy,
    clear,
    copy,
    cummax,
    cumsum,
    fill,
    gemm,
    reduce,
    reduce_absmax,
    reduce_abssum,
    reduce_bitand,
    reduce_bitor,
    reduce_bitxor,
    reduce_max,
    reduce_min,
    reduce_sum,
)
from smalti.language._values import Ref, Value
from smalti.language._warps import (
    all_sync,
    any_sync,
    ballot,
    ballot_sync,
    shfl_down,
    shfl_sync,
    shfl_up,
    shfl_xor,
    sync_threads,
    sync_warp,
    warp_reduce_bitand,
    warp_reduce_bitor,
    warp_reduce_max,
    warp_reduce_min,
    warp_reduce_sum,
)

bool = dtype("bool")
int8, int16, int32, int64 = map(dtype, ("int8", "int16", "int32", "int64"))
uint8, uint16, uint32, uint64 = map(dtype, ("uint8", "uint16", "uint32", "uint64"))
float16, bfloat16, float32, float64 = map(dtype, ("float16", "bfloat16", "float32", "float64"))
float8_e4m3fn, float8_e5m2 = map(dtype, ("float8_e4m3fn", "float8_e5m2"))

# TileLang's other spellings.
short, int, long, uint, half, float, double = int16, int32, int64, uint32, float16, float32, float64
float8_e4m3 = float8_e4m3fn
Buffer = SharedBuffer = FragmentBuffer = LocalBuffer = Tensor
PrimExpr, Var = Value, Ref
Serial, Unroll, Vectorized, parallel = serial, unroll, vectorized, Parallel
Select, Min, Max, cdiv, fmod = if_then_else, min, max, ceildiv, truncmod
symbolic, get_warp_idx_sync = dynamic, get_warp_idx
