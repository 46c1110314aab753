"""Calibration lowers a model's divergence on other tokens, by every way in."""

import copy
import json
import re

import numpy as np
import pytest
import torch
import transformers

import smalti
import smalti.torch
from small_models import assert_logits_match, bytewise_tokenizer, logits_of, random_model, tokens
from smalti._cli import main
from targets import gpu_targets

pytestmark = pytest.mark.usefixtures("one_torch_thread")
SAMPLES = [tokens(200, seed) for seed in range(1, 6)]
NEEDS_GPU = pytest.mark.skipif(not gpu_targets(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]


def structured(family):
    """As in a trained model, some directions of the hidden states matter far more than others."""
    model = random_model(family)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "embed" in name or "wte" in name:
                parameter += 2 * parameter[:, :6] @ torch.randn(6, 64)
    return model


def divergence(reference, model):
    floats = smalti.torch.dequantize_(copy.deepcopy(model)).cpu()
    wanted, found = (
        torch.from_numpy(logits_of(each, tokens(200))).log_softmax(-1)
        for each in (reference, floats)
    )
    return (wanted.exp() * (wanted - found)).sum(-1).mean()


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text", "mixtral", "gpt_oss"])
@pytest.mark.parametrize("device", DEVICES)
def test_calibration_loses_less_than_plain_rounding(family, device):
    reference = structured(family)
    plain = smalti.torch.quantize_(copy.deepcopy(reference), "int4")
    model = smalti.torch.quantize_(copy.deepcopy(reference).to(device), "int4", calibration=SAMPLES)
    assert divergence(reference, model) < 0.75 * divergence(reference, plain)


@NEEDS_GPU
@pytest.mark.parametrize("options", [{"dtype": "uint4"}, {"bits": 4.5}], ids=["type", "bits"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_layers_of_a_model_on_the_host_visit_a_gpu_in_turn(dtype, options):
    reference, visitors = structured("mixtral"), set()
    model = copy.deepcopy(reference).to(dtype)
    attentions = [layer.self_attn for layer in model.model.layers]
    for each in attentions:
        each.register_forward_hook(
            lambda *_: visitors.add(tuple(a.q_proj.weight.is_cuda for a in attentions))
        )
    smalti.torch.quantize_(model, calibration=SAMPLES, **options)
    assert visitors - {(False, False)} == {(True, False), (False, True)}
    assert not any(each.is_cuda for each in model.parameters())
    plain = smalti.torch.quantize_(copy.deepcopy(reference), "uint4")
    assert divergence(reference, model.float()) < divergence(reference, plain)


@pytest.mark.parametrize("device", DEVICES)
def test_bits_gives_the_width_to_the_matrices_that_matter(device):
    model = structured("llama").to(device)
    model.model.layers[0].mlp.down_proj.weight.data *= 1e-3
    smalti.torch.quantize_(model, bits=4.5, calibration=SAMPLES)
    packed = {name: each.packed for name, each in model.named_parameters() if "proj" in name}
    size = (
        8
        * sum(each.nbytes for each in packed.values())
        / sum(np.prod(each.shape) for each in packed.values())
    )
    assert 4.4 < size <= 4.5
    assert {packed[f"model.layers.0.mlp.{role}_proj.weight"].dtype for role in ("up", "down")} == {
        "uint2"
    }
    assert packed["model.layers.0.self_attn.v_proj.weight"].dtype > "uint4"


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_every_way_in_gives_one_model(tmp_path, family):
    source, text = (
        tmp_path / "source",
        bytes(np.array(tokens(700)).astype(np.uint8) % 90 + 32).decode(),
    )
    structured(family).save_pretrained(source)
    bytewise_tokenizer().save_pretrained(source)
    (tmp_path / "text").write_text(text)
    load = transformers.AutoModelForCausalLM.from_pretrained
    config = smalti.torch.SmaltiConfig("uint4", calibration=[text])
    model = load(source, quantization_config=config)
    model.save_pretrained(tmp_path / "saved")
    assert "calibration" not in json.dumps(
        json.loads((tmp_path / "saved/config.json").read_text())["quantization_config"]
    )
    wanted = logits_of(smalti.torch.dequantize_(model), tokens(9))
    plain = {"device": "cpu", "chunk_tokens": 1}
    found = smalti.llm.load(source, "uint4", calibration=text, quantize_head=None, **plain)
    assert_logits_match(found.logits(tokens(9)), wanted)
    assert (
        main(
            [
                "quantize",
                str(source),
                str(tmp_path / "made"),
                "--calibration",
                str(tmp_path / "text"),
            ]
        )
        == 0
    )
    # The command's head is int8.
    assert_logits_match(
        logits_of(smalti.torch.dequantize_(load(tmp_path / "made")), tokens(9)), wanted, 0.02
    )


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_terminal_shows_the_progress_of_each_pass(monkeypatch, capsys, is_terminal):
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    smalti.torch.quantize_(random_model("llama"), bits=4, calibration=[tokens(9)])
    shown = set(re.findall(r"(\w+): +0%.* 0/2", capsys.readouterr().err.replace("\r", "\n")))
    assert shown == ({"Running", "Measuring", "Calibrating"} if is_terminal else set())


def test_a_folder_of_mixed_types_opens_in_transformers(saved, tmp_path):
    errors = smalti.llm.convert(saved("llama")[1], tmp_path, bits=4, calibration=SAMPLES[:1])
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    packed = {name: each.packed for name, each in model.named_parameters() if "proj" in name}
    assert len({each.dtype for each in packed.values()}) > 1
    assert packed["model.layers.1.mlp.up_proj.weight"].error == errors["layers.1.mlp.up_proj"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"bits": 3.5}, "bits needs calibration"),
        ({"calibration": SAMPLES}, "give a type"),
        ({"quantize": "nf4", "bits": 4, "calibration": SAMPLES}, "leave nf4 out"),
        ({"bits": "3", "calibration": SAMPLES}, "average size"),
        ({"bits": 2.1, "calibration": SAMPLES[:1]}, r"at least 2\.3"),
        ({"quantize": "uint4", "calibration": []}, "needs some text"),
        ({"quantize": "uint4", "calibration": [[1, 320]]}, "from 0 to 319"),
        ({"quantize": "uint4", "calibration": [1, 2]}, "lists of token ids"),
        ({"quantize": "uint4", "calibration": ["Text"]}, "without a tokenizer"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_be_calibrated_is_refused(saved, options, words):
    with pytest.raises(smalti.ArgumentError, match=words):
        smalti.llm.load(saved("llama")[1], device="cpu", **options)


def test_only_a_language_model_is_calibrated():
    with pytest.raises(smalti.ArgumentError, match="causal language model"):
        smalti.torch.quantize_(
            torch.nn.Sequential(torch.nn.Linear(16, 16)), "int4", calibration=SAMPLES
        )
