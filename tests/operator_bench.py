"""Tensors for the operators' tests, and how their results are compared."""

import numpy as np
import torch

from targets import Target

TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "float16": 3e-3, "bfloat16": 2e-2}


class Bench:
    """Makes tensors where the target wants them."""

    def __init__(self, target: Target) -> None:
        self.device = target.device
        self.is_native = target == "cpu" or self.device == "cuda"
        self.generator = torch.Generator().manual_seed(0)

    def random(self, *shape: int, dtype: str = "float16") -> torch.Tensor:
        values = torch.randn(shape, generator=self.generator, dtype=torch.float64)
        return (values * (30 if dtype == "int8" else 1)).to(self.device, getattr(torch, dtype))


def wide(tensor: torch.Tensor) -> np.ndarray:
    return tensor.cpu().double().numpy()


def assert_close(found: torch.Tensor, expected: np.ndarray) -> None:
    assert found.shape == expected.shape
    tolerance = TOLERANCES.get(str(found.dtype).removeprefix("torch."), 0)
    scale = np.abs(np.nan_to_num(expected)).max(initial=0)
    np.testing.assert_allclose(wide(found), expected, rtol=0, atol=tolerance * scale)
