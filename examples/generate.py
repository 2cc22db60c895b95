"""Streams a quantized language model's answer to a prompt."""

import argparse
from collections.abc import Sequence

from examples import arguments
from examples.arguments import report
from examples.llama import answering, options
from examples.llama.checkpoint import Checkpoint
from examples.llama.decoding import Generation

DEFAULT_PROMPT = "Explain in a few sentences why the sky is blue."


def make_parser() -> argparse.ArgumentParser:
    parser = options.model_parser("generate", __doc__)
    parser.add_argument("prompt", nargs="?", default=DEFAULT_PROMPT, help="default: %(default)s")
    answering.add_options(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    args = parser.parse_args(argv)
    with arguments.reporting_bad_input(parser):
        checkpoint = Checkpoint(args.model)
        tokenizer = checkpoint.tokenizer(args.tokenizer)
        prompt = answering.encode_prompt(tokenizer, args.prompt, args)
        checkpoint.config.check_context(len(prompt) + args.tokens)
        model = answering.load_model(checkpoint, args)

    report(f"compiling, and reading the prompt's {len(prompt):,} token{'s' * (len(prompt) > 1)}\n")
    generation = Generation(model, prompt, args.tokens, tokenizer.stop_tokens, args.temperature, args.seed)
    for text in tokenizer.stream(prompt, generation):
        print(text, end="", flush=True)
    print(flush=True)
    rate = generation.tokens_a_second
    report("\ntoo few tokens to time" if rate is None else f"\n{rate:,.1f} tokens/s")


if __name__ == "__main__":
    main()
