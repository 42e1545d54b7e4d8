"""Run the benchmarks, print their table, and draw their chart."""

import argparse
import importlib.metadata
import os
import platform
import re
import statistics
import sys
from collections.abc import Iterable
from dataclasses import dataclass

from benchmarks import (
    bridge,
    compiled,
    costs,
    ctc,
    detector,
    exported_c,
    exported_onnx,
    fft,
    frames,
    fuse,
    gallery,
    gpu,
    imported_keras,
    imported_onnx,
    int8,
    long,
    loops,
    matrix_states,
    models,
    models_keras,
    spellings,
    startup,
    streaming,
    tiny_states,
    trainer,
    voice,
)
from benchmarks.processes import BEST_FOR_PEERS
from odin import config
from odin.native.cpu.compiler import find_compiler

GROUPS = {
    "lstm": loops.lstm,
    "bfloat16": loops.bfloat16,
    "cells": loops.cells,
    "gallery": gallery.measure,
    "matrix_states": matrix_states.measure,
    "tiny_states": tiny_states.measure,
    "spellings": spellings.measure,
    "models": models.measure,
    "keras": models_keras.measure,
    "ctc": ctc.measure,
    "unfused": loops.unfused,
    "streaming": streaming.measure,
    "frames": frames.measure,
    "detector": detector.measure,
    "c": exported_c.measure,
    "fft": fft.measure,
    "voice": voice.measure,
    "int8": int8.measure,
    "onnx": exported_onnx.measure,
    "first": costs.first_gradient,
    "scaling": costs.scaling,
    "long": long.measure,
    "fuse": fuse.measure,
    "bridge": bridge.measure,
    "compiled": compiled.measure,
    "trainer": trainer.measure,
    "imported_keras": imported_keras.measure,
    "imported_onnx": imported_onnx.measure,
    "startup": startup.measure,
}
LIBRARIES = ["numpy", "torch", "tensorflow", "keras", "pytensor", "jax", "onnxruntime"]


@dataclass
class Comparison:
    """The rows of one work against one peer: one for each size."""

    rows: list[dict]

    @property
    def ratio(self) -> float:
        return statistics.geometric_mean(r["peer_value"] / r["odin"] for r in self.rows)

    def line(self) -> str:
        first = self.rows[0]

        def figures(key: str) -> str:
            shown = (f"{r[key]:.3g}" if r[key] < 1000 else f"{r[key]:.0f}" for r in self.rows)
            return f"{' / '.join(shown)} {first['unit']}"

        peer = (
            [first["peer"], figures("peer_value"), f"{self.ratio:.2f}"]
            if first["peer"]
            else [""] * 3
        )
        return f"| {' | '.join([first['label'], figures('odin'), *peer])} |"


def comparisons(rows: Iterable[dict]) -> list[Comparison]:
    found: dict[tuple[str, str], Comparison] = {}
    for r in rows:
        found.setdefault((r["label"], r["peer"]), Comparison([])).rows.append(r)
    return sorted(found.values(), key=lambda c: c.rows[0]["peer"] == "the products alone")


def draw(shown: list[Comparison], path: str) -> None:
    """One panel for each title that the rows give as their `chart`."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    panels: dict[str, list[Comparison]] = {}
    for c in shown:
        panels.setdefault(c.rows[0]["chart"], []).append(c)
    figure = Figure(figsize=(8.5, 0.24 * len(shown) + 0.4 * len(panels) + 1), layout="constrained")
    heights = [len(panel) + 0.5 for panel in panels.values()]
    grid = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)
    for axes, (title, panel) in zip(grid[:, 0], panels.items(), strict=True):
        labels = [re.sub(r", whole step| \(.*", "", c.rows[0]["label"]) for c in panel]
        bars = axes.barh(labels, [c.ratio - 1 for c in panel], left=1, color="#3b6ea5")
        axes.bar_label(bars, [f" {c.ratio:.2f} " for c in panel])
        axes.axvline(1, color="black", linewidth=1)
        axes.set_title(title, loc="left", fontsize="medium", fontweight="bold")
        axes.set_ylim(len(panel) - 0.4, -0.6)
        axes.spines[["top", "right"]].set_visible(False)
    ratios = [c.ratio for c in shown]
    axes.set(xscale="log", xlim=(0.7 * min(1, *ratios), 1.5 * max(ratios)))
    axes.xaxis.set(major_locator=LogLocator(2), major_formatter="{x:g}", minor_formatter="")
    axes.set_xlabel("times as fast as the peer")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "groups", nargs="*", help=f"any of {', '.join(GROUPS)} (default: all), or gpu alone"
    )
    parser.add_argument("--chart", default="benchmark.png", help="(default: %(default)s)")
    options = parser.parse_args()
    if options.groups == ["gpu"]:
        gpu.main()
        return
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(
            f"unknown group {unknown.pop()!r}; choose from {', '.join(GROUPS)}; or gpu alone"
        )
    if not BEST_FOR_PEERS.items() <= os.environ.items():  # glibc reads them when a process starts
        os.execve(sys.executable, sys.orig_argv, os.environ | BEST_FOR_PEERS)
    compiler = find_compiler()
    print(
        f"{platform.machine()}, {config.get('threads')} threads, Python {platform.python_version()}"
    )
    print(compiler.version if compiler else "no C compiler")
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in LIBRARIES))
    print("\n| Work | ODIN | Peer | Peer's figure | Ratio |\n|---|---|---|---|---|")
    shown = []
    for name in options.groups or GROUPS:
        for comparison in comparisons(GROUPS[name]()):
            print(comparison.line(), flush=True)
            shown += [comparison] * ("chart" in comparison.rows[0])
    if shown:
        draw(shown, options.chart)
        print(f"\nThe chart is in {options.chart}.")


if __name__ == "__main__":
    main()
