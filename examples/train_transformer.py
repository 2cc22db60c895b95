"""Trains a small byte-level transformer on packed documents, with jax_fmha's attention."""

import argparse
import dataclasses
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

from examples.arguments import positive, seed
from examples.text import BLANK_LINES, Batch, load_text, random_batches
from examples.trainer import Recipe, Trainer
from examples.transformer import ATTENTION_FNS, ModelConfig

GPU_RECIPE = Recipe(
    ModelConfig(layers=4, heads=6, head_dim=64, dtype="bfloat16"),
    batch=16,
    context=1024,
    steps=500,
    learning_rate=2e-3,
)
CPU_RECIPE = Recipe(
    ModelConfig(layers=2, heads=4, head_dim=32, dtype="float32"),
    batch=8,
    context=128,
    steps=600,
    learning_rate=4e-3,
)
REPORTS = 20
SAMPLE_BYTES = 256


def pattern(text: str) -> re.Pattern[bytes]:
    try:
        return re.compile(os.fsencode(text))
    except re.error as error:
        raise argparse.ArgumentTypeError(f"must be a regular expression, but got {text} ({error})") from error


def make_parser(defaults: Recipe) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m examples.train_transformer", description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="what to learn (default: Python's language reference)")
    add(
        "--separator",
        type=pattern,
        default=BLANK_LINES,
        metavar="REGEX",
        help="what ends a document in FILE (default: two or more blank lines)",
    )
    add("--attention", choices=ATTENTION_FNS, default="ours", help="xla and cudnn are JAX's (default: ours)")
    add("--context", type=positive, default=defaults.context, help="bytes a sequence (default: %(default)s)")
    add("--batch", type=positive, default=defaults.batch, help="sequences a step (default: %(default)s)")
    add("--steps", type=positive, default=defaults.steps, help="training steps (default: %(default)s)")
    add("--seed", type=seed, default=0, help="for the weights, the batches and the sample (default: 0)")
    return parser


def train(trainer: Trainer, batches: Iterator[Batch], recipe: Recipe) -> None:
    start = time.perf_counter()
    loss = float(trainer.step(next(batches)))
    print(f"step {1:5}  loss {loss:.3f}  ({time.perf_counter() - start:.1f} s, with compilation)", flush=True)

    interval = max(1, recipe.steps // REPORTS)
    losses, start = [], time.perf_counter()
    for step in range(2, recipe.steps + 1):
        losses.append(trainer.step(next(batches)))
        if step % interval == 0 or step == recipe.steps:
            loss = float(np.mean(jax.device_get(losses)))  # The only wait for the device.
            rate = len(losses) * recipe.batch * recipe.context / (time.perf_counter() - start)
            print(f"step {step:5}  loss {loss:.3f}  {rate:,.0f} tokens/s", flush=True)
            losses, start = [], time.perf_counter()


def printable(data: bytes) -> str:
    """A barely trained model emits any byte, and control characters would garble the terminal."""
    text = "".join(c if c.isprintable() or c == "\n" else "?" for c in data.decode(errors="replace"))
    encoding = sys.stdout.encoding or "ascii"
    return text.encode(encoding, errors="replace").decode(encoding)


def main(argv: Sequence[str] | None = None) -> None:
    on_gpu = jax.default_backend() == "gpu"
    defaults = GPU_RECIPE if on_gpu else CPU_RECIPE
    parser = make_parser(defaults)
    args = parser.parse_args(argv)
    if args.attention == "cudnn" and not on_gpu:
        parser.error("--attention cudnn needs an NVIDIA GPU, and JAX found none")
    try:
        text = load_text(args.text, args.context, args.separator)
    except (OSError, ValueError) as error:
        parser.error(f"cannot train on the text: {error}")

    recipe = dataclasses.replace(defaults, context=args.context, batch=args.batch, steps=args.steps)
    trainer = Trainer(recipe, args.attention, args.seed)
    print(
        f"{trainer.parameter_count:,} parameters, {len(text.data):,} bytes of text, "
        f"documents: {len(text.ends):,}, packed into {recipe.batch} x {recipe.context} tokens a step\n"
        f"attention: {args.attention}, {recipe.model.dtype}, on {jax.devices()[0].device_kind}",
        flush=True,
    )
    train(trainer, random_batches(text, recipe.batch, recipe.context, args.seed), recipe)

    length = min(recipe.context, SAMPLE_BYTES)
    prompt = text.data[: length // 16 + 1]
    print(f"\nA sample:\n{printable(trainer.sample(prompt, length, args.seed))}")


if __name__ == "__main__":
    main()
