import pytest

import smalti
from operator_bench import Bench
from targets import Target


@pytest.fixture
def bench(target: Target, monkeypatch: pytest.MonkeyPatch) -> Bench:
    monkeypatch.setenv("SMALTI_TARGET", target)
    return Bench(target)


@pytest.fixture
def impose():
    yield smalti._core.Operators.impose_tiles
    smalti._core.Operators.impose_tiles([])


@pytest.fixture
def cpu(monkeypatch: pytest.MonkeyPatch) -> Bench:
    monkeypatch.delenv("SMALTI_TARGET", raising=False)
    return Bench(Target("cpu"))
