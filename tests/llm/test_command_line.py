"""`smalti quantize` and `smalti generate`."""

import json
import shutil

import tokenizers

import smalti
from smalti._cli import main


def test_a_model_is_quantised_and_then_continues_a_prompt(saved, tmp_path, capfd):
    source = shutil.copytree(saved("llama")[1], tmp_path / "source")
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(1000)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(source / "tokenizer.json"))
    assert main(["quantize", str(source), str(tmp_path / "small"), "--json"]) == 0
    assert 0 < max(json.loads(capfd.readouterr().out)["errors"].values()) < 0.2

    expected = smalti.llm.load(tmp_path / "small", device="cpu").generate("w5 w6", 4)
    line = ["generate", str(tmp_path / "small"), "w5 w6", "-n", "4", "--device", "cpu"]
    assert main(line) == 0
    assert capfd.readouterr().out == expected + "\n"
    assert main([*line, "--json"]) == 0
    figures = json.loads(capfd.readouterr().out)
    assert (figures["text"], len(figures["tokens"]), figures["prompt_tokens"]) == (expected, 4, 2)
