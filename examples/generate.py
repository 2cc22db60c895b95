"""Streams a quantized language model's answer to a prompt."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from examples import arguments
from examples.llama import adapters, options
from examples.llama.checkpoint import Checkpoint
from examples.llama.decoding import Generation
from examples.llama.tokenizer import Tokenizer

DEFAULT_PROMPT = "Explain in a few sentences why the sky is blue."
DEFAULT_FORMAT = "int8"


def make_parser() -> argparse.ArgumentParser:
    parser = options.model_parser("generate", __doc__)
    add = parser.add_argument
    add("prompt", nargs="?", default=DEFAULT_PROMPT, help="default: %(default)s")
    weights = parser.add_mutually_exclusive_group().add_argument
    weights("--format", choices=options.FORMATS, help=f"for an unquantized model (default: {DEFAULT_FORMAT})")
    weights("--adapters", type=Path, metavar="FILE", help="from examples.finetune; they set the format")
    chat = parser.add_mutually_exclusive_group().add_argument
    chat("--system", metavar="TEXT", help="a system message for the chat template")
    chat("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    add("--tokens", type=arguments.positive, default=128, help="the most to generate (default: %(default)s)")
    add("--temperature", type=arguments.non_negative, default=0.0, help="default: 0, the likeliest token")
    add("--seed", type=arguments.seed, default=0, help="for sampling (default: 0)")
    return parser


def encode_prompt(tokenizer: Tokenizer, args: argparse.Namespace) -> list[int]:
    is_chat = args.system is not None or (tokenizer.chat_template is not None and not args.raw)
    prompt = tokenizer.encode_chat(args.prompt, args.system) if is_chat else tokenizer.encode(args.prompt)
    if not prompt:
        raise ValueError("the prompt must have at least one token, but is empty")
    return prompt


def report(message: str) -> None:
    """Prints to stderr, so that stdout has only the generated text."""
    print(message, file=sys.stderr, flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    args = parser.parse_args(argv)
    with arguments.reporting_bad_input(parser):
        checkpoint = Checkpoint(args.model)
        format = args.format or (None if checkpoint.method else DEFAULT_FORMAT)
        quantization = (
            adapters.quantization_of(args.adapters)
            if args.adapters
            else options.quantization_for(args, format)
        )
        tokenizer = checkpoint.tokenizer(args.tokenizer)
        prompt = encode_prompt(tokenizer, args)
        checkpoint.config.check_context(len(prompt) + args.tokens)
        report(f"loading {args.model}")
        model = checkpoint.load(args.dtype, quantization)
        if args.adapters:
            adapters.restore(args.adapters, model)
    report(options.describe(model, checkpoint))

    report(f"compiling, and reading the prompt's {len(prompt):,} token{'s' * (len(prompt) > 1)}\n")
    generation = Generation(model, prompt, args.tokens, tokenizer.stop_tokens, args.temperature, args.seed)
    for text in tokenizer.stream(prompt, generation):
        print(text, end="", flush=True)
    print(flush=True)
    rate = generation.tokens_a_second
    report("\ntoo few tokens to time" if rate is None else f"\n{rate:,.1f} tokens/s")


if __name__ == "__main__":
    main()
