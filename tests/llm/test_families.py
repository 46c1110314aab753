"""Each family of models against transformers."""

import pytest
import torch
import transformers

import smalti
from small_models import OPTIONS, assert_logits_match, greedy, logits_of, random_model, tokens
from targets import gpu_targets


@pytest.mark.parametrize("family", OPTIONS)
def test_logits_and_greedy_text_match_in_float32(saved, family):
    reference, folder = saved(family)
    model = smalti.llm.load(folder, device="cpu", chunk_tokens=100)
    assert_logits_match(model.logits(tokens(150)), logits_of(reference, tokens(150)))
    # Decoding crosses into a new page, and out of the windows.
    assert model.generate(tokens(55), 25) == greedy(reference, tokens(55), 25)


def test_every_projection_may_have_a_bias(tmp_path):
    reference = random_model("llama", attention_bias=True, mlp_bias=True, hidden_act="gelu")
    reference.save_pretrained(tmp_path)
    found = smalti.llm.load(tmp_path, device="cpu").logits(tokens(9))
    assert_logits_match(found, logits_of(reference, tokens(9)))


def check_gpu_programs(reference, model, tolerance):
    prompts = [tokens(70), tokens(3), tokens(20)]
    for found, ids in zip(model.logits(prompts), prompts, strict=True):
        assert_logits_match(found, logits_of(reference, ids), tolerance)
    for made, ids in zip(model.generate(prompts, 4), prompts, strict=True):
        wanted = logits_of(reference, ids + made)[len(ids) - 1 : -1]
        assert (wanted.max(1) - wanted[range(4), made] <= 5 * tolerance * wanted.std()).all()


def test_the_programs_of_a_gpu_match_in_the_emulator(saved, monkeypatch):
    monkeypatch.setenv("SMALTI_TARGET", "emulator:sm_90a")
    reference, folder = saved("gemma2")
    check_gpu_programs(reference, smalti.llm.load(folder, dtype="float16", chunk_tokens=32), 5e-3)


@pytest.mark.skipif(not gpu_targets(), reason="needs a GPU")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 5e-3), ("float32", 1e-4)])
@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma2", "gpt2"])
def test_each_family_matches_on_a_gpu(saved, family, dtype, tolerance):
    reference, folder = saved(family)
    model = smalti.llm.load(folder, device="cuda", dtype=dtype, chunk_tokens=64)
    check_gpu_programs(reference, model, tolerance)
    eager = smalti.llm.load(folder, device="cuda", dtype=dtype, chunk_tokens=64, cuda_graphs=False)
    sampled = {"temperature": 1.0, "top_p": 0.8, "seed": 0}
    assert model.generate(tokens(50), 30, **sampled) == eager.generate(tokens(50), 30, **sampled)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_weights_give_the_same_logits_and_text(name):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"the hub does not serve {name}: {error}")
    model = smalti.llm.load(name, device="cpu", chunk_tokens=16)
    text = "In 1969, two astronauts walked on the Moon. Café owners"
    ids = tokenizer(text).input_ids
    assert model.encode(text) == ids
    assert_logits_match(model.logits(ids), logits_of(reference, ids), 2e-5)
    assert model.generate(text, 12) == tokenizer.decode(greedy(reference, ids, 12))
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": "Name a colour."}]
        wanted = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        assert model.encode(chat) == wanted
