"""Measures a Llama-architecture model's perplexity on a text, in each format."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from examples import arguments
from examples.llama import options
from examples.llama.checkpoint import Checkpoint
from examples.llama.scoring import cut_into_windows, perplexity
from examples.llama.tokenizer import Tokenizer
from examples.text import read_prose


def make_parser() -> argparse.ArgumentParser:
    parser = options.model_parser("perplexity", __doc__)
    add = parser.add_argument
    add("--formats", nargs="+", choices=options.FORMATS, default=options.FORMATS, help="default: all")
    add("--text", type=Path, metavar="FILE", help="in UTF-8 (default: Python's language reference)")
    add("--context", type=arguments.positive, default=1024, help="tokens a window (default: %(default)s)")
    add("--windows", type=arguments.positive, default=8, help="the most to score (default: %(default)s)")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    args = parser.parse_args(argv)
    with arguments.reporting_bad_input(parser):
        text, checkpoint = read_prose(args.text), Checkpoint(args.model)
        checkpoint.config.check_context(args.context)
        windows = cut_into_windows(Tokenizer(checkpoint).encode(text), args.context)[: args.windows]
    print(f"{args.model} in {args.dtype}, on {len(windows)} x {args.context:,} tokens\n")
    print(f"{'format':8} {'weights, MB':>12} {'perplexity':>11} {'change':>8}", flush=True)

    scores = {}
    for format in dict.fromkeys([options.UNQUANTIZED, *args.formats]):
        with arguments.reporting_bad_input(parser):
            model = checkpoint.load(args.dtype, options.quantization_for(format, args.block_size))
        scores[format] = perplexity(model, windows)
        change = scores[format] / scores[options.UNQUANTIZED] - 1
        print(f"{format:8} {model.nbytes / 1e6:12,.1f} {scores[format]:11.3f} {change:+8.2%}", flush=True)
        del model  # Before the next one loads.


if __name__ == "__main__":
    main()
