"""Safetensors in each packing, against what its maker specifies, and files that are refused."""

import json
import re
import shutil

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

import smalti
import smalti.torch
from small_models import assert_logits_match, logits_of, random_model, tokens
from smalti.llm._folder import Folder

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def words_of(codes, bits):
    """Each row as one long number, first code lowest, cut into int32."""
    numbers = [sum(int(code) << bits * i for i, code in enumerate(row)) for row in codes]
    size = codes.shape[1] * bits // 8
    return np.array([np.frombuffer(each.to_bytes(size, "little"), "<i4") for each in numbers])


def grouped(rng, shape, bits, group):
    groups = 1 if group == -1 else -(-shape[1] // group)
    scales = (rng.uniform(0.1, 0.5, (groups, shape[0])) / 2**bits).astype(np.float16)
    return rng.integers(2**bits, size=shape), rng.integers(2**bits, size=scales.shape), scales


def gptq(rng, shape, bits, group_size, desc_act=False, format="gptq", **_):
    codes, zeros, scales = grouped(rng, shape, bits, group_size)
    groups = np.arange(shape[1]) // (shape[1] if group_size == -1 else group_size)
    groups = rng.permutation(groups) if desc_act else groups
    stored = words_of((zeros - (format == "gptq" and bits == 3)) % 2**bits, bits)
    if format == "gptq" and bits != 3:
        stored -= words_of(np.ones_like(zeros), bits)
    tensors = {"qweight": words_of(codes, bits).T, "qzeros": stored}
    values = (codes - zeros[groups].T) * scales[groups].T.astype(float)
    return {**tensors, "scales": scales, "g_idx": groups.astype(np.int32)}, values


def awq(rng, shape, bits, group_size, **_):
    codes, zeros, scales = grouped(rng, shape, bits, group_size)
    order = np.arange(shape[0]).reshape(-1, 8)[:, AWQ_ORDER].ravel()
    tensors = {"qweight": words_of(codes.T[:, order], 4), "qzeros": words_of(zeros[:, order], 4)}
    groups = np.arange(shape[1]) // group_size
    return {**tensors, "scales": scales}, (codes - zeros[groups].T) * scales[groups].T.astype(float)


def mxfp4(rng, shape, **_):
    codes = rng.integers(16, size=shape, dtype=np.uint8)
    exponents = rng.integers(120, 124, (shape[0], shape[1] // 32), dtype=np.uint8)
    scales = exponents.view(ml_dtypes.float8_e8m0fnu).astype(float).repeat(32, axis=1)
    tensors = {"weight_packed": codes[:, ::2] | codes[:, 1::2] << 4, "weight_scale": exponents}
    return tensors, codes.view(ml_dtypes.float4_e2m1fn).astype(float) * scales


def in_blocks(rng, shape, block, size):
    """Random scales, and each element's."""
    scales = rng.uniform(size / 2, size, [-(-a // b) for a, b in zip(shape, block, strict=True)])
    scales = scales.astype(np.float16)
    return scales, np.kron(scales.astype(float), np.ones(block))[: shape[0], : shape[1]]


def fp8(rng, shape, weight_block_size=None, **_):
    codes = rng.normal(size=shape).astype(ml_dtypes.float8_e4m3fn)
    scales, spread = in_blocks(rng, shape, weight_block_size or shape, 0.2)
    tensors = {"weight_scale_inv": scales}
    if not weight_block_size:
        tensors = {"weight_scale": scales.ravel(), "input_scale": scales.ravel()}
    return {"weight": codes, **tensors}, codes.astype(float) * spread


def integers(rng, shape, format, config_groups, **_):
    stated = config_groups["group_0"]["weights"]
    bits, half = stated["num_bits"], 1 << stated["num_bits"] - 1
    scales, spread = in_blocks(rng, shape, (1, stated.get("group_size", shape[1])), 0.2 / half)
    codes, zeros = rng.integers(-half, half, shape), rng.integers(-half, half, scales.shape)
    if format == "int-quantized":
        return {"weight": codes.astype(np.int8), "weight_scale": scales}, codes * spread
    tensors = {"weight_packed": words_of(codes + half, bits), "weight_shape": np.array(shape)}
    if not stated.get("symmetric", True):
        tensors["weight_zero_point"] = words_of(zeros.T + half, bits).T
        codes = codes - zeros.repeat(shape[1] // zeros.shape[1], axis=1)
    return {**tensors, "weight_scale": scales}, codes * spread


def nvfp4(rng, shape, **_):
    codes = rng.integers(16, size=shape, dtype=np.uint8)
    scales = rng.uniform(50, 400, (shape[0], shape[1] // 16)).astype(ml_dtypes.float8_e4m3fn)
    divisor = np.float32([2 ** rng.integers(11, 14)])
    tensors = {"weight_packed": codes[:, ::2] | codes[:, 1::2] << 4, "weight_scale": scales}
    values = codes.view(ml_dtypes.float4_e2m1fn).astype(float) * scales.astype(float).repeat(16, 1)
    return {**tensors, "weight_global_scale": divisor}, values / divisor


def compressed(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, **changes}))


def edit_tensors(folder, edit):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    edit(tensors)
    dense = {name: np.ascontiguousarray(array) for name, array in tensors.items()}
    safetensors.numpy.save_file(dense, folder / "model.safetensors")


def packed_model(folder, pack, stated):
    """The model that the packed folder stands for."""
    model, rng = random_model("llama"), np.random.default_rng(0)
    model.save_pretrained(folder)

    def swap(tensors):
        for name, layer in model.model.named_modules(prefix="model"):
            if isinstance(layer, torch.nn.Linear):
                parts, values = pack(rng, tensors.pop(f"{name}.weight").shape, **stated)
                tensors.update({f"{name}.{part}": array for part, array in parts.items()})
                layer.weight.data = torch.from_numpy(values).float()

    edit_tensors(folder, swap)
    edit_config(folder, quantization_config=stated)
    return model


PACKINGS = {
    "ordered": (gptq, {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}),
    "3 bits": (gptq, {"quant_method": "gptq", "bits": 3, "group_size": 64, "desc_act": True}),
    "2 bits": (gptq, {"quant_method": "gptq", "bits": 2, "group_size": 16}),
    "channels": (gptq, {"quant_method": "gptq", "bits": 8, "group_size": -1}),
    "v2": (gptq, {"quant_method": "gptq", "bits": 4, "group_size": 32, "format": "gptq_v2"}),
    "GPTQModel": (gptq, {"method": "gptq", "quant_method": "gptq", "bits": 4, "group_size": 32}),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}),
    "mxfp4": (mxfp4, {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}),
    "fp8 blocks": (fp8, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [64, 32]}),
    "fp8 tensors": (fp8, {"quant_method": "fp8", "activation_scheme": "static"}),
    "W4A16": (integers, compressed("pack-quantized", num_bits=4, group_size=32)),
    "W4A16 with zeros": (
        integers,
        compressed("pack-quantized", num_bits=4, group_size=16, symmetric=False),
    ),
    "W8A16": (integers, compressed("pack-quantized", num_bits=8)),
    "W8A8": (integers, compressed("int-quantized", num_bits=8)),
    "nvfp4": (nvfp4, compressed("nvfp4-pack-quantized", num_bits=4, group_size=16)),
}


@pytest.mark.parametrize("name", PACKINGS)
def test_a_packing_gives_its_makers_values(tmp_path, name):
    model = packed_model(tmp_path, *PACKINGS[name])
    checkpoint = Folder(tmp_path, ())
    for role in ("up", "down"):
        wanted = getattr(model.model.layers[1].mlp, f"{role}_proj").weight.data.numpy()
        assert (checkpoint.weight(role, 1).dequantize() == wanted).all()


def test_a_model_with_an_activation_order_runs(tmp_path):
    reference = packed_model(tmp_path, *PACKINGS["ordered"])
    found = smalti.llm.load(tmp_path, device="cpu", chunk_tokens=1).logits(tokens(20))
    assert_logits_match(found, logits_of(reference, tokens(20)))


def test_experts_may_each_have_a_factor_of_their_own(tmp_path):
    model, rng = random_model("mixtral"), np.random.default_rng(0)
    model.save_pretrained(tmp_path)

    def swap(tensors):
        for name in [each.removesuffix(".weight") for each in tensors if ".experts." in each]:
            parts, values = nvfp4(rng, tensors.pop(f"{name}.weight").shape)
            tensors.update({f"{name}.{part}": array for part, array in parts.items()})
            layer, expert, which = map(int, re.findall(r"\d+", name))
            own = model.model.layers[layer].mlp.experts
            gate, up = own.gate_up_proj.data[expert].chunk(2)
            (gate, own.down_proj.data[expert], up)[which - 1][...] = torch.from_numpy(values)

    edit_tensors(tmp_path, swap)
    edit_config(tmp_path, quantization_config=PACKINGS["nvfp4"][1])
    found = smalti.llm.load(tmp_path, device="cpu", chunk_tokens=1).logits(tokens(9))
    assert_logits_match(found, logits_of(model, tokens(9)))


def test_the_mxfp4_experts_of_gpt_oss_are_those_that_transformers_reads(tmp_path):
    rng = np.random.default_rng(0)
    random_model("gpt_oss").save_pretrained(tmp_path)

    def swap(tensors):
        for name in [each for each in tensors if re.search(r"experts\.\w+_proj$", each)]:
            experts, columns, rows = tensors.pop(name).shape
            blocks = experts, rows, columns // 32
            tensors[f"{name}_blocks"] = rng.integers(256, size=(*blocks, 16), dtype=np.uint8)
            tensors[f"{name}_scales"] = rng.integers(121, 124, blocks, dtype=np.uint8)

    edit_tensors(tmp_path, swap)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, quantization_config=transformers.Mxfp4Config(dequantize=True)
    ).float()
    found = smalti.llm.load(tmp_path, device="cpu", chunk_tokens=1).logits(tokens(9))
    assert_logits_match(found, logits_of(reference, tokens(9)))


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_converted_experts_are_read_here_and_by_transformers(saved, tmp_path, family):
    errors = smalti.llm.convert(saved(family)[1], tmp_path, "uint4")
    assert 0.05 < errors["layers.1.mlp.experts.down_proj"] < 0.12
    reference = smalti.torch.dequantize_(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    )
    for arguments in [tmp_path], [saved(family)[1], "uint4"]:
        found = smalti.llm.load(*arguments, device="cpu", chunk_tokens=1).logits(tokens(9))
        assert_logits_match(found, logits_of(reference, tokens(9)))


def test_a_folder_of_sparse_weights_is_read(tmp_path):
    model = smalti.torch.quantize_(random_model("llama"), "int4", sparsity="2:4")
    model.save_pretrained(tmp_path)
    found = smalti.llm.load(tmp_path, device="cpu", chunk_tokens=1).logits(tokens(9))
    assert_logits_match(found, logits_of(smalti.torch.dequantize_(model), tokens(9)))


def test_shards_of_bfloat16_are_read(tmp_path):
    reference = random_model("llama").bfloat16()
    reference.save_pretrained(tmp_path, max_shard_size="60KB")
    shards = sorted(tmp_path.glob("model-*.safetensors"))
    assert len(shards) > 2
    wanted = logits_of(type(reference).from_pretrained(tmp_path, dtype=torch.float32), tokens(9))
    assert_logits_match(smalti.llm.load(tmp_path, device="cpu").logits(tokens(9)), wanted)
    shards[1].unlink()
    with pytest.raises(smalti.ArgumentError, match=shards[1].name):
        smalti.llm.load(tmp_path)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_quantising_on_the_way_in_or_once_gives_the_dequantised_model(saved, tmp_path, family):
    reference, folder = random_model(family, tie_word_embeddings=False), saved(family)[1]
    reference.load_state_dict(saved(family)[0].state_dict())
    for name, parameter in reference.named_parameters():
        if parameter.ndim == 2 and not any(part in name for part in ("embed", "wte", "wpe")):
            weight = parameter.data.T if ".h." in name else parameter.data
            weight[...] = smalti.quant.quantize(
                weight, "int8" if "head" in name else "uint4"
            ).dequantize()
    errors = smalti.llm.convert(folder, tmp_path / "packed", "uint4")
    assert errors["lm_head"] < 0.01 < max(errors.values()) < 0.12
    found = smalti.llm.load(folder, "uint4", device="cpu").logits(tokens(30))
    assert_logits_match(found, logits_of(reference, tokens(30)))
    assert (smalti.llm.load(tmp_path / "packed", device="cpu").logits(tokens(30)) == found).all()
    with pytest.raises(smalti.ArgumentError, match="quantised already"):
        smalti.llm.load(tmp_path / "packed", "uint4")
    with pytest.raises(smalti.ArgumentError, match="exists already"):
        smalti.llm.convert(folder, tmp_path / "packed", "uint4")


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved("llama")[1], tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "mamba"}, "model_type = 'mamba'.* runs in transformers"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"hidden_act": "relu2"}, "relu2"),
        ({"rope_parameters": {"rope_type": "longrope", "factor": 4}}, "longrope"),
        ({"clip_qkv": 8.0}, "unknown options: clip_qkv"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"quantization_config": {**PACKINGS["awq"][1], "version": "gemv"}}, "gemv"),
        ({"quantization_config": {**PACKINGS["v2"][1], "dynamic": {"a": 1}}}, "dynamic"),
        ({"quantization_config": {**PACKINGS["v2"][1], "method": "awq"}}, "quant_method = 'gptq'"),
        ({"quantization_config": {**PACKINGS["v2"][1], "group_size": "32"}}, "group_size = '32'"),
        ({"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}, "fmt = 'e5m2'"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": 128}}, "size = 128"),
        ({"quantization_config": compressed("marlin-24")}, "marlin-24"),
        ({"hidden_size": "wide", "head_dim": None}, "hidden_size = 'wide'"),
        ({"num_hidden_layers": 2.5}, "num_hidden_layers = 2.5"),
        ({"rms_norm_eps": "1,0e-5"}, "rms_norm_eps = '1,0e-5'"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings = 'false'"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 0}}, "factor = 0"),
        ({"rope_scaling": "linear"}, "rope_scaling = 'linear'"),
        ({"eos_token_id": "</s>"}, "eos_token_id = '</s>'"),
        ({"intermediate_size": 128}, r"gate_proj: it is \(96, 64\)"),
        ({"num_hidden_layers": 3}, "layers.2.input_layernorm: the tensor is missing"),
        ({"num_hidden_layers": 1}, "no use for layers.1"),
        ({"attention_bias": True}, "o_proj.bias: the tensor is missing"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_is_unknown_or_at_odds_is_refused_by_name(folder, changes, words):
    edit_config(folder, **changes)
    with pytest.raises(smalti.ArgumentError, match=words):
        smalti.llm.load(folder, device="cpu")


def test_a_stored_head_is_used_even_if_the_model_says_it_is_tied(folder, llama):
    edit_config(folder, tie_word_embeddings=True)
    assert (smalti.llm.load(folder, device="cpu").logits([1, 2]) == llama.logits([1, 2])).all()


def test_one_file_of_weights_wins_over_a_stale_index(folder, llama):
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert (smalti.llm.load(folder, device="cpu").logits([1, 2]) == llama.logits([1, 2])).all()


def test_an_option_can_be_declared_harmless(folder, llama):
    edit_config(folder, trained_on="tuesday")
    model = smalti.llm.load(folder, device="cpu", ignore_options=["trained_on"])
    assert model.generate([1], 3) == llama.generate([1], 3)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_truncated_file_is_refused(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(smalti.ArgumentError, match=f"{name} (is truncated|cannot be read)"):
        smalti.llm.load(folder)


@pytest.mark.parametrize(
    ("part", "value", "words"), [("scales", np.nan, "NaN"), ("g_idx", 0, "in each group")]
)
def test_a_damaged_packing_is_refused(tmp_path, part, value, words):
    packed_model(tmp_path, *PACKINGS["ordered"])
    edit_tensors(tmp_path, lambda found: found[f"model.layers.0.mlp.up_proj.{part}"].fill(value))
    with pytest.raises(smalti.ArgumentError, match=words):
        smalti.llm.load(tmp_path, device="cpu")


def test_a_pickle_is_never_loaded(saved, folder):
    (folder / "model.safetensors").unlink()
    torch.save(saved("llama")[0].state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(smalti.ArgumentError, match="pickles"):
        smalti.llm.load(folder)
    with pytest.raises(smalti.ArgumentError, match="no GGUF file"):
        smalti.llm.load(folder / "pytorch_model.bin")
    with pytest.raises(smalti.ArgumentError, match="no such file"):
        smalti.llm.load(folder / "absent")
