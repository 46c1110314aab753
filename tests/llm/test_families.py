"""Each family of models against transformers."""

import copy

import pytest
import torch
import transformers

import smalti
import smalti.torch
from small_models import OPTIONS, assert_logits_match, greedy, logits_of, random_model, tokens
from smalti.llm._architecture import UNBOUNDED
from smalti.llm._config import read_config
from targets import gpu_targets


@pytest.mark.parametrize("family", OPTIONS)
def test_logits_and_greedy_text_match_in_float32(saved, family):
    reference, folder = saved(family)
    model = smalti.llm.load(folder, device="cpu", chunk_tokens=100)
    assert_logits_match(model.logits(tokens(150)), logits_of(reference, tokens(150)))
    # Decoding crosses into a new page, and out of the windows.
    assert model.generate(tokens(55), 25) == greedy(reference, tokens(55), 25)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text", "qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("weights", [None, "uint4"])
def test_a_cpu_replays_decoding_as_it_would_run_it(saved, tmp_path, family, weights):
    folder = saved(family)[1]
    if weights:
        smalti.llm.convert(folder, tmp_path, weights, group_size=32)
        folder = tmp_path
    replaying, eager = (
        smalti.llm.load(folder, device="cpu", cuda_graphs=each) for each in (True, False)
    )
    sampled = {"temperature": 1.0, "top_p": 0.8, "seed": 0}
    # The cache grows between the calls, and a sequence of the second enters a new page.
    for prompts in tokens(5), [tokens(length) for length in (3, 120, 40)]:
        assert replaying.generate(prompts, 20, **sampled) == eager.generate(prompts, 20, **sampled)
    assert replaying._engine._graphs
    assert not eager._engine._graphs


def test_every_projection_may_have_a_bias(tmp_path):
    reference = random_model("llama", attention_bias=True, mlp_bias=True, hidden_act="gelu")
    reference.save_pretrained(tmp_path)
    found = smalti.llm.load(tmp_path, device="cpu").logits(tokens(9))
    assert_logits_match(found, logits_of(reference, tokens(9)))


def test_gemma_3_with_a_vision_tower_gives_its_text_model(tmp_path):
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "image_size", "patch_size"], 16)
    vision = {**sizes, "num_hidden_layers": 1, "num_attention_heads": 1}
    reference = random_model("gemma3_text")
    config = transformers.Gemma3Config(
        text_config=reference.config, vision_config=vision, mm_tokens_per_image=1
    )
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(reference.model.state_dict())
    whole.save_pretrained(tmp_path)
    found = smalti.llm.load(tmp_path, device="cpu").logits(tokens(30))
    assert_logits_match(found, logits_of(reference, tokens(30)))


OLD_SIZES = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 7}
OLD_SIZES |= {"num_attention_heads": 4, "vocab_size": 8, "max_position_embeddings": 512}
YARN = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    "stated",
    [
        {
            "model_type": "gemma3_text",
            "sliding_window_pattern": 3,
            "sliding_window": 9,
            "rope_local_base_freq": 50.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 1},
        {"model_type": "qwen2", "rope_theta": 1e6, "rope_scaling": YARN},
        {
            "model_type": "llama",
            "rope_scaling": {**YARN, "beta_fast": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5},
        },
    ],
    ids=lambda stated: stated["model_type"],
)
def test_older_and_sparser_configurations_mean_what_they_do_to_transformers(stated):
    stated = {**OLD_SIZES, "num_key_value_heads": 2, **stated}
    ours = read_config(stated, ())
    theirs = transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(**copy.deepcopy(stated))
    )
    for number, layer in enumerate(theirs.layers):
        assert ours.windows[number] == (
            getattr(layer.self_attn, "sliding_window", None) or UNBOUNDED
        )
        kind = f"{layer.self_attn.layer_type}_" if ours.is_gemma else ""
        frequencies, gain, _ = ours.rotations[ours.rotation_of(number)]
        assert frequencies == pytest.approx(
            getattr(theirs.rotary_emb, f"{kind}inv_freq").tolist(), 1e-5
        )
        assert gain == pytest.approx(getattr(theirs.rotary_emb, f"{kind}attention_scaling"))


def check_gpu_programs(reference, model, tolerance):
    prompts = [tokens(70), tokens(3), tokens(20)]
    for found, ids in zip(model.logits(prompts), prompts, strict=True):
        assert_logits_match(found, logits_of(reference, ids), tolerance)
    for made, ids in zip(model.generate(prompts, 4), prompts, strict=True):
        wanted = logits_of(reference, ids + made)[len(ids) - 1 : -1]
        assert (wanted.max(1) - wanted[range(4), made] <= 5 * tolerance * wanted.std()).all()


@pytest.mark.parametrize("family", ["gemma2", "qwen3_moe"])
def test_the_programs_of_a_gpu_match_in_the_emulator(saved, monkeypatch, family):
    monkeypatch.setenv("SMALTI_TARGET", "emulator:sm_90a")
    reference, folder = saved(family)
    check_gpu_programs(reference, smalti.llm.load(folder, dtype="float16", chunk_tokens=32), 5e-3)


@pytest.mark.skipif(not gpu_targets(), reason="needs a GPU")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 5e-3), ("float32", 1e-4)])
@pytest.mark.parametrize("family", OPTIONS)
def test_each_family_matches_on_a_gpu(saved, family, dtype, tolerance):
    reference, folder = saved(family)
    model = smalti.llm.load(folder, device="cuda", dtype=dtype, chunk_tokens=64)
    check_gpu_programs(reference, model, tolerance)
    eager = smalti.llm.load(folder, device="cuda", dtype=dtype, chunk_tokens=64, cuda_graphs=False)
    sampled = {"temperature": 1.0, "top_p": 0.8, "seed": 0}
    assert model.generate(tokens(50), 30, **sampled) == eager.generate(tokens(50), 30, **sampled)


@pytest.mark.skipif(not gpu_targets(), reason="needs a GPU")
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "qwen3_moe", "mixtral", "gpt_oss"])
def test_each_quantised_family_matches_on_a_gpu(saved, tmp_path, family):
    smalti.llm.convert(saved(family)[1], tmp_path, "uint4", group_size=32)
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="eager"
    )
    model = smalti.llm.load(tmp_path, device="cuda", dtype="float16", chunk_tokens=64)
    check_gpu_programs(smalti.torch.dequantize_(reference), model, 5e-3)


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
