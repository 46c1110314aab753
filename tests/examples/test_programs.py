"""The example programs, with the tile sizes that they give for each device."""

import pytest
import torch

import smalti
from examples import flash_attention, gemm
from examples.demo import tiles_for
from targets import Target


def test_gemm_matches_pytorch(target: Target) -> None:
    tiles = tiles_for(gemm, target)
    program = gemm.gemm(136, 72, 200, relu=True, **tiles)
    a, b = (torch.randn(shape, device=target.device).half() for shape in ((136, 200), (200, 72)))
    found = smalti.compile(program, out_idx=[2], target=target)(a, b)
    torch.testing.assert_close(found.float(), (a.float() @ b.float()).relu(), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("causal", [False, True])
def test_flash_attention_matches_pytorch(target: Target, causal: bool) -> None:
    tiles = tiles_for(flash_attention, target)
    shape = (1, 1, 150, 64)
    program = flash_attention.flash_attention(*shape, causal=causal, **tiles)
    options = flash_attention.APPROXIMATE_EXP
    kernel = smalti.compile(program, out_idx=[3], target=target, pass_configs=options)
    inputs = torch.randn(3, *shape, device=target.device).half()
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs.float(), is_causal=causal)
    torch.testing.assert_close(kernel(*inputs).float(), expected, atol=3e-3, rtol=1e-3)
