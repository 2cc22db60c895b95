"""Draws the README's plot from the kept result of the `dense` suite."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from bench.harness.plot import digest
from bench.harness.report import TFLOPS
from bench.harness.results import OURS, Result

ROOT = Path(__file__).parents[2]
RESULT, PLOT = ROOT / "bench/results/dense.json", ROOT / "docs/reference/plots/headline.png"

_LENGTH = 4096
_CONTENDERS = {
    OURS: ("jax_fmha", "#3f51b5"),
    "fa4": ("FlashAttention-4", "#e69f00"),
    "fa3": ("FlashAttention-3", "#cc79a7"),
    "cudnn": ("cuDNN", "#009e73"),
    "tokamax": ("Tokamax", "#999999"),
}


def draw(result: Result) -> Figure:
    rows = [x for x in result.rows if x.group == "training" and x.params.get("causal")]
    rows = [x for x in rows if x.params["length"] == _LENGTH]
    figure = Figure(figsize=(10, 2.5), layout="constrained")
    for axes, row in zip(figure.subplots(1, len(rows), sharex=True), rows, strict=True):
        for name in filter(_CONTENDERS.get, (OURS, *row.peers)):
            label, color = _CONTENDERS[name]
            axes.bar_label(axes.barh(label, TFLOPS.of(row.entries[name]), color=color), fmt="%.0f", padding=3)
        axes.set(xticks=[], xmargin=0.15, ylim=(len(_CONTENDERS) - 0.5, -0.5), frame_on=False)
        axes.set_title(f"head dim {row.params['head_dim']}", loc="left", size="medium")
        axes.tick_params(length=0)
    device = result.environment["device"]
    figure.suptitle(f"Causal attention on {_LENGTH:,} tokens, forward and backward: TFLOP/s on an {device}")
    return figure


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    kept = Result.load(RESULT)
    draw(kept).savefig(PLOT, dpi=150, metadata={"Source": digest(kept)})
