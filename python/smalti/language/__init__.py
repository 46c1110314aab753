"""The tile language: `import smalti.language as T`. docs/language.md describes it."""

from smalti._type_names import SMALL_TYPES as _SMALL_TYPES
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
    annotate_constant,
    annotate_min_blocks_per_sm,
    annotate_pass_configs,
    annotate_plan,
    annotate_restrict_buffers,
    annotate_safe_value,
    import_source,
    pdl_trigger,
    use_swizzle,
)
from smalti.language._annotations import launch_early as pdl_sync
from smalti.language._annotations import without_effect as _without_effect
from smalti.language._asynchronous import (
    alloc_barrier,
    async_copy,
    cp_async_barrier_noinc,
    dec_max_nreg,
    fence_proxy_async,
    inc_max_nreg,
    mbarrier_arrive,
    mbarrier_arrive_expect_tx,
    mbarrier_expect_tx,
    mbarrier_wait_parity,
    prefetch_l1,
    prefetch_l2,
    ptx_commit_group,
    ptx_cp_async,
    ptx_wait_group,
    set_max_nreg,
    tma_copy,
    tma_store_arrive,
    tma_store_wait,
    wait_wgmma,
    warpgroup_arrive,
    warpgroup_commit_batch,
    warpgroup_wait,
    wgmma_gemm,
)
from smalti.language._atomics import (
    atomic_add,
    atomic_addx2,
    atomic_addx4,
    atomic_and,
    atomic_exchange,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_store,
    atomic_xor,
)
from smalti.language._bindings import Let
from smalti.language._buffers import access_ptr, buffer_store
from smalti.language._clusters import (
    ClusterKernel,
    alloc_cluster_barrier,
    cluster_arrive,
    cluster_arrive_relaxed,
    cluster_sync,
    cluster_wait,
    copy_cluster,
    get_cluster_dims,
    get_cluster_extent,
    get_cluster_extents,
    get_cluster_id,
    get_cluster_ids,
    get_cluster_size,
)
from smalti.language._control import Else, If, Then, sblock
from smalti.language._descriptors import create_tma_descriptor, tma_load
from smalti.language._diagnostics import assume, device_assert, evaluate, print
from smalti.language._eager import const
from smalti.language._functions import PrimFunc, dyn, dynamic, empty, macro, prim_func, ptr
from smalti.language._gathers import all_of, any_of, dp4a, im2col, transpose
from smalti.language._intrinsics import call_intrin, clamp_symmetric
from smalti.language._intrinsics import nth_set_bit as __fns
from smalti.language._launch import (
    Kernel,
    KernelLaunchFrame,
    block_rank_in_cluster,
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
    thread_binding,
    thread_return,
    ws,
)
from smalti.language._layouts import Fragment, Layout, annotate_layout
from smalti.language._loops import (
    Parallel,
    Persistent,
    Pipelined,
    continue_loop,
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
    acosh,
    align_up,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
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
    ldexp,
    likely,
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
from smalti.language._math import first_set_bit as __ffs
from smalti.language._matrix_instructions import ptx_ldmatrix, ptx_mma
from smalti.language._pointers import (
    address_of,
    call_extern,
    tvm_access_ptr,
    type_annotation,
    warpgroup_fence_operand,
)
from smalti.language._random import rng_init, rng_rand, rng_rand_float
from smalti.language._reducers import (
    alloc_reducer,
    attr,
    comm_reducer,
    finalize_reducer,
    reducer_init,
    reducer_update,
    tvm_thread_allreduce,
)
from smalti.language._refused import missing_name as _missing_name
from smalti.language._rounding import (
    fast_rcp,
    ieee_add,
    ieee_fdiv,
    ieee_fmaf,
    ieee_frcp,
    ieee_frsqrt,
    ieee_fsqrt,
    ieee_mul,
    ieee_sub,
    nextafter,
)
from smalti.language._scheduler import PersistentTileScheduler
from smalti.language._source_kernels import CUDASourceCodeKernel
from smalti.language._sparse import gemm_sp
from smalti.language._tensors import (
    StridedTensor,
    Tensor,
    make_tensor,
    make_tensor_from_addr,
    match_buffer,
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
    scan,
)
from smalti.language._values import Ref, Value, dtype, meta_var
from smalti.language._vectors import (
    Broadcast,
    Ramp,
    Shuffle,
    add2,
    extract_lane,
    ldg32,
    ldg64,
    ldg128,
    ldg256,
    lds32,
    lds64,
    lds128,
    mul2,
    stg32,
    stg64,
    stg128,
    stg256,
    sts32,
    sts64,
    sts128,
    sub2,
)
from smalti.language._vectors import read_only_load as __ldg
from smalti.language._warps import (
    activemask,
    all_sync,
    any_sync,
    ballot,
    ballot_sync,
    match_all_sync,
    match_any_sync,
    named_barrier_arrive,
    shfl_down,
    shfl_sync,
    shfl_up,
    shfl_xor,
    sync_grid,
    sync_threads,
    sync_warp,
    syncthreads_and,
    syncthreads_count,
    syncthreads_or,
    tvm_storage_sync,
    tvm_warp_shuffle,
    tvm_warp_shuffle_down,
    tvm_warp_shuffle_up,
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
float8_e4m3, ulong = float8_e4m3fn, uint64
Buffer = SharedBuffer = FragmentBuffer = LocalBuffer = Tensor
PrimExpr, Var = Value, Ref
Serial, Unroll, Vectorized, parallel = serial, unroll, vectorized, Parallel
Select, Min, Max, cdiv, fmod = if_then_else, min, max, ceildiv, truncmod
symbolic, get_warp_idx_sync = dynamic, get_warp_idx
barrier_arrive, barrier_wait = mbarrier_arrive, mbarrier_wait_parity
ptx_arrive_barrier, ptx_arrive_barrier_expect_tx = mbarrier_arrive, mbarrier_arrive_expect_tx
abs2, fabs, fma2, max2, min2 = abs, abs, fma, max, min
FloatImm = IntImm = Cast
WarpSpecialize, break_loop, gemm_v1, gemm_v2, wgmma_gemm_sp = ws, loop_break, gemm, gemm, gemm_sp
Assert, FloorDiv, FloorMod, Div, Mod = device_assert, floordiv, floormod, div, truncmod
c2d_im2col, call_pure_extern, inline = im2col, call_extern, macro
sync_global, meta_class = sync_grid, likely
__exp, __exp2, __exp10, __log, __log2, __log10 = exp, exp2, exp10, log, log2, log10
prefetchu_l1, fmul = prefetch_l1, ieee_mul
ptx_arrive_cluster_barrier, ptx_wait_barrier = mbarrier_arrive, mbarrier_wait_parity
__sin, __cos, __tan = sin, cos, tan

#: A float32 that allows the function's matrix products to round their operands to 10 bits.
tfloat32 = dtype("tfloat32")
int4, uint4, float4_e2m1fn, float8_e8m0fnu = map(
    dtype, ("int4", "uint4", "float4_e2m1fn", "float8_e8m0fnu")
)
float6_e2m3fn, float6_e3m2fn = map(dtype, ("float6_e2m3fn", "float6_e3m2fn"))
# These can be named and measured. A buffer or a value of one is refused.
float8_e4m3fnuz, float8_e5m2fnuz, handle = map(
    dtype, ("float8_e4m3fnuz", "float8_e5m2fnuz", "handle")
)

annotate_consumer_reg_alloc = annotate_producer_reg_dealloc = _without_effect
annotate_l2_hit_ratio = disable_warp_group_reg_alloc = no_set_max_nreg = _without_effect
annotate_ws_pipeline_depth = func_attr = ptx_fence_barrier_init = _without_effect
reads = writes = sblock_attr = _without_effect


def __getattr__(name: str) -> object:
    element, _, lanes = name.rpartition("x")
    if lanes in ("2", "4", "8", "16", "32", "64") and isinstance(globals().get(element), dtype):
        return dtype(f"{globals()[element]}x{lanes}")
    if name in (*_SMALL_TYPES, "int1", "float8_e3m4fn"):
        return dtype(name)
    raise _missing_name(name, globals())
