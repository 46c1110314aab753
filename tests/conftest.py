"""Fixtures that run a test on every target that this machine has."""

import os

import pytest

from targets import HOST_TARGETS, Target, gpu_targets

os.environ.setdefault("SMALTI_VERIFY", "1")


@pytest.fixture(params=HOST_TARGETS + gpu_targets())
def target(request: pytest.FixtureRequest) -> Target:
    return Target(request.param)


@pytest.fixture(params=gpu_targets())
def gpu_target(request: pytest.FixtureRequest) -> Target:
    """Skips the test where there is no GPU."""
    return Target(request.param)


@pytest.fixture
def one_torch_thread():
    """For thousands of small operations, whose threads wait for each other on a busy machine."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
