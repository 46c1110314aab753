"""GGUF files, against the gguf library's own dequantisation and transformers."""

import json

import gguf
import numpy as np
import pytest
import tokenizers

import smalti
from benchmarks.llm.gguf_files import random_blocks, write_gguf
from small_models import OPTIONS, assert_logits_match, logits_of, random_model, tokens
from smalti.llm._device import Device
from smalti.llm._gguf import block_matrix
from smalti.llm._gguf_blocks import READERS
from smalti.llm._gguf_vocabulary import stops_of, tokenizer_of
from smalti.llm._projection import Packed
from targets import gpu_targets

Kind = gguf.GGMLQuantizationType


def read(name, rows, columns):
    blocks = random_blocks(Kind[name], rows, columns)
    parts = block_matrix(name, blocks, gguf.GGML_QUANT_SIZES[Kind[name]][1])
    return parts, gguf.dequantize(blocks, Kind[name])


@pytest.mark.parametrize("name", READERS)
def test_blocks_have_exactly_the_librarys_values(name):
    parts, values = read(name, 5, 768)
    assert (parts.dequantize() == values).all()
    assert (parts[1:3].take_columns(96, 512).dequantize() == values[1:3, 96:512]).all()


@pytest.mark.parametrize("name", ["Q2_K", "Q5_K", "Q6_K"])
@pytest.mark.parametrize(
    ("where", "rows"),
    [("cpu", 1), ("cpu", 5), ("cpu", 60), ("emulator:sm_90a", 3)]
    + [(each, rows) for each in gpu_targets()[:1] for rows in (1, 300)],
)
def test_the_product_takes_scales_of_two_levels(where, rows, name, monkeypatch):
    monkeypatch.setenv("SMALTI_TARGET", where)
    device = Device(None, "float32" if where == "cpu" else "float16", None)
    parts, values = read(name, 40, 512)
    x = np.random.default_rng(0).normal(size=(rows, 512)).astype(device.dtype)
    found = device.download(Packed(device, parts, None)(device.upload(x))).astype(np.float32)
    assert_logits_match(found, x @ values.astype(float).T, 2e-6 if where == "cpu" else 1e-3)


#: What a file has no field for.
PLAIN = {
    "qwen2": {"use_sliding_window": False},
    "gemma2": {"query_pre_attn_scalar": 32},
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": []},
    "gemma3_text": {
        "num_hidden_layers": 6,
        "layer_types": None,
        "rope_parameters": None,
        "query_pre_attn_scalar": 32,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
}


@pytest.mark.parametrize("family", sorted(OPTIONS.keys() - {"mistral", "gpt_oss"}))
def test_each_family_is_read(tmp_path, family):
    reference = random_model(family, **PLAIN.get(family, {}))
    model = smalti.llm.load(write_gguf(tmp_path / "model.gguf", reference), device="cpu")
    assert_logits_match(model.logits(tokens(70)), logits_of(reference, tokens(70)))


def test_the_parts_of_a_file_are_read_together(tmp_path):
    reference = random_model("llama")
    write_gguf(tmp_path / "model.gguf", reference, split_max_tensors=9)
    first, second, third = sorted(tmp_path.iterdir())
    assert_logits_match(
        smalti.llm.load(second, device="cpu").logits([1, 2]), logits_of(reference, [1, 2])
    )
    with pytest.raises(
        smalti.ArgumentError, match=r"part 3 of 3, so its name must end in -00003-of"
    ):
        smalti.llm.load(third.rename(tmp_path / "model.gguf"))
    with pytest.raises(smalti.ArgumentError, match=f"{third.name} is not in the folder"):
        smalti.llm.load(first)


def test_a_file_may_mix_formats_and_quantise_its_embeddings(tmp_path):
    reference = random_model(
        "llama", hidden_size=256, intermediate_size=256, tie_word_embeddings=True
    )
    path = tmp_path / "model.gguf"
    write_gguf(path, reference, lambda name: Kind.Q6_K if "attn_v" in name else Kind.Q5_K)
    model = smalti.llm.load(path, device="cpu", chunk_tokens=9)
    assert_logits_match(model.logits(tokens(20)), logits_of(reference, tokens(20)))


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda writer: writer.add_expert_shared_count(8), "expert_shared_count"),
        (lambda writer: writer.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE), "longrope"),
        (lambda writer: writer.add_string("general.architecture", "rwkv6"), "rwkv6.*SmaltiConfig"),
        (lambda writer: writer.add_tokenizer_model("bert"), "bert"),
    ],
)
def test_what_is_unknown_is_refused_by_name(tmp_path, edit, words):
    path = write_gguf(tmp_path / "model.gguf", random_model("llama"), edit=edit)
    with pytest.raises(smalti.ArgumentError, match=words):
        smalti.llm.load(path)


def test_an_unknown_block_is_refused_by_name(tmp_path):
    model = random_model("llama", hidden_size=256, intermediate_size=256)
    path = write_gguf(
        tmp_path / "model.gguf", model, lambda name: Kind.IQ4_XS if "attn_q" in name else None
    )
    with pytest.raises(smalti.ArgumentError, match=r"attn_q: it is IQ4_XS"):
        smalti.llm.load(path, device="cpu")


@pytest.mark.parametrize("kept", [6, 200, 1500, -1000])
def test_a_truncated_file_is_refused(tmp_path, kept):
    path = write_gguf(tmp_path / "model.gguf", random_model("llama"))
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(
        smalti.ArgumentError, match=r"model\.gguf cannot be loaded: it is truncated"
    ):
        smalti.llm.load(path)


@pytest.mark.parametrize("values", [["a", "b"], [1, 2]])
def test_an_array_with_a_damaged_length_is_refused(tmp_path, values):
    path = tmp_path / "model.gguf"
    write_gguf(
        path, random_model("llama"), edit=lambda writer: writer.add_array("some.list", values)
    )
    data = bytearray(path.read_bytes())
    data[data.index(b"some.list") + len("some.list") + 8 + 5] = 1
    path.write_bytes(data)
    with pytest.raises(smalti.ArgumentError, match="truncated"):
        smalti.llm.load(path)


def fields(**values):
    return {f"tokenizer.ggml.{name}": value for name, value in values.items()}


def test_a_bytewise_vocabulary_cuts_text_as_its_source_does():
    text = "It's 1984, isn't it?  Naïve cafés sell 1984 teas.\n<|im_end|> it"
    source = tokenizers.ByteLevelBPETokenizer()
    source.train_from_iterator([text], 300, special_tokens=["<|im_end|>"], show_progress=False)
    model = json.loads(source.to_str())["model"]
    known = fields(
        model="gpt2",
        pre="gpt-2",
        tokens=sorted(model["vocab"], key=model["vocab"].get),
        merges=[" ".join(pair) for pair in model["merges"]],
        token_type=[3] + [1] * (len(model["vocab"]) - 1),
    )
    assert tokenizer_of(known).encode(text) == source.encode(text).ids
    assert stops_of(known) == {0}


def words_as_tokens(pre, *words, **more):
    """A vocabulary of bytes and of those words, in which any two tokens that make one merge."""
    tokens = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()) + list(words)
    pairs = [(word[:cut], word[cut:]) for word in words for cut in range(1, len(word))]
    merges = [" ".join(pair) for pair in pairs if set(pair) <= set(tokens)]
    kinds = [3 if len(token) > 4 else 1 for token in tokens]
    known = fields(model="gpt2", pre=pre, tokens=tokens, merges=merges, token_type=kinds, **more)
    return tokens, known


@pytest.mark.parametrize(
    ("pre", "wanted"),
    [
        ("llama-bpe", "<BOS> aB 12 . / Ċ xyz"),
        ("tekken", "<BOS> a B 1 2 . / Ċ xyz"),
        ("qwen2", "aB 1 2 . / Ċ x y z"),
        ("deepseek-r1-qwen", "aB 1 2 . / Ċ x y z"),
    ],
)
def test_each_pre_tokenizer_cuts_words_in_its_own_way(pre, wanted):
    tokens, known = words_as_tokens(pre, "<BOS>", "aB", "12", "xyz", bos_token_id=256)
    found = [tokens[each] for each in tokenizer_of(known).encode("aB12./\nxyz")]
    assert found == wanted.split()


def test_a_chat_keeps_control_tokens_whole_and_gets_no_second_bos():
    user = "<\uff5cUser\uff5c>"
    tokens, known = words_as_tokens("tekken", "<BOS>", user, bos_token_id=256)
    known["tokenizer.chat_template"] = "{{ bos_token }}" + user + "{{ messages[0].content }}"
    found = tokenizer_of(known).encode([{"role": "user", "content": "a"}])
    assert [tokens[each] for each in found] == ["<BOS>", user, "a"]


def test_tokens_that_end_a_text_stop_it_without_being_named():
    ends = ["<|end_of_text|>", "<|eom_id|>", "<|endoftext|>", "<|eot_id|>"]
    known = fields(tokens=["a", "<|im_start|>", "</s>", *ends], eos_token_id=2)
    assert stops_of(known) == {2, 3, 4, 5, 6}


def test_pieces_are_joined_by_their_scores():
    pieces = ["<unk>", "<s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc", "▁a"]
    tokenizer = tokenizer_of(
        fields(
            model="llama",
            tokens=pieces,
            scores=[0] * 8 + [-3, -1, -2],
            token_type=[2, 3, 6, 6] + [1] * 7,
            bos_token_id=1,
        )
    )
    ids = tokenizer.encode("abcé")
    assert [pieces[each] for each in ids] == ["<s>", "▁a", "bc", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(ids) == "abcé"
