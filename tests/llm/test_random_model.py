"""The benchmark's random models agree with the peer that it builds for them."""

import pytest

from benchmarks.llm import gpu
from benchmarks.llm.peer import peer_of
from benchmarks.llm.random_model import model_of, random_network
from benchmarks.llm.shapes import SHAPES


@pytest.mark.parametrize("name", ["gemma-2-9b", "qwen3-30b-a3b"])
def test_two_narrow_layers_agree_with_transformers(name):
    config = {**SHAPES[name], "num_hidden_layers": 2, "hidden_size": 256, "vocab_size": 1024}
    config |= {"intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
    config |= {"num_experts": 16, "moe_intermediate_size": 256} if "num_experts" in config else {}
    network, checkpoint = random_network(config, "cpu")
    assert gpu.check(model_of(network), peer_of(config, checkpoint, "cpu")) < 0.03
