"""Kernel.to_python: the module that it prints compiles to the same instructions."""

import math

import numpy as np
import pytest

import smalti
import smalti.language as T
from generator.compare import results_of, trace
from generator.programs import generate
from printed_kernels import assert_round_trip, instructions_of, module_of, rebuilt
from smalti import carver, ops, quant
from smalti.layout import spatial


def empty(*shape, dtype="float16"):
    return np.empty(shape, dtype)


def weight(dtype, columns=1024, **options):
    values = np.random.default_rng(0).standard_normal((128, columns), np.float32)
    return quant.quantize(values, dtype, **options)


HEADS, ROWS = empty(2, 8, 1024, 64), empty(2048, 4099)
CALLS = {
    "matmul": lambda: (ops.matmul, empty(4096, 4096), empty(4096, 4096)),
    "deep matmul": lambda: (ops.matmul, empty(16, 16384), empty(256, 16384).T),
    "matmul of views": lambda: (ops.matmul, empty(1001, 777), empty(777, 333)[:, ::-1]),
    "gated": lambda: (ops.gated_matmul, empty(512, 512), empty(512, 1024), empty(512, 1024)),
    "convolution": lambda: (ops.conv2d, empty(16, 56, 56, 64), empty(64, 3, 3, 64), 1, 1),
    "narrow convolution": lambda: (ops.conv2d, empty(2, 64, 64, 3), empty(64, 7, 7, 3), 2, 3),
    "attention": lambda: (ops.attention, HEADS, HEADS, HEADS, True),
    "decoding": lambda: (ops.attention, empty(1, 8, 1, 128), *[empty(1, 2, 8192, 128)] * 2),
    "gradients": lambda: (
        ops.attention_backward,
        *[HEADS] * 4,
        empty(2, 8, 1024, dtype="float32"),
        HEADS,
        True,
    ),
    "softmax in clusters": lambda: (ops.softmax, empty(64, 100_000)),
    "norm of unaligned rows": lambda: (ops.layer_norm, ROWS, ROWS[0], ROWS[0]),
    "3 bits": lambda: (ops.quant_matmul, empty(1, 1024), weight("uint3", group_size=128)),
    "split": lambda: (ops.quant_matmul, empty(1, 16384), weight("nf4", 16384, group_size=64)),
    "sparse": lambda: (ops.quant_matmul, empty(200, 1024), weight("int4", sparsity="2:4")),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_operators_kernels_compile_to_the_same_instructions_on_a_gpu(name):
    for target in ("emulator:sm_90a", "emulator:sm_80"):
        for kernel in ops.kernels(*CALLS[name](), target=target):
            assert_round_trip(kernel)


def test_the_cuda_is_the_same_and_a_change_to_the_text_shows_in_it():
    (kernel,) = ops.kernels(ops.softmax, empty(8, 512), target="cuda:sm_90a")
    assert_round_trip(kernel)
    changed = module_of(kernel.to_python().replace("T.exp(", "T.exp2("))["build"]()
    assert instructions_of(changed) != instructions_of(kernel)


@pytest.mark.parametrize(
    "name",
    ["matmul of views", "attention", "norm of unaligned rows", "3 bits", "convolution", "sparse"],
)
def test_a_cpus_programs_come_back_the_same(name):
    for kernel in ops.kernels(*CALLS[name](), target="reference"):
        assert_round_trip(kernel)


def test_a_copied_operator_can_be_changed():
    x = np.random.default_rng(0).standard_normal((5, 200), np.float32)
    (kernel,) = ops.kernels(ops.rms_norm, x, x[0], target="cpu")
    y = np.empty_like(x)
    module_of(kernel.to_python().replace("T.rsqrt(", "T.sqrt("))["build"]()(x, x[0], y, 0.5)
    np.testing.assert_allclose(y, x * np.sqrt((x * x).mean(1)[:, None] + 0.5) * x[0], rtol=1e-4)


@pytest.mark.filterwarnings("ignore::smalti.CompileWarning")
def test_random_programs_give_the_same_instructions_and_results():
    for seed in range(40):
        program = generate(seed, focused=seed % 2 == 1)
        kernel = smalti.compile(trace(program), target="reference")
        pairs = [
            results_of(program, "reference", each) for each in (kernel, assert_round_trip(kernel))
        ]
        assert [each.tobytes() for each in pairs[0]] == [each.tobytes() for each in pairs[1]]


def test_a_hint_of_carver_keeps_its_outputs():
    template = carver.MatmulTemplate(M=96, N=80, K=64, accum_dtype="float32").with_arch("H100")
    kernel = smalti.compile(template.recommend_hints(1)[0].prim_func, target="emulator")
    again = assert_round_trip(kernel)
    assert again.out_idx == kernel.out_idx


def test_an_imported_triton_kernel_is_printed_once_its_shapes_are_known():
    triton = pytest.importorskip("triton")
    global tl
    import triton.language as tl

    @triton.jit
    def products(X, Flags, Y):
        at = tl.arange(0, 8)
        x = tl.load(X + at)
        tl.store(Y + at, tl.cumprod(x, 0))
        tl.atomic_xor(Flags + at, x)
        tl.atomic_and(Flags + 8, tl.atomic_xchg(Flags + 9, 6))

    kernel = smalti.compile(smalti.from_triton(products, 1, ["*i32"] * 3), target="emulator")
    with pytest.raises(smalti.CompileError, match="bare pointers"):
        kernel.to_python()
    x, y = np.arange(1, 9, dtype=np.int32), np.zeros((1, 8), np.int32)
    kernel(x, np.zeros(10, np.int32), y.copy())
    flags = np.full(10, 5, np.int32) + np.arange(10, dtype=np.int32) // 9 * 7
    rebuilt(kernel)(x, flags, y)
    assert (y == np.cumprod(x)).all() and flags.tolist() == [*(x ^ 5), 5 & 12, 6]


def test_a_product_reads_as_it_was_written():
    m = T.dynamic("m")

    @T.prim_func
    def product(
        A: T.Tensor((m, 256), "float16"),
        B: T.Tensor((64, 256), "float16"),
        C: T.Tensor((m, 64), "float16"),
    ):
        with T.Kernel(T.ceildiv(m, 64)) as bx:
            a, b = (T.alloc_shared((64, 32), "float16") for _ in range(2))
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(8, num_stages=3):
                T.copy(A[bx * 64, k * 32], a)
                T.copy(B[:, k * 32 : (k + 1) * 32], b)
                T.gemm(a, b, c, transpose_B=True)
            for i, j in T.Parallel(64, 64):
                c[i, j] = c[i, j] * 0.1
                C[bx * 64 + i, j] = T.max(c[i, j], 0) - (i - j)

    kernel = smalti.compile(product, -1, "emulator", fast_math=True, plan={"early_launch": True})
    assert (
        kernel.to_python()
        == """\
import smalti
import smalti.language as T

m = T.dynamic("m")


@T.prim_func
def product(
    A: T.Tensor((m, 256), T.float16),
    B: T.Tensor((64, 256), T.float16),
    C: T.Tensor((m, 64), T.float16),
):
    with T.Kernel(T.ceildiv(m, 64), threads=128) as bx:
        T.annotate_plan({"early_launch": True})
        a = T.alloc_shared((64, 32), T.float16)
        b = T.alloc_shared((64, 32), T.float16)
        c = T.alloc_fragment((64, 64), T.float32)
        T.clear(c)
        for k in T.Pipelined(8, num_stages=3):
            T.copy(A[bx * 64, k * 32], a)
            T.copy(B[0, k * 32], b)
            T.gemm(a, b, c, transpose_B=True)
        for i, j in T.Parallel(64, 64):
            c[i, j] *= 0.1
            C[bx * 64 + i, j] = T.max(c[i, j], 0.0) - (i - j)


def build(target="emulator:sm_90a"):
    return smalti.compile(product, out_idx=[2], target=target, fast_math=True)
"""
    )


@pytest.mark.parametrize(
    "options",
    [
        {"pass_configs": {"tl.disable_tma_lower": True, "tl.disable_wgmma": True}},
        {"pass_configs": {"tl.disable_warp_specialized": True, "tl.enable_fast_math": True}},
        {"fast_math": True, "mix": False, "pass_configs": {"tl.disable_fast_math": True}},
        {"line_info": True, "pass_configs": {"tl.disable_thread_storage_sync": True}},
    ],
)
def test_options_carry_over(options):
    (kernel,) = ops.kernels(ops.softmax, empty(8, 8), target="emulator")
    kernel = smalti.compile(kernel.prim_func, target="emulator", **options)
    fields = [name for name in dir(kernel._options) if not name.startswith("_")]
    settings = [
        [getattr(each._options, name) for name in fields] for each in (kernel, rebuilt(kernel))
    ]
    assert len(fields) >= 8 and settings[0] == settings[1]


def test_names_and_text_stay_names_and_text(capfd):
    text = 'a"b\\\n"""); import os; f("""\u2028é\U0001f600'
    size = T.dynamic("import")

    @T.prim_func
    def build(layout: T.Tensor(size, "int32"), target: T.int32):
        assert size > 0, text
        with T.Kernel(1, threads=1):
            smalti, 值 = layout[0] + 1, layout[0] + 2
            T.print((smalti, 值, target), text)

    kernel = smalti.compile(build, target="reference")
    assert kernel.to_python().isascii()
    again = rebuilt(kernel)
    again(np.array([4], np.int32), 9)
    assert capfd.readouterr().out == f"{text} 5 6 9\n"
    with pytest.raises(smalti.ArgumentError) as refusal:
        again(np.empty(0, np.int32), 9)
    assert text in str(refusal.value)


def test_constants_and_conversions_keep_their_bits():
    @T.prim_func
    def main(H: T.Tensor(8, "float16"), N: T.Tensor(8, "int8"), Out: T.Tensor((16, 8), "float64")):
        with T.Kernel(1):
            for i in T.Parallel(8):
                Out[0, i] = H[i] * T.float16(0.1)
                Out[1, i] = H[i] * 0.1
                Out[2, i] = T.float64(H[i]) * 0.1
                Out[3, i] = T.float64(H[i]) * T.float32(0.1)
                Out[4, i] = N[i] * N[i]
                Out[5, i] = T.int32(N[i]) * N[i]
                Out[6, i] = T.float32(N[i]) / T.float32(i + 1)
                Out[7, i] = T.pow(N[i], T.int32(3)) + T.pow(H[i], -2)
                Out[8, i] = (T.uint8(N[i]) >> i * 5) + (N[i] << T.int8(2))
                Out[9, i] = T.ceildiv(N[i], i - 9) - T.ceildiv(i, 3)
                Out[10, i] = T.uint64(2**63) + i if N[i] < 0 else T.int8(i) - -1
                Out[11, i] = T.floor(T.float32(N[i])) * -0.0
                Out[12, i] = H[i % 1 - 1] + T.round(H[i], "ties-away-from-zero")
                Out[13, i] = T.reinterpret(T.uint64(0x7FF8_0000_0000_1234), "float64")
                Out[14, i] = -(H[i] * -2) if not (i < 2 or i > 4) and N[i] != 0 else math.inf
                Out[15, i] = T.min(T.min(N[i], i), T.min(H[i], 3))

    kernel = smalti.compile(main, -1, "reference")
    random = np.random.default_rng(0)
    inputs = random.normal(0, 9, 8).astype(np.float16), random.integers(-128, 128, 8, np.int8)
    assert assert_round_trip(kernel)(*inputs).tobytes() == kernel(*inputs).tobytes()


def test_a_kernel_that_schedules_itself_keeps_its_instructions():
    @T.prim_func
    def main(X: T.Tensor((64, 64), "float16"), Y: T.Tensor((3, 64, 64), "float16")):
        with T.Kernel(1, threads=256):
            a, b, c = (T.alloc_shared((64, 64), "float16") for _ in range(3))
            T.annotate_layout({b: smalti.layout.swizzled((64, 64), bits=16)})
            ready = T.alloc_barrier(128)
            thread = T.get_thread_binding()
            with T.ws(1):
                T.tma_copy(X, a, barrier=ready)
                T.mbarrier_arrive(ready)
            T.async_copy(X, b, loop_layout=spatial(32, 8).local(2, 8))
            for half in T.unroll(2):
                row = half * 32 + thread // 8
                T.ptx_cp_async(c[row, thread % 8 * 8], X[row, thread % 8 * 8], 8, row != 5)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.mbarrier_wait_parity(ready, 0)
            T.sync_threads()
            for number, tile in enumerate((a, b, c)):
                T.copy(tile, Y[number, 0, 0])

    x = np.random.default_rng(0).standard_normal((64, 64)).astype(np.float16)
    y = assert_round_trip(smalti.compile(main, -1, "emulator"))(x)
    assert (y[:2] == x).all() and (y[2] == x * (np.arange(64) != 5)[:, None]).all()


def test_addresses_late_shapes_and_conditional_kernels_carry_over():
    @T.prim_func
    def main(Table: T.Tensor(2, T.ptr), Out: T.ptr, n: T.int32):
        Out = T.match_buffer(Out, (n,), "int32")
        sums = T.alloc_global(2, "int32")
        with T.Kernel(2, threads=1) as bx:
            total = T.alloc_var("int32", 10)
            row = T.make_tensor(Table[bx], 3, "int32")
            while total < 100:
                total += row[total % 3]
            sums[bx] = total
        if n > 1:
            with T.Kernel(1):
                T.copy(sums, Out[0])

    arrays = [np.array(each, np.int32) for each in ([7, 7, 7], [50, 60, 70])]
    table, out = np.array([each.ctypes.data for each in arrays]), np.zeros(2, np.int32)
    again = assert_round_trip(smalti.compile(main, target="reference"))
    again(table, out[:1], 1)
    assert not out.any()
    again(table, out.ctypes.data, 2)
    assert out.tolist() == [101, 130]


def test_warp_level_code_and_imported_source_give_the_same_ptx():
    @T.prim_func
    def main(X: T.Tensor((16, 16), "float16"), Y: T.Tensor((32, 4), "float32")):
        with T.Kernel(1, threads=32):
            T.import_source('// "a\\b"\n__device__ float twice(const float* x) { return 2 * *x; }')
            lane = T.get_thread_binding()
            tile = T.alloc_shared((16, 16), "float16")
            a, b = T.alloc_local(8, "float16"), T.alloc_local(4, "float16")
            c = T.alloc_local(4, "float32")
            T.copy(X, tile)
            T.clear(c)
            T.ptx_ldmatrix(False, 4, tile[lane % 16, lane // 16 * 8], a)
            T.ptx_ldmatrix(True, 2, tile[lane % 16, 0], b)
            T.ptx_mma("float32", "m16n8k16", "row", "col", "fp16", "fp16", "fp32", a, 0, b, 0, c, 0)
            Y[lane, 0] = T.call_extern("float32", "twice", T.address_of(c[1]))
            Y[lane, 1] = T.shfl_down(c[0], 1, 8) + T.any_sync(c[2] > 0)
            Y[lane, 2] = T.popcount(T.ballot(c[3] > 0))
            T.atomic_store(Y[lane, 3], T.atomic_load(Y[0, 0], "acquire"), "release")

    kernel = smalti.compile(main, target="cuda:sm_80")
    first, second = (
        smalti._core.listing_of(each._function(), each._target, each._options).ptx
        for each in (kernel, rebuilt(kernel))
    )
    assert "ldmatrix.sync.aligned.m8n8.x2.trans" in first and first == second
