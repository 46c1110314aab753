"""A launch joins the caller's stream, and so a CUDA graph. These need a GPU."""

import pytest
import torch

import smalti
from examples.gemm import gemm


def product(target):
    """A kernel, its operands, and a check of a result against the operands as they are then."""
    kernel = smalti.compile(gemm(256, 256, 256, 64, 64, 32), out_idx=[2], target=str(target))
    a, b = torch.zeros(2, 256, 256, dtype=torch.float16, device="cuda")

    def check(result):
        assert result.any()
        torch.testing.assert_close(result.double(), a.double() @ b.double(), rtol=0, atol=0)

    return kernel, (a, b), check


def test_a_launch_waits_for_the_work_on_its_stream(gpu_target):
    kernel, operands, check = product(gpu_target)
    kernel(*operands)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        for operand in operands:
            operand.random_(-2, 3)
        result = kernel(*operands)
    torch.cuda.synchronize()
    check(result)


def test_a_first_launch_can_be_captured_and_replayed(gpu_target):
    kernel, operands, check = product(gpu_target)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = kernel(*operands)
    for _ in range(2):
        for operand in operands:
            operand.random_(-2, 3)
        graph.replay()
        check(result)


@pytest.mark.parametrize("shape", [(256, 256), (3000, 2048), (16, 4096)])
def test_a_kernel_that_starts_early_waits_for_the_one_before_it(gpu_target, monkeypatch, shape):
    """Each product reads the last one's result, and overwrites the memory that that one read."""
    monkeypatch.setenv("SMALTI_TARGET", gpu_target)
    start = torch.randint(-99, 99, shape, device="cuda").half()
    turn = torch.eye(shape[1], device="cuda").half().roll(1, 1)
    x = smalti.ops.matmul(start, turn)
    torch.cuda._sleep(20_000_000)
    for _ in range(199):
        x = smalti.ops.matmul(x, turn)
    assert torch.equal(x, start.roll(200, 1))
