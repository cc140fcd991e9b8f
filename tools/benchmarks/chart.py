"""The chart in docs/performance.md."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure


def draw_speedups(speedups: dict[str, dict[str, float]], setting: str, path: Path) -> None:
    """A group of bars for each piece of work: every peer's time over ours."""
    figure = Figure(figsize=(8, 0.65 * len(speedups) + 1.2), layout="constrained")
    axes = figure.subplots()
    peers = list(next(iter(speedups.values())))
    height = 0.84 / len(peers)
    for i, peer in enumerate(peers):
        places = [row - 0.42 + (i + 0.5) * height for row in range(len(speedups))]
        bars = axes.barh(places, [work[peer] - 1 for work in speedups.values()], height, left=1, label=peer)
        axes.bar_label(bars, [f"{work[peer]:.1f}" for work in speedups.values()], padding=2, fontsize=7)
    axes.set_yticks(range(len(speedups)), list(speedups))
    axes.invert_yaxis()
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel(f"Peer's time over paddle_fusion's ({setting})")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(peers), frameon=False)
    figure.savefig(path, dpi=110)
