"""A GPU's step of one token has kernels of its own, and starts before the last token is back."""

import numpy as np
import pytest

import smalti
from small_models import random_model
from targets import gpu_targets

PROMPT = [5, 17, 300, 44]


@pytest.fixture(params=["emulator:sm_90a", *gpu_targets()[:1]])
def on_gpu(request, monkeypatch):
    return lambda: monkeypatch.setenv("SMALTI_TARGET", request.param)


def folder_of(family, path):
    sizes = {"head_dim": 32, "hidden_size": 128} if family in ("llama", "qwen2") else {}
    random_model(family, **sizes).save_pretrained(path)
    return path


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("qwen2", "uint4"), ("gemma2", "int3"), ("qwen3_moe", "int8"), ("gpt_oss", "mxfp4")],
)
def test_tokens_one_by_one_give_the_logits_of_a_cpu(tmp_path, on_gpu, family, dtype):
    options = {"quantize": dtype, "group_size": 32}
    wanted = smalti.llm.load(folder_of(family, tmp_path), device="cpu", **options).logits(PROMPT)
    on_gpu()
    model = smalti.llm.load(tmp_path, dtype="float16", chunk_tokens=1, **options)
    assert all(model._engine.network.lone_layers)
    assert np.abs(model.logits(PROMPT) - wanted).max() < 0.02 * wanted.std()


def test_steps_that_run_ahead_choose_what_a_cpu_does(saved, on_gpu):
    folder, prompts = saved("llama")[1], [PROMPT, [9], [200, 3]]
    drawn = {"temperature": 1.0, "seed": 0}

    def use(model):
        free = model.generate(prompts, 5, **drawn)
        # One sequence stops while the next step is under way, and another stream cuts in.
        cut = model.generate(prompts, 5, stop_tokens=[free[1][2]], **drawn)
        first, second = (model.stream(each, 5) for each in prompts[:2])
        return free, cut, [next(first), next(first), *zip(second, first, strict=False)]

    wanted = use(smalti.llm.load(folder, device="cpu"))
    assert len(wanted[1][1]) <= 2 < len(wanted[1][0])
    on_gpu()
    assert use(smalti.llm.load(folder, dtype="float32", chunk_tokens=8)) == wanted
