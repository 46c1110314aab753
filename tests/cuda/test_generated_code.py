"""Plain programs reach the instructions that make a GPU fast. No GPU is needed."""

import re

import pytest

import smalti
import smalti.language as T
from examples import flash_attention, gemm


def compiled(program, architecture, **options):
    kernel = smalti.compile(program, target=f"cuda:{architecture}", **options)
    return kernel.get_kernel_source(), kernel.explain()


def test_a_pipelined_product_takes_the_hopper_path():
    source, notes = compiled(gemm.gemm(4096, 4096, 512, **gemm.GPU_TILES), "sm_90a")
    for spelling in ("cp.async.bulk.tensor", "wgmma.mma_async", "setmaxnreg", "stmatrix"):
        assert spelling in source
    assert "wgmma.wait_group.sync.aligned 1" in source
    assert "#include" not in source
    assert '"+f"' not in source  # The sums are parked, which NVRTC compiles far sooner.
    assert "spills" not in notes
    assert "serial" not in notes


def test_a_step_finds_its_stage_without_a_division():
    source, _ = compiled(gemm.gemm(512, 512, 512, 128, 128, 64, stages=5), "sm_90a")
    assert "mbarrier.try_wait" in source
    assert not re.search(r"[%/] 5u?\b", source)


def test_each_role_of_an_early_kernel_waits_before_it_touches_a_tensor():
    source, _ = compiled(gemm.gemm(4096, 4096, 512, **gemm.GPU_TILES), "sm_90a")
    _, *roles = source.split("setmaxnreg")
    assert len(roles) == 2
    for role in roles:
        assert role.index("griddepcontrol.wait") < role.index("cp.async.bulk.tensor")


@pytest.mark.parametrize("architecture", ["sm_80", "sm_89"])
def test_older_chips_take_cp_async_and_mma(architecture):
    source, _ = compiled(gemm.gemm(512, 512, 512, 128, 128, 32, stages=3), architecture)
    for spelling in ("cp.async.cg", "ldmatrix.sync.aligned.m8n8.x4.trans", "mma.sync"):
        assert spelling in source


@pytest.mark.parametrize("causal", [False, True])
def test_attention_stays_in_registers_and_overlaps_its_products(causal):
    tiles = flash_attention.GPU_TILES
    program = flash_attention.flash_attention(1, 2, 1024, 128, causal=causal, **tiles)
    _, notes = compiled(program, "sm_90a", pass_configs=flash_attention.APPROXIMATE_EXP)
    assert "overlaps the next iteration" in notes
    assert ("mask is skipped" in notes) == causal
    for slow in ("converted through shared memory", "spills", "serial"):
        assert slow not in notes


def test_float32_is_rounded_to_tf32_only_on_request():
    program = gemm.gemm(128, 128, 128, 64, 64, 32, dtype="float32")
    source, notes = compiled(program, "sm_80")
    assert "tf32" not in source
    assert "bfloat16 parts" in notes
    assert "tf32" in compiled(program, "sm_80", fast_math=True)[0]


def test_a_copy_that_cannot_use_tma_says_why():
    _, notes = compiled(gemm.gemm(128, 128, 100, 64, 64, 32), "sm_90a")
    assert "cannot use TMA: its rows may not start on 16 bytes" in notes


def test_too_much_shared_memory_names_the_stages_that_fit():
    with pytest.raises(smalti.CompileError, match=r"gemm\.py:\d+: .* 288 KiB") as caught:
        compiled(gemm.gemm(512, 512, 512, 128, 256, 64, stages=6, threads=256), "sm_90a")
    assert "num_stages=4 would fit" in str(caught.value)


def test_elementwise_work_moves_sixteen_bytes_at_a_time():
    n = T.dynamic("n")

    @T.prim_func
    def double(A: T.Tensor((n,), "float16"), B: T.Tensor((n,), "float16")):
        with T.Kernel(T.ceildiv(n, 1024)) as bx:
            for i in T.Parallel(1024):
                B[bx * 1024 + i] = A[bx * 1024 + i] * 2

    source, _ = compiled(double, "sm_90a")
    assert "*(const uint4*)&A_[" in source
    assert "((uint4*)B_)[" in source


def test_a_function_of_cudas_headers_needs_no_imported_source():
    @T.prim_func
    def kernel(A: T.Tensor((128,), "float16")):
        with T.Kernel(1):
            for i in T.Parallel(128):
                A[i] = T.call_extern("float16", "hsqrt", A[i])

    assert "hsqrt(" in compiled(kernel, "sm_90a")[0]


def test_tiles_that_fit_only_one_after_another_do_without_a_producer():
    @T.prim_func
    def kernel(A: T.Tensor((1024, 256), "float16"), C: T.Tensor((128, 256), "float32")):
        with T.Kernel(1, threads=256):
            T.annotate_plan({"split": 1})
            bias = T.alloc_shared((128, 256), "float16")
            a = T.alloc_shared((128, 256), "float16")
            c = T.alloc_fragment((128, 256), "float32")
            T.copy(A[0, 0], bias)
            T.copy(bias, c)
            for k in T.Pipelined(8, num_stages=3):
                T.copy(A[k * 128, 0], a)
                T.gemm(a[:, :128], a, c)
            T.copy(c, C)

    source, notes = compiled(kernel, "sm_90a")
    assert "there is no producer warp" in notes
    assert "cp.async.cg" in source


@pytest.mark.parametrize(("rows", "is_read_by_threads"), [(32, True), (64, False)])
def test_a_stage_that_threads_read_is_fenced_before_tma_refills_it(rows, is_read_by_threads):
    source, _ = compiled(gemm.gemm(256, 256, 256, rows, 64, 32), "sm_90a")
    before_release = source[: source.index("mbarrier.arrive.shared::cta")]
    assert ("fence.proxy.async" in before_release) == is_read_by_threads
