"""Measures a language model's perplexity on a text, in each format."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from examples import arguments
from examples.llama import options
from examples.llama.checkpoint import Checkpoint
from examples.llama.scoring import cut_into_windows, cut_like_llama_cpp, perplexity
from examples.text import read_prose


def make_parser() -> argparse.ArgumentParser:
    parser = options.model_parser("perplexity", __doc__)
    add = parser.add_argument
    add("--formats", nargs="+", choices=options.FORMATS, help="for an unquantized model (default: all)")
    add("--text", type=Path, metavar="FILE", help="in UTF-8 or UTF-16 (default: Python's language reference)")
    add("--context", type=arguments.positive, default=1024, help="tokens a window (default: %(default)s)")
    add("--windows", type=arguments.positive, default=8, help="the most to score (default: %(default)s)")
    add("--like-llama-cpp", action="store_true", help="score each window's second half, as llama-perplexity")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    args = parser.parse_args(argv)
    with arguments.reporting_bad_input(parser):
        text, checkpoint = read_prose(args.text), Checkpoint(args.model)
        checkpoint.config.check_context(args.context)
        tokenizer = checkpoint.tokenizer(args.tokenizer)
        if args.like_llama_cpp:
            windows = cut_like_llama_cpp(tokenizer.encode(text), args.context, tokenizer.encode("")[:1])
        else:
            windows = cut_into_windows(tokenizer.encode(text), args.context)
        formats = args.formats or ([] if checkpoint.method else options.FORMATS)
        for format in formats:
            checkpoint.check(options.quantization_for(args, format))
    windows, unscored = windows[: args.windows], args.context // 2 if args.like_llama_cpp else 0
    print(f"{args.model} in {args.dtype}, on {len(windows)} x {args.context:,} tokens\n")
    print(f"{'format':8} {'weights, MB':>12} {'perplexity':>11} {'change':>8}", flush=True)

    scores = {}
    for format in dict.fromkeys([options.AS_STORED, *formats]):
        with arguments.reporting_bad_input(parser):
            model = checkpoint.load(args.dtype, options.quantization_for(args, format))
        scores[format] = perplexity(model, windows, unscored)
        change = scores[format] / scores[options.AS_STORED] - 1
        name = checkpoint.method or format
        print(f"{name:8} {model.nbytes / 1e6:12,.1f} {scores[format]:11.3f} {change:+8.2%}", flush=True)
        del model  # Before the next one loads.


if __name__ == "__main__":
    main()
