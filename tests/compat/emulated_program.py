"""Tests that are written for a GPU and TileLang. test_emulation.py runs them under --emulate."""

import os

import pytest
import tilelang
import tilelang.language as T
import tilelang.testing
import torch
from tilelang.autotuner import autotune
from tilelang.carver.arch.driver import get_num_sms
from tilelang.profiler import do_bench
from tilelang.utils.tensor import get_tensor_supply

import smalti


@tilelang.jit(target="cuda")
def added(X, Total, threads=32):
    X: T.Tensor(8, T.float32)
    Total: T.Tensor(8, T.float32)
    Y = T.empty(8, T.float32)
    with T.Kernel(1, threads=threads):
        for i in T.Parallel(8):
            Total[i] += X[i]
            Y[i] = 2 * X[i]
    return Y


@tilelang.jit
def gathered(Table):
    Table: T.Tensor(1, T.ptr)
    Y = T.empty(1, T.float32)
    with T.Kernel(1, threads=1):
        X = T.make_tensor(Table[0], 1, T.float32)
        Y[0] = X[0]
    return Y


@tilelang.jit
def counted():
    Y = T.empty(4, T.bfloat16)
    with T.Kernel(1):
        for i in T.Parallel(4):
            Y[i] = i
    return Y


@tilelang.testing.requires_cuda_compute_version_ge(8)
def test_a_kernel_runs_on_cuda_tensors():
    x, total = torch.arange(8.0).cuda(), torch.ones(8, device="cuda:0")
    y = added(x, total)
    torch.cuda.synchronize()
    assert y.is_cuda and y.device == x.device == torch.device("cuda", 0)
    torch.testing.assert_close(y, torch.arange(0.0, 16, 2, device=0))
    assert total.tolist() == [1, 2, 3, 4, 5, 6, 7, 8]
    assert added.compile().target == os.environ["EXPECTED_TARGET"]
    assert get_tensor_supply()(added.compile().params[0]).is_cuda


def test_a_kernel_without_inputs_gives_a_cuda_tensor():
    assert counted().is_cuda and counted().tolist() == [0, 1, 2, 3]


MOVES = {
    "method": (torch.Tensor.cuda, torch.Tensor.cpu),
    "name": (lambda x: x.to("cuda", non_blocking=True), lambda x: x.to(device="cpu")),
    "like": (lambda x: x.to(torch.ones(1).cuda()), lambda x: x.type_as(torch.ones(1))),
    "wrap": (lambda x: torch.as_tensor(x, device="cuda"), lambda x: torch.asarray(x, device="cpu")),
}


@pytest.mark.parametrize("name", MOVES)
def test_a_move_copies_only_between_devices(name):
    there, back = MOVES[name]
    host = torch.zeros(2)
    device = there(host)
    before = back(device)
    there(device).add_(1)
    assert (host.tolist(), before.tolist(), device.tolist()) == ([0, 0], [0, 0], [1, 1])
    assert (host.is_cuda, before.is_cuda, device.is_cuda) == (False, False, True)


def test_results_are_where_their_inputs_are():
    x, host = torch.ones(2, 2, device="cuda"), torch.empty(2, 2, pin_memory=True)
    assert all(each.is_cuda for each in (x[0], x.half(), x * torch.tensor(2), *x.max(0)))
    assert not host.copy_(x).is_cuda and not torch.ones_like(x, device="cpu").is_cuda
    with torch.device("cuda"):
        assert torch.ones(1).is_cuda and not torch.ones(1, device="cpu").is_cuda
    layer = torch.nn.Linear(2, 2).to(device="cuda")
    with torch.autocast("cuda"):
        assert layer.weight.is_cuda and layer(x).dtype == torch.float16


@pytest.mark.parametrize("keys", [("CPU", "CUDA"), ("CUDA", "CPU")])
def test_an_operator_has_a_function_for_each_device(keys):
    with torch.library._scoped_library("emulated_twice", "DEF") as library:
        library.define("marked(Tensor x) -> Tensor")
        functions = {"CPU": lambda x: x + 1, "CUDA": lambda x: x + 2}
        for key in keys:
            library.impl("marked", functions[key], key)
        marked = torch.ops.emulated_twice.marked
        assert marked(torch.zeros(1)).item() == 1
        assert marked(torch.zeros(1, device="cuda")).item() == 2


def test_gradients_and_operators_of_the_program_see_the_device():
    @torch.library.custom_op("emulated::tripled", mutates_args=(), device_types="cuda")
    def tripled(x: torch.Tensor) -> torch.Tensor:
        assert x.is_cuda
        return x * torch.full((), 3.0, device="cuda")

    class Tripled(torch.autograd.Function):
        forward = staticmethod(lambda context, x: tripled(x))

        @staticmethod
        def backward(context, gradient):
            return tripled(gradient) + torch.zeros(1, device="cuda")

    x = torch.ones(2, device="cuda", requires_grad=True)
    Tripled.apply(x).sum().backward()
    assert x.grad.is_cuda and x.grad.tolist() == [3, 3]


def test_a_kernels_own_gradient_and_the_operators_run():
    @smalti.jit
    def doubled(X):
        X: T.Tensor((1, 2), T.float32)
        Y = T.empty((1, 2), T.float32)
        with T.Kernel(2) as bx:
            Y[0, bx] = 2 * X[0, bx]
        return Y

    doubled.backward(lambda gradient, x: gradient * torch.full((), 2.0, device="cuda"))
    x = torch.ones(1, 2, device="cuda", requires_grad=True)
    doubled(x).sum().backward()
    shares = smalti.ops.softmax(x.grad)
    assert x.grad.tolist() == [[2, 2]] and shares.tolist() == [[0.5, 0.5]] and shares.is_cuda


def test_a_repeated_call_sees_every_change_of_its_data():
    x, total = torch.ones(8, device="cuda"), torch.zeros(8, device="cuda")
    for _ in range(3):
        added(x, total)
    assert total.tolist() == [3] * 8
    for _ in range(3):
        assert added(x, total.zero_()).add_(5).tolist() == [7] * 8 and total.tolist() == [1] * 8
    x.data[7] = 4
    assert added(x, total.zero_())[7] == 8
    table = torch.tensor([x.data_ptr()], device="cuda")
    assert [gathered(table).item(), x.add_(1)[0].item(), gathered(table).item()] == [1, 2, 2]


def test_half_products_are_right_when_repeated():
    a = torch.tensor([[2048, 1, 1]], dtype=torch.float16, device="cuda")
    b = torch.ones(3, 1, dtype=torch.float16, device="cuda")
    for expected in (2050, 2050, 2050):
        product = torch.matmul(input=a, other=b)
        assert (product.item(), product.dtype, product.is_cuda) == (expected, a.dtype, True)
    assert torch.matmul(input=a, other=b.neg_()).item() == -2050


def test_times_say_that_they_are_emulated():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.stream(torch.cuda.Stream()):
        start.record()
        end.record()
    tuned = autotune(configs=[{"threads": 32}, {"threads": 64}])(added)
    kernel = tuned.compile(torch.ones(8, device="cuda"), torch.ones(8, device="cuda"))
    for time in (start.elapsed_time(end), do_bench(counted), kernel.latency):
        assert time >= 0 and f"{1e9 / (time + 1):.2f}".endswith(" [emulated]")
        assert str(round(time, 2)).endswith(" [emulated]")


def test_the_device_is_the_emulated_machine():
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    assert torch.cuda.is_available() and "emulated" in torch.cuda.get_device_name()
    assert torch.cuda.get_device_capability() == (9, 0)
    assert properties.multi_processor_count == get_num_sms() == 132


def test_seeds_repeat_the_numbers():
    def draws():
        torch.cuda.manual_seed_all(1)
        own = torch.Generator(device="cuda").manual_seed(2)
        return [torch.rand(2, device="cuda", generator=each).tolist() for each in (None, own)]

    assert draws() == draws()


def test_what_is_not_emulated_is_refused():
    with pytest.raises(tilelang.Error, match="has one device"):
        torch.ones(1).to("cuda:1")
    with pytest.raises(tilelang.Error, match="no CUDA graphs"):
        torch.cuda.CUDAGraph()
