"""Two processes on Gloo, against one."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import smalti
from small_models import assert_logits_match, random_model

SCRIPT = """
import atexit, os, numpy as np, smalti, torch.distributed
atexit.register(lambda: print("still running:", torch.distributed.is_initialized()))
model = smalti.llm.load("model", "uint4", device="cpu", tensor_parallel=True, chunk_tokens=1)
ids = list(range(9))
np.savez(
    os.environ["RANK"],
    logits=model.logits(ids),
    greedy=model.generate(ids, 9),
    sampled=model.generate(ids, 9, temperature=1.0),
    nbytes=model.nbytes,
)
"""


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_two_processes_give_what_one_gives(tmp_path, family):
    """The shares are uneven and cut groups of scales, and each bias must count once."""
    (tmp_path / "script.py").write_text(SCRIPT)
    biases = {"attention_bias": True, "mlp_bias": True} if family == "llama" else {}
    random_model(family, **biases).save_pretrained(tmp_path / "model")
    environment = {**os.environ, "PYTHONPATH": str(Path(smalti.__file__).parents[1])}
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*launcher, *local, "script.py"],
        cwd=tmp_path,
        env={**environment, "GLOO_SOCKET_IFNAME": "lo", "SMALTI_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("False") == 2, "the group that load started must stop before Python"
    alone = smalti.llm.load(tmp_path / "model", "uint4", device="cpu")
    first, second = (np.load(tmp_path / f"{rank}.npz") for rank in range(2))
    assert_logits_match(first["logits"], alone.logits(list(range(9))), 1e-5)
    assert first["greedy"].tolist() == alone.generate(list(range(9)), 9)
    assert (first["sampled"] == second["sampled"]).all()
    assert first["nbytes"] < second["nbytes"] < alone.nbytes


def test_one_process_that_torchrun_did_not_start_is_refused(saved):
    with pytest.raises(smalti.ArgumentError, match="torchrun"):
        smalti.llm.load(saved("llama")[1], tensor_parallel=True)
