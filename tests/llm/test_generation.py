"""Batches, the cache, sampling and streaming."""

import shutil

import numpy as np
import pytest

import smalti
from small_models import assert_logits_match, bytewise_tokenizer, random_model, tokens
from smalti.llm import _device
from smalti.llm._kernels import sampling
from smalti.llm._text import Tokenizer
from targets import Target, gpu_targets

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system') }}"
    "{% endif %}[{{ m.role }}]{{ m.content }}|{% endfor %}[assistant]"
)


def test_prompts_of_different_lengths_give_what_they_give_alone(llama):
    prompts = [tokens(130), tokens(1), tokens(64), tokens(17)]
    assert llama.generate(prompts, 8) == [llama.generate(each, 8) for each in prompts]
    for together, each in zip(llama.logits(prompts), prompts, strict=True):
        assert_logits_match(together, llama.logits(each), 1e-5)
    assert llama.logits(np.array([tokens(5), tokens(5, 1)])).shape == (2, 5, 320)


def test_a_sequence_that_stops_leaves_the_others_running(llama):
    prompts = [tokens(60), tokens(61)]
    first, second = llama.generate(prompts, 12)
    stop = next(token for token in first[1:] if token not in second)
    assert llama.generate(prompts, 12, stop_tokens=[stop]) == [first[: first.index(stop)], second]


def test_streams_take_turns_with_pages_from_one_pool(saved):
    model = smalti.llm.load(saved("llama")[1], device="cpu")
    prompts = [tokens(60), tokens(62)]
    streams = [model.stream(each, 80) for each in prompts]
    taken = [list(each) for each in zip(*zip(*streams, strict=True), strict=True)]
    size = model.cache_nbytes
    assert taken == model.generate(prompts, 80)
    abandoned = model.stream(prompts[0], 80)
    next(abandoned)
    abandoned.close()
    model.generate(prompts, 80)
    assert model.cache_nbytes == size == 6 * 64 * 2 * 2 * 32 * 4


@pytest.mark.parametrize("quantize", [None, "uint4"])
@pytest.mark.parametrize("device", ["cpu", *gpu_targets()[:1]])
def test_a_new_length_compiles_nothing(saved, device, quantize):
    model = smalti.llm.load(saved("llama")[1], quantize, device=device, chunk_tokens=256)
    operators = model._engine.network.device.operators
    before = operators.kernel_count, _device.compiled.cache_info().currsize
    for length in (1, 2, 3, 5, 8, 16, 24, 25, 48, 49, 64, 65, 200):
        model.generate(tokens(length), 2)
    assert (operators.kernel_count, _device.compiled.cache_info().currsize) == before


def draws(target, logits, temperature, top_p, count):
    picks = np.zeros((count, 4), np.int32)
    picks[:, 1] = np.arange(count)
    picks[:, 2:] = np.array([temperature, top_p], np.float32).view(np.int32)
    chosen = np.empty(count, np.int32)
    kernel = _device.compiled(target, 0, False, sampling.sample, 320, 0.0, "float32")
    Target(target).call(kernel, np.tile(np.float32(logits), (count, 1)), picks, chosen)
    return chosen


@pytest.mark.parametrize("top_p", [1.0, 0.6])
@pytest.mark.parametrize("where", ["cpu", *gpu_targets()[:1]])
def test_draws_follow_the_softmax_within_the_nucleus(where, top_p):
    logits, count = np.random.default_rng(0).normal(size=320) * 1.5, 20000
    odds = np.exp(logits / 0.8) / np.exp(logits / 0.8).sum()
    odds *= np.array([odds[odds > each].sum() < top_p for each in odds])
    wanted = odds / odds.sum() * count
    found = np.bincount(draws(where, logits, 0.8, top_p, count), minlength=320)
    assert not found[wanted == 0].any()
    assert (np.abs(found - wanted) <= 4.5 * np.sqrt(wanted) + 2).all()


def test_a_gpu_draws_what_a_cpu_draws():
    logits = np.random.default_rng(0).normal(size=320)
    wanted = draws("cpu", logits, 1.0, 0.3, 6)
    assert (draws("emulator:sm_90a", logits, 1.0, 0.3, 6) == wanted).all()
    logits[[300, 7]] = 9
    assert draws("emulator:sm_90a", logits, 0.0, 1.0, 1) == draws("cpu", logits, 0.0, 1.0, 1) == 7


def test_a_seed_repeats_a_text(llama):
    def sampled(seed):
        return llama.generate(tokens(4), 20, temperature=1.0, top_p=0.9, seed=seed)

    assert sampled(1) == sampled(1) != sampled(2)
    assert sampled(None) != sampled(None)
    assert llama.generate(tokens(4), 9, temperature=1.0, top_p=1e-9) == llama.generate(tokens(4), 9)


def test_logits_that_are_not_finite_are_an_error_and_spoil_no_later_prompt(tmp_path):
    reference = random_model("llama")
    reference.model.embed_tokens.weight.data[5] = float("nan")
    reference.save_pretrained(tmp_path)
    model = smalti.llm.load(tmp_path, device="cpu")
    wanted = model.generate([1], 2)
    with pytest.raises(smalti.Error, match="not finite"):
        model.generate([1, 2, 3, 5], 2)
    assert model.generate([1], 2) == wanted


def test_a_stream_holds_bytes_back_until_their_character_is_whole():
    tokenizer = Tokenizer(bytewise_tokenizer())
    pieces = tokenizer.pieces(tokenizer.encode("日本"), tokenizer.encode("é 語🙂!"))
    assert list(pieces) == ["é", " ", "語", "🙂", "!"]


def test_a_chat_goes_through_the_template(saved, tmp_path, capsys):
    folder = shutil.copytree(saved("llama")[1], tmp_path / "model")
    bytewise_tokenizer(chat_template=TEMPLATE).save_pretrained(folder)
    model = smalti.llm.load(folder, device="cpu", progress=True)
    assert "Loading" in capsys.readouterr().err
    chat = [{"role": "user", "content": "Hi"}]
    assert model.decode(model.encode(chat)) == "[user]Hi|[assistant]"
    assert "".join(model.stream(chat, 9)) == model.generate("[user]Hi|[assistant]", 9) != ""
    with pytest.raises(smalti.ArgumentError, match="no system"):
        model.generate([{"role": "system", "content": ""}])
    with pytest.raises(smalti.ArgumentError, match="unsafe"):
        Tokenizer(bytewise_tokenizer(chat_template="{{ messages.append(1) }}")).encode(chat)


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        ([], {}, "at least one token"),
        ([320], {}, "from 0 to 319"),
        ([0.5], {}, "token ids"),
        ("text", {}, "without a tokenizer"),
        ([1] * 250, {"max_new_tokens": 8}, "context of 256"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"top_p": 0.5}, "needs a temperature"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused(llama, prompt, options, words):
    with pytest.raises(smalti.ArgumentError, match=words):
        llama.generate(prompt, **options)


def test_a_request_that_cannot_fit_in_memory_is_refused_before_it_starts(tmp_path):
    random_model("llama", max_position_embeddings=1 << 29).save_pretrained(tmp_path)
    model = smalti.llm.load(tmp_path, device="cpu", chunk_tokens=1)
    before = model.generate([1], 3)
    with pytest.raises(smalti.ArgumentError, match=r"a cache of \d+ tokens would take 1\d.* TB"):
        model.generate([[1]] * 64, 1 << 29)
    assert model.generate([1], 3) == before
