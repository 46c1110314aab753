"""Decoding, prefill and memory at the shapes of large models, with random 4-bit weights."""

import argparse
import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from benchmarks.llm.peer import decoding_step, peer_of
from benchmarks.llm.random_model import model_of, random_network
from benchmarks.llm.shapes import SHAPES
from benchmarks.quant.gpu import bandwidth
from smalti.llm import Model
from smalti.llm._network import Network

CONTEXT = 512
PROMPT = 2048
BATCHES = (1, 16)
ROUNDS, STEPS = 3, 10


def prompts(count: int, length: int) -> list[list[int]]:
    return np.random.default_rng(0).integers(1000, size=(count, length)).tolist()


def median_seconds(contenders: dict[str, Callable[[], Any]], steps: int) -> dict[str, float]:
    """By the host's clock. Each call ends when its tokens have arrived."""
    times: dict[str, list[float]] = {who: [] for who in contenders}
    for _, (who, call) in itertools.product(range(ROUNDS), contenders.items()):
        for _ in range(steps):
            start = time.perf_counter()
            call()
            times[who].append(time.perf_counter() - start)
    return {who: statistics.median(each) for who, each in times.items()}


def decoder(model: Model, batch: int) -> Callable[[], Any]:
    """Each call is one turn of the loop in `generate`, after the prompts and the capture."""
    sequences = model._sequences(prompts(batch, CONTEXT), ROUNDS * STEPS + 3, 0, 1, None)
    tokens: Iterator[Any] = model._run(sequences, ())

    def step() -> Any:
        return list(itertools.islice(tokens, batch))

    for _ in range(3):
        step()
    return step


@torch.no_grad()
def check(model: Model, peer: Any) -> float:
    """Two layers, against transformers: a prompt's logits, and the tokens that steps choose."""
    prompt = prompts(1, 70)[0]
    ids = prompt + model.generate(prompt, 6)
    wanted = peer(torch.tensor([ids], device=model.device)).logits[0].float().cpu().numpy()
    error = float(np.linalg.norm(model.logits(ids) - wanted) / np.linalg.norm(wanted))
    chosen = wanted[np.arange(len(prompt), len(ids)) - 1, ids[len(prompt) :]]
    if not error < 0.03 or (wanted[len(prompt) - 1 : -1].max(1) - chosen).max() > 0.2:
        raise SystemExit(f"the results differ from those of transformers: by {error:.3g}")
    return error


def unread_bytes(network: Network, batch: int) -> float:
    """Of the embeddings, and of the experts that no token of a step is expected to choose."""
    unread = float(network.embedding.tensors[0].nbytes)
    for number, layer in enumerate(network.layers):
        if mixture := network.architecture.mixture_of(number):
            held = sum(each.nbytes for product in layer.mlp.products() for each in product.tensors)
            unread += held * (1 - mixture.chosen / mixture.experts) ** batch
    return unread


def measure(name: str, rate: float, peers: list[str]) -> None:
    config = SHAPES[name]
    network, checkpoint = random_network(config, "cuda")
    model = model_of(network)
    model._engine.warm_up(iter)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    shape = network.architecture
    token_bytes = len(shape.windows) * 2 * shape.kv_heads * shape.head_size * 2

    def prefill() -> Any:
        return model.generate(prompts(1, PROMPT), 1)

    prefill()
    seconds = median_seconds({"Smalti": prefill}, 1)["Smalti"]
    print(f"{name}: {model.nbytes / 1e9:.1f} GB of weights")
    print(f"  prefill of {PROMPT}: {seconds * 1e3:.1f} ms, {PROMPT / seconds:.0f} tokens/s")
    for batch in BATCHES:
        seconds = median_seconds({"Smalti": decoder(model, batch)}, STEPS)["Smalti"]
        bound = (model.nbytes - unread_bytes(network, batch) + batch * CONTEXT * token_bytes) / rate
        print(
            f"  batch {batch}: {seconds * 1e3:.2f} ms a step, {batch / seconds:.0f} tokens/s, "
            f"{bound / seconds:.0%} of the bandwidth bound"
        )
    peak, needed = torch.cuda.max_memory_reserved(), model.nbytes + model.cache_nbytes
    print(f"  peak memory: {peak / 1e9:.2f} GB, {peak / needed:.3f} of weights plus cache")

    peer = peer_of(config, checkpoint, "cuda")
    print(f"  two layers' logits are {check(model_of(network, 2), peer):.2%} from transformers'")
    for batch in BATCHES if peers else ():
        contenders = {
            who: decoding_step(peer, len(shape.windows), batch, CONTEXT, who == "compiled")
            for who in peers
        }
        times = median_seconds({"Smalti": decoder(model, batch), **contenders}, STEPS)
        for who in peers:
            ratio = times[who] / times["Smalti"]
            print(f"  batch {batch}, transformers, {who}: {times[who] * 1e3:.2f} ms, {ratio:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.llm.gpu", description=__doc__)
    parser.add_argument("--models", nargs="*", choices=SHAPES, default=list(SHAPES)[:4])
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=["graph", "compiled"],
        default=["graph", "compiled"],
        help="for the first model: transformers in a CUDA graph, plain or under torch.compile",
    )
    arguments = parser.parse_args()
    rate = bandwidth()
    print(f"{torch.cuda.get_device_name()} reads {rate / 1e12:.2f} TB/s")
    for number, name in enumerate(arguments.models):
        gc.collect()
        measure(name, rate, [] if number else arguments.peers)


if __name__ == "__main__":
    main()
