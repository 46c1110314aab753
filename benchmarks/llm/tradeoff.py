"""Quality against size and decoding speed: plain rounding, calibration, and llama.cpp's K-quants.

Install llama.cpp with `micromamba create -p DIR -c conda-forge llama.cpp`, and give `DIR/bin`. It
only makes the files: Smalti runs them all. The head has 8 bits in each.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import smalti
from benchmarks.llm.cpu import our_seconds, real_file
from benchmarks.llm.quality import MODEL, WINDOW, log_softmax, public_text

PLAIN = ["uint3", "uint4", "uint5"]
CALIBRATED = ["uint3", "uint4"]
BITS = [3.5]
K_QUANTS = ["Q2_K", "Q3_K_M", "Q4_K_M"]
NEW = 32


def own_texts(model: Any) -> list[list[int]]:
    """8192 tokens that the model draws itself, so that nothing need be fetched."""
    return model.generate(
        [[first] for first in range(300, 3500, 100)], 256, temperature=1.0, seed=0, stop_tokens=()
    )


def models(texts: Any, tools: Path | None) -> Iterator[tuple[str, str, Any]]:
    """Each with its series and its label."""
    options: Any = {"device": "cpu"}
    for name in PLAIN:
        yield "rounded to nearest", name, smalti.llm.load(MODEL, name, **options)
    for name in CALIBRATED:
        yield "calibrated", name, smalti.llm.load(MODEL, name, calibration=texts, **options)
    for bits in BITS:
        yield (
            "calibrated, mixed",
            f"bits={bits}",
            smalti.llm.load(MODEL, bits=bits, calibration=texts, **options),
        )
    with tempfile.TemporaryDirectory() as folder:
        for kind in K_QUANTS if tools else ():
            real_file(
                path := Path(folder, f"{kind}.gguf"), kind, tools, "--token-embedding-type", "q8_0"
            )
            yield "llama.cpp", kind, smalti.llm.load(path, device="cpu")


def plot(results: list[dict[str, Any]], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "llm", "font.size": 9})
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="tight")
    titles = {"megabytes": "MB of the layers", "rate": "tokens a second, decoding"}
    for panel, (key, title) in zip(axes, titles.items(), strict=True):
        for series in dict.fromkeys(each["series"] for each in results):
            own = [each for each in results if each["series"] == series]
            panel.plot(
                [each[key] for each in own], [each["divergence"] for each in own], "o", label=series
            )
            for each in own:
                place = each[key], each["divergence"]
                panel.annotate(each["label"], place, (4, 3), textcoords="offset points", size=7)
        panel.set(xlabel=title, yscale="log")
        panel.margins(0.1)
        panel.grid(alpha=0.3)
    axes[0].set_ylabel("KL divergence")
    axes[0].legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.llm.tradeoff", description=__doc__)
    parser.add_argument("--tools", type=Path, help="the folder of llama-quantize")
    parser.add_argument("--calibration", type=Path, help="a text; by default the model writes one")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw; needs matplotlib")
    arguments = parser.parse_args()
    whole = smalti.llm.load(MODEL, device="cpu")
    ids = whole.encode(public_text())
    windows = [ids[at : at + WINDOW - 1] for at in np.linspace(0, len(ids) - WINDOW, 6).astype(int)]
    exact = [log_softmax(whole.logits(each)) for each in windows]
    texts = [arguments.calibration.read_text()] if arguments.calibration else own_texts(whole)
    results = []
    for series, label, model in models(texts, arguments.tools):
        gaps = (
            np.exp(wanted) * (wanted - log_softmax(model.logits(each)))
            for each, wanted in zip(windows, exact, strict=True)
        )
        layers = model._engine.network.layers
        figures = {
            "megabytes": sum(t.nbytes for each in layers for t in each.tensors() if t is not None)
            / 1e6,
            "divergence": float(np.mean([each.sum(-1).mean() for each in gaps])),
            "rate": NEW / min(our_seconds(model, 0, NEW) for _ in range(5)),
        }
        results.append({"series": series, "label": label, **figures})
        print(json.dumps(results[-1]), flush=True)
    if arguments.chart:
        plot(results, arguments.chart)


if __name__ == "__main__":
    main()
