import pytest

from operator_bench import Bench
from targets import Target


@pytest.fixture
def bench(target: Target, monkeypatch: pytest.MonkeyPatch) -> Bench:
    monkeypatch.setenv("SMALTI_TARGET", target)
    return Bench(target)


@pytest.fixture
def cpu(monkeypatch: pytest.MonkeyPatch) -> Bench:
    monkeypatch.delenv("SMALTI_TARGET", raising=False)
    return Bench(Target("cpu"))
