"""Fine-tunes a language model on a text, with LoRA on frozen quantized weights."""

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from examples import arguments
from examples.llama import adapters, options
from examples.llama.checkpoint import Checkpoint
from examples.llama.model import Llama
from examples.llama.scoring import cut_into_windows, mean_loss, perplexity
from examples.text import read_prose

DEFAULT_FORMAT = "nf4"
MAX_HELD_OUT_WINDOWS = 8
REPORTS = 20


def make_parser() -> argparse.ArgumentParser:
    parser = options.model_parser("finetune", __doc__)
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="in UTF-8 or UTF-16 (default: Python's language reference)")
    add("--out", type=Path, default=Path("adapters.safetensors"), metavar="FILE", help="default: %(default)s")
    add("--format", choices=options.FORMATS[1:], help=f"for an unquantized model (default: {DEFAULT_FORMAT})")
    add("--rank", type=arguments.positive, default=8, help="of the adapters (default: %(default)s)")
    add("--context", type=arguments.positive, default=256, help="tokens a sequence (default: %(default)s)")
    add("--batch", type=arguments.positive, default=2, help="sequences a step (default: %(default)s)")
    add("--steps", type=arguments.positive, default=40, help="training steps (default: %(default)s)")
    add("--learning-rate", type=arguments.non_negative, default=5e-4, help="Adam's (default: %(default)s)")
    add("--seed", type=arguments.seed, default=0, help="for the adapters and the batches (default: 0)")
    return parser


def train(model: Llama, windows: np.ndarray, args: argparse.Namespace) -> None:
    graph, state = nnx.split(model)
    factors, frozen = nnx.split_state(state, nnx.LoRAParam, ...)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(args.learning_rate))
    opt_state = optimizer.init(factors)

    @functools.partial(jax.jit, donate_argnames="opt_state")
    def step(factors: Any, opt_state: Any, frozen: Any, batch: np.ndarray) -> tuple[Any, Any, jax.Array]:
        loss, gradients = jax.value_and_grad(lambda x: mean_loss(nnx.merge(graph, x, frozen), batch))(factors)
        updates, opt_state = optimizer.update(gradients, opt_state)
        return optax.apply_updates(factors, updates), opt_state, loss

    generator = np.random.default_rng(args.seed)
    for index in range(1, args.steps + 1):
        factors, opt_state, loss = step(factors, opt_state, frozen, generator.choice(windows, args.batch))
        if index % max(1, args.steps // REPORTS) == 0:
            print(f"step {index:5}  loss {float(loss):.3f}", flush=True)
    nnx.update(model, factors)


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    args = parser.parse_args(argv)
    if args.out.is_dir() or not args.out.parent.is_dir():
        parser.error(f"--out must name a file in a folder that exists, but got {args.out}")
    with arguments.reporting_bad_input(parser):
        text, checkpoint = read_prose(args.text), Checkpoint(args.model)
        format = args.format or (None if checkpoint.method else DEFAULT_FORMAT)
        quantization = options.quantization_for(args, format, args.rank)
        checkpoint.config.check_context(args.context)
        windows = cut_into_windows(checkpoint.tokenizer(args.tokenizer).encode(text), args.context)
        if len(windows) < 2:
            raise ValueError(f"the text must fill two contexts of {args.context:,} tokens, but fills one")
        model = checkpoint.load(args.dtype, quantization, args.seed)
        if not nnx.state(model, nnx.LoRAParam):
            raise ValueError(
                f"{args.model} has no quantized linear layer to put an adapter on, but for experts"
            )
    print(options.describe(model, checkpoint), flush=True)

    training, held_out = np.split(windows, [-min(len(windows) // 10 + 1, MAX_HELD_OUT_WINDOWS)])
    print(f"perplexity on the held-out end of the text: {perplexity(model, held_out):.3f}", flush=True)
    train(model, training, args)
    after = perplexity(model, held_out)
    print(f"perplexity on the held-out end of the text: {after:.3f}")
    if not np.isfinite(after):
        parser.exit(1, f"training diverged, so {args.out} was not written; lower --learning-rate\n")
    with arguments.reporting_bad_input(parser):
        adapters.save(args.out, model, quantization)
    print(f"wrote {args.out}, for the --adapters of examples.generate")


if __name__ == "__main__":
    main()
