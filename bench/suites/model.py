"""The example transformer with each attention: its loss from one seed, and the time of a step."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np
from matplotlib.figure import Figure

from bench.harness.race import Checked, Settings, progress, race
from bench.harness.report import MILLISECONDS, Line, cell, table, title
from bench.harness.results import OURS, Row
from bench.harness.suite import Suite, each_case
from examples.text import load_text, random_batches
from examples.trainer import Recipe, Trainer
from examples.transformer import ATTENTION_FNS, ModelConfig

SEED = 0


@dataclasses.dataclass(frozen=True)
class ModelCase:
    name: str
    recipe: Recipe
    packed: bool = False  # The peers then need a dense mask. Otherwise a row is one document for everyone.


# Small enough for XLA's attention, which keeps about 3 GB of scores for each layer.
_MODEL = ModelConfig(layers=4, heads=8, head_dim=128, dtype="bfloat16")
_RECIPE = Recipe(_MODEL, batch=1, context=8192, steps=50, learning_rate=3e-4)
_CASES = [
    ModelCase("H128-T8192-B1-N8-L4", _RECIPE),
    ModelCase("packed-H128-T8192-B1-N8-L4", _RECIPE, packed=True),
]


def _race(case: ModelCase, settings: Settings) -> Row:
    recipe = case.recipe
    source = random_batches(load_text(None, recipe.context), recipe.batch, recipe.context, SEED)
    batches = [jax.device_put(next(source)) for _ in range(recipe.steps)]
    if not case.packed:
        batches = [batch._replace(segment_ids=None) for batch in batches]

    def check(name: str) -> Checked:
        progress(f"{case.name}: compiling and training with {name}")
        trainer = Trainer(recipe, name, SEED)
        losses = [float(trainer.step(batch)) for batch in batches]
        return Checked(
            lambda calls: jax.block_until_ready([trainer.step(batches[0]) for _ in range(calls)]),
            {"loss": 0.0 if np.isfinite(losses).all() else math.inf},
            {
                "losses": losses,
                "tokens": recipe.batch * recipe.context,
                "parameters": trainer.parameter_count,
            },
        )

    row = Row(case.name, dataclasses.asdict(case), tolerance=0)
    return race(row, [OURS, *settings.chosen(ATTENTION_FNS)], check, settings.rounds)


def _losses(row: Row, name: str) -> np.ndarray:
    return np.array(row.entries[name].figures["losses"], float)


def _line(row: Row, name: str) -> Line:
    entry, losses = row.entries[name], _losses(row, name)
    cells = {
        "step, ms": cell(row, name, MILLISECONDS),
        "tokens a second": f"{entry.figures['tokens'] / entry.seconds:,.0f}",
        "last loss": f"{losses[-1]:.4f}",
    }
    if name != "xla" and "xla" in row.entries:
        cells["largest gap to XLA's loss"] = f"{abs(losses - _losses(row, 'xla')).max():.4f}"
    return {"documents": "packed" if row.params["packed"] else "one", "attention": title(name)}, cells


def _draw(rows: Sequence[Row]) -> Figure:
    figure = Figure(figsize=(7 * len(rows), 4), layout="constrained")
    for panel, row in enumerate(rows, start=1):
        axes = figure.add_subplot(1, len(rows), panel, title=row.case, xlabel="step", ylabel="nats a byte")
        for index, name in enumerate(row.entries):
            losses = _losses(row, name)
            # Dashed, or the last curve would hide the ones that it follows.
            axes.plot(range(1, len(losses) + 1), losses, label=name, linestyle=("-", "--", ":")[index % 3])
            axes.legend()
    return figure


def _tables(rows: Sequence[Row]) -> list[str]:
    return [table(_line(row, name) for row in rows for name in row.entries)]


MODEL = Suite(_CASES, each_case(_race), MILLISECONDS, _tables, _draw)
