"""The command-line options for answering prompts, and what they choose."""

import argparse
import dataclasses
from pathlib import Path

from examples import arguments
from examples.llama import adapters, options
from examples.llama.checkpoint import Checkpoint
from examples.llama.model import Llama
from examples.llama.tokenizer import Tokenizer

DEFAULT_FORMAT = "int8"


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    weights = parser.add_mutually_exclusive_group().add_argument
    weights("--format", choices=options.FORMATS, help=f"for an unquantized model (default: {DEFAULT_FORMAT})")
    weights("--adapters", type=Path, metavar="FILE", help="from examples.finetune; they set the format")
    chat = parser.add_mutually_exclusive_group().add_argument
    chat("--system", metavar="TEXT", help="a system message for the chat template")
    chat("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    add("--tokens", type=arguments.positive, default=128, help="the most to generate (default: %(default)s)")
    add("--temperature", type=arguments.non_negative, default=0.0, help="default: 0, the likeliest token")
    add("--seed", type=arguments.seed, default=0, help="for sampling (default: 0)")


def encode_prompt(tokenizer: Tokenizer, text: str, args: argparse.Namespace) -> list[int]:
    is_chat = args.system is not None or (tokenizer.chat_template is not None and not args.raw)
    prompt = tokenizer.encode_chat(text, args.system) if is_chat else tokenizer.encode(text)
    if not prompt:
        raise ValueError("the prompt must have at least one token, but is empty")
    return prompt


def load_model(checkpoint: Checkpoint, args: argparse.Namespace) -> Llama:
    format = args.format or (None if checkpoint.method else DEFAULT_FORMAT)
    quantization = (
        adapters.quantization_of(args.adapters) if args.adapters else options.quantization_for(args, format)
    )
    arguments.report(f"loading {args.model}")
    model = checkpoint.load(args.dtype, dataclasses.replace(quantization, precision=args.precision))
    if args.adapters:
        adapters.restore(args.adapters, model)
    arguments.report(options.describe(model, checkpoint))
    return model
