"""Real `vllm serve` and `vllm.LLM`, against transformers with the dequantised weights.

These need vLLM, and Smalti installed beside it so that vLLM finds the plug-in.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import smalti
import smalti.torch
from small_models import SIZES, YARN, bytewise_tokenizer, logits_of, random_model, tokens

vllm = pytest.importorskip("vllm")

from vllm.platforms import current_platform  # noqa: E402

ON_CPU = current_platform.is_cpu()
#: No multiple of 64, so vLLM pads the head.
VOCABULARY = 330
NEW_TOKENS = 4
PROMPTS = [tokens(1), tokens(9), tokens(40)]
SETTINGS = {
    "dtype": "float32" if ON_CPU else "float16",
    "max_model_len": 64,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 64,
    "max_logprobs": VOCABULARY,
    "kv_cache_memory_bytes": 1 << 24,
    "gpu_memory_utilization": 0.1,
}
#: vLLM's attention takes no smaller heads, and its gpt-oss has a fixed limit.
CHANGES = {
    "gpt2": {"n_head": 2},
    "gpt_oss": {
        "head_dim": 32,
        "swiglu_limit": 7.0,
        "rope_parameters": {**YARN, "truncate": False, "beta_fast": 32.0, "beta_slow": 1.0},
    },
    "qwen2": {"head_dim": 32, "use_sliding_window": False},
    "qwen3_moe": {"head_dim": 32, "num_experts": 6, "moe_intermediate_size": 96},
}


@pytest.fixture(autouse=True)
def local_processes(monkeypatch):
    for name, value in {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "SMALTI_NUM_THREADS": "1",
    }.items():
        monkeypatch.setenv(name, value)


def model_of(family, **changes):
    own = CHANGES.get(family, {"head_dim": 32})
    return random_model(family, vocab_size=VOCABULARY, **{**own, **changes})


def save(model, folder):
    model.save_pretrained(folder)
    bytewise_tokenizer().save_pretrained(folder)
    return folder


def converted(tmp_path, model, *arguments, **options):
    smalti.llm.convert(save(model, tmp_path / "floats"), tmp_path / "model", *arguments, **options)
    return tmp_path / "model"


def reference_for(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    return smalti.torch.dequantize_(model)


def assert_steps_match(reference, prompt, made, steps):
    """Each step has the logarithm of every token's probability."""
    logits = torch.from_numpy(logits_of(reference, prompt + made[:-1])[len(prompt) - 1 :])
    found = np.array([[step[token] for token in range(VOCABULARY)] for step in steps])
    assert len(found) == NEW_TOKENS
    np.testing.assert_allclose(found, logits.log_softmax(-1), atol=1e-3 if ON_CPU else 0.1)


@contextlib.contextmanager
def engine(folder, **options):
    llm = vllm.LLM(str(folder), **{**SETTINGS, "enforce_eager": True, **options})
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        vllm.distributed.cleanup_dist_env_and_memory()


def assert_generates_as(reference, llm, **options):
    sampling = vllm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=VOCABULARY)
    results = llm.generate([{"prompt_token_ids": each} for each in PROMPTS], sampling, **options)
    for prompt, result in zip(PROMPTS, results, strict=True):
        [output] = result.outputs
        steps = [{token: each.logprob for token, each in step.items()} for step in output.logprobs]
        assert_steps_match(reference, prompt, list(output.token_ids), steps)


def dequantised(caplog):
    return [each.args[0] for each in caplog.records if "is dequantised" in str(each.msg)]


@pytest.mark.parametrize(
    "family",
    ["llama", "qwen2", "qwen3", "qwen3_moe", "mixtral", "gemma2", "gemma3_text", "gpt_oss", "gpt2"],
)
def test_a_converted_folder_runs_and_stays_quantised(tmp_path, caplog, family):
    folder = converted(tmp_path, model_of(family), "uint3", group_size=32)
    reference = reference_for(folder)
    if family == "gemma2":
        reference.lm_head.weight = reference.model.embed_tokens.weight
    with engine(folder) as llm:
        assert_generates_as(reference, llm)
    assert dequantised(caplog) == (["lm_head.weight"] if family == "gpt_oss" else [])


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"dtype": "nvfp4", "skip": ["k_proj", "layers.1.mlp.*", "lm_head"]}),
        ("gemma3_text", {"dtype": "int8", "sparsity": "2:4"}),
        ("qwen3_moe", {"bits": 3.5, "calibration": [tokens(64, seed) for seed in range(4)]}),
        ("mixtral", {"dtype": "mxfp4", "skip": ["experts.down_proj", "lm_head"]}),
    ],
    ids=["skipped", "sparse and tied", "mixed", "some experts in floats"],
)
def test_a_folder_of_transformers_runs(tmp_path, family, options):
    config = smalti.torch.SmaltiConfig(**options)
    floats = save(model_of(family), tmp_path / "floats")
    model = transformers.AutoModelForCausalLM.from_pretrained(floats, quantization_config=config)
    folder = save(model, tmp_path / "model")
    with engine(folder) as llm:
        assert_generates_as(reference_for(folder), llm)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("phi3", {"hidden_size": 128}),
        ("qwen2_moe", {"num_experts": 4, "shared_expert_intermediate_size": 64}),
        ("glm4_moe", {"n_routed_experts": 4, "first_k_dense_replace": 1}),
    ],
    ids=["joined in the checkpoint", "a shared expert", "a loader of its own"],
)
def test_a_family_that_only_transformers_can_quantise_runs(tmp_path, caplog, family, options):
    sizes = {**SIZES, "vocab_size": VOCABULARY, "head_dim": 32, "initializer_range": 0.15}
    experts = {"moe_intermediate_size": 32, "num_experts_per_tok": 2} if "moe" in family else {}
    config = transformers.AutoConfig.for_model(family, **{**sizes, **experts, **options})
    torch.manual_seed(0)
    model = smalti.torch.quantize_(transformers.AutoModelForCausalLM.from_config(config), "uint4")
    with engine(save(model, tmp_path)) as llm:
        assert_generates_as(reference_for(tmp_path), llm)
    assert [name for name in dequantised(caplog) if "proj" in name] == []


def test_a_lora_adapter_adds_to_quantised_layers(tmp_path):
    peft = pytest.importorskip("peft")
    folder = converted(tmp_path, model_of("qwen3"), "uint4")
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    reference = peft.get_peft_model(reference_for(folder), config)
    reference.save_pretrained(tmp_path / "adapter")
    request = vllm.lora.request.LoRARequest("adapter", 1, str(tmp_path / "adapter"))
    with engine(folder, enable_lora=True) as llm:
        assert_generates_as(reference, llm, lora_request=request)


def test_other_formats_in_the_same_folder_take_another_compiled_graph(tmp_path):
    """vLLM finds a graph by the configuration alone, and `bits` leaves no trace in that."""
    folder = converted(tmp_path, model_of("llama"), "uint4")
    other = converted(tmp_path / "other", model_of("llama"), "int4")

    def key():
        with engine(folder) as llm:
            return json.dumps(llm.llm_engine.vllm_config.compile_factors(), default=str)

    first = key()
    assert key() == first
    (other / "model.safetensors").replace(folder / "model.safetensors")
    assert key() != first


def test_a_missing_weight_is_refused(tmp_path):
    folder = converted(tmp_path, model_of("llama"), "uint4")
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    del tensors["model.layers.1.self_attn.k_proj.weight"]
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(smalti.ArgumentError, match=r"no values for 64 .*layers.1"), engine(folder):
        pass


def test_a_head_that_vllm_would_ignore_is_refused(tmp_path):
    folder = converted(tmp_path, model_of("gemma2", tie_word_embeddings=False), "uint4")
    with pytest.raises(smalti.ArgumentError, match="not its embeddings"), engine(folder):
        pass


def test_a_model_of_floats_is_refused(tmp_path):
    folder = save(model_of("llama"), tmp_path)
    with pytest.raises(Exception, match="smalti quantize"), engine(folder, quantization="smalti"):
        pass


def test_other_weights_than_the_folders_are_refused(tmp_path):
    folder = converted(tmp_path, model_of("llama"), "uint4")
    with pytest.raises(smalti.Error, match="load-format"), engine(folder, load_format="dummy"):
        pass
    with engine(folder) as llm, pytest.raises(ValueError, match="no module or parameter"):
        llm.collective_rpc("reload_weights")


def test_llama_4_is_refused():
    from smalti._vllm.config import SmaltiVllmConfig

    with pytest.raises(smalti.ArgumentError, match="Llama 4"):
        SmaltiVllmConfig({}).maybe_update_config("folder", hf_config=transformers.Llama4Config())


@contextlib.contextmanager
def server(folder, *options):
    """Gives a function that posts to it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, *settings, *options]
    environment = {**os.environ, "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    process = subprocess.Popen(
        [*command, "--host=127.0.0.1", f"--port={port}"], env=environment, start_new_session=True
    )

    def post(path, body):
        headers = {"Content-Type": "application/json"}
        data = json.dumps(body).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, headers)
        with urllib.request.urlopen(request, timeout=600) as answer:
            return json.load(answer)

    try:
        while True:
            assert process.poll() is None, "the server stopped"
            with contextlib.suppress(OSError):
                post("/tokenize", {"prompt": "a"})
                break
            time.sleep(1)
        yield post
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        process.wait()


@pytest.mark.skipif(not ON_CPU and torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("qwen3_moe", {"num_key_value_heads": 1}, ["-tp=2"]),
        ("gpt_oss", {}, ["-tp=2", "--enforce-eager"]),
        ("mixtral", {}, ["-tp=2", "--enable-expert-parallel", "--enforce-eager"]),
        ("llama", {}, ["-pp=2", "--enforce-eager"]),
    ],
    ids=["tensors, compiled", "tensors, with biases", "experts", "pipeline"],
)
def test_two_processes_serve_a_folder(tmp_path, family, changes, options):
    """Their shares of 96 columns cut a group of scales in two."""
    folder = converted(tmp_path, model_of(family, **changes), "uint4", group_size=32)
    sampling = {"temperature": 0, "max_tokens": NEW_TOKENS, "logprobs": VOCABULARY}
    with server(folder, "--return-tokens-as-token-ids", *options) as post:
        choices = post("/v1/completions", {"prompt": PROMPTS, **sampling})["choices"]

    def number(token):
        return int(token.removeprefix("token_id:"))

    reference = reference_for(folder)
    for prompt, choice in zip(PROMPTS, choices, strict=True):
        told = choice["logprobs"]
        steps = [{number(token): p for token, p in step.items()} for step in told["top_logprobs"]]
        assert_steps_match(reference, prompt, [*map(number, told["tokens"])], steps)
