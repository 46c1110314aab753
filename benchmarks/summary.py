"""A run's results by group, as a table and as a chart."""

import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

Report = dict[str, Any]

COLOURS = {"cuda": "tab:green", "cpu": "tab:blue"}


def groups_of(report: Report) -> dict[tuple[str, str], list[dict[str, Any]]]:
    """By device, and by what stands before the colon of a name."""
    groups = defaultdict(list)
    for result in report["results"]:
        groups[result["device"], result["name"].partition(":")[0]].append(result)
    return groups


def peers_of(results: list[dict[str, Any]]) -> str:
    return ", ".join(sorted({each["peer"] for each in results}))


def table(report: Report) -> str:
    lines = [
        "| device | work | cases | peer | geometric mean | lowest | highest | of bandwidth |",
        "|---|---|---|---|---|---|---|---|",
    ]
    for (device, group), results in groups_of(report).items():
        ratios = [each["ratio"] for each in results]
        shares = [
            each["bytes"] / each["seconds"]["smalti"] / report["bandwidth"][device]
            for each in results
            if each["bytes"] and device in report["bandwidth"]
        ]
        figures = statistics.geometric_mean(ratios), min(ratios), max(ratios)
        cells = [device, group, str(len(results)), peers_of(results)]
        cells += [f"{each:.2f}" for each in figures]
        cells.append(f"{100 * min(shares):.0f} to {max(shares):.0%}" if shares else "")
        lines.append(f"| {' | '.join(cells)} |")
    for device, uses in report.get("memory", {}).items():
        lines += [f"{device}, {what}: {size / 2**20:.1f} MiB" for what, size in uses.items()]
    return "\n".join(lines)


def draw(report: Report, path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9})
    groups = groups_of(report)
    figure, axes = plt.subplots(figsize=(8, 1 + 0.24 * len(groups)), layout="tight")
    labels = []
    for row, ((device, group), results) in enumerate(groups.items()):
        ratios = [each["ratio"] for each in results]
        axes.plot(ratios, [row] * len(ratios), "o", ms=4, alpha=0.4, color=COLOURS[device])
        axes.plot(statistics.geometric_mean(ratios), row, "k|", ms=11, mew=2)
        labels.append(f"{'GPU' if device == 'cuda' else 'CPU'}, {group} ({peers_of(results)})")
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xscale("log", base=2)
    ticks = [0.75, 1, 1.5, 2, 3, 4]
    axes.set_xticks(ticks, [f"{each}×" for each in ticks])
    axes.set_yticks(range(len(labels)), labels)
    axes.set(ylim=(len(labels) - 0.5, -0.5))
    axes.set_xlabel("Speed over the peer's: each case, and their mean")
    axes.grid(alpha=0.3)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
