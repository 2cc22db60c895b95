"""The example transformer with each attention: its loss from one seed, and the time of a step."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from bench.harness.plot import plot_losses
from bench.harness.progress import progress
from bench.harness.record import Record
from bench.harness.settings import Settings
from bench.harness.table import print_table
from bench.harness.timing import median_seconds
from bench.suites.attention.contenders import OURS
from bench.suites.attention.programs import reason_for
from examples.text import Batch, load_text, random_batches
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
CASES = [
    ModelCase("H128-T8192-B1-N8-L4", _RECIPE),
    ModelCase("packed-H128-T8192-B1-N8-L4", _RECIPE, packed=True),
]


def _repeat(trainer: Trainer, batch: Batch, calls: int) -> None:
    jax.block_until_ready([trainer.step(batch) for _ in range(calls)])


def _measure(case: ModelCase, settings: Settings) -> dict[str, Any]:
    recipe = case.recipe
    source = random_batches(load_text(None, recipe.context), recipe.batch, recipe.context, SEED)
    batches = [jax.device_put(next(source)) for _ in range(recipe.steps)]
    if not case.packed:
        batches = [batch._replace(segment_ids=None) for batch in batches]
    trainers, losses, skipped = {}, {}, {}
    for name in (OURS, *(peer for peer in ATTENTION_FNS if peer in settings.peers)):
        progress(f"{case.name}: compiling and training with {name}")
        trainer = Trainer(recipe, name, SEED)
        try:
            losses[name] = [float(trainer.step(batch)) for batch in batches]
        except Exception as error:
            if name == OURS:
                raise
            skipped[name] = reason_for(error)
        else:
            trainers[name] = trainer

    repeats = {name: functools.partial(_repeat, trainer, batches[0]) for name, trainer in trainers.items()}
    entries = {
        name: {
            "step_seconds": seconds,
            "tokens_a_second": recipe.batch * recipe.context / seconds,
            "largest_gap_to_xla": (
                float(np.abs(np.subtract(losses[name], losses["xla"])).max()) if "xla" in losses else None
            ),
            "losses": losses[name],
        }
        for name, seconds in median_seconds(repeats, settings.rounds).items()
    }
    return {
        "case": case.name,
        "recipe": dataclasses.asdict(recipe),
        "packed": case.packed,
        "parameters": trainers[OURS].parameter_count,
        "contenders": entries,
        "skipped": skipped,
    }


def _print(row: dict[str, Any]) -> None:
    cells = [
        [
            name,
            f"{entry['step_seconds'] * 1e3:.2f}",
            f"{entry['tokens_a_second']:,.0f}",
            f"{entry['losses'][0]:.4f}",
            f"{entry['losses'][-1]:.4f}",
            "-" if entry["largest_gap_to_xla"] is None else f"{entry['largest_gap_to_xla']:.4f}",
        ]
        for name, entry in row["contenders"].items()
    ]
    print_table([row["case"], "step, ms", "tokens/s", "first loss", "last loss", "largest gap to xla"], cells)
    print(f"\n{row['parameters']:,} parameters, {row['recipe']['steps']} steps")
    for name, reason in row["skipped"].items():
        print(f"skipped {name}: {reason}")


def run(cases: Sequence[ModelCase], settings: Settings) -> bool:
    record = Record("model", settings)
    for case in cases:
        row = _measure(case, settings)
        record.add(row)
        _print(row)
        curves = {name: entry["losses"] for name, entry in row["contenders"].items()}
        plot_losses(curves, settings.out / f"model-{case.name}.png")
    return all(np.isfinite(row["contenders"][OURS]["losses"]).all() for row in record.rows)
