"""Decoding and prefill against llama.cpp, on the same GGUF files and threads.

Install the peer with `micromamba create -p DIR -c conda-forge llama.cpp`, and give `DIR/bin`.
One that is compiled for the processor is much faster.
"""

import argparse
import json
import re
import resource
import statistics
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers

import smalti
from benchmarks.comparison import wait_for_idle_threads
from benchmarks.llm.gguf_files import add_vocabulary, write_gguf
from benchmarks.llm.quality import MODEL, log_softmax, public_text
from benchmarks.llm.shapes import SHAPES

PROMPT, NEW = 256, 32
THREADS = smalti._core.thread_count()


def output_of(*command: Any) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed with {done.returncode}: {done.stderr[-1000:]}")
    return done.stdout if command[0].name == "llama-bench" else done.stdout + done.stderr


def real_file(path: Path, kind: str, tools: Path, *options: str) -> None:
    whole = path.with_name("whole.gguf")
    if not whole.exists():
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        write_gguf(whole, model, edit=partial(add_vocabulary, tokenizer=tokenizer, kind="smollm"))
    output_of(tools / "llama-quantize", *options, whole, path, kind)


def random_file(path: Path, kind: str, shape: str) -> None:
    """The embeddings are Q6_K, as llama.cpp leaves them in all but Q8_0."""
    config = transformers.AutoConfig.for_model(**SHAPES[shape])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)

    def kind_of(name: str) -> Any:
        return gguf.GGMLQuantizationType["Q6_K" if "embd" in name and kind != "Q8_0" else kind]

    def without_text(writer: Any) -> None:
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(config.vocab_size)

    write_gguf(path, model, kind_of, without_text)


def check(path: Path, model: Any, tools: Path) -> None:
    """Both find the same perplexity over the second half of a text's first tokens."""
    text = public_text()[:20000]
    path.with_suffix(".txt").write_text(text)
    options = ("-f", path.with_suffix(".txt"), "-c", PROMPT, "--chunks", 1, "-t", THREADS)
    found = re.search(
        r"PPL = ([\d.]+)", output_of(tools / "llama-perplexity", "-m", path, *options)
    )
    ids, half = model.encode(text)[:PROMPT], PROMPT // 2
    odds = log_softmax(model.logits(ids))[np.arange(half, PROMPT - 1), ids[half + 1 :]]
    ours, theirs = np.exp(-odds.mean()), float(found[1])
    print(f"{path.name}: perplexity {ours:.3f}, and in llama.cpp {theirs:.3f}")
    if not abs(ours / theirs - 1) < 0.03:
        raise SystemExit("the results differ")


def our_seconds(model: Any, prompt: int, new: int) -> float:
    """One thread is timed by its own clock, which stops while other programs have the core."""
    clock = time.thread_time if THREADS == 1 else time.perf_counter
    start = clock()
    model.generate(list(range(1, 1 + max(prompt, 1))), max(new, 1), stop_tokens=())
    return clock() - start


def their_seconds(tools: Path, path: Path, prompt: int, new: int) -> float:
    """With one thread, the processor time that one more repetition takes."""

    def bench(repetitions: int) -> tuple[Any, float]:
        sizes = ("-p", prompt, "-n", new, "-r", repetitions, "-t", THREADS, "--no-warmup")
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        report = json.loads(output_of(tools / "llama-bench", "-m", path, *sizes, "-o", "json"))
        return report[0], sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    return bench(2)[1] - bench(1)[1] if THREADS == 1 else bench(2)[0]["samples_ns"][1] / 1e9


def measure(path: Path, peers: list[Path], rounds: int, is_real: bool) -> None:
    contenders: dict[str, Callable[[int, int], float]] = {}
    for activations in (None, "int8_blocks"):
        model = smalti.llm.load(path, device="cpu", activations=activations)
        contenders[f"Smalti, {activations or 'float32'}"] = partial(our_seconds, model)
        if is_real:
            check(path, model, peers[0])
    contenders.update({str(tools): partial(their_seconds, tools, path) for tools in peers})
    for work, sizes in {"prefill": (PROMPT, 0), "decode": (0, NEW)}.items():
        times: dict[str, list[float]] = {who: [] for who in contenders}
        for _ in range(rounds):
            for who, seconds in contenders.items():
                wait_for_idle_threads()
                times[who].append(seconds(*sizes))
        rates = (f"{who} {sum(sizes) / statistics.median(each):.1f}" for who, each in times.items())
        print(f"{path.name}, {work}, tokens/s: {'; '.join(rates)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.llm.cpu", description=__doc__)
    parser.add_argument("peers", nargs="+", type=Path, help="folders that hold llama-bench")
    parser.add_argument("--shape", choices=SHAPES, help=f"random weights instead of {MODEL}")
    parser.add_argument("--kinds", nargs="*", default=["Q4_0", "Q4_K", "Q8_0"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path("build/gguf"))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print(f"{THREADS} threads, a prompt of {PROMPT} tokens, and {NEW} new tokens")
    for kind in arguments.kinds:
        path = arguments.folder / f"{arguments.shape or 'smollm2'}-{kind}.gguf"
        if not path.exists() and arguments.shape:
            random_file(path, kind, arguments.shape)
        elif not path.exists():
            real_file(path, kind, arguments.peers[0])
        measure(path, arguments.peers, arguments.rounds, is_real=not arguments.shape)


if __name__ == "__main__":
    main()
