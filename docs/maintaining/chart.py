"""Draws performance.png from the benchmark's JSON, and prints the main tables of performance.md.

python docs/maintaining/chart.py ALL_THREADS.json ONE_THREAD.json PDES.json
"""

import json
import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

Rows = dict[str, Any]


def read(path: str) -> Rows:
    return {row["name"]: row for row in json.loads(Path(path).read_text())["rows"]}


def draw(rows: Rows) -> None:
    shown = [row for row in rows.values() if not row["name"].startswith("tenfold")]
    figure, axes = plt.subplots(figsize=(9, 0.3 * len(shown) + 1.2), layout="constrained")
    for place, row in enumerate(shown):
        cases = [case["ratio"] for case in row["cases"].values()]
        mean = axes.barh(place, row["ratio"] - 1, left=1, height=0.6, color="#9ecae1")
        (dots,) = axes.plot(cases, [place] * len(cases), ".", color="#08519c", markersize=5)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="stock PyTorch's time over torchnnx's", ylim=(len(shown), -1))
    ticks = [0.5, 1, 2, 4, 8, 16]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(shown)), [row["name"] for row in shown])
    axes.minorticks_off()
    labels = ["geometric mean", "one case"]
    figure.legend([mean, dots], labels, loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(Path(__file__).parents[1] / "performance.png", dpi=100)


def print_table(rows: Rows, single: Rows) -> None:
    runs = "All threads | One thread"
    print(f"| Row | {runs} | Cases, with their share of the limit |")
    print("|---|--:|--:|---|")
    for name, row in rows.items():
        cases = [
            f"{case_name} {case['ratio']:.2f}"
            + (f" ({case['share_of_limit']:.0%})" if case["share_of_limit"] else "")
            for case_name, case in row["cases"].items()
        ]
        lowest = min(case["ratio"] for case in row["cases"].values())
        listed = "; ".join(cases) if len(cases) < 10 else f"{len(cases)} layers, from {lowest:.2f}"
        ratios = f"**{row['ratio']:.2f}** | {single[name]['ratio']:.2f}"
        print(f"| {name} | {ratios} | {listed} |")


def print_pdes(rows: Rows, single: Rows) -> None:
    print("\n| Step | Speed-up | One thread | Free-form | Compiled | Peak MiB |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, row in rows.items():
        (case,) = row["cases"].values()
        peers = {peer: f"{case['ratio'] / ratio:.2f}" for peer, ratio in case["peers"].items()}
        cells = [
            name.removeprefix("PDE: "),
            f"**{row['ratio']:.2f}**",
            f"{single[name]['ratio']:.2f}",
            peers.get("free-form", ""),
            peers.get("compiled by hand", ""),
            "; ".join(f"{peak / 2**20:.0f}" for peak in case["peak_bytes"]),
        ]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    all_threads, one_thread, pdes = map(read, sys.argv[1:])
    draw(all_threads | pdes)
    print_table({name: row for name, row in all_threads.items() if name not in pdes}, one_thread)
    print_pdes(pdes, one_thread)
