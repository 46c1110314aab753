"""Perplexity, and divergence from the unquantised model, for each type of weight."""

import argparse
import pydoc_data.topics
from typing import Any

import numpy as np

import smalti

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = 512
#: A type, then perhaps a group size and a type of activations.
CASES = [
    *("int8", "uint6", "uint5", "uint5/32", "uint4", "uint4/32", "uint4/32/int8_blocks", "int4/32"),
    *("nf4/64", "mxfp4", "nvfp4", "uint3/32", "uint2/32"),
]


def public_text() -> str:
    """Python's language reference, of which every installation has a copy."""
    topics = pydoc_data.topics.topics
    return "\n".join(topics[name] for name in sorted(topics))


def log_softmax(logits: Any) -> Any:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.llm.quality", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--cases", nargs="*", default=CASES, help="TYPE[/GROUP[/ACTIVATIONS]]")
    parser.add_argument("--windows", type=int, default=6, help=f"each of {WINDOW} tokens")
    arguments = parser.parse_args()
    model = smalti.llm.load(arguments.model)
    ids = model.encode(public_text())
    starts = np.linspace(0, len(ids) - WINDOW, arguments.windows).astype(int)
    windows = [ids[start : start + WINDOW] for start in starts]
    exact = [log_softmax(model.logits(window[:-1])) for window in windows]
    print("| weights | MB | perplexity | KL divergence | same top token |\n|---|---|---|---|---|")
    for case in [model.dtype, *arguments.cases]:
        name, group, activations = [*case.split("/"), None, None][:3]
        if name != model.dtype:
            options = {"group_size": group and int(group), "activations": activations}
            model = smalti.llm.load(arguments.model, name, **options)
        figures = []
        for window, wanted in zip(windows, exact, strict=True):
            found = wanted if name == model.dtype else log_softmax(model.logits(window[:-1]))
            surprise = -found[np.arange(WINDOW - 1), window[1:]]
            divergence = (np.exp(wanted) * (wanted - found)).sum(-1)
            figures.append([surprise, divergence, found.argmax(-1) == wanted.argmax(-1)])
        surprise, divergence, agreement = np.mean(figures, axis=(0, 2))
        print(
            f"| {case} | {model.nbytes / 1e6:.0f} | {np.exp(surprise):.2f} | {divergence:.4f} "
            f"| {agreement:.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
